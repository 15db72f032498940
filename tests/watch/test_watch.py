"""What the watch lets through, and what counts around a user's code."""

import json
import os
import sys
import venv
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.studies import horizon, identities, job_file, plan, prepared, train, trunkline
from tests.watch.layouts import ENDINGS
from trunkline.base.errors import InfrastructureError, InputError
from trunkline.inputs import interpreters
from trunkline.watch.places import Places
from trunkline.watch.watcher import best_way
from trunkline.worker.runner import run_job

needs_kernel = pytest.mark.skipif(
    best_way() != "kernel", reason="this kernel does not report files"
)


def commanded(code, words="", **base):
    Path("main.py").write_text(code)
    command = f"{{python}} main.py {{release}} {words}"
    return {"oom": {"base": {"command": command, "cap_mib": 200, **base}}}


def trained_by(code, **keys):
    Path("main.py").write_text(f"{code}\n{ENDINGS['trainer']}")
    trainer = {"command": "{python} main.py"} | keys.pop("trainer", {})
    return horizon(trainer=trainer, horizons=[0.3], **keys)


def test_what_a_run_wrote_itself_it_may_read_and_an_output_keeps_the_identity():
    code = (
        "import os, sys, tempfile\n"
        "folder = tempfile.mkdtemp(dir='.')\n"
        "open(folder + '/a.part', 'w').write('1'); os.rename(folder + '/a.part', folder + '/a')\n"
        "open(folder + '/b', 'w').write('1'); os.rename(folder, folder + '-done')\n"
        "open(folder + '-done/b').read()\n"
        "open(sys.argv[3], 'w').write(sys.argv[1]); open(sys.argv[3]).read()"
    )
    study = commanded(code, "--output_file report.json")
    (record,) = train(study)
    assert identities(study) == [record.identity]


def test_a_file_that_decides_nothing_can_be_ignored():
    Path("notes").mkdir()
    Path("notes/old.txt").write_text("one")
    with pytest.raises(InputError, match='list it under "ignored"'):
        train(commanded("open('notes/old.txt')"))
    study = commanded("open('notes/old.txt')", ignored="notes")
    (record,) = train(study)
    Path("notes/old.txt").write_text("two")
    assert identities(study) == [record.identity]


def test_an_input_that_the_command_overwrites_is_named_and_left_whole():
    Path("x.json").write_text("mine")
    with pytest.raises(InputError, match=r'writes to "x.json".*ignored: \["x.json"\]'):
        train(commanded("open('x.json', 'w')", "x.json"))
    assert Path("x.json").read_text() == "mine"


def test_a_large_source_is_read_in_place_and_must_not_change():
    Path("rows.bin").write_bytes(bytes(2**20 + 1))
    study = commanded("open('rows.bin')", sources="rows.bin")
    job = plan(study).runs[0].job
    assert [path.name for path in job.commands["a"].snapshot.path.glob("*.bin")] == []
    Path("rows.bin").write_bytes(bytes(2**20 + 2))
    with pytest.raises(InputError, match=r"rows\.bin: changed since the study was planned"):
        run_job(job_file(job))
    assert len(train(study)) == 1


def test_a_stopped_trainer_leaves_no_state():
    Path("hp.txt").write_text("1")
    code = (
        "import subprocess\nfrom trunkline.trainer import Request\n"
        f"subprocess.run([{sys.executable!r}, '-c', 'open(r\"{Path.cwd()}/hp.txt\")'])\n"
        "with Request().saving(1): pass\nVALUE = 1"
    )
    with pytest.raises(InputError, match=r'sources: \["hp.txt"\]'):
        train(trained_by(code))
    assert not list(Path("results/store").glob("states/*/*"))


@needs_kernel
def test_ranks_that_read_a_file_through_rust_get_the_planned_copy_or_are_refused(cold):
    save_file({"scale": np.ones(1)}, "scale.safetensors")
    reading = "import safetensors.numpy as s\nVALUE = s.load_file('scale.safetensors')['scale'][0]"
    Path("main.py").write_text(f"{reading}\nassert VALUE == 1\n{ENDINGS['function']}")
    keys = {"loss": "main:loss", "horizons": [0.3], "ranks": 2}
    with pytest.raises(InputError, match=r'sources: \["scale.safetensors"\]'):
        train(horizon(**keys))
    job = prepared(horizon(**keys, sources="scale.safetensors")).runs[0].job
    save_file({"scale": np.zeros(1)}, "scale.safetensors")
    assert run_job(job_file(job))


