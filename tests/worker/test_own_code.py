"""A user's own model, optimizer, loss and trainer."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.support.project import RUNS, Project
from tests.support.studies import (
    horizon,
    identities,
    job_file,
    outcome,
    plan,
    prepared,
    report,
    train,
    trunkline,
    writable,
    write,
)
from trunkline.base.errors import InputError
from trunkline.studies.horizon.audit import read_history
from trunkline.worker.runner import run_job

OPTIMIZER = """
import torch
from lab import helpers

def adamw(model, lr, beta1, beta2, eps, weight_decay, scale=1):
    return torch.optim.AdamW(helpers.groups(model, weight_decay), lr * scale, (beta1, beta2), eps)
"""
HELPERS = """
def groups(model, decay):
    def of(dims):
        return [w for w in model.parameters() if w.dim() == dims]
    return [{"params": of(2), "weight_decay": decay}, {"params": of(1), "weight_decay": 0}]
"""
MODEL = """
import torch
from torch import nn

class Bigrams(nn.Sequential):
    def __init__(self, vocab_size, width, dropout=0.0):
        layers = nn.Embedding(vocab_size, width), nn.Dropout(dropout), nn.LayerNorm(width)
        super().__init__(*layers, nn.Linear(width, vocab_size, bias=False))
        self[3].weight = self[0].weight
        nn.init.normal_(self[0].weight, std=0.02)

def smoothed(logits, targets, smoothing=0.0):
    return nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing, reduction="none")
"""
TRAINER = """
import json, sys
import numpy as np
from trunkline.trainer import Request

assert "pydantic" not in sys.modules
request = Request()
fault, size = request.recipe["options"].get("fault"), request.recipe["vocab_size"]
logits, speed = np.zeros((2, size))
if request.resume and fault != "ignores":
    logits, saved = np.load(request.resume / "state.npy")
    speed = speed if fault == "forgets" else saved

def loss(rows):
    return np.log(np.exp(logits).sum()) - logits[rows[:, 1:]].mean()

for step in range((fault != "ignores") * request.start_step + 1, request.steps + 1):
    rows = request.batch(step)
    request.log(step, loss(rows))
    shares = np.bincount(rows[:, 1:].ravel(), minlength=size) / rows[:, 1:].size
    speed = 0.9 * speed + np.exp(logits) / np.exp(logits).sum() - shares
    logits -= 100 * request.lr(step) * speed
    if step in (request.fork_step, 20) and fault != "never saves":
        with request.saving(step) as folder:
            np.save(folder / "state.npy", [logits, speed])
    if step == 25 and fault == "dies" and not request.resume:
        sys.exit(7)
