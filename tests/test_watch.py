import json
import shutil
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import watch
from helpers import ENVIRON, ROOT, edited, every_script, python
from PIL import Image

import ars

WATCH = ROOT / "tools/watch.py"
linux = pytest.mark.skipif(sys.platform != "linux", reason="tests Linux's displays")


def short_run(env, **kwargs):
    options = dict(steps=1, directions=1, top=1, eval_episodes=1, pool="thread", out=Path("run"))
    return ars.run(ars.preset(env, env_kwargs={"max_episode_steps": 12} | kwargs, **options))


@linux
@every_script
def test_scores_with_no_display(script):
    result = python(WATCH, ROOT / "tests/runs_v1" / script.NAME, "--episodes", "2")
    assert result.returncode == 0 and "on 2 fresh episodes" in result.stdout, result.stderr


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


def test_gif_of_a_task_that_flags_set():
    result = python(WATCH, ROOT / "tests/runs_v1/merl_rovers", "--gif", "a.gif")
    assert (result.returncode, result.stderr) == (0, "") and Path("a.gif").exists()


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


def test_a_students_own_copy():
    text = Path(ars.__file__).read_text(encoding="utf-8").replace('NAME = "ars"', 'NAME = "mine"')
    Path("mine.py").write_text(text, encoding="utf-8")
    flags = ["--env", "toy_envs:Counter-v0", "--steps", "1", "--out", "run"]
    assert python("mine.py", *flags).returncode == 0
    assert "--script" in python(WATCH, "run").stderr
    assert "Score: 3.00" in python(WATCH, "run", "--script", "mine.py").stdout


@pytest.mark.parametrize(
    ("change", "cwd"),
    [({"env": "run.trap:A-v0"}, "."), ({"env": "trap:A-v0"}, "run"), ({"script": "run/trap"}, ".")],
)
def test_never_imports_from_the_run_folder(change, cwd):
    run = short_run("Counter-v0").resolve()
    (run / "trap.py").write_text("print('sprung')")
    (run / "config.json").write_text(
        json.dumps(json.loads((run / "config.json").read_text()) | change)
    )
    result = python(WATCH, run, cwd=cwd)
    assert result.stderr.startswith("Stopped") and "sprung" not in result.stdout


@pytest.mark.parametrize("name", ["config.json", "checkpoint.npz"])
def test_a_damaged_run(name):
    (short_run("Counter-v0") / name).write_text("oops")
    result = python(WATCH, "run")
    assert result.stderr.startswith("Stopped") and name in result.stderr


def test_a_seed_decides_the_episodes_and_the_spread_is_printed():
    policy, env = ars.load_policy(short_run("Pendulum-v1")), gym.make("Pendulum-v1", 12)
    returns = [watch.play(env, policy, lambda step: None, seed) for seed in (5, 6, 7)]
    expected = (
        f"{np.mean(returns):.2f} on 3 fresh episodes, standard deviation {np.std(returns):.2f}"
    )
    assert expected in python(WATCH, "run", "--seed", "5").stdout and np.std(returns) > 1


@pytest.mark.parametrize("flag", ["--video", "--gif"])
def test_an_mp4_is_an_mp4(flag):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    result = python(WATCH, short_run("Pendulum-v1"), flag, "out/a.mp4", "--episodes", "2")
    assert (result.returncode, result.stderr) == (0, "")
    about, *frames = ffmpeg.read_frames("out/a.mp4")
    assert (about["codec"], about["size"], len(frames)) == ("h264", (500, 500), 24)
    assert Path("out/a.mp4").read_bytes()[4:8] == b"ftyp"


def test_a_copy_that_only_added_a_setting():
    script = edited("ars", ("    out: Path", "    delay: int = 0\n    out: Path"))
    script.run(script.preset("toy_envs:Counter-v0", steps=1, out="run"))
    result = python(WATCH, "run")
    assert "Score: 3.00" in result.stdout and "delay" in result.stdout, result.stderr


def test_a_short_run_gets_the_recipe():
    Path("config.json").write_text('{"script": "minimal/ppo"}')
    assert "homework.md#recording-a-video" in python(WATCH, ".").stderr
