# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "mujoco<4.3", "matplotlib", "tqdm", "tyro>=1",
#     "pygame-ce; python_version<'3.14'",
#     "box2d; python_version<'3.14' and platform_machine!='aarch64'"]
# ///
"""The cross-entropy method: draw policies from a Gaussian, and refit it to the best of them.

Szita and Lőrincz (2006), "Learning Tetris using the noisy cross-entropy method". The policy is the
matrix product θ obs, or a small network, and its score is its mean return.
The lesson is docs/cem.md.

    (1)  θ_i = θ + σ ε_i,  ε_i ~ N(0, I)        the population, i = 1 ... n; a σ for each weight
    (2)  the elite are the e of them with the highest scores
    (3)  θ ← the elite's mean,  σ² ← the elite's variance + z²

With --covariance full, a matrix C also says how the weights vary together:

    (4)  θ ← the elite's mean,  C ← the elite's covariance + z² I
    (5)  θ_i = θ + √C ε_i

    python extras/cem.py
    python extras/cem.py --env Swimmer-v4
    python extras/cem.py --covariance full
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, flatdim
from numpy import ndarray as Array


@dataclass
class Config:
    """The defaults. A task's entry in PRESETS replaces them, and flags replace both."""

    env: str = "CartPole-v1"  # Gymnasium id
    seed: int = 0  # decides the whole run
    steps: int = 200_000  # training steps in the environment
    population: int = 20  # n, candidates tried in each iteration
    elites: int = 4  # e, the best candidates, to which the Gaussian is fitted
    noise: float = 1.0  # σ, the size of a perturbation at the start
    extra_noise: float = 0.1  # z, the smallest σ, so that the search does not stop too soon
    covariance: Literal["diagonal", "full"] = "diagonal"  # a σ for each weight, or the matrix C
    repeats: int = 1  # episodes that make a score
    hidden: int = 0  # the width of a hidden layer; with 0 the policy is linear
    env_kwargs: str = "{}"  # JSON, passed to gym.make
    eval_every: int = 20_000  # steps between evaluations; 1 means after every iteration
    eval_episodes: int = 10  # episodes in an evaluation
    goal: float = np.inf  # stop once an evaluation reaches this return, even a lucky one
    out: str | None = None  # the run folder; by default a fresh one under runs/

    def __post_init__(self) -> None:
        check_settings(self)


def network(theta: Array, sizes: Iterable[int], x: Array) -> Array:
    """θ holds the layers end to end, each an (inputs + 1, outputs) matrix with biases last."""
    for i, (inputs, outputs) in enumerate(pairwise(sizes)):
        end = (inputs + 1) * outputs
        layer, theta = theta[:end].reshape(-1, outputs), theta[end:]  # this layer, and the rest
        if i > 0:  # between layers only
            x = np.tanh(x)
        x = x @ layer[:-1] + layer[-1]
    return x


def perturb(
    theta: np.ndarray, sigma: np.ndarray, population: int, rng: np.random.Generator
) -> np.ndarray:
    """Eq. (1). New arrays, each shaped like θ, in one stack; `theta` is left as it is."""
    return theta + sigma * rng.standard_normal((population, *theta.shape))


def select(candidates: np.ndarray, scores: np.ndarray, elites: int) -> np.ndarray:
    """Eq. (2), the best candidates. There are exactly `elites`, also if scores tie."""
    return candidates[np.argsort(-scores)[:elites]]


