"""What the doctor's tiny tasks share: their spaces, and a watch on how they are used."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete

SAME_SEED = 1000  # episodes; evolution may rightly play a whole generation from one seed
IDLE_RESETS = 20  # in a row, with no step between


@dataclass
class Misuse(BaseException):
    """The agent broke a rule. No `except Exception` can swallow this."""

    cause: str  # in report.CAUSES
    seen: str


@dataclass
class Record:
    """What happened in training."""

    after_step: Callable[[int], None] = lambda steps: None
    plays: list[tuple[int, float]] = field(default_factory=list)  # each step's state and merit
    episodes: int = 0
    seed: int | None = None
    same_seed: int = 0  # resets in a row that were given that seed
    notes: dict[str, str] = field(default_factory=dict)  # by name in report.NOTES, what was seen

    def changes_of_mind(self) -> list[bool]:
        """For each state that came twice running, whether it got two different actions."""
        return [a[1] != b[1] for a, b in pairwise(self.plays) if a[0] == b[0]]

    def __deepcopy__(self, memo: dict) -> "Record":
        return self  # so that copies of an environment are watched too


class Task(gym.Env):
    """A walk through a few states, each with a better and a worse way to act.

    An action is read as a lean: -1 or 1 for Discrete actions, and anything between for a Box.
    Its merit is the lean towards the state's own side, and the sides alternate.
    An observation is the state, one-hot, and then a purse, which most tasks leave empty.
    Every episode passes every choice, so that a return alone can rank two policies.
    """

    states: int  # how many there are
    choices: int  # the states from 0 up to this one are those where the action matters
    box = [(-1.0, 1.0)]  # the low and high of each number of a Box action
    pace = 0  # the steps that the agent has needed for earlier tasks
    idle_resets: int | None = None  # counted from the first step on

    def __init__(self, actions: str = "discrete", tabular: bool = False, side: int = 1) -> None:
        self.discrete, self.tabular = actions == "discrete", tabular
        self.ends = [(0.0, 1.0)] if self.discrete else self.box
        lows, highs = np.array(self.ends, np.float32).T
        self.action_space = Discrete(2) if self.discrete else Box(lows, highs)
        self.observation_space = (
            Discrete(3 * self.states) if tabular else Box(-1, 1, (self.states + 1,))
        )
        self.side, self.record, self.over = side, Record(), True
        self.spec = EnvSpec(f"{type(self).__name__}-v0", max_episode_steps=20)

    def draw_route(self) -> list[int]:
        """The states of an episode, and last the one that is shown when it ends."""
        return list(range(self.states))

    def pay(self, state: int, merit: float) -> float:
        """The reward. It may also fill the purse, or end the episode."""
        return merit - self.strain(merit) if state < self.choices else 0.0

    def strain(self, merit: float) -> float:
        """A cost that keeps the best Box action off the bounds, where a tanh has no gradient."""
        return 0.0 if self.discrete else 0.6 * merit**2

    def stretch(self, length: int) -> bool:
        """Make an episode about this long, and say so, if playing several in a row will not do."""
        return False

    def timed_out(self) -> bool:
        """Whether the episode that has just ended was truncated, and not terminated."""
        return False

    def observe(self, state: int, purse: float = 0.0) -> Any:
        if self.tabular:
            return 3 * state + round(purse) + 1
        obs = np.zeros(self.states + 1, np.float32)
        obs[state], obs[-1] = 1, purse
        return obs

    def merits(self, state: int, action: Any) -> list[float]:
        """A merit for each number of an action, which must be in the space."""
        array = np.asarray(action.detach() if hasattr(action, "detach") else action)
        numbers, side = array.ravel().tolist(), self.side * (-1) ** state
        if array.dtype.kind not in ("iub" if self.discrete else "f") or array.size != len(
            self.ends
        ):
            raise TypeError(f"{action!r} is not an action of {self.action_space}")
        leans = [2 * (x - low) / (high - low) - 1 for x, (low, high) in zip(numbers, self.ends)]
        if any(map(math.isnan, leans)):
            raise Misuse("nan", f"It played the action {array}.")
        if max(map(abs, leans)) > 1.001:
            self.record.notes.setdefault("outside", f"It played {array} in {self.action_space}.")
        return [side * min(max(lean, -1), 1) for lean in leans]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        record = self.record
        record.same_seed = 0 if seed is None else record.same_seed * (seed == record.seed) + 1
        record.seed, record.episodes = seed, record.episodes + 1
        if record.same_seed >= SAME_SEED:
            raise Misuse("seed", f"It began {SAME_SEED} episodes in a row from the seed {seed}.")
        if self.idle_resets is not None:
            self.idle_resets += 1
            if self.idle_resets > IDLE_RESETS:
                raise Misuse("done", f"It reset {IDLE_RESETS} times, with no step between.")
        self.begin()
        return self.observe(self.route[0]), {}

    def begin(self) -> None:
        self.route, self.t, self.purse, self.over = self.draw_route(), 0, 0.0, False

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        record, self.idle_resets = self.record, 0
        if self.over and record.episodes and self.timed_out():
            record.notes["truncated"] = "It plays on after an episode is truncated."
            record.episodes += 1
            self.begin()
        if self.over:
            when = "after an episode had terminated" if record.episodes else "before any reset"
            raise Misuse("reset", f"It called step {when}.")
        state = self.route[self.t]
        merits = self.merits(state, action)
        merit = sum(merits) / len(merits)
        reward = self.pay(state, merit)
        self.t += 1
        self.over = self.over or self.t == len(self.route) - 1
        obs = self.observe(self.route[-1 if self.over else self.t], self.purse)

        record.plays.append((state, merit))
        record.after_step(len(record.plays))
        truncated = self.over and self.timed_out()
        return obs, float(reward), self.over and not truncated, truncated, {}

    def ask(self, policy: Callable) -> np.ndarray:
        """The policy's mean merit at each choice. A random policy is asked more often."""
        states = range(self.choices)

        def answers() -> list[float]:
            if hasattr(policy, "reset"):  # a round is an episode, for a policy with a memory
                policy.reset()
            return [x for state in states for x in self.merits(state, policy(self.observe(state)))]

        rounds = [answers() for _ in range(3)]
        if np.ptp(rounds, axis=0).any():
            rounds += [answers() for _ in range(30)]
        return np.mean(rounds, axis=0)
