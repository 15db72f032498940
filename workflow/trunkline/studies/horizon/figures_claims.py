"""The figures of a paper's claims: the token speed-up against scale, and IsoFLOP curves.

The speed-up figure has a panel for each model size, against the baseline's tokens, and one that
pools all horizons. The IsoFLOP figure shows the loss against size at each budget of compute, and
beside it the best size against compute with its power law.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.path import Path as Outline

from trunkline.analysis import isoflop
from trunkline.analysis.columns import line_label, ranked
from trunkline.analysis.comparison import against_the_baseline
from trunkline.analysis.isoflop import IsoFlop, Profile, isoflops
from trunkline.report import venue
from trunkline.report.axes import columns, facets, legend, say, symbol
from trunkline.report.fits import interval
from trunkline.report.lettering import SMALL, wrap
from trunkline.report.looks import GREY, SIZE, Look, Palette, shades
from trunkline.report.marks import dodge, draw_intervals, draw_lines, draw_seeds, interval_entry
from trunkline.report.style import figure
from trunkline.report.ticks import counts, log_axis, power_words, round_ticks
from trunkline.studies.horizon.figures import (
    loss_label,
    measure_notes,
    palette_of,
    size_title,
)
from trunkline.tables.folder import TableFolder

SPEEDUP = ["token_speedup", "token_speedup_low", "token_speedup_high"]
# An arrow that rises or falls from a bar, which lies at the bound.
ARROW = np.array([(-0.4, 0), (0.4, 0), (0, 0), (0, 1), (-0.25, 0.65), (0, 1), (0.25, 0.65)])
BOUNDS: dict[str, dict[str, Any]] = {
    column: {"marker": Outline(sign * ARROW), "markersize": 16, "mfc": "none", "mew": 1}
    for column, sign in (("speedup_over", 1), ("speedup_under", -1))
}
STAR: dict[str, Any] = {"marker": "*", "markersize": 9, "mew": 0.7, "zorder": 3}
POWER_LAW: dict[str, Any] = {"linestyle": "--", "linewidth": 0.9}
# With more lines than this, each budget of compute has a panel in place of a shade.
MOST_SHADED_LINES = 2


def _shown_speedups(runs: pd.DataFrame, rows: pd.DataFrame, palette: Palette) -> pd.DataFrame:
    """Keep each line's rows against one other, of its own size if the study compares such."""
    size_of = {line_label(dict(names)): names.get(SIZE, "") for names in palette.lines}
    rows = against_the_baseline(runs, rows)
    rows = rows.assign(size=rows["b"].map(size_of))
    of_one_size = rows[rows["a"].map(size_of) == rows["size"]]
    rows = of_one_size if len(of_one_size) else rows
    return rows[rows["a"] == rows.groupby("b")["a"].transform("first")]


def _draw_speedups(panel: Axes, rows: pd.DataFrame, looks: dict[str, Look], joined: bool) -> None:
    """Draw speed-ups at their places `x`. One with no interval is hollow, and a bound an arrow."""
    panel.axhline(1, color=GREY, linewidth=0.6)
    for column, mark in BOUNDS.items():
        for line, own in rows.dropna(subset=column).groupby("b") if column in rows else ():
            panel.plot(own["x"], own[column], ls="", color=looks[str(line)].colour, **mark)
    if joined:
        draw_lines(panel, rows, "x", "token_speedup", looks, by="b", markers=False)
    for line, own in rows.groupby("b"):
        look, (value, low, high) = looks[str(line)], own[SPEEDUP].to_numpy(float).T
        draw_intervals(panel, own["x"], low, high, look)
        panel.plot(own["x"], value, **look.points)
        panel.plot(own["x"][np.isnan(low)], value[np.isnan(low)], mfc="white", **look.points)


def _draw_pooled(panel: Axes, rows: pd.DataFrame, looks: dict[str, Look], sizes: list[str]) -> None:
    """Draw each line's speed-up over all horizons, with the lines of one size side by side."""
    of_size = rows.groupby("size")["b"]
    offset = 0.7 * ((of_size.cumcount() + 0.5) / of_size.transform("size") - 0.5)
    _draw_speedups(panel, rows.assign(x=rows["size"].map(sizes.index) + offset), looks, False)
    panel.set_xlim(-0.5, len(sizes) - 0.5)
    panel.set_xlabel("")
    if len(sizes) > 1:
        # The panel is about this wide, or wider.
        names = [wrap(venue.shown(size), 1.3 / len(sizes), SMALL) for size in sizes]
        panel.set_xticks(range(len(sizes)), names)
    else:
        panel.set_xticks([])