(request.weights / "logits.json").write_text(json.dumps(logits.tolist()))
request.finish(loss(next(request.validation())))
"""
OWN_OPTIMIZER = {"function": "lab.optim:adamw"}
OWN_MODEL = {"function": "net:Bigrams", "parameters": 2416}


@pytest.fixture(autouse=True)
def code(_own_directory):
    Path("lab").mkdir()
    files = {
        "lab/optim.py": OPTIMIZER,
        "lab/helpers.py": HELPERS,
        "net.py": MODEL,
        "fit.py": TRAINER,
    }
    for name, text in files.items():
        Path(name).write_text(text)


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def commanded(**changes):
    return horizon(trainer={"command": "{python} fit.py"}, **changes)


def test_torchs_adamw_and_cross_entropy_as_own_functions_give_our_losses():
    ours, theirs = (
        train(horizon(**own)) for own in ({}, {"optimizer": OWN_OPTIMIZER, "loss": "net:smoothed"})
    )
    assert [r.result["loss"] for r in theirs] == pytest.approx(
        [r.result["loss"] for r in ours], abs=1e-4
    )
    assert theirs[1].result["start_tokens"] > 0


@pytest.mark.parametrize("own", ["functions", "trainer"])
def test_a_chained_run_equals_the_run_from_scratch_and_is_exported(own):
    def study(**more):
        parts = {"model": OWN_MODEL, "optimizer": OWN_OPTIMIZER, "options": {"dropout": 0.3}}
        return horizon(**parts, **more) if own == "functions" else commanded(**more)

    _, chained = train(study())
    (alone,) = train(study(horizons=[2]), store="other")
    assert chained.result["start_tokens"] > alone.result["start_tokens"] == 0
    assert outcome(chained) == outcome(alone, "other")
    assert chained.result["loss"] < 5.5
    assert (
        trunkline("export", chained.identity, "out", "--configfile", "study.yaml").returncode == 0
    )
    assert Path("out", "weights.safetensors" if own == "functions" else "logits.json").exists()


def test_functions_and_options_are_swept_like_any_setting():
    grid = {"optimizer.function": ["adamw", "lab.optim:adamw"], "loss": ["nll", "net:smoothed"]}
    named = {"usual": None, "scaled": {"grid": {"options": {"scale": [0.01, "1e0"]}}}}
    found = report(
        horizon(grid=grid, optimizers=named, options={"smoothing": 0.9}, horizons=[1]), "horizon"
    )
    runs = found["horizon_runs"]
    assert (len(runs), runs["identity"].nunique(), set(runs["option_scale"])) == (
        12,
        8,
        {"", "0.01", "1"},
    )
    assert "net:smoothed" not in set(
        pd.read_csv("results/tables/horizon_best.csv")["loss_function"]
    )


def test_an_identity_follows_the_code_and_not_its_looks():
    def both():
        return [
            identities(horizon(**own))[0]
            for own in ({"optimizer": OWN_OPTIMIZER}, {"model": OWN_MODEL})
        ]

    first = both()
    edit(
        "lab/helpers.py",
        "def groups(model, decay):",
        'def groups(model,\n  decay,):  # Why.\n    """What."""\n',
    )
    edit("lab/helpers.py", '"params"', "'params'")
    Path("lab/unused.py").write_text("x = 1")
    assert both() == first
    edit("lab/helpers.py", "== dims", ">= dims")
    assert [new == old for new, old in zip(both(), first, strict=True)] == [False, True]


def test_editing_an_optimizer_retrains_its_runs_from_new_trunks_and_no_others(tmp_path):
    project = Project.create(tmp_path / "project")
    shutil.copytree("lab", project.root / "lab")
    project.set_study(horizon(optimizers={"ours": None, "own": OWN_OPTIMIZER}))
    assert len(project.run(RUNS)) == 4
    before = project.table("horizon_runs")
    edit(project.root / "lab/optim.py", "lr * scale", "lr * scale / 2")
    assert [label.split()[1] for label in project.run(RUNS)] == ["own", "own"]
    after = project.table("horizon_runs")
    assert list(after["loss"] == before["loss"]) == [True, True, False, False]
    assert list(after["start_tokens"]) == list(before["start_tokens"])


@pytest.mark.parametrize("own", ["lab/helpers.py", "fit.py"])
def test_an_edit_while_jobs_wait_stores_nothing_wrong(own):
    study = (
        commanded(horizons=[1])
        if own == "fit.py"
        else horizon(optimizer=OWN_OPTIMIZER, horizons=[1])
    )
    (expected,) = train(study, store="other")
    job = prepared(study).runs[0].job
    Path(own).write_text("raise SystemExit(1)")
    assert trunkline("run", job_file(job)).returncode == 0
    assert outcome(plan(horizon()).store.read(job.identity)) == outcome(expected, "other")

    writable(job.snapshot.path / own).write_text("")
    done = trunkline(
        "run",
        job_file(job.model_copy(update={"recipe": job.recipe.model_copy(update={"seed": 1})})),
    )
    assert "is damaged" in done.stderr


def test_code_that_planning_cannot_see_must_be_declared():
    edit("lab/optim.py", "from lab import helpers", "helpers = __import__('lab.helpers').helpers")
    done = trunkline("run", job_file(prepared(horizon(optimizer=OWN_OPTIMIZER)).runs[0].job))
    assert done.returncode == 2
    assert done.stderr.strip().endswith('add this line: sources: ["lab/helpers.py"]')
    assert train(horizon(optimizer=OWN_OPTIMIZER, sources="lab/*.py"))[0].result["loss"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": {"function": "sgd"}}, 'or your own "module:function"'),
        ({"optimizer": {"function": "torch.optim:SGD"}}, "there is no torch/optim.py"),
        ({"optimizer": {"function": "lab.optim:adam"}}, 'lab/optim.py defines no function "adam"'),
        ({"optimizer": OWN_OPTIMIZER, "options": {"scal": 1}}, 'Did you mean "scale"'),
        ({"model": {"function": "net:smoothed"}}, 'needs "logits", which is no setting or option'),
        ({"optimizer": OWN_OPTIMIZER, "methods": "awc2"}, "awc2 needs our own model"),
        ({"model": OWN_MODEL | {"parameters": 2000}}, 'Give it "parameters: 2416"'),
        ({"trainer": {"command": "{python} gone.py"}}, '"gone.py" does not exist'),
    ],
)
def test_a_slip_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        train(horizon(**changes))


def test_a_users_parameters_are_counted_for_them_or_asked_for():
    study = horizon(model={"function": "net:Bigrams", "heads": None})
    assert plan(study).runs[0].job.recipe.parameters == 2416
    edit("net.py", "import torch", "import not_installed_here")
    with pytest.raises(InputError, match=r'not_installed_here.*give the model\'s "parameters"'):
        plan(study)


def test_a_syntax_error_and_a_mean_loss_are_named():
    edit("net.py", ', reduction="none"', "")
    with pytest.raises(InputError, match="must return a loss for each token"):
        train(horizon(loss="net:smoothed"))
    edit("net.py", "def smoothed", "def def")
    with pytest.raises(InputError, match=r"^net.py: line 12: invalid syntax"):
        plan(horizon(loss="net:smoothed"))


@pytest.mark.parametrize(
    ("fault", "failed"),
    [("none", []), ("forgets", ["chain"]), ("ignores", ["runs"]), ("never saves", ["fork"])],
)
def test_the_check_tells_whether_a_trainer_chains(fault, failed):
    write(commanded(options={"fault": fault}))
    done = trunkline("check", "--configfile", "study.yaml", "--json")
    found = json.loads(done.stdout)
    assert [check["check"] for check in found["checks"] if not check["passed"]] == failed
    assert (done.returncode, plan(horizon()).store.identities()) == (len(failed), [])


def test_a_trainer_that_dies_resumes_from_its_last_state_and_is_pruned_and_drawn():
    job = prepared(commanded(options={"fault": "dies"}, horizons=[1])).runs[0].job
    assert "it ended with exit code 7" in trunkline("run", job_file(job)).stderr
    run_job(job_file(job))
    found = report(commanded(grid={"lr": [0.01, 1e4]}, prune="lr_ceiling"), "horizon")
    assert list(found["horizon_runs"]["status"]) == ["completed", "diverged", "completed"]
    resumed = plan(horizon()).store.read(job.identity).result
    assert (resumed["start_tokens"], resumed["loss"]) == (20 * 64, found["horizon_runs"]["loss"][0])
    assert set(found["horizon_curves"]["part"]) == {"trunk", "decay"}


LOG_LINES = {
    "long": "json.dumps({'step': 3, 'loss': 3.5, **{f'norm/{i}': 0.1 for i in range(999)}})",
    "no loss": "json.dumps({'step': 3, 'eval_loss': 3.0})",
    "no JSON": "'step 3: 3.5'",
    "step 0": "json.dumps({'step': 0, 'loss': 3.5})",
    "no number": "json.dumps({'step': 3, 'loss': [3.5]})",
}


@pytest.mark.parametrize("line", LOG_LINES)
def test_no_line_of_the_optional_log_costs_a_finished_run(line, capsys):
    Path("fit.py").write_text(
        "import json, os\nrequest = json.load(open(os.environ['TRUNKLINE_REQUEST']))\n"
        f"print({LOG_LINES[line]}, file=open(request['log'], 'a'))\n"
        "json.dump({'loss': 3.0}, open(request['result'], 'w'))"
    )
    (record,) = train(commanded(horizons=[1]))
    history = read_history(plan(horizon()).store, record.identity)["loss"]
    assert (record.result["loss"], set(history)) == (3.0, {3.5} if line == "long" else set())
    assert ("left out of the curves" in capsys.readouterr().err) == (
        line not in ("long", "no loss")
    )


def test_an_optimizer_that_leaves_a_weight_out_is_refused_unless_it_is_frozen():
    edit("lab/helpers.py", ', {"params": of(1), "weight_decay": 0}', "")
    with pytest.raises(InputError, match=r"adamw leaves out the weight .*norm.* and 2 more"):
        train(horizon(optimizer=OWN_OPTIMIZER, horizons=[1]))
    edit(
        "lab/helpers.py",
        "    return [{",
        "    [w.requires_grad_(False) for w in of(1)]\n    return [{",
    )
    assert train(horizon(optimizer=OWN_OPTIMIZER, horizons=[1]))[0].result["loss"]


def test_a_llama_with_a_grid_over_heads_is_reported_beside_a_model_that_has_none():
    llama = {"layers": 1, "width": 8, "ffn_width": 16, "context": 16, "grid": {"heads": [1, 2]}}
    models = {"llama": llama, "mine": OWN_MODEL | {"width": 8, "context": 16}}
    report(horizon(model=None, models=models, horizons=[1]), "horizon")
    best = pd.read_csv("results/tables/horizon_best.csv")
    assert (list(best["model"]), list(best["heads"].isna())) == (["llama", "mine"], [False, True])
