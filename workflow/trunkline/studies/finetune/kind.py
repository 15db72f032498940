"""The finetune section as a kind of study."""

from trunkline.plan.kind import Figure, Kind, TableRule, later
from trunkline.studies.finetune.spec import FinetuneStudy

FINETUNE = Kind(
    name="finetune",
    description="A fine-tune, or a sweep of them that picks a winner on held-out data.",
    spec=FinetuneStudy,
    plan=later(f"{__package__}.trainable:plan_finetune"),
    tables=TableRule(
        rule="finetune_tables",
        make=later(f"{__package__}.tables:finetune_tables"),
        tables=(
            *("finetune", "finetune_best", "finetune_comparison", "finetune_steps"),
            *("finetune_decisions", "finetune_audit"),
        ),
        texts=("finetune/train_stats.json",),
    ),
    latex=TableRule(
        rule="finetune_latex",
        make=later(f"{__package__}.words:typeset"),
        reads=("finetune", "finetune_best", "finetune_comparison"),
        texts=("tables/finetune_comparison.tex",),
    ),
    figures=(
        Figure(
            name="finetune_grid",
            caption=(
                "Each configuration's result on held-out data, with its seeds. Beside it is the "
                "validation loss during training, with the winner's best steps."
            ),
            tables=("finetune", "finetune_steps"),
            draw=later(f"{__package__}.figures:grid_figure"),
            only_if=lambda study: study.finetune.is_a_sweep,
        ),
        Figure(
            name="finetune",
            caption="What the fine-tune, or the winner of its sweep, logged at each step.",
            tables=("finetune", "finetune_steps"),
            draw=later(f"{__package__}.figures:finetune_figure"),
        ),
    ),
    words=later(f"{__package__}.words:finetune_section"),
    advice=later("trunkline.plan.scoring:overlap_advice"),
    leaders=later(f"{__package__}.tables:leaders"),
    winners=later(f"{__package__}.tables:winning_identities"),
    cost_note="Fine-tunes count every row at max_length, so their tokens are an upper bound.",
)
