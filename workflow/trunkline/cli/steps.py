"""The steps from the store to the figures. Each works in one folder of results."""

from pathlib import Path
from typing import Annotated

import typer

from trunkline.base.startup import large_imports
from trunkline.base.written import write_text
from trunkline.launch.manifests import read_stored, read_summary
from trunkline.launch.outputs import SUMMARY, SUMMARY_PAGE
from trunkline.store.store import Store
from trunkline.studies.kinds import FIGURES, KINDS


@large_imports()
def tabulate(manifest: Path, folder: Path) -> None:
    """Write the tables of the kind that a manifest is named for."""
    from trunkline.studies import results

    results.write(folder, KINDS[manifest.stem].tables.make(read_stored(manifest)))


@large_imports()
def analyse(folder: Path, kind: Annotated[str, typer.Argument()] = "horizon") -> None:
    """Write the tables that follow from a kind's first ones, such as a sweep's fits."""
    from trunkline.studies import results

    results.analyse(KINDS[kind], folder)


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
    from trunkline.report.page import page as html

    drawn = {path.stem for path in figures or ()}
    captions = {
        kind.figures[0].name: {f.name: f.caption for f in kind.figures if f.name in drawn}
        for kind in KINDS.values()
        if kind.figures and not kind.stands_alone
    }
    write_text(folder / SUMMARY_PAGE, html(folder, captions))
