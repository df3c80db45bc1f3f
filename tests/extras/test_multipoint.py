import threading
from itertools import islice

import gymnasium as gym
import multipoint
import numpy as np
import pytest
import toy_envs
from helpers import close, iterate, read_log, spy
from hypothesis import given
from hypothesis import strategies as st


def test_ties_share_a_rank_so_the_other_measure_decides():
    for best, values in [(1, [9, 3, 1, 2.0]), (2, [9, 1, 3, 2.0]), (3, [9, 1, 2, 3.0])]:
        values, tied = np.array(values), np.array([9, 0, 0, 0.0])
        assert multipoint.choose_anchors(values, tied[:, None], 2) == [0, best]
        assert multipoint.choose_anchors(tied, 9 + (values[:, None] % 9), 2) == [0, best]


def test_a_fit_clone_loses_to_a_nearly_as_fit_stranger():
    fitness, places = np.array([-1, -2, -3, -9, -4.0]), np.array([[0], [0], [5], [4], [1.0]])
    assert multipoint.choose_anchors(fitness, places, 2) == [0, 2]
    assert multipoint.choose_anchors(fitness, places, 1) == [0]


@given(st.integers(0, 10**6), st.integers(1, 9))
def test_anchors_match_a_search_by_sorting(seed, count):
    rng = np.random.default_rng(seed)
    fitness, behaviours = rng.normal(size=7), rng.normal(size=(7, 3))
    chosen = multipoint.choose_anchors(fitness, behaviours, count)
    assert chosen[0] == fitness.argmax() and len(set(chosen)) == len(chosen) == min(count, 7)
    for k in range(1, len(chosen)):
        rest = sorted(set(range(7)) - set(chosen[:k]), key=lambda i: fitness[i])
        gaps = {i: min(sum((behaviours[i] - behaviours[chosen[:k]]).T ** 2)) for i in rest}
        totals = {i: rest.index(i) + sorted(rest, key=gaps.get).index(i) for i in rest}
        assert totals[chosen[k]] == max(totals.values())


@pytest.mark.parametrize(
    ("fitness", "chances"),
    [([-10, -4, -7], [2 / 15, 8 / 15, 5 / 15]), ([0, 0], [0.5, 0.5]), ([-3], [1])],
)
def test_roulette_by_hand(fitness, chances):
    close(multipoint.roulette(np.array(fitness, float)), chances)


def test_children_are_probes_and_blends_at_their_rates():
    thetas, rng = np.repeat([0.0, 100.0], 200).reshape(2, 10, 20), np.random.default_rng(0)
    config = multipoint.Config(noise=2, blend_share=0.3)
    children = np.array(
        [multipoint.breed(thetas, np.array([-5, -1]), config, rng) for _ in range(2000)]
    )
    blend = np.isin(children, [0, 100]).all((1, 2))
    close(blend.mean(), 0.3, 0.03)
    close(children[blend].std((1, 2)).mean(), 50, 1)
    close(children[~blend].std((1, 2)).mean(), 2, 0.05)
    close((children[~blend] > 50).mean(), 0.75, 0.03)


@pytest.mark.parametrize("anchors", [1, 3])
def test_the_anchors_play_again_untouched_and_all_share_a_start(anchors, monkeypatch):
    plays, picks = (spy(monkeypatch, multipoint, name) for name in ["rollout", "choose_anchors"])
    iterate(multipoint, "Follow-v0", 2, population=6, anchors=anchors)
    thetas = np.array([x.policy.theta for x in plays])
    assert len(plays) == 12 and len({x.seed for x in plays[:6]}) == 1
    close(picks[0].fitness, [x.result.fitness for x in plays[:6]])
    close(thetas[-anchors:], thetas[picks[0].result], 0)
    assert len(picks[1].fitness) == 6  # an anchor's old score is forgotten


def test_a_late_actor_is_kept_and_can_still_win(monkeypatch):
    def rollout(env, policy, seed, keys):
        if late := first.acquire(blocking=False):
            slow.append(policy.theta)
            assert gate.wait(60)
        return multipoint.Episode(policy.theta, np.ones((1, 1)), {}, 100.0 if late else 0.0, 1)

    first, gate, slow = threading.Lock(), threading.Event(), []
    monkeypatch.setattr(multipoint, "rollout", rollout)
    config = multipoint.Config(population=4, anchors=2, join_share=0.5, steps=100_000)
    run = multipoint.train(toy_envs.Follow(), config, toy_envs.Follow())
    early, policies = zip(*islice(run, 3))
    gate.set()
    assert [*early] == [{"steps": n, "episodes": n, "train_return": 0} for n in (2, 4, 6)]
    assert len(policies[-1].population) == 4  # a checkpoint has the late actor too
    assert any((theta == slow[0]).all() for theta in policies[-1].population)
    policy = next(policy for row, policy in run if row["train_return"] > 0)
    close(policy.theta, slow[0], 0)


def test_a_champion_is_the_best_ever_by_its_own_sum_and_logs_its_true_return(monkeypatch):
    class Informing(toy_envs.Follow):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"up": action[0], "down": -action[0]}

    plays = spy(monkeypatch, multipoint, "rollout")
    config = multipoint.Config(population=4, steps=200, champions=("up", "down"))
    *_, (row, _) = multipoint.train(Informing(), config)
    ups = [sum(x.policy(obs)[0] for obs in x.result.observations) for x in plays]
    assert row["up_champion_return"] == plays[np.argmax(ups)].result.fitness
    assert row["down_champion_return"] == plays[np.argmin(ups)].result.fitness
    with pytest.raises(ValueError, match="has no up"):
        next(multipoint.train(toy_envs.Follow(), config))


def test_a_behaviour_is_the_actions_that_would_be_played():
    states, rng = np.linspace(-1, 1, 9)[:, None], np.random.default_rng(0)
    for env in [toy_envs.Follow(), toy_envs.Offset()]:
        policy = multipoint.make_policy(env, multipoint.Config())
        policy.theta = rng.normal(size=policy.theta.shape)
        played = [gym.spaces.flatten(env.action_space, policy(obs)) for obs in states]
        close(multipoint.behaviour(env.action_space, policy.theta, states), np.ravel(played))


def test_a_resumed_run_is_the_unbroken_one():
    settings = dict(population=4)
    (_, first), *_, (row, last) = iterate(multipoint, "Follow-v0", 3, **settings)
    config = multipoint.Config("Follow-v0", **settings)
    _, (again, resumed) = islice(
        multipoint.train(multipoint.make_env(config), config, state=first.state()), 2
    )
    np.testing.assert_equal((again, resumed.state()), (row, last.state()))


def test_it_learns():
    env, config = toy_envs.Follow(length=20), multipoint.Config(steps=5000, noise=0.1, hidden=4)
    *_, (_, policy) = multipoint.train(env, config)
    close([policy(np.array([x]))[0] for x in (-0.8, 0, 0.8)], [-0.4, 0, 0.4], 0.1)


def test_a_champions_sum_that_is_nan_blames_the_environment():
    class Informing(toy_envs.Follow):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"up": np.nan}

    with pytest.raises(ValueError, match="environment returned NaN"):
        next(multipoint.train(Informing(), multipoint.Config(champions=("up",))))


def test_a_run_has_an_environment_for_each_worker_and_they_change_no_result(
    monkeypatch, no_pictures
):
    calls = spy(monkeypatch, multipoint, "train")
    configs = [multipoint.Config("Follow-v0", steps=200, workers=n) for n in [1, 3]]
    alone, together = (read_log(multipoint.run(config)) for config in configs)
    assert alone == together and len(set(calls[1].more_envs)) == 2
