import sys
from dataclasses import replace
from itertools import islice, product

import gymnasium as gym
import numpy as np
import pytest
import swarm_consensus as swarm
from helpers import close, iterate, read_log, spy
from hypothesis import given
from hypothesis import strategies as st

STATES, MODEL, DESIRED = swarm.local_states(2), swarm.local_model(2), swarm.desired_states(2)


def fitness(policy):
    return swarm.pagerank_fitness(swarm.pagerank(MODEL, policy, 0.8), DESIRED)


def test_the_local_model_by_hand():
    def row(view, action):
        states = swarm.local_states(len(view) - 1)
        chances = swarm.local_model(len(view) - 1)[states[view], action]
        return {after: pytest.approx(chances[s]) for after, s in states.items() if chances[s]}

    assert row((0, 1, 2), 1) == {(1, 1, 2): 1 / 4, (0, 0, 3): 1 / 4, (0, 2, 1): 1 / 2}
    assert row((2, 0, 0, 2), 0) == {(2, 1, 0, 1): 1 / 2, (2, 0, 1, 1): 1 / 2}  # it keeps still
    close(swarm.local_model(3).sum(2), np.ones((102, 3)))


@given(st.integers(0, 10**6), st.floats(0, 0.99))
def test_pagerank_is_the_google_matrixs_eigenvector(seed, damping):
    policy = np.random.default_rng(seed).dirichlet([1, 1], len(STATES))
    chain = policy[:, :1] * MODEL[:, 0] + policy[:, 1:] * MODEL[:, 1]
    values, vectors = np.linalg.eig((damping * chain + (1 - damping) / len(STATES)).T)
    vector = vectors[:, values.real.argmax()].real
    close(swarm.pagerank(MODEL, policy, damping), vector / vector.sum())


def test_dynamic_programming_maximises_the_pagerank_fitness():
    best = swarm.greedy(q := swarm.value_iteration(MODEL, DESIRED, 0.8))
    close(fitness(best), (1 - 0.8) * q.max(1).mean() / DESIRED.mean())
    for s, action in np.ndindex(best.shape):
        other = best.copy()
        other[s] = np.eye(2)[action]
        assert fitness(other) <= fitness(best) + 1e-9
    close(best[[STATES[0, 1, 3], STATES[0, 2, 2]]], [[0, 1], [0.5, 0.5]])


def test_evolution_reaches_that_maximum():
    ((row, policy),) = iterate(swarm, "Consensus-v0", 1, generations=100, batch_steps=1)
    best = swarm.greedy(swarm.value_iteration(MODEL, DESIRED, 0.8))
    close(row["fitness"], fitness(policy.theta))
    close(row["fitness"], fitness(best), 2e-3)


def test_the_learned_model_starts_uniform_and_follows_the_counts():
    counts = np.zeros((4, 1, 4))
    counts[0, 0, 1] = 3
    close(swarm.learned_model(counts)[:2, 0] * 16, [[1, 13, 1, 1], [4, 4, 4, 4]])


def test_q_learning_by_hand():
    q, transitions = np.array([[0.0, 0], [2, 4]]), np.array([[0, 1, 1], [1, 0, 0]])
    close(
        swarm.q_learning(q, transitions, np.array([True, False]), 0.5, 0.5), [[0, 1.5], [1.375, 4]]
    )


def test_the_table_and_the_network_approach_the_models_q():
    exact, rng = swarm.value_iteration(MODEL, DESIRED, 0.8), np.random.default_rng(0)
    transitions = swarm.remember(MODEL, 200_000, rng)
    close(swarm.q_learning(0 * exact, transitions, DESIRED, 0.8, 0.01), exact, 0.08)
    q, weights, config = 0 * exact, np.zeros(0), swarm.Config(step_size=0.05)
    for batch in np.split(transitions, 20):
        q, weights = swarm.deep_q(q, weights, batch, config)
    close(q, exact, 0.2)


def test_the_dice_draw_from_the_mixed_policy():
    config, table = swarm.Config(opinions=3, randomness=0.3), np.tile([0.0, 0.25, 0.75], (102, 1))
    policy = replace(swarm.make_policy(swarm.make_env(config), config), theta=table)
    actions = [policy(np.array([0, 1, 1, 0, dice])) for dice in np.arange(0.0005, 1, 0.001)]
    close(np.bincount(actions) / 1000, [0.1, 0.275, 0.625])


