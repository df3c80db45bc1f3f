from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import dvd_es
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import close, iterate, spy


def test_the_determinant_of_two_and_three_agents():
    close(dvd_es.determinant(np.array([[0.0, 0], [1, 3]]), 2), 1 - np.exp(-5 / 4))
    near, far = np.exp(-0.5), np.exp(-2)
    line = np.array([[0.0], [1], [2]])
    close(dvd_es.determinant(line, 1), 1 - 2 * near**2 - far**2 + 2 * near**2 * far)
    close(dvd_es.determinant(line[[0, 2, 2]], 1), 0)  # one pair of twins is enough
    close(dvd_es.determinant(100 * line, 1), 1)


def test_an_embedding_is_what_the_policy_does():
    states = np.array([[0.0, np.log(3)], [50, 900]])
    chooser = SimpleNamespace(outputs=lambda x: x, space=gym.spaces.Discrete(2))
    mover = SimpleNamespace(outputs=lambda x: x, space=gym.spaces.Box(-1, 1, (2,)))
    close(dvd_es.embedding(chooser, states), [0.25, 0.75, 0, 1])
    close(dvd_es.embedding(mover, states), [0, 0.8, 1, 1])


def test_the_blend_by_hand():
    returns, volumes = np.array([[[5.0, 5], [1, 1]]]), np.array([[0.0, 1e-9]])
    close(dvd_es.blend(returns, volumes, 0.25), [[[0.5, 0.5], [-0.5, -0.5]]])
    close(dvd_es.blend(returns, 1e-200 * volumes, 1), [[[-1, -1], [1, 1]]])  # many agents
    close(dvd_es.blend(returns, 0 * volumes, 0.5), [[[0.5, 0.5], [-0.5, -0.5]]])


def test_thompson_sampling_matches_the_integral():
    # A Beta(2, 1) draw has mean 2/3, which is the chance that it beats a uniform one.
    rng, outcomes = np.random.default_rng(0), np.array([[0, 0], [0, 1]])
    close(np.mean([dvd_es.thompson_draw(outcomes, rng) for _ in range(2000)]), 2 / 3, 0.03)


def test_the_bandit_credits_the_arm_that_made_the_update():
    rows, policies = zip(*iterate(dvd_es, "Follow-v0", steps=1500, pairs=2))
    expected = np.zeros((2, 2))
    leads = [row["lead_return"] for row in rows]
    for i, row in enumerate(rows[:-1], 1):
        success = leads[i] > max(leads[:i])
        expected[int(row["lambda"] > 0), int(success)] += 0.9 ** (len(rows) - 1 - i)
    close(policies[-1].outcomes, expected)
    assert {row["lambda"] for row in rows} == {0, 0.5}


def test_diversity_alone_drives_agents_apart_and_none_leaves_them_still():
    for diversity, grows in [(1.0, True), (0.0, False)]:  # every return ties
        run = iterate(dvd_es, "Toy-v0", steps=1500, population=3, diversity=diversity)
        rows, policies = zip(*run)
        assert (rows[-1]["determinant"] > 0.05) == grows
        assert (policies[0].agents != policies[-1].agents).any() == grows


@pytest.mark.parametrize("diversity", [-0.1, 1.1, np.nan])
def test_a_bad_diversity_is_named(diversity):
    with pytest.raises(ValueError, match="diversity"):
        dvd_es.Config(diversity=diversity)


def test_the_wall_is_a_valid_task():
    check_env(env := gym.make("Wall-v0").unwrapped, skip_render_check=True)
    assert env.render().std() > 5


@pytest.mark.parametrize("seed", range(8))
def test_nothing_passes_through_a_wall(seed):
    env, rng = dvd_es.Wall(), np.random.default_rng(seed)
    before = 10 * env.reset(seed=seed)[0]
    for action in rng.choice([-1, 0.3, 1, 5], (12, 2)).repeat(4, axis=0):
        after = 10 * env.step(action)[0]
        corner = after[0], before[1]
        assert all(
            env.free(*x) for x in np.linspace([before, corner], [corner, after], 9).reshape(-1, 2)
        )
        before = after


