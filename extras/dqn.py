# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "mujoco<4.3", "matplotlib", "tqdm", "tyro>=1",
#     "torch>=2.6", "pygame-ce; python_version<'3.14'",
#     "box2d; python_version<'3.14' and platform_machine!='aarch64'"]
# ///
"""Deep Q-Network: learn each action's value from a replay buffer, and take the best action.

Mnih et al. (2015), "Human-level control through deep reinforcement learning". Double DQN is from
van Hasselt et al. (2015), arXiv:1509.06461. The lesson is docs/dqn.md.

    (1)  a = argmax_a Q(s, a), or with chance ε a random action
    (2)  v' = Q'(s', a'),  a' = argmax_a Q(s', a)       with --no-double, Q' also picks a'
    (3)  y = r + γ (1 - done) v'                        Q minimises mean (Q(s, a) - y)²
    (4)  θ' ← (1 - τ) θ' + τ θ                          Q' is a slow copy, the target network

    python extras/dqn.py
    python extras/dqn.py --env Acrobot-v1
    python extras/dqn.py --env LunarLander-v3
"""

import json
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, flatdim
from numpy import ndarray as Array
from torch import Tensor, nn


@dataclass
class Config:
    """The defaults. A task's entry in PRESETS replaces them, and flags replace both."""

    env: str = "CartPole-v1"  # Gymnasium id; its actions must be Discrete
    seed: int = 0  # decides the whole run
    steps: int = 60_000  # training steps in the environment
    step_size: float = 0.005  # α, Adam's learning rate at the start; it falls to 0 by the end
    gamma: float = 0.99  # γ, the discount
    tau: float = 0.1  # τ, how fast the target network follows
    epsilon: float = 0.05  # ε, which starts at 1 and falls to this within a fifth of the run
    double: bool = True  # double DQN, against overestimation
    update_every: int = 8  # steps played for each gradient step
    minibatch: int = 256  # transitions in each gradient step
    buffer_size: int = 100_000  # transitions in the replay buffer
    warmup: int = 1000  # steps played before the first update
    layers: int = 2  # hidden layers
    hidden: int = 64  # the width of each
    layer_norm: bool = True  # after each, against overestimation
    env_kwargs: str = "{}"  # JSON, passed to gym.make
    eval_every: int = 5000  # steps between evaluations; 1 means after every iteration
    eval_episodes: int = 10  # episodes in an evaluation
    goal: float = np.inf  # stop once an evaluation reaches this return, even a lucky one
    out: str | None = None  # the run folder; by default a fresh one under runs/

    def __post_init__(self) -> None:
        check_settings(self)


def mlp(inputs: int, widths: list[int], outputs: int, layer_norm: bool = False) -> nn.Sequential:
    """ReLU layers, then a linear one. With `layer_norm`, odd inputs cannot give huge outputs."""
    network = nn.Sequential()
    for width in widths:
        network.append(nn.Linear(inputs, width))
        if layer_norm:
            network.append(nn.LayerNorm(width, elementwise_affine=False))
        network.append(nn.ReLU())
        inputs = width
    return network.append(nn.Linear(inputs, outputs))


def make_critic(env: gym.Env, config: Config) -> nn.Module:
    """Q: from an observation to a value for each action."""
    inputs, outputs = flatdim(env.observation_space), flatdim(env.action_space)
    return mlp(inputs, [config.hidden] * config.layers, outputs, config.layer_norm)


def explore(values: torch.Tensor, epsilon: float, rng: np.random.Generator) -> int:
    """Eq. (1), ε-greedy: an action's index. `values` has Q(s, a) for each action."""
    return int(rng.integers(len(values)) if rng.random() < epsilon else values.argmax())


def next_value(next_q: torch.Tensor, slow_next_q: torch.Tensor, double: bool) -> torch.Tensor:
    """Eq. (2), one value a row. The arguments are Q(s', ·) and Q'(s', ·), as (batch, actions)."""
    best = (next_q if double else slow_next_q).argmax(1)
    return slow_next_q[torch.arange(len(best)), best]


def td_target(
    rewards: torch.Tensor, terminated: torch.Tensor, next_q: torch.Tensor, gamma: "Any"
) -> torch.Tensor:
    """Eq. (3). `terminated`, the done mask, is 1 or 0. A time-out is 0, and so bootstraps."""
    return rewards + gamma * (1 - terminated) * next_q


def polyak(slow: torch.Tensor, fast: torch.Tensor, tau: float) -> torch.Tensor:
    """Eq. (4), a target network's new weights."""
    return (1 - tau) * slow + tau * fast


