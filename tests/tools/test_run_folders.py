"""Resuming and upgrading, with folders as they are really left, and those of past releases."""

import csv
import json
import shutil
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import resume
import upgrade
from comparison.runs import read_runs
from helpers import ROOT, close, edited, read_log, source, spy
from quick import NUMPY, OWN_TASKS, quick
from runfolder import bounded
from runfolder.saved import open_run

import ars

pytestmark = pytest.mark.usefixtures("no_pictures")
FORMAT_1 = sorted(
    [*ROOT.glob("tests/stored/format_1/*/"), *ROOT.glob("tests/stored/format_1_first/*/")]
)
FORMAT_2, STATES = sorted(ROOT.glob("tests/stored/format_2/*/")), ROOT / "tests/stored/states"
NO_CHECKPOINT = sorted(
    [*ROOT.glob("tests/stored/no_checkpoint/*/"), *ROOT.glob("tests/stored/no_checkpoint_first/*/")]
)


def named(folder):
    return f"{folder.parent.name}-{folder.name}"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def tool(monkeypatch):
    def command(module, *flags):
        monkeypatch.setattr(sys, "argv", ["tool", *map(str, flags)])
        module.main()

    return command


@pytest.fixture
def run():
    return ars.run(quick(ars, steps=400, out="run"))


def rewrite_log(folder, change, **options):
    header, *rows = csv.reader((folder / "progress.csv").read_text().splitlines())
    with open(folder / "progress.csv", "w", newline="", **options) as file:
        csv.writer(file).writerows(change(header, rows))


@pytest.mark.parametrize(
    "change",
    [
        lambda header, rows: [row[::-1] for row in [header, *rows]],
        lambda header, rows: [header, *sorted(rows, key=lambda row: row[4])],
        lambda header, rows: [header, *rows, [""] * 7, []],
        lambda header, rows: [["My run"], [name.title() for name in header], *rows],
    ],
    ids=["columns", "sorted", "blank", "titled"],
)
def test_a_rearranged_log_resumes_as_the_untouched_one_does(run, tool, change):
    rewrite_log(run, change, encoding="utf-8-sig")
    (run / "config.json").write_text((run / "config.json").read_text(), "utf-16")
    tool(resume, run, "--steps", 700, "--out", "more")
    assert read_log("more") == read_log(ars.run(quick(ars, steps=700)))


def test_semicolons_decimal_commas_and_a_line_cut_by_a_full_disk(run, tool):
    text = (run / "progress.csv").read_text().replace(",", ";").replace(".", ",")
    (run / "progress.csv").write_text(text + "6;48")
    (run / "score.json").unlink()
    tool(resume, run, "--steps", 700, "--out", "more")
    assert read_log("more") == read_log(ars.run(quick(ars, steps=700)))


def test_a_students_column_keeps_its_capitals(tool):
    edit = '"spread"', '"Spread"'
    Path("edited.py").write_text(source("ars", [edit]), encoding="utf-8")
    script = edited("ars", edit)
    tool(
        resume, script.run(quick(script)), "--steps", 400, "--script", "edited.py", "--out", "more"
    )
    assert read_log("more") == read_log(script.run(quick(script, steps=400)))


def test_an_added_column_is_kept(run, tool):
    rewrite_log(run, lambda header, rows: [["note", *header], *(["café", *row] for row in rows)])
    tool(resume, run, "--steps", 480, "--out", "more")
    assert [row["note"] for row in read_log("more")] == ["café"] * 5 + [""]


@pytest.mark.parametrize("name", ["config.json", "checkpoint.npz", "progress.csv"])
@pytest.mark.parametrize("damage", ["missing", "empty", "halved", "other"])
def test_a_damaged_run_says_which_file(run, tool, name, damage):
    content = (run / name).read_bytes()
    (run / name).write_bytes(
        {"halved": content[: len(content) // 2], "other": b"[]"}.get(damage, b"")
    )
    if damage == "missing":
        (run / name).unlink()
    with pytest.raises(SystemExit, match=name):
        tool(resume, run, "--steps", 700, "--out", "more")
    assert not Path("more").exists()


@pytest.mark.parametrize(
    ("name", "env", "seed"), [("hill_climbing", None, 0), ("ars", "Follow-v0", 0), ("ars", None, 1)]
)
def test_a_checkpoint_from_elsewhere_is_refused(run, tool, name, env, seed):
    other = import_module(name).run(quick(import_module(name), env, steps=400, seed=seed))
    shutil.copy(other / "checkpoint.npz", run)
    with pytest.raises(SystemExit, match="checkpoint.npz"):
        tool(resume, run, "--steps", 700)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "higher --steps"),
        ("--steps 700 --goal -99", "higher --goal"),
        ("--steps 700 --out run", "already holds a run"),
        ("--steps 700 --script hill_climbing", "a run of ars"),
        ("--steps 700 --device cuda", "device"),
    ],
)
def test_a_mistake_in_resuming_is_named_and_changes_nothing(run, tool, flags, cause):
    before = contents(run)
    with pytest.raises(SystemExit, match=cause):
        tool(resume, run, *flags.split())
    assert contents(run) == before and not Path("runs").exists()


