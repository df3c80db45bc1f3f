# /// script
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "matplotlib", "torch>=2.6", "tyro>=1"]
# ///
"""REINFORCE: make each action more likely in proportion to the return that followed it.

Williams (1992), "Simple statistical gradient-following algorithms for connectionist
reinforcement learning". Play K whole episodes, and take one step along g.

    (1)  G_t = r_t + γ G_t+1                    the reward to go
    (2)  g = 1/K Σ_episodes Σ_t (G_t - V(s_t)) ∇ log π(a_t|s_t)
    (3)  minimise mean (V(s_t) - G_t)²          V is the baseline, which lowers g's variance

As is usual, Eq. (2) drops the textbook's factor γ^t, and a time-out counts as an ending.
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
    steps: int = 150_000  # training steps in the environment
    batch_episodes: int = 4  # K, episodes in each iteration
    step_size: float = 0.003  # α, Adam's step size for the policy
    critic_step_size: float = 0.01  # and for the critic, the network V that is the baseline
    critic_epochs: int = 10  # the critic's gradient steps on each batch
    gamma: float = 0.99  # γ, the discount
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


def reward_to_go(rewards: list[float], gamma: float) -> np.ndarray:
    """Eq. (1), for each step of one episode."""
    returns, later = np.zeros(len(rewards)), 0.0
    for t in reversed(range(len(rewards))):
        later = rewards[t] + gamma * later
        returns[t] = later
    return returns


def reinforce_loss(log_probs: Tensor, returns: Tensor, baselines: Tensor, episodes: int) -> Tensor:
    """Eq. (2), as a loss whose gradient is -g. No gradient flows into the baselines."""
    advantages = returns - baselines.detach()
    return -(log_probs * advantages).sum() / episodes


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


def rollout(env: gym.Env, actor: Actor) -> tuple[Tensor, Tensor, list[float]]:
    """The observations, actions and rewards of one episode of π."""
    obs, _ = env.reset()
    observations, actions, rewards, terminated, truncated = [], [], [], False, False
    while not (terminated or truncated):
        observations.append(tensor(obs))
        actions.append(actor(observations[-1]).sample())
        obs, reward, terminated, truncated, _ = env.step(to_env(env.action_space, actions[-1]))
        rewards.append(float(reward))
    return torch.stack(observations), torch.stack(actions), rewards


def train(env: gym.Env, config: Config) -> Iterator[tuple[dict[str, float], Callable]]:
    """After each iteration, yields a row of the log and the policy, as a function of obs."""
    torch.manual_seed(config.seed)
    torch.set_num_threads(1)  # more threads only slow such small networks down
    env.reset(seed=config.seed)
    actor, critic = Actor(env, config), mlp(flatdim(env.observation_space), config.hidden, 1)
    optimizer = torch.optim.Adam(actor.parameters(), config.step_size)
    critic_optimizer = torch.optim.Adam(critic.parameters(), config.critic_step_size)
    steps = 0
    while steps < config.steps:
        episodes = [rollout(env, actor) for _ in range(config.batch_episodes)]
        observations, actions, rewards = zip(*episodes)
        obs = torch.cat(observations)
        returns = tensor(np.concatenate([reward_to_go(each, config.gamma) for each in rewards]))

        log_probs = actor(obs).log_prob(torch.cat(actions))
        baselines = critic(obs).squeeze(1)
        optimizer.zero_grad()
        reinforce_loss(log_probs, returns, baselines, len(episodes)).backward()
        optimizer.step()

        # The baseline is fitted after it is used. One that had seen these returns would add bias.
        for _ in range(config.critic_epochs):
            critic_optimizer.zero_grad()
            value_loss(critic(obs).squeeze(1), returns).backward()
            critic_optimizer.step()

        steps += len(obs)
        row = {"steps": steps, "train_return": sum(map(sum, rewards)) / len(episodes)}
        row["value_loss"] = value_loss(baselines, returns).item()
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
    main("minimal/reinforce")
