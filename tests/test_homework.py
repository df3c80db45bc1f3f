"""What a student does with a short file: wrap its task, paste it, and hand in the policy."""

import inspect
import json
import re
import shutil
from functools import partial
from pathlib import Path

import compare
import gymnasium as gym
import numpy as np
import odd_envs
import pytest
import toy_envs
from gymnasium import wrappers
from helpers import ROOT, SCRIPTS, close, python, read_log, snippet, source
from test_short_form import ANY_TASK, load, quick, task_for

from minimal import ars

COURSE = [*SCRIPTS, "extras/cem", "extras/dqn", "extras/td3"]
EVERY = [*ANY_TASK, "extras/dqn"]


def last_policy(name, env, **changes):
    *_, (_, policy) = load(name).train(env, quick(load(name), **changes))
    return policy


@pytest.mark.parametrize("name", [*EVERY, "extras/ars_dqn"])
def test_what_would_be_silently_wrong_is_named(name):
    def later(fault):  # a fault that is not there from the start
        calls = iter(range(10**6))
        return lambda x: fault(x) if next(calls) == 7 else x

    task = task_for(name)
    table = toy_envs.Table(action_space=task().action_space, reward=lambda _: 0.0)
    for env, remedy in [
        (table, "FlattenObservation"),
        (wrappers.FrameStackObservation(task(), 2), "FlattenObservation"),
        (gym.vector.SyncVectorEnv([task] * 4), "pass one env"),
        (wrappers.TransformReward(task(), np.atleast_1d), "reward is an array"),
        (wrappers.TransformReward(task(), later(lambda _: np.nan)), "gave NaN"),
        (wrappers.TransformReward(task(), later(lambda _: -np.inf)), "gave NaN"),
        (wrappers.TransformObservation(task(), later(lambda x: x * np.nan), None), "gave NaN"),
    ]:
        with pytest.raises(AssertionError, match=remedy):
            last_policy(name, env)


@pytest.mark.parametrize("name", EVERY)
def test_a_batch_of_observations_is_refused(name):
    env = task_for(name)()
    policy = last_policy(name, env, steps=1)
    size = env.observation_space.shape[0]
    for rows in [size + 1, 4]:  # never an index into the flattened batch
        with pytest.raises((AssertionError, ValueError)):
            policy(np.zeros((rows, size), np.float32))


@pytest.mark.parametrize("name", ANY_TASK)
def test_every_whole_number_of_an_integer_box_is_played(name):
    played = []
    env = odd_envs.Gears()
    env = wrappers.TransformAction(env, lambda x: played.append(x[0]) or x, env.action_space)
    no_updates = {"warmup": 1000} if "ddpg" in name else {}  # compiling one takes seconds
    last_policy(name, env, steps=400, noise=2.0, **no_updates)
    assert set(played) == {-1, 0, 1}
    if hasattr(script := load(name), "to_env"):
        outputs = [np.float32([x]) for x in [-0.6, -0.4, 0.4, 0.6]]
        outputs = map(script.tensor, outputs) if name in ("reinforce", "ppo") else outputs
        close([script.to_env(env.action_space, x) for x in outputs], [[-1], [0], [0], [1]])


def test_an_integer_box_is_learned():
    policy = last_policy("ars", odd_envs.Gears(), steps=3000)
    assert [policy(lamp).item() for lamp in np.eye(3)] == [-1, 0, 1]


def recipes(name):
    """The lines that homework.md gives to save this file's policy, and to load it."""
    page, stem = (ROOT / "docs/homework.md").read_text(encoding="utf-8"), Path(name).name
    if row := re.search(rf"(?m)^\| [\w, ]*\b{stem}\b[\w, ]* \| `(.+)` \| `(.+)` \|", page):
        return row[1], f'saved = np.load("policy.npz")\npolicy = {row[2]}'
    words = {"ars": ["np.savez", "np.load"], "ddpg_quadcopter": ["network.save", "load_model"]}
    save, restore = map(
        partial(snippet, "homework.md"), words.get(name, ["torch.save", "torch.load"])
    )
    if own := re.search(rf"{stem.upper()} has\s+`(Learner.+?)`", page):
        restore = restore.replace("Actor(env, config)", own[1])
    return save, restore


