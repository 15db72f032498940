"""Training and scoring that take a millisecond, and whose results are digests of all they read.

Only the arithmetic is replaced. Plans, jobs, locks, states, budgets and the store are real.
"""

import math
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from trunkline.base.written import write_text
from trunkline.evaluate.metrics import items_of
from trunkline.launch.head import HeadLaunch
from trunkline.launch.outputs import SUMMARY
from trunkline.plan import counts
from trunkline.spec.base import digest
from trunkline.spec.recipes import Counts
from trunkline.store import steplog
from trunkline.store.entries import check_entry, file_digest, new_entry
from trunkline.store.evaluations import has_evaluation, new_evaluation
from trunkline.store.prepared import require_prepared
from trunkline.store.store import HISTORY_FILE, Store
from trunkline.studies.garbage import leave_root
from trunkline.train.checkpoints import Checkpoints
from trunkline.train.ranks import Ranks
from trunkline.train.sweep_run import SweepRun
from trunkline.trial import jobs
from trunkline.trial.launcher import Launcher
from trunkline.worker import pretraining, runner, scoring

MOST_STAGES = 60


def _number(*read):
    return 2 + int(digest(read)[:6], 16) / 2**24


def _read_state(folder):
    check_entry(folder)
    return (folder / "w").read_text()


def _writer(text):
    return lambda folder: (folder / "w").write_text(text)


def _counted(question, *_):
    found = Counts(parameters=1200, weight_products=1200)
    return counts.Answer(counts=found, config=question.config if question.sizes else {})


class StandIns:
    def __init__(self, monkeypatch):
        # A card that is changed gives other weights, and all but the same loss.
        self.card, self.tokens = 0, 0
        monkeypatch.setattr(pretraining, "_pretrain", self._pretrain)
        monkeypatch.setattr(Launcher, "run", lambda launcher, _: self._finetune(launcher.job))
        monkeypatch.setattr(jobs, "start_folder", lambda *_: None)
        monkeypatch.setattr(counts, "_asked", _counted)
        monkeypatch.setattr(scoring, "_score_here", lambda job, _: self._score(job))
        monkeypatch.setattr(scoring, "_score_in_a_child", lambda job, *_: self._score(job))

    def _pretrain(self, job, *_):
        run, rates = SweepRun(job, Ranks(), "stand-in"), job.recipe.rates
        first = f"{self._parents_card(job)} {digest(job.recipe.trunk)}"
        parents_card, state = (run.checkpoints.resume(_read_state) or first).split()
        for step in range(run.checkpoints.start + 1, rates.steps + 1):
            corpus = next(iter(run.data.corpora.values()))
            state = digest([state, corpus.samples.take(step, 1).tolist(), rates.factor(step)])
            # These are the tokens of the section `horizon`, and of no stage that follows it.
            self.tokens += 0 if job.recipe.made_from else job.recipe.batch_tokens
            if step in (rates.fork, rates.steps - 1, 2):
                run.checkpoints.save(step, _writer(f"{parents_card} {state}"))
        outcome = run.judged(_number(state) + 1e-9 * self.card, 1) | {"card": self.card}
        outcome["parents_card"] = parents_card
        seconds = {"train_seconds": 1.0, "evaluation_seconds": 0.0}
        history = dict.fromkeys(("loss", "grad_norm"), np.linspace(3, 2, rates.steps))
        run.keep(outcome, seconds, _writer(state), lambda f: save_file(history, f / HISTORY_FILE))

    def _parents_card(self, job):
        """Read the weights that a fine-tune starts from, and say which card trained them."""
        store = Store(job.store)
        for parent in job.recipe.made_from:
            _read_state(store.weights_path(parent))
            result = store.read(parent).result
            return result.get("card", result.get("parents_card"))
        return None

    def _finetune(self, job):
        recipe, store = job.recipe, Store(job.store)
        data, _ = require_prepared(store, recipe.data.identity)
        start = digest([file_digest(data / "000000/tokens.bin"), recipe.whole.identity])
        planned = recipe.steps_over(8)
        checkpoints, last = Checkpoints(job, Ranks(), "stand-in"), recipe.last_step(planned)
        if recipe.stop_after:
            checkpoints.states.last_step = checkpoints.states.fork = last
        card = checkpoints.resume(_read_state) or str(self._parents_card(job))
        if last > checkpoints.start:
            checkpoints.save(last, _writer(card))
        if job.keep.weights != "none":
            with new_entry(store.staged_weights(job.identity)) as folder:
                _writer(start)(folder)
        result = {key: [1.0] * last for key in steplog.SERIES.values()}
        result |= {"losses": [_number(start, step) for step in range(last)], "parents_card": card}
        rows = {"conversations": 8, "cut": 0, "without_targets": 0}
        if recipe.validations:
            steps = sorted({0, *recipe.validated_steps(planned)})
            result["validation"] = {"steps": steps, "losses": [_number(start, s) for s in steps]}
        result |= {"rows": rows, "sequences": 8, "planned_steps": planned, "resumed_from": None}
        return result | {"status": "completed", "device_name": "stand-in"}

    def _score(self, job):
        store, parents = Store(job.store), job.recipe.made_from if job.scores_the_base else []
        for scored in job.evaluations:
            if job.is_a_first_try or has_evaluation(store, job.run, scored.recipe.identity):
                continue
            card = str(self._parents_card(job)) if parents else None
            weights = job.scores_the_base or _read_state(store.weights_path(job.run))
            items = items_of(store, scored) if scored.recipe.data else []
            metrics = dict.fromkeys(("loss", "bits_per_byte"), _number(weights, repr(items)))
            if scored.recipe.generating:
                metrics["exact_match"] = round(metrics["loss"] - 2, 1)
            result = {"metrics": metrics, "items": dict.fromkeys(metrics, 1), "parents_card": card}
            with new_evaluation(store, scored.recipe, result, "stand-in", parents):
                pass


def launch(plan):
    """Do with a plan what the Snakefile does, with a line of text for each table and figure."""
    if plan.is_finished and plan.store.header():
        leave_root(plan)
    head, done = HeadLaunch(plan), set()
    parts = [*(kind.name for kind in plan.study.kinds), SUMMARY]
    for part in parts:
        head.proposal(part)
    stale = {path for part in head.outdated for path in head.outputs.of_part(part)}
    written = [p for p in head.targets() if p in stale or p in head.to_remake or not p.exists()]

    def run_jobs(stage=0):
        assert stage < MOST_STAGES, "the search does not end"
        for identity in [key for key in head.jobs if key not in done]:
            done.add(identity)
            runner.run_job(head.folder / f"{identity}.json")

    try:
        if written:
            head.begin(written)
            head.settle(run_jobs)
            run_jobs()
        for part in parts if written else ():
            head.outputs.manifest(part).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(head.proposal(part), head.outputs.manifest(part))
        for path in written:
            Path(path).unlink(missing_ok=True)
            write_text(path, f"made for {head.folder.name}")
    finally:
        list(head.end())
        shutil.rmtree(head.folder)


def results_of(plan):
    """Each result that a plan shows, rounded so that the card does not matter."""
    from trunkline.store.evaluations import read_evaluation

    found = {}
    for run in plan.runs:
        result = plan.store.read(run.identity).result
        losses = result.get("losses") or [result["loss"] or math.inf]
        found[run.identity] = round(losses[-1], 5)
        for owner, identities in run.scores.items():
            for identity in identities.values():
                if has_evaluation(plan.store, owner, identity):
                    found[identity] = read_evaluation(plan.store, owner, identity).result["metrics"]
    return found
