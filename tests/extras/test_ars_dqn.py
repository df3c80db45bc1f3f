import numpy as np
import pytest
import torch
import toy_envs
from helpers import close, iterate, spy
from learning_checks import GOOD, mean_return

from minimal.extras import ars_dqn

SMALL = dict(directions=2, top=1, hidden=16, minibatch=32, eval_episodes=2)


def test_the_step_by_hand():
    directions = np.eye(3)[:, None]
    returns = np.array([[5.0, 1.0], [0.0, 2.0], [1.0, 5.0]])  # the kept four have a spread of 2
    close(ars_dqn.ars_step(directions, returns, 2, 0.1), [[0.1, 0, -0.1]])
    close(ars_dqn.ars_step(directions, np.ones((3, 2)), 2, 0.1), [[0, 0, 0]])


def test_one_network_chooses_and_the_other_values():
    fast, slow = torch.tensor([[1.0, 2.0]] * 2), torch.tensor([[30.0, 10.0]] * 2)
    targets = ars_dqn.td_target(torch.ones(2), torch.tensor([0.0, 1.0]), fast, slow, 0.5)
    close(targets, [6, 1])


@pytest.mark.parametrize(("terminates", "values"), [(True, [1, 0, 0]), (False, [2, 1, 1])])
def test_q_meets_the_bellman_equation_and_bootstraps_through_time_outs(terminates, values):
    env = toy_envs.Offset(terminates=terminates)
    config = ars_dqn.Config(gamma=0.5, tau=0.2, critic_step_size=0.01, hidden=16, weight_decay=0)
    torch.manual_seed(0)
    dqn, memory = ars_dqn.DQN(env, config), []
    for action in [-1, 0, 1]:
        ars_dqn.rollout(env, env.action_space, lambda _, action=action: action, 0, memory)
    for _ in range(300):
        dqn.update(memory)
    close(dqn.q(torch.ones(1)), values, 0.03)


def test_only_ars_fills_the_memory_and_the_dqn_cannot_sway_it(monkeypatch):
    plays = spy(monkeypatch, ars_dqn, "rollout")
    rows = [row for row, _ in iterate(ars_dqn, "Pick-v0", 2, **SMALL)]
    assert [row["steps"] for row in rows] == [20, 40] and len(plays[0].memory) == 40
    greedy = [x for x in plays if x.policy.func is ars_dqn.greedy_policy]
    assert len(greedy) == 4 and not any(x.memory is plays[0].memory for x in greedy)
    assert rows[1]["dqn_return"] == np.mean([x.result for x in greedy[2:]])
    others = iterate(ars_dqn, "Pick-v0", 2, critic_step_size=1.0, **SMALL)
    assert [row["train_return"] for row, _ in others] == [row["train_return"] for row in rows]


def test_the_dqn_learns_from_a_teacher_that_never_does():
    config = ars_dqn.Config(steps=1000, step_size=0, gamma=0.3, critic_step_size=0.01, **SMALL)
    *_, (_, policy) = ars_dqn.train(toy_envs.Pick(), config)
    assert mean_return("Pick", policy) > GOOD


def test_continuous_actions_are_refused():
    with pytest.raises(AssertionError, match="is not Discrete"):
        next(ars_dqn.train(toy_envs.Follow(), ars_dqn.Config()))
