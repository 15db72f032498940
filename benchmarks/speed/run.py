"""Trunkline beside its peers: `run.py [cpu | gpu | GROUP...]`.

Each group's results go into `results/benchmarks.json`, or the file that BENCHMARKS names, as soon
as it ends.
"""

import contextlib
import dataclasses
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import peers
from ratios import Result

RESULTS = Path(os.environ.get("BENCHMARKS", "results/benchmarks.json")).absolute()
Group = Callable[[], Iterable[Result]]


def cpu_groups() -> list[Group]:
    # A GPU's node need not have what these import.
    import overhead

    beside_peers = [
        peers.pretraining,
        peers.finetuning,
        peers.loss_head,
        peers.decentralized,
        peers.scoring,
    ]
    beside_training = [overhead.dry_runs, overhead.job_start, overhead.reporting]
    return [*beside_peers, *beside_training]


def chosen_groups(names: list[str]) -> list[Group]:
    on_a_gpu: list[Group] = [peers.gpu_pretraining, peers.gpu_loss_head, peers.gpu_finetuning]
    if names == ["gpu"]:
        return on_a_gpu
    if names in ([], ["cpu"]):
        return cpu_groups()
    known = {group.__name__: group for group in (*cpu_groups(), *on_a_gpu)}
    for name in names:
        if name not in known:
            sys.exit(f'no group "{name}". There are: cpu, gpu, {", ".join(known)}')
    return [known[name] for name in names]


def record(result: Result) -> None:
    print(result, flush=True)
    earlier = json.loads(RESULTS.read_text()) if RESULTS.exists() else []
    results = {entry["name"]: entry for entry in [*earlier, dataclasses.asdict(result)]}
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.write_text(json.dumps(list(results.values()), indent=1) + "\n")


def main(names: list[str]) -> None:
    for group in chosen_groups(names):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for result in group():
                record(result)


if __name__ == "__main__":
    main(sys.argv[1:])
