"""Reading fine-tuning rows while planning, to count them and to choose their identity.

Earlier releases misread some rows. Data with such a row gets into its recipe the version of the
reader that first read it rightly, and so a new identity, while all other data keeps the one that it
had. The finding is cached in the store, and its count of rows serves the estimates of cost.
"""

import contextlib
import functools
import heapq
import re
from collections.abc import Iterable
from typing import NamedTuple

from trunkline.base.errors import InputError, TrunklineError
from trunkline.data.conversations import conversations_of
from trunkline.data.examples import examples_of
from trunkline.data.problem_rows import problems_of
from trunkline.data.turns import Conversation
from trunkline.inputs.hub import hub_failure
from trunkline.inputs.known import key_of
from trunkline.plan.context import Context
from trunkline.plan.data import RowsTokenizer, rows_job
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.parts import BYTE_VOCABULARY
from trunkline.spec.recipes import READING, Pretrained, RowsKind
from trunkline.spec.sources import RowSource
from trunkline.store.entries import parsed, write_json
from trunkline.store.prepared import prepared_meta

# Templates whose masks may have changed: those with tags, those that end all with EOS, gpt-oss's.
SUSPECT = re.compile(
    r"\{%-?\s*generation\s*-?%\}|add_generation_prompt.*else.*eos_token|<\|return\|>", re.DOTALL
)
# What nearly all templates end an answer with.
CLOSES = re.compile(r"eos_token|im_end|eot_id|end_of_turn|END_OF_TURN|<\|end\|>|of▁sentence|</s>")
# What a special token looks like, and a part of a row that a template may drop.
MARKER = re.compile(r"<[^<>\s]{1,40}>|\[[A-Z/_]{3,20}\]")
ROWS_TRIED = 20
# For an estimate, of a dataset on the Hub that has not been read yet.
UNKNOWN_ROWS = 100_000


class Survey(NamedTuple):
    rows: int
    reading: int


class Sample:
    """What a pass over the rows has found, with a few of them to try on the tokenizer."""

    def __init__(self, rows: Iterable[Conversation]) -> None:
        self.count, self.reading = 0, 1
        # All that looks like a special token in plain text.
        self.markers: set[str] = set()
        # The rows with the most turns, some that a template may drop text from, and some with a
        # turn that opens with white space.
        longest: list[tuple[int, int, Conversation]] = []
        self.intricate: list[Conversation] = []
        self.indented: list[Conversation] = []
        for self.count, row in enumerate(rows, 1):
            self.reading = max(self.reading, row.reading)
            if row.is_text:
                self.markers.update(MARKER.findall(row.turns[0].content))
            elif row.turns:
                add = heapq.heappush if len(longest) < ROWS_TRIED else heapq.heappushpop
                add(longest, (len(row.turns), -self.count, row))
                self._keep(row)
        self.rows = [row for *_, row in longest] + self.intricate + self.indented

    def _keep(self, row: Conversation) -> None:
        is_intricate = any(t.role == "tool" or "</think>" in t.content for t in row.plain_turns)
        if is_intricate and len(self.intricate) < ROWS_TRIED:
            self.intricate.append(row)
        if any(turn.content[:1].isspace() for turn in row.turns):
            self.indented += [row][: ROWS_TRIED - len(self.indented)]


def _template_text(context: Context, tokenizer: Pretrained) -> str:
    """Read the files that may hold a template. They are empty if the tokenizer is out of reach."""
    return context.models.template(tokenizer, context.store.tokenizer_path(tokenizer.identity))


def _tokens_reading(context: Context, job: DataJob, sample: Sample) -> int:
    """Find the version of the reader that first gave these rows their tokens and targets."""
    tokenizer = job.recipe.tokenizer
    if not isinstance(tokenizer, Pretrained):
        has_merges = tokenizer is not None and tokenizer.vocab_size > BYTE_VOCABULARY
        return 3 if has_merges and sample.indented else 1
    text = _template_text(context, tokenizer)
    # The tokenizer's other settings name such tokens too.
    is_closed = "{%" in text and CLOSES.search(text, text.find("{%"), text.rfind("%}"))
    is_usual = is_closed and not SUSPECT.search(text)
    if not text or not (sample.markers or sample.intricate or (sample.rows and not is_usual)):
        return 1
    # Few rows and templates need this, and it would slow every start.
    from trunkline.data.chat_template import ChatTemplate
    from trunkline.data.plain_chat import PlainForm
    from trunkline.data.tokenizer import located

    stored = context.store.tokenizer_path(tokenizer.identity)
    name, options = (stored, {}) if stored.is_dir() else located(tokenizer, job.tokenizer_folder)
    try:
        template = ChatTemplate.load(name, **options)
    except Exception as error:  # A damaged file fails in whichever library reads it.
        raise hub_failure(error, f"load the tokenizer of {name}", job.place) from None
    if template.tokenizer.eos_token_id is None:
        raise InputError(f"{job.place}: the tokenizer of {name} has no end-of-text token")
    plain = PlainForm(template.tokenizer.backend_tokenizer, template.tokenizer.eos_token_id)
    if any(map(plain.markers.search, sample.markers)):
        return 3
    if template.tokenizer.chat_template:
        return max(map(template.reading_of, sample.rows), default=1)
    return 3 if any(plain.was_rendered_otherwise(row.plain_turns) for row in sample.rows) else 1


