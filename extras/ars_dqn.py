# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "mujoco<4.3", "matplotlib", "tqdm", "tyro>=1",
#     "torch>=2.6", "pygame-ce; python_version<'3.14'",
#     "box2d; python_version<'3.14' and platform_machine!='aarch64'"]
# ///
"""ARS feeding a DQN: one learner acts, and another learns only from watching it.

ARS (arXiv:1803.07055) searches for a linear policy, the teacher, and every transition that it plays
goes into a replay buffer. A double DQN (arXiv:1509.06461) learns from that buffer and adds nothing
to it. It can, because Eq. (3) holds whoever chose the action. That is what off-policy means.
In the log, train_return is ARS's, and dqn_return the DQN's. Its page is docs/extras.md.

    (1)  θ ← θ + α / (b σ_R) Σ (r+ - r-) δ              over the best b directions δ, as in ars.py
    (2)  v' = Q'(s', a'),  a' = argmax_a Q(s', a)       Q picks a' and Q' rates it
    (3)  y = r + γ (1 - done) v'                        Q minimises mean (Q(s, a) - y)²
    (4)  Q' ← (1 - τ) Q' + τ Q, weight by weight        Q' is a slow copy, the target network

    python extras/ars_dqn.py
    python extras/ars_dqn.py --step-size 0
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
from gymnasium.wrappers.utils import update_mean_var_count_from_moments as merge_stats
from numpy import ndarray as Array
from torch import Tensor, nn


@dataclass
class Config:
    """The defaults. A task's entry in PRESETS replaces them, and flags replace both."""

    env: str = "CartPole-v1"  # Gymnasium id; its actions must be Discrete
    seed: int = 0  # decides the whole run
    steps: int = 60_000  # training steps in the environment, all of them by ARS
    directions: int = 8  # N, directions tried in each iteration
    top: int = 4  # b, directions kept
    step_size: float = 0.1  # α, ARS's learning rate; with 0, the teacher never learns
    noise: float = 0.3  # ν, the size of a perturbation
    critic_step_size: float = 0.001  # Adam's learning rate for the DQN
    weight_decay: float = 0.5  # keeps Q smooth, since it can never try what it overrates
    gamma: float = 0.95  # γ, the discount
    tau: float = 0.02  # τ, how fast the target network follows
    updates_per_step: float = 0.2  # the DQN's gradient steps for each step that ARS plays
    minibatch: int = 128  # transitions in each gradient step
    buffer_size: int = 100_000  # transitions in the replay buffer
    hidden: int = 64  # the width of both hidden layers
    env_kwargs: str = "{}"  # JSON, passed to gym.make
    eval_every: int = 1  # steps between evaluations; 1 means after every iteration
    eval_episodes: int = 5  # episodes in an evaluation
    goal: float = np.inf  # stop once an evaluation reaches this return, even a lucky one
    out: str | None = None  # the run folder; by default a fresh one under runs/

    def __post_init__(self) -> None:
        check_settings(self)


def mlp(inputs: int, widths: list[int], outputs: int) -> nn.Sequential:
    """Tanh layers, then a linear one. Unlike ReLU, tanh levels off on states never seen before."""
    network = nn.Sequential()
    for width in widths:
        network.extend([nn.Linear(inputs, width), nn.Tanh()])
        inputs = width
    return network.append(nn.Linear(inputs, outputs))


def ars_step(directions: np.ndarray, returns: np.ndarray, top: int, step_size: float) -> np.ndarray:
    """Eq. (1), the change in θ. `directions` is (N, act, obs); `returns` is (N, 2), +δ first."""
    best = np.argsort(-returns.max(axis=1))[:top]
    if np.ptp(returns[best]) == 0:  # max - min is 0: the kept returns all tie, and so σ_R is 0
        return np.zeros_like(directions[0])
    total = sum((returns[i, 0] - returns[i, 1]) * directions[i] for i in best)
    return step_size / (top * returns[best].std()) * total


