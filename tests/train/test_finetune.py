import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from tests.support.studies import CHAT, prepared, variants
from trunkline.base.errors import InputError
from trunkline.data.conversations import conversations
from trunkline.data.rows import IGNORED, pack
from trunkline.spec.files import SourceFile
from trunkline.store.prepared import shard_path
from trunkline.studies.variants.tables import compare
from trunkline.train.causal_lm import check_head
from trunkline.train.finetune import Finetuning
from trunkline.train.loop import Batch
from trunkline.train.objectives.loss import chunked_nll, plain_nll
from trunkline.train.sketch import sketch

CHANGES = {
    "baseline": {},
    "gaccum": {"accumulation": 3},
    "packing": {"packing": True, "max_length": 256},
    "long-seq": {"max_length": 256},
    "untied-emb": {"untie_head": True},
    "no-gc": {"gradient_checkpointing": False},
    "qwen2": {"model": {"architecture": "qwen2"}, "packing": True, "max_length": 256},
    "qwen3": {"model": {"architecture": "qwen3"}, "packing": True, "max_length": 256},
}


def arm(name="b", **change):
    planned = prepared(variants(change))
    recipe = planned.runs[0].job.recipe.arm(name)
    data = shard_path(planned.store.data_path(recipe.data.identity), 0)
    return Finetuning(recipe, data, torch.device("cpu"), "study.yaml")


def gradient(run, batches=None):
    trainer = run.new_trainer(1)
    loss = trainer.backward(batches or run.batches(1))
    return loss, torch.cat([weight.grad.flatten() for weight in trainer.model.parameters()])


def assert_same(ours, theirs):
    assert abs(ours[0] - theirs[0]) < 1e-5
    assert (ours[1] - theirs[1]).norm() < 1e-5 * theirs[1].norm()


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_both_losses_match_transformers_own_on_one_document_at_a_time(change):
    run = arm("a", **change)
    model, documents = run.new_trainer(1).model, []
    for position in range(run.recipe.batch_size * run.recipe.accumulation):
        for span in run.rows._row_at(position):
            tokens = torch.from_numpy(run.rows.tokens[span].astype(np.int64))[None]
            documents.append((tokens, tokens.where(torch.tensor(run.rows.mask[span]), -100)))
    count = sum(int((labels[:, 1:] >= 0).sum()) for _, labels in documents)
    loss = sum(model(x, labels=y, num_items_in_batch=count).loss for x, y in documents)
    loss.backward()
    expected = loss, torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert_same(gradient(run), expected)
    assert_same(gradient(arm("b", **change)), expected)
    assert (len(documents) > run.recipe.batch_size) == bool(
        {"packing", "accumulation"} & set(change)
    )


def test_each_change_really_changes_the_set_up():
    plain = arm().new_trainer(1).model
    assert plain.lm_head.weight is plain.model.embed_tokens.weight
    untied = arm(untie_head=True).new_trainer(1).model
    assert untied.lm_head.weight is not untied.model.embed_tokens.weight
    for checkpointing, passes in ((True, 2), (False, 1)):
        run, calls = arm(gradient_checkpointing=checkpointing), []
        trainer = run.new_trainer(1)
        trainer.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_, c=calls: c.append(1))
        trainer.backward(run.batches(1))
        assert len(calls) == passes
    assert arm(max_length=256).rows.counts["cut"] == 0 < arm().rows.counts["cut"]


def test_a_micro_batch_with_no_targets_adds_nothing():
    run = arm()
    (batch,) = run.batches(1)
    empty = Batch(batch.inputs, torch.full_like(batch.targets, IGNORED), 0, batch.extras)
    assert_same(gradient(run, [batch, empty]), gradient(run))


def test_only_the_assistants_turns_are_targets():
    run = arm(max_length=512)
    (path,) = Path("results/store/tokenizers").glob("*/tokenizer.json")
    decode = Tokenizer.from_file(str(path)).decode
    taught = [decode(row[row >= 0].tolist(), False) for row in run.rows.take(0, 48).targets]
    rows = [json.loads(line)["messages"] for line in CHAT.read_text(encoding="utf-8").splitlines()]
    spoken = ["".join(turn["content"] + "<|endoftext|>" for turn in row[1::2]) for row in rows]
    assert sorted(taught) == sorted(spoken)


def test_training_lowers_the_loss_and_the_arms_agree():
    results = []
    for name in "ab":
        run = arm(name, steps=30)
        results.append(run.train() | {"first_gradient": run.first_gradient(), "peak_mib": 1})
    assert results[1]["losses"][-1] < results[1]["losses"][0] - 1
    verdict = compare(*results, {"fp32"})
    assert verdict["verdict"] == "agrees"
    assert verdict["max_loss_gap"] < 1e-5

    scaled = [1.001 * value for value in results[1]["first_gradient"]]
    assert (
        compare(results[0], results[1] | {"first_gradient": scaled}, {"fp32"})["verdict"]
        == "differs"
    )
    diverged = arm(optimizer={"lr": 1e30}).train()
    assert diverged["status"] == "diverged"
    assert compare(results[0], diverged, {"fp32"}) == {"verdict": "incomplete"}


