"""Hand-written environments train, or get a message that names what is wrong with them."""

from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
import odd_envs
import pytest
from helpers import ENVIRON, ROOT, close, python, read_log, snippet
from test_contract import history, quick

import ars
import hill_climbing


def quirky(script, quirk, **options):
    return quick(script, "Quirk-v0", env_kwargs={"quirk": quirk}, **options)


@pytest.mark.parametrize(
    ("quirk", "message"),
    [
        ("fractions", r"observation \[-?0\.\d+\] does not fit its space, Box.*int64"),
        ("late fractions", r"observation \[-?0\.\d+\] does not fit its space, Box.*int64"),
        ("wrong size", r"observation \[.* 7\..*\] does not fit its space, Box.*\(1,\)"),
        ("bare reset", r"reset gave \[.*\], not \(obs, info\) with obs in Box"),
        ("mission", r"cannot flatten the observation space Dict\('text'.*: \w+"),
    ],
)
def test_an_observation_that_does_not_fit_is_named(script, quirk, message):
    with pytest.raises(ValueError, match=message):
        script.run(quirky(script, quirk))
    assert not Path("runs").exists()


@pytest.mark.parametrize("quirk", ["list", "no info"])
def test_a_harmless_habit_changes_nothing(quirk):
    assert history(ars, quirky(ars, quirk))[0] == history(ars, quick(ars, "Follow-v0"))[0]


def test_whole_numbers_may_come_as_floats():
    env = ars.FlatEnv(quirky(ars, "whole floats"))
    assert {env.reset(seed)[0] for seed in range(50)} == set(range(-3, 4))


def test_raw_units_get_one_line_unless_they_are_whitened(script, capsys):
    script._say_once.cache_clear()
    history(script, config := quirky(script, "raw", steps=20))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == (not getattr(config, "normalize", False))
    assert all("RescaleObservation" in line for line in lines)


@pytest.mark.parametrize(("limit", "steps"), [(None, 1000), (1050, 1050), (-1, 1100)])
def test_a_cut_episode_gets_one_line_and_the_limit_can_be_lifted(capsys, limit, steps):
    hill_climbing._say_once.cache_clear()
    options = dict(env_kwargs={"max_episode_steps": limit}, steps=1, eval_episodes=2)
    (row,), _ = history(hill_climbing, quick(hill_climbing, "Shift-v0", **options))
    assert row["train_return"] == row["eval_return"] == steps
    assert capsys.readouterr().out.count("cut at 1000 steps. Set max_episode_steps") == (not limit)


def all_closed():
    marks = Path("clients.txt").read_text()
    return marks.count("+") == marks.count("-") > 0


def test_every_environment_is_closed(script):
    history(script, quick(script, "Client-v0", steps=20))
    assert all_closed()
    policy = script.load_policy(script.run(quick(script, "Client-v0", steps=20)))
    assert all_closed() and policy(np.ones(1)).shape == (1,)
    with pytest.raises(OSError, match="went dead") as kept:  # its traceback still holds them
        script.run(quick(script, "Client-v0", env_kwargs={"lifetime": 3}))
    assert all_closed() and kept.traceback


def test_a_run_leaves_the_callers_environment_open():
    config = quick(ars, "Client-v0")
    inner = ars.FlatEnv(config).env
    ars.run(config)
    assert not inner.unwrapped.stop.is_set()
    inner.close()


@pytest.mark.parametrize("pool", ["thread", "process"])
@pytest.mark.parametrize("lifetime", [10**9, 30])
def test_the_process_exits(pool, lifetime):
    flags = f"--env odd_envs:Client-v0 --steps 400 --workers 2 --pool {pool} --env-kwargs".split()
    settings = ENVIRON | {"CLIENT_BLOCKS": "1"}
    result = python(ROOT / "ars.py", *flags, f'{{"lifetime": {lifetime}}}', env=settings)
    assert bool(result.returncode) == (lifetime == 30) and all_closed()


def test_other_actions_train_with_the_wrapper_that_the_refusal_points_to(script):
    with pytest.raises(ValueError, match=r"MultiDiscrete.*docs/usage\.md has a wrapper"):
        script.FlatEnv(script.Config("Keys-v0"))
    exec(snippet("usage.md", "class Scores"), names := {"MyEnv": odd_envs.Keys})
    env = script.FlatEnv(script.Config("Buttons-v0"))
    gym.registry.pop("Buttons-v0")
    env.reset(0)
    close(env.env.env.get_wrapper_attr("action")(np.array([0, 0, 1, -1, -2])), [2, 0])
    assert env.step(np.array([0, 0, 1, 0.5, 0]))[1] == 2 and "Scores" in names


@pytest.mark.parametrize("name", ["ars", "erl"])
def test_the_documented_wrappers_learn(name):
    script = import_module(name)
    exec(snippet("usage.md", "class Scores"), {"MyEnv": odd_envs.Keys})
    rows = read_log(script.run(quick(script, "Buttons-v0", steps=300)))
    gym.registry.pop("Buttons-v0")
    assert max(float(row["eval_return"] or 0) for row in rows) == 2
