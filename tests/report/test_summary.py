"""A summary's opening, from tables whose right answer is known."""

import html
import math
import re
from pathlib import Path

import pandas as pd
import pytest

from trunkline.report.findings import findings_table
from trunkline.report.health import Finding
from trunkline.report.page import page
from trunkline.studies import results
from trunkline.studies.horizon.analysis.sweep import sweep_tables
from trunkline.studies.horizon.columns import ranked
from trunkline.studies.published.tables import published_tables
from trunkline.studies.reference import unexplained
from trunkline.studies.summary import summary, write_partial_summary
from trunkline.tables.folder import TableFolder

HEADINGS = ["The answer", "How sure it is", "What to run next"]
HOSTILE = ["<script>*x*", "`a` | [b](c)", "# $x_{1$", "1. _under_"]
# Over three seeds it has a mean of zero, and makes a gap's interval 0.05 wide on each side.
NOISE = {1: -0.02, 2: 0.0, 3: 0.02}


def sweep(offsets, seeds=(1, 2, 3), best_lr=0.02, rates=(0.01, 0.02, 0.04), part="optimizer"):
    """Each line's loss is a power law plus its offset. All but the first have noise."""
    rows = [
        {"method": "sync", part: name, "horizon": tokens, "tokens": tokens, "seed": seed}
        | {"lr": lr, "beta1": 0.9, "beta2": 0.98, "params": 1000, "status": "completed"}
        | {"loss": 2 + 30 * tokens**-0.3 + offset + math.log(lr / best_lr) ** 2}
        | {"noise": NOISE[seed] * place}
        for place, (name, offset) in enumerate(offsets.items())
        for tokens in (1000, 2000, 4000, 8000)
        for lr in rates
        for seed in seeds
    ]
    runs = pd.DataFrame(rows)
    return runs.assign(loss=runs["loss"] + runs.pop("noise"))


def diverged(runs, where):
    return runs.assign(loss=runs["loss"].mask(where), status=runs["status"].mask(where, "diverged"))


def written(tables):
    """The tables as a summary gets them, which is from their files."""
    for name, table in tables.items():
        assert unexplained(name, table.columns) == []
    results.write(Path(), tables)
    return TableFolder(Path())


def of_sweep(runs):
    return {"horizon_runs": runs} | sweep_tables(ranked(runs))


def opening(section, tables):
    """The texts under the three headings that a summary opens with."""
    text = summary("Results", "", [section], written(tables))
    parts = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", text, re.MULTILINE | re.DOTALL))
    assert next(iter(parts)) == HEADINGS[0]
    return [parts.get(heading, "").strip() for heading in HEADINGS]


def test_a_clear_winner_is_named_after_a_word_on_fairness():
    answer, sure, following = opening("horizon", of_sweep(sweep({"adamw": 0, "muon": -0.2})))
    assert answer.startswith("The comparison was fair: the optimizers had equal budgets")
    assert "muon reaches a lower validation loss than adamw" in answer
    assert "At 8,000 tokens, muon is lower by 0.2 nats (95%: 0.15 to 0.25)" in answer
    assert re.search(r"adamw needs 1\.\d\d times as many tokens as muon", answer)
    assert "rests on 3 seeds. They also chose the best settings" in sure
    assert "add `16000` to `horizons`" in following
    assert not re.search(r"sync|\b(line|arm|trunk|horizon)s?\b", answer + sure)


def test_a_lead_within_the_noise_is_a_tie():
    answer, sure, following = opening("horizon", of_sweep(sweep({"adamw": 0, "muon": -0.02})))
    assert "adamw is tied with muon in validation loss" in answer
    assert "Neither is shown to need fewer tokens" in answer
    assert "lower" not in answer
    assert "not that they are equal" in sure
    assert "`winner_seeds: [4, 5, 6, 7, 8, 9]`" in following


def test_each_rival_of_a_baseline_gets_its_own_verdict():
    runs = sweep({"adamw": 0, "muon": -0.3, "lion": 0.5, "soap": 0.01})
    answer, _, _ = opening("horizon", of_sweep(runs.assign(baseline=runs["optimizer"] == "adamw")))
    assert (
        "muon reaches a lower validation loss than adamw, and adamw reaches a lower validation "
        "loss than lion, and soap is tied with adamw. Taken over the budgets, muon needs fewer "
    ) in answer


