"""Claims in words. Every kind of study says what it has found through `sentence` and `tally`.

A sentence names both sides and the verdict, and gives the size of the effect with its interval. An
undecided one also says what would decide it. The words are Markdown.
"""

import math
from collections import Counter
from collections.abc import Iterable

from trunkline.analysis.claims import MOST_SEEDS, Claim
from trunkline.report.prose import count, escape, listed

STANDINGS = {"equivalent": "is equivalent to"}
STANDINGS |= {word: f"is {word} than" for word in ("better", "worse", "higher", "lower")}
UNNAMED = "the line with no name"
RULE = (
    "A verdict goes by the 95% interval, so where two things are truly equal, one verdict in "
    "twenty is still better or worse. Undecided does not mean equal."
)


def value_words(value: float) -> str:
    """Write a loss or a score, with the digits in which two close ones differ."""
    return f"{value:.4f}" if not value or 0.01 <= abs(value) < 1e6 else f"{value:.4g}"


def _change(value: float, claim: Claim) -> str:
    if claim.quantity.change != "gap":
        return f"{value:.2f}" if 0.1 <= value < 1e4 else f"{value:.2g}"
    return f"{value:+,.0f}" if 100 <= abs(value) < 1e9 else f"{value:+z.3g}"


def size(claim: Claim, unit: str = "") -> str:
    """Write the estimate, with its interval if it has one."""
    words = f"{_change(claim.estimate, claim)} {unit}".strip()
    if math.isnan(claim.low):
        return words
    if math.isclose(claim.low, claim.high, abs_tol=1e-12):
        return f"{words} (the same each time)"
    return f"{words} (95%: {_change(claim.low, claim)} to {_change(claim.high, claim)})"


def sentence(claim: Claim, names: tuple[str, str] | None = None) -> str:
    """Word a claim. `names` has a and b in Markdown, if they are more than plain names."""
    (a, b), quantity = (
        names or (escape(claim.a or UNNAMED), escape(claim.b or UNNAMED)),
        claim.quantity,
    )
    is_open = claim.verdict == "undecided"
    head = f"{b} against {a} is undecided" if is_open else f"{b} {STANDINGS[claim.verdict]} {a}"
    words = f"**{head}** in {escape(quantity.name)}: "
    if not math.isnan(claim.value_a):
        words += f"{value_words(claim.value_b)} against {value_words(claim.value_a)}, "
    words += f"a {quantity.change} of {size(claim, quantity.unit)}"
    words += f" over {count(claim.size, claim.over)}"
    if claim.verdict == "equivalent":
        return f"{words}, within the margin of {claim.margin:g}."
    if claim.seeds_needed > MOST_SEEDS:
        return f"{words}. Even {MOST_SEEDS} seeds might not decide it."
    if claim.seeds_needed > claim.size:
        return f"{words}. About {claim.seeds_needed:.0f} seeds would decide it."
    return f"{words}."


def tally(verdicts: Iterable[str], noun: str, subject: str = "it") -> str:
    """Count verdicts, as in "Of 4 budgets, it is better in 3 and undecided in 1"."""
    counts = Counter(verdicts)
    total = counts.total()
    if len(counts) == 1:
        (only,) = counts
        return f"In each of the {count(total, noun)}, {subject} is {only}."
    parts = (f"{word} in {counts[word]}" for word in (*STANDINGS, "undecided") if counts[word])
    return f"Of {count(total, noun)}, {subject} is {listed(parts)}."
