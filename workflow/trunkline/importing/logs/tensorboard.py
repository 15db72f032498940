"""Reading the scalars in TensorBoard's event files.

TensorBoard's own reader is many times slower, and silent about damage. So the records are framed
and checked here, and only their content is parsed with its protobuf classes. An unfinished last
record is left out with a warning.
"""

import re
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trunkline.base.errors import InputError, optional, warn
from trunkline.base.textfile import open_bytes, reading
from trunkline.importing.logs.runs import Logged, LoggedRun, assemble

VERSION = b"brain.Event:"
# A record is its length with that number's checksum (12 bytes), its content, and a checksum (4).
HEAD, TAIL = struct.Struct("<QI"), struct.Struct("<I")
# TensorFlow's numbers for the types of tensor that can be a scalar: half, float, double, integers.
NUMERIC = {19, 1, 2, 3, 9}
# Megatron writes its scalars again under such tags, with another count in place of the step.
OTHER_AXIS = re.compile(r"( vs |,x=)(samples|tokens|gigaflos.*)$")


def is_event_file(start: bytes) -> bool:
    return VERSION in start[HEAD.size : 64] and start[2:8] == bytes(6)


def _damaged(path: Path, at: int) -> InputError:
    return InputError(f"{path}: byte {at:,}: this record is damaged")


def _records(path: Path) -> Iterator[bytes]:
    """Yield the content of each whole record, once it has passed its checksum."""
    checksum = optional("google_crc32c", "logs", path).value

    def masked(part: bytes) -> int:
        crc: int = checksum(part)
        return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF

    with open_bytes(path) as file:
        content = file.read()
    at, size = 0, len(content)
    # Looked up once, since a file can have millions of records.
    head, tail, head_size, tail_size = HEAD.unpack_from, TAIL.unpack_from, HEAD.size, TAIL.size
    while at + head_size <= size:
        length, length_checksum = head(content, at)
        start = at + head_size
        end = start + length
        if end + tail_size > size:
            if masked(content[at : at + 8]) != length_checksum:
                raise _damaged(path, at)
            break
        record = content[start:end]
        if masked(record) != tail(content, end)[0]:
            raise _damaged(path, at)
        yield record
        at = end + tail_size
    if at < size:
        warn(f"{path}: left out its last record, which is unfinished")


def _other_scalar(value: Any, path: Path) -> float | None:
    """Read a value that holds a zero or a tensor with no dimensions, or else return None."""
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if tensor.dtype not in NUMERIC or tensor.tensor_shape.dim:
        return None
    return float(optional("tensorboard.util.tensor_util", "logs", path).make_ndarray(tensor))


def event_run(paths: Sequence[Path], name: str) -> LoggedRun:
    """Read a folder's event files as one run. Their names put them in order of time."""
    parse = optional("tensorboard.compat.proto.event_pb2", "logs", paths[0]).Event.FromString
    found: dict[str, tuple[Any, ...]] = defaultdict(lambda: (array("q"), array("q"), array("d")))
    place = 0
    for path in sorted(paths):
        with reading(path):
            for event in map(parse, _records(path)):
                place += 1
                # A slice, since protobuf's own list ends each loop with a slow exception.
                for value in event.summary.value[:]:
                    number = value.simple_value or _other_scalar(value, path)
                    if number is None:
                        continue
                    places, steps, values = found[value.tag]
                    places.append(place)
                    steps.append(event.step)
                    values.append(number)
    logged = {tag: Logged(*map(np.array, columns)) for tag, columns in found.items()}
    logged = {tag: points for tag, points in logged.items() if not OTHER_AXIS.search(tag)}
    return assemble(name, logged)
