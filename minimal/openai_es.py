# /// script
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "matplotlib", "tyro>=1"]
# ///
"""Evolution strategies: estimate the gradient from perturbed networks, and follow it with Adam.

Salimans et al. (2017), arXiv:1703.03864. Play θ + σε and θ - σε for n Gaussian vectors ε.

    (1)  u = rank / (2n - 1) - 1/2              over all 2n returns, the lowest at rank 0
    (2)  g = 1 / (2nσ) Σ (u+ - u-) ε
    (3)  d = -g + l2 θ                          the gradient to descend
    (4)  m ← β1 m + (1 - β1) d,  v ← β2 v + (1 - β2) d²
         θ ← θ - α m' / (√v' + 1e-8),  m' = m / (1 - β1^t),  v' = v / (1 - β2^t)
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, flatdim
from numpy import ndarray as Array


@dataclass
class Config:
    env: str = "InvertedPendulum-v4"  # Gymnasium id
    seed: int = 0  # decides the whole run
    steps: int = 300_000  # training steps in the environment
    pairs: int = 16  # n, mirrored pairs played in each iteration
    step_size: float = 0.03  # α, Adam's step size
    noise: float = 0.1  # σ, the size of a perturbation
    l2: float = 0.005  # the strength of weight decay
    hidden: int = 16  # the width of a hidden layer
    out: str | None = None  # the run folder; by default a fresh one under runs/


def network(theta: Array, sizes: list[int], x: Array) -> Array:
    """θ holds the layers end to end, each an (inputs + 1, outputs) matrix with biases last."""
    for i, (inputs, outputs) in enumerate(pairwise(sizes)):
        end = (inputs + 1) * outputs
        layer, theta = theta[:end].reshape(-1, outputs), theta[end:]
        if i > 0:  # between layers only
            x = np.tanh(x)
        x = x @ layer[:-1] + layer[-1]
    return x


def centred_ranks(returns: Array) -> Array:
    """Eq. (1), in the shape of `returns`. Ties share the mean of their ranks."""
    ordered = np.sort(returns, axis=None)
    first, past_last = ordered.searchsorted(returns), ordered.searchsorted(returns, "right")
    return (first + past_last - 1) / 2 / (returns.size - 1) - 0.5


def es_gradient(epsilons: Array, utilities: Array, sigma: float) -> Array:
    """Eq. (2). `epsilons` has a row for each ε, and `utilities` is (n, 2), +ε first."""
    return (utilities[:, 0] - utilities[:, 1]) @ epsilons / (utilities.size * sigma)


def descent_gradient(gradient: Array, theta: Array, l2: float) -> Array:
    """Eq. (3). Descending on this raises the return and shrinks θ."""
    return -gradient + l2 * theta


def adam_step(d: Array, moments: Array, t: int, step_size: float) -> tuple[Array, Array]:
    """Eq. (4) at update t = 1, 2, ..., with β 0.9 and 0.999. Gives Δθ and the new [m, v]."""
    m = 0.9 * moments[0] + 0.1 * d
    v = 0.999 * moments[1] + 0.001 * d**2
    m_hat, v_hat = m / (1 - 0.9**t), v / (1 - 0.999**t)  # both began at 0, and so run low
    return -step_size * m_hat / (np.sqrt(v_hat) + 1e-8), np.array([m, v])


def act(space: gym.Space, policy: Callable[[Array], Array], obs: Array) -> int | Array:
    """The choice with the highest output, or outputs of -1 to 1 stretched over a Box's range."""
    output = policy(obs)
    if isinstance(space, Discrete):
        return int(space.start + output.argmax())
    assert isinstance(space, Box) and space.is_bounded(), f"{space} is not a bounded Box"
    action = space.low + (output.reshape(space.shape) + 1) / 2 * (space.high - space.low)
    return action.clip(space.low, space.high).astype(space.dtype)


def rollout(env: gym.Env, policy: Callable[[Array], Array], seed: int) -> list[float]:
    """The rewards of one episode."""
    obs, _ = env.reset(seed=seed)
    rewards, terminated, truncated = [], False, False
    while not (terminated or truncated):
        obs, reward, terminated, truncated, _ = env.step(act(env.action_space, policy, obs))
        rewards.append(float(reward))
    return rewards


def train(env: gym.Env, config: Config) -> Iterator[tuple[dict[str, float], Callable]]:
    """After each iteration, yields a row of the log and the policy, as a function of obs."""
    rng = np.random.default_rng(config.seed)
    sizes = [flatdim(env.observation_space), config.hidden, flatdim(env.action_space)]
    theta = rng.normal(0, 0.1, sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes)))
    moments, updates, steps = np.zeros((2, theta.size)), 0, 0
    while steps < config.steps:
        epsilons = rng.standard_normal((config.pairs, theta.size))
        returns = np.zeros((config.pairs, 2))
        for i, epsilon in enumerate(epsilons):
            seed = int(rng.integers(2**31))  # both signs share a start, so that luck cancels
            for j, sign in enumerate([+1, -1]):
                policy = partial(network, theta + sign * config.noise * epsilon, sizes)
                rewards = rollout(env, policy, seed)
                returns[i, j] = sum(rewards)
                steps += len(rewards)

        gradient = es_gradient(epsilons, centred_ranks(returns), config.noise)
        if gradient.any():  # if all tie, only decay is left, and Adam would make it a full step
            updates += 1
            d = descent_gradient(gradient, theta, config.l2)
            step, moments = adam_step(d, moments, updates, config.step_size)
            theta = theta + step

        row = {"steps": steps, "train_return": returns.mean(), "spread": returns.std()}
        yield row, partial(act, env.action_space, partial(network, theta, sizes))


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
    main("minimal/openai_es")
