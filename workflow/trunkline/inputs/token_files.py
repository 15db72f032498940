"""Corpora and evaluations that are already tokenized: `.npy`, llm.c's format, or raw integers.

A file's header and size give the type, offset and number of its tokens. The files are never copied:
a split is a list of ranges in them, which jobs read in place.
"""

import ast
import math
import struct
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.inputs.files import Digests, expand
from trunkline.spec.base import digest
from trunkline.spec.evaluations import Evaluation
from trunkline.spec.files import TokenFile
from trunkline.spec.load import short_path
from trunkline.spec.recipes import TokenFiles
from trunkline.spec.sources import TextSource
from trunkline.store.entries import stamp

# llm.c's files open with 256 integers: a magic number, a version, and the count of tokens.
LLMC_HEADER, LLMC_TYPES = 1024, {20240520: "<u2", 20240801: "<u4"}
NPY_MAGIC = b"\x93NUMPY"
NPY_TYPES = ("<u2", "<u4", "<i2", "<i4")
RAW_TYPES = {"uint16": "<u2", "uint32": "<u4"}


def _npy(start: bytes) -> tuple[str, int, int]:
    begin = 10 if start[6] == 1 else 12
    offset = begin + int.from_bytes(start[8:begin], "little")
    header = ast.literal_eval(start[begin:offset].decode("latin-1"))
    if header["descr"] not in NPY_TYPES:
        raise TypeError(f'it holds "{header["descr"]}", and tokens must be 16- or 32-bit integers')
    if header["fortran_order"] and len(header["shape"]) > 1:
        raise TypeError("its rows are stored in Fortran's order")
    return header["descr"], offset, math.prod(header["shape"])


def _layout(path: Path, raw_type: str, place: str) -> tuple[str, int, int]:
    """Read the type of a file's tokens, the byte at which they start, and their number."""
    with path.open("rb") as file:
        start = file.read(4096)
    size = path.stat().st_size
    magic = int.from_bytes(start[:4], "little")
    try:
        if start.startswith(NPY_MAGIC):
            dtype, offset, count = _npy(start)
        elif magic in LLMC_TYPES:
            dtype, offset = LLMC_TYPES[magic], LLMC_HEADER
            count = struct.unpack("<3i", start[:12])[2]
        else:
            dtype, offset, count = raw_type, 0, size // int(raw_type[-1])
        if not count or size != offset + count * int(dtype[-1]):
            raise TypeError(f"its {size:,} bytes are not {count:,} tokens: is it cut short?")
    except TypeError as error:
        raise InputError(f'{place}: "{short_path(path)}": {error}') from None
    except (ValueError, SyntaxError, LookupError, struct.error):
        raise InputError(f'{place}: "{short_path(path)}": its header is damaged') from None
    return dtype, offset, count


def _files(names: list[str], raw_type: str, place: str, digests: Digests) -> list[TokenFile]:
    found = []
    for path in expand(names, place):
        before = stamp(path)
        dtype, offset, count = _layout(path, raw_type, place)
        layout: dict[str, Any] = {"dtype": dtype, "offset": offset, "count": count}
        found.append(TokenFile(path=path, sha256=digests.of(path), stamp=before, **layout))
    return found


def _content(files: list[TokenFile]) -> str:
    return digest([[file.sha256, file.dtype] for file in files])


def _cut(files: list[TokenFile], first: int, end: int) -> list[TokenFile]:
    """Select the parts of these files that hold the tokens from `first` to `end`."""
    parts, at = [], 0
    for file in files:
        low, high = max(first - at, 0), min(end - at, file.count)
        if low < high:
            offset = file.offset + low * int(file.dtype[-1])
            parts.append(file.model_copy(update={"offset": offset, "count": high - low}))
        at += file.count
    return parts


def _raw_type(dtype: str | None, vocab_size: int) -> str:
    return RAW_TYPES[dtype or ("uint16" if vocab_size <= 2**16 else "uint32")]


def evaluation_tokens(
    source: Evaluation, place: str, digests: Digests
) -> tuple[TokenFiles, list[TokenFile]]:
    """Identify and locate an evaluation's token files, which are not split."""
    assert source.tokens and source.vocab_size
    raw_type = _raw_type(source.dtype, source.vocab_size)
    files = _files(source.tokens, raw_type, f"{place}.tokens", digests)
    if sum(file.count for file in files) < 2:
        raise InputError(f"{place}: the evaluation is empty: it has one token, and so no target")
    corpus = TokenFiles(
        train="", validation=_content(files), validation_fraction=None, vocab_size=source.vocab_size
    )
    return corpus, files


def token_corpus(
    source: TextSource, vocab_size: int, place: str, digests: Digests
) -> tuple[TokenFiles, dict[str, list[TokenFile]]]:
    """Identify a corpus of token files, and find the parts of them in each split.

    Without files of their own, the validation tokens are the end of the stream.
    """
    raw_type = _raw_type(source.dtype, vocab_size)
    train = _files(source.tokens or [], raw_type, f"{place}.tokens", digests)
    held = _files(source.validation_tokens or [], raw_type, f"{place}.validation_tokens", digests)
    seen: dict[str, TokenFile] = {}
    for file in train + held:
        twin = seen.setdefault(file.sha256, file)
        if twin is not file:
            raise InputError(
                f'{place}: "{short_path(twin.path)}" and "{short_path(file.path)}" are the same '
                "tokens. Each may be named once, for training or for validation."
            )
    corpus = TokenFiles(
        train=_content(train),
        validation=_content(held) if held else None,
        validation_fraction=None if held else source.validation_fraction,
        vocab_size=vocab_size,
    )
    if not held:
        total = sum(file.count for file in train)
        border = total - math.ceil(total * source.validation_fraction)
        train, held = _cut(train, 0, border), _cut(train, border, total)
    if sum(file.count for file in held) < 2:
        raise InputError(f"{place}: the corpus is too small to hold out any validation tokens")
    return corpus, {"train": train, "validation": held}
