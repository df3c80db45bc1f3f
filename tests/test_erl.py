from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import close, equation, final_state, holds, is_short, plain, score
from replay_checks import check_n_step_returns, check_ou_step, check_polyak
from torch import nn

import erl

SIZES = [2, 3, 3, 2]
NEURONS = erl.neuron_ids(SIZES)


@equation("tournament")
def test_tournament_frequencies_match_the_formula(form):
    fitness = np.array([-3.0, 8.0, -9.0, 0.0, 1.0])
    winners = form.tournament(fitness, 20_000, np.random.default_rng(0))
    rank = np.array([2, 5, 1, 3, 4])  # it wins if all three are no better, and not all are worse
    close(np.bincount(winners, minlength=5) / 20_000, (rank**3 - (rank - 1) ** 3) / 125, 0.012)
    winners = form.tournament(np.array([1.0, 0.0]), 5000, np.random.default_rng(1))
    close([len(winners), np.mean(winners)], [5000, 1 / 8], 0.02, "count, and the loser's share,")


def network(theta, sizes):
    """The short form's actor for a θ of the full form's: a row per input, then the biases."""
    layers, theta = [nn.Linear(n, m) for n, m in pairwise(sizes)], erl.tensor(theta)
    for layer, flat in zip(layers, theta.split([(n + 1) * m for n, m in pairwise(sizes)])):
        rows = flat.view(-1, layer.out_features)
        layer.load_state_dict({"weight": rows[:-1].T, "bias": rows[-1]})
    return nn.Sequential(layers[0], nn.ReLU(), nn.Sequential(*layers[1:]))


def weights(actor):
    """The θ of an actor of either form."""
    if not isinstance(actor, nn.Module):
        return np.asarray(actor)
    layers = [layer for layer in actor.modules() if isinstance(layer, nn.Linear)]
    return np.concatenate([plain(torch.vstack([x.weight.T, x.bias])) for x in layers], None)


@equation("crossover")
def test_each_neuron_comes_from_one_parent(form):
    torch.manual_seed(0)
    for sizes, scale in [(SIZES, 1), ([3, 5, 4], 2)]:
        rng, neurons, mixed = np.random.default_rng(0), erl.neuron_ids(sizes), 0
        theta = scale * np.arange(1.0, len(neurons) + 1)
        a, b = (network(x, sizes) if is_short(form) else x for x in (+theta, -theta))
        for _ in range(50):
            child = weights(form.crossover(a, b, *[] if is_short(form) else [neurons, rng]))
            close(abs(child), theta, what="weights in their places,")
            close([weights(a), weights(b)], [theta, -theta], what="parents untouched,")
            sources = [set(np.sign(child[i == neurons]).tolist()) for i in set(neurons)]
            holds(all(len(source) == 1 for source in sources), "one parent a neuron", sources)
            mixed += child.min() < 0 < child.max()
        holds(mixed > 25, "most of 50 children to draw on both parents", mixed)


def test_a_neuron_id_covers_the_weights_that_feed_it():
    thetas = torch.ones(1, len(NEURONS))
    for neuron, expected in [(0, [22, 22]), (3, [21, 21]), (7, [31, 0])]:
        silenced = thetas * torch.tensor(neuron != NEURONS)
        close(erl.forward(silenced, SIZES, torch.ones(1, 2))[0, 0], expected)


@equation("mutate")
def test_mutation_rates_match_their_settings(form):
    def offspring(theta, share):
        parent = network(theta, [49, 100, 49, 1]) if is_short(form) else theta.copy()
        extra = [] if is_short(form) else [rng]
        children = np.array([weights(form.mutate(parent, share, *extra)) for _ in range(60)])
        close(weights(parent), theta, what="the parent untouched,")
        return children

    torch.manual_seed(0)
    rng, theta = np.random.default_rng(0), np.full(9999, -1000.0)
    most = (offspring(np.ones(9999), 0.5) != 1).mean(1).max()
    holds(0.4 < most < 0.53, "up to half changed", most)
    children = offspring(theta, 0.1)
    shares = (children != theta).mean(1)
    holds(shares.max() < 0.115 and shares.mean() > 0.03, "up to a tenth changed", shares)
    changed = children[children != theta]
    reset, large = abs(changed) < 5, abs(changed + 1000) > 500
    # 96% of the large mutations move a weight of 1000 by more than 500.
    close([reset.mean(), (large & ~reset).mean()], [0.05, 0.048], 0.007, "shares reset and large")
    close([changed[reset].mean(), changed[reset].std()], [0, 1], 0.12, "resets' mean and spread")
    close([changed[~large].mean(), changed[~large].std()], [-1000, 100], 4, "small mean and spread")
    close(changed[large & ~reset].std() / 1000, 10.2, 1, "large mutations' spread / |w|")


