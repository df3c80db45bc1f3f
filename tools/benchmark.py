"""Reproduce the figures in docs/results.md. Needs the checkout, on Linux or macOS.

    python tools/benchmark.py ars-swimmer      one row
    python tools/benchmark.py 'ppo-*'          the rows that match
    python tools/benchmark.py --write          every row, then rewrite the page and its pictures

Finished work is kept in runs/benchmark and not repeated. Delete it after changing a script's code.
A row whose settings have changed moves to a fresh block of seeds by itself.
"""

import argparse
import json
import sys
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from measuring import page, race, scoring, seed_blocks, speed, trial
from measuring.probes import PROBES
from measuring.rows import DDPG, ROWS
from runfolder.scripts import CORES, ROOT


def new_pool(jobs: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(jobs, get_context("spawn"))


def train_rows(names: list[str], jobs: int, seeds: int | None) -> None:
    """Each unmeasured seed of each row. A pool never has both torch and TensorFlow."""
    for _, group in groupby(names, key=lambda name: ROWS[name].script == DDPG):
        with new_pool(jobs) as pool:
            runs = []
            rows = {name: ROWS[name] for name in group}
            entries = list(
                pool.map(seed_blocks.current, rows.values(), map(seed_blocks.read().get, rows))
            )
            seed_blocks.write(seed_blocks.read() | dict(zip(rows, entries)))
            for name, row in rows.items():
                for seed, folder in list(page.block(name).items())[:seeds]:
                    if not page.is_measured(folder):
                        runs.append(pool.submit(scoring.measure, row, seed, folder))
            for run in runs:
                print(run.exception() or run.result(), flush=True)


def probe(name: str, jobs: int, peers: Path) -> list[str]:
    """The cells of a row that comes from no run folder, from kept work where there is some."""
    if not (kept := scoring.RUNS / f"{name}.json").exists():
        task: Any = PROBES.get(name) or (speed.side_by_side, name, peers)
        if name in trial.ROWS:
            task = trial.measure, name, peers, jobs
        elif name == race.ROW:
            task = race.measure, peers
        with new_pool(1) as pool:
            kept.write_text(json.dumps(pool.submit(*task).result()))
    return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["*"], help="names or patterns (default: all)")
    parser.add_argument("--jobs", type=int, default=CORES, help="runs at once")
    parser.add_argument("--seeds", type=int, help="train only the first so many of each row")
    parser.add_argument("--write", action="store_true", help="put the figures in docs/results.md")
    default = ROOT / ".venv-peers/bin/python"
    parser.add_argument("--peers", type=Path, default=default, help="the peers' Python")
    args = parser.parse_args()
    known = [*ROWS, *PROBES, *trial.ROWS, *speed.PAIRS, race.ROW]
    for pattern in args.rows:
        if not any(fnmatch(name, pattern) for name in known):
            parser.error(f"no row matches {pattern}. The rows are: {', '.join(known)}")
    names = list(dict.fromkeys(x for pattern in args.rows for x in known if fnmatch(x, pattern)))
    if args.jobs < 1:
        parser.error("--jobs takes 1 or more")
    if set(names) & {*speed.PAIRS, race.ROW, "doctor-right"} and not args.peers.exists():
        parser.error(f"these rows need {args.peers}: see Method in docs/results.md")

    scoring.RUNS.mkdir(parents=True, exist_ok=True)
    trained = [name for name in names if name in ROWS]
    train_rows(trained, args.jobs, args.seeds)
    cells = {name: page.cells(name) for name in trained if page.measured(name)}
    cells |= {x: probe(x, args.jobs, args.peers.absolute()) for x in names if x not in ROWS}
    for name, values in cells.items():
        print(f"| `{name}` | {' | '.join(values)} |")
    if args.write:
        page.rewrite(cells)
        page.draw_pictures()
    wanted = {name: len(list(page.block(name))[: args.seeds]) for name in trained}
    if failed := [name for name in trained if len(page.measured(name)) < wanted[name]]:
        sys.exit(f"Runs failed in {', '.join(failed)}")


if __name__ == "__main__":
    main()
