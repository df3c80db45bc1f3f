"""What every short script promises."""

import json
import re
import shutil
import threading
from dataclasses import fields
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sync
import toy_envs
import tyro
from benchmark_rows import ROWS, UNLISTED
from helpers import ROOT, SCRIPTS, SHORT_EXTRAS, close, edited, python, read_log, source
from learning_checks import check_training

from minimal import ars

QUICK = dict(steps=60, batch_steps=20, epochs=1, pairs=3, warmup=20, minibatch=8, hidden=8)
QUICK |= dict(population=4, elites=2, repeats=1, join_share=1.0)
ANY_TASK = [*SCRIPTS, "extras/multipoint", "extras/cem", "extras/td3"]  # that has a Box of actions


def load(name):
    return import_module("minimal." + name.replace("/", "."))


def task_for(name):
    return toy_envs.Pick if "dqn" in name else toy_envs.Follow


def quick(script, **changes):
    names = {field.name for field in fields(script.Config)}
    return script.Config(**{name: x for name, x in QUICK.items() if name in names} | changes)


@pytest.mark.parametrize("name", SCRIPTS + SHORT_EXTRAS)
def test_the_utils_are_a_small_equal_copy_and_nothing_is_typed_any(name):
    text = source(f"minimal/{name}")
    assert sync.synced(text) == text, "run python tools/sync.py"
    assert text.partition(sync.BEGIN)[2].partition(sync.END)[0].count("\n") - 1 <= 60
    assert '# requires-python = ">=3.11"' in text
    assert text.endswith(f'main("minimal/{name}")\n') and not re.search(r"[ \[]Any\b", text)


@pytest.mark.parametrize("name", SCRIPTS)
def test_with_no_utils_and_another_network_it_learns_on_a_wrapped_object(name):
    edits = {
        "openai_es": [("np.tanh(x)", "np.maximum(x, 0)"), ("config.hidden,", "config.hidden, 8,")],
        "ddpg_quadcopter": [('"relu"', '"tanh"'), ("range(2)", "range(1)")],
        "erl": [("nn.ReLU()", "nn.Tanh()")],
    }
    for torch_file in ["reinforce", "ppo"]:
        edits[torch_file] = [("nn.Tanh(), nn.Linear(hidden, hidden), nn.Tanh()", "nn.ReLU()")]
    text = source(f"minimal/{name}")
    script = edited(f"minimal/{name}", (text[text.index(sync.BEGIN) :], ""), *edits.get(name, []))
    assert not hasattr(script, "main")
    check_training(script, name, trials=1)


@pytest.mark.parametrize("name", ANY_TASK)
def test_the_seed_decides_the_run_and_a_reused_observation_changes_nothing(name):
    class Reusing(toy_envs.Untidy):
        reward = toy_envs.Follow.reward

    def rows(env, seed):
        return [row for row, _ in script.train(env, quick(script, seed=seed))]

    script = load(name)
    first = rows(toy_envs.Follow(), 1)
    np.testing.assert_equal(rows(Reusing(), 1), first)
    other, _ = next(script.train(toy_envs.Follow(), quick(script, seed=2)))
    assert other["train_return"] != first[0]["train_return"]
    assert first[-1]["steps"] >= 60 > max([0, *(row["steps"] for row in first[:-1])])


@pytest.mark.parametrize("name", [*ANY_TASK, "extras/dqn"])
def test_every_step_is_counted_and_a_yielded_policy_never_changes(name):
    script, steps = load(name), []
    env = gym.wrappers.TransformReward(task_for(name)(), lambda r: steps.append(r) or r)
    iterations = script.train(env, quick(script, steps=200))
    observations = np.random.default_rng(0).uniform(-1, 1, (30, *env.observation_space.shape))
    _, policy = next(iterations)
    actions = [*map(policy, observations)]
    *_, (row, _) = iterations
    assert row["steps"] == len(steps) and [*map(policy, observations)] == actions
    if name in ("hill_climbing", "reinforce", "ppo", "erl"):
        assert policy.args[1] is getattr(policy, "theta" if name == "hill_climbing" else "network")


