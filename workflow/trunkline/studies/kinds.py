"""Every kind of study. The study file, the planner, the rules and the commands loop over these."""

from trunkline.plan.kind import Figure, Kind
from trunkline.studies.evaluations.kind import EVALUATIONS
from trunkline.studies.finetune.kind import FINETUNE
from trunkline.studies.horizon.kind import HORIZON
from trunkline.studies.imported.kind import IMPORTED
from trunkline.studies.oom.kind import OOM
from trunkline.studies.published.kind import PUBLISHED
from trunkline.studies.variants.kind import VARIANTS

# This is the order of a plan's sections and of a summary's parts.
REGISTERED = (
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
