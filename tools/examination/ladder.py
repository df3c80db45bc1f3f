"""The examination of an agent: how long it trains on each rung, and what its play proves."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from examination import rungs
from examination.agent import Agent
from examination.clock import METER
from examination.loading import Enough, Unfit
from examination.tasks import SAME_SEED, Task

FEWEST, MOST, GROWTH = 500, 120_000, 3  # steps in an attempt, and the factor between two
FAIR = 13_000  # steps before a mere failure counts, at the least
CLEAR = 0.1  # a merit above this is a real preference
# These are the meter's seconds, so a busy machine does not change a verdict.
WATCH = 5  # for watching torch, if its optimisers are slow to step
SETTLE = 3  # for training on, after a lure has had the least time to work


@dataclass
class Rule:
    """How one rung is judged."""

    task: type[Task]
    groups: list[slice]  # of its choices; a bug may spoil one group and spare another
    failing: float  # a share of right choices that is low enough to accuse
    patience: float = 10  # before accusing, try any longer attempt that takes under these seconds
    backwards: int = 0  # attempts with every choice wrong that are proof enough
    lure: bool = False  # a sick agent is right at first, and needs time to go wrong
    fair: int = FAIR  # steps before a mere failure counts, if there is time for them


ALL = [slice(None)]
CUE = Rule(rungs.Cue, ALL, 0.65, patience=25, backwards=2)
EXPLORE = Rule(rungs.Explore, ALL, 0.8)
PAIRING = Rule(rungs.Pairing, [slice(6), slice(6, 10)], 0.67, backwards=2)
# A target network may wait 10,000 steps for its first copy, and only then can learning begin.
DELAY = Rule(rungs.Delay, ALL, 0.35, patience=25, fair=3 * FAIR)
ENDING = Rule(rungs.Ending, ALL, 0.25, backwards=3, lure=True)
LEAK = Rule(rungs.Leak, ALL, 0.1, backwards=3, lure=True)
REACH = Rule(rungs.Reach, [slice(i, i + 1) for i in range(4)], 0.0)


@dataclass
class Attempt:
    """One training run, from scratch."""

    task: Task
    merits: np.ndarray  # of the trained policy, at each choice
    seconds: float

    @property
    def steps(self) -> int:
        return len(self.task.record.plays)

    def played(self) -> list[np.ndarray]:
        """For each choice, the merits of the actions that were tried in training."""
        states, merits = np.transpose(self.task.record.plays)
        return [merits[states == state] for state in range(self.task.choices)]

    def explored(self) -> bool:
        return all((x > 0).sum() >= max(3, len(x) / 50) for x in self.played())

    def passed(self) -> bool:
        if isinstance(self.task, rungs.Leak):  # its own rewards are too faint to insist on
            return (self.merits > 0).mean() >= 0.5
        if isinstance(self.task, rungs.Reach):  # its merits already allow for a margin
            return bool((self.merits > 0).all())
        explored = isinstance(self.task, rungs.Explore) and self.explored()
        return explored or bool((self.merits > CLEAR).all())

    def backwards(self) -> bool:
        return bool((self.merits < -CLEAR).all())

    def improving(self, group: slice) -> bool:
        """Whether its play in training was still getting better at the end."""
        choices = self.played() if isinstance(self.task, rungs.Reach) else self.played()[group]
        thirds = [[x.mean() for x in np.array_split(c, 3)] for c in choices if len(c) >= 3]
        first, second, third = np.mean(thirds or [[0, 0, 0]], axis=0)
        return third > max(first, second, 0) + 0.03


@dataclass
class Result:
    """One line of the examination."""

    name: str  # a task's, a promise's, or "Torch"
    actions: str
    verdict: str  # "yes", "no", "note", "in part", "could not tell" or "not tried"
    attempts: list = field(default_factory=list)  # each an Attempt, or a script's Run
    findings: list[tuple[str, str, str]] = field(default_factory=list)  # cause, evidence, line
    backwards: bool = False
    causes: str = ""  # in place of its rung's
    broken: str = ""  # what was seen, if it is a promise that was not kept


class Examination:
    def __init__(self, agent: Agent, seed: int, show: Callable) -> None:
        """`show(task, steps, budget)` is called at each step."""
        self.agent, self.seed, self.show = agent, 1000 * seed, show
        self.tabular = False
        self.fewest = self.pace = FEWEST  # the steps that it accepts, and that it has needed
        self.step_time = 0.0
        self.refusals: dict[str, Exception] = {}
        self.notes: dict[str, str] = {}

    def attempt(
        self, kind: type[Task], actions: str, steps: int, done: Callable = lambda task: False
    ) -> Attempt:
        # The sides swap between attempts, so that a network's starting weights cannot fit twice.
        self.seed += 1
        task, start = kind(actions, self.tabular, side=(-1) ** self.seed), METER.seconds

        def after_step(taken: int) -> None:
            self.show(task, taken, steps)
            METER.step()
            if taken % 20:
                return
            if taken > 10 * steps and METER.seconds > start + 60:
                raise Unfit(f"It was asked for {steps} steps, and had not stopped after {taken}.")
            if METER.left() < 0 or done(task):
                raise Enough

        task.record.after_step, task.record.notes = after_step, self.notes
        merits = task.ask(self.agent(task, steps, self.seed))
        return Attempt(task, merits, METER.seconds - start)

    def takes(self, actions: str) -> bool:
        """Whether a short run with these actions ends without an error."""
        try:
            record = self.attempt(rungs.Conduct, actions, self.fewest).task.record
            if record.same_seed >= record.episodes - 1 > 0:  # see whether it ever changes
                self.attempt(rungs.Conduct, actions, max(self.fewest, 5 * SAME_SEED))
        except Exception as error:
            self.refusals.setdefault(actions, error)
            return False
        return True

    def find_actions(self, offered: list[str]) -> list[str]:
        """Those that it takes. It may need more steps to start, or a state's number for a table."""
        for self.fewest in [FEWEST, 9 * FEWEST, 81 * FEWEST]:
            self.pace, self.tabular = self.fewest, False
            if taken := [actions for actions in offered if self.takes(actions)]:
                return taken
            self.tabular = True
            if "discrete" in offered and self.takes("discrete"):
                return ["discrete"]
        return []

    def watch_torch(self, actions: str) -> Result:
        from examination.torch_watch import TorchWatch  # only now, since it imports torch

        watch, start = TorchWatch(2 if actions == "discrete" else None), METER.seconds

        def done(task: Task) -> bool:
            watch.check_play(task.record, task.states + 1)
            return watch.has_seen_enough() or METER.seconds > start + WATCH

        with suppress(Enough), watch.watching():
            self.attempt(rungs.Cue, actions, 81 * FEWEST, done)
        return Result("Torch", actions, watch.verdict(), findings=watch.findings())

    def lure_steps(self) -> int:
        return max(self.pace, min(3 * self.pace, int(SETTLE / self.step_time)))

    def climb(self, rule: Rule, actions: str) -> Result:
        """Train afresh, for longer each time, until it passes or the evidence is in."""
        result = Result(rule.task.__name__, actions, "could not tell")
        steps = self.lure_steps() if rule.lure else self.fewest if rule is EXPLORE else self.pace
        attempts, retried = result.attempts, False
        while True:
            attempts.append(last := self.attempt(rule.task, actions, steps))
            if last.passed():
                if not rule.lure and rule not in (EXPLORE, REACH):
                    self.pace, self.step_time = last.steps, last.seconds / last.steps + 1e-9
                result.verdict = "yes"
                return result
            if rule.backwards and last.backwards():
                if sum(attempt.backwards() for attempt in attempts) < rule.backwards:
                    continue  # more steps would add nothing: see whether it happens again
                result.verdict, result.backwards = "no", True
                return result
            cost = GROWTH * last.seconds
            out_of_time = cost > METER.left()
            fair = len(attempts) >= 3 and last.steps >= (FAIR if out_of_time else rule.fair)
            if fair and (steps >= MOST or cost > rule.patience):
                if convicts(rule, attempts[-3:]):
                    result.verdict = "no"
                elif not retried and last.seconds < rule.patience:
                    retried = True  # an untrained policy can be right by luck
                    continue
                return result
            if out_of_time or steps > MOST > 9 * last.steps:
                return result
            steps *= GROWTH if steps < MOST else 1

    def time_out(self, actions: str) -> Result:
        attempt = self.attempt(rungs.TimeOut, actions, self.lure_steps())
        share = (attempt.merits > 0).mean()
        verdict = "yes" if share > 0.5 else "note" if share == 0 else "in part"
        if verdict == "note":
            self.notes["time-out"] = "It treats a time-out as an ending."
        return Result("TimeOut", actions, verdict, [attempt])

    def results(self, taken: list[str]) -> Iterator[Result]:
        """A result for each rung. After one that is not passed, the rest would mean nothing."""
        main, stopped = taken[0], False
        plan = [(rule, main) for rule in [CUE, EXPLORE, PAIRING, DELAY, ENDING, LEAK]]
        if main == "box":
            plan.remove((EXPLORE, main))
        elif "box" in taken:  # credit is given in the same way for both kinds of action
            plan.append((CUE, "box"))
        if "box" in taken:
            plan.append((REACH, "box"))

        for actions in taken if "torch" in sys.modules else []:
            if not stopped:
                yield (result := self.watch_torch(actions))
                stopped = result.verdict == "no"
        for rule, actions in [*plan, (None, main)]:
            name = rule.task.__name__ if rule else "TimeOut"
            result = Result(name, actions, "not tried" if stopped else "could not tell")
            if not stopped:
                with suppress(Enough):  # out of time
                    result = self.climb(rule, actions) if rule else self.time_out(actions)
                stopped = result.verdict != "yes"
            yield result


def convicts(rule: Rule, attempts: list[Attempt]) -> bool:
    """Whether one group of choices stayed wrong in these attempts, with no sign of improving."""
    for group in rule.groups:
        shares = [(np.sign(attempt.merits[group]).mean() + 1) / 2 for attempt in attempts]
        stuck = np.mean(shares) <= rule.failing and shares[-1] <= rule.failing + 0.15
        if rule is REACH:  # an unscaled policy stops at a wall, where a slow one still creeps on
            stuck &= np.ptp([attempt.merits[group] for attempt in attempts[-2:]]) < 0.05
        if stuck and not attempts[-1].improving(group):
            return True
    return False
