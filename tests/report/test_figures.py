"""A figure can go into a paper as it is, at the width and with the words that a study asks for."""

import json
import re
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import font_manager
from matplotlib.collections import PolyCollection
from matplotlib.colors import rgb_to_hsv, to_rgb
from matplotlib.figure import Figure
from matplotlib.path import Path as Outline
from PIL import Image

import trunkline
from tests.support.checkpoints import checkpoint
from tests.support.figures import SIZES, layout_faults, made_up_sweep, tick_labels, visible_texts
from tests.support.known_truth import finetune_tables_of
from tests.support.stand_ins import StandIns
from tests.support.studies import (
    CHAT,
    CORPUS,
    as_json,
    finetune,
    from_folder,
    horizon,
    report,
    tables,
)
from trunkline.analysis.winners import winners
from trunkline.base.errors import InputError
from trunkline.importing.logs.runs import LoggedRun
from trunkline.report import lettering
from trunkline.report.looks import KNOWN, Palette
from trunkline.report.summary import page
from trunkline.spec.figures import FigureOptions
from trunkline.studies import results
from trunkline.studies.evaluations.scored_runs import ScoredRun
from trunkline.studies.kinds import FIGURES, KINDS
from trunkline.studies.published.tables import published_tables
from trunkline.studies.stored_logs import as_in_the_study
from trunkline.tables.folder import TableFolder

JAPANESE = "ミューオン最適化"
ONE_SIZE = {"small": SIZES["small"]}


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    """Three sizes of two optimizers, with Japanese names among them."""
    sizes = dict(zip(["小さい", "medium", "large"], SIZES.values(), strict=True))
    folder = made_up_sweep(tmp_path_factory.mktemp("six"), ["adamw", JAPANESE], sizes)
    results.analyse(KINDS["horizon"], folder)
    return trunkline.load(folder)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    results.write(folder, published_tables())
    results.write(folder, {"horizon_best": winners(trunkline.load(folder)["horizon_runs"])})
    return trunkline.load(folder)


def words(figure):
    """Every text of a figure, without its line breaks."""
    return [" ".join(text.get_text().split()) for text in visible_texts(figure)]


def named_colours(figure):
    top = figure.legends[0]
    return {
        text.get_text(): handle.get_color()
        for text, handle in zip(top.get_texts(), top.legend_handles, strict=True)
    }


def has_every_glyph(text):
    files = map(font_manager.findfont, text.get_fontfamily())
    known = set().union(*(font_manager.get_font(file).get_charmap() for file in files))
    return all(ord(character) in known for character in text.get_text().replace("\n", ""))


@pytest.mark.parametrize("name", ["", "_lr", "_curves", "_sizes", "_transfer", "_speedup"])
def test_at_one_columns_width_every_text_is_whole_and_apart(six, name):
    figure = six.figure(f"horizon{name}", width=3.3)
    assert figure.get_figwidth() == 3.3
    assert layout_faults(figure) == []
    assert JAPANESE in words(figure)
    assert all(map(has_every_glyph, visible_texts(figure)))
    # Every line has this method.
    assert not [text for text in words(figure) if "sync" in text]


@pytest.mark.parametrize("name", ["horizon", "horizon_lr", "variants", "oom"])
def test_the_published_figures_fit_a_column_with_large_text(published, name):
    assert layout_faults(published.figure(name, width=3.3, font_size=10)) == []


def test_twelve_lines_all_look_different_and_fit_a_column():
    names = [f"optimizer {n}" for n in range(10)] + ["_hidden", "a name that goes on and on " * 3]
    figure = trunkline.load(made_up_sweep(Path("twelve"), names, ONE_SIZE, seeds=(1,))).figure(
        "horizon", width=3.3
    )
    handles = figure.legends[0].legend_handles
    assert len({(h.get_color(), h.get_marker(), h.get_linestyle()) for h in handles}) == 12
    assert layout_faults(figure) == []


def test_ticks_fall_on_round_values_and_not_on_the_runs(six):
    figure = six.figure("horizon_sizes")
    by_tokens, by_compute = ([t.get_text() for t in tick_labels(p.xaxis)] for p in figure.axes)
    assert by_tokens == ["200M", "500M", "1B", "2B", "5B", "10B", "20B"]
    assert by_compute == ["10¹⁷", "10¹⁸", "10¹⁹"]


