"""What every script promises. What lies wholly in copied code is in test_utils.py, once."""

import ast
import builtins
import json
import re
import sys
import tomllib
from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import resume
import sync
import toy_envs
from helpers import PATHS, close, read_log, source
from packaging.requirements import Requirement
from quick import ANY_TASK, BOX_ONLY, DISCRETE_ONLY, NUMPY, history, last_policy, quick, task_for
from runfolder.saved import open_run
from runfolder.scripts import code_of

pytestmark = pytest.mark.usefixtures("no_pictures")
COLUMNS = ["iteration", "steps", "episodes", "seconds", "train_return", "eval_return"]


@pytest.fixture
def script(request):
    return import_module(request.param)


def on(names):
    return pytest.mark.parametrize("script", list(names), indirect=True)


def functions(name):
    return [x for x in ast.parse(source(name)).body if isinstance(x, ast.FunctionDef)]


def observations(env):
    return [env.reset(seed=seed)[0] for seed in range(8)]


@pytest.mark.parametrize("name", PATHS)
def test_copies_are_equal_and_nothing_is_imported_from_here(name):
    text = source(name)
    assert sync.synced(name, text) == text, "run python tools/sync.py"
    assert (
        sync.synced(name, text.replace("raise ValueError(message)", "pass")) == text
        or name == "ars"
    )
    imported = re.findall(r'(?m)(?:^ *import |^ *from |import_module\(")(\w+)', text)
    assert not {*imported} & {*PATHS, "extras", "tools"}
    assert '"mujoco<4.3"' in text or "[mujoco]" not in text


def test_todays_scripts_are_known_to_the_tools_by_their_hashes():
    assert sync.with_todays_hashes() == sync.released(), "run python tools/sync.py"


@pytest.mark.parametrize("name", PATHS)
def test_the_algorithm_comes_first(name):
    algorithm, rest = source(name).partition(sync.BEGIN)[0].split("\n# The algorithm ends here")
    assert re.findall(r"(?m)^(?:def|class) (\w+)", algorithm)[-1] == "train"
    for later in ["class Policy", "def make_policy", "\nPRESETS", "def check_settings"]:
        assert later in rest and later not in algorithm
    assert "require(" not in algorithm and algorithm.count("Guarded(") == 1
    assert ("ThreadPoolExecutor(" in algorithm) == ("    workers: int" in algorithm)
    assert not re.search(r"zip\(\*|\| dict\(|\w\[\w+\]\(\)|fields\(self\)\[", algorithm + rest)
    assert not re.search(r"(?m)^(from|import) (joblib|ray)", source(name))


@pytest.mark.parametrize("name", PATHS)
def test_an_equation_can_be_pasted_alone(name):
    equations = [x for x in functions(name) if (ast.get_docstring(x) or "").startswith("Eq")]
    for equation in equations:
        names = [x for x in ast.walk(equation) if isinstance(x, ast.Name)]
        known = {x.arg for x in ast.walk(equation) if isinstance(x, ast.arg)}
        known |= {x.name for x in ast.walk(equation) if isinstance(x, ast.alias)}
        known |= {x.id for x in names if isinstance(x.ctx, ast.Store)}
        assert {x.id for x in names} <= {"np", "torch", "tf", *vars(builtins), *known}, (
            equation.name
        )
    assert equations


@on(PATHS)
def test_presets_go_by_task_name_and_flags_win(script):
    assert Path(script.__file__).stem == script.NAME and script.Config().goal == np.inf
    for name, settings in script.PRESETS.items():
        for env in [f"{name}-v0", f"some.module:lab/{name}-v9"][: 1 + (script.NAME in ANY_TASK)]:
            assert script.preset(env) == script.Config(env, **settings)
            assert script.preset(env, steps=77_777).steps == 77_777


@on(PATHS)
def test_bad_settings_are_named(script):
    special = {"steps": [0], "gamma": [-1, 99], "epsilon": [20], "env_kwargs": ["{g:1}", "[1]"]}
    special |= {"goal": [], "hidden": [-1] if script.NAME == "cem" else [0], "minibatch": [0]}
    for field in fields(script.Config):
        bad = special.get(field.name, {int: [-1], float: [-1.0, np.nan]}.get(field.type, []))
        for value in ["typo"] if "Literal" in str(field.type) else bad:
            with pytest.raises(ValueError, match=field.name):
                script.preset(**{field.name: value})
    if hasattr(script.Config, "warmup"):
        with pytest.raises(ValueError, match="warmup"):
            script.preset(steps=900, warmup=1000)


