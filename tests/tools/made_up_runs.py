"""Run folders written by hand, and compare called on them in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import compare

HEADER = "iteration,steps,episodes,seconds,train_return,eval_return,note\n"
SEEDS, STEPS, SCORE, SPREAD, KIND, REACHED = range(2, 8)  # the table's columns


class Printed(NamedTuple):
    out: str
    errors: str
    stopped: str  # the message that it exited with, if it failed


def make_run(name, evaluations, score=None, **settings):
    """A row each 100 steps. With a score, it has a score.json."""
    (folder := Path(name)).mkdir()
    config = {"script": "ars", "env": "Toy-v0", "steps": 100 * len(evaluations), "goal": 1e999}
    config |= {"noise": 0.1, "seed": name}
    (folder / "config.json").write_text(json.dumps(config | settings))
    rows = [f"{i},{100 * i},{i},{i / 2},0,{x},\n" for i, x in enumerate(evaluations, 1)]
    (folder / "progress.csv").write_text(HEADER + "".join(rows))
    if score is not None:
        (folder / "score.json").write_text(json.dumps({"mean": score, "std": 1, "episodes": 20}))
    return folder


def stop(folder, error=None):
    """As an exception leaves a run. The last release wrote no error.txt."""
    (folder / "curve.png").touch()
    (folder / "checkpoint.npz").touch()
    if error:
        (folder / "error.txt").write_text(ascii(error))


def write_columns(folder, **columns):
    """Replace the log by one with these columns, and no count of episodes."""
    lines = [",".join(["iteration", "seconds", "steps", *columns])]
    for i, row in enumerate(zip(*columns.values()), 1):
        lines.append(",".join(map(str, [i, i / 2, 100 * i, *row])))
    (folder / "progress.csv").write_text("\n".join(lines) + "\n")


def make_minimal_run(name, returns, **settings):
    """As the last release's minimal/ wrote it: no evaluation, goal or score."""
    (folder := Path(name)).mkdir()
    config = {"script": "minimal/ars", "env": "Toy-v0", "steps": 100 * len(returns), "seed": name}
    (folder / "config.json").write_text(json.dumps(config | settings))
    write_columns(folder, train_return=returns, KL=[-i for i in range(1, len(returns) + 1)])
    return folder


def attempt(*args):
    out, errors, stopped = io.StringIO(), io.StringIO(), ""
    argv = ["compare.py", *map(str, args)]
    with patch("sys.argv", argv), redirect_stdout(out), redirect_stderr(errors):
        try:
            compare.main()
        except SystemExit as stop:
            stopped = str(stop)
    return Printed(out.getvalue(), errors.getvalue(), stopped)


def command(*args):
    printed = attempt(*args)
    assert not printed.stopped, printed
    return printed


def cells(out, *columns):
    rows = [line.split(" | ") for line in out.splitlines()[2:] if line.startswith("|")]
    return [[row[column].strip("| ") for column in columns] for row in rows]


def drawn(*args):
    """The panels of the figure that a command would save."""
    with patch("matplotlib.figure.Figure.savefig", autospec=True) as save:
        command(*args, "--out", "figure.png")
    return save.call_args.args[0].axes


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]
