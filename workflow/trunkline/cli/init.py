"""`trunkline init` and `schema`."""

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


def _files() -> dict[str, bytes]:
    """The content of each file of a new project, by its path."""
    from trunkline.studies.schema import study_schema

    patterns = ("config/*.yaml", "config/examples/*.*", "profiles/*/*.*")
    paths = sorted(path for pattern in patterns for path in assets.ROOT.glob(pattern))
    files = {path.relative_to(assets.ROOT).as_posix(): path.read_bytes() for path in paths}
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
    as_json: AsJson = False,
) -> None:
    """Make a folder in which `snakemake` runs a study. No file is ever overwritten."""
    files = _files()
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
    print(
        f"cd {shlex.quote(str(folder))}\n"
        "snakemake --configfile config/tiny.yaml   # a few minutes, to see that all works\n"
        "snakemake                                 # config/config.yaml, which is yours to edit"
    )


def schema(as_json: AsJson = True) -> None:
    """Print the JSON Schema of the study file, for an editor."""
    from trunkline.studies.schema import study_schema

    print_json(study_schema())
