"""Run each script on each seed, a core apiece. Any other flag goes to the scripts.

    python tools/sweep.py ars ppo --env CartPole-v1 --seeds 5 --steps 50000
    python tools/sweep.py dqn --grid step-size=0.001,0.002 --grid double=true,false

Run it again to skip finished runs, and to carry on interrupted ones in new folders.
After you edit the script or the environment's module, it makes every run again.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, product
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from types import SimpleNamespace
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent))  # where its parts are, also once installed

from comparison.divergence import means_divergence, read_error
from comparison.versions import RECORD, edited_since, own, read_versions, versions_in
from resume import read_rows
from runfolder.saved import read_checkpoint
from runfolder.scripts import CORES, SHIPPED, TOOLS, code_of, script_path

ENVIRON = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8"}
ONE_CORE = {"pool": "--pool=thread", "workers": "--workers=1"}


def python(*words: str | Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *words]
    return subprocess.run(
        command, env=ENVIRON, capture_output=True, encoding="utf-8", errors="replace"
    )


def is_shipped(script: Path) -> bool:
    return script.resolve() in SHIPPED.values()


@dataclass
class Program:
    """A script on a task, and the modules of the student's own that each imports."""

    script: Path
    pool: list[str]  # the settings of its pool, if it has one
    script_imports: dict[str, str]  # the file of each module
    env_imports: dict[str, str]

    def files(self) -> list[Path]:
        modules = [*self.script_imports.values(), *self.env_imports.values()]
        return [self.script, *map(Path, modules)]

    def record(self) -> dict[str, Any]:
        """The files' hashes as they are now, since one may be edited while the sweep runs."""
        return {
            "script": code_of(self.script),
            "script_imports": {name: code_of(Path(x)) for name, x in self.script_imports.items()},
            "env_imports": {name: code_of(Path(x)) for name, x in self.env_imports.items()},
        }


def probe(script: Path, env: str) -> Program:
    with TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        result = python("-P", TOOLS / "comparison/probe.py", script, env, answer)
        if not answer.exists():
            sys.exit(f"Stopped: cannot import {script} and its task\n{result.stderr}")
        return Program(script, **json.loads(answer.read_bytes()))


def env_in(flags: list[str]) -> str:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--env", default="")
    return parser.parse_known_args(flags)[0].env


def run_name(script: Path, flags: list[str]) -> str:
    """A readable name, with a hash that keeps different flags and files in different folders."""
    key = flags if is_shipped(script) else [str(script.resolve()), *flags]
    words = re.sub(r"[^\w.]+", "-", " ".join([script.stem, *flags]))[:70].strip("-")
    return f"{words}-{hashlib.sha256(repr(key).encode()).hexdigest()[:6]}"


def score_of(folder: Path) -> str:
    """A finished run's score, or nothing."""
    try:
        score = json.loads((folder / "score.json").read_bytes())
        return f"score {score['mean']:.2f} ± {score['std']:.2f}"
    except (OSError, ValueError, KeyError, TypeError):
        return ""


def tries(folder: Path) -> tuple[list[Path], Path]:
    """The folders that this run has used, and the next one."""
    used: list[Path] = []
    for number in count(1):
        path = folder.with_name(folder.name + (f"-try{number}" if number > 1 else ""))
        if not ((path / "config.json").exists() or read_error(path)):
            break
        used.append(path)
    return used, path


def adopt(folder: Path, program: Program, record: dict[str, Any]) -> bool:
    """Whether this code made the run. An older sweep kept no hashes, so the dates must tell."""
    with suppress(OSError, ValueError):
        config = json.loads((folder / "config.json").read_bytes())
        has_record = "code" in config or (folder / RECORD).exists()
        own_files = [file for file in program.files() if own([code_of(file)])]
        if own_files and not has_record and not edited_since(folder, own_files):
            for path in tries(folder)[0]:
                (path / RECORD).write_text(json.dumps(record, indent=2))
        return read_versions(folder, config) == versions_in(record)
    return False


def first_try(name: Path, seed: int, program: Program, record: dict[str, Any]) -> Path:
    """Each version of the student's code has folders of its own, with its hashes in their names."""
    plain, hashes = Path(f"{name}-seed{seed}"), "-".join(filter(None, versions_in(record)))
    if (plain / "config.json").exists():
        if adopt(plain, program, record):
            return plain
    elif not hashes:
        return plain
    return Path(f"{name}-{hashes or 'original'}-seed{seed}")


def steps_saved(folder: Path) -> int:
    """How far its checkpoint has got, or 0 if it has none that fits its log."""
    try:
        _, latest, _, best_return = read_checkpoint(folder)
        run: Any = SimpleNamespace(folder=folder, latest=latest, best_return=best_return)
        return read_rows(run)[-1]["steps"]
    except SystemExit:  # which is how resume.py refuses
        return 0


