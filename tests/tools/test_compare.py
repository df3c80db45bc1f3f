"""Compare's table and its verdict."""

import json
import re
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from comparison import tables
from comparison.groups import group
from comparison.runs import Run
from comparison.verdict import difference, verdict
from helpers import ROOT, python
from made_up_runs import (
    KIND,
    REACHED,
    SCORE,
    SEEDS,
    SPREAD,
    STEPS,
    cells,
    command,
    make_minimal_run,
    make_run,
    stop,
)
from scipy.stats import binom

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def test_the_command_prints_a_table_and_saves_a_figure():
    make_run("a", [1, 5, 4], score=3)
    make_run("b", [2, 2, 9], score=6, pool="process", workers=7)
    make_run("d", [1, 1, 1], score=2, noise=0.2)
    make_run("e", [0, 8, 7], script="ppo")
    make_run("f", [6, 6, 6], score=5, env_kwargs='{"g": 1}')
    Path("notes").mkdir()
    result = python(ROOT / "tools/compare.py", "*", "a", "--out", "new/b.png", "--x", "seconds")
    assert result.stdout.splitlines()[:6] == [
        "| Task | Runs of | Seeds | Steps | Score | Range | Score from |",
        "|---|---|--:|--:|--:|---|---|",
        "| Toy-v0 | ars noise=0.1 | 2 | 300 | 4.50 | 3.00 to 6.00 | fresh episodes |",
        "| Toy-v0 | ars noise=0.2 | 1 | 300 | 2.00 | n/a | fresh episodes |",
        "| Toy-v0 | ppo | 1 | 300 | 7.00 | n/a | estimate: last tenth of eval_return |",
        '| Toy-v0 {"g": 1} | ars | 1 | 300 | 5.00 | n/a | fresh episodes |',
    ]
    assert "Toy-v0: no verdict, since a test takes two groups" in result.stdout
    assert "notes: not a run" in result.stderr and result.returncode == 0
    assert Path("new/b.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("scored", [True, False])
def test_a_sure_three_beats_lucky_coin_tosses(scored):
    rng = np.random.default_rng(0)
    for seed in range(6):
        tosses = rng.choice([-1, 1], (120, 10)).sum(axis=1)
        assert tosses[:100].max() > 3
        make_run(f"dqn{seed}", tosses[:100], tosses[100:].mean() if scored else None, script="dqn")
        make_run(f"cem{seed}", [3] * 100, 3 if scored else None, script="cem")
    out = command("*").out
    assert "cem is higher" in out and cells(out, SCORE)[0] == ["3.00"]


def test_the_score_and_its_interval_are_those_of_fresh_episodes():
    for seed, score in enumerate([-0.38, -0.35, -0.34, -0.32, -0.31, -0.3]):
        make_run(f"run{seed}", [-0.5, 0.2, 0.1], score)
    out = command("*").out
    assert cells(out, SCORE, SPREAD, KIND) == [["-0.33", "-0.38 to -0.30", "fresh episodes"]]
    assert "estimate" not in out


@pytest.mark.parametrize(
    ("evaluations", "estimate"),
    [([99] * 18 + [1, 3], "2.00"), ([99, 5], "5.00"), ([99, 5] + [""] * 18, "5.00")],
)
def test_without_a_score_the_last_tenth_of_the_log_stands_in(evaluations, estimate):
    make_run("a", evaluations)
    out = command("a").out
    assert cells(out, SCORE, KIND) == [[estimate, "estimate: last tenth of eval_return"]]


def test_a_run_that_met_its_goal_by_luck_is_marked():
    make_run("new", [0.4], score=-0.55, goal=0.2, steps=4000)
    make_run("old", [0.4], goal=0.2, steps=4000)
    make_run("late", [0, 0.4], score=-0.55, goal=0.2)
    assert cells(command("new").out, SEEDS, SCORE) == [["1 (1 stopped early)", "-0.55"]]
    assert "too high if a lucky evaluation" in command("old").out
    assert cells(command("late").out, SEEDS) == [["1"]]


@pytest.mark.parametrize(
    ("theirs", "reason"),
    [
        (dict(steps=20_000), "the budgets differ: 300 steps for ars, and 20,000 for ppo"),
        (dict(score=None), "the scores of ars and ppo are not all of one kind"),
        (dict(score=None, evaluations=[9]), "ppo has unfinished runs"),
        (dict(goal=5, evaluations=[1, 9]), "ppo has runs that stopped early"),
        (dict(evaluations=[9] * 7), "ars took 300 steps, and ppo 700"),
    ],
)
def test_an_unfair_pair_gets_no_verdict(theirs, reason):
    for seed in range(6):
        make_run(f"ars{seed}", [1, 1, 1], score=1)
        settings = dict(evaluations=[9, 9, 9], score=9, script="ppo", steps=300) | theirs
        make_run(f"ppo{seed}", **settings)
    out = command("*").out
    assert f"no verdict, since {reason}" in out and "higher" not in out


def test_training_returns_are_not_tested_against_evaluations():
    for seed in range(6):
        make_run(f"a{seed}", [1, 1, 1])
        make_minimal_run(f"b{seed}", [9, 9, 9])
    out = command("*").out
    assert "not all of one kind" in out and "last tenth of train_return" in out


def test_a_group_with_two_kinds_of_score_says_so():
    make_run("a", [1, 1, 1], score=2)
    make_run("b", [1, 1, 1], score=2)
    make_run("c", [1], steps=300)
    kinds = "fresh episodes (2), estimate: last tenth of eval_return (1)"
    assert cells(command("*").out, SEEDS, KIND) == [["3 (1 unfinished)", kinds]]


@pytest.mark.parametrize("end", [dict(evaluations=[99, "nan"]), dict(score=float("nan"))])
def test_a_diverged_group_is_never_higher(end):
    for seed in range(6):
        make_run(f"ars{seed}", [1, 1, 1], score=1)
        make_run(f"ppo{seed}", **dict(evaluations=[99] * 3, script="ppo", steps=300) | end)
    out = command("*").out
    assert cells(out, SEEDS, SCORE, SPREAD)[1] == ["6 (6 diverged)", "diverged", "n/a"]
    assert "ars is higher" in out


@pytest.mark.parametrize(
    ("error", "state", "words"),
    [
        (ValueError("the weights diverged: take smaller steps"), "diverged", "ars is higher"),
        (ValueError("the environment returned NaN or infinity"), "diverged", "ars is higher"),
        (ValueError("found invalid values:\ntensor([nan])"), "diverged", "ars is higher"),
        (ValueError("give every column in the first row, as NaN"), "failed", "runs that failed"),
        (None, "failed", "runs that failed"),
    ],
)
def test_runs_that_an_error_stopped_never_show_the_better_score(error, state, words):
    for seed in range(6):
        make_run(f"ars{seed}", [1, 1, 1], score=1.3)
        stop(make_run(f"ppo{seed}", [4, 4], script="ppo", steps=300), error)
    out, errors, _ = command("*")
    assert cells(out, SEEDS, SCORE) == [["6", "1.30"], [f"6 (6 {state})", state]]
    assert words in out and f"ppo0 {state}: " in errors


def test_a_run_that_the_student_interrupted_is_estimated():
    stop(make_run("a", [4], steps=300), KeyboardInterrupt())
    assert cells(command("a").out, SEEDS, SCORE) == [["1 (1 unfinished)", "4.00"]]


@pytest.mark.parametrize(
    ("error", "row"),
    [
        (ValueError("the weights diverged"), ["1 (1 diverged)", "diverged"]),
        (OSError(), ["1", "5.00"]),
    ],
)
def test_another_try_makes_up_for_any_error_but_divergence(error, row):
    stop(make_run("a", [4], steps=300, seed=0), error)
    make_run("a-try2", [4, 5, 5], score=5, seed=0)
    assert cells(command("*").out, SEEDS, SCORE) == [row]


def test_a_diverged_seed_counts_as_the_worst():
    for name, returns in dict(a=[1, 1, 2], b=[1, 1, 4], c=[9, "nan", "nan"]).items():
        make_minimal_run(name, returns)
    row = ["3 (1 diverged)", "2.00", "diverged to 4.00"]
    assert cells(command("*").out, SEEDS, SCORE, SPREAD) == [row]


def test_a_grid_over_steps_or_goals_has_a_group_each():
    for seed in range(2):
        make_run(f"a{seed}", [1], score=1, seed=seed)
        make_run(f"b{seed}", [1, 2], score=2, seed=seed)
        make_run(f"c{seed}", [1], score=3, seed=seed, goal=1)
    out, errors, _ = command("a*", "b*")
    assert cells(out, 1, SEEDS, STEPS) == [
        ["ars steps=100", "2", "100"],
        ["ars steps=200", "2", "200"],
    ]
    assert not errors
    assert cells(command("a*", "c*").out, 1, SEEDS) == [["ars goal=inf", "2"], ["ars goal=1", "2"]]


@pytest.mark.parametrize(
    ("smooth", "reached"),
    [(1, "100 (1 of 1)"), (2, "400 (1 of 1)"), (100, "not reached (0 of 1)")],
)
def test_only_a_full_window_passes_the_threshold(smooth, reached):
    make_run("a", [3, 0, 1, 3])
    assert cells(command("a", "--threshold", 2, "--smooth", smooth).out, REACHED) == [[reached]]


def test_the_threshold_names_its_column():
    make_minimal_run("a", [-9, -9, 5])
    make_run("b", [1, 1, 1])
    out = command("*", "--y", "kl,train_return", "--threshold", "-1").out
    assert "| Steps to -1 (kl) |" in out
    assert cells(out, REACHED) == [["not logged"], ["100 (1 of 1)"]]
    out = command("*", "--threshold", "1").out
    assert cells(out, REACHED) == [["100 (1 of 1)"], ["300 (1 of 1, by train_return)"]]


@pytest.mark.parametrize(
    ("typed", "markdown"),
    [
        ("*y*", r"\*y\*"),
        ("<b>", r"\<b\>"),
        ("__x__ step_size", r"\_\_x\_\_ step_size"),
        ("a|b $5_$6 x: Infinity", r"a\|b \$5\_\$6 x: Infinity"),
        (r"`c` \n &lt; ~s~ [a](b) [1]", r"\`c\` \\n \&lt; \~s\~ [a]\(b) [1]"),
    ],
)
def test_a_setting_is_no_markup_in_the_table_or_the_verdict(typed, markdown):
    make_run("a", [1], mood=typed, file="_my_dqn")
    make_run("b", [1], mood="calm", file="_my_dqn")
    assert command("*").out.count(rf"\_my_dqn.py mood={markdown} ") == 2


def test_a_tasks_keywords_are_no_markup():
    make_run("a", [1], env_kwargs=json.dumps({"note": "é|*"}))
    assert cells(command("a").out, 0) == [[r'Toy-v0 {"note": "é\|\*"}']]


@pytest.mark.parametrize("seeds", [6, 20])
def test_the_interval_covers_the_true_median(seeds):
    samples, median = np.random.default_rng(0).exponential(size=(4000, seeds)), np.log(2)
    ranks = np.int64(tables.median_interval(list(range(seeds))))  # it depends on order alone
    low, high = np.sort(samples)[:, ranks].T
    assert tables.median_interval(list(samples[0])) == (low[0], high[0])
    assert 0.95 <= np.mean((low <= median) & (median <= high)) < 0.98


def test_too_few_seeds_get_a_range_that_is_called_one():
    for seed in range(9):
        make_run(f"many{seed}", [0, 0, seed])
    for seed in range(5):
        make_run(f"few{seed}", [0, 0, seed], noise=0.2)
    for pattern, heading, spreads in [
        ("many*", "95% interval", ["1.00 to 7.00"]),
        ("few*", "Range", ["0.00 to 4.00"]),
        ("*", "95% interval or range", ["0.00 to 4.00 (range)", "1.00 to 7.00"]),
    ]:
        out = command(pattern).out
        assert f"| {heading} |" in out and cells(out, SPREAD) == [[x] for x in spreads]


def test_without_scipy_the_range_stands_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    for seed in range(18):
        make_run(f"run{seed:02}", [seed], noise=seed // 9)
    out = command("*").out
    assert "| Range |" in out and "0.00 to 8.00" in out and out.count("pip install scipy") == 2


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        ([9, 9, 9], [1, 1, 1], "too few seeds"),
        ([1, 2, 3, 4], [5, 6, 7, 8], r"ppo is higher .*p = 0\.029"),  # 2 of the 70 ways to deal
        ([9, 9, 9, 9], [1, 1, 1, 1], r"ars is higher .*p = 0\.029"),
        ([1, 2, 3, 5], [4, 6, 7, 8], r"do not tell .*p = 0\.057"),
        ([9] * 9 + [-900], [1] * 10, r"do not tell .*p = 1\)"),  # ranks and means disagree
        ([3] * 4, [3 - 1e-15] * 4, r"do not tell .*p = 1\)"),  # rounding is no gap
        ([9, 9, 9, 9], [9, 9, 9, 9], r"do not tell .*p = 1\)"),
    ],
)
def test_whether_the_seeds_tell_two_groups_apart(a, b, words):
    for script, scores in {"ars": a, "ppo": b}.items():
        for seed, score in enumerate(scores):
            make_run(f"{script}{seed}", [0], score, script=script)
    assert re.search(words, command("*").out.splitlines()[-1])


