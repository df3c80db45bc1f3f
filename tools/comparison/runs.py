"""Read run folders, and give each run one score that luck did not choose."""

import csv
import json
import math
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from comparison.divergence import divergence, means_divergence, read_error
from comparison.logs import COUNTERS, RETURNS, numbers, read_cells
from comparison.pools import has_pool, workers_race
from comparison.versions import RECORD, Versions, read_versions, side_of_last_edit
from runfolder.settings import IMPLIED

IGNORED = {"device", "out", "resume", "code"}  # "code" is in Run.versions
FRESH = "fresh episodes"


@dataclass
class Run:
    folder: Path
    config: dict[str, Any]
    log: dict[str, np.ndarray]  # NaN where a cell is empty
    fresh_score: float | None = None  # the mean in score.json
    diverged: str = ""  # the sign of it, if its numbers became NaN or infinity
    source: str = ""  # the path of the student's file, if a sweep noted it
    saved: float = 0  # when the log was last written
    failed: str = ""  # the error that stopped it, other than Ctrl-C
    recorded: Versions = Versions()
    env_date: str = ""  # stands in for a record of the environment's code

    @property
    def module(self) -> str:
        return self.config["env"].rpartition(":")[0]

    @property
    def versions(self) -> dict[str, str]:
        env_code = self.recorded.env_code or self.env_date or "unrecorded"
        return {"code": self.recorded.code or "original", "env_code": env_code}

    @property
    def task(self) -> str:
        kwargs = json.loads(self.config.get("env_kwargs", "{}"))
        options = f" {json.dumps(kwargs, sort_keys=True, ensure_ascii=False)}" if kwargs else ""
        return self.config["env"].rpartition(":")[2] + options

    @property
    def settings(self) -> dict[str, Any]:
        """Those that can change its result."""
        only_speed = has_pool(self.config) and not workers_race(self.config)
        ignored = IGNORED | {"pool", "workers"} if only_speed else IGNORED
        return {name: value for name, value in self.config.items() if name not in ignored}

    @property
    def steps(self) -> int:
        """The steps that it took, which may be more or fewer than its budget."""
        return int(self.log["steps"][-1])

    @property
    def budget(self) -> float:
        return self.config["steps"]

    @property
    def met_goal(self) -> bool:
        evaluations = self.log.get("eval_return", np.zeros(0))
        evaluations = evaluations[np.isfinite(evaluations)]
        return bool((evaluations >= self.config.get("goal", math.inf)).any())

    @property
    def stopped_early(self) -> bool:
        return self.met_goal and self.steps < self.budget

    @property
    def finished(self) -> bool:
        """Older runs have no score.json, so their logs must tell."""
        if self.failed:
            return False
        return self.fresh_score is not None or self.steps >= self.budget or self.met_goal

    @property
    def sound(self) -> bool:
        return not (self.diverged or self.failed)

    @property
    def _estimated_from(self) -> str:
        evaluated = np.isfinite(self.log.get("eval_return", [])).any()
        return "eval_return" if evaluated else "train_return"

    @property
    def score(self) -> float:
        """The mean in score.json, or else of the log's last tenth. A maximum would be luck."""
        if not self.sound:
            return -math.inf  # the worst: leaving it out would flatter its group
        if self.fresh_score is not None:
            return self.fresh_score
        steps, returns = self.curve("steps", self._estimated_from)
        last_tenth = max(1, (steps > 0.9 * steps[-1]).sum())
        return float(returns[-last_tenth:].mean())

    @property
    def score_kind(self) -> str:
        """Where the score is from. Only scores of one kind can be tested against each other."""
        if self.fresh_score is not None:
            return FRESH
        return f"estimate: last tenth of {self._estimated_from}"

    def column(self, y: str) -> str:
        """The column that is drawn for y. Some older logs have no eval_return at all."""
        return "train_return" if y == "eval_return" and y not in self.log else y

    def curve(self, x: str, y: str, smooth: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """The points where y was measured, each y the mean of up to `smooth` of the latest."""
        y = self.column(y)
        if not {x, y} <= self.log.keys():
            return np.zeros(0), np.zeros(0)
        measured = np.isfinite(self.log[y])
        ys = self.log[y][measured]
        if smooth > 1:
            ys = np.array([ys[max(0, i - smooth + 1) : i + 1].mean() for i in range(len(ys))])
        return self.log[x][measured], ys


def check_config(config: dict[str, Any]) -> None:
    kinds: dict[str, Any] = {"script": str, "env": str, "env_kwargs": str}
    kinds |= {"steps": int | float, "goal": int | float}
    for name, kind in kinds.items():
        if name in config and not isinstance(config[name], kind):
            wanted = "text in quotes" if kind is str else "a number"
            raise ValueError(f"{name} is {json.dumps(config[name])}, and not {wanted}")
    if not isinstance(json.loads(config.get("env_kwargs", "{}")), dict):
        raise ValueError("env_kwargs does not hold a JSON object")


def read_score(path: Path) -> float | None:
    score = json.loads(path.read_bytes())
    if not isinstance(score, dict):
        raise ValueError("it does not hold a JSON object")
    if "mean" not in score:
        if "return" in score:  # an older benchmark kept its own notes under this name
            return None
        raise ValueError("it has no mean")
    if type(score["mean"]) not in (int, float):
        raise ValueError(f"mean is {json.dumps(score['mean'])}, and not a number")
    return float(score["mean"])


class NotBegun(ValueError):
    """A run was stopped, or is still going, before it had anything to show."""


def _with_log(run: Run, text: str) -> Run:
    cells = read_cells(text)
    log = numbers(cells)
    if run.fresh_score is None:
        if run.sound and not any(np.isfinite(log.get(name, [])).any() for name in RETURNS):
            raise NotBegun("it has no finished episode yet")
    elif not math.isfinite(run.fresh_score):
        return replace(run, log=log, diverged="its score is NaN or infinity")
    if column := divergence(cells, log, run.config["script"]):
        return replace(run, log=log, diverged=f"{column} ends in NaN or infinity")
    return replace(run, log=log)


def _with_whole_rows(run: Run, text: str) -> Run:
    """A killed run's last line may be cut, even inside a number. A finished run's is whole."""
    if text.endswith("\n") or "\n" not in text or run.fresh_score is not None:
        return _with_log(run, text)
    with suppress(ValueError):
        if (whole := _with_log(run, text)).finished:  # an editor may have dropped the newline
            return whole
    return _with_log(run, text.rpartition("\n")[0])


def _with_error(run: Run) -> Run:
    error = read_error(run.folder)
    if run.fresh_score is not None or error.startswith("KeyboardInterrupt"):
        return run
    return replace(run, failed=error, diverged=error if means_divergence(error) else "")


def _read_log(run: Run) -> Run:
    path = run.folder / "progress.csv"
    text = path.read_text("utf-8-sig", errors="replace") if path.exists() else ""
    saved_anything = run.fresh_score is not None or (run.folder / "checkpoint.npz").exists()
    try:
        run = _with_whole_rows(replace(run, saved=path.stat().st_mtime), text)
    except (OSError, ValueError):
        if not saved_anything and text.count("\n") < 2:
            raise NotBegun("it has no whole row yet") from None
        raise
    # The curve is drawn on the way out, so this run was not killed, and is not still going.
    stopped = not run.finished and (run.folder / "curve.png").exists()
    if stopped and not read_error(run.folder):
        return replace(run, failed="it stopped with no error.txt, so NaN may be the cause")
    return run


def _same_log(run: Run, other: Run) -> bool:
    """Whether one log began as a copy of the other, as the time in its first row shows."""
    notes = [(run.source, other.source), (run.recorded.env_code, other.recorded.env_code)]
    for ours, theirs in notes:
        if ours and theirs and ours != theirs:  # a run that was resumed by hand has neither
            return False
    limits = {"steps": None, "goal": None}
    if run.recorded.code != other.recorded.code or run.settings | limits != other.settings | limits:
        return False
    return all(run.log[name][0] == other.log[name][0] for name in ["steps", "seconds"])


def superseded(run: Run, other: Run) -> bool:
    """Whether `other` finished what `run` began, or has more of the same log.

    A diverged run stays: trying again until a seed gets through would flatter its group.
    """
    if run.finished or run.diverged:
        return False
    same_code = other.source == run.source and other.versions == run.versions
    if other.finished and same_code and other.settings == run.settings:
        return True
    # A resume saves no checkpoint until it has copied all the old rows.
    ours, theirs = [(x.steps, (x.folder / "checkpoint.npz").exists()) for x in [run, other]]
    return theirs > ours and _same_log(run, other)


def _add_early_divergence(folder: Path, runs: list[Run]) -> None:
    """A sweep's folder with only an error. The same sweep's other folders have its settings."""
    pattern, error = r"(.*)-seed(\d+)(-try\d+)?", read_error(folder)
    ours, kin = re.fullmatch(pattern, str(folder.resolve())), []
    for run in runs:
        theirs = re.fullmatch(pattern, str(run.folder.resolve()))
        if ours and theirs and ours[1] == theirs[1]:
            kin.append(run)
    if not (ours and kin):
        print(f"Skipped {folder}: it diverged before its first row: {error}", file=sys.stderr)
    elif tries := [run for run in kin if run.config.get("seed") == int(ours[2])]:
        furthest = max(tries, key=lambda run: run.steps)  # it diverged as soon as it was resumed
        furthest.diverged = furthest.failed = error
    else:
        log = {name: np.full(1, 0 if name in COUNTERS else np.nan) for name in kin[0].log}
        config = kin[0].config | {"seed": int(ours[2])}
        run = replace(kin[0], folder=folder, config=config, log=log, fresh_score=None)
        runs.append(replace(run, diverged=error, failed=error))


def _read_folder(folder: Path) -> Run | None:
    """The run, or None if the folder holds none. A ValueError names the file that is at fault."""
    if not (path := folder / "config.json").is_file():
        return None
    try:
        config = json.loads(path.read_bytes())
        if not (isinstance(config, dict) and {"script", "env", "steps"} <= {*config}):
            return None
        check_config(config)
        for name, value in IMPLIED.get(config["script"], {}).items():
            config.setdefault(name, value)
        run = Run(folder, config, {})
        path = folder / RECORD
        run.recorded = read_versions(folder, config)
        if not path.exists():
            run.env_date = side_of_last_edit(folder, run.module)
        if (path := folder / "source.txt").exists():
            run.source = path.read_text(encoding="utf-8-sig").strip()
        if (path := folder / "score.json").exists():
            run.fresh_score = read_score(path)
        path = folder / "progress.csv"
        return _read_log(_with_error(run))
    except NotBegun:
        raise
    except (OSError, ValueError, csv.Error) as error:
        hint = "; save it as UTF-8" if isinstance(error, UnicodeError) else ""
        cause = "not valid JSON: " if isinstance(error, json.JSONDecodeError) else ""
        raise ValueError(f"{path}: {cause}{error}{hint}") from None


def read_runs(folders: list[Path]) -> tuple[list[Run], bool]:
    """The readable runs, and whether any run was unreadable. Other paths are passed over."""
    runs, early, damaged = [], [], False
    for folder in {folder.resolve(): folder for folder in folders}.values():
        try:
            if run := _read_folder(folder):
                runs.append(run)
            elif means_divergence(read_error(folder)):
                early.append(folder)
            else:
                print(f"Skipped {folder}: not a run folder", file=sys.stderr)
        except NotBegun as error:
            print(f"Skipped {folder}: {error}", file=sys.stderr)
        except ValueError as error:
            print(f"Skipped {error}", file=sys.stderr)
            damaged = True
    for folder in early:
        _add_early_divergence(folder, runs)
    kept = []
    for run in runs:
        if later := next((other for other in runs if superseded(run, other)), None):
            print(
                f"Skipped {run.folder}: unfinished, and replaced by {later.folder}", file=sys.stderr
            )
        else:
            kept.append(run)
    return kept, damaged
