"""Winners that have the lowest or highest value that was tried of a setting."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from trunkline.studies.horizon.columns import is_modelled


def is_at_edge(value: Any, tried: "pd.Series[Any]") -> bool:
    """Only a number that was tuned has edges, and a setting at zero has nothing beyond it."""
    words = tried.astype(str)
    numbers = pd.to_numeric(words, errors="coerce")
    own = numbers[words == str(value)].min()
    return numbers.nunique() > 1 and own != 0 and own in (numbers.min(), numbers.max())


def edge_settings(line: pd.DataFrame, stage: pd.DataFrame, winner: Mapping[str, Any]) -> list[str]:
    """The settings at whose edge a winner lies, among all the values that its line tried.

    The lr moves most with the horizon, so it has to be bracketed within the winner's own `stage`.
    A model of the loss carries that over from the other horizons.
    """
    edges = [name for name, value in winner.items() if is_at_edge(value, line[name])]
    is_unbracketed = winner["lr"] in (stage["lr"].min(), stage["lr"].max())
    if is_unbracketed and not is_modelled(line) and "lr" not in edges:
        edges.insert(0, "lr")
    return edges


def edges_of(row: Mapping[Any, Any]) -> list[str]:
    """What `edge_settings` found for a row of the table of winners."""
    cell = row.get("edge_settings")
    return cell.split() if isinstance(cell, str) else []


def tuned_edges(line: pd.DataFrame, winners: pd.DataFrame) -> dict[str, list[float]]:
    """For each setting that a line tunes, the horizons whose winner lies at its edge."""
    found: dict[str, list[float]] = {}
    for row in winners.to_dict("records"):
        for name in edges_of(row):
            if line[name].nunique() > 1:
                found.setdefault(name, []).append(row["horizon"])
    return found
