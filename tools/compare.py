"""Compare runs: a panel for each task, and a Markdown table of final scores.

    python tools/compare.py runs/* --out figure.png
    python tools/compare.py runs/* --y train_return --y entropy --smooth 10 --out figure.png

Runs that differ only in their seed are a group, drawn as a line inside a band. A short script's
run has no evaluation, so its train_return stands in for eval_return.
"""

import argparse
import csv
import glob
import io
import json
import math
import sys
import textwrap
from collections import defaultdict
from dataclasses import dataclass
from itertools import cycle, product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import ScaledTranslation

COUNTERS = ["iteration", "steps", "episodes", "seconds"]
RETURNS = ["train_return", "eval_return"]
# These change how long a run lasts or how fast it goes, and so do not split a group.
IGNORED = {"script", "env", "seed", "steps", "goal", "pool", "workers", "device", "out", "resume"}
# Settings that older runs of a script lack, with the values that those runs behaved as having.
IMPLIED: dict[str, dict[str, Any]] = {
    "erl": {"layer_norm": False, "learner_episodes": 1},
    "cerl": {"layer_norm": False},
    "reinforce": {"normalize": False},
    "merl_rovers": {"actualize": False},
}
# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes and markers serve grey.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9"]
DASHES, MARKERS = ["-", "--", "-.", ":"], "os^DvPX*h"