def refit(elite: np.ndarray, extra_noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Eq. (3), the next θ and σ, each shaped like θ. The variance divides by e, as numpy's does."""
    return elite.mean(axis=0), np.sqrt(elite.var(axis=0) + extra_noise**2)


def refit_full(elite: np.ndarray, extra_noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Eq. (4), the next θ and C. C has a row and a column for each weight."""
    theta = elite.mean(axis=0)
    deviations = (elite - theta).reshape(len(elite), theta.size)  # a row for each candidate
    covariance = deviations.T @ deviations / len(elite)
    return theta, covariance + extra_noise**2 * np.eye(theta.size)


def perturb_full(
    theta: np.ndarray, covariance: np.ndarray, population: int, rng: np.random.Generator
) -> np.ndarray:
    """Eq. (5). New arrays, each shaped like θ, in one stack."""
    variances, directions = np.linalg.eigh(covariance)
    sizes = np.sqrt(variances.clip(min=0))  # rounding can leave a variance just below 0
    root = directions @ np.diag(sizes) @ directions.T
    noise = rng.standard_normal((population, theta.size)) @ root
    return theta + noise.reshape(population, *theta.shape)


def rollout(env: Any, policy: "Policy", seed: int) -> Array:
    """The rewards of one episode. `policy(obs)` turns θ obs into an action."""
    policy.reset()  # clears its memory, if you give it one
    obs, _ = env.reset(seed=int(seed))
    rewards = []
    terminated = truncated = False
    while not (terminated or truncated):
        obs, reward, terminated, truncated, _ = env.step(policy(obs))
        rewards.append(reward)
    return np.array(rewards)


def train(env: Any, config: Config, state: dict | None = None) -> Iterator:
    """After each iteration, `yield` hands the caller a row of the log and the policy."""
    policy = make_policy(env, config, state)
    env = Guarded(env)
    theta, sigma, covariance = policy.theta, policy.sigma, policy.covariance
    steps, episodes = int(policy.steps), int(policy.episodes)
    while steps < config.steps:
        rng = np.random.default_rng([config.seed, steps])  # so that resuming changes nothing
        if config.covariance == "full":
            candidates = perturb_full(theta, covariance, config.population, rng)
        else:
            candidates = perturb(theta, sigma, config.population, rng)

        # All play from the same starts, so that the elite are the best and not the luckiest.
        seeds = rng.integers(2**31, size=config.repeats)
        returns = np.zeros((config.population, config.repeats))
        for i, weights in enumerate(candidates):
            played = [rollout(env, replace(policy, theta=weights), seed) for seed in seeds]
            returns[i] = [rewards.sum() for rewards in played]
            steps += sum(len(rewards) for rewards in played)
        scores = returns.mean(axis=1)

        if np.ptp(scores) > 0:  # if all tie there is no elite, and σ would shrink for no reason
            elite = select(candidates, scores, config.elites)
            if config.covariance == "full":
                theta, covariance = refit_full(elite, config.extra_noise)
                sigma = np.sqrt(covariance.diagonal()).reshape(theta.shape)  # for the log
            else:
                theta, sigma = refit(elite, config.extra_noise)

        episodes += returns.size
        policy = replace(policy, theta=theta, sigma=sigma, steps=steps, episodes=episodes)
        policy = replace(policy, covariance=covariance)
        row = {"steps": steps, "episodes": episodes, "train_return": returns.mean()}
        row.update(spread=scores.std(), sigma=sigma.mean())
        yield row, policy


# The algorithm ends here. What follows fits it to any task, and saves what it learns.
@dataclass
class Policy:
    """All that is learned. Calling it gives the action for one observation."""

    space: gym.Space
    hidden: int
    scale: Array  # what the network's inputs are divided by
    theta: Array  # a matrix, or with a hidden layer, all the network's weights in a row
    sigma: Array
    steps: int = 0
    episodes: int = 0
    covariance: Any = None  # the matrix C, if the covariance is full

    def __call__(self, obs: Array) -> int | Array:
        require(np.ndim(obs) == 1, "give the policy one observation at a time")
        if not self.hidden:
            return to_env(self.space, self.theta @ obs)
        sizes = [len(obs), int(self.hidden), flatdim(self.space)]
        return to_env(self.space, network(self.theta, sizes, obs / self.scale))

    def reset(self) -> None:
        """Called as each episode starts. If you give the policy a memory, clear it here."""

    def state(self) -> dict[str, Array]:
        names = [field.name for field in fields(self) if field.name != "space"]
        if self.covariance is None:
            names.remove("covariance")
        return {name: np.array(getattr(self, name)) for name in names}


def make_policy(env: gym.Env, config: Config, state: dict | None = None) -> Policy:
    """The policy that was saved as `state`, or else one that has learned nothing."""
    check_spaces(env)
    policy = Policy(env.action_space, **state) if state else untrained_policy(env, config)
    if config.covariance == "diagonal":
        policy.covariance = None
    elif policy.covariance is None:  # so far the weights have been independent
        policy.covariance = np.diag(policy.sigma.ravel() ** 2)
    return policy


def untrained_policy(env: gym.Env, config: Config) -> Policy:
    inputs, outputs = flatdim(env.observation_space), flatdim(env.action_space)
    theta: Array = np.zeros((outputs, inputs))
    if config.hidden:
        theta = np.zeros((inputs + 1) * config.hidden + (config.hidden + 1) * outputs)
    # An input with narrow bounds, such as a speed of ±0.07, is stretched to ±1, or else no random
    # network would react to it.
    space: Any = env.observation_space
    reach = np.abs([space.low, space.high], dtype=float).max(axis=0)
    scale = np.where((reach > 0) & (reach < 1), reach, 1)
    return Policy(env.action_space, config.hidden, scale, theta, np.full(theta.shape, config.noise))


def to_env(space: Any, output: Array) -> int | Array:
    """The choice with the highest output, or outputs of -1 to 1 stretched over a Box's range."""
    require(np.vdot(output, output) < np.inf, "the weights diverged, or an observation is NaN")
    if isinstance(space, Discrete):
        return int(space.start + output.argmax())
    fraction = (output.reshape(space.shape) + 1) / 2
    action = (1 - fraction) * space.low + fraction * space.high
    if space.dtype.kind != "f":
        action = action.round()
    return np.array(action.clip(space.low, space.high), space.dtype)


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
        usable = finite or terminated or truncated  # the last observation is never used
        require(usable and abs(reward) < np.inf, "the environment returned NaN or infinity")
        self.length += 1
        remedy = """add TimeLimit, or --env-kwargs '{"max_episode_steps": 1000}'"""
        require(self.length <= self.limit, f"an episode does not end: {remedy}")
        return obs, reward, terminated, truncated, info


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_settings(config: Config) -> None:
    sizes = "population elites noise repeats"
    check_ranges(config, above_zero=sizes, from_zero="extra_noise hidden")
    require(config.elites < config.population, "elites must be below population")
    require(config.covariance in ["diagonal", "full"], "covariance must be diagonal or full")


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


NAME = "cem"
# The settings tuned for each task. They replace Config's defaults, and flags replace both.
PRESETS: dict[str, dict] = {
    "CartPole": dict(eval_episodes=20),
    "Swimmer": dict(
        steps=800_000, population=24, noise=2.0, extra_noise=0.7, eval_every=48_000, eval_episodes=3
    ),
    "MountainCarContinuous": dict(
        steps=500_000, population=50, noise=2.0, extra_noise=0.2, hidden=16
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
