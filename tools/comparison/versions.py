"""Which code made a run: the script's, and that of the environment's module."""

import hashlib
import json
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from runfolder.scripts import code_of, released

RECORD = "code.json"  # a sweep's note of the hash of each file of the student's own


class Versions(NamedTuple):
    """Short hashes. One is empty if there was no code of the student's own, or no record of it."""

    code: str = ""
    env_code: str = ""


def own(hashes: Iterable[str]) -> list[str]:
    """Any release of a shipped script stands in for another."""
    return sorted(set(hashes) - {"", *chain(*released().values())})


def _short(hashes: Iterable[str]) -> str:
    codes = own(hashes)
    if len(codes) > 1:
        return hashlib.sha256(" ".join(codes).encode()).hexdigest()[:6]
    return codes[0][:6] if codes else ""


def versions_in(record: dict[str, Any]) -> Versions:
    code = _short([record.get("script", ""), *record.get("script_imports", {}).values()])
    return Versions(code, _short(record.get("env_imports", {}).values()))


def read_versions(folder: Path, config: dict[str, Any]) -> Versions:
    path = folder / RECORD
    try:
        record = json.loads(path.read_bytes()) if path.exists() else {}
        if config.get("code"):
            record["script"] = str(config["code"])
        return versions_in(record)
    except (TypeError, AttributeError):
        raise ValueError("it does not hold the hashes that a sweep writes") from None


def side_of_last_edit(folder: Path, module: str) -> str:
    """With no record, only the files' dates can tell runs apart, and only across the last edit."""
    name = module.partition(".")[0]
    if not name.isidentifier():
        return ""
    files = [*Path().glob(f"{name}.py"), *Path(name).rglob("*.py")]
    if not own(map(code_of, files)):
        return ""
    return "before-edit" if edited_since(folder, files) else "after-edit"


def edited_since(folder: Path, files: Iterable[Path]) -> bool:
    began = (folder / "config.json").stat().st_mtime
    return any(file.stat().st_mtime > began for file in files)
