"""Hand-written environments, and the wrappers that courses add, through `run`."""

import json
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
import odd_envs
import pytest
import toy_envs
from gymnasium import spaces
from helpers import ENVIRON, ROOT, close, python, read_log, snippet
from quick import last_policy, quick

import ars

pytestmark = pytest.mark.usefixtures("no_pictures")


def run(env, script=ars, settings=None, **keywords):
    return script.run(quick(script, env, env_kwargs=json.dumps(keywords), **settings or {}))


def score(folder):
    return json.loads((folder / "score.json").read_text())["mean"]


@pytest.mark.parametrize("quirk", ["fractions", "list", "no info"])
def test_a_harmless_habit_changes_nothing(quirk):
    assert read_log(run("Quirk-v0", quirk=quirk)) == read_log(run("Follow-v0"))


@pytest.mark.parametrize(
    ("quirk", "message"),
    [
        ("wrong size", r"cannot reshape array of size 2 into shape \(1,\)"),
        ("bare reset", "not enough values to unpack"),
    ],
)
def test_an_observation_that_does_not_fit_stops_the_run(quirk, message):
    with pytest.raises(ValueError, match=message):
        run("Quirk-v0", quirk=quirk)
    assert not Path("runs").exists()


def test_a_space_that_cannot_be_flattened_stops_the_run():
    with pytest.raises(NotImplementedError) as stop:  # Gymnasium's own, which has no text
        run("Quirk-v0", quirk="mission")
    assert stop.traceback[-1].name == "is_np_flattenable" and not Path("runs").exists()


@pytest.mark.parametrize(
    ("space", "obs"),
    [
        (spaces.Discrete(5), -1),
        (spaces.Discrete(5), 5),
        (spaces.MultiDiscrete([2, 2]), [0, 2]),
        (spaces.Tuple([spaces.Discrete(3), spaces.Discrete(3)]), (0, -1)),
        (spaces.Dict(a=spaces.Discrete(3)), {"a": 3}),
    ],
)
def test_a_state_that_does_not_exist_is_named(space, obs):
    with pytest.raises(ValueError, match="is not in"):
        ars.flatten(space, obs)


@pytest.mark.parametrize("kind", ["matrix", "scalar", "discrete", "multi", "tuple", "dict"])
def test_flattening_is_gymnasiums(kind):
    space = toy_envs.SPACES[kind]
    space.seed(0)
    close(ars.flatten(space, obs := space.sample()), spaces.flatten(space, obs))


def test_a_box_may_be_overshot_and_keeps_fractions_also_inside_a_dict():
    space = spaces.Dict(a=spaces.Box(0, 1, (2,), np.int64))
    close(ars.flatten(space, {"a": [0.5, 7]}), [0.5, 7])


@pytest.mark.parametrize(
    ("name", "env"),
    [("ars", "Blackjack-v1"), ("reinforce", "FrozenLake-v1"), ("dqn", "FrozenLake-v1")],
)
def test_gymnasiums_toy_tasks_train_and_load(name, env):
    script, task = import_module(name), gym.make(env)
    assert script.load_policy(run(env, script))(task.reset(seed=0)[0]) in task.action_space


@pytest.mark.parametrize("name", ["ars", "openai_es"])
def test_when_all_returns_tie_theta_stays(name):
    script = import_module(name)
    env, config = gym.make("MountainCar-v0", 20), quick(script)
    row, policy = next(script.train(env, config))
    assert row["spread"] == 0
    close(policy.theta, script.make_policy(env, config).theta, 0)


def test_raw_units_are_learned_as_tidy_ones_are():
    settings = {"steps": 4000, "eval_every": 500}
    assert score(run("Quirk-v0", settings=settings, quirk="raw")) > -0.05


def test_no_episode_is_cut_unless_asked():
    settings = {"steps": 1, "directions": 1, "top": 1, "eval_episodes": 1}
    assert score(run("Shift-v0", settings=settings)) == 1100
    assert score(run("Shift-v0", settings=settings, max_episode_steps=7)) == 7


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward", "ClipAction"])
def test_a_wrapper_that_would_spoil_the_run_is_refused(wrapper):
    with pytest.raises(ValueError, match=f"remove.*{wrapper}"):
        run("Wrapped-v0", wrappers=f"{wrapper} RecordEpisodeStatistics")
    assert not Path("runs").exists()
    if wrapper != "ClipAction":  # the caller of train does the scoring
        assert last_policy(ars, odd_envs.wrapped(wrapper)).theta.any()


def test_stacked_frames_train():
    assert np.isfinite(score(run("Wrapped-v0", wrappers="FrameStackObservation")))


def test_each_whole_number_of_an_integer_box_is_learned():
    policy = ars.load_policy(run("Gears-v0", settings={"steps": 3000, "eval_episodes": 10}))
    assert [policy(lamp).item() for lamp in np.eye(3)] == [-1, 0, 1]


@pytest.mark.parametrize("lifetime", [10**9, 30])
def test_every_environment_is_closed_and_the_process_exits(lifetime):
    flags = ["--env", "odd_envs:Client-v0", "--steps", "200", "--workers", "2", "--env-kwargs"]
    settings = ENVIRON | {"CLIENT_BLOCKS": "1"}
    result = python(
        ROOT / "ars.py", *flags, f'{{"lifetime": {lifetime}}}', env=settings, timeout=120
    )
    assert Path("clients.txt").read_text() == "+++---"
    assert ("the line went dead" in result.stderr) == bool(result.returncode) == (lifetime == 30)


def test_other_actions_train_with_the_wrapper_that_the_refusal_points_to(monkeypatch):
    monkeypatch.setattr(gym, "register", lambda *_: None)
    names = {}
    exec(snippet("usage.md", "class Scores("), names)
    env = names["Scores"](odd_envs.Keys())
    close(env.action(last_policy(ars, env, steps=500)(np.ones(1))), [2, 0])


def test_the_scaling_recipe_keeps_whole_numbers_apart_and_leaves_unbounded_ones(monkeypatch):
    monkeypatch.setattr(gym, "register", lambda *_: None)
    names = {}
    exec(snippet("usage.md", "class Scaled("), names)
    counter = toy_envs.Counter(observation_space=spaces.Box(0, 200, (1,), np.uint8))
    close(names["Scaled"](counter).observation(np.uint8([150])), [0.5])
    scaled = names["Scaled"](gym.make("CartPole-v1")).observation(np.float32([2.4, 3, 0, -7]))
    close(scaled, [0.5, 3, 0, -7])
