"""What a bundle leaves out of a study although its identities hold it: values, words and files.

Each gets a stand-in. The bundle's store then has, for the digest of anything with a stand-in, the
digest of the real thing. So the packed study finds the same runs, under the same identities.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable
from typing import Any

from trunkline.base.secrets import IN_AN_ADDRESS, SECRET_FORM, SECRET_NAME
from trunkline.base.steering import ON_A_GPU
from trunkline.inputs.code import CodeFile
from trunkline.spec.arms import split_words
from trunkline.spec.base import WITHHELD, canonical_json, digest, text_digest
from trunkline.spec.functions import OPTION

# Of `env`, these stay: a reader needs them, and they give nothing away.
SHOWN_NAMES = re.compile(rf"{ON_A_GPU}|PYTHONPATH")
SHOWN_VALUES = re.compile(r"(?i)[\d.,e-]{0,8}|true|false|.*\{\w+\}.*")
# A secret after its name within one word, as in `--token=...` or in a line for a shell.
NAMED_IN_A_WORD = re.compile(r"""(?=(?<![\w-])(?:--?([\w-]+)\s+|-*([\w-]+)=)['"]?([^\s'"&]+))""")


class Withheld:
    def __init__(self, study: Any, salt: str, keeps_values: bool) -> None:
        """`salt` makes the stand-ins differ from those of any other bundle."""
        self._salt, self._stand_ins = salt, dict[str, str]()
        # Values by their keys, and whole commands with their new words.
        self._values: set[tuple[str, str]] = set()
        self._commands: dict[tuple[str, ...], list[str]] = {}
        # The values that are secrets by all signs, and so must stand nowhere in the bundle.
        self.secrets: set[str] = set()
        self.aliases: dict[str, str] = {}
        if not keeps_values:
            self._find(study, "")

    def _stand_in(self, text: str) -> str:
        number = len(self._stand_ins)
        return self._stand_ins.setdefault(text, WITHHELD + digest([self._salt, number])[:8])

    def _find(self, content: Any, above: str) -> None:
        if isinstance(content, list):
            for item in content:
                self._find(item, above)
        for key, value in content.items() if isinstance(content, dict) else ():
            if isinstance(value, dict | list) and key != "command":
                self._find(value, key)
            elif key == "command" and value:
                self._find_in_command([str(word) for word in split_words(value)])
            elif above in ("env", "options", "settings") and not isinstance(value, bool | None):
                self._find_in_value(str(key), str(value), above == "env")

    def _find_in_value(self, name: str, text: str, is_a_variable: bool) -> None:
        is_secret = SECRET_NAME.fullmatch(name) or IN_AN_ADDRESS.search(text)
        is_secret = is_secret or SECRET_FORM.search(text)
        is_shown = not is_a_variable or SHOWN_NAMES.fullmatch(name) or SHOWN_VALUES.fullmatch(text)
        if text and not text.startswith(WITHHELD) and (is_secret or not is_shown):
            self._values.add((name, text))
            self.secrets.update([text] if is_secret else [])

    def _find_in_command(self, words: list[str]) -> None:
        shown = []
        for before, word in itertools.pairwise(["", *words]):
            is_named = before.startswith("-") and SECRET_NAME.fullmatch(before.lstrip("-"))
            found = [word] if is_named and not word.startswith("-") else []
            named = NAMED_IN_A_WORD.findall(word)
            found += (text for *names, text in named if SECRET_NAME.fullmatch("".join(names)))
            found += (*IN_AN_ADDRESS.findall(word), *SECRET_FORM.findall(word))
            for text in (text for text in found if not text.startswith(("$", "{", WITHHELD))):
                word = word.replace(text, self._stand_in(text))
                self.secrets.add(text)
            shown.append(word)
        if shown != words:
            self._commands[tuple(words)] = shown

    def of(self, value: Any, key: str = "") -> Any:
        """Put the stand-ins into a study, a recipe or any part of one."""
        if not (self._values or self._commands):
            return value
        if isinstance(value, dict):
            return {name: self.of(item, str(name)) for name, item in value.items()}
        if key == "command" and isinstance(value, str | list):
            return self._commands.get(tuple(map(str, split_words(value))), value)
        if isinstance(value, list | tuple):
            return [self.of(item, key) for item in value]
        is_withheld = (key.removeprefix(OPTION), str(value)) in self._values
        return self._stand_in(str(value)) if is_withheld else value

    def add_aliases(self, digested: Iterable[Any]) -> None:
        """Map the digest of each value that has stand-ins to the digest of the real value.

        `digested` is all that planning the study takes a digest of.
        """
        for value in digested if self._values or self._commands else ():
            shown = canonical_json(self.of(value))
            if WITHHELD in shown:
                self.aliases[text_digest(shown)] = digest(value)

    def file(self, file: CodeFile) -> bytes:
        """Make the content that stands in for a file's, and alias its digests to the file's."""
        content = f"{WITHHELD}{file.sha256}\n".encode()
        self.aliases[hashlib.sha256(content).hexdigest()] = file.sha256
        self.aliases[text_digest(canonical_json(content.hex()))] = file.meaning
        return content
