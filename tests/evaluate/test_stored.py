"""Evaluations are stored apart from training: adding one trains nothing, and none goes stale."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.checkpoints import checkpoint
from tests.support.corpora import evaluations, streams, sums, write_rows
from tests.support.project import RUNS, Project
from tests.support.studies import (
    as_json,
    finetune,
    from_folder,
    horizon,
    identities,
    plan,
    prepared,
    tables,
    train,
    trunkline,
    writable,
)
from tests.worker.test_own_code import MODEL
from trunkline.base.errors import InputError

STUDY = ("--configfile", "study.yaml")
PROBE = """
import torch

def probe(model, tokenizer, rows, scale=1):
    losses = []
    for row in rows:
        tokens = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(row["text"])]])
        output = model(tokens[:, :-1])
        logits = getattr(output, "logits", output)[0]
        losses.append(scale * torch.nn.functional.cross_entropy(logits, tokens[0, 1:]))
    return {"loss": losses, "rows": len(rows)}
"""


def values(study, **overrides):
    table = tables(study, "evaluations", **overrides)["evaluations"]
    assert list(table) == ["identity", "evaluation", "metric", "value", "items"]
    return table.set_index(["identity", "evaluation", "metric"])["value"].to_dict()


def left_to_do(study, **overrides):
    return [type(job).__name__ for run in plan(study, **overrides).runs for job in run.jobs]


def test_adding_an_evaluation_trains_nothing_and_gives_what_the_training_job_would():
    train(horizon())
    study = horizon() | evaluations()
    assert identities(study) == identities(horizon())
    assert left_to_do(study) == ["ScoringJob", "ScoringJob"]
    later = values(study)
    assert {key[1:] for key in later} == {
        *(("sums", metric) for metric in ("loss", "bits_per_byte")),
        *(("quiz", metric) for metric in ("acc", "acc_norm", "bits_per_byte")),
    }
    assert values(study, store="at-once", keep={"weights": "none"}) == later
    assert not list(Path("at-once/weights").iterdir())
    assert left_to_do(study) == left_to_do(study, store="at-once") == []


def test_only_another_text_or_limit_is_scored_again():
    train(horizon(horizons=[1]) | evaluations())
    shutil.move("held_out.jsonl", "moved.jsonl")
    renamed = {"other name": {"files": "moved.jsonl"}}
    assert left_to_do(horizon(horizons=[1]) | {"evaluations": renamed}) == []
    limited = {"sums": {"files": "moved.jsonl", "limit": 2}}
    assert left_to_do(horizon(horizons=[1]) | {"evaluations": limited}) == ["ScoringJob"]
    write_rows("moved.jsonl", sums(5))
    assert left_to_do(horizon(horizons=[1]) | {"evaluations": renamed}) == ["ScoringJob"]


def test_evaluations_go_with_their_run_and_damage_is_found():
    study = horizon() | evaluations()
    first, second = train(study)
    store = plan(study).store
    as_json("forget", first.identity, *STUDY)
    assert not store.evaluations_path(first.identity).exists()
    # A run that was deleted by hand may come out otherwise on a GPU.
    shutil.rmtree(store.run_path(second.identity))
    (store.evaluations_path(second.identity) / "old").touch()
    train(study)
    assert not (store.evaluations_path(second.identity) / "old").exists()
    writable(next(store.root.glob("evaluations/*/*/items.safetensors"))).write_bytes(b"")
    assert "scored again" in trunkline("verify", *STUDY).stdout


def test_without_weights_plan_names_the_cost_and_retrains_only_if_asked():
    short, long = train(horizon())
    shutil.rmtree(f"results/store/weights/{long.identity}")
    study = horizon() | evaluations()
    assert left_to_do(study) == ["ScoringJob"]
    decay = 10 * 64
    cost = as_json("plan", *STUDY)["horizon"]
    assert (cost["tokens_to_train"], cost["evaluations"]["tokens_to_retrain"]) == (0, decay)
    said = trunkline("plan", *STUDY).stderr
    assert "the weights of 1 run(s) are gone" in said
    assert f"{decay} tokens" in said
    made = tables(study, "evaluations")
    assert set(made["evaluations"]["identity"]) == {short.identity}
    assert list(made["evaluations_audit"].query("check == 'unscored'")["run"]) == ["sums", "quiz"]
    refused = plan(horizon(choose_by="sums") | evaluations()).sections["horizon"].refusal
    assert "no winner can be picked" in refused

    assert left_to_do(study, retrain=True) == ["PretrainJob", "ScoringJob"]
    _, again = train(study, retrain=True)
    assert again.result["tokens"] - again.result["start_tokens"] == decay
    assert again.result["loss"] == long.result["loss"]
    assert len(values(study)) == 10


def test_retraining_goes_through_every_stage_in_one_start_and_loses_no_result(tmp_path):
    changes = {"grid": {"lr": [0.0001, 0.03]}, "prune": "lr_ceiling", "horizons": [0.5, 1]}
    options = {"keep": {"weights": "none"}}
    before = {run.identity: run.result["loss"] for run in train(horizon(**changes) | options)}
    project = Project.create(tmp_path)
    project.set_study(horizon(**changes, choose_by="sums") | options | evaluations())
    refused = project.call("snakemake", RUNS)
    assert refused.returncode and "--config retrain=true" in refused.stdout
    done = project.call("snakemake", RUNS, "--config", "retrain=true")
    assert done.returncode == 0, done.stdout
    runs, store = project.table("horizon_runs"), plan(horizon()).store
    assert (len(runs), runs["score"].notna().all()) == (3, True)
    assert {key: store.read(key).result["loss"] for key in store.identities()} == before
    assert not list(store.root.glob("weights/*"))


def test_a_function_without_the_chosen_metric_stops_at_the_first_run_and_keeps_its_weights():
    study = with_size(sources=["hp.txt"], try_first=False) | {"keep": {"weights": "none"}}
    study["horizon"] |= {"choose_by": "e", "horizons": [1, 2]}
    with pytest.raises(InputError, match=r'needs it to return "loss".* returned: value'):
        train(study)
    assert len(list(Path("results/store/weights").iterdir())) == 1


def test_tokens_that_the_runs_cannot_have_read_are_refused_and_no_tokenizer_is_pinned_unasked():
    np.arange(4000, dtype="<u2").clip(max=299).tofile("ids.bin")
    tokens = {"tokens": "ids.bin", "vocab_size": 300}
    with pytest.raises(InputError, match="these tokens cannot be its own"):
        plan(horizon() | {"evaluations": {"e": tokens}})
    study = horizon(horizons=[1], data=tokens, tokenizer={"hub": "no/such", "vocab_size": 301})
    assert not plan(study).unpinned
    with pytest.raises(InputError, match="cannot be the tokenizer that made those"):
        plan(study | evaluations())


def test_gc_keeps_weights_until_they_are_scored_and_a_diverged_run_is_not_scored():
    changes = {"horizons": [1], "grid": {"lr": [0.01, 1e12]}}
    good, _ = train(horizon(**changes))
    study = horizon(**changes) | evaluations() | {"keep": {"weights": "none"}}
    assert left_to_do(study) == ["ScoringJob"]
    assert as_json("gc", *STUDY)["items"] == []
    assert {key[0] for key in values(study)} == {good.identity}
    assert [Path(item["path"]).parent.name for item in as_json("gc", *STUDY)["items"]] == [
        "weights"
    ]


@pytest.mark.parametrize(
    "study",
    [
        horizon(horizons=[1]),
        horizon(horizons=[1], model={"function": "lab:Bigrams", "parameters": 2416}),
        finetune(),
    ],
    ids=["our llama", "a user's model", "a fine-tune"],
)
def test_a_function_sees_the_model_that_the_text_metric_scores(study):
    Path("lab.py").write_text(MODEL)
    Path("probes.py").write_text(PROBE)
    source = {"files": write_rows("one.jsonl", ["The clerk stacked"])}
    probe = source | {"function": "probes:probe", "options": {"scale": 2}}
    found = values(study | {"evaluations": {"text": source, "probe": probe}})
    found = {key[1:]: value for key, value in found.items()}
    assert found["probe", "loss"] == pytest.approx(2 * found["text", "loss"], abs=1e-5)
    assert found["probe", "rows"] == 1


SIZE = "def size(model, tokenizer):\n    return len(open('hp.txt').read())\n"


def with_size(**keys):
    Path("probes.py").write_text(SIZE)
    Path("hp.txt").write_text("abc")
    return horizon(horizons=[1]) | {"evaluations": {"e": {"function": "probes:size", **keys}}}


def test_a_function_that_reads_a_file_outside_its_identity_is_refused(cold):
    with pytest.raises(InputError, match=r'evaluations\.e: the code reads "hp\.txt"'):
        train(with_size())
    assert not Path("results/store/evaluations").exists()


def test_an_edited_function_is_scored_again():
    study = with_size(sources=["hp.txt"])
    assert list(values(study).values()) == [3]
    Path("probes.py").write_text(f"# A comment.\n{SIZE}")
    assert left_to_do(study) == []
    for path, text in (("hp.txt", "abcd"), ("probes.py", SIZE.replace("len(", "2 * len("))):
        Path(path).write_text(text)
        assert left_to_do(study) == ["ScoringJob"]


def test_a_pretrained_fine_tune_with_lora_scores_as_its_export_does():
    study = finetune(**from_folder(checkpoint("base"), lora={"rank": 2})) | evaluations()
    found = values(study)
    (run,) = identities(study)
    as_json("export", run, "exported", *STUDY)
    exported = as_json("evaluate", "exported", "held_out.jsonl")["metrics"]
    assert found[run, "sums", "bits_per_byte"] == pytest.approx(exported["bits_per_byte"], abs=1e-6)
    assert exported != as_json("evaluate", "base", "held_out.jsonl")["metrics"]


def test_a_trainers_transformers_model_is_scored():
    for path in checkpoint("model", vocab_size=300).glob("tokenizer*"):
        path.unlink()
    script = (
        "import shutil\nfrom trunkline.trainer import Request\nrequest = Request()\n"
        "shutil.copytree('model', request.weights, dirs_exist_ok=True)\nrequest.finish(1.0)\n"
    )
    Path("train.py").write_text(script)
    study = horizon(horizons=[1], trainer={"command": "{python} train.py"}, sources=["model/*"])
    assert all(map(math.isfinite, values(study | evaluations()).values()))


def test_token_files_score_as_they_validate_and_text_needs_their_tokenizer():
    training, validation = streams(prepared(horizon()))
    training.astype("<u2").tofile("train.bin")
    np.save("held_out.npy", validation[:161].astype("<u2"))
    data = {"tokens": "train.bin", "validation_tokens": "held_out.npy", "vocab_size": 300}
    study = horizon(horizons=[1], data=data)
    with pytest.raises(InputError, match="name the tokenizer that made those"):
        plan(study | evaluations())
    study["evaluations"] = {"e": {"tokens": "held_out.npy", "vocab_size": 300}}
    (run,) = train(study)
    assert values(study) == {
        (run.identity, "e", "loss"): pytest.approx(run.result["loss"], abs=1e-6)
    }


def test_scoring_is_charged_to_a_budget_of_hours():
    from trunkline.store.ledger import entries

    study = horizon(horizons=[1], budget={"gpu_hours": 1}) | evaluations()
    train(study)
    planned = plan(study)
    charged = list(entries(planned.store, planned.sections["horizon"].budget.allowance.ledger))
    assert sorted(entry["tokens"] > 0 for entry in charged) == [False, True]
    assert all(entry["gpu_hours"] > 0 for entry in charged)
