"""Reading fine-tuning data: rows in the usual forms, plain text, or Python's functions."""

import ast
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from trunkline.data.documents import json_list_or_rows, parquet_rows, passages, python_source
from trunkline.data.messages import Row
from trunkline.data.row_forms import read_row
from trunkline.data.turns import TEXT, Conversation, Turn
from trunkline.spec.files import SourceFile
from trunkline.spec.jobs import DataJob
from trunkline.spec.recipes import RowChoice, Rows


def _file_rows(file: SourceFile) -> Iterator[tuple[str, Row]]:
    return (parquet_rows if file.format == "parquet" else json_list_or_rows)(file.path)


def rows_in(job: DataJob) -> Iterator[tuple[str, Row]]:
    """Each row of a job's dataset or files, with its place for a message."""
    if not isinstance(job.recipe.corpus, Rows):
        return (row for file in job.files for row in _file_rows(file))
    # Planning seldom needs this, and it would slow every start.
    from trunkline.data.dataset_rows import dataset_rows

    return dataset_rows(job, job.recipe.corpus)


def conversations(
    files: Sequence[SourceFile], choice: RowChoice | None = None
) -> Iterator[Conversation]:
    for file in files:
        if file.format == "python":
            yield from (Conversation(file.path.name, turns) for turns in _functions(file.path))
        elif file.format == "text":
            texts = (text for text in passages(file.path) if text.strip())
            yield from (Conversation(file.path.name, [Turn(TEXT, text)]) for text in texts)
        else:
            for place, row in _file_rows(file):
                yield from read_row(row, choice or RowChoice(), place)


def conversations_of(job: DataJob) -> Iterator[Conversation]:
    choice = job.recipe.choice
    if job.recipe.corpus_is_files:
        return conversations(job.files, choice)
    return (found for place, row in rows_in(job) for found in read_row(row, choice, place))


def _functions(path: Path) -> Iterator[list[Turn]]:
    """A conversation for each function: its docstring asks, and the rest of it answers."""
    source = python_source(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.parse(source).body
    except SyntaxError:  # Some distributions ship templates among the library's files.
        return
    lines = source.split("\n")
    methods = [item for node in nodes if isinstance(node, ast.ClassDef) for item in node.body]
    for node in nodes + methods:
        if not isinstance(node, ast.FunctionDef) or len(node.body) < 2:
            continue
        docstring = ast.get_docstring(node)
        if not docstring:
            continue
        head = lines[node.lineno - 1 : node.body[0].lineno - 1]
        body = lines[node.body[0].end_lineno : node.end_lineno]
        request = docstring.encode(errors="replace").decode()
        answer = textwrap.dedent("\n".join(head + body))
        yield [Turn("user", request), Turn("assistant", answer)]
