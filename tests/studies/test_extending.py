"""A new model option and a new kind of training, each from one file and one registration."""

import itertools
import json
import math
from collections import Counter

import pytest

from tests.support.project import RUNS, Project
from tests.support.studies import horizon, train

OPTION = """
from trunkline.spec.settings import Setting

GELU = Setting("gelu", bool, False, "model", "Gate the feed-forward layers with GELU.")
"""
# The option's effect, in the model.
EFFECT = {"= shape.activation\n": '= "gelu" if shape.gelu else shape.activation\n'}
KIND = '''
"""A table of which byte follows which, learnt by gradient descent."""

from typing import Any

from trunkline.spec.base import Count, Positive, Spec, Text
from trunkline.spec.recipes import Recipe
from trunkline.spec.training_jobs import RunJob
from trunkline.studies.basic import basic_kind
from trunkline.sweep.grids import GridTrainable
from trunkline.sweep.keys import SweepKeys
from trunkline.worker.runners import RunRunner


class Bigram(Spec):
    text: Text
    """The text to learn."""
    lr: Positive = 1.0
    batch_size: Count = 64
    signs: bool = False
    """Step by the gradient's sign."""


class BigramStudy(SweepKeys, Bigram):
    grid: dict[str, Any] = {}
    horizons: list[Count]
    """The lengths of the runs, in tokens."""


class BigramRecipe(Bigram, Recipe):
    kind: str = "bigram"
    parameters: int = 256 * 256
    seed: int = 0
    steps: int = 0


class BigramJob(RunJob):
    RUNNER = f"{__name__}:BigramRunner"
    recipe: BigramRecipe

    @property
    def last_step(self):
        return self.recipe.steps

    @property
    def step_tokens(self):
        return self.recipe.batch_size


class BigramRunner(RunRunner):
    def carry_out(self, job_file, folder, nodes):
        import numpy as np

        recipe, table = self.job.recipe, np.zeros((256, 256))
        text, draws = np.array(list(recipe.text.encode())), np.random.default_rng(recipe.seed)

        def log_probs(tokens):
            shifted = table[tokens] - table[tokens].max(1, keepdims=True)
            return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))

        for _ in range(recipe.steps):
            at, gradient = draws.integers(len(text) - 1, size=recipe.batch_size), 0 * table
            np.add.at(gradient, text[at], np.exp(log_probs(text[at])) - np.eye(256)[text[at + 1]])
            table -= recipe.lr * (np.sign(gradient) if recipe.signs else gradient)
        loss = -log_probs(text[:-1])[range(len(text) - 1), text[1:]].mean()
        result = {"status": "completed", "loss": loss, "tokens": recipe.steps * recipe.batch_size}
        with self.store.new_run(recipe.identity, recipe.plain(), result, "cpu"):
            pass


class Bigrams(GridTrainable):
    SETUP = Bigram

    def horizons(self):
        return sorted(self.keys.horizons), []

    def base_recipe(self, setup, entry):
        return BigramRecipe(**dict(setup))

    def recipe(self, line, candidate):
        recipe = self.configuration(line, candidate.config).recipe
        steps = candidate.horizon // recipe.batch_size
        return recipe.model_copy(update={"seed": candidate.seed, "steps": steps})

    def job(self, line, candidate):
        return BigramJob(**self.job_fields(line, candidate))


BIGRAM = basic_kind("bigram", "Bigram models, by gradient descent.", BigramStudy, Bigrams)
'''
TEXT = "the cat sat on the mat and the rat ran at the hat"


@pytest.fixture
def project(tmp_path):
    """A project in the working directory, so that it shares its store with `train`."""
    return Project.create(tmp_path)


def register(path, tuple_name, module, name):
    """Import `name` in a registry's file, and add it to the end of the registry."""
    before, after = path.read_text().split(f"\n{tuple_name} = (\n")
    after = after.replace("\n)\n", f"\n    {name},\n)\n", 1)
    path.write_text(f"{before}\nfrom {module} import {name}\n{tuple_name} = (\n{after}")


