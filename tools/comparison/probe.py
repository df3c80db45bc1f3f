"""Import a script and its task, and note its defaults and the student's files that were needed.

The sweep runs this in a process of its own: probe.py SCRIPT ENV ANSWER.json
"""

import json
import sys
import sysconfig
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parent.parent))

from comparison.pools import has_pool
from gymnasium.envs import registration
from runfolder.scripts import import_file

PYTHON = Path(sysconfig.get_path("stdlib")).resolve()


def is_own(file: Path) -> bool:
    installed = file.is_relative_to(PYTHON) or {"site-packages", "dist-packages"} & {*file.parts}
    return file.suffix == ".py" and not installed and file.is_file()


def take_own_modules(before: set[str]) -> dict[str, str]:
    """The file of each of the student's modules. They are forgotten, to see who else needs them."""
    files = {}
    for name in sorted(sys.modules.keys() - before):
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if isinstance(file, str) and is_own(Path(file).resolve()):
            files[name] = str(Path(file).resolve())
            del sys.modules[name]
    return files


def import_task(env: str) -> None:
    """What gym.make would import. The environment is not made, since that may start a simulator."""
    module, _, task = env.rpartition(":")
    if module:
        sys.path.insert(0, str(Path.cwd()))
        import_module(module)
    namespace, name, version = registration.parse_env_id(task)
    if version is None:
        version = registration.find_highest_version(namespace, name)
    entry_point = registration.spec(registration.get_env_id(namespace, name, version)).entry_point
    if isinstance(entry_point, str):
        import_module(entry_point.partition(":")[0])


def main() -> None:
    file, env, answer = sys.argv[1:]
    sys.argv = [file, "--help"]  # so that a script which starts on import does not train
    before = set(sys.modules)
    defaults: dict[str, Any] = {"script": ""}
    with suppress(Exception, SystemExit):  # the runs will meet the same fault, and report it
        script = import_file(Path(file))
        defaults |= vars(script.Config()) | {"script": getattr(script, "NAME", "")}
    script_imports = take_own_modules(before)
    with suppress(Exception, SystemExit):
        import_task(env or defaults["env"])
    found = {"script_imports": script_imports, "env_imports": take_own_modules(before)}
    pool = [name for name in ["pool", "workers"] if name in defaults and has_pool(defaults)]
    Path(answer).write_text(json.dumps(found | {"pool": pool}))


if __name__ == "__main__":
    main()
