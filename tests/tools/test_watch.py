import json
import os
import shutil
import subprocess
import sys
from ctypes.util import find_library
from importlib import import_module
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import watch
from helpers import ENVIRON, ROOT, close, edited, python, source
from PIL import Image
from runfolder import episode

import ars

pytestmark = pytest.mark.usefixtures("no_pictures")
QUADCOPTER = "ddpg_quadcopter:Quadcopter-v0"
WATCH = ROOT / "tools/watch.py"
linux = pytest.mark.skipif(sys.platform != "linux", reason="tests Linux's displays")


@pytest.fixture
def command(monkeypatch, capsys):
    """What watch.py prints and stops with, on a machine with no display, but in this process."""

    def run(*flags):
        with monkeypatch.context() as patch, mock.patch.dict(os.environ):
            patch.setattr(watch, "NO_DISPLAY", True)
            patch.setattr(sys, "argv", ["watch.py", *map(str, flags)])
            patch.setattr(sys, "path", sys.path.copy())
            capsys.readouterr()
            try:
                watch.main()
            except SystemExit as stop:
                print(stop.code)
        return capsys.readouterr().out

    return run


def short_run(env, **kwargs):
    options = dict(steps=1, directions=1, top=1, eval_episodes=1, pool="thread", out=Path("run"))
    return ars.run(
        ars.preset(env, env_kwargs=json.dumps({"max_episode_steps": 12} | kwargs), **options)
    )


@pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/stored/format_1_first/*/")), ids=lambda x: x.name
)
def test_scores_each_scripts_old_run(folder, command):
    assert "on 2 fresh episodes" in command(folder, "--episodes", 2)


@pytest.mark.parametrize(
    ("env", "labels"),
    [
        ("Pendulum-v1", ["observation", "action", "reward"]),
        (QUADCOPTER, ["position (m)", "attitude (°)", "rotor thrust (N)", "reward"]),
    ],
    ids=list("pq"),
)
def test_a_plot_shows_the_episode_that_was_scored(env, labels, command, monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, _: figures.append(self))
    printed = command(short_run(env), "--plot", "out/a.png", "--seed", 3)
    assert [axes.get_ylabel() for axes in figures[-1].axes] == labels
    rewards = figures[-1].axes[-1].lines[0].get_ydata()
    assert len(rewards) == 12 and f"Score: {rewards.sum():.2f}" in printed


def test_a_plots_angles_are_those_that_the_craft_was_given():
    attitude = import_module("ddpg_quadcopter").quaternion(*np.radians([10, -20, 130]))
    close(episode.attitude_in_degrees(attitude[None]), [[10], [-20], [130]])


@linux
def test_with_no_display_it_only_scores():
    result = python(WATCH, short_run("Pendulum-v1"))
    assert (result.returncode, result.stderr) == (0, "") and "scoring only" in result.stdout


@pytest.mark.parametrize(
    "env", ["Pendulum-v1", "Swimmer-v4", "ddpg_quadcopter:Quadcopter-v0"], ids=list("psq")
)
def test_gif(env):
    if env == "Swimmer-v4" and sys.platform == "linux" and not find_library("OSMesa"):
        pytest.skip("needs libosmesa6")
    result = python(WATCH, short_run(env), "--gif", "out/a.gif")
    assert (result.returncode, result.stderr) == (0, "")
    with Image.open("out/a.gif") as gif:
        assert gif.n_frames > 1 and np.array(gif.convert("L")).std() > 5


def test_gif_of_a_task_that_flags_set(command, monkeypatch):
    monkeypatch.setattr(watch, "GIF_SECONDS", 0.5)
    assert "Wrote a.gif" in command(
        ROOT / "tests/stored/format_1_first/merl_rovers", "--gif", "a.gif"
    )
    with Image.open("a.gif") as gif:
        assert gif.n_frames > 1


@linux
def test_a_renderer_that_cannot_start_names_the_setting():
    settings = ENVIRON | {"MUJOCO_GL": "glfw"}
    result = python(WATCH, short_run("Swimmer-v4"), "--gif", "a.gif", env=settings)
    assert result.returncode and "MUJOCO_GL=osmesa" in result.stderr


@pytest.mark.skipif(not shutil.which("xvfb-run"), reason="needs Xvfb")
@pytest.mark.parametrize("env", ["Swimmer-v4", "ddpg_quadcopter:Quadcopter-v0"], ids=list("sq"))
def test_window(env):
    command = ["xvfb-run", "-a", sys.executable, WATCH, short_run(env), "--episodes", "1"]
    result = subprocess.run(command, env=ENVIRON, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and result.stdout.startswith("Score"), result.stderr


def test_a_students_own_copy(command):
    edit = ('NAME = "ars"', 'NAME = "mine"')
    Path("mine.py").write_text(source("ars", [edit]), encoding="utf-8")
    script = edited("ars", edit)
    script.run(script.preset("Counter-v0", steps=1, out="run"))
    assert "Give its file with --script" in command("run")
    assert "Score: 3.00" in command("run", "--script", "mine.py")


@pytest.mark.parametrize(
    ("change", "cwd"),
    [({"env": "run.trap:A-v0"}, "."), ({"env": "trap:A-v0"}, "run"), ({"script": "run/trap"}, ".")],
)
def test_never_imports_from_the_run_folder(change, cwd, command, monkeypatch):
    run = short_run("Counter-v0").resolve()
    (run / "trap.py").write_text("print('sprung')")
    (run / "config.json").write_text(
        json.dumps(json.loads((run / "config.json").read_text()) | change)
    )
    monkeypatch.chdir(cwd)
    assert (out := command(run)).startswith("Stopped") and "sprung" not in out


@pytest.mark.parametrize("name", ["config.json", "checkpoint.npz"])
def test_a_damaged_run(name, command):
    (short_run("Counter-v0") / name).write_text("oops")
    assert (out := command("run")).startswith("Stopped") and name in out


def test_a_seed_decides_the_episodes_and_the_spread_is_printed(command):
    policy, env = ars.load_policy(short_run("Pendulum-v1")), gym.make("Pendulum-v1", 12)
    returns = [episode.play(env, policy, seed, lambda step: None) for seed in (5, 6, 7)]
    expected = (
        f"{np.mean(returns):.2f} on 3 fresh episodes, standard deviation {np.std(returns):.2f}"
    )
    assert expected in command("run", "--seed", 5) and np.std(returns) > 1


@pytest.mark.parametrize("flag", ["--video", "--gif"])
def test_an_mp4_is_an_mp4(flag, command):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    assert "Wrote" in command(short_run("Pendulum-v1"), flag, "out/a.mp4", "--episodes", 2)
    about, *frames = ffmpeg.read_frames("out/a.mp4")
    assert (about["codec"], about["size"], len(frames)) == ("h264", (500, 500), 24)
    assert Path("out/a.mp4").read_bytes()[4:8] == b"ftyp"


def test_a_copy_that_only_added_a_setting(command):
    script = edited("ars", ("    out: str", "    delay: int = 0\n    out: str"))
    script.run(script.preset("toy_envs:Counter-v0", steps=1, out="run"))
    assert "Score: 3.00" in (out := command("run")) and "delay" in out