@equation("evolve")
def test_elites_survive_bit_for_bit_and_nothing_is_shared(form):
    rng = np.random.default_rng(0)
    for size, count in [(6, 2), (2, 1)] * 10:
        population, fitness = rng.normal(size=(size, len(NEURONS))), rng.normal(size=size)
        before, best = population.copy(), np.argsort(fitness)[::-1][:count]
        config = form.Config(population=size, elites=count, mutation_prob=1.0, mutation_share=1.0)
        new, elites, _ = form.evolve(population, fitness, NEURONS, config, rng)
        new = np.asarray(new) if isinstance(new, list) else new
        close(np.shape(new), before.shape, what="shape")
        close(elites, best, what="elites, best first,")
        holds((new[:count] == before[best]).all(), "the elites first, untouched", new[:count])
        holds((population == before).all(), "the old population untouched", population)
        holds(not np.shares_memory(new, population), "a new array", "a view of the old one")


@equation("evolve")
def test_children_come_from_winners_and_mutate_at_the_set_rate(form):
    population = np.arange(1.0, 601)[:, None] * np.ones(len(NEURONS))
    config = form.Config(population=600, mutation_prob=0.3, mutation_share=1.0)
    new, _, parents = form.evolve(
        population, population[:, 0], NEURONS, config, np.random.default_rng(0)
    )
    children = np.asarray(new)[2:]
    pure = children[(children % 1 == 0).all(1)]
    close(1 - len(pure) / 598, 0.3, 0.07, "share mutated")
    close(np.mean(parents) / 600, 0.75, 0.04, "parents' mean rank")
    holds(np.isin(pure - 1, parents).all(), "children of the listed parents", "others")
    holds(np.ptp(pure, axis=1).astype(bool).mean() > 0.5, "children of two parents", "clones")
    config = form.Config(population=600, mutation_prob=1.0, mutation_share=0.1)
    one_neuron, rng = np.zeros_like(NEURONS), np.random.default_rng(1)
    new = np.asarray(form.evolve(population, population[:, 0], one_neuron, config, rng)[0])
    most = (new != np.median(new, axis=1, keepdims=True)).sum(1).max()
    holds(0 < most < 12, "children of one neuron, with about a tenth of it mutated", most)


@equation("migrate")
def test_the_migrant_takes_the_last_place(form):
    population, migrant = np.arange(6.0).reshape(3, 2), np.array([8.0, 9.0])
    new = form.migrate(population, migrant)
    close(new, [[0, 1], [2, 3], [8, 9]])
    close(form.migrate(np.ones((2, 1)), np.zeros(1)), [[1], [0]])
    close(population[-1], [4, 5], what="the old population untouched,")


def test_a_migrant_spares_the_elites_and_plays_unmutated(monkeypatch):
    seen, evolve = [], erl.evolve

    def recording_evolve(population, fitness, *rest):
        seen.append((population.copy(), fitness))
        return evolve(population, fitness, *rest)

    monkeypatch.setattr(erl, "evolve", recording_evolve)
    config = erl.Config("Follow-v0", steps=400, population=3, sync_every=2, warmup=1, hidden=8)
    rows, states = zip(*erl.train(config))
    for i, ((old, fitness), (new, next_fitness)) in enumerate(zip(seen, seen[1:])):
        assert (new[:2] == old[np.argsort(-fitness, kind="stable")[:2]]).all()
        assert (new[-1] == states[i]["actor"]).all() == (i % 2 == 1)
        fate = rows[i + 1]["migrant"]
        if i % 2:
            assert (fate == "elite") == (next_fitness[-1] > next_fitness[:2].min())
        assert fate in (["elite", "selected", "discarded"] if i % 2 else [None])


def test_the_smallest_population():
    state = final_state(erl, "Follow-v0", steps=60, population=2, elites=1, warmup=1)
    assert len(state["population"]) == 2
    with pytest.raises(ValueError, match="--population"):
        erl.Config(population=1, elites=1)


