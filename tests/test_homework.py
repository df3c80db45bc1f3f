"""The recipes of homework.md, and those of the changelog for old policy files."""

import json
import re
import shlex
import shutil
import sys
from dataclasses import replace
from importlib import import_module, metadata
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from helpers import PATHS, ROOT, close, edited, python, read_log, snippet, source, spy
from quick import last_policy, quick, task_for

import ars

LESSONS = "hill_climbing ars openai_es cem reinforce ppo erl dqn td3".split()
POLICIES = sorted(ROOT.glob("tests/stored/policies/*.json"))


@pytest.mark.parametrize("names", [LESSONS, ["ddpg_quadcopter"]], ids=["rest", "ddpg"])
def test_a_saved_policy_acts_the_same_in_a_new_process(names, tmp_path, monkeypatch):
    points, expected = np.random.default_rng(0).uniform(-1, 1, (40, 2)).round(3), []
    program = ["import json, os, sys, toy_envs", "sys.path.append(os.path.abspath('extras'))"]
    for name in names:
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        task = task_for(script := import_module(name))
        policy = last_policy(script, task())
        exec(snippet("homework.md", "np.savez"), {"np": np, "policy": policy})
        expected.append([np.array(policy(obs)).tolist() for obs in points])
        program += [f"from {name} import *", f"os.chdir({str(tmp_path / name)!r})"]
        program += [f"env, config = toy_envs.{task.__name__}(), {quick(script)!r}"]
        actions = f"[np.array(policy(x)).tolist() for x in np.array({points.tolist()})]"
        program += [snippet("homework.md", "np.load"), f"print(json.dumps({actions}))"]
    code = "\n".join(
        ["from math import inf", f"import sys; sys.path.append({str(ROOT)!r})", *program]
    )
    result = python("-c", code, cwd=ROOT)
    assert [*map(json.loads, result.stdout.splitlines())] == expected, result.stderr


@pytest.mark.parametrize("record", POLICIES, ids=lambda path: path.stem)
def test_an_old_policy_file_loads_by_the_changelogs_lines(record):
    name, _, task = record.stem.partition("-")
    (file,) = set(record.parent.glob(f"{record.stem}.*")) - {record}
    shutil.copy(file, f"policy{file.suffix}")
    words = {".pt": "torch.load", ".keras": "load_model", ".npz": 'npz")["theta"]'}[file.suffix]
    words = {"ars": 'saved["std"]', "openai_es": 'saved["sizes"]'}.get(name, words)
    script = import_module(name)
    settings = {"hidden": 8} if file.suffix != ".npz" else {}
    settings |= {"ppo": {"normalize": False}, "dqn": {"layer_norm": False}}.get(name, {})
    names = vars(script) | {"env": gym.make(task), "config": script.Config(**settings)}
    exec(snippet("../CHANGELOG.md", words), names := names | {"replace": replace})
    for pair in json.loads(record.read_text()):
        close(names["policy"](np.float32(pair["obs"])), pair["action"], 1e-5)


def test_the_old_lines_for_saving_never_drop_statistics():
    assert not hasattr(last_policy(ars, toy_envs.Aim()), "std")
    assert not hasattr(last_policy(import_module("openai_es"), toy_envs.Aim()), "sizes")
    for script in map(import_module, ["reinforce", "ppo"]):
        policy = last_policy(script, toy_envs.Aim(), normalize=True)
        fresh = script.make_policy(toy_envs.Aim(), quick(script, normalize=True))
        fresh.network.load_state_dict(policy.network.state_dict())
        close(fresh(np.ones(2)), policy(np.ones(2)), 0)


@pytest.mark.parametrize("tensorflow", [False, True], ids=["rest", "ddpg"])
def test_each_command_of_the_table_runs(tensorflow, monkeypatch, quick_sweeps):
    page = (ROOT / "docs/homework.md").read_text(encoding="utf-8")
    commands = re.findall(r"(?m)^\| [^|]+ \| `python ([^`]+)`", page)
    commands = [command for command in commands if ("runs/wind" in command) == tensorflow]
    assert len(commands) >= 3
    monkeypatch.setattr("ddpg_quadcopter.Quadcopter.render", lambda _: np.zeros((16, 16, 3)))
    for command in commands:
        program, *flags = shlex.split(command)
        name = Path(program).stem
        if name in PATHS or name == "sweep":
            flags += ["--steps=30", "--eval-episodes=1"] + ["--seeds=1"] * (name == "sweep")
            flags += ["--warmup=25"] * (name in ("sweep", "ddpg_quadcopter"))
            flags += ['--env-kwargs={"max_episode_steps": 5}'] * (not tensorflow)
            flags += ["--population=5", "--elites=1"] * (name == "cem")
        if name == "watch":  # it imports a script afresh, and this one draws quickly
            monkeypatch.setattr("runfolder.saved.import_file", lambda path: sys.modules[path.stem])
        monkeypatch.setattr(sys, "argv", [program, *flags])
        import_module(name).main()
    made = ["flight.png", "flight.mp4"] if tensorflow else ["double.png", "iterations.png"]
    assert all(Path(file).stat().st_size for file in made)
    if tensorflow:
        assert Path("runs/wind/graphs.png").exists()
        assert float(read_log("runs/wind")[0]["episode_steps_eval"]) > 0


