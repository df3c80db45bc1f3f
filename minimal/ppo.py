# /// script
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "matplotlib", "torch>=2.6", "tyro>=1"]
# ///
"""Proximal Policy Optimization: reuse each batch for many steps, without moving the policy far.

Schulman et al. (2017), arXiv:1707.06347, with generalised advantage estimation, arXiv:1506.02438.

    (1)  δ_t = r_t + γ V(s_t+1) - V(s_t),  A_t = δ_t + γλ A_t+1
    (2)  maximise mean min(ρA, clip(ρ, 1 - ε, 1 + ε) A),  where ρ = π(a|s) / π_old(a|s)
    (3)  minimise mean (V(s) - target)²,  where target = A + V_old(s)
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, flatdim
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal


@dataclass
class Config:
    env: str = "CartPole-v1"  # Gymnasium id
    seed: int = 0  # decides the whole run
    steps: int = 50_000  # training steps in the environment
    batch_steps: int = 1024  # T, steps in each iteration
    minibatch: int = 64  # M, steps in each gradient step
    epochs: int = 10  # K, passes over each batch
    step_size: float = 0.0005  # α, Adam's step size
    gamma: float = 0.98  # γ, the discount
    lam: float = 0.95  # λ, from trusting the critic (0) to trusting the rewards (1)
    clip: float = 0.2  # ε, how far a ratio is rewarded for moving
    noise: float = 0.5  # π's standard deviation at the start, if actions are continuous
    hidden: int = 64  # the width of a hidden layer
    out: str | None = None  # the run folder; by default a fresh one under runs/


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    layers = [nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, hidden), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


class Actor(nn.Module):
    """The policy π: from observations to a distribution over actions."""

    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__()
        self.discrete, outputs = isinstance(env.action_space, Discrete), flatdim(env.action_space)
        self.network = mlp(flatdim(env.observation_space), config.hidden, outputs)
        self.log_std = nn.Parameter(torch.full([outputs], config.noise).log())

    def forward(self, obs: Tensor) -> Distribution:
        if self.discrete:
            return Categorical(logits=self.network(obs))
        # Independent makes log_prob sum over the numbers of an action.
        return Independent(Normal(self.network(obs), self.log_std.exp()), 1)


def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lam: float,
) -> Tensor:
    """Eq. (1). Each tensor has an entry a step, over many episodes. The flags are 0 or 1."""
    # Only termination makes the future worthless, but either ending stops the sum.
    deltas = rewards + gamma * (1 - terminated) * next_values - values
    goes_on = (1 - terminated) * (1 - truncated)
    advantages = deltas.clone()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] = deltas[t] + gamma * lam * goes_on[t] * advantages[t + 1]
    return advantages


def clipped_loss(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Eq. (2), negated so that it is a loss."""
    return -torch.min(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()


def value_loss(values: Tensor, targets: Tensor) -> Tensor:
    """Eq. (3). Both have one number for each step."""
    return ((values - targets) ** 2).mean()


def tensor(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def to_env(space: gym.Space, action: Tensor) -> int | np.ndarray:
    """A choice by its index, or numbers from -1 to 1 stretched over a Box's range."""
    if isinstance(space, Discrete):
        return int(space.start) + int(action)
    assert isinstance(space, Box) and space.is_bounded(), f"{space} is not a bounded Box"
    scaled = space.low + (action.numpy().reshape(space.shape) + 1) / 2 * (space.high - space.low)
    return scaled.clip(space.low, space.high).astype(space.dtype)


def act(space: gym.Space, actor: Actor, obs: np.ndarray) -> int | np.ndarray:
    """The likeliest action, for playing without noise."""
    return to_env(space, actor(tensor(obs)).mode.detach())


def improve(
    actor: Actor, critic: nn.Module, optimizer: torch.optim.Optimizer, batch: list, config: Config
) -> float:
    """Several epochs of minibatch steps on one batch. Gives the critic's error before them."""
    obs, actions, rewards, next_obs, terminated, truncated = map(torch.stack, zip(*batch))
    with torch.no_grad():
        old_log_probs = actor(obs).log_prob(actions)
        values, next_values = critic(obs).squeeze(1), critic(next_obs).squeeze(1)
    advantages = gae(rewards, values, next_values, terminated, truncated, config.gamma, config.lam)
    targets = advantages + values
    # Standardised, so that the size of the rewards does not set the size of the policy's gradient.
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)

    for _ in range(config.epochs):
        for i in torch.randperm(len(obs)).split(config.minibatch):
            ratios = (actor(obs[i]).log_prob(actions[i]) - old_log_probs[i]).exp()
            loss = clipped_loss(ratios, advantages[i], config.clip)
            # The networks share no weights, so this term needs no weighting.
            loss = loss + value_loss(critic(obs[i]).squeeze(1), targets[i])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return value_loss(values, targets).item()


def train(env: gym.Env, config: Config) -> Iterator[tuple[dict[str, float], Callable]]:
    """After each iteration, yields a row of the log and the policy, as a function of obs."""
    torch.manual_seed(config.seed)
    torch.set_num_threads(1)  # more threads only slow such small networks down
    actor, critic = Actor(env, config), mlp(flatdim(env.observation_space), config.hidden, 1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], config.step_size)
    obs = tensor(env.reset(seed=config.seed)[0])
    steps, total = 0, 0.0
    while steps < config.steps:
        batch, totals = [], []
        for _ in range(config.batch_steps):  # an unfinished episode runs on into the next batch
            action = actor(obs).sample()  # stored as it was drawn, and clipped only for the env
            next_obs, reward, terminated, truncated, _ = env.step(to_env(env.action_space, action))
            batch.append([obs, action, *map(tensor, [reward, next_obs, terminated, truncated])])
            obs, total = tensor(next_obs), total + float(reward)
            if terminated or truncated:
                totals.append(total)
                obs, total = tensor(env.reset()[0]), 0.0

        error = improve(actor, critic, optimizer, batch, config)

        steps += len(batch)
        mean_return = sum(totals) / len(totals) if totals else np.nan
        row = {"steps": steps, "train_return": mean_return, "value_loss": error}
        yield row, partial(act, env.action_space, deepcopy(actor))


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
    main("minimal/ppo")
