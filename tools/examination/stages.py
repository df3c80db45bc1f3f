"""The tasks on which a script's promises are checked. Each keeps every step that was played."""

from collections.abc import Callable, Iterator
from itertools import count, cycle
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from examination.loading import Enough
from gymnasium.spaces import Box, Discrete


class Step(NamedTuple):
    state: int
    action: Any  # a Discrete space's index, or a Box's numbers as -1 to 1
    reward: float
    next_state: int
    terminated: bool
    truncated: bool


class Stage(gym.Env):
    """Each episode follows a route of one-hot states, whatever the actions are."""

    size: int  # of an observation
    choices = 2  # in a Discrete space
    # Far from -1 to 1, so that an action that is stored in the environment's units shows.
    lows, highs = [2.0], [6.0]

    def __init__(self, actions: str, seed: int) -> None:
        self.discrete = actions == "discrete"
        box = Box(np.array(self.lows, np.float32), np.array(self.highs, np.float32))
        self.action_space: Any = Discrete(self.choices) if self.discrete else box
        self.action_space.seed(seed)
        self.observation_space = Box(0, 1, (self.size,))
        self.rng = np.random.default_rng([seed, 7])
        self.log: list[Step] = []
        self.after_step: Callable[[], None] = lambda: None

    def draw_route(self) -> tuple[list[int], bool]:
        """An episode's states, with the one that it ends in, and whether that is a time-out."""
        raise NotImplementedError

    def pay(self, state: int, lean: float) -> float:
        """The reward. `lean` is the action, from -1 to 1."""
        return 0.0

    def observe(self, state: int) -> np.ndarray:
        return (np.arange(self.size) == state).astype(np.float32)

    def read(self, action: Any) -> Any:
        if self.discrete:
            return int(action)
        low, high = self.action_space.low, self.action_space.high
        return (2 * (np.asarray(action, float).ravel() - low) / (high - low) - 1).clip(-1, 1)

    def ask(self, policy: Any) -> list:
        """The policy's action in each state."""
        if hasattr(policy, "reset"):
            policy.reset()
        return [self.read(policy(self.observe(state))) for state in range(self.size)]

    def lean(self, action: Any) -> float:
        return 2 * action - 1 if self.discrete else action[0]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self.route, self.times_out = self.draw_route()
        return self.observe(self.route[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        state, *self.route = self.route
        action, over = self.read(action), len(self.route) == 1
        reward = float(self.pay(state, self.lean(action)))
        terminated, truncated = over and not self.times_out, over and self.times_out
        self.log.append(Step(state, action, reward, self.route[0], terminated, truncated))
        self.after_step()
        return self.observe(self.route[0]), reward, terminated, truncated, {}


PRIZE, NOTHING, LOSS, ENDED, CUT, BEFORE, FAR, FARTHEST = range(8)
LEFT, RIGHT, TO_LEFT, TO_RIGHT, EARLY, LATE, FADING = range(8, 15)
BLANK = -1  # its observation is all zeros, as a replay buffer's empty rows are


class Values(Stage):
    """Short episodes whose true values are known. Only LEFT and RIGHT care about the action."""

    size = 15
    rewards = {PRIZE: 2, LOSS: -1, FARTHEST: -1, BLANK: 2, EARLY: 2, LATE: 2}
    routes = [
        ([FARTHEST, FAR, BEFORE, PRIZE, NOTHING], False),
        ([NOTHING, NOTHING], False),
        ([LOSS, NOTHING], False),
        ([ENDED, PRIZE], False),
        ([CUT, PRIZE], True),
    ]

    def __init__(self, actions: str, seed: int) -> None:
        super().__init__(actions, seed)
        self.waiting: list[tuple] = []

    def routes_now(self) -> list[tuple]:
        # More prizes put the mean value far from 0, where a critic that never moves its mean stays.
        return self.routes + [([PRIZE, NOTHING], False)] * 4

    def draw_route(self) -> tuple[list[int], bool]:
        if not self.waiting:  # in rounds, so that every route is met equally often
            routes = self.routes_now()
            self.waiting = [routes[i] for i in self.rng.permutation(len(routes))]
        return self.waiting.pop()

    def pay(self, state: int, lean: float) -> float:
        return {LEFT: -2 * lean, RIGHT: 2 * lean}.get(state, self.rewards.get(state, 0))


class ActionValues(Values):
    """For a Q. The ways to LEFT and RIGHT time out, so that no n-step return can skip the Q."""

    warmup = 0.0  # EARLY is seen only before it, and LATE only after it
    fades = 0.0  # the step at which FADING stops paying

    def routes_now(self) -> list[tuple]:
        passing = EARLY if len(self.log) < 0.7 * self.warmup else LATE
        ends = [BLANK, FADING]
        if passing == EARLY or len(self.log) > self.warmup:
            ends += [passing, passing]
        more = [([TO_LEFT, LEFT], True), ([TO_RIGHT, RIGHT], True)]
        # A second step, so that an n-step return has another action to be paired with.
        more += [([LEFT, NOTHING, NOTHING], False), ([RIGHT, NOTHING, NOTHING], False)] * 2
        return self.routes + more + [([state, NOTHING], False) for state in ends]

    def pay(self, state: int, lean: float) -> float:
        return 2 * (len(self.log) < self.fades) if state == FADING else super().pay(state, lean)


class Loops(Stage):
    """Two states, each of which leads to itself. One pays `reward` a step, and one costs that."""

    size, reward, length = 3, 0.15, 20

    def draw_route(self) -> tuple[list[int], bool]:
        if len(self.log) < self.length:  # endings first, or size_critic would start Q far from 0
            return [2, 2], False
        return [len(self.log) // self.length % 2] * (self.length + 1), True

    def pay(self, state: int, lean: float) -> float:
        return [self.reward, -self.reward, 0][state]


class Doors(Stage):
    """States 0, 1 and 2 pay nothing, and time out in 3, 4 and 5, where nothing is ever played."""

    size = 6

    def draw_route(self) -> tuple[list[int], bool]:
        door = len(self.log) % 3
        return [door, door + 3], True


class Sides(Stage):
    """Four states in any order. Each pays for leaning to its own side."""

    size, length = 4, 10

    def draw_route(self) -> tuple[list[int], bool]:
        return self.rng.integers(self.size, size=self.length + 1).tolist(), False

    def pay(self, state: int, lean: float) -> float:
        return lean * (-1) ** state


class Idle(Sides):
    """Pays nothing. It has more actions, and a Box whose two ranges differ."""

    choices = 4
    lows, highs = [2.0, -30.0], [6.0, 10.0]

    def pay(self, state: int, lean: float) -> float:
        return 0.0


class Bandit(Stage):
    """One state, in which action 1 pays 3 and action 0 costs 3."""

    size = 2

    def draw_route(self) -> tuple[list[int], bool]:
        return [0, 1], False

    def pay(self, state: int, lean: float) -> float:
        return 3 * lean


class Unique(Stage):
    """Random rewards, and no state comes twice. So a gradient shows what each step added to it."""

    size, choices = 256, 3
    lows, highs = Idle.lows, Idle.highs
    bonus = 0.0  # added to an episode's last reward

    def __init__(self, actions: str, seed: int, episodes: list[tuple[int, bool]]) -> None:
        """`episodes` gives each one's length and whether it times out, over and over."""
        super().__init__(actions, seed)
        self.episodes = cycle(episodes)
        self.states: Iterator[int] = count()  # several actors share one

    def draw_route(self) -> tuple[list[int], bool]:
        length, times_out = next(self.episodes)
        route = [next(self.states) for _ in range(length + 1)]
        if route[-1] >= self.size:
            raise Enough
        return route, times_out

    def pay(self, state: int, lean: float) -> float:
        return self.rng.uniform(-1, 1) + self.bonus * (len(self.route) == 1)
