"""What reaches each equation from `train`, in REINFORCE, PPO and ERL.

Counter and Ramp have episodes of three steps, and their observation is the step's index.
"""

from copy import deepcopy

import numpy as np
import pytest
import torch
import toy_envs
from helpers import close, iterate, plain, spy
from torch.distributions import Normal

import erl
import ppo
import reinforce

INDICES = torch.tensor([[0.0], [1.0], [2.0], [3.0]])
endings = pytest.mark.parametrize("terminates", [True, False])


def test_reinforce_discounts_within_each_episode(monkeypatch):
    losses = spy(monkeypatch, reinforce, "reinforce_loss")
    iterate(reinforce, "Counter-v0", 1, batch_episodes=2, gamma=0.5)
    close(losses[0].returns, [1.75, 1.5, 1] * 2)
    assert losses[0].episodes == 2


@pytest.mark.parametrize("env", ["Pick-v0", "Aim-v0"])
def test_reinforce_scores_each_action_as_drawn_by_the_policy_that_drew_it(env, monkeypatch):
    plays, losses = (spy(monkeypatch, reinforce, x) for x in ["rollout", "reinforce_loss"])
    options = dict(temperature=3.0, step_size=0.1, noise=2.0, batch_episodes=1, normalize=True)
    results = iterate(reinforce, env, 4, **options)
    for (_, policy), play, loss in zip(results, plays[1:], losses[1:]):
        obs, actions, actor = play.result.obs, play.result.actions, policy.actor
        outputs = actor.network((obs - actor.normalizer.mean) / actor.normalizer.std)
        if env == "Pick-v0":
            expected = (outputs / 3).log_softmax(1)[range(5), actions]
        else:
            expected = Normal(outputs, actor.log_std.exp()).log_prob(actions).sum(1)
            assert abs(actions).max() > 1
        close(loss.log_probs, expected, 1e-4)
    assert len(losses) == 4


def test_the_linear_baseline_is_the_last_batchs_fit_within_the_last_batchs_range(monkeypatch):
    fits, losses = (spy(monkeypatch, reinforce, x) for x in ["fit_baseline", "reinforce_loss"])
    iterate(reinforce, "CartPole-v1", 12, batch_episodes=1)
    below = above = 0
    for before, now, loss in zip(fits, fits[1:], losses[1:]):
        raw, low, high = now.features @ before.result, before.returns.min(), before.returns.max()
        close(loss.baselines, raw.clip(low, high), 1e-4)
        close(now.returns, loss.returns)
        below, above = below + (raw < low).any(), above + (raw > high).any()
    assert below and above and not losses[0].baselines.any()


def test_the_learned_baseline_is_used_before_it_is_fitted_to_the_returns(monkeypatch):
    networks, mlp = [], reinforce.mlp

    def kept(*args, **keywords):
        network = mlp(*args, **keywords)
        networks.append(deepcopy(network))
        return network

    monkeypatch.setattr(reinforce, "mlp", kept)
    losses = spy(monkeypatch, reinforce, "reinforce_loss")
    options = dict(batch_episodes=1, gamma=0.5, critic_epochs=150, baseline="learned")
    iterate(reinforce, "Counter-v0", 2, **options)
    close(losses[0].baselines, networks[1](INDICES[:3]).ravel())
    close(losses[1].baselines, [1.75, 1.5, 1], 0.05)


def test_reinforces_critic_tells_states_apart_when_returns_are_far_from_zero():
    env = reinforce.make_env(reinforce.preset("toy_envs:Ramp-v0"))
    env = reinforce.gym.wrappers.TransformReward(env, lambda reward: reward + 500)
    config = reinforce.Config(steps=90, batch_episodes=1, gamma=0.01, baseline="learned")
    *_, (row, _) = reinforce.train(env, config)
    assert row["explained_variance"] > 0.8


def test_reinforce_whitens_for_the_policy_and_the_baseline_alike(monkeypatch):
    features = spy(monkeypatch, reinforce, "baseline_features")
    *_, (_, policy) = iterate(reinforce, "Ramp-v0", 2, normalize=True, batch_episodes=1)
    whitened = np.array([[-1], [0], [1]]) / np.std([0, 1, 2])
    close([x.obs for x in features], [[[0], [1], [2]], whitened, whitened, whitened])
    close(policy.network.normalizer.stats, [[1], [2 / 3], [6]])


