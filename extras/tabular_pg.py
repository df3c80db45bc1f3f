# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "mujoco<4.3", "matplotlib", "tqdm", "tyro>=1",
#     "pygame-ce; python_version<'3.14'",
#     "box2d; python_version<'3.14' and platform_machine!='aarch64'"]
# ///
"""Policy gradient on a table: the smallest REINFORCE, with Nesterov momentum.

Williams (1992), "Simple statistical gradient-following algorithms for connectionist
reinforcement learning". The form of momentum is from Sutskever et al. (2013). θ has a row of
logits for each state. Each iteration looks ahead along the velocity v, plays K episodes with the
policy that it finds there, and takes the gradient there too. Its page is docs/extras.md.

    (1)  π(a|s) = softmax(θ_s)_a,  so  ∇_θs log π(a|s) = onehot(a) - π(·|s)
    (2)  G_t = r_t + γ G_t+1
    (3)  g = 1/K Σ_episodes Σ_t (G_t - b(s_t)) ∇ log π(a_t|s_t)
    (4)  v ← β v + α g(θ + β v),  θ ← θ + v             β = 0 is plain ascent
    (5)  perplexity = exp(entropy of π),  KL = Σ_a π_old log(π_old / π)

b(s) is the mean G from s in the last batch that saw s. Eq. (5) averages over the batch's states.
A perplexity that falls to 1 at once means that α is too large.

    python extras/tabular_pg.py
    python extras/tabular_pg.py --momentum 0
"""

import json
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, flatdim
from numpy import ndarray as Array


@dataclass
class Config:
    """The defaults. A task's entry in PRESETS replaces them, and flags replace both."""

    env: str = "FrozenLake-v1"  # Gymnasium id; its observations and actions must be Discrete
    seed: int = 0  # decides the whole run
    steps: int = 1_000_000  # training steps in the environment
    batch_episodes: int = 100  # K, episodes in each iteration
    step_size: float | None = None  # α, the learning rate; if None, it suits the size of G - b
    momentum: float = 0.95  # β, the share of the velocity that is kept
    gamma: float = 1.0  # γ, the discount
    env_kwargs: str = "{}"  # JSON, passed to gym.make
    eval_every: int = 100_000  # steps between evaluations; 1 means after every iteration
    eval_episodes: int = 300  # episodes in an evaluation
    eval_actions: Literal["auto", "greedy", "sampled"] = "auto"  # auto samples if clearly better
    goal: float = np.inf  # stop once an evaluation reaches this return, even a lucky one
    out: str | None = None  # the run folder; by default a fresh one under runs/

    def __post_init__(self) -> None:
        check_settings(self)


def log_softmax(theta: np.ndarray) -> np.ndarray:
    """Eq. (1), as log π. It has a row for each row of `theta`."""
    return theta - np.logaddexp.reduce(theta, axis=1, keepdims=True)


def reward_to_go(rewards: list[float], gamma: float) -> np.ndarray:
    """Eq. (2), for each step of one episode."""
    returns = np.zeros(len(rewards))
    later = 0.0
    for t in reversed(range(len(rewards))):
        later = rewards[t] + gamma * later
        returns[t] = later
    return returns


def policy_gradient(
    theta: np.ndarray,
    states: np.ndarray,
    actions: np.ndarray,
    advantages: np.ndarray,
    episodes: int,
) -> np.ndarray:
    """Eq. (3). The three arrays have an entry for each step, and `advantages` is G - b."""
    pi = np.exp(theta - np.logaddexp.reduce(theta, axis=1, keepdims=True))
    gradient = np.zeros_like(theta)
    for state, action, advantage in zip(states, actions, advantages):
        gradient[state, action] += advantage
        gradient[state] -= advantage * pi[state]
    return gradient / episodes


def look_ahead(theta: np.ndarray, velocity: np.ndarray, momentum: float) -> np.ndarray:
    """Eq. (4), the point where the gradient is taken."""
    return theta + momentum * velocity


