"""The score is that of what was learned, on the student's own task and code."""

import json
import shutil
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import own_tasks
import pytest
import resume
import toy_envs
import watch
from helpers import ENVIRON, ROOT, edited, python, read_log, source
from quick import history, last_policy, quick
from runfolder import saved
from runfolder.saved import open_run

import ars

pytestmark = pytest.mark.usefixtures("no_pictures")
ONE = np.ones(1, np.float32)


def score(folder):
    return json.loads(Path(folder, "score.json").read_text())["mean"]


@pytest.fixture
def watched(monkeypatch, capsys):
    def command(*flags):
        monkeypatch.setattr(sys, "argv", ["watch.py", *map(str, flags), "--seed", "0"])
        monkeypatch.setattr(watch, "NO_DISPLAY", True)
        capsys.readouterr()
        watch.main()
        return capsys.readouterr().out

    return command


@pytest.mark.parametrize(
    ("name", "pool"),
    [("cem", {"hidden": 0}), ("ars", {"workers": 2}), ("ars", {"workers": 2, "pool": "process"})],
)
def test_a_curriculum_is_scored_as_training_left_it(name, pool):
    script = import_module(name)
    folder = script.run(quick(script, "own_tasks:Drifting-v0", steps=5000, eval_every=4000, **pool))
    assert score(folder) > -0.05 and script.load_policy(folder)(ONE) == pytest.approx(0.8, abs=0.1)
    run = open_run(folder)
    assert score(resume.resume(run, replace(run.config, steps=9000))) > -0.05


def test_rewards_that_shrink_do_not_keep_the_untrained_policy():
    folder = ars.run(quick(ars, "own_tasks:Fading-v0", steps=800))
    assert ars.load_policy(folder)(ONE) == 1


def test_a_rows_own_evaluation_chooses_the_best_policy():
    script = edited("ars", ('row["spread"] = shifted.std()', 'row["eval_return"] = -steps'))
    assert np.load(script.run(quick(script, steps=800)) / "checkpoint.npz")["best_steps"] == 80


MEMORY = [
    ("self.centre, self.scale = w", "self.memory = 0\n        self.centre, self.scale = w"),
    (
        "        output = network(",
        "        self.memory = obs = obs + self.memory\n        output = network(",
    ),
]


def test_a_memory_is_cleared_in_evaluation_watching_and_loading(watched):
    Path("edited.py").write_text(source("openai_es", MEMORY), encoding="utf-8")
    script = edited("openai_es", *MEMORY)
    folder = script.run(quick(script, "own_tasks:Recall-v0", steps=900, normalize=False))
    assert score(folder) == 1
    assert "Score: 1.00" in watched(folder, "--script", "edited.py", "--episodes", 20)
    policy = script.load_policy(folder)
    assert policy(5 * ONE) == policy(-ONE) == 1
    policy.reset()
    assert policy(-ONE) == 0


@pytest.mark.parametrize("name", ["reinforce", "ppo", "ppo_lbfgs", "async_reinforce"])
def test_where_the_best_policy_is_random_the_saved_one_samples(name, capsys, watched):
    script = import_module(name)
    folder = script.run(quick(script, "own_tasks:Switched-v0", steps=300))
    assert "fresh episodes, sampling its actions" in capsys.readouterr().out
    assert {row["eval_return"] for row in read_log(folder)} <= {"-60.0", ""}
    policy = script.load_policy(folder)
    assert score(folder) > -20 and {policy(ONE) for _ in range(40)} == {0, 1}
    played = watched(folder, "--episodes", 20)
    assert "sampling" in played and float(played.split("Score: ")[1].split()[0]) > -20


@pytest.mark.parametrize("name", ["reinforce", "ppo"])
def test_eval_actions_decides_the_curve_the_score_and_the_policy_but_not_training(name):
    script, logs = import_module(name), []
    for way, actions in [("greedy", 1), ("sampled", 2)]:
        config = quick(script, "own_tasks:Switched-v0", eval_actions=way, eval_every=1)
        logs.append(read_log(folder := script.run(config)))
        assert (score(folder) == -60) == (logs[-1][0]["eval_return"] == "-60.0") == (actions == 1)
        policy = history(script, own_tasks.Switched(), config)[1][-1]
        assert len({policy(ONE) for _ in range(40)}) == actions
    assert [row["entropy"] for row in logs[0]] == [row["entropy"] for row in logs[1]]


def test_sampling_does_not_win_by_luck():
    script = import_module("reinforce")
    config, env = quick(script), toy_envs.Pick(reward=lambda _: env.np_random.normal())
    policy = last_policy(script, env)
    env.reset = lambda seed: toy_envs.Pick.reset(env)  # so that two rivals' luck differs
    winners = [script.challenge(env, config, policy, policy) for _ in range(20)]
    assert not any(winner.samples for winner in winners)


