import numpy as np
import pytest
import torch
from gradient_checks import (
    check_log_prob,
    check_log_prob_of_large_logits,
    check_value_loss,
    gradient,
    same_with_gradients,
)
from helpers import close, equation, final_state, is_short, score
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal, kl_divergence

import ppo


def gae(form, rewards, terminated, truncated, values, next_values, gamma, lam):
    """Call either form's function in its own way."""
    if is_short(form):
        columns = rewards, values, next_values, terminated, truncated
        return form.gae(*(torch.tensor(x, dtype=torch.float32) for x in columns), gamma, lam)
    flags = np.array(terminated, bool), np.array(truncated, bool)
    batch = ppo.Step(None, None, np.array(rewards, float), None, *flags, None)
    return form.gae(batch, np.array(values, float), np.array(next_values, float), gamma, lam)


@equation("log_prob")
def test_log_prob_matches_torch(form):
    check_log_prob(form)


@equation("log_prob", extreme=True)
def test_log_prob_of_large_logits(form):
    check_log_prob_of_large_logits(form)


@equation("value_loss")
def test_value_loss_by_hand(form):
    check_value_loss(form)


@equation("gae")
def test_episode_ends(form):
    close(gae(form, [1], [0], [1], [0], [10], 1, 1), [11], what="a time-out bootstraps:")
    close(gae(form, [1], [1], [0], [0], [10], 1, 1), [1], what="a termination does not:")
    close(gae(form, [1], [1], [1], [0], [10], 1, 1), [1], what="nor do both at once:")
    zeros = [0, 0, 0]
    advantages = gae(form, [0, 0, 100], zeros, [0, 1, 0], zeros, zeros, 1, 1)
    close(advantages, [0, 0, 100], what="no leak across a reset:")


