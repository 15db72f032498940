"""The environment in which jobs run under `--sdm conda`.

Its file is `envs/jobs.yaml` with the versions that the head has. Trunkline is not installed in it:
jobs import the head's own copy, through a folder that links to it.
"""

import re
import sys
from pathlib import Path

from trunkline.base import assets
from trunkline.base.folders import WORK
from trunkline.store.installed import NOT_INSTALLED
from trunkline.store.provenance import versions

TEMPLATE = assets.ROOT / "envs" / "jobs.yaml"


def _keep_or_write(path: Path, text: str) -> None:
    if not path.is_file() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def job_environment() -> Path:
    """Write the jobs' environment file with the head's versions, which pairs' identities hold."""

    def installed(found: re.Match[str]) -> str:
        (version,) = versions([found[1]]).values()
        # A label such as +cpu names a build, which no index need have.
        return found[0] if version == NOT_INSTALLED else f"{found[1]}=={version.partition('+')[0]}"

    text = re.sub(r"([\w.-]+)==[\w.]+", installed, TEMPLATE.read_text())
    text = re.sub(r"python=[\d.]+", "python={}.{}".format(*sys.version_info), text)
    path = (WORK / "jobs.yaml").absolute()
    _keep_or_write(path, text)
    return path


def lent_package() -> Path:
    """Make a folder that holds Trunkline and none of the libraries that lie beside it."""
    folder = (WORK / "lent").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    link = folder / "trunkline"
    if link.resolve() != assets.PACKAGE:
        link.unlink(missing_ok=True)
        link.symlink_to(assets.PACKAGE)
    # For the version in the jobs' provenance.
    text = "Name: trunkline\nVersion: {trunkline}\n".format_map(versions(["trunkline"]))
    _keep_or_write(folder / "trunkline.dist-info" / "METADATA", text)
    return folder
