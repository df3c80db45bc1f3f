"""Play a run's saved policy on fresh episodes, in a window or into a file, and print its score."""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import warnings
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

sys.path.append(str(Path(__file__).resolve().parent))  # where its parts are, also once installed

from runfolder.episode import Recorder, play
from runfolder.saved import SavedRun, blame, open_run

GIF_WIDTH, GIF_FPS, GIF_SECONDS = 440, 12, 10  # seconds of each episode: drawing offscreen is slow
PROBE = [sys.executable, "-c", "import mujoco as m; m.Renderer(m.MjSpec().compile()).close()"]
NO_DISPLAY = sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & {
    name for name, value in os.environ.items() if value
}


def choose_offscreen_renderer() -> None:
    """MuJoCo reads MUJOCO_GL once, on import, and a failed start can abort the whole process."""
    for backend in [os.environ["MUJOCO_GL"]] if "MUJOCO_GL" in os.environ else ["osmesa", "egl"]:
        settings = os.environ | {"MUJOCO_GL": backend}
        if subprocess.run(PROBE, env=settings, capture_output=True).returncode == 0:
            os.environ["MUJOCO_GL"] = backend
            return
    os.environ["MUJOCO_GL"] = "disable"  # other tasks still draw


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
        sys.exit("Stopped: this task has no rgb_array render mode, so it cannot be recorded")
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


def make_env(run: SavedRun, args: argparse.Namespace) -> Any:
    """The run's task, ready to draw itself unless only a plot is wanted."""
    keywords, recording = json.loads(run.config.env_kwargs), args.gif or args.video
    if recording or not args.plot:
        with run.script.make_env(run.config) as env:
            if mode := render_mode(env, recording):
                keywords["render_mode"] = mode
    warnings.filterwarnings("ignore", ".*HumanRendering")
    return run.script.make_env(replace(run.config, env_kwargs=json.dumps(keywords)))


def watch(run: SavedRun, args: argparse.Namespace) -> None:
    gif, video, seed, env = args.gif, args.video, args.seed, make_env(run, args)
    episodes = args.episodes or (1 if gif or video or args.plot else 3)
    policy, first = run.script.make_policy(env, run.config, run.best), Recorder(env.unwrapped)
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
            with blame(f"cannot write {video}"):
                encoder = encoder or stack.enter_context(closing(open_video(video, pixels, fps)))
                encoder.send(pixels)

    with env, ExitStack() as stack:
        seeds = [None if seed is None else seed + i for i in range(episodes)]
        returns = [play(env, policy, seeds[0], record, first if args.plot else None)]
        returns += [play(env, policy, each, record) for each in seeds[1:]]
    count = f"{episodes} fresh episode{'s' * (episodes > 1)}"
    how = ", sampling its actions" if getattr(policy, "samples", False) else ""
    print(
        f"Score: {np.mean(returns):.2f} on {count}, standard deviation {np.std(returns):.2f}{how}"
    )
    if args.plot:
        title = f"{run.file} on {run.config.env.rpartition(':')[2]}: return {returns[0]:.1f}"
        with blame(f"cannot write {args.plot}"):
            args.plot.parent.mkdir(parents=True, exist_ok=True)
            first.draw(title).savefig(args.plot)
        print(f"Wrote {args.plot}")
    if video:
        print(f"Wrote {video}")
    if gif:
        with blame(f"cannot write {gif}"):
            gif.parent.mkdir(parents=True, exist_ok=True)
            timing = {"duration": 1000 * stride / fps, "loop": 0}
            frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], **timing)
        print(f"Wrote {gif}, with up to {GIF_SECONDS} s of each episode")


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):  # a pipe's encoding may lack a file's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("--episodes", type=int, help="how many (default: 3, or 1 for a file)")
    parser.add_argument("--seed", type=int, help="the first episode's seed (default: random)")
    parser.add_argument("--gif", type=Path, help="record into this file, with no window")
    parser.add_argument("--video", type=Path, help="record whole episodes into this MP4 file")
    parser.add_argument("--plot", type=Path, help="draw one episode over time into this picture")
    parser.add_argument("--script", help="your own copy of the script that trained it")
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
    if args.plot and args.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error("--plot must end in .png, .pdf or .svg")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if NO_DISPLAY and (args.gif or args.video):
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        choose_offscreen_renderer()
    run = open_run(args.run, args.script)
    name = run.script.NAME
    if run.file != name and not (args.script or run.code):
        print(f"Playing with {name}.py. If {run.file}.py changed the policy, give it as --script.")
    if run.ignored:
        print(f"Ignoring settings that this script does not have: {', '.join(run.ignored)}")
    try:
        watch(run, args)
    except (gym.error.Error, TimeoutError, KeyboardInterrupt) as error:
        sys.exit(f"Stopped: {str(error) or 'interrupted'}")


if __name__ == "__main__":
    main()
