"""Every command in the manual runs, in the order of its page."""

import json
import re
import shutil

import pandas as pd
import pytest
import typer

from tests.docs.exceptions import SHORT_WALK, STAND_INS, stand_in_for
from tests.docs.pages import BLOCKS, COMMANDS, PAGES, blocks, inline_tokens, programs
from tests.docs.reader import RUNNABLE, Reader
from tests.inputs.test_hub import GPT2, SMOL, need
from trunkline.cli.main import app

WALK_THROUGH = "docs/own-study.md"
# The other pages are read in the folder that the walk-through leaves.
READ_IN_THE_CLONE = ("README.md", "config/README.md")
NEED_THE_HUB = {"docs/evaluations.md": GPT2, "docs/finetuning.md": SMOL}


def has_something_to_run(page):
    return any(
        block.commands or (block.language == "python" and not block.file) for block in blocks(page)
    )


def differs_when_long(page):
    for command in (command for block in blocks(page) for command in block.commands):
        stand_in = stand_in_for(command)
        if "snakemake" in programs(command) or (stand_in and stand_in.only_when_quick):
            return True
    return False


def cases():
    for page in filter(has_something_to_run, PAGES):
        if page == WALK_THROUGH:
            continue
        yield pytest.param(page, True, id=f"{page}-quick")
        if differs_when_long(page):
            yield pytest.param(page, False, id=f"{page}-whole", marks=pytest.mark.long)


def walk(folder, add_inputs, **how):
    (folder / "clone").mkdir()
    reader = Reader(folder / "clone", **how)
    reader.on_arrival = add_inputs
    reader.follow(WALK_THROUGH)
    return reader


@pytest.fixture(scope="module")
def walked(tmp_path_factory, add_inputs):
    """The folder of someone who has followed the walk-through, with shorter runs."""
    return walk(tmp_path_factory.mktemp("walk"), add_inputs, quick=True, shorter=SHORT_WALK).folder


def test_the_walk_through_ends_with_a_comparison_of_two_optimizers(walked):
    gaps = pd.read_csv(walked / "results/tables/horizon_comparison.csv")
    assert set(zip(gaps["a"], gaps["b"], strict=True)) == {("sync, adamw", "sync, muon")}
    assert gaps["gap"].notna().sum() == 4
    named = [token.content for token in inline_tokens(WALK_THROUGH) if token.type == "code_inline"]
    files = [name for name in named if name.startswith("results/")]
    assert files
    assert [name for name in [*files, "report.html"] if not (walked / name).exists()] == []


@pytest.mark.long
def test_the_whole_walk_through_gives_what_it_promises(tmp_path, add_inputs):
    reader = walk(tmp_path, add_inputs, quick=False)
    assert any(re.search(r"horizon, at most +36 +0 ", output) for output in reader.outputs)
    tables = reader.folder / "results/tables"
    assert not pd.read_csv(tables / "horizon_best.csv")["at_grid_edge"].any()
    assert pd.read_csv(tables / "horizon_comparison.csv")["gap_low"].notna().sum() == 4
    assert pd.read_csv(tables / "horizon_fit.csv")["alpha_low"].notna().all()


@pytest.mark.parametrize(("page", "quick"), list(cases()))
def test_a_page_can_be_followed(request, tmp_path, page, quick):
    if not quick and page in NEED_THE_HUB:
        need(NEED_THE_HUB[page])
    if page in READ_IN_THE_CLONE:
        folder = request.getfixturevalue("clone").root
    else:
        walked = request.getfixturevalue("walked")
        folder = shutil.copytree(walked, tmp_path / "my-study", symlinks=True)
    reader = Reader(folder, quick)
    reader.follow(page)
    assert reader.outputs


def test_every_command_is_run_or_has_a_stand_in():
    unknown = [c for c in COMMANDS if not stand_in_for(c) and not set(programs(c)) <= RUNNABLE]
    assert unknown == [], "add its program to RUNNABLE, or give it a stand-in"


def test_every_stand_in_is_needed():
    assert set(STAND_INS) - set(map(stand_in_for, COMMANDS)) == set()


def test_no_block_escapes_the_tests():
    for block in BLOCKS:
        assert block.language in ("bash", "python", "yaml", "json", "text", ""), block
        if block.language == "json":
            assert json.loads(block.text), block
        elif block.language in ("text", ""):
            command = re.search(r"^(\$ )?(trunkline|snakemake|make) ", block.text, re.MULTILINE)
            assert not command, f"{block}: put a command into a block that is marked as bash"


def test_a_command_that_fails_fails_its_page(tmp_path):
    (block,) = [block for block in blocks("docs/oom.md") if "trunkline pairs" in block.text]
    with pytest.raises(AssertionError, match=f"{block} exited with 2"):
        # This folder lacks the table that the command reads.
        Reader(tmp_path, quick=True).run_block(block)


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_and_flags_that_a_sentence_names_exist(page):
    known = typer.main.get_command(app).commands
    spans = (token.content for token in inline_tokens(page) if token.type == "code_inline")
    for span in (span for span in spans if re.match(r"trunkline [a-z]", span)):
        name = span.split()[1]
        assert name in known, span
        flags = {flag for option in known[name].params for flag in option.opts}
        assert set(re.findall(r"(?<= )--?[a-z][\w-]*", span)) <= flags | {"--help"}, span
