"""The summary of the published results, and what a study's summary says of them."""

from collections.abc import Iterator

import pandas as pd

from trunkline.report.prose import Tables, table
from trunkline.report.summary import summary_blocks
from trunkline.studies.published.reproduction import BY_DIRECTION, BY_OUTCOME, BY_VALUE
from trunkline.studies.published.spec import PUBLISHED_KINDS

CREDIT = (
    "These are other people's results, put through Trunkline's analysis: the WSD horizon study of "
    "WangZesen/tiny-llm, the benchmark runs of huggingface/trl pull requests 5575 and 5676, and "
    "RLVRAMBench (kobzaond/RLVRAMBench-reproduce). Nothing was trained here."
)


def published_summary(tables: Tables) -> Iterator[str]:
    return summary_blocks("Published results", CREDIT, PUBLISHED_KINDS, tables, next_steps=())


def reproduction_section(claims: pd.DataFrame) -> Iterator[str]:
    """Say how a study's results stand to the published ones."""
    yield "## Beside the published results"
    by_value = claims[claims["comparable"] == BY_VALUE]
    if len(by_value):
        agree = int((by_value["verdict"] == "agrees").sum())
        yield (
            f"Of the {len(by_value):,} runs that have published settings, {agree:,} agree with the "
            "published loss to within the noise between seeds."
        )
    pairs = claims[claims["comparable"] == BY_OUTCOME]
    if len(pairs):
        yield (
            f"Of the {len(pairs)} pairs that have published settings, "
            f"{int((pairs['verdict'] == 'agrees').sum())} end as the published pair did. The "
            "published pairs generated with vLLM, and the built-in trial does not."
        )
    elif not len(by_value):
        yield (
            "No run here has the settings of a published run, so only the direction of each "
            "published claim can be compared."
        )
    shown = ["claim", "published", "ours", "verdict"]
    tested = claims[claims["comparable"] == BY_DIRECTION]
    if len(tested):
        yield table(shown, tested[shown].to_numpy().tolist())
        yield (
            '"Same direction" only says that our estimate has the sign of the published one. It is '
            "no statistical test."
        )
