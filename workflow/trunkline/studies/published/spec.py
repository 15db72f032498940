"""The key `published`, which is only a switch, and the kinds that have published results."""

from trunkline.studies.horizon.kind import HORIZON
from trunkline.studies.oom.kind import OOM
from trunkline.studies.variants.kind import VARIANTS

PublishedStudy = bool
PUBLISHED_KINDS = (HORIZON, VARIANTS, OOM)
