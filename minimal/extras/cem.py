# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "matplotlib", "tyro>=1"]
# ///
"""The cross-entropy method: draw policies from a Gaussian, and refit it to the best of them.

Szita and Lőrincz (2006), "Learning Tetris using the noisy cross-entropy method". The policy is the
matrix product θ obs, and its score is its mean return. The lesson is docs/cem.md.

    (1)  θ_i = θ + σ ε_i,  ε_i ~ N(0, I)        the population, i = 1 ... n; a σ for each weight
    (2)  the elite are the e of them with the highest scores
    (3)  θ ← the elite's mean,  σ² ← the elite's variance + z²

    python minimal/extras/cem.py
    python minimal/extras/cem.py --env Swimmer-v4 --steps 800000 --population 24 --noise 2
        --extra-noise 0.7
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
    population: int = 20  # n, candidates tried in each iteration
    elites: int = 4  # e, the best candidates, to which the Gaussian is fitted
    noise: float = 1.0  # σ, the size of a perturbation at the start
    extra_noise: float = 0.1  # z, which stops σ from shrinking to 0 before θ is good
    repeats: int = 1  # episodes that make a score
    out: str | None = None  # the run folder; by default a fresh one under runs/

    def __post_init__(self) -> None:
        for name in ["steps", "elites", "noise", "repeats"]:
            assert getattr(self, name) > 0, f"{name} must be above 0"
        assert self.elites < self.population, "elites must be below population, or none is dropped"


def act(space: gym.Space, theta: Array, obs: Array) -> int | Array:
    """The choice with the highest output, or outputs of -1 to 1 stretched over a Box's range."""
    assert np.ndim(obs) == 1, "give the policy one observation at a time, as a vector"
    output = theta @ obs
    assert np.isfinite(output).all(), "an output is NaN or infinite: look at obs, and then at θ"
    if isinstance(space, Discrete):
        return int(space.start + output.argmax())
    advice = "is not a bounded Box: remove ClipAction, or see docs/homework.md"
    assert isinstance(space, Box) and space.is_bounded(), f"{space} {advice}"
    action = space.low + (output.reshape(space.shape) + 1) / 2 * (space.high - space.low)
    action = action.round() if np.issubdtype(space.dtype, np.integer) else action
    return action.clip(space.low, space.high).astype(space.dtype)


def perturb(theta: Array, sigma: Array, population: int, rng: np.random.Generator) -> Array:
    """Eq. (1). New arrays, stacked as (population, act, obs); `theta` is left as it is."""
    return theta + sigma * rng.standard_normal((population, *theta.shape))


def select(candidates: Array, scores: Array, elites: int) -> Array:
    """Eq. (2), stacked as (elites, act, obs). There are exactly that many, also if scores tie."""
    return candidates[np.argsort(-scores)[:elites]]


def refit(elite: Array, extra_noise: float) -> tuple[Array, Array]:
    """Eq. (3), the next θ and σ, each (act, obs). The variance divides by e, as numpy's does."""
    return elite.mean(axis=0), np.sqrt(elite.var(axis=0) + extra_noise**2)


def check(env: gym.Env, obs: np.ndarray, reward: object = 0) -> None:
    """Stop at what would otherwise go wrong in silence."""
    space, shape = env.observation_space, np.shape(obs)
    assert shape == (flatdim(space),), f"{space} gave {shape}: pass one env, in FlattenObservation"
    assert np.array(reward).ndim == 0, "the reward is an array: add TransformReward(env, np.sum)"
    assert np.isfinite(np.array([*obs, reward])).all(), "the env gave NaN or infinity: fix it there"


def rollout(env: gym.Env, theta: Array, seed: int) -> list[float]:
    """The rewards of one episode."""
    obs, _ = env.reset(seed=seed)
    check(env, obs)
    rewards, terminated, truncated = [], False, False
    while not (terminated or truncated):
        obs, reward, terminated, truncated, _ = env.step(act(env.action_space, theta, obs))
        check(env, obs, reward)
        rewards.append(float(reward))
        assert len(rewards) < 100_000, "the episode does not end: add a TimeLimit wrapper"
    return rewards


