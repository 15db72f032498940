"""All else that a user's code learns is in its identity, or is checked, or stops it."""

import http.server
import os
import socket
import struct
import sys
import threading
from pathlib import Path

import pytest

from tests.support.checkpoints import checkpoint
from tests.support.studies import (
    as_json,
    finetune,
    from_folder,
    horizon,
    identities,
    plan,
    train,
    trunkline,
    variants,
)
from tests.watch.test_watch import commanded, trained_by
from trunkline.base.errors import InputError
from trunkline.store.evaluations import read_evaluation
from trunkline.watch import watcher
from trunkline.watch.judge import Judge

STUDY = ("--configfile", "study.yaml")
PYTHON = "import glob, os, pathlib, subprocess\nVALUE = 3 + "


def refusal(study):
    return plan(study).parts["horizon"].refusal


@pytest.mark.parametrize("watch", ["kernel", "python"])
@pytest.mark.parametrize(
    ("look", "made"),
    [
        ("os.path.exists('hp.txt')", "hp.txt"),
        ("os.path.isdir('flags')", "flags/a"),
        ("os.path.exists('../lab/hp.txt')", "../lab/hp.txt"),
        ("os.path.getsize('tasks/a.txt')", "tasks/a.txt"),
        ("len(os.listdir('tasks'))", "tasks/b.md"),
        ("len(glob.glob('*.txt'))", "b.txt"),
        ("len(list(pathlib.Path('tasks').rglob('*.txt')))", "tasks/deep/b.txt"),
        ("len(subprocess.check_output('ls tasks', shell=True)) / 9", "tasks/b.txt"),
        ("0\ntry: __import__('extra' + 's')\nexcept ImportError: pass", "extras.py"),
    ],
)
def test_a_look_that_would_now_find_otherwise_refuses_the_hit(look, made, watch, monkeypatch):
    monkeypatch.setenv(watcher.WATCH_VARIABLE, watch)
    for folder in ("lab", "project/tasks"):
        Path(folder).mkdir(parents=True)
    monkeypatch.chdir("project")
    Path("tasks/a.txt").write_text("1")
    study = trained_by(PYTHON + look)
    train(study)
    Path("notes.md").write_text("another file changes nothing")
    assert refusal(study) is None
    Path(made).parent.mkdir(exist_ok=True)
    Path(made).write_text("22")
    name = refusal(study).partition('list "')[2].partition('"')[0]
    assert Path(made).name in refusal(study) or name == "flags"
    study["horizon"]["ignored"] = [name]
    assert refusal(study) is None and plan(study).is_finished


def test_forget_stale_drops_what_the_study_is_refused_for_and_nothing_else():
    study = trained_by(PYTHON + "os.path.exists('flag')")
    (first,) = train(study)
    assert as_json("forget", "--stale", *STUDY)["forgotten"] == []
    Path("flag").touch()
    done = trunkline("plan", *STUDY)
    assert done.returncode == 2 and '"flag", which was absent' in done.stderr
    assert as_json("forget", "--stale", *STUDY)["forgotten"] == [first.identity]
    assert (first.result["loss"], train(study)[0].result["loss"]) == (3, 4)


def test_ordinary_code_leaves_no_note_that_a_project_would_outgrow():
    for name in ("json", "out", "src"):
        Path(name).mkdir()
    Path("src/helper.py").write_text("")
    code = (
        "import json, os, shutil, subprocess, sys, tempfile, importlib.metadata\n"
        "list(importlib.metadata.distributions()); os.makedirs('out/a', exist_ok=True)\n"
        "os.path.exists('log.txt'); open('log.txt', 'w'); shutil.which('no-such-program')\n"
        "with tempfile.TemporaryDirectory() as folder: os.listdir(folder)\n"
        "subprocess.run([sys.executable, '-c', 'import helper'], env={'PYTHONPATH': 'src'})\n"
        "VALUE = 3"
    )
    study = trained_by(code, sources=["src/helper.py"])
    train(study)
    for name in ("json", "out"):
        Path(name).rmdir()
    for name in ("log.txt", "other.py", "src/other.py"):
        Path(name).write_text("")
    assert refusal(study) is None


def test_a_trainer_finds_the_projects_files_and_what_it_writes_is_its_own_and_kept():
    Path("out").mkdir()
    Path("out/last.txt").write_text("mine")
    Path("hp.txt").write_text("1")
    with pytest.raises(InputError, match=r'reads "hp\.txt"'):
        train(trained_by(PYTHON + "(os.path.exists('hp.txt') and int(open('hp.txt').read()))"))
    code = "import os; os.mkdir('new'); VALUE = 3\n"
    code += "for n in 'new/a', 'out/last.txt': open(n, 'w').write('its')"
    records = train(trained_by(code, seeds=[1, 2]))
    assert Path("out/last.txt").read_text() == "mine" and not Path("new").exists()
    for record in records:
        (folder,) = Path("results/trainer-outputs").glob(f"{record.identity[:12]}-*")
        assert {p.relative_to(folder).as_posix() for p in folder.glob("*/*")} == {
            "new/a",
            "out/last.txt",
        }


