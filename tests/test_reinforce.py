from itertools import product

import numpy as np
import pytest
import torch
from gradient_checks import (
    check_log_prob,
    check_log_prob_of_large_logits,
    check_value_loss,
    gradient,
)
from helpers import both_forms, close, equation, final_state, is_short, score
from torch.distributions import Categorical, Normal

import reinforce


@equation("log_prob")
def test_log_prob_matches_torch(form):
    check_log_prob(form)


@equation("log_prob", extreme=True)
def test_log_prob_of_large_logits(form):
    check_log_prob_of_large_logits(form)


@equation("value_loss")
def test_value_loss_by_hand(form):
    check_value_loss(form)


def test_entropy_matches_torch():
    outputs, log_std = torch.tensor([[0.0, 2.0], [-1.0, 300.0]]), torch.tensor([0.3, -1.0])
    close(reinforce.entropy(outputs, None), Categorical(logits=outputs).entropy().mean())
    close(reinforce.entropy(outputs, log_std), Normal(0, log_std.exp()).entropy().sum())


def test_samples_follow_the_distribution():
    rng, output = np.random.default_rng(0), np.log([0.1, 0.3, 0.6])
    close(
        np.mean([reinforce.sample(output, None, rng) for _ in range(9999)], 0), np.exp(output), 0.02
    )
    draws = np.array([reinforce.sample(output, output, rng) for _ in range(9999)])
    close([draws.mean(0), draws.std(0)], [output, np.exp(output)], 0.02)


def to_go(form, rewards, gamma):
    return np.asarray(form.reward_to_go(rewards if is_short(form) else np.array(rewards), gamma))


@equation("reward_to_go")
def test_reward_to_go(form):
    close(to_go(form, [1.0, 1.0, 1.0], 0.99), [2.9701, 1.99, 1])
    close(to_go(form, [1, 2, 3], 0.5), [2.75, 3.5, 3])
    close(to_go(form, [-4.0], 1.0), [-4])


@equation("reward_to_go", extreme=True)
def test_reward_to_go_where_powers_of_gamma_underflow(form):
    """Short enough for the textbook's double sum, which is slow but right."""
    close(to_go(form, [1.0] * 400, 0.1)[[0, 350, -1]], [10 / 9, 10 / 9, 1])


@both_forms("reinforce")
def test_reward_to_go_of_a_long_episode(form):
    close(to_go(form, [1.0] * 10_000, 0.9)[[0, 9000, -1]], [10, 10, 1])


@equation("reinforce_loss")
def test_loss_by_hand(form):
    log_probs = torch.tensor([-1.0, -2.0, -3.0], requires_grad=True)
    baselines = torch.tensor([1.0, 1.0, 2.0], requires_grad=True)
    loss = form.reinforce_loss(log_probs, torch.tensor([5.0, 3.0, 1.0]), baselines, 2)
    close(np.shape(loss), (), what="one number, of shape")
    close(gradient(loss, log_probs), [-2, -1, 0.5], what="gradient in the log-probabilities")
    close(gradient(loss, baselines), [0, 0, 0], what="gradient in the baselines")


@equation("reinforce_loss")
def test_expected_estimate_is_the_exact_gradient(form):
    logits = torch.tensor([[0.2, -0.4], [1.0, 0.3]], requires_grad=True)
    moves = torch.tensor(
        [[[0.9, 0.1], [0.2, 0.8]], [[0.5, 0.5], [0.3, 0.7]]]
    )  # state, action, next
    rewards, policy, values = torch.tensor([[1.0, 0.0], [-2.0, 3.0]]), logits.softmax(1), 0
    for _ in range(3):  # dynamic programming, which knows nothing of log-probabilities
        values = (policy * (rewards + (moves * values).sum(2))).sum(1)
    exact = torch.autograd.grad(values[0], logits)[0]

    for baseline in [torch.zeros(2), torch.tensor([4.0, -1.0])]:
        expectation = torch.zeros(2, 2)
        for s1, s2, *actions in product([0, 1], repeat=5):
            states = [0, s1, s2]
            chance = (
                policy[states, actions].prod() * moves[states[:2], actions[:2], states[1:]].prod()
            )
            log_probs = Categorical(logits=logits[states]).log_prob(torch.tensor(actions))
            returns = rewards[states, actions].flip(0).cumsum(0).flip(0)
            loss = form.reinforce_loss(log_probs, returns, baseline[states], 1)
            expectation -= chance.detach() * gradient(loss, logits)
        close(expectation, exact, 1e-5, "expected gradient")


@equation("baseline_features")
def test_features_by_hand(form):
    expected = [[1, -10, 1, 100, 0, 0, 0, 1], [10, 3, 100, 9, 1e-2, 1e-4, 1e-6, 1]]
    close(form.baseline_features(np.array([[1.0, -20.0], [30.0, 3.0]])), expected, 1e-9)
    close(form.baseline_features(np.array([[-2.0]])), [[-2, 4, 0, 0, 0, 1]])


@equation("fit_baseline")
def test_baseline_is_least_squares(form):
    features = np.array([[0.0, 1.0], [1.0, 1.0], [2.0, 1.0]])
    close(form.fit_baseline(features, np.array([0.0, 3.0, 0.0])), [0, 1], 1e-3)
    repeated = np.ones((3, 2))
    fit = repeated @ form.fit_baseline(repeated, np.array([1.0, 2.0, 6.0]))
    close(fit, [3, 3, 3], 1e-3, "predictions")


@pytest.mark.parametrize("baseline", ["none", "linear", "learned"])
def test_the_better_episode_is_reinforced_even_alone(baseline):
    options = dict(steps=300, batch_episodes=1, baseline=baseline, env_kwargs={"best": 1})
    assert score(reinforce, "Offset-v0", step_size=0.003, **options) == 1


def test_a_baseline_is_fitted_after_it_is_used():
    none, linear = (
        final_state(reinforce, "CartPole-v1", steps=1, baseline=x) for x in ["none", "linear"]
    )
    assert (none["actor.4.weight"] == linear["actor.4.weight"]).all()
    assert linear["w"].any() and not none["w"].any()


def test_the_linear_baseline_stays_within_the_returns_it_was_fitted_to():
    config = reinforce.preset("CartPole-v1")
    _, state = next(reinforce.train(config))
    row, _ = next(reinforce.train(config, state | {"w": 1e6 * state["w"]}))
    assert row["explained_variance"] > -20


def test_temperature_divides_the_logits():
    state = final_state(reinforce, "CartPole-v1", steps=1)
    env, obs = reinforce.FlatEnv(reinforce.Config()), np.ones(4)
    cool, hot = (reinforce.make_policy(reinforce.Config(temperature=x), env, state) for x in (1, 4))
    close(hot(obs) * 4, cool(obs))
    close(cool(obs), reinforce.Agent(reinforce.Config(), env, state).actor(torch.ones(4)))


def test_solves_cartpole():
    assert score(reinforce, "CartPole-v1", goal=500) >= 475
