"""Say which of two groups scores higher, or why the runs cannot show it."""

import warnings
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from comparison.runs import Run

FEWEST = 4  # three seeds beat three others by chance, one way or the other, one time in ten
FEWEST_TO_COUNT = 6  # five noisy seeds all fall on one side of their median one time in sixteen


def rank_test(a: list[float], b: list[float]) -> float:
    """Mann and Whitney's p. SciPy's exact method assumes no ties, and shuffling does not."""
    stats = import_module("scipy.stats")
    tied = len({*a, *b}) < len(a) + len(b)
    method = stats.PermutationMethod(rng=0) if tied else "exact"
    first, second = sorted([sorted(a), sorted(b)])  # so that the folders' order changes nothing
    return float(stats.mannwhitneyu(first, second, method=method).pvalue)


def limit_test(higher: list[float], lower: list[float]) -> float:
    """Fisher's p for how many seeds tie at the top score, or at the bottom, such as 500 or -200."""
    stats, scores, p = import_module("scipy.stats"), higher + lower, 1.0
    if min(len(higher), len(lower)) < FEWEST_TO_COUNT:
        return p
    for limit, more, fewer in [(max(scores), higher, lower), (min(scores), lower, higher)]:
        agrees = more.count(limit) / len(more) > fewer.count(limit) / len(fewer)
        if scores.count(limit) > 1 and agrees:
            counts = [[x.count(limit), len(x) - x.count(limit)] for x in (more, fewer)]
            p = min(p, float(stats.fisher_exact(counts).pvalue))
    return p


def difference(a: list[float], b: list[float]) -> tuple[bool, float]:
    """Whether `a` is the higher, and the p-value: the larger of two tests', so both must agree.

    Mann and Whitney's test errs when one group is much noisier, and Welch's when scores are skewed.
    Where scores tie at a limit, one far seed can blind Welch's, and Fisher's may stand in for it.
    """
    stats = import_module("scipy.stats")
    # Means of one number differ in their last digits, and that is no gap.
    a, b = ([float(f"{score:.10g}") for score in scores] for scores in (a, b))
    scores, ranks = np.array([*a, *b]), stats.rankdata([*a, *b])
    higher = bool(ranks[: len(a)].mean() > ranks[len(a) :].mean())
    if not np.isfinite(scores).all():  # a diverged seed has a rank, but no number to average
        scores = ranks
    if np.ptp(scores) == 0:
        return False, 1.0
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of equal scores
        means = stats.ttest_ind(scores[: len(a)], scores[len(a) :], equal_var=False)
    if higher != (means.statistic > 0):
        return higher, 1.0
    at_limit = limit_test(a, b) if higher else limit_test(b, a)
    return higher, max(rank_test(a, b), min(float(means.pvalue), at_limit))


def obstacle(pair: dict[str, list[Run]]) -> str:
    """Why a test of these two groups would mislead, or "" if it would not."""
    (first, a), (second, b) = pair.items()
    if a[0].budget != b[0].budget:
        budgets = f"{a[0].budget:,.0f} steps for {first}, and {b[0].budget:,.0f} for {second}"
        return f"the budgets differ: {budgets}."
    # A diverged seed is the worst whatever its kind of score, and however far it got.
    sound = {label: [run for run in runs if not run.diverged] for label, runs in pair.items()}
    for label, runs in sound.items():
        if any(run.failed for run in runs):
            return f"{label} has runs that failed."
        if not all(run.finished for run in runs):
            return f"{label} has unfinished runs."
        if any(run.stopped_early for run in runs):
            return f"{label} has runs that stopped early. Compare their steps with --threshold."
    if len({run.score_kind for runs in sound.values() for run in runs}) > 1:
        return f"the scores of {first} and {second} are not all of one kind."
    if all(sound.values()):  # a run ends with a whole iteration, which can dwarf a small budget
        ours, theirs = (np.median([run.steps for run in runs]) for runs in sound.values())
        if max(ours, theirs) > 2 * min(ours, theirs):
            return f"{first} took {ours:,.0f} steps, and {second} {theirs:,.0f}. Raise --steps."
    if min(len(a), len(b)) < FEWEST:
        return (
            f"there are too few seeds to tell {first} and {second} apart. It takes {FEWEST} each."
        )
    if not find_spec("scipy"):
        return "the test needs SciPy: pip install scipy."
    return ""


def verdict(labelled: dict[str, list[Run]]) -> str:
    if len(labelled) != 2:
        return "no verdict, since a test takes two groups. Give two at a time, or use --panels."
    if reason := obstacle(labelled):
        return f"no verdict, since {reason}"
    (first, a), (second, b) = labelled.items()
    higher, p = difference([run.score for run in a], [run.score for run in b])
    if p >= 0.05:
        return f"the seeds do not tell {first} and {second} apart (p = {p:.2g})."
    winner = first if higher else second
    return f"the seeds tell {first} and {second} apart: {winner} is higher (p = {p:.2g})."
