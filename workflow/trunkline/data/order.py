"""Orders that are the same on every machine and with every version of NumPy."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def random_bits(count: int, *key: int) -> NDArray[np.uint64]:
    # NumPy promises a stable stream from its bit generators, but not from `Generator` methods.
    return np.random.PCG64(list(key)).random_raw(count)


def permutation(count: int, *key: int) -> NDArray[np.intp]:
    return np.argsort(random_bits(count, *key), kind="stable")


def content_key(text: str) -> int:
    """Hash a document. Sorting by this shuffles any order alike, and puts copies together."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])
