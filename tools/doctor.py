"""Say why an agent does not learn, or why an environment is hard to learn in.

    python tools/doctor.py homework.py
    python tools/doctor.py homework.ipynb
    python tools/doctor.py homework.py -- --seed 3     flags after -- go to the script
    python tools/doctor.py ppo
    python tools/doctor.py --env my_env:Mine-v0

Give it your script or notebook as it is, or a shipped script's name. It runs with your rights, on
tiny tasks in place of the one from gym.make. What it saves goes to a temporary folder.
The exit status is 0 if nothing is found, 1 for a fault, and 2 if it could not be examined.
"""

import argparse
import linecache
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import ModuleType
from typing import NoReturn

os.environ["OMP_NUM_THREADS"] = "1"  # read on import; small networks are fastest on one thread
sys.path.append(str(Path(__file__).resolve().parent))  # where examination/ is, also once installed

from examination import environment, report, stand_ins
from examination.agent import find, load, offers_a_function
from examination.clock import Watchdog
from examination.ladder import Examination, Result
from examination.loading import (
    TOOLS,
    Enough,
    TrainsOnImport,
    Unfit,
    current_line,
    is_theirs,
    put_theirs_first,
    their_line,
)
from examination.promises import CHECKS, MADE_BY, try_check
from examination.scratch import SCRATCH
from examination.script import Script
from examination.script_ladder import ScriptExamination
from examination.subject import Broken, Subject
from examination.tasks import Misuse, Task

NOTHING, FAULT, UNEXAMINED = 0, 1, 2


class Screen:
    """The doctor's own output, while the student's prints are hidden."""

    def __init__(self) -> None:
        self.out, self.live = sys.stdout, sys.stdout.isatty()
        self.errors = os.fdopen(os.dup(2), "w", errors="backslashreplace")

    def say(self, text: str = "", error: bool = False) -> None:
        self.progress("")
        print(text, file=self.errors if error else self.out, flush=True)

    def progress(self, text: str) -> None:
        if self.live:
            print(f"\r{text:<79}\r", end="", file=self.out, flush=True)


def their_traceback(error: BaseException) -> str:
    """Python's own account of a crash, from the student's first line on."""
    account = traceback.TracebackException.from_exception(error)
    while account.stack and not is_theirs(account.stack[0].filename):
        del account.stack[0]
    account.stack[:] = [x for x in account.stack if not x.filename.startswith(str(TOOLS))]
    return "".join(account.format())


def conclude(results: Iterator[Result], notes: dict[str, str], screen: Screen) -> int:
    """Show each result as it comes, and then what they mean."""
    seen: list[Result] = []
    try:
        for result in results:
            screen.say(("" if seen else "\nCan it\n") + report.line(result))
            seen.append(result)
    except Misuse as misuse:
        where = their_line(traceback.extract_tb(misuse.__traceback__))
        result = Result("Conduct", "", "no", findings=[(misuse.cause, misuse.seen, where)])
        screen.say(("" if seen else "\nCan it\n") + report.line(result))
        seen.append(result)

    for name, evidence in notes.items():
        screen.say(f"\n{report.note(name, evidence)}")
    if failed := [x for x in seen if x.verdict == "no"]:
        screen.say(f"\n{report.diagnosis(failed[0])}")
        return FAULT
    unsure = any(x.verdict == "could not tell" for x in seen)
    screen.say(f"\n{report.paragraph(report.UNSURE) if unsure else report.NOTHING}")
    return NOTHING


def promise_results(subject: Subject) -> Iterator[Result]:
    """Up to the first promise that is broken. Only a copy of one of our scripts makes any."""
    for check in MADE_BY.get(subject.name, []):
        try:
            outcome = try_check(subject, check)
        except Exception:  # an edited copy need not accept the settings that a check gives it
            outcome = False
        if isinstance(outcome, Broken):
            yield Result(outcome.promise, "", "no", broken=outcome.seen)
            return
        yield Result(CHECKS[check][1], "", "yes" if outcome else "not tried")


def agent_results(
    examination: Examination, subject: Subject, args: argparse.Namespace, screen: Screen
) -> Iterator[Result]:
    taken = examination.find_actions([args.actions] if args.actions else ["discrete", "box"])
    for actions, error in examination.refusals.items():
        if not taken:
            screen.say(f"\nWith {actions} actions:\n{their_traceback(error)}", error=True)
        elif actions not in taken:
            screen.say(f"It does not run with {actions} actions: --actions {actions} says why.")
    if not taken:
        raise Unfit(f"{args.file} does not run.")
    yield Result("Conduct", "", "yes")
    verdicts = []
    for result in examination.results(taken):
        verdicts.append(result.verdict)
        yield result
    if "no" not in verdicts:
        subject.actions = taken
        yield from promise_results(subject)


