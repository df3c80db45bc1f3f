# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium>=1.2,<2", "matplotlib", "torch>=2.6", "tyro>=1"]
# ///
"""Deep Q-Network: learn each action's value from a replay buffer, and take the best action.

Mnih et al. (2015), "Human-level control through deep reinforcement learning", and for --double,
van Hasselt et al. (2015), arXiv:1509.06461. The lesson is docs/dqn.md.

    (1)  a = argmax_a Q(s, a), or with chance ε a random action
    (2)  v' = Q'(s', a'),  a' = argmax_a Q'(s', a)      with --double, Q picks a' and Q' rates it
    (3)  y = r + γ (1 - done) v'                        Q minimises mean (Q(s, a) - y)²
    (4)  θ' ← (1 - τ) θ' + τ θ                          Q' is a slow copy, the target network

    python minimal/extras/dqn.py
    python minimal/extras/dqn.py --env Acrobot-v1 --steps 40000
    python minimal/extras/dqn.py --env LunarLander-v3 --steps 180000 --step-size 0.002
        --tau 0.2 --update-every 4 --minibatch 128 --buffer-size 30000 --hidden 128
"""

from collections import deque
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Discrete, flatdim
from numpy import ndarray as Array
from torch import Tensor, nn


@dataclass
class Config:
    env: str = "CartPole-v1"  # Gymnasium id; its actions must be Discrete
    seed: int = 0  # decides the whole run
    steps: int = 80_000  # training steps in the environment
    step_size: float = 0.01  # α, Adam's learning rate at the start; it falls to 0 by the end
    gamma: float = 0.99  # γ, the discount
    tau: float = 0.1  # τ, how fast the target network follows
    epsilon: float = 0.2  # ε, which starts at 1 and falls to this within a fifth of the run
    double: bool = True  # double DQN, against overestimation
    update_every: int = 8  # steps played for each gradient step
    minibatch: int = 256  # transitions in each gradient step
    buffer_size: int = 100_000  # transitions in the replay buffer
    warmup: int = 1000  # steps played before the first update
    hidden: int = 64  # the width of a hidden layer
    out: str | None = None  # the run folder; by default a fresh one under runs/

    def __post_init__(self) -> None:
        for name in ["steps", "tau", "update_every", "minibatch", "buffer_size", "hidden"]:
            assert getattr(self, name) > 0, f"{name} must be above 0"


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    layers = [nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


def explore(values: Tensor, epsilon: float, rng: np.random.Generator) -> int:
    """Eq. (1), ε-greedy: an action's index. `values` has Q(s, a) for each action."""
    return int(rng.integers(len(values)) if rng.random() < epsilon else values.argmax())


def next_value(next_q: Tensor, slow_next_q: Tensor, double: bool) -> Tensor:
    """Eq. (2), one value a row. The arguments are Q(s', ·) and Q'(s', ·), as (batch, actions)."""
    best = (next_q if double else slow_next_q).argmax(1)
    return slow_next_q[torch.arange(len(best)), best]


def td_target(rewards: Tensor, terminated: Tensor, next_q: Tensor, gamma: float) -> Tensor:
    """Eq. (3). `terminated`, the done mask, is 1 or 0. A time-out is 0, and so bootstraps."""
    return rewards + gamma * (1 - terminated) * next_q


def polyak(slow: Tensor, fast: Tensor, tau: float) -> Tensor:
    """Eq. (4), a target network's new weights."""
    return (1 - tau) * slow + tau * fast


class Learner:
    """The critic Q, its target network (slow_), and the update that trains them."""

    def __init__(self, env: gym.Env, config: Config) -> None:
        self.config = config
        self.critic = mlp(flatdim(env.observation_space), config.hidden, flatdim(env.action_space))
        self.slow_critic = deepcopy(self.critic)
        adam = partial(torch.optim.Adam, lr=config.step_size, fused=True)  # fused is just faster
        self.critic_optimizer = adam(self.critic.parameters())
        self.log = {"critic_loss": np.nan, "mean_q": np.nan}  # of the latest minibatch

    def update(self, batch: list[tuple]) -> None:
        obs, actions, rewards, next_obs, terminated = (tensor(column) for column in zip(*batch))
        with torch.no_grad():
            next_q, slow_next_q = self.critic(next_obs), self.slow_critic(next_obs)
            next_values = next_value(next_q, slow_next_q, self.config.double)
        targets = td_target(rewards, terminated, next_values, self.config.gamma)
        q = self.critic(obs)[torch.arange(len(batch)), actions.long()]  # of the actions taken
        error = nn.functional.mse_loss(q, targets)
        self.critic_optimizer.zero_grad()
        error.backward()
        self.critic_optimizer.step()
        self.log = {"critic_loss": error.item(), "mean_q": q.mean().item()}

        with torch.no_grad():
            for old, new in zip(self.slow_critic.parameters(), self.critic.parameters()):
                old.copy_(polyak(old, new, self.config.tau))


def tensor(values: object) -> Tensor:
    return torch.tensor(np.array(values), dtype=torch.float32)


def to_env(space: gym.Space, action: int) -> int:
    """A choice by its index."""
    assert isinstance(space, Discrete), f"{space} is not Discrete: for a Box, use td3.py"
    return int(space.start) + action


def act(space: gym.Space, critic: nn.Module, obs: Array) -> int:
    """The greedy action, without noise."""
    assert np.ndim(obs) == 1, "give the policy one observation at a time, as a vector"
    values = critic(tensor(obs))
    assert values.isfinite().all(), "Q is NaN: look at obs, and then lower step_size"
    return to_env(space, int(values.argmax()))


def check(env: gym.Env, obs: np.ndarray, reward: object = 0) -> None:
    """Stop at what would otherwise go wrong in silence."""
    space, shape = env.observation_space, np.shape(obs)
    assert shape == (flatdim(space),), f"{space} gave {shape}: pass one env, in FlattenObservation"
    assert np.array(reward).ndim == 0, "the reward is an array: add TransformReward(env, np.sum)"
    assert np.isfinite(np.array([*obs, reward])).all(), "the env gave NaN or infinity: fix it there"


def train(env: gym.Env, config: Config) -> Iterator[tuple[dict[str, float], Callable]]:
    """`yield` hands a row of the log and the policy to the caller's loop, and then carries on."""
    torch.manual_seed(config.seed)
    torch.set_num_threads(1)  # more threads only slow such small networks down
    rng, learner = np.random.default_rng(config.seed), Learner(env, config)
    replay: deque[tuple] = deque(maxlen=config.buffer_size)  # when full, it drops the oldest
    steps = 0
    while steps < config.steps:  # an iteration is one episode
        progress = steps / config.steps
        epsilon = max(config.epsilon, 1 - 5 * progress)
        # Full steps to the end would make it forget, and so leave the last policy to luck.
        learner.critic_optimizer.param_groups[0]["lr"] = config.step_size * (1 - progress)
        obs = np.array(env.reset(seed=int(rng.integers(2**31)))[0])
        check(env, obs)
        rewards, terminated, truncated = [], False, False
        while not (terminated or truncated):
            action = explore(learner.critic(tensor(obs)), epsilon, rng)
            next_obs, reward, terminated, truncated, _ = env.step(to_env(env.action_space, action))
            check(env, next_obs, reward)
            next_obs = np.array(next_obs)  # a copy, since an environment may reuse its array
            replay.append((obs, action, float(reward), next_obs, terminated))
            rewards.append(float(reward))
            assert len(rewards) < 100_000, "the episode does not end: add a TimeLimit wrapper"
            obs, steps = next_obs, steps + 1

            if steps >= config.warmup and steps % config.update_every == 0:
                picks = rng.integers(len(replay), size=config.minibatch)
                learner.update([replay[i] for i in picks])

        row = {"steps": steps, "train_return": sum(rewards), "epsilon": epsilon}
        # deepcopy keeps this network as training goes on. partial leaves act a function of obs.
        network = deepcopy(learner.critic)
        policy = partial(act, env.action_space, network)
        policy.network = network  # type: ignore  # for saving
        yield row | learner.log, policy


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
    main("minimal/extras/dqn")
