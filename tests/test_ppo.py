import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import close, iterate, spy
from hypothesis import given
from hypothesis import strategies as st
from marking.gradient_checks import gradient
from marking.judging import checks_of
from marking.learning_checks import right_choices
from marking.trials import TRIALS
from torch import nn

import ppo
import reinforce


@pytest.mark.parametrize("check", checks_of("ppo"))
def test_equations(check):
    checks_of("ppo")[check].run(ppo)


def test_penalty_by_hand():
    kl, ratios = torch.tensor(0.1, requires_grad=True), torch.tensor([2.0, 0.5], requires_grad=True)
    loss = ppo.penalised_loss(ratios, torch.tensor([1.0, -2.0]), kl, 3.0)
    close(loss, -0.2)
    close(gradient(loss, kl), 3, what="gradient in KL")
    close(gradient(loss, ratios), [-0.5, 1], what="gradient in the ratios")
    close(ppo.penalised_loss(torch.tensor([1.5]), torch.tensor([2.0]), 5 * kl, 8.0), 1)


def test_beta_follows_the_kl():
    for beta, target in [(4.0, 0.01), (0.5, 0.2)]:
        for share, factor in [(0.6, 0.5), (0.7, 1), (1.4, 1), (1.6, 2)]:
            close(ppo.next_beta(beta, share * target, target), factor * beta)
    assert (ppo.next_beta(0.001, 0, 0.01), ppo.next_beta(1000, 1, 0.01)) == (0.001, 1000)


@pytest.mark.parametrize("script", [ppo, reinforce], ids=["ppo", "reinforce"])
@given(st.lists(st.integers(1, 40), min_size=1, max_size=8))
def test_running_statistics_over_uneven_chunks_match_numpy(script, sizes):
    rng, standardize = np.random.default_rng(0), script.Standardize(3)
    chunks = [script.tensor(rng.normal([0, 1e5, 1e6], [3, 1, 0], (size, 3))) for size in sizes]
    for chunk in chunks:
        standardize.update(chunk)
    whole = torch.cat(chunks).double().numpy()
    close(standardize.stats, [whole.mean(0), whole.var(0), [len(whole)] * 3])
    assert abs(standardize(torch.cat(chunks))[:, 2]).max() <= 1


