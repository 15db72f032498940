"""A whole kind of study from a `Trainable`, for a kind of training with no tables of its own.

`basic_kind` gives it what every sweep has: tables of runs, winners, gaps and decisions, a figure,
and an answer in the summary. It reads `loss` and `status` from each run's result.
`tests/studies/test_extending.py` adds a kind with it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from trunkline.plan.context import Context
from trunkline.plan.kind import Figure, Kind, TableRule, later
from trunkline.sweep.keys import SweepKeys
from trunkline.sweep.plan import plan_sweep
from trunkline.sweep.trainable import Trainable

REPORT = "trunkline.report.basic"


def basic_kind(
    name: str,
    description: str,
    spec: type[SweepKeys],
    trainable: Callable[[Context, str, Any], Trainable[Any]],
) -> Kind:
    tables = tuple(f"{name}_{table}" for table in ("runs", "best", "comparison", "decisions"))
    caption = "The loss of each line's winner at each budget, with its seeds."
    return Kind(
        name=name,
        description=description,
        spec=spec,
        plan=lambda context, study: plan_sweep(trainable(context, name, study)),
        tables=TableRule(f"{name}_tables", partial(later(f"{REPORT}:tables_of"), name), tables),
        figures=(Figure(name, caption, tables[:2], partial(later(f"{REPORT}:draw"), name)),),
        words=partial(later(f"{REPORT}:words"), name),
        winners=later(f"{REPORT}:winning_identities"),
    )