def test_a_whole_file_runs_in_jupyter_pasted_and_through_run():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    shutil.copy(ROOT / "hill_climbing.py", "mine.py")
    pasted = source("cem", [("200_000", "1")])
    cells = [pasted, "%run mine.py --steps 1 --seed 4 --eval-episodes 1 --out given"]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
    nbclient.NotebookClient(notebook, timeout=300).execute()
    for cell in notebook.cells:
        assert {output.name for output in cell.outputs} == {"stdout"}  # no warning
        assert "Score: " in "".join(output.text for output in cell.outputs)
    assert json.loads(Path("given/config.json").read_text())["seed"] == 4
    assert len(list(Path("runs").glob("*/curve.png"))) == 1


@pytest.mark.parametrize(
    ("old", "installs"),
    [({}, []), ({"gymnasium": "0.29.1", "tyro": None}, ["gymnasium>=1.2,<2", "tyro>=1,<2"])],
)
def test_the_notebook_installs_what_is_missing_or_too_old(old, installs, monkeypatch):
    version, commands = metadata.version, []

    def pretend(name):
        if old.get(name, "") is None:
            raise metadata.PackageNotFoundError(name)
        return old.get(name) or version(name)

    monkeypatch.setattr(metadata, "version", pretend)
    monkeypatch.setattr("subprocess.run", lambda command, check: commands.append(command))
    cell = json.loads((ROOT / "docs/notebook.ipynb").read_bytes())["cells"][1]
    names = {}
    if installs:  # this process has the old Gymnasium loaded, as a notebook's may
        with pytest.raises(RuntimeError, match="Restart the notebook"):
            exec("".join(cell["source"]), names)
    else:
        exec("".join(cell["source"]), names)
    assert [word for command in commands for word in command[4:]] == installs
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    for name, versions in names["NEEDED"].items():
        assert re.search(rf'"{name}(\[.*\])?{versions}"', project), name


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

    assert last_policy(ars, names["Unseeded"](Seedless())).theta.any()
    for state in [1, 4]:
        with pytest.raises(AssertionError, match=f"{state} is not in Discrete"):
            names["Checked"](toy_envs.Table(obs=lambda state=state: state)).reset()


@pytest.mark.parametrize("kind", ["Sync", "Async"])
def test_a_vector_environments_parts_are_trained_on(kind):
    recipe = snippet("homework.md", "envs.unwrapped.envs").replace("20_000", "1, batch_steps=8")
    if kind == "Async":
        page = (ROOT / "docs/homework.md").read_text(encoding="utf-8")
        again = re.search(r"`(\[make\(\).*?)`", page)[1]
        recipe = recipe.replace("envs.unwrapped.envs", again).replace("SyncV", "AsyncV")
    exec(recipe, names := {})
    names["envs"].close()
    parts = [names["first"], *names["others"]]
    assert [env.get_wrapper_attr("_elapsed_steps") for env in parts] == [2] * 4


def test_a_skeletons_own_loop_uses_gae_and_the_losses_rightly(monkeypatch):
    torch, ppo = import_module("torch"), import_module("ppo")
    estimates = spy(monkeypatch, ppo, "gae")
    exec(snippet("homework.md", "def collect"), names := {})
    makers = [lambda: toy_envs.Ramp(), lambda: toy_envs.Ramp(length=2, terminates=False)]
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode.DISABLED)
    torch.manual_seed(0)
    actor = ppo.Actor(envs.envs[0], ppo.Config(noise=0.1))
    critic = torch.nn.Linear(1, 1)  # gives (..., 1), as a skeleton's does
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 3e-4)
    obs, _ = envs.reset(seed=0)
    for first in [0, 25]:  # the second batch carries on
        batch, obs = names["collect"](envs, obs, actor, 25)
        index = (first + np.arange(25)[:, None]) % [3, 2]
        close([batch[0][..., 0], batch[3][..., 0]], [index, index + 1])
        close(batch[2], index + 1 + batch[1][..., 0].numpy(), 1e-5)
        weight, bias = critic.weight.item(), critic.bias.item()
        before = actor(batch[0]).log_prob(batch[1]).detach()
        names["update"](batch, actor, critic, optimizer)
        used = estimates[-1]
        close([used.values, used.next_values], weight * np.array([index, index + 1]) + bias, 1e-5)
        close([used.terminated, used.truncated], [index == [2, -1], index == [-1, 1]])
        ratios = (actor(batch[0]).log_prob(batch[1]) - before).exp().detach().numpy()
        assert ((ratios - 1) * used.result).mean() > 0 and critic.bias.item() > bias


