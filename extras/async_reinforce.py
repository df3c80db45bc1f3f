# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "mujoco<4.3", "matplotlib", "tqdm", "tyro>=1",
#     "torch>=2.6", "joblib>=1.5", "pygame-ce; python_version<'3.14'",
#     "box2d; python_version<'3.14' and platform_machine!='aarch64'"]
# ///
"""Hogwild REINFORCE: workers update one shared network, and nobody waits for a lock.

Niu et al. (2011), arXiv:1106.5730, with the shared RMSprop of Mnih et al. (2016), arXiv:1602.01783.
A worker copies θ, plays an episode with its copy, and applies the gradient to the shared θ, which
others may have changed meanwhile. So with several workers a run is NOT reproducible from its seed.
Its page is docs/extras.md.

    (1)  G_t = r_t + γ G_t+1                    after a time-out, G_T is the critic's b_T
    (2)  g = Σ_t (G_t - b_t) ∇ log π(a_t|s_t)   G_t - b_t is the advantage
    (3)  minimise mean (b_t - G_t)²             the critic's baseline b lowers the variance of g
    (4)  m ← 0.99 m + 0.01 d²,  θ ← θ - α d / (√m + 1e-5)       d is the gradient of the loss

    python extras/async_reinforce.py
    python extras/async_reinforce.py --workers 1
"""

import json
import pickle
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, flatdim
from numpy import ndarray as Array
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal


@dataclass
class Config:
    """The defaults. A task's entry in PRESETS replaces them, and flags replace both."""

    env: str = "CartPole-v1"  # Gymnasium id
    seed: int = 0  # decides the whole run, if there is one worker
    steps: int = 500_000  # training steps in the environment, by all the workers together
    batch_episodes: int = 5  # each worker's episodes in an iteration, each followed by an update
    step_size: float = 0.0005  # α, RMSprop's learning rate for the policy
    gamma: float = 0.99  # γ, the discount
    critic_step_size: float = 0.005  # the critic's, which size_critic scales for each layer
    noise: float = 0.5  # π's standard deviation at the start, if actions are continuous
    hidden: int = 32  # the width of both hidden layers
    pool: Literal["thread", "process"] = "process"  # what the workers are
    workers: int = 2  # how many play and update at the same time
    env_kwargs: str = "{}"  # JSON, passed to gym.make
    eval_every: int = 20_000  # steps between evaluations; 1 means after every iteration
    eval_episodes: int = 20  # episodes in an evaluation
    eval_actions: Literal["auto", "greedy", "sampled"] = "auto"  # auto samples if clearly better
    goal: float = np.inf  # stop once an evaluation reaches this return, even a lucky one
    out: str | None = None  # the run folder; by default a fresh one under runs/

    def __post_init__(self) -> None:
        check_settings(self)


def mlp(inputs: int, widths: list[int], outputs: int, gain: float) -> nn.Sequential:
    """Tanh layers, then a linear one. A small `gain` makes the first outputs near 0."""
    network = nn.Sequential()
    for width in widths:
        network.extend([nn.Linear(inputs, width), nn.Tanh()])
        inputs = width
    network.append(nn.Linear(inputs, outputs))
    linears = [layer for layer in network if isinstance(layer, nn.Linear)]
    for layer in linears:  # orthogonal weights keep a signal's size from layer to layer
        nn.init.orthogonal_(layer.weight, gain if layer is linears[-1] else 2**0.5)
        nn.init.zeros_(layer.bias)
    return network


class Actor(nn.Module):
    """The policy π: from observations to a distribution over actions."""

    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__()
        inputs, outputs = flatdim(env.observation_space), flatdim(env.action_space)
        self.discrete = isinstance(env.action_space, Discrete)
        self.network = mlp(inputs, [config.hidden, config.hidden], outputs, gain=0.01)
        self.log_std = nn.Parameter(torch.full([outputs], config.noise).log())  # so that std > 0

    def forward(self, obs: Tensor) -> Distribution:
        output = self.network(obs)
        if self.discrete:
            return Categorical(logits=output, validate_args=False)
        normal = Normal(output, self.log_std.exp(), validate_args=False)
        return Independent(normal, 1, validate_args=False)  # log_prob sums over an action's numbers


def make_critic(env: gym.Env, config: Config) -> nn.Module:
    """The critic: from observations to one baseline each."""
    value = mlp(flatdim(env.observation_space), [config.hidden, config.hidden], 1, gain=1.0)
    # Flatten turns (N, 1) into (N,). Without it, subtracting from (N,) would give (N, N).
    return nn.Sequential(value, nn.Flatten(0))