def test_a_run_that_only_lacks_its_score_is_finished(run, tool):
    score = (run / "score.json").read_text()
    (run / "score.json").unlink()
    tool(resume, run, "--out", "more")
    assert read_log("more") == read_log(run) and Path("more/score.json").read_text() == score


def test_an_edited_copy_is_resumed_with_that_copy(tool):
    edit = "policy.theta + ars_step", "policy.theta - ars_step"
    Path("edited.py").write_text(source("ars", [edit]), encoding="utf-8")
    script = edited("ars", edit)
    script.run(quick(script, out="run"))
    with pytest.raises(SystemExit, match="Give --script"):
        tool(resume, "run", "--steps", 400)
    tool(resume, "run", "--steps", 400, "--script", "edited.py", "--out", "more")
    assert read_log("more") == read_log(script.run(quick(script, steps=400)))


def stored_actions(folder, env):
    """Observations, and the actions that the release gave for them."""
    if (folder / "actions.json").exists():
        pairs = json.loads((folder / "actions.json").read_text())
        return [(pair["obs"], pair["action"]) for pair in pairs]
    obs = env.reset(seed=0)[0] if folder.name in OWN_TASKS else [0.6, -0.8, 1.0]
    return [(obs, json.loads((folder.parent / "actions.json").read_text())[folder.name])]


def assert_resumes(folder, tool):
    old = read_log(folder)
    tool(resume, folder, "--steps", int(old[-1]["steps"]) + 1, "--out", "more")
    *kept, added = read_log("more")
    assert [{name: row[name] for name in old[0]} for row in kept] == old
    assert int(added["steps"]) > int(old[-1]["steps"])


@pytest.mark.parametrize("folder", FORMAT_2, ids=named)
def test_a_format_2_run_and_a_saved_state_give_the_same_actions(folder, tool):
    before, script = contents(folder), import_module(folder.name.partition("-")[0])
    run, state = open_run(folder), dict(np.load(STATES / f"{folder.name}.npz"))
    saved = script.make_policy(script.make_env(run.config), run.config, state)
    np.testing.assert_equal(saved.state(), state)
    for policy, path in [
        (script.load_policy(folder), folder / "actions.json"),
        (saved, STATES / f"{folder.name}.json"),
    ]:
        for pair in json.loads(path.read_text()):
            obs = pair["obs"]
            close(policy(obs if np.isscalar(obs) else np.array(obs)), pair["action"], 1e-5)
    assert getattr(run.config, "eval_actions", "greedy") == "greedy"
    assert_resumes(folder, tool)
    assert contents(folder) == before


@pytest.mark.parametrize("name", NUMPY)
def test_a_numpy_script_learns_the_weights_that_it_did_in_format_2(name):
    run = open_run(ROOT / "tests/stored/format_2" / name)
    *_, (_, policy) = run.script.train(run.script.make_env(run.config), run.config)
    assert policy.state().keys() == run.latest.keys()
    for key, value in policy.state().items():
        np.testing.assert_allclose(value, run.latest[key], 1e-7, 1e-9)  # other CPUs round otherwise


def test_a_copy_from_the_last_release_resumes_its_own_run(tool):
    shutil.copy(ROOT / "tests/stored/scripts/ppo.py.txt", "my_ppo.py")
    folder = ROOT / "tests/stored/format_2/ppo"
    tool(resume, folder, "--steps", 300, "--script", "my_ppo.py", "--out", "more")
    assert read_log("more")[:-1] == read_log(folder)


def test_a_whole_number_that_was_saved_with_a_point(run, tool):
    text = (run / "config.json").read_text()
    (run / "config.json").write_text(text.replace('"seed": 0', '"seed": 0.0'))
    tool(resume, run, "--steps", 700, "--out", "more")
    assert read_log("more") == read_log(ars.run(quick(ars, steps=700)))
    (run / "config.json").write_text(text.replace('"seed": 0', '"seed": 0.5'))
    with pytest.raises(SystemExit, match="seed in .* must be whole"):
        tool(resume, run, "--steps", 700)


def test_a_task_that_only_a_notebook_registered_gets_a_remedy(run):
    text = (run / "config.json").read_text()
    (run / "config.json").write_text(text.replace("toy_envs:Aim-v0", "InACell-v0"))
    with pytest.raises(SystemExit, match='"my_env:InACell-v0"'):
        open_run(run)