def test_a_file_in_a_homes_cache_is_checked_and_a_librarys_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("project").mkdir()
    monkeypatch.chdir("project")
    files = [Path.home() / ".cache" / name / "v" for name in ("torch", "lab")]
    for path in files:
        path.parent.mkdir(parents=True)
        path.write_text("1")
    study = trained_by(PYTHON + " + ".join(f"int(open('{path}').read())" for path in files))
    train(study)
    files[0].write_text("2")
    assert refusal(study) is None
    files[1].write_text("2")
    assert 'read "~/.cache/lab/v", which has changed' in refusal(study)


@pytest.mark.parametrize(
    ("code", "name", "counts"),
    [
        ("os.getenv('LAB_LR')", "LAB_LR", True),
        ("os.getenv(f'LAB_{1}')", "LAB_1", True),
        ("os.getenv('lab_lr')", "lab_lr", True),
        ("os.getenv('LAB_LR')", "LAB_OTHER", False),
        ("os.getenv('SLURM_PROCID')", "SLURM_PROCID", False),
        ("os.getenv('LAB_TOKEN')", "LAB_TOKEN", False),
    ],
)
def test_a_variable_that_the_code_names_counts(code, name, counts, monkeypatch):
    for make in (trained_by, commanded):
        found = []
        for value in ("1", "2"):
            monkeypatch.setenv(name, value)
            found.append(identities(make(f"import os; {code}")))
        assert (found[0] != found[1]) == counts
        assert identities(make(f"import os; {code}", ignored=[name])) != found[1] or not counts


@pytest.mark.parametrize(
    ("use", "counts"), [("x = __doc__", True), ("dict(description=__doc__)", False)]
)
def test_a_docstring_counts_where_the_code_reads_it(use, counts):
    first, second = (identities(trained_by(f'"""{words}"""\n{use}')) for words in ("a", "b"))
    assert (first != second) == counts


@pytest.mark.parametrize("make", [finetune, lambda **keys: variants(changes={"own": keys})])
def test_the_files_on_an_arms_pythonpath_count(make):
    Path("patch").mkdir()
    found = set()
    for text in ("a = 1", "a = 2", "a = 2"):
        Path("patch/own.py").write_text(text)
        found.add(tuple(identities(make(env={"PYTHONPATH": "patch"}))))
    assert len(found) == 2


def cached_model(commit, value):
    folder = Path("hf/hub/models--lab--teacher")
    (folder / "snapshots" / commit).mkdir(parents=True)
    (folder / "snapshots" / commit / "config.json").write_text(value)
    (folder / "snapshots" / commit / "model.safetensors").touch()
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs/main").write_text(commit)


