# /// script
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "matplotlib", "tyro>=1"]
# ///
"""Hill climbing: try some nearby policies, and move to the best one if it is no worse.

Russell and Norvig, "Artificial Intelligence: A Modern Approach", chapter 4. The policy is θ obs.

    (1)  θ_i = θ + σ ε_i,  ε_i ~ N(0, I)        the neighbours, i = 1 ... n
    (2)  θ ← the best θ_i, if its score is at least that of θ
    (3)  σ ← σ / 2 if the score improved, or else 2σ, within limits
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, flatdim
from numpy import ndarray as Array


@dataclass
class Config:
    env: str = "CartPole-v1"  # Gymnasium id
    seed: int = 0  # decides the whole run
    steps: int = 200_000  # training steps in the environment
    neighbours: int = 4  # n, candidates tried in each iteration
    noise: float = 0.5  # σ, the size of a perturbation at the start
    min_noise: float = 0.1  # σ shrinks no further than this
    max_noise: float = 2.0  # and grows no further than this
    out: str | None = None  # the run folder; by default a fresh one under runs/


def act(space: gym.Space, theta: Array, obs: Array) -> int | Array:
    """The choice with the highest output, or outputs of -1 to 1 stretched over a Box's range."""
    output = theta @ obs
    if isinstance(space, Discrete):
        return int(space.start + output.argmax())
    assert isinstance(space, Box) and space.is_bounded(), f"{space} is not a bounded Box"
    action = space.low + (output.reshape(space.shape) + 1) / 2 * (space.high - space.low)
    return action.clip(space.low, space.high).astype(space.dtype)


def perturb(theta: Array, sigma: float, neighbours: int, rng: np.random.Generator) -> Array:
    """Eq. (1). New arrays, stacked as (neighbours, act, obs); `theta` is left as it is."""
    return theta + sigma * rng.standard_normal((neighbours, *theta.shape))


def climb(theta: Array, score: float, candidates: Array, scores: Array) -> Array:
    """Eq. (2), the next θ. A tie moves too, which lets the search wander across a plateau."""
    return candidates[scores.argmax()] if scores.max() >= score else theta


def next_sigma(sigma: float, improved: bool, config: Config) -> float:
    """Eq. (3), kept within `config.min_noise` and `config.max_noise`."""
    sigma = sigma / 2 if improved else sigma * 2
    return min(max(sigma, config.min_noise), config.max_noise)


def rollout(env: gym.Env, theta: Array, seed: int) -> list[float]:
    """The rewards of one episode."""
    obs, _ = env.reset(seed=seed)
    rewards, terminated, truncated = [], False, False
    while not (terminated or truncated):
        obs, reward, terminated, truncated, _ = env.step(act(env.action_space, theta, obs))
        rewards.append(float(reward))
    return rewards


def train(env: gym.Env, config: Config) -> Iterator[tuple[dict[str, float], Callable]]:
    """After each iteration, yields a row of the log and the policy, as a function of obs."""
    rng = np.random.default_rng(config.seed)
    theta = np.zeros((flatdim(env.action_space), flatdim(env.observation_space)))
    sigma, steps = config.noise, 0
    while steps < config.steps:
        candidates = perturb(theta, sigma, config.neighbours, rng)

        # θ plays again, from the same start as the rest, so one lucky episode cannot protect it.
        seed = int(rng.integers(2**31))
        episodes = [rollout(env, each, seed) for each in [theta, *candidates]]
        returns = np.array([sum(rewards) for rewards in episodes])
        score, scores = returns[0], returns[1:]  # θ's own, and its neighbours'

        theta = climb(theta, score, candidates, scores)
        sigma = next_sigma(sigma, scores.max() > score, config)

        steps += sum(len(rewards) for rewards in episodes)
        row = {"steps": steps, "train_return": returns.mean(), "score": score, "sigma": sigma}
        yield row, partial(act, env.action_space, theta)


# --- utils: begin ---
import csv
import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import tyro
from matplotlib.figure import Figure


def main(script: str) -> None:
    """Read the flags, train, and keep the settings, the log and the curve in a run folder."""
    sys.stdout.reconfigure(errors="replace")  # type: ignore  # a pipe's encoding may have no Greek
    config, start, rows = tyro.cli(Config), time.time(), list[dict[str, float]]()
    settings = {"script": script, "file": Path(sys.argv[0]).stem} | vars(config)
    folder = Path(config.out or f"runs/{script.replace('/', '-')}-{time.time_ns()}")
    if any(folder.glob("*")):
        sys.exit(f"Stopped: {folder} is not empty, and a run is never overwritten")
    workers = getattr(config, "workers", 1)
    sys.path.append(".")  # where --env my_env:Mine-v0 finds my_env.py
    with ExitStack() as stack:  # closes whatever enters it, also after an error
        envs = [stack.enter_context(gym.make(config.env)) for _ in range(workers)]
        for row, _ in train(envs[0], config, *envs[1:]):
            rows.append({"iteration": len(rows) + 1, "seconds": time.time() - start} | row)
            print(*(f"{name} {round(value, 3)!s}" for name, value in rows[-1].items()), sep="  ")
            if len(rows) == 1:  # the first row names the columns
                folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(open(folder / "progress.csv", "x", 1, newline=""))
                (folder / "config.json").write_text(json.dumps(settings, indent=2))
                log = csv.DictWriter(file, rows[0])
                log.writeheader()
            log.writerow(rows[-1])
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="training steps", ylabel="training return", title=config.env)
    axes.plot([row["steps"] for row in rows], [row["train_return"] for row in rows], ".-")
    figure.savefig(folder / "curve.png")
    print(f"Run folder: {folder}")


# --- utils: end ---

if __name__ == "__main__":
    main("minimal/hill_climbing")
