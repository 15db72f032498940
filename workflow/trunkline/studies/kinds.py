"""Every kind of study. The study file, the planner, the rules and the commands loop over these."""

import functools

from trunkline.plan.kind import Figure, Kind, key_of_part, stage_of_part
from trunkline.studies.evaluations.kind import EVALUATIONS
from trunkline.studies.finetune.kind import FINETUNE
from trunkline.studies.horizon.kind import HORIZON
from trunkline.studies.imported.kind import IMPORTED
from trunkline.studies.oom.kind import OOM
from trunkline.studies.published.kind import PUBLISHED
from trunkline.studies.stages.kind import THROUGH_STAGES
from trunkline.studies.variants.kind import VARIANTS

# This is the order of a summary's parts. Those of each stage follow the evaluations.
REGISTERED = (
    THROUGH_STAGES,
    HORIZON,
    VARIANTS,
    FINETUNE,
    EVALUATIONS,
    OOM,
    IMPORTED,
    PUBLISHED,
)
KINDS: dict[str, Kind] = {kind.name: kind for kind in REGISTERED}
FIGURES: dict[str, Figure] = {figure.name: figure for kind in REGISTERED for figure in kind.figures}


@functools.cache
def kind_of(part: str) -> Kind:
    """Find a part's kind by its keys in the study, such as `finetune` or `stages.dpo.finetune`."""
    kind = KINDS[key_of_part(part)]
    return kind if kind.name == part else kind.in_stage(stage_of_part(part))
