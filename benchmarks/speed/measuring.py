"""Timing contenders side by side, each in a fresh process, so that all meet the same load."""

import ctypes
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

WARM_UP_TURNS, THREADS = 2, 2
MARK = "turn over "


def _status_mib(name: str) -> float:
    found = re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


class Turns:
    """A contender's side: it calls `wait` before each step. Memory counts from its creation."""

    def __init__(self) -> None:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        self.baseline, self.began = _status_mib("RssAnon"), time.perf_counter()

    def wait(self) -> None:
        import torch

        on_gpu = torch.cuda.is_initialized()
        if on_gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self.began
        if on_gpu:
            peak = torch.cuda.max_memory_allocated() / 2**20
        else:
            peak = _status_mib("VmHWM") - _status_mib("RssFile") - self.baseline
        print(f"\n{MARK}{json.dumps([seconds, peak])}", flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")
        self.began = time.perf_counter()


class Contenders:
    """Runs of a script, each with its own arguments. Once warm, only one ever works at a time."""

    def __init__(self, script: str, arguments: Mapping[str, str], **variables: str) -> None:
        environment = os.environ | {"OMP_NUM_THREADS": str(THREADS)} | variables
        path = Path(__file__).absolute().with_name(script)
        self.children: dict[str, subprocess.Popen[str]] = {}
        for name, words in arguments.items():
            self.children[name] = subprocess.Popen(
                [sys.executable, path, *words.split()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=environment,
                cwd=tempfile.mkdtemp(dir="."),
            )
        self.order = list(arguments)

    def __enter__(self) -> Self:
        """Warm up, all at once, since that is when they compile."""
        for name in self.order:
            self._answer(name)
        for _ in range(WARM_UP_TURNS):
            for name in self.order:
                self._give_turn(name)
            for name in self.order:
                self._answer(name)
        return self

    def __exit__(self, *_: object) -> None:
        for child in self.children.values():
            child.kill()
            child.communicate()

    def _give_turn(self, name: str) -> None:
        print(file=self.children[name].stdin, flush=True)

    def _answer(self, name: str) -> list[float]:
        for line in self.children[name].stdout or ():
            if line.startswith(MARK):
                return list(json.loads(line.removeprefix(MARK)))
        sys.exit(f"{name} has ended")

    def round(self) -> dict[str, float]:
        """A turn of each. Its seconds, turns a second and peak are "NAME s", "/s" and "MiB"."""
        figures = {}
        self.order.reverse()
        for name in self.order:
            # Threads go on spinning for a moment after their work.
            time.sleep(0.05)
            self._give_turn(name)
            seconds, peak = self._answer(name)
            figures |= {f"{name} s": seconds, f"{name} /s": 1 / seconds, f"{name} MiB": peak}
        return figures


def run_once(command: Sequence[object], folder: Path) -> tuple[float, float]:
    """Seconds and peak MiB of a whole process."""
    began, log = time.perf_counter(), folder / "output.log"
    with log.open("w") as file:
        child = subprocess.Popen(list(map(str, command)), cwd=folder, stdout=file, stderr=file)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(log.read_text()[-3000:])
    return time.perf_counter() - began, usage.ru_maxrss / 1024