def reference(project):
    done = project.call("trunkline.studies.reference", "config/README.md")
    assert done.returncode == 0, done.stdout
    return (project.root / "config/README.md").read_text(encoding="utf-8")


def test_a_new_model_option_trains_and_reaches_the_grid_the_tables_and_the_reference(project):
    (before,) = train(horizon(horizons=[1]))
    package = project.copy_package()
    (package / "spec/gelu.py").write_text(OPTION)
    register(package / "spec/settings.py", "SETTINGS", "trunkline.spec.gelu", "GELU")
    llama = package / "train/models/llama.py"
    for old, new in EFFECT.items():
        assert llama.read_text().count(old) == 1
        llama.write_text(llama.read_text().replace(old, new))

    # False is a value, which replaces the section's true. At its default the option trains nothing.
    models = {"plain": {"gelu": False}, "tuned": {"grid": {"model.gelu": [False, True]}}}
    project.set_study(horizon(horizons=[1], model={"gelu": True}, models=models))
    assert project.run(RUNS) == ["sync tuned horizon=1 lr=0.01 gelu=True seed=42"]
    runs = project.table("horizon_runs")
    assert list(runs["gelu"]) == [False, False, True]
    assert list(runs["identity"] == before.identity) == [True, True, False]
    assert 1e-3 < abs(runs["loss"][2] - before.result["loss"]) < 0.5
    record = project.root / "results/store/runs" / runs["identity"][2] / "record.json"
    assert json.loads(record.read_text())["recipe"]["model"]["gelu"] is True

    page = reference(project)
    assert "| `gelu` | false | Gate the feed-forward layers with GELU. |" in page
    assert "| `gelu` |  | Values for `model.gelu`. |" in page


def test_a_new_kind_of_training_gets_grids_pruning_a_budget_winners_and_a_comparison(project):
    package = project.copy_package()
    (package / "studies/bigram.py").write_text(KIND)
    register(package / "studies/kinds.py", "REGISTERED", "trunkline.studies.bigram", "BIGRAM")
    lines = {"sgd": {}, "signs": {"signs": True}}
    study = {"text": TEXT, "horizons": [640, 1280], "lines": lines, "baseline": "sgd"}
    study |= {
        "grid": {"lr": [0.003, 0.01, 0.03, 0.1, 0.3, 1]},
        "seeds": [1],
        "winner_seeds": [2, 3],
    }
    project.set_study({"bigram": study | {"prune": "race", "budget": {"tokens": 24_000}}})
    project.run()
    runs, best = project.table("bigram_runs"), project.table("bigram_best")
    ledger = [
        json.loads(path.read_text()) for path in project.root.glob("results/store/ledgers/*/*.json")
    ]
    assert sum(entry["tokens"] for entry in ledger) == runs["tokens"].sum() <= 24_000
    assert len(runs[~runs["winner_seed"]]) < 2 * 2 * 6
    assert "dropped" in set(project.table("bigram_decisions")["decision"])

    tuning = runs[~runs["winner_seed"]].sort_values("loss").groupby(["line", "horizon"]).first()
    assert list(best["lr"]) == list(tuning["lr"])
    pairs = Counter(itertools.pairwise(TEXT))
    entropy = (
        -sum(n * math.log(n / TEXT[:-1].count(a)) for (a, _), n in pairs.items()) / pairs.total()
    )
    assert entropy < best["loss_mean"].min() < entropy + 0.3
    fresh = runs[runs["winner_seed"]].groupby(["line", "horizon"])["loss"].mean()
    gaps = project.table("bigram_comparison")
    assert list(gaps["gap"]) == pytest.approx(list(fresh["signs"] - fresh["sgd"]))
    assert (gaps["gap_low"] < gaps["gap"]).all()

    assert (project.root / "results/figures/bigram.pdf").exists()
    assert (
        "At 1,280 tokens, **signs is better than sgd**"
        in (project.root / "results/summary.md").read_text()
    )
    page = reference(project)
    assert "| `bigram` |  | Bigram models, by gradient descent. |" in page
    assert "| `signs` | false | Step by the gradient's sign. |" in page