@on(PATHS)
def test_a_run_is_whole_loads_and_resumes(script, capfd):
    config = quick(script, out=Path("my runs/café"), eval_every=1)
    folder = script.run(config)
    printed = capfd.readouterr()
    assert not printed.err and "Score: " in printed.out and "watch.py" in printed.out
    settings = json.loads((folder / "config.json").read_text(), parse_constant=pytest.fail)
    assert settings.keys() == {"script", "file", "code", *vars(config)}
    assert settings["code"] == code_of(PATHS[script.NAME])
    assert (folder / "progress.csv").read_text().split("\n")[0].split(",")[:6] == COLUMNS
    assert json.loads((folder / "score.json").read_text()).keys() == {"mean", "std", "episodes"}
    before, checkpoint = read_log(folder), np.load(folder / "checkpoint.npz", allow_pickle=False)
    assert checkpoint["best_return"] == max(float(row["eval_return"]) for row in before)

    env = script.make_env(config)
    policy = script.load_policy(folder)
    assert all(policy(obs) in env.action_space for obs in observations(env.env))
    if script.NAME in ANY_TASK:  # played again, it earns the score
        again = script.evaluate(env, policy, script.starts(config, 2, 20))["eval_return"]
        close(again.mean(), json.loads((folder / "score.json").read_text())["mean"], 1e-9)

    files = {path: path.read_bytes() for path in folder.iterdir()}
    run, steps = open_run(folder), int(before[-1]["steps"]) + config.steps
    after = read_log(resume.resume(run, replace(run.config, steps=steps, out="longer")))
    assert files == {path: path.read_bytes() for path in folder.iterdir()}
    assert after[: len(before)] == before and int(after[-1]["steps"]) >= steps
    assert [int(row["iteration"]) for row in after] == list(range(1, len(after) + 1))
    if script.NAME in NUMPY:
        assert after == read_log(script.run(replace(config, steps=steps, out="straight")))
        saved = [dict(np.load(f"{name}/checkpoint.npz")) for name in ["longer", "straight"]]
        np.testing.assert_equal(*saved)


@on(PATHS)
def test_a_policy_is_frozen_saves_whole_and_loading_it_changes_no_run(script):
    config = quick(script)
    rows, policies = history(script, script.make_env(config), config)
    env, states = script.make_env(config), []
    for _, policy in script.train(script.make_env(config), config):
        np.savez("policy.npz", **policy.state())
        states.append(dict(np.load("policy.npz")))
        loaded = script.make_policy(env, config, states[-1])
    np.testing.assert_equal([policy.state() for policy in policies], states)
    np.testing.assert_equal(loaded.state(), states[-1])
    assert hasattr(loaded, "theta") or hasattr(loaded, "network")
    assert rows[-1]["steps"] >= config.steps > max([0] + [row["steps"] for row in rows[:-1]])
    if script.NAME != "self_play":  # which draws at random
        np.testing.assert_equal(*([x(obs) for obs in observations(env)] for x in (loaded, policy)))
    other = next(script.train(env, replace(config, seed=1)))
    assert repr((other[0], other[1].state())) != repr((rows[0], states[0]))


@on(ANY_TASK)
def test_every_step_is_counted_and_untidy_environments_change_nothing(script):
    counted = gym.wrappers.RecordEpisodeStatistics(task_for(script)())
    rows, policies = history(script, counted, quick(script))
    assert rows[-1]["episodes"] == counted.episode_count
    assert rows[-1]["steps"] // 5 == counted.episode_count
    twin_rows, twins = history(script, toy_envs.Untidy(task_for(script)()), quick(script))
    np.testing.assert_equal((rows, policies[-1].state()), (twin_rows, twins[-1].state()))