def test_the_plain_losss_rounding_over_a_large_vocabulary_is_no_difference():
    # One sure token, and so many unlikely ones that each is lost when it is added to that.
    head, target = torch.full((151_936, 1), -16.8), torch.tensor([1])
    head[:2, 0] = torch.tensor([0.0, -3.0])

    def result(loss, dtype=torch.float32):
        weight = head.to(dtype).requires_grad_()
        value = loss(torch.ones(1, 1, dtype=dtype), weight)
        own = {"losses": [value.item()], "step_seconds": [], "peak_mib": 1, "status": "completed"}
        gradient = torch.autograd.grad(value, weight)[0][:, 0].tolist()
        return own | {"first_gradient": gradient, "vocab_size": len(head)}

    def reference(x, w):
        return (x @ w.T).logsumexp(-1) - w[1]

    plain = result(lambda x, w: plain_nll(x @ w.T, target))
    chunked = result(lambda x, w: chunked_nll(x, w, target, 256))
    assert compare(result(reference, torch.float64), chunked, {"fp32"})["first_gradient_gap"] < 1e-6
    assert compare(plain, chunked, {"fp32"})["verdict"] == "agrees"
    wrong = result(lambda x, w: 1.01 * chunked_nll(x, w, target, 256))
    assert compare(plain, wrong, {"fp32"})["verdict"] == "differs"


def test_a_sketch_keeps_the_distance_between_gradients():
    a, noise = torch.randn(2, 50_000, generator=torch.Generator().manual_seed(0))
    for b in (a + 1e-3 * noise, a.roll(256), torch.cat([a[:-1], a[-1:] + 1])):
        sketched = np.linalg.norm(np.subtract(sketch([a]), sketch([b])))
        assert sketched == pytest.approx(float((a - b).norm()), rel=0.2)


def test_a_sketch_sees_a_gap_in_one_column_of_any_matrix():
    for width in (64, 256, 1024):
        gap = torch.zeros(2000, width)
        gap[:, 3] = 1
        assert np.linalg.norm(sketch([gap])) == pytest.approx(float(gap.norm()), rel=0.2)


def test_a_head_that_caps_its_logits_is_refused():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 2, "num_hidden_layers": 1}
    model = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(vocab_size=16, **sizes))
    with pytest.raises(InputError, match="final_logit_softcapping"):
        check_head(model, "study.yaml")


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 20), max_size=40))
def test_packing_places_every_row_once_and_wastes_little(lengths):
    bins = pack(lengths, 20)
    assert sorted(item for items in bins for item in items) == list(range(len(lengths)))
    loads = sorted(sum(lengths[item] for item in items) for items in bins)
    assert all(load <= 20 for load in loads)
    assert len(loads) < 2 or loads[0] + loads[1] > 20


def test_packing_takes_the_best_fit_not_the_first():
    assert pack([8, 6, 3, 1], 10) == [[0], [1, 2, 3]]


def test_a_docstring_asks_and_its_function_answers():
    Path("module.py").write_text(
        'class A:\n    def twice(self, x):\n        """Double x."""\n        return 2 * x\n\n'
        "def undocumented():\n    pass\n"
    )
    file = SourceFile(path=Path("module.py"), format="python", sha256="", size=0, stamp=[])
    assert [[turn[:2] for turn in row.turns] for row in conversations([file])] == [
        [("user", "Double x."), ("assistant", "def twice(self, x):\n    return 2 * x")]
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"words": "x"}, 'line 2: expected "messages", or "prompt" and "completion"'),
        ({"prompt": "x"}, 'line 2: no field "completion"'),
        ({"messages": "x"}, 'line 2: "messages" must be a list'),
        ({"messages": [{"role": "bot", "content": "x"}]}, 'line 2: unknown role "bot"'),
    ],
)
def test_a_bad_conversation_is_named(row, message):
    Path("chat.jsonl").write_text(f'{{"prompt": "a", "completion": "b"}}\n{json.dumps(row)}\n')
    with pytest.raises(InputError, match=re.escape(f"chat.jsonl: {message}")):
        arm(data={"files": ["chat.jsonl"]})


def test_roles_may_be_typed_in_any_case():
    Path("chat.jsonl").write_text('{"messages": [{"role": "User ", "content": "Hi"}]}')
    file = SourceFile(path=Path("chat.jsonl"), format="jsonl", sha256="", size=0, stamp=[])
    assert [[turn[:2] for turn in row.turns] for row in conversations([file])] == [[("user", "Hi")]]


def test_a_limit_that_leaves_no_targets_is_refused():
    with pytest.raises(InputError, match="no conversation has an assistant's token"):
        arm(max_length=4).batches(1)
