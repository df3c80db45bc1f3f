"""Turns either kind of agent file into one function, which trains on a task and gives a policy."""

import ast
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np
from examination.libraries import seed_all
from examination.loading import Unfit, execute
from examination.tasks import Task
from runfolder.scripts import script_path

Agent = Callable[[Task, int, int], Callable]  # from a task, steps and a seed
# These extras are built around a game of their own. A student's copy keeps the NAME.
OWN_TASKS = ("self_play", "merl_rovers", "swarm_consensus")


def find(name: str) -> Path:
    """A file, or a shipped script by its name."""
    if Path(name).is_file():
        return Path(name)
    try:
        return script_path(name)
    except SystemExit as stop:
        raise Unfit(str(stop).removeprefix("Stopped: ")) from None


def offers_a_function(path: Path) -> bool:
    """Whether the file means to be handed an environment. Any other is run as a script."""
    code = path.read_bytes() if path.suffix != ".ipynb" else b""
    functions = {x.name: x for x in ast.parse(code, path).body if isinstance(x, ast.FunctionDef)}
    learn, train = functions.get("learn"), functions.get("train")
    has_learn = learn and [x.arg for x in learn.args.args[:2]] == ["env", "steps"]
    yields = train and any(isinstance(x, ast.Yield | ast.YieldFrom) for x in ast.walk(train))
    # Such a file may also import the function, or give its arguments other names.
    has_no_task = re.search(rb"\b(learn|Config)\b", code) and not re.search(rb"make|__main__", code)
    return bool(has_learn or (yields and b"Config" in code) or has_no_task)


def last_policy(module: ModuleType, task: Task, steps: int, seed: int) -> Callable | None:
    # No preset applies: each suits one task, and these tasks are new to the script.
    config, policy = module.Config(), None
    # Config refuses a run that ends within the warm-up. The loop below still stops at `steps`.
    wanted = {"steps": max(steps, getattr(config, "warmup", 0) + 1), "seed": seed}
    settings = {name: x for name, x in wanted.items() if hasattr(config, name)}
    if dataclasses.is_dataclass(module.Config):
        config = dataclasses.replace(config, **settings)
    else:
        vars(config).update(settings)
    for _, policy in module.train(task, config):  # noqa: B007 (the last one is wanted)
        if len(task.record.plays) >= steps:  # also stops a file that counts in some other way
            break
    return policy


def load(path: Path, module: ModuleType | None = None) -> Agent:
    """Runs the file, in `module` if one is given."""
    module = module or ModuleType("student")
    execute(path, module)
    if (name := getattr(module, "NAME", None)) in OWN_TASKS:
        raise Unfit(f"{name} plays only its own task, so the doctor cannot try it on tiny ones.")
    has_train = hasattr(module, "Config") and hasattr(module, "train")
    learn = getattr(module, "learn", None)
    # A copy of a script may have a helper of its own that is called learn.
    if has_train and learn and learn.__code__.co_varnames[:2] != ("env", "steps"):
        learn = None
    if not (learn or has_train):
        raise Unfit(f"{path} needs `learn(env, steps)`, or `Config` and `train(env, config)`.")

    def agent(task: Task, steps: int, seed: int) -> Callable:
        seed_all(seed)
        task.np_random = np.random.default_rng(seed)
        task.action_space.seed(seed)
        policy = learn(task, steps) if learn else last_policy(module, task, steps, seed)
        if not task.record.plays:
            raise ValueError(
                f"it took no step in the environment that it was given, out of {steps}"
            )
        if not callable(policy):
            raise TypeError(f"it gave {policy!r}, and not a function from observation to action")
        return policy

    return agent
