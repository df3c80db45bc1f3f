"""Draw groups of runs, each as a line inside a band."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, product
from typing import Any

import numpy as np
from comparison.groups import Groups
from comparison.runs import Run
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from matplotlib.transforms import ScaledTranslation

# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes and markers serve grey.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#000000", "#CC79A7", "#E69F00", "#56B4E9"]
DASHES, MARKERS = ["-", "--", "-.", ":"], "os^DvPX*h"
BANDS = {"quartiles": ", quartiles", "range": ", lowest to highest", "std": " ± sd"}
FAINT: Any = {"alpha": 0.35, "linewidth": 0.9}
THIN: Any = {"alpha": 0.6, "linewidth": 0.7, "zorder": 1.5}
CROSS: Any = {"marker": "x", "markersize": 10, "markeredgewidth": 2, "linestyle": ""}


@dataclass(frozen=True)
class Style:
    smooth: int = 1
    band: str = "quartiles"  # or "range", or "std"
    each_seed: bool = False  # a thin line for each seed, in place of the band
    colors: list[str] | None = None

    def __str__(self) -> str:
        line = "mean" if self.band == "std" else "median"
        band = BANDS[self.band]
        words = line + (", each seed" if self.each_seed else band)
        return words + f"; smoothed over {self.smooth}" * (self.smooth > 1)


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


def line_and_band(values: np.ndarray, band: str) -> np.ndarray:
    """Across the runs, the band's lower edge, the line, and the upper edge."""
    if not values.size:
        return np.zeros((3, 0))
    if band == "quartiles":
        return np.nanpercentile(values, [25, 50, 75], axis=0)
    if band == "range":
        return np.nanpercentile(values, [0, 50, 100], axis=0)
    mean, std = np.nanmean(values, axis=0), np.nanstd(values, axis=0)
    return np.array([mean - std, mean, mean + std])


def y_label(ys: list[str], runs: list[Run]) -> str:
    """Names the columns that are really drawn."""
    words = {"eval_return": "evaluation return", "train_return": "training return"}
    names = [sorted({run.column(y) for run in runs}) for y in ys]
    return ", ".join(" or ".join(words.get(name, name) for name in drawn) for drawn in names)


def _draw_group(
    axes: Axes, runs: list[Run], x: str, y: str, style: Style, label: str, look: Any
) -> tuple[Line2D, bool]:
    """Draws a line and its band. Gives the line, and whether it fades where seeds have ended."""
    grid, values = on_grid(runs, x, y, style.smooth)
    low, middle, high = line_and_band(values, style.band)
    whole = np.isfinite(values).all(axis=0).sum()  # the points that every seed reached
    diverged = [run for run in runs if run.diverged]
    failed = [run for run in runs if run.failed and not run.diverged]
    undrawn = [run for run in diverged if not len(run.curve(x, y)[0])]  # they are seeds too
    count = f"n={len(values) + len(undrawn)}" if len(grid) else "not logged"
    count += f", {len(diverged)} diverged" * bool(diverged)
    count += f", {len(failed)} failed" * bool(failed)
    marks: Any = {"label": f"{label} ({count})", "markevery": 0.15 if whole > 1 else 1}
    (line,) = axes.plot(grid[:whole], middle[:whole], markersize=5, **marks, **look)
    color = look["color"]
    if style.each_seed:
        for run in runs:
            axes.plot(*run.curve(x, y, style.smooth), color=color, ls=look["linestyle"], **THIN)
    else:
        axes.fill_between(grid[:whole], low[:whole], high[:whole], color=color, alpha=0.15, lw=0)
    if whole < len(grid):
        axes.plot(grid[whole - 1 :], middle[whole - 1 :], color=color, **FAINT)
    for run in diverged:
        xs, ys = run.curve(x, y, style.smooth)
        axes.plot(xs[-1:], ys[-1:], color=color, **CROSS)
    return line, bool(whole < len(grid))


