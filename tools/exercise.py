"""Turn a script into an exercise, or check a student's answers.

    python tools/exercise.py ppo --out my_ppo.py
    python tools/exercise.py ppo --check my_ppo.py

An equation is a function whose docstring starts with "Eq. (". Checking runs the student's file.
"""

import argparse
import ast
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PATIENCE = 180  # seconds; a last resort, for a loop that the marker cannot interrupt


def equations(source: str) -> Iterator[tuple[str, ast.FunctionDef]]:
    """Each equation's function, by a name such as gae or Quadcopter.derivative."""
    for top in ast.parse(source).body:
        prefix, nodes = (f"{top.name}.", top.body) if isinstance(top, ast.ClassDef) else ("", [top])
        for node in nodes:
            if isinstance(node, ast.FunctionDef):
                docstring = ast.get_docstring(node) or ""
                if docstring.startswith("Eq. ("):
                    yield prefix + node.name, node


def blank(source: str) -> str:
    """The script, with nothing but the signature and docstring left of each equation."""
    lines = source.splitlines(keepends=True)
    for name, node in reversed(list(equations(source))):
        docstring = node.body[0]
        gap = f'{" " * docstring.col_offset}raise NotImplementedError("write {name}")\n'
        lines[docstring.end_lineno : node.end_lineno] = [gap]
    return "".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = sorted(path.stem[5:] for path in ROOT.glob("tests/test_*.py"))
    parser.add_argument("script", choices=[x for x in names if (ROOT / f"{x}.py").exists()])
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--out", type=Path, metavar="FILE", help="write the exercise here")
    action.add_argument("--check", type=Path, metavar="FILE", help="check this file's answers")
    parser.add_argument("--timeout", type=float, default=15, help="seconds that a test may take")
    args = parser.parse_args()
    if not args.timeout > 0:
        parser.error("--timeout must be above 0")

    if args.check:
        marker = [sys.executable, str(ROOT / "tools/marker.py"), args.script, args.check]
        try:
            result = subprocess.run(
                [*marker, str(args.timeout)], timeout=PATIENCE + 10 * args.timeout
            )
        except subprocess.TimeoutExpired:
            sys.exit(f"Stopped: {args.check} did not finish. Look for an endless loop.")
        # The marker passes with 100, so that a file which just exits with 0 does not.
        sys.exit(result.returncode != 100)

    source = (ROOT / f"{args.script}.py").read_text(encoding="utf-8")
    try:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        with open(args.out, "x", encoding="utf-8") as file:
            file.write(blank(source))
    except OSError as error:
        sys.exit(f"Stopped: {args.out} is left as it is: {error.strerror}")
    print(f"Wrote {args.out}. Fill in {', '.join(name for name, _ in equations(source))}, then run")
    print(f'python tools/exercise.py {args.script} --check "{args.out}"')


if __name__ == "__main__":
    main()
