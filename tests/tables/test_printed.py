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
from trunkline.importing.logs.read import read_logs
from trunkline.report.audit import audit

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


# Forms whose step has no name that the reader knows, or stands where it does not look.
ODD_FORMS = [
    "{0}/9000 train_loss: {1:.4f} train_time: 0.1m tok/s: 8450620",
    "Epoch [1/3], Step [{0}/9000], Loss: {1:.4f}, Perplexity: 10.0401",
    "update {0} | tokens {3} | loss {1:.4f}",
    "tick {0} | loss {1:.4f} | elapsed {3}",
    "tock {0} | lap {3} | loss {1:.4f}",
    "{0} | loss {1:.4f} | lr 6.0e-04 | 512.31ms",
    "Average loss at step {0}: {1:.4f}",
    "Iter(train) [{0:5}/9000]  lr: 1.0e-04  eta: 0:10:01  loss: {1:.4f}",
    "[batch={0}/9000]:\n\t Train time/token: {3}\n\t Train loss/train/total: {1:.4f}",
    '08:00:01 INFO {{"epoch": 1, "it": {0}, "loss": "{1:.4f}"}}',
    "step {0} | loss_spikes: 0 | nan loss steps {2} | loss {1:.4f}",
    "step {0} | tokens with a loss: {3} | ce {1:.4f}",
    "step {0} | loss {3} tokens | train loss {1:.4f}",
    "seen {3} | loss {1:.4f}",
]
VALIDATIONS = ["", "step:{0}/9000 val_loss:{1:.4f} val_bpb:1.5", "validation loss: {1:.4f}"]
ABOVE = [
    "def measure(net):\n    val_loss = 0\n    return val_loss / 4",
    "    loss = 0\n    loss /= 4\n    train_loss = 0.0",
    "step = 0; loss = 0.5",
    "    if step == 10: val_loss = 3.28",
    "# step 100: loss 3.25",
    "    # step 1 | loss 9.5\n    # step 2 | loss 8.5\n    # step 3 | loss 7.5",
    "best = {'step': 0, 'loss': 1e9}",
    "Namespace(step=0, loss=0.25, val_loss=1.5, warmup=100)",
    "val_loss: 0\nloss: 1",
    "  target:\n    val_loss: 3.28\n    loss/weight: 0.5",
]
AFTER = [
    "quantized val_loss:{1:.4f} val_bpb:1.25 eval_time:2001ms",
    "post-ema | val_loss:{1:.4f}",
    "EMA step:{0}/9000 val_loss:{1:.4f} val_bpb:1.25",
    "[int8] step:{0}/9000 val_loss:{1:.4f}",
    "best checkpoint | step {0} | loss {1:.4f}",
    "teacher, validation loss: {1:.4f}",
]