def reward_to_go(rewards: list[float], gamma: float) -> np.ndarray:
    """Eq. (1), for each step of one episode."""
    returns = np.zeros(len(rewards))
    later = 0.0
    for t in reversed(range(len(rewards))):
        later = rewards[t] + gamma * later
        returns[t] = later
    return returns


def reinforce_loss(
    log_probs: torch.Tensor, returns: torch.Tensor, baselines: torch.Tensor
) -> torch.Tensor:
    """Eq. (2), as a loss whose gradient is -g. No gradient flows into the baselines."""
    advantages = returns - baselines.detach()
    return -(log_probs * advantages).sum()


def value_loss(values: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Eq. (3). Both have one number for each step."""
    return ((values - targets) ** 2).mean()


def rmsprop_step(
    theta: np.ndarray, mean_square: np.ndarray, d: np.ndarray, step_size: float
) -> None:
    """Eq. (4), in place and with no lock: another worker may be halfway through its own."""
    mean_square += 0.01 * (d**2 - mean_square)
    # A racing write may have undone our share of m, and without it the step has no bound.
    theta -= step_size * d / (np.sqrt(np.maximum(mean_square, 0.01 * d**2)) + 1e-5)


def sample(pi: Distribution, generator: torch.Generator) -> Tensor:
    """pi.sample(), but from an episode's own random numbers, which no other worker can use up."""
    if isinstance(pi, Categorical):
        return torch.multinomial(pi.probs, 1, generator=generator)[0]
    return torch.normal(pi.mean, pi.stddev, generator=generator)


@dataclass
class Episode:
    obs: Tensor  # a row for each step
    actions: Tensor
    rewards: list[float]
    next_obs: Tensor
    terminated: bool  # the task ended, so that nothing more can be earned; or else time ran out


@torch.no_grad()
def rollout(env: Any, actor: Actor, seed: int) -> Episode:
    """One episode of π."""
    generator = torch.Generator().manual_seed(int(seed))
    obs, _ = env.reset(seed=int(seed))
    observations, actions, rewards = [obs], [], []
    terminated = truncated = False
    while not (terminated or truncated):
        action = sample(actor(tensor(obs)), generator).numpy()  # clipped only for the env
        obs, reward, terminated, truncated, _ = env.step(to_env(env.action_space, action))
        observations.append(obs)
        actions.append(action)
        rewards.append(reward)
    seen = tensor(observations)
    return Episode(seen[:-1], torch.tensor(np.array(actions)), rewards, seen[1:], bool(terminated))


def episode_returns(critic: nn.Module, episode: Episode, gamma: float) -> Tensor:
    """G_t for each step. After a time-out, the critic's baseline stands for the rest."""
    beyond = 0.0 if episode.terminated else critic(episode.next_obs[-1:]).item()
    return tensor(reward_to_go(episode.rewards + [beyond], gamma)[:-1])


def episode_loss(policy: "Policy", episode: Episode, gamma: float) -> Tensor:
    """The actor's loss plus the critic's. They share no weights, so neither needs a scale."""
    returns = episode_returns(policy.critic, episode, gamma)
    log_probs = policy.actor(episode.obs).log_prob(episode.actions)
    baselines = policy.critic(episode.obs)
    return reinforce_loss(log_probs, returns, baselines) + value_loss(baselines, returns)


def share_weights(policy: "Policy", folder: str) -> None:
    """Write θ and m to a file for each of the policy's parameters."""
    for name, weights in policy.named_parameters():
        theta = weights.detach().numpy()
        mean_square = np.ones_like(theta)  # from m = 0, the first steps would be ten times too long
        np.save(f"{folder}/{name}.npy", np.stack([theta, mean_square]))


def open_shared(policy: "Policy", folder: str) -> dict[str, Array]:
    """Those files as arrays, which are the same memory in every process that opens them."""
    names = [name for name, _ in policy.named_parameters()]
    return {name: np.load(f"{folder}/{name}.npy", mmap_mode="r+") for name in names}


@torch.no_grad()
def pull(policy: "Policy", shared: dict[str, Array]) -> None:
    """Copy the shared θ into a policy."""
    for name, weights in policy.named_parameters():
        theta, _ = shared[name]
        weights.copy_(tensor(theta))
    check_weights(policy)


def learn(
    env: Any, policy: "Policy", folder: str, seeds: Array, step_sizes: dict, gamma: float
) -> list[list[float]]:
    """A worker's job: an episode and an update for each seed. Gives each episode's rewards."""
    torch.set_num_threads(1)  # a process does not inherit this from `train`
    local = deepcopy(policy)
    shared = open_shared(local, folder)  # here, since an array that is sent to a process is a copy
    played = []
    for seed in seeds:
        pull(local, shared)
        episode = rollout(env, local.actor, seed)
        played.append(episode.rewards)
        loss = episode_loss(local, episode, gamma)
        local.zero_grad()
        loss.backward()
        for name, weights in local.named_parameters():
            if weights.grad is not None:  # log_std has none if actions are discrete
                theta, mean_square = shared[name]
                rmsprop_step(theta, mean_square, weights.grad.numpy(), step_sizes[name])
    return played


def in_parallel(job: Callable, envs: list, tasks: list[tuple]) -> list:
    """job(env, *task) for each task, in order. A thread for each environment plays a share."""
    if len(envs) == 1:
        return work(job, envs[0], tasks)
    with ThreadPoolExecutor(len(envs)) as pool:
        futures = []
        for env, share in zip(envs, split(tasks, len(envs))):
            futures.append(pool.submit(work, job, env, share))
        return gather(futures, envs)


def train(env: gym.Env, config: Config, *more_envs: gym.Env, state: dict | None = None) -> Iterator:
    """After each iteration, `yield` hands the caller a row of the log and the policy."""
    torch.manual_seed(config.seed)
    torch.set_num_threads(1)  # more threads only slow such small networks down
    policy = make_policy(env, config, state)
    envs = [Guarded(each) for each in [env, *more_envs]]  # one for each worker
    rng = np.random.default_rng([config.seed, policy.steps])

    # Some first episodes, with no updates, show the critic how large this task's returns are.
    seeds = rng.integers(2**31, size=len(envs) * config.batch_episodes)
    episodes = in_parallel(rollout, envs, [(policy.actor, seed) for seed in seeds])
    step_sizes = size_critic(policy, episodes, config)  # α for each parameter
    played = [episode.rewards for episode in episodes]

    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        share_weights(policy, folder)
        while policy.steps < config.steps:  # the workers meet only here, for the log
            tasks = []
            for _ in envs:
                seeds = rng.integers(2**31, size=config.batch_episodes)
                tasks.append((policy, folder, seeds, step_sizes, config.gamma))
            for report in in_parallel(learn, envs, tasks):
                played += report
            pull(policy, open_shared(policy, folder))

            policy.steps += sum(len(rewards) for rewards in played)
            policy.episodes += len(played)
            row: dict = {"steps": policy.steps, "episodes": policy.episodes}
            row["train_return"] = np.mean([sum(rewards) for rewards in played])
            yield row, deepcopy(policy)  # a copy, which stays as it is from now on
            played = []


# The algorithm ends here. What follows fits it to any task, and saves what it learns.
class Policy(nn.Module):
    """What is saved. Calling it gives the action for one observation."""

    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__()
        self.space, self.steps, self.episodes = env.action_space, 0, 0
        self.samples = config.eval_actions == "sampled"  # or else it plays the likeliest action
        self.rng = np.random.default_rng([int(config.seed), 0, 5])
        self.network = Actor(env, config)
        self.critic = make_critic(env, config)

    actor = property(lambda self: self.network)

    def forward(self, obs: Array) -> int | Array:
        return to_env(self.space, choose_action(self, obs))

    def reset(self) -> None:
        """Called as each episode starts. If you give the policy a memory, clear it here."""

    def state(self) -> dict[str, Array]:
        state = {name: x.numpy().copy() for name, x in self.state_dict().items()}
        if self.samples:
            state["samples"] = np.array(True)
        return state | {"steps": np.array(self.steps), "episodes": np.array(self.episodes)}


def make_policy(env: gym.Env, config: Config, state: dict | None = None) -> Policy:
    """The policy that was saved as `state`, or else one that has learned nothing."""
    check_spaces(env)
    if not state:
        return Policy(env, config)
    with torch.random.fork_rng([]):  # loading must not use up a seeded run's random numbers
        policy = Policy(env, config)
    saved = {name: torch.tensor(x) for name, x in state.items()}
    policy.steps, policy.episodes = int(saved.pop("steps")), int(saved.pop("episodes"))
    if saved.pop("samples", False) and config.eval_actions == "auto":
        policy.samples = True
    policy.load_state_dict(saved)
    return policy


@torch.no_grad()
def choose_action(policy: Policy, obs: Array) -> Array:
    """π's likeliest action, or one drawn from π with the policy's own random numbers."""
    require(np.ndim(obs) == 1, "give the policy one observation at a time")
    require(np.isfinite(obs).all(), "an observation is NaN or infinity")
    pi = policy.actor(tensor(obs))
    if not policy.samples:
        return pi.mode.numpy()
    with torch.random.fork_rng([]):  # so that playing does not change a run that is training
        torch.default_generator.manual_seed(int(policy.rng.integers(2**63)))
        return pi.sample().numpy()


def challenge(env: gym.Env, config: Config, best: Policy, last: Policy) -> Policy:
    """The end of a run's final match: a policy that samples wins only if it is clearly better."""
    if config.eval_actions != "auto":
        return best
    greedy = deepcopy(best)
    greedy.samples = False
    samplers = [deepcopy(x) for x in {best.steps: best, last.steps: last}.values()]  # each once
    for sampler in samplers:
        sampler.samples = True
    returns = match(env, [greedy, *samplers], starts(config, 4, 20))
    gains = returns[:, 1:] - returns[:, :1]
    margins = gains.mean(0) - 3 * gains.std(0, ddof=1) / len(gains) ** 0.5  # 3 standard errors
    return samplers[margins.argmax()] if margins.max() > 0 else greedy


def to_env(space: Any, action: Array) -> int | Array:
    """A choice by its index, or numbers from -1 to 1 stretched over a Box's range."""
    if isinstance(space, Discrete):
        return int(space.start) + int(action)
    fraction = (np.asarray(action).astype(float).reshape(space.shape) + 1) / 2
    scaled = (1 - fraction) * space.low + fraction * space.high
    if space.dtype.kind != "f":
        scaled = scaled.round()
    return np.array(scaled.clip(space.low, space.high), space.dtype)


def tensor(values: object) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))


