import pickle
from contextlib import contextmanager

import numpy as np
import pytest
from helpers import both_forms, close, equation, final_state, is_short, score
from hypothesis import given
from hypothesis import strategies as st

import openai_es as es
from minimal import openai_es as short


@equation("centred_ranks")
def test_ranks_by_hand(form):
    close(
        form.centred_ranks(np.array([[30.0, -1.0], [2.0, 7.0]])), [[1 / 2, -1 / 2], [-1 / 6, 1 / 6]]
    )
    close(
        form.centred_ranks(np.array([[1.0, 1.0], [2.0, 3.0]])), [[-1 / 3, -1 / 3], [1 / 6, 1 / 2]]
    )
    close(form.centred_ranks(np.full((2, 2), 5.0)), np.zeros((2, 2)))


@equation("centred_ranks")
@given(st.lists(st.tuples(st.integers(-5, 5), st.integers(-5, 5)), min_size=1, max_size=8))
def test_ranks_ignore_monotone_transforms(form, pairs):
    returns = np.array(pairs, float)
    counted = np.sign(returns[..., None] - returns.ravel()).sum(-1) / (2 * returns.size - 2)
    for transformed in [returns, np.exp(returns), returns**3 - 7]:
        close(form.centred_ranks(transformed), counted)


@equation("z_scores")
def test_z_scores(form):
    close(
        form.z_scores(np.array([[8.0, 0.0], [2.0, 10.0]])), np.array([[3, -5], [-3, 5]]) / 17**0.5
    )
    close(form.z_scores(np.full((2, 2), 5.0)), np.zeros((2, 2)))


def test_z_scores_of_a_tie_that_rounding_could_break():
    assert not es.z_scores(np.full((3, 2), 0.1)).any()


@equation("es_gradient")
def test_mirrored_differences_match_the_gradient_of_a_quadratic(form):
    theta, curvature = np.array([1.0, -2.0, 0.5]), np.array([1.0, 3.0, 2.0])
    for sigma, noises in [(0.1, 3**0.5 * np.eye(3)), (0.5, 6**0.5 * np.eye(6, 3, -1))]:
        # Their mean outer product is I, as a Gaussian's is.
        returns = [[-curvature @ (theta + s * sigma * e) ** 2 for s in (1, -1)] for e in noises]
        given = noises if is_short(form) else iter(noises)
        close(form.es_gradient(given, np.array(returns), sigma), -2 * curvature * theta)


@equation("descent_gradient")
def test_descent_raises_the_return_and_shrinks_theta(form):
    close(form.descent_gradient(np.array([1.0, 0.0]), np.array([2.0, -4.0]), 0.1), [-0.8, -0.4])
    close(form.descent_gradient(np.array([-3.0]), np.array([4.0]), 0.5), [5])


@equation("adam_step")
def test_adam_is_a_ratio_of_weighted_means(form):
    gradients, moments = np.array([[1.0, -3.0], [2.0, 0.5], [-1.0, 4.0]]), np.zeros((2, 2))
    for t in (1, 2, 3):
        step, moments = form.adam_step(gradients[t - 1], moments, t, t / 10)
        ages = np.arange(t)[::-1]
        mean = np.average(gradients[:t], 0, 0.9**ages)
        close(step, -t / 10 * mean / np.average(gradients[:t] ** 2, 0, 0.999**ages) ** 0.5)
    close(form.adam_step(np.zeros(2), np.zeros((2, 2)), 1, 0.1)[0], [0, 0])


@both_forms("openai_es")
def test_adam_with_l2_matches_torch(form):
    import torch

    rng = np.random.default_rng(0)
    theta, moments = rng.normal(size=5), np.zeros((2, 5))
    twin = torch.tensor(theta, requires_grad=True)
    optimizer = torch.optim.Adam([twin], lr=0.03, weight_decay=0.1)
    for t in range(1, 50):
        gradient = rng.normal(size=5)
        d = form.descent_gradient(gradient, theta, 0.1)
        step, moments = form.adam_step(d, moments, t, 0.03)
        theta, twin.grad = theta + step, torch.tensor(-gradient)
        optimizer.step()
        np.testing.assert_allclose(theta, twin.detach(), atol=1e-12)


@pytest.mark.parametrize("env", ["Toy-v0", "Coin-v0"])  # all returns tie; each pair ties
@pytest.mark.parametrize("shaping", ["ranks", "zscores"])
def test_a_tied_iteration_is_skipped(env, shaping):
    iterations = es.train(es.Config(env, shaping=shaping, pairs=3))
    (_, first), (row, second) = next(iterations), next(iterations)
    assert row["update_ratio"] == row["gradient_norm"] == second["updates"] == 0
    assert (first["theta"] == second["theta"]).all()


def test_both_networks_are_the_plain_one():
    rng = np.random.default_rng(0)
    layers = [rng.normal(size=shape) for shape in [(4, 5), (6, 5), (6, 2)]]
    obs, mean, std = rng.normal(size=3), rng.normal(size=3), rng.uniform(1, 2, 3)
    x = (obs - mean) / std
    for layer in layers:
        x = np.tanh(output := np.append(x, 1) @ layer)
    close(es.mlp_policy(np.concatenate(layers, None), [3, 5, 5, 2], mean, std)(obs), output)
    close(short.network(np.concatenate(layers, None), [3, 5, 5, 2], (obs - mean) / std), output)


def test_only_seeds_and_returns_travel(monkeypatch):
    sizes = []

    @contextmanager
    def measuring_pool(config):
        def play(state, tasks):
            results = [es.work(config, state, task) for task in tasks]
            sizes.extend(len(pickle.dumps(message)) for message in [*tasks, *results])
            return results

        yield play

    monkeypatch.setattr(es, "make_pool", measuring_pool)
    state = final_state(es, "Follow-v0", steps=1, hidden=256, pairs=3)
    assert max(sizes) < 500 < state["theta"].size
    assert state["obs_stats"][0, 0] == 2 * 3 * 5  # both signs


@pytest.mark.parametrize("options", [{"optimizer": "sgd"}, {"shaping": "zscores"}])
def test_variants_learn(options):
    assert score(es, "Lopsided-v0", steps=3000, workers=1, **options) > -0.01


def test_balances_the_inverted_pendulum():
    assert score(es, "InvertedPendulum-v4", episodes=5, goal=1000, pool="thread", workers=1) >= 950
