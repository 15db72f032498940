"""The findings in sentences, with their caveats."""

from collections.abc import Iterable, Iterator

import pandas as pd

from trunkline.report.prose import Tables, escape, table
from trunkline.studies.audit import audit_section
from trunkline.studies.finetune.words import finetune_section
from trunkline.studies.horizon.words import horizon_section
from trunkline.studies.imported.words import imported_section
from trunkline.studies.oom.words import oom_section
from trunkline.studies.variants.words import variants_section

DEMONSTRATION = (
    "**This study is a demonstration.** Its models, budgets and memory caps were sized to show "
    "each kind of outcome on a laptop, so its numbers are no evidence about training at scale."
)
PARTIAL_WARNING = (
    "**These results are partial** ({counts}). Winners, fits and counts can change as more runs "
    "finish, and those that finish first are no fair sample. Do not publish them."
)
CREDIT = (
    "These are other people's results, put through Trunkline's analysis: the WSD horizon study of "
    "WangZesen/tiny-llm, the benchmark runs of huggingface/trl pull requests 5575 and 5676, and "
    "RLVRAMBench (kobzaond/RLVRAMBench-reproduce). Nothing was trained here."
)


SECTIONS = {
    "horizon": horizon_section,
    "variants": variants_section,
    "finetune": finetune_section,
    "oom": oom_section,
    "imported": imported_section,
}


def provenance_section(made: pd.DataFrame) -> Iterator[str]:
    if len(made):
        yield "## Provenance"
        yield table(
            ["section", "runs", "device", "commit", "libraries"],
            (
                [
                    row["section"],
                    f"{row['runs']:,}",
                    escape(row["device_name"]),
                    row["commit"][:12] + "-dirty" * row["commit"].endswith("-dirty"),
                    escape(row["libraries"]),
                ]
                for row in made.to_dict("records")
            ),
        )


def summary(
    title: str, preface: str, sections: Iterable[str], tables: Tables, closing: Iterable[str] = ()
) -> str:
    blocks, sections = [f"# {title}", preface], list(sections)
    for section in sections:
        heading, *rest = SECTIONS[section](tables)
        blocks += [heading, *rest, f"![{heading.removeprefix('## ')}](figures/{section}.png)"]
    blocks += audit_section(sections, tables)
    return "\n\n".join(block for block in (*blocks, *closing) if block) + "\n"
