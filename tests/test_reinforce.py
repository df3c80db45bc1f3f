from itertools import product

import numpy as np
import pytest
import torch
from helpers import close, equation, final_state, score
from torch.distributions import Categorical, Normal

import reinforce


def check_log_prob(script):
    torch.manual_seed(0)
    outputs, log_std = torch.randn(3, 2, requires_grad=True), torch.randn(2, requires_grad=True)
    actions, choices = torch.randn(3, 2), torch.tensor([1, 0, 1])
    got = script.log_prob(outputs, log_std, actions)
    expected = Normal(outputs, log_std.exp()).log_prob(actions).sum(1)
    close(got, expected, 1e-5)
    for x in (outputs, log_std):
        gradients = [torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in (got, expected)]
        close(*gradients, 1e-4, "gradient")
    for logits in (outputs, 500 * outputs):
        got = script.log_prob(logits, None, torch.eye(2)[choices])
        close(got, Categorical(logits=logits).log_prob(choices), 1e-4)


@equation("log_prob")
def test_log_prob_matches_torch():
    check_log_prob(reinforce)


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


@equation("reward_to_go")
def test_reward_to_go():
    close(reinforce.reward_to_go(np.ones(3), 0.99), [2.9701, 1.99, 1])
    close(reinforce.reward_to_go(np.array([1, 2, 3]), 0.5), [2.75, 3.5, 3])
    close(reinforce.reward_to_go(np.ones(10_000), 0.9)[[0, 9000, -1]], [10, 10, 1])


@equation("reinforce_loss")
def test_loss_by_hand():
    log_probs = torch.tensor([-1.0, -2.0, -3.0], requires_grad=True)
    baselines = torch.tensor([1.0, 1.0, 2.0], requires_grad=True)
    reinforce.reinforce_loss(log_probs, torch.tensor([5.0, 3.0, 1.0]), baselines, 2).backward()
    close(log_probs.grad, [-2, -1, 0.5], what="gradient in the log-probabilities")
    leaked = torch.zeros(3) if baselines.grad is None else baselines.grad
    close(leaked, [0, 0, 0], what="gradient in the baselines")


@equation("reinforce_loss")
def test_expected_estimate_is_the_exact_gradient():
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
            log_probs = reinforce.log_prob(logits[states], None, torch.eye(2)[actions])
            returns = reinforce.reward_to_go(rewards[states, actions].numpy(), 1.0)
            loss = reinforce.reinforce_loss(
                log_probs, reinforce.tensor(returns), baseline[states], 1
            )
            expectation -= chance.detach() * torch.autograd.grad(loss, logits)[0]
        close(expectation, exact, 1e-5, "expected gradient")


@equation("baseline_features")
def test_features_by_hand():
    expected = [[1, -10, 1, 100, 0, 0, 0, 1], [10, 3, 100, 9, 1e-2, 1e-4, 1e-6, 1]]
    close(reinforce.baseline_features(np.array([[1.0, -20.0], [30.0, 3.0]])), expected, 1e-9)


@equation("fit_baseline")
def test_baseline_is_least_squares():
    features = np.array([[0.0, 1.0], [1.0, 1.0], [2.0, 1.0]])
    close(reinforce.fit_baseline(features, np.array([0.0, 3.0, 0.0])), [0, 1], 1e-3)
    repeated = np.ones((3, 2))
    fit = repeated @ reinforce.fit_baseline(repeated, np.array([1.0, 2.0, 6.0]))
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
