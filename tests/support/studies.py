"""Small studies, and ways to plan and run them without Snakemake."""

import json
import subprocess
import sys
from pathlib import Path

import torch
import yaml

from trunkline.spec.jobs import write_job
from trunkline.spec.load import overlay
from trunkline.studies.planner import make_plan, read_study
from trunkline.worker.runner import run_job

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
OUTSIDE = ROOT.parent / "shared" / "outside"
CORPUS, CHAT = FIXTURES / "corpus.jsonl", FIXTURES / "chat.jsonl"
TEXTS = [json.loads(line)["text"] for line in CORPUS.read_text(encoding="utf-8").splitlines()]


def horizon(**changes):
    base = {
        "data": {"files": [str(CORPUS)]},
        "tokenizer": {"vocab_size": 300},
        "model": {"layers": 1, "width": 8, "heads": 2, "ffn_width": 16, "context": 16},
        "batch_size": 4,
        "schedule": {"warmup_steps": 5},
        "horizons": [1, 2],
        "grid": {"lr": [0.01]},
    }
    return {"horizon": overlay(base, changes)}


def variants(base=None, **changes):
    own = {
        "data": {"files": [str(CHAT)]},
        "tokenizer": {"vocab_size": 300},
        "model": {"layers": 2, "width": 16, "heads": 2, "ffn_width": 32},
        "steps": 4,
        "batch_size": 4,
        "max_length": 96,
        "loss_chunk": 50,
        "optimizer": {"lr": 0.01},
    }
    return {"variants": {"base": overlay(own, base or {}), **changes}}


def finetune(**changes):
    return {"finetune": variants(changes)["variants"]["base"]}


def from_folder(folder, **changes):
    return {"model": {"folder": str(folder)}, "tokenizer": None, **changes}


def oom(base=None, **changes):
    own = {
        "model": {"layers": 2, "width": 32, "heads": 2, "ffn_width": 64},
        "response_length": 4,
        "cap_mib": 32,
    }
    return {"oom": {"base": overlay(own, base or {}), **changes}}


def grpo_arm(study, **overrides):
    """The release arm of an oom study, in this process and with no cap."""
    from trunkline.train.ranks import Ranks
    from trunkline.trial.grpo_arm import GrpoArm

    job = prepared(study, **overrides).runs[0].job
    return GrpoArm(job, job.recipe.a, torch.device(job.device), Ranks())


def grpo(study):
    from trunkline.train.rl.grpo import Grpo

    arm = grpo_arm(study)
    return Grpo(arm.policy(), arm.task)


def with_problems(folder, **changes):
    """An oom study of a pretrained model, on problems whose prompts differ in length."""
    rows = [{"question": "Say a digit" + "!" * n, "answer": "#### 7"} for n in range(8)]
    Path("problems.jsonl").write_text("\n".join(map(json.dumps, rows)))
    own = {"model": {"folder": str(folder)}, "task": {"files": "problems.jsonl"}}
    return oom(own | {"prompts": 4, "prompt_length": 100, "response_length": 12} | changes)


def report(study, section):
    """Train, and make a section's tables, figures and text as the workflow does."""
    from trunkline.base.folders import RESULTS
    from trunkline.studies import results
    from trunkline.studies.kinds import kind_of
    from trunkline.studies.summary import summary
    from trunkline.tables.folder import TableFolder

    made, kind = tables(study, section), kind_of(section)
    results.write(RESULTS, made)
    results.analyse(kind, RESULTS)
    results.typeset(kind, RESULTS)
    for figure in kind.figures:
        results.draw(figure, RESULTS)
    return made | {"text": summary("", "", [section], TableFolder(RESULTS))}


def tables(study, section, **overrides):
    """Train, and make the tables that a section makes from the store."""
    from trunkline.launch.manifests import manifests, read_stored
    from trunkline.studies.kinds import kind_of
    from trunkline.studies.reference import unexplained

    train(study, **overrides)
    manifest = Path(f"{section}.manifest")
    manifest.write_text(json.dumps(manifests(plan(study, **overrides))[section]))
    made = kind_of(section).tables.make(read_stored(manifest))
    for name in kind_of(section).tables.tables:
        assert not unexplained(name, made[name].columns), f"give {name}'s new columns a meaning"
    return made


def write(study, path="study.yaml"):
    text = study if isinstance(study, str) else yaml.safe_dump(study, sort_keys=False)
    Path(path).write_text(text, encoding="utf-8")
    return Path(path)


def plan(study, **overrides):
    return make_plan(*read_study([write(study)], overrides))


def identities(study, **overrides):
    return [run.identity for run in plan(study, **overrides).runs]


def job_file(job):
    path = Path(f"{job.identity}.json")
    write_job(path, job)
    return path


def prepared(study, **overrides):
    planned = plan(study, **overrides)
    for job in planned.to_prepare.values():
        run_job(job_file(job))
    return planned


def train(study, **overrides):
    """Run what is missing, stage by stage, and return every run's record."""
    while True:
        planned = prepared(study, **overrides)
        for job in (job for run in planned.runs for job in run.jobs):
            run_job(job_file(job))
        if planned.decided:
            return [planned.store.read(item.identity) for item in planned.runs]


def writable(path):
    """A file of the store, for a test to damage."""
    path.chmod(0o644)
    return path


def outcome(record, store="results/store"):
    """All of a sweep's run that must not depend on how it was trained."""
    files = {
        path.name: path.read_bytes()
        for path in Path(store).glob(f"*/{record.identity}/*.safetensors")
    }
    return record.identity, record.result["status"], record.result["loss"], files


def opened(study):
    """A single fine-tune in this process."""
    from trunkline.train.ranks import Ranks
    from trunkline.trial.finetune_arm import open_run

    job = prepared(study).runs[0].job
    return open_run(job, job.recipe, torch.device("cpu"), Ranks())


def as_json(*arguments):
    done = trunkline(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def command(*arguments):
    return [sys.executable, "-m", "trunkline", *map(str, arguments)]


def trunkline(*arguments):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=1200)
