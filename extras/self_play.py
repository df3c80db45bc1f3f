# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "mujoco<4.3", "matplotlib", "tqdm", "tyro>=1",
#     "torch>=2.6"]
# ///
"""Fictitious self-play on Kuhn poker: learn to beat the other player's average habits.

Heinrich and Silver (2016), arXiv:1603.01121. In each hand a player follows its best response Q with
probability η, and otherwise its average policy Π. It is Π that nears an equilibrium.
Its page is docs/extras.md.

    (1)  minimise (Q(s, a) - y)²,  y = the chips won, or max_a' Q(s', a') at the player's next turn
    (2)  minimise -log Π(a|s) over a reservoir: a uniform sample of all the best responses' moves
    (3)  exploitability = the mean, over both seats, of what a best response wins against Π

The log's train_return is the first player's. Its eval_return, and the score, are minus (3).

    python extras/self_play.py
    python extras/self_play.py --no-average
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import permutations, product
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Discrete
from numpy import ndarray as Array
from torch import Tensor, nn


@dataclass
class Config:
    """The defaults. A task's entry in PRESETS replaces them, and flags replace both."""

    env: str = "Kuhn-v0"  # Gymnasium id; Eq. (3) knows only this game
    seed: int = 0  # decides the whole run
    steps: int = 1_000_000  # moves, by both players together
    batch_episodes: int = 1000  # hands in each iteration
    average: bool = True  # without it, this is plain self-play: Q meets Q, and Q is the result
    eta: float = 0.2  # η, the share of hands in which a player follows its best response
    epsilon: float = 0.04  # ε, the share of a best response's moves that are random
    step_size: float = 0.02  # α, Adam's learning rate
    updates: int = 8  # gradient steps in each iteration
    minibatch: int = 512  # moves in each gradient step
    buffer_size: int = 10_000  # the latest transitions, from which Q learns
    reservoir_size: int = 100_000  # the moves from which Π learns
    env_kwargs: str = "{}"  # JSON, passed to gym.make
    eval_every: int = 20_000  # steps between evaluations; 1 means after every iteration
    eval_episodes: int = 1  # episodes in an evaluation
    goal: float = np.inf  # stop once an evaluation reaches this return, even a lucky one
    out: str | None = None  # the run folder; by default a fresh one under runs/

    def __post_init__(self) -> None:
        check_settings(self)


def td_target(
    rewards: torch.Tensor, terminated: torch.Tensor, next_q: torch.Tensor
) -> torch.Tensor:
    """Eq. (1). `next_q` is (batch, actions), and `terminated` is 1 or 0. Nothing is discounted."""
    return rewards + (1 - terminated) * next_q.amax(1)


def offer(reservoir: np.ndarray, move: tuple, seen: int, rng: np.random.Generator) -> None:
    """Eq. (2). Keep the `seen`-th move with the chance size / seen, which all before it have."""
    slot = seen - 1 if seen <= len(reservoir) else rng.integers(seen)
    if slot < len(reservoir):
        reservoir[slot] = move


def exploitability(bets: Array) -> float:
    """The measure of Eq. (3), from the game's rules. `bets` has a chance for each situation."""
    first_wins, second_wins = [], []
    for choices in product([0, 1], repeat=6):  # the 64 ways to play a seat's own 6 situations
        first, second = bets.copy(), bets.copy()
        first[0::2] = choices
        second[1::2] = choices
        first_wins.append(game_value(first))
        second_wins.append(-game_value(second))
    return (max(first_wins) + max(second_wins)) / 2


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


def play_hand(env: Any, bets: list[Array], rng: np.random.Generator) -> list[tuple]:
    """Each seat plays by its own `bets`. Gives the transitions, as their mover sees them."""
    obs, _ = env.reset()
    rows: list[int] = []
    actions = []
    terminated = truncated = False
    while not (terminated or truncated):
        row, seat = row_of(obs), len(rows) % 2
        action = int(rng.random() < bets[seat][row])
        obs, reward, terminated, truncated, _ = env.step(action)
        rows.append(row)
        actions.append(action)

    chips = [reward, -reward]  # what each seat wins
    transitions = []
    for t, row in enumerate(rows):
        if t + 2 < len(rows):  # a player's next turn is two moves on
            transitions.append((row, actions[t], 0.0, rows[t + 2], 0))
        else:  # and its last move earns the chips
            transitions.append((row, actions[t], chips[row % 2], row, 1))
    return transitions