def _surveyed(context: Context, job: DataJob) -> Survey:
    if job.recipe.kind == "problems":
        marks = [problem.is_corrected for problem in problems_of(job)]
        return Survey(len(marks), 2 if any(marks) else 1)
    if job.recipe.kind != "chat":
        return Survey(sum(len(example.conversations) for example in examples_of(job)), 1)
    sample = Sample(conversations_of(job))
    return Survey(sample.count, max(sample.reading, _tokens_reading(context, job, sample)))


def _remembered(context: Context, job: DataJob, must_look: bool) -> Survey | None:
    path = context.store.root / "checks" / f"rows{READING}-{job.identity}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return parsed(Survey, path.read_bytes())
    if not must_look:
        return None
    survey = context.once(path, functools.partial(_surveyed, context, job))
    tokenizer = job.recipe.tokenizer
    is_whole = not isinstance(tokenizer, Pretrained) or _template_text(context, tokenizer)
    if context.store.header() and is_whole:
        with contextlib.suppress(TrunklineError):
            write_json(path, survey)
    return survey


def _was_prepared_earlier(context: Context, job: DataJob) -> bool:
    for reading in range(1, READING):
        choice = job.recipe.choice.model_copy(update={"reading": reading})
        identity = job.recipe.model_copy(update={"choice": choice}).identity
        prepared = prepared_meta(context.store, identity)
        if prepared and prepared["shards"][0].get("reading", 1) < READING:
            return True
    return False


def _reading(context: Context, job: DataJob) -> int:
    """Find the version of the reader that first read all of a job's rows as they are read now.

    A dataset is fetched for this only if an earlier release has prepared it in this store.
    """
    is_absent = not job.files and (job.recipe.corpus_is_files or job.folder)
    if is_absent:
        return 1
    if job.recipe.corpus_is_files:
        has_rows = any(file.format in ("jsonl", "parquet") for file in job.files)
        must_look = has_rows or isinstance(job.recipe.tokenizer, Pretrained)
    else:
        must_look = bool(job.folder) or _was_prepared_earlier(context, job)
    survey = _remembered(context, job, must_look)
    return survey.reading if survey else 1


def _known_reading(context: Context, job: DataJob) -> int:
    """Recall the version from the store's notes, which serve where the rows are absent."""
    look = functools.cache(functools.partial(_reading, context, job))
    if context.known.lasting(key_of("reading 3", job.identity), lambda: look() == 3):
        return 3
    return 2 if context.known.lasting(key_of("corrected", job.identity), lambda: look() == 2) else 1


def surveyed_job(
    context: Context,
    keys: str,
    source: RowSource,
    tokenizer: RowsTokenizer,
    kind: RowsKind = "chat",
) -> DataJob:
    """Make the job that prepares some rows, with a new identity if any row needs one."""
    job = rows_job(context, keys, source, tokenizer, kind)
    # All of them, so that a bad row anywhere is refused now.
    reading = max(
        context.once(("reading", part.identity), functools.partial(_known_reading, context, part))
        for part in filter(None, [job, job.validation])
    )
    return rows_job(context, keys, source, tokenizer, kind, reading) if reading > 1 else job


def most_rows(context: Context, job: DataJob, max_length: int) -> int:
    """Bound a fine-tune's number of rows, for estimates. Long plain text makes several."""
    prepared = prepared_meta(context.store, job.identity)
    if prepared:
        rows, tokens = prepared["shards"][0]["rows"], prepared["train_tokens"]
        return max(rows, -(-tokens // max_length))
    survey = _remembered(context, job, must_look=bool(job.files))
    texts = sum(file.text_bytes for file in job.files if file.format == "text")
    most = job.recipe.choice.training_rows or job.recipe.choice.max_rows
    rows = min(survey.rows, most or survey.rows) if survey else most or UNKNOWN_ROWS
    return rows + texts // max_length