def next_value(next_q: torch.Tensor, slow_next_q: torch.Tensor) -> torch.Tensor:
    """Eq. (2), one value a row. The arguments are Q(s', ·) and Q'(s', ·), as (batch, actions)."""
    best = next_q.argmax(1)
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
        self.config, self.critic, self.target_critic = config, policy.critic, policy.network
        self.optimizer = critic_adamw(self.critic, config)
        self.log = {"critic_loss": np.nan, "mean_q": np.nan}  # of the latest minibatch

    def update(self, batch: list[Array]) -> None:
        obs, actions, rewards, next_obs, terminated = map(torch.from_numpy, batch)
        with torch.no_grad():
            next_q, slow_next_q = self.critic(next_obs), self.target_critic(next_obs)
            next_values = next_value(next_q, slow_next_q)
            targets = td_target(rewards, terminated, next_values, self.config.gamma)
        q = self.critic(obs)[torch.arange(len(obs)), actions.long()]  # of the actions taken
        critic_loss = nn.functional.mse_loss(q, targets)
        self.optimizer.zero_grad()
        critic_loss.backward()
        self.optimizer.step()
        self.log = {"critic_loss": critic_loss.item(), "mean_q": q.mean().item()}
        follow(self.target_critic, self.critic, self.config.tau)


def rollout(env: Any, theta: Array, seed: int, replay: ReplayBuffer) -> tuple[list[Array], float]:
    """Play one episode of a linear policy into the buffer. Gives its observations and return."""
    obs, _ = env.reset(seed=int(seed))
    observations, total = [], 0.0
    terminated = truncated = False
    while not (terminated or truncated):
        action = int((theta @ obs).argmax())
        next_obs, reward, terminated, truncated, _ = env.step(to_env(env.action_space, action))
        observations.append(obs)
        total += reward
        replay.add(obs, action, reward, next_obs, terminated)
        obs = next_obs
    return observations, total


def train(env: Any, config: Config, state: dict | None = None) -> Iterator:
    """After each iteration, `yield` hands the caller a row of the log and the policy."""
    torch.manual_seed(config.seed)
    torch.set_num_threads(1)  # more threads only slow such small networks down
    policy = make_policy(env, config, state)
    env = Guarded(env)
    learner, replay = Learner(policy, config), ReplayBuffer(config.buffer_size)
    rng = np.random.default_rng([config.seed, policy.steps])
    theta = policy.teacher.numpy()
    updates_due, learning = 0.0, False
    while policy.steps < config.steps:
        directions = rng.standard_normal((config.directions, *theta.shape))
        returns = np.zeros((config.directions, 2))
        seen = []  # an observation for each step
        for i, delta in enumerate(directions):
            seed = int(rng.integers(2**31))  # both signs share a start, so that luck cancels
            plus, returns[i, 0] = rollout(env, theta + config.noise * delta, seed, replay)
            minus, returns[i, 1] = rollout(env, theta - config.noise * delta, seed, replay)
            seen += plus + minus
        theta = theta + ars_step(directions, returns, config.top, config.step_size)
        policy.teacher = torch.tensor(theta)

        policy.normalizer.update(tensor(seen))
        if not learning:
            size_critic(learner, replay.sample(1000, rng))  # to this task's returns
            learning = True
        updates_due += config.updates_per_step * len(seen)
        while updates_due > 0:
            learner.update(replay.sample(config.minibatch, rng))
            updates_due -= 1

        policy.steps += len(seen)
        policy.episodes += returns.size
        row = {"steps": policy.steps, "episodes": policy.episodes, "train_return": returns.mean()}
        row.update(learner.log)
        yield row, deepcopy(policy)  # a copy, which stays as it is from now on


# The algorithm ends here. What follows fits it to any task, and saves what it learns.
class Policy(nn.Module):
    """What is saved. Calling it gives the action with the highest Q' for one observation."""

    def __init__(self, env: gym.Env, config: Config) -> None:
        super().__init__()
        self.space, self.steps, self.episodes = env.action_space, 0, 0
        inputs, outputs = flatdim(env.observation_space), flatdim(env.action_space)
        self.teacher: Tensor = nn.Buffer(torch.zeros(outputs, inputs).double())  # θ
        self.normalizer = Standardize(inputs)
        layers = mlp(inputs, [config.hidden, config.hidden], outputs)
        self.critic = nn.Sequential(self.normalizer, layers)  # Q
        # Q' is the one that acts, since its average of recent weights is the steadier.
        self.network = nn.Sequential(self.normalizer, deepcopy(layers))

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


