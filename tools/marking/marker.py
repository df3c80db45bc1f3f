"""Test the equations in a student's file, then train it. exercise.py starts this as a process."""

import _thread
import io
import os
import signal
import sys
import textwrap
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).resolve().parent.parent))  # where marking/ and the rest are

from examination import loading
from examination.clock import Watchdog
from examination.places import command
from examination.subject import Subject
from marking.habit_checks import check_habits
from marking.hints import EQUATIONS
from marking.judging import Check, checks_of
from marking.learning_checks import check_conduct, check_promises, check_training
from marking.trials import TRIALS
from runfolder.scripts import SHIPPED, import_file

TRAINING_TIMEOUTS = 8  # training may go this many times as long as one test without a step


class Quiet(io.TextIOWrapper):
    """Swallows a student's debugging prints, of which a test would repeat thousands."""

    def __init__(self) -> None:  # a real stream, since a file may reconfigure or rewrap its stdout
        super().__init__(io.BufferedWriter(io.FileIO(os.devnull, "w")), encoding="utf-8")

    def write(self, text: str) -> int:
        return len(text)


def interrupt() -> None:
    if hasattr(signal, "pthread_kill"):  # a real signal also wakes code that sleeps
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()


def give_up() -> None:
    """For a loop whose bare `except` swallows the interrupt."""
    print(
        "Stopped: the file did not finish. Look for an endless loop.", file=sys.stderr, flush=True
    )
    os._exit(1)


@contextmanager
def time_limit(seconds: float) -> Iterator[Callable[[], None]]:
    """Gives a function that starts the count again. Waiting for a busy machine is not counted."""
    timer, last_resort = Watchdog(seconds, interrupt), Watchdog(2 * seconds + 1, give_up)

    def feed() -> None:
        timer.feed()
        last_resort.feed()

    timer.start()
    last_resort.start()
    try:
        with redirect_stdout(Quiet()):
            yield feed
    except KeyboardInterrupt:
        if not timer.barked:
            sys.exit("Stopped: interrupted")
        raise TimeoutError(f"no answer in {seconds:g} s. Is there an endless loop?") from None
    finally:
        timer.cancel()
        last_resort.cancel()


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


def snapshot(value: Any) -> Any:
    """An argument as it was, before an answer could change it in place."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if hasattr(value, "clone") else value


def is_judgement(error: BaseException) -> bool:
    return isinstance(error, AssertionError) and str(error).startswith("expected")


def evidence(error: BaseException, path: Path) -> str:
    return (
        str(error) if is_judgement(error) else f"expected: an answer\ngot: {describe(error, path)}"
    )


def mark(
    name: str, answer: Any, module: Any, checks: dict[str, Check], path: Path, seconds: float
) -> str:
    """The verdict on one equation, with the evidence if it is wrong."""
    inputs: list[Any] = []

    def watched(*args: Any) -> Any:
        inputs[:] = map(snapshot, args)
        return answer(*args)

    put(module, name, watched)
    try:
        for title in sorted(checks, key=lambda title: checks[title].extreme):
            with time_limit(seconds):
                checks[title].run(module)
    except NotImplementedError:
        return "not written yet"
    except (Exception, SystemExit) as error:
        verdict = "wrong only on extreme numbers" if checks[title].extreme else "wrong"
        call = f"{name}({', '.join(map(show, inputs))})"
        if checks[title].calls and is_judgement(error):
            call = f"{checks[title].calls}, judged together. The last was {call}"
        details = f"input: {call}\n{evidence(error, path)}\ntest: {title}"
        return f"{verdict}\n{textwrap.indent(details, '    ')}"
    return "right"


def mark_training(
    student: ModuleType, script: str, defaults: dict, path: Path, seconds: float, seed: int = 0
) -> str:
    """The verdict on the whole file: sound habits, the doctor's tasks, and then its promises."""
    trials = [x._replace(settings=defaults | x.settings) for x in TRIALS[script]]
    actions = list(dict.fromkeys(trial.actions for trial in trials))
    try:
        with time_limit(TRAINING_TIMEOUTS * seconds) as feed:
            check_conduct(student, trials[0], feed)
            check_habits(student, script, trials, feed)
            check_training(student, trials, feed, seed)
            check_promises(Subject(student, script, actions, seed, feed, defaults))
    except NotImplementedError:
        return "not written yet"
    except (Exception, SystemExit) as error:
        details = f'{evidence(error, path)}\nfor likely causes: {command("doctor")} "{path}"'
        return f"wrong\n{textwrap.indent(details, '    ')}"
    return "right"


def load(path: Path, seconds: float) -> ModuleType:
    student = ModuleType("student")
    try:
        with time_limit(seconds):
            loading.execute(path, student)
    except loading.TrainsOnImport as reason:
        sys.exit(f"Stopped: {reason}")
    except (Exception, SystemExit) as error:
        hint = " Save it as UTF-8." if "null bytes" in str(error) or "utf-8" in str(error) else ""
        sys.exit(f"Stopped: cannot load {path}: {describe(error, path)}.{hint}")
    return student


def verdicts(script: str, path: Path, seconds: float, seed: int = 0) -> Iterator[tuple[str, str]]:
    """Each equation's name and verdict, and then training's. Only our own trial sets the seed."""
    try:
        shipped, checks = import_file(SHIPPED[script]), checks_of(script)
        if hasattr(shipped, "tensorflow"):
            shipped.tensorflow()  # a slow import, kept off the student's clock
    except ImportError as error:
        sys.exit(f"Stopped: {error}. Checking {script} needs: pip install {error.name}")
    loading.put_theirs_first(path.parent, Path.cwd())
    student = load(path, seconds)
    other = str(getattr(student, "NAME", script))
    if other != script and other in EQUATIONS:
        sys.exit(f"Stopped: {path} is a copy of {other}, by its NAME. Check it as {other}.")

    names = list(EQUATIONS[script])
    answers = {}
    for name in names:
        owner, _, attribute = name.rpartition(".")
        if answer := getattr(getattr(student, owner, None) if owner else student, attribute, None):
            answers[name] = answer
        if answer or not owner:
            # Each is judged beside the shipped versions of the rest, so faults do not spread.
            put(student, name, attrgetter(name)(shipped))

    written, usable = 0, []
    for name in names:
        verdict = "not written yet: the file has no such function"
        if name in answers:
            its_checks = {title: x for title, x in checks.items() if x.equation == name}
            verdict = mark(name, answers[name], student, its_checks, path, seconds)
            put(student, name, attrgetter(name)(shipped))
        yield name, verdict
        written += not verdict.startswith("not written")
        if verdict.startswith(("right", "wrong only")):
            usable.append(name)

    verdict = "not tried until an equation is written"
    if written:
        # Ours stand in for the equations that are wrong, so that each of those costs one mark.
        for name in usable:
            put(student, name, answers[name])
        # The budgets were set for the shipped defaults, and a student may have tuned them.
        verdict = mark_training(student, script, vars(shipped.Config()), path, seconds, seed)
    yield "training", verdict


def main(script: str, path: Path, seconds: float, seed: int) -> None:
    np.set_printoptions(precision=4, threshold=24, edgeitems=2, suppress=True)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    marks = []
    for name, verdict in verdicts(script, path, seconds, seed):
        print(f"{name}: {verdict}", flush=True)
        marks.append(verdict == "right")
    print(f"{sum(marks)} of {len(marks)} right", flush=True)
    sys.exit(100 if all(marks) else 1)


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr, flush=True)
        os._exit(100 if stop.code == 100 else 1)  # without waiting for a student's threads
