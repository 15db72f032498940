"""Questions that a model answers in its own words, judged by exact match.

Prompts are sorted by length and answered greedily in batches, padded on the left. An answer ends
where the model ends its turn. A model with no chat template gets a question as plain text.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel
from transformers import GenerationConfig

from trunkline.base.deadline import time_is_up
from trunkline.base.errors import StalledError
from trunkline.base.progress import Progress
from trunkline.data.chat_template import ChatTemplate
from trunkline.data.items import Asked
from trunkline.data.turns import Conversation, conversation_from
from trunkline.evaluate.likelihood import KERNELS
from trunkline.evaluate.scores import Ratio, Sample, Scores
from trunkline.spec.recipes import Generating

# By the type of device: the most tokens in a batch, with its answers.
BATCH_TOKENS = {"cpu": 16_384, "cuda": 65_536}


def extracted(text: str, pattern: str | None) -> str | None:
    """Find the answer in a text: the pattern's first match, or its group if it has one."""
    if pattern is None:
        return text.strip()
    found = re.search(pattern, text)
    return (found[found.re.groups] or "").strip() if found else None


def _plain_text(row: Conversation) -> str:
    return "\n\n".join(turn.content for turn in row.turns)


def _batches(prompts: Sequence[list[int]], new: int, most: int) -> Iterator[list[int]]:
    order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
    while order:
        rows = max(1, most // (len(prompts[order[0]]) + new))
        yield order[:rows]
        order = order[rows:]


@torch.no_grad()
def answers(
    model: Any, prompts: Sequence[list[int]], new: int, stops: list[int]
) -> list[list[int]]:
    """Generate up to `new` tokens for each prompt, and cut each answer before its stop token."""
    # In place of the model's own, which may ask for sampling or a penalty.
    model.generation_config = GenerationConfig(
        max_new_tokens=new, do_sample=False, eos_token_id=stops, pad_token_id=stops[0]
    )
    found: dict[int, list[int]] = {}
    progress = Progress("answers", len(prompts))
    for batch in _batches(prompts, new, BATCH_TOKENS[model.device.type]):
        if time_is_up():
            raise StalledError("the job's time was too short to score an evaluation")
        rows = [prompts[number] for number in batch]
        width = len(rows[0])
        tokens = torch.tensor([stops[:1] * (width - len(row)) + row for row in rows])
        mask = torch.arange(width) >= torch.tensor([[width - len(row)] for row in rows])
        inputs = {"input_ids": tokens, "attention_mask": mask.long()}
        with sdpa_kernel(KERNELS):
            output = model.generate(**{k: v.to(model.device) for k, v in inputs.items()})
        for number, row in zip(batch, output[:, width:].tolist(), strict=True):
            found[number] = row[: next((at for at, token in enumerate(row) if token in stops), new)]
        progress.report(len(found))
    return [found[number] for number in range(len(prompts))]


def score(
    model: Any, tokenizer: Any, context: int, items: Sequence[Asked], how: Generating
) -> Scores:
    rows = [conversation_from(item["conversation"]) for item in items]
    stops = [tokenizer.eos_token_id]
    if tokenizer.chat_template:
        template = ChatTemplate(tokenizer)
        prompts, stops = list(map(template.prompt, rows)), stops + template.stop_tokens()
    else:
        prompts = tokenizer(list(map(_plain_text, rows)), verbose=False)["input_ids"]
    # Where both do not fit, an answer still gets half of the context.
    new = min(how.max_new_tokens, max(context - max(map(len, prompts)), context // 2))
    written = answers(model, [prompt[new - context :] for prompt in prompts], new, stops)
    samples = []
    for row, item, tokens in zip(rows, items, written, strict=True):
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        right = extracted(item["answer"], how.extract)
        right = item["answer"].strip() if right is None else right
        given = extracted(text, how.extract)
        samples.append(Sample(_plain_text(row), text, given, right, given == right))
    facts = {
        "cut": sum(len(prompt) + new > context for prompt in prompts),
        "unfinished": sum(len(tokens) == new for tokens in written),
    }
    hits = Ratio.mean([bool(sample.correct) for sample in samples])
    return Scores({"exact_match": hits}, {**facts}, samples=samples)