def test_one_seed_claims_no_difference():
    runs = sweep({"adamw": 0, "muon": -0.2}, seeds=[2])
    answer, sure, following = opening("horizon", of_sweep(runs))
    assert "muon ended with a lower validation loss than adamw. That is from one seed" in answer
    assert not re.search("reaches|needs|95%|tied", answer)
    assert "One seed gives no interval" in sure
    assert "`winner_seeds: [3, 4, 5]`" in following


@pytest.mark.parametrize(("best_lr", "beyond"), [(0.1, "0.08"), (0.001, "0.005")])
def test_a_winner_at_the_edge_is_said_before_any_number(best_lr, beyond):
    runs = sweep({"adamw": 0, "muon": -0.2}, best_lr=best_lr)
    answer, _, following = opening("horizon", of_sweep(runs))
    before = re.split(r"\d", answer)[0]
    assert before.startswith("**The comparison was not fair")
    assert "For adamw and muon, the best value of lr is" in before
    assert f"add `{beyond}` to its values in the `grid`" in following
    assert "`horizons`" not in following


def test_unequal_tuning_is_said_first_and_mended_next():
    runs = sweep({"adamw": 0, "muon": -0.2}, rates=(0.01, 0.02, 0.04, 0.08))
    answer, _, following = opening("horizon", of_sweep(runs.query("optimizer=='muon' or lr<0.05")))
    assert re.match(r"\*\*The comparison was not fair.*\n\n- muon tried 4 settings", answer)
    assert "a `grid` of 4 configurations" in following


def test_mixes_without_a_shared_measure_are_not_ranked():
    answer, _, following = opening("horizon", of_sweep(sweep({"a": 0, "b": -1}, part="mix")))
    assert "These losses cannot rank" in answer
    assert "lower" not in answer
    assert "`choose_by: shared`" in following


def test_where_all_runs_diverged_there_is_no_answer():
    runs = sweep({"adamw": 0, "muon": 0})
    answer, sure, following = opening("horizon", of_sweep(diverged(runs, runs["lr"] > 0)))
    assert answer.startswith("**There is no answer: 72 of 72 runs diverged**")
    assert sure == ""
    assert "add `0.00333` to the values of `lr`" in following


def test_a_rival_that_diverged_at_the_end_is_compared_where_it_did_not():
    runs = sweep({"adamw": 0, "muon": -0.2})
    runs = diverged(runs, (runs["optimizer"] == "muon") & (runs["tokens"] == 8000))
    answer, _, following = opening("horizon", of_sweep(runs))
    assert "at 4,000 tokens (the largest budget compared), muon reaches" in answer
    assert "There is no result for muon at 8,000 tokens" in answer
    assert "Give muon a lower learning rate" in following


def test_a_single_line_gives_its_best_settings_and_their_lead():
    answer, sure, _ = opening("horizon", of_sweep(sweep({"adamw": 0})))
    assert answer.startswith(f"**The best validation loss is {2 + 30 * 8000**-0.3:.4f} nats at 8,")
    assert "lr 0.02 did best among 3 configurations" in answer
    assert f"by {math.log(2) ** 2:.3g} nats" in sure


def test_optimizers_at_two_sizes_are_counted_and_the_sizes_are_no_contest():
    small = sweep({"adamw": 0, "muon": -0.2}).assign(model="small")
    large = sweep({"adamw": -1, "muon": -1.01}).assign(model="large", params=4000)
    runs = pd.concat([small, large], ignore_index=True)
    runs = runs.assign(
        horizon=runs["horizon"] // 1000, tokens=runs["tokens"] * runs["params"] // 1000
    )
    answer, _, _ = opening("horizon", of_sweep(runs))
    assert answer.startswith("The comparison was fair")
    assert "Of 8 comparisons of muon with adamw" in answer
    assert "muon is lower in 4, and 4 are ties" in answer


def test_the_best_size_at_an_edge_is_not_called_the_best():
    parts = [
        sweep({f"n{size}": -math.log(size) / 10}, part="model").assign(params=size)
        for size in (1000, 2000, 4000)
    ]
    runs = pd.concat(parts, ignore_index=True)
    runs = runs.assign(horizon=runs["tokens"] * 6e4, flops=runs["tokens"] * 6e4)
    answer, _, following = opening("horizon", of_sweep(runs))
    assert "the largest one tried (about 4,000 parameters), so the true best may lie" in answer
    assert "a size of about 8,000 parameters" in following


def shown_text(section, tables):
    """A summary's page, with no tags but those that the summary itself may use."""
    Path("summary.md").write_text(summary("Results", "", [section], written(tables)))
    body = page(Path(), {}).split("<body>")[1]
    assert not re.search(r"<(script|a |ol)", body)
    assert body.count("<h1>") == 1
    assert "**" not in body
    return html.unescape(re.sub("<[^>]+>", "", body))