@torch.no_grad()
def size_critic(policy: Policy, episodes: list[Episode], config: Config) -> dict[str, float]:
    """Start the critic at the task's mean value. Gives a learning rate for each parameter.

    An error that stays on one side pushes every tanh to ±1 for good. So the output layer must
    remove it first: its α grows with the spread of the returns, and the hidden layers' is small.
    """
    errors, discounts = [], []
    for episode in episodes:
        returns = episode_returns(policy.critic, episode, config.gamma)
        errors.append((returns - policy.critic(episode.obs)).numpy())
        steps_left = np.arange(len(returns), 0, -1)
        discounts.append(config.gamma**steps_left * (not episode.terminated))  # on b_T, in G_t
    shift, spread = level_and_spread(np.concatenate(errors), np.concatenate(discounts))
    output = output_layer(policy.critic)
    if output.bias is not None:
        output.bias.add_(shift)

    step_sizes = {}
    for name, weights in policy.named_parameters():
        if weights is output.weight or weights is output.bias:
            step_sizes[name] = config.critic_step_size * spread
        elif name.startswith("critic"):
            step_sizes[name] = config.critic_step_size / 5
        else:
            step_sizes[name] = config.step_size
    return step_sizes


def output_layer(network: nn.Module) -> nn.Linear:
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]


