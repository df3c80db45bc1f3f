"""The doctor's examination of an environment, as it is wrapped."""

import random
import re

import gymnasium as gym
import numpy as np
import pytest
from examination import environment
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.wrappers import TransformAction, TransformObservation, TransformReward
from helpers import snippet
from trial.consulting import consult


@pytest.fixture
def examine(monkeypatch):
    """The findings on a task that is registered with these arguments, after a short play."""
    monkeypatch.setattr(environment, "STEPS", 500)
    monkeypatch.setattr(environment, "COMPARED", 200)

    def findings(entry_point, limit=None, **more):
        spec = EnvSpec("Mine-v0", entry_point, max_episode_steps=limit, **more)
        monkeypatch.setitem(gym.registry, "Mine-v0", spec)
        return environment.examine("Mine-v0", 0, lambda: None)[1]

    return findings


class Line(gym.Env):
    """A sound task, unless its keywords spoil it."""

    def __init__(self, scale=1, pay=lambda x: 1 - abs(x), speed=0.1, choices=2, edge=np.inf):
        self.observation_space = gym.spaces.Box(-2 * scale, 2 * scale, (1,))
        self.action_space = gym.spaces.Discrete(choices)
        self.scale, self.pay, self.speed, self.edge = scale, pay, speed, edge

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.5, 0.5)
        return np.float32([self.scale * self.x]), {}

    def step(self, action):
        self.x = min(1, max(-1, self.x + self.speed * (2 * int(action) - 1)))
        return (
            np.float32([self.scale * self.x]),
            self.pay(self.x),
            abs(self.x) > self.edge,
            False,
            {},
        )


@pytest.mark.parametrize(
    ("keywords", "limit", "words", "fault"),
    [
        ({}, 50, None, False),
        ({"scale": 1e4}, 50, "of the observation is about", True),
        ({"scale": 1e-5}, 50, "varies by more than", True),
        ({"pay": lambda x: 1e5 * x}, 50, "Rewards are about", True),
        ({"pay": lambda x: 0.0}, 50, "never varies", True),
        ({}, None, "No episode ended", True),
        ({"speed": 0}, 50, "change nothing", True),
        ({"choices": 1}, 50, "one possible value", True),
        ({"pay": lambda x: -1 - abs(x), "edge": 0.7}, 50, "Ending early pays", False),
    ],
)
def test_what_stops_learning_in_an_environment(keywords, limit, words, fault, examine):
    findings = examine(lambda: Line(**keywords), limit)
    assert [(words in x.seen, x.fault) for x in findings] == [(True, fault)] * bool(words), findings


class WrongSize(Line):
    def reset(self, **options):
        return np.float32([*super().reset(**options)[0], 7]), {}


class BareReset(Line):
    def reset(self, **options):
        return super().reset(**options)[0]


class Mission(Line):
    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Dict(x=self.observation_space, mission=gym.Space())


class RawUnits(gym.wrappers.TransformObservation):
    def __init__(self):
        super().__init__(Line(), lambda obs: 5000 + 1000 * obs, gym.spaces.Box(0, 6000, (1,)))


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (WrongSize, r"array.*7\..*shape \(2,\).*Box\(-2.0, 2.0, \(1,\)"),
        (BareReset, r"gave array.*not \(obs, info\).*Box\(-2.0, 2.0, \(1,\)"),
        (Mission, r"Dict\(.*mission.*cannot be flattened"),
        (RawUnits, r"about [45]\d{3} ± .*Scale the observations.*TransformObservation"),
    ],
)
def test_the_quirks_of_hand_written_environments(kind, words, examine):
    (finding,) = examine(lambda: kind(), 50)
    assert finding.fault and re.search(words, f"{finding.seen} {finding.cure}")


@pytest.mark.parametrize(("name", "status"), [("MountainCar-v0", 0), ("Nothing-v0", 2)])
def test_gymnasiums_own_tasks_get_notes_at_most(name, status):
    result = consult("--env", name)
    assert result.returncode == status and ("Note: " in result.stdout) == (status == 0)