def test_hostile_names_of_lines_stay_text():
    runs = sweep({name: -place / 2 for place, name in enumerate(HOSTILE)}, best_lr=0.1)
    text = shown_text("horizon", of_sweep(runs))
    for name in HOSTILE[:-1]:
        assert f"{name} against {HOSTILE[-1]}." in text


def test_hostile_names_stay_text_in_the_keys_that_are_advised():
    pairs = published_tables()["oom_pairs"].query("resident_success == 0").head(1)
    text = shown_text("oom", {"oom_pairs": pairs.assign(source_config_id=HOSTILE[1])})
    assert f'boundary: {{configurations: ["{HOSTILE[1]}"]}}' in text


def test_partial_results_say_so_first_and_advise_only_to_finish():
    written(of_sweep(sweep({"adamw": 0, "muon": -0.2}, best_lr=0.1)))
    write_partial_summary(Path(), ["horizon"], "horizon: 72 of 90 runs", demonstration=True)
    text = Path("summary.md").read_text()
    assert text.startswith("# Partial results\n\n**These results are partial**")
    assert "## How sure it is\n\n**This study is a demonstration" in text
    assert "Let the study finish" in text
    assert "Widen the search" not in text


def test_all_kinds_answer_before_any_gives_details_and_an_error_is_not_buried():
    tables = published_tables() | of_sweep(sweep({"adamw": 0}))
    tables["horizon_audit"] = findings_table([Finding("a", "non_finite", "error", "it is NaN")])
    text = summary("Results", "", ["horizon", "oom"], written(tables))
    assert re.findall(r"^## (.*)", text, re.MULTILINE)[:4] == [*HEADINGS, "Pretraining in detail"]
    assert text.index("in 3 of 6 configurations") < text.index("## How sure it is")
    assert text.index("found 1 error") < text.index("## What to run next")


def test_rescues_in_few_configurations_are_no_general_claim():
    answer, sure, following = opening("oom", {"oom_pairs": published_tables()["oom_pairs"]})
    assert "resident failed in 3 of 6 configurations, and the reverse happened in none" in answer
    assert "peak memory was 7,060.9 MiB higher than release's (95%: 1,797.6 to 12,324.1)." in answer
    assert "2.22 seconds lower than release's (95%: -9.38 to 13.82), which is a tie" in answer
    assert "p = 0.25. So the outcomes hold for these configurations, and do not show" in sure
    assert "needs at least 6 in which only one side finishes, and has 3" in following


def variants(seeds=3, **cells):
    pairs = published_tables()["variants"].query("status_a == status_b == 'completed'")
    pairs = pairs.iloc[[0] * seeds].assign(
        variant="plain",
        identity="0f",
        seed=range(seeds),
        verdict="agrees",
        peak_mib_a=99.5,
        peak_ratio=[0.5, 0.51, 0.49][:seeds],
        time_ratio=[0.9, 1.0, 1.05][:seeds],
    )
    return {"variants": pairs.assign(**cells), "variants_longest": pd.DataFrame(columns=["arm"])}


def test_a_variant_saves_only_what_its_intervals_show():
    answer, _, following = opening("variants", variants())
    agreement, memory, time = filter(None, answer.splitlines())
    assert "gives the same first loss and gradient" in agreement
    assert "peak memory is 0.50 times" in memory
    assert "it is lower in 1 of 1 set-up" in memory
    assert "it is tied in 1 of 1 set-up" in time
    assert "`seeds: [0, 1, 2, 3, 4, 5]`" in following
    assert "`longest: {cap_mib: 100}`" in following


def test_arms_that_differ_are_said_to_before_their_ratios():
    answer, _, _ = opening("variants", variants(seeds=1, verdict="differs", steps_b=1))
    assert answer.startswith("**The comparison was not at equal budgets** in plain")
    assert answer.index("does not compute the same") < answer.index("0.50")
    assert answer.count("That is from one seed") == 2


def test_arms_that_never_both_finish_are_not_compared():
    failed = {"status_a": "oom", "verdict": "incomplete", "peak_ratio": None, "time_ratio": None}
    answer, _, _ = opening("variants", variants(**failed))
    assert "cannot be compared" in answer
    assert "`loss=nll` ran out of memory and `loss=chunked_nll` finished" in answer


