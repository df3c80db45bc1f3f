from copy import deepcopy

import numpy as np
import pytest
import td3
import torch
import toy_envs
from helpers import close, iterate, spy
from marking.judging import checks_of


@pytest.mark.parametrize("check", checks_of("td3"))
def test_equations(check):
    checks_of("td3")[check].run(td3)


def weights(*networks):
    return torch.cat([w.ravel() for network in networks for w in network.parameters()])


@pytest.mark.parametrize("terminates", [True, False])
@pytest.mark.parametrize(("twin", "delay", "smoothing"), [(True, 3, 0.3), (False, 1, 0.0)])
def test_what_reaches_the_target_with_each_cure_on_and_off(
    terminates, twin, delay, smoothing, monkeypatch
):
    smooths, targets = (spy(monkeypatch, td3, name) for name in ["smooth", "td_target"])
    update, moves = td3.Learner.update, []

    def checking_update(self, batch):
        obs, actions = map(torch.tensor, batch[:2])
        before = deepcopy(self)
        update(self, batch)
        close(smooths[-1].actions, before.target_actor(obs + 1))
        next_actions, target = torch.tensor(smooths[-1].result), targets[-1]
        first, last = (before.target_critics[i](obs + 1, next_actions) for i in [0, -1])
        close(target.next_q, torch.minimum(first, last))
        assert torch.equal(first, last) != twin
        close(target.rewards, (obs + 1 + actions)[:, 0], 1e-5)
        close(target.terminated, (obs[:, 0] == 2) & terminates)
        q = np.array([x(obs, actions).detach() for x in before.critics])
        close([*self.log.values()], [((q - target.result) ** 2).mean(), q[0].mean()])
        assert not any(
            map(torch.equal, map(weights, before.critics), map(weights, self.critics))
        ), "each critic learns"
        moves.append(not torch.equal(weights(self.actor), weights(before.actor)))
        old, tau = weights(before.target_actor, before.target_critics), 0.3 * moves[-1]
        expected = (1 - tau) * old + tau * weights(self.actor, self.critics)
        close(weights(self.target_actor, self.target_critics), expected)

    monkeypatch.setattr(td3.Learner, "update", checking_update)
    settings = dict(twin=twin, delay=delay, smoothing=smoothing, warmup=4, update_every=1)
    iterate(td3, "Ramp-v0", 3, {"terminates": terminates}, gamma=0.5, tau=0.3, **settings)
    assert moves == [i % delay == 0 for i in range(1, 7)]
    assert {(*set(x.gamma), y.smoothing) for x, y in zip(targets, smooths)} == {(0.5, smoothing)}


@pytest.mark.parametrize("terminates", [True, False])
@pytest.mark.parametrize("n", [1, 2, 5])
def test_each_step_is_stored_once_with_up_to_n_rewards_of_its_own_episode(
    n, terminates, monkeypatch
):
    added = spy(monkeypatch, td3.ReplayBuffer, "add")
    iterate(td3, "Ramp-v0", 2, {"terminates": terminates}, gamma=0.5, n_step=n)
    # An episode passes through the states 0 to 3, and a step pays its next state plus its action.
    for episode in np.reshape([np.hstack(x.transition) for x in added], (2, 3, 6)):
        actions = episode[:, 1]
        rewards = np.arange(1, 4) + actions
        for t, stored in enumerate(episode):
            end = min(t + n, 3)
            total = rewards[t:end] @ 0.5 ** np.arange(end - t)
            close(stored, [t, actions[t], total, end, terminates and end == 3, 0.5 ** (end - t)])


def test_the_warm_up_is_uniform_and_then_noise_surrounds_the_actor(monkeypatch):
    plays = spy(monkeypatch, td3, "to_env")
    settings = dict(steps=1000, warmup=500, noise=0.05, update_every=10**6)
    *_, (_, policy) = td3.train(toy_envs.Toy(length=100), td3.Config(**settings))
    early, late = np.reshape([play.action for play in plays], (2, 500))
    close([early.mean(), early.std()], [0, 3**-0.5], 0.08)  # three standard errors
    close([late.mean(), late.std()], [policy(np.ones(1)).item(), 0.05], 0.01)


@pytest.mark.parametrize(("terminates", "value"), [(True, 1), (False, 2)])
def test_the_critics_bootstrap_through_time_outs(terminates, value):
    settings = dict(steps=250, warmup=10, update_every=1, tau=0.3, minibatch=16, hidden=16)
    config = td3.Config(gamma=0.5, step_size=0.01, **settings)
    *_, (row, _) = td3.train(toy_envs.Toy(terminates=terminates), config)
    close(row["mean_q"], value, 0.05)
