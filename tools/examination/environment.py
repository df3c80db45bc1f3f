"""The examination of an environment: what stops learning, as random play shows it."""

import random
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from examination.loading import Unfit, put_theirs_first
from gymnasium.spaces import Box, Discrete, MultiDiscrete, flatten, flatten_space
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from runfolder.scripts import EXTRAS, ROOT

STEPS = 5000  # of random play, and four times as many if no two returns differ by then
COMPARED = 1000  # steps in which other actions must make a difference
LARGE, HUGE, TINY = 100, 1000, 0.001  # sizes, where networks expect about 1
ADDED = (OrderEnforcing, PassiveEnvChecker, TimeLimit)  # by gym.make


class Finding(NamedTuple):
    fault: bool  # or else a note
    seen: str
    cure: str


class Unplayable(Exception):
    """What was seen and the cure, for a fault at which every script stops."""


@dataclass
class Play:
    """What random actions brought."""

    observations: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)  # of the episodes that ended
    last_rewards: list[float] = field(default_factory=list)  # of those that terminated


def peeled(env: gym.Env) -> gym.Env:
    """Without the outer wrappers that gym.make adds, but with all of the student's."""
    return peeled(env.env) if isinstance(env, gym.Wrapper) and type(env) in ADDED else env


def is_gymnasiums(env: gym.Env) -> bool:
    """Whether the task inside all the wrappers is Gymnasium's own, unchanged."""
    bare = env.unwrapped
    return type(bare).__module__.startswith("gymnasium.envs.") and "step" not in vars(bare)


