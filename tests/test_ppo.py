import numpy as np
import pytest
import torch
from helpers import close, equation, final_state, score
from hypothesis import given
from hypothesis import strategies as st
from test_reinforce import check_log_prob
from torch.distributions import Categorical, Normal, kl_divergence

import ppo


def batch(rewards, terminated, truncated):
    flags = np.array(terminated, bool), np.array(truncated, bool)
    return ppo.Step(None, None, np.array(rewards, float), None, *flags, None)


@equation("log_prob")
def test_log_prob_matches_torch():
    check_log_prob(ppo)


@equation("gae")
def test_episode_ends():
    zero, ten = np.zeros(1), np.full(1, 10.0)
    close(ppo.gae(batch([1], [0], [1]), zero, ten, 1, 1), [11], what="a time-out bootstraps:")
    close(ppo.gae(batch([1], [1], [0]), zero, ten, 1, 1), [1], what="a termination does not:")
    close(ppo.gae(batch([1], [1], [1]), zero, ten, 1, 1), [1], what="nor do both at once:")
    cut = batch([0, 0, 100], [0, 0, 0], [0, 1, 0])
    close(ppo.gae(cut, np.zeros(3), np.zeros(3), 1, 1), [0, 0, 100], what="no leak across a reset:")


@equation("gae")
@given(st.integers(0, 999), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_double_sum(seed, gamma, lam):
    rng = np.random.default_rng(seed)
    (rewards, values, nexts), (ended, cut) = rng.normal(size=(3, 8)), rng.random((2, 8)) < 0.2
    expected = np.zeros(8)
    for t in range(8):
        for k in range(t, 8):
            delta = rewards[k] + (0 if ended[k] else gamma * nexts[k]) - values[k]
            expected[t] += (gamma * lam) ** (k - t) * delta
            if ended[k] or cut[k]:
                break
    close(ppo.gae(batch(rewards, ended, cut), values, nexts, gamma, lam), expected, 1e-5)


@equation("gae")
def test_gae_limits():
    steps, values = batch([1, 2, 4], [0, 0, 0], [0, 0, 0]), np.array([1.0, 2.0, 6.0, 8.0])
    close(ppo.gae(steps, values[:3], values[1:], 0.5, 0), [1, 3, 2], what="TD errors")
    close(ppo.gae(steps, values[:3], values[1:], 0.5, 1), [3, 4, 2], what="returns less values")


@equation("clipped_loss")
def test_clipping_stops_the_gradient_in_exactly_two_regions():
    ratios = torch.tensor([0.7, 0.9, 1.0, 1.1, 1.3] * 2, requires_grad=True)
    loss = ppo.clipped_loss(ratios, torch.tensor([2.0] * 5 + [-1.0] * 5), 0.2)
    close(loss, -(2 * 4.9 - 5.1) / 10)
    loss.backward()
    close(ratios.grad, [-0.2, -0.2, -0.2, -0.2, 0, 0, 0.1, 0.1, 0.1, 0.1], what="gradient")


@equation("clipped_loss")
def test_at_ratio_one_it_is_the_policy_gradient():
    logits, advantages = (
        torch.tensor([0.3, -1.0, 2.0], requires_grad=True),
        torch.tensor([1, -2, 3]),
    )
    log_probs = logits.log_softmax(0)
    plain = torch.autograd.grad(-(log_probs * advantages).mean(), logits, retain_graph=True)[0]
    ppo.clipped_loss((log_probs - log_probs.detach()).exp(), advantages.float(), 0.2).backward()
    close(logits.grad, plain, what="gradient")


@equation("penalised_loss")
def test_penalty_by_hand():
    kl, ratios = torch.tensor(0.1, requires_grad=True), torch.tensor([2.0, 0.5], requires_grad=True)
    loss = ppo.penalised_loss(ratios, torch.tensor([1.0, -2.0]), kl, 3.0)
    close(loss, -0.2)
    loss.backward()
    close(kl.grad, 3, what="gradient in KL")
    close(ratios.grad, [-0.5, 1], what="gradient in the ratios")


@equation("kl_divergence")
def test_kl_matches_torch():
    torch.manual_seed(0)
    (old, new), (old_log_std, log_std) = torch.randn(2, 4, 3), torch.randn(2, 3)
    expected = kl_divergence(Categorical(logits=old), Categorical(logits=new)).mean()
    close(ppo.kl_divergence(old, None, new, None), expected, 1e-5)
    expected = kl_divergence(Normal(old, old_log_std.exp()), Normal(new, log_std.exp()))
    close(ppo.kl_divergence(old, old_log_std, new, log_std), expected.sum(1).mean(), 1e-5)


@equation("next_beta")
def test_beta_follows_the_kl():
    for kl, expected in [(0.006, 2), (0.007, 4), (0.014, 4), (0.016, 8)]:
        close(ppo.next_beta(4.0, kl, 0.01), expected)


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
