"""A sweep's data: a job for each corpus with each tokenizer, and each line's mix of those.

`Corpora` works out how much each line's runs may read of each corpus, and plans one job that
prepares enough for the longest of them. It also settles which corpus a tokenizer learns from, and
warns of a corpus that may be too small.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from trunkline.base.errors import InputError
from trunkline.data.supply import check_supply
from trunkline.inputs.known import key_of
from trunkline.plan.data import StreamKeys, continued_stream_job, stream_job
from trunkline.spec.base import unknown_name
from trunkline.spec.data_jobs import DataJob, Demand, samples_to_prepare
from trunkline.spec.files import TokenFile
from trunkline.spec.recipes import DataRecipe, HubSource, Mix, MixPart, mix_of
from trunkline.store.prepared import prepared_meta
from trunkline.studies.horizon.lines import PretrainLine
from trunkline.studies.horizon.recipes import LineData, Reading, check_line
from trunkline.studies.horizon.user_code import UserCode

# The names of a tokenizer and of a corpus.
Stream = tuple[str, str]


def _demand(readings: Sequence[Reading], repeats: bool) -> Demand:
    """Find what these readings need of their corpus. With none, only a tokenizer reads it."""
    most = max(((each.samples * each.context, each.horizon) for each in readings), default=(0, 0))
    tokens, horizon = most
    groups = (samples_to_prepare(each.samples + each.searched) * each.context for each in readings)
    # The last target lies one token past the last input.
    prepare = max(groups, default=0) + 1
    return Demand(horizon=horizon, tokens=tokens, prepare=prepare, repeats=repeats)


def by_identity(jobs: Iterable[DataJob]) -> dict[str, DataJob]:
    """Keep one job for each corpus. Two names can stand for one, and the larger demand counts."""
    found: dict[str, DataJob] = {}
    for job in jobs:
        known = found.setdefault(job.identity, job)
        assert job.demand and known.demand
        larger = job if job.demand.tokens > known.demand.tokens else known
        assert larger.demand
        prepare = max(job.demand.prepare, known.demand.prepare)
        demand = larger.demand.model_copy(update={"prepare": prepare})
        found[job.identity] = larger.model_copy(update={"demand": demand})
    return found


class Corpora:
    """The corpora that a sweep's lines read. Making it checks every line."""

    def __init__(self, code: UserCode, lines: Sequence[PretrainLine]) -> None:
        self.context, self.study, self.keys_of = code.context, code.study, code.setup.keys_of
        self._readings: dict[Stream, list[Reading]] = defaultdict(list)
        # The tokenizer of each model that a line continues, by that model's name.
        self._brought = {line.tokenizer: line.start.tokenizer for line in lines if line.start}
        # By the name of each line.
        self.readings = {line.name: check_line(code, line) for line in lines}
        for line in lines:
            for reading in self.readings[line.name]:
                self._readings[line.tokenizer, reading.corpus].append(reading)
        self._jobs = {stream: self._job(*stream) for stream in list(self._readings)}
        self._identities = {stream: job.identity for stream, job in self._jobs.items()}
        self.jobs = by_identity(self._jobs.values())
        # Once a corpus is prepared, its tokens have been counted.
        unprepared = (
            job
            for key, job in self.jobs.items()
            if not job.satisfied_by(prepared_meta(self.context.store, key))
        )
        self.warnings = list(filter(None, map(check_supply, unprepared)))

    def _tokenizer_keys(self, tokenizer: str) -> str:
        return self.keys_of(f"tokenizers.{tokenizer}" if tokenizer else "tokenizer")

    def _learns_from(self, tokenizer: str, corpus: str) -> str:
        """Name the corpus from which this corpus's tokenizer is learnt."""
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
        keys = self.keys_of("data" if study.data else f"corpora.{corpus}")
        label = "horizon" if study.data else corpus
        if tokenizer:
            label += f" with {tokenizer}"
        demand = _demand(self._readings.get((tokenizer, corpus), []), source.allow_repeats)
        if tokenizer in self._brought and not source.tokens:
            brought = self._brought[tokenizer]
            return continued_stream_job(
                self.context, StreamKeys(keys, "", label), source, brought, demand
            )
        tokenizer = "" if tokenizer in self._brought else tokenizer
        tokenizer_corpus = self._learns_from(tokenizer, corpus)
        return stream_job(
            self.context,
            StreamKeys(keys, self._tokenizer_keys(tokenizer), label),
            source,
            study.named_tokenizers[tokenizer],
            demand,
            self._job(tokenizer, tokenizer_corpus) if tokenizer_corpus != corpus else None,
        )

    def _mix(self, line: PretrainLine, weights: Mapping[str, int]) -> DataRecipe | Mix:
        parts = []
        named: dict[str, str] = {}
        for corpus, weight in weights.items():
            job = self._jobs[line.tokenizer, corpus]
            twin = named.setdefault(self._identities[line.tokenizer, corpus], corpus)
            if twin != corpus:
                place = self.context.place(self.keys_of(f"mixes.{line.parts['mix']}"))
                raise InputError(f'{place}: "{twin}" and "{corpus}" are the same text. Keep one.')
            parts.append(MixPart(data=job.recipe, weight=weight))
        return mix_of(parts)

    def of(self, line: PretrainLine) -> LineData:
        """Make the recipes of a line's data: its mix, and that of its decay if that differs."""
        mix = self._mix(line, line.weights)
        decay_mix = self._mix(line, line.decay_weights) if line.decay_weights else None
        return LineData(mix, None if decay_mix == mix else decay_mix, self._shares_a_file(line))

    def _shares_a_file(self, line: PretrainLine) -> bool:
        jobs = [self.jobs[identity] for identity in self.read_by(line)]

        def find() -> bool:
            digests = Counter(each for job in jobs for each in {f.sha256 for f in job.files})
            return max(digests.values(), default=1) > 1

        key = key_of("share a file", *sorted(job.identity for job in jobs))
        return len(jobs) > 1 and self.context.known.lasting(key, find)

    def identities(self, line: PretrainLine) -> dict[str, str]:
        """Give the identity of each corpus that a line reads, by its name."""
        names = {**line.weights, **(line.decay_weights or {})}
        return {name: self._identities[line.tokenizer, name] for name in names}

    def all_jobs(self, line: PretrainLine) -> dict[str, DataJob]:
        """Give the job of every corpus, by its name, for a line whose mix is searched."""
        names = self.study.named_corpora
        return {name: self.jobs[self._identities[line.tokenizer, name]] for name in names}

    def read_by(self, line: PretrainLine) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.identities(line).values()))

    def token_files(self, line: PretrainLine) -> dict[str, dict[str, list[TokenFile]]]:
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
        """Pin the tokenizer that the study names for its token files, if it names one."""
        chosen = self.study.tokenizer
        sizes = [job.vocab_size or 0 for job in self.jobs.values() if job.token_files]
        if not (chosen.hub and sizes):
            return None
        place = self.context.place(self.keys_of("tokenizer"))
        if chosen.vocab_size > min(sizes):
            raise InputError(
                f"{place}: it has {chosen.vocab_size:,} tokens and the token files a vocabulary of "
                f"{min(sizes):,}, so it cannot be the tokenizer that made those"
            )
        return self.context.pins.pin(chosen.hub, chosen.revision, place)
