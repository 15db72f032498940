"""Which files are a user's, and which belong to the system, a library or a cache."""

import fnmatch
import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from trunkline.base import assets
from trunkline.base.folders import COMPILED

# More folders that are no user's, such as a site's software, with colons between them.
IGNORE_VARIABLE = "TRUNKLINE_IGNORE"
SYSTEM = (
    *("/usr", "/lib", "/lib32", "/lib64", "/bin", "/sbin", "/etc", "/proc", "/sys", "/dev", "/run"),
    *("/var/lib", "/var/cache", "/var/spool", "/snap", "/nix", "/cvmfs", "/tmp/ray"),
    *("/opt/rocm", "/opt/nvidia"),
    *("/System", "/Library", "/private/etc", "/opt/homebrew"),
)
SYSTEM_FILES = Path("/usr/lib")
NOT_SYSTEM = (Path("/usr/src"), Path("/run/media"))
# The variables that name what is a library's alone.
LIBRARY_VARIABLE = re.compile(
    r"HF_(HUB|DATASETS|MODULES|XET|ASSETS)_CACHE|HF_TOKEN_PATH|TORCH_EXTENSIONS_DIR"
    r"|(TORCHINDUCTOR|TRITON|NUMBA|UV|WANDB)_CACHE_DIR|WANDB_(CONFIG|DATA)_DIR|VLLM_(CACHE|CONFIG)_ROOT"
    r"|XDG_(CACHE|CONFIG|DATA)_HOME|CUDA_(HOME|PATH|CACHE_PATH)|ROCM_PATH|PYENV_ROOT|MPLCONFIGDIR"
    r"|SLURM_CONF|PYTHONPYCACHEPREFIX|\w*CA_BUNDLE|SSL_CERT_(FILE|DIR)"
    r"|NCCL_(TOPO|GRAPH|CONF)_FILE|UCX_CONFIG_DIR|TRITON_\w+_PATH"
)
# These are often set to a whole scratch folder, in which the library has only some names.
SHARED_FOLDERS = {
    "HF_HOME": ("hub", "datasets", "modules", "xet", "assets", "accelerate", "token"),
    "TORCH_HOME": ("hub",),
    "TRITON_HOME": (".triton",),
    "WANDB_DIR": ("wandb",),
    "RAY_TMPDIR": ("ray",),
}
# The libraries of drivers and networks, which are nobody's own code, whoever seems to own them.
RUNTIME_LIBRARY = re.compile(
    r"lib(mpi|mca_|open-|pmix|hwloc|hcoll|ocoms|sharp|uc[cmpst]\b|uct_|fabric|ibverbs|mlx\d|rdmacm"
    r"|[nr]ccl|cud(a|art|nn)\b|cu(blas|fft|file|pti|rand|solver|sparse)|nv(idia|rtc|JitLink|shmem))"
    r"[\w+-]*\.so[.\d]*"
)
PACKAGES = {"site-packages", "dist-packages"}
TOOLS_FOLDER = re.compile(r"\.git|\.snakemake|torchinductor_.*|.*\.(egg|dist)-info")
TOOLS_FILES = {"pyvenv.cfg", ".python-version", "matplotlibrc"}
# What an environment has of its own, where the project shares its folder.
ENVIRONMENT_FOLDERS = {"bin", "lib", "lib64", "include", "share"}
SOFTWARE_FOLDERS = {*ENVIRONMENT_FOLDERS, "etc", "libexec", "nvvm", "targets"}


@functools.cache
def _is_environment(folder: Path) -> bool:
    """Whether a folder is the top of a virtual environment, of conda's, or of a Python."""
    marks = (folder / "pyvenv.cfg", folder / "conda-meta")
    return any(map(os.path.exists, marks)) or any(folder.glob("lib/python3*/os.py"))


def _real(folders: Iterable[str | Path]) -> list[Path]:
    return [Path(folder).resolve() for folder in folders if folder]


