"""Logs as curves: each lesson's healthy run, and the common sick ones."""

import csv
import math
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

import numpy as np
from drawings.style import BLUE, ORANGE, panels
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter
from runfolder.scripts import ROOT, SHIPPED

SEED = 100
# Each picture's script, and the settings that keep its run short.
HEALTHY: dict[str, tuple[str, dict]] = {
    "hill": ("hill_climbing", dict(steps=100_000, eval_episodes=5)),
    "ars": ("ars", dict(steps=300_000, eval_every=16_000, eval_episodes=1)),
    "es": ("openai_es", dict(steps=200_000, eval_every=40_000, eval_episodes=3)),
    "reinforce": ("reinforce", dict(steps=80_000, eval_episodes=3)),
    "ppo": ("ppo", dict(steps=12_000, eval_episodes=3)),
    "ddpg": ("ddpg_quadcopter", dict(steps=20_000, eval_episodes=2)),
    "erl": ("erl", dict(steps=40_000, eval_episodes=5)),
    "cem": ("cem", dict(steps=100_000)),
    "dqn": ("dqn", dict(steps=60_000, eval_episodes=3)),
    "td3": ("td3", dict(steps=6000, eval_episodes=5)),
}
# Columns that share a panel. Any other has its own, unless it is a counter, a copy or a word.
TOGETHER = [["train_return", "eval_return"], ["start_return", "start_q"]]
HIDDEN = "iteration steps episodes seconds migrant episode_reward_train episode_reward_eval".split()
HIDDEN += ["episode_steps_eval"]

# Each sickness: the script, the column that shows it, the right text and the wrong text.
SICK = {
    "Wrong sign": ("ppo", "train_return", "return -torch.min(", "return torch.min("),
    "No update": ("ppo", "entropy", "optimizer.step()", "pass"),
    "Broadcast shapes": ("ppo", "explained_variance", "critic(obs[i])", "critic(obs[i])[:, None]"),
    "Learning rate 100 times too high": ("ppo", "kl", "size: float = 0.001", "size: float = 0.1"),
    "Frozen target network": ("dqn", "mean_q", "slow.copy_(polyak(slow, fast, tau))", "pass"),
    "Missing done mask": ("dqn", "mean_q", "+ gamma * (1 - terminated)", "+ gamma"),
}
SICK_STEPS = {"ppo": 8000, "dqn": 15_000}


def healthy_log(lesson: str) -> list[dict]:
    """The rows of a new run's progress.csv, as text."""
    name, settings = HEALTHY[lesson]
    script = import_module(name)
    with TemporaryDirectory() as folder:
        script.run(script.preset(seed=SEED, out=folder, **settings))
        return list(csv.DictReader(Path(folder, "progress.csv").read_text("utf-8").splitlines()))


def curve(axes: Axes, log: list[dict], column: str, style: str, colour: str) -> None:
    known = [row for row in log if row[column] != "" and math.isfinite(float(row[column]))]
    steps, values = ([float(row[name]) for row in known] for name in ["steps", column])
    axes.plot(steps, values, style, color=colour, lw=1.4, label=column)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("steps")
    if column == "explained_variance":  # one row far below 0 would flatten all the others
        axes.set_ylim(-1, 1.05)


def explained_variance(axes: Axes, log: list[dict]) -> None:
    """A small batch can be far below 0, so each row is a dot, and the line is their trend."""
    curve(axes, log, "explained_variance", ".", BLUE)
    (dots,) = axes.lines
    steps, values = map(np.array, dots.get_data())
    dots.set(alpha=0.3, label="one batch")
    trend = [np.median(values[max(i - 4, 0) : i + 5]) for i in range(len(values))]
    axes.plot(steps, trend, color=BLUE, lw=1.4, label="running median")
    if (low := steps[values < -1]).size:
        axes.plot(low, np.full_like(low, -0.96), "v", color=BLUE, alpha=0.3, ms=4, label="below −1")
    axes.legend(loc="lower right", frameon=False)


def healthy(path: Path) -> None:
    lesson = path.stem.removeprefix("healthy_")
    (name, settings), log = HEALTHY[lesson], healthy_log(lesson)
    groups = [group for group in TOGETHER if group[0] in log[0]]
    groups += [[x] for x in log[0] if x not in HIDDEN and not any(x in y for y in TOGETHER)]
    columns = 2 if len(groups) == 4 else min(len(groups), 3)
    rows = math.ceil(len(groups) / columns)
    figure, all_axes = panels(rows, columns, (10, 0.4 + 2.4 * rows))
    for axes, group in zip(all_axes, groups):
        for column, style, colour in zip(group, ["-", "--"], [BLUE, ORANGE]):
            if column == "explained_variance":
                explained_variance(axes, log)
            else:
                curve(axes, log, column, ".--" if column == "eval_return" else style, colour)
        axes.set_ylabel(group[0] if len(group) == 1 else "return")
        if len(group) > 1:
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
    for axes in all_axes[len(groups) :]:
        axes.set_axis_off()
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in settings.items())
    file = SHIPPED[name].relative_to(ROOT).as_posix()
    figure.suptitle(f"python {file} {flags} --seed {SEED}", family="monospace", size=10)
    figure.savefig(path)


@cache
def edited_log(name: str, old: str = "", new: str = "") -> list[dict]:
    text, script = SHIPPED[name].read_text(encoding="utf-8"), ModuleType(__name__)
    assert not old or text.count(old) == 1, f"{name} must have {old!r} once"
    exec(text.replace(old, new), vars(script))
    config = script.preset(seed=SEED, steps=SICK_STEPS[name])
    return [row for row, _ in script.train(script.make_env(config), config)]


def sick(path: Path) -> None:
    figure, all_axes = panels(2, 3, (10, 5.8))
    for axes, (title, (name, column, old, new)) in zip(all_axes, SICK.items()):
        curve(axes, edited_log(name), column, "-", BLUE)
        curve(axes, edited_log(name, old, new), column, "--", ORANGE)
        axes.set(title=f"{title}\n{name.upper()}", ylabel=column)
    figure.legend(axes.lines, ["healthy", "sick"], loc="outside lower center", ncols=2)
    figure.savefig(path)
