"""Capping and metering another program's memory, from outside it.

On a CPU, each of its processes gets RLIMIT_DATA, and their memory is sampled from /proc. A GPU has
no such limit, so this process allocates all of the card beyond the cap as ballast, and samples the
card's use through NVML.
"""

import re
import resource
import statistics
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trunkline.base.errors import InfrastructureError, InputError
from trunkline.spec.recipes import CommandRecipe

MIB = 2**20
# If more than this is in use on a GPU, beside what we hold ourselves, another process uses it.
TENANT_MIB = 1536
FREEING_SECONDS = 20


def _mib(path: str) -> dict[str, float]:
    """Read the sizes in a file of /proc, in MiB. A process that has just ended has none."""
    with suppress(OSError):
        found = re.findall(r"^(\w+):\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)
        return {name: int(size) / 1024 for name, size in found}
    return {}


class TreeMemory:
    """A program's memory on a CPU. The kernel keeps each process's peak; their sum is sampled."""

    def __init__(self, recipe: CommandRecipe, place: str) -> None:
        assert recipe.cap_mib
        self.cap, self.ranks, self.peak = recipe.cap_mib, recipe.world_size, 0.0
        self.hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        self._pids: list[int] = []
        self._untouched: list[float] = []
        allowed = _mib("/proc/meminfo")["MemTotal"] / self.ranks
        if self.cap > allowed or 0 <= self.hard < self.cap * MIB:
            raise InputError(f"{place}: cap_mib {self.cap} is more than this machine allows")

    def limit(self) -> None:
        """Set the cap. This runs in the new process, whose children inherit it."""
        resource.setrlimit(resource.RLIMIT_DATA, (self.cap * MIB, self.hard))

    def sample(self, pids: list[int]) -> bool:
        """Update the peak, and say whether the processes together are over the cap.

        The kernel holds only each single process to the cap.
        """
        self._pids = pids
        statuses = (_mib(f"/proc/{pid}/status") for pid in pids)
        alive = [status for status in statuses if "VmHWM" in status]
        if not alive:
            return False
        peaks = [found["VmHWM"] - found["RssFile"] - found["RssShmem"] for found in alive]
        largest = alive[peaks.index(max(peaks))]
        self._untouched.append(largest["VmData"] - largest["RssAnon"])
        self.peak, shared = max(self.peak, *peaks), 0.0
        if sum(found["RssAnon"] for found in alive) / self.ranks > self.peak:
            # Slower to read, but a page that forked processes share counts once.
            shares = (_mib(f"/proc/{pid}/smaps_rollup").get("Pss_Anon", 0) for pid in pids)
            shared = sum(shares) / self.ranks
            self.peak = max(self.peak, shared)
        return shared > self.cap

    def take_peak(self) -> float:
        peak, self.peak = self.peak, 0.0
        for pid in self._pids:
            with suppress(OSError):
                Path(f"/proc/{pid}/clear_refs").write_text("5")
        return peak

    def facts(self) -> dict[str, Any]:
        """Report the cap, and how much of it went to untouched memory, such as stacks."""
        later = self._untouched[len(self._untouched) // 2 :] or [0.0]
        return {"cap_mib": self.cap, "untouched_mib": statistics.median(later)}

    def check_alone(self) -> None:
        """Do nothing, since no other process can take from a process's own limit."""


class GpuMemory:
    """NVML's figure for each whole card. The cap is ballast: this process holds all beyond it."""

    def __init__(self, recipe: CommandRecipe, place: str) -> None:
        import torch

        from trunkline.train.device import open_device

        self.cuda, self.place, self.peak = torch.cuda, place, 0.0
        open_device("cuda", 1, place, index=recipe.world_size - 1)
        self.cards, self.ballast = range(recipe.world_size), []
        self.idle = [0.0] * recipe.world_size
        if max(self._used()) > 2 * TENANT_MIB:
            raise self._crowded()
        room = [self.cuda.mem_get_info(card)[0] // MIB for card in self.cards]
        self.cap = recipe.cap_mib or min(room)
        if self.cap > min(room):
            raise InputError(f"{place}: cap_mib {self.cap} is more than this GPU can give")
        if recipe.cap_mib:
            for card, free in enumerate(room):
                size = (free - self.cap) * MIB
                self.ballast.append(torch.empty(size, dtype=torch.uint8, device=f"cuda:{card}"))
        self.idle = self._used()

    def _used(self) -> list[float]:
        return [self.cuda.device_memory_used(card) / MIB - self.idle[card] for card in self.cards]

    def _crowded(self) -> InfrastructureError:
        return InfrastructureError(
            f"{self.place}: another process holds {max(self._used()):,.0f} MiB of a GPU. "
            "That is no result."
        )

    def limit(self) -> None:
        """Do nothing, since the ballast already enforces the cap."""

    def sample(self, pids: list[int]) -> bool:
        self.peak = max(self.peak, *self._used())
        return False

    def take_peak(self) -> float:
        peak, self.peak = self.peak, 0.0
        return peak

    def facts(self) -> dict[str, Any]:
        return {"cap_mib": self.cap, "device_name": self.cuda.get_device_name(0)}

    def check_alone(self) -> None:
        """Refuse the trial if the card is still in use once the program's processes are gone."""
        give_up = time.monotonic() + FREEING_SECONDS
        while max(self._used()) > TENANT_MIB / 8:
            if time.monotonic() > give_up:
                raise self._crowded()
            time.sleep(0.2)