def level_and_spread(errors: Array, discounts: Array) -> tuple[float, float]:
    """What to add to every Q so that the errors y - Q average 0, and their spread, at least 1."""
    # Adding c to Q adds discount × c to y, so it takes (1 - discount) c off an error.
    shift = errors.mean() / max(1 - discounts.mean(), 0.001)
    return float(shift), max(1.0, float(np.std(errors - (1 - discounts) * shift)))


def split(tasks: list, count: int) -> list[list]:
    """`count` shares of nearly equal size."""
    return [[tasks[i] for i in share] for share in np.array_split(range(len(tasks)), count)]


def work(job: Callable, env: Any, share: list[tuple]) -> list:
    """One thread's share. If its environment is in another process, the share is sent there."""
    if hasattr(env.env, "remotely"):
        return env.env.remotely(lambda there: work(job, Guarded(there), share))
    return [job(env, *task) for task in share]


def gather(futures: list[Future], envs: list) -> list:
    """Wait for the threads, and join their results."""
    try:
        for future in as_completed(futures):
            future.result()  # raises what that thread raised
    except BaseException:  # also Ctrl-C
        for env in envs:
            env.limit = 0  # stops the other threads at their next step
        raise
    return [result for future in futures for result in future.result()]


def training_envs(config: Config) -> Iterator[gym.Env]:
    """The environments that the command line gives to `train`."""
    for _ in range(config.workers):
        if config.pool == "thread" or config.workers == 1:
            yield make_env(config)
        else:
            yield Remote(config)