def test_what_is_compared_has_the_colour_and_size_has_the_shade():
    lines = [
        {"method": "sync", "model": model, "optimizer": optimizer}
        for model in ("large", "small", "medium")
        for optimizer in ("mine", "adamw")
    ]
    palette = Palette(lines, ["small", "medium", "large"])
    hues = {}
    for optimizer in ("mine", "adamw"):
        own = [lines[0] | {"model": size, "optimizer": optimizer} for size in palette.sizes]
        colours = [to_rgb(palette.shaded(names).colour) for names in own]
        hues[optimizer] = [rgb_to_hsv(colour)[0] for colour in colours]
        assert max(hues[optimizer]) - min(hues[optimizer]) < 0.03
        assert sum(colours[0]) > sum(colours[1]) > sum(colours[2])
    assert abs(hues["mine"][0] - hues["adamw"][0]) > 0.3
    assert palette.label(lines[0]) == "large, mine"


def test_optimizers_share_each_panel_and_keep_their_colours_in_every_figure(six):
    rates = six.figure("horizon_lr")
    colours = named_colours(rates)
    assert list(colours) == ["adamw", JAPANESE]
    for panel in rates.axes:
        assert set(colours.values()) <= {line.get_color() for line in panel.lines}
    assert named_colours(six.figure("horizon_speedup")) == {JAPANESE: colours[JAPANESE]}


def test_a_doubtful_fit_is_named_and_has_no_band():
    folder = made_up_sweep(Path("sweep"), ["adamw", "muon"], ONE_SIZE)
    runs = trunkline.load(folder)["horizon_runs"]
    runs.loc[(runs["optimizer"] == "muon") & (runs["horizon"] == 80), "loss"] += 0.4
    results.write(folder, {"horizon_runs": runs, "horizon_best": winners(runs)})
    figure = trunkline.load(folder).figure("horizon")
    (band,) = [each for each in figure.axes[0].collections if isinstance(each, PolyCollection)]
    assert tuple(band.get_facecolor()[0][:3]) == to_rgb(named_colours(figure)["adamw"])
    assert "Doubtful fit: muon." in words(figure)


def test_a_line_whose_runs_all_diverged_is_marked_in_every_figure():
    folder = made_up_sweep(Path("sweep"), ["adamw", "muon"], ONE_SIZE, seeds=(1,))
    sweep = trunkline.load(folder)
    runs, curves = sweep["horizon_runs"], sweep["horizon_curves"]
    runs.loc[runs["optimizer"] == "muon", ["status", "loss"]] = ["diverged", None]
    tables = {"horizon_runs": runs, "horizon_curves": curves[curves["optimizer"] == "adamw"]}
    results.write(folder, tables | {"horizon_best": winners(runs)})
    assert {"No winner: muon.", "diverged runs"} <= set(words(sweep.figure("horizon")))
    assert "diverged" in words(sweep.figure("horizon_lr"))
    assert "no run completed (muon)" in " ".join(words(sweep.figure("horizon_curves")))


def test_the_published_variants_have_no_empty_row_and_name_those_left_out(published):
    figure, table = published.figure("variants"), published["variants"]
    rows = [text.get_text() for text in tick_labels(figure.axes[0].yaxis)]
    assert rows == list(table.dropna(subset="peak_ratio")["variant"])
    assert [text.get_text() for text in tick_labels(figure.axes[-1].xaxis)] == ["0.01", "0.1", "1"]
    notes = figure.legends[-1].get_title().get_text().replace("-\n", "-")
    assert set(table["variant"]) - set(rows) <= set(re.findall(r"[\w.-]*\w", notes))


def test_labels_replace_names_and_an_axis_text_once(published):
    labels = {"sync": "awc8", "awc8": "sync", "Training tokens": "Tokens, $D$"}
    plain, swapped = published.figure("horizon"), published.figure("horizon", labels=labels)
    assert named_colours(swapped)["awc8"] == named_colours(plain)["sync"]
    assert {"Gap to awc8 (nats)", "Tokens, $D$"} <= set(words(swapped))
    assert "Training tokens" not in words(swapped)


