# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "mujoco<4.3", "matplotlib", "tqdm", "tyro>=1",
#     "pygame-ce; python_version<'3.14'",
#     "box2d; python_version<'3.14' and platform_machine!='aarch64'"]
# ///
"""Multipoint search: evolve networks around several anchors that are both fit and unlike.

The next population is the K anchors, with probes and blends. One anchor is ordinary elitism.
Its page is docs/extras.md.

    (1)  an actor's distance is from its actions to the nearest anchor's, on a sample of states
    (2)  the first anchor is the fittest; each next has the best rank(fitness) + rank(distance)
    (3)  a probe is θ + σε, for an anchor drawn in proportion to f - min f + (max f - min f) / K
    (4)  a blend takes each weight from one of two anchors

    python extras/multipoint.py
    python extras/multipoint.py --anchors 1
    python extras/multipoint.py --champions reward_ctrl reward_fwd --join-share 0.5
"""

import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, fields, replace
from itertools import islice
from queue import SimpleQueue
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, flatdim
from numpy import ndarray as Array


@dataclass
class Config:
    """The defaults. A task's entry in PRESETS replaces them, and flags replace both."""

    env: str = "Swimmer-v4"  # Gymnasium id
    seed: int = 0  # decides the whole run, if join_share is 1
    steps: int = 1_000_000  # training steps in the environment
    population: int = 8  # actors, the anchors included
    anchors: int = 2  # K, actors that survive and breed
    blend_share: float = 0.2  # the chance that a child is a blend, and not a probe
    noise: float = 0.4  # σ, the size of a mutation
    hidden: int = 16  # the width of the hidden layer
    join_share: float = 1.0  # breed once this share of the population has come back
    champions: tuple[str, ...] = ()  # names in `info`; the best actor by each one's sum is logged
    workers: int = 2  # environments that play at the same time, each in a thread
    env_kwargs: str = "{}"  # JSON, passed to gym.make
    eval_every: int = 20_000  # steps between evaluations; 1 means after every iteration
    eval_episodes: int = 10  # episodes in an evaluation
    goal: float = np.inf  # stop once an evaluation reaches this return, even a lucky one
    out: str | None = None  # the run folder; by default a fresh one under runs/

    def __post_init__(self) -> None:
        self.champions = tuple(self.champions)  # config.json gives a list
        check_settings(self)


def network(theta: Array, obs: Array) -> Array:
    """θ has a row for each hidden neuron: its weights in, its bias, and its weights out."""
    inputs = obs.shape[-1]
    hidden = np.tanh(obs @ theta[:, :inputs].T + theta[:, inputs])
    return hidden @ theta[:, inputs + 1 :]


def behaviour(space: gym.Space, theta: Array, states: Array) -> Array:
    """An actor's actions on all the states, as one vector: one-hot choices, or from -1 to 1."""
    outputs = network(theta, states)
    if isinstance(space, Discrete):
        return np.eye(space.n)[outputs.argmax(axis=1)].ravel()
    return outputs.clip(-1, 1).ravel()


def choose_anchors(fitness: np.ndarray, behaviours: np.ndarray, count: int) -> list[int]:
    """Eqs. (1) and (2), as indices. `behaviours` has a row of actions for each actor."""
    chosen = [int(fitness.argmax())]
    while len(chosen) < min(count, len(fitness)):
        rest = np.delete(np.arange(len(fitness)), chosen)
        distance = np.linalg.norm(behaviours[rest, None] - behaviours[chosen], axis=2).min(axis=1)
        ranks = np.zeros(len(rest))
        for values in [fitness[rest], distance]:
            # A rank counts the values that are lower, and half of those that are equal.
            ranks += [np.sum(values < x) + np.sum(values == x) / 2 for x in values]
        chosen.append(int(rest[ranks.argmax()]))
    return chosen


def roulette(fitness: np.ndarray) -> np.ndarray:
    """Eq. (3), each anchor's chance. Fitness may be negative, and even the worst has a chance."""
    share = np.ptp(fitness) / len(fitness)
    if share == 0:  # they all tie
        return np.full(len(fitness), 1 / len(fitness))
    weights = fitness - fitness.min() + share
    return weights / weights.sum()


