import json

import gymnasium as gym
import numpy as np
import own_tasks
import pytest
import sync
import tabular_pg
import torch
import toy_envs
from helpers import close, iterate, read_log, source, spy

# Ten slippery steps on a small lake, where even a random walk often arrives.
LAKE = {"desc": ["SFF", "FHG"], "max_episode_steps": 10}


def exact_success(theta=None):
    """From the environment's transition table, with no sampling. With no θ, of the best play."""
    chances, rewards = torch.zeros(6, 4, 6).double(), torch.zeros(6, 4).double()
    for state, actions in gym.make("FrozenLake-v1", **LAKE).unwrapped.P.items():
        for action, outcomes in actions.items():
            for chance, next_state, reward, terminated in outcomes:
                chances[state, action, next_state] += 0 if terminated else chance
                rewards[state, action] += chance * reward
    values = torch.zeros(6).double()
    for _ in range(10):
        q = rewards + chances @ values
        values = q.amax(1) if theta is None else (theta.softmax(1) * q).sum(1)
    return values[0]


def test_the_estimate_is_the_exact_gradient_at_the_look_ahead_point():
    rng = np.random.default_rng(0)
    theta, velocity, baseline = rng.normal(0, 0.5, (6, 4)), rng.normal(0, 1, (6, 4)), rng.random(6)
    config = tabular_pg.Config(batch_episodes=2500, step_size=1)
    start = {"theta": theta, "velocity": velocity, "baseline": baseline / 3}
    _, policy = next(tabular_pg.train(gym.make("FrozenLake-v1", **LAKE), config, state=start))
    exact = []
    for point in theta + 0.95 * velocity, theta:
        point = torch.tensor(point, requires_grad=True)
        exact.append(torch.autograd.grad(exact_success(point), point)[0].numpy())
    estimate = policy.velocity - 0.95 * velocity
    assert abs(estimate - exact[0]).max() < 0.008 < abs(estimate - exact[1]).max()


@pytest.mark.parametrize("momentum", [0.95, 0])
def test_momentum_matches_torch(momentum):
    theta, velocity, curvature = np.array([1.0, -2.0]), np.zeros(2), np.array([1.0, 3.0])
    # torch keeps the look-ahead point as its parameter.
    twin = torch.tensor(theta, requires_grad=True)
    optimizer = torch.optim.SGD([twin], 0.1, momentum, nesterov=momentum > 0)
    for _ in range(10):
        gradient = -curvature * tabular_pg.look_ahead(theta, velocity, momentum)
        theta, velocity = tabular_pg.nesterov_step(theta, velocity, gradient, 0.1, momentum)
        twin.grad = torch.tensor(curvature) * twin.detach()
        optimizer.step()
        close(tabular_pg.look_ahead(theta, velocity, momentum), twin)


def test_perplexity_and_kl_by_hand():
    uniform, sure = np.zeros((2, 4)), np.array([[0, 0, 0, 0], [2000, 2000, 0, 0]])
    close(tabular_pg.perplexity(sure, np.array([1, 0])), 4)
    close(tabular_pg.perplexity(sure, np.array([3, 3])), 8**0.5)
    close(tabular_pg.table_kl(sure, uniform, np.array([3, 1])), np.log(2) / 4)


def test_the_baseline_is_the_last_batchs_mean_from_each_state(monkeypatch):
    plays = spy(monkeypatch, tabular_pg, "rollout")
    gradients = spy(monkeypatch, tabular_pg, "policy_gradient")
    (_, policy), _ = iterate(tabular_pg, "FrozenLake-v1", 2, LAKE, batch_episodes=40, gamma=0.5)
    # Only the last step of an episode can pay.
    rewards = [play.result.rewards for play in plays]
    to_go = [each[-1] * 0.5 ** np.arange(len(each))[::-1] for each in rewards]
    first, second = np.concatenate(to_go[:40]), np.concatenate(to_go[40:])
    close(gradients[0].advantages, first)
    close(policy.baseline[:4], [first[gradients[0].states == i].mean() for i in range(4)])
    close(gradients[1].advantages, second - policy.baseline[gradients[1].states])
    assert policy.baseline.any()


