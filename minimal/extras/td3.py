# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium>=1.2,<2", "matplotlib", "torch>=2.6", "tyro>=1"]
# ///
"""Twin Delayed DDPG: DQN for continuous actions, with an actor μ in place of the argmax.

Fujimoto, van Hoof and Meger (2018), arXiv:1802.09477. μ maximises mean Q_1(s, μ(s)). With
--no-twin --delay 1 --smoothing 0 this is DDPG, arXiv:1509.02971. The lesson is docs/td3.md.

    (1)  a' = μ'(s') + clip(N(0, ν), -0.5, 0.5)         target smoothing; a' stays within ±1
    (2)  v' = min(Q'_1(s', a'), Q'_2(s', a'))           the lower of the twin critics
    (3)  y = r + γ (1 - done) v'                        each Q minimises mean (Q(s, a) - y)²
    (4)  θ' ← (1 - τ) θ' + τ θ                          Q' and μ' are slow copies, target networks

    python minimal/extras/td3.py
    python minimal/extras/td3.py --env LunarLanderContinuous-v3 --steps 160000 --step-size 0.002
        --gamma 0.99 --tau 0.1 --noise 0.3 --delay 1 --update-every 3 --buffer-size 30000
        --warmup 5000
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, flatdim
from numpy import ndarray as Array
from torch import Tensor, nn


@dataclass
class Config:
    env: str = "Pendulum-v1"  # Gymnasium id; its actions must be a bounded Box
    seed: int = 0  # decides the whole run
    steps: int = 10_000  # training steps in the environment
    step_size: float = 0.003  # α, Adam's learning rate
    gamma: float = 0.98  # γ, the discount
    tau: float = 0.02  # τ, how fast the target networks follow
    noise: float = 0.2  # σ, the standard deviation of the noise that explores
    twin: bool = True  # two critics, against overestimation
    delay: int = 2  # the critics' gradient steps for each of the actor's; 1 switches it off
    smoothing: float = 0.2  # ν, the noise on the target's action; 0 switches it off
    update_every: int = 1  # steps played for each gradient step
    minibatch: int = 128  # transitions in each gradient step
    buffer_size: int = 100_000  # transitions in the replay buffer
    warmup: int = 1000  # steps played, at random, before the first update
    hidden: int = 64  # the width of a hidden layer
    out: str | None = None  # the run folder; by default a fresh one under runs/

    def __post_init__(self) -> None:
        for name in ["steps", "tau", "delay", "update_every", "minibatch", "buffer_size", "hidden"]:
            assert getattr(self, name) > 0, f"{name} must be above 0"


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    layers = [nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


def rate(critics: Iterable[nn.Module], obs: Tensor, actions: Tensor) -> Tensor:
    """Q(s, a) by each critic, as (critics, batch)."""
    return torch.stack([critic(torch.cat([obs, actions], 1)).squeeze(1) for critic in critics])


def smooth(actions: Tensor, smoothing: float) -> Tensor:
    """Eq. (1). `actions` is μ'(s'), as (batch, act), and each number gets noise of its own."""
    return (actions + (smoothing * torch.randn_like(actions)).clamp(-0.5, 0.5)).clamp(-1, 1)


def next_value(slow_next_q: Tensor) -> Tensor:
    """Eq. (2), one value a row. The argument is Q'(s', a'), as (critics, batch)."""
    return slow_next_q.amin(0)


def td_target(rewards: Tensor, terminated: Tensor, next_q: Tensor, gamma: float) -> Tensor:
    """Eq. (3). `terminated`, the done mask, is 1 or 0. A time-out is 0, and so bootstraps."""
    return rewards + gamma * (1 - terminated) * next_q


def polyak(slow: Tensor, fast: Tensor, tau: float) -> Tensor:
    """Eq. (4), a target network's new weights."""
    return (1 - tau) * slow + tau * fast


class Learner:
    """The actor, the critics, their target networks (slow_), and the update that trains them."""

    def __init__(self, env: gym.Env, config: Config) -> None:
        self.config, self.updates, count = config, 0, 2 if config.twin else 1
        inputs, outputs = flatdim(env.observation_space), flatdim(env.action_space)
        self.actor = nn.Sequential(mlp(inputs, config.hidden, outputs), nn.Tanh())
        self.critics = nn.ModuleList(mlp(inputs + outputs, config.hidden, 1) for _ in range(count))
        self.slow_actor, self.slow_critics = deepcopy(self.actor), deepcopy(self.critics)
        adam = partial(torch.optim.Adam, lr=config.step_size, fused=True)  # fused is just faster
        self.optimizer = adam(self.actor.parameters())
        self.critic_optimizer = adam(self.critics.parameters())
        self.log = {"critic_loss": np.nan, "mean_q": np.nan}  # of the latest minibatch

    def update(self, batch: list[tuple]) -> None:
        obs, actions, rewards, next_obs, terminated = (tensor(column) for column in zip(*batch))
        with torch.no_grad():
            next_actions = smooth(self.slow_actor(next_obs), self.config.smoothing)
            next_values = next_value(rate(self.slow_critics, next_obs, next_actions))
        targets = td_target(rewards, terminated, next_values, self.config.gamma)
        q = rate(self.critics, obs, actions)
        error = nn.functional.mse_loss(q, targets.expand_as(q))
        self.critic_optimizer.zero_grad()
        error.backward()
        self.critic_optimizer.step()
        self.log = {"critic_loss": error.item(), "mean_q": q.mean().item()}

        self.updates += 1
        if self.updates % self.config.delay != 0:  # the actor waits for the critics to settle
            return
        self.optimizer.zero_grad()
        (-rate([self.critics[0]], obs, self.actor(obs)).mean()).backward()
        self.optimizer.step()

        with torch.no_grad():
            for slow, fast in [(self.slow_actor, self.actor), (self.slow_critics, self.critics)]:
                for old, new in zip(slow.parameters(), fast.parameters()):
                    old.copy_(polyak(old, new, self.config.tau))


def tensor(values: object) -> Tensor:
    return torch.tensor(np.array(values), dtype=torch.float32)


def to_env(space: gym.Space, action: Array) -> Array:
    """Numbers from -1 to 1, stretched over a Box's range."""
    assert np.isfinite(action).all(), "an action is NaN: look at obs, and then lower step_size"
    advice = "is not a bounded Box: remove ClipAction, or see docs/homework.md"
    assert isinstance(space, Box) and space.is_bounded(), f"{space} {advice}"
    scaled = space.low + (action.reshape(space.shape) + 1) / 2 * (space.high - space.low)
    scaled = scaled.round() if np.issubdtype(space.dtype, np.integer) else scaled
    return scaled.clip(space.low, space.high).astype(space.dtype)


def act(space: gym.Space, actor: nn.Module, obs: Array) -> Array:
    """An actor's action, without noise."""
    return to_env(space, actor(tensor(obs)).detach().numpy())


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
        obs = np.array(env.reset(seed=int(rng.integers(2**31)))[0])
        check(env, obs)
        rewards, terminated, truncated = [], False, False
        while not (terminated or truncated):
            action = learner.actor(tensor(obs)).detach().numpy()
            action = rng.normal(action, config.noise).clip(-1, 1)
            if steps < config.warmup:
                action = rng.uniform(-1, 1, action.shape)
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

        row = {"steps": steps, "train_return": sum(rewards)}
        # deepcopy keeps this network as training goes on. partial leaves act a function of obs.
        network = deepcopy(learner.actor)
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
    main("minimal/extras/td3")
