"""The variants section as a kind of study."""

from trunkline.plan.kind import Figure, Kind, TableRule, later
from trunkline.studies.finetune.kind import FINETUNE
from trunkline.studies.variants.spec import VariantsStudy

VARIANTS = Kind(
    name="variants",
    description="Short fine-tunes with and without one change, under each of several set-ups.",
    spec=VariantsStudy,
    plan=later(f"{__package__}.plan:plan_variants"),
    tables=TableRule(
        rule="variants_tables",
        make=later(f"{__package__}.tables:variants_tables"),
        tables=(
            "variants",
            "variants_steps",
            "variants_summary",
            "variants_longest",
            "variants_audit",
        ),
    ),
    figures=(
        Figure(
            name="variants",
            caption=(
                "Peak memory and time of arm b over arm a, and the gap between their losses, for "
                "each set-up. With several seeds, bars are 95% intervals."
            ),
            tables=("variants",),
            optional_tables=("variants_longest",),
            draw=later(f"{__package__}.figures:variants_figure"),
        ),
        Figure(
            name="variants_curves",
            caption="The training losses of both arms over each other, for each set-up.",
            tables=("variants", "variants_steps"),
            draw=later(f"{__package__}.figures:curves_figure"),
        ),
    ),
    words=later(f"{__package__}.words:variants_section"),
    cost_note=FINETUNE.cost_note,
)
