"""A fit's row in sentences, for the summary and for `trunkline fit`.

There are sentences for a fit over tokens or over sizes too, for an IsoFLOP fit, and for the trend
of a best setting. A sentence is left out where the row lacks its numbers.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

Row = Mapping[Any, Any]


def _has(row: Row, name: str) -> bool:
    return not pd.isna(row.get(name))


def interval(row: Row, name: str, form: str = ".3f") -> str:
    """Format a value's interval in brackets with a space in front, or give "" if it has none."""
    if not _has(row, f"{name}_low"):
        return ""
    low, high = row[f"{name}_low"], row[f"{name}_high"]
    return f" (95%: {low:{form}} to {'no limit' if math.isinf(high) else format(high, form)})"


def _curve(fit: Row, symbol: str) -> Iterator[str]:
    yield f"follows L = {fit['E']:.4f} + {fit['A']:.5g} {symbol}^-{fit['alpha']:.3f}."
    ends = interval(fit, "alpha")
    if ends:
        yield f"Alpha is {fit['alpha']:.3f}{ends}."


def _surface(fit: Row) -> Iterator[str]:
    terms = f"{fit['A']:.5g} N^-{fit['alpha']:.4f} + {fit['B']:.5g} D^-{fit['beta']:.4f}"
    yield f"follows L = {fit['E']:.4f} + {terms}."
    ends = interval(fit, "alpha")
    if ends:
        beta = f"{fit['beta']:.3f}{interval(fit, 'beta')}"
        yield f"Alpha is {fit['alpha']:.3f}{ends}, and beta {beta}."
    if not _has(fit, "optimal_params"):
        return
    yield (
        f"{fit['flops']:.3g} FLOPs are best spent on {fit['optimal_params']:.3g} parameters"
        f"{interval(fit, 'optimal_params', '.3g')} and {fit['optimal_tokens']:.3g} tokens, for a "
        f"loss of {fit['optimal_loss']:.4f}."
    )
    yield f"The best size grows as compute^{fit['params_exponent']:.2f}."


def fit_sentences(subject: str, fit: Row, unit: str = "nats", symbol: str = "D") -> Iterator[str]:
    """Describe a fit and its checks. `symbol` is the budget's: D for tokens, C for compute."""
    joint = _has(fit, "beta")
    if _has(fit, "alpha"):
        first, *rest = _surface(fit) if joint else _curve(fit, symbol)
        yield f"{subject} {first}"
        yield from rest
    else:
        yield f"{subject} has no fit."
    if _has(fit, "holdout_error"):
        yield (
            f"With the {'costliest run' if joint else 'longest horizon'} held out, its predicted "
            f"loss is off by {fit['holdout_error']:+.2g}{unit and ' '}{unit}."
        )
    if _has(fit, "E_without_shortest"):
        names = ("E", "alpha", "beta") if joint else ("E", "alpha")
        values = ", ".join(f"{name} = {fit[f'{name}_without_shortest']:.3f}" for name in names)
        left_out = "the shortest run of each size" if joint else "the shortest"
        yield f"Without {left_out}: {values}."
    if _has(fit, "lr_exponent"):
        yield (
            f"Over the {fit['lr_optima']} horizons at which the grid brackets it, the best lr goes "
            f"as D^{fit['lr_exponent']:.2f}{interval(fit, 'lr_exponent', '.2f')}."
        )
    if fit["note"]:
        yield f"Caution: {fit['note']}."


def isoflop_sentences(subject: str, fit: Row, minima: Sequence[Row]) -> Iterator[str]:
    if _has(fit, "exponent"):
        yield (
            f"For {subject}, the best size grows as compute^{fit['exponent']:.3f}"
            f"{interval(fit, 'exponent')}, over {fit['budgets']} budgets."
        )
    else:
        yield f"For {subject}, fewer than two budgets have their best size inside those tried."
    for row in minima:
        if row["at_edge"]:
            side = "largest" if row["size_to_add"] > row["best_params"] else "smallest"
            yield (
                f"At {row['flops']:.3g} FLOPs the {side} size is the best, so that budget is left "
                f"out. Add a model of about {row['size_to_add']:.2g} parameters."
            )


def trend_sentence(subject: str, trend: Row) -> str:
    name = trend["setting"]
    if not _has(trend, "tokens_exponent"):
        return f"For {subject}, the best {name} has no trend: {trend['note']}."
    words = (
        f"For {subject}, the best {name} goes as tokens^{trend['tokens_exponent']:.2f}"
        f"{interval(trend, 'tokens_exponent', '.2f')}"
    )
    if _has(trend, "params_exponent"):
        words += (
            f" and as parameters^{trend['params_exponent']:.2f}"
            f"{interval(trend, 'params_exponent', '.2f')}"
        )
    return (
        f"{words}. If that holds, a run of {trend['predicted_tokens']:.3g} tokens is best with "
        f"{trend['predicted']:.3g}{interval(trend, 'predicted', '.3g')}."
    )