def start(command: list, folder: Path, notes: dict[str, str]) -> str:
    """Make one try. The notes go in first, so that they are there however the sweep ends."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in notes.items():
        (folder / name).write_text(text + "\n", encoding="utf-8")
    result = python(*command, "--out", folder)
    if not (folder / "config.json").exists():  # it stopped before its first new row
        last_line = result.stderr.strip().rpartition("\n")[2]
        if "Traceback" in result.stderr and means_divergence(last_line):
            (folder / "error.txt").write_text(last_line, encoding="utf-8")
        else:
            for name in notes:
                (folder / name).unlink()
            with suppress(OSError):
                folder.rmdir()
    if means_divergence(error := read_error(folder)):
        return f"diverged: {error}"
    if result.returncode:
        return f"failed (exit {result.returncode})\n{result.stderr}"
    return f"done, {score_of(folder) or 'with no score.json'}"


def complete(
    program: Program, flags: list[str], seed: int, out: Path, stopping: Event
) -> tuple[Path, str]:
    """Bring one run to its end. Gives its folder, and what became of it."""
    script, record = program.script, program.record()
    used, folder = tries(first_try(out / run_name(script, flags), seed, program, record))
    for path in used:  # trying again until a seed gets through would flatter its group
        if means_divergence(error := read_error(path)):
            return path, f"diverged in an earlier sweep: {error}"
    for path in reversed(used):
        if score := score_of(path):
            return path, f"skipped, {score}"
    saved = {path: steps for path in reversed(used) if (steps := steps_saved(path))}
    command: list = [script, *(ONE_CORE[name] for name in program.pool), *flags, f"--seed={seed}"]
    if saved:
        command = [TOOLS / "resume.py", max(saved, key=saved.__getitem__), "--script", script]
    notes = {RECORD: json.dumps(record, indent=2)} if any(versions_in(record)) else {}
    if not is_shipped(script):  # compare tells alice/my.py from bob/my.py by it
        notes["source.txt"] = script.resolve().as_posix()
    return folder, "not started" if stopping.is_set() else start(command, folder, notes)


def axis(text: str) -> list[str]:
    """The flag for each value of NAME=A,B,C. true and false turn a switch on and off."""
    name, _, values = text.partition("=")
    name, choices = name.strip("- ").replace("_", "-"), [x.strip() for x in values.split(",")]
    if not (name and all(choices)):
        raise argparse.ArgumentTypeError(f"it takes NAME=A,B,C, not {text}")
    switches = {"true": f"--{name}", "false": f"--no-{name}"}
    return [switches.get(x.lower(), f"--{name}={x}") for x in dict.fromkeys(choices)]


def setting(flag: str) -> str:
    return flag.partition("=")[0].replace("_", "-").replace("--no-", "--")


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):  # a pipe's encoding may lack a folder's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("scripts", nargs="+", help="names such as ars, or files such as my_ars.py")
    parser.add_argument("--seeds", type=int, default=3, help="how many seeds (default: 3)")
    parser.add_argument("--first-seed", type=int, default=0, help="the lowest seed (default: 0)")
    parser.add_argument("--jobs", type=int, default=CORES, help="runs at once")
    grid = "try each value of a setting; repeat it for every combination"
    parser.add_argument("--grid", type=axis, action="append", metavar="NAME=A,B", help=grid)
    parser.add_argument("--out", type=Path, default="runs", help="where the run folders go")
    args, flags = parser.parse_known_args()
    if min(args.seeds, args.jobs) < 1:
        parser.error("--seeds and --jobs take 1 or more")
    axes = args.grid or []
    varied, fixed = [setting(values[0]) for values in axes], [*map(setting, flags)]
    if {"--seed", "--out"} & {*varied, *fixed}:
        parser.error("a sweep sets --seed and --out itself: use --seeds and --first-seed")
    for name in varied:
        if [*varied, *fixed].count(name) > 1:
            parser.error(f"{name} is in --grid, and is given again")
    scripts = dict.fromkeys(map(script_path, args.scripts))
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    points = [[*point, *flags] for point in product(*axes)]
    runs = list(product(seeds, scripts, points))
    programs: dict[tuple[Path, str], Program] = {}
    stopping = Event()

    def job(seed: int, script: Path, point: list[str]) -> bool:
        program = programs[script, env_in(point)]
        try:
            folder, outcome = complete(program, point, seed, args.out, stopping)
        except OSError as error:
            folder, outcome = args.out, f"failed: {error}"
        print(f"{folder}: {outcome}\n", end="", flush=True)
        return outcome.startswith(("failed", "diverged"))

    with ThreadPoolExecutor(args.jobs) as pool:
        try:
            pairs = list(product(scripts, dict.fromkeys(map(env_in, points))))
            programs.update(zip(pairs, pool.map(probe, *zip(*pairs))))
            for script, program in {x.script: x for x in programs.values()}.items():
                added = [ONE_CORE[x] for x in program.pool if f"--{x}" not in varied + fixed]
                if added:
                    print(f"{script.name} gets {' '.join(added)}, to keep each run on one core")
            failures = sum(pool.map(job, *zip(*runs)))
        except KeyboardInterrupt:
            stopping.set()
            sys.exit("Stopped: interrupted. The same command carries on.")
    if failures:
        sys.exit(f"{failures} of {len(runs)} runs failed or diverged")


if __name__ == "__main__":
    main()
