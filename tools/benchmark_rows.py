"""What the benchmark trains: a row for each line of the table in docs/results.md."""

import math
import shlex
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    script: str
    env: str
    seeds: int  # how many, from 100 up
    steps: int  # the budget
    threshold: float  # the score that counts as solved
    goal: float = math.inf  # an evaluation this high ends a run early
    extra: str = ""  # flags beyond the preset
    published: str = ""

    @property
    def flags(self) -> list[str]:
        limits = ["--steps", str(self.steps), f"--goal={self.goal}"]
        return ["--env", self.env, *shlex.split(self.extra), *limits]


K, M = 1000, 1_000_000
CARTPOLE, PENDULUM, ACROBOT = "CartPole-v1", "Pendulum-v1", "Acrobot-v1"
SWIMMER, HOPPER, CHEETAH = "Swimmer-v4", "Hopper-v4", "HalfCheetah-v4"
INVERTED, CAR = "InvertedPendulum-v4", "MountainCarContinuous-v0"
HOVER, TAKEOFF = "Quadcopter-v0", "QuadcopterTakeoff-v0"

ROWS = {
    "hill-cartpole": Row("hill_climbing", CARTPOLE, 20, 100 * K, 475, 500),
    "ars-cartpole": Row("ars", CARTPOLE, 10, 100 * K, 475, 500),
    "ars-swimmer": Row(
        "ars", SWIMMER, 20, 500 * K, 325, 340, published="325 in 100 episodes (paper)"
    ),
    "ppo-cartpole": Row("ppo", CARTPOLE, 10, 50 * K, 475, 500),
}
