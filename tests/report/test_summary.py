"""A summary's opening, from tables whose right answer is known."""

import html
import math
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import yaml
from scipy import stats

from tests.support.known_truth import finetune_tables_of
from tests.support.studies import finetune, plan
from trunkline.analysis.columns import ranked
from trunkline.plan.evaluations import Directions
from trunkline.report.findings import findings_table
from trunkline.report.health import Finding
from trunkline.report.summary import page
from trunkline.spec.figures import FigureOptions
from trunkline.studies import results
from trunkline.studies.horizon.audit import winner_findings
from trunkline.studies.horizon.findings import sweep_tables
from trunkline.studies.kinds import FIGURES, KINDS
from trunkline.studies.published.tables import published_tables
from trunkline.studies.reference import unexplained
from trunkline.studies.summary import summary, write_partial_summary
from trunkline.sweep.verdicts import verdict_of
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


def test_the_first_sentence_has_the_winner_and_the_size_of_its_lead():
    answer, sure, following = opening("horizon", of_sweep(sweep({"adamw": 0, "muon": -0.2})))
    assert answer.startswith(
        "At 8,000 tokens, **muon is better than adamw** in validation loss: 3.8239 against 4.0239, "
        "a gap of -0.2 nats (95%: -0.25 to -0.15) over 3 seeds."
    )
    assert re.search(r"its token speed-up is 1\.\d\d \(95%: 1\.\d\d to 1\.\d\d\)\.", answer)
    assert "seeds also chose the settings" in sure and "The comparison was fair" in sure
    assert "add `16000` to `horizons`" in following
    assert not re.search(r"sync|\b(line|arm|trunk|horizon)s?\b", answer + sure)


def test_a_lead_within_the_noise_is_undecided_and_says_what_would_decide_it():
    answer, sure, following = opening("horizon", of_sweep(sweep({"adamw": 0, "muon": -0.02})))
    assert "**muon against adamw is undecided** in validation loss: 4.0039 against 4.0239" in answer
    # With a gap of one sd, the t interval first leaves out zero at seven seeds.
    assert stats.t.ppf(0.975, 6) / 7**0.5 < 1 < stats.t.ppf(0.975, 5) / 6**0.5
    assert "About 7 seeds would decide it." in answer
    assert "which is undecided" in answer
    assert not re.search(r"better|worse|\btied?\b", answer)
    assert "Undecided does not mean equal" in sure
    assert "`winner_seeds: {margin: 0.02, most: 16}`" in following


def test_each_rival_of_a_baseline_gets_its_own_verdict():
    runs = sweep({"adamw": 0, "muon": -0.3, "lion": 0.5, "soap": 0.01})
    answer, _, _ = opening("horizon", of_sweep(runs.assign(baseline=runs["optimizer"] == "adamw")))
    assert re.findall(r"\*\*(.*?)\*\*", answer) == [
        "muon is better than adamw",
        "soap against adamw is undecided",
        "lion is worse than adamw",
    ]


def test_a_winner_that_has_only_a_bound_has_it_in_the_answer():
    answer, _, _ = opening("horizon", of_sweep(sweep({"adamw": 0, "muon": -1.9})))
    assert answer.endswith("By the mean losses, its token speed-up there is over 8.00.")


def test_one_seed_claims_no_difference():
    runs = sweep({"adamw": 0, "muon": -0.2}, seeds=[2])
    answer, sure, following = opening("horizon", of_sweep(runs))
    assert "is undecided** in validation loss: 3.8239 against 4.0239" in answer
    assert not re.search("better|worse|speed-up|95%", answer)
    assert "One seed gives no interval" in sure
    assert "`winner_seeds: {margin" in following


@pytest.mark.parametrize(("best_lr", "beyond"), [(0.1, "0.08"), (0.001, "0.005")])
def test_a_winner_at_the_edge_is_said_before_any_number_and_only_once(best_lr, beyond):
    runs = sweep({"adamw": 0, "muon": -0.2}, best_lr=best_lr)
    tables = of_sweep(runs)
    tables["horizon_audit"] = findings_table(winner_findings(runs, tables["horizon_best"]))
    answer, _, following = opening("horizon", tables)
    assert re.split(r"\d", answer)[0].startswith("**The comparison was not fair")
    assert "The best lr of adamw and muon is at an edge of the values tried." in answer
    assert f"add `{beyond}` to its values in the `grid`" in following
    assert "`horizons`" not in following
    text = summary("Results", "", ["horizon"], written(tables))
    assert len(re.findall("at an edge|lowest or highest lr", text)) == 1


def test_unequal_tuning_is_said_first_and_mended_next():
    runs = sweep({"adamw": 0, "muon": -0.2}, rates=(0.01, 0.02, 0.04, 0.08))
    answer, _, following = opening("horizon", of_sweep(runs.query("optimizer=='muon' or lr<0.05")))
    assert re.match(r"\*\*The comparison was not fair.*\n\n.*3 for adamw and 4 for muon", answer)
    assert "a `grid` of 4 configurations" in following


