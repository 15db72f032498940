"""What Slurm says to a submission, and whether waiting can change that.

A refusal from sbatch is final if it matches a known mistake, such as an invalid account, and its
message then names the key of `site.yaml` to check. Any other is taken to be temporary.
`try_placement` finds final refusals before anything starts, with a job that does nothing.
"""

import re
import shlex
import subprocess
from collections.abc import Mapping
from typing import Any

from trunkline.base.errors import InputError
from trunkline.launch.site import Site

TIMEOUT_SECONDS = 30
NO_SUCH_COMMAND = 127
# Refusals that no waiting mends, with the keys of site.yaml to look at. Sites word their own
# limits as they like, so any other refusal is taken to be temporary.
FINAL = {
    r"invalid account": "account",
    r"invalid partition|no partition specified|not permitted to use": "partition or gpu_partition",
    r"invalid qos": "qos or gpu_qos",
    r"invalid feature": "constraint or gpu_constraint",
    r"invalid generic resource|invalid tres": "gpu_type and gpu_flag",
    r"no cluster|invalid cluster|can't be reached|problem talking to the database": "cluster",
    r"requested time limit|MaxWall": "max_minutes",
    r"memory specification|MaxMemoryPer(Job|Node)": "max_memory_mb",
    r"node configuration is not available|more processors|node count|Max\w+Per(Job|Node)|QOSMin": (
        "the partitions, constraints, gpu_type and gpus_per_node"
    ),
    r"unrecognized option|invalid|access/permission denied": "sbatch_flags",
}
# The flags that the plugin sets, and the keys that take their place.
KEYS = {
    "account": "account",
    "partition": "partition",
    "node constraints": "constraint",
    "quality of service": "qos",
    "cluster specification": "cluster",
    "generic resources (GRES)": "gpu_flag: gres",
    "GPU allocation": "gpu_type",
    "runtime/time limit": "max_minutes",
    "memory": "max_memory_mb",
}
FLAGS = {
    "slurm_account": "--account",
    "slurm_partition": "--partition",
    "qos": "--qos",
    "constraint": "--constraint",
    "clusters": "--clusters",
    "nodes": "--nodes",
}


def ask_slurm(*command: str) -> str:
    """Run one of Slurm's clients and return its output, or "" if it does not answer."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout


def cause_in(errors: str) -> str:
    """Join sbatch's errors into one line."""
    lines = (re.sub(r"^(sbatch: |error: )+", "", line).strip() for line in errors.splitlines())
    return "; ".join(dict.fromkeys(filter(None, lines)))


def final_refusal(cause: str, site: Site) -> str | None:
    """Word the message for a refusal that no waiting can change, or return None."""
    for pattern, keys in FINAL.items():
        if re.search(pattern, cause, re.IGNORECASE):
            return f"{site.origin}: Slurm refuses the job: {cause}. Check {keys}."
    return None


def check_flags(site: Site, forbidden: Mapping[str, str]) -> None:
    """Refuse `sbatch_flags` that the plugin would. `forbidden` has its patterns and their names."""
    for pattern, name in forbidden.items():
        found = re.search(pattern, site.sbatch_flags or "")
        if found:
            advice = f'Use the key "{KEYS[name]}".' if name in KEYS else "Leave it out."
            flag = found[0].strip("= ")
            raise InputError(f"{site.origin}: sbatch_flags: Snakemake sets {flag} itself. {advice}")


def gpu_flag(asked: Mapping[str, Any]) -> str:
    """Write the flag for a job's GPUs, if it has any, quoted for a shell."""
    if asked.get("gres"):
        return shlex.quote(f"--gres={asked['gres']}")
    if asked.get("gpu"):
        gpus = ":".join(filter(None, [asked.get("gpu_model"), str(asked["gpu"])]))
        return shlex.quote(f"--gpus={gpus}")
    return ""


def _sbatch(flags: str) -> subprocess.CompletedProcess[str]:
    """Submit a job that does nothing. The flags go through a shell, as the plugin's do."""
    call = f"exec sbatch --parsable --time=1 --chdir=/ --output=/dev/null {flags} --wrap=true"
    return subprocess.run(
        ["sh", "-c", call], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


def try_placement(asked: Mapping[str, Any], site: Site) -> None:
    """Refuse a place in which Slurm would never take a job."""
    named = shlex.join(f"{flag}={asked[name]}" for name, flag in FLAGS.items() if asked.get(name))
    flags = f"{named} {gpu_flag(asked)} {asked['slurm_extra']}"
    try:
        done = _sbatch(f"--test-only {flags}")
        # A test also fails while all the nodes are down, when a real job would wait for them.
        if done.returncode:
            done = _sbatch(flags)
            if not done.returncode:
                number, _, cluster = done.stdout.strip().partition(";")
                ask_slurm("scancel", number, *([f"--clusters={cluster}"] if cluster else []))
    except subprocess.TimeoutExpired:
        return
    if done.returncode == NO_SUCH_COMMAND:
        raise InputError(f"{site.origin}: there is no sbatch here. Start this on a login node.")
    refusal = final_refusal(cause_in(done.stderr), site) if done.returncode else None
    if refusal:
        raise InputError(refusal)
