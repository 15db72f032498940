"""The hidden commands with which the rules get from the store to tables, figures and summary.

Each works in one folder of results. `tabulate` and `summarize` read the records that a manifest
lists, and the others only files in that folder. None of them plans the study.
"""

from pathlib import Path
from typing import Annotated

import typer

from trunkline.base.startup import large_imports
from trunkline.base.written import write_text
from trunkline.launch.manifests import read_stored, read_summary
from trunkline.launch.outputs import SUMMARY, SUMMARY_PAGE, Outputs
from trunkline.store.store import Store
from trunkline.studies.kinds import FIGURES, kind_of


@large_imports()
def tabulate(manifest: Path, folder: Path) -> None:
    """Write the tables of the kind that a manifest is named for."""
    from trunkline.studies import results

    results.write(folder, kind_of(manifest.stem).tables.make(read_stored(manifest)))


@large_imports()
def analyse(folder: Path, kind: Annotated[str, typer.Argument()] = "horizon") -> None:
    """Write the tables that follow from a kind's first ones, such as a sweep's fits."""
    from trunkline.studies import results

    results.analyse(kind_of(kind), folder)


@large_imports()
def typeset(folder: Path, kind: str) -> None:
    """Write a kind's tables for LaTeX."""
    from trunkline.studies import results

    results.typeset(kind_of(kind), folder)


@large_imports()
def draw(name: str, folder: Path) -> None:
    """Draw one figure."""
    from trunkline.studies import results

    results.draw(FIGURES[name], folder)


@large_imports()
def summarize(manifest: Path, folder: Path) -> None:
    """Write the findings in sentences, and set them beside the published ones."""
    from trunkline.studies.summary import write_published_summary, write_study_summary

    if manifest.stem != SUMMARY:
        write_published_summary(folder)
        return
    study = read_summary(manifest)
    store = Store(Path(study["store"]))
    records = {name: map(store.read, keys) for name, keys in study["identities"].items()}
    write_study_summary(
        folder, list(study["sections"]), records, study["demonstration"], study["published"]
    )


def page(folder: Path, figures: Annotated[list[Path] | None, typer.Argument()] = None) -> None:
    """Write the summary with these figures as one HTML page."""
    from trunkline.report.summary import page as html

    study = read_summary(Outputs(folder).manifest(SUMMARY))
    name, captions = study["name"], dict[str, dict[str, str]]()
    for kind in map(kind_of, study["sections"]):
        paths = {str(kind.subfolder / "figures" / f"{f.name}.png"): f for f in kind.figures}
        drawn = {path: f.caption for path, f in paths.items() if folder / path in (figures or ())}
        captions |= {path: drawn for path, f in paths.items() if f is kind.usual_figure}
    write_text(folder / SUMMARY_PAGE, html(folder, name, captions))