class Host:
    """Makes an environment in a worker process, and keeps it. `tasks` are the registered ones."""

    def __init__(self, config: Config, tasks: dict) -> None:
        gym.registry.update(tasks)
        self.env = make_env(config)

    def call(self, job: Callable, *args: Any) -> Any:
        return job(self.env, *args)


def serve(pipe: Any, config: Config, tasks: dict) -> None:
    """A worker process does the jobs that come down the pipe, until that closes."""
    with suppress(EOFError, ConnectionError, KeyboardInterrupt), Host(config, tasks).env as env:
        while True:
            job, args = pickle.loads(pipe.recv_bytes())
            try:
                answer = job(env, *args)
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc().strip()}")
                answer = error
            pipe.send_bytes(import_module("cloudpickle").dumps(answer))


class Remote(gym.Env):
    """Stands for an environment that lives in a process of its own, here or on a Ray cluster."""

    def __init__(self, config: Config) -> None:
        self.pool = config.pool
        self.host: Any
        tasks = {} if ":" in config.env else gym.registry  # a notebook's task is in no file
        if self.pool == "ray":
            ray = import_module("ray")
            if not ray.is_initialized():
                ray.init()
            cores = ray.cluster_resources()["CPU"]
            require(config.workers <= cores, f"lower workers: the cluster has {cores:g} cores")
            self.host = ray.remote(num_cpus=1)(Host).remote(config, tasks)
        else:
            # Unlike multiprocessing's, these processes can be sent code from a notebook's cell.
            loky = import_module("joblib.externals.loky.backend").get_context("loky")
            self.pipe, far_end = loky.Pipe()
            self.host = loky.Process(target=serve, args=(far_end, config, tasks))
            self.host.env = {"OMP_NUM_THREADS": "1"}  # one core for each process
            self.host.start()
            far_end.close()

    def remotely(self, job: Callable, *args: Any) -> Any:
        """job(env, *args), done where the environment is."""
        if self.pool == "ray":
            return import_module("ray").get(self.host.call.remote(job, *args))
        try:
            self.pipe.send_bytes(import_module("cloudpickle").dumps((job, args)))
            answer = pickle.loads(self.pipe.recv_bytes())
        except (EOFError, ConnectionError):
            raise RuntimeError("a worker process was terminated: try --pool thread") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    observation_space: Any = property(lambda self: self.remotely(getattr, "observation_space"))
    action_space: Any = property(lambda self: self.remotely(getattr, "action_space"))

    @property
    def unwrapped(self) -> Any:
        raise ValueError("the environment is in another process: use --pool thread to reach it")

    def reset(self, **keywords: Any) -> tuple:
        return self.remotely(lambda env: env.reset(**keywords))

    def step(self, action: Any) -> tuple:
        return self.remotely(lambda env: env.step(action))

    def close(self) -> None:
        if self.pool == "ray":
            self.remotely(lambda env: env.close())
            import_module("ray").kill(self.host)
        else:
            self.pipe.close()
            self.host.join()


class Guarded:
    """The same task, with a stop at the faults that would spoil a run in silence."""

    def __init__(self, env: Any, limit: float = 100_000) -> None:
        self.env, self.limit = env, limit
        self.observation_space, self.action_space = env.observation_space, env.action_space

    unwrapped = property(lambda self: self.env.unwrapped)

    def reset(self, **keywords: Any) -> tuple:
        obs, info = self.env.reset(**keywords)
        require(np.isfinite(obs).all(), "the environment returned NaN or infinity")
        self.length = 0
        return np.array(obs, float), info  # a copy, since an environment may reuse its array

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs, reward = np.array(obs, float), np.array(reward).item()
        finite = np.vdot(obs, obs) < np.inf  # quicker than np.isfinite, and NaN fails it too
        require(finite and abs(reward) < np.inf, "the environment returned NaN or infinity")
        self.length += 1
        remedy = """add TimeLimit, or --env-kwargs '{"max_episode_steps": 1000}'"""
        require(self.length <= self.limit, f"an episode does not end: {remedy}")
        return obs, reward, terminated, truncated, info


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_weights(policy: Policy) -> None:
    finite = all(weights.isfinite().all() for weights in policy.parameters())
    tame = policy.actor.log_std.abs().max() < 40  # or else the variance would overflow
    require(finite and tame, "the weights diverged: lower step_size")


