"""The tokens of one run of a sweep."""

from trunkline.base.errors import InputError
from trunkline.data.documents import check_unchanged
from trunkline.data.stream import Samples, Stream, file_part
from trunkline.spec.jobs import PretrainJob, samples_to_prepare
from trunkline.store.prepared import require_prepared
from trunkline.store.store import Store


class RunData:
    def __init__(self, job: PretrainJob) -> None:
        self.job, recipe, files = job, job.recipe, job.token_files
        context = recipe.model.context
        needed = samples_to_prepare(recipe.tokens // context) * context + 1
        self.path, self.meta = require_prepared(Store(job.store), recipe.data.identity, needed)
        if self.meta["vocab_size"] != recipe.vocab_size:
            raise InputError(
                f"{job.place}: the tokenizer has {self.meta['vocab_size']} tokens, "
                f"and the recipe says {recipe.vocab_size}"
            )
        self.check_files()
        train, self.held_out = (
            Stream(list(map(file_part, files[name])))
            if files
            else Stream.prepared(self.path, self.meta, name)
            for name in ("train", "validation")
        )
        self.samples = Samples(train, context, recipe.seed)
        if not self.samples.count:
            raise InputError(f"{job.place}.data: the corpus is too small to fill one context")
        self.validation_targets = min(len(self.held_out) - 1, recipe.evaluation_tokens or 2**63)

    def check_files(self) -> None:
        """A user's tokens are read in place, so they are checked before anything is stored."""
        check_unchanged([file for files in self.job.token_files.values() for file in files])

    def counts(self, start: int) -> dict[str, float | None]:
        """For the result of a job that took over at this step."""
        recipe = self.job.recipe
        passes = recipe.rates.steps * recipe.batch_size / self.samples.count
        return {
            "tokens": recipe.tokens,
            "start_tokens": start * recipe.batch_tokens,
            # Less than one, and not known, where only the start of the corpus has been prepared.
            "passes": passes if self.meta["complete"] else None,
            "threads": self.job.threads,
        }
