from dataclasses import replace

import cem
import gymnasium as gym
import numpy as np
import pytest
import resume
import toy_envs
from helpers import close, iterate, read_log, spy
from marking.judging import checks_of
from runfolder.saved import open_run


@pytest.mark.parametrize("check", checks_of("cem"))
def test_equations(check):
    checks_of("cem")[check].run(cem)


def test_each_gaussian_is_fitted_to_the_best_of_the_last_ones_samples(monkeypatch):
    draws = spy(monkeypatch, cem, "perturb")
    results = iterate(cem, "Lopsided-v0", 4, population=7, elites=3, noise=0.3, extra_noise=0.05)
    theta, sigma = np.zeros((2, 1)), np.full((2, 1), 0.3)
    for draw, (row, policy) in zip(draws, results, strict=True):
        close([draw.theta, draw.sigma], [theta, sigma])
        misses = ((draw.result.clip(-1, 1) - [[0.6], [-0.5]]) ** 2).sum((1, 2))
        elite = draw.result[misses.argsort()[:3]]
        theta, sigma = elite.mean(0), np.hypot(elite.std(0), 0.05)
        close(policy.theta, theta)
        close([row["sigma"], row["spread"], draw.population], [sigma.mean(), misses.std(), 7], 1e-5)


def test_all_share_their_starts_and_a_tie_leaves_the_gaussian_alone():
    results = iterate(cem, "Coin-v0", 6, population=3, elites=1, repeats=2, noise=0.7)
    assert {row["train_return"] for row, _ in results} == {1, 50.5, 100}
    for row, policy in results:
        assert (row["spread"], row["sigma"], policy.theta.any()) == (0, 0.7, False)


@pytest.mark.parametrize(("extra_noise", "arrives"), [(0.0, False), (0.05, True)])
def test_extra_noise_prevents_an_early_collapse(extra_noise, arrives):
    *_, (_, policy) = iterate(cem, "Lopsided-v0", 40, noise=0.05, extra_noise=extra_noise)
    assert np.allclose(policy.theta.ravel(), [0.6, -0.5], atol=0.1) == arrives


def test_a_hidden_layer_is_a_tanh_network_whose_every_weight_is_searched():
    ((_, policy),) = iterate(cem, "Aim-v0", 1, hidden=3, noise=0.2)
    first, last = policy.theta[:9].reshape(3, 3), policy.theta[9:].reshape(4, 2)
    output = np.tanh([0.3, -0.8] @ first[:2] + first[2]) @ last[:3] + last[3]
    close(policy(np.array([0.3, -0.8])), [450, 1] + output * [450, 2])
    assert policy.theta.all() and policy.sigma.shape == policy.theta.shape


class Vee(toy_envs.Follow):
    """Answer a random observation with its size, which no matrix product can."""

    def reward(self, action):
        miss = float(action[0] - abs(self.x[0]))
        self.start()
        return -(miss**2)


@pytest.mark.parametrize(("hidden", "learns"), [(0, False), (4, True)])
def test_only_a_hidden_layer_learns_a_bend(hidden, learns):
    config = cem.Config(steps=16_000, hidden=hidden, extra_noise=0.05)
    *_, (_, policy) = cem.train(Vee(length=20), config)
    left, middle, right = (policy(np.array([x])).item() for x in (-0.9, 0, 0.9))
    assert (min(left, right) > middle + 0.3) == learns


def test_the_full_fit_is_numpys_covariance_plus_the_extra_noise():
    elite = np.random.default_rng(0).normal(size=(5, 2, 3))
    theta, covariance = cem.refit_full(elite, 0.5)
    close(covariance, np.cov(elite.reshape(5, 6).T, bias=True) + np.eye(6) / 4)
    close([theta, np.sqrt(covariance.diagonal()).reshape(2, 3)], cem.refit(elite, 0.5))


@pytest.mark.parametrize("rank", [4, 2])  # with no extra noise, a few elites span fewer directions
def test_full_draws_have_that_mean_and_covariance(rank):
    rng, theta = np.random.default_rng(0), np.array([[1.0, -2.0], [0.0, 3.0]])
    factor = rng.normal(0, 0.5, (4, rank))
    candidates = cem.perturb_full(theta, factor @ factor.T, 50_000, rng)
    close(candidates.mean(0), theta, 0.02)
    close(np.cov(candidates.reshape(-1, 4).T), factor @ factor.T, 0.02)


def test_each_full_gaussian_is_fitted_to_the_best_of_the_last_ones_samples(monkeypatch):
    draws = spy(monkeypatch, cem, "perturb_full")
    settings = dict(population=7, elites=3, noise=0.3, extra_noise=0.05)
    results = iterate(cem, "Lopsided-v0", 4, covariance="full", **settings)
    theta, covariance = np.zeros((2, 1)), 0.09 * np.eye(2)
    for draw, (row, policy) in zip(draws, results, strict=True):
        close(draw.theta, theta)
        close(draw.covariance, covariance)
        misses = ((draw.result.clip(-1, 1) - [[0.6], [-0.5]]) ** 2).sum((1, 2))
        elite = draw.result[misses.argsort()[:3]]
        theta, covariance = elite.mean(0), np.cov(elite[:, :, 0].T, bias=True) + 0.0025 * np.eye(2)
        close(policy.state()["covariance"], covariance)
        close([row["sigma"], draw.population], [np.sqrt(covariance.diagonal()).mean(), 7])


class Ridge(toy_envs.Toy):
    """The two actions must be nearly equal, and are best at 0.8."""

    action_space = gym.spaces.Box(-1, 1, (2,))

    def reward(self, action):
        return -float(1000 * (action[0] - action[1]) ** 2 + (action.mean() - 0.8) ** 2)


@pytest.mark.parametrize(("covariance", "arrives"), [("diagonal", False), ("full", True)])
def test_only_a_full_covariance_follows_a_slanted_ridge(covariance, arrives):
    settings = dict(steps=3000, population=200, elites=30, noise=0.5, extra_noise=0.001)
    *_, (_, policy) = cem.train(Ridge(), cem.Config(covariance=covariance, **settings))
    assert np.allclose(policy.theta, 0.8, atol=0.05) == arrives


def test_a_state_with_no_covariance_carries_on_with_either():
    config = cem.Config("Aim-v0", noise=0.3)
    env = cem.make_env(config)
    _, first = next(cem.train(env, config))
    assert list(first.state()) == ["hidden", "scale", "theta", "sigma", "steps", "episodes"]
    _, diagonal = next(cem.train(env, config, first.state()))
    _, full = next(cem.train(env, replace(config, covariance="full"), first.state()))
    close([full.theta, full.sigma], [diagonal.theta, diagonal.sigma])  # the same candidates
    assert "covariance" not in next(cem.train(env, config, full.state()))[1].state()


@pytest.mark.parametrize("hidden", [0, 2])
def test_a_resumed_full_run_is_the_unbroken_one(hidden, no_pictures):
    config = cem.Config("Aim-v0", steps=200, covariance="full", hidden=hidden, eval_every=1)
    run = open_run(cem.run(config))
    folders = (
        resume.resume(run, replace(run.config, steps=600)),
        cem.run(replace(config, steps=600)),
    )
    assert read_log(folders[0]) == read_log(folders[1])
    np.testing.assert_equal(*(dict(np.load(folder / "checkpoint.npz")) for folder in folders))


def test_the_lessons_covariance_by_hand():
    theta, covariance = cem.refit_full(np.array([[1.0, 3], [7, 5]]), 1)
    assert (theta.tolist(), covariance.tolist()) == ([4, 4], [[10, 3], [3, 2]])
