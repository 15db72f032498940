"""The tables that set what a sweep predicted beside what it then measured.

The planner made the forecasts and proposed the mixes, before those runs began, and hands them on as
JSON. Only the laws of the evaluations are fitted here, to show what each corpus does for each.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from trunkline.analysis.columns import (
    compared_columns,
    leading,
    line_label,
    matching,
    tuned_columns,
)
from trunkline.analysis.mixes import EFFECT_COLUMNS, effects_table, held_out_correlation
from trunkline.analysis.winners import as_reported
from trunkline.store.store import Store
from trunkline.studies.horizon.spec import SPARE_RUNS
from trunkline.sweep.ladder import BackTest
from trunkline.sweep.measure import Measure, stored_score
from trunkline.sweep.mixing_law import fit_law

# Before the name of a corpus, and of an evaluation.
WEIGHT, MOST, SCORE = "weight_", "most_", "score_"
FORECAST = ["horizon", "params", "tokens", "loss", "loss_low", "loss_high", "measured", "reach"]
GAP = ["against", "gap", "gap_low", "gap_high", "verdict", "margin", "measured_gap"]
TO_ADD = ["params_to_add", "tokens_to_add"]
MIX = ["horizon", "searched", "trials", "held_out_correlation", "predicted", "measured"]


def _measured(best: pd.DataFrame, names: Mapping[str, str], horizon: float) -> float:
    return float(matching(as_reported(best), {**names, "horizon": horizon})["loss_mean"].mean())


def _forecast_row(
    found: Mapping[str, Any], runs: pd.DataFrame, best: pd.DataFrame
) -> dict[str, Any]:
    names, horizon, rival = found["names"], found["horizon"], found["baseline"]
    row = names | {key: found.get(key) for key in (*FORECAST, *GAP)}
    trained = matching(runs, names)[tuned_columns(runs)].to_dict("records")
    row |= {"measured": _measured(best, names, horizon)} | (trained[0] if trained else {})
    if rival:
        row["against"] = line_label(rival)
        row["measured_gap"] = row["measured"] - _measured(best, rival, horizon)
    return dict(row | dict(zip(TO_ADD, (found["rung_to_add"] or {}).values(), strict=False)))


def forecast_tables(
    forecasts: Sequence[Mapping[str, Any]], runs: pd.DataFrame, best: pd.DataFrame
) -> dict[str, pd.DataFrame]:
    names = compared_columns(runs)
    rows = [_forecast_row(found, runs, best) for found in forecasts]
    table = leading(rows, [*names, *tuned_columns(runs), *FORECAST, *GAP, *TO_ADD])
    tests = [
        found["names"] | {"of": of} | test
        for found in forecasts
        for of, key in (("loss", "back_tests"), ("gap", "gap_back_tests"))
        for test in found.get(key, ())
    ]
    return {
        "horizon_forecast": table.fillna({"against": "", "verdict": ""}),
        "horizon_back_tests": leading(tests, [*names, "of", *BackTest._fields]),
    }


def _title(measure: Measure, measures: Sequence[Measure]) -> str:
    is_alone = sum(other.evaluation == measure.evaluation for other in measures) == 1
    return measure.evaluation if is_alone else f"{measure.evaluation}: {measure.metric}"


def _trials(
    found: Mapping[str, Any], measures: Sequence[Measure], store: Store
) -> Iterator[dict[str, Any]]:
    for number, trial in enumerate(found["trials"], 1):
        row = found["names"] | {"trial": number, "identity": trial["identity"]}
        row |= {
            WEIGHT + n: share for n, share in zip(found["corpora"], trial["shares"], strict=True)
        }
        for measure in measures:
            score = stored_score(store, trial["identity"], trial["evaluations"], measure)
            row[SCORE + _title(measure, measures)] = math.nan if score is None else score
        yield row


def mix_tables(
    searches: Sequence[Mapping[str, Any]], runs: pd.DataFrame, best: pd.DataFrame, store: Store
) -> dict[str, pd.DataFrame]:
    rows, all_trials, effects = [], [], []
    for found in searches:
        corpora, measures = found["corpora"], [Measure(*each) for each in found["measures"]]
        trials = list(_trials(found, measures, store))
        all_trials += trials
        shares = np.array([trial["shares"] for trial in found["trials"]])
        titles = [_title(measure, measures) for measure in measures]
        scores = pd.DataFrame(trials)[[SCORE + title for title in titles]].to_numpy(float)
        losses = np.column_stack([m.as_loss(c) for m, c in zip(measures, scores.T, strict=True)])
        chosen = losses[:, : found["chosen"]]
        is_whole = np.isfinite(chosen).all(1)
        row = found["names"] | {"horizon": found["horizon"], "trials": int(is_whole.sum())}
        row["searched"] = "decay" if found["in_the_decay"] else "all"
        if found["shares"]:
            row["held_out_correlation"] = held_out_correlation(shares[is_whole], chosen[is_whole])
            values = found["predicted"], _measured(best, found["names"], found["horizon"])
            row["predicted"], row["measured"] = map(measures[0].as_loss, values)
            for prefix, key in ((WEIGHT, "shares"), (MOST, "most")):
                row |= {prefix + name: v for name, v in zip(corpora, found[key], strict=True)}
        rows.append(row)
        for measure, title, column in zip(measures, titles, losses.T, strict=True):
            known = np.isfinite(column)
            if known.sum() >= len(corpora) + SPARE_RUNS:
                own = effects_table([fit_law(shares[known], column[known])], [title], corpora)
                own = own.assign(effect=-measure.better * own["effect"], metric=measure.metric)
                effects += [found["names"] | each for each in own.to_dict("records")]
    names = compared_columns(runs)
    return {
        "horizon_mix": leading(rows, [*names, *MIX]),
        "horizon_mix_trials": leading(all_trials, [*names, "trial", "identity"]),
        "horizon_mix_effects": leading(effects, [*names, *EFFECT_COLUMNS, "metric"]),
    }