def a2c_edits():
    """Each part of the recipe's diff, as the old text and the new."""
    edits = []
    for part in re.split(r"(?m)^@@.*\n", snippet("homework.md", "def n_step_returns"))[1:]:
        lines = part.splitlines(keepends=True)
        old, new = ("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
        assert source("reinforce").count(old) == 1, old
        edits.append((old, new))
    return edits


@pytest.mark.parametrize("n", [1, 2, 100])
def test_actor_critic_trains_both_networks_on_n_step_returns(n, monkeypatch):
    """An n-step return is also V plus the next n TD errors, discounted."""
    script = edited("reinforce", *a2c_edits())
    names = ["rollout", "reinforce_loss", "value_loss"]
    plays, losses, fits = (spy(monkeypatch, script, name) for name in names)
    options = dict(baseline="learned", batch_episodes=1, gamma=0.5, critic_epochs=1)
    list(script.train(toy_envs.Ramp(length=5), script.Config(n_step=n, episodes=2, **options)))
    assert len(plays) == 2
    for play, loss, fit in zip(plays, losses, fits[::2]):  # the other calls are for the log
        values = np.append(loss.baselines, 0)
        deltas = play.result.rewards + 0.5 * values[1:] - values[:-1]
        sums = [np.polyval(deltas[t : t + n][::-1], 0.5) for t in range(5)]
        close([loss.returns, fit.targets], [values[:-1] + sums] * 2, 1e-5)


def test_the_actor_critic_commands_learn_and_end_in_the_figure(monkeypatch):
    sweep, compare = snippet("homework.md", "a2c.png").splitlines()
    passed_on = sweep.split("my_a2c.py")[1].split("--grid")[0]  # to each of the sweep's runs
    smaller = "--n-step 2 --episodes 200 --hidden 8 --step-size 0.01 --critic-epochs 1"
    flags = shlex.split(f"{passed_on} {smaller}".replace("CartPole-v0", "toy_envs:Pick-v0"))
    folder = Path("runs/a2c/one")
    monkeypatch.setattr(sys, "argv", ["my_a2c.py", *flags, "--out", str(folder)])
    edited("reinforce", *a2c_edits()).main()
    log = read_log(folder)
    tests = {row["episodes"]: float(row["eval_return"]) for row in log if row["eval_return"]}
    assert len(log) == 200 and list(tests) == ["100", "200"] and tests["200"] > 3  # guessing is 0
    assert "samples" in np.load(folder / "checkpoint.npz")
    monkeypatch.setattr(sys, "argv", shlex.split(compare)[1:])
    import_module("compare").main()
    assert Path("a2c.png").stat().st_size


def test_a_second_environment_can_share_the_firsts_statistics():
    env, second = (gym.wrappers.NormalizeObservation(toy_envs.Counter()) for _ in range(2))
    last_policy(ars, env)
    exec(snippet("homework.md", "obs_rms"), {"env": env, "second": second})
    for _ in range(3):
        close(second.reset()[0], [-1.5 / np.std([0, 1, 2, 3])], 1e-3)


class CourseTask:
    """No spaces, and one `done` for both a crash and a time-out."""

    action_low, action_high, action_size = 0, 900, 4

    def reset(self):
        self.sim, self.height = SimpleNamespace(time=0, runtime=4.5), 1.0
        return np.array([self.height, 1])

    def step(self, rotors):
        self.sim.time += 1
        self.height += np.mean(rotors) / 900 - 0.5
        done = self.height <= 0 or self.sim.time > self.sim.runtime
        return np.array([self.height, 1]), self.height, done


class OldGym:
    """Action 0 ends the task, and otherwise time runs out at the fifth step."""

    action_space, observation_space = SimpleNamespace(n=2), SimpleNamespace(shape=(1,))

    def reset(self):
        self.steps = 0
        return [1.0]

    def step(self, action):
        self.steps += 1
        info = {"TimeLimit.truncated": True} if self.steps == 5 and action else {}
        return [1.0], 1.0, self.steps == 5 or action == 0, info


@pytest.mark.parametrize(
    ("words", "task", "crash", "stay"),
    [("rotors", CourseTask, np.zeros(4), np.full(4, 450)), ("choices", OldGym, 0, 1)],
)
def test_the_adapter_tells_a_time_out_from_a_crash_and_trains(words, task, crash, stay):
    with pytest.raises(ValueError, match="homework.md#other-interfaces"):
        last_policy(ars, task())
    names = {"task": task(), "old_env": task()}
    exec(snippet("homework.md", "class Adapter") + snippet("homework.md", f"{words} = "), names)
    env = names["env"]
    for action, ending in [(crash, (True, False)), (stay, (False, True))]:
        env.reset(seed=0)
        assert next(x for x in iter(lambda a=action: env.step(a)[2:4], None) if any(x)) == ending
    policy = last_policy(ars, env, steps=1000)
    assert np.mean(policy(env.reset()[0])) > np.mean(stay) - 0.5