def blend(mother: np.ndarray, father: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Eq. (4), a new θ."""
    return np.where(rng.random(mother.shape) < 0.5, mother, father)


def breed(thetas: Array, fitness: Array, config: Config, rng: np.random.Generator) -> Array:
    """One new child of the anchors: a blend, or else a probe."""
    if len(thetas) > 1 and rng.random() < config.blend_share:
        i, j = rng.choice(len(thetas), 2, replace=False)
        return blend(thetas[i], thetas[j], rng)
    parent = rng.choice(thetas, p=roulette(fitness))
    return parent + config.noise * rng.standard_normal(parent.shape)


@dataclass(eq=False)  # so that two episodes are equal only if they are the same object
class Episode:
    theta: Array  # the actor that played it
    observations: Array
    sums: dict[str, float]  # of the values in `info` that champions are named for
    fitness: float  # the return
    length: int


def rollout(env: Any, policy: "Policy", seed: int, keys: tuple[str, ...]) -> Episode:
    policy.reset()
    obs, _ = env.reset(seed=int(seed))
    observations, rewards = [], []
    sums: dict[str, float] = {}
    terminated = truncated = False
    while not (terminated or truncated):
        observations.append(obs)
        obs, reward, terminated, truncated, info = env.step(policy(obs))
        rewards.append(reward)
        for key in keys:
            if info and key in info:
                sums[key] = sums.get(key, 0) + float(info[key])
    return Episode(policy.theta, np.array(observations), sums, sum(rewards), len(rewards))


def trial(idle: SimpleQueue, policy: "Policy", seed: int, keys: tuple[str, ...]) -> Episode:
    """One episode, on an environment that no other thread is using."""
    env = idle.get()
    try:
        return rollout(env, policy, seed, keys)
    finally:
        idle.put(env)


def collect(playing: dict[Future, Array], share: float) -> list[Episode]:
    """Wait until this share of the episodes have ended, and take those out of `playing`."""
    enough = max(1, round(share * len(playing)))
    finished = set(islice(as_completed(playing), enough))  # the rest compete later
    episodes = []
    for future in list(playing):  # in the order in which they started
        if future in finished:
            episodes.append(future.result())
            del playing[future]
    return episodes


def next_generation(
    space: gym.Space,
    episodes: list[Episode],
    anchors: list[Episode],
    config: Config,
    rng: np.random.Generator,
) -> tuple[list[Episode], list[Array]]:
    """The new anchors, and a θ to play in place of each episode that has ended."""
    # Anchors play again, so that luck cannot protect them. A late one's old score counts.
    late = []
    for anchor in anchors:
        if not any(episode.theta is anchor.theta for episode in episodes):
            late.append(anchor)
    candidates = episodes + late
    visited = np.concatenate([episode.observations for episode in episodes])
    states = rng.choice(visited, 256)
    fitness = np.array([each.fitness for each in candidates])
    behaviours = np.array([behaviour(space, each.theta, states) for each in candidates])
    chosen = choose_anchors(fitness, behaviours, config.anchors)
    anchors = [candidates[i] for i in chosen]

    thetas = np.array([anchor.theta for anchor in anchors])
    replays = [anchor.theta for anchor in anchors if anchor not in late]
    vacancies = len(episodes) - len(replays)
    children = [breed(thetas, fitness[chosen], config, rng) for _ in range(vacancies)]
    return anchors, children + replays


def train(env: gym.Env, config: Config, *more_envs: gym.Env, state: dict | None = None) -> Iterator:
    """After each iteration, `yield` hands the caller a row of the log and the policy."""
    policy = make_policy(env, config, state)
    idle: SimpleQueue = SimpleQueue()  # the environments that no thread is using
    for each in [env, *more_envs]:
        idle.put(Guarded(each))
    newcomers = list(policy.population)
    anchors: list[Episode] = []
    playing: dict[Future, Array] = {}  # each episode that is under way, and its θ
    steps, episodes = int(policy.steps), int(policy.episodes)
    with ThreadPoolExecutor(1 + len(more_envs)) as pool:
        while steps < config.steps:  # an iteration is one generation
            rng = np.random.default_rng([config.seed, steps])  # so that resuming changes nothing
            seed = int(rng.integers(2**31))  # the newcomers share a start, so that they compare
            for theta in newcomers:
                actor = replace(policy, theta=theta)
                future = pool.submit(trial, idle, actor, seed, config.champions)
                playing[future] = theta
            played = collect(playing, config.join_share)
            champions = crown(policy.champions, played, config.champions)
            anchors, newcomers = next_generation(policy.space, played, anchors, config, rng)

            steps += sum(episode.length for episode in played)
            episodes += len(played)
            population = np.array([*playing.values(), *newcomers])
            policy = replace(policy, theta=anchors[0].theta.copy(), population=population)
            policy = replace(policy, champions=champions, steps=steps, episodes=episodes)
            row: dict = {"steps": steps, "episodes": episodes}
            row["train_return"] = np.mean([episode.fitness for episode in played])
            for i, key in enumerate(config.champions):
                row[f"{key}_champion_return"] = champions[i, 1]
            yield row, policy


# The algorithm ends here. What follows fits it to any task, and saves what it learns.
@dataclass
class Policy:
    """All that is learned. Calling it gives the first anchor's action for one observation."""

    space: gym.Space
    theta: Array
    population: Array  # the θ of each actor that is yet to come back
    champions: Array  # a row for each: its sum of a value in `info`, and its return
    steps: int = 0
    episodes: int = 0

    def __call__(self, obs: Array) -> int | Array:
        require(np.ndim(obs) == 1, "give the policy one observation at a time")
        return to_env(self.space, network(self.theta, np.asarray(obs)))

    def reset(self) -> None:
        """Called as each episode starts. If you give the policy a memory, clear it here."""

    def state(self) -> dict[str, Array]:
        names = [field.name for field in fields(self) if field.name != "space"]
        return {name: np.array(getattr(self, name)) for name in names}


def make_policy(env: gym.Env, config: Config, state: dict | None = None) -> Policy:
    """The policy that was saved as `state`, or else one that has learned nothing."""
    check_spaces(env)
    if state:
        return Policy(env.action_space, **state)
    inputs, outputs = flatdim(env.observation_space), flatdim(env.action_space)
    rng = np.random.default_rng([config.seed, 0, 3])
    population = rng.normal(0, 0.4, (config.population, config.hidden, inputs + 1 + outputs))
    return Policy(env.action_space, population[0], population, np.zeros((0, 2)))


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


def crown(champions: Array, episodes: list[Episode], keys: tuple[str, ...]) -> Array:
    """For the log, the champions after these episodes. Each stays until its sum is beaten."""
    winners = []
    for i, key in enumerate(keys):
        rivals = champions[i : i + 1].tolist()  # at first there is none
        rivals += [[each.sums[key], each.fitness] for each in episodes if key in each.sums]
        require(rivals, f"champions must be names in the environment's info, which has no {key}")
        sums = np.array(rivals)[:, 0]
        require(np.isfinite(sums).all(), "the environment returned NaN or infinity")
        winners.append(rivals[sums.argmax()])
    return np.reshape(winners, (len(keys), 2))


def training_envs(config: Config) -> Iterator[gym.Env]:
    """The environments that the command line gives to `train`."""
    for _ in range(config.workers):
        yield make_env(config)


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
    sizes = "population anchors noise hidden join_share workers"
    check_ranges(config, above_zero=sizes, up_to_one="blend_share join_share")
    require(config.anchors < config.population, "anchors must be below population")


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


NAME = "multipoint"
# The settings tuned for each task. They replace Config's defaults, and flags replace both.
PRESETS: dict[str, dict] = {
    "Swimmer": dict(eval_every=48_000, eval_episodes=3),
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
