"""Following a page as its reader would, in a real shell."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import yaml

from tests.docs.exceptions import ONLY_COMPILED, stand_in_for
from tests.docs.inputs import placeholders
from tests.docs.pages import blocks
from tests.support.studies import ROOT, write
from trunkline.spec.load import overlay

# The programs that are run as a page says. Any other needs a stand-in.
RUNNABLE = {"trunkline", "snakemake", "cd", "mkdir", "chgrp", "cp", "mv", "ls", "wait"}


def read_study(path):
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def write_block(block, folder):
    """Do to its file what a block says. An excerpt changes nothing."""
    path = folder / block.file
    if block.relation == "whole":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block.text, encoding="utf-8")
    elif block.relation == "in":
        write(overlay(read_study(path), yaml.safe_load(block.text)), path)


class Reader:
    """Someone at a shell, in `folder`.

    When `quick`, nothing is downloaded, and `snakemake` makes a dry run. With `shorter`, it trains
    all the same, and that change is laid over each study that the page writes.
    """

    def __init__(self, folder, quick, shorter=None):
        self.folder, self.quick, self.shorter = folder, quick, shorter
        # Called with the new folder after a `cd`.
        self.on_arrival = lambda folder: None
        # What each block printed.
        self.outputs = []

    def follow(self, page):
        for block in blocks(page):
            self.run_block(block)

    def run_block(self, block):
        if block.file and (block.is_study or block.language == "python"):
            self._write(block)
        elif block.language == "python" and ONLY_COMPILED.keys() & block.text.splitlines():
            compile(block.text, str(block), "exec")
        elif block.language == "python":
            self._run(block, f"{shlex.quote(sys.executable)} - <<'END'\n{block.text}END\n")
        elif block.commands:
            self._run(block, "".join(map(self._script_line, block.commands)))

    def _write(self, block):
        write_block(block, self.folder)
        if self.shorter and block.is_study:
            path = self.folder / block.file
            write(overlay(read_study(path), self.shorter), path)

    def _script_line(self, command):
        stand_in = stand_in_for(command)
        if stand_in and (self.quick or not stand_in.only_when_quick):
            command = stand_in.instead.replace("{}", command)
        for word, value in placeholders(self.folder).items():
            command = re.sub(rf"(?<!\S){re.escape(word)}(?!\S)", value, command)
        # In the background, a failure would go unseen.
        command = command.removesuffix(" &")
        return f"echo {shlex.quote('$ ' + command)}\n{{ {command}; }} || exit\n"

    def _preamble(self):
        """Our two programs as modules, which start warm."""
        python = shlex.quote(sys.executable)
        dry_run = "--dry-run" if self.quick and not self.shorter else ""
        return (
            "set -eo pipefail\n"
            f'trunkline() {{ {python} -m trunkline "$@"; }}\n'
            f'snakemake() {{ {python} -m snakemake "$@" {dry_run}; }}\n'
        )

    def _run(self, block, script):
        offline = {"HF_HUB_OFFLINE": "1"} if self.quick else {}
        # Under `make test`, a page's `make` would inherit its flags.
        variables = os.environ | offline | {"CLONE": str(ROOT), "MAKEFLAGS": ""}
        done = subprocess.run(
            ["bash", "-c", f"{self._preamble()}{script}echo; pwd"],
            cwd=self.folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900 if self.quick else 7200,
        )
        assert done.returncode == 0, f"{block} exited with {done.returncode}:\n{done.stdout}"
        self.outputs.append(done.stdout)
        folder = Path(done.stdout.splitlines()[-1])
        if not folder.samefile(self.folder):
            self.folder = folder
            self.on_arrival(folder)
