"""Finding where trials stop fitting, with few of them."""

from collections.abc import Callable


def last_true(holds: Callable[[int], bool], most: Callable[[], int]) -> int:
    """The largest n up to `most()` for which it holds, or 0, given that it holds below any such n.

    It doubles and then halves the gap, so both sides of the answer have really been tried.
    """
    good, bad = 0, None
    while good < most() and bad != good + 1:
        tried = min(max(1, 2 * good), most()) if bad is None else (good + bad) // 2
        if holds(tried):
            good = tried
        else:
            bad = tried
    return good


def first_true(holds: Callable[[int], bool], guess: int, most: int) -> int | None:
    """The least n from 1 to `most` for which it holds, given that it holds above any such n.

    It strides away from a guess and then halves the gap, so it never tries far below the answer.
    """
    bad, good = 0, most + 1
    tried, stride = max(1, min(guess, most)), max(1, guess // 16)
    while good - bad > 1:
        if holds(tried):
            good = tried
        else:
            bad = tried
        if good > most:
            tried = min(tried + stride, most)
        elif not bad and tried > stride:
            tried -= stride
        else:
            tried = (bad + good) // 2
        stride *= 2
    return good if good <= most else None