def q_loss(q: Tensor, batch: list[Array]) -> Tensor:
    obs, actions, rewards, next_obs, terminated = map(torch.from_numpy, batch)
    targets = td_target(rewards, terminated, q[next_obs.long()].detach())
    return nn.functional.mse_loss(q[obs.long(), actions.long()], targets)


def average_loss(logits: Tensor, moves: Array) -> Tensor:
    obs, actions = torch.from_numpy(moves).long().T
    return nn.functional.cross_entropy(logits[obs], actions)


def update(
    q: Tensor,
    logits: Tensor,
    optimizer: Any,
    replay: ReplayBuffer,
    moves: Array,
    config: Config,
    rng: np.random.Generator,
) -> None:
    """One gradient step: for Q on the latest transitions, and for Π on the reservoir's `moves`."""
    loss = q_loss(q, replay.sample(config.minibatch, rng))
    if config.average and len(moves) > 0:
        loss = loss + average_loss(logits, rng.choice(moves, config.minibatch))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(env: Any, config: Config, state: dict | None = None) -> Iterator:
    """After each iteration, `yield` hands the caller a row of the log and the policy."""
    torch.set_num_threads(1)  # more threads only slow such small tables down
    policy = make_policy(env, config, state)
    env = Guarded(env)
    steps, episodes, seen = int(policy.steps), int(policy.episodes), int(policy.seen)
    rng = np.random.default_rng([config.seed, steps])
    env.reset(seed=int(rng.integers(2**31)))
    q, logits = nn.Parameter(torch.tensor(policy.q)), nn.Parameter(torch.tensor(policy.logits))
    optimizer = torch.optim.Adam([q, logits], config.step_size)
    replay, reservoir = ReplayBuffer(config.buffer_size), policy.reservoir.copy()
    while steps < config.steps:
        best_bets = (1 - config.epsilon) * q.argmax(1).numpy() + config.epsilon / 2
        average_bets = logits.softmax(1)[:, 1].detach().numpy()
        chips = 0.0  # that the first player wins
        for _ in range(config.batch_episodes):
            responds = rng.random(2) < (config.eta if config.average else 1)
            seats = [best_bets if each else average_bets for each in responds]
            for obs, action, reward, next_obs, terminated in play_hand(env, seats, rng):
                replay.add(obs, action, reward, next_obs, terminated)
                seat = obs % 2
                if seat == 0:
                    chips += reward
                if responds[seat]:
                    seen += 1
                    offer(reservoir, (obs, action), seen, rng)
            steps += env.length  # this hand's calls of env.step
            episodes += 1

        for _ in range(config.updates):
            update(q, logits, optimizer, replay, reservoir[:seen], config, rng)

        bets = logits.softmax(1)[:, 1] if config.average else q.argmax(1)
        policy = replace(policy, theta=bets.detach().double().numpy(), reservoir=reservoir.copy())
        policy = replace(policy, q=q.detach().numpy().copy(), logits=logits.detach().numpy().copy())
        policy = replace(policy, seen=seen, steps=steps, episodes=episodes)
        row = {"steps": steps, "episodes": episodes, "train_return": chips / config.batch_episodes}
        row["exploitability"] = exploitability(policy.theta)
        yield row, policy


# The algorithm ends here. What follows is the game, and saves what is learned.
@dataclass
class Policy:
    """All that is learned. Calling it draws the action, in either seat, for one observation."""

    seed: int  # of its own dice
    theta: Array  # the chance of a bet in each situation
    q: Array  # Q and Π are tables. The two players share no row, and so learn apart
    logits: Array
    reservoir: Array  # a situation and an action in each row; Π would forget without it
    seen: int = 0  # moves that the reservoir was offered
    steps: int = 0
    episodes: int = 0

    def __post_init__(self) -> None:
        self.dice = np.random.default_rng([self.seed, 0, 4])

    def __call__(self, obs: int | Array) -> int:
        return int(self.dice.random() < self.theta[row_of(obs)])

    def reset(self) -> None:
        """Called as each episode starts. If you give the policy a memory, clear it here."""

    def state(self) -> dict[str, Array]:
        names = [field.name for field in fields(self) if field.name != "seed"]
        return {name: np.array(getattr(self, name)) for name in names}


