"""What compare draws."""

import json
from pathlib import Path

import numpy as np
import pytest
from comparison.figure import draw
from comparison.runs import read_runs
from made_up_runs import (
    SCORE,
    attempt,
    cells,
    command,
    drawn,
    legend,
    make_minimal_run,
    make_run,
    write_columns,
)
from numpy.testing import assert_allclose

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def test_a_program_can_draw_groups_of_its_own():
    runs, damaged = read_runs([make_run("a", [1, 2]), make_run("b", [3, 6])])
    figure = draw({runs[0].task: {"mine": runs}}, ["steps", "seconds"], "eval_return")
    assert_allclose(figure.axes[1].lines[0].get_xydata(), [[0.5, 2], [1, 4]])
    assert legend(figure.axes[0]) == ["mine (n=2)"] and not damaged


def test_a_figure_can_be_a_pdf():
    command(make_run("a", [1, 2]), "--out", "figure.pdf")
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")


def test_a_run_that_met_its_goal_is_held_at_its_last_value():
    for name, evaluations in dict(a=[0, 2, 3], b=[1, 4, 5], c=[9]).items():
        make_run(name, evaluations, steps=300, goal=9)
    assert_allclose(drawn("*")[0].lines[0].get_ydata(), [1, 4, 5])


def test_a_line_turns_faint_where_seeds_have_ended():
    make_run("a", [0, 2], steps=400)
    make_run("b", [2, 4, 6, 8])
    (axes,) = drawn("*")
    solid, faint, *_ = axes.lines
    assert_allclose(solid.get_xydata(), [[100, 1], [200, 3]])
    assert_allclose(faint.get_xydata(), [[200, 3], [300, 6], [400, 8]])
    assert faint.get_alpha() < 0.5 and axes.collections[0].get_paths()[0].vertices.max() == 200
    assert "fewer seeds" in axes.get_legend().get_texts()[-1].get_text()


def test_a_figure_to_hand_in():
    for size in [16, 4]:
        for noise in [1, 1.5]:
            make_run(f"run{size}-{noise}", [size, size * noise], batch_size=size, noise=noise)
    flags = ["*", "--panels", "batch-size", "--title", "$1_$", "--label", "ars noise=1", "Calm"]
    panels = drawn(*flags, "--xlabel", "Time", "--ylabel", "Score")
    assert [x.get_title() for x in panels] == [f"Toy-v0, batch_size={size}" for size in (4, 16)]
    for axes, size in zip(panels, [4, 16]):
        lines = {line.get_label(): line.get_ydata()[-1] for line in axes.lines}
        assert lines == {"Calm (n=1)": size, "ars noise=1.5 (n=1)": 1.5 * size}
        assert (axes.get_xlabel(), axes.get_ylabel()) == ("Time", "Score\n(median, quartiles)")
    assert panels[0].get_ylim() == panels[1].get_ylim()
    assert panels[0].figure.get_suptitle() == "$1_$"


def test_any_columns_smoothed_with_a_mean_and_deviation():
    make_minimal_run("a", [0, 2, 10])
    make_minimal_run("b", [4, 6, 2])
    make_minimal_run("c", [2, 1, 0])
    flags = "* --y train_return --y KL --x iteration --smooth 2 --band std".split()
    returns, kl = drawn(*flags)
    smoothed = np.array([[0, 1, 6], [4, 5, 4], [2, 1.5, 0.5]])
    assert_allclose(returns.lines[0].get_xydata().T, [[1, 2, 3], smoothed.mean(0)])
    band = returns.collections[0].get_paths()[0].vertices
    assert_allclose(
        np.unique(band[band[:, 0] == 3, 1]),
        smoothed[:, 2].mean() + smoothed[:, 2].std() * np.array([-1, 1]),
    )
    assert_allclose(kl.lines[0].get_ydata(), [-1, -1.5, -2.5])


def test_a_band_from_the_lowest_seed_to_the_highest():
    for name, evaluations in dict(a=[0, 9], b=[1, 2], c=[7, 4]).items():
        make_run(name, evaluations)
    (axes,) = drawn("*", "--band", "range")
    corners = np.unique(axes.collections[0].get_paths()[0].vertices, axis=0)
    assert_allclose(corners, [[100, 0], [100, 7], [200, 2], [200, 9]])
    assert_allclose(axes.lines[0].get_ydata(), [1, 4])
    assert axes.get_ylabel().endswith("(median, lowest to highest)")


