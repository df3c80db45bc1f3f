"""Carry a run on in a new folder, whose log starts with the old one's.

python tools/resume.py runs/first --steps 50000 --out runs/second
"""

import argparse
import math
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path.append(str(Path(__file__).resolve().parent))  # where its parts are, also once installed

from comparison.logs import numbers, read_cells
from runfolder import bounded
from runfolder.saved import SavedRun, blame, open_run


def value(cell: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(cell or "nan")
    return cell


def read_rows(run: SavedRun) -> list[dict]:
    """The log as far as the checkpoint, in order. A killed run's log goes further."""
    # Format 1 wrote to the first of these while Excel held the second.
    path = next(run.folder.glob("progress.new.csv"), run.folder / "progress.csv")
    with blame(f"{path} is missing, damaged, or not the log of checkpoint.npz"):
        text = path.read_text("utf-8-sig")
        if not (run.folder / "score.json").exists():  # a full disk may have cut its last line
            text = text.rpartition("\n")[0]
        cells = read_cells(text)
        numbers(cells)  # which names the line of anything that is not a number
        rows = [{name: value(cells[name][line]) for name in cells} for line in cells["steps"]]
        rows = [row for row in rows if row["steps"] <= run.latest["steps"]]
        rows.sort(key=lambda row: row["iteration"])
        if [row["iteration"] for row in rows] != list(range(1, len(rows) + 1)):
            raise ValueError("it needs one row for each iteration")
        if not rows or any(rows[-1][name] != run.latest[name] for name in ["steps", "episodes"]):
            raise ValueError("it has no row for the checkpoint's steps")
        best = max(row["eval_return"] for row in rows if not math.isnan(row["eval_return"]))
        if not math.isclose(best, run.best_return, rel_tol=1e-3, abs_tol=0.01):
            raise ValueError("their best evaluations differ")
    return rows


def saving_from(script: Any, rows: int) -> AbstractContextManager:
    """No checkpoint fits the log until all its old rows are copied, so none is saved before."""
    if not hasattr(script, "StatCollector"):  # a student's copy may write its folder another way
        return nullcontext()
    save = script.StatCollector.save

    def save_if_whole(stats: list) -> None:
        if len(stats) >= rows:
            save(stats)

    return patch.object(script.StatCollector, "save", save_if_whole)


def resume(run: SavedRun, config: Any) -> Path:
    """The script's own `run`, with a `train` that first gives the old rows again."""
    script, train, old_rows = run.script, run.script.train, read_rows(run)

    def carry_on(env: Any, config: Any, *more_envs: Any) -> Iterator[tuple[dict, Any]]:
        start = time.monotonic() - old_rows[-1]["seconds"]
        with closing(train(env, config, *more_envs, state=run.latest)) as iterations:
            first = list(islice(iterations, 1))  # so that a failure leaves no folder
            # The first row names the columns, and today's script may have more than the old log.
            columns = dict.fromkeys([name for row, _ in first for name in row], math.nan)
            spelling = {name.lower(): name for name in columns}  # the log was read in lower case
            *earlier, last = [{spelling.get(k, k): x for k, x in row.items()} for row in old_rows]
            # A row that has an eval_return is not evaluated again, and the highest one is kept.
            best = script.make_policy(env, config, run.best)
            yield from ((columns | row, best) for row in earlier)
            yield columns | last, script.make_policy(env, config, run.latest)
            for row, policy in chain(first, iterations):
                yield {"seconds": round(time.monotonic() - start, 3)} | row, policy

    with patch.object(script, "train", carry_on), saving_from(script, len(old_rows)):
        return script.run(config)


def check(run: SavedRun, config: Any, script_file: str | None) -> None:
    done, name = int(run.latest["steps"]), run.script.NAME
    if run.ignored or (run.file != name and not (script_file or run.code)):
        sys.exit(f"Stopped: give --script, with the copy of {name}.py that trained {run.folder}")
    if config.env == bounded.ID:
        sys.exit("Stopped: its actions have no bounds, so it can be watched but not trained")
    finished = (run.folder / "score.json").exists()
    if run.best_return >= config.goal and (finished or config.goal != run.config.goal):
        sys.exit(f"Stopped: it has reached {run.best_return:.2f} already: give a higher --goal")
    if done >= config.steps and (finished or config.steps != run.config.steps):
        sys.exit(f"Stopped: it has played {done:,} steps already: give a higher --steps")
    if 0 < config.steps - done <= getattr(config, "warmup", 0):
        print(
            f"Note: the replay buffer starts empty, so it learns only after {config.warmup} steps"
        )


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):  # a pipe's encoding may lack a folder's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("run", type=Path, help="a run folder, which stays as it is")
    parser.add_argument("--steps", type=int, help="the new total (default: the run's own)")
    parser.add_argument("--goal", type=float, help="a new goal; inf switches it off")
    parser.add_argument("--out", help="the new folder (default: a fresh one under runs/)")
    parser.add_argument("--script", help="your own copy of the script that trained it")
    parser.add_argument("--pool", help="where the script has one")
    parser.add_argument("--workers", type=int, help="where the script has a pool")
    parser.add_argument("--device", help="where the script has one")
    args = parser.parse_args()
    run = open_run(args.run, args.script)
    names = ["steps", "goal", "pool", "workers", "device"]
    changes = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    with blame(f"{run.script.NAME} cannot take these flags"):
        config = replace(run.config, **changes, out=args.out)
    check(run, config, args.script)
    try:
        resume(run, config)
    except (FileExistsError, NotADirectoryError, PermissionError, KeyboardInterrupt) as error:
        sys.exit(f"Stopped: {str(error) or 'interrupted'}")


if __name__ == "__main__":
    main()
