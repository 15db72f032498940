"""All that a sweep could run: the recipe, the job and the stored loss of any of its candidates."""

import math
from collections.abc import Hashable, Sequence

from trunkline.plan.context import Context
from trunkline.plan.section import Run, Unpaid
from trunkline.spec.functions import OPTION
from trunkline.spec.jobs import Allowance, DataJob, PretrainJob
from trunkline.spec.recipes import PretrainRecipe
from trunkline.spec.settings import in_order
from trunkline.store.store import Store
from trunkline.studies.horizon.lines import Candidate, Config, Line
from trunkline.studies.horizon.recipes import trunk_recipe
from trunkline.studies.horizon.search.policies import prune
from trunkline.studies.horizon.search.state import PendingRuns, Search
from trunkline.studies.horizon.spec import HorizonStudy
from trunkline.studies.horizon.user_code import UserCode


def stored_loss(store: Store, identity: str) -> float | None:
    """A run's validation loss: NaN if it diverged, and None if it has not run."""
    if not store.has(identity):
        return None
    loss = store.read(identity).result["loss"]
    return math.nan if loss is None else loss


def _columns(lines: list[Line]) -> list[str]:
    """The settings that the table shows: all that are tuned, and a user's functions and options."""
    names: set[str] = set()
    for line in lines:
        names.update(line.axes)
        for name, value in line.fixed.items():
            if name.startswith(OPTION) or ":" in str(value):
                names.add(name)
    return in_order(names)


def _label(line: Line, candidate: Candidate) -> str:
    words = [*line.names.values(), f"horizon={candidate.horizon:g}"]
    for name, value in zip(line.axes, candidate.config, strict=True):
        words.append(f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}")
    return " ".join([*words, f"seed={candidate.seed}"])


class Sweep:
    """A sweep's lines, with the data and the user's code that they train on."""

    def __init__(
        self, context: Context, study: HorizonStudy, lines: list[Line], data: DataJob
    ) -> None:
        self.context, self.study, self.lines, self.data = context, study, lines, data
        self.code = context.once("horizon.code", lambda: UserCode(context, study))
        self.columns = _columns(lines)
        self._trunks: dict[Hashable, PretrainRecipe] = {}
        self._losses: dict[Hashable, float | None] = {}
        self._check_options()

    def _check_options(self) -> None:
        options = {name.removeprefix(OPTION) for name in self.columns if name.startswith(OPTION)}
        if not options:
            return
        taken: set[str] = set()
        for line in self.lines:
            for config in line.configs:
                for function in self.trunk_recipe(line, config).functions.values():
                    taken.update(function.arguments)
        self.code.check_options(options, taken)

    def trunk_recipe(self, line: Line, config: Config) -> PretrainRecipe:
        """A configuration's recipe, with zero for its seed and its horizon."""
        key = (*line.names.values(), *line.axes, *config)
        if key not in self._trunks:
            device = self.context.study.device
            self._trunks[key] = trunk_recipe(self.code, line, config, self.data.recipe, device)
        return self._trunks[key]

    def recipe(self, line: Line, candidate: Candidate) -> PretrainRecipe:
        trunk = self.trunk_recipe(line, candidate.config)
        return trunk.model_copy(update={"seed": candidate.seed, "horizon": candidate.horizon})

    def outcome(self, line: Line, candidate: Candidate) -> float | None:
        """A candidate's `stored_loss`, which is read once."""
        key = (*line.names.values(), *line.axes, candidate)
        if key not in self._losses:
            identity = self.recipe(line, candidate).identity
            self._losses[key] = stored_loss(self.context.store, identity)
        return self._losses[key]

    def search(self, line: Line, chosen: Sequence[Candidate] | None = None) -> Search:
        """A line's search, as far as the store's results take it, within what a budget chose."""
        # The lowest seed goes first, so the order in which they are written changes nothing.
        seeds = sorted(self.study.seeds)
        search = Search(
            list(line.axes), line.configs, seeds, line.horizons, lambda run: self.outcome(line, run)
        )
        if chosen is not None:
            configs = {run.config for run in chosen}
            search.configs = [config for config in line.configs if config in configs]
            search.seeds = sorted({run.seed for run in chosen})
            search.horizons = sorted({run.horizon for run in chosen})
        return self._prune(line, search, chosen)

    def waiting_search(self, line: Line) -> Search:
        """The search of a line that cannot start yet. It only bounds what the line will ask for."""
        seeds = sorted(self.study.seeds)
        search = Search(list(line.axes), line.configs, seeds, line.horizons, lambda _: None)
        self._prune(line, search, None)
        search.pending += [PendingRuns(run.horizon, 1, None) for run in search.asked]
        search.asked = {}
        search.decided = False
        return search

    def _prune(self, line: Line, search: Search, chosen: Sequence[Candidate] | None) -> Search:
        followed = {other.start_from for other in self.lines if other.start_from}
        need_winners = line.names.get("model") in followed
        winner_seeds = sorted(self.study.winner_seeds or ())
        return prune(search, self.study.prune, winner_seeds, need_winners, chosen)

    def job(
        self, line: Line, candidate: Candidate, allowance: Allowance | None = None
    ) -> PretrainJob:
        options, recipe = self.context.study, self.recipe(line, candidate)
        functions = tuple(function.name for function in recipe.functions.values())
        return PretrainJob(
            store=self.context.store.root,
            label=_label(line, candidate),
            place=line.place,
            recipe=recipe,
            snapshot=self.code.snapshot(functions),
            token_files=self.data.token_files,
            threads=self.study.threads,
            hardware=options.hardware_label,
            checkpoint_seconds=options.checkpoint_seconds,
            keep=options.keep,
            ends_chain=False,
            allowance=allowance,
        )

    def estimate_pending(
        self, line: Line, pending: PendingRuns, allowance: Allowance | None = None
    ) -> Unpaid:
        """An upper bound on the cost of runs that pruning has not chosen yet.

        Each is priced as the line's costliest configuration.
        """

        def tokens(config: Config) -> tuple[int, int]:
            """The tokens to train, and those from scratch."""
            recipe = self.recipe(line, Candidate(config, 0, pending.horizon))
            if not pending.continuing:
                return recipe.tokens, recipe.tokens
            before = self.recipe(line, Candidate(config, 0, pending.continuing))
            return recipe.tokens - before.rates.fork * before.batch_tokens, recipe.tokens

        costliest = max(line.configs, key=tokens)
        to_train, from_scratch = tokens(costliest)
        stand_in = Run(
            identity="",
            job=self.job(line, Candidate(costliest, 0, pending.horizon), allowance),
            cached=False,
            data=(self.data.identity,),
            tokens_from_scratch=from_scratch,
            tokens_to_train=to_train,
        )
        return Unpaid(stand_in, pending.runs)