def test_forty_groups_have_a_legend_that_fits():
    for i in range(40):
        make_run(f"run{i}", [1, 2, i], noise=i / 7, a_setting_with_a_long_name=i)
    (axes,) = drawn("*")
    axes.figure.draw_without_rendering()
    box = axes.get_legend().get_window_extent()
    assert len(axes.get_legend().get_texts()) == 40 and axes.bbox.height > 300
    assert axes.figure.bbox.contains(*box.min) and axes.figure.bbox.contains(*box.max)


def test_a_diverged_seed_is_marked():
    make_run("a", [5, 6, "nan"])
    assert legend(drawn("a")[0]) == ["ars (n=1, 1 diverged)", "a diverged seed's last value"]


def test_a_students_own_evaluation_is_drawn_and_scored():
    folder = make_minimal_run("a", [0, 0, 0])
    write_columns(folder, train_return=[1, 2, 3], eval_return=[10, 30, "nan"])
    (axes,) = drawn("a")
    assert_allclose(axes.lines[0].get_xydata(), [[100, 10], [200, 30]])
    assert axes.get_ylabel().startswith("evaluation return\n")
    assert cells(command("a").out, SCORE) == [["30.00"]]


def test_the_figure_says_where_the_training_return_stands_in():
    make_run("a", [1, 2])
    make_minimal_run("b", [3, 4])
    assert drawn("b")[0].get_ylabel().startswith("training return\n")
    assert legend(drawn("*")[0]) == ["ars: eval_return (n=1)", "minimal/ars: train_return (n=1)"]


def test_two_columns_share_a_panel():
    for name, double in dict(a=False, b=True).items():
        folder = make_run(name, [0, 0], score=0, double=double)
        columns = dict(train_return=[0, 0], eval_return=[1, 1], start_return=["", 2])
        write_columns(folder, **columns, start_q=[5, 3 if double else 9])
    returns, values = drawn("*", "--y", "eval_return", "--y", "start_q,start_return")
    assert len(returns.lines) == 2 and legend(values) == [
        f"ars double={double}: {column} (n=1)"
        for double in [False, True]
        for column in ["start_q", "start_return"]
    ]
    assert [list(line.get_ydata()) for line in values.lines] == [[5, 9], [2], [5, 3], [2]]
    assert [line.get_linestyle() for line in values.lines] == ["-", "--", "-", "--"]
    colors = [line.get_color() for line in values.lines]
    assert colors[0] == colors[1] != colors[2] == colors[3]


def test_each_seed_is_a_thin_line_in_its_groups_colour():
    make_run("a", [1, 2])
    make_run("b", [3, 8])
    make_run("c", [0, 0], script="ppo")
    (axes,) = drawn("*", "--each-seed", "--colors", "navy, #ff8800")
    thin = [(x.get_color(), list(x.get_ydata())) for x in axes.lines if x.get_linewidth() < 1]
    assert thin == [("navy", [1, 2]), ("navy", [3, 8]), ("#ff8800", [0, 0])]
    assert list(axes.lines[0].get_ydata()) == [2, 5] and axes.lines[0].get_color() == "navy"
    assert legend(axes) == ["ars (n=2)", "ppo (n=1)"] and not axes.collections


def test_names_and_settings_are_shown_as_typed():
    text = "a|b $5_$6 x: Infinity"
    make_run("a", [1], file="_my_dqn", env_kwargs=json.dumps({"note": text}), mood="*y* <b> $_$")
    (axes,) = drawn("a", "--show", "mood", "--title", "$1_$")
    axes.figure.draw_without_rendering()  # as formulas, these would raise
    assert text in axes.get_title() and legend(axes) == ["_my_dqn.py mood=*y* <b> $_$ (n=1)"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--panels nois", "no run has the setting nois"),
        ("--label ppo PPO", "no label has the words ppo"),
        ("--label noise=1 noise=2", "two groups one label"),
        ("--y eval_return,entropy", "no run has numbers under entropy. There are eval_return"),
        ("--y a,b,c,d,e", "at most 4 columns"),
        ("--colors red,bleu", "'bleu' is no colour"),
        ("--colors red", "--colors has 1, and there are 2 groups"),
    ],
)
def test_a_mistake_in_the_flags_is_named(flags, cause):
    make_run("a", [1], noise=1)
    make_run("b", [1], noise=2)
    out, errors, stopped = attempt("*", *flags.split())
    assert stopped and cause in errors + stopped and not out
