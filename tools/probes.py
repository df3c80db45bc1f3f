"""Benchmark figures that come from no run folder. Each call needs a process of its own."""

import time
from importlib import import_module
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np
import scoring

_KRULL = "ale_py:ALE/Krull-v5"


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


def transition_table(env: Any) -> tuple[np.ndarray, np.ndarray]:
    """A toy-text task's chances P[s, a, s'] of carrying on, and its mean rewards R[s, a]."""
    states, actions = env.observation_space.n, env.action_space.n
    chances, rewards = np.zeros((states, actions, states)), np.zeros((states, actions))
    for s, a in np.ndindex(states, actions):
        for chance, after, reward, terminated in env.unwrapped.P[s][a]:
            chances[s, a, after] += chance * (not terminated)
            rewards[s, a] += chance * reward
    return chances, rewards


def best_success(env: Any) -> float:
    """The most that any policy can expect within the time limit, by dynamic programming."""
    chances, rewards = transition_table(env)
    values = np.zeros(len(rewards))
    for _ in range(env.spec.max_episode_steps):
        values = (rewards + chances @ values).max(1)
    return values @ env.unwrapped.initial_state_distrib


def optimum(env: str) -> list[str]:
    return [f"{best_success(gym.make(env)):.3f}"]


def _random_play() -> list[str]:
    """The mean return of random actions in Krull, over the 1000 steps that our episodes get."""
    env = gym.make(_KRULL, obs_type="ram", max_episode_steps=1000)
    env.action_space.seed(100)
    return [f"{scoring.play(env, lambda obs: env.action_space.sample(), 20, 100)['return']:.0f}"]


def _learned_play(normalize: bool) -> list[str]:
    """REINFORCE on Krull's RAM: each seed's last training returns and explained variance."""
    script, ends = import_module("reinforce"), []
    settings = dict(steps=60_000, batch_episodes=2, step_size=0.003, gamma=0.9, normalize=normalize)
    for seed in range(100, 103):
        config = script.Config(_KRULL, {"obs_type": "ram"}, seed, eval_episodes=1, **settings)
        rows = [row for row, _ in script.train(config)][-10:]
        explained = [x for row in rows if (x := row["explained_variance"]) is not None]
        ends.append([np.mean([row["train_return"] for row in rows]), np.median(explained)])
    returns, shares = zip(*ends)
    return [", ".join(f"{x:.0f}" for x in returns), ", ".join(f"{x:.2f}" for x in shares)]


class _Fork(gym.Env):
    """A slow simulator. The first action picks a way of 5 steps or of 50, and neither pays more."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, rows: list, waits: dict[int, list[int]]) -> None:
        self.rows, self.waits = rows, waits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        self.steps, self.length, self.born = 0, 0, len(self.rows)
        return np.ones(1, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        time.sleep(0.001)
        self.steps, self.length = self.steps + 1, self.length or [5, 50][action]
        if over := self.steps == self.length:
            self.waits[self.length].append(len(self.rows) - self.born)
        return np.ones(1, np.float32), 0.0, over, False, {}


def _joining(share: float) -> list[str]:
    """Multipoint's speed with a thread for each actor, and how short and long episodes fare."""
    script, rates = import_module("minimal.extras.multipoint"), []
    waits: dict[int, list[int]] = {5: [], 50: []}  # the generations bred during each episode
    for seed in range(100, 103):
        config, rows = script.Config(seed=seed, steps=20_000, join_share=share), list[dict]()
        env, *more = (_Fork(rows, waits) for _ in range(config.population))
        start = time.perf_counter()
        for row, _ in script.train(env, config, *more):
            rows.append(row)
        rates.append(np.array([rows[-1]["steps"], len(rows)]) / (time.perf_counter() - start))
    steps, generations = np.median(rates, axis=0)
    short = len(waits[5]) / (len(waits[5]) + len(waits[50]))
    missed = [f"{np.mean(waits[length]):.1f}" for length in waits]
    return [f"{round(steps, -2):,.0f}", f"{generations:.0f}", *missed, f"{short:.0%}"]


PROBES = {
    "krull-random": (_random_play,),
    "krull-normalize": (_learned_play, True),
    "krull-raw": (_learned_play, False),
    "join-1": (_joining, 1.0),
    "join-0.5": (_joining, 0.5),
    "optimum-lake": (optimum, "FrozenLake-v1"),
    "constant-hover": (constant_command, "Quadcopter-v0"),
    "constant-takeoff": (constant_command, "QuadcopterTakeoff-v0"),
    "variance-linear": (gradient_variance, "linear"),
    "variance-learned": (gradient_variance, "learned"),
}
