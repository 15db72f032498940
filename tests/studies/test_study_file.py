import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.studies import CORPUS, horizon, identities, oom, plan, variants, write
from trunkline.base.errors import InputError
from trunkline.spec.base import leaves
from trunkline.spec.load import overlay
from trunkline.studies.planner import read_study


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"horizn": {}}, 'study.yaml: unknown key "horizn". Did you mean "horizon"?'),
        (horizon(model={"widht": 8}), 'horizon.model: unknown key "widht". Did you mean "width"?'),
        (horizon(zzz=1), 'horizon: unknown key "zzz". The keys here are data, tokenizer,'),
        (
            {"horizon": {"data": {"builtin": "python-stdlib"}}},
            'horizon: the key "model" is missing',
        ),
        (
            horizon(grid={"lr": [0.1, "fast"]}),
            'horizon.grid.lr[1]: expected a valid number, not "fast"',
        ),
        (horizon(grid={"lr": ["nan"]}), "horizon.grid.lr[0]: expected a finite number"),
        (horizon(grid={"lr": [0.001, "1e-3"]}), "horizon.grid.lr: 0.001 is listed twice"),
        (horizon(grid={"beta2": [1]}), "horizon.grid.beta2[0]: expected less than 1"),
        (horizon(seeds=[]), "horizon.seeds: the list is empty"),
        (horizon(seeds=[-1]), "horizon.seeds[0]: expected greater than or equal to 0"),
        (horizon(batch_size=2.5), 'horizon.batch_size: expected a whole number, not "2.5"'),
        (horizon(batch_size=True), 'horizon.batch_size: expected a whole number, not "true"'),
        (horizon(batch_size=None), "horizon.batch_size: no value is given"),
        (horizon(methods=["awc"]), 'horizon.methods: unknown method "awc"'),
        (horizon(methods=["awc8"]), "batch_size 4 does not divide by the 8 workers of awc8"),
        (horizon(methods=["atc2", "ATC2-exponential"]), "is listed twice"),
        (horizon(models={"b": {"start_from": "a"}, "a": {}}), 'list "a" before "b"'),
        (horizon(models={"a": {"lr": 1}}, optimizers={"o": {"lr": 2}}), '"lr" is set by both'),
        (horizon(winner_seeds=[42]), '42 is in both "seeds" and "winner_seeds"'),
        (
            horizon(prune="halving"),
            "horizon.prune: expected 'none', 'lr_ceiling', 'race' or 'model'",
        ),
        (horizon(optimizer={"lr": 0.1}), '"lr" is in both "grid" and "optimizer"'),
        (horizon(model={"heads": 3}), "horizon.model: width 8 must be a multiple of 2 x heads"),
        (horizon(horizons=[1, 1.001]), "horizon.horizons: 1 and 1.001 both come to 48 steps"),
        (horizon(horizons=[0.001]), "horizon 0.001 is less than one batch"),
        (horizon(seeds=list(range(400)), horizons=list(range(1, 400))), "the limit is 100,000"),
        (
            variants(seeds=list(range(10_000)), changes={f"c{n}": {} for n in range(3000)}),
            "make 30,000,000 pairs, and the limit is 20,000",
        ),
        (oom(seeds=list(range(10_001)), configurations={"a": {}, "b": {}}), "the limit is 20,000"),
        (horizon(data={"files": ["."]}), '"." is a folder'),
        (horizon(data={"files": "a", "builtin": "python-stdlib"}), "exactly one of"),
        (variants({"stps": 1}), 'variants.base: unknown key "stps". Did you mean "steps"?'),
        (variants({"model": {"layrs": 1}}), 'variants.base.model: unknown key "layrs"'),
        (variants(changes={"p": {"pakcing": True}}), 'variants.changes.p: unknown key "pakcing"'),
        (variants(arms={"a": {}, "b": {"loss": "x"}}), "variants.arms.b.loss: expected 'nll' or"),
        (variants(changes={"p": {"loss": "nll"}}), '"loss" is also set by variants.arms.a'),
        (variants(changes={"p": {}, "q": {"packing": False}}), 'the same recipe as "p"'),
        (oom(configurations={"c": {"cap_mib": "1GB"}}), "oom.configurations.c.cap_mib: expected"),
        ({"device": "gpu"} | oom(), "device: expected 'cpu' or 'cuda', not \"gpu\""),
        ({"store": "study.yaml"} | oom(), "the store must be a folder"),
        ({"device": "cpu"}, "nothing to do"),
        ("device: cpu\ndevice: cuda\n", 'line 2, column 1: the key "device" is written twice'),
        ("horizon:\n\tseeds: [1]\n", "study.yaml: line 2, column 1: found character"),
        ("horizon:\n\tseeds: [1]\n", "Indent with spaces"),
        ("device:\u00a0cpu\nstore: x\n", "no-break space"),
        ("```yaml\ndevice: cpu\n```\n", "Remove the Markdown fence"),
        ("", "expected a study"),
    ],
)
def test_an_error_names_the_file_the_place_and_the_cause(study, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        plan(study)
    assert "study.yaml" in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_study_saved_on_windows_is_the_same_study(encoding):
    clean = read_study([write(horizon())], {})[0]
    Path("saved.yaml").write_text(yaml.safe_dump(horizon()), encoding=encoding, newline="\r\n")
    assert read_study([Path("saved.yaml")], {})[0] == clean


def test_yaml_reads_no_octal_and_no_boolean_names():
    text = (
        yaml.safe_dump(variants()) + "  seeds: [010]\n  changes: {no: {}, 1.10: {packing: yes}}\n"
    )
    runs = plan(text).runs
    assert [run.job.label for run in runs] == ["no seed=10", "1.10 seed=10"]
    assert runs[1].job.recipe.a.packing is True


def test_an_override_changes_single_keys_and_a_new_source_replaces_the_old():
    builtin = horizon(data={"builtin": "python-stdlib"})
    overridden = identities(builtin, horizon={"data": {"files": [str(CORPUS)]}, "seeds": ["7"]})
    assert overridden == identities(horizon(seeds=[7]))
    assert list(plan(horizon() | oom(), oom="null").sections) == ["horizon"]
    unlimited = identities(horizon(evaluation_tokens=9), horizon={"evaluation_tokens": "null"})
    assert unlimited == identities(horizon())


def test_a_warm_up_may_end_at_the_first_fork():
    assert plan(horizon(schedule={"warmup_steps": 43})).runs[0].job.recipe.rates.fork == 43


WHOLE_STUDY = horizon() | variants() | oom() | {"store": "s", "hardware": "h"}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(sorted(leaves(WHOLE_STUDY))), st.integers(1, 4), VALUES)
def test_any_value_at_any_key_gives_a_plan_or_a_clear_error(key, depth, value):
    for part in reversed(key.split(".")[:depth]):
        value = {part: value}
    try:
        assert plan(overlay(WHOLE_STUDY, value)).runs
    except InputError as error:
        assert "study.yaml" in str(error)


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ({"activation": "relu2"}, 'It goes under "model"'),
        ({"grid": {"weights": [1]}}, 'corpora go under "mixes"'),
        ({"schedule": {"warmup_percent": 5}}, 'in steps, as "warmup_steps"'),
        ({"data": {"files": "a.jsonl", "filter": "x>1"}}, 'Did you mean "where"'),
        ({"optimizer": {"beta4": 0.9}}, "The keys here are"),
        ({"schedule": {"start_percent": 5}}, "The keys here are"),
        ({"batchsize": 4}, 'Did you mean "batch_size"'),
    ],
)
def test_a_key_is_suggested_only_if_it_means_what_was_written(keys, hint):
    with pytest.raises(InputError, match=hint):
        plan(horizon(**keys))