@pytest.mark.parametrize(
    "names",
    [[x for x in COURSE if "ddpg" not in x], ["ddpg_quadcopter"]],
    ids=["rest", "ddpg"],
)
def test_a_saved_policy_acts_the_same_in_a_new_process(names, tmp_path, monkeypatch):
    points, expected = np.random.default_rng(0).uniform(-1, 1, (40, 2)).round(3), []
    program = ["import json, os, toy_envs"]
    for name in names:
        (folder := tmp_path / Path(name).name).mkdir()
        monkeypatch.chdir(folder)
        task, script = toy_envs.Pick if "dqn" in name else toy_envs.Aim, load(name)
        settings = {"ars": {"normalize": True}, "hill_climbing": {"max_noise": 0.1}}.get(name, {})
        policy = last_policy(name, task(), steps=200, **settings)
        save, restore = recipes(name)
        exec(save, vars(script) | {"policy": policy})
        expected.append([np.array(policy(obs)).tolist() for obs in points])
        assert len(np.unique(expected[-1], axis=0)) > 1
        program += [f"from {script.__name__} import *", f"os.chdir({str(folder)!r})"]
        program += [f"env, config = toy_envs.{task.__name__}(), {quick(script)!r}", restore]
        actions = f"[np.array(policy(x)).tolist() for x in np.array({points.tolist()})]"
        program.append(f"print(json.dumps({actions}))")
    result = python("-c", "\n".join(program), cwd=ROOT)
    assert [*map(json.loads, result.stdout.splitlines())] == expected, result.stderr


def test_the_score_is_the_last_policys_on_fresh_episodes():
    result = python(ROOT / "minimal/ars.py", "--env", "toy_envs:Aim-v0", "--steps", "200")
    *_, (_, policy) = ars.train(toy_envs.Aim(), ars.Config(steps=200))
    env, totals = toy_envs.Aim(), np.zeros(10)
    for episode in range(10):
        obs, _ = env.reset(seed=2**31 + episode)  # training draws its seeds from below 2**31
        for _ in range(env.length):
            obs, reward, *_ = env.step(policy(obs))
            totals[episode] += reward
    last_line = result.stdout.splitlines()[-1]
    assert last_line.startswith(f"Score: {totals.mean():.2f} ± {totals.std():.2f} on 10 fresh")


def test_an_endless_episode_hangs_neither_the_score_nor_training():
    idle = lambda _: np.float32([0])  # noqa: E731
    assert ars.episode_return(toy_envs.Endless(), idle, 0) == 10_000
    env = toy_envs.Endless(action_space=gym.spaces.Discrete(2))
    env.step = lambda _: (toy_envs.ONE, 0.0, False, False, {})
    with pytest.raises(AssertionError, match="add a TimeLimit"):
        last_policy("hill_climbing", env)
    for name in EVERY:  # PPO cuts its own batches
        assert ("< 100_000" in source(f"minimal/{name}")) == (name != "ppo")


def test_a_whole_file_runs_in_jupyter_pasted_and_through_run():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    shutil.copy(ROOT / "minimal/hill_climbing.py", "mine.py")
    pasted = source("minimal/ars", [("300_000", "1")])
    cells = [pasted, "%run mine.py --steps 1 --seed 4 --out given"]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    nbclient.NotebookClient(notebook, timeout=300).execute()
    for cell in notebook.cells:
        assert {output.name for output in cell.outputs} == {"stdout"}  # no warning
        assert "Score: " in "".join(output.text for output in cell.outputs)
    assert json.loads(Path("given/config.json").read_text())["seed"] == 4
    assert len(list(Path("runs").glob("*/curve.png"))) == 1


def test_the_recipes_run(capsys):
    pytest.importorskip("imageio_ffmpeg")
    names = {}
    for words in ["TimeLimit(", "the skeleton made", "mimsave"]:
        exec(re.sub(r"steps=[\d_]+", "steps=1", snippet("homework.md", words)), names)
    assert "train_return" in capsys.readouterr().out
    assert Path("policy.mp4").read_bytes()[4:8] == b"ftyp"

    class Seedless(toy_envs.Follow):
        def reset(self):
            return super().reset()

    assert last_policy("ars", names["Unseeded"](Seedless())).theta.any()
    for state in [1, 4]:
        with pytest.raises(AssertionError, match=f"{state} is not in Discrete"):
            names["Checked"](toy_envs.Table(obs=lambda state=state: state)).reset()


def test_a_second_environment_can_share_the_firsts_statistics():
    env, second = (wrappers.NormalizeObservation(toy_envs.Counter()) for _ in range(2))
    last_policy("ars", env)
    exec(snippet("homework.md", "obs_rms"), {"env": env, "second": second})
    for _ in range(3):
        close(second.reset()[0], [-1.5 / np.std([0, 1, 2, 3])], 1e-3)


@pytest.mark.parametrize("name", ["ars", "reinforce", "ppo"])
def test_a_released_short_run_opens_whole_and_repeats(name):
    folder = ROOT / "tests/runs_short" / name
    (run,), damaged = compare.read_runs([folder])
    log, script = read_log(folder), load(name)
    assert not damaged and not run.diverged
    for column in log[0]:
        np.testing.assert_equal(run.log[column], [float(row[column]) for row in log])
    names = inspect.signature(script.Config).parameters
    config = script.Config(**{name: run.config[name] for name in names})
    row, _ = next(script.train(gym.make(config.env), config))
    for column in log[0].keys() - {"iteration"}:
        close(row[column], float(log[0][column]), 1e-3, column)
