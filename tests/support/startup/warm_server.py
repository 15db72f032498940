"""Import the libraries once, and fork for each `warm_client`: `python warm_server.py FOLDER`.

Importing takes seconds, and most commands in a test take less than one. The server never computes,
so a fork is as fresh as a process that has just imported. It ends when its standard input does.
"""

import atexit
import fcntl
import gc
import importlib
import marshal
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import suppress

from warm_client import socket_path

# What the package imports only when it needs it.
LIBRARIES = (
    "peft",
    "transformers.trainer",
    "trl.trainer.dpo_trainer",
    "trl.trainer.grpo_trainer",
    "trl.trainer.kto_trainer",
    "lm_eval.evaluator",
    "lm_eval.models.huggingface",
    "torch.distributed.fsdp",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2.modeling_qwen2",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_pdf",
    "PIL.JpegImagePlugin",
    "bs4.dammit",
    "pulp",
    "pyarrow.pandas_compat",
    "smart_open",
    "rich.table",
    "snakemake.cli",
    "snakemake.workflow",
    "snakemake_executor_plugin_slurm",
)
MOST_REQUEST_BYTES, MOST_FILES = 2**18, 64


def build_validators(model):
    model.model_rebuild()
    for subclass in model.__subclasses__():
        build_validators(subclass)


def preload():
    gc.disable()
    package = importlib.import_module("trunkline")
    modules = [module.name for module in pkgutil.walk_packages(package.__path__, "trunkline.")]
    for name in (*LIBRARIES, *modules):
        if not name.endswith("__main__"):
            # A fork that needs this module meets the same error, and its test shows it.
            with suppress(Exception):
                importlib.import_module(name)
    # TRL imports Trackio, which fixes its folder then. Each fork has a folder of its own.
    for name in [name for name in sys.modules if name.partition(".")[0] == "trackio"]:
        del sys.modules[name]
    with suppress(Exception):
        # Finding Snakemake's plugins and building the validators take a second at each start.
        sys.modules["snakemake.cli"].get_argument_parser()
        build_validators(sys.modules["trunkline.spec.base"].Spec)
    gc.freeze()
    gc.enable()


def serve(listener):
    """Returns a request and its files in each fork, and exits in the server."""
    forks = {}  # From a fork's descriptor, which is readable once it ends, to its id and client.
    while True:
        clients = [client for _, client in forks.values()]
        ready, _, _ = select.select([sys.stdin, listener, *forks, *clients], [], [])
        for descriptor, (pid, client) in list(forks.items()):
            # A client says nothing after its request, so one that is readable has died.
            if descriptor in ready or client in ready or sys.stdin in ready:
                end_fork(pid, client)
                os.close(descriptor)
                del forks[descriptor]
        if sys.stdin in ready:
            os._exit(0)
        if listener in ready:
            client, _ = listener.accept()
            message, files, _, _ = socket.recv_fds(client, MOST_REQUEST_BYTES, MOST_FILES)
            pid = os.fork()
            if not pid:
                for connection in (listener, client, *clients):
                    connection.close()
                close_all(forks)
                return marshal.loads(message), files
            close_all(files)
            forks[os.pidfd_open(pid)] = pid, client
            tell(client, pid)


def end_fork(pid, client):
    os.kill(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    tell(client, os.waitstatus_to_exitcode(status))
    client.close()


def tell(client, number):
    with suppress(OSError):
        client.send(str(number).encode())


def close_all(descriptors):
    for descriptor in descriptors:
        os.close(descriptor)


def take_files(received, numbers):
    """Give each file the number that it has in the client."""
    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in received]
    close_all(received)
    for file, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(file, number)
    close_all(out_of_the_way)


def become_client(request, files):
    take_files(files, request["files"])
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["variables"])
    # It names the client's parent, and a child whose parent is another takes itself for an orphan.
    os.environ.pop("TRUNKLINE_PARENT", None)
    tempfile.tempdir = None
    sys.modules["huggingface_hub.constants"].HF_HUB_OFFLINE = os.getenv("HF_HUB_OFFLINE") == "1"
    sys.path[:] = request["path"]
    sys.argv[1:] = request["arguments"]
    importlib.invalidate_caches()
    # Otherwise a run that forgot to seed them would still repeat itself.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()


def run(request):
    """Run a module or a script as Python does. Returns the exit code."""
    module = request["module"]
    # Python warns of a module that runs when it has been imported.
    if not hasattr(sys.modules.get(module), "__path__"):
        sys.modules.pop(module, None)
    try:
        if module:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(request["script"], run_name="__main__")
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def main(folder):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(socket_path(folder))
    listener.listen(128)
    # The caller goes on once clients can connect, and no test finds the server among its children.
    if os.fork():
        return
    ready, _, _ = select.select([sys.stdin, listener], [], [])
    if sys.stdin in ready:
        return
    code = 1

    # Handlers run from last to first. So this skips only the slow taking apart of the libraries.
    @atexit.register
    def leave():
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)

    preload()
    request, files = serve(listener)
    become_client(request, files)
    code = run(request)


if __name__ == "__main__":
    main(sys.argv[1])