def check_settings(config: Config) -> None:
    sizes = "batch_episodes step_size critic_step_size noise hidden workers"
    check_ranges(config, above_zero=sizes, up_to_one="gamma")
    require(config.pool in ["thread", "process"], "pool must be thread or process")
    ways = ["auto", "greedy", "sampled"]
    require(config.eval_actions in ways, f"eval_actions must be one of {ways}")


def check_ranges(config: Config, above_zero: str, from_zero: str = "", up_to_one: str = "") -> None:
    """Each text lists the names of some settings."""
    settings = vars(config)
    for name in f"steps eval_every eval_episodes {above_zero}".split():
        require(0 < settings[name] < np.inf, f"{name} must be above 0")
    for name in f"seed {from_zero}".split():
        require(0 <= settings[name] < np.inf, f"{name} must be 0 or more")
    for name in up_to_one.split():
        require(0 <= settings[name] <= 1, f"{name} must be from 0 to 1")
    try:
        dict(**json.loads(config.env_kwargs))
    except (ValueError, TypeError):
        raise ValueError("""env_kwargs must be JSON text, such as '{"size": 5}'""") from None


def check_spaces(env: gym.Env) -> None:
    is_gymnasium = isinstance(getattr(env, "observation_space", None), gym.Space)
    require(is_gymnasium, "env has no Gymnasium spaces: see docs/homework.md#other-interfaces")
    sees, acts = env.observation_space, env.action_space
    is_vector = isinstance(sees, Box) and len(sees.shape) == 1
    require(is_vector, f"{sees} is not a vector: pass one environment, in FlattenObservation")
    bounded = isinstance(acts, Box) and np.abs([acts.low, acts.high], dtype=float).max() < 1e6
    advice = "remove ClipAction, or see docs/usage.md#other-kinds-of-action"
    require(bounded or isinstance(acts, Discrete), f"{acts} is not a bounded Box: {advice}")


NAME = "async_reinforce"
# The settings tuned for each task. They replace Config's defaults, and flags replace both.
PRESETS: dict[str, dict] = {}

# --- utils: begin ---
import argparse
import csv
import hashlib
import json
import sys
import time
import warnings
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path

import tyro
from matplotlib.figure import Figure
from tqdm import tqdm

FILE = Path(globals().get("__file__", NAME))  # a notebook has no __file__, and so no CODE
TEXT = FILE.read_text("utf-8-sig", "replace") if FILE.is_file() else ""
CODE = hashlib.sha256(TEXT.encode()).hexdigest()[:16] if TEXT else None


def preset(env: str = Config.env, **overrides: Any) -> Config:
    task = env.split(":")[-1].split("/")[-1].split("-v")[0]  # whatever its version
    return Config(env, **PRESETS.get(task, {}) | overrides)


def flatten(space: Any, obs: Any) -> np.ndarray:
    """Gymnasium's own would read a state of -1 as the last, and 0.5 in an integer Box as 0."""
    if isinstance(space, gym.spaces.Box):
        return np.asarray(obs).reshape(space.low.size)
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        keys: Any = space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
        return np.concatenate([flatten(space[key], obs[key]) for key in keys])
    if obs not in space:
        raise ValueError(f"the observation {obs} is not in {space}")
    return np.asarray(gym.spaces.flatten(space, obs), float)


def make_env(config: Config) -> Any:
    warnings.filterwarnings("ignore", ".*(is out of date|settotalmass)")  # about the v4 tasks
    with suppress(ImportError):
        import_module("mujoco").set_mju_user_warning(warnings.warn)  # and not to MUJOCO_LOG.TXT
    if config.env.startswith("."):
        raise ImportError(f"{config.env} is a path: name a module, as in my_env:Mine-v0")
    if ":" in config.env:
        sys.path.insert(0, str(Path.cwd()))  # where my_env:Mine-v0 finds my_env.py
    env = gym.make(config.env, **{"disable_env_checker": True, **json.loads(config.env_kwargs)})
    space = env.observation_space
    flat = gym.spaces.flatten_space(space)
    return gym.wrappers.TransformObservation(env, lambda obs: flatten(space, obs), flat)


def starts(config: Config, purpose: int, count: int) -> list[int]:
    """Seeds for episodes. Purpose 1 evaluates, and 2 scores. Training uses neither."""
    return np.random.default_rng([config.seed, 0, purpose]).integers(2**31, size=count).tolist()


