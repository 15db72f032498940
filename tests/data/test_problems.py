"""Word problems, and checking their answers."""

import json
from pathlib import Path

import pytest

from tests.support.checkpoints import checkpoint
from tests.support.studies import OUTSIDE, grpo_arm, oom, plan, with_problems
from trunkline.base.errors import InputError
from trunkline.data.problem_rows import is_right, read_problem
from trunkline.spec.recipes import RowChoice

GSM8K = OUTSIDE / "gsm8k"


def answer_of(row):
    return read_problem(row, RowChoice(), "")[1]


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        (
            "So.\n#### 1,200",
            ["#### 1200", r"\boxed{1{,}200}", "It is $1,200.", "1200.0"],
            ["1", ""],
        ),
        ("#### -3", ["x = -3", r"\boxed{-3} after 5 steps"], ["3", "5-3", r"-3 or \boxed{4}"]),
        (r"So $\boxed{\dfrac{1}{2}}$.", [r"\boxed{\frac12}", r"\boxed{0.5}", "1/2"], ["2", "12"]),
        (r"$\boxed{90^\circ}$", [r"\boxed{90}", r"\boxed{90 \text{ degrees}}"], [r"\boxed{9"]),
        (r"\boxed{\left(1, \sqrt2\right)}", [r"\boxed{(1,\sqrt{2})}"], [r"\boxed{(\sqrt{2},1)}"]),
        (r"\boxed{\text{Evelyn}}", [r"\boxed{Evelyn}"], [r"\boxed{\text{Carla}}"]),
        (r"$\boxed 9$", ["9"], ["9/0", "9" * 5000]),
    ],
)
def test_an_answer_counts_in_any_usual_spelling(solution, right, wrong):
    answer = answer_of({"problem": "?", "solution": solution})
    assert [is_right(text, answer) for text in right + wrong] == [1] * len(right) + [0] * len(wrong)


@pytest.mark.skipif(not GSM8K.exists(), reason="the outside data is absent")
def test_every_gsm8k_answer_is_its_number_and_its_own_solution_earns_the_reward():
    for path in GSM8K.glob("*.jsonl"):
        for row in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
            number = int(row["answer"].split("#### ")[1].replace(",", ""))
            assert answer_of(row) == str(number)
            assert is_right(row["answer"], str(number))
            assert not is_right(row["answer"], str(number + 1))


def test_a_dataset_in_maths_layout_is_posed_through_the_chat_template():
    Path("math").mkdir()
    rows = [{"problem": "a" * 30**n, "level": 1, "solution": rf"$\boxed{{{n}}}$"} for n in range(3)]
    Path("math/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = grpo_arm(with_problems(checkpoint("model"), task={"hub": "math"})).task
    assert (sorted(answer for _, answer in task.posed(2, 0, 5)), task.too_long) == (["0", "1"], 1)
    text = task.encoder.tokenizer.decode(task.problems[0][0], skip_special_tokens=False)
    assert text.startswith("user\na")
    assert text.endswith("<|end|>assistant\n")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "?"}, 'line 2: no field "answer"'),
        ({"question": "?", "answer": "first this " * 9}, 'line 2: "answer" marks no final answer'),
    ],
)
def test_a_bad_problem_is_named_by_its_line(row, message):
    study = with_problems(checkpoint("model"))
    Path("problems.jsonl").write_text('{"question": "?", "answer": 4}\n' + json.dumps(row))
    with pytest.raises(InputError, match=f"problems.jsonl: {message}"):
        grpo_arm(study)


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ({"lora": {}}, "lora needs a Transformers model"),
        ({"model": {"architecture": "llama"}, "ranks": 3}, "8 prompts do not divide by 3 ranks"),
        ({"model": {"folder": "model"}}, 'a pretrained model needs a "task"'),
    ],
)
def test_what_cannot_go_together_is_refused_at_planning(base, message):
    checkpoint("model")
    with pytest.raises(InputError, match=f"oom.configurations.baseline: {message}"):
        plan(oom(base))