@on(ANY_TASK)
def test_it_runs_with_the_utils_deleted(script, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    cell = {"__name__": "__main__"}
    exec(source(script.NAME).partition(sync.BEGIN)[0], cell)
    row, policy = next(cell["train"](env := task_for(script)(), quick(script)))
    assert row["steps"] > 0 and policy(env.reset()[0]) in env.action_space
    assert not list(Path().iterdir())


@on(ANY_TASK)
def test_what_would_be_silently_wrong_is_named(script):
    def later(fault):  # a fault that is not there from the start
        calls = iter(range(10**6))
        return lambda x: fault(x) if next(calls) == 7 else x

    task, wrap = task_for(script), gym.wrappers
    for env, remedy in [
        (toy_envs.Table(action_space=task.action_space), "FlattenObservation"),
        (wrap.FrameStackObservation(task(), 2), "FlattenObservation"),
        (gym.vector.SyncVectorEnv([task] * 4), "pass one env"),
        (toy_envs.Shaped("scalar", "multi"), "FlattenObservation"),
        (task(action_space=toy_envs.SPACES["multi"]), "other-kinds-of-action"),
        (task(action_space=toy_envs.SPACES["infinite"]), "remove ClipAction"),
        (task(action_space=toy_envs.SPACES["huge"]), r"e\+38.* not a bounded Box"),
        (object(), "homework.md#other-interfaces"),
        (wrap.TransformReward(task(), later(lambda _: np.nan)), "environment returned NaN"),
        (wrap.TransformReward(task(), later(lambda _: -np.inf)), "environment returned NaN"),
        (wrap.TransformObservation(task(), later(lambda x: x * np.nan), None), "environment ret"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            last_policy(script, env)
    if script.NAME in BOX_ONLY:
        with pytest.raises(ValueError, match="Box.*DQN"):
            last_policy(script, toy_envs.Pick())
    if script.NAME in DISCRETE_ONLY:
        with pytest.raises(ValueError, match="Discrete"):
            last_policy(script, toy_envs.Aim())


@on(ANY_TASK)
def test_actions_are_valid_and_a_batch_is_never_misread(script):
    kinds = [] if script.NAME in DISCRETE_ONLY else ["matrix", "half", "scalar", "integer"]
    kinds = kinds[:1] if script.NAME == "ddpg_quadcopter" else kinds  # its to_env is TD3's
    for kind in kinds + ["discrete"] * (script.NAME not in BOX_ONLY):
        env = gym.wrappers.FlattenObservation(toy_envs.Shaped("dict", kind))  # it checks each one
        _, policy = next(script.train(env, quick(script)))
        assert policy(env.reset()[0]) in env.action_space
        for rows in [4, 7, 8]:
            with pytest.raises(ValueError, match="one observation at a time"):
                policy(np.zeros((rows, 7), np.float32))


@on(["ars", "reinforce", "td3"])  # the others have copies of these
def test_outputs_cover_a_lopsided_box_and_round_in_an_integer_one(script):
    def action(space, *output):
        return script.to_env(space, np.array(output))

    for output, expected in [(0, [450, 1]), (0.1, [495, 1.2]), (-1, [0, -1]), (7, [900, 3])]:
        close(action(toy_envs.Lopsided.action_space, output, output), expected, 1e-4)
    gears = gym.spaces.Box(-1, 1, (4,), np.int32)
    close(action(gears, -0.6, -0.4, 0.4, 0.6), [-1, 0, 0, 1])


@on(["hill_climbing", "ars", "openai_es", "cem", "reinforce", "ppo", "dqn"])
def test_a_discrete_action_that_starts_at_minus_one_is_learned_and_loaded(script):
    config = quick(script, "toy_envs:Offset-v0", steps=1000, eval_every=50, goal=1)
    for best in [-1, 1]:
        folder = script.run(replace(config, env_kwargs=json.dumps({"best": best})))
        assert script.load_policy(folder)(np.ones(1)) == best


@pytest.mark.parametrize("name", [name for name in ANY_TASK if name != "ppo"])  # PPO cuts batches
def test_an_endless_episode_stops_training(name):
    text, cell = source(name).partition(sync.BEGIN)[0], {"__name__": "__main__"}
    exec(text.replace("limit: float = 100_000", "limit: float = 20"), cell)
    env = task_for(import_module(name))(length=10**9)
    with pytest.raises(ValueError, match="max_episode_steps"):
        next(cell["train"](env, quick(import_module(name))))


@pytest.mark.parametrize("name", ANY_TASK)
@pytest.mark.parametrize(("version", "wanted"), [("3.11", {"box2d", "pygame-ce"}), ("3.14", set())])
def test_uv_brings_what_the_landers_need_only_where_it_has_wheels(name, version, wanted):
    header = source(name).split("# ///")[1].removeprefix(" script")
    needs = map(Requirement, tomllib.loads(header.replace("\n#", "\n"))["dependencies"])
    machine = {"python_version": version, "platform_machine": "x86_64"}
    names = {
        x for r in needs if not r.marker or r.marker.evaluate(machine) for x in [r.name, *r.extras]
    }
    assert names & {"box2d", "pygame-ce", "classic-control"} == wanted
