"""Which colour, shade, marker and name each line has.

What a study compares has the colour, and a model's size has the shade. Every figure of a study
takes these from the same list of lines, so a line looks the same in all of them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import seaborn as sns
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D

from trunkline.report import venue
from trunkline.report.venue import shown

BLUE, ORANGE, GREEN, RED, PINK, _, _, GREY, _, SKY = sns.color_palette("colorblind").as_hex()
BLACK = "#333333"
# Red marks failures, and grey what is not the study's own.
COLOURS = (BLUE, ORANGE, GREEN, PINK, BLACK, SKY)
# These keep their colours from one study to the next.
KNOWN = {"sync": BLUE, "awc8": ORANGE, "adamw": BLUE, "muon": ORANGE, "soap": GREEN}
MARKERS = "os^vP<>ph"
DASHES: tuple[tuple[float, ...], ...] = ((), (4, 1.5), (1, 1), (4, 1.2, 1, 1.2))
# The kind of name that says how large a line's model is.
SIZE = "model"

Names = Mapping[str, str]


@dataclass(frozen=True)
class Look:
    """How one line is drawn."""

    colour: str
    marker: str = "o"
    # The lengths of dashes and gaps in turn. A solid line has none.
    dashes: tuple[float, ...] = ()

    @property
    def stroke(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": (0, self.dashes) if self.dashes else "-"}

    @property
    def points(self) -> dict[str, Any]:
        return {"color": self.colour, "marker": self.marker, "linestyle": ""}

    @property
    def line(self) -> dict[str, Any]:
        return self.points | self.stroke

    def entry(self, label: str) -> Line2D:
        """Make this look's entry in a legend."""
        return Line2D([], [], label=label, **self.line)

    def restyled(self, number: int) -> "Look":
        """Keep the colour, and take the marker and the dashes of this number."""
        return Look(self.colour, MARKERS[number % len(MARKERS)], DASHES[number % len(DASHES)])


def distinct_looks(names: Iterable[str], taken: Iterable[Look] = ()) -> dict[str, Look]:
    """Give each name a look. Once the colours have run out, they come again with dashes."""
    used = [look.colour for look in taken]
    looks = {}
    wanted = list(dict.fromkeys(names))
    for name in sorted(wanted, key=lambda name: name not in KNOWN):
        is_free = name in KNOWN and KNOWN[name] not in used
        colour = KNOWN[name] if is_free else min(COLOURS, key=used.count)
        turn = used.count(colour)
        marker = MARKERS[(COLOURS.index(colour) + 3 * turn) % len(MARKERS)]
        looks[name] = Look(colour, marker, DASHES[turn % len(DASHES)])
        used.append(colour)
    return {name: looks[name] for name in wanted}


def shades(colour: str, count: int) -> list[str]:
    """Make `count` shades of a colour, from light to dark."""
    if count == 1:
        return [colour]
    light = sns.light_palette(colour, 12)[4]
    dark = sns.dark_palette(colour, 9)[4 if count > 3 else 5]
    ends = [light, colour, dark] if count > 2 and colour != BLACK else [light, colour]
    return [to_hex(shade) for shade in sns.blend_palette(ends, count)]


def joined(names: Iterable[str]) -> str:
    """Join names into one label. The study may have a label for the whole, or for each part."""
    parts = list(filter(None, names))
    whole = ", ".join(parts)
    return venue.current().options.labels.get(whole) or ", ".join(map(shown, parts))


class Palette:
    """The looks and labels of a study's lines."""

    def __init__(self, lines: Sequence[Names], sizes: Sequence[str] = ()) -> None:
        """`sizes` has the models' names from the smallest up, if that is not the lines' order."""
        self.lines = lines
        kinds = list(lines[0]) if lines else []
        values = {kind: list(dict.fromkeys(names[kind] for names in lines)) for kind in kinds}
        self.sizes = list(sizes) or values.get(SIZE, [""])
        # The kinds of name in which lines differ, apart from their size.
        self.compared = [kind for kind in kinds if kind != SIZE and len(values[kind]) > 1]
        alone = next((kind for kind in ("optimizer", "line") if kind in kinds), "method")
        self._coloured = max(self.compared, key=lambda kind: len(values[kind]), default=alone)
        self._looks = distinct_looks(values.get(self._coloured, []))
        self._styles = list(dict.fromkeys(map(self._styled, lines)))

    def _styled(self, names: Names) -> tuple[str, ...]:
        return tuple(names[kind] for kind in self.compared if kind != self._coloured)

    @property
    def has_sizes(self) -> bool:
        return len(self.sizes) > 1

    @property
    def rivals(self) -> list[Names]:
        """One line for each of the things that are compared, whatever its size."""
        return list(
            {tuple(names[k] for k in self.compared): names for names in self.lines}.values()
        )

    def look(self, names: Names) -> Look:
        """Give a line's look in a panel that has only its size."""
        look = self._looks[names[self._coloured]]
        if len(self._styles) == 1:
            return look
        turns = 1 + (len(self._looks) - 1) // len(COLOURS)
        turn = DASHES.index(look.dashes)
        return look.restyled(self._styles.index(self._styled(names)) * turns + turn)

    def shaded(self, names: Names) -> Look:
        """Give a line's look in a panel that has all sizes."""
        look = self.look(names)
        if not self.has_sizes:
            return look
        ramp = shades(look.colour, len(self.sizes))
        return replace(look, colour=ramp[self.sizes.index(names[SIZE])])

    def label(self, names: Names, with_size: bool = True) -> str:
        """Name a line, without the parts that all lines share."""
        whole = ", ".join(filter(None, names.values()))
        if whole in venue.current().options.labels and (with_size or not self.has_sizes):
            return shown(whole)
        kinds = [*self.compared, SIZE] if with_size and self.has_sizes else self.compared
        return joined(name for kind, name in names.items() if kind in kinds)

    def entries(self, lines: Sequence[Names] | None = None) -> list[Line2D]:
        """Make the legend's entries for what is compared, among all lines or only these."""
        drawn = {
            self.label(n, with_size=False): n for n in (self.lines if lines is None else lines)
        }
        return [self.look(names).entry(label) for label, names in drawn.items() if label]

    def shade_entries(self, labels: Sequence[str] | None = None) -> list[Line2D]:
        """Make the legend's entries for the shades of the sizes, or of what these labels name."""
        labels = list(map(shown, self.sizes)) if labels is None else labels
        if len(labels) < 2:
            return []
        colour = BLACK if self.compared else self.look(self.lines[0]).colour
        return [
            Line2D([], [], color=shade, linewidth=4, solid_capstyle="butt", label=label)
            for label, shade in zip(labels, shades(colour, len(labels)), strict=True)
        ]

    def against(self, pairs: Sequence[tuple[Names, Names]]) -> tuple[str, list[str]]:
        """Name what each pair's second line is set against, with a note if that varies."""
        bases = {joined(a[kind] for kind in a if a[kind] != b.get(kind)) for a, b in pairs}
        if len(bases) == 1:
            return bases.pop(), []
        with_size = any(a.get(SIZE) != b.get(SIZE) for a, b in pairs)
        each = (f"{self.label(b, with_size)} against {self.label(a, with_size)}" for a, b in pairs)
        return "its rival", [f"Rivals: {'; '.join(dict.fromkeys(each))}."]