def numbers(env: gym.Env, obs: Any, source: str) -> np.ndarray:
    """An observation as a vector of its own, and of at most 1000 numbers."""
    space = env.observation_space
    if isinstance(space, Box) and np.size(obs) != space.low.size:
        seen = f"`{source}` gave {obs!r}, of shape {np.shape(obs)}."
        cure = f"Return shape {space.shape}, or declare the true shape."
        raise Unplayable(f"{seen} The observation space is {space}.", cure)
    if isinstance(space, Discrete) and obs not in space:
        seen = f"`{source}` gave {obs!r}, which is not in the observation space {space}."
        raise Unplayable(seen, "Return a state's number, and declare every state.")
    flat = np.asarray(obs if isinstance(space, Box | Discrete) else flatten(space, obs)).ravel()
    return np.array(flat[:: len(flat) // 1001 + 1], float)


def restart(env: gym.Env, seed: int) -> Any:
    """A seeded reset. A hand-written task may also draw on any of these generators."""
    random.seed(seed)
    np.random.seed(seed)
    env.action_space.seed(seed)
    return env.reset(seed=seed)


def check_playable(env: gym.Env, seed: int) -> None:
    space = env.observation_space
    try:
        flat = isinstance(flatten_space(space), Box)
    except NotImplementedError:
        flat = False
    if not flat:
        cure = "Build it from Box and Discrete spaces, or drop the other parts with"
        cure += " gymnasium.wrappers.FilterObservation."
        raise Unplayable(f"The observation space {space} cannot be flattened.", cure)

    result = restart(env, seed)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        seen = f"`reset` gave {result!r}, and not (obs, info) with obs in {space}."
        raise Unplayable(seen, "End `reset` with `return obs, {}`.")
    numbers(env, result[0], "reset")
    result = env.step(env.action_space.sample())
    if not (isinstance(result, tuple | list) and len(result) == 5):
        cure = "End `step` with `return obs, reward, terminated, truncated, {}`."
        raise Unplayable(f"`step` gave {result!r}, and not five values.", cure)
    if result[1] is None:
        raise Unplayable("`step` gave None as the reward.", "Look for a missing `return`.")


def play_randomly(env: gym.Env, seed: int, feed: Callable[[], None]) -> Play:
    play, total = Play(), 0.0
    play.observations.append(numbers(env, restart(env, seed)[0], "reset"))
    for step in range(4 * STEPS):
        if step == STEPS and len(set(play.returns)) > 1:
            break
        obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        feed()
        play.observations.append(numbers(env, obs, "step"))
        play.rewards.append(float(np.array(reward).sum()))
        total += play.rewards[-1]
        if terminated:
            play.last_rewards.append(play.rewards[-1])
        if terminated or truncated:
            play.returns.append(total)
            total = 0.0
            play.observations.append(numbers(env, env.reset()[0], "reset"))
    return play


def api(env: gym.Env) -> Iterator[Finding]:
    """Only notes, since scripts learn in spite of most that check_env refuses."""
    cure = "Follow https://gymnasium.farama.org/api/env/"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check_env(env, skip_render_check=True, skip_close_check=True)
        except Exception as error:
            yield Finding(False, f"Gymnasium's check_env says: {str(error) or repr(error)}", cure)
    for text in dict.fromkeys(re.sub(r"\x1b\[\d+m|WARN: ", "", str(x.message)) for x in caught):
        # Most sound tasks get these.
        if not re.search("infinity|symmetric and normalized|from the unwrapped", text):
            yield Finding(False, f"Gymnasium's check_env warns: {text}", cure)


def observation_sizes(env: gym.Env, play: Play) -> Iterator[Finding]:
    seen, space = np.array(play.observations), env.observation_space
    if not np.isfinite(seen).all():
        i = np.isfinite(seen).all(axis=0).argmin()
        cure = "Find its source in `reset`, `step` or a wrapper. An infinite bound can make one."
        yield Finding(True, f"Number {i} of an observation is NaN or infinite.", cure)
        return
    if not np.ptp(seen, axis=0).any():
        cure = "Return the current state from `step`, unless the task has only one."
        # A student's task may be a bandit, but none of Gymnasium's is.
        yield Finding(is_gymnasiums(env), "The observation never changes.", cure)
    if isinstance(space, Discrete):  # a state's number has no size
        return
    sizes, spreads = np.sqrt((seen**2).mean(axis=0)), seen.std(axis=0)
    cure = "Scale the observations. From each number, subtract its usual value and divide by its"
    cure += " spread, in `reset` and `step`, or with gymnasium.wrappers.TransformObservation."
    if sizes.max() > LARGE:
        i = sizes.argmax()
        text = f"Number {i} of the observation is about {seen[:, i].mean():.4g} ± {spreads[i]:.3g}."
        yield Finding(sizes.max() > HUGE, f"{text} A network learns best near 1.", cure)
    elif 0 < spreads.max() < TINY:
        text = f"No number of the observation varies by more than about {spreads.max():.2g}."
        yield Finding(True, f"{text} A network learns best near 1.", cure)
    elif np.count_nonzero(ranges := np.ptp(seen, axis=0)) > 1:
        i, *others = (x for x in ranges.argsort() if ranges[x] > 0)
        low, high, usual = seen[:, i].min(), seen[:, i].max(), np.median(ranges[others])
        # Random play may leave most of a range unvisited, so it takes less if the bounds agree.
        narrow = isinstance(space, Box) and space.high.flat[i] < space.low.flat[i] + 0.2
        if ranges[i] < min(0.2, usual / (8 if narrow else 50)):
            text = f"Number {i} of the observation has a tiny range, from {low:.4g} to {high:.4g},"
            text += f" where the others span about {usual:.2g}. A network will hardly notice it."
            yield Finding(False, text, cure)


def rewards(play: Play) -> Iterator[Finding]:
    paid = np.array(play.rewards)
    if not np.isfinite(paid).all():
        yield Finding(True, "A reward is NaN or infinite.", "Find its source in `step`.")
        return
    if np.ptp(paid) == 0 and len(set(play.returns)) <= 1:
        yield Finding(
            True,
            f"The reward never varies: it was {paid[0]:g} at every step, so random play gives"
            " nothing to learn from.",
            "Reward progress too, such as the fall in the distance to the goal, or start some"
            " episodes near the goal.",
        )
    size = np.abs(paid[paid != 0]).mean() if paid.any() else 1
    if not TINY < size <= LARGE:
        yield Finding(
            not TINY / 10 < size <= HUGE,
            f"Rewards are about {size:.3g} in size. A critic learns best when they are near 1.",
            f"Wrap it in gymnasium.wrappers.TransformReward(env, lambda r: r / {size:.1g}).",
        )
    if play.last_rewards:
        last, steps_on = np.array(play.last_rewards), len(paid) - len(play.last_rewards)
        usual = (paid.sum() - last.sum()) / max(steps_on, 1)
        # Against the cost of playing on for an episode's length, or for a discount's horizon.
        if usual < 0 and usual * max(len(paid) / len(play.returns), 100) < last.mean() <= 0:
            yield Finding(
                False,
                f"Ending early pays: a step earns {usual:.3g} on average, and the step that"
                f" terminates earns {last.mean():.3g}. That is right if only the goal ends an"
                " episode. If a failure does too, the agent will learn to fail at once.",
                f"Add about {-2 * usual:.2g} to every reward, or make failing cost more than"
                " playing on.",
            )


def endings(play: Play) -> Iterator[Finding]:
    if not play.returns:
        yield Finding(
            True,
            f"No episode ended in {len(play.rewards):,} steps.",
            "Wrap it in gymnasium.wrappers.TimeLimit(env, 1000), or register it with"
            " max_episode_steps.",
        )


def outcomes(env: gym.Env, seed: int, actions: list, feed: Callable[[], None]) -> Iterator[bytes]:
    """What each of these actions brings, from one start and across resets."""
    restart(env, seed)
    for action in actions:
        obs, reward, terminated, truncated, _ = env.step(action)
        feed()
        yield np.append(numbers(env, obs, "step"), [np.array(reward).sum(), terminated]).tobytes()
        if terminated or truncated:
            env.reset()


def actions(env: gym.Env, seed: int, feed: Callable[[], None]) -> Iterator[Finding]:
    space, steps = env.action_space, COMPARED
    first, second = ([space.sample() for _ in range(steps)] for _ in range(2))
    fixed = np.ptp(np.reshape(first, (steps, -1)), axis=0) == 0 if space.shape is not None else []
    cure = "Give the action space every value that `step` takes. For a Box, check its dtype."
    if len(fixed) and np.all(fixed):
        yield Finding(True, f"The action has only one possible value, in {space}.", cure)
        return
    if np.any(fixed):
        text = f"Number {np.argmax(fixed)} of the action has only one possible value, in {space}."
        yield Finding(False, text, cure)

    played = list(outcomes(env, seed, first, feed))

    def changes_nothing(others: list) -> bool:
        return all(a == b for a, b in zip(played, outcomes(env, seed, others, feed)))

    cure = "See that `step` uses it, and that no cast to an integer rounds it away."
    if changes_nothing(second):
        text = (
            f"Actions change nothing: two sets of {steps} gave the same observations and rewards."
        )
        yield Finding(True, text, cure)
    elif isinstance(space, Box | MultiDiscrete) and 1 < len(fixed) <= 8:
        for i in np.flatnonzero(np.logical_not(fixed)):
            mixed = np.array(first)
            mixed.reshape(steps, -1)[:, i] = np.reshape(second, (steps, -1))[:, i]
            if changes_nothing(list(mixed)):
                yield Finding(False, f"Number {i} of the action changes nothing.", cure)


def survey(env: gym.Env, seed: int, feed: Callable[[], None]) -> tuple[Play, list[Finding]]:
    play = play_randomly(env, seed, feed)
    findings = [*observation_sizes(env, play), *rewards(play), *endings(play)]
    return play, [*findings, *actions(env, seed, feed)]


def excuse(
    env: gym.Env, findings: list[Finding], seed: int, feed: Callable[[], None]
) -> list[Finding]:
    """Gymnasium's own tasks may be hard, but are sound. So what one shows by itself is a note."""
    if not is_gymnasiums(env) or not any(finding.fault for finding in findings):
        return findings
    bare, shown = env.unwrapped, findings
    if peeled(env) is not bare:
        limit = env.spec and env.spec.max_episode_steps
        _, shown = survey(TimeLimit(bare, limit) if limit else bare, seed, feed)
    return [x._replace(fault=False) if x in shown else x for x in findings]


def examine(name: str, seed: int, feed: Callable[[], None]) -> tuple[str, list[Finding]]:
    """A line on what was played, and the findings. `feed` is called at each step."""
    put_theirs_first(Path.cwd())  # where my_env:Mine-v0 finds my_env.py
    sys.path += [str(ROOT), str(EXTRAS)]
    if name.startswith("."):
        raise Unfit(f"{name} is a path: name a module, as in my_env:Mine-v0")
    try:
        env = gym.make(name, disable_env_checker=True)
    except (gym.error.Error, ImportError) as error:
        raise Unfit(f"cannot make {name}: {error}") from None
    with env:
        try:
            check_playable(peeled(env), seed)
            notes = list(api(peeled(env)))
            play, findings = survey(env, seed, feed)
        except Unplayable as reason:
            return f"{name} cannot be played.", [Finding(True, *reason.args)]
        findings = excuse(env, findings, seed, feed) + notes
    steps, episodes = len(play.rewards), len(play.returns)
    summary = f"{name}: {steps:,} steps of random play, in which {episodes:,} episodes ended."
    return summary, findings