def test_the_direct_way_is_a_trap_and_a_detour_pays():
    def total(*waypoints):
        env, rewards = gym.make("Wall-v0"), []
        obs, _ = env.reset(seed=0)
        for target in [*np.repeat(waypoints, 7, axis=0), *[(0, 6)] * 50][:50]:
            obs, reward, *_ = env.step(target - 10 * obs)
            rewards.append(reward)
        return sum(rewards)

    assert total((0, 6)) < -300 and total((6, -3), (6, 2)) > -200


def test_what_reaches_each_equation(monkeypatch):
    names = ["rollout", "embedding", "determinant", "blend", "es_gradient", "adam_step"]
    plays, embeds, volumes, blends, gradients, steps = (spy(monkeypatch, dvd_es, x) for x in names)
    settings = dict(population=3, pairs=2, diversity=0.25, length_scale=0.7, noise=0.2, hidden=3)
    ((row, policy),) = iterate(dvd_es, "Follow-v0", 1, step_size=0.04, **settings)
    start = policy.agents - steps[0].result[0]
    played = np.reshape([x.policy.theta for x in plays], (2, 2, 3, -1))
    returns = np.reshape([x.result[1].sum() for x in plays], (2, 2, 3))
    assert [len({x.seed for x in each}) for each in (plays[:6], plays[6:], plays)] == [1, 1, 2]
    assert [x.policy for x in embeds] == [x.policy for x in plays]
    assert all((x.states == embeds[0].states).all() for x in embeds)
    close([x.embeddings for x in volumes], np.reshape([x.result for x in embeds], (4, 3, 20)))
    close(blends[0].returns, returns)
    close(blends[0].determinants.ravel(), [x.result for x in volumes], 0)
    for m, call in enumerate(gradients):
        close(played[:, 0, m], start[m] + 0.2 * call.epsilons)
        close(played[:, 1, m], start[m] - 0.2 * call.epsilons)
        close(call.utilities, blends[0].result[:, :, m])
        close(steps[0].d[m], -call.result / np.linalg.norm(call.result))
    given = volumes[0].length_scale, blends[0].weight, steps[0].t, steps[0].step_size
    assert given == (0.7, 0.25, 1, 0.04) and len(gradients) == 3
    close(policy.theta, policy.agents[returns.mean((0, 1)).argmax()], 0)
    close(policy.mean, np.concatenate([x.result[0] for x in plays]).mean(0))
    assert (row["steps"], row["episodes"]) == (60, 12)


def test_a_resumed_run_is_the_unbroken_one():
    settings = dict(population=2, pairs=2)
    (_, first), *_, (row, last) = iterate(dvd_es, "Follow-v0", 3, **settings)
    config = dvd_es.Config("Follow-v0", **settings)
    _, (again, resumed) = islice(
        dvd_es.train(dvd_es.make_env(config), config, state=first.state()), 2
    )
    np.testing.assert_equal((again, resumed.state()), (row, last.state()))


def test_a_run_draws_every_agents_path(monkeypatch):
    figures = spy(monkeypatch, dvd_es.Figure, "savefig")
    folder = dvd_es.run(dvd_es.preset(steps=1, population=3, pairs=1, eval_episodes=1))
    lengths = [len(line.get_xdata()) for line in figures[-1].self.axes[0].lines]
    assert (folder / "paths.png").exists() and lengths.count(60) == 3


@pytest.mark.parametrize("other_is_better", [True, False])
def test_the_better_of_the_leader_and_the_other_agents_is_saved(
    other_is_better, monkeypatch, no_pictures
):
    def train(env, config):
        policy = dvd_es.make_policy(env, config)
        thetas = np.zeros((2, policy.theta.size))
        thetas[:, -1] = 0.5, 1 if other_is_better else -1  # the last bias is the action
        policy = replace(policy, theta=thetas[0], agents=thetas)
        yield {"steps": 1, "episodes": 1, "train_return": 0}, policy

    monkeypatch.setattr(dvd_es, "train", train)
    monkeypatch.delattr(dvd_es, "draw_pictures")
    config = dvd_es.Config("own_tasks:Fading-v0", steps=1, env_kwargs='{"episodes": 1e6}')
    close(dvd_es.load_policy(dvd_es.run(config))(np.ones(1)), [1 if other_is_better else 0.5])
