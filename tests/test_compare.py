import json
import sys
from pathlib import Path

import compare
import numpy as np
import pytest
from helpers import close

HEADER = "iteration,steps,episodes,seconds,train_return,eval_return,note\n"
LOG = HEADER + "1,100,2,0.5,1.5,2.25,elite\n2,200,4,1.0,,,\n3,300,6,1.5,3.5,7.75,\n"


def make_run(name, scores, **settings):
    (folder := Path(name)).mkdir()
    config = {
        "script": "ars",
        "env": "Toy-v0",
        "steps": 300,
        "goal": 1e999,
        "noise": 0.1,
        "seed": name,
    }
    (folder / "config.json").write_text(json.dumps(config | settings))
    rows = [f"{i},{100 * i},{i},{i / 2},0,{score},\n" for i, score in enumerate(scores, 1)]
    (folder / "progress.csv").write_text(HEADER + "".join(rows))
    return folder


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["compare.py", *args])
        compare.main()
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(("figure", "magic"), [("a/b.png", b"\x89PNG"), ("b.pdf", b"%PDF")])
def test_groups_table_and_figure(command, figure, magic):
    make_run("a", [1, 5, 4])
    make_run("b", [2, 2, 9], workers=7)
    make_run("c", [3])
    make_run("d", [1, 1, 1], noise=0.2)
    make_run("e", [0, 0, 8], script="ppo")
    make_run("f", [6, 6, 6], env_kwargs='{"g": 1}')
    Path("notes").mkdir()
    out, errors = command("*", "a", "--out", figure, "--x", "seconds", "--x", "episodes")
    assert out.splitlines()[2:] == [
        "| Toy-v0 | ars noise=0.1 | 3 (1 unfinished) | 100 to 300 | 5.00 | 3.00 to 9.00 | 4.00 |",
        "| Toy-v0 | ars noise=0.2 | 1 | 300 | 1.00 | n/a | 1.00 |",
        "| Toy-v0 | ppo | 1 | 300 | 8.00 | n/a | 8.00 |",
        '| Toy-v0 {"g": 1} | ars | 1 | 300 | 6.00 | n/a | 6.00 |',
    ]
    assert "notes: not a run" in errors and Path(figure).read_bytes().startswith(magic)


@pytest.mark.parametrize(("goal", "median"), [(1e999, [1, 3, 4]), (9, [1, 4, 5])])
def test_a_short_run_drops_out_unless_it_met_its_goal(goal, median):
    folders = [make_run("a", [0, 2, 3]), make_run("b", [1, 4, 5]), make_run("c", [9], goal=goal)]
    grid, quartiles = compare.quartiles(compare.read_runs(folders)[0], "steps", "eval_return")
    close([grid, quartiles[1]], [[100, 200, 300], median])


def test_an_edited_copy_is_its_own_group_and_a_repeated_seed_is_pointed_out(command):
    for name, file in zip("abc", ["ars", "ars", "my_ars"]):
        make_run(name, [1, 1, 1], file=file, seed=0)
    out, _ = command("a", "b", "c")
    assert "| ars file=ars | 2 (1 repeated) |" in out and "| ars file=my_ars | 1 |" in out


def test_bootstrap_interval_of_a_large_sample():
    scores = np.random.default_rng(1).normal(size=400)
    low, high = compare.bootstrap(list(scores))
    assert low < np.median(scores) < high
    close(high - low, 2 * 1.96 * 1.2533 / 20, 0.08)  # the median's large-sample standard error


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + LOG.replace("\n", "\r\n"),
        "\n" + LOG.replace("\n", "\n,,,,,,\n\n"),
        LOG.replace("\n", ",\n").replace("2.25", '"2.25"').replace(",", ", ", 3),
        HEADER + "".join(reversed(LOG.splitlines(keepends=True)[1:])),
    ],
)
def test_a_log_that_a_spreadsheet_saved_reads_the_same(text):
    Path("progress.csv").write_bytes(text.encode())
    log = compare.read_log(Path("progress.csv"))
    np.testing.assert_equal(
        [log["steps"], log["eval_return"]], [[100, 200, 300], [2.25, np.nan, 7.75]]
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LOG.replace(",", ";").replace(".", ",").encode(), "semicolons"),
        (LOG.replace("2.25", '"2,25"').encode(), "decimal commas"),
        (LOG.replace("2.25", "2,25").encode(), "decimal commas"),
        (LOG.encode("utf-16"), "UTF-8"),
        (LOG[:-9].encode(), "line 4"),
        (b"", "no rows"),
    ],
)
def test_an_unreadable_log_is_named_and_the_rest_are_compared(command, capsys, content, cause):
    make_run("good", [1])
    (make_run("bad", [1]) / "progress.csv").write_bytes(content)
    with pytest.raises(SystemExit, match="left out"):
        command("good", "bad")
    out, errors = capsys.readouterr()
    assert cause in errors and "| ars | 1 " in out


