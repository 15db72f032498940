"""Our Llama as the one in Transformers."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def as_transformers(model, shape, vocab_size):
    config = LlamaConfig(
        vocab_size=vocab_size,
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        intermediate_size=shape.ffn_width,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    peer = LlamaForCausalLM(config)
    peer.model.load_state_dict(model.state_dict())
    return peer


def sharpened(model):
    """At their initial scale, weights leave attention so flat that a wrong position would pass."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn(weight.shape, generator=generator)
    return model
