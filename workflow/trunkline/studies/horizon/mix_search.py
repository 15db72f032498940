"""The search for a mix: a few small trials, a law for each evaluation, and the best mix by those.

An entry of `mixes` with a `search` has three lines for each of the study's others: the mix that is
found, equal shares and shares by size. Their weights become known in four rounds:

1. The corpora are prepared, which tells their sizes, and so how much of each a run may read.
2. The first trial has equal shares, and tunes the grid for the smallest model's shortest horizon.
3. The other trials train designed mixes with its winner. In a decay, they all share its trunk.
4. `sweep/mixing_law.py` proposes the best mix, which is then trained like any other.

Sizes and proposals are noted in the store, so that a later plan comes to the same mixes anywhere.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trunkline.base.errors import InputError
from trunkline.inputs.known import key_of
from trunkline.spec.base import digest
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.recipes import Corpus, Dataset
from trunkline.store.prepared import PreparedMeta, prepared_meta
from trunkline.studies.horizon.lines import PretrainLine, stand_in
from trunkline.studies.horizon.recipes import Reading
from trunkline.studies.horizon.seam import Planner, Searched
from trunkline.studies.horizon.spec import SPARE_RUNS, SearchedMix, whole_weights
from trunkline.sweep.lines import Candidate
from trunkline.sweep.measure import Measure, one_measure

# Shares are whole numbers of so many parts.
PARTS = 1000
# Up to four passes over a text are about as good as new text (arXiv:2305.16264).
USUAL_PASSES = 4
# The number of keys on which `data/shuffle.py` sorts a corpus.
KEYS = 2**64

Weights = dict[str, int]


def _whole_size(job: DataJob, meta: PreparedMeta) -> int:
    """Estimate the training tokens of a corpus from its first shard, however many are prepared."""
    corpus, seen, most = job.recipe.corpus, 0, job.recipe.max_tokens
    if isinstance(corpus, Dataset):
        assert most and job.demand
        return meta["train_tokens"] if meta["train_tokens"] < job.demand.prepare else most
    for shard in meta["shards"]:
        seen += shard["train_tokens"] + shard.get("validation_tokens", 0)
        if shard["train_tokens"]:
            break
    size = shard["train_tokens"]
    if isinstance(corpus, Corpus) and not shard["last"]:
        size = round(seen * KEYS / shard["cursor"]["key"] * (1 - corpus.validation_fraction))
    return min(size, most or size)


def _in_parts(shares: Sequence[float], most: Mapping[str, int]) -> Weights:
    """Round shares to `PARTS`, by the largest remainders, with none beyond its `most`."""
    wanted = dict(zip(most, (round(share * PARTS, 6) for share in shares), strict=True))
    parts = {name: min(most[name], int(value)) for name, value in wanted.items()}
    while sum(parts.values()) < PARTS:
        with_room = (name for name in parts if parts[name] < most[name])
        parts[max(with_room, key=lambda name: wanted[name] - parts[name])] += 1
    return whole_weights(parts)


def _capped(sizes: Sequence[float], most: Mapping[str, int]) -> Weights:
    """Make weights in proportion to `sizes`, as far as no corpus gets more than its `most`."""
    import numpy as np

    from trunkline.sweep.mixing_law import within

    if len(set(sizes)) == 1 and min(most.values()) * len(most) >= PARTS:
        return dict.fromkeys(most, 1)
    shares = within(np.array(sizes, float), np.array([*most.values()]) / PARTS)
    return _in_parts(shares.tolist(), most)


def weighted(line: PretrainLine, weights: Weights) -> PretrainLine:
    """Give a line these weights, in the steps that its search is about."""
    assert line.searched
    if line.searched.in_the_decay:
        return replace(line, decay_weights=weights)
    return replace(line, weights=weights)


@dataclass
class MixSearch:
    """One entry's search. `lines` has all that wait for it, and `small` the one that it tries."""

    planner: Planner
    entry: SearchedMix
    lines: list[PretrainLine]
    small: PretrainLine
    # What it has found, as JSON for the tables, once its trials are in.
    found: dict[str, Any] | None = None
    _weights: Weights | None = None

    @property
    def place(self) -> str:
        key = "decay_search" if self.entry.in_the_decay else "search"
        return self.planner.context.place(
            self.small.setup.keys_of(f"mixes.{self.entry.entry}.{key}")
        )

    @property
    def corpora(self) -> list[str]:
        return list(self.small.setup.study.named_corpora)

    def check(self) -> None:
        count, measure = len(self.corpora), self.planner.measure
        if not measure:
            raise InputError(
                f'{self.place}: say under "choose_by" which evaluations the mix is for'
            )
        if count < 2:
            raise InputError(f'{self.place}: a mix needs two "corpora" or more')
        if self.entry.keys.runs < count + SPARE_RUNS:
            raise InputError(
                f"{self.place}.runs: {count} corpora need {count + SPARE_RUNS} or more"
            )
        for name, source in self.small.setup.study.named_corpora.items():
            if source.hub and not source.max_tokens:
                raise InputError(
                    f'{self.place}: shares by size need the size of "{name}", which is streamed. '
                    'Give it "max_tokens".'
                )

    @functools.cached_property
    def trials(self) -> list[PretrainLine]:
        """The lines of its trials, with weights and settings that stand in for their own."""
        small, found = self.small, []
        for number in range(self.entry.keys.runs):
            weights = stand_in(self.corpora, len(self.planner.lines) + number)
            trial = replace(
                weighted(small, weights),
                names=small.names | {"mix": f"{self.entry.entry} trial {number + 1}"},
                searched=self.entry._replace(role=number),
                horizons=small.horizons[:1],
                group=repr((small.setup.name, self.entry.entry, number > 0)),
                waits_for=(),
                is_trial=True,
                is_given=number > 0,
            )
            found.append(trial)
        return found

    def jobs(self) -> Iterator[DataJob]:
        for line in self.lines:
            yield from self.planner.corpora_of(line).all_jobs(line).values()

    def _size(self, job: DataJob) -> list[int] | None:
        """Find a corpus's size, and its tokens up to all that a run could read of it."""
        assert job.demand
        context, most = self.planner.context, job.demand.prepare

        def find() -> list[int] | None:
            meta = prepared_meta(context.store, job.identity)
            if not (meta and job.satisfied_by(meta)):
                return None
            return [_whole_size(job, meta), min(most, meta["train_tokens"])]

        return context.known.lasting(key_of("size", job.identity, most), find)

    @functools.cached_property
    def sizes(self) -> dict[str, list[int]] | None:
        """What `_size` gives for each corpus by its identity, or None until all are prepared."""
        jobs = {job.identity: job for job in self.jobs()}
        found = {identity: self._size(job) for identity, job in jobs.items()}
        return {key: size for key, size in found.items() if size} if all(found.values()) else None

    def _most(self, lines: Sequence[PretrainLine], horizon: float | None = None) -> Weights:
        """Find the most parts of each corpus that keep these lines' runs within its passes."""
        assert self.sizes
        sources, most = self.small.setup.study.named_corpora, dict.fromkeys(self.corpora, PARTS)
        for line in lines:
            corpora = self.planner.corpora_of(line)
            jobs = corpora.all_jobs(line)
            readings: list[Reading] = corpora.readings[line.name]
            for each in (r for r in readings if horizon in (None, r.horizon) and r.searched):
                usual = USUAL_PASSES if sources[each.corpus].allow_repeats else 1
                samples = (self.sizes[jobs[each.corpus].identity][1] - 1) // each.context
                room = int((self.entry.keys.max_passes or usual) * samples) - each.samples
                most[each.corpus] = max(0, min(most[each.corpus], room * PARTS // each.searched))
        filled = sum(most.values()) / PARTS
        if filled < 1:
            raise InputError(
                f"{self.place}: within their passes, the corpora fill only {filled:.1%} of the "
                'longest run. Add text, shorten the horizon, or raise "max_passes".'
            )
        return most

    @functools.cached_property
    def most(self) -> Weights:
        return self._most(self.lines)

    @functools.cached_property
    def _designs(self) -> list[Weights]:
        """The trials' weights. A longer horizon does not change them, so it trains none again."""
        import numpy as np

        from trunkline.sweep.mixing_law import designed_shares

        # A study whose longest run cannot be filled is refused before any trial is trained.
        most = self.most and self._most([self.small], self.small.horizons[0])
        shares = designed_shares(self.entry.keys.runs, np.array([*most.values()]) / PARTS)
        return [_capped([1] * len(most), most), *(_in_parts(s.tolist(), most) for s in shares[1:])]

    def _shares(self, weights: Weights) -> list[float]:
        return [weights.get(name, 0) / sum(weights.values()) for name in self.corpora]

    def _proposal(self, shares: list[list[float]], losses: list[list[float]]) -> dict[str, Any]:
        import numpy as np

        from trunkline.sweep.mixing_law import best_shares, fit_law, mean_loss

        laws = [fit_law(np.array(shares), column) for column in np.array(losses).T]
        best = best_shares(laws, np.array([*self.most.values()]) / PARTS)
        weights = _in_parts(best.tolist(), self.most)
        predicted = float(mean_loss(laws, np.array(self._shares(weights))))
        return {"weights": [weights.get(name, 0) for name in self.corpora], "predicted": predicted}

    def _best(self, tried: Sequence[Searched]) -> Weights | None:
        """Propose the best weights from the trials, unless too few have given scores."""
        planner, measure = self.planner, self.planner.measure
        assert measure
        parts = [measure._replace(mean_of=[part]) for part in measure.parts]
        trials, shares, losses = [], [], []
        for line, search in (pair for pair in tried if pair[0].is_given or pair[1].winners):
            (horizon,), (seed,) = search.horizons, search.seeds
            recipe = planner.recipe(
                line, Candidate(search.winners.get(horizon, line.configs[0]), seed, horizon)
            )
            own = self._shares(
                (line.decay_weights or {}) if self.entry.in_the_decay else line.weights
            )
            trials.append({"identity": recipe.identity, "shares": own})
            values = [planner.stored_value(recipe, part) for part in parts]
            scores = [value for value in values if value is not None and math.isfinite(value)]
            if len(scores) == len(parts):
                shares.append(own)
                losses.append(scores)
        self.found = {"mix": self.entry.entry, "names": self.small.names, "corpora": self.corpora}
        self.found["chosen"] = len(parts)
        self.found |= {"horizon": self.small.horizons[0], "trials": trials, "shares": None}
        self.found |= {
            "in_the_decay": self.entry.in_the_decay,
            "most": [n / PARTS for n in self.most.values()],
        }
        if len(shares) < len(self.corpora) + SPARE_RUNS:
            return None
        key = key_of("mix", digest([shares, losses, [*self.most.values()]]))
        proposal = planner.context.known.lasting(key, lambda: self._proposal(shares, losses))
        weights = whole_weights(dict(zip(self.corpora, proposal["weights"], strict=True)))
        self.found |= {"shares": self._shares(weights), "predicted": proposal["predicted"]}
        return weights

    def resolved(
        self, line: PretrainLine, done: Sequence[Searched], is_pretended: bool
    ) -> tuple[PretrainLine, bool] | None:
        """Give a line its weights, and say whether those are known. None drops the line."""
        assert line.searched
        role, names = line.searched.role, {trial.name for trial in self.trials}
        tried = [pair for pair in done if pair[0].name in names]
        is_known = self.sizes is not None
        if role == "found" or (isinstance(role, int) and role > 0):
            awaited = tried if role == "found" else tried[:1]
            is_known = is_known and all(search.decided for _, search in awaited)
        if isinstance(role, int) and role > 0:
            first, search = tried[0]
            if search.decided and not search.winners:
                return None
            config = next(iter(search.winners.values()), first.configs[0])
            line = line.only(dict(zip(first.axes, config, strict=True)))
        if not (is_known and self.sizes) or (is_pretended and role == "found" and not self.found):
            return line, is_pretended
        if role == "found":
            weights = self._weights = self._weights if self.found else self._best(tried)
        elif isinstance(role, int):
            weights = self._designs[role]
        else:
            jobs = self.planner.corpora_of(self.small).all_jobs(self.small).values()
            sizes = [self.sizes[job.identity][0] if role == "by size" else 1 for job in jobs]
            weights = _capped(sizes, self.most)
        return (weighted(line, weights), True) if weights else None


def mix_searches(planner: Planner) -> dict[tuple[str, str], MixSearch]:
    """Make a sweep's searches, by the names of their set-up and of their entry of `mixes`."""
    lines: dict[tuple[str, str], list[PretrainLine]] = {}
    for line in planner.lines:
        if line.searched:
            lines.setdefault((line.setup.name, line.searched.entry), []).append(line)
    searches = {}
    for key, own in lines.items():
        tuned = [n for n in own if n.searched and n.searched.role == "found" and not n.is_forecast]
        small = min(tuned, key=lambda line: planner.size(line, line.configs[0]))
        assert small.searched
        searches[key] = MixSearch(planner, small.searched, own, small)
        searches[key].check()
    return searches


def shown_measures(planner: Planner, several_tokenizers: bool) -> list[Measure]:
    """List what a search's trials are shown on: the parts of `choose_by`, and other evaluations."""
    assert planner.measure and planner.scorer
    chosen, evaluations = planner.measure, planner.scorer.evaluations
    measures = [chosen._replace(evaluation=n, metric=m, mean_of=()) for n, m in chosen.parts]
    for name in (name for name in evaluations if name not in {n for n, _ in chosen.parts}):
        # One that has no usual metric, or no direction, is left out.
        with contextlib.suppress(InputError):
            if not evaluations[name].spec.function:
                measures.append(one_measure(name, several_tokenizers, evaluations, ""))
    return measures
