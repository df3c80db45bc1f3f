"""What the tests share."""

import csv
import inspect
import os
import re
import subprocess
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path
from types import ModuleType, SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parent.parent
NUMPY = ["hill_climbing", "ars", "openai_es"]
POOLED = ["ars", "openai_es"]
BOX_ONLY = ["ddpg_quadcopter", "erl", "sac", "cerl"]
SCRIPTS = [*NUMPY, "reinforce", "ppo", "ddpg_quadcopter", "erl"]
EXTRAS = sorted(path.stem for path in ROOT.glob("extras/*.py"))
SHORT_EXTRAS = sorted(f"extras/{path.stem}" for path in ROOT.glob("minimal/extras/*.py"))
# The extras that cannot play the toy tasks, and what they play in their place.
OWN_TASKS = {
    "tabular_pg": dict(env="FrozenLake-v1", env_kwargs={"desc": ["SFG"]}, batch_episodes=4),
    "merl_rovers": dict(env="Rovers-v0", population=3, repeats=1, updates_per_step=0.02, steps=500),
    "swarm_consensus": dict(env="Consensus-v0", agents=4, generations=1),
}
ENVIRON = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
ENVIRON |= {"PYTHONPATH": str(ROOT / "tests"), "PYTHONIOENCODING": "utf-8"}


def equation(name, only=None, extreme=False):
    """Mark a test of one equation. It runs on both forms, and on a student's version of either.

    Such a test takes the module as `form` and no other fixture, judges with `close` or `holds`,
    and accepts any correct version. `only` is "short" or "full". An `extreme` test has numbers
    that a correct formula may overflow on.
    """

    def mark(test):
        test.equation, test.only, test.extreme = name, only, extreme
        return test

    return mark


def is_short(form):
    return not hasattr(form, "FlatEnv")


# The `script` fixture is each script that takes any task. With this mark, it is all of them.
every_script = pytest.mark.parametrize("script", SCRIPTS + EXTRAS, indirect=True)


def plain(value):
    return np.asarray(value.detach() if hasattr(value, "detach") else value)


def holds(condition, expected, got):
    if not condition:
        raise AssertionError(f"expected: {expected}\ngot: {got}")


def close(got, expected, tolerance=1e-6, what=""):
    """Equal in shape, so that nothing passes by broadcasting, and nearly equal in value."""
    holds(got is not None, f"{what} {expected}".strip(), None)
    got, expected = plain(got), plain(expected)
    holds(got.shape == expected.shape, f"{what} shape {expected.shape}".strip(), got.shape)
    same = np.allclose(got, expected, rtol=1e-5, atol=tolerance)
    holds(same, f"{what} {expected}".strip(), got)


def python(*args, cwd=None, env=ENVIRON, timeout=600):
    command = [sys.executable, *map(str, args)]
    options = {"capture_output": True, "encoding": "utf-8", "timeout": timeout}
    return subprocess.run(command, cwd=cwd, env=env, **options)


def read_log(folder):
    """The rows of progress.csv, without the one column that varies between equal runs."""
    rows = csv.DictReader((Path(folder) / "progress.csv").read_text().splitlines())
    return [{name: cell for name, cell in row.items() if name != "seconds"} for row in rows]


def final_state(script, env, **options):
    *_, (_, state) = script.train(script.preset(env, **options))
    return state


def score(script, env, episodes=20, **options):
    """Train, then play the best policy on starts that training never saw."""
    config, state = script.preset(env, **options), final_state(script, env, **options)
    task = script.FlatEnv(config)
    seeds = range(2**31, 2**31 + episodes)
    return script.evaluate(task, script.best_policy(config, task, state), seeds)


def spy(monkeypatch, owner, name):
    """A list that gains the arguments and the result of each call, as they were at the time."""
    function, calls = getattr(owner, name), []

    def kept(value):
        return np.array(plain(value)) if getattr(value, "shape", ()) else value

    def record(*args, **keywords):
        given = inspect.signature(function).bind(*args, **keywords).arguments
        calls.append(call := SimpleNamespace(**{key: kept(x) for key, x in given.items()}))
        result = function(*args, **keywords)
        call.result = kept(result)
        return result

    monkeypatch.setattr(owner, name, record)
    return calls


def iterate(form, env, iterations, env_kwargs=None, **settings):
    """The first rows of either form on a registered task, each with its state or policy."""
    if is_short(form):
        run = form.train(gym.make(env, **env_kwargs or {}), form.Config(**settings))
    else:
        run = form.train(form.Config(env, env_kwargs or {}, eval_episodes=1, **settings))
    with closing(run):
        return list(islice(run, iterations))


def both_forms(name):
    return pytest.mark.parametrize("form", [name, f"minimal.{name}"], indirect=True)


def source(name, edits=()):
    """A file's text after edits, each of which ends in the old text and the new."""
    text = (ROOT / f"{name}.py").read_text(encoding="utf-8")
    for *_, old, new in edits:
        assert old in text, old
        text = text.replace(old, new)
    return text


def edited(name, *edits):
    """A script as a student might have changed it, imported."""
    module = sys.modules["edited"] = ModuleType("edited")
    module.__file__ = "edited.py"
    exec(source(name, edits), vars(module))
    return module


def snippet(page, words):
    """The block of code in a page of docs/ that has these words."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    (block,) = [x for x in re.findall(r"```\w+\n(.*?)```", text, re.DOTALL) if words in x]
    return block
