"""The tokens of one run of a sweep."""

from trunkline.base.errors import InputError
from trunkline.data.documents import check_unchanged
from trunkline.data.stream import Samples, Split, Stream, file_part
from trunkline.spec.jobs import PretrainJob, samples_to_prepare
from trunkline.store.prepared import check_untouched, require_prepared
from trunkline.store.store import Store


class RunData:
    def __init__(self, job: PretrainJob) -> None:
        self.job = job
        recipe = job.recipe
        context = recipe.model.context
        needed = samples_to_prepare(recipe.tokens // context) * context + 1
        self.path, self.meta = require_prepared(Store(job.store), recipe.data.identity, needed)
        if self.meta["vocab_size"] != recipe.vocab_size:
            raise InputError(
                f"{job.place}: the tokenizer has {self.meta['vocab_size']} tokens, "
                f"and the recipe says {recipe.vocab_size}"
            )
        self.check_files()
        self.held_out = self._stream("validation")
        self.samples = Samples(self._stream("train"), context, recipe.seed)
        if not self.samples.count:
            raise InputError(f"{job.place}.data: the corpus is too small to fill one context")
        self.validation_targets = min(len(self.held_out) - 1, recipe.evaluation_tokens or 2**63)

    def _stream(self, split: Split) -> Stream:
        if self.job.token_files:
            return Stream([file_part(file) for file in self.job.token_files[split]])
        return Stream.prepared(self.path, self.meta, split)

    def check_files(self) -> None:
        """Check all that is read in place, before anything is stored: tokens, and large sources."""
        check_unchanged([file for files in self.job.token_files.values() for file in files])
        if self.job.snapshot:
            check_unchanged(self.job.snapshot.in_place)
        check_untouched(self.path, self.meta)

    def counts(self, start: int) -> dict[str, float | None]:
        """What a result says of its data, for a job that took over at step `start`."""
        recipe = self.job.recipe
        passes = recipe.rates.steps * recipe.batch_size / self.samples.count
        return {
            "tokens": recipe.tokens,
            "start_tokens": start * recipe.batch_tokens,
            # Less than one, and not known, where only the start of the corpus has been prepared.
            "passes": passes if self.meta["complete"] else None,
            "threads": self.job.threads,
        }
