"""Turn a script into an exercise, or check students' answers.

    python tools/exercise.py ppo --out my_ppo.py
    python tools/exercise.py dqn --whole --out my_dqn.py
    python tools/exercise.py ppo --check my_ppo.py
    python tools/exercise.py ppo --check handed_in/*.py --csv marks.csv

The exercise is the script without the bodies of its equations. Checking runs the student's file.
"""

import argparse
import csv
import glob
import io
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import TextIO

sys.path.append(str(Path(__file__).resolve().parent))  # where marking/ is, also once installed

from examination.places import command
from marking.blanks import blank
from marking.hints import EQUATIONS, HINTS
from runfolder.scripts import SHIPPED, TOOLS

# Seconds. The marker stops loops itself, unless a single call freezes Python. This is for that
# case, and is long so that a busy machine does not reach it.
PATIENCE = 3600
TIMEOUT = 15  # seconds for one test, unless --timeout says otherwise


def create(path: Path, encoding: str) -> TextIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return open(path, "x", encoding=encoding, newline="")
    except OSError as error:
        sys.exit(f"Stopped: {path} is left as it is: {error.strerror}")


def check(script: str, path: str, timeout: float, seed: int = 0) -> tuple[str, str, bool]:
    """Mark a file in a process of its own. Gives the report, any trouble, and whether it passed."""
    # -P keeps the marker's folder off the path, where it could hide a student's own modules.
    marker = [sys.executable, "-P", str(TOOLS / "marking/marker.py"), script, path]
    marker += [str(timeout), str(seed)]
    # Files and not pipes, which anything that the student's code started could hold open.
    with TemporaryFile() as out, TemporaryFile() as errors:
        try:
            status = subprocess.run(
                marker,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=errors,
                env=os.environ | {"PYTHONIOENCODING": "utf-8"},
                timeout=PATIENCE + 10 * timeout,
            ).returncode
            trouble = f"Stopped: {path} ended the check early, with status {status}."
        except subprocess.TimeoutExpired:
            status, trouble = 1, f"Stopped: {path} did not finish. Look for an endless loop."
        out.seek(0)
        errors.seek(0)
        report, said = (file.read().decode(errors="replace") for file in (out, errors))
    if re.search(r"^\d+ of \d+ right\s*\Z", report, re.MULTILINE):
        return report, "", status == 100  # not 0, which a file that just exits could give
    reasons = re.findall(r"^Stopped: .*", said, re.MULTILINE | re.DOTALL)
    return report, (reasons or [f"{trouble}\n{said[-2000:]}"])[0].strip(), False


def as_text(cell: str) -> str:
    """A cell that a spreadsheet will not take for a formula."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def check_all(script: str, paths: list[str], timeout: float, marks: Path | None) -> bool:
    names, passes = [*EQUATIONS[script], "training"], []
    with ExitStack() as stack:
        file = stack.enter_context(create(marks, "utf-8-sig")) if marks else io.StringIO()
        sheet = csv.writer(file)
        sheet.writerow(["file", "right", "out_of", *names, "note"])
        for path in paths:
            if len(paths) > 1:
                print(f"\n== {path}", flush=True)
            report, trouble, passed = check(script, path, timeout)
            print(report, end="", flush=True)
            print(trouble, end="\n" if trouble else "", file=sys.stderr)
            found = dict(re.findall(r"^([\w.]+): ([^\r\n]*)", report, re.MULTILINE))
            verdicts = [found.get(name, "not checked") for name in names]
            counts = [verdicts.count("right"), len(names)]
            sheet.writerow([as_text(path), *counts, *verdicts, " ".join(trouble.split())])
            passes.append(passed)
    return all(passes)


def bare_name(word: str) -> str:
    return word.removeprefix("extras/").removesuffix(".py")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may have no Greek
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = list(EQUATIONS)
    parser.add_argument("script", type=bare_name, choices=names, help="a script that has a lesson")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--out", type=Path, metavar="FILE", help="write the exercise here")
    action.add_argument("--check", nargs="+", metavar="FILE", help="check these files' answers")
    parser.add_argument("--whole", action="store_true", help="leave out the networks and train too")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write a row for each file here")
    parser.add_argument(
        "--timeout", type=float, default=TIMEOUT, help="seconds that a test may take"
    )
    words = sys.argv[1:]
    if words[-1:] and words[-1] in names and not set(words[:-1]) & set(names):
        words.insert(0, words.pop())  # or else --check FILE SCRIPT would take both for files
    args = parser.parse_args(words)
    if not args.timeout > 0:
        parser.error("--timeout must be above 0")
    if args.csv and not args.check:
        parser.error("--csv goes with --check")

    if args.check:
        paths = []
        for given in args.check:  # Windows shells leave *.py for the program to expand
            paths += [given] if Path(given).exists() else sorted(glob.glob(given)) or [given]
        try:
            sys.exit(not check_all(args.script, paths, args.timeout, args.csv))
        except KeyboardInterrupt:
            sys.exit("Stopped: interrupted")

    hints = EQUATIONS[args.script] | (HINTS[args.script] if args.whole else {})
    with create(args.out, "utf-8") as file:
        file.write(blank(SHIPPED[args.script].read_text(encoding="utf-8"), hints))
    print(f"Wrote {args.out}. Fill in {', '.join(hints)}, then run")
    print(f'{command("exercise")} {args.script} --check "{args.out}"')


if __name__ == "__main__":
    main()
