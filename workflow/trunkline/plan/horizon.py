"""A horizon sweep's recipes, chained trunk by trunk."""

import itertools
import math
from collections.abc import Iterator, Sized

from trunkline.errors import InputError
from trunkline.plan.context import Context
from trunkline.plan.jobs import Demand, PretrainJob
from trunkline.plan.section import Run, Section
from trunkline.spec.parts import Optimizer
from trunkline.spec.recipes import DataRecipe, PretrainRecipe
from trunkline.spec.schedule import WsdSchedule, steps_for
from trunkline.spec.study import HorizonStudy
from trunkline.store.states import saved_states

MOST_RUNS = 100_000


def plan_horizon(context: Context, study: HorizonStudy) -> Section:
    longest = _check_horizons(context, study)
    demand = None if study.data.allow_repeats else longest
    data = context.data_job("horizon", study.data, study.tokenizer, demand)
    runs = [
        run
        for trunk in _trunks(context, study, data.recipe)
        for run in _chain(context, study, trunk)
    ]
    return Section(runs, {data.recipe.identity: data})


def _check_horizons(context: Context, study: HorizonStudy) -> Demand:
    """Refuse horizons that cannot be trained as written, and return the longest."""
    lists: list[Sized] = [study.methods, study.horizons, study.seeds, *study.grid.axes.values()]
    if (count := math.prod(map(len, lists))) > MOST_RUNS:
        raise InputError(
            f"{context.place('horizon')}: the sweep has {count:,} runs, "
            f"and the limit is {MOST_RUNS:,}"
        )
    parameters = study.model.parameters(study.tokenizer.vocab_size)
    batch_tokens = study.batch_size * study.model.context
    steps = {h: steps_for(h, parameters, batch_tokens) for h in sorted(study.horizons)}
    place = context.place("horizon.horizons")
    shortest = min(steps)
    if not steps[shortest]:
        raise InputError(f"{place}: horizon {shortest:g} is less than one batch of tokens")
    for shorter, longer in itertools.pairwise(steps):
        if steps[shorter] == steps[longer]:
            raise InputError(
                f"{place}: {shorter:g} and {longer:g} both come to {steps[longer]} steps. Keep one."
            )
    first = WsdSchedule(steps[shortest], study.schedule.warmup_steps, study.schedule.decay_percent)
    if first.warmup_steps > first.undecayed_steps:
        raise InputError(
            f"{context.place('horizon.schedule.warmup_steps')}: a warm-up of {first.warmup_steps} "
            f"steps is longer than the first fork: horizon {shortest:g} starts to decay after "
            f"step {first.undecayed_steps} of {first.steps}. "
            "Shorten the warm-up or drop that horizon."
        )
    return Demand(horizon=max(steps), tokens=max(steps.values()) * batch_tokens)


def _trunks(
    context: Context, study: HorizonStudy, data: DataRecipe
) -> Iterator[list[PretrainRecipe]]:
    """Each trunk's recipes, shortest horizon first."""
    shared = study.values(PretrainRecipe) | {
        "data": data,
        "vocab_size": study.tokenizer.vocab_size,
        "parameters": study.model.parameters(study.tokenizer.vocab_size),
        "micro_batch": study.micro_batch or study.batch_size // study.ranks,
        "world_size": study.ranks,
        "device": context.study.device,
        # A CPU is deterministic anyway, so there the switch must not split the cache.
        "deterministic": study.deterministic or context.study.device == "cpu",
    }
    axes = study.grid.axes
    for method, point, seed in itertools.product(
        study.methods, itertools.product(*axes.values()), sorted(study.seeds)
    ):
        optimizer = Optimizer(**(study.optimizer.plain() | dict(zip(axes, point, strict=True))))
        fields = shared | {"method": method, "optimizer": optimizer, "seed": seed}
        yield [
            PretrainRecipe.model_validate(fields | {"horizon": h}) for h in sorted(study.horizons)
        ]


def _chain(context: Context, study: HorizonStudy, trunk: list[PretrainRecipe]) -> Iterator[Run]:
    store = context.store
    on_trunk = [state.step for state in saved_states(store, trunk[0].trunk)]
    data = (trunk[0].data.identity,)
    parent = None
    identities = [recipe.identity for recipe in trunk]
    missing = [identity for identity in identities if not store.has(identity)]
    for recipe, identity in zip(trunk, identities, strict=True):
        wsd, cached = recipe.wsd, identity not in missing
        own = [] if cached else [state.step for state in saved_states(store, identity)]
        start = max([0, *own, *(step for step in on_trunk if step <= wsd.fork)])
        tuned = "".join(f" {name}={getattr(recipe.optimizer, name):g}" for name in study.grid.axes)
        job = PretrainJob(
            store=store.root,
            label=f"{recipe.method} horizon={recipe.horizon:g}{tuned} seed={recipe.seed}",
            place=context.place("horizon"),
            recipe=recipe,
            threads=study.threads,
            hardware=context.study.hardware_label,
            checkpoint_seconds=context.study.checkpoint_seconds,
            keep=context.study.keep,
            ends_chain=missing[-1:] == [identity],
        )
        to_train = (wsd.steps - start) * recipe.batch_tokens
        yield Run(identity, job, cached, data, parent, recipe.tokens, to_train)
        if not cached:
            parent = identity
            on_trunk.append(wsd.fork)
