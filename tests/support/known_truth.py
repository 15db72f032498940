"""Studies whose results are drawn from a known law, and a check of all that is said of them.

The searches, the rounds of seeds, the tables and the summary are the real ones. Each study gives a
list of `Outcome`s: for each interval whether it held the truth, and for each verdict whether it was
wrong. What a summary must never do, it asserts. `python -m tests.support.known_truth N` counts them
over N studies.
"""

import math
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from trunkline.analysis.comparison import tokens_for
from trunkline.plan.section import WinningLine
from trunkline.report.findings import findings_table
from trunkline.report.forecasts import checked_words
from trunkline.studies import results
from trunkline.studies.evaluations.comparison import Measured
from trunkline.studies.evaluations.scored_runs import Point
from trunkline.studies.evaluations.tables import score_tables
from trunkline.studies.finetune.spec import FinetuneStudy
from trunkline.studies.finetune.tables import comparison_of, with_winners
from trunkline.studies.horizon.findings import sweep_tables
from trunkline.studies.summary import summary
from trunkline.sweep.grids import label
from trunkline.sweep.ladder import Rung, forecast_of
from trunkline.sweep.lines import Line
from trunkline.sweep.measure import Measure
from trunkline.sweep.mixing_law import MixingLaw, best_shares, designed_shares, fit_law, mean_loss
from trunkline.sweep.policies import prune
from trunkline.sweep.scales import lattice
from trunkline.sweep.search import Search, Span
from trunkline.sweep.starts import Starts
from trunkline.sweep.verdicts import Rival, seed_until_decided
from trunkline.tables.folder import TableFolder

NUMBER = r"([-+]?[\d.]+(?:e[-+]\d+)?)"
CLAIM = re.compile(
    r"\*\*(\w+) (?:is (better|worse|equivalent|higher|lower) \w+|against) (\w+)"
    rf"(?: is undecided)?\*\* in ([^:]+): {NUMBER} against {NUMBER}, "
    rf"a gap of {NUMBER} ?([a-z ]*?) ?(?:\(95%: {NUMBER} to {NUMBER}\) )?over (\d+) seed"
)
METRICS = {"text": "bits_per_byte", "task": "acc", "answers": "exact_match", "own": "loss"}
SHARES = ("task", "answers")


class Outcome(NamedTuple):
    kind: str
    held: bool
    # None for an interval that has no verdict.
    wrong: bool | None = None


def is_wrong(verdict, truth, margin=math.nan, better=-1):
    right = {"better": truth * better > 0, "worse": truth * better < 0, "undecided": True}
    right |= {"higher": truth > 0, "lower": truth < 0, "equivalent": abs(truth) < margin}
    return not right[verdict]


def rival(name, outcome, rates=(1,), seeds=(0,), horizons=(1,), is_baseline=False, extend=False):
    line = Line(parts={}, names={"line": name}, grids=[], lattices={}, horizons=[], place="")
    search = Search(["lr"], [(rate,) for rate in rates], seeds, horizons, outcome)
    search.span = lambda config, horizon: Span(config, 0.9 * horizon, horizon)
    search.lattices = {"lr": lattice("lr", rates)} if extend else {}
    return Rival(line, search, is_baseline, None)


