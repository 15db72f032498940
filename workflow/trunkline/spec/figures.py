"""How a study's figures are set for the paper or the slides that they go into."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from trunkline.spec.base import Real, Spec, Text

POINTS_PER_INCH = 72
# A figure narrower than this many times its font size has no room for a panel and its labels.
LEAST_WIDTH_IN_EMS = 22


class FigureOptions(Spec):
    """The size and the wording of every figure. None of it changes a result."""

    width: Annotated[Real, Field(ge=2, le=30)] = 7.0
    """The width in inches. 7 spans a two-column paper, and 3.3 is one of its columns."""
    font_size: Annotated[Real, Field(ge=4, le=36)] = 8.0
    """The size of the axes' text in points. Legends and notes are a little smaller."""
    labels: dict[Text, Text] = {}
    """What to show in place of a name or of an axis's text, as in `{adamw: AdamW}`."""

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        least = LEAST_WIDTH_IN_EMS * self.font_size / POINTS_PER_INCH
        if self.width < least:
            raise ValueError(
                f"text of {self.font_size:g} points needs a width of at least {least + 0.05:.1f} "
                'inches. Raise "width" or lower "font_size".'
            )
        return self
