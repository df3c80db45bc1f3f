from copy import deepcopy

import cerl
import numpy as np
import own_tasks
import pytest
import torch
import toy_envs
from helpers import close, iterate, read_log, spy

import erl

SMALL = dict(hidden=8, warmup=1, minibatch=16, workers=1, eval_episodes=1)


def weights(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach()


@pytest.mark.parametrize("kind", ["td3", "ddpg"], ids=["two critics", "one critic"])
def test_each_learner_is_erls_with_its_own_discount(kind):
    env, rng = toy_envs.Follow(), np.random.default_rng
    shared = dict(learner=kind, updates_per_step=0.5, hidden=8, warmup=1, minibatch=16)
    config = cerl.Config(gammas=(0.5, 0.99), **shared)
    policy, replay = cerl.make_policy(env, config), cerl.ReplayBuffer(10)
    player = policy.population[0]
    for seed in range(2):
        cerl.store(cerl.rollout(env, player, 0, seed, 0, config), replay, config)
    for i, gamma in enumerate(config.gammas):
        twin_config, twin_replay = erl.Config(gamma=gamma, **shared), erl.ReplayBuffer(10)
        twin = erl.make_policy(env, twin_config)
        twin.actor, twin.critics = deepcopy(policy.actors[i]), deepcopy(policy.critics[i])
        for seed in range(2):
            erl.rollout(env, player, 0, seed, twin_replay, twin_config)
        before = weights(twin.actor)
        torch.manual_seed(0)
        erl.Learner(twin, twin_config).learn(twin_replay, 10, rng(0))
        torch.manual_seed(0)
        cerl.Learner(policy, i, config).learn(replay, 10, rng(0))
        close(weights(policy.actors[i]), weights(twin.actor), 1e-5)
        close(weights(policy.critics[i]), weights(twin.critics), 1e-5)
        assert abs(weights(twin.actor) - before).max() > 0.001


@pytest.mark.parametrize("terminated", [False, True])
def test_the_buffer_has_a_sum_and_a_discount_for_each_gamma(terminated):
    config, replay = cerl.Config(gammas=(0, 0.5), n_step=2), cerl.ReplayBuffer(3)
    cerl.store(cerl.Episode([0, 1, 2, 3], [7, 8, 9], [1.0, 2, 4], terminated), replay, config)
    obs, actions, totals, next_obs, done, discounts = replay.arrays
    close([obs, actions, next_obs], [[0, 1, 2], [7, 8, 9], [2, 3, 3]])
    close(totals, [[1, 2], [2, 4], [4, 4]])
    close(done, [0, terminated, terminated])
    close(discounts, [[0, 0.25], [0, 0.25], [0, 0.5]])


def test_a_value_starts_at_its_first_return():
    close(cerl.moving_average(0, -20, known=False), -20)
    close(cerl.moving_average(-10, -20, known=True), -12)


def test_slots_go_in_proportion_to_the_upper_bounds():
    values, visits = np.array([-300.0, -100, -200]), np.array([1, 16, 4])
    bounds = [0, 1, 0.5] + 0.9 * np.log(21) ** 0.5 / np.array([1, 4, 2])
    close(cerl.upper_bounds(values, visits), bounds)
    close(cerl.upper_bounds(0 * values, visits), bounds - [0, 1, 0.5])
    slots = cerl.allocate(values, visits, 30_000, rng := np.random.default_rng(0))
    close(np.bincount(slots) / 30_000, bounds / bounds.sum(), 0.007)
    close(cerl.allocate(values, 0 * visits, 4, rng), [0, 1, 2, 0])
    close(cerl.allocate(np.ones(1), np.ones(1), 2, rng), [0, 0])


@pytest.mark.parametrize(("lineage", "expected"), [(False, [3]), (True, [3, 0])])
def test_elites_by_fitness_and_by_lineage_survive_untouched(lineage, expected):
    options = dict(population=4, elites=1, mutation_prob=1.0, mutation_share=1.0, hidden=8)
    config = cerl.Config(gammas=(0.9,), lineage=lineage, **options)
    policy = cerl.make_policy(toy_envs.Follow(), config)
    policy.lines, policy.generations = torch.tensor([7.0, 3, 4, 9]), torch.tensor(1)
    before = deepcopy(policy.population)
    cerl.evolve(policy, np.array([0.0, 2, 1, 5]), config, np.random.default_rng(0))
    assert len(policy.population) == 4
    for place, i in enumerate(expected):
        close(weights(policy.population[place]), weights(before[i]))
        close(policy.lines[place], [5.6, 2.8, 3.4, 8.2][i])


def test_each_round_feeds_the_bandit_and_all_the_learners(monkeypatch):
    draws, plays = spy(monkeypatch, cerl, "allocate"), spy(monkeypatch, cerl, "rollout")
    lessons = spy(monkeypatch, cerl.Learner, "learn")
    ((row, policy),) = iterate(cerl, "Follow-v0", 1, rounds=3, noise=0.3, **SMALL)
    assert [play.sigma for play in plays] == [0] * 10 + [0.3] * 12
    assert len({play.seed for play in plays}) == 1 and len({x.noise_seed for x in plays}) == 22
    assert [lesson.new_steps for lesson in lessons] == [70] * 4 + [20] * 8
    assert [draw.visits.sum() for draw in draws] == [0, 4, 8]
    returns = np.array([sum(play.result.rewards) for play in plays])
    slots = np.concatenate([draw.result for draw in draws])
    close(draws[1].values, returns[10:14])
    assert all(play.actor is lessons[i].self.actor for play, i in zip(plays[10:], slots))
    close(weights(policy.network), weights(plays[returns[:10].argmax()].actor))
    close([row["steps"], row["champion_return"]], [110, returns[:10].max()])
    for i, gamma in enumerate(cerl.Config.gammas):
        own = returns[10:][slots == i]
        shares = 0.8 ** np.arange(len(own))[::-1] * [1, *[0.2] * (len(own) - 1)]
        logged = [row[f"{column}_{gamma}"] for column in ["slots", "return", "value"]]
        close(logged, [len(own), own.mean(), shares @ own])


def test_all_learners_migrate_every_fifth_generation():
    run = iterate(cerl, "Follow-v0", 6, updates_per_step=0.03, **SMALL)
    for generation, (row, policy) in enumerate(run, 1):
        migrated = weights(policy.population[-4:]).equal(weights(policy.actors))
        assert migrated == policy.lines[-4:].equal(policy.values) == (generation == 5)
        assert policy.visits.sum() == 4 * generation
        assert generation > 5 or row["ancestor"] == "none"


def test_the_genealogy_follows_the_weights(monkeypatch):
    # With no mutation or learning, and children that are their parents' mean, a bias of 1 that
    # only learner i starts with is exactly an actor's share of descent from it.
    def blend(a, b):
        child = deepcopy(a)
        torch.nn.utils.vector_to_parameters((weights(a) + weights(b)) / 2, child.parameters())
        return child

    monkeypatch.setattr(cerl, "crossover", blend)
    config = cerl.Config(steps=600, mutation_prob=0.0, sync_every=3, **SMALL | {"warmup": 599})
    torch.manual_seed(0)
    start = cerl.make_policy(env := toy_envs.Follow(), config).state()
    for i in range(4):
        start[f"actors.{i}.network.0.bias"][i] = 1
    for i in range(10):
        start[f"population.{i}.network.4.bias"][:] = 9  # so bad that the migrants take over
    row, policy = list(cerl.train(env, config, state=start))[-2]
    close(policy.ancestry, torch.stack([x.network[0].bias[:4] for x in policy.population]))
    descent = policy.network.network[0].bias[:4]
    assert row["ancestor"] == config.gammas[descent.argmax()]
    close(row["ancestor_share"], descent.max())


def test_each_critic_bootstraps_with_its_own_discount():
    options = dict(gammas=(0.5, 0.8), tau=0.3, updates_per_step=2, learner="ddpg", **SMALL)
    options |= dict(critic_step_size=0.03, step_size=1e-5, n_step=5)
    ((_, policy),) = iterate(cerl, "Toy-v0", 1, dict(terminates=False, length=5), **options)
    q = [critics[0](torch.ones(1, 1), torch.zeros(1, 1)).item() for critics in policy.critics]
    close(q, [2, 5], 0.3)


def test_workers_do_not_change_the_run():
    config = cerl.Config(steps=100, **SMALL)
    *_, (_, alone) = cerl.train(toy_envs.Follow(), config)
    *_, (_, shared) = cerl.train(toy_envs.Follow(), config, toy_envs.Follow(), toy_envs.Follow())
    assert weights(alone).equal(weights(shared))


@pytest.mark.parametrize(
    "options",
    [{"device": "abacus"}, {"device": "cuda:99"}, {"slots": 3}, {"population": 5}]
    + [{"gammas": gammas} for gammas in [(), (0.9, 0.9), (1.1,), (np.nan,)]],
)
def test_a_bad_setting_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        iterate(cerl, "Toy-v0", 1, **options)


def test_a_run_draws_its_allocation():
    folder = cerl.run(cerl.Config("Follow-v0", steps=100, device="cpu:0", **SMALL))
    assert len(read_log(folder)) == 2 and (folder / "allocation.png").exists()


def test_it_learns_whatever_the_level_and_the_size_of_the_rewards():
    config = cerl.Config(steps=1100, warmup=400, gammas=(0.99,), updates_per_step=0.6)
    *_, (_, last) = cerl.train(own_tasks.Puck(times=10, plus=-100), config)
    last.network = last.actors[0]
    assert cerl.evaluate(own_tasks.Puck(), last, list(range(10)))["eval_return"].mean() > 16
    obs = torch.tensor([[0.0], [1.0]])
    middle, edge = last.critics[0][0](obs, last.network(obs))
    assert 0.5 < (middle - edge) / 10 < 5  # the way back from an edge costs 1.5


def test_each_critic_starts_at_the_mean_value_under_its_own_discount():
    config = cerl.Config(gammas=(0.95, 0.99), warmup=1, updates_per_step=1e-9)
    _, policy = next(cerl.train(toy_envs.Toy(terminates=False, reward=lambda _: -10), config))
    q = [critics[0](torch.ones(1, 1), torch.zeros(1, 1)).item() for critics in policy.critics]
    close(np.divide(q, [-200, -1000]), [1, 1], 0.03)


@pytest.mark.parametrize("winner", range(4))
def test_any_learner_can_beat_the_champion(winner):
    env, config = toy_envs.Toy(reward=lambda action: float(action[0])), cerl.Config(hidden=8)
    last = cerl.make_policy(env, config)
    last.actors[winner].network[-1].bias.data[:] = 9
    saved = cerl.challenge(env, config, last, last)
    assert weights(saved.network).equal(weights(last.actors[winner]))