@pytest.mark.parametrize("count", [1, 5])
def test_every_ratio_starts_at_one_against_the_policy_that_played(count, monkeypatch):
    """Narrow bounds and whitening must not come between what was drawn and what is scored."""
    played, gaps, sample, improve = [], [], ppo.Independent.sample, ppo.improve

    def recording_sample(pi):
        played.append(pi.log_prob(action := sample(pi)))
        return action

    def checking_improve(policy, optimizer, batch, config):
        scored = policy.actor(batch.obs).log_prob(batch.actions)
        gaps.append(abs(scored - torch.stack(played[-50 // count :])).max().item())
        assert abs(batch.actions).max() > 1
        return improve(policy, optimizer, batch, config)

    monkeypatch.setattr(ppo.Independent, "sample", recording_sample)
    monkeypatch.setattr(ppo, "improve", checking_improve)
    losses, narrow = spy(monkeypatch, ppo, "clipped_loss"), gym.spaces.Box(-0.1, 0.1, (1,))
    env, *others = [toy_envs.Ramp(action_space=narrow, length=3 + n) for n in range(count)]
    list(ppo.train(env, ppo.Config(steps=150, batch_steps=50, epochs=1, noise=2.0), *others))
    assert len(gaps) == 3 and max(gaps) < 1e-4
    close([loss.ratios for loss in losses], np.ones((3, 50)), 1e-5)


class Diary(toy_envs.Ramp):
    """Random observations, and its own record of each step."""

    def obs(self):
        self.shown = self.np_random.normal(size=1).astype(np.float32)
        return self.shown

    def step(self, action):
        before = self.shown
        obs, reward, terminated, truncated, info = super().step(action)
        self.record.append([before.item(), obs.item(), reward, terminated, truncated])
        return obs, reward, terminated, truncated, info


@pytest.mark.parametrize("scale_rewards", [False, True])
def test_n_actors_learn_from_n_separate_runs_of_gae(scale_rewards, monkeypatch):
    """In 7 steps, these end in each way: inside a batch, on its last step, and not at all."""
    kinds = [(3, True), (4, False), (7, True), (7, False), (1, True), (30, True)]
    envs = [Diary(length=length, terminates=ends, record=[]) for length, ends in kinds]
    losses, fits = (spy(monkeypatch, ppo, name) for name in ["clipped_loss", "value_loss"])
    options = dict(batch_steps=42, epochs=1, gamma=0.8, lam=0.6, scale_rewards=scale_rewards)
    rows, policies = zip(*ppo.train(envs[0], ppo.Config(steps=126, **options), *envs[1:]))
    for i in [1, 2]:  # the policy before batch i has the critic that judged it
        critic, scale = policies[i - 1].critic.requires_grad_(False), policies[i].return_stats.std
        values, advantages = [], []
        for env in envs:
            obs, next_obs, rewards, *ends = ppo.tensor(env.record[7 * i : 7 * i + 7]).T
            values.append(critic(obs[:, None]))
            next_values = critic(next_obs[:, None])
            advantages.append(ppo.gae(rewards / scale, values[-1], next_values, *ends, 0.8, 0.6))
        values, advantages = torch.cat(values).numpy(), torch.cat(advantages).numpy()
        fit = fits[2 * i]  # the call after each is for the log
        ours, shuffled = values.argsort(), fit.values.argsort()  # a value tells which step it is
        close(fit.values[shuffled], values[ours], 1e-5)
        close(fit.targets[shuffled], (advantages + values)[ours], 1e-5)
        standard = (advantages - advantages.mean()) / advantages.std()
        close(losses[i].advantages[shuffled], standard[ours], 1e-5)
    assert rows[-1]["episodes"] == sum(21 // length for length, _ in kinds)
    assert len({env.record[0][0] for env in envs}) == len(envs)  # each has a seed of its own


@pytest.mark.parametrize(("batch_steps", "rounded"), [(1, 4), (8, 8), (9, 12)])
def test_batch_steps_is_rounded_up_to_a_multiple_of_n(batch_steps, rounded):
    envs = [Diary(record=[]) for _ in range(4)]
    config = ppo.Config(steps=rounded + 1, batch_steps=batch_steps, epochs=1)
    rows = [row for row, _ in ppo.train(envs[0], config, *envs[1:])]
    assert [row["steps"] for row in rows] == [rounded, 2 * rounded]
    assert [len(env.record) for env in envs] == [rounded // 2] * 4


def test_one_environment_trains_the_same_with_any_num_envs():
    options = dict(steps=14, batch_steps=7, epochs=1)
    one, many = (iterate(ppo, "Ramp-v0", num_envs=count, **options) for count in [1, 16])
    assert [row["steps"] for row, _ in many] == [7, 14]
    np.testing.assert_equal(many[-1][1].state(), one[-1][1].state())


@pytest.mark.parametrize(("terminates", "length", "value"), [(False, 5, 10), (True, 1, 1)])
def test_the_critic_bootstraps_through_time_outs(terminates, length, value):
    options = dict(gamma=0.9, scale_rewards=False, normalize=False, layers=0, batch_steps=5)
    config = ppo.Config(steps=125, step_size=0.2, **options)
    *_, (_, policy) = ppo.train(toy_envs.Toy(terminates=terminates, length=length), config)
    close(policy.critic(torch.ones(1, 1)), [value], 0.2)


@pytest.mark.parametrize("batch_steps", [1, 65])
def test_a_last_minibatch_of_one(batch_steps):
    *_, (_, policy) = iterate(ppo, "Lopsided-v0", 2, batch_steps=batch_steps, epochs=2)
    assert all(np.isfinite(x).all() for x in policy.state().values())


def test_an_episode_runs_on_across_batches():
    results = iterate(ppo, "Counter-v0", steps=6, batch_steps=2, epochs=1)
    np.testing.assert_equal([row["train_return"] for row, _ in results], [np.nan, 3, 3])


@pytest.mark.parametrize("layers", [0, 1, 3])
def test_layers_sets_the_depth_of_both_networks(layers):
    ((_, policy),) = iterate(ppo, "Aim-v0", 1, layers=layers, hidden=7, batch_steps=5, epochs=1)
    for network, outputs in [(policy.network, 2), (policy.critic, 1)]:
        widths = [x.out_features for x in network.modules() if isinstance(x, nn.Linear)]
        assert widths == [7] * layers + [outputs]


def test_the_penalty_learns_too():
    cue = TRIALS["ppo"][0]
    assert right_choices(ppo, cue._replace(settings=cue.settings | {"objective": "kl"}), 0).all()
