"""Ways to lay out a user's code. In each, one file holds a number that decides the result."""

import os
import sys
import venv
from pathlib import Path
from typing import NamedTuple


class Layout(NamedTuple):
    # The file with the number, and its text.
    file: str
    text: str
    # Python that sets VALUE from it.
    reading: str
    files: dict[str, str] = {}
    # For a command. `main.py` is the program.
    command: str = "{python} main.py"
    env: dict[str, str] = {}
    shell_path: str | None = None
    # A line for a .pth file of another interpreter, which then runs the command.
    other_python: str | None = None
    # Whether only the kernel can see the file being read.
    needs_kernel: bool = False

    @property
    def suits_a_function(self):
        return self.command == "{python} main.py" and not (self.env or self.other_python)


# HERE is the project's whole path, and AWAY that of a folder beside it.
MODULE, NUMBER = "VALUE = %d", "%d"
FROM_LAB = "from lab.tuning import VALUE"
FROM_VARIABLE = "import os; VALUE = int(os.environ['VALUE'])"
FINDER = (
    "import sys, importlib.machinery as m; sys.meta_path.append(type('F', (), {'find_spec': "
    "staticmethod(lambda name, *_, m=m: m.PathFinder.find_spec(name, ['AWAY']))}))"
)
LAYOUTS = {
    "module": Layout("tuning.py", MODULE, "from tuning import VALUE"),
    "package": Layout("lab/tuning.py", MODULE, FROM_LAB, {"lab/__init__.py": ""}),
    "no __init__": Layout("lab/tuning.py", MODULE, FROM_LAB),
    "relative import": Layout(
        "lab/tuning.py",
        MODULE,
        "from lab import VALUE",
        {"lab/__init__.py": "from .tuning import *"},
    ),
    "importlib": Layout("lab/tuning.py", MODULE, "VALUE = __import__('lab.tuning').tuning.VALUE"),
    "sys.path from __file__": Layout(
        "lib/tuning.py",
        MODULE,
        "import os, sys; sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)) + '/lib')\n"
        "from tuning import VALUE",
    ),
    "sys.path to elsewhere": Layout(
        "AWAY/tuning.py", MODULE, "import sys; sys.path.append('AWAY')\nfrom tuning import VALUE"
    ),
    "run_path": Layout(
        "AWAY/tuning.py", MODULE, "import runpy; VALUE = runpy.run_path('AWAY/tuning.py')['VALUE']"
    ),
    "the shell's PYTHONPATH": Layout("AWAY/lab/tuning.py", MODULE, FROM_LAB, shell_path="AWAY"),
    "data beside a package elsewhere": Layout(
        "AWAY/lab/value.txt",
        NUMBER,
        FROM_LAB,
        {"AWAY/lab/tuning.py": "VALUE = int(open(__file__[:-9] + 'value.txt').read())"},
        shell_path="AWAY",
    ),
    "a second checkout": Layout(
        "src/lab/tuning.py",
        MODULE,
        FROM_LAB,
        {"AWAY/lab/tuning.py": "VALUE = 9", "AWAY/lab/__init__.py": "", "src/lab/__init__.py": ""},
        env={"PYTHONPATH": "HERE/src"},
        shell_path="AWAY",
    ),
    "a scratch folder that libraries share": Layout(
        "AWAY/v.txt",
        NUMBER,
        "VALUE = int(open('AWAY/v.txt').read())",
        env={"HF_HOME": "AWAY", "WANDB_DIR": "AWAY", "HF_MODEL_PATH": "AWAY"},
    ),
    "opened to append": Layout(
        "AWAY/v.txt", NUMBER, "f = open('AWAY/v.txt', 'a+'); f.seek(0); VALUE = int(f.read())"
    ),
    "data file": Layout("value.txt", NUMBER, "VALUE = int(open('value.txt').read())"),
    "optional data file": Layout(
        "value.txt", NUMBER, "try: VALUE = int(open('value.txt').read())\nexcept OSError: VALUE = 9"
    ),
    "data beside the code": Layout(
        "value.txt",
        NUMBER,
        "import pathlib; VALUE = int(pathlib.Path(__file__).with_name('value.txt').read_text())",
    ),
    "data by its whole path": Layout(
        "AWAY/v.txt", NUMBER, "VALUE = int(open('AWAY/v.txt').read())"
    ),
    "data read by C": Layout(
        "AWAY/v.txt",
        NUMBER,
        "import ctypes, os; VALUE = int(os.read(ctypes.CDLL(None).open(b'AWAY/v.txt', 0), 9))",
        needs_kernel=True,
    ),
    "data read by a child": Layout(
        "value.txt",
        NUMBER,
        "import subprocess; VALUE = int(subprocess.check_output(['cat', 'HERE/value.txt']))",
        needs_kernel=True,
    ),
    "-m": Layout("lab/tuning.py", MODULE, FROM_LAB, command="{python} -m main"),
    "config among the words": Layout(
        "v.yaml",
        NUMBER,
        "import sys; VALUE = int(open(sys.argv[1].partition('=')[2]).read())",
        command="{python} main.py --config=v.yaml",
    ),
    "src layout": Layout("src/lab/tuning.py", MODULE, FROM_LAB, env={"PYTHONPATH": "HERE/src"}),
    "wrapper": Layout(
        "lab/tuning.py", MODULE, FROM_LAB, {"run.sh": "python main.py"}, "bash run.sh"
    ),
    "wrapper that sets PYTHONPATH": Layout(
        "AWAY/lab/tuning.py",
        MODULE,
        "VALUE = __import__('lab.tuning').tuning.VALUE",
        {"run.sh": "cd HERE\nPYTHONPATH=AWAY exec python main.py"},
        "sh run.sh",
        needs_kernel=True,
    ),
    "wrapper that sources": Layout(
        "AWAY/settings",
        "export VALUE=%d",
        FROM_VARIABLE,
        {"run.sh": 'F=AWAY; . "$F/settings"; python -I main.py'},
        "bash run.sh",
        needs_kernel=True,
    ),
    "other interpreter, editable": Layout(
        "AWAY/lab/tuning.py", MODULE, FROM_LAB, other_python="AWAY"
    ),
    "other interpreter, editable by a finder": Layout(
        "AWAY/lab/tuning.py", MODULE, FROM_LAB, other_python=FINDER
    ),
}
ENDINGS = {
    "trainer": (
        "import json, os\n"
        "request = json.load(open(os.environ['TRUNKLINE_REQUEST']))\n"
        "json.dump({'loss': VALUE}, open(request['result'], 'w'))"
    ),
    "oom": "import os; print(f'value{VALUE}', file=open(os.environ['TRUNKLINE_PHASES'], 'a'))",
    "function": (
        "from torch.nn.functional import cross_entropy\n"
        "def loss(logits, targets):\n"
        "    return cross_entropy(logits, targets, reduction='none', label_smoothing=VALUE / 9)"
    ),
}


