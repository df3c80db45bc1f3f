"""Each critic copes with returns that are far from 0, or far apart."""

from importlib import import_module

import numpy as np
import own_tasks
import pytest
from helpers import close, spy

SIZED = ["ddpg_quadcopter", "dqn", "erl"]
# Short runs. The networks, the learning rates and the discounts are the defaults.
BUDGETS = {
    "ddpg_quadcopter": dict(steps=1200, warmup=400),
    "dqn": dict(steps=4000, warmup=400, update_every=2, minibatch=64),
    "td3": dict(steps=1500, warmup=400, minibatch=64),
    "sac": dict(steps=1000, warmup=400),
    "erl": dict(steps=2400, warmup=400, mode="rl", updates_per_step=1.0, minibatch=64),
    "ppo": dict(steps=3000, batch_steps=300),
}


@pytest.mark.parametrize("name", SIZED)
@pytest.mark.parametrize(("reward", "gamma", "q"), [(-6, 0.98, 0), (1, 0.9, 4), (2, 0, -3)])
def test_a_constant_reward_gives_the_geometric_series(name, reward, gamma, q):
    errors, discounts = np.full(5, reward + gamma * q - q), np.full(5, gamma)
    shift, spread = import_module(name).level_and_spread(errors, discounts)
    close([q + shift, spread], [sum(reward * gamma**t for t in range(2000)), 1])


@pytest.mark.parametrize("name", SIZED)
def test_with_terminations_the_level_is_where_repeated_targets_settle(name):
    rng = np.random.default_rng(0)
    rewards, discounts = rng.normal(-5, 3, 200), 0.9 * (rng.random(200) > 0.2)
    q = 0.0  # one value for every state, fitted to its targets again and again
    for _ in range(200):
        q = np.mean(rewards + discounts * q)
    left_over = rewards + discounts * q - q
    close(import_module(name).level_and_spread(rewards, discounts), [q, left_over.std()])


@pytest.mark.parametrize("name", SIZED)
def test_the_level_is_finite_without_a_discount(name):
    close(import_module(name).level_and_spread(np.ones(3), np.ones(3)), [1000, 1])


@pytest.mark.parametrize("name", SIZED)
@pytest.mark.parametrize("terminates", [False, True])
def test_both_copies_of_each_critic_are_sized_once_when_the_warm_up_ends(
    name, terminates, monkeypatch
):
    script = import_module(name)
    calls, figures = (spy(monkeypatch, script, x) for x in ["size_critic", "level_and_spread"])
    monkeypatch.setattr(script.Learner, "update", lambda *_: None)
    monkeypatch.setattr(script, "compile_updates", lambda _: None, raising=False)
    env = task_for(name)(length=1, terminates=terminates, times=100, plus=-10_000)
    options = {"erl": dict(mode="rl"), "ddpg_quadcopter": dict(updates_per_step=0.01)}
    config = script.Config(steps=40, warmup=30, gamma=0.5, **options.get(name, {}))
    sized = [len(calls) for _ in script.train(env, config)]
    assert sized == [0] * 29 + [1] * 11

    learner, spread = calls[0].learner, figures[0].result[1]
    obs = np.zeros((1, 1), np.float32)
    if name == "ddpg_quadcopter":
        levels = [x([obs, obs]).numpy() for x in [learner.critic, learner.target_critic]]
        adams = learner.critic_optimizer.hidden, learner.critic_optimizer.output
        rates = [float(adam.learning_rate) for adam in adams]
    elif name == "dqn":
        levels = [x(script.tensor(obs)).detach() for x in [learner.critic, learner.target_critic]]
        rates = [group["lr"] for group in learner.optimizer.param_groups]
    else:
        critics = [*learner.critics, *learner.target_critics]
        levels = [x(script.tensor(obs), script.tensor(obs)).detach() for x in critics]
        rates = [group["lr"] for group in learner.critic_optimizer.param_groups]
    rewards = calls[0].batch[2]
    assert np.ptp(rewards) > 50
    expected = rewards.mean() * (1 if terminates else 2)
    close(np.ravel(levels), np.full(np.size(levels), expected), 3)
    close([spread, rates[1] / rates[0]], [rewards.std()] * 2, 1)


def test_erl_leaves_its_critics_near_zero_on_pendulum(monkeypatch):
    erl = import_module("erl")
    asked, sized = (spy(monkeypatch, erl, name) for name in ["size_critic", "size_outputs"])
    config = erl.preset("Pendulum-v1", updates_per_step=0.001)
    next(erl.train(erl.make_env(config), config))
    assert len(asked) == 1 and not sized


def test_dqn_starts_at_zero_where_no_reward_is_paid(monkeypatch):
    dqn = import_module("dqn")
    monkeypatch.setattr(dqn.Learner, "update", lambda *_: None)
    env = own_tasks.Nudge(times=0)
    *_, (_, policy) = dqn.train(env, dqn.Config(steps=200, warmup=100))
    assert abs(policy.network(dqn.tensor(np.linspace(-1, 1, 9)[:, None])).mean()) < 0.3


def task_for(name):
    return own_tasks.Nudge if name == "dqn" else own_tasks.Puck


def value(name, policy, x):
    """What the critic predicts for a puck at x, if the policy plays from there."""
    script, obs = import_module(name), np.float32([[x]])
    if name == "dqn":
        return policy.network(script.tensor(obs)).max().item()
    if name == "ppo":  # its critic predicts the return of scaled rewards
        return policy.critic(script.tensor(obs)).item() * policy.return_stats.std.item()
    action = policy(obs[0])[None]
    if name == "ddpg_quadcopter":
        critic = script.make_critic(policy.env, policy.config)
        critic.set_weights(policy.critic_weights)
        return critic([obs, action]).numpy().item()
    return policy.critics[0](script.tensor(obs), script.tensor(action)).item()


@pytest.mark.parametrize("name", BUDGETS)
def test_it_learns_whatever_the_level_and_the_size_of_the_rewards(name):
    script, task = import_module(name), task_for(name)
    *_, (_, policy) = script.train(task(times=10, plus=-100), script.Config(**BUDGETS[name]))
    returns = script.evaluate(task(), policy, list(range(10)))["eval_return"]
    assert returns.mean() > 14, "standing still scores about 10, and the best policy 19"
    # From an edge, the best policy loses 0.75 + 0.5 + 0.25 on its way to the middle.
    for edge in [-1, 1]:
        assert 0.25 < (value(name, policy, 0) - value(name, policy, edge)) / 10 < 10