@torch.no_grad()
def follow(target: nn.Module, network: nn.Module, tau: float) -> None:
    """Move every weight of a target network a little towards the trained network's."""
    for slow, fast in zip(target.parameters(), network.parameters()):
        slow.copy_(polyak(slow, fast, tau))


class ReplayBuffer:
    """The newest `size` transitions, in an array for each part of a transition."""

    def __init__(self, size: int) -> None:
        self.size, self.added = size, 0
        self.arrays: list[Array] = []

    def add(self, *transition: Any) -> None:
        if not self.arrays:  # the first transition shows the shapes
            self.arrays = [np.zeros((self.size, *np.shape(x)), np.float32) for x in transition]
        for array, part in zip(self.arrays, transition):
            array[self.added % self.size] = part  # once full, this replaces the oldest
        self.added += 1

    def sample(self, count: int | tuple, rng: np.random.Generator) -> list[Array]:
        rows = rng.integers(min(self.added, self.size), size=count)
        return [array[rows] for array in self.arrays]


class Learner:
    """The critic Q, its target network, and the update that trains them."""

    def __init__(self, policy: "Policy", config: Config) -> None:
        self.config, self.critic = config, policy.network
        self.target_critic = deepcopy(self.critic)
        self.optimizer = critic_adam([self.critic], config.step_size)
        self.log = {"critic_loss": np.nan, "mean_q": np.nan}  # of the latest minibatch

    def update(self, batch: list[Array]) -> None:
        obs, actions, rewards, next_obs, terminated = map(torch.from_numpy, batch)
        with torch.no_grad():
            next_q, slow_next_q = self.critic(next_obs), self.target_critic(next_obs)
            next_values = next_value(next_q, slow_next_q, self.config.double)
            targets = td_target(rewards, terminated, next_values, self.config.gamma)
        q = self.critic(obs)[torch.arange(len(obs)), actions.long()]  # of the actions taken
        critic_loss = nn.functional.mse_loss(q, targets)
        self.optimizer.zero_grad()
        critic_loss.backward()
        self.optimizer.step()
        self.log = {"critic_loss": critic_loss.item(), "mean_q": q.mean().item()}
        follow(self.target_critic, self.critic, self.config.tau)


def train(env: Any, config: Config, state: dict | None = None) -> Iterator:
    """After each iteration, `yield` hands the caller a row of the log and the policy."""
    torch.manual_seed(config.seed)
    torch.set_num_threads(1)  # more threads only slow such small networks down
    policy = make_policy(env, config, state)
    env = Guarded(env)
    learner, replay = Learner(policy, config), ReplayBuffer(config.buffer_size)
    rng = np.random.default_rng([config.seed, policy.steps])
    steps, learning = policy.steps, False
    while steps < config.steps:  # an iteration is one episode
        progress = steps / config.steps
        epsilon = max(config.epsilon, 1 - 5 * progress)
        # With a constant α, it would keep forgetting what it had learned.
        for group in learner.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * (1 - progress)
        obs, _ = env.reset(seed=int(rng.integers(2**31)))
        start_q = learner.critic(tensor(obs)).max().item()  # for the log
        rewards = []
        terminated = truncated = False
        while not (terminated or truncated):
            with torch.no_grad():
                action = explore(learner.critic(tensor(obs)), epsilon, rng)
            next_obs, reward, terminated, truncated, _ = env.step(to_env(env.action_space, action))
            steps += 1
            rewards.append(reward)
            replay.add(obs, action, reward, next_obs, terminated)
            obs = next_obs

            if not learning and replay.added >= config.warmup:
                size_critic(learner, replay.sample(1000, rng))  # start Q near this task's returns
                learning = True
            if learning and steps % config.update_every == 0:
                learner.update(replay.sample(config.minibatch, rng))

        policy.steps = steps
        policy.episodes += 1
        row = {"steps": steps, "episodes": policy.episodes, "train_return": sum(rewards)}
        # What Q promised at the start, beside the discounted return that followed.
        start_return = np.dot(rewards, config.gamma ** np.arange(len(rewards)))
        row.update(epsilon=epsilon, start_q=start_q, start_return=start_return)
        row.update(learner.log)
        yield row, deepcopy(policy)  # a copy, which stays as it is from now on