@pytest.mark.parametrize(("seed", "agents", "opinions"), [*product([0, 1], [2, 7, 20], [2, 3])])
def test_the_graph_is_connected_and_views_stay_true(seed, agents, opinions):
    env = swarm.Consensus(agents, opinions)
    obs, _ = env.reset(seed=seed)
    assert np.linalg.matrix_power(env.links + np.eye(agents), agents).all()
    assert (env.links == env.links.T).all() and env.links.sum(1).max() <= 4
    for action in np.random.default_rng(seed).integers(opinions, size=30):
        assert obs[1 + int(obs[0])] < obs[1:-1].sum()  # whoever acts disagrees with a neighbour
        obs, reward, agreed, *_ = env.step(action)
        held = env.views[:, 0]
        close(env.views[:, 1:], [np.bincount(held[row], minlength=opinions) for row in env.links])
        assert reward == -1 and agreed == (len(set(held)) == 1)
        if agreed:
            break


def test_agents_see_only_transitions_that_the_model_allows():
    env = swarm.Consensus()
    policy = swarm.make_policy(env, swarm.Config())
    returns, steps, seen = swarm.experience(env, policy, 1000, np.random.default_rng(0))
    moved = seen[seen[:, 0] != seen[:, 2]]
    assert MODEL[*moved.T].all() and len(moved) > steps == -sum(returns) >= 1000


def test_dqn_without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match="torch"):
        iterate(swarm, "Consensus-v0", 1, method="dqn", batch_steps=1)
    assert iterate(swarm, "Consensus-v0", 1, method="dyna", batch_steps=1)


@pytest.mark.parametrize("method", ["random", "dp", "learned", "q", "dyna", "dqn"])
def test_what_each_method_learns_from(method, monkeypatch):
    plays, replays = (spy(monkeypatch, swarm, name) for name in ["experience", "remember"])
    settings = dict(method=method, batch_steps=50, gamma=0.7, step_size=0.1, planning=2)
    (_, first), (_, policy) = iterate(swarm, "Consensus-v0", 2, **settings)
    seen, replayed, counts = plays[1].result[2], replays[1].result, first.counts.copy()
    for s, a, after in seen:
        counts[s, a, after] += 1
    close([policy.counts, replays[1].counts], [counts, counts])
    assert len(replayed) == 2 * len(seen) and plays[1].policy is first
    expected = {
        "random": lambda: 0 * first.q,
        "dp": lambda: swarm.value_iteration(MODEL, DESIRED, 0.7),
        "learned": lambda: swarm.value_iteration(swarm.learned_model(counts), DESIRED, 0.7),
        "q": lambda: swarm.q_learning(first.q, seen, DESIRED, 0.7, 0.1),
        "dyna": lambda: swarm.q_learning(first.q, np.vstack([seen, replayed]), DESIRED, 0.7, 0.1),
        "dqn": lambda: swarm.deep_q(first.q, first.weights, replayed, swarm.Config(**settings))[0],
    }[method]()
    close(policy.q, expected)
    close(policy.theta, swarm.greedy(expected))


def test_learning_halves_the_random_policys_steps():
    env, config = swarm.Consensus(), swarm.Config(method="dyna", steps=4000)
    *_, (_, learned) = swarm.train(env, config)
    before, after = (
        swarm.evaluate(env, policy, list(range(40)))["eval_return"].mean()
        for policy in [swarm.make_policy(env, config), learned]
    )
    assert after > before / 2


@pytest.mark.parametrize("method", ["ga", "dqn"])
def test_a_resumed_run_is_the_unbroken_one(method):
    settings = dict(method=method, batch_steps=20, generations=1)
    (_, first), *_, (row, last) = iterate(swarm, "Consensus-v0", 3, **settings)
    config = swarm.Config("Consensus-v0", **settings)
    _, (again, resumed) = islice(
        swarm.train(swarm.make_env(config), config, state=first.state()), 2
    )
    np.testing.assert_equal((again, resumed.state()), (row, last.state()))


def test_a_finished_run_logs_its_error_and_draws_the_sweep(monkeypatch):
    evaluations = spy(monkeypatch, swarm, "evaluate")
    folder = swarm.run(swarm.Config(agents=4, steps=1, batch_steps=1, eval_episodes=2))
    first, second = evaluations[0].result["eval_return"]
    close(float(read_log(folder)[0]["eval_error"]), abs(first - second) / 2)
    assert [x.policy.randomness for x in evaluations[-7:]] == [0, 0.05, 0.15, 0.3, 0.5, 0.75, 1]
    assert (folder / "randomness.png").exists()


def test_the_size_of_the_tasks_rewards_does_not_reach_the_network():
    config = swarm.Config(method="dqn", batch_steps=20)
    costly = gym.wrappers.TransformReward(swarm.Consensus(), lambda reward: 10 * reward - 10)
    row, policy = next(swarm.train(swarm.Consensus(), config))
    costly_row, twin = next(swarm.train(costly, config))
    close(costly_row["train_return"], 20 * row["train_return"])
    np.testing.assert_equal(twin.state(), policy.state())
