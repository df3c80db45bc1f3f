# /// script
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "matplotlib", "tyro>=1"]
# ///
"""Augmented Random Search: shake a linear policy both ways, and step towards the better side.

Mania, Guy and Recht (2018), arXiv:1803.07055. Play θ + νδ and θ - νδ for N Gaussian directions δ,
and keep the b with the highest max(r+, r-). σ_R is the standard deviation of their 2b returns.

    (1)  output = θ (obs - mean) / std          without --normalize, mean is 0 and std is 1
    (2)  θ ← θ + α / (b σ_R) Σ (r+ - r-) δ
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, flatdim
from gymnasium.wrappers.utils import RunningMeanStd
from numpy import ndarray as Array


@dataclass
class Config:
    env: str = "Swimmer-v4"  # Gymnasium id
    seed: int = 0  # decides the whole run
    steps: int = 300_000  # training steps in the environment
    directions: int = 4  # N, directions tried in each iteration
    top: int = 2  # b, directions kept
    step_size: float = 0.2  # α, the step size
    noise: float = 0.5  # ν, the size of a perturbation
    normalize: bool = False  # standardise observations; most tasks gain, but Swimmer does not
    workers: int = 2  # environments that the command line makes, each with a thread
    out: str | None = None  # the run folder; by default a fresh one under runs/


def linear_policy(theta: Array, mean: Array, std: Array) -> Callable[[Array], Array]:
    """Eq. (1), as a function of one observation. `theta` is (act, obs)."""
    return lambda obs: theta @ ((obs - mean) / std)


def ars_step(directions: Array, returns: Array, top: int, step_size: float) -> Array:
    """Eq. (2), the change in θ. `directions` is (N, act, obs); `returns` is (N, 2), +δ first."""
    best = np.argsort(-returns.max(axis=1))[:top]
    if np.ptp(returns[best]) == 0:  # the kept returns all tie, so σ_R is 0
        return np.zeros_like(directions[0])
    total = sum((returns[i, 0] - returns[i, 1]) * directions[i] for i in best)
    return step_size / (len(best) * returns[best].std()) * total


def act(space: gym.Space, policy: Callable[[Array], Array], obs: Array) -> int | Array:
    """The choice with the highest output, or outputs of -1 to 1 stretched over a Box's range."""
    output = policy(obs)
    if isinstance(space, Discrete):
        return int(space.start + output.argmax())
    assert isinstance(space, Box) and space.is_bounded(), f"{space} is not a bounded Box"
    action = space.low + (output.reshape(space.shape) + 1) / 2 * (space.high - space.low)
    return action.clip(space.low, space.high).astype(space.dtype)


def rollout(idle: SimpleQueue[gym.Env], policy: Callable, seed: int) -> tuple[float, list[Array]]:
    """One episode's return and observations, on an environment that no other thread is using."""
    env = idle.get()
    try:
        obs, _ = env.reset(seed=int(seed))
        total, observations, terminated, truncated = 0.0, [], False, False
        while not (terminated or truncated):
            observations.append(np.array(obs, float))
            obs, reward, terminated, truncated, _ = env.step(act(env.action_space, policy, obs))
            total += float(reward)
        return total, observations
    finally:
        idle.put(env)


def train(
    env: gym.Env, config: Config, *more_envs: gym.Env
) -> Iterator[tuple[dict[str, float], Callable]]:
    """Yields a row of the log and the policy after each iteration. Each env gets a thread."""
    rng = np.random.default_rng(config.seed)
    theta = np.zeros((flatdim(env.action_space), flatdim(env.observation_space)))
    stats = RunningMeanStd(epsilon=0, shape=theta.shape[1:])
    mean, std, steps = np.zeros(theta.shape[1]), np.ones(theta.shape[1]), 0
    idle: SimpleQueue[gym.Env] = SimpleQueue()
    for each in [env, *more_envs]:
        idle.put(each)

    while steps < config.steps:
        directions = rng.standard_normal((config.directions, *theta.shape))
        thetas = [theta + sign * config.noise * delta for delta in directions for sign in (+1, -1)]
        policies = [linear_policy(each, mean, std) for each in thetas]
        # Both signs share a start state, so r+ - r- measures the direction and not luck.
        seeds = rng.integers(2**31, size=config.directions).repeat(2)
        with ThreadPoolExecutor(1 + len(more_envs)) as pool:  # plays each policy once
            totals, episodes = zip(*pool.map(partial(rollout, idle), policies, seeds))
        returns, observations = np.reshape(totals, (-1, 2)), np.concatenate(episodes)

        theta = theta + ars_step(directions, returns, config.top, config.step_size)
        if config.normalize:
            stats.update(observations)
            # A number that has never varied has no spread to divide by.
            mean, std = stats.mean, np.where(stats.var > 1e-12, np.sqrt(stats.var), 1)

        steps += len(observations)
        row = {"steps": steps, "train_return": returns.mean(), "spread": returns.std()}
        yield row, partial(act, env.action_space, linear_policy(theta, mean, std))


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
    main("minimal/ars")