def test_what_the_search_chose_is_no_fault_of_the_study_and_no_other_cause_is_blamed():
    runs = sweep({"adamw": 0, "muon": -0.2}, rates=(0.01, 0.02, 0.04, 0.08))
    uneven = runs.query("lr < 0.05 or (optimizer == 'muon' and tokens == 8000)")
    # With three in the grid the fourth rate was added, and with four it was left out.
    for in_grid, is_pruned in ((3, False), (4, True)):
        answer, sure, _ = opening("horizon", of_sweep(uneven.assign(grid_configs=in_grid)))
        assert "not fair" not in answer
        assert ("left out part of the grid" in sure) == is_pruned


def test_mixes_without_a_shared_measure_are_not_ranked():
    answer, _, following = opening("horizon", of_sweep(sweep({"a": 0, "b": -1}, part="mix")))
    assert "cannot be ranked" in answer
    assert not re.search("better|worse|lower", answer)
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
    assert answer.startswith("At 4,000 tokens, **muon is better")
    assert "There is no result for muon at 8,000 tokens" in answer
    assert "Try a lower learning rate for muon" in following


def test_a_single_line_gives_its_best_settings_and_their_lead():
    answer, sure, _ = opening("horizon", of_sweep(sweep({"adamw": 0})))
    best = f"{2 + 30 * 8000**-0.3:.4f} nats"
    assert answer == f"**The best validation loss is {best}** at 8,000 tokens, with lr 0.02."
    assert f"a gap of -{math.log(2) ** 2:.3g} nats" in sure


def at_sizes(small, large):
    runs = pd.concat(
        [small.assign(model="small"), large.assign(model="large", params=4000)], ignore_index=True
    )
    return runs.assign(
        horizon=runs["horizon"] // 1000, tokens=runs["tokens"] * runs["params"] // 1000
    )


def test_optimizers_at_two_sizes_are_counted_and_the_sizes_are_no_contest():
    runs = at_sizes(sweep({"adamw": 0, "muon": -0.2}), sweep({"adamw": -1, "muon": -1.01}))
    answer, sure, _ = opening("horizon", of_sweep(runs))
    assert "The comparison was fair" in sure
    assert answer.startswith("At 32,000 tokens with large, **muon against adamw is undecided**")
    assert "Of 8 comparisons, muon is better in 4 and undecided in 4." in answer


def test_a_ladder_is_not_called_unfair_and_says_once_that_it_has_no_fit():
    runs = at_sizes(sweep({"adamw": 0}), sweep({"adamw": -1})).query("horizon < 4")
    text = summary("Results", "", ["horizon"], written(of_sweep(runs)))
    assert not re.search("fair|unequal|better than", text)
    assert text.count("three horizons with a winner") == 1


def test_summary_latex_and_figure_all_rest_on_the_fresh_seeds():
    runs = sweep({"adamw": 0, "muon": 0.1}).query("seed == 1 or lr == 0.02")
    runs = runs.assign(winner_seed=runs["seed"] > 1)
    runs.loc[(runs["optimizer"] == "muon") & (runs["seed"] == 1), "loss"] -= 0.5
    tables = of_sweep(runs)
    answer, _, _ = opening("horizon", tables)
    assert "4.1339 against 4.0239" in answer
    assert not (tables["horizon_comparison"]["token_speedup"] > 1).any()
    options = FigureOptions(labels={"muon": "Muon & \N{GREEK SMALL LETTER MU}P"})
    results.typeset(KINDS["horizon"], Path(), options)
    for name in ("best", "comparison"):
        typeset = Path(f"tables/horizon_{name}.tex").read_text()
        assert "4.1339" in typeset and r"Muon \& \ensuremath{\mu}P" in typeset
    panel = results.as_object(FIGURES["horizon"], Path(), options).axes[0]
    means = [line.get_ydata()[-1] for line in panel.lines if line.get_marker() in ("o", "s")]
    assert means == pytest.approx([4.0239, 4.1339], abs=1e-4)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_tables_for_latex_compile_whatever_the_names():
    names = [*HOSTILE, r"*\input{x}", "<b>|", "[β] 50% ~^\\", "日本"]
    written(of_sweep(sweep({name: -place / 2 for place, name in enumerate(names)})))
    written(evaluations("a_b", (0.05, 0.15), mix=names[-2:]) | finetunes(lines=names[:2]))
    for kind in ("horizon", "finetune", "evaluations"):
        results.typeset(KINDS[kind], Path())
    inputs = [rf"\input{{{path}}}\newpage" for path in Path("tables").glob("*.tex")]
    assert len(inputs) == 4
    lines = [r"\documentclass{article}\usepackage{booktabs}\begin{document}", *inputs]
    Path("paper.tex").write_text("\n".join([*lines, r"\end{document}"]))
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True)
    assert done.returncode == 0, done.stdout[-900:]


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
    body = page(Path(), HOSTILE[0], {}).split("<body>")[1]
    assert not re.search(r'<(script|a (?!href="#)|ol)', body)
    assert body.count("<h1>") == 1
    assert "**" not in body
    return html.unescape(re.sub("<[^>]+>", "", body))


