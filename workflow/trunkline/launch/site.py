"""What a cluster offers and prefers: `site.yaml`, beside a Snakemake profile.

It names the account, the partitions and the GPUs, limits a job's time and memory, and says how work
is divided into jobs. A profile counts as a cluster's if it has this file.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, PrivateAttr, model_validator

from trunkline.spec.arms import split_words
from trunkline.spec.base import Count, Spec, Text
from trunkline.spec.load import read_yaml, short_path, validate


def _one_name(text: str) -> str:
    if re.search(r"[\s:,]", text):
        raise ValueError(f'expected one name, with no space, colon or comma, not "{text}"')
    return text


def _as_words(text: str) -> str:
    split_words(text)
    return text


Name = Annotated[Text, AfterValidator(_one_name)]


class Site(Spec):
    account: Text | None = None
    partition: Text | None = None
    qos: Text | None = None
    constraint: Text | None = None
    cluster: Name | None = None
    gpu_partition: Text | None = None
    gpu_qos: Text | None = None
    gpu_constraint: Text | None = None
    gpu_type: Name | None = None
    gpu_flag: Literal["gpus", "gres"] = "gpus"
    gpus_per_node: Count = 4
    max_minutes: Count | None = None
    max_memory_mb: Count | None = None
    runs_per_job: Count = 1
    prepare_cpus: Count = 4
    prepare_jobs: Count | None = None
    warning_seconds: Count = 120
    pilot: bool = True
    sbatch_flags: Annotated[Text, AfterValidator(_as_words)] | None = None
    _origin: str = PrivateAttr("site.yaml")

    @property
    def origin(self) -> str:
        """How a message names its file."""
        return self._origin

    @model_validator(mode="after")
    def _time_to_work(self) -> Self:
        if self.max_minutes and self.warning_seconds >= 60 * self.max_minutes:
            raise ValueError("warning_seconds leaves no time to work within max_minutes")
        return self


def load_site(path: Path) -> Site:
    content = read_yaml(path) or {}
    if isinstance(content, dict):
        content = {key: value for key, value in content.items() if value is not None}
    site = validate(Site, content, short_path(path))
    site._origin = short_path(path)
    return site


def first_site(profiles: Iterable[Path]) -> Site | None:
    """Load the site of the first of these profiles that is a cluster's: one with a site.yaml."""
    for folder in profiles:
        if (folder / "site.yaml").exists():
            return load_site(folder / "site.yaml")
    return None
