"""The metrics beside lm-evaluation-harness's numbers, closed forms, and plain Transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tests.inputs.test_hub import GPT2, need
from tests.support.checkpoints import checkpoint
from tests.support.corpora import QUESTIONS, write_questions, write_rows
from tests.support.studies import OUTSIDE, TEXTS, as_json, horizon, train, trunkline, write
from trunkline.base.errors import InputError
from trunkline.evaluate import multiple_choice, text
from trunkline.evaluate.codings import transformers_coding
from trunkline.evaluate.likelihood import TorchModel
from trunkline.evaluate.scores import Coding
from trunkline.evaluate.transformers_model import as_scorable, load_model, load_tokenizer

CPU = torch.device("cpu")
DOCUMENTS = ["Ünïcödé: 日本語の文 🙂 é́\n\ttabs  <|end|> <s>", "x", TEXTS[0]]


def scorable(folder, context=None):
    coding = transformers_coding(load_tokenizer(folder, ""), "")
    return as_scorable(load_model(folder, CPU, "fp32", ""), coding, context, "fp32", "")


@torch.no_grad()
def plain(model, tokens, targets):
    """The log-likelihood of the last so many tokens, from one plain pass."""
    tokens = torch.tensor(tokens)
    log_probs = model(tokens[None, :-1]).logits[0].log_softmax(-1)
    return float(log_probs.gather(1, tokens[1:, None])[-targets:].sum())


@pytest.mark.parametrize("task", ["arc_easy", "blimp"])
def test_distilgpt2_has_the_harnesss_log_likelihoods(task):
    folder = OUTSIDE / "evaluation"
    if not folder.exists():
        pytest.skip("the outside data is absent")
    need(GPT2)
    rows = map(json.loads, (folder / "distilgpt2_scores.jsonl").read_text().splitlines())
    expected = [row for row in rows if row["task"] == task]
    arguments = (GPT2, folder / f"{task}.jsonl", "--metric", "multiple_choice", "--limit", 40)
    found = as_json("evaluate", *arguments)
    for ours, theirs in zip(found["log_likelihoods"], expected, strict=True):
        assert ours == pytest.approx(theirs["loglikelihoods"], abs=1e-3)
    for metric in ("acc", "acc_norm"):
        assert found["metrics"][metric] == pytest.approx(sum(row[metric] for row in expected) / 40)


def test_a_uniform_guess_over_bytes_has_the_bits_of_257_tokens():
    coding = Coding(
        lambda texts: [list(t.encode()) for t in texts], lambda t: bytes(t).decode(), 256, None
    )
    model = TorchModel(lambda x: torch.zeros(*x.shape, 257), None, 257, 7, coding, CPU, "fp32")
    found = text.score(model, DOCUMENTS, "").result()
    assert found["metrics"] == pytest.approx(
        {"loss": math.log(257), "bits_per_byte": math.log2(257)}
    )


def save_tokenizer(kind, folder):
    """A tokenizer of each family. The last knows no byte that it has not seen, and no capital."""
    special = ["<|end|>", "<s>", "<unk>"]
    if kind == "sentencepiece":
        own = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
        own.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        own.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
        own.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=140, special_tokens=special))
        saved = json.loads(own.to_str())
        vocabulary = saved["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        own = Tokenizer.from_str(json.dumps(saved))
        own.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    else:
        own = Tokenizer(models.WordPiece(unk_token="<unk>"))
        own.normalizer, own.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
        own.train_from_iterator(
            TEXTS, trainers.WordPieceTrainer(vocab_size=200, special_tokens=special)
        )
    names = {"eos_token": "<|end|>", "bos_token": "<s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=own, **names).save_pretrained(folder)


@pytest.mark.parametrize(("kind", "lossy"), [("byte-level", 0), ("sentencepiece", 0), ("words", 3)])
def test_every_byte_counts_once_and_each_window_is_a_plain_pass(kind, lossy):
    folder = checkpoint("model")
    if kind != "byte-level":
        save_tokenizer(kind, folder)
    scores = text.score(scorable(folder, context=20), DOCUMENTS, "")
    size = len("".join(DOCUMENTS).encode())
    assert (scores.facts["bytes"], scores.facts["lossy"]) == (size, lossy)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    expected = []
    for document in DOCUMENTS:
        tokens = [int(kind != "byte-level"), *tokenizer.encode(document, add_special_tokens=False)]
        assert not {0, 1} & set(tokens[1:]) or kind == "byte-level"
        ends = [*range(21, len(tokens), 20), len(tokens)]
        pieces = zip([1, *ends], ends, strict=False)
        expected.append(sum(plain(model, tokens[:end][-21:], end - first) for first, end in pieces))
    assert scores.log_likelihoods == pytest.approx(expected, abs=1e-3)
    bits = scores.metrics["bits_per_byte"].value
    assert bits == pytest.approx(-sum(expected) / math.log(2) / size, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings", "has_bos"),
    [("llama", {}, True), ("gpt2", {}, False), ("gemma2", {"final_logit_softcapping": 0.5}, False)],
)
def test_choices_are_scored_as_plain_passes_whatever_a_model_does_to_its_logits(
    kind, settings, has_bos
):
    folder = checkpoint("model", kind, **settings)
    if has_bos:
        save_tokenizer("sentencepiece", folder)
    long = {"context": TEXTS[0], "choices": ["a", "the end"], "answer": 1}
    questions = [*QUESTIONS, long]
    ours = scorable(folder, context=30)
    assert (ours.head is None) == bool(settings)
    scores = multiple_choice.score(ours, questions, "")

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    encode = transformers.AutoTokenizer.from_pretrained(folder).encode
    nats = 0
    for question, found in zip(questions, scores.log_likelihoods, strict=True):
        context = encode(question["context"].rstrip())
        expected = []
        for choice in question["choices"]:
            added = encode(f"{question['context']} {choice}")[len(context) :]
            expected.append(plain(model, ((context or [0]) + added)[-31:], len(added)))
        assert found == pytest.approx(expected, abs=1e-4)
        nats -= expected[question["answer"]]
    size = len(" 5 ropes" + "  2;" + " The baker" + " the end")
    assert scores.metrics["bits_per_byte"].value == pytest.approx(
        nats / math.log(2) / size, abs=1e-4
    )
    assert (scores.facts["cut"], scores.facts["chance"]) == (1, pytest.approx((1 / 3 + 1.5) / 4))
    with pytest.raises(InputError, match=r"quiz: item 1: a choice has \d+ tokens, .* only 2"):
        multiple_choice.score(scorable(folder, context=2), questions, "quiz")


def test_a_stored_run_scores_as_its_export_does():
    (run,) = train(study := horizon(horizons=[1]))
    flags = ("--configfile", write(study))
    as_json("export", run.identity, "exported", *flags)
    write_rows("text.jsonl", DOCUMENTS)
    for arguments in (["text.jsonl"], [write_questions(), "--metric", "multiple_choice"]):
        stored = as_json("evaluate", run.identity[:10], *arguments, *flags)
        exported = as_json("evaluate", "exported", *arguments)
        assert stored["metrics"] == pytest.approx(exported["metrics"], abs=1e-5)
        assert stored["bytes"] == exported["bytes"]
    assert not Path("results/store/evaluations").exists()


def test_what_is_no_causal_model_is_refused_in_one_line():
    write_rows("text.jsonl", DOCUMENTS)
    checkpoint("bert", "bert")
    Path("empty").mkdir()
    for name, cause in (("bert", "looks ahead"), ("empty", "cannot load"), ("abc123", "no run")):
        done = trunkline("evaluate", name, "text.jsonl")
        assert (done.returncode, done.stdout) == (2, "")
        assert cause in done.stderr.splitlines()[-1]
