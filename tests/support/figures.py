"""Made-up sweeps to draw, and checks of what a drawn figure looks like."""

import itertools
import math

import numpy as np
import pandas as pd
from matplotlib.text import Text

from trunkline.analysis.winners import winners
from trunkline.studies import results

SIZES = {"small": 21_300_000, "medium": 84_600_000, "large": 338_000_000}
RATES = (0.001, 0.003, 0.01)


def made_up_sweep(folder, optimizers, sizes=SIZES, horizons=(10, 20, 40, 80), seeds=(1, 2, 3)):
    """Write a sweep's runs and winners, with losses that follow a known law and a little noise."""
    noise, runs, curves = np.random.default_rng(0), [], []
    for (model, params), (number, optimizer) in itertools.product(
        sizes.items(), enumerate(optimizers)
    ):
        names = {"method": "sync", "model": model, "optimizer": optimizer}

        def law(tokens, params=params, number=number):
            return 1.7 + 400 / params**0.34 + 410 / (tokens * (1 + 0.15 * number)) ** 0.28

        for horizon, lr, seed in itertools.product(horizons, RATES, seeds):
            tokens = horizon * params
            loss = law(tokens) + 0.03 * math.log(lr / 0.003) ** 2 + noise.normal(0, 0.003)
            settings = {"horizon": horizon, "lr": lr, "beta1": 0.9, "beta2": 0.95, "seed": seed}
            sizes_of_run = {"tokens": tokens, "fork_tokens": int(0.8 * tokens), "params": params}
            outcome = {"status": "completed", "loss": loss, "tokens_per_second": 1e5}
            flags = {"winner_seed": False, "baseline": number == 0}
            runs.append(names | settings | sizes_of_run | outcome | flags)
        won = names | {"lr": 0.003, "beta1": 0.9, "beta2": 0.95, "seed": seeds[0]}
        for tokens in np.linspace(0.02, 0.8, 20) * horizons[-1] * params:
            point = {"part": "trunk", "tokens": tokens, "train_loss": law(tokens) + 0.1}
            curves.append(won | {"horizon": horizons[-1]} | point)
        for horizon in horizons:
            point = {"part": "decay", "tokens": horizon * params}
            curves.append(won | point | {"horizon": horizon, "train_loss": law(horizon * params)})
    tables = {"horizon_runs": pd.DataFrame(runs), "horizon_curves": pd.DataFrame(curves)}
    results.write(folder, tables | {"horizon_best": winners(tables["horizon_runs"])})
    return folder


def tick_labels(axis):
    """The labels that an axis shows. Matplotlib also keeps some beyond its ends."""
    low, high = sorted(axis.get_view_interval())
    slack = 1e-9 * (high - low)
    ticks = zip(axis.get_majorticklocs(), axis.get_major_ticks(), strict=False)
    return [tick.label1 for at, tick in ticks if low - slack <= at <= high + slack]


def visible_texts(figure):
    figure.draw_without_rendering()
    texts = [*figure.texts]
    for part in (figure, *figure.subfigs):
        texts += [text for legend in part.legends for text in legend.findobj(Text)]
    for panel in filter(lambda panel: panel.get_visible(), figure.axes):
        texts += [panel.title, panel.xaxis.label, panel.yaxis.label, *panel.texts]
        texts += [*tick_labels(panel.xaxis), *tick_labels(panel.yaxis)]
    return [text for text in dict.fromkeys(texts) if text.get_visible() and text.get_text()]


def layout_faults(figure):
    """Each text that is cut off, and each two that overlap."""
    boxes = [(t.get_text(), t.get_window_extent().padded(-0.5)) for t in visible_texts(figure)]
    faults = [
        f"cut off: {text}"
        for text, box in boxes
        if not all(figure.bbox.contains(*corner) for corner in box.corners())
    ]
    pairs = itertools.combinations(boxes, 2)
    return faults + [f"overlap: {a} / {b}" for (a, one), (b, other) in pairs if one.overlaps(other)]