@pytest.mark.parametrize("baseline", ["none", "mean", "learned"])
@pytest.mark.parametrize("to_go", [True, False])
@pytest.mark.parametrize("standardize", [True, False])
def test_reinforces_weights_for_each_estimator(baseline, to_go, standardize, monkeypatch):
    """Each step's weight is read off the gradient that reaches its log-probability."""
    plays, chosen = (spy(monkeypatch, reinforce, x) for x in ["rollout", "choose_baselines"])
    loss, gradients = reinforce.reinforce_loss, []

    def watched(log_probs, *rest, **keywords):
        log_probs.register_hook(gradients.append)
        return loss(log_probs, *rest, **keywords)

    monkeypatch.setattr(reinforce, "reinforce_loss", watched)
    options = dict(baseline=baseline, reward_to_go=to_go, standardize=standardize, gamma=0.5)
    ((row, _),) = iterate(reinforce, "Ramp-v0", 1, batch_episodes=3, noise=0.7, **options)
    rewards = np.array([play.result.rewards for play in plays])
    sums = [[1, 0, 0], [0.5, 1, 0], [0.25, 0.5, 1]] if to_go else [[1] * 3, [0.5] * 3, [0.25] * 3]
    returns = rewards @ sums
    others = [[np.delete(returns, i, 0).mean()] for i in range(3)]
    baselines = {"none": 0, "mean": others, "learned": chosen[0].result.reshape(3, 3)}[baseline]
    errors = (returns - baselines).ravel()
    weights = (errors - errors.mean()) / errors.std() if standardize else errors
    close(-3 * gradients[0], weights, 1e-4)
    close(row["explained_variance"], 1 - errors.var() / returns.var(), 1e-4)
    close(row["entropy"], np.log(0.7 * np.sqrt(2 * np.pi * np.e)), 1e-5)


def test_ppos_log_against_closed_forms(monkeypatch):
    plays, estimates = (spy(monkeypatch, ppo, name) for name in ["to_env", "gae"])
    options = dict(batch_steps=60, clip=0.1, step_size=0.01, normalize=False, scale_rewards=False)
    (_, old), (row, new) = iterate(ppo, "Ramp-v0", 2, **options)
    obs, actions = INDICES[:3].repeat(20, 1), np.array([x.action for x in plays[60:]])
    (m0, s0), (m1, s1) = (
        (plain(pi.mean), plain(pi.stddev)) for pi in [old.network(obs), new.network(obs)]
    )
    ratios = s0 / s1 * np.exp(((actions - m0) / s0) ** 2 / 2 - ((actions - m1) / s1) ** 2 / 2)
    close(row["kl"], np.mean(np.log(s1 / s0) + (s0**2 + (m0 - m1) ** 2) / (2 * s1**2) - 0.5), 1e-5)
    close(row["clip_fraction"], np.mean(abs(ratios - 1) > 0.1))
    close(row["entropy"], np.log(s1 * np.sqrt(2 * np.pi * np.e)).mean(), 1e-5)
    used = estimates[1]
    close(
        row["explained_variance"], 1 - used.result.var() / (used.result + used.values).var(), 1e-4
    )
    assert 0 < row["clip_fraction"] < 1


def test_ppos_entropy_bonus_widens_a_policy_that_has_nothing_to_learn(monkeypatch):
    monkeypatch.setattr(ppo, "gae", lambda rewards, *_: 0 * rewards)
    options = dict(batch_steps=8, minibatch=8, epochs=5, step_size=0.01)
    first = np.log(0.5 * np.sqrt(2 * np.pi * np.e))
    for bonus, steps in [(0.0, 0), (0.1, 5)]:  # each of Adam's steps adds 0.01 to log σ
        ((row, _),) = iterate(ppo, "Toy-v0", 1, entropy_bonus=bonus, **options)
        close(row["entropy"], first + 0.01 * steps, 1e-3)


