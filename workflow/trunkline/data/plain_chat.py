"""Rows for a tokenizer that has no chat template, and rows of plain text.

A turn is written as its role on a line, its content, and EOS. `template` is the same form as a chat
template, which an export carries, so that a prompt gets the tokens that the model learnt from.
"""

import json
import re

from tokenizers import Tokenizer

from trunkline.data.turns import Turn

# A conversation's tokens, and for each whether it is a target.
Rendered = tuple[list[int], list[bool]]
TURNS = r"""
{%- if tools %}
    {{- 'tools:\n<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson ~ '\n' }}{% endfor %}
    {{- '</tools>' ~ eos_token }}
{%- endif %}
{%- for message in messages %}
    {{- message.role ~ ':\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' ~ message.reasoning_content ~ '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first }}
        {{- '<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
    {%- endfor %}
    {{- eos_token }}
{%- endfor %}
{{- 'assistant:\n' if add_generation_prompt }}"""


def opening(tokenizer: Tokenizer) -> list[int]:
    """Find the tokens, such as BOS, that a tokenizer puts before every text."""
    encoded = tokenizer.encode("a")
    return list(encoded.ids[: encoded.special_tokens_mask.index(0)])


def markers(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Make a pattern that finds a tokenizer's special tokens in a text."""
    added = tokenizer.get_added_tokens_decoder().values()
    return re.compile("|".join(re.escape(t.content) for t in added if t.special) or "(?!)")


def template(tokenizer: Tokenizer) -> str:
    start = "".join(str(tokenizer.id_to_token(token)) for token in opening(tokenizer))
    return f"{{{{ {json.dumps(start, ensure_ascii=False)} }}}}{TURNS}"


def render_apart(turns: list[Turn], tokenizer: Tokenizer, eos: int) -> Rendered:
    """Tokenize each role and each content by itself, with no token before the first."""
    ids: list[int] = []
    mask: list[bool] = []
    for turn in turns:
        texts = [f"{turn.role}:\n", turn.content]
        role, content = (e.ids for e in tokenizer.encode_batch(texts, add_special_tokens=False))
        ids += [*role, *content, eos]
        mask += [False] * len(role) + [turn.is_target] * (len(content) + 1)
    return ids, mask


class PlainForm:
    def __init__(self, tokenizer: Tokenizer, eos: int) -> None:
        # One reads a special token that is spelled out as that token, and the other as text.
        self._marked, self._plain = (Tokenizer.from_str(tokenizer.to_str()) for _ in range(2))
        self._marked.encode_special_tokens, self._plain.encode_special_tokens = False, True
        for each in (self._marked, self._plain):
            each.no_truncation()
            each.no_padding()
        self.markers, self._opening = markers(tokenizer), opening(self._plain)
        self._eos, self._end = eos, str(tokenizer.id_to_token(eos))

    def _whole(self, turns: list[Turn]) -> Rendered:
        text, spoken = "", bytearray()
        for turn in turns:
            role, content = f"{turn.role}:\n", turn.content + self._end
            text += role + content
            spoken += bytes(len(role)) + bytes([turn.is_target]) * len(content)
        encoded = self._marked.encode(text, add_special_tokens=False)
        # A tokenizer can leave a space out of its token's offsets.
        return encoded.ids, [bool(spoken[max(start, end - 1)]) for start, end in encoded.offsets]

    def render(self, turns: list[Turn]) -> Rendered:
        """Tokenize turns as `template` would. A turn that spells out a special token stays text."""
        if not turns:
            return [], []
        is_marked = any(self.markers.search(turn.content) for turn in turns)
        ids, mask = render_apart(turns, self._plain, self._eos) if is_marked else self._whole(turns)
        return self._opening + ids, [False] * len(self._opening) + mask

    def was_rendered_otherwise(self, turns: list[Turn]) -> bool:
        return self.render(turns) != render_apart(turns, self._plain, self._eos)

    def text(self, text: str, has_markers: bool) -> Rendered:
        """Tokenize plain text, with one opening token and one EOS. Every token is a target.

        With `has_markers`, it may spell out special tokens, as text from a chat template does.
        """
        if not text.strip():
            return [], []
        ids = (self._marked if has_markers else self._plain).encode(text).ids
        twice = len(self._opening)
        if ids[: 2 * twice] == 2 * self._opening:
            ids = ids[twice:]
        is_closed = has_markers and text.rstrip().endswith(self._end)
        if ids and ids[-1] != self._eos and not is_closed:
            ids.append(self._eos)
        return ids, [True] * len(ids)
