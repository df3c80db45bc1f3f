"""Trains a whole file on the doctor's tasks, each of which needs one more ability."""

import traceback
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from examination import report
from examination.loading import their_line
from examination.promises import MADE_BY, PROMISES, try_check
from examination.rungs import Conduct, Ending, Explore, Leak, Reach
from examination.subject import BUDGETS, OVERRUN, Broken, Subject, config_of, seeded
from examination.tasks import Misuse, Task
from marking.judging import holds
from marking.trials import Trial

CLEAR = 0.1  # a merit above this is a real preference
TRIES = 5  # of the better action at each choice, which show exploration
LURES = (Ending, Leak)  # where a faulty file is right at first, and needs time to go wrong
CONDUCT = f"it can {report.RUNGS['Conduct'].ability}"

Feed = Callable[[], None]  # called at each step, to show that the file has not hung


def policies(script: Any, task: Task, settings: dict, feed: Feed) -> Iterator[Callable]:
    """Each iteration's policy, on a wrapped environment that was never registered."""
    config = config_of(script, settings)

    def after_step(steps: int) -> None:
        feed()
        if steps > config.steps + OVERRUN:
            got = f"{steps:,} steps and no row, when config.steps was {config.steps:,}"
            holds(False, "train to yield after each iteration", got)

    task.record.after_step = after_step
    with seeded(config.seed):
        try:
            for row, policy in script.train(gym.Wrapper(task), config):
                holds({"steps", "train_return"} <= set(row), "steps and train_return in a row", row)
                holds(task.record.plays, "train to play in the env that it is given", "no step")
                yield policy
                if len(task.record.plays) >= config.steps:  # however the file counts
                    return
        except Misuse as misuse:
            line = their_line(traceback.extract_tb(misuse.__traceback__))
            holds(False, CONDUCT, f"{misuse.seen} At {line}")


def last_policy(script: Any, task: Task, settings: dict, feed: Feed) -> Callable:
    last = None
    for policy in policies(script, task, settings, feed):
        last = policy
    if last is None:
        raise AssertionError("expected: train to yield after each iteration\ngot: nothing")
    # The doctor forgives these in other people's scripts, but every exercise asks for them.
    for name in ["truncated", "outside"]:
        holds(name not in task.record.notes, CONDUCT, task.record.notes.get(name))
    return last


def check_conduct(script: Any, trial: Trial, feed: Feed) -> None:
    """Only this task has time-outs. Little is learned in it, so the warm-up is most of the run."""
    task = Conduct(trial.actions)
    last_policy(script, task, trial.settings | dict(seed=0, steps=400, warmup=390), feed)
    episodes = task.record.episodes
    got = f"It began all {episodes} episodes from the seed {task.record.seed}."
    holds(task.record.same_seed < max(episodes, 2), CONDUCT, got)


def right_choices(
    script: Any, trial: Trial, seed: int, budget: int = 1, feed: Feed = lambda: None
) -> np.ndarray:
    """Train afresh, and say at which of the task's choices the last policy is right."""
    task, settings = trial.task(seed), trial.settings | dict(seed=seed, steps=budget * trial.steps)
    policy = last_policy(script, task, settings, feed)
    try:
        merits = task.ask(policy)
    except Misuse as misuse:
        raise AssertionError(f"expected: {CONDUCT}\ngot: {misuse.seen}") from None
    if trial.rung is Explore:  # trying is enough, since the rewards' offset makes learning slow
        tried = [state for state, merit in task.record.plays if merit > 0]
        return np.bincount(tried, minlength=task.choices) >= TRIES
    # Reach's merits already allow for a margin, and Leak's rewards are too faint to ask for one.
    return merits > (0 if trial.rung in (Reach, Leak) else CLEAR)


def check_ability(script: Any, trial: Trial, feed: Feed, least: int = 1, first: int = 0) -> int:
    """The trial must be passed on one seed, with a budget of `least` or more. Gives that budget.

    The seeds count up from `first`.
    """
    counts, steps = [], []
    for seed, budget in enumerate([max(x, least) for x in BUDGETS], first):
        right = right_choices(script, trial, seed, budget, feed)
        if right.mean() >= (0.5 if trial.rung is Leak else 1):
            return budget
        counts.append(str(right.sum()))
        steps.append(f"{budget * trial.steps:,}")
    rung = report.RUNGS[trial.rung.__name__]
    lines = [
        f"expected: it can {rung.ability}{trial.how}",
        f"got: {' / '.join(counts)} of {len(right)} choices right, in {' / '.join(steps)} steps",
        f"task: {rung.right}",
    ]
    raise AssertionError("\n".join(lines))


def check_training(script: Any, trials: list[Trial], feed: Feed, seed: int = 0) -> None:
    """Stops at the first ability that is missing, since the later ones build on it."""
    slowest = 1
    for trial in trials:
        # A file that was slow to learn will also be slow to go wrong.
        budget = check_ability(script, trial, feed, slowest if trial.rung in LURES else 1, seed)
        slowest = max(slowest, budget)


def check_promises(subject: Subject) -> None:
    for check in MADE_BY.get(subject.name, []):
        if isinstance(broken := try_check(subject, check), Broken):
            ability, causes = PROMISES[broken.promise]
            holds(False, f"it can {ability}", f"{broken.seen}\nlook for: {causes}")
