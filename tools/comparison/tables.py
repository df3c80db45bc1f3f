"""The Markdown table of scores, and the notes below it."""

import re
from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from itertools import chain

import numpy as np
from comparison.groups import Groups
from comparison.runs import FRESH, Run
from comparison.verdict import verdict

ENOUGH = 6  # with fewer seeds, even their whole range misses the median over 5% of the time
# An underscore inside a word is no markup, and brackets are none unless a link follows.
MARKUP = re.compile(r"[\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(")


def as_text(words: str) -> str:
    """Markdown that shows these words as they were typed."""
    return MARKUP.sub(r"\\\g<0>", " ".join(words.splitlines()))


def median_interval(scores: list[float]) -> tuple[float, float]:
    """Two of the scores, between which the true median lies at least 95% of the time."""
    test = import_module("scipy.stats").quantile_test(scores, p=0.5)
    low, high = test.confidence_interval(0.95)
    return low, high


def _has_interval(runs: list[Run]) -> bool:
    return len(runs) >= ENOUGH and find_spec("scipy") is not None


def steps_to_reach(runs: list[Run], threshold: float, y: str, smooth: int) -> str:
    """The median over runs, where one that never gets there counts as taking for ever."""
    curves = [run.curve("steps", y, smooth) for run in runs]
    if not any(len(steps) for steps, _ in curves):
        return "not logged"
    # The first points are means of fewer values, and one lucky episode would pass.
    curves = [(steps[smooth - 1 :], values[smooth - 1 :]) for steps, values in curves]
    firsts = [min(steps[values >= threshold], default=np.inf) for steps, values in curves]
    median = f"{np.median(firsts):,.0f}" if np.median(firsts) < np.inf else "not reached"
    stand_in = ", by train_return" * any(run.column(y) != y for run in runs)
    return f"{median} ({np.isfinite(firsts).sum()} of {len(runs)}{stand_in})"


def _seeds(runs: list[Run]) -> str:
    sound = [run for run in runs if run.sound]
    counts = {
        "unfinished": sum(not run.finished for run in sound),
        "stopped early": sum(run.stopped_early for run in sound),
        "diverged": sum(bool(run.diverged) for run in runs),
        "failed": sum(not (run.sound or run.diverged) for run in runs),
    }
    marks = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    return f"{len(runs)} ({marks})" if marks else f"{len(runs)}"


def _kinds(runs: list[Run]) -> str:
    kinds = Counter(run.score_kind for run in runs if run.sound)
    if len(kinds) > 1:
        return ", ".join(f"{kind} ({count})" for kind, count in kinds.most_common())
    return next(iter(kinds), "n/a")


def _score(score: float, runs: list[Run]) -> str:
    if score > -np.inf:
        return f"{score:.2f}"
    return "diverged" if any(run.diverged for run in runs) else "failed"


def summary(runs: list[Run]) -> list[str]:
    """The cells for seeds, steps, the score, its interval or range, and where it is from."""
    steps = [run.steps for run in runs]
    span = " to ".join(f"{n:,}" for n in sorted({min(steps), max(steps)}))
    scores = [run.score for run in runs]
    low, high = median_interval(scores) if _has_interval(runs) else (min(scores), max(scores))
    spread = "n/a"
    if len(runs) > 1 and high > -np.inf:
        spread = f"{_score(low, runs)} to {_score(high, runs)}"
    return [_seeds(runs), span, _score(float(np.median(scores)), runs), spread, _kinds(runs)]


def _edits(labelled: dict[str, list[Run]]) -> list[str]:
    """A hash does not say which version is the newer, so a note does."""
    runs = sorted(chain(*labelled.values()), key=lambda run: run.saved)
    words = {word for label in labelled for word in label.split()}
    notes = []
    for name, owner in {"code": "script's", "env_code": "environment's"}.items():
        versions = dict.fromkeys(f"{name}={run.versions[name]}" for run in runs)
        if len(shown := [word for word in versions if word in words]) > 1:
            notes.append(f"the {owner} code differs. Oldest runs first: {', '.join(shown)}.")
    return notes


def _notes(groups: Groups) -> list[str]:
    rows = [runs for labelled in groups.values() for runs in labelled.values()]
    estimated = [x for runs in rows for x in runs if x.score_kind != FRESH and x.sound]
    notes = []
    if estimated:
        notes.append("An older or unfinished run has no score.json, so its score is an estimate.")
    if any(run.stopped_early for run in estimated):
        notes.append("An estimate is too high if a lucky evaluation stopped the run early.")
    if not all(run.sound for runs in rows for run in runs):
        notes.append("A run that diverged or failed has no score, and counts as the worst.")
    if any(1 < len(runs) < ENOUGH for runs in rows):
        notes.append(
            f"A range is the lowest to the highest seed. A 95% interval takes {ENOUGH} seeds."
        )
    if any(len(runs) >= ENOUGH and not _has_interval(runs) for runs in rows):
        notes.append("For a 95% interval in place of a range, pip install scipy.")
    for task, labelled in groups.items():
        notes += [as_text(f"{task}: {note}") for note in _edits(labelled)]
        if len(labelled) > 1:
            notes.append(as_text(f"{task}: {verdict(labelled)}"))
    return notes


def table(
    groups: Groups, threshold: float | None = None, y: str = "eval_return", smooth: int = 1
) -> str:
    rows = [(task, label, runs) for task in groups for label, runs in groups[task].items()]
    spreads = {"95% interval" if _has_interval(runs) else "range" for *_, runs in rows}
    spread = " or ".join(sorted(spreads)).capitalize()
    lines = [
        f"| Task | Runs of | Seeds | Steps | Score | {spread} | Score from |",
        "|---|---|--:|--:|--:|---|---|",
    ]
    if threshold is not None:
        column = "" if y == "eval_return" else f" ({as_text(y)})"
        lines = [f"{lines[0]} Steps to {threshold:g}{column} |", f"{lines[1]}--:|"]
    for task, label, runs in rows:
        seeds, steps, score, spread, kinds = summary(runs)
        if len(spreads) > 1 and spread != "n/a" and not _has_interval(runs):
            spread += " (range)"
        cells = [task, label, seeds, steps, score, spread, kinds]
        if threshold is not None:
            cells.append(steps_to_reach(runs, threshold, y, smooth))
        lines.append(f"| {' | '.join(map(as_text, cells))} |")
    return "\n\n".join(["\n".join(lines), *_notes(groups)])
