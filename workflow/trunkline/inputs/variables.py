"""The environment variables that a user's code names, whose digests are part of its identity.

Names are found by searching the code's strings and the command's words. Variables that describe the
machine, configure a logger or hold a secret are left out, so that a new shell or another node
trains nothing again.
"""

import ast
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from trunkline.base.errors import InputError
from trunkline.base.secrets import SECRET_NAME
from trunkline.inputs.code import Code, CodeFile
from trunkline.inputs.command_files import CONFIGS
from trunkline.inputs.known import Known, key_of
from trunkline.spec.base import digest

OF_THE_MACHINE = re.compile(
    r"_|PATH|HOME|USER(NAME)?|LOGNAME|HOST(NAME)?|SHELL|(OLD)?PWD|SHLVL|TERM\w*|COLUMNS|LINES"
    r"|LANG\w*|TZ|TE?MP(DIR)?|DISPLAY|EDITOR|PAGER|CI|(NO|FORCE)_COLOR|VIRTUAL_ENV\w*|\w*(?i:proxy)"
    r"|(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|\w+_(NUM_THREADS|VISIBLE_DEVICES|CA_BUNDLE)"
    r"|(LC|XDG|SSH|SSL|LD|CONDA|MAMBA|PIP|UV|LMOD|SLURM|SBATCH|PBS|LSB|MASTER|OMPI|PMIX?|NCCL|GLOO)_\w*"
    r"|(UCX|FI|OMP|MKL|KMP|RAY|HF|TOKENIZERS|TRITON|TQDM|SNAKEMAKE|TRUNKLINE|PYTEST|AWS)_\w*"
    r"|(WANDB|MLFLOW|COMET|NEPTUNE|CLEARML|TRACKIO|TENSORBOARD)_\w*|PYTHON(?!HASHSEED)\w*"
    r"|CUDA_(HOME|DEVICE_ORDER)|TRANSFORMERS_(OFFLINE|VERBOSITY|CACHE)|LOG_?LEVEL"
)
# Beside Python, the files in which a name may be a variable's. Any other is taken for data.
PROGRAMS = (".sh", ".bash", ".pl", ".rb", ".lua", ".js", ".jl", ".r", ".c", ".cpp", ".rs", ".go")
READS_VARIABLES = re.compile(rb"environ|getenv|expandvars")
IN_CAPITALS, AFTER_A_SIGN = re.compile(r"\b[A-Z][A-Z0-9_]+\b"), re.compile(r"\$\{?(\w+)")


def _names_in(file: CodeFile) -> Iterator[str]:
    content = file.content or b""
    if file.path.suffix == ".py":
        with suppress(InputError):
            nodes = (node for node in ast.walk(file.tree) if isinstance(node, ast.Constant))
            texts = [node.value for node in nodes if isinstance(node.value, str)]
            reads = READS_VARIABLES.search(content)
            for text in texts:
                # As in "LAB_LR", "LAB_{}" and "$LAB_DATA/train.bin".
                whole = re.fullmatch(r"(\w+)(\{.*|%s.*)?", text)
                if whole and (whole[1].isupper() or reads):
                    yield whole[1]
                yield from AFTER_A_SIGN.findall(text)
            return
    if file.path.suffix.lower() in (".py", *PROGRAMS, *CONFIGS) or content.startswith(b"#!"):
        text = content.decode(errors="replace")
        yield from (*IN_CAPITALS.findall(text), *AFTER_A_SIGN.findall(text))


def _value(text: str, code: Code) -> str | None:
    """Hash a variable's value. A path counts only by which of the code's files it selects."""
    if not text.startswith("/"):
        return digest(text)
    place = Path(os.path.realpath(text))
    chosen = [file for file in code.files.values() if file.path.resolve().is_relative_to(place)]
    is_a_choice = 0 < len(chosen) < len(code.files)
    return digest(sorted(file.sha256 for file in chosen)) if is_a_choice else None


def shell_variables(
    known: Known, code: Code, words: Sequence[str], settled: Collection[str]
) -> dict[str, str]:
    """Map `$NAME` to a digest of its value, for each set variable that the code names.

    `settled` has the names that the study sets or ignores, which are left out.
    """
    names = {name for file in code.files.values() for name in _names_in(file)}
    names.update(name for word in words for name in AFTER_A_SIGN.findall(word))
    starts = tuple(name for name in names if name.endswith("_") and name.strip("_"))
    found = {}
    for name, text in sorted(os.environ.items()):
        is_named = (name in names or name.startswith(starts)) and name not in settled
        is_exempt = OF_THE_MACHINE.fullmatch(name) or SECRET_NAME.fullmatch(name)
        if is_named and not is_exempt and (value := _value(text, code)):
            found[f"${name}"] = value
    key = key_of("shell", code.identity(our_python=False))
    return known.value(key, found, "the variables that your code names")
