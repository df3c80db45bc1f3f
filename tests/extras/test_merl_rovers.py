import math
from copy import deepcopy

import merl_rovers as merl
import numpy as np
import pytest
import torch
from helpers import close, iterate, spy
from hypothesis import given
from hypothesis import strategies as st

SMALL = dict(hidden=8, population=3, repeats=2, eval_episodes=2)
NO_NOISE = np.zeros(merl.LENGTH)


def start(**settings):
    """A config, its environment, and a policy that has learned nothing."""
    torch.manual_seed(0)
    config = merl.Config(**SMALL | settings)
    env = merl.make_env(config)
    return config, env, merl.make_policy(env, config)


def weights(network):
    return torch.cat([x.detach().ravel() for x in network.parameters()])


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


def test_leniency():
    rewards = np.array([[0, 0.25, 1], [0.5, 0.5, 0.5]])
    for reduction, first in {"mean": 1.25 / 3, "min": 0, "max": 1}.items():
        close(merl.team_fitness(rewards, reduction), [first, 0.5])


@pytest.mark.parametrize("joint", [False, True])
def test_each_rover_draws_from_its_own_buffer(joint):
    buffers = merl.RoverBuffers(5)
    labels = 10 * np.arange(7.0)[:, None] + np.arange(3)  # ten times the step, plus the rover
    buffers.add([labels[:3, :, None], labels[:3]])
    buffers.add([labels[3:, :, None], labels[3:]])
    obs, rewards = buffers.sample(200, joint, np.random.default_rng(0))
    assert (obs[..., 0] == rewards).all() and (rewards % 10 == np.arange(3)).all()
    assert {*(rewards // 10).ravel().tolist()} == {2, 3, 4, 5, 6}
    assert (rewards[:, 1] - rewards[:, 0] == 1).all() == joint


def test_too_few_rovers_are_refused():
    with pytest.raises(ValueError, match="coupling"):
        merl.Config(rovers=2, coupling=3)


def test_there_is_nothing_to_actualize_without_a_learner():
    with pytest.raises(ValueError, match="actualize"):
        merl.Config(mode="ea", actualize=True)


def test_each_rover_acts_by_its_own_head():
    _, _, policy = start(rovers=3)
    obs = np.random.default_rng(0).random((3, 16))
    heads = policy.network.network(merl.tensor(obs)).detach().numpy()
    close(policy(obs), np.tanh([heads[k, 2 * k : 2 * k + 2] for k in range(3)]))
    close(policy(obs.ravel()), policy(obs), 0)
    assert len(np.unique(policy(obs[[0, 0, 0]]), axis=0)) == 3


def test_many_worlds_at_once_play_as_the_gymnasium_task_does():
    _, env, policy = start(coupling=1, points=9)
    seeds = np.random.default_rng([5]).integers(2**31, size=3)
    teams = list(policy.population[:2])
    rewards, (obs, _, _, next_obs, _) = merl.rollouts(env, teams, np.tile(seeds, (2, 1)), NO_NOISE)
    for policy.network, expected in zip(teams, rewards):
        close(merl.evaluate(env, policy, seeds.tolist())["eval_return"], expected)
    assert np.ptp(rewards) and (obs[6:] == next_obs[:-6]).all()


def test_the_teams_reward_is_added_by_its_weight_and_labels_its_own_episode():
    _, env, policy = start(coupling=1, points=9)
    teams, seeds = list(policy.population), np.arange(6).reshape(3, 2)
    team, local = merl.rollouts(env, teams, seeds, NO_NOISE)
    _, mixed = merl.rollouts(env, teams, seeds, NO_NOISE, team_weight=10)
    bonus, each_rover = (mixed[2] - local[2]).reshape(50, 3, 2, 4), team[..., None].repeat(4, 2)
    assert np.ptp(team) > 0 and bonus.min() > -1e-9
    close(bonus.sum(0), 10 * each_rover)
    close(local[4].reshape(50, 3, 2, 4), [each_rover] * 50)


@pytest.mark.parametrize("mode", ["merl", "matd3"])
def test_a_rovers_value_is_of_its_new_action_among_the_others_old_ones(mode):
    config, _, policy = start(mode=mode)
    obs, played = torch.rand(5, 4, 16), torch.rand(5, 4, 2)
    values = merl.Learner(policy, config).own_values(obs, played)
    joint = played.clone()
    joint[:, 1] = policy.actor(obs)[:, 1]
    close(values[:, 1], policy.critics[0](obs, joint)[:, 1])
    values[:, 1].sum().backward()
    close(policy.actor.network[-1].bias.grad != 0, [False, False, True, True] + [False] * 4)


def test_the_target_is_the_lower_target_critics_value_of_the_smoothed_action(monkeypatch):
    smooths, targets, follows = (
        spy(monkeypatch, merl, x) for x in ["smooth", "td_target", "follow"]
    )
    config, _, policy = start(gamma=0.5, tau=0.25)
    learner, (obs, next_obs) = merl.Learner(policy, config), torch.rand(2, 5, 4, 16)
    batch = [x.numpy() for x in (obs, torch.rand(5, 4, 2), obs[..., 0], next_obs, obs[..., 1])]
    learner.update(batch)
    close(smooths[0].actions, learner.target_actor(next_obs))
    one, two = (q(next_obs, merl.tensor(smooths[0].result)) for q in learner.target_critics)
    close(targets[0].result, obs[..., 0] + 0.5 * torch.minimum(one, two))
    assert not follows
    learner.update(batch)
    assert [(x.network, x.tau) for x in follows] == [(policy.actor, 0.25), (policy.critics, 0.25)]


@pytest.mark.parametrize("mode", ["merl", "ea", "rl", "matd3"])
def test_what_each_mode_plays_and_learns(mode, monkeypatch):
    plays, breeds = (spy(monkeypatch, merl, name) for name in ["rollouts", "evolve"])
    samples = spy(monkeypatch, merl.RoverBuffers, "sample")
    config, env, before = start(mode=mode, updates_per_step=0.01, coupling=1, fitness="max")
    row, after = next(merl.train(env, config, before.state()))
    evolves, play = mode in ("merl", "ea"), plays[0]
    assert row["steps"] == 50 * row["episodes"] == (300 if mode == "ea" else 400)
    assert play.team_weight == (10 if mode == "matd3" else 0)
    assert [x.joint for x in samples] == ([] if mode == "ea" else [mode == "matd3"] * 5)
    assert weights(after.population[-1]).equal(weights(after.actor)) == (mode == "merl")
    assert weights(after.actor).equal(weights(before.actor)) == (mode == "ea")
    assert weights(after.population).equal(weights(before.population)) != evolves
    assert play.noise[:, :3].any() != evolves and play.noise[:, 3:].all()
    assert (play.seeds[:3] == play.seeds[0]).all() == evolves
    if evolves:
        close(breeds[0].fitness, play.result[0][:3].max(1))


@pytest.mark.parametrize("scores", [(0.2, 0.7), (0.7, 0.2)])
def test_the_better_of_champion_and_learner_is_the_policy(scores, monkeypatch):
    given = iter(scores * 2)
    monkeypatch.setattr(merl, "judge", lambda *_: next(given))
    rows, policies = zip(*iterate(merl, "Rovers-v0", steps=1200, **SMALL))
    np.testing.assert_equal([row["eval_return"] for row in rows], [0.7, np.nan, 0.7])
    assert (rows[-1]["champion_return"], rows[-1]["learner_return"]) == scores
    winner = policies[-1].actor if scores[1] > scores[0] else policies[-1].population[0]
    close(weights(policies[-1].network), weights(winner), 0)


def test_the_actualizer_learns_the_team_reward_and_the_team_climbs_it():
    settings = dict(mode="rl", actualize=True, gamma=0, step_size=0.004, critic_step_size=0.02)
    config, env, policy = start(rovers=1, coupling=1, updates_per_step=1, **settings)
    rng, replay = np.random.default_rng(0), merl.RoverBuffers(500)
    obs, actions = np.zeros((500, 1, 16)), rng.uniform(-1, 1, (500, 1, 2))
    replay.add([obs, actions, -(actions**2).sum(2), obs, 10 * actions[..., 0]])
    merl.Learner(policy, config).learn(replay, 250, rng)
    resumed = merl.make_policy(env, config, policy.state())
    foretold = resumed.actualizer(merl.tensor(obs), merl.tensor(actions))
    assert abs(foretold.detach().numpy() - 10 * actions[..., 0]).mean() < 0.5
    close(resumed.actor(merl.tensor(obs[:1]))[0, 0], [0.5, 0], 0.25)  # the peak of -a² + 0.1 × 10a


def test_a_limit_that_would_cut_off_the_teams_pay_is_refused():
    with pytest.raises(ValueError, match="paid after 50 steps"):
        start(env_kwargs='{"max_episode_steps": 20}')


@pytest.mark.parametrize("last_is_better", [False, True])
def test_the_best_team_must_still_beat_the_last(last_is_better):
    config, env, moving = start(coupling=1, points=9, eval_episodes=20)
    still = deepcopy(moving)
    for team, speed in [(moving, 0.3), (still, 0)]:
        torch.nn.init.zeros_(team.network.network[-1].weight)
        torch.nn.init.constant_(team.network.network[-1].bias, speed)
    best, last = (still, moving) if last_is_better else (moving, still)
    assert merl.challenge(env, config, best, last) is moving


@pytest.mark.parametrize("mode", ["rl", "matd3"])
def test_the_critics_start_at_the_mean_value_and_only_their_outputs_learn_faster(mode):
    config, _, policy = start(mode=mode, actualize=True, gamma=0.9)
    rng, replay = np.random.default_rng(0), merl.RoverBuffers(500)
    obs, actions = np.zeros((500, 4, 16)), np.zeros((500, 4, 2))
    rewards = rng.normal(-1000, 20, (500, 4))
    replay.add([obs, actions, rewards, obs, rewards])
    learner = merl.Learner(policy, config)
    learner.learn(replay, 0, rng)
    for critic in [*learner.critics, *learner.target_critics]:
        close(critic(merl.tensor(obs[:1]), merl.tensor(actions[:1])), [[-10_000] * 4], 20)
    hidden, outputs = learner.critic_optimizer.param_groups
    close([hidden["lr"], outputs["lr"]], [0.001, 0.02], 0.001)
    assert set(policy.actualizer.parameters()) < set(hidden["params"])
