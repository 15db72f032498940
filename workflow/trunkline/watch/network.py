"""Which connections of a user's code could bring in something that decides its result.

The kernel reports each connection over TCP, of any program. Python's hook announces its own just
before, and says whether a logger or the Hub's client makes it. Any other counts, unless it stays
among the job's processes, asks the system for a name, or is made by a logger's or Slurm's program.
"""

from contextlib import suppress
from pathlib import Path

import psutil

from trunkline.watch.calls import Call

# DNS, and the services that a site looks up its users in: NIS and LDAP.
NAME_SERVICES = {53, 111, 389, 636}
TALKING_PROGRAMS = {"wandb-core", "raylet", "gcs_server", "scontrol", "squeue", "sinfo", "sacct"}
# Compiled parts of the Hub's client and of Ray, which connect without telling Python.
TALKING_LIBRARIES = ("hf_xet", "_raylet")
EPHEMERAL_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")


def _is_this_machine(host: str) -> bool:
    own = (each.address for addresses in psutil.net_if_addrs().values() for each in addresses)
    is_loopback = host in ("localhost", "::1", "::", "0.0.0.0", "") or host.startswith("127.")
    return is_loopback or host in (address.partition("%")[0] for address in own)


def _listens_here(port: int) -> bool:
    """Say whether a port of this machine is one of the job's own, or is not open yet."""
    own = {process.pid for process in psutil.Process().children(recursive=True)}
    with suppress(psutil.Error):
        servers = (c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
        return all(server.pid in own for server in servers if server.laddr[1:] == (port,))
    return True


class Connections:
    def __init__(self, is_one_of_several: bool) -> None:
        """`is_one_of_several` says that the job's other ranks have watches of their own."""
        self._is_one_of_several = is_one_of_several
        # The threads whose next connection Python has announced.
        self._announced: set[int] = set()

    def counts(self, call: Call) -> bool:
        """Say whether a call of the kind "dial", "connect" or "talk" has to be in the study."""
        host, _, port = str(call.path).rpartition(":")
        if call.kind != "dial":
            self._announced.add(call.pid)
        elif call.pid in self._announced:
            self._announced.remove(call.pid)
            return False
        if call.kind == "talk" or (call.kind == "dial" and self._is_plumbing(call, int(port))):
            return False
        return not (_is_this_machine(host) and _listens_here(int(port)))

    def _is_plumbing(self, call: Call, port: int) -> bool:
        if port in NAME_SERVICES or call.program in TALKING_PROGRAMS:
            return True
        # Gloo and NCCL listen on ports that the system picks.
        if self._is_one_of_several and port >= int(EPHEMERAL_PORTS.read_text().split()[0]):
            return True
        loaded = Path(f"/proc/{call.pid}/maps").read_text()
        return any(name in loaded for name in TALKING_LIBRARIES)