def test_no_checkpoint_is_saved_until_the_old_rows_are_copied(run, monkeypatch):
    run = open_run(run)
    add, saves = run.script.StatCollector.add, spy(monkeypatch, run.script.StatCollector, "save")

    def interrupted(stats, row, state):
        add(stats, row, state)
        if len(stats) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(run.script.StatCollector, "add", interrupted)
    with pytest.raises(KeyboardInterrupt):
        resume.resume(run, replace(run.config, steps=700, out="more"))
    assert not saves and not Path("more/checkpoint.npz").exists()


@pytest.mark.parametrize("folder", FORMAT_1, ids=named)
def test_a_format_1_run_is_upgraded_compared_and_resumed(folder, tool):
    before, script = contents(folder), import_module(folder.name.partition("-")[0])
    with pytest.raises(ValueError, match="tools/upgrade.py"):
        script.load_policy(folder)
    tool(upgrade, folder, "--out", "new")
    policy, run = script.load_policy("new"), open_run(Path("new"))
    for obs, action in stored_actions(folder, script.make_env(run.config).env):
        close(policy(obs if np.isscalar(obs) else np.array(obs)), action, 1e-5)
    runs, damaged = read_runs([folder])
    assert len(runs) == 1 and not damaged and read_log("new") == read_log(folder)

    if folder.parent.name == "format_1":  # the others add no kind of state
        assert_resumes(folder, tool)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["reinforce", "ppo", "erl", "erl-layer-norm", "ddpg_quadcopter"])
def test_an_upgraded_critic_gives_the_values_that_format_1_did(name):
    folder = ROOT / "tests/stored/format_1" / name
    run, old = open_run(folder), np.load(folder / "checkpoint.npz")
    script, env = run.script, run.script.make_env(run.config)
    policy = script.make_policy(env, run.config, run.latest)
    sizes = env.observation_space.shape[0], env.action_space.shape[0]
    obs, actions = (np.random.default_rng(0).normal(size=(5, n)).astype(np.float32) for n in sizes)
    if name in ("reinforce", "ppo"):
        x = ((obs - old["obs_stats"][1]) / np.sqrt(old["obs_stats"][2])).clip(-10, 10)
        for i in (0, 2, 4):
            x = (np.tanh(x) if i else x) @ old[f"critic.{i}.weight"].T + old[f"critic.{i}.bias"]
        return close(policy.critic(script.tensor(obs)), x[:, 0], 1e-5)
    x, theta = np.hstack([obs, actions]), old["critic"] if "ddpg" in name else old["critics"][0]
    for i, width in enumerate([8, 8, 1]):
        if i and name != "erl":
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        layer, theta = np.split(theta, [(x.shape[1] + 1) * width])
        x = (x.clip(0) if i else x) @ layer.reshape(-1, width)[:-1] + layer[-width:]
    if "ddpg" in name:
        close(script.Learner(env, run.config, policy).critic([obs, actions]), x[:, 0], 1e-6)
    else:
        close(policy.critics[0](script.tensor(obs), script.tensor(actions)), x[:, 0], 1e-5)


def test_an_old_run_keeps_its_cut_only_where_it_had_one():
    for name, keywords in [("ars-endless", {"max_episode_steps": 1000}), ("ars-raw", {})]:
        run = open_run(ROOT / "tests/stored/format_1" / name)
        assert json.loads(run.config.env_kwargs) == keywords


@pytest.mark.parametrize("name", ["hill_climbing", "ars", "openai_es", "ppo"])
def test_an_old_run_with_unbounded_actions_gives_the_same_actions(name, tool, monkeypatch):
    def unbounded(**keywords):
        return gym.wrappers.ClipAction(gym.make("Pendulum-v1"))

    monkeypatch.setitem(
        gym.registry, "Free-v0", gym.envs.registration.EnvSpec("Free-v0", unbounded)
    )
    folder = Path(shutil.copytree(ROOT / "tests/stored/format_1" / name, "old"))
    settings = json.loads((folder / "config.json").read_text()) | {"env": "Free-v0"}
    (folder / "config.json").write_text(json.dumps(settings))
    tool(upgrade, folder, "--out", "new")
    policy = import_module(name).load_policy("new")
    inside = [pair for pair in stored_actions(folder, None) if abs(pair[1][0]) < 2]
    assert inside and bounded.ID in Path("new/config.json").read_text()
    for obs, action in inside:  # on Pendulum, format 1 doubled the output
        close(2 * policy(np.array(obs)), action, 1e-5)


@pytest.mark.parametrize("folder", NO_CHECKPOINT, ids=named)
def test_a_run_with_no_checkpoint_is_compared_whole(folder, tool):
    (run,), damaged = read_runs([folder])
    log = read_log(folder)
    assert not damaged and not run.diverged
    for column in log[0]:
        np.testing.assert_equal(run.log[column], [float(row[column]) for row in log])
    with pytest.raises(SystemExit, match="can only be compared"):
        tool(resume, folder)