@endings
def test_ppo_gives_gae_the_values_on_both_sides_of_each_step(terminates, monkeypatch):
    calls = spy(monkeypatch, ppo, "gae")
    options = dict(batch_steps=7, gamma=0.8, lam=0.6, epochs=1, scale_rewards=False)
    iterate(ppo, "Counter-v0", 2, {"terminates": terminates}, **options)
    for first, call in zip([0, 7], calls, strict=True):  # the second batch carries on
        index = (first + np.arange(7)[:, None]) % 3  # one column, for one environment
        close(call.terminated, (index == 2) & terminates)
        close(call.truncated, (index == 2) & (not terminates))
        values = np.array([call.values[index == i][0] for i in range(3)])
        close(call.values, values[index])
        close(call.next_values[index < 2], values[index[index < 2] + 1])
        # After the last step comes the value of observation 3, and of none that is ever acted on.
        assert abs(call.next_values[index == 2][:, None] - values).min() > 1e-4
        assert (call.gamma, call.lam) == (0.8, 0.6)


def test_ppo_scales_rewards_by_the_spread_of_the_return_and_logs_the_true_ones(monkeypatch):
    calls = spy(monkeypatch, ppo, "gae")
    ((row, _),) = iterate(ppo, "Counter-v0", 1, batch_steps=6, gamma=0.5, epochs=1)
    close(calls[-1].rewards, np.ones((6, 1)) / np.std([1.75, 1.5, 1]))
    assert row["train_return"] == 3


@pytest.mark.parametrize(("anneal", "rates"), [(True, [0.4, 0.3, 0.2, 0.1]), (False, [0.4] * 4)])
def test_ppo_anneals_its_learning_rate(anneal, rates, monkeypatch):
    calls, options = spy(monkeypatch, ppo, "improve"), dict(steps=8, batch_steps=2, epochs=1)
    run = ppo.train(toy_envs.Counter(), ppo.Config(step_size=0.4, anneal=anneal, **options))
    close([calls[-1].optimizer.param_groups[0]["lr"] for _ in run], rates)


def test_ppo_starts_each_ratio_at_one_and_pairs_it_with_its_advantage(monkeypatch):
    estimates, losses = (spy(monkeypatch, ppo, name) for name in ["gae", "clipped_loss"])
    options = dict(batch_steps=30, minibatch=30, epochs=3, clip=0.11, noise=2.0, step_size=0.01)
    iterate(ppo, "Ramp-v0", 2, scale_rewards=False, **options)
    assert len(losses) == 6 and {loss.clip for loss in losses} == {0.11}
    for estimate, (first, second, _) in zip(estimates, [losses[:3], losses[3:]], strict=True):
        standard = (estimate.result - estimate.result.mean()) / estimate.result.std()
        close(np.sort(first.advantages), np.sort(standard, None), 1e-4)
        close(first.ratios, np.ones(30), 1e-5)
        assert np.corrcoef(second.ratios, second.advantages)[0, 1] > 0  # the step went uphill


def test_ppo_fits_the_critic_to_the_raw_advantage_plus_the_old_value(monkeypatch):
    estimates, fits = spy(monkeypatch, ppo, "gae"), spy(monkeypatch, ppo, "value_loss")
    iterate(ppo, "Ramp-v0", 1, batch_steps=9, epochs=1)
    close(np.sort(fits[0].targets - fits[0].values), np.sort(estimates[-1].result, None), 1e-5)


def test_ppos_penalty_uses_the_beta_that_the_last_kl_gave(monkeypatch):
    losses, betas = (spy(monkeypatch, ppo, name) for name in ["penalised_loss", "next_beta"])
    options = dict(objective="kl", kl_target=0.003, batch_steps=12, epochs=2)
    rows = [row for row, _ in iterate(ppo, "Ramp-v0", 3, **options)]
    expected = [1, betas[0].result, betas[1].result]
    assert [x.beta for x in losses[::2]] == [x.beta for x in betas] == expected
    assert [(x.kl, x.target) for x in betas] == [(row["kl"], 0.003) for row in rows]
    assert all(abs(x.kl) < 1e-7 < abs(y.kl) for x, y in zip(losses[::2], losses[1::2]))


def weights(*networks):
    return torch.cat([w.ravel() for network in networks for w in network.parameters()])


