import math
from dataclasses import replace
from itertools import islice

import me_es
import numpy as np
import pytest
import toy_envs
from helpers import close, iterate, spy
from hypothesis import given
from hypothesis import strategies as st

EMPTY = me_es.Archive(np.zeros((0, 1)), np.zeros((0, 2)), np.zeros(0))


def test_cells_do_not_straddle_zero():
    close(me_es.cell_of(np.array([-0.6, -0.1, 0.1, 0.5]), 0.5), [-2, -1, 0, 1])


@given(st.integers(0, 10**6))
def test_the_archive_holds_the_first_best_of_each_cell(seed):
    rng, archive, expected = np.random.default_rng(seed), EMPTY, {}
    for i, (behaviour, score) in enumerate(zip(rng.normal(size=(40, 2)), rng.integers(5, size=40))):
        archive = me_es.offer(archive, np.array([i]), behaviour, score, 1.0)
        cell = tuple(map(math.floor, behaviour))
        if score > expected.get(cell, [0, -1])[1]:
            expected[cell] = [i, score, *behaviour]
    got = np.column_stack([archive.elites, archive.returns, archive.behaviours])
    assert sorted(got.tolist()) == sorted(expected.values())


def test_novelty_by_hand():
    archived, behaviours = np.array([[0.0, 0], [3, 4], [0, 13]]), np.array([[0.0, 0], [0, 4]])
    close(me_es.novelty(behaviours, archived, 2), [2.5, 3.5])
    close(me_es.novelty(behaviours, archived, 10), [6, 16 / 3])


def test_picking_the_best_or_in_proportion_to_novelty():
    behaviours, rng = np.array([[0.0], [1], [3], [6], [10], [15], [21]]), np.random.default_rng(0)
    archive = me_es.Archive(np.zeros((7, 1)), behaviours, np.array([5, 9, 1, 8, 0, 0, 0]))
    for explore, weights in [(False, [0, 1, 1, 2, 0, 0, 0]), (True, [0, 0, 2, 3, 4, 5, 6])]:
        picks = [me_es.pick(archive, explore, 1, rng) for _ in range(3000)]
        close(np.bincount(picks, minlength=7) / 3000, np.divide(weights, sum(weights)), 0.025)


@pytest.mark.parametrize(("method", "episodes"), [("es", 4 * (6 + 2)), ("plain", 4 * 2)])
def test_every_episode_is_counted_and_the_archive_only_improves(method, episodes):
    run = iterate(me_es, "Wall-v0", 3, method=method, offers=4, pairs=3, repeats=2)
    rows = [row for row, _ in run]
    assert rows[1]["episodes"] - rows[0]["episodes"] == episodes
    assert all(row["steps"] == 50 * row["episodes"] for row in rows)
    assert (np.diff([[row["cells"], row["top_return"]] for row in rows], axis=0) >= 0).all()
    if method == "es":
        assert [row["aim"] for row in rows[:3]] == ["return", "novelty", "return"]


def test_the_behaviour_is_the_very_last_observation():
    ((_, policy),) = iterate(me_es, "Counter-v0", 1, descriptor=[0], offers=1)
    close(policy.behaviours, [[3]])


@pytest.mark.parametrize("descriptor", [(), (2,), (-1,)])
def test_a_bad_descriptor_is_named(descriptor):
    with pytest.raises(ValueError, match="descriptor"):
        iterate(me_es, "Cup-v0", 1, descriptor=descriptor)


def test_es_climbs_the_return_and_then_novelty(monkeypatch):
    names = ["rollout", "pick", "novelty", "centred_ranks", "es_gradient", "adam_step", "offer"]
    plays, picks, novel, ranks, gradients, steps, offers = (
        spy(monkeypatch, me_es, name) for name in names
    )
    settings = dict(offers=1, pairs=2, repeats=1, noise=0.3, neighbours=4, descriptor=(1,))
    _, (_, policy) = iterate(me_es, "Wall-v0", 2, **settings)
    close(ranks[0].returns.ravel(), [x.result[1].sum() for x in plays[1:5]])
    close(novel[-1].behaviours, [x.result[0][1:] for x in plays[6:10]])
    close(ranks[1].returns.ravel(), novel[-1].result)
    assert [x.explore for x in picks] == [False, True] and novel[-1].neighbours == 4
    for i, tried in enumerate([plays[1:5], plays[6:10]]):
        start = picks[i].archive.elites[picks[i].result]
        close([x.policy.theta for x in tried[0::2]], start + 0.3 * gradients[i].epsilons)
        close([x.policy.theta for x in tried[1::2]], start - 0.3 * gradients[i].epsilons)
        assert tried[0].seed == tried[1].seed != tried[2].seed
        close(gradients[i].utilities, ranks[i].result)
        close(steps[i].d, -gradients[i].result)
        close(offers[i + 1].theta, start + steps[i].result[0])
    close(policy.theta, policy.elites[policy.returns.argmax()], 0)


def test_a_resumed_run_is_the_unbroken_one():
    settings = dict(descriptor=(0,), offers=2, pairs=2)
    (_, first), *_, (row, last) = iterate(me_es, "Follow-v0", 3, **settings)
    config = me_es.Config("Follow-v0", **settings)
    _, (again, resumed) = islice(
        me_es.train(me_es.make_env(config), config, state=first.state()), 2
    )
    np.testing.assert_equal((again, resumed.state()), (row, last.state()))


@pytest.mark.parametrize(("env", "descriptor"), [("Cup-v0", (0, 1)), ("Follow-v0", (0,))])
def test_a_run_draws_every_cell(env, descriptor, monkeypatch, no_pictures):
    figures = spy(monkeypatch, me_es.Figure, "savefig")
    tiles = spy(monkeypatch, me_es.Figure, "colorbar")
    settings = dict(steps=1, method="plain", repeats=1, eval_episodes=1)
    folder = me_es.run(me_es.Config(env, descriptor=descriptor, **settings))
    returns = np.load(folder / "checkpoint.npz")["returns"]
    close(tiles[0].mappable.get_array(), np.sort(returns))
    assert len(figures) == 2 and len(returns) > 1


def test_a_last_observation_that_is_nan_is_no_behaviour():
    env = toy_envs.Toy(obs=lambda: np.float32([np.nan if env.t else 0]))
    with pytest.raises(ValueError, match="environment returned NaN"):
        next(me_es.train(env, me_es.Config(descriptor=(0,))))


@pytest.mark.parametrize("other_is_better", [True, False])
def test_a_lucky_top_elite_loses_to_a_better_one(other_is_better, monkeypatch, no_pictures):
    def train(env, config):
        policy = me_es.make_policy(env, config)
        thetas = np.zeros((2, policy.theta.size))
        thetas[:, -1] = 0.5, 1 if other_is_better else -1  # the last bias is the action
        policy = replace(policy, theta=thetas[0], elites=thetas, returns=np.array([9.0, 8]))
        yield {"steps": 1, "episodes": 1, "train_return": 0}, policy

    monkeypatch.setattr(me_es, "train", train)
    monkeypatch.delattr(me_es, "draw_pictures")
    config = me_es.Config(
        "own_tasks:Fading-v0", steps=1, env_kwargs='{"episodes": 1e6}', descriptor=(0,)
    )
    close(me_es.load_policy(me_es.run(config))(np.ones(1)), [1 if other_is_better else 0.5])
