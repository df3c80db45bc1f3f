import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import close, iterate, spy
from marking.check_erl import network, weights
from marking.judging import checks_of
from torch import nn

import erl


@pytest.mark.parametrize("check", checks_of("erl"))
def test_equations(check):
    checks_of("erl")[check].run(erl)


def numbered(count):
    """Actors with three neurons, whose 7 weights are all 1, all 2, and so on."""
    return nn.ModuleList(network(np.full(7, i + 1.0), [1, 2, 1]) for i in range(count))


@pytest.mark.parametrize(("size", "count"), [(6, 2), (2, 1)])
def test_elites_survive_bit_for_bit_and_children_share_nothing(size, count):
    rng = np.random.default_rng(0)
    population, fitness = numbered(size), rng.normal(size=size)
    config = erl.Config(population=size, elites=count, mutation_prob=1.0, mutation_share=1.0)
    new, _ = erl.evolve(population, fitness, config, rng)
    best = np.argsort(fitness)[::-1][:count]
    assert [set(weights(actor)) for actor in new[:count]] == [{i + 1} for i in best]
    assert [set(weights(actor)) for actor in population] == [{i + 1} for i in range(size)]
    assert len(new) == size and not {*new[count:].parameters()} & {*population.parameters()}


def test_children_come_from_two_winners_and_mutate_at_the_set_rate(monkeypatch):
    torch.manual_seed(0)
    mutations, config = spy(monkeypatch, erl, "mutate"), erl.Config(mutation_prob=0.3)
    new, _ = erl.evolve(numbered(300), np.arange(300.0), config, np.random.default_rng(0))
    close(len(mutations) / 298, 0.3, 0.07, "share mutated")
    close(np.mean([x.share for x in mutations]), config.mutation_share / 2, 0.01)
    children = np.array([weights(child) for child in new[2:]])
    close(np.median(children, axis=1).mean() / 300, 0.75, 0.04, "parents' mean rank")
    assert np.ptp(children, axis=1).astype(bool).mean() > 0.6


@pytest.mark.parametrize(
    ("last", "parents", "fate"),
    [(9, [0, 1], "elite"), (0, [0, 2], "selected"), (0, [0, 1], "discarded")],
)
def test_the_fate_of_the_last_actor(last, parents, fate, monkeypatch):
    monkeypatch.setattr(erl, "tournament", lambda *_: np.array(parents))
    fitness, config = np.array([1, 2, last]), erl.Config(population=3)
    assert erl.evolve(numbered(3), fitness, config, np.random.default_rng(0))[1] == fate


def test_a_migrant_arrives_unmutated_at_each_sync_and_its_fate_is_logged_next():
    results = iterate(erl, "Follow-v0", 5, population=3, sync_every=2, warmup=1, hidden=8)
    arrivals = [(weights(x.population[-1]) == weights(x.actor)).all() for _, x in results]
    assert arrivals == [False, True, False, True, False]
    assert [isinstance(row["migrant"], str) for row, _ in results] == [False, *arrivals[:-1]]


def test_the_smallest_population():
    *_, (_, policy) = iterate(erl, "Follow-v0", steps=60, population=2, elites=1, warmup=1)
    assert len(policy.population) == 2
    with pytest.raises(ValueError, match="population"):
        erl.Config(population=1, elites=1)


def test_a_target_takes_a_discount_for_each_row():
    rewards, done, next_q, gamma = torch.tensor([[1, 1, 2], [0, 1, 0], [10, 10, -2], [0.9, 1, 0.5]])
    close(erl.td_target(rewards, done, next_q, gamma), [10, 1, 1])


def test_smoothing_by_hand(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda _: torch.tensor([[1.0, 9, -9, 2, -2]]))
    close(erl.smooth(torch.tensor([[0, 0, 0, 0.9, -0.9]])), [[0.2, 0.5, -0.5, 1, -1]])


