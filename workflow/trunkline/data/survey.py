"""A look at rows while planning: how many there are, and whether a correction changes their tokens.

The first release misread some rows. Data with such a row gets a new identity, and all other data
keeps the one that it had.
"""

import contextlib
import functools
import heapq
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from trunkline.base.errors import TrunklineError
from trunkline.data.conversations import conversations_of
from trunkline.data.problem_rows import problems_of
from trunkline.data.turns import Conversation
from trunkline.inputs.hub import hub_failure
from trunkline.inputs.known import key_of
from trunkline.plan.context import Context
from trunkline.plan.data import RowsTokenizer, rows_job
from trunkline.spec.jobs import DataJob
from trunkline.spec.recipes import READING, Pretrained
from trunkline.spec.sources import RowSource
from trunkline.store.entries import parsed, write_json
from trunkline.store.prepared import prepared_meta

# Templates whose masks may have changed: those with tags, and those that end all with EOS.
SUSPECT = re.compile(
    r"\{%-?\s*generation\s*-?%\}|add_generation_prompt.*else.*eos_token", re.DOTALL
)
ROWS_TRIED = 20
# For an estimate, of a dataset on the Hub that has not been read yet.
UNKNOWN_ROWS = 100_000


class Survey(NamedTuple):
    rows: int
    is_corrected: bool


def _masks_changed(context: Context, job: DataJob, rows: Iterable[Conversation]) -> bool:
    tokenizer = job.recipe.tokenizer
    if not isinstance(tokenizer, Pretrained):
        return False
    stored = context.store.tokenizer_path(tokenizer.identity)
    if not SUSPECT.search(context.models.template(tokenizer, stored)):
        return False
    # Few templates need this, and it would slow every start.
    from trunkline.data.chat_template import ChatTemplate
    from trunkline.data.tokenizer import located

    name, options = (stored, {}) if stored.is_dir() else located(tokenizer, job.tokenizer_folder)
    try:
        template = ChatTemplate(name, **options)
    except Exception as error:  # A damaged file fails in whichever library reads it.
        raise hub_failure(error, f"load the tokenizer of {name}", job.place) from None
    return any(map(template.was_masked_otherwise, rows))


def _surveyed(context: Context, job: DataJob) -> Survey:
    if job.recipe.kind == "problems":
        marks = [problem.is_corrected for problem in problems_of(job)]
        return Survey(len(marks), any(marks))
    count, is_corrected, longest = 0, False, list[tuple[int, int, Conversation]]()
    for count, row in enumerate(conversations_of(job), 1):
        is_corrected |= row.is_corrected
        if row.turns and not row.is_text:
            add = heapq.heappush if len(longest) < ROWS_TRIED else heapq.heappushpop
            add(longest, (len(row.turns), -count, row))
    tried = [row for *_, row in longest]
    return Survey(count, is_corrected or (bool(tried) and _masks_changed(context, job, tried)))


def _remembered(context: Context, job: DataJob, must_look: bool) -> Survey | None:
    path = context.store.root / "checks" / f"rows-{job.identity}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return parsed(Survey, path.read_bytes())
    if not must_look:
        return None
    survey = context.once(path, functools.partial(_surveyed, context, job))
    if context.store.header():
        with contextlib.suppress(TrunklineError):
            write_json(path, survey)
    return survey


def _is_corrected(context: Context, job: DataJob) -> bool:
    """A dataset is fetched for this only if the first release has prepared it in this store."""
    is_absent = not job.files and (job.recipe.corpus_is_files or job.folder)
    if is_absent:
        return False
    if job.recipe.corpus_is_files:
        has_rows = any(file.format in ("jsonl", "parquet") for file in job.files)
        must_look = has_rows or isinstance(job.recipe.tokenizer, Pretrained)
    else:
        prepared = prepared_meta(context.store, job.identity)
        must_look = bool(job.folder or (prepared and "reading" not in prepared["shards"][0]))
    survey = _remembered(context, job, must_look)
    return bool(survey and survey.is_corrected)


def _was_corrected(context: Context, job: DataJob) -> bool:
    key = key_of("corrected", job.identity)
    look = functools.partial(_is_corrected, context, job)
    return context.once(key, lambda: context.known.lasting(key, look))


def surveyed_job(
    context: Context,
    keys: str,
    source: RowSource,
    tokenizer: RowsTokenizer,
    kind: Literal["chat", "problems"] = "chat",
) -> DataJob:
    """The job that prepares some rows, under the identity that their reading gives them."""
    job = rows_job(context, keys, source, tokenizer, kind)
    parts = [job, job.validation] if job.validation else [job]
    verdicts = (_was_corrected(context, part) for part in parts)
    # All of them, so that a bad row anywhere is refused now.
    return rows_job(context, keys, source, tokenizer, kind, READING) if sum(verdicts) else job


def most_rows(context: Context, job: DataJob, max_length: int) -> int:
    """A bound on a fine-tune's rows, for estimates. Plain text goes on in further rows."""
    prepared = prepared_meta(context.store, job.identity)
    if prepared:
        rows, tokens = prepared["shards"][0]["rows"], prepared["train_tokens"]
        return max(rows, -(-tokens // max_length))
    survey = _remembered(context, job, must_look=bool(job.files))
    texts = sum(file.text_bytes for file in job.files if file.format == "text")
    most = job.recipe.choice.max_rows
    rows = min(survey.rows, most or survey.rows) if survey else most or UNKNOWN_ROWS
    return rows + texts // max_length
