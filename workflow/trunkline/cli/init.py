"""`trunkline init`, which makes a new project, and `schema`, which prints the study's schema.

A project gets a Snakefile, the profiles, the reference and the JSON Schema. With a kind, its study
is one example, with the files that this names. Without one, it gets all the examples. Each study
opens with a line that points an editor to the schema.
"""

import json
import posixpath
import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from trunkline.base import assets
from trunkline.base.errors import InputError
from trunkline.cli.options import AsJson, print_json

IGNORED = "results/\n.snakemake/\n__pycache__/\n"
SCHEMA = "config/study.schema.json"


# For each kind that a project can start with, the example that becomes its study.
STARTS = {
    "optimizers": "first.yaml",
    "data": "examples/data-ablation.yaml",
    "architectures": "examples/architectures.yaml",
    "finetune": "examples/accuracy.yaml",
    "pipeline": "examples/pipeline.yaml",
    "variants": "examples/variants.yaml",
    "oom": "examples/oom-searches.yaml",
}
# The names of the sections mean the same.
SECTIONS = {"horizon": "optimizers", "stages": "pipeline"}
EXAMPLES_FILE = re.compile(r"config/examples/(?:\w+/)?([\w-]+\.jsonl)")
# Lines that are true only of the example where it stands.
OF_THE_CLONE = re.compile(r"^(results: .*|#   snakemake .*|# `make` .*)\n", re.MULTILINE)


def _bundled(*patterns: str) -> dict[str, bytes]:
    found = (path for pattern in patterns for path in assets.ROOT.glob(pattern))
    paths = sorted(path for path in found if path.suffix != ".pyc")
    return {path.relative_to(assets.ROOT).as_posix(): path.read_bytes() for path in paths}


def _one_study(kind: str) -> dict[str, bytes]:
    """Make an example the project's study, with the files that it reads under `data/`."""
    name = STARTS.get(SECTIONS.get(kind, kind))
    if not name:
        raise InputError(f'--kind: expected one of {", ".join(STARTS)}, not "{kind}"')
    text = OF_THE_CLONE.sub("", (assets.ROOT / "config" / name).read_text(encoding="utf-8"))
    files = {"config/config.yaml": EXAMPLES_FILE.sub(r"data/\1", text).encode()}
    for found in EXAMPLES_FILE.finditer(text):
        files[f"data/{found[1]}"] = (assets.ROOT / found[0]).read_bytes()
    return files


def _files(kind: str | None) -> dict[str, bytes]:
    """Gather the content of each file of a new project, by its path."""
    from trunkline.studies.schema import study_schema

    files = _one_study(kind) if kind else _bundled("config/*.yaml", "config/examples/**/*.*")
    files |= _bundled("profiles/*/*.*")
    for name, content in files.items():
        if name.startswith("config/") and name.endswith(".yaml"):
            # This line tells an editor where the schema is.
            schema = posixpath.relpath(SCHEMA, posixpath.dirname(name))
            files[name] = f"# yaml-language-server: $schema={schema}\n".encode() + content
    reference = (assets.ROOT / "config/README.md").read_text(encoding="utf-8")
    texts = {
        # The manual's other pages stay with the source, so links to them become plain words.
        "config/README.md": re.sub(r"\[([^\]]+)\]\(\.\./[^)]+\)", r"\1", reference),
        "Snakefile": assets.PROJECT_SNAKEFILE,
        ".gitignore": IGNORED,
        SCHEMA: json.dumps(study_schema()),
    }
    return files | {name: text.encode() for name, text in texts.items()}


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It may hold other files.")],
    kind: Annotated[
        str | None,
        typer.Option(help=f"Start with one study: {', '.join(STARTS)}.", show_default=False),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a folder in which `snakemake` runs a study. No file is ever overwritten."""
    files = _files(kind)
    if (folder / ".gitignore").exists():
        del files[".gitignore"]
    for path in (folder / name for name in files):
        if path.exists() or any(parent.is_file() for parent in path.parents):
            raise InputError(f"{path}: something is in its way, so nothing was written")
    try:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    except PermissionError as error:
        raise InputError(f"{folder}: cannot be written: {error.strerror}") from None
    if as_json:
        print_json({"folder": str(folder), "files": sorted(files)})
        return
    print(f"cd {shlex.quote(str(folder))}")
    if not kind:
        print("snakemake --configfile config/first.yaml   # a minute or two, to see that all works")
    print("snakemake   # runs config/config.yaml, which is yours to edit")


def schema(as_json: AsJson = True) -> None:
    """Print the JSON Schema of the study file, for an editor."""
    from trunkline.studies.schema import study_schema

    print_json(study_schema())
