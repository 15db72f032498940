"""The oom section as a kind of study."""

from trunkline.plan.kind import Figure, Kind, TableRule, later
from trunkline.studies.oom.spec import OomStudy

OOM = Kind(
    name="oom",
    description="Short GRPO runs under a memory cap, with rollout memory released or kept.",
    spec=OomStudy,
    plan=later(f"{__package__}.plan:plan_oom"),
    tables=TableRule(
        rule="oom_tables",
        make=later(f"{__package__}.tables:oom_tables"),
        tables=(
            "oom_pairs",
            "oom_phases",
            "oom_arms",
            "oom_boundary",
            "oom_boundary_trials",
            "oom_search",
            "oom_audit",
        ),
    ),
    figures=(
        Figure(
            name="oom",
            caption=(
                "Which arms finished in each configuration, and where they were measured, each "
                "phase's peak memory under the cap and the results of the searches."
            ),
            tables=("oom_pairs",),
            optional_tables=("oom_phases", "oom_boundary", "oom_boundary_trials", "oom_search"),
            draw=later(f"{__package__}.figures:oom_figure"),
        ),
    ),
    words=later(f"{__package__}.words:oom_section"),
    advice=later(f"{__package__}.plan:search_advice"),
)
