"""What a run is expected to cost, and the share of a card that its speed comes to."""

from pathlib import Path

import pytest

from tests.support.studies import horizon, plan
from trunkline.plan import cost
from trunkline.plan.architecture import mfu
from trunkline.store.store import Record
from trunkline.studies.horizon.tables import runs_table

PUBLISHED = {"layers": 8, "width": 320, "heads": 5, "ffn_width": 896, "context": 1024}
H100 = "NVIDIA H100 80GB HBM3"


def published(**changes):
    data, tokenizer = {"allow_repeats": True}, {"vocab_size": 32_000}
    return horizon(model=PUBLISHED, data=data, tokenizer=tokenizer, horizons=[1], **changes)


@pytest.mark.parametrize(
    ("flags", "is_faster"), [("avx2 avx512_bf16", True), ("amx_bf16", True), ("avx2 f16c", False)]
)
def test_bf16_is_priced_by_what_the_processor_can_do(monkeypatch, flags, is_faster):
    Path("cpuinfo").write_text(f"flags\t: fpu {flags} sse2\n")
    monkeypatch.setattr(cost, "CPU_INFO", Path("cpuinfo"))
    monkeypatch.setattr(cost, "_cpu_has_bf16", cost._cpu_has_bf16.__wrapped__)

    def hours(precision):
        planned = plan(published(precision=precision))
        return cost.totals(planned.store, planned.sections["horizon"])["cpu_hours"]

    assert (hours("bf16") < hours("fp32")) == is_faster


def test_the_share_of_the_peak_counts_every_card_and_the_precision():
    def share(name=H100, **changes):
        recipe = plan(published(**changes), device="cuda").runs[0].job.recipe
        return mfu(recipe, 2e6, name)

    # 6 * 20,403,520 + 12 * 8 * 320 * 1,024 operations for each token.
    assert share(precision="bf16") == pytest.approx(2e6 * 153_878_400 / 989e12)
    assert share(precision="bf16", ranks=2) == pytest.approx(share(precision="bf16") / 2)
    assert share(precision="fp32") == pytest.approx(2e6 * 153_878_400 / 67e12)
    assert share("a card of next year") is None


def test_the_table_of_runs_holds_the_share_of_the_peak():
    section = plan(published(precision="bf16"), device="cuda").sections["horizon"]
    recipe, (identity, names) = section.runs[0].job.recipe, section.rows[0]
    result = {"status": "completed", "loss": 4.0, "passes": None, "start_tokens": 0}
    result |= {"tokens": recipe.tokens, "train_seconds": recipe.tokens / 2e6}
    table = runs_table([(Record(identity, recipe.plain(), result, {"device_name": H100}), names)])
    assert list(table["mfu"]) == pytest.approx([2e6 * 153_878_400 / 989e12])
