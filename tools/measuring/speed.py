"""Our speed beside a peer's, measured one after the other. Needs an idle machine."""

import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
FREE_THREADED = ROOT / ".venv-free/bin/python"
SWIMMER = {"env": "Swimmer-v4", "steps": 96_000, "eval_episodes": 1}
HOPPER = {"env": "Hopper-v4", "steps": 10_240, "batch_steps": 2048, "minibatch": 64, "epochs": 10}
HOGWILD = {"env": "CartPole-v1", "steps": 100_000, "eval_every": 100_000, "eval_episodes": 1}
REPLAY = {"hidden": 64, "minibatch": 128, "warmup": 1000, "eval_every": 10**6, "eval_episodes": 1}
OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "ppo": ("ppo", HOPPER | {"num_envs": 1, "eval_episodes": 1}),
    "ppo-16": ("ppo", HOPPER | dict(num_envs=16, steps=24_576, minibatch=256, eval_episodes=1)),
    "ddpg": ("ddpg_quadcopter", REPLAY | {"env": "Pendulum-v1", "steps": 12_000}),
    "dqn": ("dqn", REPLAY | dict(steps=9000, update_every=4, double=False, layer_norm=False)),
    "td3": ("td3", REPLAY | {"env": "Pendulum-v1", "steps": 2600}),
    "sac": ("sac", REPLAY | {"env": "Pendulum-v1", "steps": 2200}),
    "async-1": ("async_reinforce", HOGWILD | {"workers": 1}),
    "async-2": ("async_reinforce", HOGWILD | {"workers": 2}),
}
HUMANOID = {"env": "Humanoid-v4", "steps": 6000, "directions": 16, "top": 16, "eval_episodes": 1}
POOLS = {"one": ("thread", 1), "threads": ("thread", 2), "processes": ("process", 2)}
for body, settings in {"swimmer": SWIMMER, "humanoid": HUMANOID}.items():
    for name, (pool, workers) in POOLS.items():
        OURS[f"{name}-{body}"] = "ars", settings | {"pool": pool, "workers": workers}
# The steps that each peer is timed on.
PEERS = {"sb3-ars": 16_000, "sb3-ars-async": 24_000, "sb3-ppo": 6144, "sb3-ddpg": 1000}
PEERS |= {"sb3-td3": 1000, "sb3-td3-steps": 1000, "sb3-dqn": 6000, "sb3-sac": 600}
PEERS |= {"sb3-ppo-16": 20_480}
PAIRS = {
    "speed-ars-one": ("one-swimmer", "sb3-ars"),
    "speed-ars-thread": ("threads-swimmer", "sb3-ars-async"),
    "speed-ars-process": ("processes-swimmer", "sb3-ars-async"),
    "speed-ppo": ("ppo", "sb3-ppo"),
    "speed-ppo-16": ("ppo-16", "sb3-ppo-16"),
    "speed-dqn": ("dqn", "sb3-dqn"),
    "speed-ddpg": ("ddpg", "sb3-ddpg"),
    "speed-td3": ("td3", "sb3-td3-steps"),
    "speed-erl": ("erl", "sb3-td3"),
    "speed-sac": ("sac", "sb3-sac"),
    "speed-async": ("async-2", "async-1"),
    "speed-threads-swimmer": ("threads-swimmer", "one-swimmer"),
    "speed-processes-swimmer": ("processes-swimmer", "one-swimmer"),
    "speed-threads-humanoid": ("threads-humanoid", "one-humanoid"),
    "speed-free-threads-swimmer": ("free:threads-swimmer", "free:one-swimmer"),
}


def steps_per_second(name: str) -> float:
    """By the run's own log, from the end of its start-up: the first iteration, or the warm-up."""
    script, settings = import_module(OURS[name][0]), OURS[name][1]
    with tempfile.TemporaryDirectory() as out:
        folder = script.run(script.preset(**settings, seed=100, out=out))
        log = np.genfromtxt(folder / "progress.csv", delimiter=",", names=True)
    first, *_, last = log[log["steps"] >= settings.get("warmup", 0)]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def erl_updates_per_second() -> float:
    erl, rng = import_module("erl"), np.random.default_rng(100)
    erl.torch.set_num_threads(1)
    env = erl.make_env(config := erl.preset("Pendulum-v1"))
    learner, replay = erl.Learner(erl.make_policy(env, config), config), erl.ReplayBuffer(1000)
    for seed in range(5):
        erl.rollout(env, learner.actor, 1.0, seed, replay, config)
    start = time.perf_counter()
    for _ in range(PEERS["sb3-td3"]):
        learner.update(replay.sample(128, rng))
    return PEERS["sb3-td3"] / (time.perf_counter() - start)


def rate(name: str, peers: Path) -> float:
    """Measure one side in a process of its own."""
    command = [sys.executable, __file__, name]
    if name.startswith("free:"):
        command = [str(FREE_THREADED), __file__, name.removeprefix("free:")]
    if name in PEERS:
        command = [
            str(peers),
            str(Path(__file__).with_name("peers.py")),
            name[4:],
            str(PEERS[name]),
        ]
    with tempfile.TemporaryDirectory() as folder:  # for the peers' MUJOCO_LOG.TXT
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"Stopped: timing {name} failed\n{result.stderr}")
    return float(result.stdout.split()[-1])


def side_by_side(pair: str, peers: Path) -> list[str]:
    return middle_round([[rate(name, peers) for name in PAIRS[pair]] for _ in range(3)])


def middle_round(rounds: list[list[float]]) -> list[str]:
    """Both rates of the round with the median ratio, since a slow spell slows both sides."""
    middle = sorted(rounds, key=lambda rates: rates[0] / rates[1])[len(rounds) // 2]
    ours, theirs = (float(f"{x:.3g}") for x in middle)
    return [f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:#.2g}×"]


if __name__ == "__main__":
    sys.path += [str(ROOT), str(ROOT / "extras")]
    print(erl_updates_per_second() if sys.argv[1] == "erl" else steps_per_second(sys.argv[1]))