def nesterov_step(
    theta: np.ndarray, velocity: np.ndarray, gradient: np.ndarray, step_size: float, momentum: float
) -> tuple[np.ndarray, np.ndarray]:
    """Eq. (4), the new θ and v, given the gradient at the look-ahead point."""
    velocity = momentum * velocity + step_size * gradient
    return theta + velocity, velocity


def perplexity(theta: np.ndarray, visits: np.ndarray) -> float:
    """Eq. (5), how many actions the policy is in effect choosing among."""
    log_probs = theta - np.logaddexp.reduce(theta, axis=1, keepdims=True)
    entropies = -(np.exp(log_probs) * log_probs).sum(1)
    return np.exp(np.average(entropies, weights=visits))


def table_kl(old_theta: np.ndarray, theta: np.ndarray, visits: np.ndarray) -> float:
    """Eq. (5), how far the policy has moved."""
    old = old_theta - np.logaddexp.reduce(old_theta, axis=1, keepdims=True)
    new = theta - np.logaddexp.reduce(theta, axis=1, keepdims=True)
    return np.average((np.exp(old) * (old - new)).sum(1), weights=visits)


@dataclass
class Episode:
    states: list[int]
    actions: list[int]
    rewards: list[float]


def rollout(env: Any, pi: Array, rng: np.random.Generator) -> Episode:
    """One episode. `pi` has a row of chances for each state."""
    obs, _ = env.reset(seed=int(rng.integers(2**31)))
    states, actions, rewards = [], [], []
    terminated = truncated = False
    while not (terminated or truncated):
        state = to_state(env.observation_space, obs)
        action = rng.choice(pi.shape[1], p=pi[state])
        obs, reward, terminated, truncated, _ = env.step(to_env(env.action_space, action))
        states.append(state)
        actions.append(action)
        rewards.append(reward)
    return Episode(states, actions, rewards)


def train(env: Any, config: Config, state: dict | None = None) -> Iterator:
    """After each iteration, `yield` hands the caller a row of the log and the policy."""
    policy = make_policy(env, config, state)
    env = Guarded(env)
    while policy.steps < config.steps:
        rng = np.random.default_rng([config.seed, policy.steps])  # so that resuming changes nothing
        ahead = look_ahead(policy.theta, policy.velocity, config.momentum)
        pi = np.exp(log_softmax(ahead))
        batch = [rollout(env, pi, rng) for _ in range(config.batch_episodes)]
        states = np.concatenate([episode.states for episode in batch])
        actions = np.concatenate([episode.actions for episode in batch])
        rewards = np.concatenate([episode.rewards for episode in batch])
        returns = np.concatenate([reward_to_go(episode.rewards, config.gamma) for episode in batch])

        advantages = returns - policy.baseline[states]
        gradient = policy_gradient(ahead, states, actions, advantages, len(batch))
        step_size = config.step_size
        if step_size is None:  # 0.2 suits returns from 0 to 1, and g grows with the advantages
            step_size = 0.2 / max(1, abs(advantages).max())
        theta, velocity = nesterov_step(
            policy.theta, policy.velocity, gradient, step_size, config.momentum
        )
        # The baseline is fitted after it is used. One that had seen these returns would add bias.
        baseline = policy.baseline.copy()
        for seen in np.unique(states):
            baseline[seen] = returns[states == seen].mean()

        visits = np.bincount(states, minlength=len(theta))
        steps, episodes = policy.steps + len(rewards), policy.episodes + len(batch)
        row = {"steps": steps, "episodes": episodes, "train_return": rewards.sum() / len(batch)}
        row.update(perplexity=perplexity(theta, visits), kl=table_kl(policy.theta, theta, visits))
        policy = replace(policy, theta=theta, velocity=velocity, baseline=baseline)
        policy = replace(policy, steps=steps, episodes=episodes)
        yield row, policy


