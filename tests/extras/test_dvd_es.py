import dvd_es
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import close
from hypothesis import given
from hypothesis import strategies as st


def test_the_determinant_of_two_and_three_agents():
    close(dvd_es.determinant(np.array([[0.0, 0], [1, 3]]), 2), 1 - np.exp(-5 / 4))
    near, far = np.exp(-0.5), np.exp(-2)
    line = np.array([[0.0], [1], [2]])
    close(dvd_es.determinant(line, 1), 1 - 2 * near**2 - far**2 + 2 * near**2 * far)
    close(dvd_es.determinant(line[[0, 2, 2]], 1), 0)  # one pair of twins is enough
    close(dvd_es.determinant(100 * line, 1), 1)


def test_an_embedding_is_what_the_policy_does():
    states = np.array([[0.0, np.log(3)], [50, 900]])
    close(dvd_es.embedding(lambda x: x, states, True), [0.25, 0.75, 0, 1])
    close(dvd_es.embedding(lambda x: x, states, False), [0, 0.8, 1, 1])


def test_the_blend_by_hand():
    returns, volumes = np.array([[[5.0, 5], [1, 1]]]), np.array([[0.0, 1e-9]])
    close(dvd_es.blend(returns, volumes, 0.25), [[[0.5, 0.5], [-0.5, -0.5]]])
    close(dvd_es.blend(returns, 1e-200 * volumes, 1), [[[-1, -1], [1, 1]]])  # many agents
    close(dvd_es.blend(returns, 0 * volumes, 0.5), [[[0.5, 0.5], [-0.5, -0.5]]])


def test_thompson_sampling_matches_the_integral():
    # A Beta(2, 1) draw has mean 2/3, which is the chance that it beats a uniform one.
    rng, outcomes = np.random.default_rng(0), np.array([[0, 0], [0, 1]])
    close(np.mean([dvd_es.thompson_draw(outcomes, rng) for _ in range(5000)]), 2 / 3, 0.02)


def test_the_bandit_credits_the_arm_that_made_the_update():
    config = dvd_es.Config("Follow-v0", steps=1500, pairs=2, eval_episodes=1)
    rows, states = zip(*dvd_es.train(config))
    expected = np.zeros((2, 2))
    leads = [row["lead_return"] for row in rows]
    for i, row in enumerate(rows[:-1], 1):
        expected[int(row["lambda"] > 0), int(leads[i] > max(leads[:i]))] += 0.9 ** (
            len(rows) - 1 - i
        )
    close(states[-1]["outcomes"], expected)
    assert {row["lambda"] for row in rows} == {0, 0.5}


def test_diversity_alone_drives_agents_apart_and_none_leaves_them_still():
    for diversity, grows in [(1.0, True), (0.0, False)]:  # every return ties
        config = dvd_es.Config("Toy-v0", steps=1500, population=3, diversity=diversity)
        rows, states = zip(*dvd_es.train(config))
        assert (rows[-1]["determinant"] > 0.05) == grows
        assert (states[0]["agents"] != states[-1]["agents"]).any() == grows


@pytest.mark.parametrize("diversity", [-0.1, 1.1, np.nan])
def test_a_bad_diversity_is_named(diversity):
    with pytest.raises(ValueError, match="--diversity"):
        dvd_es.Config(diversity=diversity)


def test_the_wall_is_a_valid_task():
    check_env(env := gym.make("Wall-v0").unwrapped, skip_render_check=True)
    assert env.render().std() > 5


@given(st.integers(0, 10**6))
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


def test_gets_round_the_wall_and_draws_the_paths():
    folder = dvd_es.run(dvd_es.preset("Wall-v0", goal=-250, eval_every=20_000, eval_episodes=2))
    assert dvd_es.load(folder)[1]["best_return"] >= -250 and (folder / "paths.png").exists()
