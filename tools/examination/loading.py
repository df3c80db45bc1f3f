"""Runs a student's file as a module, and finds the student's own line in a stack."""

import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import FrameType, ModuleType
from typing import Any
from unittest.mock import patch

TRYING_OUT = 2000  # steps that a file may play as it loads, to try an environment out
TRAINING = {"train", "learn", "training_envs"}  # a file that is in one of these is training
TOOLS = Path(__file__).resolve().parent.parent
NOT_THEIRS = (str(TOOLS), "<", *(sysconfig.get_path(name) for name in ["stdlib", "purelib"]))


class Unfit(BaseException):
    """The reason why a file cannot be examined."""


class Enough(BaseException):
    """Ends a training run early."""


class TrainsOnImport(BaseException):
    """No `except Exception` can swallow it."""


def put_theirs_first(*folders: Path) -> None:
    """So that a student's my_env.py, or even compare.py, is found before any of ours."""
    sys.path[:0] = [str(folder.resolve()) for folder in folders]


def execute(path: Path, module: ModuleType) -> None:
    """Run the file in `module`. If it starts to train, stop it there."""
    calls = 0

    def guarded(method: Callable) -> Callable:
        def call(*args: Any, **keywords: Any) -> Any:
            nonlocal calls
            calls += 1
            stack = [x for x, _ in traceback.walk_stack(None) if x.f_globals is vars(module)]
            if calls > TRYING_OUT or TRAINING & {x.f_code.co_name for x in stack}:
                raise TrainsOnImport(
                    f"{path} starts to train as soon as it is imported."
                    ' Put the lines that do so under `if __name__ == "__main__":`.'
                )
            return method(*args, **keywords)

        return call

    plays = ["gymnasium.wrappers.OrderEnforcing.step"]  # gym.make puts it on every environment
    # A pool's steps are taken in other threads or processes.
    plays += [
        "concurrent.futures.ThreadPoolExecutor.submit",
        "multiprocessing.process.BaseProcess.start",
    ]
    if find_spec("joblib"):
        plays.append("joblib.Parallel.__call__")
    module.__file__, sys.modules[module.__name__] = str(path), module
    with ExitStack() as patches:
        for name in plays:
            patches.enter_context(patch(name, guarded(resolve_name(name))))
        patches.enter_context(patch.object(sys, "argv", [str(path)]))
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))


def is_theirs(filename: str) -> bool:
    return not filename.startswith(NOT_THEIRS) and "-packages" not in filename


def their_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost line that is in neither a library nor these tools, or nothing."""
    theirs = [frame for frame in frames if is_theirs(frame.filename)]
    return f"{theirs[-1].filename}, line {theirs[-1].lineno}: {theirs[-1].line}" if theirs else ""


def current_line(frame: FrameType | None = None) -> str:
    return their_line(traceback.extract_stack(frame))