def test_tensorboard_export(command):
    event = pytest.importorskip("tensorboard.compat.proto.event_pb2").Event
    make_run("a", [1, "", 4])
    for _ in range(2):
        command("a", "--tensorboard", "board")
    (file,) = Path("board/a").iterdir()
    data, points = file.read_bytes(), []
    while data:  # a record is its length (8 bytes), a checksum (4), the event, a checksum (4)
        size = int.from_bytes(data[:8], "little")
        record, data = event.FromString(data[12 : 12 + size]), data[16 + size :]
        points += [(record.step, x.simple_value) for x in record.summary.value if "eval" in x.tag]
    assert points == [(100, 1), (300, 4)]


def make_short_run(name, returns, **settings):
    (folder := Path(name)).mkdir()
    config = {"script": "minimal/ars", "env": "Toy-v0", "steps": 300, "noise": 0.1, "seed": name}
    (folder / "config.json").write_text(json.dumps(config | settings))
    rows = [f"{i},{i / 2},{100 * i},{x},{-i}\n" for i, x in enumerate(returns, 1)]
    (folder / "progress.csv").write_text(
        "iteration,seconds,steps,train_return,KL\n" + "".join(rows)
    )


def drawn(monkeypatch, command, *args):
    """The panels of the figure that a command saves."""
    figures, save = [], compare.Figure.savefig
    monkeypatch.setattr(compare.Figure, "savefig", lambda x, to: figures.append(x) or save(x, to))
    command(*args, "--out", "figure.png")
    return figures[0].axes


def test_short_runs_go_by_their_training_return_and_stay_apart(command):
    make_run("a", [1, 5, 4])
    make_short_run("b", [2, "nan", 6])
    make_short_run("c", [8, 3, "nan"])
    assert command("*", "--threshold", "5").out.splitlines()[2:4] == [
        "| Toy-v0 | ars | 1 | 300 | 5.00 | n/a | 4.00 | 200 (1 of 1) |",
        "| Toy-v0 | minimal/ars | 2 | 300 | 7.00 | 6.00 to 8.00 | 4.50 | 200 (2 of 2) |",
    ]
    assert "| not reached (1 of 2) |" in command("b", "c", "--threshold", "7").out
    assert "| not reached (0 of 1) |" in command("b", "--threshold", "5", "--smooth", "2").out


def test_any_columns_smoothed_with_a_mean_and_deviation(command, monkeypatch):
    make_short_run("a", [0, 2, 10])
    make_short_run("b", [4, 6, 2])
    make_short_run("c", [2, 1, 0])
    flags = "* --y train_return --y KL --x iteration --smooth 2 --band std".split()
    returns, kl = drawn(monkeypatch, command, *flags)
    smoothed = np.array([[0, 1, 6], [4, 5, 4], [2, 1.5, 0.5]])
    close(returns.lines[0].get_xydata().T, [[1, 2, 3], smoothed.mean(0)])
    band = returns.collections[0].get_paths()[0].vertices
    close(
        np.unique(band[band[:, 0] == 3, 1]),
        smoothed[:, 2].mean() + smoothed[:, 2].std() * np.array([-1, 1]),
    )
    close(kl.lines[0].get_ydata(), [-1, -1.5, -2.5])
    with pytest.raises(SystemExit, match="no run has numbers under entropy. There are .*kl"):
        command("a", "--y", "entropy")


@pytest.mark.parametrize(
    "odd", [{"env_kwargs": {"g": 1}}, {"env_kwargs": "[1]"}, {"env": None}, {"steps": "300"}]
)
def test_an_odd_config_is_skipped_with_a_note(command, capsys, odd):
    make_run("good", [1], seed=[1])
    make_run("odd", [1], **odd)
    with pytest.raises(SystemExit, match="left out"):
        command("*", "--out", "figure.png")
    out, errors = capsys.readouterr()
    assert next(iter(odd)) in errors and "| ars | 1 " in out and Path("figure.png").exists()


def test_dollars_and_bars_stay_text(command, monkeypatch):
    text = "a|b $5_$6 x: Infinity"
    make_run("a", [1], env_kwargs=json.dumps({"note": text}), mood="$_$")
    assert text.replace("|", "\\|") in command("a").out
    (axes,) = drawn(monkeypatch, command, "a", "--show", "mood")
    assert text in axes.get_title() and "$_$" in axes.get_legend().get_texts()[0].get_text()


def test_forty_groups_have_a_legend_that_fits(command, monkeypatch):
    for i in range(40):
        make_run(f"run{i}", [1, 2, i], noise=i / 7, a_setting_with_a_long_name=i)
    (axes,) = drawn(monkeypatch, command, "*")
    box = axes.get_legend().get_window_extent()
    assert len(axes.get_legend().get_texts()) == 40 and axes.bbox.height > 300
    assert axes.figure.bbox.contains(*box.min) and axes.figure.bbox.contains(*box.max)


def test_a_setting_that_an_older_run_lacks_does_not_split_its_group(command):
    make_run("old", [1, 1, 1], script="erl")
    make_run("new", [1, 1, 1], script="erl", layer_norm=False, learner_episodes=1)
    assert "| erl | 2 |" in command("*").out