@pytest.mark.parametrize("name", ["erl", "cerl"])
@pytest.mark.parametrize("learner_is_better", [True, False])
def test_the_better_of_champion_and_learner_is_saved(name, learner_is_better, monkeypatch):
    script = import_module(name)

    def train(env, config):
        policy = script.make_policy(env, config)
        learner = policy.actor if name == "erl" else policy.actors[1]
        learner.network[-1].bias.data[:] = 9 if learner_is_better else -9
        policy.network.network[-1].weight.data[:] = 0
        policy.network.network[-1].bias.data[:] = 1
        yield {"steps": 200, "episodes": 1, "train_return": 0}, policy

    monkeypatch.setattr(script, "train", train)
    monkeypatch.delattr(script, "draw_pictures", raising=False)
    expected = 1 if learner_is_better else np.tanh(1)
    folder = script.run(quick(script, "own_tasks:Fading-v0", env_kwargs='{"episodes": 1e6}'))
    assert script.load_policy(folder)(ONE) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["erl", "cerl", "td3", "sac", "dqn", "ars_dqn", "ddpg_quadcopter"])
def test_a_transition_that_is_added_twice_is_one_step(name, monkeypatch):
    script = import_module(name)
    add, config = script.ReplayBuffer.add, quick(script, steps=40)
    monkeypatch.setattr(script.ReplayBuffer, "add", lambda *args: [add(*args), add(*args)])
    row = history(script, script.make_env(config), config)[0][-1]
    assert row["steps"] == 5 * row["episodes"]


def copy_in(folder, *edits, newline="\n"):
    Path(folder).mkdir()
    path = Path(folder, "ars.py")
    path.write_text(source("ars", edits), encoding="utf-8", newline=newline)
    return path


BACKWARDS = "theta @ ((obs - mean) / std)", "-theta @ ((obs - mean) / std)"


def test_an_edited_copy_that_keeps_its_name_is_never_played_with_the_shipped_code(watched):
    script = saved.import_file(copy := copy_in("mine", BACKWARDS))
    folder = script.run(quick(script, steps=800))
    with pytest.raises(SystemExit, match="an edited copy trained this run. Give --script"):
        open_run(folder)
    assert "Note" not in watched(folder, "--script", copy)
    assert "ars is not the code that trained" in watched(folder, "--script", "ars")


def test_an_unedited_copy_opens_whatever_its_line_endings_unless_ours_is_edited(monkeypatch):
    script = saved.import_file(copy_in("windows", newline="\r\n"))
    folder = script.run(quick(script))
    assert open_run(folder).code == ars.CODE
    monkeypatch.setitem(saved.SHIPPED, "ars", copy_in("checkout", BACKWARDS))
    with pytest.raises(SystemExit, match="it has been edited. Give --script"):
        open_run(folder)


def test_another_releases_run_opens_with_no_flag():
    folder = ars.run(quick(ars))
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text.replace(ars.CODE, saved.released()["ars"][0]))
    assert open_run(folder).script.CODE == ars.CODE


@pytest.mark.parametrize("module", ["my_env", "compare", "watch"])
def test_the_current_folders_module_is_the_one_used(module):
    shutil.copytree(ROOT / "tools", "checkout/tools")
    shutil.copy(ROOT / "ars.py", "checkout")
    Path("checkout/my_env.py").write_text("raise SystemExit('last week')")
    shutil.copy(toy_envs.__file__, f"{module}.py")
    commands = [
        f"ars.py --env {module}:Aim-v0 --steps 1 --workers 1 --out run",
        {"my_env": "tools/resume.py run --steps 99"}.get(module, "tools/watch.py run"),
    ]
    for command in commands:
        result = python(*f"checkout/{command}".split(), env=ENVIRON | {"PYTHONPATH": ""})
        assert "Score: " in result.stdout, result.stderr


@pytest.mark.parametrize("value", [Path("maps"), np.ones(2), None])
def test_a_setting_is_saved_or_named_before_training(value, monkeypatch):
    script = edited("ars", ("    out: str | None", "    mine: Any = None\n    out: str | None"))
    if value is None:
        assert script.load_policy(script.run(quick(script)))(np.ones(2)).shape == (2,)
        return
    monkeypatch.delattr(script, "train")
    with pytest.raises(ValueError, match="the setting mine cannot be saved"):
        script.run(quick(script, mine=value))


def test_a_setting_named_workers_does_not_make_a_pool():
    script = edited("hill_climbing", ("    out: str", "    workers: int = 3\n    out: str"))
    assert (script.run(quick(script, workers=3)) / "score.json").exists()
