"""Write an older run in today's format, for load_policy. The old folder stays as it is.

python tools/upgrade.py runs/old --out runs/new
"""

import argparse
import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

sys.path.append(str(Path(__file__).resolve().parent))  # where its parts are, also once installed

from runfolder.saved import FORMAT, SavedRun, blame, open_run

COPIED = ["*.csv", "*.png", "score.json", "source.txt", "error.txt", "code.json"]


def write(run: SavedRun, folder: Path) -> None:
    names = {"script": run.script.NAME, "file": run.file} | ({"code": run.code} if run.code else {})
    text = json.dumps(names | vars(run.config) | {"out": None}, indent=2)
    folder.mkdir()
    (folder / "config.json").write_text(text.replace('"goal": Infinity', '"goal": 1e999'))
    best: dict = {f"best_{name}": x for name, x in (run.best | {"return": run.best_return}).items()}
    np.savez(folder / "checkpoint.npz", format_version=FORMAT, **run.latest, **best)
    for pattern in COPIED:
        for path in run.folder.glob(pattern):
            shutil.copyfile(path, folder / path.name)
    if (
        newer := folder / "progress.new.csv"
    ).exists():  # format 1's log, while Excel held the other
        newer.replace(folder / "progress.csv")


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):  # a pipe's encoding may lack a folder's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("run", type=Path, help="a run folder")
    parser.add_argument("--out", type=Path, required=True, help="the new folder")
    parser.add_argument("--script", help="your own copy of the script that will load it")
    args = parser.parse_args()
    if args.out.exists() and not (args.out.is_dir() and not any(args.out.iterdir())):
        sys.exit(f"Stopped: {args.out} already exists: choose another --out")
    run = open_run(args.run, args.script)
    if run.ignored:
        print(f"Left out settings that this script does not have: {', '.join(run.ignored)}")
    with blame(f"cannot write {args.out}"):
        args.out.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=args.out.parent) as drafts:  # whole, or not at all
            write(run, Path(drafts, "run"))
            if args.out.exists():
                args.out.rmdir()
            Path(drafts, "run").rename(args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
