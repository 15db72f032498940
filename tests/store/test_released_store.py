"""A store that an earlier release wrote."""

import tarfile

import pytest

from tests.support.studies import FIXTURES, horizon, oom, outcome, plan, train, variants
from trunkline.base.folders import RESULTS
from trunkline.plan import pairs
from trunkline.plan.kind import Stored
from trunkline.store.store import Store
from trunkline.store.verify import check_store
from trunkline.studies import results
from trunkline.studies.kinds import FIGURES, KINDS
from trunkline.studies.summary import summary
from trunkline.tables.folder import TableFolder

WRITTEN_WITH = {"torch": "2.13.0+cpu", "transformers": "5.27.1"}


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(pairs, "versions", lambda names: {n: WRITTEN_WITH[n] for n in names})
    with tarfile.open(FIXTURES / "store-format-1.tar.gz") as archive:
        archive.extractall(RESULTS, filter="data")
    return Store(RESULTS / "store")


def test_it_is_whole_and_its_runs_are_cached_and_drawn(store):
    assert {problem for _, problem in check_store(store)} == {None}
    planned = plan(horizon() | variants() | oom())
    assert [run.cached for run in planned.runs] == [True] * 4
    for name in ("variants", "oom"):
        runs = [(store.read(key), names) for key, names in planned.sections[name].rows]
        results.write(RESULTS, KINDS[name].tables.make(Stored(store, runs)))
        results.draw(FIGURES[name], RESULTS)
    tables = TableFolder(RESULTS)
    summary("", "", ["variants", "oom"], tables)
    assert list(tables("variants")["verdict"]) == ["agrees"]
    assert len(tables("variants_steps")) == 8
    assert list(tables("oom_pairs")["both_success"]) == [1]


def test_a_longer_horizon_continues_its_trunk(store):
    (continued,) = train(horizon(horizons=[3]))
    (alone,) = train(horizon(horizons=[3]), store="other")
    assert continued.result["start_tokens"] == 86 * 64
    assert outcome(continued)[2] == pytest.approx(outcome(alone, "other")[2], abs=1e-4)
