import gymnasium as gym
import numpy as np
import pytest
from helpers import close, equation, holds, score

import hill_climbing as hill


@equation("perturb")
def test_noise_is_zero_mean_gaussian_around_theta(form):
    theta = np.array([[1.0, -2.0], [0.0, 3.0]])
    candidates = form.perturb(theta, 0.5, 20_000, np.random.default_rng(0))
    close(theta, [[1, -2], [0, 3]], what="theta untouched,")
    few = form.perturb(np.full((1, 3), 7.0), 1e-9, 2, np.random.default_rng(1))
    close(few, np.full((2, 1, 3), 7), what="with almost no noise,")
    close(np.shape(candidates), (20_000, 2, 2), what="shape")
    close(candidates.mean(0), theta, 0.02, "mean")
    close(np.cov(candidates.reshape(-1, 4).T), 0.25 * np.eye(4), 0.02, "covariance")
    close((abs(candidates - theta) > 1).mean(), 0.0455, 0.005, "share beyond 2σ")


@equation("discounted_return")
def test_discounted_return(form):
    close(form.discounted_return(np.ones(3), 0.99), 2.9701)
    close(form.discounted_return(np.array([1.0, 2.0, 8.0]), 0.5), 4)
    close(form.discounted_return(np.array([1.0, 2.0, 8.0]), 1.0), 11)


@equation("discounted_return", extreme=True)
def test_discounted_return_of_a_long_episode(form):
    close(form.discounted_return(np.ones(10_000), 0.9), 10)


@equation("climb")
def test_climb_takes_the_best_unless_it_is_worse(form):
    theta, candidates = np.zeros((1, 1)), np.array([1.0, 2.0, 3.0]).reshape(3, 1, 1)
    for incumbent, expected in [(-6.0, 2), (-3.0, 2), (-2.0, 0)]:
        moved = form.climb(theta, incumbent, candidates, np.array([-5.0, -3.0, -4.0]))
        close(moved, [[expected]])
        close(theta, [[0]], what="theta untouched,")
    close(form.climb(theta + 7, 1.0, -candidates, np.array([0.0, 1.0, 2.0])), [[-3]])
    close(form.climb(theta + 7, 3.0, -candidates, np.array([0.0, 1.0, 2.0])), [[7]])


@equation("next_sigma")
def test_adaptive_noise(form):
    for sigma, improved, low, high, expected in [
        (0.5, True, 0.1, 2.0, 0.25),
        (0.5, False, 0.1, 2.0, 1.0),
        (0.15, True, 0.1, 2.0, 0.1),
        (0.15, True, 0.12, 2.0, 0.12),
        (1.5, False, 0.1, 2.0, 2.0),
        (1.5, False, 0.1, 2.5, 2.5),
    ]:
        config = form.Config(min_noise=low, max_noise=high)
        close(form.next_sigma(sigma, improved, config), expected)


@equation("next_sigma", only="full")
def test_noise_schedules(form):
    for schedule, sigma, improved, decay, expected in [
        ("fixed", 0.5, True, 0.9, 0.5),
        ("fixed", 0.4, False, 0.9, 0.4),
        ("annealed", 0.5, True, 0.9, 0.45),
        ("annealed", 0.5, False, 0.8, 0.4),
        ("annealed", 0.1, False, 0.9, 0.09),
    ]:
        config = form.Config(schedule=schedule, decay=decay, min_noise=0.1)
        close(form.next_sigma(sigma, improved, config), expected)


@pytest.mark.parametrize("schedule", ["fixed", "annealed", "adaptive"])
def test_reaches_a_negative_optimum_and_never_worsens(schedule):
    config = hill.Config("Lopsided-v0", steps=3000, schedule=schedule, noise=0.1, max_noise=0.1)
    rows, states = zip(*hill.train(config))
    scores = [row["eval_return"] for row in rows]
    holds(scores == sorted(scores), "scores that never fall", scores)
    close(states[-1]["theta"], [[0.6], [-0.5]], 0.03)


def test_neighbours_and_the_incumbent_are_counted():
    row, _ = next(hill.train(hill.Config("Counter-v0", neighbours=6)))
    assert (row["episodes"], row["steps"]) == (7, 21)


def test_one_lucky_episode_does_not_block_progress():
    def lucky():
        bonus = iter([1e6])
        return gym.wrappers.TransformReward(gym.make("Lopsided-v0"), lambda r: r + next(bonus, 0))

    gym.register("Lucky-v0", lucky)
    *_, (_, state) = hill.train(hill.Config("Lucky-v0", steps=2000, max_noise=0.2))
    close(state["theta"], [[0.6], [-0.5]], 0.1)


def test_gamma_ranks_but_the_log_is_undiscounted():
    row, _ = next(hill.train(hill.Config("Counter-v0", gamma=0.5)))
    assert row["train_return"] == row["eval_return"] == 3


def test_solves_cartpole():
    assert score(hill, "CartPole-v1", goal=500, eval_episodes=30) >= 475