@pytest.mark.parametrize("name", ANY_TASK)
def test_outputs_cover_a_lopsided_box(name):
    script, space = load(name), toy_envs.Lopsided.action_space
    for output, expected in [(0.0, [450, 1]), (0.1, [495, 1.2]), (-1.0, [0, -1]), (7.0, [900, 3])]:
        outputs = np.full(2, output)
        if name in ("hill_climbing", "extras/cem"):
            action = script.act(space, outputs[:, None], np.ones(1))
        elif name == "extras/multipoint":  # one neuron, which its bias holds at 1
            action = script.act(space, np.array([[0, 99, *outputs]]), np.ones(1))
        elif hasattr(script, "to_env"):
            on_policy = name in ("reinforce", "ppo")
            action = script.to_env(space, script.tensor(outputs) if on_policy else outputs)
        else:
            action = script.act(space, lambda obs: obs, outputs)
        close(action, expected, 1e-4)
        assert space.contains(action)


@pytest.mark.parametrize("name", ANY_TASK)
@pytest.mark.parametrize("acts", ["infinite", "multi"])
def test_other_actions_are_refused(name, acts):
    script, env = load(name), gym.wrappers.FlattenObservation(toy_envs.Shaped(acts=acts))
    with pytest.raises(AssertionError, match="is not a bounded Box"):
        next(script.train(env, quick(script)))


@pytest.mark.parametrize("name", SCRIPTS + SHORT_EXTRAS)
def test_a_lone_copy_writes_its_run_folder(name):
    shutil.copy(ROOT / f"minimal/{name}.py", "mine.py")
    fewer = ["--repeats", "1"] * (name == "erl")
    result = python("mine.py", "--steps", "1", "--seed", "3", "--out", "my run", *fewer)
    assert (result.returncode, result.stderr) == (0, "") and "train_return" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("Score: ")
    settings, (row,) = json.loads(Path("my run/config.json").read_text()), read_log("my run")
    assert (settings["script"], settings["file"]) == (f"minimal/{name}", "mine")
    assert settings["seed"] == 3 and list(row)[:3] == ["iteration", "steps", "train_return"]
    assert np.isfinite(float(row["train_return"]))
    assert Path("my run/curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", SCRIPTS + SHORT_EXTRAS)
def test_a_size_that_would_hang_or_do_nothing_is_named(name):
    config = load(name).Config
    may_be_zero = {"seed", "warmup", "critic_epochs"} | ({"elites"} if name == "erl" else set())
    sizes = [x.name for x in fields(config) if x.type is int and x.name not in may_be_zero]
    for size, value in product(sizes, [0, -1]):
        with pytest.raises(AssertionError, match=size):
            config(**{size: value})
    if "multipoint" in name:
        with pytest.raises(AssertionError, match="anchors must be below population"):
            config(anchors=8)


@pytest.mark.parametrize("name", [*SCRIPTS, "extras/cem", "extras/dqn", "extras/td3"])
def test_the_docstrings_commands_start_and_are_the_ones_measured(name):
    script = load(name)
    parse = partial(tyro.cli, script.Config)
    commands = re.findall(
        r"(?m)^    python minimal/\S+(.*)", re.sub(r"\\?\n {8}", " ", script.__doc__)
    )
    configs = [parse(args=command.split()) for command in commands]
    rows = [row for key, row in ROWS.items() if key not in UNLISTED]
    rows = [row for row in rows if row.script == f"minimal/{name}"]
    assert configs == [parse(args=row.flags) for row in rows] and configs[0] == script.Config()
    assert f"docs/{Path(name).name}.md" in script.__doc__
    for config in configs[1:]:  # the first starts in a lone copy
        if "Lander" in config.env:
            pytest.importorskip("Box2D")
        config = quick(script, **{k: x for k, x in vars(config).items() if k not in QUICK})
        assert next(script.train(gym.make(config.env, max_episode_steps=20), config))[0]["steps"]


def test_a_run_is_never_overwritten_and_a_mistake_leaves_nothing():
    command = ROOT / "minimal/ars.py", "--steps", "1", "--env"
    assert "CartPoel" in python(*command, "CartPoel-v1").stderr and not list(Path().iterdir())
    assert python(*command, "odd_envs:Client-v0", "--out", "run").returncode == 0
    assert Path("clients.txt").read_text() == "++--"
    before = read_log("run")
    assert "never overwritten" in python(*command, "CartPole-v1", "--out", "run").stderr
    assert read_log("run") == before


def test_each_environment_gets_a_thread_and_results_do_not_change():
    class Meeting(toy_envs.Follow):
        def start(self):
            barrier.wait(60)  # which only passes when three threads are playing at once
            super().start()

    barrier, config = threading.Barrier(3), ars.Config(steps=90, directions=3)
    together = [row for row, _ in ars.train(Meeting(), config, Meeting(), Meeting())]
    assert together == [row for row, _ in ars.train(toy_envs.Follow(), config)]