def speedup_figure(tables: TableFolder, stem: Path) -> None:
    """Draw each line's token speed-up at each budget, and pooled over them."""
    runs = tables("horizon_runs")
    palette = palette_of(runs)
    compared = _shown_speedups(runs, tables("horizon_comparison"), palette)
    # Where the losses give a bound, an estimate could only come from beyond them.
    is_bound = compared[list(BOUNDS)].notna().any(axis=1)
    rows = compared.assign(token_speedup=compared["token_speedup"].mask(is_bound))
    rows = rows[is_bound | rows["token_speedup"].notna()]
    with figure(stem, table=runs) as canvas:
        if rows.empty:
            say(canvas, "The ranges of the losses do not overlap enough to measure a speed-up.")
            return
        names = {line_label(dict(line)): line for line in palette.lines}
        looks = {label: palette.look(line) for label, line in names.items()}
        pairs = rows[["a", "b", "size"]].drop_duplicates()
        pooled = pairs.merge(tables("horizon_speedup")).dropna(subset="token_speedup")
        base, notes = palette.against([(names[a], names[b]) for a, b, _ in pairs.to_numpy()])
        missing = compared.loc[~compared["b"].isin(rows["b"]), "b"].unique()
        if len(missing):
            labels = "; ".join(palette.label(names[line]) for line in missing)
            notes.append(f"No speed-up can be read off the losses of: {labels}.")
        sizes = [size for size in palette.sizes if size in set(rows["size"])]
        titles = [size_title(palette, size) for size in sizes]
        if len(pooled):
            titles.append("All horizons")
        panels = facets(
            canvas,
            titles,
            x=f"Training tokens of {base}",
            y=f"Token speed-up over {base}",
            share_y=True,
            row_inches=2.4 if len(sizes) == 1 else None,
        )
        for panel, size in zip(panels, sizes, strict=False):
            own = rows[rows["size"] == size]
            lines = list(own["b"].unique())
            shifts = own["b"].map({b: dodge(n, len(lines)) for n, b in enumerate(lines)})
            _draw_speedups(panel, own.assign(x=own["tokens_a"] * shifts), looks, True)
            log_axis(panel, compared.loc[compared["size"] == size, "tokens_a"], counts)
        if len(pooled):
            _draw_pooled(panels[-1], pooled, looks, sizes)
        grid = panels[0].get_gridspec()
        if grid and len(pooled) and len(sizes) == 1:
            grid.set_width_ratios([2.5, 1])
        legend(canvas, palette.entries([names[b] for b in pairs["b"]]), "upper")
        key = []
        if rows["token_speedup_low"].notna().any():
            key.append(interval_entry("95% interval over seeds"))
        if (rows["token_speedup_low"].isna() & rows["token_speedup"].notna()).any():
            key.append(symbol("no interval", marker="o", mfc="white"))
        for (column, mark), words in zip(BOUNDS.items(), ("at least", "at most"), strict=True):
            key += [symbol(words, **mark)] if rows[column].notna().any() else []
        legend(canvas, key, notes=notes)


def _draw_profile(by_size: Axes, by_compute: Axes, profile: Profile, look: Look) -> None:
    flops, params, losses = profile
    mean = losses.mean(axis=1)
    best = isoflop.minimum(params, mean)
    draw_seeds(by_size, params, losses, look)
    by_size.plot(params, mean, **look.points)
    by_size.plot(*isoflop.curve(params, mean), linewidth=0.9, **look.stroke)
    fill = "white" if best.edge else look.colour
    by_size.plot(best.params, best.loss, color=look.colour, mfc=fill, **STAR)
    by_compute.plot(flops, best.params, color=look.colour, mfc=fill, **STAR)


def _label_best_sizes(panel: Axes, budgets: Sequence[float]) -> None:
    log_axis(panel, budgets)
    panel.set_yscale("log")
    panel.margins(y=0.1)
    round_ticks(panel.yaxis, counts)
    panel.set(xlabel="Compute, C (FLOPs)", ylabel="Best size, N (parameters)")


def _exponent_note(line: IsoFlop, palette: Palette) -> str:
    fit = line.fit._asdict()
    law = f"N grows as C^{fit['exponent']:.2f}{interval(fit, 'exponent', '.2f')}"
    found = "no exponent" if np.isnan(fit["exponent"]) else law
    return ": ".join(filter(None, [palette.label(line.names, with_size=False), found]))


def draw_isoflop(lines: Sequence[IsoFlop], stem: Path, table: pd.DataFrame | None = None) -> None:
    """Draw all lines in the same panels. `table` has the runs, if they are a study's."""
    with figure(stem, table=table) as canvas:
        if not lines:
            say(canvas, "No line has winners with more than one model size.")
            return
        palette = Palette([line.names for line in lines]) if table is None else palette_of(table)
        budgets = sorted({profile.flops for line in lines for profile in line.profiles})
        words = [f"{power_words(float(f'{flops:.3g}'))} FLOPs" for flops in budgets]
        is_shaded = len(lines) <= MOST_SHADED_LINES
        titles = ["", ""] if is_shaded else [*words, ""]
        across = columns(len(titles), 2.4 if is_shaded else 1.6)
        *by_size, by_compute = facets(canvas, titles, across)
        for line in lines:
            look = palette.look(line.names)
            ramp = shades(look.colour, len(budgets))
            for profile in line.profiles:
                number = budgets.index(profile.flops)
                own_look = replace(look, colour=ramp[number]) if is_shaded else look
                _draw_profile(by_size[0 if is_shaded else number], by_compute, profile, own_look)
            own = np.array([profile.flops for profile in line.profiles])
            fitted = line.fit.scale * own**line.fit.exponent
            by_compute.plot(own, fitted, color=look.colour, **POWER_LAW)
        all_params = [size for line in lines for each in line.profiles for size in each.params]
        for panel in by_size:
            log_axis(panel, all_params, counts)
            panel.set(xlabel="Parameters, N", ylabel="Loss" if table is None else loss_label(table))
        _label_best_sizes(by_compute, budgets)

        ramp_entries = palette.shade_entries(words) if is_shaded else []
        legend(canvas, [*palette.entries(), *ramp_entries], "upper")
        key = [
            symbol("mean over seeds", marker="o"),
            symbol("best size", **STAR),
            symbol("at an edge, left out", mfc="white", **STAR),
            symbol("fit", **POWER_LAW),
        ]
        notes = [] if table is None else measure_notes(table)
        legend(canvas, key, notes=[*notes, *(_exponent_note(line, palette) for line in lines)])


def isoflop_figure(tables: TableFolder, stem: Path) -> None:
    runs = ranked(tables("horizon_runs"))
    draw_isoflop(isoflops(runs, tables("horizon_best")), stem, runs)