def test_the_workflow_and_the_notebook_draw_with_the_studys_settings(published):
    folder = Path(shutil.copytree(published.folder, "copy"))
    options = {"width": 3.3, "font_size": 7, "labels": {"both finish": "neither runs out"}}
    (folder / results.FIGURE_OPTIONS).parent.mkdir(parents=True)
    (folder / results.FIGURE_OPTIONS).write_text(json.dumps({"options": options}))
    results.draw(FIGURES["oom"], folder)
    with Image.open(folder / "figures/oom.png") as image:
        assert image.width == 660
    figure = trunkline.load(folder).figure("oom", width=5, labels={"math": "MATH"})
    assert (figure.get_figwidth(), figure.axes[0].xaxis.label.get_fontsize()) == (5, 7)
    assert {"neither runs out", "qwen25_3b, MATH, safe_margin"} <= set(words(figure))


def test_the_same_table_gives_the_same_bytes_whatever_the_users_style(six):
    def drawn(name):
        folder = Path(shutil.copytree(six.folder, name))
        results.draw(FIGURES["horizon_transfer"], folder)
        return [path.read_bytes() for path in sorted(folder.glob("figures/*"))]

    pdf, png = drawn("first")
    with matplotlib.rc_context({"font.size": 20, "axes.grid": True, "pdf.fonttype": 3}):
        assert drawn("second") == [pdf, png]
    assert b"IPAexGothic" in pdf
    assert b"/Type3" not in pdf


def test_a_notebooks_figure_writes_no_file_and_is_saved_later_with_its_fonts(published):
    style = dict(matplotlib.rcParams)
    figure = published.figure("variants")
    assert isinstance(figure, Figure)
    assert not (published.folder / "figures").exists()
    assert dict(matplotlib.rcParams) == style
    assert figure._repr_png_()[0].startswith(b"\x89PNG")
    figure.axes[0].set_title("Mine")
    figure.savefig("mine.pdf")
    assert b"/FontFile2" in Path("mine.pdf").read_bytes()


def test_a_notebook_lists_its_figures_and_refuses_what_it_cannot_draw(published):
    assert list(published.figures) == ["horizon", "horizon_lr", "variants", "oom"]
    with pytest.raises(InputError, match=r'no figure is named "finetune"\. It has: horizon, '):
        published.figure("finetune")
    with pytest.raises(InputError, match=r"width: .*less than or equal to 30"):
        published.figure("oom", width=85)
    with pytest.raises(InputError, match=r"14 points needs a width of at least 4\.3 inches"):
        published.figure("oom", width=3.3, font_size=14)


def test_a_character_that_no_font_has_gets_one_plain_warning(published, capsys, recwarn):
    # A Tangut character, which is in none of the fonts that come with us.
    rare = "\U00017000"
    if not lettering.missing_characters(rare):
        pytest.skip("this machine has a font for Tangut")
    published.figure("oom", labels={"both finish": rare}).savefig("oom.png")
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"oom: no font on this machine has {rare}" in warning
    assert "Install Noto Sans" in warning
    assert not [each for each in recwarn if "Glyph" in str(each.message)]


def test_one_budget_has_no_axis_of_tokens_and_its_sizes_a_numeric_one():
    folder = made_up_sweep(Path("one"), ["adamw", "muon"], ONE_SIZE, horizons=(10,))
    figure = trunkline.load(folder).figure("horizon")
    assert [label.get_text() for label in tick_labels(figure.axes[0].yaxis)] == ["adamw", "muon"]
    assert "Training tokens" not in words(figure) and layout_faults(figure) == []
    folder = made_up_sweep(Path("sizes"), ["adamw", "muon"], horizons=(10,))
    figure = trunkline.load(folder).figure("horizon")
    assert (figure.axes[0].get_xlabel(), figure.axes[0].get_xscale()) == ("Parameters", "log")
    assert layout_faults(figure) == []


def test_a_speedup_that_has_only_a_bound_is_drawn_as_one():
    folder = made_up_sweep(Path("sweep"), ["adamw", "muon"], ONE_SIZE)
    runs = trunkline.load(folder)["horizon_runs"]
    runs.loc[runs["optimizer"] == "muon", "loss"] -= 1
    results.write(folder, {"horizon_runs": runs})
    results.analyse(KINDS["horizon"], folder)
    figure = trunkline.load(folder).figure("horizon_speedup")
    (arrows,) = (line for line in figure.axes[0].lines if isinstance(line.get_marker(), Outline))
    assert list(arrows.get_ydata()) == pytest.approx([1, 2, 4, 8])
    assert "at least" in words(figure) and "no interval" not in words(figure)


