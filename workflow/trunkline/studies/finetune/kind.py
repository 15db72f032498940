"""The finetune section as a kind of study."""

from trunkline.plan.kind import Figure, Kind, TableRule, later
from trunkline.studies.finetune.spec import FinetuneStudy

FINETUNE = Kind(
    name="finetune",
    description="One fine-tune without a partner.",
    spec=FinetuneStudy,
    plan=later(f"{__package__}.plan:plan_finetune"),
    tables=TableRule(
        rule="finetune_tables",
        make=later(f"{__package__}.tables:finetune_tables"),
        tables=("finetune", "finetune_steps", "finetune_audit"),
        texts=("finetune/train_stats.json",),
    ),
    figures=(
        Figure(
            name="finetune",
            caption="What the fine-tune logged at each step.",
            tables=("finetune", "finetune_steps"),
            draw=later(f"{__package__}.figures:finetune_figure"),
        ),
    ),
    words=later(f"{__package__}.words:finetune_section"),
    advice=later("trunkline.plan.scoring:overlap_advice"),
    cost_note="Fine-tunes count every row at max_length, so their tokens are an upper bound.",
)
