"""A sweep's data: a job for each corpus with each tokenizer, and each line's mix of those."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from trunkline.base.errors import InputError
from trunkline.data.supply import check_supply
from trunkline.plan.data import StreamKeys, stream_job
from trunkline.spec.base import unknown_name
from trunkline.spec.files import TokenFile
from trunkline.spec.jobs import DataJob, Demand, samples_to_prepare
from trunkline.spec.recipes import DataRecipe, HubSource, Mix, MixPart, mix_of
from trunkline.store.prepared import prepared_meta
from trunkline.studies.horizon.lines import Line
from trunkline.studies.horizon.recipes import LineData, Reading, check_line
from trunkline.studies.horizon.user_code import UserCode

# The names of a tokenizer and of a corpus.
Stream = tuple[str, str]


def _demand(readings: Sequence[Reading], repeats: bool) -> Demand:
    """What these readings need of their corpus. With none, only a tokenizer learns from it."""
    most = max(((each.samples * each.context, each.horizon) for each in readings), default=(0, 0))
    tokens, horizon = most
    groups = (samples_to_prepare(each.samples) * each.context for each in readings)
    # The last target lies one token past the last input.
    prepare = max(groups, default=0) + 1
    return Demand(horizon=horizon, tokens=tokens, prepare=prepare, repeats=repeats)


class Corpora:
    """The corpora that a sweep's lines read. Making it checks every line."""

    def __init__(self, code: UserCode, lines: Sequence[Line]) -> None:
        self.context, self.study = code.context, code.study
        self._readings: dict[Stream, list[Reading]] = defaultdict(list)
        for line in lines:
            for reading in check_line(code, line):
                self._readings[line.tokenizer, reading.corpus].append(reading)
        self._jobs = {stream: self._job(*stream) for stream in list(self._readings)}
        self._identities = {stream: job.identity for stream, job in self._jobs.items()}
        # By identity. Two names can stand for one corpus, and then the larger demand counts.
        self.jobs: dict[str, DataJob] = {}
        for job in self._jobs.values():
            known = self.jobs.setdefault(job.identity, job)
            assert job.demand and known.demand
            if job.demand.tokens > known.demand.tokens:
                self.jobs[job.identity] = job
        # Once a corpus is prepared, its tokens have been counted.
        unprepared = (
            job
            for key, job in self.jobs.items()
            if not job.satisfied_by(prepared_meta(self.context.store, key))
        )
        self.warnings = list(filter(None, map(check_supply, unprepared)))

    def _tokenizer_keys(self, tokenizer: str) -> str:
        return f"horizon.tokenizers.{tokenizer}" if tokenizer else "horizon.tokenizer"

    def _learns_from(self, tokenizer: str, corpus: str) -> str:
        """The corpus from which the tokenizer of this one is made."""
        chosen, corpora = self.study.named_tokenizers[tokenizer], self.study.named_corpora
        place = self.context.place(self._tokenizer_keys(tokenizer))
        if chosen.corpus and chosen.corpus not in corpora:
            raise InputError(f"{place}.corpus: {unknown_name('corpus', chosen.corpus, corpora)}")
        if not chosen.learns or corpora[corpus].tokens:
            return corpus
        if not chosen.corpus and len(corpora) > 1:
            raise InputError(
                f"{place}: among several corpora, name the one that it learns from, "
                f'as in "corpus: {next(iter(corpora))}"'
            )
        if chosen.corpus and corpora[chosen.corpus].tokens:
            raise InputError(f'{place}.corpus: "{chosen.corpus}" has tokens, and no text to learn')
        return chosen.corpus or corpus

    def _job(self, tokenizer: str, corpus: str) -> DataJob:
        study, source = self.study, self.study.named_corpora[corpus]
        keys = "horizon.data" if study.data else f"horizon.corpora.{corpus}"
        label = "horizon" if study.data else corpus
        if tokenizer:
            label += f" with {tokenizer}"
        teacher = self._learns_from(tokenizer, corpus)
        return stream_job(
            self.context,
            StreamKeys(keys, self._tokenizer_keys(tokenizer), label),
            source,
            study.named_tokenizers[tokenizer],
            _demand(self._readings.get((tokenizer, corpus), []), source.allow_repeats),
            self._job(tokenizer, teacher) if teacher != corpus else None,
        )

    def _mix(self, line: Line, weights: Mapping[str, int]) -> DataRecipe | Mix:
        parts = []
        named: dict[str, str] = {}
        for corpus, weight in weights.items():
            job = self._jobs[line.tokenizer, corpus]
            twin = named.setdefault(self._identities[line.tokenizer, corpus], corpus)
            if twin != corpus:
                place = self.context.place(f"horizon.mixes.{line.names['mix']}")
                raise InputError(f'{place}: "{twin}" and "{corpus}" are the same text. Keep one.')
            parts.append(MixPart(data=job.recipe, weight=weight))
        return mix_of(parts)

    def of(self, line: Line) -> LineData:
        mix = self._mix(line, line.weights)
        decay_mix = self._mix(line, line.decay_weights) if line.decay_weights else None
        return LineData(mix, None if decay_mix == mix else decay_mix)

    def identities(self, line: Line) -> dict[str, str]:
        """The identity of each corpus that a line reads, by its name."""
        names = {**line.weights, **(line.decay_weights or {})}
        return {name: self._identities[line.tokenizer, name] for name in names}

    def read_by(self, line: Line) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.identities(line).values()))

    def token_files(self, line: Line) -> dict[str, dict[str, list[TokenFile]]]:
        jobs = {identity: self.jobs[identity] for identity in self.read_by(line)}
        return {identity: job.token_files for identity, job in jobs.items() if job.token_files}

    @property
    def named(self) -> dict[str, tuple[str, DataJob]]:
        """Each job with the name of its corpus, by identity."""
        return {key: (corpus, self.jobs[key]) for (_, corpus), key in self._identities.items()}

    @property
    def shortest_context(self) -> int:
        return min(reading.context for readings in self._readings.values() for reading in readings)

    def hub_tokenizer(self) -> HubSource | None:
        """The tokenizer that the study names for its token files, if it names one."""
        chosen = self.study.tokenizer
        sizes = [job.vocab_size or 0 for job in self.jobs.values() if job.token_files]
        if not (chosen.hub and sizes):
            return None
        place = self.context.place("horizon.tokenizer")
        if chosen.vocab_size > min(sizes):
            raise InputError(
                f"{place}: it has {chosen.vocab_size:,} tokens and the token files a vocabulary of "
                f"{min(sizes):,}, so it cannot be the tokenizer that made those"
            )
        return self.context.pins.pin(chosen.hub, chosen.revision, place)