@pytest.mark.parametrize(
    ("rows", "axis"), [([100, 400, 1600], "Training rows"), ([9] * 3, "data_files")]
)
def test_a_grid_over_files_has_their_sizes_for_an_axis_or_no_line(rows, axis):
    files = {"data_files": ["n100", "n400", "n1600"], "rows": rows, "val_loss": [2.3, 2.2, 2.1]}
    tables = finetune_tables_of(pd.DataFrame(files).assign(line="", seed=1, lr=[1, 2, 3]))
    tables["finetune"] = tables["finetune"].assign(tuned="data_files")
    results.write(
        Path(), tables | {"finetune_steps": pd.DataFrame(columns=["identity", "val_loss"])}
    )
    panel = results.as_object(FIGURES["finetune_grid"], Path(), FigureOptions()).axes[0]
    assert panel.get_xlabel() == axis
    assert list(panel.lines[0].get_ydata()) == [2.3, 2.2, 2.1]
    assert (panel.lines[0].get_linewidth() > 0) == (axis == "Training rows")


def test_a_finetune_gets_a_row_for_each_line_and_its_gain_against_its_forgetting(monkeypatch):
    StandIns(monkeypatch)
    data = {"files": str(CHAT), "validation_fraction": 0.25}
    keys = from_folder(
        checkpoint("base"), data=data, lines={"full": {}, "lora": {"lora": {"rank": 2}}}
    )
    study = finetune(**keys) | {"evaluations": {"prose": {"files": str(CORPUS), "limit": 2}}}
    monkeypatch.setattr(
        ScoredRun, "items", lambda run, m: np.array([[run.result["metrics"][m]], [1]])
    )
    runs, made = tables(study, "finetune")["finetune"], report(study, "evaluations")
    scores = made["evaluations_best"].query("metric == 'bits_per_byte'")["mean"].to_numpy()
    found = trunkline.load("results")
    (panel,) = found.figure("evaluations").axes
    names = [label.get_text() for label in tick_labels(panel.yaxis)]
    assert names == ["base", "finetune full", "finetune lora"]
    (panel,) = found.figure("finetune_forgetting").axes
    points = [tuple(line.get_xydata()[0]) for line in panel.lines if line.get_markersize() == 8]
    gains = runs["base_val_loss"] - runs["val_loss"]
    np.testing.assert_allclose(points, np.c_[gains, scores[1:] - scores[0]])
    between = made["evaluations_gaps"].query("a == 'finetune full' and metric == 'bits_per_byte'")
    assert between["gap"].item() == pytest.approx(scores[2] - scores[1])
    assert "\nbase & $" in Path("results/tables/evaluations.tex").read_text()


def test_stored_runs_are_plotted_with_the_studys_names_and_colours(monkeypatch):
    StandIns(monkeypatch)
    study = horizon(optimizers={"adamw": None, "muon": None}, horizons=[1])
    runs = tables(study, "horizon")["horizon_runs"]
    results.write(Path("results"), {"horizon_runs": runs})
    keys = list(runs["identity"])[::-1]
    drawn = as_json("plot", *keys, "-o", "curves.pdf", "--configfile", "study.yaml")["runs"]
    assert drawn == ["muon", "adamw"]
    logged = [LoggedRun(key[:12], {}) for key in keys]
    looks = as_in_the_study(logged, TableFolder(Path("results")))
    assert [look.colour for look in looks.values()] == [KNOWN["muon"], KNOWN["adamw"]]


def test_the_page_opens_with_the_studys_name_its_contents_and_its_main_figure():
    Path("figures").mkdir()
    for name in ("main", "other"):
        Path(f"figures/{name}.png").write_bytes(b"")
    Path("summary.md").write_text(
        "# Results\n\n## The answer\n\n## More\n\n![](figures/other.png)\n"
    )
    captions = {"figures/main.png": "First.", "figures/other.png": "Second."}
    text = page(Path(), "my study", {"figures/other.png": captions})
    parts = (
        "<title>my study",
        "<h1>my study",
        'href="#more"',
        "main.pdf",
        'id="the-answer"',
        "other.pdf",
    )
    assert sorted(parts, key=text.index) == list(parts) and text.count("main.pdf") == 1