def train(env: gym.Env, config: Config) -> Iterator[tuple[dict[str, float], Callable]]:
    """`yield` hands a row of the log and the policy to the caller's loop, and then carries on."""
    rng = np.random.default_rng(config.seed)
    theta = np.zeros((flatdim(env.action_space), flatdim(env.observation_space)))
    sigma, steps = np.full(theta.shape, config.noise), 0
    while steps < config.steps:
        candidates = perturb(theta, sigma, config.population, rng)

        # All play from the same starts, so that the elite are the best and not the luckiest.
        seeds = rng.integers(2**31, size=config.repeats).tolist()
        episodes = [rollout(env, each, seed) for each in candidates for seed in seeds]
        returns = np.reshape([sum(rewards) for rewards in episodes], (-1, config.repeats))
        scores = returns.mean(axis=1)

        if np.ptp(scores) > 0:  # if all tie there is no elite, and σ would shrink for no reason
            theta, sigma = refit(select(candidates, scores, config.elites), config.extra_noise)

        steps += sum(len(rewards) for rewards in episodes)
        row = {"steps": steps, "train_return": returns.mean()}
        row |= {"spread": scores.std(), "sigma": sigma.mean()}
        policy = partial(act, env.action_space, theta)  # act, with all but obs filled in
        policy.theta = theta  # type: ignore  # for saving
        yield row, policy


# --- utils: begin ---
import csv
import json
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from warnings import catch_warnings

import tyro
from matplotlib.figure import Figure


def record(run: Iterator[tuple[dict, Callable]], folder: Path, settings: dict) -> Callable:
    start, rows = time.time(), list[dict[str, float]]()
    with ExitStack() as stack:  # closes whatever enters it, also after an error
        for row, policy in run:  # noqa: B007 (the last policy is returned)
            rows.append({"iteration": len(rows) + 1, "seconds": time.time() - start} | row)
            print(*(f"{name} {round(value, 3)!s}" for name, value in rows[-1].items()), sep="  ")
            if len(rows) == 1:  # the first row starts the run folder, and names the columns
                folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(open(folder / "progress.csv", "x", 1, newline=""))
                (folder / "config.json").write_text(json.dumps(settings, indent=2))
                log = csv.DictWriter(file, rows[0])
                log.writeheader()
            log.writerow(rows[-1])
    figure, title = Figure(layout="constrained"), settings["env"]
    axes = figure.add_subplot(xlabel="training steps", ylabel="training return", title=title)
    axes.plot([row["steps"] for row in rows], [row["train_return"] for row in rows], ".-")
    figure.savefig(folder / "curve.png")
    return policy


def episode_return(env: gym.Env, policy: Callable, seed: int) -> float:
    env = gym.wrappers.TimeLimit(env, 10_000)  # in case its episodes never end
    obs, _ = env.reset(seed=seed)
    total, terminated, truncated = 0.0, False, False
    while not (terminated or truncated):
        obs, reward, terminated, truncated, _ = env.step(policy(obs))
        total += float(reward)
    return total


def main(script: str) -> None:
    if hasattr(sys.stdout, "reconfigure"):  # a pipe's encoding may have no Greek
        sys.stdout.reconfigure(errors="replace")
    argv = ["notebook"] if "kernel_launcher" in sys.argv[0] else sys.argv  # a cell has no flags
    config, names = tyro.cli(Config, args=argv[1:]), {"script": script, "file": Path(argv[0]).stem}
    folder = Path(config.out or f"runs/{script.replace('/', '-')}-{time.time_ns()}")
    if any(folder.glob("*")):
        sys.exit(f"Stopped: {folder} is not empty, and a run is never overwritten")
    sys.path.append(".")  # where --env my_env:Mine-v0 finds my_env.py
    with ExitStack() as stack, catch_warnings(action="ignore", category=DeprecationWarning):
        workers = getattr(config, "workers", 1)
        envs = [stack.enter_context(gym.make(config.env)) for _ in range(workers)]
        policy = record(train(envs[0], config, *envs[1:]), folder, names | vars(config))
        print(f"Run folder: {folder}")
        totals = np.array([episode_return(envs[0], policy, 2**31 + i) for i in range(10)])
    print(f"Score: {totals.mean():.2f} ± {totals.std():.2f} on 10 fresh episodes, cut at 10k steps")


# --- utils: end ---

if __name__ == "__main__":
    main("minimal/extras/cem")
