"""Compare runs: a panel for each task, and a Markdown table of scores.

    python tools/compare.py runs/* --out figure.png
    python tools/compare.py runs/* --y train_return --y entropy --smooth 10 --out figure.png
    python tools/compare.py runs/* --y start_q,start_return --smooth 20 --out figure.png
    python tools/compare.py runs/* --panels gamma --title "Discounts" --out figure.png
    python tools/compare.py runs/* --each-seed --colors navy,orange --out figure.png

Runs that differ only in their seed are a group, drawn as a line inside a band. A run's score is
that of its saved policy on fresh episodes. docs/comparing.md explains the table.
"""

import argparse
import glob
import io
import sys
from itertools import chain, cycle, product
from pathlib import Path

from matplotlib.colors import is_color_like
from matplotlib.figure import Figure

sys.path.append(str(Path(__file__).resolve().parent))  # where comparison/ is, also once installed

from comparison.export import export
from comparison.figure import DASHES, Style, draw
from comparison.groups import group, relabel
from comparison.logs import COUNTERS
from comparison.runs import read_runs
from comparison.tables import table


def _colors(text: str) -> list[str]:
    colors = [color.strip() for color in text.split(",")]
    for color in colors:
        if not is_color_like(color):
            raise argparse.ArgumentTypeError(f"{color!r} is no colour, such as red or '#0072B2'")
    return colors


def _columns(text: str) -> list[str]:
    return [name.strip() for name in text.lower().split(",")]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("runs", nargs="+", help="run folders")
    parser.add_argument("--out", type=Path, help="the figure: a .png, .pdf or .svg file")
    parser.add_argument("--x", choices=COUNTERS, action="append", help="default: steps")
    column = "a column, or A,B for several in one panel; default: eval_return"
    parser.add_argument("--y", type=_columns, action="append", help=column)
    parser.add_argument("--smooth", type=int, default=1, metavar="N", help="average the last N")
    parser.add_argument("--band", choices=["quartiles", "range", "std"], default="quartiles")
    parser.add_argument("--each-seed", action="store_true", help="thin lines in place of the band")
    colors = "a colour for each group, in the table's order"
    parser.add_argument("--colors", "--colours", type=_colors, metavar="A,B", help=colors)
    parser.add_argument("--threshold", type=float, metavar="R", help="add the steps to reach R")
    parser.add_argument("--show", action="append", default=[], help="a setting to always name")
    parser.add_argument("--tensorboard", type=Path, metavar="DIR", help="export the runs here")
    parser.add_argument("--panels", metavar="SETTING", help="a panel for each of its values")
    parser.add_argument("--title", help="a title above the panels")
    rename = "replace these words in the legend, the panels' titles and the table"
    parser.add_argument("--label", nargs=2, action="append", metavar=("OLD", "NEW"), help=rename)
    parser.add_argument("--xlabel", action="append", default=[], help="your own, for each --x")
    parser.add_argument("--ylabel", action="append", default=[], help="your own, for each --y")
    args = parser.parse_args()
    if args.out and args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error("--out must end in .png, .pdf or .svg")
    if args.smooth < 1:
        parser.error("--smooth takes 1 or more")
    args.x, args.y = args.x or ["steps"], args.y or [["eval_return"]]
    if max(map(len, args.y)) > len(DASHES):
        parser.error(f"one --y takes at most {len(DASHES)} columns. Repeat --y for more panels")
    if len(args.xlabel) > len(args.x) or len(args.ylabel) > len(args.y):
        parser.error("give at most one --xlabel for each --x, and one --ylabel for each --y")
    return args


def _caption(figure: Figure, args: argparse.Namespace) -> None:
    """Put the student's own words on the figure."""
    if args.title:
        figure.suptitle(args.title, parse_math=False)
    for axes, (y, x) in zip(figure.axes, cycle(product(range(len(args.y)), range(len(args.x))))):
        if x < len(args.xlabel):
            axes.set_xlabel(args.xlabel[x], parse_math=False)
        if y < len(args.ylabel):
            band = axes.get_ylabel().rpartition("\n")[2]  # what the line and the band are
            axes.set_ylabel(f"{args.ylabel[y]}\n{band}", parse_math=False)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack a setting's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    args = _arguments()
    # Windows shells leave runs/* for the program to expand.
    paths = [
        p for x in args.runs for p in ([] if Path(x).exists() else sorted(glob.glob(x))) or [x]
    ]
    runs, damaged = read_runs([Path(path) for path in paths])
    if not runs:
        sys.exit("Stopped: there are no runs to compare")
    logged = dict.fromkeys(["eval_return", *(name for run in runs for name in run.log)])
    for name in chain(args.x, *args.y):
        if name not in logged:
            sys.exit(f"Stopped: no run has numbers under {name}. There are {', '.join(logged)}")
    settings = dict.fromkeys(name for run in runs for name in run.config)
    show = [name.replace("-", "_") for name in args.show]
    panels = args.panels and args.panels.replace("-", "_")
    if panels and panels not in settings:
        sys.exit(f"Stopped: no run has the setting {panels}. There are {', '.join(settings)}")
    groups = group(runs, show, panels)
    try:
        for old, new in args.label or []:
            groups = relabel(groups, old, new)
    except ValueError as error:
        sys.exit(f"Stopped: --label: {error}")
    labels = {label for labelled in groups.values() for label in labelled}
    if args.colors and len(args.colors) < len(labels):
        sys.exit(f"Stopped: --colors has {len(args.colors)}, and there are {len(labels)} groups")
    for run in runs:
        if run.diverged:
            print(f"{run.folder} diverged: {run.diverged}", file=sys.stderr)
        elif run.failed:
            print(f"{run.folder} failed: {run.failed}", file=sys.stderr)
    print(table(groups, args.threshold, args.y[0][0], args.smooth))
    try:
        if args.out:
            args.out.parent.mkdir(parents=True, exist_ok=True)
            style = Style(args.smooth, args.band, args.each_seed, args.colors)
            figure = draw(groups, args.x, args.y, style)
            _caption(figure, args)
            figure.savefig(args.out)
        if args.tensorboard:
            export(runs, args.tensorboard)
    except OSError as error:
        sys.exit(f"Stopped: cannot write: {error}")
    if damaged:
        sys.exit("Some runs could not be read, and were left out.")


if __name__ == "__main__":
    main()
