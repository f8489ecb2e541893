"""Wherever a comparison shows ε, it is rounded up, and says if it is conditional and why."""

import math

import matplotlib.text
import pandas as pd
import pytest
from matplotlib.figure import Figure

from tffdp import compare
from tffdp.analysis.plots import PLOT_KINDS

LOG = "round,epsilon,train_acc,train_loss,val_acc,val_loss,sigma\n"
LOG += "1,1.0001,0.1,2,0.2,2,1\n2,2.0001,0.3,1,0.4,1,1\n"
WITHOUT_EPSILON = {"accuracy", "loss", "train_val_accuracy", "train_val_loss", "sigma"}
WITHOUT_EPSILON |= {"test_accuracy"}

pytestmark = pytest.mark.filterwarnings("ignore:These runs differ")


@pytest.fixture
def comparison(write_run):
    own = write_run("own", LOG, epsilon=2.0001, conditions=["ward names", "column means"])
    return compare(own, write_run("public", LOG, epsilon=2.0001))


def forms(comparison):
    latex = comparison.to_latex().splitlines()
    typeset = "\n".join(line for line in latex if not line.startswith("%")).replace("{*}", "*")
    markdown = comparison.to_markdown().replace("\\*", "*")
    return [str(comparison), comparison._repr_html_(), markdown, typeset]


def text_of(figure):
    return " ".join(" ".join(t.get_text() for t in figure.findobj(matplotlib.text.Text)).split())


def test_every_table_rounds_up_and_marks_the_conditional_run_alone(comparison):
    for text in forms(comparison):
        assert text.count("2.001*") == 1 and "2.000" not in text
        assert "is conditional" in text and "(ward names; column means)" in text
    assert "over ε = 1.001 to 2.001" in str(comparison)


def test_every_data_frame_and_the_csv_give_the_reasons(comparison):
    saved = pd.read_csv(comparison.save("out", kinds=[])[0])
    for table in comparison.table, comparison.over_seeds, comparison.frame, saved:
        assert table.conditions.notna().tolist() == (table.group == "own").tolist()
        assert "conditional" in table.conditions[0] and "ward names" in table.conditions[0]
        assert table.epsilon.max() == 2.0001


@pytest.mark.parametrize("kind", PLOT_KINDS)
def test_a_plot_gives_the_reasons_if_it_shows_epsilon(kind, comparison):
    text = text_of(comparison.plot(kind))
    expected = [each in text for each in ("own*", "ε is conditional", "ward names; column means")]
    assert expected == [kind not in WITHOUT_EPSILON] * 3
    assert "public*" not in text and ("1.001 to 2.001" in text) == (kind == "auc")


def test_so_does_a_plot_on_the_users_axes(comparison):
    assert "ε is conditional" in text_of(comparison.plot("epsilon", ax=Figure().subplots()))


def test_a_run_that_is_not_private_has_an_infinite_epsilon(write_run):
    comparison = compare(write_run("a", "round,epsilon\n1,inf\n", epsilon=None))
    assert comparison.table.epsilon[0] == math.inf and "conditions" not in comparison.table
    assert not any("conditional" in text or "*" in text for text in forms(comparison))


def test_runs_with_other_reasons_are_named(write_run):
    runs = [write_run("a", epsilon=1.0001, conditions=["x"]), write_run("b", conditions=["y"])]
    with pytest.warns(UserWarning, match="differ in ε"):
        first, second = (line for line in str(compare(runs)).splitlines() if line.startswith("*"))
    assert first.startswith("* For a, ε is conditional") and first.endswith("(x).")
    assert second.startswith("* For b, ε is conditional") and second.endswith("(y).")


def test_a_group_shows_its_largest_epsilon(write_run):
    for seed, epsilon in enumerate([1, 3.0001, 2]):
        write_run(f"g/seed{seed}", experiment="g", seed=seed, epsilon=epsilon, conditions=["x"])
    row = next(line for line in str(compare("g")).splitlines() if line.startswith("g "))
    assert row.split()[:4] == ["g", "3", "6", "3.001*"]