def searched_runs(draw, horizons):
    """Search a few lines. Each has a speed-up, a best rate, and noise of three kinds."""
    noise, width = 10 ** draw.uniform(-3, -2), 10 ** draw.uniform(-3, -1.5)
    seeds, has_baseline = list(range(draw.integers(1, 4))), draw.random() < 0.6
    rule = draw.choice(["none", "list", "until"] if len(seeds) > 1 else ["list", "until"])
    fresh = [10 + n for n in range({"none": 0, "list": draw.integers(2, 6), "until": 16}[rule])]
    policy, extend = draw.choice(["none", "race"]), draw.random() < 0.3
    errors, laws, rivals = {}, {}, []

    def error(*key):
        return errors.setdefault(key, draw.normal(0, noise))

    for name in "abc"[: draw.integers(2, 4)]:
        gain = math.exp(draw.choice([0, 0, 1, -1]) * noise * draw.uniform(2, 30))
        best = 0.004 * 2.0 ** draw.integers(-1, 2)

        def law(lr, tokens, gain=gain, best=best):
            return 2 + 30 * (tokens * gain) ** -0.3 + width * math.log2(lr / best) ** 2

        def outcome(run, name=name, law=law):
            own = error(name, run.config, run.seed) + error(name, run) / 2
            return law(*run.config, run.horizon) + error(run.seed) + own

        laws[name], rates = law, [0.001 * 2**step for step in range(draw.integers(3, 6))]
        is_baseline = has_baseline and name == "a"
        rivals.append(rival(name, outcome, rates, seeds, horizons, is_baseline, extend))
    prune([each.search for each in rivals], policy, fresh, True, rule == "until")
    cells = {"margin": round(noise * draw.uniform(1, 4), 5), "most_seeds": 16}
    if rule == "until":
        seed_until_decided(rivals, fresh, cells["margin"], False)
    rows = [
        {"line": each.line.name, "lr": run.config[0], "horizon": run.horizon, "seed": run.seed}
        | {"loss": each.search.outcome(run), "winner_seed": run.seed in fresh}
        | ({"baseline": each.is_baseline} if has_baseline else {})
        for each in rivals
        for run in each.search.asked
    ]
    truth = {
        (each.line.name, horizon): laws[each.line.name](*winner, horizon)
        for each in rivals
        for horizon, winner in each.search.winners.items()
    }
    return pd.DataFrame(rows).assign(**cells if rule == "until" else {}), truth


def read_back(section, tables, gaps):
    """Check that each claim of a summary is a row of `gaps`, and return the claims."""
    with tempfile.TemporaryDirectory() as folder:
        results.write(Path(folder), tables)
        text = summary("Results", "", [section], TableFolder(Path(folder)))
    assert not re.search(r"\b(inf|nan|tied?|None)\b", text), text
    claims = CLAIM.findall(text.partition("## How sure")[0])
    assert claims, text
    for b, verdict, a, _, *numbers, _, low, high, seeds in claims:
        rows = gaps[(gaps["a"] == a) & (gaps["b"] == b) & (gaps["seeds"] == int(seeds))]
        rows = rows[rows["verdict"] == (verdict or "undecided")]
        said = np.array([*numbers, low or "nan", high or "nan"], float)
        known = rows[["value_b", "value_a", "gap", "gap_low", "gap_high"]].to_numpy(float)
        tolerance = np.r_[6e-5, 6e-5, 0.006 * abs(said[2:])]
        assert (~(abs(known - said) > tolerance)).all(axis=1).any(), text
    return claims


def gap_outcomes(kind, runs, gaps, truth):
    kind += " until decided" if "margin" in runs else ""
    for row in gaps.to_dict("records"):
        assert row["seeds"] <= (runs[runs["winner_seed"]]["seed"].nunique() or 3), "no tuning seed"
        is_asked = "baseline" not in runs or row["a"] == "a"
        if "margin" in runs and is_asked:
            assert row["verdict"] != "undecided" or row["seeds"] == 16
        gap = truth[row["b"], row["horizon"]] - truth[row["a"], row["horizon"]]
        wrong = is_wrong(row["verdict"], gap, row["margin"])
        yield Outcome(kind, row["gap_low"] <= gap <= row["gap_high"], wrong)