def make_policy(env: gym.Env, config: Config, state: dict | None = None) -> Policy:
    """The policy that was saved as `state`, or else one that has learned nothing."""
    require(hasattr(env.unwrapped, "cards"), "the only task is Kuhn-v0: leave --env out")
    if state:
        return Policy(config.seed, **state)
    q, logits = np.zeros((12, 2), np.float32), np.zeros((12, 2), np.float32)
    reservoir = np.zeros((config.reservoir_size, 2), np.int8)
    return Policy(config.seed, np.full(12, 0.5), q, logits, reservoir)


def row_of(obs: int | Array) -> int:
    """A situation's row in a table. The command line makes observations one-hot."""
    if isinstance(obs, np.ndarray) and obs.shape == (12,):
        require(obs.sum() == 1, "give the policy one observation at a time")
        return int(obs.argmax())
    require(obs in Kuhn.observation_space, f"the observation {obs} is not one from 0 to 11")
    return int(obs)


def eval_columns(policy: Policy, returns: Array, lengths: Array) -> dict[str, Array]:
    """The utils section scores by this, since what a policy wins from itself says nothing."""
    return {"eval_return": np.full(len(returns), -exploitability(policy.theta))}


TURNS = ["", "b", "pb", "p"]  # the moves so far; keep the first player's turns at even places
FOLDS, SHOWDOWNS = {"bp": 1, "pbp": -1}, {"pp": 1, "bb": 2, "pbb": 2}  # endings, and their chips


def payoff(cards: tuple, moves: str) -> int:
    """The first player's winnings when a hand is over."""
    if moves in FOLDS:
        return FOLDS[moves]
    return SHOWDOWNS[moves] if cards[0] > cards[1] else -SHOWDOWNS[moves]


def situation(cards: tuple, moves: str) -> int:
    """The mover's card and the moves so far, as a number below 12. The first player's are even."""
    return 4 * cards[len(moves) % 2] + TURNS.index(moves)


def game_value(bets: Array) -> float:
    """The first player's mean winnings, given the chance of a bet in each situation."""

    def value(cards: tuple, moves: str) -> float:
        if moves not in TURNS:
            return payoff(cards, moves)
        bet = bets[situation(cards, moves)]
        return bet * value(cards, moves + "b") + (1 - bet) * value(cards, moves + "p")

    return sum(value(cards, "") for cards in permutations(range(3))) / 6


class Kuhn(gym.Env):
    """Two players stake 1, get one of three cards, and take turns to pass (0) or bet 1 more (1)."""

    observation_space, action_space = Discrete(12), Discrete(2)
    cards: tuple = ()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.cards, self.moves = tuple(self.np_random.permutation(3).tolist()), ""
        return situation(self.cards, self.moves), {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        """The observation is the next mover's, and the reward is the first player's."""
        self.moves += "pb"[action]
        if self.moves in TURNS:
            return situation(self.cards, self.moves), 0, False, False, {}
        return 0, payoff(self.cards, self.moves), True, False, {}


gym.registry.pop("Kuhn-v0", None)  # so that running a notebook cell again takes up its edits
gym.register("Kuhn-v0", Kuhn)  # type: ignore[arg-type]


class Guarded:
    """The same game, with a stop at the faults that would spoil a run in silence.

    Observations pass as they are, and row_of checks them.
    """

    def __init__(self, env: Any) -> None:
        self.env = env

    unwrapped = property(lambda self: self.env.unwrapped)

    def reset(self, **keywords: Any) -> tuple:
        self.length = 0
        return self.env.reset(**keywords)

    def step(self, action: int) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = np.array(reward).item()
        require(abs(reward) < np.inf, "the environment returned NaN or infinity")
        require(terminated or not truncated, "a hand was cut short: remove the limit on its steps")
        self.length += 1
        return obs, reward, terminated, truncated, info


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_settings(config: Config) -> None:
    sizes = "batch_episodes step_size updates minibatch buffer_size"
    if config.average:
        sizes += " eta reservoir_size"
    check_ranges(config, above_zero=sizes, from_zero="reservoir_size", up_to_one="eta epsilon")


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


NAME = "self_play"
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