def test_libraries_caches_and_a_sites_software_are_not_the_users(monkeypatch):
    project = Path("home/project").absolute()
    venv.create(project, symlinks=True)
    monkeypatch.setenv("HOME", str(project.parent))
    monkeypatch.setenv("HF_HOME", str(project / "hub"))
    monkeypatch.setenv("PATH", str(Path("shared/bin").absolute()), prepend=os.pathsep)
    Path("disk").mkdir()
    Path("home/.local").symlink_to("../disk")
    users = ["main.py", ".env", "src/lab/a.py", "../lab/a.py", "../../shared/hp.json"]
    others = [
        "bin/tool",
        "pyvenv.cfg",
        ".git/HEAD",
        "hub/token",
        "../../disk/tool/k",
        "../.cache/torch/kernel.py",
    ]
    others.append("../.netrc")
    for name in users + others:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).touch()
    places = Places(project)
    assert [name for name in users + others if places.is_the_users(project / name)] == users
    assert not places.is_the_users(Path(os.__file__))


def test_a_sites_software_and_our_compiled_kernels_need_no_listing(tmp_path, monkeypatch):
    theirs = ["spack/gcc/bin/gcc", "spack/gcc/libexec/cc1", "topo.xml", "hpcx/lib/libmpi.so.40"]
    theirs += ["project/results/.work/compiled/ab/kernel.py"]
    users = ["mine/lib/libsolver.so.1", "mine/bin/tool", "project/libmpi.so"]
    for name in theirs + users:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("view/bin").mkdir(parents=True)
    Path("view/bin/gcc").symlink_to(tmp_path / theirs[0])
    stat = Path.stat

    def owned(path, **options):
        """The compiler is root's, and all else here is the user's."""
        fields = list(stat(path, **options))
        fields[4] = 1234 if path.is_relative_to(tmp_path) and "spack" not in path.parts else 0
        return os.stat_result(fields)

    monkeypatch.setattr(Path, "stat", owned)
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    given = {"PATH": f"{tmp_path}/view/bin:{tmp_path}/mine/bin", "NCCL_TOPO_FILE": "topo.xml"}
    places = Places(tmp_path / "project", variables=given | {"LD_LIBRARY_PATH": "mine/lib"})
    names = ["view/bin/gcc", *theirs, *users]
    assert [name for name in names if places.is_the_users(tmp_path / name)] == users


def install(name, origin, code="", editable=None):
    """A library in another interpreter, as pip leaves it."""
    if not Path("env").exists():
        venv.create("env", symlinks=True)
    (packages,) = Path("env").glob("lib/*/site-packages")
    about = packages / f"{name}-1.0.dev0.dist-info"
    for folder in (about, (editable or packages) / name):
        folder.mkdir(parents=True, exist_ok=True)
    ((editable or packages) / name / "__init__.py").write_text(code)
    (packages / f"{name}.pth").write_text(str(editable or ""))
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0.dev0\n")
    listed = "" if editable else f"{name}/__init__.py,sha256={code.encode().hex()},\n"
    (about / "RECORD").write_text(listed)
    (about / "direct_url.json").write_text(json.dumps({"url": "file:///x", **origin}))
    interpreters._ask_once.cache_clear()


@pytest.mark.parametrize("source", ["git", "folder", "editable", "wheel"])
def test_a_library_that_its_version_does_not_tell_counts_by_its_code(source):
    def study_with(value):
        origin = {
            "git": {"vcs_info": {"vcs": "git", "commit_id": f"abc{value}"}},
            "folder": {"dir_info": {}},
            "editable": {"dir_info": {"editable": True}},
            "wheel": {"archive_info": {}},
        }[source]
        install(
            "trl",
            origin,
            f"VALUE = {value}",
            Path.cwd() / "clone" if source == "editable" else None,
        )
        return trained_by("from trl import VALUE", trainer={"python": "env/bin/python"})

    (first,) = train(study_with(1))
    waiting = prepared(study_with(2)).runs[0]
    if source == "wheel":
        assert waiting.job.recipe.trainer.environment.libraries["trl"] == "1.0.dev0"
        return
    study_with(3)
    with pytest.raises(InputError, match="Plan and run in the same environment"):
        run_job(job_file(waiting.job))
    assert [first.result["loss"], train(study_with(2))[0].result["loss"]] == [1, 2]