class OldStep(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated or truncated, info


class LongStep(gym.Wrapper):
    def step(self, action):
        obs, *rest = self.env.step(action)
        return np.append(obs, 0), *rest


class NanStart(gym.Wrapper):
    def reset(self, **options):
        return self.env.reset(**options)[0] * np.nan, {}


def patched(env):
    step = env.unwrapped.step
    env.unwrapped.step = lambda action: step(0)
    return env


@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (lambda env: TransformObservation(env, lambda x: x * [1, np.nan, 1, 1], None), "1 .* NaN"),
        (NanStart, "NaN"),
        (lambda env: TransformReward(env, lambda r: np.nan), "reward is NaN"),
        (lambda env: TransformAction(env, lambda a: 0, None), "change nothing"),
        (lambda env: TransformAction(env, lambda a: random.randrange(2), None), "change nothing"),
        (patched, "change nothing"),
        (lambda env: TransformReward(env, lambda r: 0.0), "never varies"),
        (lambda env: TransformObservation(env, lambda x: np.append(x, 0), None), r"reset.*\(5,\)"),
        (lambda env: TransformReward(env, lambda r: None), "None as the reward"),
        (lambda env: TransformObservation(env, np.zeros_like, None), "never changes"),
        (LongStep, r"step.*\(5,\).*\(4,\)"),
        (OldStep, "not five values"),
    ],
)
def test_a_broken_wrapper_around_cartpole_is_a_fault(wrap, words, examine):
    (fault,) = [x for x in examine(lambda: wrap(gym.make("CartPole-v1")), 500) if x.fault]
    assert re.search(f"(?s){words}", fault.seen)


def test_a_wrapper_that_is_registered_beside_gymnasiums_entry_point_is_examined(examine):
    zero = WrapperSpec("Zero", "gymnasium.wrappers:TransformReward", {"func": lambda r: 0.0})
    (finding,) = examine(gym.spec("CartPole-v1").entry_point, 500, additional_wrappers=(zero,))
    assert finding.fault and "never varies" in finding.seen


def test_a_state_that_does_not_exist_is_a_fault(examine):
    (fault,) = examine(lambda: TransformObservation(gym.make("FrozenLake-v1"), np.negative, None))
    assert fault.fault and "not in the observation space Discrete(16)" in fault.seen


@pytest.mark.parametrize(
    "wrap", [gym.wrappers.NormalizeObservation, gym.wrappers.RecordEpisodeStatistics]
)
def test_a_sound_wrapper_is_no_fault(wrap, examine):
    assert not any(x.fault for x in examine(lambda: wrap(gym.make("CartPole-v1"))))


def test_a_tiny_range_is_named_and_the_docs_recipe_cures_it(examine, monkeypatch):
    monkeypatch.setattr(gym, "register", lambda *_: None)
    exec(snippet("usage.md", "class Scaled("), names := {})
    tiny, flat = examine(lambda: gym.make("MountainCar-v0"))
    assert re.search("Number 1 .* tiny range", tiny.seen) and "never varies" in flat.seen
    assert not tiny.fault and not flat.fault
    # The flat reward is the task's own, and so the wrapper is not blamed for it.
    assert examine(lambda: names["Scaled"](gym.make("MountainCar-v0"))) == [flat]
    assert examine(lambda: names["Scaled"](gym.make("CartPole-v1"))) == []


def test_a_tiny_range_within_wide_bounds_is_named(examine):
    shrink = np.float32([1, 1, 1, 0.001])
    (note,) = examine(lambda: TransformObservation(gym.make("CartPole-v1"), shrink.__mul__, None))
    assert not note.fault and re.search("Number 3 .* tiny range", note.seen)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Hopper-v5"])
def test_a_sound_task_gets_no_note(name, examine):
    assert examine(lambda: gym.make(name)) == []


def test_the_seed_decides_the_findings_of_a_task_with_global_randomness(examine):
    def make():
        return Line(pay=lambda x: 1e5 * np.random.lognormal(0, 3))

    first, second = ([x for x in examine(make, 50) if x.fault] for _ in range(2))
    assert first == second != []