def test_hostile_names_of_lines_stay_text():
    runs = sweep({name: -place / 2 for place, name in enumerate(HOSTILE)}, best_lr=0.1)
    text = shown_text("horizon", of_sweep(runs))
    for name in HOSTILE[:-1]:
        assert f"{HOSTILE[-1]} is better than {name} in" in text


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
    assert (
        "worse than release** in peak memory: a gap of +7,061 MiB (95%: +1,798 to +12,3" in answer
    )
    assert "undecided** in time: a gap of -2.22 seconds (95%: -13.8 to +9.38)" in answer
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
    memory, time = filter(None, answer.splitlines())
    assert "gives the same first loss and gradient" in memory
    assert "is better than `loss=nll`** in peak memory: a ratio of 0.50 (95%: 0.48 to" in memory
    assert "is undecided** in time" in time
    assert "`seeds: [0, 1, 2, 3, 4, 5]`" in following
    assert "`longest: {cap_mib: 100}`" in following


def test_arms_that_differ_are_said_to_before_their_ratios():
    answer, _, _ = opening("variants", variants(seeds=1, verdict="differs", steps_b=1))
    assert answer.startswith("**The comparison was not at equal budgets** in plain")
    assert answer.index("does not compute the same") < answer.index("0.50")
    assert answer.count("is undecided") == answer.count("over 1 seed") == 2


def test_arms_that_never_both_finish_are_not_compared():
    failed = {"status_a": "oom", "verdict": "incomplete", "peak_ratio": None, "time_ratio": None}
    answer, _, _ = opening("variants", variants(**failed))
    assert "cannot be compared" in answer
    assert "`loss=nll` ran out of memory and `loss=chunked_nll` finished" in answer


RATES = {(0.1, None): 2.3, (0.2, None): 2.1, (0.4, None): 2.0}


def finetunes(losses=RATES, noise=0.001, seeds=(1, 2), lines=("",), **cells):
    """`losses` are by lr and LoRA rank. The noise is in the last of them alone."""
    rows = [
        {"line": line, "lr": lr, "lora_rank": rank, "seed": seed, "identity": f"{line}{lr}{rank}"}
        | {"val_loss": loss + noise * (-1) ** seed * (loss == min(losses.values())) + place}
        for place, line in enumerate(lines)
        for (lr, rank), loss in losses.items()
        for seed in seeds
    ]
    return finetune_tables_of(pd.DataFrame(rows).assign(**cells))


@pytest.mark.parametrize(
    ("noise", "seeds", "verdict", "advice"),
    [
        (0.001, (1, 2), "**lr=0.4 is better than the next best (lr=0.2)**", None),
        (0.05, (1, 2), "(lr=0.2) is undecided**", "`seeds: [1, 2, 3, 4]`"),
        (0, (1,), "a gap of -0.1 nats over 1 seed", "`seeds: [1, 2, 3]`"),
    ],
)
def test_a_finetunes_lead_is_called_what_its_interval_shows(noise, seeds, verdict, advice):
    answer, sure, following = opening("finetune", finetunes(noise=noise, seeds=seeds))
    assert "took its loss on held-out rows from 2.5000 to 2.0000" in answer
    assert verdict in sure
    assert "add `0.8` to its values" in following
    assert advice in following if advice else "seeds" not in following


def test_a_finetune_that_made_things_worse_says_so():
    answer, _, following = opening("finetune", finetunes(base_val_loss=1.9))
    assert "**Fine-tuning org/model did not help**" in answer
    assert "an `lr` of `0.0333`" in following


def test_the_methods_of_one_grid_are_each_judged_on_their_own_values():
    lora = {(0.1, 4): 2.2, (0.2, 4): 2.0, (0.4, 4): 2.1, (0.8, 4): 2.3}
    answer, _, following = opening("finetune", finetunes(lora | {(0.01, None): 2.05}))
    assert answer.startswith("**The comparison was not fair")
    assert "4 for the runs with a lora_rank and 1 for the runs with no lora_rank" in answer
    assert "add `0.00333` and `0.03` to its values" in following
    tables = finetunes(lora | {(0.01, None): 2.05, (0.03, None): 1.9})
    assert tables["finetune_best"]["edge_settings"].item() == "lr"
    assert "The best lr of the runs with no lora_rank is at an" in opening("finetune", tables)[0]


