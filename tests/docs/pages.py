"""The pages of the manual, and the blocks of code on them."""

import re
import shlex
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests.support.studies import ROOT

PAGES = ["README.md", "config/README.md"]
PAGES += sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))
# The first line of a block that belongs to a file: "# FILE", "# in FILE" or "# from FILE".
FILE_LINE = re.compile(r"# (?:(in|from) )?([\w./-]+\.(?:yaml|py))\b")


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def file(self):
        named = FILE_LINE.match(self.text)
        return named[2] if named else None

    @property
    def relation(self):
        """What the block is to its file: "whole", a change "in" it, or an excerpt "from" it."""
        named = FILE_LINE.match(self.text)
        return (named[1] or "whole") if named else None

    @property
    def is_study(self):
        # test_slurm_sites.py submits jobs with each of the site files.
        return self.language == "yaml" and not (self.file or "").startswith("profiles/")

    @property
    def commands(self):
        """The lines of a block for the shell, without their comments."""
        if self.language != "bash":
            return []
        lines = self.text.replace("\\\n", " ").splitlines()
        bare = (re.sub(r"(^|\s)#\s.*", "", line).strip() for line in lines)
        return [line for line in bare if line]


def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def inline_tokens(page):
    return [child for token in tokens(page) for child in token.children or ()]


def blocks(page):
    code = (token for token in tokens(page) if token.type in ("fence", "code_block"))
    return [Block(page, token.map[0] + 1, token.info.strip(), token.content) for token in code]


def programs(command):
    """The programs that a line for the shell starts."""
    words = shlex.shlex(command, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    found, is_first = [], True
    for word in words:
        if word in ("&&", "||", "|", ";", "&"):
            is_first = True
        elif is_first and not re.match(r"\w+=", word):
            found.append(word)
            is_first = False
    return found


BLOCKS = [block for page in PAGES for block in blocks(page)]
COMMANDS = [command for block in BLOCKS for command in block.commands]
