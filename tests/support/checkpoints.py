"""Small pretrained models in folders, as Transformers itself saves them."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.peers import sharpened
from tests.support.studies import CHAT

END = "<|end|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role + '\n' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant\n' }}{% endif %}"
)
SIZES = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 4}
LLAMA = {"num_key_value_heads": 2, "head_dim": 4, "intermediate_size": 24}
OWN = {"gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, "mamba": {}, "bloom": {}}


def tokenizer(template=TEMPLATE):
    """Its end token is number 0, which is also what rows are padded with."""
    own = Tokenizer(models.BPE())
    own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    own.train([str(CHAT)], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, eos_token=END, pad_token=END, chat_template=template
    )


def checkpoint(folder, kind="llama", dtype=torch.float32, template=TEMPLATE, **settings):
    ends = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    usual = {"vocab_size": 403, "max_position_embeddings": 512, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(
        kind, **SIZES | OWN.get(kind, LLAMA) | ends | usual | settings
    )
    torch.manual_seed(0)
    model = sharpened(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return Path(folder).absolute()
