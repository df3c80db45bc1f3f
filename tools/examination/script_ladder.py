"""The examination of an unchanged script. It hands over no policy, so its play is judged."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from examination import old_gym, rungs
from examination.clock import LONG, METER, has_network
from examination.disguise import DEAD_STEPS, Disguise, Survey, Watched, real_env
from examination.ladder import Result
from examination.loading import Enough, Unfit
from examination.script import Script
from examination.tasks import Misuse, Record, Task
from gymnasium.spaces import Discrete

FIRST_LOOK, GROWTH = 400, 1.25  # the step at which play is first judged, and the factor to the next
SURE = 4  # standard errors, since play is judged many times and its steps are not independent
SHARE = 0.28  # of the examination's time, for one run, so that two long ones leave some over
CALL, WATCHED_CALL = 0.004, 0.015  # milliseconds for a call of torch, and for one under the watch
USUAL_CALLS = 2000  # in an update, which the meter counts by itself
LONG_WARM_UP = 20_000  # steps; such a script gets the longer examination, or it would never train
SLOW_TARGET = 22_000  # steps in which the slowest usual target network is copied twice
# The episode's length and the reward's shift. A script that stops too soon gets the next: it may
# count episodes, or think that a high return has solved its task. 150 is below CartPole's 195.
SHAPES = [(0, 0.0), (50, 0.0), (150, 0.0), (150, -2.0)]

# When play is judged, and what counts as better or worse than chance. A merit is from -1 to 1.
LONGEST_GAP = 2000  # steps between two looks, so that a long run stops soon after its verdict
FEWEST_CHOICES = 40  # with fewer, the standard error is itself too rough to trust
LONG_RUN = 10_000  # steps, after which a faint leaning is no longer the luck of its first weights
CLEAR_LEANING, FAINT_LEANING = 0.1, 0.04  # the least merit that counts before that, and after
BACKWARDS = -0.2  # a merit too low for a script that has merely not begun to learn
SETTLED_LOOKS = 6  # wrong ones in a row, since a sound script may start the wrong way, and turn
SETTLED_STEPS = 5000  # and the steps that it gets in which to turn
CHANCE = 0.1  # the two runs' merits together; their starting weights cancel, so the rest is learned

# The steps that an accusation needs. A shorter run gives "could not tell".
STARTED = 100  # a crash before this is the script's own, and not one that a tiny task caused
FEWEST_STEPS = 2000  # for plain evidence: play that is backwards, unmoved or never varied
FEWEST_AT_CHANCE = 5000  # for play at chance, which a slow learner also shows
WARM_UP_MARGIN = 1.5  # times its warm-up, since the first updates change little
FEWEST_UPDATES = 100  # that show that it is training, and not waiting for its own task's reward
ORDER_STEPS = 15_000  # this task's episodes are long, so it gives few updates
ENDING_STEPS = 6000  # in which a missing mask has time to make quitting look good
# As multiples of its pace, which is the steps that it needed to learn the cue.
BACKWARDS_PACES = 3  # before a script that has stopped is judged, with no longer episodes
FAIR_PACES, PATIENT_PACES = 4, 8  # on a later task: for play that is backwards, and at chance
CUT_SHORT = 1 / 3  # of a task's steps; a run that the time limit cut before this proves nothing

# Exploration.
EXPLORE_STEPS, EXPLORE_PACES = 4000, 3  # the larger of these outlasts a greedy start
RARE_CHANGE = 1 / 200  # of the chances to change its mind, which is half of what ε = 0.01 gives
FOUND_IT = 0.9  # a merit at which it already has the better action, and so need not vary
FIRST_CHANCES = 100  # to change its mind; a script that explores at all does so at the start

# Its real task, and the watch on torch.
LUCKY_RETURN = 2  # standard deviations of random play's return, which a mean does not reach by luck
FEWEST_EPISODES = 5  # in that mean
OWN_STEPS = 3 * DEAD_STEPS  # long enough for a missing reset to have shown there too
WATCHED_STEPS = 30_000  # the longest warm-up that is worth waiting for under the watch
WATCH_EVERY = 20  # steps between two questions to the watch, which take time
PAYS_FOR_NOTHING = 0.5  # a mean reward above this makes whatever is tried first look best

OWN_ENDING = "It ends an episode by a rule of its own. End it on `terminated or truncated`."


@dataclass
class Run:
    """One run of the script, from the top."""

    task: Task  # or the first of several, which share a record
    ended: bool = False  # by itself
    error: BaseException | None = None
    updates: int = 0
    warm_up: int = 0  # steps before a network's first update
    looks: list[int] = field(default_factory=list)  # its leaning, each time that it was judged

    @property
    def steps(self) -> int:
        return len(self.task.record.plays)

    def lately(self) -> np.ndarray:
        """The state and merit of each choice in the last third of its play."""
        plays = np.reshape(self.task.record.plays[2 * self.steps // 3 :], (-1, 2))
        return plays[plays[:, 0] < self.task.choices]

    def merit(self) -> float:
        return float(self.lately()[:, 1].mean()) if len(self.lately()) else 0.0

    def leaning(self) -> int:
        """1 if it plays surely better than chance, -1 if surely worse, and otherwise 0."""
        merits = self.lately()[:, 1]
        if len(merits) < FEWEST_CHOICES:
            return 0
        least = CLEAR_LEANING if self.steps < LONG_RUN else FAINT_LEANING
        noise = SURE * merits.std() / len(merits) ** 0.5
        return int(np.sign(merits.mean())) if abs(merits.mean()) > max(noise, least) else 0

    def backwards(self) -> bool:
        return self.leaning() < 0 and self.merit() < BACKWARDS

    def passed(self) -> bool:
        return self.looks[-2:] == [1, 1] or (self.ended and self.leaning() > 0)


class ScriptExamination:
    def __init__(self, script: Script, seed: int, show: Callable) -> None:
        self.script, self.seed, self.show = script, 1000 * seed, show
        self.survey: Any = None
        self.shapes, self.pace = SHAPES.copy(), 0  # the steps that it has needed to learn
        self.notes: dict[str, str] = {}

    def run(self, kind: type[Task], side: int, done: Callable, real: bool = False) -> Run:
        """Until `done(run)`, which is asked from time to time, or until its time is up."""
        run, start, look, stopped = Run(kind(side=side)), METER.seconds, FIRST_LOOK, False
        record, rng = Record(notes=self.notes), np.random.default_rng(self.seed)

        def after_step(steps: int) -> None:
            nonlocal look, stopped
            METER.step()
            METER.sample(steps)
            if has_network() and METER.updates == updates:
                run.warm_up = steps
                METER.allowed = LONG if steps > LONG_WARM_UP else METER.allowed
            stopped |= METER.left() < 0 or METER.seconds > start + SHARE * METER.allowed
            if not stopped and steps >= look:
                look = min(int(GROWTH * steps), steps + LONGEST_GAP)
                run.looks.append(run.leaning())
                stopped = done(run)
            if stopped:  # at every step from now on, since a script may swallow it
                raise Enough
            self.show(run.task, steps, None)

        def make(*args: Any, **keywords: Any) -> Any:
            env = real_env(*args, **keywords)
            if real:
                return Watched(env, record)
            task = kind("discrete" if isinstance(env.action_space, Discrete) else "box", side=side)
            task.record, task.np_random, task.pace = record, rng, self.pace
            if not self.survey:
                Disguise(env, kind(), False, 0, 0)  # refuses strange spaces before any play
                self.survey = Survey(env)
            return Disguise(env, task, self.survey.endless, *self.shapes[0])

        run.task.record, run.task.pace, record.after_step = record, self.pace, after_step
        updates = METER.updates
        try:
            run.error = self.script.run(make, self.seed)
        except Misuse as misuse:
            if misuse.cause == "reset" and self.resets_its_own_task():
                raise Unfit(OWN_ENDING) from None
            raise
        run.ended, run.updates = not stopped, METER.updates - updates
        sys.setprofile(None)  # it may have ended within the meter's sample
        return run

    def start(self) -> BaseException | None:
        """Find the version of gym that it was written for. Gives a crash if none will do."""
        runs = {}
        for version in old_gym.VERSIONS:
            old_gym.version = version
            runs[version] = run = self.run(rungs.Cue, 1, lambda run: True)
            if run.steps and not run.error:
                break
        old_gym.version = max(runs, key=lambda x: (runs[x].steps, not runs[x].error))
        run = runs[old_gym.version]
        if not (run.steps or run.error):
            raise Unfit("It took no step in an environment from gym.make. Does it need a flag?")
        if self.survey and self.survey.endless:  # then its episodes keep their real length
            self.shapes = SHAPES[-2:]
        elif self.survey and self.survey.reward > 0:
            self.shapes = SHAPES[:-1]
        return run.error if run.ended and run.steps < STARTED else None

    def train(self, kind: type[Task], side: int, done: Callable, least: int = 0) -> Run:
        """A run, with longer episodes if the script stops before there is a verdict."""
        while True:
            run = self.run(kind, side, done)
            if not run.ended or (run.passed() and run.steps >= least) or len(self.shapes) == 1:
                return run
            if run.backwards() and run.steps >= max(BACKWARDS_PACES * self.pace, FEWEST_STEPS):
                return run
            self.shapes.pop(0)

    def watch_torch(self, actions: str) -> Result:
        from examination.torch_watch import TorchWatch  # only now, since it imports torch

        watch = TorchWatch(getattr(self.survey.actions, "n", None))

        def show(task: Task, steps: int, budget: None) -> None:
            shown(task, steps, budget)
            calls.append(watch.calls)
            METER.add(WATCHED_CALL * (calls[-1] - calls[-2]))
            watch.check_play(task.record, self.survey.inputs)
            if steps % WATCH_EVERY == 0 and (watch.has_seen_enough() or steps > WATCHED_STEPS):
                raise Enough

        shown, self.show, calls = self.show, show, [0]
        with watch.watching():
            run = self.run(rungs.Cue, 1, lambda run: False)
        self.pace = run.steps if watch.has_seen_enough() else 0  # it learns nothing in a warm-up
        self.show = shown
        # A loop over a batch's rows, at every step, can cost far more than the optimiser does.
        METER.python = CALL * (min(np.diff(calls)[-3:], default=0) - USUAL_CALLS)
        return Result("Torch", actions, watch.verdict(), findings=watch.findings())

    def resets_its_own_task(self) -> bool:
        """It may end an episode by a rule of its own, such as a reward of 20 in Taxi."""
        return not self.run(rungs.Conduct, 1, lambda x: x.steps > OWN_STEPS, real=True).ended

    def learns_its_own_task(self) -> bool:
        """Or might: random play may tell us nothing. A script can lean on its task's quirks."""
        bar = np.mean(self.survey.returns) + LUCKY_RETURN * np.std(self.survey.returns)

        def beats_chance(run: Run) -> bool:
            episodes, rewards = np.reshape(run.task.record.plays, (-1, 2)).T
            returns = np.bincount(episodes.astype(int), rewards)[np.unique(episodes).astype(int)]
            late = returns[2 * len(returns) // 3 : -1]  # the last one is unfinished
            return len(late) >= FEWEST_EPISODES and late.mean() > bar

        if np.ptp(self.survey.returns) == 0 or METER.left() < SHARE * METER.allowed / 2:
            return True
        run = self.run(rungs.Conduct, 1, beats_chance, real=True)
        return beats_chance(run) or (not run.ended and run.steps < WARM_UP_MARGIN * run.warm_up)

    def cue(self, result: Result) -> None:
        """Twice from one seed, with the rewards swapped, so that its starting weights cancel."""

        def done(run: Run) -> bool:
            settled = run.looks[-SETTLED_LOOKS:] == [-1] * SETTLED_LOOKS
            return run.passed() or (settled and run.steps > SETTLED_STEPS and run.backwards())

        runs = result.attempts = [self.train(rungs.Cue, side, done) for side in (1, -1)]
        for i, side in enumerate((1, -1)):  # its starting weights alone may have been backwards
            if runs[i].backwards() and not (runs[i].ended or runs[1 - i].backwards()):
                runs[i] = self.train(rungs.Cue, side, Run.passed)
        for i, side in enumerate((1, -1)):  # or right
            other = runs[1 - i]
            if runs[i].passed() and not other.passed() and runs[i].steps < other.steps:
                runs[i] = self.run(rungs.Cue, side, lambda x, n=other.steps: x.steps >= n)
        self.pace = max(self.pace, *(run.steps for run in runs))
        plays = [np.reshape(run.task.record.plays, (-1, 2))[:, 1] for run in runs]
        both = min(map(len, plays))
        unmoved = np.array_equal(plays[0][:both], -plays[1][:both])
        # Play at chance proves nothing in a warm-up, unless that is all the script ever does.
        trained = min(
            run.steps - (0 if run.ended else WARM_UP_MARGIN * run.warm_up) for run in runs
        )
        if all(run.passed() for run in runs):
            result.verdict = "yes"
        elif all(run.backwards() for run in runs):
            result.verdict, result.backwards = "no", True
        elif trained >= FEWEST_STEPS and unmoved:
            seen = f"With every reward reversed, it played the same {both:,} actions."
            if self.learns_its_own_task():
                self.notes["reward"] = seen
            else:
                result.verdict = "no"
                result.findings = [("reward", f"{seen} It did not learn its real task either.", "")]
                if result.actions == "box" and (abs(runs[0].lately()[:, 1]) == 1).all():
                    result.findings.insert(0, ("limit", "Its actions stayed at a limit.", ""))
        elif trained >= FEWEST_AT_CHANCE and sum(run.merit() for run in runs) < CHANCE:
            result.verdict = result.verdict if self.learns_its_own_task() else "no"
            varies = any(runs[0].task.record.changes_of_mind()[:FIRST_CHANCES])
            result.causes = (
                f"{'' if varies else 'explore'} term stale shift order shuffle broadcast"
            )

    def explore(self, result: Result) -> None:
        def tries_both(run: Run) -> bool:
            changes = run.task.record.changes_of_mind()
            return sum(changes) > RARE_CHANGE * len(changes) or run.merit() > FOUND_IT

        for side in (1, -1):
            enough = max(EXPLORE_PACES * self.pace, EXPLORE_STEPS)
            run = self.run(rungs.Explore, side, lambda x, n=enough: tries_both(x) or x.steps > n)
            result.attempts.append(run)
            if tries_both(run):
                result.verdict = "yes"
                return
        if min(run.steps for run in result.attempts) >= FEWEST_STEPS:
            result.verdict = "no"

    def later_rung(self, result: Result, kinds: list[type[Task]], fewest: int) -> None:
        """It learned the cue in `pace` steps, so it is judged after several times as many."""

        def done(run: Run) -> bool:
            fair = fewest if run.task.side == 1 else fewest // 2
            if run.passed():
                return run.steps >= max(self.pace, 2 * getattr(run.task, "ramp", 0))
            paces = FAIR_PACES if run.backwards() else PATIENT_PACES
            return run.steps >= max(fair, paces * self.pace)

        for side, kind in zip((1, -1), kinds):
            self.seed += 1
            result.attempts.append(run := self.train(kind, side, done))
            if run.passed() or run.leaning() > 0:
                result.verdict = "yes"
                self.pace = max(self.pace, run.steps if kind is rungs.Order else 0)
                return
            whole = run.ended and not run.error  # it gets no more than this from its own settings
            if run.steps < FAIR_PACES * self.pace or (run.steps < CUT_SHORT * fewest and not whole):
                return
        result.backwards = any(run.backwards() for run in result.attempts)
        # Chance alone may mean that it waits for its own task's reward before it trains.
        tried = all(
            x.updates >= FEWEST_UPDATES and x.steps >= PATIENT_PACES * self.pace
            for x in result.attempts
        )
        if result.backwards or tried or not self.learns_its_own_task():
            result.verdict = "no"

    def ending(self, result: Result) -> None:
        """A sick agent is right at first, and needs time to go wrong."""
        enough = max(FAIR_PACES * self.pace, ENDING_STEPS)
        for side in (1, -1, 1):
            self.seed += 1
            run = self.train(rungs.Ending, side, lambda x: x.steps >= enough, enough // 2)
            result.attempts.append(run)
            if not run.backwards():
                result.verdict = "yes" if run.leaning() > 0 else result.verdict
                return
        result.verdict, result.backwards = "no", True

    def results(self) -> Iterator[Result]:
        """A result for each rung. After one that is not passed, the rest would mean nothing."""
        actions = "discrete" if isinstance(self.survey.actions, Discrete) else "box"
        plan: dict[str, Callable] = {"Cue": self.cue}
        if actions == "discrete" and self.survey.reward > PAYS_FOR_NOTHING:
            plan["Explore"] = self.explore
        plan["Order"] = lambda x: self.later_rung(x, [rungs.Order] * 2, ORDER_STEPS)
        plan["Delay"] = lambda x: self.later_rung(x, [rungs.Delay, rungs.RisingDelay], SLOW_TARGET)
        # A table's last state is never updated, so it is worth 0 with no mask.
        if has_network() and self.survey.inputs and not self.survey.endless:
            plan["Ending"] = self.ending

        stopped = False
        if "torch" in sys.modules:
            yield (result := self.watch_torch(actions))
            stopped = result.verdict == "no"
        for name, judge in plan.items():
            result = Result(name, actions, "not tried" if stopped else "could not tell")
            if not stopped:
                judge(result)
                stopped = result.verdict == "no" or (result.verdict != "yes" and name == "Cue")
            yield result
