"""A copy of the workflow in a folder of its own, driven through real Snakemake."""

import os
import re
import shutil
import site
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from tests.support.studies import CORPUS, ROOT, write
from trunkline.store.entries import paths_in

RUNS = "results/tables/horizon_runs.csv"
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")
FIGURE = "results/figures/horizon.pdf"


class Project:
    python = sys.executable

    def __init__(self, root):
        self.root = root

    @classmethod
    def create(cls, root):
        """The Snakefile and what it reads. The package is the checkout's."""
        for name in ("workflow/rules", "workflow/report", "profiles", "config", "envs"):
            shutil.copytree(ROOT / name, root / name)
        shutil.copy(ROOT / "Snakefile", root)
        shutil.copy(CORPUS, root)
        return cls(root)

    @classmethod
    def installed(cls, root, source):
        """From `trunkline init`, in an environment that has our libraries and not the checkout."""
        venv.create(root / "env", symlinks=True)
        (packages,) = root.glob("env/lib/*/site-packages")
        borrowed = [*site.getsitepackages(), str(Path(find_spec("torch").origin).parents[1])]
        (packages / "borrowed.pth").write_text("\n".join(borrowed))
        project = cls(root)
        project.python = root / "env/bin/python"
        done = project.call("pip", "install", "--ignore-installed", *OFFLINE, source)
        assert done.returncode == 0, done.stdout
        subprocess.run([root / "env/bin/trunkline", "init", "my study"], cwd=root, check=True)
        project.root /= "my study"
        where = [project.python, "-c", "import trunkline; print(trunkline.__file__)"]
        assert subprocess.check_output(where, cwd=root, text=True).startswith(str(packages))
        return project

    def copy(self, root):
        return type(self)(shutil.copytree(self.root, root))

    def copy_package(self):
        """Give the project a package that a test can edit. Its processes then start cold."""
        # Bytecode that another test is just writing.
        ignore = shutil.ignore_patterns("*.pyc.*")
        for name in ("workflow/trunkline", "resources"):
            shutil.copytree(ROOT / name, self.root / name, ignore=ignore)
        return self.root / "workflow/trunkline"

    def set_study(self, study):
        write(study, self.root / "config" / "config.yaml")

    def call(self, module, *arguments, **variables):
        # A copy of the package comes first, if there is one.
        paths = os.pathsep.join([str(self.root / "workflow"), os.environ["PYTHONPATH"]])
        environment = os.environ | {"PYTHONPATH": paths} | variables
        return subprocess.run(
            [self.python, "-m", module, *arguments],
            cwd=self.root,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=2400,
        )

    def entries(self):
        """Each stored run, with what would change if it were written again."""
        records = paths_in(self.root, "*/**/runs/*/record.json")
        return {path: (path.stat().st_ino, path.read_bytes()) for path in records}

    def run(self, *arguments, **variables):
        """Run Snakemake. Sets `output`, and returns the labels of the runs that it started."""
        before = self.entries()
        done = self.call("snakemake", *arguments, **variables)
        self.output = done.stdout
        assert done.returncode == 0, done.stdout
        self.started = re.findall(r"^Job \d+: train (.*) \(log: ", done.stdout, re.MULTILINE)
        trained = sorted(label for job in self.started for label in job.split(", then "))
        after = self.entries()
        assert before.items() <= after.items(), "a stored run was changed or lost"
        if "-n" not in arguments:
            assert len(after) - len(before) == len(trained)
        return trained

    def refusal(self, *arguments, **variables):
        done = self.call("snakemake", *arguments, **variables)
        assert done.returncode != 0
        assert "Traceback" not in done.stdout, done.stdout
        assert not self.entries()
        return done.stdout

    def table(self, name):
        return pd.read_csv(self.root / "results" / "tables" / f"{name}.csv")