class Places:
    def __init__(
        self,
        directory: Path,
        ignored: Sequence[str] = (),
        libraries: Iterable[Path] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """`ignored` are a study's patterns from its `directory`, and `variables` its code's own."""
        self.directory = directory.resolve()
        self._ignored = [str((directory / Path(name).expanduser()).resolve()) for name in ignored]
        variables = {**os.environ, **(variables or {})}
        named = [value for name, value in variables.items() if LIBRARY_VARIABLE.fullmatch(name)]
        named += variables.get(IGNORE_VARIABLE, "").split(os.pathsep)
        for name in SHARED_FOLDERS.keys() & variables.keys():
            named += [f"{variables[name]}/{part}" for part in SHARED_FOLDERS[name]]
        self._home = Path.home().resolve()
        # On a cluster, ~/.cache is often a link to a larger disk.
        named += [str(path) for path in self._home.glob(".*") if path.is_symlink()]
        self._exempt = _real([*SYSTEM, *named, *libraries, assets.PACKAGE, directory / COMPILED])
        searched = os.pathsep.join(variables.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH"))
        self._searched = _real(searched.split(os.pathsep))
        self.holds_libraries = functools.cache(self._holds_libraries)

    def _is_exempt(self, path: Path) -> bool:
        is_hidden_at_home = path.parent == self._home and path.name.startswith(".")
        return is_hidden_at_home or path in self._exempt

    def _holds_libraries(self, folder: Path) -> bool:
        """Whether no file in a folder is the user's. A project can lie in such a folder, though."""
        above = [folder, *folder.parents]
        if folder.is_relative_to(self.directory):
            above = above[: above.index(self.directory)]
        for place in above:
            if place in NOT_SYSTEM:
                return False
            if self._is_exempt(place):
                return True
            if place.name in PACKAGES or TOOLS_FOLDER.fullmatch(place.name):
                return True
            if _is_environment(place.parent) and self._belongs_to_environment(place):
                return True
        return False

    def _belongs_to_environment(self, folder: Path) -> bool:
        if self.directory.is_relative_to(folder.parent):
            return folder.name in ENVIRONMENT_FOLDERS
        # pip keeps editable checkouts there.
        return folder.name != "src"

    @functools.cached_property
    def _software(self) -> set[Path]:
        """The folders of each installation that is on a path, or that a link there leads into."""
        folders = set(self._searched)
        for folder in self._searched:
            if not self.holds_libraries(folder):
                folders.update(
                    link.resolve().parent for link in folder.glob("*") if link.is_symlink()
                )
        prefixes = {folder.parent for folder in folders if folder.name in ENVIRONMENT_FOLDERS}
        return {prefix / name for prefix in prefixes for name in SOFTWARE_FOLDERS}

    def _is_site_software(self, path: Path) -> bool:
        """Whether somebody else has installed a file, as the modules of a cluster are."""
        if path.is_relative_to(self.directory):
            return False
        if RUNTIME_LIBRARY.fullmatch(path.name):
            return True
        status, system = path.stat(), SYSTEM_FILES.stat()
        # Under Apptainer without setuid, all files of the image seem to be the user's.
        is_in_the_image = system.st_uid == os.getuid() and status.st_dev == system.st_dev
        is_another_users = status.st_uid == 0 or status.st_uid != os.getuid() or is_in_the_image
        is_installed = ".so" in path.suffixes or not self._software.isdisjoint(path.parents)
        return is_another_users and is_installed

    def is_ignored(self, path: Path) -> bool:
        return any(
            path.is_relative_to(pattern) or fnmatch.fnmatchcase(str(path), pattern)
            for pattern in self._ignored
        )

    def is_the_users(self, path: Path) -> bool:
        """Whether a file that exists could decide a result, so that an identity has to hold it."""
        path = path.resolve()
        if self.holds_libraries(path.parent) or path.name in TOOLS_FILES or self._is_exempt(path):
            return False
        return not (self.is_ignored(path) or self._is_site_software(path))