def _draw_legend(axes: Axes, lines: list[Line2D], across: int) -> None:
    below = ScaledTranslation(0, -0.55, axes.figure.dpi_scale_trans)  # inches, to clear the x label
    place: Any = {"bbox_to_anchor": (0.5, 0), "bbox_transform": axes.transAxes + below}
    place |= {"loc": "upper center", "ncols": across}
    blanks = [""] * len(lines)  # Matplotlib would drop a label that starts with an underscore
    legend = axes.legend(lines, blanks, fontsize=8, handlelength=3.5, frameon=False, **place)
    for text, line in zip(legend.get_texts(), lines):
        text.set_text(line.get_label())


def _entry(label: str, runs: list[Run], y: str, ys: list[str], shown: list[Run]) -> str:
    """A line's name in the legend, with its column wherever the panel has more than one."""
    if len({run.column(name) for run in shown for name in ys}) > 1:
        columns = " or ".join(sorted({run.column(y) for run in runs}))
        label = f"{label}: {columns}" if label else columns
    return textwrap.fill(label, 70)


def _draw_panel(
    axes: Axes, labelled: dict[str, list[Run]], x: str, ys: list[str], style: Style, looks: Any
) -> list[Line2D]:
    """Draws each group's columns, and gives the lines that the legend explains."""
    shown = [run for runs in labelled.values() for run in runs]
    lines, faint = [], False
    for label, runs in labelled.items():
        colour, dash, marker = looks[label]
        for y, column_dash in zip(ys, DASHES):  # with several columns, the dashes tell them apart
            look = {"color": colour, "marker": marker}
            look["linestyle"] = column_dash if len(ys) > 1 else dash
            entry = _entry(label, runs, y, ys, shown)
            line, fades = _draw_group(axes, runs, x, y, style, entry, look)
            lines.append(line)
            faint |= fades
    if faint:
        lines += axes.plot([], [], color="black", label="faint: fewer seeds got this far", **FAINT)
    if any(run.diverged for run in shown):
        lines += axes.plot([], [], color="black", label="a diverged seed's last value", **CROSS)
    axes.set_xlabel(x if x in ("seconds", "iteration") else f"training {x}")
    axes.set_ylabel(f"{y_label(ys, shown)}\n({style})")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    return lines


@rc_context({"text.parse_math": False})  # a $ in a setting is no formula
def draw(
    groups: Groups, xs: list[str], y: str | Sequence[str | list[str]], style: Style | None = None
) -> Figure:
    """A panel for each task, each x and each item of y, which is a column or a list of them."""
    style = style or Style()
    items = [y] if isinstance(y, str) else y
    panels = list(product(groups, [[ys] if isinstance(ys, str) else ys for ys in items], xs))
    columns = 3 if len(panels) == len(groups) and len(panels) % 3 == 0 else min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(layout="constrained", dpi=120)
    labels = dict.fromkeys(label for labelled in groups.values() for label in labelled)
    looks = dict(zip(labels, zip(cycle(style.colors or COLOURS), cycle(DASHES), cycle(MARKERS))))
    scales: dict[tuple[str, ...], Axes] = {}  # panels of one task and column share their y axis
    legend_rows = 0.0
    for place, (panel, ys, x) in enumerate(panels, 1):
        key = (next(iter(groups[panel].values()))[0].task, *ys)
        axes = figure.add_subplot(rows, columns, place, title=panel, sharey=scales.get(key))
        scales[key] = axes
        lines = _draw_panel(axes, groups[panel], x, ys, style, looks)
        entries = [str(line.get_label()) for line in lines]
        across = 2 if max(map(len, entries)) < 36 else 1
        _draw_legend(axes, lines, across)
        legend_rows = max(legend_rows, sum(entry.count("\n") + 1 for entry in entries) / across)
    figure.set_size_inches(5.6 * columns, (4.2 + 0.18 * legend_rows) * rows)
    return figure
