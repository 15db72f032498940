"""Evaluations under `device: cuda`."""

import pytest
import torch

from tests.support.checkpoints import checkpoint
from tests.support.corpora import QUESTIONS, evaluations
from tests.support.studies import TEXTS, horizon, plan, train
from trunkline.evaluate import likelihood, multiple_choice, text
from trunkline.evaluate.codings import transformers_coding
from trunkline.evaluate.transformers_model import as_scorable, load_model, load_tokenizer
from trunkline.store.evaluations import read_evaluation


def scores(study, device):
    train(study, device=device)
    planned = plan(study, device=device)
    (run,) = planned.runs
    records = [
        read_evaluation(planned.store, run.identity, e) for e in run.scoring.identities.values()
    ]
    return [record.result["metrics"]["bits_per_byte"] for record in records], records[0].provenance


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_a_run_is_scored_on_its_card_as_on_a_cpu(card, precision, tolerance):
    study = horizon(horizons=[0.2], evaluation_tokens=300, precision=precision) | evaluations()
    (on_card, origin), (on_cpu, _) = scores(study, "cuda"), scores(study, "cpu")
    assert on_card == pytest.approx(on_cpu, abs=tolerance)
    assert origin["device_name"] == torch.cuda.get_device_name()


def test_the_host_waits_once_for_an_evaluation_of_many_batches(card, monkeypatch):
    from trunkline.evaluate.scores import Coding
    from trunkline.spec.parts import Shape
    from trunkline.train.models.llama import Llama

    monkeypatch.setitem(likelihood.BATCH_TOKENS, "cuda", 64)
    device = torch.device("cuda", 0)
    llama = Llama(Shape(layers=1, width=16, heads=2, ffn_width=8), 257).initialize(0).to(device)
    coding = Coding(
        lambda texts: [list(t.encode()) for t in texts], lambda t: bytes(t).decode(), 256, None
    )
    model = likelihood.TorchModel(llama, llama.embed_tokens, 257, 32, coding, device, "fp32")
    text.score(model, ["warm up"], "")
    with card.watching() as waits:
        text.score(model, TEXTS[:1], "")
    assert len(waits) == 1


def test_a_transformers_model_scores_on_the_card_as_on_a_cpu(card):
    folder = checkpoint("model")
    coding, found = transformers_coding(load_tokenizer(folder, ""), ""), []
    for device in (torch.device("cuda", 0), torch.device("cpu")):
        model = as_scorable(load_model(folder, device, "fp32", ""), coding, None, "fp32", "")
        assert model.head is not None
        found.append(multiple_choice.score(model, QUESTIONS, "").result()["metrics"])
    assert found[0] == pytest.approx(found[1], abs=1e-4)