def treacherous_log(choice):
    """A log with scores above and after its curves, and those curves."""
    form, validation = choice.choice([*FORMS, *ODD_FORMS * 2]), choice.choice(VALIDATIONS)
    steps = range(choice.choice([0, 100, 700]), 9000, choice.choice([1, 10, 50]))[:30]
    curves = {"train_loss": [(step, round(choice.uniform(2, 11), 4) + 1e-4) for step in steps]}
    lines = [*choice.sample(ABOVE, choice.randrange(4)), *choice.choices(NOISE, k=6)]
    for at, (step, loss) in enumerate(curves["train_loss"]):
        lines.append(form.format(step, round(loss, 4), at // 7, 4096 * (step + 1)))
        if validation and at and not at % 10:
            curves.setdefault("val_loss", []).append((step, round(loss + 0.1, 4)))
            lines.append(validation.format(step, loss + 0.1))
        lines += choice.choices(NOISE, k=choice.choice([0, 0, 1]))
    for each in choice.sample(AFTER, choice.randrange(4)):
        lines.append(each.format(steps[-1], choice.uniform(1, 2)))
    return "\n".join([*lines, ""]), curves


@pytest.mark.parametrize("first", [0, 100, 200])
def test_a_curve_among_other_losses_is_read_exactly_or_refused(first):
    refused = 0
    for seed in range(first, first + 100):
        text, curves = treacherous_log(random.Random(seed))
        try:
            (run,) = written(text)
        except InputError as error:
            assert re.search("--step|--pattern", str(error)), seed
            refused += 1
            continue
        found = {"train_loss": points(run, run.loss_name)}
        found |= {"val_loss": points(run, "val_loss")} if "val_loss" in run.metrics else {}
        expected = {name: [(s, round(v, 4)) for s, v in own] for name, own in curves.items()}
        assert (found, run.numbered) == (expected, True), seed
    assert refused < 30


def lines_of(form, steps):
    return "".join(form.format(step, 5 - step / 100) + "\n" for step in steps)


def test_a_validation_that_is_printed_before_its_step_gets_that_step():
    text = "".join(
        f"validation loss: {6 - step / 10}\n" * (step % 10 == 0) + f"step {step} | loss: 3.5\n"
        for step in range(21)
    )
    assert points(written(text)[0], "val_loss") == [(0, 6), (10, 5), (20, 4)]


def test_a_blocks_validation_has_the_step_of_training_and_not_its_own_batch():
    block = "[batch={0}/30]:\n\t Train time/batch: 9\n\t Train loss/train/total: {1}"
    scored = "[Eval batch=4/4] Eval on data:\n\t Eval metrics/eval/LanguageCrossEntropy: 4.25\n"
    (run,) = written(lines_of(block, [10, 20]) + scored + lines_of(block, [30]))
    assert points(run) == [(10, 4.9), (20, 4.8), (30, 4.7)]
    assert points(run, "val_loss") == [(20, 4.25)]


def test_steps_that_start_again_with_each_epoch_are_counted_on_or_refused():
    def log(total):
        steps = (f"Epoch {e} | Step {s}{total}" for e in (1, 2) for s in (10, 20, 30))
        return "".join(f"{step} | Loss: 3.{n}\n" for n, step in enumerate(steps, 1))

    assert [step for step, _ in points(written(log("/35"))[0])] == [10, 20, 30, 45, 55, 65]
    with pytest.raises(InputError, match=r"start again with each epoch.*--step none"):
        written(log(""))


def test_the_option_that_a_refusal_names_settles_it():
    Path("a.log").write_text(lines_of("tock {0} | lap {0}0 | loss {1}", [3, 6, 9]))
    assert '--step, such as "tock" or "lap"' in trunkline("import", "a.log").stderr
    for name, steps in (("lap", [30, 60, 90]), ("none", [1, 2, 3])):
        assert as_json("import", "a.log", "--step", name)["series"][0]["step"] == steps
    twice = "step {0} | loss {1}\nstep {0} | val loss 1.{0}\nstep {0} | val loss 2.{0}"
    Path("b.log").write_text(lines_of(twice, [1, 2, 3]))
    assert "--ignore val_loss" in trunkline("import", "b.log").stderr
    for name in ("val_loss", "VAL*"):
        (series,) = as_json("import", "b.log", "--ignore", name)["series"]
        assert series["metric"] == "train_loss"


def test_a_refusal_quotes_a_line_of_the_log_and_not_of_the_code_above_it():
    with pytest.raises(InputError, match=r"such as 'batch loss: 4\.99'"):
        written("loss = 0.5\n" + lines_of("batch loss: {1}", [1, 2, 3]))


def test_a_second_score_at_the_last_step_is_no_part_of_the_curve():
    text = lines_of("step {0} | loss {1}\nstep {0} | val loss {1}", [10, 20, 30])
    (run,) = written(f"{text}Loading the best checkpoint\nstep 30 | val loss 1.5\n")
    assert points(run, "val_loss") == points(run)
    assert points(run, "val_loss (afterwards)") == [(30, 1.5)]


TRAINING, VALIDATION = [(10, 4.5), (20, 4.25), (30, 3.5), (40, 3.25)], [(20, 4.75), (40, 3.75)]


def listed(form, pairs):
    return "".join(form.format(*pair) + "\n" for pair in pairs)


def records(pairs):
    return [{"iter": step, "loss": loss} for step, loss in pairs]


def columns(pairs, *names):
    return dict(zip(names, zip(*pairs, strict=True), strict=True))


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"train": records(TRAINING), "val": records(VALIDATION), "seed": 1}),
        json.dumps({"train_losses": TRAINING, "val_losses": VALIDATION, "final_loss": 3.25}),
        json.dumps(
            columns(TRAINING, "steps", "losses") | columns(VALIDATION, "eval_steps", "eval_losses")
        ),
        json.dumps(
            {"train": columns(TRAINING, "step", "loss"), "val": columns(VALIDATION, "step", "loss")}
        ),
        "step,split,loss\n" + listed("{},train,{}", TRAINING) + listed("{},val,{}", VALIDATION),
        "update,phase,loss\n" + listed("{},train,{}", TRAINING) + listed("{},dev,{}", VALIDATION),
        listed("step {}: loss {}", TRAINING)
        + "\nValidation:\n"
        + listed("step {}: loss {}", VALIDATION),
    ],
)
def test_training_and_validation_as_two_lists_are_two_curves(text):
    (run,) = written(text)
    (name,) = run.validation_names
    assert (points(run), points(run, name)) == (TRAINING, VALIDATION)


def test_a_split_of_an_unknown_name_is_no_part_of_the_training_curve():
    rows = listed("{},train,{}", TRAINING) + listed("{},wiki,{}", VALIDATION)
    (run,) = written(f"step,split,loss\n{rows}")
    assert (points(run), points(run, "wiki_loss")) == (TRAINING, VALIDATION)


def test_two_lists_without_steps_are_read_only_if_they_are_equally_long():
    (run,) = written(json.dumps({"loss": [3.5, 2.5, 1.5], "val_loss": [3.75, 2.75, 1.75]}))
    assert (points(run, "val_loss"), run.numbered) == ([(1, 3.75), (2, 2.75), (3, 1.75)], False)
    with pytest.raises(InputError, match="--ignore"):
        written(json.dumps({"train_losses": [3.5, 2.5, 1.5], "val_losses": [3.75, 1.75]}))


def test_a_tables_step_is_found_under_another_name_and_a_count_is_no_loss():
    rows = listed("{0},{0}96,{0},{1}", TRAINING)
    (run,) = written(f"num_updates,tokens,loss_tokens,nll_loss\n{rows}")
    assert points(run, run.loss_name) == TRAINING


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
