"""Final answers to word problems, as GSM8K and MATH write them, and whether two are the same."""

import re
from decimal import Decimal
from fractions import Fraction

NUMBER = re.compile(r"(?<![\d)])-?\$?\d+(?:,\d{3})*(?:\.\d+)?(?:/\d+)?")
BOX = re.compile(r"\\(?:boxed|fbox)\s*")
LEAD_IN = re.compile(r"^(?:(?:so|thus),?\s+)?(?:the\s+)?(?:final\s+)?answer(?:\s+is:?|:)\s*", re.I)
SCIENTIFIC = re.compile(r"-?\d+(?:\.\d+)?e[-+]?\d{1,2}", re.I)
# Words with which a number in a sentence is not that number.
MODIFIERS = {
    *("hundred", "thousand", "million", "billion", "trillion", "dozen", "half", "pi", "sqrt"),
    *("root", "squared", "cubed", "minus", "negative", "not", "than", "least", "most"),
}
# No answer is this long, and arithmetic on a longer one could take for ever.
LONGEST = 200
REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\[dt]frac", r"\\frac"),
        (r"(?<=[\d}])\s*\\(?:text|mbox)\{\s+[^{}]*\}(?:\^\d)?$", ""),
        (r"\\(?:text|textbf|mbox|mathrm)\{([^{}]*)\}", r"\1"),
        (r"\\\\", ";"),
        (r"\\left|\\right|\^\{?\\circ\}?|\\?[%$]|\\[!,; ]|\s|\.$", ""),
        (r"^[a-z]=", ""),
        (r"\\frac(\d)", r"\\frac{\1}"),
        (r"(\\frac\{[^{}]*\}|\\sqrt)(\w)", r"\1{\2}"),
        (r"^(-?)\\frac\{(-?\d+)\}\{(\d+)\}$", r"\1\2/\3"),
    )
]


def _boxed(text: str) -> str | None:
    """The content of the last box, if it is closed."""
    boxes = list(BOX.finditer(text))
    if not boxes:
        return None
    rest = text[boxes[-1].end() :]
    if not rest.startswith("{"):
        return rest.partition("$")[0]
    depth = 0
    for at, character in enumerate(rest):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if not depth:
            return rest[1:at]
    return None


def marked_answer(text: str) -> str | None:
    """The last box, or else what follows the last `####`."""
    boxed = _boxed(text)
    if boxed is not None or "####" not in text:
        return boxed
    return text.rpartition("####")[2].strip().partition("\n")[0]


def bare_answer(text: str) -> str | None:
    """The answer in a few words that mark none, or None if they hold several numbers in prose."""
    text = LEAD_IN.sub("", text.strip())
    if SCIENTIFIC.fullmatch(text):
        return f"{Decimal(text):f}"
    if text.lower() == "nan":
        return ""
    numbers = NUMBER.findall(text)
    words = re.sub(r"[.,!%$]", " ", NUMBER.sub(" ", text)).split()
    # "18 dollars" is prose around a number, and "2 pi" or "3 million" is not.
    is_prose = all(word.replace("'", "").isalpha() for word in words) and " " in text
    is_prose = is_prose and any(len(word) > 2 for word in words)
    if not (numbers and is_prose):
        return text
    is_clear = len(numbers) == 1 and not MODIFIERS.intersection(map(str.lower, words))
    return numbers[0] if is_clear else None


def canonical(answer: str) -> str:
    """One spelling for all the ways to write an answer. A number becomes a reduced fraction."""
    answer = answer.strip()[:LONGEST]
    for pattern, replacement in REWRITES:
        answer = pattern.sub(replacement, answer)
    digits = answer.replace("{,}", ",")
    if re.fullmatch(r"-?((\d{1,3}(,\d{3})+|\d+)(\.\d+)?|\.\d+|\d+/0*[1-9]\d*)", digits, re.ASCII):
        return str(Fraction(digits.replace(",", "")))
    return answer


def is_right(response: str, answer: str) -> bool:
    """Whether a response gives the answer. If it marks none, its last number counts."""
    given = marked_answer(response) or "".join(NUMBER.findall(response)[-1:])
    return canonical(given) == answer
