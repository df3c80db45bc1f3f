"""Benchmark figures that come from no run folder. Each call needs a process of its own."""

from importlib import import_module
from itertools import islice

import gymnasium as gym
import numpy as np
import scoring


def constant_command(env: str) -> list[str]:
    """The mean return and arrivals of a quadcopter whose rotors just hold hover thrust."""
    task = gym.make(f"ddpg_quadcopter:{env}")
    score = scoring.play(task, lambda obs: np.zeros(4, np.float32), 100, seed=100)
    return [f"{score['return']:.1f}", str(score["arrivals"])]


def gradient_variance(baseline: str) -> list[str]:
    """The variance of one episode's gradient, over that with no baseline, at three policies."""
    script, torch = import_module("reinforce"), import_module("torch")
    ratios = []
    for seed in (100, 101, 102):
        config = script.preset("CartPole-v1", seed=seed, baseline=baseline, eval_episodes=1)
        *_, (_, state) = islice(script.train(config), 30)
        agent, rng = (
            script.Agent(config, env := script.FlatEnv(config), state),
            np.random.default_rng(seed),
        )
        gradients = []
        for start in rng.integers(2**31, size=200):
            episode = script.stack(
                script.rollout(env, script.explorer(config, env, state, rng), start)
            )
            obs, actions = script.tensor(episode.obs), script.tensor(episode.action)
            returns = script.tensor(script.reward_to_go(episode.reward, config.gamma))
            linear = script.baseline_features(episode.obs) @ state["w"]
            linear = script.tensor(linear.clip(*state["span"]))
            for b in [0 * returns, linear if baseline == "linear" else agent.critic(obs)]:
                loss = script.reinforce_loss(
                    script.log_prob(agent.actor(obs), None, actions), returns, b, 1
                )
                parts = torch.autograd.grad(loss, list(agent.actor.parameters()))
                gradients.append(np.concatenate([part.numpy() for part in parts], axis=None))
        without, with_it = (np.var(gradients[i::2], axis=0).sum() for i in (0, 1))
        ratios.append(with_it / without)
    return [f"{ratio:.2f}" for ratio in ratios]


PROBES = {
    "constant-hover": (constant_command, "Quadcopter-v0"),
    "constant-takeoff": (constant_command, "QuadcopterTakeoff-v0"),
    "variance-linear": (gradient_variance, "linear"),
    "variance-learned": (gradient_variance, "learned"),
}