def test_a_function_gets_the_hub_models_that_it_lists_and_is_stopped_at_others(monkeypatch, cold):
    from huggingface_hub import constants

    cache = str(Path("hf/hub").absolute())
    for name, value in {"HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, name, value)
    cached_model("a" * 40, "1")
    cached_model("b" * 40, "2")
    Path("lab.py").write_text(
        "from huggingface_hub import hf_hub_download as get\n"
        "VALUE = float(open(get('lab/teacher', 'config.json')).read())\n"
        "def probe(model, tokenizer): return VALUE"
    )
    keys = {"function": "lab:probe", "try_first": False}
    code = "import json, os; VALUE = 3\n"
    code += "open(json.load(open(os.environ['TRUNKLINE_REQUEST']))['weights'] + '/w', 'w')"
    # With tokens, the job needs no Transformers.
    study = trained_by(code)
    study["horizon"]["data"] = {"tokens": "t.bin", "vocab_size": 257}
    del study["horizon"]["tokenizer"]
    Path("t.bin").write_bytes(bytes([1, 0, 2, 0]) * 9000)
    study["evaluations"] = {"probe": keys}
    with pytest.raises(InputError, match=r'hub_models: \["lab/teacher"\]'):
        train(study)
    keys["hub_models"] = ["lab/teacher@" + "a" * 40]
    train(study)
    planned = plan(study)
    (run,) = planned.runs
    scored = read_evaluation(planned.store, run.identity, run.scoring.identities["probe"])
    assert scored.result["metrics"] == {"value": 1}


@pytest.mark.parametrize("way", ["kernel", "python"])
@pytest.mark.parametrize("program", ["bash", "libc"])
def test_a_connection_that_python_does_not_make_stops_it_too(program, way, monkeypatch):
    monkeypatch.setenv(watcher.WATCH_VARIABLE, way)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        address = struct.pack("H", socket.AF_INET) + struct.pack("!H4B8x", port, 127, 0, 0, 1)
        connect = f"c.connect(c.socket(2, 1, 0), {address}, 16)"
        code = {
            "bash": f"import os; os.system('bash -c \"true </dev/tcp/127.0.0.1/{port}\"')",
            "libc": f"import ctypes; c = ctypes.CDLL(None)\n{connect}",
        }[program] + "; VALUE = 3"
        with pytest.raises(InputError, match=rf'connects to 127.0.0.1:{port}.*\["network"\]'):
            train(trained_by(code))
        assert train(trained_by(code, ignored="network"))[0].result["loss"] == 3


def test_a_server_that_the_code_starts_itself_needs_no_listing():
    code = "import os, socket; s = socket.create_server(('127.0.0.1', 0)); p = s.getsockname()[1]\n"
    code += "VALUE = 3 + os.system(f'bash -c \"true </dev/tcp/127.0.0.1/{p}\"')"
    assert train(trained_by(code))[0].result["loss"] == 3


def test_a_dataset_of_the_hub_needs_a_commit(monkeypatch):
    folder, commit = Path("hf/hub/datasets--lab--sums"), "a" * 40
    (folder / "snapshots" / commit).mkdir(parents=True)
    (folder / "snapshots" / commit / "value").write_text("3")
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HOME", str(Path("hf").absolute()))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    code = "from huggingface_hub import hf_hub_download as get\n"
    code += "VALUE = int(open(get('lab/sums', 'value', repo_type='dataset'{})).read())"
    with pytest.raises(InputError, match=r'dataset "lab/sums".*ignored: \["lab/sums"\]'):
        train(trained_by(code.format("")))
    assert train(trained_by(code.format(f", revision='{commit}'")))[0].result["loss"] == 3
    assert train(trained_by(code.format(""), ignored="lab/sums"))[0].result["loss"] == 3


def test_a_connection_of_the_users_code_stops_it_unless_the_network_is_ignored():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        code = "import urllib.request as r; r.build_opener(r.ProxyHandler({}))"
        code += f".open('http://127.0.0.1:{server.server_port}'); VALUE = 3"
        with pytest.raises(InputError, match=r'connects to 127.*ignored: \["network"\]'):
            train(trained_by(code))
        assert train(trained_by(code, ignored="network"))[0].result["loss"] == 3
        server.shutdown()


def test_an_older_file_in_shared_memory_is_the_users():
    path = Path(f"/dev/shm/trunkline-test-{os.getpid()}")
    path.write_text("1")
    try:
        os.utime(path, (1, 1))
        with pytest.raises(InputError, match=f'reads "{path}"'):
            train(trained_by(f"VALUE = int(open('{path}').read())"))
    finally:
        path.unlink()


def test_where_only_python_reports_a_result_is_made_and_used_only_when_asked(monkeypatch):
    monkeypatch.setattr(watcher, "_works", lambda _: False)
    Path("hp.txt").write_text("1")
    study = trained_by(PYTHON + "os.path.exists('hp.txt')")
    with pytest.raises(InputError, match="TRUNKLINE_WATCH=unverified"):
        train(study)
    monkeypatch.setenv(watcher.WATCH_VARIABLE, "unverified")
    assert train(study)[0].result["loss"] == 4 and refusal(study) is None
    monkeypatch.delenv(watcher.WATCH_VARIABLE)
    assert "TRUNKLINE_WATCH=unverified" in refusal(study)


def test_a_function_that_choose_by_needs_is_tried_before_anything_trains():
    Path("lab.py").write_text(
        "def probe(model, tokenizer): return {'size': model.config.vocab_size}"
    )
    study = horizon(choose_by="own") | {"evaluations": {"own": {"function": "lab:probe"}}}
    with pytest.raises(InputError, match=r'return "loss".*nothing has been trained'):
        train(study)
    assert not plan(study).store.identities() and not Path("results/store/states").exists()


def test_a_function_needs_no_listing_of_the_studys_own_base(cold):
    Path("lab.py").write_text(
        "def probe(model, tokenizer): return len(open('base/config.json').read())"
    )
    study = finetune(**from_folder(checkpoint("base"), lora={"rank": 2}, steps=1))
    study["evaluations"] = {"own": {"function": "lab:probe", "try_first": False}}
    train(study)
    assert plan(study).is_finished


def test_a_signal_does_not_make_a_file_seem_absent():
    code = (
        "import os, signal\n"
        "signal.signal(signal.SIGURG, lambda *_: None); parent = os.getpid(); child = os.fork()\n"
        "while not child: os.kill(parent, signal.SIGURG); __import__('time').sleep(1e-4)\n"
        "VALUE = 3 + sum(not os.path.exists('main.py') for _ in range(2000)); os.kill(child, 9)"
    )
    assert train(trained_by(code))[0].result["loss"] == 3


@pytest.mark.parametrize("look", ["exists(here + '/hp.txt')", "bool(glob(here + '/*.txt'))"])
def test_a_function_does_not_miss_a_file_beside_its_own(look):
    Path("hp.txt").touch()
    imports = "from glob import glob; from os.path import dirname, exists"
    Path("lab.py").write_text(f"{imports}; here = dirname(__file__); assert {look}")
    job = plan(trained_by("", sources="lab.py")).runs[0].job
    judge = Judge(job.snapshot, job)
    command = [sys.executable, "-B", str(job.snapshot.path / "lab.py")]
    with pytest.raises(InputError, match=r'"hp\.txt"'), watcher.Watcher(judge.answer) as watch:
        watch.start(command, {}, "").wait()