# The algorithm ends here. What follows fits it to any task, and saves what it learns.
@dataclass
class Policy:
    """All that is learned. Calling it gives the action for one observation."""

    observation_space: gym.Space
    space: Any  # of actions
    seed: int  # of its own random numbers
    theta: Array  # (states, actions)
    velocity: Array  # v, of the same shape
    baseline: Array  # b, for each state
    steps: int = 0
    episodes: int = 0
    samples: bool = False  # or else it plays the likeliest action

    def __post_init__(self) -> None:
        self.steps, self.episodes = int(self.steps), int(self.episodes)  # a state holds arrays
        self.rng = np.random.default_rng([self.seed, 0, 5])

    def __call__(self, obs: int | Array) -> int:
        state = to_state(self.observation_space, obs)
        if not self.samples:
            return to_env(self.space, int(self.theta[state].argmax()))
        (chances,) = np.exp(log_softmax(self.theta[[state]]))
        return to_env(self.space, self.rng.choice(len(chances), p=chances))

    def reset(self) -> None:
        """Called as each episode starts. If you give the policy a memory, clear it here."""

    def state(self) -> dict[str, Array]:
        unsaved = ["observation_space", "space", "seed"]
        if not self.samples:
            unsaved.append("samples")
        names = [field.name for field in fields(self) if field.name not in unsaved]
        return {name: np.array(getattr(self, name)) for name in names}


def make_policy(env: gym.Env, config: Config, state: dict | None = None) -> Policy:
    """The policy that was saved as `state`, or else one that has learned nothing."""
    sees, acts = env.observation_space, env.action_space
    require(isinstance(acts, Discrete), f"a table needs Discrete actions: for {acts}, use PPO")
    if state:
        policy = Policy(sees, acts, config.seed, **state)
    else:
        shape = flatdim(sees), flatdim(acts)
        theta, velocity, baseline = np.zeros(shape), np.zeros(shape), np.zeros(flatdim(sees))
        policy = Policy(sees, acts, config.seed, theta, velocity, baseline)
    if config.eval_actions != "auto":
        policy.samples = config.eval_actions == "sampled"
    return policy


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


def to_state(space: gym.Space, obs: int | Array) -> int:
    """The table's row for a Discrete observation, which may come flattened: a 1 among zeros."""
    numbers = to_vector(space, obs)
    state = int(numbers.argmax())
    one_hot = numbers[state] == 1 and np.count_nonzero(numbers) == 1
    require(one_hot, "a table needs Discrete observations: for others, use PPO")
    return state


def to_vector(space: Any, obs: Any) -> Array:
    """Gymnasium's flatten alone would read a state of -1 as the last."""
    if isinstance(space, Box):
        return np.reshape(obs, space.low.size)
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        keys: Any = space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
        return np.concatenate([to_vector(space[key], obs[key]) for key in keys])
    if obs not in space:
        raise ValueError(f"the observation {obs} is not in {space}")
    return np.asarray(gym.spaces.flatten(space, obs))


def to_env(space: Any, action: int) -> int:
    """A choice by its index. A Discrete space need not start at 0."""
    return int(space.start) + action


class Guarded:
    """The same task, with a stop at the faults that would spoil a run in silence.

    Observations pass as they are, and to_state checks them.
    """

    def __init__(self, env: Any, limit: float = 100_000) -> None:
        self.env, self.limit = env, limit
        self.observation_space, self.action_space = env.observation_space, env.action_space

    unwrapped = property(lambda self: self.env.unwrapped)

    def reset(self, **keywords: Any) -> tuple:
        self.length = 0
        return self.env.reset(**keywords)

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = np.array(reward).item()
        require(abs(reward) < np.inf, "the environment returned NaN or infinity")
        self.length += 1
        remedy = """add TimeLimit, or --env-kwargs '{"max_episode_steps": 1000}'"""
        require(self.length <= self.limit, f"an episode does not end: {remedy}")
        return obs, reward, terminated, truncated, info


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_settings(config: Config) -> None:
    check_ranges(config, above_zero="batch_episodes", from_zero="momentum", up_to_one="gamma")
    require(config.step_size is None or 0 < config.step_size < np.inf, "step_size must be above 0")
    require(config.momentum < 1, "momentum must be below 1")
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


NAME = "tabular_pg"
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
