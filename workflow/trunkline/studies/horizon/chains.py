"""The runs of one trunk, in the order in which they leave it, with what each has left to train."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from trunkline.plan.section import Run
from trunkline.spec.jobs import PretrainJob
from trunkline.store.query import trunk_divergence
from trunkline.store.states import Trunks, last_forks, saved_states


def _job(run: Run) -> PretrainJob:
    assert isinstance(run.job, PretrainJob)
    return run.job


def _leaving(run: Run) -> tuple[int, int]:
    rates = _job(run).recipe.rates
    return rates.fork, rates.steps


def chained(trunks: Trunks, runs: Iterable[Run], decided: bool) -> Iterator[Run]:
    """A trunk's runs by their forks. Each that is missing continues from the one before it."""
    store, ordered = trunks.store, sorted(runs, key=_leaving)
    missing = [run.identity for run in ordered if not run.cached]
    trunk_steps = (
        [state.step for state in trunks.states(_job(ordered[0]).recipe)] if missing else []
    )
    # The latest of all needs no protection.
    kept_forks = last_forks(_job(run).recipe for run in ordered)[:-1]
    parent: str | None = None
    before: str | None = None
    has_diverged = False
    for run in ordered:
        job = _job(run)
        recipe, rates = job.recipe, job.recipe.rates
        shorter, before = before, run.identity
        if run.cached:
            yield replace(run, tokens_from_scratch=recipe.tokens)
            continue
        if shorter not in missing:
            has_diverged = trunk_divergence(store, shorter) is not None
        usable = [step for step in trunk_steps if step <= rates.fork]
        usable += [state.step for state in saved_states(store, run.identity)]
        steps = 0 if has_diverged else rates.steps - max(usable, default=0)
        ends_chain = decided and run.identity == missing[-1]
        place = {"ends_chain": ends_chain, "shorter": shorter, "kept_forks": kept_forks}
        yield replace(
            run,
            job=job.model_copy(update=place),
            parent=parent,
            tokens_from_scratch=recipe.tokens,
            tokens_to_train=steps * recipe.batch_tokens,
        )
        if rates.fork:
            parent = run.identity
            trunk_steps.append(rates.fork)
