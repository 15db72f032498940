"""One theme for every figure, text that fits, and the same bytes from the same table.

Every figure is drawn inside `figure`, which ignores the user's matplotlibrc. When the drawing is
done, it puts in the study's labels, rounds the ticks, chooses fonts and wraps titles to their
panels. Then it saves a PDF and a PNG with one layout and no date.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
import pandas as pd
import seaborn as sns
from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text
from matplotlib.ticker import AutoLocator

from trunkline.base.errors import warn
from trunkline.base.written import replacing
from trunkline.report import lettering, venue
from trunkline.report.lettering import SMALL, wrap
from trunkline.report.looks import COLOURS, RED
from trunkline.report.ticks import round_ticks

PNG_DPI = 200


def theme() -> dict[str, Any]:
    """Build the theme: seaborn's ticks style and paper context, at the study's font size."""
    size, scale = venue.current().options.font_size, venue.scale()
    ours = {
        "font.family": lettering.MAIN,
        **dict.fromkeys(["font.size", "axes.titlesize", "axes.labelsize"], size),
        **dict.fromkeys(["xtick.labelsize", "ytick.labelsize"], SMALL * size),
        **dict.fromkeys(["legend.fontsize", "legend.title_fontsize"], SMALL * size),
        **dict.fromkeys(["xtick.major.size", "ytick.major.size"], 3),
        **dict.fromkeys(["axes.linewidth", "xtick.major.width", "ytick.major.width"], 0.7),
        **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
        "axes.prop_cycle": cycler(color=COLOURS),
        "axes.titlepad": 4,
        "legend.columnspacing": 1.2,
        "legend.handletextpad": 0.5,
        "lines.linewidth": 1.2 * scale,
        "lines.markersize": 3.5 * scale,
        "patch.force_edgecolor": False,
        "pdf.fonttype": 42,
        "savefig.dpi": PNG_DPI,
        # Unhinted text is as wide in a PNG as in a PDF, so one layout serves both.
        "text.hinting": "no_hinting",
        # A name such as $x_1$ stays as it was typed.
        "text.parse_math": False,
    }
    return {**sns.axes_style("ticks"), **sns.plotting_context("paper"), **ours}


@contextmanager
def _themed(settings: dict[str, Any]) -> Iterator[None]:
    # Starting from the defaults keeps a user's matplotlibrc out.
    with matplotlib.style.context(["default", settings]), warnings.catch_warnings():
        # `_choose_fonts` says this once, and what to do about it.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        # Seaborn 0.13 passes pandas a keyword that has no effect there any more.
        warnings.filterwarnings("ignore", "The copy keyword is deprecated")
        yield


class Canvas(Figure):
    """A figure that keeps its theme, so that it is the same when a notebook saves it later."""

    def __init__(self, height: float) -> None:
        size = (venue.current().options.width, height * venue.scale())
        super().__init__(figsize=size, layout="constrained")
        self.settings = theme()
        FigureCanvasAgg(self)

    def draw(self, renderer: RendererBase) -> None:
        with _themed(self.settings):
            super().draw(renderer)

    def savefig(self, *arguments: Any, **keywords: Any) -> None:
        with _themed(self.settings):
            super().savefig(*arguments, **keywords)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        """Render the figure for Jupyter, even if pyplot has not been used there."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue(), {"width": round(self.get_figwidth() * self.dpi)}


def relabelled(text: str) -> str:
    """Look up the study's label for a whole text, unless the text is such a label already."""
    if text in venue.current().options.labels.values():
        return text
    return venue.shown(text)


def _choose_fonts(canvas: Canvas, name: str) -> None:
    """Give every text the fonts that its characters need, and warn of those that have none."""
    for panel in canvas.axes:
        # Ticks get their labels only when they are asked for.
        panel.get_xticklabels()
        panel.get_yticklabels()
    texts = canvas.findobj(Text)
    for text in texts:
        text.set_fontfamily(lettering.families(text.get_text()))
    written = {text.get_text() for text in texts}
    canvas.settings["pdf.fonttype"] = min(map(lettering.pdf_font_type, written), default=42)
    missing = sorted(frozenset().union(*map(lettering.missing_characters, written)))
    if missing:
        warn(
            f"{name}: no font on this machine has {' '.join(missing[:12])}, so the figure shows "
            "boxes there. Install Noto Sans for that script (on Debian or Ubuntu, fonts-noto-cjk "
            "or fonts-noto-core), or copy its file into ~/.fonts, and draw the figure again."
        )


def _lay_out(canvas: Canvas) -> None:
    engine = canvas.get_layout_engine()
    assert engine
    engine.execute(canvas)


def _fit_labels(canvas: Canvas) -> None:
    """Wrap each title and axis label to the length of its panel's side."""
    sides = [
        (text, text.get_text(), panel, side)
        for panel in canvas.axes
        for text, side in ((panel.title, 0), (panel.xaxis.label, 0), (panel.yaxis.label, 1))
    ]
    # More lines leave less room, so that a text may have to be wrapped again.
    for _ in range(3):
        _lay_out(canvas)
        before = [text.get_text() for text, *_ in sides]
        for text, whole, panel, side in sides:
            inches = panel.bbox.size[side] / canvas.dpi / venue.scale()
            text.set_text(wrap(whole, inches + 0.06))
        if before == [text.get_text() for text, *_ in sides]:
            break
    # The ticks depend on the room that the last layout left them, and the next one on the ticks.
    _lay_out(canvas)


def _finish(canvas: Canvas, name: str) -> None:
    for panel in canvas.axes:
        for text in (panel.title, panel.xaxis.label, panel.yaxis.label):
            text.set_text(relabelled(text.get_text()))
        for axis in (panel.xaxis, panel.yaxis):
            if isinstance(axis.get_major_locator(), AutoLocator):
                round_ticks(axis)
    _choose_fonts(canvas, name)
    if canvas.axes:
        _fit_labels(canvas)


def _mark_partial(canvas: Canvas, share: str) -> None:
    size = venue.width() / 2
    mark = wrap(f"PARTIAL: {share}", 0.9 * venue.width(), size)
    look: dict[str, Any] = {"color": RED, "alpha": 0.3, "rotation": 15}
    points = size * venue.current().options.font_size
    canvas.text(0.5, 0.5, mark, size=points, ha="center", va="center", **look)


def _save(canvas: Canvas, stem: Path) -> None:
    # Both files keep the layout, which takes longer to find than either takes to draw.
    canvas.set_layout_engine("none")
    with replacing(stem.with_suffix(".pdf")) as pdf, replacing(stem.with_suffix(".png")) as png:
        canvas.savefig(pdf, metadata={"CreationDate": None})
        canvas.savefig(png)


@contextmanager
def figure(stem: Path, height: float = 0.1, table: pd.DataFrame | None = None) -> Iterator[Figure]:
    """Yield a figure of `table` to draw on, then save it as `stem`.pdf and `stem`.png.

    The panels and legends of `report.axes` add their own heights to `height`.
    """
    with _themed(theme()):
        canvas = Canvas(height)
        yield canvas
        if table is not None and "partial" in table and len(table):
            _mark_partial(canvas, table["partial"].iloc[0])
        _finish(canvas, stem.name)
    kept = venue.current().kept
    if kept is None:
        _save(canvas, stem)
    else:
        kept.append(canvas)