class Lab:
    """A layout, written into the working directory and a folder beside it."""

    def __init__(self, layout, kind, monkeypatch):
        self.layout, self.kind = layout, kind
        self.away = Path.cwd() / "away"
        self.away.mkdir()
        Path("project").mkdir()
        monkeypatch.chdir("project")
        self.file = Path(self.placed(layout.file))
        for name, text in {"main.py": f"{layout.reading}\n{ENDINGS[kind]}", **layout.files}.items():
            self.write(Path(self.placed(name)), text)
        self.keys = {"command": layout.command}
        self.keys["env"] = {name: self.placed(value) for name, value in layout.env.items()}
        if layout.shell_path:
            monkeypatch.syspath_prepend(self.away)
            monkeypatch.setenv("PYTHONPATH", str(self.away), prepend=os.pathsep)
        if layout.other_python:
            venv.create("../env", symlinks=True)
            version = "python{}.{}".format(*sys.version_info)
            self.write(Path("../env/lib", version, "site-packages/lab.pth"), layout.other_python)
            self.keys["python"] = str(self.away.with_name("env") / "bin/python")

    def placed(self, text):
        return text.replace("AWAY", str(self.away)).replace("HERE", str(Path.cwd()))

    def write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.placed(text) + "\n")

    def set_value(self, value):
        self.write(self.file, self.layout.text % value)