def sweep_study(draw):
    horizons = [10_000 * 2**step for step in range(draw.integers(1, 5))]
    runs, truth = searched_runs(draw, horizons)
    runs = runs.assign(method="", tokens=runs["horizon"], beta1=0.9, beta2=0.9, params=1000)
    tables = {"horizon_runs": runs.assign(status="completed")} | sweep_tables(runs)
    gaps = tables["horizon_comparison"]
    assert {claim[7] for claim in read_back("horizon", tables, gaps)} == {"nats"}
    yield from gap_outcomes("gap of a sweep", runs, gaps, truth)
    for row in gaps.dropna(subset="token_speedup_low").to_dict("records"):
        theirs = np.array([truth[row["b"], horizon] for horizon in horizons])
        needed = tokens_for(truth[row["a"], row["horizon"]], np.array(horizons), theirs)
        speedup, low, high = (
            row["horizon"] / needed,
            row["token_speedup_low"],
            row["token_speedup_high"],
        )
        if not math.isnan(speedup):
            yield Outcome("speed-up", low <= speedup <= high)


def finetune_tables_of(runs):
    """Fill in a fine-tune's tables around runs with a line, settings, a seed and a `val_loss`."""
    same = {"identity": "", "base": "org/model", "status": "completed", "steps": 8, "tokens": 800}
    same |= {"passes": 1, "tokens_per_second": 9, "first_loss": 3, "final_loss": 1, "best_step": 8}
    same |= {"base_val_loss": 2.5, "final_val_loss": 2, "validation_rows": 12, "winner_seed": False}
    counts = ("rows_cut", "rows_without_targets", "rows_left_out", "validation_rows_trained")
    same |= dict.fromkeys(("rows", *counts), 0) | {"lora_rank": None}
    same |= {"trained_by": "sft", "start": ""}
    runs = runs.assign(**{name: value for name, value in same.items() if name not in runs})
    settings = [name for name in ("lr", "lora_rank", "lora", "data_max_rows") if name in runs]
    tuned = [name for name in settings if runs[name].nunique(dropna=False) > 1]
    names = [label(row, tuned) for row in runs.replace({math.nan: None}).to_dict("records")]
    runs, best = with_winners(runs.assign(tuned=" ".join(tuned), configuration=names), settings)
    return {"finetune": runs, "finetune_best": best, "finetune_comparison": comparison_of(runs)}


def finetune_study(draw):
    runs, truth = searched_runs(draw, [10_000])
    tables = finetune_tables_of(runs.rename(columns={"loss": "val_loss"}).drop(columns="horizon"))
    gaps = tables["finetune_comparison"].assign(horizon=10_000)
    assert {claim[7] for claim in read_back("finetune", tables, gaps)} == {"nats"}
    yield from gap_outcomes("gap of a fine-tune", runs, gaps, truth)


def carried_seeds(won):
    """Ask the planner which seeds a later stage tunes on, and which it keeps fresh."""
    starts = Starts(None)
    for name, runs in won.groupby("line"):
        fresh = list(runs[runs["winner_seed"]]["seed"])
        starts._carried.append(
            WinningLine(name, False, dict.fromkeys(runs["seed"]), True, fresh, None)
        )
    study = starts.carried_on(FinetuneStudy.model_construct(), picks_winners=True)
    return study.all_seeds, study.fresh_seeds


