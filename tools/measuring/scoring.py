"""Train one seed of one benchmark row, and measure it."""

import io
import json
import re
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import tyro
from measuring.rows import HOVER, LAKE, LANDING, PENDULUM, ROVERS, TAKEOFF, Row
from runfolder.scripts import EXTRAS, ROOT

sys.path += [str(ROOT), str(EXTRAS)]
RUNS = ROOT / "runs" / "benchmark"
FLIGHTS = [HOVER, TAKEOFF, LANDING]
# Where the 20 episodes of score.json are too few, the policy plays this many fresh ones.
EPISODES = dict.fromkeys([*FLIGHTS, PENDULUM, "Consensus-v0"], 100) | {LAKE: 2000, ROVERS: 300}


@cache
def register_landing() -> None:
    """The task is the one that the lesson prints."""
    lesson = (ROOT / "docs/ddpg_quadcopter.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", lesson, re.DOTALL)
    exec(next(block for block in blocks if LANDING in block), {})


def config_of(row: Row) -> Any:
    script = import_module(row.script)
    one_core = {"pool": "thread", "workers": 1}
    one_core = {name: x for name, x in one_core.items() if hasattr(script.Config, name)}
    return tyro.cli(script.Config, args=row.flags, default=script.preset(row.env, **one_core))


def play(env: Any, policy: Callable[[Any], Any], episodes: int, seed: int) -> dict[str, Any]:
    """The mean return on starts that no run has seen, and how many flights end as they should."""
    total, successes = 0.0, 0
    for episode in range(episodes):
        obs, _ = env.reset(seed=2**31 + 10_000 * seed + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, info = env.step(policy(obs))
            total += float(reward)
        if env.unwrapped.spec.id == LANDING:
            successes += env.unwrapped.landed
        else:
            successes += not terminated and info.get("distance", 1) <= 0.25
    return {"mean": total / episodes, "successes": successes}


def measure(row: Row, seed: int, folder: Path) -> str:
    """Train into the folder, and then write benchmark.json there."""
    script = import_module(row.script)
    if row.env == LANDING:
        register_landing()
    shutil.rmtree(folder, ignore_errors=True)  # what an interrupted benchmark left
    config = replace(config_of(row), seed=seed, out=str(folder))
    # On one core, the log counts CPU seconds, which other work on the machine hardly changes.
    alone = getattr(config, "workers", 1) == 1
    clock = SimpleNamespace(**vars(time) | {"monotonic": time.process_time}) if alone else time
    start = clock.monotonic()
    with patch.object(script, "time", clock), redirect_stdout(io.StringIO()):
        script.run(config)
    seconds = clock.monotonic() - start
    score = json.loads((folder / "score.json").read_text())
    if row.env in EPISODES:
        with script.make_env(config) as env:
            score = play(env.env, script.load_policy(folder), EPISODES[row.env], seed)
    (folder / "benchmark.json").write_text(json.dumps(score | {"seconds": seconds}))
    return f"{folder.name}: {score['mean']:.3f} in {seconds:.0f} seconds"