@pytest.mark.parametrize("terminates", [True, False])
@pytest.mark.parametrize("n", [1, 2, 4, 9])
def test_n_step_returns_by_brute_force(n, terminates):
    env, replay = toy_envs.Ramp(length=6, terminates=terminates), erl.ReplayBuffer(6)
    rewards = erl.rollout(env, lambda obs: 0 * obs, 0, 0, replay, erl.Config(gamma=0.9, n_step=n))
    for t, stored in enumerate(np.column_stack(replay.arrays)):
        returned, discount, k = 0.0, 1.0, t
        while k < min(t + n, 6):
            returned, discount, k = returned + discount * (k + 1), discount * 0.9, k + 1
        close(stored, [t, 0, returned, k, terminates and k == 6, discount])
    assert rewards == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("exploration", "memory"), [("ou", 0.85), ("gaussian", 0)])
def test_exploration(exploration, memory):
    env, replay = toy_envs.Lopsided(length=4000), erl.ReplayBuffer(4000)
    erl.rollout(env, lambda _: torch.zeros(2), 0.1, 0, replay, erl.Config(exploration=exploration))
    actions = replay.arrays[1]
    close(np.corrcoef(actions[1:, 0], actions[:-1, 0])[0, 1], memory, 0.05)
    close(actions.std(0) * (1 - memory**2) ** 0.5, [0.1, 0.1], 0.01)
    close([*actions.mean(0), np.corrcoef(actions.T)[0, 1] / 3], [0, 0, 0], 0.04)


@pytest.mark.parametrize("learner", ["ddpg", "td3"], ids=["one_critic", "td3"])
@pytest.mark.parametrize(("terminates", "length", "value"), [(False, 5, 10), (True, 1, 1)])
def test_the_critic_bootstraps_through_time_outs(learner, terminates, length, value):
    options = dict(gamma=0.9, tau=0.5, warmup=1, steps=50, updates_per_step=5, hidden=8)
    options |= dict(mode="rl", learner=learner, critic_step_size=0.03, step_size=1e-5, minibatch=32)
    env = toy_envs.Toy(terminates=terminates, length=length)
    *_, (row, _) = erl.train(env, erl.Config(population=2, elites=1, **options))
    close(row["mean_q"], value, 0.3)


@pytest.mark.parametrize(("mode", "episodes"), [("erl", 11), ("ea", 10), ("rl", 1)])
def test_each_mode_counts_every_actor_and_gives_its_champion_or_learner(mode, episodes):
    ((row, policy),) = iterate(erl, "Lopsided-v0", 1, mode=mode, noise=0.0)
    assert row["steps"] == row["episodes"] == episodes
    halves = [row["champion_return"], row["learner_return"]]
    assert np.isnan(halves).tolist() == [mode == "rl", mode == "ea"]
    close(toy_envs.Lopsided().reward(policy(np.ones(1))), halves[mode == "rl"])


def walk(move, **options):
    """The return of one action held on the lesson's Slope, and the number of steps that it took."""
    env = gym.make("tools.drawings.slope:Slope-v0", **options)
    env.reset(seed=0)
    rewards, terminated = [], False
    while not terminated:
        obs, reward, terminated, truncated, _ = env.step(np.array([move], np.float32))
        assert obs in env.observation_space and not truncated
        rewards.append(reward)
    return sum(rewards), len(rewards)


@pytest.mark.parametrize(
    ("move", "options", "expected"),
    [
        (0, {}, (0, 100)),
        (0.5, {}, (-5, 100)),
        (-1, {}, (10, 100)),
        (-3, {}, (10, 100)),
        (1, {}, (92, 80)),
        (0.5, {"top": 20}, (98, 40)),
        (1, {"top": 100}, (90, 100)),
    ],
)
def test_slope_gives_the_lessons_returns(move, options, expected):
    close(walk(move, **options), expected)


@pytest.mark.parametrize("top", [0, 101])
def test_slope_refuses_a_top_that_is_not_on_it(top):
    with pytest.raises(ValueError, match="top"):
        walk(0, top=top)
