"""Which files are a user's, and which belong to the system, a library or a cache."""

import fnmatch
import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from trunkline.base import assets
from trunkline.base.folders import COMPILED, typed_path

# More folders that are no user's, such as a site's software, with colons between them.
IGNORE_VARIABLE = "TRUNKLINE_IGNORE"
SYSTEM = (
    *("/usr", "/lib", "/lib32", "/lib64", "/bin", "/sbin", "/etc", "/proc", "/sys", "/dev", "/run"),
    *("/var/lib", "/var/cache", "/var/spool", "/snap", "/nix", "/cvmfs", "/tmp/ray"),
    *("/opt/rocm", "/opt/nvidia"),
    *("/System", "/Library", "/private/etc", "/opt/homebrew"),
)
SYSTEM_FILES = Path("/usr/lib")
SHARED_MEMORY = Path("/dev/shm")
NOT_SYSTEM = (Path("/usr/src"), Path("/run/media"), SHARED_MEMORY)
# The variables that name what is a library's alone.
LIBRARY_VARIABLE = re.compile(
    r"HF_(HUB|DATASETS|MODULES|XET|ASSETS)_CACHE|HF_TOKEN_PATH|TORCH_EXTENSIONS_DIR"
    r"|(TORCHINDUCTOR|TRITON|NUMBA|UV|WANDB)_CACHE_DIR|WANDB_(CONFIG|DATA)_DIR|VLLM_(CACHE|CONFIG)_ROOT"
    r"|CUDA_(HOME|PATH|CACHE_PATH)|ROCM_PATH|PYENV_ROOT|MPLCONFIGDIR"
    r"|SLURM_CONF|PYTHONPYCACHEPREFIX|\w*CA_BUNDLE|SSL_CERT_(FILE|DIR)"
    r"|NCCL_(TOPO|GRAPH|CONF)_FILE|UCX_CONFIG_DIR|TRITON_\w+_PATH"
)
CACHE_VARIABLE = re.compile(r"XDG_(CACHE|CONFIG|DATA)_HOME")
# In a home's hidden folders, these are libraries' own or hold settings that decide no result.
KNOWN_CACHES = re.compile(
    r"\.?(huggingface|torch.*|triton|nv|nvidia.*|cupy|numba|vllm|sglang|flashinfer|deepspeed|ray"
    r"|tilelang|deep_gemm|outlines|jax.*|keras|miopen|amd|comgr|matplotlib|font.*|wandb|mlflow"
    r"|comet.*|clearml.*|aim.*|trackio|tensorboard|pip|uv|conda.*|mamba.*|micromamba|pixi|pyenv"
    r"|cargo|rustup|julia|ccache|snakemake|ipython|jupyter|python.*|git.*|ssh|aws|gcloud|netrc|bin"
    r"|bash.*|zsh.*|profile|inputrc|terminfo|lmod.*|module.*|openmpi|pmix|nccl.*|slurm.*|pki)"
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
        self._ignored = [str((directory / typed_path(name)).resolve()) for name in ignored]
        variables = {**os.environ, **(variables or {})}
        named = [value for name, value in variables.items() if LIBRARY_VARIABLE.fullmatch(name)]
        named += variables.get(IGNORE_VARIABLE, "").split(os.pathsep)
        for name in SHARED_FOLDERS.keys() & variables.keys():
            named += [f"{variables[name]}/{part}" for part in SHARED_FOLDERS[name]]
        self._home = Path.home().resolve()
        # On a cluster, ~/.cache is often a link to a larger disk.
        links = [path for path in self._home.glob(".*") if path.is_symlink()]
        named += [str(link) for link in links if KNOWN_CACHES.fullmatch(link.name)]
        caches = [value for name, value in variables.items() if CACHE_VARIABLE.fullmatch(name)]
        self._caches = _real([*links, *caches])
        self._exempt = _real([*SYSTEM, *named, *libraries, assets.PACKAGE, directory / COMPILED])
        searched = os.pathsep.join(variables.get(name, "") for name in ("PATH", "LD_LIBRARY_PATH"))
        self._searched = _real(searched.split(os.pathsep))
        self.holds_libraries = functools.cache(self._holds_libraries)
        self.holds_caches = functools.cache(self._holds_caches)

    def _holds_caches(self, path: Path) -> bool:
        """Whether a path is hidden in the home folder, or in a cache, and is no known library's.

        Such a file could as well be an unknown library's as the user's.
        """
        tops = [top for top in (*self._caches, self._home) if path.is_relative_to(top)]
        if not tops or (path.is_relative_to(self.directory) and self.directory != self._home):
            return False
        parts = path.relative_to(tops[0]).parts
        is_hidden = tops[0] != self._home or (bool(parts) and parts[0].startswith("."))
        return is_hidden and not self.holds_libraries(path)

    def _is_exempt(self, path: Path) -> bool:
        if path in self._exempt:
            return True
        if not KNOWN_CACHES.fullmatch(path.name):
            return False
        # As ~/.triton, ~/.cache/torch or ~/.local/share/uv.
        above = path.parents[:3]
        hidden = (p for p in (path, *above) if p.parent == self._home and p.name.startswith("."))
        return path.parent in self._caches or any(hidden)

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

    def may_count(self, path: Path) -> bool:
        """Say whether what is at a path without links, or its absence, could decide a result."""
        is_a_tools = path.name in TOOLS_FILES or TOOLS_FOLDER.fullmatch(path.name)
        if is_a_tools or self.holds_libraries(path.parent) or self._is_exempt(path):
            return False
        if self.is_ignored(path) or path.name == "__pycache__":
            return False
        if path.exists():
            return not self._is_site_software(path)
        # The search for a program or a library ends otherwise on each machine.
        is_searched = ".so" in path.suffixes or not self._software.isdisjoint(path.parents)
        return path.is_relative_to(self.directory) or not is_searched

    def is_the_users(self, path: Path) -> bool:
        """Whether a file that exists is the user's, so that an identity has to hold it."""
        path = path.resolve()
        return self.may_count(path) and not self.holds_caches(path)
