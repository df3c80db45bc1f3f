"""Spot a run whose numbers turned into NaN or infinity."""

import re
from pathlib import Path

import numpy as np
from comparison.logs import RETURNS, Cells


def read_error(folder: Path) -> str:
    """The exception that stopped a run, or "" if it left none."""
    path = folder / "error.txt"
    return path.read_text("utf-8-sig", "replace").strip() if path.is_file() else ""


def means_divergence(error: str) -> bool:
    """Our own messages, and torch's or an environment's. "Give it as NaN" is about a column."""
    return bool(re.search(r"(?i)\bdiverged\b|(?<!\bas )\bnan\b|^FloatingPointError", error))


def dies_out(steps: np.ndarray, values: np.ndarray) -> bool:
    """Whether a column ends in more NaNs than a long episode, or a rare measurement, explains."""
    finite = np.flatnonzero(np.isfinite(values))
    if not len(finite):
        return False
    if np.isinf(values[finite[-1] :]).any():
        return True
    rows, longest_wait = len(values) - 1 - finite[-1], np.diff(finite, prepend=-1).max()
    return rows >= 2 * longest_wait and steps[-1] - steps[finite[-1]] >= min(1000, steps[-1] / 2)


def no_episode_ended(log: dict[str, np.ndarray], script: str) -> np.ndarray:
    """The rows in which a train_return of NaN only means that the episode went on."""
    if "episodes" in log:
        return np.diff(log["episodes"], prepend=0) == 0
    # Of the old scripts that counted no episodes, only this one could write such a row.
    return np.isnan(log["train_return"]) & (script == "minimal/ppo")


def divergence(cells: Cells, log: dict[str, np.ndarray], script: str) -> str:
    """The first column that had numbers and ends in NaN or infinity, or "" if none does."""
    iterations = np.array([float(cell) for cell in cells["iteration"].values()])
    # These old scripts wrote NaN where nothing was measured, so one NaN proves nothing.
    nan_for_empty = script.startswith("minimal/")
    for name, values in log.items():
        if name == "explained_variance":  # it has no value once all returns are equal
            continue
        written = iterations[[cell != "" for cell in cells[name].values()]]
        kept = np.isin(log["iteration"], written)
        if name == "train_return":
            kept &= ~(np.isnan(values) & no_episode_ended(log, script))
        if name in RETURNS and not nan_for_empty and not np.isfinite(values[kept][-1:]).all():
            return name
        if dies_out(log["steps"][kept], values[kept]):
            return name
    return ""
