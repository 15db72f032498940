"""Importing logs: real ones with known answers, and ones that the libraries themselves write."""

import csv
import gzip
import io
import json
import math
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.studies import OUTSIDE, ROOT, as_json, trunkline
from trunkline.base.errors import InputError
from trunkline.importing.logs.read import read_logs
from trunkline.importing.logs.tidy import csv_parts

LOSSES = [3.1 + 1 / 3, 0.1 + 0.2, math.nan, math.inf, 1e-300]
NAMES = ["=1+1", "$x_1$", "<b>", "a; b", '"q", r', "'s"]


def outside(name):
    if not (OUTSIDE / name).exists():
        pytest.skip("the outside data is absent")
    return read_logs([OUTSIDE / name])


def written(content, name="run.log"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_logs([Path(name)])


def points(run, metric="train_loss"):
    return list(zip(*(column.tolist() for column in run.metrics[metric][1:]), strict=True))


@pytest.mark.parametrize(
    ("name", "metric", "count", "last"),
    [
        ("logs/llmc_main.log", "train_loss", 19_552, (19_551, 3.2813)),
        ("logs/llmc_main.log", "val_loss", 80, (19_552, 3.2731)),
        ("logs/llmc_stdout_nan_timelimit.log", "train_loss", 902, (902, math.nan)),
        ("logs/nanogpt_stdout.log", "train_loss", 2156, (2155, 0.0276)),
        ("logs/nanogpt_stdout.log", "val_loss", 11, (2000, 4.2661)),
        ("logs/hf_multi_eval.trainer_state.json", "train_loss", 30, (12_030, 0.0549)),
        ("logs/hf_multi_eval.trainer_state.json", "eval_g5_loss", 31, (12_030, 4.835135)),
        ("logs/wandb_sampled.csv", "lm_loss", 2270, (42_509, 2.329498)),
        ("as-found/train_stats_pasted.txt", "train_loss", 63, (63, 1.494368)),
    ],
)
def test_a_real_log_gives_its_known_points(name, metric, count, last):
    (run,) = outside(name)
    assert len(found := points(run, metric)) == count
    assert found[-1] == pytest.approx(last, abs=1e-6, nan_ok=True)


def test_real_files_of_several_runs():
    lengths = [len(points(run)) for run in outside("logs/wandb_multi_run.csv")]
    assert lengths == [51, 57, 166, 150, 128, 386, 118, 128]
    assert len(outside("logs/hf_multi_eval.trainer_state.json")[0].validation_names) == 6
    assert len(outside("as-found/trackio_run_list.txt")) == 36
    star, other = outside("as-found/trackio_table_pasted.txt")
    assert (len(points(star)) + len(points(other)), points(star, "tokens")[0]) == (98, (1, 14_462))
    assert star.metrics["train_loss"].attempts.tolist() == [1] * 21 + [2] * 21


@pytest.mark.parametrize("command", [["fit"], ["replay", "--prune", "race"]], ids=["fit", "replay"])
def test_the_pasted_sweep_gives_the_published_tables_results(command):
    assert len(outside("as-found/sweep_runs.json")) == 594
    found, clean = (
        as_json(*command, path)
        for path in (
            OUTSIDE / "as-found/sweep_runs.json",
            ROOT / "resources/published/horizon_runs.csv",
        )
    )
    assert pd.json_normalize(found.get("fits", found)).select_dtypes(
        "number"
    ).to_numpy() == pytest.approx(
        pd.json_normalize(clean.get("fits", clean)).select_dtypes("number").to_numpy(),
        rel=1e-5,
        nan_ok=True,
    )


TRACKIO = """
import json, sys, trackio
from pathlib import Path
from trackio.sqlite_storage import SQLiteStorage
for name in ("one", "two"):
    trackio.init("p", name=name, embed=False, auto_log_gpu=False, auto_log_cpu=False)
    for at, loss in enumerate(json.loads(sys.argv[1]), 1):
        trackio.log({"train/loss": loss, "train/global_step": 10 * at, "note": "text"})
    trackio.log({"train/train_loss": 9.0, "train/train_runtime": 1.0, "train/global_step": 10 * at})
    trackio.finish()
SQLiteStorage.export_for_static_space("p", Path("space"))
"""


def test_what_trackio_writes_reads_back_exactly(monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", "logged")
    subprocess.run([sys.executable, "-c", TRACKIO, json.dumps(LOSSES)], check=True)
    before = sorted(Path("logged").iterdir())
    for path in ("logged/p.db", "logged", "space/metrics.parquet"):
        runs = read_logs([Path(path)])
        assert [run.name for run in runs] == ["one", "two"]
        np.testing.assert_array_equal(
            points(runs[1]), list(zip(range(10, 60, 10), LOSSES, strict=True))
        )
    assert [run.name for run in read_logs([Path("space/runs.json")])] in (
        ["one", "two"],
        ["two", "one"],
    )
    assert sorted(Path("logged").iterdir()) == before


def test_an_older_trackio_database_is_read_while_it_is_written():
    database = sqlite3.connect("old.db")
    database.execute("pragma journal_mode = wal")
    database.execute("create table metrics (id, timestamp, run_name, step, metrics)")
    rows = [(n, "", "r", n, json.dumps({"loss": v}).encode()) for n, v in enumerate([2.5, "NaN"])]
    database.executemany("insert into metrics values (?, ?, ?, ?, ?)", rows)
    database.commit()
    np.testing.assert_array_equal(points(read_logs([Path("old.db")])[0]), [(0, 2.5), (1, math.nan)])
    database.close()


@pytest.mark.parametrize("new_style", [False, True])
def test_what_tensorboard_writes_reads_back_exactly(new_style, capsys):
    from torch.utils.tensorboard import SummaryWriter

    for suffix, steps in ((".a", range(5)), (".b", range(3, 8))):
        with SummaryWriter("logs/my run", filename_suffix=suffix) as writer:
            writer.add_text("config", "text")
            for step, loss in zip(steps, LOSSES, strict=True):
                writer.add_scalar("Loss/train", loss, step, new_style=new_style)
    (run,) = read_logs([Path("logs")])
    expected = zip([*range(5), *range(3, 8)], np.float32(LOSSES * 2).tolist(), strict=True)
    np.testing.assert_array_equal(points(run), list(expected))
    assert (run.name, run.metrics["train_loss"].surviving().steps.tolist()) == (
        "my run",
        [*range(8)],
    )

    last = max(Path("logs/my run").iterdir())
    last.write_bytes((content := last.read_bytes())[:-5])
    assert len(points(read_logs([Path("logs")])[0])) == 9
    assert "left out its last record" in capsys.readouterr().err
    last.write_bytes(content[:-6] + b"?" + content[-5:])
    with pytest.raises(InputError, match="this record is damaged"):
        read_logs([Path("logs")])


def test_what_lightning_writes_reads_back_exactly():
    import lightning
    import torch

    seen = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            self.log("train_loss", loss := self.layer(batch).square().mean(), on_epoch=True)
            seen.append((self.global_step, loss.item()))
            return loss

        def validation_step(self, batch):
            self.log("val_loss", 0.25)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    rows, logger = (
        torch.utils.data.DataLoader(torch.ones(4, 1)),
        lightning.pytorch.loggers.CSVLogger("out"),
    )
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, logger=logger, log_every_n_steps=1)
    trainer.fit(Model(), rows, rows)
    (run,) = read_logs([Path("out")])
    assert (run.name, points(run)) == ("lightning_logs/version_0", seen)
    assert points(run, "val_loss") == [(3, 0.25), (7, 0.25)]


CURVE = [(1, 4.125), (2, 3.375)]


def lines(form, head=""):
    return head + "".join(form.replace("<N>", str(n)).replace("<X>", str(x)) for n, x in CURVE)


SAMPLES = {
    "llm.c": lines("s:<N> trl:<X>\n"),
    "llm.c, printed": lines(
        "step    <N>/9 | loss <X> (+nanz)| norm 1.0 (+nanz)| lr 1e-03 | 3 ms\n"
    ),
    "nanoGPT": lines("[rank0]: iter <N>: loss <X>, time 1ms\r\n", '{"config": 1}\n'),
    "build-nanogpt": lines("<N> train <X>\n", "0 val 9.0\n")[:-1],
    "modded": lines(
        "step:<N>/9 train_loss:<X> t\n", 'print(f"step:{step}/9 train_loss:{x}")\n' * 900
    ),
    "Slurm in a line": "iter 1: loss 4.1slurmstepd: error: x\n25, time\niter 2: loss 3.375, time\n",
    "cut by Slurm": lines("s:<N> trl:<X>\n") + "s:3 trl:3.2slurmstepd: error: x\n",
    "cut in a number": lines("<N> train <X>\n") + "3 train 3.2",
    "the Trainer, printed": lines(" 5%| |\r{'loss': '<X>', 'grad_norm': '1', 'epoch': '1'}\n"),
    "LLaMA-Factory": lines('{"current_steps": <N>, "total_steps": 9, "loss": <X>}\n') + '{"curr',
    "trainer_state": json.dumps(
        {
            "log_history": [
                *({"step": n, "loss": x} for n, x in CURVE),
                {"step": 2, "train_loss": 3.75, "train_runtime": 1},
            ]
        },
        indent=2,
    ),
    "W&B": lines(
        '"<N>","<X>","0","9"\n', '"Step","a - b - loss","a - b - loss__MIN","a - b - loss__MAX"\n'
    ),
    "W&B, rearranged under a title": lines(
        '"9","<X>","<N>","seen"\n',
        '"Report","","",""\n"","","",""\n"a - loss__MAX","a - loss","Step","notes"\n',
    ),
    "R": lines('"<N>",<X>\n', '"","loss"\n'),
    "pandas": lines("<N>,<X>\n", ",loss\n"),
    "in colour": lines("\x1b[1;32miter <N>:\x1b[0m loss <X>, time 1ms\n"),
    "no-break spaces": lines("iter\u00a0<N>:\u00a0loss\u00a0<X>,\n"),
    "nested JSON": lines('{"step": <N>, "train": {"loss": <X>}}\n'),
    "long": lines("r,loss,<N>,<X>\n", "run,tag,step,value\n"),
    "German": "Run, 2026;\n\nSTEP;Loss;LR\n1;4,125;0,001\n;;\n2;3,375;0,001\nSum;7,5;".encode(
        "utf-16"
    ),
    "sorted by loss": "step\tloss\n2\t3.375\n1\t4.125\n",
    "still written": lines("<N>,<X>,1\n", "step,loss,lr\n") + "3,3",
    "a code viewer": "train.csv\nRaw\n1\n2\n3\n" + lines("<N>,<X>\n", "step,loss\n"),
    "a dataset viewer": "Viewer\nstep\nint64 1\n2\n| loss\nfloat64\n|\n|---|---|\n"
    + lines("<N>\n| <X>\n|\n")
    + "End",
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_each_format_is_found_by_its_content(kind):
    assert points(written(SAMPLES[kind], "anything.dat")[0]) == CURVE


def test_tensorboards_exports_take_run_and_tag_from_their_names():
    Path("run-a_1-tag-train_loss.csv").write_text(lines("1.5,<N>,<X>\n", "Wall time,Step,Value\n"))
    Path("run-a_1-tag-eval_loss.json.gz").write_bytes(gzip.compress(b"[[1.5, 2, 3.5]]"))
    (run,) = read_logs([Path()])
    assert (run.name, points(run), points(run, "val_loss")) == ("a_1", CURVE, [(2, 3.5)])


def test_a_folder_gives_each_trainers_latest_state_and_passes_over_the_rest(capsys):
    for name, steps in (
        ("a/checkpoint-9", 9),
        ("a/checkpoint-10", 10),
        ("b/checkpoint-1", 1),
        ("b", 3),
    ):
        Path("all", name).mkdir(parents=True, exist_ok=True)
        history = [{"step": n, "loss": 1} for n in range(steps)]
        Path("all", name, "trainer_state.json").write_text(json.dumps({"log_history": history}))
        Path("all", name, "config.json").write_text('{"hidden_size": 8}')
        Path("all", name, "weights").write_bytes(bytes(99))
    assert {run.name: len(points(run)) for run in read_logs([Path("all")])} == {"a": 10, "b": 3}
    assert capsys.readouterr().err == ""


def test_an_evaluation_belongs_to_the_attempt_that_printed_it():
    evaluation = "step {}: train loss 1.0, val loss {}\n".format
    text = (
        "iter 1: loss 3.0,\niter 2: loss 3.0,\n"
        + evaluation(3, 1.0)
        + evaluation(0, 2.0)
        + "iter 0: loss 3.0,\n"
    )
    assert written(text)[0].metrics["val_loss"].attempts.tolist() == [1, 2]


def test_names_that_differ_by_a_superscript_stay_apart():
    runs = written("run,step,loss\nx²,1,3\nx2,1,4\n")
    assert [(run.name, points(run)) for run in runs] == [("x²", [(1, 3)]), ("x2", [(1, 4)])]


def test_names_stay_text_and_the_export_reads_back():
    table = pd.DataFrame({"run": NAMES, "step": 1, "loss": [*LOSSES, 1.0], "=x": 2})
    table.to_csv("runs.csv", index=False, na_rep="nan")
    done = trunkline("import", "runs.csv")
    header, *rows = csv.reader(io.StringIO(done.stdout))
    assert header == ["run", "attempt", "step", "metric", "value"]
    assert rows[:2] == [
        ["'=1+1", "1", "1", "train_loss", repr(LOSSES[0])],
        ["'=1+1", "1", "1", "'=x", "2.0"],
    ]
    again = written(done.stdout, "again.csv")
    assert ([run.name for run in again], "".join(csv_parts(again))) == (NAMES, done.stdout)
    assert as_json("plot", "runs.csv", "-o", "curves.pdf")["runs"] == NAMES
    assert Path("curves.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("hello\nworld\n", "no log"),
        (bytes(range(99)), "no text"),
        ("step,loss\n1,2\n2,oops\n", 'line 3: "loss": "oops" is no number'),
        ("step,loss\n1,2\n2,10²\n", 'line 3: "loss": "10²" is no number'),
        ("step,loss\n1.5,2\n", 'line 2: "step" must be a whole number, not "1.5"'),
        ('step,loss\n1,"2,125"\n', 'line 2: "loss": "2,125" could be 2.125 or 2125'),
        ("step;loss\n1.000;2,5\n", 'line 2: "step": "1.000" could be 1 or 1000'),
        ('{"step": 1, "loss": 2}\n{"step": 2, lo}\n{"step": 3}\n', "line 2: not JSON"),
        ('{"log_history": []}', '"log_history" has no entries'),
        ('[{"step": 1, "a":' + '{"a":' * 30 + "1" + "}" * 31 + "]", "nested over 20 deep"),
        ('[{"a":' * 100_000, "nested too deep"),
        ("step," + ",".join(f"c{n}" for n in range(10_001)) + "\n1", "over 10,000 columns"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_log_is_named_with_its_place(content, message):
    with pytest.raises(InputError, match=f"^run.log: .*{message}"):
        written(content)


def test_a_file_over_the_limit_is_refused_unread():
    with Path("huge.log").open("wb") as file:
        file.truncate(2**30 + 1)
    done = trunkline("audit", "huge.log")
    assert (done.returncode, done.stderr) == (
        2,
        "huge.log: it holds over 1,024 MiB, which is the limit\n",
    )


def test_a_header_of_ten_million_columns_is_refused_by_its_line():
    Path("wide.csv").write_text("step,loss" + ",a" * 10**7 + "\n1,2\n")
    done = trunkline("import", "wide.csv")
    assert (done.returncode, "wide.csv: line 1: it has over 10,000" in done.stderr) == (2, True)