def test_a_gap_between_two_pretrained_winners_is_of_those_models_alone():
    tables = finetunes(lines=("adamw", "muon"))
    assert "pretrained models alone" not in opening("finetune", tables)[0]
    tables["finetune"]["start"] = "the winner of " + tables["finetune"]["line"]
    assert "these pretrained models alone" in opening("finetune", tables)[0]


def test_the_evaluation_that_a_finetune_is_advised_reads_no_rows_of_its_own():
    (key,) = re.findall("`(evaluations: .*?)`", opening("finetune", finetunes())[2])
    assert plan(finetune() | yaml.safe_load(key)).runs[0].scoring.identities


def evaluations(metric, ends, **cells):
    """Mix b scores 0.1 more than mix a."""
    same = {"evaluation": "test", "metric": metric, "horizon": 10, "tokens": 1000}
    better = Directions({}, False).better(metric)
    same |= {"seeds": 3, "items": 50, "unit": "", "better": better}
    best = pd.DataFrame({"line": ["sync, a", "sync, b"], "method": "sync", "mix": ["a", "b"]})
    best = best.assign(**same, mean=[0.5, 0.6], low=[0.4, 0.5], high=[0.6, 0.7], chance=None)
    gap = {"a": "sync, a", "b": "sync, b", "gap": 0.1, "gap_low": ends[0], "gap_high": ends[1]}
    verdict = verdict_of(*pd.Series(ends, dtype=float), better)
    gap |= {
        "verdict": verdict,
        "value_a": 0.5,
        "value_b": 0.6,
        "margin": None,
        "seeds_needed": None,
    }
    return {
        "evaluations_best": best.assign(**cells),
        "evaluations_gaps": pd.DataFrame([same | gap]),
        "evaluations_audit": findings_table([]),
    }


@pytest.mark.parametrize(
    ("metric", "ends", "verdict"),
    [
        ("bits_per_byte", (0.05, 0.15), "**b is worse than a** in bits per byte"),
        ("acc", (0.05, 0.15), "**b is better than a** in accuracy"),
        ("mine", (0.05, 0.15), "**b is higher than a** in mine"),
        ("acc", (-0.1, 0.3), "**b against a is undecided** in accuracy"),
        ("acc", (None, None), "**b against a is undecided** in accuracy"),
    ],
)
def test_an_evaluation_knows_which_way_is_better_and_gives_both_values(metric, ends, verdict):
    answer, _, _ = opening("evaluations", evaluations(metric, ends))
    assert answer.startswith(f'{verdict} on "test": 0.6000 against 0.5000, a gap of +0.1')


def test_imported_runs_are_not_ranked():
    runs = pd.DataFrame({"run": HOSTILE[:2], "val_loss": [2.5, 3.0], "tokens": [None, 5]})
    tables = {"imported_runs": runs.assign(last_step=9, tail_loss=2.0)}
    answer, sure, following = opening("imported", tables)
    assert "2 runs from elsewhere, and ranks none" in answer
    assert "same tokenizer" in sure
    assert "`tokens_per_step`" in following
    assert HOSTILE[0] in shown_text("imported", tables)


def test_a_winner_that_diverged_with_every_fresh_seed_has_no_result():
    runs = sweep({"adamw": 0, "muon": -0.2}).query("seed == 1 or lr == 0.02")
    runs = runs.assign(winner_seed=runs["seed"] > 1)
    runs = diverged(runs, (runs["optimizer"] == "muon") & runs["winner_seed"])
    answer, _, _ = opening("horizon", of_sweep(runs))
    assert "no result for muon at 8,000 tokens: its best settings diverged with every" in answer
    assert "of muon is" not in answer


def test_amounts_of_data_are_what_a_study_asks_about_and_no_unfair_tuning():
    sizes = pd.DataFrame({"data_max_rows": [8, 16, None], "tokens": [80, 160, 800]})
    runs = sizes.merge(pd.DataFrame({"lr": [1.0, 2.0, 4.0]}), "cross").assign(line="", seed=1)
    runs["val_loss"] = 2 + 1 / runs["tokens"] + abs(runs["lr"] - 2) / 10
    answer, sure, following = opening("finetune", finetune_tables_of(runs))
    assert "not fair" not in answer and "train on 80 to 800 tokens" in sure
    assert "max_rows" not in following


def test_ranks_that_are_written_as_whole_mappings_are_one_method():
    runs = pd.DataFrame({"lora": [None, "rank=2", "rank=4"], "val_loss": [2.2, 2.1, 2.0]})
    answer, _, _ = opening("finetune", finetune_tables_of(runs.assign(line="", seed=1, lr=1.0)))
    assert "1 for the runs with no lora and 2 for the runs with a lora" in answer
