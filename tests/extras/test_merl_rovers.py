import math

import merl_rovers as merl
import numpy as np
import pytest
import torch
from helpers import close, final_state
from hypothesis import given
from hypothesis import strategies as st

SMALL = dict(hidden=8, population=3, repeats=2, eval_episodes=2)


def world(rovers, points, coupling):
    worlds = merl.Worlds([np.random.default_rng(0)], len(rovers), len(points), coupling)
    worlds.rovers, worlds.points = np.array([rovers], complex), np.array([points], complex)
    return worlds


@given(st.integers(0, 10**6))
def test_sensors_match_a_plain_loop(seed):
    worlds = merl.Worlds([np.random.default_rng([seed, i]) for i in range(2)], 5, 9, 1)
    worlds.waiting[:, 0] = False
    expected = np.zeros((2, 5, 2, 8))
    for w, k in np.ndindex(2, 5):
        for kind, things in enumerate([worlds.points[w, 1:], np.delete(worlds.rovers[w], k)]):
            for gap in things - worlds.rovers[w, k]:
                cell = w, k, kind, int(math.degrees(math.atan2(gap.imag, gap.real)) % 360 // 45)
                expected[cell] = max(expected[cell], math.exp(-abs(gap) / 10))
    close(worlds.obs(), expected.reshape(2, 5, 16))


def test_a_point_needs_enough_rovers_at_once_and_then_stays_observed():
    worlds = world([7.5 + 5j, 1.5 + 5j], [5 + 5j, 19 + 19j], coupling=2)
    for moves, share in [([0, 0], 0), ([1, 1], 0), ([-1, 0], 0.5), ([1, -1], 0.5)]:
        worlds.step(np.array([[[dx, 0] for dx in moves]]))
        assert worlds.team_reward() == share


def test_a_rover_is_paid_for_nearing_a_point_even_as_it_goes():
    worlds = world([5 + 9j, 20j], [5 + 5j, 18 + 20j], coupling=1)
    close(worlds.step(np.array([[[0, -7], [-1, 1]]])), [[1, 0]])  # the second is in a corner
    assert worlds.team_reward() == 0.5


def test_each_rover_acts_by_its_own_head():
    config = merl.Config(rovers=3, hidden=8)
    theta, sizes = merl.first_state(config)["population"][0], merl.team_sizes(config)
    obs = np.random.default_rng(0).random((3, 16))

    def act(theta, obs):
        return merl.make_policy(config, None, {"theta": theta})(obs.ravel()).reshape(3, 2)

    w1, w2, w3 = (x.reshape(-1, m) for x, m in zip(np.split(theta, [136, 208]), sizes[1:]))
    heads = np.maximum(np.maximum(obs @ w1[:-1] + w1[-1], 0) @ w2[:-1] + w2[-1], 0) @ w3[:-1]
    close(act(theta, obs), np.tanh([heads[k, 2 * k : 2 * k + 2] for k in range(3)]), 1e-5)
    assert len(np.unique(act(theta, obs[[0, 0, 0]]), axis=0)) == 3
    nudged = theta + np.isin(merl.neuron_ids(sizes), [18, 19])  # the second head
    close((act(nudged, obs) != act(theta, obs)).all(1), [False, True, False])


def test_leniency():
    rewards = np.array([[0, 0.25, 1], [0.5, 0.5, 0.5]])
    for reduction, first in {"mean": 1.25 / 3, "min": 0, "max": 1}.items():
        close(merl.team_fitness(rewards, reduction), [first, 0.5])


def test_many_worlds_at_once_play_as_the_gymnasium_task_does():
    config, seeds = merl.Config(coupling=1), np.arange(8).reshape(2, 4)
    thetas, env = merl.first_state(config)["population"][:2], merl.FlatEnv(config)
    rewards, (obs, _, _, next_obs) = merl.play(config, thetas, seeds)
    for theta, row, expected in zip(thetas, seeds, rewards):
        policy = merl.make_policy(config, env, {"theta": theta})
        close([merl.evaluate(env, policy, [seed]) for seed in row], expected)
    assert np.ptp(rewards) and (obs[8:] == next_obs[:-8]).all()


def test_only_the_baseline_sees_the_teams_reward():
    thetas, seeds = merl.first_state(merl.Config())["population"][:1], np.arange(6)[None]
    (team, local), (_, mixed) = (
        merl.play(merl.Config(coupling=1, mode=mode), thetas, seeds) for mode in ("merl", "matd3")
    )
    bonus = (mixed[2] - local[2]).reshape(50, 6, 4)
    assert team.any() and bonus.min() > -1e-9
    close(bonus.sum(0), 10 * team.T.repeat(4, axis=1))


@pytest.mark.parametrize("joint", [False, True])
def test_each_rover_draws_from_its_own_buffer(joint):
    buffers = merl.RoverBuffers(merl.Config(rovers=3, buffer_size=5))
    labels = 10 * np.arange(7.0)[:, None] + np.arange(3)  # ten times the step, plus the rover
    buffers.add([labels[..., None], labels[..., None], labels, labels[..., None]])
    obs, _, rewards, _ = buffers.sample(200, joint, np.random.default_rng(0))
    assert (obs[..., 0] == rewards).all() and (rewards % 10 == torch.arange(3)).all()
    assert {*(rewards // 10).ravel().tolist()} == {2, 3, 4, 5, 6}
    assert (rewards[:, 1] - rewards[:, 0] == 1).all() == joint


@pytest.mark.parametrize("mode", ["merl", "matd3"])
def test_a_rovers_value_moves_only_its_own_head(mode):
    config = merl.Config(mode=mode, hidden=8)
    learner, obs, played = merl.Learner(config, merl.first_state(config)), *torch.ones(2, 5, 4, 16)
    (gradient,) = torch.autograd.grad(
        learner.own_values(obs, played[..., :2])[:, 1].sum(), learner.actor
    )
    close(gradient[0, -8:] != 0, [False, False, True, True] + [False] * 4)  # the heads' biases


@pytest.mark.parametrize("mode", ["merl", "ea", "rl", "matd3"])
def test_modes_play_equal_steps_and_only_merl_migrates(mode):
    config = merl.Config(mode=mode, steps=1, updates_per_step=0.01, **SMALL)
    start, (row, state) = merl.first_state(config), next(merl.train(config))
    assert row["steps"] == 50 * row["episodes"] == (300 if mode == "ea" else 400)
    assert (state["population"][-1] == state["actor"]).all() == (mode == "merl")
    assert np.allclose(state["actor"], start["actor"]) == (mode == "ea")
    assert (state["population"] == start["population"]).all() == (mode in ("rl", "matd3"))


def test_too_few_rovers_are_refused():
    with pytest.raises(ValueError, match="--coupling"):
        merl.Config(rovers=2, coupling=3)


def test_a_team_learns_to_observe_the_points():
    state = final_state(merl, "Rovers-v0", coupling=1, steps=600_000, goal=0.95, eval_every=50_000)
    assert state["best_return"] >= 0.9


def test_each_transition_is_labelled_with_its_own_episodes_team_reward():
    config = merl.Config(coupling=1, points=9, actualize=True, **SMALL)
    seeds = np.arange(6).reshape(3, 2)
    rewards, transitions = merl.play(config, merl.first_state(config)["population"], seeds)
    assert np.ptp(rewards) > 0
    close(transitions[4].reshape(merl.LENGTH, 3, 2), [rewards] * merl.LENGTH)


def test_the_actualizer_learns_the_team_reward_and_the_team_climbs_it():
    config = merl.Config(mode="rl", actualize=True, hidden=8, gamma=0, critic_step_size=0.01)
    rng, buffers = np.random.default_rng(0), merl.RoverBuffers(config)
    obs, actions = np.ones((500, 4, 16)), rng.uniform(-1, 1, (500, 4, 2))
    buffers.add([obs, actions, -(actions**2).sum(2), obs, 10 * actions[..., 0]])
    learner = merl.Learner(config, merl.first_state(config))
    for _ in range(1000):
        learner.update(buffers, rng)
    foretold = learner.outcome(merl.tensor(obs), merl.tensor(actions))
    assert abs(foretold.detach().numpy() - 10 * actions[..., 0]).mean() < 0.5
    # -a² + 0.1 × 10a peaks at a half.
    close(learner.act(learner.actor, merl.tensor(obs[:1]))[0].mean(0), [0.5, 0], 0.25)
    resumed = merl.Learner(config, learner.arrays())
    close(resumed.actualizer, learner.actualizer)


def test_there_is_nothing_to_actualize_without_a_learner():
    with pytest.raises(ValueError, match="--actualize"):
        merl.Config(mode="ea", actualize=True)
