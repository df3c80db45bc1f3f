"""Open a run folder of any format, as today's scripts would have written it. It is only read."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from runfolder import bounded
from runfolder.migrations import MIGRATIONS
from runfolder.scripts import SHIPPED, code_of, import_file, released, script_path
from runfolder.settings import IMPLIED

FORMAT = 2
# Format 1 cut every task with no registered time limit at 1000 steps, except these of its own.
UNCUT = {"Quadcopter-v0", "QuadcopterTakeoff-v0", "Rovers-v0", "Consensus-v0", "Cup-v0", "Wall-v0"}


@dataclass
class SavedRun:
    folder: Path
    script: Any  # the module
    file: str  # the name of the file that trained it
    code: str | None  # and its hash, which older runs and notebooks' runs lack
    config: Any
    latest: dict  # a state
    best: dict  # another, which had the highest evaluation
    best_return: float
    ignored: list[str]  # settings that the script does not have


@contextmanager
def blame(cause: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        sys.exit(f"Stopped: {cause}: {type(error).__name__}: {error}")


def read_settings(folder: Path) -> dict[str, Any]:
    with blame(f"missing or damaged {folder / 'config.json'}"):
        settings = json.loads((folder / "config.json").read_bytes())
        name, _ = settings["script"].strip(), settings["env"].strip()
    if name.startswith("minimal/"):
        sys.exit(f"Stopped: {name} saved no policy, so {folder} can only be compared")
    return settings


def read_checkpoint(folder: Path) -> tuple[int, dict, dict, float]:
    """Its format, the latest state, the best state, and the best evaluation."""
    with blame(f"missing or damaged {folder / 'checkpoint.npz'}"):
        with open(folder / "checkpoint.npz", "rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file))
        version, best_return = int(arrays.pop("format_version")), float(arrays.pop("best_return"))
    if version not in (1, FORMAT):
        sys.exit(f"Stopped: {folder} is in format {version}, which needs a newer onefile-rl")
    best = {name[5:]: arrays.pop(name) for name in list(arrays) if name.startswith("best_")}
    return version, arrays, arrays | best, best_return


def check_code(name: str, code: str | None, file: str | None) -> None:
    """A run is never played with other code in silence. Any release stands in for another."""
    today, releases = code_of(script_path(file or name)), released().get(name, [])
    if code in (None, today) or (code in releases and today in releases):
        return
    if not file:
        edited = "an edited copy trained this run" if today in releases else "it has been edited"
        sys.exit(f"Stopped: {name}.py is not the code that trained, since {edited}. Give --script")
    print(f"Note: {file} is not the code that trained this run. It is used, as you asked.")


def find_script(name: str, code: str | None, file: str | None) -> Any:
    """Runs get swapped, so a run's name for its script is only ever looked up among ours."""
    if not file and name not in SHIPPED:
        sys.exit(f"Stopped: {name} is not a shipped script. Give its file with --script")
    check_code(name, code, file)
    script = import_file(script_path(file or name))
    if not hasattr(script, "make_env"):
        sys.exit(f"Stopped: {file} does not have today's utils section. See CHANGELOG.md")
    if name != script.NAME:
        sys.exit(f"Stopped: this is a run of {name}, and {file} is {script.NAME}")
    return script


def refuse_code_in(folder: Path, env: str) -> None:
    """An id such as my_env:Mine-v0 imports a file, which must not come with the run."""
    module = env.rpartition(":")[0].replace(".", "/")
    homes = [x.resolve() for root in [".", *sys.path] for x in Path(root, module, "_").parents]
    if module and folder.resolve() in homes:
        sys.exit(f"Stopped: {env} would import code from the run folder. Work from outside it")


def migrate(run: SavedRun) -> SavedRun:
    config, name, states = run.config, run.script.NAME, [run.latest, run.best]
    keywords = json.loads(config.env_kwargs)
    with run.script.make_env(config) as env:
        if not (env.unwrapped.spec.id in UNCUT or env.spec.max_episode_steps):
            keywords["max_episode_steps"] = keywords.get("max_episode_steps") or 1000
        if bounded.unbounded(env.action_space).any():
            hidden = getattr(config, "hidden", 0)
            states = [bounded.shrunk(state, name, env.action_space, hidden) for state in states]
            config, keywords = replace(config, env=bounded.ID), {"task": config.env} | keywords
        with blame(f"{run.folder / 'checkpoint.npz'} does not fit {name} on {config.env}"):
            counters = {key: run.latest[key] for key in ["steps", "episodes"]}
            latest, best = (MIGRATIONS[name](state, config, env) | counters for state in states)
    if keywords != json.loads(config.env_kwargs):
        config = replace(config, env_kwargs=json.dumps(keywords))
    return replace(run, config=config, latest=latest, best=best)


def check_fit(run: SavedRun) -> None:
    """Refuse a checkpoint that came from another task or script."""
    with run.script.make_env(run.config) as env:
        expected = run.script.make_policy(env, run.config).state()
        obs, _ = env.reset(seed=0)
        task = f"{run.script.NAME} on {run.config.env}"
        with blame(f"{run.folder / 'checkpoint.npz'} does not fit {task} (try --script)"):
            if odd := (expected.keys() ^ run.latest.keys()) - {"samples"}:
                raise ValueError(f"they differ in {', '.join(sorted(odd)[:3])}")
            run.script.make_policy(env, run.config, run.best)(obs)


def open_run(folder: Path, script_file: str | None = None) -> SavedRun:
    settings = read_settings(folder)
    version, latest, best, best_return = read_checkpoint(folder)
    name = settings.pop("script")
    file = str(settings.pop("file", name))
    code = settings.pop("code", None)
    script = find_script(name, code, script_file)
    known = {field.name for field in fields(script.Config)}
    ignored = [key for key in settings if key not in {*known, "resume"}]
    settings = IMPLIED.get(name, {}) | settings
    for field in fields(script.Config):  # an editor may have written 0 as 0.0
        if field.type is int and isinstance(x := settings.get(field.name), float):
            if not x.is_integer():
                sys.exit(f"Stopped: {field.name} in {folder / 'config.json'} must be whole")
            settings[field.name] = int(x)
    with blame(f"cannot use {folder / 'config.json'}"):
        if version == 1 and settings.get("warmup", 0) >= settings["steps"]:
            settings["steps"] = settings["warmup"] + 1  # format 1 allowed a run that never learned
        config = script.Config(**{key: settings[key] for key in known & settings.keys()})
    refuse_code_in(folder, config.env)
    if config.env == bounded.ID:
        refuse_code_in(folder, str(json.loads(config.env_kwargs).get("task")))
    run = SavedRun(folder, script, file, code, config, latest, best, best_return, ignored)
    try:
        run = migrate(run) if version == 1 else run
        check_fit(run)
    except gym.error.UnregisteredEnv as error:
        sys.exit(
            f"Stopped: cannot make {config.env}: {error}\n"
            "If a notebook or a program registered this task, put that code in my_env.py in the "
            f'current folder, and set "env" in config.json to "my_env:{config.env.split(":")[-1]}".'
        )
    except (gym.error.Error, ImportError) as error:
        sys.exit(f"Stopped: cannot make {config.env}: {error}")
    return run