# The algorithm ends here. What follows fits it to any task, and saves what it learns.
class Policy(nn.Module):
    """What is saved. Calling it gives the action with the highest Q; training calls its network."""

    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__()
        self.space, self.steps, self.episodes = env.action_space, 0, 0
        self.network = make_critic(env, config)

    @torch.no_grad()
    def forward(self, obs: Array) -> int:
        require(np.ndim(obs) == 1, "give the policy one observation at a time")
        values = self.network(tensor(obs))
        require(not values.isnan().any(), "the weights diverged, or an observation is NaN")
        return to_env(self.space, int(values.argmax()))

    def reset(self) -> None:
        """Called as each episode starts. If you give the policy a memory, clear it here."""

    def state(self) -> dict[str, Array]:
        weights = {name: x.numpy().copy() for name, x in self.state_dict().items()}
        return weights | {"steps": np.array(self.steps), "episodes": np.array(self.episodes)}


def make_policy(env: gym.Env, config: Config, state: dict | None = None) -> Policy:
    """The policy that was saved as `state`, or else one that has learned nothing."""
    check_spaces(env)
    require(isinstance(env.action_space, Discrete), "DQN needs Discrete actions: try TD3")
    if not state:
        return Policy(env, config)
    with torch.random.fork_rng([]):  # loading must not use up a seeded run's random numbers
        policy = Policy(env, config)
    saved = {name: torch.tensor(x) for name, x in state.items()}
    policy.steps, policy.episodes = int(saved.pop("steps")), int(saved.pop("episodes"))
    policy.load_state_dict(saved)
    return policy


def to_env(space: Any, action: int) -> int:
    """A choice by its index. A Discrete space need not start at 0."""
    return int(space.start) + action


def tensor(values: object) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))


@torch.no_grad()
def size_critic(learner: Learner, batch: list[Array]) -> None:
    """Fit Q to the size of this task's returns, before its first update."""
    obs, _, rewards, _, terminated = map(torch.from_numpy, batch)
    discounts = learner.config.gamma * (1 - terminated)
    q = learner.critic(obs).mean()  # the max of an untrained Q would make the level far too high
    errors = rewards + discounts * q - q
    size_outputs([learner.critic, learner.target_critic], learner.optimizer, errors, discounts)


def output_layer(network: nn.Module) -> nn.Linear:
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]


def critic_adam(critics: Any, step_size: float) -> torch.optim.Optimizer:
    """Adam, with a learning rate of its own for the output layers. `fused` is just quicker."""
    last = [weights for critic in critics for weights in output_layer(critic).parameters()]
    rest = [weights for x in critics for weights in x.parameters() if weights not in set(last)]
    groups = [{"params": rest, "initial_lr": step_size}, {"params": last, "initial_lr": step_size}]
    return torch.optim.Adam(groups, step_size, fused=True)


@torch.no_grad()
def size_outputs(critics: list, optimizer: Any, errors: Tensor, discounts: Tensor) -> None:
    """Start Q at the task's mean value, and let its output move as far as the returns vary.

    Adam moves a weight by about α a step. So Q would otherwise spend thousands of updates on
    reaching -300, say, and until then would not tell one action from another.
    """
    shift, spread = level_and_spread(errors.cpu().numpy(), discounts.cpu().numpy())
    for critic in critics:
        if output_layer(critic).bias is not None:
            output_layer(critic).bias.add_(shift)
    optimizer.param_groups[-1]["lr"] *= spread
    optimizer.param_groups[-1]["initial_lr"] *= spread


def level_and_spread(errors: Array, discounts: Array) -> tuple[float, float]:
    """What to add to every Q so that the errors y - Q average 0, and their spread, at least 1."""
    # Adding c to Q adds discount × c to y, so it takes (1 - discount) c off an error.
    shift = errors.mean() / max(1 - discounts.mean(), 0.001)
    return float(shift), max(1.0, float(np.std(errors - (1 - discounts) * shift)))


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


def check_settings(config: Config) -> None:
    sizes = "step_size tau update_every minibatch buffer_size hidden"
    check_ranges(config, sizes, from_zero="warmup layers", up_to_one="gamma tau epsilon")
    require(config.steps > config.warmup, "steps must be above warmup, or nothing is learned")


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


NAME = "dqn"
# The settings tuned for each task. They replace Config's defaults, and flags replace both.
PRESETS: dict[str, dict] = {
    "Acrobot": dict(steps=40_000, eval_episodes=20),
    # With slower targets and older data, some seeds learn to hover and never land.
    "LunarLander": dict(
        steps=180_000,
        step_size=0.002,
        tau=0.2,
        epsilon=0.2,
        update_every=4,
        minibatch=128,
        buffer_size=30_000,
        hidden=128,
        layer_norm=False,
        eval_every=10_000,
        eval_episodes=20,
    ),
}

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
