"""Arithmetic that gives the same bits on every machine.

IEEE 754 fixes the results of +, -, *, / and the square root. It does not fix those of `log`, nor
the order in which a library sums or multiplies matrices. A search whose choice hung on those could
take another path when it is resumed on another processor.
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def total(rows: Array) -> Array:
    """The sum over the first axis, taken in order."""
    return np.add.accumulate(rows)[-1] if len(rows) else np.zeros(rows.shape[1:])


def products(a: Array, b: Array) -> Array:
    """The matrix product of the transpose of `a` and `b`."""
    result = np.zeros((a.shape[1], b.shape[1]))
    for of_a, of_b in zip(a, b, strict=True):
        result += of_a[:, None] * of_b
    return result


def cholesky(matrix: Array) -> Array:
    """The lower triangular factor of a covariance."""
    rest, factor = matrix.copy(), np.zeros(matrix.shape)
    for at in range(len(matrix)):
        column = rest[at:, at] / np.sqrt(rest[at, at])
        factor[at:, at] = column
        rest[at:, at:] -= column[:, None] * column
    return factor


def whitened(factor: Array, columns: Array) -> Array:
    """The solution of `factor @ solution = columns`."""
    solution = columns.copy()
    for at in range(len(factor)):
        solution[at] /= factor[at, at]
        solution[at + 1 :] -= factor[at + 1 :, at, None] * solution[at]
    return solution
