"""What reaches each equation from DDPG's `train`, in both forms."""

from functools import partial

import numpy as np
import pytest
from helpers import both_forms, close, is_short, iterate, spy

import ddpg_quadcopter as ddpg


@pytest.fixture
def eagerly():
    ddpg.tensorflow().config.run_functions_eagerly(True)
    yield
    ddpg.tensorflow().config.run_functions_eagerly(False)


def networks(form, learner, prefix):
    """The actor and the critic as functions, and their weights as one vector."""
    actor, critic = (getattr(learner, prefix + name) for name in ["actor", "critic"])
    if is_short(form):
        weights = np.concatenate(actor.get_weights() + critic.get_weights(), None)
        return actor, lambda *inputs: critic([np.asarray(x) for x in inputs]), weights
    return partial(learner.act, actor), partial(learner.q, critic), np.append(actor, critic)


@both_forms("ddpg_quadcopter")
@pytest.mark.parametrize("terminates", [True, False])
def test_an_update_gets_n_step_targets_from_the_slow_copies(form, terminates, monkeypatch, eagerly):
    names = ["td_target", "critic_loss", "actor_loss"]
    targets, errors, climbs = (spy(monkeypatch, form, name) for name in names)
    update, seen = getattr(form.Learner.update, "python_function", form.Learner.update), []

    def checking_update(self, batch):
        obs, actions, returns, discounts, next_obs = map(np.array, batch)
        slow_actor, slow_critic, old = networks(form, self, "slow_")
        next_q = slow_critic(next_obs, slow_actor(next_obs))
        q = networks(form, self, "")[1](obs, actions)
        result = update(self, batch)
        close([*vars(targets[-1]).values()][:3], [returns, discounts, next_q])
        close([errors[-1].q, errors[-1].targets], [q, targets[-1].result])
        close(climbs[-1].obs, obs)
        close(networks(form, self, "slow_")[2], 0.7 * old + 0.3 * networks(form, self, "")[2])
        seen.extend(np.column_stack([obs, returns, discounts, next_obs]).tolist())
        return result

    monkeypatch.setattr(form.Learner, "update", checking_update)
    options = dict(gamma=0.5, n_step=2, tau=0.3, warmup=6, minibatch=16, hidden=4, step_size=0.05)
    options |= {} if is_short(form) else {"updates_per_step": 17.0, "critic_step_size": 0.05}
    iterate(form, "Counter-v0", 2, {"terminates": terminates}, **options)
    alive = not terminates
    expected = {(0, 1.5, 0.25, 2), (1, 1.5, 0.25 * alive, 3), (2, 1, 0.5 * alive, 3)}
    assert set(map(tuple, seen)) == expected and len(targets) == (3 if is_short(form) else 50)


@both_forms("ddpg_quadcopter")
def test_the_noise_drifts_within_an_episode_and_starts_again_at_a_reset(form, monkeypatch):
    noises, episodes = (spy(monkeypatch, form, name) for name in ["ou_step", "n_step_returns"])
    iterate(form, "Ramp-v0", 2, noise=0.07)
    for steps, episode in zip([noises[:3], noises[3:]], episodes, strict=True):
        close([x.x for x in steps], [[0], steps[0].result, steps[1].result])
        # The untrained actor is near 0, so the reward shows the noise that was played.
        close(episode.rewards - [1, 2, 3], [x.result.item() for x in steps], 0.03)
        assert {x.sigma for x in steps} == {0.07}