def evaluate(env: Any, policy: Policy, seeds: list[int]) -> dict[str, Any]:
    if hasattr(env, "remotely"):  # it is in another process
        return env.remotely(evaluate, policy, seeds)
    env, returns, lengths = Guarded(env), np.zeros(len(seeds)), np.zeros(len(seeds))
    for i, seed in enumerate(seeds):
        policy.reset()
        obs, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(policy(obs))
            returns[i] += reward
        lengths[i] = env.length
    if "eval_columns" in globals():  # a script may add columns of its own
        return {"eval_return": returns} | eval_columns(policy, returns, lengths)  # type: ignore
    return {"eval_return": returns}


def match(env: gym.Env, rivals: list[Policy], seeds: list[int]) -> np.ndarray:
    """Returns, as (seeds, rivals). The rivals take turns, in case the task is still changing."""
    if hasattr(env, "remotely"):  # it is in another process
        return env.remotely(match, rivals, seeds)
    return np.array(
        [[evaluate(env, x, [seed])["eval_return"][0] for x in rivals] for seed in seeds]
    )


class StatCollector(list):
    """A run's rows, in which each column is a named series. It saves them, and draws them."""

    def __init__(self, config: Config) -> None:
        self.folder = Path(config.out or f"runs/{NAME}-{time.time_ns()}")
        if (self.folder / "progress.csv").exists():
            raise FileExistsError(f"{self.folder} already holds a run: choose another --out")
        settings = {"script": NAME, "file": FILE.stem, "code": CODE} | vars(config) | {"out": None}
        for name, x in settings.items():
            is_plain = np.isscalar(x) or isinstance(x, tuple | list | dict | None)
            require(is_plain, f"the setting {name} cannot be saved: use a number, text or a tuple")
        self.settings = json.dumps(settings, indent=2, default=np.generic.item)
        self.best: dict = {}  # the state with the highest evaluation
        self.best_return = -np.inf

    def start(self, columns: list[str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "config.json", "x") as file:  # "x" fails if a run has been first
            file.write(self.settings.replace('"goal": Infinity', '"goal": 1e999'))  # valid JSON
        self.file = open(self.folder / "progress.csv", "x", 1, "utf-8", newline="")  # noqa: SIM115
        first = ["iteration", "steps", "episodes", "seconds", "train_return", "eval_return"]
        self.log = csv.DictWriter(self.file, dict.fromkeys(first + columns))
        self.log.writeheader()
        tqdm.write(f"Writing to {self.folder}")

    def add(self, row: dict, state: dict) -> None:
        require(all(np.isfinite(x).all() for x in state.values()), "the weights diverged")
        require(not any(name.startswith("best_") for name in state), "rename Policy's best_ field")
        if not self:
            self.start(list(row))
        require(set(row) <= set(self.log.fieldnames), "give every column in the first row, as NaN")
        row = {"iteration": len(self) + 1} | {name: x for name, x in row.items() if x == x}
        self.log.writerow(row)  # where a value was NaN, its cell is empty
        score, self.latest = row.get("eval_return", np.nan), state
        if score >= self.best_return:
            self.best, self.best_return = state, score
        self.append(row)
        if "eval_return" in row:
            with suppress(PermissionError):  # a virus scanner may have it open: try next time
                self.save()

    def save(self) -> None:
        arrays: dict = self.latest | {"format_version": 2, "best_return": self.best_return}
        arrays |= {f"best_{name}": x for name, x in self.best.items()}
        np.savez(self.folder / "draft.npz", **arrays)
        (self.folder / "draft.npz").replace(self.folder / "checkpoint.npz")  # whole, or not at all

    def draw(self, axes: Any, name: str, against: str = "steps") -> None:
        known = [row for row in self if name in row]
        axes.plot([row[against] for row in known], [row[name] for row in known], ".-", label=name)

    def close(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if not self:
            return
        self.file.close()
        self.save()
        if error:
            (self.folder / "error.txt").write_text(ascii(error))
        figure = Figure(layout="constrained")
        axes = figure.add_subplot(xlabel="training steps", ylabel="return")
        self.draw(axes, "train_return")
        self.draw(axes, "eval_return")
        axes.legend()
        figure.savefig(self.folder / "curve.png")
        if "draw_pictures" in globals():  # a script may add its own
            draw_pictures(self.folder, self)  # type: ignore


def run(config: Config) -> Path:
    """Train, and leave the settings, the log, the best policy and its score in a new folder."""
    stats, due, training, start = StatCollector(config), 0, np.nan, time.monotonic()
    with ExitStack() as stack:  # closes and saves on the way out, also after Ctrl-C or an error
        eval_env = stack.enter_context(make_env(config))
        drifts = eval_env.has_wrapper_attr("update_running_mean")  # each copy would in its own way
        require(not drifts, "remove NormalizeObservation and NormalizeReward, or scores are wrong")
        if "training_envs" in globals():  # a script may train on several
            env, *more_envs = [stack.enter_context(x) for x in training_envs(config)]  # type: ignore
        else:
            env, more_envs = stack.enter_context(make_env(config)), []
        stack.push(stats.close)
        bar = stack.enter_context(tqdm(total=config.steps, unit="step", disable=None, leave=False))
        seeds = starts(config, 1, config.eval_episodes)
        for row, policy in train(env, config, *more_envs):
            judges_itself = "eval_return" in row
            if row["steps"] >= min(due, config.steps) and not judges_itself:
                results = evaluate(eval_env, policy, seeds)
                row = row | {name: np.mean(values) for name, values in results.items()}
            due = (row["steps"] // config.eval_every + 1) * config.eval_every
            stats.add({"seconds": round(time.monotonic() - start, 3)} | row, policy.state())
            bar.update(row["steps"] - bar.n)
            training = stats[-1].get("train_return", training)
            if (score := stats[-1].get("eval_return")) is not None:
                bar.write(
                    f"{row['steps']:,} steps: training {training:.2f}, evaluation {score:.2f}"
                )
                if score >= config.goal:
                    break

        # A task may change as it trains, so the rivals meet on the task as training has left it.
        require(stats.best, "no row had a number for its eval_return")
        last, best = [make_policy(eval_env, config, x) for x in [stats.latest, stats.best]]
        if stats.best is not stats.latest and not judges_itself:
            best = [last, best][match(env, [last, best], seeds).mean(0).argmax()]
        if "challenge" in globals():  # a script may have more rivals
            best = challenge(env, config, best, last)  # type: ignore
        stats.best = best.state()
        saved = make_policy(eval_env, config, stats.best)  # just as load_policy will give it
        returns = evaluate(env, saved, starts(config, 2, 20))["eval_return"]
    result = {"mean": returns.mean(), "std": returns.std(), "episodes": len(returns)}
    (stats.folder / "score.json").write_text(json.dumps(result))
    how = ", sampling its actions" if stats.best.get("samples") else ""
    print(
        f"Score: {returns.mean():.2f} ± {returns.std():.2f} on {len(returns)} fresh episodes{how}"
    )
    print(f'Run folder: {stats.folder}\nWatch it: python tools/watch.py "{stats.folder}"')
    return stats.folder


def load_policy(run_dir: str | Path) -> Any:
    """A run's best policy, from the environment's own observation to a valid action."""
    saved = dict(np.load(Path(run_dir, "checkpoint.npz")))
    require(saved["format_version"] == 2, "an older format: convert it with tools/upgrade.py")
    settings = json.loads(Path(run_dir, "config.json").read_bytes())
    require(settings.pop("script") == NAME, f"{run_dir} is not a run of {NAME}")
    config = Config(**{name: x for name, x in settings.items() if name not in ["file", "code"]})
    module = config.env.rpartition(":")[0].replace(".", "/")  # what gym.make would import
    homes = [x.resolve() for root in [".", *sys.path] for x in Path(root, module, "_").parents]
    require(not module or Path(run_dir).resolve() not in homes, "env imports from the run folder")
    del saved["best_return"]
    best = {name.removeprefix("best_"): x for name, x in saved.items() if name.startswith("best_")}
    with make_env(config) as env:
        policy = make_policy(env, config, best)
    act: Any = lambda obs: policy(env.observation(obs))  # noqa: E731
    act.reset = policy.reset
    return act


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):  # a pipe's encoding may have no Greek
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    args = [] if "kernel_launcher" in sys.argv[0] else sys.argv[1:]  # a notebook has no flags
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--env", default=Config.env)  # the task chooses the other flags' defaults
    mistakes = gym.error.Error, ImportError, FileExistsError, NotADirectoryError, PermissionError
    try:
        run(tyro.cli(Config, args=args, default=preset(first.parse_known_args(args)[0].env)))
    except (*mistakes, KeyboardInterrupt) as error:
        sys.exit(f"Stopped: {str(error) or 'interrupted'}")


# --- utils: end ---

if __name__ == "__main__":
    main()
