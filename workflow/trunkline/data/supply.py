"""Whether a corpus's files can hold the tokens that a sweep needs, before any is tokenized.

A token covers at least a byte. Plain files tell their bytes by their size. Packed ones are read if
their size leaves a doubt: whole while they are small, and otherwise a sample, which tells how much
text each of their bytes holds. The job that tokenizes makes the exact check.
"""

import gzip
from collections.abc import Sequence
from contextlib import suppress

from trunkline.base.errors import InputError, optional
from trunkline.base.textfile import ZSTD
from trunkline.data.documents import parquet_rows
from trunkline.spec.data_jobs import BYTES_PER_TOKEN, DataJob
from trunkline.spec.files import SourceFile
from trunkline.spec.parts import BYTE_VOCABULARY

SAMPLED_FILES, SAMPLE_BYTES = 4, 2**24
# A file in UTF-16 can grow by half as UTF-8, and a sample can be off.
MARGIN = 2


def _is_parquet(file: SourceFile) -> bool:
    return file.path.suffix.lower() == ".parquet"


def _unpacked_bytes(file: SourceFile, field: str | None) -> float:
    """Estimate the size of a compressed or parquet file's text, from a sample at its start."""
    if _is_parquet(file):
        size = rows = 0
        for rows, (_, row) in enumerate(parquet_rows(file.path, [field or ""]), 1):  # noqa: B007
            size += sum(len(str(value).encode(errors="replace")) for value in row.values())
            if size > SAMPLE_BYTES:
                break
        parquet = optional("pyarrow.parquet", "data", file.path)
        return float(size * parquet.read_metadata(file.path).num_rows / max(1, rows))
    library = gzip if file.path.suffix.lower() == ".gz" else optional(ZSTD, "data", file.path)
    with file.path.open("rb") as packed, library.open(packed) as unpacked:
        return len(unpacked.read(SAMPLE_BYTES)) * file.size / max(1, packed.tell())


def text_bytes(files: Sequence[SourceFile], field: str | None) -> float | None:
    """Estimate the bytes of text in these files, or return None if one cannot be read."""
    packed = sorted((file for file in files if file.packed), key=lambda file: -file.size)
    plain = sum(file.size for file in files if not file.packed)
    sample = packed[:SAMPLED_FILES]
    # Whatever is wrong with a file, the job that tokenizes names its place.
    with suppress(Exception):
        growth = sum(_unpacked_bytes(file, field) for file in sample)
        growth /= max(1, sum(file.size for file in sample))
        return plain + growth * sum(file.size for file in packed)
    return None


def check_supply(job: DataJob) -> str | None:
    """Refuse a corpus that is surely too small, and return a warning if it is likely to be."""
    demand = job.demand
    if not (demand and job.files) or demand.repeats:
        return None
    per_token = 1 if job.vocab_size == BYTE_VOCABULARY else BYTES_PER_TOKEN / MARGIN
    if demand.tokens * per_token <= sum(file.size for file in job.files):
        return None
    size = text_bytes(job.files, getattr(job.recipe.corpus, "text_field", None))
    if size is None:
        return None
    about = "about " if any(file.packed for file in job.files) else ""
    shortage: InputError = demand.shortage(job.place, f"the files hold {about}{size:,.0f} bytes")
    if demand.tokens > MARGIN * size:
        raise shortage
    if demand.tokens * per_token > size:
        return str(shortage).replace("the corpus is too small", "the corpus is likely too small")
    return None