def stages_study(draw):
    """A stage that is chosen by accuracy goes on from each line's winner, and inherits its luck."""
    first, truth = searched_runs(draw, [10_000])
    first = finetune_tables_of(first.rename(columns={"loss": "val_loss"}).drop(columns="horizon"))
    won = first["finetune"].query("winner")
    (seeds, fresh), losses = carried_seeds(won), won.set_index(["line", "seed"])["val_loss"]
    measure = Measure("dev", "exact_match", higher_is_better=True)
    inherited, noise, rows, means = draw.uniform(0, 1), 10 ** draw.uniform(-3, -2), [], {}
    for name in won["line"].unique():
        errors, best = {}, 2.0 ** draw.integers(0, 3)

        def law(lr, loss, best=best):
            return 0.6 - inherited * (loss - 3.9) - noise * math.log2(lr / best) ** 2

        def outcome(run, name=name, law=law, errors=errors):
            own = errors.setdefault(run, draw.normal(0, noise))
            return measure.as_loss(law(*run.config, losses[name, run.seed]) + own)

        search = rival(name, outcome, (1, 2, 4), seeds).search
        prune([search], "none", fresh, True)
        means[name] = law(*search.winners[1], truth[name, 10_000])
        rows += [
            {"line": name, "parent_line": name, "lr": run.config[0], "seed": run.seed}
            | {"score": measure.as_loss(outcome(run)), "winner_seed": run.seed in fresh}
            for run in search.asked
        ]
    named = {"measure": "dev: exact_match", "unit": "", "higher_is_better": True, "val_loss": 2.0}
    tables = finetune_tables_of(pd.DataFrame(rows).assign(**named))
    gaps = tables["finetune_comparison"]
    assert {claim[7] for claim in read_back("finetune", tables, gaps)} == {""}
    for row in gaps.to_dict("records"):
        assert row["seeds"] == len(fresh or seeds)
        assert not set(fresh) & set(won[~won["winner_seed"]]["seed"]), "a tuning seed counts"
        gap = means[row["b"]] - means[row["a"]]
        wrong = is_wrong(row["verdict"], gap, better=1)
        yield Outcome("gap of a later stage", row["gap_low"] <= gap <= row["gap_high"], wrong)


def _scores(draw, kind, seeds):
    """Draw two lines' scores on one evaluation, as [seeds, items], each with its true mean."""
    items = 1 if kind == "own" else draw.integers(30, 400)
    level, of_seeds, hardness = (
        draw.uniform(-0.6, 1.2),
        draw.uniform(0, 0.3),
        draw.normal(0, 1, items),
    )
    for skill in (level, level + draw.choice([0, 0, 1, -1]) * draw.uniform(0, 0.8)):
        own = skill + draw.normal(0, of_seeds, (seeds, 1)) + draw.normal(0, 0.2, items)
        if kind == "own":
            # An error rate, which the function returns as one number under the name `loss`.
            yield 0.2 + (skill + draw.normal(0, 0.3, (seeds, 1))) / 20, 0.2 + skill / 20
        elif kind in SHARES:
            hits = own - hardness + draw.normal(0, 0.5, (seeds, items)) > 0
            yield hits * 1.0, stats.norm.cdf(skill / math.hypot(of_seeds, 0.2, 1, 0.5))
        else:
            yield 4 + (own + hardness + draw.normal(0, 0.1, (seeds, items))) / 4, 4 + skill / 4


def evaluations_study(draw):
    seeds, found, truth = draw.integers(2, 6), {}, {}
    kinds = {f"e{n}": draw.choice(list(METRICS)) for n in range(draw.integers(1, 6))}
    for name, kind in kinds.items():
        metric = METRICS[kind]
        for line, (values, truth[name, line]) in zip("ab", _scores(draw, kind, seeds), strict=True):
            point = Point({"mix": line}, 1, 100, dict.fromkeys(range(seeds), ""))
            chance = 0.1 if kind == "task" else math.nan
            each = Measured(point, dict(enumerate(values)), np.ones(values.shape[1]), chance)
            found.setdefault((name, metric), []).append(each)
    tables = score_tables(found, [name for name, kind in kinds.items() if kind == "own"])
    tables["evaluations_audit"] = findings_table([])
    if (
        not any(kind == "task" for kind in kinds.values())
        or tables["evaluations_best"]["low"].min() > 0.1
    ):
        claims = read_back("evaluations", tables, tables["evaluations_gaps"])
        assert {claim[7] for claim in claims} == {""}, "none of these is in nats"
    for row in tables["evaluations_best"].to_dict("records"):
        kind = kinds[row["evaluation"]]
        assert 0 <= row["low"] < row["high"] <= (1 if kind in SHARES else math.inf)
        yield Outcome(
            f"score: {kind}", row["low"] <= truth[row["evaluation"], row["line"]] <= row["high"]
        )
    for row in tables["evaluations_gaps"].to_dict("records"):
        kind, gap = (
            kinds[row["evaluation"]],
            truth[row["evaluation"], "b"] - truth[row["evaluation"], "a"],
        )
        wrong = is_wrong(row["verdict"], gap, better=1 if kind in SHARES else -1)
        yield Outcome(f"gap of scores: {kind}", row["gap_low"] <= gap <= row["gap_high"], wrong)