@dataclass
class Run:
    folder: Path
    config: dict[str, Any]
    log: dict[str, np.ndarray]  # NaN where a cell is empty

    @property
    def task(self) -> str:
        kwargs = json.loads(self.config.get("env_kwargs", "{}"))
        options = f" {json.dumps(kwargs, sort_keys=True, ensure_ascii=False)}" if kwargs else ""
        return self.config["env"].rpartition(":")[2] + options

    @property
    def short(self) -> bool:
        return self.config["script"].startswith("minimal/")

    @property
    def score(self) -> float:
        """The best evaluation, which is that of the saved policy."""
        return float(self.curve("steps", "eval_return")[1].max())

    @property
    def met_goal(self) -> bool:
        return not self.short and self.score >= self.config["goal"]

    @property
    def finished(self) -> bool:
        return self.log["steps"][-1] >= self.config["steps"] or self.met_goal

    def curve(self, x: str, y: str, smooth: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """The points where y was measured, each y the mean of the latest `smooth` of them."""
        y = "train_return" if self.short and y == "eval_return" else y
        if not {x, y} <= self.log.keys():
            return np.zeros(0), np.zeros(0)
        measured = np.isfinite(self.log[y])
        ys = self.log[y][measured]
        if smooth > 1:
            ys = np.array([ys[max(0, i - smooth + 1) : i + 1].mean() for i in range(len(ys))])
        return self.log[x][measured], ys


def number(cell: str, name: str, line: int) -> float:
    try:
        return float(cell)
    except ValueError:
        hint = " (save it with decimal points, and no decimal commas)" if "," in cell else ""
        raise ValueError(f"line {line}: {name} is {cell!r}, not a number{hint}") from None


def read_log(path: Path, short: bool = False) -> dict[str, np.ndarray]:
    """The contract's columns, and those of the script's own that hold numbers."""
    reader = csv.reader(path.read_text(encoding="utf-8-sig").splitlines())
    lines = {line: cells for line, cells in enumerate(reader, 1) if "".join(cells).strip(" ;\t")}
    if len(lines) < 2:
        raise ValueError("it has no rows")
    header = [name.strip().lower() for name in lines.pop(min(lines))]
    needed = ["iteration", "steps", "seconds", "train_return"] if short else COUNTERS + RETURNS
    if missing := [name for name in needed if name not in header]:
        for mark, word in {";": "semicolons", "\t": "tabs"}.items():
            if mark in header[0]:
                raise ValueError(f"it is separated by {word}; save it with commas")
        raise ValueError(f"its first row does not name the column {missing[0]}")
    for line, cells in lines.items():
        if len(cells) != len(header):
            hint = " (decimal commas?)" if len(cells) > len(header) else ""
            raise ValueError(f"line {line} has {len(cells)} cells, not {len(header)}{hint}")
    log = {}
    for column, name in enumerate(header):
        try:
            cells = [
                row[column].strip() or "nan" * (name not in COUNTERS) for row in lines.values()
            ]
            log[name] = np.array([number(cell, name, line) for cell, line in zip(cells, lines)])
        except ValueError:
            if name in needed:
                raise
    order = np.unique(log["iteration"], return_index=True)[1]  # a spreadsheet may have sorted it
    if not np.isfinite(log[needed[-1]]).any():
        raise ValueError("it has no finished episode yet" if short else "it has no evaluation yet")
    if (np.diff(log["steps"][order]) <= 0).any() or (log["steps"] % 1).any():
        raise ValueError("steps are not whole and rising; save it without number formatting")
    return {name: values[order] for name, values in log.items() if name}


def check_config(config: dict[str, Any]) -> None:
    kinds: dict[str, Any] = {"script": str, "env": str, "env_kwargs": str}
    kinds |= {"steps": int | float, "goal": int | float}
    for name, kind in kinds.items():
        if name in config and not isinstance(config[name], kind):
            wanted = "text in quotes" if kind is str else "a number"
            raise ValueError(f"{name} is {json.dumps(config[name])}, and not {wanted}")
    if not isinstance(json.loads(config.get("env_kwargs", "{}")), dict):
        raise ValueError("env_kwargs does not hold a JSON object")
    if not ("goal" in config or config["script"].startswith("minimal/")):
        raise ValueError("it has no goal")


def superseded(run: Run, runs: list[Run]) -> bool:
    """Whether this is an unfinished short run that was started again, as a sweep does."""
    settings = run.config | {"out": None}
    twins = (x for x in runs if x.finished and x.config | {"out": None} == settings)
    return run.short and not run.finished and any(twins)


def read_runs(folders: list[Path]) -> tuple[list[Run], bool]:
    """The readable runs, and whether any run was unreadable. Other paths are passed over."""
    runs, damaged = [], False
    for folder in {folder.resolve(): folder for folder in folders}.values():
        if not (path := folder / "config.json").is_file():
            print(f"Skipped {folder}: not a run folder", file=sys.stderr)
            continue
        try:
            config = json.loads(path.read_bytes())
            if not (isinstance(config, dict) and {"script", "env", "steps"} <= {*config}):
                print(f"Skipped {folder}: not a run folder", file=sys.stderr)
                continue
            check_config(config)
            run = Run(folder, IMPLIED.get(config["script"], {}) | config, {})
            run.log = read_log(path := folder / "progress.csv", run.short)
            runs.append(run)
        except (OSError, ValueError, csv.Error) as error:
            hint = "; save it as UTF-8" if isinstance(error, UnicodeError) else ""
            print(f"Skipped {path}: {error}{hint}", file=sys.stderr)
            damaged = True
    for run in [run for run in runs if superseded(run, runs)]:
        print(f"Skipped {run.folder}: unfinished, and run again since", file=sys.stderr)
        runs = [other for other in runs if other is not run]
    return runs, damaged


def group(runs: list[Run], show: list[str]) -> dict[str, dict[str, list[Run]]]:
    """Runs by task, then by a label: the script, and the settings in which its runs differ."""
    groups: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(runs, key=lambda run: (run.task, run.config["script"])):
        script = run.config["script"]
        kin = [x.config for x in runs if (x.task, x.config["script"]) == (run.task, script)]
        order = [name for config in kin for name in config]
        settings = [
            f"{name}={value}"
            for name, value in sorted(run.config.items(), key=lambda item: order.index(item[0]))
            if name not in IGNORED | {"env_kwargs"}
            and (name in show or any(other.get(name) != value for other in kin))
        ]
        groups[run.task][" ".join([script, *settings])].append(run)
    return groups


def on_grid(runs: list[Run], x: str, y: str, smooth: int) -> tuple[np.ndarray, np.ndarray]:
    """A grid, and each run's values on it. A run counts only as far as it has got.

    One that stopped at its goal keeps its last value, or the best runs would drop out first.
    """
    curves = [(*run.curve(x, y, smooth), None if run.met_goal else np.nan) for run in runs]
    curves = [curve for curve in curves if len(curve[0])]
    if not curves:
        return np.zeros(0), np.zeros((1, 0))
    grid = np.unique(np.concatenate([xs for xs, _, _ in curves]))
    grid = grid[np.unique(np.linspace(0, len(grid) - 1, 200).astype(int))]
    return grid, np.array([np.interp(grid, xs, ys, right=beyond) for xs, ys, beyond in curves])


def quartiles(runs: list[Run], x: str, y: str, smooth: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """A grid, and the three quartiles across runs on it."""
    grid, values = on_grid(runs, x, y, smooth)
    return grid, np.nanpercentile(values, [25, 50, 75], axis=0) if len(grid) else np.zeros((3, 0))


def deviations(runs: list[Run], x: str, y: str, smooth: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """A grid, and across runs on it the mean less a standard deviation, the mean, and plus one."""
    grid, values = on_grid(runs, x, y, smooth)
    mean, std = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
    return grid, np.array([mean - std, mean, mean + std])


def y_label(y: str, runs: list[Run]) -> str:
    forms = {run.short for run in runs}
    if y == "train_return" or (y == "eval_return" and forms == {True}):
        return "training return"
    if y == "eval_return":
        return "evaluation return" + "; minimal/: training" * (True in forms)
    return y


@rc_context({"text.parse_math": False})  # a $ in a setting is no formula
def draw(
    groups: dict[str, dict[str, list[Run]]],
    xs: list[str],
    y: str | list[str],
    smooth: int = 1,
    band: str = "quartiles",
) -> Figure:
    panels = list(product(groups, [y] if isinstance(y, str) else y, xs))
    columns = min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    labels = {label: textwrap.fill(label, 70) for task in groups.values() for label in task}
    across = 2 if max(map(len, labels)) < 28 else 1
    lines = max(sum(labels[x].count("\n") + 1 for x in task) for task in groups.values()) / across
    height = 4.2 + 0.18 * lines  # the legends get the room that they need
    figure = Figure(figsize=(5.6 * columns, height * rows), layout="constrained", dpi=120)
    styles = dict(zip(labels, zip(cycle(COLOURS), cycle(DASHES), cycle(MARKERS))))
    spread, words = (deviations, "mean ± sd") if band == "std" else (quartiles, "median, quartiles")
    for panel, (task, column, x) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, panel, title=task)
        for label, runs in groups[task].items():
            grid, (low, middle, high) = spread(runs, x, column, smooth)
            colour, dash, marker = styles[label]
            style: Any = {"color": colour, "linestyle": dash, "marker": marker, "markersize": 5}
            count = f"n={len(runs)}" if len(grid) else "not logged"
            every = 0.15 if len(grid) > 1 else 1
            axes.plot(grid, middle, label=f"{labels[label]} ({count})", markevery=every, **style)
            axes.fill_between(grid, low, high, color=colour, alpha=0.15, linewidth=0)
        name = y_label(column, [run for runs in groups[task].values() for run in runs])
        axes.set_xlabel(x if x in ("seconds", "iteration") else f"training {x}")
        axes.set_ylabel(f"{name}\n({words}{f'; smoothed over {smooth}' * (smooth > 1)})")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        below = ScaledTranslation(0, -0.55, figure.dpi_scale_trans)  # inches, to clear the x label
        place: Any = {"bbox_to_anchor": (0.5, 0), "bbox_transform": axes.transAxes + below}
        axes.legend(
            loc="upper center", ncols=across, fontsize=8, handlelength=3.5, frameon=False, **place
        )
    return figure


def bootstrap(scores: list[float]) -> np.ndarray:
    """A 95% percentile interval for the median."""
    samples = np.random.default_rng(0).choice(sorted(scores), (10_000, len(scores)))
    return np.percentile(np.median(samples, axis=1), [2.5, 97.5])


def steps_to_reach(runs: list[Run], threshold: float, y: str, smooth: int) -> str:
    """The median over runs, where one that never gets there counts as taking for ever."""
    curves = [run.curve("steps", y, smooth) for run in runs]
    firsts = [min(steps[values >= threshold], default=np.inf) for steps, values in curves]
    median = f"{np.median(firsts):,.0f}" if np.median(firsts) < np.inf else "not reached"
    return f"{median} ({np.isfinite(firsts).sum()} of {len(runs)})"


def summary(runs: list[Run]) -> list[str]:
    scores = [run.score for run in runs]
    interval = "{:.2f} to {:.2f}".format(*bootstrap(scores)) if len(runs) > 1 else "n/a"
    unfinished = sum(not run.finished for run in runs)
    seeds = f"{len(runs)}" + f" ({unfinished} unfinished)" * bool(unfinished)
    repeats = len(runs) - len({repr(run.config.get("seed")) for run in runs})
    seeds += f" ({repeats} repeated)" * bool(repeats)
    steps = [int(run.log["steps"][-1]) for run in runs]
    span = " to ".join(f"{n:,}" for n in sorted({min(steps), max(steps)}))
    last = np.median([run.curve("steps", "eval_return")[1][-1] for run in runs])
    return [seeds, span, f"{np.median(scores):.2f}", interval, f"{last:.2f}"]


def table(
    groups: dict[str, dict[str, list[Run]]],
    threshold: float | None = None,
    y: str = "eval_return",
    smooth: int = 1,
) -> str:
    forms = {runs[0].short for labelled in groups.values() for runs in labelled.values()}
    kind = "training return" if forms == {True} else "evaluation"
    lines = [
        f"| Task | Runs of | Seeds | Steps | Best {kind} | 95% interval | Last {kind} |",
        "|---|---|--:|--:|--:|---|--:|",
    ]
    if threshold is not None:
        lines = [f"{lines[0]} Steps to {threshold:g} |", f"{lines[1]}--:|"]
    for task, labelled in groups.items():
        for label, runs in labelled.items():
            cells = [task, label, *summary(runs)]
            if threshold is not None:
                cells.append(steps_to_reach(runs, threshold, y, smooth))
            cells = [cell.replace("|", "\\|").replace("\n", " ") for cell in cells]
            lines.append(f"| {' | '.join(cells)} |")
    if len(forms) > 1:
        lines += ["", "Runs of minimal/ have no evaluation, so their figures are training returns."]
    return "\n".join(lines)


def export(runs: list[Run], folder: Path) -> None:
    """Every numeric column as a TensorBoard scalar against steps, a subfolder for each run."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        sys.exit("Stopped: --tensorboard needs TensorBoard: pip install tensorboard")
    names = [run.folder.resolve().name for run in runs]
    for index, (run, name) in enumerate(zip(runs, names)):
        target = folder / (name if names.count(name) == 1 else f"{name}-{index}")
        target.mkdir(parents=True, exist_ok=True)
        # One fixed file name, so that exporting again replaces the points and does not double them.
        with open(target / "events.out.tfevents.0.onefile-rl", "wb") as file:
            writer = RecordWriter(file)
            for row, steps in enumerate(run.log["steps"]):
                event = Event(step=int(steps), wall_time=run.log["seconds"][row])
                for tag, values in run.log.items():
                    if not np.isnan(values[row]):
                        event.summary.value.add(tag=tag, simple_value=values[row])
                writer.write(event.SerializeToString())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack a setting's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("runs", nargs="+", help="run folders")
    parser.add_argument("--out", type=Path, help="the figure: a .png, .pdf or .svg file")
    parser.add_argument("--x", choices=COUNTERS, action="append", help="default: steps")
    parser.add_argument("--y", type=str.lower, action="append", help="default: eval_return")
    parser.add_argument("--smooth", type=int, default=1, metavar="N", help="average the last N")
    parser.add_argument("--band", choices=["quartiles", "std"], default="quartiles")
    parser.add_argument("--threshold", type=float, metavar="R", help="add the steps to reach R")
    parser.add_argument("--show", action="append", default=[], help="a setting to always name")
    parser.add_argument("--tensorboard", type=Path, metavar="DIR", help="export the runs here")
    args = parser.parse_args()
    if args.out and args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error("--out must end in .png, .pdf or .svg")
    if args.smooth < 1:
        parser.error("--smooth takes 1 or more")
    # Windows shells leave runs/* for the program to expand.
    paths = [
        p for x in args.runs for p in ([] if Path(x).exists() else sorted(glob.glob(x))) or [x]
    ]
    runs, damaged = read_runs([Path(path) for path in paths])
    if not runs:
        sys.exit("Stopped: there are no runs to compare")
    xs, ys = args.x or ["steps"], args.y or ["eval_return"]
    logged = dict.fromkeys(["eval_return", *(name for run in runs for name in run.log)])
    for name in xs + ys:
        if name not in logged:
            sys.exit(f"Stopped: no run has numbers under {name}. There are {', '.join(logged)}")
    groups = group(runs, args.show)
    print(table(groups, args.threshold, ys[0] if ys[0] in RETURNS else "eval_return", args.smooth))
    try:
        if args.out:
            args.out.parent.mkdir(parents=True, exist_ok=True)
            draw(groups, xs, ys, args.smooth, args.band).savefig(args.out)
        if args.tensorboard:
            export(runs, args.tensorboard)
    except OSError as error:
        sys.exit(f"Stopped: cannot write: {error}")
    if damaged:
        sys.exit("Some runs could not be read, and were left out.")


if __name__ == "__main__":
    main()
