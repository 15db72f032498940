"""The tokens of one run of a sweep: its training samples and its validation stream.

`RunData` opens each prepared corpus that the recipe names, and mixes them by the recipe's weights,
which may change at the fork. It validates on the corpora's held-out tokens, in the proportions of
the mix before the decay.
"""

import json
from typing import Any

from trunkline.base.errors import InputError
from trunkline.data.documents import check_unchanged
from trunkline.data.held_out import trained_on, without
from trunkline.data.mixing import Mixed, in_proportion
from trunkline.data.stream import Samples, Split, Stream, file_part
from trunkline.spec.base import digest
from trunkline.spec.data_jobs import samples_to_prepare
from trunkline.spec.recipes import weights_of
from trunkline.spec.steps import most_samples
from trunkline.spec.training_jobs import PretrainJob
from trunkline.store.entries import write_json
from trunkline.store.evaluations import check_path
from trunkline.store.prepared import check_untouched, require_prepared
from trunkline.store.store import Store

NO_LIMIT = 2**62


class PreparedCorpus:
    """One of a run's corpora, of which it reads at most `samples` samples."""

    def __init__(self, job: PretrainJob, identity: str, samples: int) -> None:
        recipe = job.recipe
        context = recipe.model.context
        # The tokens from which its samples are drawn.
        self.needed = needed = samples_to_prepare(samples) * context + 1
        self.path, self.meta = require_prepared(Store(job.store), identity, needed)
        # A pretrained model can have more rows than its tokenizer has tokens.
        spare = recipe.vocab_size - self.meta["vocab_size"]
        if spare < 0 or (spare and not recipe.start):
            raise InputError(
                f"{job.place}: the tokenizer has {self.meta['vocab_size']} tokens, "
                f"and the recipe says {recipe.vocab_size}"
            )
        self.is_text = identity not in job.token_files
        self._token_files = job.token_files.get(identity)
        self.held_out = self._stream("validation")
        self.samples = Samples(self._stream("train"), context, recipe.seed)
        if not self.samples.count:
            raise InputError(f"{job.place}.data: the corpus is too small to fill one context")

    def _stream(self, split: Split) -> Stream:
        if self._token_files:
            whole = Stream([file_part(file) for file in self._token_files[split]])
            return (
                Stream(whole.between(0, self.meta["train_tokens"])) if split == "train" else whole
            )
        return Stream.prepared(self.path, self.meta, split)

    def passes(self, samples: int) -> float | None:
        """Count the passes over the corpus that so many samples make.

        Returns None if only the start of the corpus is prepared, so that it is less than one.
        """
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
        # Validate on the mix before the decay, so that every decay of a trunk validates alike.
        weights = weights_of(recipe.data)
        splits = [self._held_out(key) for key in weights]
        most_targets = recipe.evaluation_tokens or NO_LIMIT
        self.held_out = splits[0]
        if len(splits) > 1:
            self.held_out = in_proportion(splits, list(weights.values()), most_targets + 1)
        self.validation_targets = min(len(self.held_out) - 1, most_targets)

    def _held_out(self, key: str) -> Stream:
        """Open a corpus's held-out documents, without those that the run trains on elsewhere."""
        corpus, store, spans = self.corpora[key], Store(self.job.store), set[tuple[int, int]]()
        for other_key, other in self.corpora.items():
            if other is corpus or not corpus.is_text:
                continue
            path = check_path(store, digest(["trained on", key, other_key, other.needed]))
            if not path.is_file():
                write_json(path, trained_on(corpus.held_out, other.samples.tokens, other.needed))
            spans.update((start, end) for start, end in json.loads(path.read_text()))
        held_out = without(corpus.held_out, spans) if spans else corpus.held_out
        if spans and len(held_out) < 2:
            raise InputError(
                f"{self.job.place}.mixes: all that one corpus holds out is trained on in another. "
                'Give them the same "validation_fraction".'
            )
        return held_out

    def check_files(self) -> None:
        """Check all that is read in place, before anything is stored: tokens, and large sources."""
        check_unchanged(self.job.all_token_files)
        if self.job.snapshot:
            check_unchanged(self.job.snapshot.in_place)
        for corpus in self.corpora.values():
            check_untouched(corpus.path, corpus.meta)

    def counts(self, start: int) -> dict[str, Any]:
        """Gather the result's counts of tokens and passes, for a job that began at `start`."""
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