@pytest.mark.parametrize("misses", [[200] * 6, [9, 480, 490, 495, 498, 499]])
@pytest.mark.parametrize("sign", [1, -1])
def test_twenty_of_twenty_at_the_limit_are_told_from_fourteen(misses, sign):
    perfect, flawed = sign * np.full(20, 500), sign * np.array([500] * 14 + misses)
    higher, p = difference(perfect, flawed)
    assert higher == (sign > 0) and p == pytest.approx(0.0202, abs=0.005)  # Fisher's
    assert difference(flawed[::-1], perfect) == (not higher, p)


@pytest.mark.parametrize("sizes", [(6, 6), (4, 9)])
def test_equal_groups_whose_scores_tie_are_told_apart_at_most_one_time_in_twenty(sizes):
    """Every outcome of seeds that score 500 or 100, weighted by its chance."""
    chances, told_apart = np.linspace(0.05, 0.95, 19), 0
    for wins in product(*(range(size + 1) for size in sizes)):
        a, b = ([500] * k + [100] * (size - k) for k, size in zip(wins, sizes))
        if difference(a, b)[1] < 0.05:
            told_apart += binom.pmf(wins[0], sizes[0], chances) * binom.pmf(
                wins[1], sizes[1], chances
            )
    assert 0 < np.max(told_apart) <= 0.05


