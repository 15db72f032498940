"""The tokens of one run of a sweep."""

from typing import Any

from trunkline.base.errors import InputError
from trunkline.data.documents import check_unchanged
from trunkline.data.mixing import Mixed, in_proportion
from trunkline.data.stream import Samples, Split, Stream, file_part
from trunkline.spec.jobs import PretrainJob, samples_to_prepare
from trunkline.spec.recipes import weights_of
from trunkline.spec.steps import most_samples
from trunkline.store.prepared import check_untouched, require_prepared
from trunkline.store.store import Store

NO_LIMIT = 2**62


class PreparedCorpus:
    """One of a run's corpora, of which it reads at most `samples` samples."""

    def __init__(self, job: PretrainJob, identity: str, samples: int) -> None:
        recipe = job.recipe
        context = recipe.model.context
        needed = samples_to_prepare(samples) * context + 1
        self.path, self.meta = require_prepared(Store(job.store), identity, needed)
        if self.meta["vocab_size"] != recipe.vocab_size:
            raise InputError(
                f"{job.place}: the tokenizer has {self.meta['vocab_size']} tokens, "
                f"and the recipe says {recipe.vocab_size}"
            )
        self._token_files = job.token_files.get(identity)
        self.held_out = self._stream("validation")
        self.samples = Samples(self._stream("train"), context, recipe.seed)
        if not self.samples.count:
            raise InputError(f"{job.place}.data: the corpus is too small to fill one context")

    def _stream(self, split: Split) -> Stream:
        if self._token_files:
            return Stream([file_part(file) for file in self._token_files[split]])
        return Stream.prepared(self.path, self.meta, split)

    def passes(self, samples: int) -> float | None:
        """None where only the start of the corpus has been prepared, so that it is below one."""
        return samples / self.samples.count if self.meta["complete"] else None


class RunData:
    def __init__(self, job: PretrainJob) -> None:
        self.job = job
        recipe = job.recipe
        needed = most_samples(recipe.stretches, recipe.batch_size)
        self.corpora = {key: PreparedCorpus(job, key, needed[key]) for key in recipe.corpora}
        self.check_files()
        # For each mix in turn, its number of samples and the weight of each corpus.
        self.stretches = [
            (steps * recipe.batch_size, [weights.get(key, 0) for key in self.corpora])
            for steps, weights in recipe.stretches
        ]
        self.samples = Mixed([corpus.samples for corpus in self.corpora.values()], self.stretches)
        # That of the mix before the decay, so that every decay of a trunk validates alike.
        weights = weights_of(recipe.data)
        splits = [self.corpora[key].held_out for key in weights]
        most_targets = recipe.evaluation_tokens or NO_LIMIT
        self.held_out = splits[0]
        if len(splits) > 1:
            self.held_out = in_proportion(splits, list(weights.values()), most_targets + 1)
        self.validation_targets = min(len(self.held_out) - 1, most_targets)

    def check_files(self) -> None:
        """Check all that is read in place, before anything is stored: tokens, and large sources."""
        check_unchanged(self.job.all_token_files)
        if self.job.snapshot:
            check_unchanged(self.job.snapshot.in_place)
        for corpus in self.corpora.values():
            check_untouched(corpus.path, corpus.meta)

    def counts(self, start: int) -> dict[str, Any]:
        """What a result says of its data, for a job that took over at step `start`."""
        recipe = self.job.recipe
        taken = self.samples.taken(recipe.rates.steps * recipe.batch_size)
        passes = {
            key: corpus.passes(samples)
            for (key, corpus), samples in zip(self.corpora.items(), taken, strict=True)
        }
        known = [value for value in passes.values() if value is not None]
        counts = {
            "tokens": recipe.tokens,
            "start_tokens": start * recipe.batch_tokens,
            # Over the corpus that was read most often.
            "passes": max(known, default=None),
            "threads": self.job.threads,
        }
        return counts | {"corpus_passes": passes} if len(passes) > 1 else counts
