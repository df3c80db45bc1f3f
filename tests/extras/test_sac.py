from copy import deepcopy

import numpy as np
import pytest
import sac
import torch
import toy_envs
from helpers import close, iterate, spy
from torch.distributions import Normal, TanhTransform, TransformedDistribution

SMALL = dict(hidden=8, warmup=1, minibatch=32)


def test_the_squashed_density_matches_torch():
    torch.manual_seed(0)
    mean, log_std, normal = torch.randn(3, 5, 2, dtype=torch.float64) / 2
    actions, log_probs = sac.squashed_sample(mean, log_std, normal)
    squashed = TransformedDistribution(Normal(mean, log_std.exp()), [TanhTransform()])
    close(log_probs, squashed.log_prob(actions).sum(1))


def test_the_squashed_density_sums_to_one_and_is_finite_when_saturated():
    normal = torch.linspace(-6, 6, 4000, dtype=torch.float64)[:, None]
    actions, log_probs = sac.squashed_sample(torch.tensor([0.5]), torch.tensor([-0.5]), normal)
    close(torch.trapezoid(log_probs.exp(), actions[:, 0]), 1, 1e-4)
    assert sac.squashed_sample(torch.tensor([-90.0, 90]), *torch.zeros(2, 2))[1].isfinite()


def test_the_target_by_hand():
    values = sac.soft_value(torch.tensor([[10.0, 10], [20, 4]]), torch.tensor([-2.0, 2]), 0.5)
    close(values, [11, 3])
    close(sac.td_target(torch.ones(2), torch.tensor([0.0, 1]), values, 0.9), [10.9, 1])


@pytest.mark.parametrize(("entropy", "gradient"), [(-2.0, 0), (1.0, 3), (-3.0, -1)])
def test_the_temperature_falls_only_while_entropy_is_above_its_target(entropy, gradient):
    log_alpha = torch.tensor(0.3, requires_grad=True)
    sac.temperature_loss(log_alpha, entropy, 2).backward()
    close(log_alpha.grad, gradient)


def test_the_target_uses_the_slow_critics_and_the_actor_the_trained_ones(monkeypatch):
    config = sac.Config(temperature=0.3, tau=0.25, hidden=8)
    learner = sac.Learner(sac.make_policy(toy_envs.Aim(), config), config)
    torch.nn.init.constant_(learner.target_critics[0].network[4].bias, 5)
    actor, slow = deepcopy(learner.actor), deepcopy(learner.target_critics)
    draws, values = spy(monkeypatch, sac, "squashed_sample"), spy(monkeypatch, sac, "soft_value")
    obs, actions, next_obs = torch.rand(3, 6, 2)
    learner.update([x.numpy() for x in [obs, actions, torch.ones(6), next_obs, torch.zeros(6)]])
    for draw, value, seen, critics in zip(draws, values, [next_obs, obs], [slow, learner.critics]):
        close(draw.mean, actor(seen)[0])
        close(value.q, torch.stack([critic(seen, draw.result[0]) for critic in critics]))
        close(value.log_probs, draw.result[1])
        close(value.alpha, 0.3)
    assert len(values) == 2
    trained, followed = learner.critics[0].network[4], learner.target_critics[0].network[4]
    close(followed.bias, 0.75 * 5 + 0.25 * trained.bias.detach())


def test_updates_start_after_the_warmup_and_may_be_fractions(monkeypatch):
    updates = spy(monkeypatch, sac.Learner, "update")
    iterate(sac, "Counter-v0", 4, hidden=8, warmup=5, updates_per_step=0.5)
    assert len(updates) == 4
    obs, _, _, next_obs, terminated = updates[-1].batch
    assert {*zip(obs[:, 0], next_obs[:, 0], terminated)} == {(0, 1, 0), (1, 2, 0), (2, 3, 1)}


# With nothing to choose, π is nearly uniform on ±1, and each later step earns α ln 2 more.
@pytest.mark.parametrize(("terminates", "value"), [(False, 2 + np.log(2)), (True, 1)])
def test_the_critic_bootstraps_through_time_outs(terminates, value):
    options = dict(gamma=0.5, tau=0.3, critic_step_size=0.03, step_size=0.003, **SMALL)
    options |= dict(temperature=1.0, tune_temperature=False)
    row, policy = iterate(sac, "Toy-v0", 70, dict(terminates=terminates), **options)[-1]
    close(policy.critics[0](torch.ones(1, 1), torch.zeros(1, 1)), [value], 0.15)
    assert row["temperature"] == 1


def test_it_finds_the_best_action_and_the_entropy_meets_its_target():
    options = dict(SMALL, hidden=16, step_size=0.03, critic_step_size=0.02)
    rows, policies = zip(*iterate(sac, "Lopsided-v0", 200, **options))
    close(np.mean([row["entropy"] for row in rows[-40:]]), -2, 0.4)
    close((policies[-1](np.ones(1)) - [720, 0]) / [450, 2], [0, 0], 0.2)


def test_a_sampling_policy_draws_from_pi_and_leaves_trainings_random_numbers_alone():
    config = sac.Config(hidden=8, eval_actions="sampled")
    policy = sac.make_policy(toy_envs.Follow(), config)
    torch.nn.init.zeros_(policy.actor.network[4].weight)
    policy.actor.network[4].bias.data[:] = torch.tensor([0.3, np.log(0.5)])
    before = torch.get_rng_state()
    u = np.arctanh([policy(np.ones(1)) for _ in range(1000)])
    close([u.mean(), u.std()], [0.3, 0.5], 0.05)
    assert torch.get_rng_state().equal(before)
    for way, samples in [("auto", True), ("greedy", False)]:
        config.eval_actions = way
        loaded = sac.make_policy(toy_envs.Follow(), config, policy.state())
        assert (loaded(np.ones(1)) != pytest.approx(np.tanh(0.3))) == loaded.samples == samples


@pytest.mark.parametrize("sign", [1, -1])
def test_the_saved_policy_samples_only_where_that_is_better(sign):
    env = toy_envs.Toy(length=5, reward=lambda action: sign * abs(float(action[0])))
    config = sac.Config(hidden=8)
    policy = sac.make_policy(env, config)
    torch.nn.init.zeros_(policy.actor.network[4].weight)
    torch.nn.init.zeros_(policy.actor.network[4].bias)
    assert sac.challenge(env, config, policy, policy).samples == (sign == 1)