def ladder_study(draw):
    """Two lines follow a law of no form that is fitted, with a gap that shrinks, and with noise."""
    noise, bend = 10 ** draw.uniform(-3.3, -2.3), draw.uniform(0, 0.3)
    alpha, beta = draw.uniform(0.2, 0.45, 2)
    lead, shrinking = draw.choice([0, 1, -1]) * draw.uniform(0, 0.06), draw.uniform(0, 0.7)

    def run(name, size, ratio):
        by_size, by_tokens = size**-alpha, (size * ratio / 20) ** -beta
        loss = 1.8 + by_size + by_tokens + bend * by_size * by_tokens
        return loss + (name == "b") * lead * size**-shrinking + draw.normal(0, noise)

    sizes, ratios = 2.0 ** np.arange(draw.integers(3, 6)), 10 * 2 ** np.arange(draw.integers(2, 5))
    a, b = (
        {
            (size, ratio): Rung(1e7 * size, 1e7 * size * ratio, loss, {(): loss})
            for size in sizes
            for ratio in ratios
            for loss in [run(name, size, ratio)]
        }
        for name in "ab"
    )
    size, ratio = sizes[-1] * draw.uniform(2, 8), draw.choice(ratios)
    found, loss = forecast_of(b, [], 1e7 * size, 1e7 * size * ratio, a), run("b", size, ratio)
    said = checked_words(found | {"measured": loss}, "b", "nats")
    is_held = found["loss_low"] <= loss <= found["loss_high"]
    assert ("held" in said) == is_held and f"{found['loss_high']:.4f}" in said
    yield Outcome("forecast of a loss", is_held)
    gap = lead * size**-shrinking
    wrong = is_wrong(found["verdict"], gap)
    yield Outcome("forecast of a gap", found["gap_low"] <= gap <= found["gap_high"], wrong)


def mix_study(draw):
    """A mix is found from noisy trials, and then set against equal shares on fresh seeds."""
    count, noise = draw.integers(2, 6), 10 ** draw.uniform(-3, -1.5)
    laws = [MixingLaw(3, draw.uniform(0, 0.2), draw.dirichlet([0.5] * count)) for _ in range(3)]
    shares, most = designed_shares(24, np.ones(count)), np.ones(count)
    fitted = [fit_law(shares, law(shares) + draw.normal(0, noise, 24)) for law in laws]
    mixes = {"a": shares[0], "b": best_shares(fitted, most)}
    truth = {(name, 10_000): mean_loss(laws, each) for name, each in mixes.items()}
    rows = [
        {"mix": name, "seed": seed, "loss": loss + draw.normal(0, noise), "winner_seed": seed > 0}
        for (name, _), loss in truth.items()
        for seed in range(4)
    ]
    runs = pd.DataFrame(rows).assign(method="", horizon=10_000, tokens=10_000, params=1000)
    runs = runs.assign(lr=0.01, beta1=0.9, beta2=0.9, measure="text: bits_per_byte")
    yield from gap_outcomes("gap of a mix", runs, sweep_tables(runs)["horizon_comparison"], truth)


STUDIES = (sweep_study, finetune_study, evaluations_study, stages_study, ladder_study, mix_study)


def outcomes(numbers, studies=STUDIES):
    """Count the intervals of each kind, the share that held, and that of wrong verdicts."""
    found = [o for n in numbers for o in studies[n % len(studies)](np.random.default_rng(n))]
    table = pd.DataFrame(found).astype({"wrong": float}).groupby("kind")
    return table.agg(intervals=("held", "size"), held=("held", "mean"), wrong=("wrong", "mean"))


if __name__ == "__main__":
    print(outcomes(range(int(sys.argv[1]))).round(4))
