"""Find a shipped script by its name, and import a script from its file."""

import hashlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).resolve().parent.parent
ROOT = TOOLS.parent  # the checkout, or site-packages once installed
EXTRAS = ROOT / ("extras" if TOOLS.name == "tools" else "onefile_extras")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
SEVEN = ["hill_climbing", "ars", "openai_es", "reinforce", "ppo", "ddpg_quadcopter", "erl"]
SHIPPED = {name: ROOT / f"{name}.py" for name in SEVEN}
SHIPPED |= {path.stem: path for path in sorted(EXTRAS.glob("*.py"))}
RELEASED = Path(__file__).with_name("released.json")


def code_of(path: Path) -> str:
    """The hash that a script writes into config.json. Its line endings make no difference."""
    return hashlib.sha256(path.read_text("utf-8-sig", "replace").encode()).hexdigest()[:16]


def released() -> dict[str, list[str]]:
    """For each shipped script, the hash of every unedited version. tools/sync.py keeps it up."""
    return json.loads(RELEASED.read_bytes())


def script_path(name: str) -> Path:
    """A shipped script by its name, such as dqn, or any script by its file, such as my_dqn.py."""
    path = Path(name) if name.endswith(".py") else SHIPPED.get(name.removeprefix("extras/"))
    if not (path and path.is_file()):
        sys.exit(f"Stopped: there is no script {name}. The shipped ones are {', '.join(SHIPPED)}")
    return path


def import_file(path: Path) -> Any:
    """The script as a module. Worker processes cannot import it, and so are sent its code."""
    sys.path += [str(ROOT), str(EXTRAS)]  # for an id such as ddpg_quadcopter:Quadcopter-v0
    if path.resolve() not in SHIPPED.values():  # its own imports, as if it were run
        sys.path.insert(0, str(path.resolve().parent))
    spec: Any = importlib.util.spec_from_file_location(f"script.{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses looks its module up
    try:
        spec.loader.exec_module(module)
    finally:
        del sys.modules[spec.name]
    return module
