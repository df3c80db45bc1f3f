"""Play a run's saved policy on fresh episodes, in a window or into a file, and print its score."""

import argparse
import importlib.util
import io
import json
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import fields, make_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent  # the checkout, or site-packages once installed
FOLDERS = [ROOT, ROOT / "onefile_extras", ROOT / "extras"]  # installed, extras/ has the longer name
GIF_WIDTH, GIF_FPS, GIF_SECONDS = 440, 12, 10  # seconds of each episode: drawing offscreen is slow
PROBE = [sys.executable, "-c", "import mujoco as m; m.Renderer(m.MjSpec().compile()).close()"]
NO_DISPLAY = sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & {
    name for name, value in os.environ.items() if value
}


def read_settings(run: Path) -> dict[str, Any]:
    try:
        settings = json.loads((run / "config.json").read_bytes())
        name = str(settings["script"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"Stopped: missing or damaged {run / 'config.json'}: {error}")
    if name.startswith("minimal/"):
        sys.exit("Stopped: a short script saves no policy. See docs/homework.md#recording-a-video")
    return settings


def find_script(run: Path) -> Path:
    """The shipped script that a run names. Runs get swapped, so the name is not trusted."""
    settings = read_settings(run)
    name = str(settings["script"])
    path = next((x for folder in FOLDERS if (x := folder / f"{name}.py").is_file()), None)
    if not (name.isidentifier() and path and b"def load_policy(" in path.read_bytes()):
        sys.exit(f"Stopped: {name} is not a shipped script. Give its file with --script.")
    if (file := settings.get("file", name)) != name:
        print(f"Playing with {name}.py. If your {file}.py changed the policy, give it as --script.")
    return path


def import_file(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def accept_added_settings(script: Any, run: Path) -> None:
    """Let a script load the run of a copy that has more settings than it has."""
    known = {"script", "file", *(field.name for field in fields(script.Config))}
    settings = read_settings(run)
    added = [name for name in settings if name not in known]
    if added and settings["script"] == script.NAME:
        with script.blame(f"cannot use {run / 'config.json'}"):
            extra: list[Any] = [(name, Any, None) for name in added]
            script.Config = make_dataclass("Config", extra, bases=(script.Config,))
        print(f"Ignoring settings that this script does not have: {', '.join(added)}")


def refuse_code_in(run: Path, env: str) -> None:
    """An id such as my_env:Mine-v0 imports from the current folder, which must not be the run."""
    if ":" in env:
        module = Path(*re.split(r"[./\\]", env.partition(":")[0]))
        if any(path.resolve().is_relative_to(run.resolve()) for path in [module, *module.parents]):
            sys.exit(
                f"Stopped: {env} would import code from the run folder. Watch from outside it."
            )


def choose_offscreen_renderer() -> None:
    """MuJoCo reads MUJOCO_GL once, on import, and a failed start can abort the whole process."""
    for backend in [os.environ["MUJOCO_GL"]] if "MUJOCO_GL" in os.environ else ["osmesa", "egl"]:
        settings = os.environ | {"MUJOCO_GL": backend}
        if subprocess.run(PROBE, env=settings, capture_output=True).returncode == 0:
            os.environ["MUJOCO_GL"] = backend
            return
    os.environ["MUJOCO_GL"] = "disable"  # other tasks still draw


def play(
    env: Any, policy: Callable[[Any], Any], show: Callable[[int], None], seed: int | None = None
) -> float:
    """One episode, from a random start or the seed's. `show` is told the number of each step."""
    obs, _ = env.reset(seed=seed)
    total, steps, done = 0.0, 0, False
    while not done:
        show(steps)
        obs, reward, terminated, truncated, _ = env.step(policy(obs))
        total, steps, done = total + np.asarray(reward).item(), steps + 1, terminated or truncated
    return total


def follow(task: Any, step: int) -> None:
    """Keep MuJoCo's free camera within a metre of the robot, which would otherwise leave it."""
    if viewer := getattr(getattr(task, "mujoco_renderer", None), "viewer", None):
        robot = task.data.subtree_com[0, :2]
        viewer.cam.lookat[:2] = viewer.cam.lookat[:2].clip(robot - 1, robot + 1)
        if step == 0:  # a window opens too close
            viewer.cam.distance = max(viewer.cam.distance, 4)


def render_mode(env: Any, gif: Path | None) -> str | None:
    modes = env.metadata.get("render_modes", [])
    if gif and "rgb_array" not in modes:
        sys.exit(f"Stopped: {env.spec.id} has no rgb_array render mode, so it cannot be recorded")
    if gif and hasattr(env.unwrapped, "mujoco_renderer") and os.getenv("MUJOCO_GL") == "disable":
        sys.exit(
            "Stopped: MuJoCo cannot draw here. Install libosmesa6 and set MUJOCO_GL=osmesa, "
            "or install libegl1 and set MUJOCO_GL=egl."
        )
    if gif:
        return "rgb_array"
    if NO_DISPLAY or not {"human", "rgb_array"} & set(modes):
        print("No display, or nothing to draw: scoring only. --gif FILE records the episodes.")
        return None
    return "human"


def open_video(path: Path, frame: np.ndarray, fps: float) -> Any:
    """An H.264 encoder, which is sent frames like this one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()  # so that a path which cannot be written is our error, and not ffmpeg's
    size, ffmpeg = frame.shape[1::-1], importlib.import_module("imageio_ffmpeg")
    options = {"macro_block_size": 2, "ffmpeg_log_level": "error", "output_params": ["-f", "mp4"]}
    encoder = ffmpeg.write_frames(str(path.absolute()), size, fps=fps, **options)
    next(encoder)
    return encoder


def watch(
    run: Path,
    script: Any,
    episodes: int,
    gif: Path | None,
    video: Path | None = None,
    seed: int | None = None,
) -> None:
    accept_added_settings(script, run)
    config, _ = script.load(run)
    refuse_code_in(run, config.env)
    policy, kwargs = script.load_policy(run), json.loads(config.env_kwargs)
    with script.FlatEnv(config).env as env:
        if mode := render_mode(env, gif or video):
            kwargs["render_mode"] = mode
    warnings.filterwarnings("ignore", ".*HumanRendering")
    env = script.FlatEnv(SimpleNamespace(**vars(config) | {"env_kwargs": json.dumps(kwargs)})).env
    fps, encoder = env.metadata.get("render_fps", 30), None
    stride, frames = max(1, round(fps / GIF_FPS)), list[Image.Image]()

    def record(step: int) -> None:
        nonlocal encoder
        follow(env.unwrapped, step)
        if gif and step % stride == 0 and step < GIF_SECONDS * fps:
            frame = Image.fromarray(env.render())
            frame.thumbnail((GIF_WIDTH, GIF_WIDTH))
            frames.append(frame)
        if video:
            pixels = np.ascontiguousarray(env.render()[..., :3], np.uint8)
            with script.blame(f"cannot write {video}"):
                encoder = encoder or stack.enter_context(closing(open_video(video, pixels, fps)))
                encoder.send(pixels)

    with env, ExitStack() as stack:
        seeds = [None if seed is None else seed + i for i in range(episodes)]
        returns = [play(env, policy, record, each) for each in seeds]
    count = f"{episodes} fresh episode{'s' * (episodes > 1)}"
    print(f"Score: {np.mean(returns):.2f} on {count}, standard deviation {np.std(returns):.2f}")
    if video:
        print(f"Wrote {video}")
    if gif:
        with script.blame(f"cannot write {gif}"):
            gif.parent.mkdir(parents=True, exist_ok=True)
            timing = {"duration": 1000 * stride / fps, "loop": 0}
            frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], **timing)
        print(f"Wrote {gif}, with up to {GIF_SECONDS} s of each episode")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack a file's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("--episodes", type=int, help="how many (default: 3, or 1 for a file)")
    parser.add_argument("--seed", type=int, help="the first episode's seed (default: random)")
    parser.add_argument("--gif", type=Path, help="record into this file, with no window")
    parser.add_argument("--video", type=Path, help="record whole episodes into this MP4 file")
    parser.add_argument("--script", type=Path, help="your own copy of the script that trained it")
    args = parser.parse_args()
    if args.gif and args.gif.suffix.lower() == ".mp4" and not args.video:
        args.gif, args.video = None, args.gif
    if args.episodes is not None and args.episodes < 1:
        parser.error("--episodes takes 1 or more")
    if args.seed is not None and args.seed < 0:
        parser.error("--seed takes 0 or more")
    if args.video and args.video.suffix.lower() != ".mp4":
        parser.error("--video must end in .mp4")
    if args.video and not importlib.util.find_spec("imageio_ffmpeg"):
        sys.exit("Stopped: an MP4 needs an encoder: pip install imageio-ffmpeg")
    if args.script and not (args.script.is_file() and args.script.suffix == ".py"):
        parser.error(f"--script {args.script} is not a Python file")
    read_settings(args.run)  # which stops at a short script's run, before anything is imported
    path, recording = args.script or find_script(args.run), args.gif or args.video
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if NO_DISPLAY and recording:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        choose_offscreen_renderer()
    sys.path += map(str, FOLDERS)  # for an id such as ddpg_quadcopter:Quadcopter-v0
    episodes = args.episodes or (1 if recording else 3)
    try:
        watch(args.run, import_file(path), episodes, args.gif, args.video, args.seed)
    except (gym.error.Error, KeyboardInterrupt) as error:
        sys.exit(f"Stopped: {str(error) or 'interrupted'}")


if __name__ == "__main__":
    main()