def script_results(examination: ScriptExamination, screen: Screen) -> Iterator[Result]:
    if error := examination.start():
        raise error
    yield Result("Conduct", "", "yes")
    for result in examination.results():
        crashes = [run.error for run in result.attempts if run.ended and run.error]
        if crashes and result.verdict == "could not tell":
            if result.name == "Cue":
                raise crashes[0]
            screen.say(f"\nIt crashed in the next task:\n{their_traceback(crashes[0])}")
        yield result


def examine_agent(args: argparse.Namespace, screen: Screen, watchdog: Watchdog) -> int:
    def show(task: Task, steps: int, budget: int | None) -> None:
        watchdog.feed()
        if steps % 100 == 1:
            count = f"{steps - 1}/{budget}" if budget else steps - 1
            screen.progress(f"  {report.RUNGS[type(task).__name__].ability}: {count}")

    path = find(args.file)
    screen.say(report.RIGHTS.format(path=path))
    # For its own imports, as `python FILE` does. The folder of a shipped script is not theirs.
    put_theirs_first(*([path.parent] if Path(args.file).is_file() else []), Path.cwd())
    # Its lines are quoted from another folder, where a relative path finds nothing.
    linecache.cache[str(path)] = (0, None, linecache.getlines(str(path)), str(path))
    stand_ins.install()
    if offers_a_function(path) and not args.flags:
        with suppress(TrainsOnImport), SCRATCH.entered():
            module = ModuleType("student")
            examination = Examination(load(path, module), args.seed, show)
            subject = Subject(
                module, str(getattr(module, "NAME", "")), [], args.seed, watchdog.feed
            )
            results = agent_results(examination, subject, args, screen)
            return conclude(results, examination.notes, screen)
    if args.actions:
        raise Unfit("--actions is not for a script, which chooses its own environment.")
    stand_ins.install_for_a_script()
    script = ScriptExamination(Script(path, args.flags), args.seed, show)
    return conclude(script_results(script, screen), script.notes, screen)


def examine_environment(args: argparse.Namespace, screen: Screen, watchdog: Watchdog) -> int:
    summary, findings = environment.examine(args.env, args.seed, watchdog.feed)
    screen.say(summary)
    for finding in findings:
        screen.say(f"\n{report.paragraph(finding.seen, 'Fault: ' if finding.fault else 'Note: ')}")
        screen.say(report.paragraph(finding.cure, "  Cure: ", "  "))
    if any(finding.fault for finding in findings):
        return FAULT
    screen.say("\nNo fault found. That is no proof that it can be learned.")
    return NOTHING


def examine(args: argparse.Namespace, screen: Screen) -> int:
    def stuck() -> NoReturn:
        where = current_line(sys._current_frames()[threading.main_thread().ident or 0])
        hint = "Look for an endless loop, or raise --timeout."
        screen.say(f"Stopped: no step in {args.timeout:g} s. {hint}\n  At {where}", error=True)
        os._exit(UNEXAMINED)

    watchdog = Watchdog(args.timeout, stuck)
    watchdog.start()
    try:
        return (examine_environment if args.env else examine_agent)(args, screen, watchdog)
    except Unfit as reason:
        screen.say(f"Stopped: {reason}", error=True)
    except Enough:
        screen.say("Stopped: its first, short run took all the time that there is.", error=True)
    except KeyboardInterrupt:
        screen.say("Stopped: interrupted", error=True)
    except (Exception, SystemExit) as error:
        screen.say(f"{their_traceback(error)}\nStopped: {args.env or args.file} crashed.", True)
    return UNEXAMINED


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("file", nargs="?", help="a script, a notebook or a shipped script's name")
    parser.add_argument("--env", metavar="ID", help="examine this environment instead")
    parser.add_argument("--actions", choices=["discrete", "box"], help="by default, all it takes")
    parser.add_argument("--seed", type=int, default=0, help="decides the examination")
    parser.add_argument("--timeout", type=float, default=60, help="seconds that make a hang")
    split = [*sys.argv, "--"].index("--")
    args, unknown = parser.parse_known_args(sys.argv[1:split])
    args.flags = unknown + sys.argv[split + 1 :]
    if args.file and args.env:  # then it is the script's own flag
        args.flags, args.env = ["--env", args.env, *args.flags], None
    if not (args.file or args.env):
        parser.error("name a file, or an environment with --env")
    if args.env and args.flags:
        parser.error(f"unrecognized arguments: {' '.join(args.flags)}")
    if not args.timeout > 0:
        parser.error("--timeout must be above 0")
    if not 0 <= args.seed < 10**6:
        parser.error("--seed must be from 0 to 999999")
    if args.env and args.actions:
        parser.error("--actions is for an agent, and not for --env")

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    os.environ["MPLBACKEND"] = "Agg"  # no plot of the student's may wait for a click
    screen = Screen()
    warnings.simplefilter("ignore")
    with open(os.devnull, "w", encoding="utf-8") as nowhere:
        os.dup2(nowhere.fileno(), 2)  # where TensorFlow writes, past Python
        with redirect_stdout(nowhere), redirect_stderr(nowhere):
            status = examine(args, screen)
    os._exit(status)  # without waiting for a student's threads


if __name__ == "__main__":
    main()