def test_discrete_spaces_keep_their_starts_whether_flattened_or_not(no_pictures):
    config = tabular_pg.Config("Table-v0", steps=300, eval_episodes=1)
    assert tabular_pg.load_policy(tabular_pg.run(config))(3) == -1
    *_, (_, policy) = tabular_pg.train(toy_envs.Table(), config)
    assert policy(3) == -1 and not policy.theta[0].any()
    with pytest.raises(ValueError, match="the observation 1 is not in"):
        policy(1)


@pytest.mark.parametrize("env", ["CartPole-v1", "Blackjack-v1", "Toy-v0"])
def test_other_spaces_are_refused(env):
    with pytest.raises(ValueError, match="a table needs Discrete"):
        iterate(tabular_pg, env, 1)


def test_it_nears_the_optimum_of_a_small_lake():
    *_, (_, policy) = iterate(tabular_pg, "FrozenLake-v1", 60, LAKE, batch_episodes=20)
    assert exact_success(torch.tensor(policy.theta)) > 0.85 * exact_success()


def test_the_default_step_shrinks_only_for_large_advantages_and_a_given_one_never(monkeypatch):
    steps = spy(monkeypatch, tabular_pg, "nesterov_step")
    iterate(tabular_pg, "FrozenLake-v1", 1, LAKE)
    for step_size in [None, 0.3]:
        env = toy_envs.Offset(reward=lambda _: -50)
        next(tabular_pg.train(env, tabular_pg.Config(step_size=step_size)))
    assert [step.step_size for step in steps] == [0.2, 0.2 / 50, 0.3]


@pytest.mark.parametrize("step_size", [0, -1, np.nan, np.inf])
def test_a_bad_step_size_is_named(step_size):
    with pytest.raises(ValueError, match="step_size"):
        tabular_pg.Config(step_size=step_size)


def test_on_the_corridor_the_saved_policy_is_the_random_optimum(no_pictures, capsys):
    folder = tabular_pg.run(tabular_pg.Config("Switched-v0", steps=30_000, eval_episodes=2))
    assert "sampling its actions" in capsys.readouterr().out
    assert json.loads((folder / "score.json").read_text())["mean"] > -18
    policy = tabular_pg.load_policy(folder)
    right = np.mean([policy(toy_envs.ONE) for _ in range(2000)])
    assert -2 * (2 - right) / (right * (1 - right)) > -12.5  # the exact return; the best is -11.66


def test_where_the_likeliest_action_does_as_well_it_is_the_one_saved(no_pictures):
    folder = tabular_pg.run(tabular_pg.Config("Offset-v0", steps=300, eval_episodes=1))
    assert not any("samples" in name for name in np.load(folder / "checkpoint.npz"))


def test_eval_actions_decides_the_curve_and_the_policy_but_not_training(no_pictures):
    logs = []
    for way, actions in [("greedy", 1), ("sampled", 2)]:
        settings = dict(steps=200, batch_episodes=4, eval_every=1, eval_episodes=3)
        config = tabular_pg.Config("Switched-v0", eval_actions=way, **settings)
        logs.append(read_log(folder := tabular_pg.run(config)))
        assert (logs[-1][0]["eval_return"] == "-60.0") == (way == "greedy")
        _, yielded = next(tabular_pg.train(own_tasks.Switched(), config))
        assert ("samples" in yielded.state()) == (way == "sampled")
        for policy in [yielded, tabular_pg.load_policy(folder)]:
            assert len({policy(toy_envs.ONE) for _ in range(40)}) == actions
    assert [row["kl"] for row in logs[0]] == [row["kl"] for row in logs[1]]


def test_without_the_utils_it_trains_and_names_what_is_wrong():
    cell = {"__name__": "__main__"}
    exec(source("tabular_pg").partition(sync.BEGIN)[0].replace("= 100_000) ->", "= 20) ->"), cell)

    def first(env):
        return next(cell["train"](env, cell["Config"](batch_episodes=3)))

    assert first(toy_envs.Table())[1](3) in toy_envs.Table.action_space
    named = gym.spaces.Dict(place=gym.spaces.Discrete(5))
    row, _ = first(toy_envs.Offset(observation_space=named, obs=lambda: {"place": 4}))
    assert row["steps"] == 3
    for env, words in [
        (toy_envs.Offset(observation_space=named, obs=lambda: {"place": -1}), "-1 is not in"),
        (toy_envs.Offset(reward=lambda _: np.nan), "environment returned NaN"),
        (toy_envs.Offset(length=21), "max_episode_steps"),
    ]:
        with pytest.raises(ValueError, match=words):
            first(env)
