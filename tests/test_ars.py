from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from helpers import close, iterate
from hypothesis import given
from hypothesis import strategies as st
from marking.judging import checks_of

import ars


@pytest.mark.parametrize("check", checks_of("ars"))
def test_equations(check):
    checks_of("ars")[check].run(ars)


def test_a_tie_that_rounding_could_break():
    """Equal returns can have a spread of 1e-17, which would magnify any rounding in the sum."""
    directions, returns = np.random.default_rng(0).normal(size=(3, 2, 4)), np.full((3, 2), 0.1)
    assert returns.std() > 0
    assert not ars.ars_step(directions, returns, 3, 0.1).any()
    # A difference, however small, is no tie. Five equal numbers and one more have this spread.
    returns[0, 0] += 1e-10
    close(ars.ars_step(directions, returns, 3, 0.1), 0.1 / (3 * 5**0.5 / 6) * directions[0])


class Sensors(toy_envs.Toy):
    """Episodes of the given lengths. One number is far from zero, and one is constant."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def start(self):
        self.length = next(self.lengths)

    def obs(self):
        obs = self.np_random.normal([0, 1e8, 1e6 + 0.1], [3, 1, 0])
        if self.t < self.length:  # the last is never acted on
            self.seen.append(obs)
        return obs


@given(st.lists(st.integers(1, 40), min_size=6, max_size=6))
def test_running_statistics_over_uneven_episodes_match_numpy(lengths):
    env = Sensors(lengths=iter(lengths), seen=[])
    *_, (_, policy) = ars.train(env, ars.Config(directions=1, top=1, steps=sum(lengths)))
    whole = np.array(env.seen)
    assert policy.count == len(whole) == sum(lengths)
    close([policy.mean - whole.mean(0), policy.var], [np.zeros(3), whole.var(0)])
    assert abs((whole - policy.centre) / policy.scale)[:, 2].max() <= 1 + 1e-9


def test_approaches_the_riccati_optimum():
    env = toy_envs.Regulator(action_space=gym.spaces.Box(-4, 4, (1,), np.float64))
    a, b, p = env.a, env.b, np.eye(2)
    for _ in range(500):
        gain = np.linalg.solve(np.eye(1) + b.T @ p @ b, b.T @ p @ a)
        p = np.eye(2) + a.T @ p @ (a - b @ gain)
    config = ars.Config(steps=30_000, step_size=0.05, noise=0.025, normalize=False, top=8)
    *_, (_, policy) = ars.train(env, config)
    optimum = replace(policy, theta=-gain / 4)  # an output of 1 is an action of 4
    learned, best = (ars.evaluate(env, x, range(20)) for x in [policy, optimum])
    assert learned["eval_return"].mean() > 1.03 * best["eval_return"].mean()


def test_shift_changes_training_but_not_the_log():
    plain, shifted = (iterate(ars, "CartPole-v1", 1, shift=x)[0] for x in (0.0, 1.0))
    assert plain[0]["train_return"] == shifted[0]["train_return"]
    assert plain[1].theta.any() and not shifted[1].theta.any()


def test_equal_returns_leave_theta_and_log_no_spread():
    *_, (row, policy) = iterate(ars, "MountainCar-v0", 2, {"max_episode_steps": 20})
    assert row["spread"] == 0 and not policy.theta.any()


@pytest.mark.parametrize("normalize", [True, False])
def test_statistics_count_each_training_step(normalize):
    *_, (row, policy) = iterate(ars, "Follow-v0", steps=200, normalize=normalize)
    assert policy.count == row["steps"] * normalize