def simulated(rng, script, seeds, noise, evaluations, true_score=0):
    """Runs with this many evaluations in their logs and no score.json, or else with a score."""
    for seed in range(seeds):
        rows = evaluations or 1
        log = {"steps": np.arange(1, rows + 1) * 1000 / rows}
        log["eval_return"] = rng.normal(true_score, noise, rows)
        score = None if evaluations else rng.normal(true_score, noise)
        config = {"script": script, "env": "Toy-v0", "steps": 1000, "seed": seed}
        yield Run(Path(f"{script}{seed}"), config, log, score)


def verdicts(trials, ours, theirs):
    rng = np.random.default_rng(0)
    for _ in range(trials):
        runs = [*simulated(rng, "ars", *ours), *simulated(rng, "ppo", *theirs)]
        yield verdict(group(runs, [])["Toy-v0"])


@pytest.mark.parametrize(
    ("ours", "theirs"),  # seeds, noise, evaluations
    [
        ((4, 1, 0), (4, 0, 0)),  # a rank test alone errs one time in eight here
        ((4, 10, 0), (12, 1, 0)),
        ((6, 1, 5), (6, 1, 200)),
    ],
)
def test_groups_of_equal_true_score_are_seldom_told_apart(ours, theirs):
    said = list(verdicts(400, ours, theirs))
    assert all("p = " in words for words in said)
    # 5%, and three standard errors of 400 trials, since there are three cases.
    assert np.mean(["is higher" in words for words in said]) <= 0.083


def test_a_real_gap_is_mostly_found_and_never_reversed():
    said = list(verdicts(100, (6, 1, 0, 3), (6, 1, 0, 0)))
    assert sum("ars is higher" in words for words in said) >= 90
    assert not any("ppo is higher" in words for words in said)
