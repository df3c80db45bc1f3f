"""Time Stable-Baselines3 at the sizes that speed.py gives ours. Runs in the peers' own venv."""

import sys
import time
from typing import Any

import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy


def rate(algorithm: str, amount: int) -> float:
    """Steps per second, or for "td3", updates per second. The peer never evaluates or saves."""
    torch.set_num_threads(1)  # as ours do
    small: Any = {"policy_kwargs": {"net_arch": [64, 64]}, "seed": 100, "device": "cpu"}
    replay = small | {"batch_size": 128, "learning_starts": 1000}
    model: Any
    if algorithm.startswith("ars"):
        model = sb3_contrib.ARS("LinearPolicy", "Swimmer-v4", n_delta=8, n_top=4, seed=100)
    elif algorithm == "ppo":
        model = sb3.PPO("MlpPolicy", "Hopper-v4", n_steps=2048, batch_size=64, n_epochs=10, **small)
    elif algorithm == "ppo-16":
        envs = make_vec_env("Hopper-v4", 16)
        model = sb3.PPO("MlpPolicy", envs, n_steps=128, batch_size=256, n_epochs=10, **small)
    elif algorithm == "dqn":
        # As in ours, the target follows at each update, and ε falls for a fifth of the run.
        same = {"train_freq": 4, "target_update_interval": 4, "tau": 0.02}
        model = sb3.DQN("MlpPolicy", "CartPole-v1", exploration_fraction=0.2, **replay | same)
    else:
        name = algorithm.removesuffix("-steps").upper()
        model = getattr(sb3, name)("MlpPolicy", "Pendulum-v1", **replay)
    if algorithm == "td3":
        model.learn(1100)
        start = time.perf_counter()
        model.train(amount, 128)
        return amount / (time.perf_counter() - start)
    if algorithm in ("ddpg", "sac", "dqn", "td3-steps"):  # the warm-up would flatter a short run
        model.learn(1000)
    pool = {}
    if algorithm == "ars-async":
        from sb3_contrib.common.vec_env import AsyncEval

        makers: Any = [lambda: make_vec_env("Swimmer-v4")] * 2
        pool["async_eval"] = AsyncEval(makers, model.policy)
        pool["async_eval"].seed(100)  # waits for the processes, so that their start is not timed
    start, done = time.perf_counter(), model.num_timesteps
    model.learn(amount, reset_num_timesteps=not done, **pool)
    return (model.num_timesteps - done) / (time.perf_counter() - start)


def lander(steps: int, seed: int) -> tuple[float, float]:
    """The last policy's score, and the CPU seconds of training with the Zoo's settings."""
    torch.set_num_threads(1)
    start = time.process_time()
    zoo: Any = dict(n_steps=1024, batch_size=64, n_epochs=4, gamma=0.999, gae_lambda=0.98)
    envs = make_vec_env("LunarLander-v3", 16)
    model = sb3.PPO("MlpPolicy", envs, ent_coef=0.01, seed=seed, device="cpu", **zoo).learn(steps)
    seconds = time.process_time() - start
    score, _ = evaluate_policy(model, make_vec_env("LunarLander-v3", seed=seed + 100), 20)
    return score, seconds


if __name__ == "__main__":
    if sys.argv[1] == "lander":
        print(*lander(int(sys.argv[2]), int(sys.argv[3])))
    else:
        print(rate(sys.argv[1], int(sys.argv[2])))