def output_layer(network: nn.Module) -> nn.Linear:
    return [layer for layer in network.modules() if isinstance(layer, nn.Linear)][-1]


def critic_adamw(critic: nn.Module, config: Config) -> torch.optim.Optimizer:
    """Adam with weight decay, in three groups: hidden layers, output weights and output bias."""
    output = output_layer(critic)
    hidden = [weights for weights in critic.parameters() if weights not in set(output.parameters())]
    groups: list[dict] = [{"params": hidden}, {"params": [output.weight]}]
    if output.bias is not None:  # it holds Q's mean value, which decay would pull to 0
        groups.append({"params": [output.bias], "weight_decay": 0})
    return torch.optim.AdamW(groups, config.critic_step_size, weight_decay=config.weight_decay)


@torch.no_grad()
def size_critic(learner: Learner, batch: list[Array]) -> None:
    """Start Q at the task's mean value, and let its output move as far as the returns vary."""
    obs, actions, rewards, next_obs, terminated = map(torch.from_numpy, batch)
    discounts = learner.config.gamma * (1 - terminated)
    targets = rewards + discounts * learner.critic(next_obs).amax(1)
    errors = targets - learner.critic(obs)[torch.arange(len(obs)), actions.long()]
    shift, spread = level_and_spread(errors.numpy(), discounts.numpy())
    for critic in [learner.critic, learner.target_critic]:
        if output_layer(critic).bias is not None:
            output_layer(critic).bias.add_(shift)
    for group in learner.optimizer.param_groups[1:]:  # the output layer's
        group["lr"] *= spread
        group["weight_decay"] /= spread  # or else decay would hold Q to the same small range


def level_and_spread(errors: Array, discounts: Array) -> tuple[float, float]:
    """What to add to every Q so that the errors y - Q average 0, and their spread, at least 1."""
    # Adding c to Q adds discount × c to y, so it takes (1 - discount) c off an error.
    shift = errors.mean() / max(1 - discounts.mean(), 0.001)
    return float(shift), max(1.0, float(np.std(errors - (1 - discounts) * shift)))


class Standardize(nn.Module):
    """Takes the running mean off its input, and divides by the running standard deviation."""

    def __init__(self, size: int) -> None:
        super().__init__()
        # Buffers are saved with the weights, and no optimiser changes them.
        self.mean: Tensor = nn.Buffer(torch.zeros(size))
        self.std: Tensor = nn.Buffer(torch.ones(size))
        self.stats: Tensor = nn.Buffer(torch.zeros(3, size).double())  # mean, variance and count

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-10, 10)

    def update(self, sample: Tensor) -> None:
        x = sample.double().numpy()
        mean, var, count = self.stats.numpy()
        mean, var, count = merge_stats(mean, var, count, x.mean(0), x.var(0), len(x))
        self.stats = torch.tensor(np.array([mean, var, count]))
        centre, scale = whitening(mean, var)
        self.mean, self.std = tensor(centre), tensor(scale)


def whitening(mean: Array, var: Array) -> tuple[Array, Array]:
    """What to subtract, and to divide by. A constant has std 0, so it is only scaled down to ±1."""
    varies = np.sqrt(var) > 1e-7 + 1e-12 * abs(mean)
    return np.where(varies, mean, 0), np.where(varies, np.sqrt(var), np.maximum(abs(mean), 1))


def eval_columns(policy: Policy, returns: Array, lengths: Array) -> dict[str, Array]:
    """The DQN plays only to be measured. The utils section logs the mean at every evaluation."""
    return {"dqn_return": returns}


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
    sizes = "directions top noise critic_step_size tau updates_per_step minibatch buffer_size"
    check_ranges(
        config, f"{sizes} hidden", from_zero="step_size weight_decay", up_to_one="gamma tau"
    )
    require(config.top <= config.directions, "top must be at most directions")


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


NAME = "ars_dqn"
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
