import ars_dqn
import numpy as np
import own_tasks
import pytest
import torch
import toy_envs
from helpers import close, iterate, read_log, spy

SMALL = dict(directions=2, top=1, hidden=16, minibatch=32, eval_episodes=2)


def test_the_step_by_hand():
    directions = np.eye(3)[:, None]
    returns = np.array([[5.0, 1.0], [0.0, 2.0], [1.0, 5.0]])  # the kept four have a spread of 2
    close(ars_dqn.ars_step(directions, returns, 2, 0.1), [[0.1, 0, -0.1]])
    close(ars_dqn.ars_step(directions, np.ones((3, 2)), 2, 0.1), [[0, 0, 0]])


def test_one_network_chooses_and_the_other_values():
    fast, slow = torch.tensor([[1.0, 2.0]] * 2), torch.tensor([[30.0, 10.0]] * 2)
    values = ars_dqn.next_value(fast, slow)
    close(ars_dqn.td_target(torch.ones(2), torch.tensor([0.0, 1.0]), values, 0.5), [6, 1])


@pytest.mark.parametrize(("terminates", "values"), [(True, [1, 0, 0]), (False, [2, 1, 1])])
def test_q_meets_the_bellman_equation_and_bootstraps_through_time_outs(terminates, values):
    options = dict(gamma=0.5, tau=0.2, critic_step_size=0.01, hidden=16, weight_decay=0)
    task = dict(terminates=terminates)
    ((_, policy),) = iterate(ars_dqn, "Offset-v0", 1, task, updates_per_step=10, **options)
    close(policy.network(torch.ones(1)), values, 0.03)
    assert policy(np.ones(1)) == -1


def test_the_teacher_plays_both_signs_and_q_is_scaled_by_all_that_it_saw(monkeypatch):
    plays, steps = spy(monkeypatch, ars_dqn, "rollout"), spy(monkeypatch, ars_dqn, "ars_step")
    updates = spy(monkeypatch, ars_dqn.Learner, "update")
    *_, (_, policy) = iterate(ars_dqn, "Pick-v0", 2, **SMALL)
    for delta, plus, minus in zip(steps[1].directions, plays[4::2], plays[5::2]):
        close([plus.theta, minus.theta], steps[0].result + np.array([0.3 * delta, -0.3 * delta]))
        assert plus.seed == minus.seed
    close(steps[1].returns.ravel(), [play.result[1] for play in plays[4:]])
    close(policy.teacher, steps[0].result + steps[1].result)
    seen = np.concatenate([play.result[0] for play in plays])
    close(policy.network[0](ars_dqn.tensor(seen)), (seen - seen.mean(0)) / seen.std(0), 1e-5)
    assert len(updates) == 8


def test_only_ars_fills_the_buffer_and_the_dqn_cannot_sway_it(monkeypatch, no_pictures):
    added = spy(monkeypatch, ars_dqn.ReplayBuffer, "add")
    rows = read_log(ars_dqn.run(ars_dqn.Config("Pick-v0", steps=40, **SMALL)))
    assert [row["steps"] for row in rows] == ["20", "40"] and len(added) == 40
    assert all(row["dqn_return"] == row["eval_return"] != "" for row in rows)
    others = iterate(ars_dqn, "Pick-v0", 2, critic_step_size=1.0, **SMALL)
    assert [row["train_return"] for row, _ in others] == [float(x["train_return"]) for x in rows]


def test_the_dqn_learns_from_a_teacher_that_never_does():
    config = ars_dqn.Config(steps=1000, step_size=0, gamma=0.3, critic_step_size=0.01, **SMALL)
    *_, (_, policy) = ars_dqn.train(env := toy_envs.Pick(), config)
    assert not policy.teacher.any()
    assert ars_dqn.evaluate(env, policy, list(range(50)))["eval_return"].mean() > 4


def test_continuous_actions_are_refused():
    with pytest.raises(ValueError, match="needs Discrete actions"):
        next(ars_dqn.train(toy_envs.Follow(), ars_dqn.Config()))


def test_it_learns_whatever_the_level_and_the_size_of_the_rewards():
    *_, (_, policy) = ars_dqn.train(
        own_tasks.Nudge(times=10, plus=-100), ars_dqn.Config(steps=3000)
    )
    assert ars_dqn.evaluate(own_tasks.Nudge(), policy, list(range(10)))["eval_return"].mean() > 17
    middle, edge = policy.network(torch.tensor([[0.0], [1.0]])).amax(1)
    assert 0.5 < (middle - edge) / 10 < 5  # the way back from an edge costs 1.5


def test_decay_spares_the_mean_value_and_shrinks_as_much_however_q_is_sized():
    config = ars_dqn.Config(gamma=0.0)
    learner = ars_dqn.Learner(ars_dqn.make_policy(toy_envs.Offset(), config), config)
    ones, rewards = np.ones((2, 1), np.float32), np.float32([-900, -1100])
    ars_dqn.size_critic(learner, [ones, 0 * rewards, rewards, ones, 0 * rewards])
    close(
        [x(torch.ones(1))[0].item() for x in [learner.critic, learner.target_critic]], [-1000] * 2
    )
    groups = learner.optimizer.param_groups
    close([group["lr"] for group in groups], [0.001, 0.1, 0.1])
    close([group["lr"] * group["weight_decay"] for group in groups], [0.0005, 0.0005, 0])