@endings
@pytest.mark.parametrize("learner", ["ddpg", "td3"], ids=["one_critic", "td3"])
def test_erls_target_comes_from_the_target_networks(learner, terminates, monkeypatch):
    targets, smooths = (spy(monkeypatch, erl, name) for name in ["td_target", "smooth"])
    update, seen, moves = erl.Learner.update, set(), []

    def checking_update(self, batch):
        obs, actions, returns, next_obs, done, discounts = map(torch.tensor, batch)
        old = deepcopy(self)
        update(self, batch)
        target, next_actions = targets[-1], old.target_actor(next_obs)
        if learner == "td3":
            close(smooths[-1].actions, next_actions)
            next_actions = torch.tensor(smooths[-1].result)
        first, last = (old.target_critics[i](next_obs, next_actions) for i in [0, -1])
        close(target.next_q, torch.minimum(first, last))
        assert torch.equal(first, last) == (learner == "ddpg")
        close([target.rewards, target.terminated, target.gamma], [returns, done, discounts])
        q = np.array([plain(critic(obs, actions)) for critic in old.critics])
        close([*self.log.values()], [((q - target.result) ** 2).mean(), q[0].mean()], 1e-5)
        moves.append(not torch.equal(weights(self.actor), weights(old.actor)))
        slow, tau = weights(old.target_actor, old.target_critics), 0.3 * moves[-1]
        expected = (1 - tau) * slow + tau * weights(self.actor, self.critics)
        close(weights(self.target_actor, self.target_critics), expected)
        seen.update(map(tuple, np.column_stack([obs, returns, discounts, done, next_obs]).tolist()))

    monkeypatch.setattr(erl.Learner, "update", checking_update)
    options = dict(gamma=0.5, n_step=2, tau=0.3, warmup=1, updates_per_step=0.5, population=3)
    iterate(erl, "Counter-v0", 1, {"terminates": terminates}, learner=learner, **options)
    assert seen == {(0, 1.5, 0.25, 0, 2), (1, 1.5, 0.25, terminates, 3), (2, 1, 0.5, terminates, 3)}
    assert moves == [learner == "ddpg", True] * 3


def test_erl_stores_every_step_once_and_updates_for_each(monkeypatch):
    stored, updates = spy(monkeypatch, erl.ReplayBuffer, "add"), []
    monkeypatch.setattr(erl.Learner, "update", lambda self, batch: updates.append(len(batch[0])))
    options = dict(population=4, learner_episodes=3, warmup=1, updates_per_step=1.0, n_step=1)
    ((row, _),) = iterate(erl, "Ramp-v0", 1, minibatch=5, **options)
    obs, actions, rewards = (np.ravel([x.transition[i] for x in stored]) for i in range(3))
    close(obs, [0, 1, 2] * 7)
    close(rewards, obs + 1 + actions)
    assert (row["episodes"], row["steps"], updates) == (7, 21, [5] * 21)


def test_erl_keeps_the_elites_breeds_the_winners_and_migrates(monkeypatch):
    names = ["rollout", "tournament", "crossover", "mutate"]
    plays, draws, crosses, mutations = (spy(monkeypatch, erl, name) for name in names)
    options = dict(population=5, elites=2, mutation_prob=1.0, mutation_share=0.4, noise=0.3)
    results = iterate(erl, "Ramp-v0", 2, updates_per_step=0.0, **options)
    (*old, learner), (*new, _) = ([x.actor for x in part] for part in [plays[:6], plays[6:]])
    assert [x.sigma for x in plays[:6]] == [0] * 5 + [0.3]
    assert len({x.seed for x in plays[:5]}) == 1 and plays[0].seed != plays[6].seed
    fitness = [6 + actor(INDICES[:3]).sum().item() for actor in old]
    close(draws[0].fitness, fitness, 1e-5)
    assert new[:2] == [old[i] for i in np.argsort(fitness)[:-3:-1]]
    for parents, cross, mutation, child in zip(
        draws[0].result.reshape(-1, 2), crosses, mutations, new[2:4]
    ):
        assert [cross.a, cross.b] == [old[i] for i in parents]
        assert (mutation.parent, mutation.result) == (cross.result, child)
    assert 0.2 < max(mutation.share for mutation in mutations) <= 0.4
    assert new[4] is not learner and torch.equal(new[4](INDICES), learner(INDICES))
    close(results[0][1](np.zeros(1)), new[0](INDICES[0]))
