"""Questions with choices, scored as lm-evaluation-harness scores them.

The model's answer is the choice with the highest log-likelihood after the context. `acc_norm` first
divides that by the choice's length in characters, and `bits_per_byte` is the loss of the right
choice. A context that is too long loses its start.
"""

import statistics
from collections.abc import Sequence

import numpy as np

from trunkline.base.errors import InputError
from trunkline.data.items import Question
from trunkline.evaluate.scores import Coding, LanguageModel, Ratio, Scores, Window


def _continuation(question: Question, choice: str) -> str:
    """Join any white space that ends the context, a space, and the choice."""
    context = question["context"]
    return f"{context[len(context.rstrip()) :]} {choice}"


def choice_windows(question: Question, coding: Coding) -> list[Window]:
    """Make an uncut window for each choice, whose targets are the tokens past the context."""
    context = question["context"].rstrip()
    texts = (context + _continuation(question, choice) for choice in question["choices"])
    alone, *whole = coding.encode([context, *texts])
    start = [coding.start] if coding.always_starts or not alone else []
    return [
        Window(np.array(start + alone + tokens[len(alone) :], np.int64), len(tokens) - len(alone))
        for tokens in whole
    ]


def check_fit(windows: Sequence[Window], context: int | None, place: str) -> None:
    """Refuse a question with a choice that a model of this context cannot score."""
    longest = max(window.targets for window in windows)
    if context and longest > context:
        raise InputError(
            f"{place}: a choice has {longest:,} tokens, and the model's context only {context:,}. "
            "Leave this item out, or give the model a longer context."
        )
    if min(window.targets for window in windows) < 1:
        raise InputError(f"{place}: a choice adds no token to its context")


def score(model: LanguageModel, questions: Sequence[Question], place: str) -> Scores:
    """Score every choice of every item, and return the accuracies and the bits per byte."""
    windows: list[Window] = []
    most, cut = model.context + 1, 0
    for number, question in enumerate(questions, 1):
        whole = choice_windows(question, model.coding)
        check_fit(whole, model.context, f"{place}: item {number}")
        cut += any(len(window.tokens) > most for window in whole)
        windows += [Window(window.tokens[-most:], window.targets) for window in whole]
    counts = [len(question["choices"]) for question in questions]
    by_question = np.split(model.log_likelihoods(windows), np.cumsum(counts)[:-1])
    hits, normed_hits, nats, sizes = [], [], [], []
    for question, likelihoods in zip(questions, by_question, strict=True):
        choices, answer = question["choices"], question["answer"]
        hits.append(likelihoods.argmax() == answer)
        normed_hits.append((likelihoods / list(map(len, choices))).argmax() == answer)
        nats.append(-likelihoods[answer])
        sizes.append(len(_continuation(question, choices[answer]).encode()))
    metrics = {
        "acc": Ratio.mean(hits),
        "acc_norm": Ratio.mean(normed_hits),
        "bits_per_byte": Ratio.bits_per_byte(np.array(nats), sizes),
    }
    chance = statistics.fmean(1 / count for count in counts)
    facts = {"chance": chance, "cut": cut, "bytes": sum(sizes)}
    return Scores(metrics, facts, [likelihoods.tolist() for likelihoods in by_question])