@equation("td_target", only="full")
def test_td3_target_by_hand(form):
    returns, discounts = torch.tensor([1.0, 1.0, 2.0]), torch.tensor([0.9, 0.0, 0.5])
    next_qs = torch.tensor([[10.0, 10.0, 4.0], [20.0, 10.0, -2.0]])
    close(form.td_target(returns, discounts, next_qs), [10, 1, 1])
    close(form.td_target(returns, discounts, next_qs[:1]), [10, 1, 4])
    close(form.td_target(-returns, discounts / 2, next_qs), [3.5, -1, -2.5])


@equation("td_target", only="short")
def test_ddpg_target_by_hand(form):
    rewards, next_q = torch.tensor([1.0, 2.0]), torch.tensor([10.0, -4.0])
    close(form.td_target(rewards, torch.tensor([0.0, 1.0]), next_q, 0.9), [10, 2])
    close(form.td_target(-rewards, torch.tensor([1.0, 0.0]), 2 * next_q, 0.5), [-1, -6])


@equation("polyak")
def test_polyak_in_closed_form(form):
    check_polyak(form, torch.tensor)


@equation("smooth")
def test_smoothing_by_hand(form):
    actions, normal = torch.tensor([[0, 0, 0, 0.9, -0.9]]), torch.tensor([[1.0, 9, -9, 2, -2]])
    close(form.smooth(actions, normal), [[0.2, 0.5, -0.5, 1, -1]])
    close(form.smooth(torch.tensor([[0.3]]), torch.tensor([[-0.5]])), [[0.2]])


@equation("n_step_returns")
def test_n_step_returns_by_brute_force(form):
    check_n_step_returns(form)


@equation("ou_step")
def test_ornstein_uhlenbeck_noise(form):
    check_ou_step(form)


def test_numpy_acts_as_torch_does():
    config, obs = erl.Config(), np.array([0.3, -1.0, 2.0])
    sizes = erl.layer_sizes(config, env := erl.FlatEnv(config))[0]
    theta = np.random.default_rng(0).normal(0, 0.1, len(erl.neuron_ids(sizes)))
    expected = erl.forward(erl.tensor(theta[None]), sizes, erl.tensor(obs[None]))[0, 0].tanh()
    close(erl.make_policy(config, env, {"theta": theta})(obs), expected, 1e-5)


@pytest.mark.parametrize("learner", ["ddpg", "td3"])
@pytest.mark.parametrize(("terminates", "length", "value"), [(False, 5, 10), (True, 1, 1)])
def test_the_critic_bootstraps_through_time_outs(learner, terminates, length, value):
    options = dict(gamma=0.9, tau=0.2, warmup=1, steps=100, updates_per_step=6, hidden=8)
    options |= dict(mode="rl", learner=learner, critic_step_size=0.02, step_size=1e-5)
    state = final_state(
        erl, "Toy-v0", env_kwargs=dict(terminates=terminates, length=length), **options
    )
    q = erl.forward(erl.tensor(state["critics"]), [2, 8, 8, 1], torch.tensor([[1.0, 0.0]]))
    close(q.mean(), value, 0.3)


@pytest.mark.parametrize(("mode", "episodes"), [("erl", 11), ("ea", 10), ("rl", 1)])
def test_each_mode_learns_counts_every_actor_and_saves_the_better_half(mode, episodes):
    config = erl.Config("Lopsided-v0", steps=1500, mode=mode, warmup=100, updates_per_step=0.6)
    rows = [row for row, _ in erl.train(config)]
    assert rows[0]["steps"] == rows[0]["episodes"] == episodes
    halves = [rows[-1]["champion_return"], rows[-1]["learner_return"]]
    assert [half is None for half in halves] == [mode == "rl", mode == "ea"]
    assert rows[-1]["eval_return"] == max(x for x in halves if x is not None) > -0.05


def test_swings_the_pendulum_up():
    assert score(erl, "Pendulum-v1", steps=40_000, goal=-200) >= -300


@pytest.mark.parametrize("env", ["Swimmer-v4", "MountainCarContinuous-v0"])
def test_presets_accept_the_extremes_that_were_released(env):
    assert (erl.preset(env, population=3).elites, erl.preset(env, elites=9).population) == (2, 10)
