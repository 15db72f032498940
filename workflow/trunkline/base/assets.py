"""Where the workflow's own files are: inside an installed wheel, or in the checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parents[1]
SNAKEFILE = ROOT / "Snakefile"
DEFAULT_STUDY = ROOT / "config" / "config.yaml"
PUBLISHED = ROOT / "resources" / "published"
# The Snakefile of a project that is not a clone of the repository.
PROJECT_SNAKEFILE = """\
# The rules are those of the installed Trunkline, so upgrading it upgrades them.
from trunkline.base.assets import SNAKEFILE


include: SNAKEFILE


rule study:
    input:
        rules.all.input,
"""