def test_a_library_from_git_that_is_not_counted_is_named():
    install("mine", {"vcs_info": {"vcs": "git", "commit_id": "abc"}}, "VALUE = 2")
    keys = {"python": "env/bin/python"}
    with pytest.raises(InputError, match=r'loads mine.*libraries: \["mine"\]'):
        train(trained_by("from mine import VALUE", trainer=keys))
    (record,) = train(trained_by("from mine import VALUE", trainer=keys | {"libraries": "mine"}))
    assert record.recipe["trainer"]["environment"]["libraries"]["mine"] == "1.0.dev0+git.abc"


def test_an_allocators_variable_is_in_a_pairs_identity_and_the_job_has_the_planned_one(monkeypatch):
    name = "PYTORCH_CUDA_ALLOC_CONF"
    code = f"import os; x = bytearray((10 if os.getenv({name!r}) else 900) * 2**20)"
    study, sweep = commanded(code), identities(horizon())
    without = plan(study).runs[0].job
    monkeypatch.setenv(name, "expandable_segments:True")
    assert identities(horizon()) == sweep
    assert trunkline("run", job_file(without)).returncode == 0
    (record,) = train(study)
    statuses = [
        plan(study).store.read(job.identity).result["a"]["status"] for job in (without, record)
    ]
    assert statuses == ["initializing_oom", "completed"]
    assert record.provenance["variables"][name] == "expandable_segments:True"


def test_a_variable_that_lowers_a_gpus_precision_is_in_a_sweeps_identity(monkeypatch):
    before = [identities(horizon(), device=device) for device in ("cpu", "cuda")]
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    after = [identities(horizon(), device=device) for device in ("cpu", "cuda")]
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False]


def test_a_trainer_cannot_write_to_the_tokens():
    code = (
        "import json, os; part = json.load(open(os.environ['TRUNKLINE_REQUEST']))['train'][0]\n"
        "open(part['path'], 'r+b').write(b'x'); VALUE = 1"
    )
    with pytest.raises(InputError, match=r'tried to write to .*train\.bin.*mode="r"'):
        train(trained_by(code))
    assert trunkline("verify", "--configfile", "study.yaml").returncode == 0


def test_a_project_inside_its_store_is_watched_all_the_same():
    Path("hp.txt").write_text("1")
    with pytest.raises(InputError, match=r'sources: \["hp.txt"\]'):
        train(commanded("open('hp.txt')"), store=".")


@needs_kernel
def test_a_snapshot_that_is_deleted_under_a_job_fails_it_and_does_not_hang_it():
    Path("hp.txt").write_text("1")
    code = "import shutil; shutil.rmtree('results/.work/code'); open('hp.txt')"
    with pytest.raises(InfrastructureError, match="Input/output error"):
        train(commanded(code, sources="hp.txt"))


def test_a_data_file_of_an_editable_library_counts():
    install("trl", {"dir_info": {"editable": True}}, editable=Path.cwd() / "clone")
    study = commanded("import trl", python="env/bin/python")
    before = identities(study)
    Path("clone/trl/size.yaml").write_text("900")
    interpreters._ask_once.cache_clear()
    assert identities(study) != before


def test_a_scripts_logs_keep_the_identity_and_a_models_folder_is_planned():
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    Path("run.sh").write_text('LOG=train.txt; python main.py "$@" | tee -a all.txt > $LOG')
    study = commanded("import sys; open(sys.argv[2], 'w'); open(sys.argv[3] + '/config.json')")
    study["oom"]["base"]["command"] = (
        f"sh run.sh --metrics_file m.json {Path.cwd()}/model {{release}}"
    )
    (record,) = train(study)
    assert set(record.recipe["a"]["sources"]) == {"model/config.json", "run.sh", "main.py"}
    assert identities(study) == [record.identity]


def test_a_trainer_finds_an_ignored_file_and_may_have_syntax_that_we_lack():
    Path("name.txt").write_text("2")
    Path("newer.py").write_text("def def")
    code = "VALUE = int(open('name.txt').read())\nif not VALUE: import newer"
    (record,) = train(trained_by(code, ignored="name.txt", trainer={"python": sys.executable}))
    assert record.result["loss"] == 2
