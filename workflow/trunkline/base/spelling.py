"""Telling a slip of the keyboard from another word, for an error's "Did you mean"."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

ALIKE = 0.75


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", name.casefold())


def _is_a_slip(typed: str, word: str) -> bool:
    if typed == word or word in (f"{typed}s", f"{typed}es") or typed in (f"{word}s", f"{word}es"):
        return True
    if typed.isdigit() or typed[0] != word[0] or abs(len(typed) - len(word)) > 1:
        return False
    is_swapped = sorted(typed) == sorted(word)
    return is_swapped or SequenceMatcher(None, typed, word).ratio() > ALIKE


def misspelt(typed: str, names: Iterable[str]) -> str | None:
    """Find the name that has the same words as what was typed, but for a letter or so in each.

    A name that only shares a word with it, as `final_percent` does with `warmup_percent`, means
    something else.
    """
    own, near = _words(typed), []
    for name in names:
        words = _words(name)
        is_alike = len(words) == len(own) and all(map(_is_a_slip, own, words))
        if is_alike or "".join(words) == "".join(own):
            near.append(name)
    return max(near, key=lambda name: SequenceMatcher(None, typed, name).ratio(), default=None)
