"""Run a script's equation tests on a student's file. exercise.py starts this as a process."""

import _thread
import io
import sys
import textwrap
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from exercise import ROOT, equations


class Quiet(io.TextIOBase):
    """Swallows a student's debugging prints, of which a test would repeat thousands."""

    def write(self, text: str) -> int:
        return len(text)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    timer = threading.Timer(seconds, _thread.interrupt_main)
    timer.start()
    try:
        with redirect_stdout(Quiet()):  # type: ignore[type-var]
            yield
    except KeyboardInterrupt:
        if not timer.finished.wait(0.2):
            sys.exit("Stopped: interrupted")
        raise TimeoutError(f"no answer in {seconds:g} s. Is there an endless loop?") from None
    finally:
        timer.cancel()


def describe(error: BaseException, path: Path) -> str:
    """An error, and the last line of the student's file that it passed through."""
    frames = traceback.extract_tb((error.__context__ or error).__traceback__)
    frames += traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")


def show(value: Any) -> str:
    if type(value).__name__ == "Config":  # only what differs from the defaults
        defaults = vars(type(value)())
        return f"Config({ ({k: x for k, x in vars(value).items() if defaults[k] != x}) })"
    if isinstance(value, np.random.Generator) or callable(value) or hasattr(value, "np_random"):
        return type(value).__name__
    if hasattr(value, "numpy"):  # a tensor, whose own text is long
        value = (value.detach() if hasattr(value, "detach") else value).numpy()
    return " ".join(repr(value).split())


def put(module: Any, name: str, function: Any) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(getattr(module, owner) if owner else module, attribute, function)


def mark(
    name: str, answer: Any, module: Any, tests: list[Callable[[], None]], path: Path, seconds: float
) -> str:
    """The verdict on one equation, with the evidence if it is wrong."""
    inputs: list[Any] = []

    def watched(*args: Any) -> Any:
        inputs[:] = [x.copy() if isinstance(x, np.ndarray) else x for x in args]
        return answer(*args)

    put(module, name, watched)
    try:
        for test in tests:
            with time_limit(seconds):
                test()
    except NotImplementedError:
        return "not written yet"
    except (Exception, SystemExit) as error:
        judged = isinstance(error, AssertionError) and str(error).startswith("expected")
        outcome = str(error) if judged else f"expected: an answer\ngot: {describe(error, path)}"
        call = f"input: {name}({', '.join(map(show, inputs))})"
        return "wrong\n" + textwrap.indent(f"{call}\n{outcome}\ntest: {test.__name__}", "    ")
    return "right"


def main(script: str, path: Path, seconds: float) -> None:
    sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
    sys.path.append(str(path.parent))
    np.set_printoptions(precision=4, threshold=24, edgeitems=2, suppress=True)
    try:
        shipped, suite = import_module(script), import_module(f"test_{script}")
    except ImportError as error:
        sys.exit(f"Stopped: {error}. Checking needs: pip install -r requirements.txt")
    student = sys.modules["student"] = ModuleType("student")
    student.__file__ = str(path)
    try:
        if hasattr(shipped, "tensorflow"):
            shipped.tensorflow()  # a slow import, kept off the student's clock
        with time_limit(seconds):
            exec(compile(path.read_bytes(), str(path), "exec"), vars(student))
    except (Exception, SystemExit) as error:
        hint = " Save it as UTF-8." if "null bytes" in str(error) or "utf-8" in str(error) else ""
        sys.exit(f"Stopped: cannot load {path}: {describe(error, path)}.{hint}")

    names = [name for name, _ in equations((ROOT / f"{script}.py").read_text(encoding="utf-8"))]
    answers = {}
    for name in names:
        owner, _, attribute = name.rpartition(".")
        if answer := getattr(getattr(student, owner, None) if owner else student, attribute, None):
            answers[name] = answer
            # Each is judged beside the shipped versions of the rest, so faults do not spread.
            put(student, name, attrgetter(name)(shipped))
    setattr(suite, next(key for key, x in vars(suite).items() if x is shipped), student)

    right = 0
    for name in names:
        tests = [x for x in vars(suite).values() if getattr(x, "equation", None) == name]
        verdict = "not written yet: the file has no such function"
        if name in answers:
            verdict = mark(name, answers[name], student, tests, path, seconds)
            put(student, name, attrgetter(name)(shipped))
        print(f"{name}: {verdict}", flush=True)
        right += verdict == "right"
    print(f"{right} of {len(names)} right")
    sys.exit(100 if right == len(names) else 1)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]))
