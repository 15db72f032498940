"""What every model of the study and of a recipe has in common: strict keys, types and digests.

`Spec` is a frozen pydantic model that refuses an unknown key and suggests the nearest. The types at
the end, such as `Count`, give each value one spelling. `digest` hashes canonical JSON, which is how
identities are made, and `added` keeps a new field out of old identities.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from trunkline.base.numerals import parse_number
from trunkline.spec.suggestions import hint_for

# A bundle has stand-ins for the values and files that it withholds. For each digest of something
# with a stand-in, this has the digest of the real thing, so that all identities stay as they were.
ALIASES: dict[str, str] = {}
WITHHELD = "withheld-from-the-bundle-"
_digested: list[Any] | None = None


class Quoted(str):
    """Text that stood in quotes, so that it is no number even where any type would do."""


def canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def digest(value: Any) -> str:
    """Compute the SHA-256 of a value's canonical JSON, or its alias in a bundle."""
    if _digested is not None:
        _digested.append(value)
    found = text_digest(canonical_json(value))
    return ALIASES.get(found, found)


@contextmanager
def noting_digests() -> Iterator[list[Any]]:
    """Yield a list of every value that is digested inside."""
    global _digested
    _digested = []
    try:
        yield _digested
    finally:
        _digested = None


def leaves(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a nested mapping to its values under dotted names."""
    found: dict[str, Any] = {}
    for key, value in tree.items():
        nested = isinstance(value, Mapping)
        found |= leaves(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return found


def added(old: Any) -> Any:
    """Declare a field that is newer than stored runs. At `old` it stays out of identities."""
    return Field(default=old, exclude_if=lambda value: value == old)


def unknown_key(key: str, known: Iterable[str]) -> str:
    if key.isdigit():
        return f'unknown key "{key}". Between braces a comma ends a number, so quote the number.'
    return f'unknown key "{key}". {hint_for(key, known)}'


def unknown_name(what: str, name: str, known: Iterable[str]) -> str:
    """Word the error for a name that the study gives to no corpus, evaluation or the like."""
    return f'no {what} is named "{name}". The study has: {", ".join(known) or "none"}.'


def refuse_unknown_keys(given: Iterable[Any], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            raise ValueError(unknown_key(str(key), known))


class Spec(BaseModel):
    """A frozen model that refuses keys that it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        if isinstance(value, dict):
            refuse_unknown_keys(value, cls.model_fields)
        return value

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def values(self, shared_with: type["Spec"]) -> dict[str, Any]:
        """The fields that this model has in common with another."""
        return {name: value for name, value in self if name in shared_with.model_fields}


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _whole(value: Any) -> Any:
    """Accept 20, "20", 20.0, 2e1 and 1_000 alike."""
    if not isinstance(_number(value), str | float):
        return value
    try:
        number = Decimal(str(value))
        if abs(number) < 2**63 and number == number.to_integral_value():
            return int(number)
    except (InvalidOperation, ArithmeticError):
        pass
    raise ValueError(f'expected a whole number, not "{value}"')


def as_amount(value: Any) -> Any:
    """Accept amounts such as 1.2B and 408,027,136."""
    number = parse_number(value) if isinstance(value, str) else None
    if number is not None and re.fullmatch(r"\s*\d+,\d{3}\s*[a-zA-Z]\s*", value):
        raise ValueError(f'in "{value}" the comma could mean two things. Write it without one.')
    return number if number is not None and 0 <= number < 2**53 else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def _distinct(values: list[Any]) -> list[Any]:
    if not values:
        raise ValueError("the list is empty")
    seen = set()
    for value in values:
        if value in seen or str(value) in seen:
            raise ValueError(f"{value} is listed twice")
        # A table could not tell 1 from "1".
        seen |= {value, str(value)}
    return values


def _one_line(text: str) -> str:
    if not text.strip() or re.search(r"[\x00-\x1f]", text):
        raise ValueError("expected one line of text")
    return text


# Adding 0.0 turns -0.0 into 0.0, which would otherwise hash differently.
Real = Annotated[float, BeforeValidator(_number), AfterValidator(lambda value: value + 0.0)]
Positive = Annotated[Real, Field(gt=0)]
NonNegative = Annotated[Real, Field(ge=0)]
Beta = Annotated[Real, Field(ge=0, lt=1)]
Share = Annotated[Real, Field(gt=0, lt=1)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Percent = Annotated[Whole, Field(le=100)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
Amount = Annotated[Count, BeforeValidator(as_amount)]
Text = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value),
    AfterValidator(_one_line),
]
Device = Literal["cpu", "cuda"]
Precision = Literal["fp32", "bf16"]
LossName = Literal["nll", "chunked_nll"]

# Mark a list whose items must differ, and which may be written as a single value.
LISTED = BeforeValidator(_listed)
DISTINCT = AfterValidator(_distinct)
Seeds = Annotated[list[Whole], LISTED, DISTINCT]
Names = Annotated[list[Text], LISTED, DISTINCT]
