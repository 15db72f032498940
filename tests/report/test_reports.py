"""Tables, figures and the summary keep names as text and numbers exact."""

import csv
from pathlib import Path

import pandas as pd

from trunkline.studies.oom.figures import draw_oom
from trunkline.studies.published.tables import published_tables
from trunkline.studies.summary import summary
from trunkline.studies.variants.figures import draw_variants
from trunkline.tables.csvfile import read_table, write_table

NAMES = ["=1+1", "$x_{1$", "<b>|*a*", "NA", "007", "'quoted'", "-a; b"]


def test_a_table_reads_back_exactly_and_holds_no_formula():
    table = pd.DataFrame({"variant": NAMES, "loss": [-0.1 - 0.2, 1e-300, None, 1 / 3, 2, 3, 4]})
    write_table(table, Path("table.csv"))
    pd.testing.assert_frame_equal(read_table(Path("table.csv")), table, check_exact=True)
    cells = [row[0] for row in csv.reader(Path("table.csv").read_text().splitlines())]
    assert not [cell for cell in cells if cell[0] in "=+-@"]


def test_names_stay_text_in_figures_and_the_summary():
    tables = published_tables()
    tables["variants"] = tables["variants"].head(len(NAMES)).assign(variant=NAMES, peak_ratio=1.0)
    tables["oom_pairs"] = tables["oom_pairs"].head(len(NAMES)).assign(source_config_id=NAMES)
    # As mathematics, the second name would not parse.
    draw_variants(tables["variants"], Path("variants"))
    draw_oom(tables["oom_pairs"], None, Path("oom"))
    text = summary("Results", "", ["variants", "oom"], tables.get)
    assert text.count(r"| \<b\>\|\*a\* |") == text.count(r"| \$x\_{1\$ |") == 2


def test_a_study_in_which_no_pair_finished_is_still_drawn():
    table = published_tables()["variants"].query("status_a != 'completed'")
    draw_variants(table, Path("variants"))
    assert Path("variants.png").stat().st_size > 10_000
