"""`trunkline fit --isoflop`: the best model size at each budget of compute, for anyone's table.

The budgets come from a column of FLOPs. Without one they are 6 N D, and runs that nearly agree in
that share a budget. `analysis/isoflop.py` makes the fit.
"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trunkline.base.errors import InputError
from trunkline.cli.options import print_json, writing_figure

if TYPE_CHECKING:
    from trunkline.importing.recorded import Recorded

# Without a column of compute, runs whose 6 N D are within this ratio have one budget.
ONE_BUDGET = 1.05


def _with_compute(recorded: "Recorded") -> "Recorded":
    """Set each run's budget to 6 N D, evening out the differences that whole steps leave."""
    flops = (6 * recorded.runs["params"] * recorded.runs["tokens"]).sort_values()
    budgets = flops.groupby((flops > ONE_BUDGET * flops.shift()).cumsum()).transform("median")
    return replace(recorded, runs=recorded.runs.assign(horizon=budgets))


def fit_isoflop(
    recorded: "Recorded", in_flops: bool, at_flops: float | None, figure: Path | None, as_json: bool
) -> None:
    """Find the best size at each budget of a table, and print or draw how it grows."""
    from trunkline.analysis.table_fits import table_isoflops
    from trunkline.report.fits import isoflop_sentences
    from trunkline.studies.horizon.figures_claims import draw_isoflop

    origin = recorded.table.origin
    if "params" not in recorded.used:
        raise InputError(f"{origin}: --isoflop needs the models' sizes. Name them with --params.")
    recorded = recorded if in_flops else _with_compute(recorded)
    repeats = recorded.runs.duplicated(["group", "horizon", "params", "seed", *recorded.tuned])
    if repeats.any():
        raise InputError(
            f"{recorded.table.place(repeats.idxmax())}: a second run of one size and budget. "
            "Name the column that tells them apart, with --group, --tuned or --seed."
        )
    lines = [line for line in table_isoflops(recorded) if line.profiles]
    fits: list[dict[str, Any]] = []
    for line in lines:
        fit = {"group": line.label, **line.fit._asdict(), "minima": list(line.rows())}
        if at_flops:
            fit["best_params"] = line.fit.scale * at_flops**line.fit.exponent
        fits.append(fit)
    if figure:
        with writing_figure("--figure", figure):
            draw_isoflop(lines, figure)
    if as_json:
        print_json({"fits": fits, "columns": recorded.used | {"group": recorded.groups}})
        return
    print(recorded.reading("FLOPs" if in_flops else "tokens"), end="\n\n")
    for fit in fits:
        print(*isoflop_sentences(fit["group"], fit, fit["minima"]), sep="\n  ")
        if at_flops and fit["budgets"] > 1:
            print(
                f"  At {at_flops:.3g} FLOPs the best size is {fit['best_params']:.3g} parameters."
            )
