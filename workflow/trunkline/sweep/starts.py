"""Where a sweep's runs start, if that is another stage: its lines, its seeds and its baseline.

Each line of the earlier stage goes on as a line, and seed s continues the run with seed s. So a gap
at the end has the noise of every stage before it. Whatever model a run starts from is scored too.
"""

from dataclasses import replace
from typing import Any, TypeVar

from trunkline.base.errors import InputError
from trunkline.plan.context import Context
from trunkline.plan.scoring import Scorer
from trunkline.plan.section import Section, WinningLine
from trunkline.spec.load import validate
from trunkline.spec.recipes import Pretrained, Recipe, RunRecipe, RunSource
from trunkline.spec.sources import WinnerName
from trunkline.sweep.keys import Entry, SweepKeys

PARENT = "parent_line"
KeysT = TypeVar("KeysT", bound=SweepKeys)


class Starts:
    """The winners of other stages that one section names."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._found: dict[str, list[WinningLine]] = {}
        # The sections that they come from, and those of the lines whose seeds go on.
        self.sections: dict[str, None] = {}
        self._carried: list[WinningLine] = []
        # The recipe of each run of those lines, by its identity.
        self.runs: dict[str, Recipe] = {}

    @property
    def are_known(self) -> bool:
        return all(line.is_known for lines in self._found.values() for line in lines)

    def lines(self, name: WinnerName, place: str) -> list[WinningLine]:
        if name.words not in self._found:
            part, section = self.context.stage(name.stage or "horizon", place)
            assert section.winners
            lines = section.winners(name, place)
            if not name.stage:
                lines = [replace(line, runs=dict([min(line.runs.items())])) for line in lines]
            for line in lines:
                for run in line.runs.values():
                    self.context.models.add_run(RunSource(run=run.identity), line.handover.config)
            self._found[name.words], self.sections[part] = lines, None
            for line in lines if name.stage else ():
                self._carried.append(line)
                self.runs |= {run.identity: run for run in line.runs.values()}
        return self._found[name.words]

    def of_entry(self, name: WinnerName, entry: Entry, place: str) -> WinningLine:
        lines = self.lines(name, place)
        found = [line for line in lines if line.name in ("", entry.names.get(PARENT))]
        if len(found) != 1:
            raise InputError(
                f"{place}: this leaves {len(lines)} lines, which a grid cannot hold. Narrow it "
                'with "winner", or give it outside the grid.'
            )
        return found[0]

    def multiplied(self, entries: list[Entry]) -> list[Entry]:
        """Make an entry for each line of the stage that an entry starts from."""
        found = []
        for entry in entries:
            model, names = entry.content.get("model"), [""]
            is_tuned = any(key.partition(".")[0] == "model" for grid in entry.grids for key in grid)
            if isinstance(model, dict) and model.get("stage") and not is_tuned:
                keys = f"{entry.keys if 'model.stage' in entry.own else entry.section}.model"
                own = {k: v for k, v in model.items() if k in WinnerName.model_fields}
                name = validate(WinnerName, own, self.context.origin, keys)
                names = [line.name for line in self.lines(name, self.context.place(keys))]
            found += [replace(entry, names=entry.names | {PARENT: each}) for each in names]
        return found if any(entry.names[PARENT] for entry in found) else entries

    def carried_on(self, study: KeysT, picks_winners: bool) -> KeysT:
        """Give a section the earlier stages' seeds and baseline, where it has none of its own."""
        changes: dict[str, Any] = {}
        baselines = {line.name for line in self._carried if line.is_baseline and line.name}
        if len(baselines) == 1 and not (
            study.baseline or study.lines or getattr(study, "optimizers", None)
        ):
            changes["baseline"] = baselines.pop()
        named = (getattr(study, key) for key in {"seed", "seeds"} & study.model_fields_set)
        if self._carried and all(value is None for value in named):
            seeds = {seed for line in self._carried for seed in line.runs}
            # A seed whose run has diverged in one line has nothing to continue there.
            seeds = {s for s in seeds if all(s in line.runs for line in self._carried)} or seeds
            fresh = {seed for line in self._carried for seed in line.fresh_seeds} & seeds
            if study.winner_seeds:
                # A rule takes the seeds after the last, which are the earlier stage's fresh ones.
                seeds -= fresh if study.until_decided else set(study.fresh_seeds)
            elif picks_winners and fresh and seeds - fresh:
                seeds, changes["winner_seeds"] = seeds - fresh, sorted(fresh)
            changes |= {"seeds": sorted(seeds)} if seeds else {}
        return study.model_copy(update=changes)

    def with_their_scores(self, section: Section, scorer: Scorer, place: str) -> Section:
        """Score each model that a run starts from, and refuse a start whose weights are gone."""
        store, runs, refusal = self.context.store, [], section.refusal
        # The evaluations of each base model by its identity, and that identity by each run's.
        scores: dict[str, dict[str, str]] = {}
        bases: dict[str, str] = {}
        called = {identity: row.get("base", "") for identity, row in section.rows}
        for run in section.runs:
            recipe = run.job.recipe
            assert isinstance(recipe, RunRecipe)
            parent = next((self.runs.get(key) for key in recipe.made_from), None)
            if run.scoring.identities and parent:
                # Its own stage scores it.
                bases[run.identity] = key = parent.identity
                scored = (scorer.scored(name, key, parent) for name in scorer.evaluations)
                scores[key] = scores.get(key) or {s.name: s.recipe.identity for s in scored}
            elif run.scoring.identities and isinstance(recipe.start, Pretrained | RunSource):
                bases[run.identity] = key = recipe.base_identity
                if key not in scores:
                    name = getattr(run.job, "base", None) or called[run.identity]
                    run = scorer.with_base(run, key, name)
                    scores |= run.scoring.base_scores
            runs.append(run)
            for key in recipe.made_from if self.are_known and not run.cached else ():
                if not (refusal or store.weights_path(key).is_dir()):
                    remedy = f"Run `trunkline forget {key[:12]}`."
                    refusal = f"{place}.model: the weights of {key[:12]} are gone. {remedy}"
        rows = []
        for identity, names in section.rows:
            if identity in bases:
                base = {"identity": bases[identity], "evaluations": scores[bases[identity]]}
                names = names | {"scored_base": base}
            rows.append((identity, names))
        notes = {line.handover.note for lines in self._found.values() for line in lines}
        warnings = [*section.warnings, *(f"{place}.model: {note}" for note in notes if note)]
        return replace(section, runs=runs, rows=rows, refusal=refusal, warnings=warnings)