@equation("gae")
@given(st.integers(0, 999), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_double_sum(form, seed, gamma, lam):
    rng = np.random.default_rng(seed)
    (rewards, values, nexts), (ended, cut) = rng.normal(size=(3, 8)), rng.random((2, 8)) < 0.2
    expected = np.zeros(8)
    for t in range(8):
        for k in range(t, 8):
            delta = rewards[k] + (0 if ended[k] else gamma * nexts[k]) - values[k]
            expected[t] += (gamma * lam) ** (k - t) * delta
            if ended[k] or cut[k]:
                break
    close(gae(form, rewards, ended, cut, values, nexts, gamma, lam), expected, 1e-5)


@equation("gae")
def test_gae_limits(form):
    steps, values = ([1, 2, 4], [0, 0, 0], [0, 0, 0]), [1, 2, 6, 8]
    close(gae(form, *steps, values[:3], values[1:], 0.5, 0), [1, 3, 2], what="TD errors")
    close(gae(form, *steps, values[:3], values[1:], 0.5, 1), [3, 4, 2], what="returns less values")


@equation("clipped_loss")
def test_clipping_stops_the_gradient_in_exactly_two_regions(form):
    ratios = torch.tensor([0.7, 0.9, 1.0, 1.1, 1.3] * 2, requires_grad=True)
    loss = form.clipped_loss(ratios, torch.tensor([2.0] * 5 + [-1.0] * 5), 0.2)
    close(loss, -(2 * 4.9 - 5.1) / 10)
    slopes = [-0.2, -0.2, -0.2, -0.2, 0, 0, 0.1, 0.1, 0.1, 0.1]
    close(gradient(loss, ratios), slopes, what="gradient")
    close(form.clipped_loss(ratios[:5], torch.ones(5), 0.05), -4.7 / 5)
    close(form.clipped_loss(ratios[:5], -torch.ones(5), 0.05), 5.3 / 5)


@equation("clipped_loss")
def test_at_ratio_one_it_is_the_policy_gradient(form):
    logits, advantages = (
        torch.tensor([0.3, -1.0, 2.0], requires_grad=True),
        torch.tensor([1, -2, 3]),
    )
    log_probs = logits.log_softmax(0)
    plain = torch.autograd.grad(-(log_probs * advantages).mean(), logits, retain_graph=True)[0]
    loss = form.clipped_loss((log_probs - log_probs.detach()).exp(), advantages.float(), 0.2)
    close(gradient(loss, logits), plain, what="gradient")


@equation("penalised_loss")
def test_penalty_by_hand(form):
    kl, ratios = torch.tensor(0.1, requires_grad=True), torch.tensor([2.0, 0.5], requires_grad=True)
    loss = form.penalised_loss(ratios, torch.tensor([1.0, -2.0]), kl, 3.0)
    close(loss, -0.2)
    close(gradient(loss, kl), 3, what="gradient in KL")
    close(gradient(loss, ratios), [-0.5, 1], what="gradient in the ratios")
    close(form.penalised_loss(torch.tensor([1.5]), torch.tensor([2.0]), 5 * kl, 8.0), 1)


@equation("kl_divergence")
def test_kl_matches_torch(form):
    torch.manual_seed(0)
    for rows, size in [(4, 3), (1, 2)]:
        old, new = torch.randn(rows, size), torch.randn(rows, size, requires_grad=True)
        old_log_std, log_std = torch.randn(size), torch.randn(size, requires_grad=True)
        expected = kl_divergence(Categorical(logits=old), Categorical(logits=new)).mean()
        same_with_gradients(form.kl_divergence(old, None, new, None), expected, new=new)
        expected = kl_divergence(Normal(old, old_log_std.exp()), Normal(new, log_std.exp()))
        got = form.kl_divergence(old, old_log_std, new, log_std)
        same_with_gradients(got, expected.sum(1).mean(), new=new, log_std=log_std)


@equation("kl_divergence", extreme=True)
def test_kl_of_large_logits(form):
    old, new = torch.tensor([[300.0, 0.0]]), torch.tensor([[0.0, 200.0]])
    close(form.kl_divergence(old, None, new, None), 200)


@equation("next_beta")
def test_beta_follows_the_kl(form):
    for beta, target in [(4.0, 0.01), (0.5, 0.2)]:
        for share, factor in [(0.6, 0.5), (0.7, 1), (1.4, 1), (1.6, 2)]:
            close(form.next_beta(beta, share * target, target), factor * beta)


def test_every_ratio_starts_at_one_against_the_policy_that_played(monkeypatch):
    """Narrow bounds and whitening must not come between what was drawn and what is scored."""
    played, gaps, sample, improve = [], [], ppo.sample, ppo.improve

    def recording_sample(output, log_std, rng):
        action = sample(output, log_std, rng)
        played.append(
            Normal(*map(ppo.tensor, [output, np.exp(log_std)])).log_prob(ppo.tensor(action))
        )
        return action

    def checking_improve(config, agent, optimizer, data, *rest):
        scored = ppo.log_prob(agent.actor(data[0]), agent.log_std, data[1]).detach()
        gaps.append(float(abs(scored - torch.stack(played[-50:]).sum(1)).max()))
        assert abs(data[1]).max() > 1
        return improve(config, agent, optimizer, data, *rest)

    monkeypatch.setattr(ppo, "sample", recording_sample)
    monkeypatch.setattr(ppo, "improve", checking_improve)
    final_state(ppo, "Pendulum-v1", steps=150, batch_steps=50, noise=2.0, eval_episodes=1)
    assert len(gaps) == 3 and max(gaps) < 1e-4


@pytest.mark.parametrize(("terminates", "length", "value"), [(False, 5, 10), (True, 1, 1)])
def test_the_critic_bootstraps_through_time_outs(terminates, length, value):
    options = dict(gamma=0.9, scale_rewards=False, batch_steps=20, steps=1200, step_size=0.003)
    state = final_state(
        ppo, "Toy-v0", env_kwargs=dict(terminates=terminates, length=length), **options
    )
    config = ppo.Config("Toy-v0")
    close(ppo.Agent(config, ppo.FlatEnv(config), state).critic(torch.ones(1, 1)), [value], 0.2)


@pytest.mark.parametrize("batch_steps", [1, 65])
def test_a_last_minibatch_of_one(batch_steps):
    state = final_state(ppo, "Lopsided-v0", steps=2 * batch_steps, batch_steps=batch_steps)
    assert all(np.isfinite(x).all() for x in state.values())


def test_an_episode_runs_on_across_batches():
    rows = [row for row, _ in ppo.train(ppo.Config("Counter-v0", steps=6, batch_steps=2))]
    assert [row["train_return"] for row in rows] == [None, 3, 3]


def test_the_entropy_bonus_widens_the_policy():
    state = final_state(ppo, "Follow-v0", steps=256, batch_steps=64, entropy_bonus=5.0)
    assert state["log_std"] > np.log(ppo.Config.noise) + 0.01


@pytest.mark.parametrize("objective", ["clip", "kl"])
def test_solves_cartpole(objective):
    assert score(ppo, "CartPole-v1", goal=500, objective=objective) >= 475
