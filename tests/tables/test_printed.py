"""Logs that trainers print: their shapes, the real Trainer's, and known curves among noise."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.starts import COLD
from tests.support.studies import FIXTURES, as_json, finetune, horizon, train, trunkline
from tests.tables.test_logs import points, written
from trunkline.base.errors import InputError
from trunkline.report.audit import audit
from trunkline.tables.logs.read import read_logs

LOGS = FIXTURES / "logs"


def checks(runs):
    return {finding.check for finding in audit(runs) if finding.severity != "note"}


@pytest.mark.parametrize(
    ("name", "metric", "count", "first", "last"),
    [
        ("torchtitan.log", "train_loss", 12, (1, 8.1622), (12, 3.4236)),
        ("megatron.log", "train_loss", 12, (5, 8.1622), (60, 3.4236)),
        ("megatron.log", "val_loss", 2, (30, 4.6503), (60, 3.5236)),
        ("nanochat.log", "train_loss", 12, (0, 9.6), (11, 3.5155)),
        ("nanochat.log", "val_bpb", 2, (0, 3.15), (12, 1.42)),
        ("olmo.log", "train_loss", 12, (5, 8.162), (60, 3.424)),
        ("olmo.log", "tokens", 12, (5, 20_480), (60, 245_760)),
        ("torchtune.txt", "train_loss", 12, (1, 8.1622), (12, 3.4236)),
        ("litgpt.log", "train_loss", 12, (1, 8.162), (12, 3.424)),
    ],
)
def test_each_tools_log_gives_its_points(name, metric, count, first, last, capsys):
    (run,) = read_logs([LOGS / name])
    found = points(run, metric)
    assert (len(found), found[0], found[-1]) == (count, first, last)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "metric", "count", "ends"),
    [
        ("trainer_behind_bar.log", "train_loss", 16, (2.221, 1.14)),
        ("trainer_behind_bar.log", "val_loss", 4, (1.62, 2.05)),
        ("trainer_rewards.log", "reward", 30, (0.128, 0.693)),
    ],
)
def test_a_trainers_dicts_are_read_behind_its_bar(name, metric, count, ends):
    values = read_logs([LOGS / name])[0].metrics[metric].values
    assert (len(values), (values[0], values[-1])) == (count, pytest.approx(ends, abs=1e-3))


def test_bits_per_byte_are_no_validation_loss():
    assert "val_loss" not in read_logs([LOGS / "nanochat.log"])[0].metrics


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("trainer_behind_bar.log", {"overfitting"}),
        ("trainer_rewards.log", set()),
        ("trainer_stops_early.log", {"cut_short"}),
        ("megatron_events", {"zero_gradient"}),
        ("events_by_name.jsonl", {"divergence"}),
    ],
)
def test_the_audit_finds_what_each_log_hides(name, found):
    assert checks(read_logs([LOGS / name])) - {"validation_rises"} == found


def test_tags_over_samples_do_not_set_the_last_step():
    assert read_logs([LOGS / "megatron_events"])[0].last_step == 12


def test_steps_that_megatron_prints_without_a_loss_do_not_pass():
    line = " iteration {}/ 9 | learning rate: 3.0E-04 | loss scale: 1.0 | grad norm: nan |\n"
    assert checks(written("".join(map(line.format, (7, 8, 9))))) == {"non_finite", "no_loss"}


def test_a_flat_finetune_passes_only_while_its_validation_falls():
    noise = random.Random(0)

    def resumed(fall):
        lines = [f"step {step} | loss {noise.gauss(1, 0.05):.4f}\n" for step in range(900, 960)]
        for at in range(0, 60, 10):
            lines[at] += f"step {900 + at} | val loss {1.2 - fall * at:.4f}\n"
        return checks(written("".join(lines)))

    assert (resumed(0.001), resumed(0)) == (set(), {"no_learning"})


@pytest.mark.parametrize("unbuffered", ["", "1"], ids=["buffered", "unbuffered"])
def test_what_the_real_trainer_prints_has_every_loss_at_its_step(unbuffered):
    environment = os.environ | COLD | {"PYTHONUNBUFFERED": unbuffered}
    with Path("both.log").open("wb") as log:
        script = [sys.executable, FIXTURES / "printing_trainer.py", "out"]
        subprocess.run(script, stdout=log, stderr=log, env=environment, check=True)
    assert b"%|" in Path("both.log").read_bytes()
    history = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    (run,) = read_logs([Path("both.log")])
    for ours, theirs, count in [("train_loss", "loss", 103), ("val_loss", "eval_loss", 9)]:
        logged = {row["step"]: row[theirs] for row in history if theirs in row}
        assert len(points(run, ours)) == count
        assert dict(points(run, ours)) == pytest.approx(logged, rel=1e-3)
    # Without the wipes, as after a copy from a terminal, the epochs still give the steps.
    (copied,) = written(re.sub(rb"\r +", b"", Path("both.log").read_bytes()))
    assert points(copied, "val_loss") == points(run, "val_loss")


FORMS = [
    "[titan] 2031-03-04 08:00:01,250 - root - INFO - \x1b[31mstep: {0:2}  \x1b[32mloss: {1:7.4f}  "
    "\x1b[36mmemory:  3.10GiB(7.75%)  \x1b[34mtps: 12,401\x1b[39m",
    " [2031-03-04 08:01:01] iteration {0:8}/    9000 | consumed samples: 80 | lm loss: {1:.6E} | "
    "loss scale: 1.0 | number of nan iterations:   0 |",
    "step {0:05}/09000 (8.33%) | loss: {1:.6f} | lrm: 1.00 | dt: 310.20ms | tok/sec: 52,801",
    "2031-03-04 08:02:01.500\tnode:0\tolmo.train:20\tINFO\t[step={0}/9000,epoch=0]\n"
    "    train/CrossEntropyLoss={1:.4f}\n    train/Perplexity=3,506",
    "Step {0} | loss:{1} lr:0.0001 tokens_per_second_per_gpu:701.5 ",
    "Epoch 1 | iter {0}0 step {0} | loss train: {1:.4f}, val: n/a | iter time: 88.10 ms (step)",
    "s:{0} trl:{1:.4f} lr:0.000600 norm:1.25",
    "step:{0}/9000 train_loss:{1:.4f} train_time:1200ms step_avg:88.10ms",
]
NOISE = [
    "",
    "=" * 60,
    "*** torchrun: setting OMP_NUM_THREADS to 1 for each process ***",
    "  loss_scale ...................................... None",
    "  loss_scale_window ............................... 1000",
    "  train_iters ..................................... 9000",
    "{'lr': 0.0003, 'warmup_steps': 100, 'z_loss': 0.0001}",
    '  "max_steps": 9000,',
    "loss:\n  _component_: modules.loss.CrossEntropy\nlog_every_n_steps: 1",
    "/lib/site-packages/torch/optim.py:224: UserWarning: Detected call of `step()` before step 1",
    "\x1b[33mWARNING\x1b[0m the dataset is being re-looped (epoch 2)",
    "Saving a checkpoint at step 500 to /checkpoints/step-500",
    "successfully saved checkpoint at iteration    2000",
    "node7:4122:4122 [0] NCCL INFO Channel 00/02 :    0   1   2   3",
    "Loading shards:  50%|█████     | 1/2 [00:01<00:01,  1.21s/it]",
    "time (ms) | forward-compute: 378.78 | backward-compute: 373.63",
    "OVERFLOW! Skipping step. Attempted loss scale: 65536, reducing to 32768",
    "wandb: View run at /runs/3x7k2loss9",
]
PREFIXES = [[""], ["[rank0]:"], ["3: "], ["[rank0]:", "[rank1]:"], ["", "", ""]]


def noisy_log(choice):
    """A log and its curve, in which each rank prints each line."""
    form, prefixes = choice.choice(FORMS), choice.choice(PREFIXES)
    steps = range(choice.choice([0, 1, 700]), 9000, choice.choice([1, 10, 50]))[:30]
    curve = [(step, round(choice.uniform(2, 11), 4)) for step in steps]
    lines = choice.choices(NOISE, k=40)
    for step, loss in curve:
        printed = form.format(step, loss).split("\n")
        lines += [prefix + line for prefix in prefixes for line in printed]
        lines += choice.choices(NOISE, k=choice.choice([0, 0, 1, 5]))
    return choice.choice(["\n", "\r\n"]).join([*lines, ""]), curve


@pytest.mark.parametrize("seeds", [range(start, start + 30) for start in (0, 30, 60)], ids=str)
def test_a_curve_among_noise_reads_back_exactly(seeds, capsys):
    for seed in seeds:
        text, curve = noisy_log(random.Random(seed))
        (run,) = written(text)
        assert (points(run), capsys.readouterr().err) == (curve, ""), seed


def test_a_curve_with_broken_lines_reads_back_exactly_or_warns(capsys):
    warned = 0
    for seed in range(60):
        choice = random.Random(seed)
        text, curve = noisy_log(choice)
        step, loss = curve[-1][0] + 1, 1.5
        broken = choice.choice(["it={} loss={}", "{} | loss: {}", "step {}? loss={}th"])
        (run,) = written(f"{text}{broken.format(step, loss)}\n")
        has_warned = "like losses were not read" in capsys.readouterr().err
        assert points(run) == (curve if has_warned else [*curve, (step, loss)]), seed
        warned += has_warned
    assert warned


def test_lines_that_were_not_read_are_counted_and_the_first_is_shown(capsys):
    written("step 1 loss 3.0\nstep 2 loss 2.9\nround two, loss=2.8\nround three, loss=2.7\n")
    warning = capsys.readouterr().err
    assert "2 line(s)" in warning
    assert "'round two, loss=2.8'" in warning


def test_a_text_without_a_curve_is_said_to_be_unread():
    with pytest.raises(InputError, match="nothing was read") as raised:
        written("Starting up, please wait\nno GPU, no network, giving up\n")
    assert "cell" not in str(raised.value)


def test_a_pattern_reads_an_unknown_format():
    Path("odd.log").write_text("<7> nll~3.5\nnoise\n<9> nll~3.25\nheld~3.75\n")
    patterns = ["--pattern", r"<(?P<step>\d+)> nll~(?P<loss>\S+)"]
    patterns += ["--pattern", r"held~(?P<val_loss>\S+)"]
    series = as_json("import", "odd.log", *patterns)["series"]
    assert {each["metric"]: (each["step"], each["value"]) for each in series} == {
        "train_loss": ([7, 9], [3.5, 3.25]),
        "val_loss": ([9], [3.75]),
    }
    refused = trunkline("import", "odd.log", "--pattern", "(")
    assert (refused.returncode, "no regular expression" in refused.stderr) == (2, True)


def test_a_stored_run_is_audited_and_plotted_by_its_identity():
    *_, swept, tuned = train(horizon() | finetune())
    names, flags = [swept.identity[:8], tuned.identity[:8]], ["--configfile", "study.yaml"]
    audited = json.loads(trunkline("audit", *names, *flags, "--json").stdout)["runs"]
    assert [run["last_step"] for run in audited] == [96, 4]
    assert len(as_json("plot", *names, *flags, "-o", "curves.pdf")["runs"]) == 2
    assert "no run with a log" in trunkline("audit", "abcdef12", *flags).stderr