def finetunes(lead_ends, seeds=(1, 2), **cells):
    """Three rates, of which the highest wins by 0.1."""
    same = {"identity": "0f", "base": "org/model", "status": "completed", "line": "", "steps": 8}
    same |= {"tokens": 800, "passes": 1, "tokens_per_second": 9, "first_loss": 3, "final_loss": 1}
    same |= {"base_val_loss": 2.5, "final_val_loss": 2, "best_step": 8, "validation_rows": 12}
    same |= dict.fromkeys(["rows", "rows_cut", "rows_without_targets", "rows_left_out"], 0)
    rows = [
        {"lr": lr, "configuration": f"lr={lr}", "val_loss": loss, "winner": lr == 0.4, "seed": seed}
        for lr, loss in {0.1: 2.3, 0.2: 2.1, 0.4: 2.0}.items()
        for seed in seeds
    ]
    runs = pd.DataFrame(rows).assign(**same, validation_rows_trained=0).assign(**cells)
    best = runs[["line", "lr", "configuration", "val_loss"]].tail(1)
    best = best.assign(seeds=len(seeds), configs=3, at_grid_edge=True, edge_settings="lr")
    best = best.assign(runner_up="lr=0.2", lead=0.1, lead_low=lead_ends[0], lead_high=lead_ends[1])
    return {"finetune": runs, "finetune_best": best}


@pytest.mark.parametrize(
    ("ends", "seeds", "verdict", "advice"),
    [
        ((0.05, 0.15), (1, 2), "It beats the next best, lr=0.2, by 0.1000", None),
        ((-0.1, 0.3), (1, 2), "It is **tied** with lr=0.2", "`seeds: [1, 2, 3, 4]`"),
        ((None, None), (1,), "with one seed, which may be luck", "`seeds: [1, 2, 3]`"),
    ],
)
def test_a_finetunes_lead_is_called_what_its_interval_shows(ends, seeds, verdict, advice):
    answer, _, following = opening("finetune", finetunes(ends, seeds))
    assert "took its loss on held-out rows from 2.5000 to 2.0000" in answer
    assert verdict in answer
    assert "add `0.8` to its values" in following
    assert advice in following if advice else "seeds" not in following


def test_a_finetune_that_made_things_worse_says_so():
    answer, _, following = opening("finetune", finetunes((0.05, 0.15), base_val_loss=1.9))
    assert "**Fine-tuning org/model did not help**" in answer
    assert "an `lr` of `0.0333`" in following


def evaluations(metric, ends, **cells):
    """Mix b scores 0.1 more than mix a."""
    same = {"evaluation": "test", "metric": metric, "horizon": 10, "tokens": 1000}
    same |= {"seeds": 3, "items": 50}
    best = pd.DataFrame({"line": ["sync, a", "sync, b"], "method": "sync", "mix": ["a", "b"]})
    best = best.assign(**same, mean=[0.5, 0.6], low=[0.4, 0.5], high=[0.6, 0.7], chance=None)
    gap = {"a": "sync, a", "b": "sync, b", "gap": 0.1, "gap_low": ends[0], "gap_high": ends[1]}
    return {
        "evaluations_best": best.assign(**cells),
        "evaluations_gaps": pd.DataFrame([same | gap]),
        "evaluations_audit": findings_table([]),
    }


@pytest.mark.parametrize(
    ("metric", "ends", "verdict"),
    [
        ("bits_per_byte", (0.05, 0.15), "0.5 bits per byte. It is better than b."),
        ("acc", (0.05, 0.15), "an accuracy of 0.6. It is better than a."),
        ("mine", (0.05, 0.15), "0.6 in mine. It is higher than a."),
        ("acc", (-0.1, 0.3), "It is tied with a."),
        ("acc", (None, None), "With one seed, its lead over a may be luck."),
    ],
)
def test_an_evaluation_knows_which_way_is_better_and_what_is_a_tie(metric, ends, verdict):
    answer, _, _ = opening("evaluations", evaluations(metric, ends))
    assert answer.endswith(verdict)


def test_imported_runs_are_not_ranked():
    runs = pd.DataFrame({"run": HOSTILE[:2], "val_loss": [2.5, 3.0], "tokens": [None, 5]})
    tables = {"imported_runs": runs.assign(last_step=9, tail_loss=2.0)}
    answer, sure, following = opening("imported", tables)
    assert "2 runs from elsewhere, and ranks none" in answer
    assert "same tokenizer" in sure
    assert "`tokens_per_step`" in following
    assert HOSTILE[0] in shown_text("imported", tables)
