import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from helpers import close, iterate
from marking.judging import checks_of

import hill_climbing as hill


@pytest.mark.parametrize("check", checks_of("hill_climbing"))
def test_equations(check):
    checks_of("hill_climbing")[check].run(hill)


def test_discounted_return():
    close(hill.discounted_return(np.ones(3), 0.99), 2.9701)
    close(hill.discounted_return(np.array([1.0, 2.0, 8.0]), 0.5), 4)
    close(hill.discounted_return(np.array([1.0, 2.0, 8.0]), 1.0), 11)
    close(hill.discounted_return(np.ones(10_000), 0.9), 10)


@pytest.mark.parametrize(
    ("schedule", "sigmas"),
    [("fixed", [0.5] * 3), ("annealed", [0.45, 0.405, 0.3645]), ("adaptive", [1, 2, 2])],
)
def test_noise_schedules_on_a_plateau(schedule, sigmas):
    results = iterate(hill, "Toy-v0", 3, schedule=schedule, decay=0.9, min_noise=0.48)
    close([row["sigma"] for row, _ in results], sigmas)


@pytest.mark.parametrize("schedule", ["fixed", "annealed", "adaptive"])
def test_reaches_a_negative_optimum_and_never_worsens(schedule):
    results = iterate(hill, "Lopsided-v0", steps=2000, schedule=schedule, noise=0.1, max_noise=0.1)
    scores = [row["score"] for row, _ in results]
    assert scores == sorted(scores)
    close(results[-1][1].theta, [[0.6], [-0.5]], 0.03)


def test_neighbours_the_incumbent_and_repeats_are_counted():
    ((row, _),) = iterate(hill, "Counter-v0", 1, neighbours=6, repeats=2)
    assert (row["episodes"], row["steps"]) == (14, 42)


def test_one_lucky_episode_does_not_block_progress():
    bonus = iter([1e6])
    env = gym.wrappers.TransformReward(toy_envs.Lopsided(), lambda r: r + next(bonus, 0))
    *_, (_, policy) = hill.train(env, hill.Config(steps=1000, max_noise=0.2))
    close(policy.theta, [[0.6], [-0.5]], 0.1)


def test_gamma_ranks_but_the_log_is_undiscounted():
    ((row, _),) = iterate(hill, "Counter-v0", 1, gamma=0.5)
    assert (row["score"], row["train_return"]) == (1.75, 3)


def test_solves_cartpole():
    env = gym.make("CartPole-v1")
    policies = (x for row, x in hill.train(env, hill.preset()) if row["score"] == 500)
    assert any(hill.evaluate(env, x, range(5))["eval_return"].mean() >= 475 for x in policies)
