import math
from functools import partial
from importlib import import_module

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import ROOT, close, equation, final_state, holds, is_short, python, read_log, score
from hypothesis import given
from hypothesis import strategies as st
from replay_checks import check_n_step_returns, check_ou_step, check_polyak

import ddpg_quadcopter as ddpg

OFF, HOVER = [-1] * 4, [0] * 4


def fly(form, action, seconds, pose=(0, 0, 5000, 0, 0, 0), velocity=0, rates=0, **constants):
    env = form.Quadcopter()
    vars(env).update(constants)
    env.reset()
    env.state[:3], env.state[6:10] = pose[:3], form.quaternion(*pose[3:])
    env.state[3:6], env.state[10:] = velocity, rates
    for _ in range(round(seconds / env.dt)):
        env.step(np.array(action))
    return env.state


@equation("Quadcopter.derivative")
def test_free_fall_and_terminal_speed(form):
    close(fly(form, OFF, 2, drag=0)[2] - 5000, -9.81 * 2**2 / 2, what="height lost with no drag")
    terminal = math.sqrt(0.5 * 9.81 / form.Quadcopter.drag)
    for seconds in (1, 15):
        close(
            fly(form, OFF, seconds)[5],
            -terminal * math.tanh(9.81 * seconds / terminal),
            what="speed",
        )


@equation("Quadcopter.derivative")
def test_hover_thrust_holds_height(form):
    close(fly(form, HOVER, 3, pose=(0, 0, 1, 0, 0, 0)), [0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0])


@equation("Quadcopter.derivative")
def test_torque_on_three_axes(form):
    extra = 0.1 * 0.5 * 9.81 / 4  # newtons, for a command of 0.1
    for action, spin_up in [
        ([0, 0.1, 0, -0.1], [2 * extra * 0.17 / 3.65e-3, 0, 0]),  # the left side lifts
        ([-0.1, 0, 0.1, 0], [0, 2 * extra * 0.17 / 3.68e-3, 0]),  # the nose dips
        ([0.1, -0.1, 0.1, -0.1], [0, 0, 4 * extra * 1.36e-7 / 5.57e-6 / 7.03e-3]),
    ]:
        close(fly(form, action, 0.1, spin_drag=0)[10:] / 0.1, spin_up, what="angular acceleration")


@equation("Quadcopter.derivative")
def test_coasting_is_the_same_in_a_mirror(form):
    there, back = (fly(form, HOVER, 1, velocity=[3 * x, -4 * x, 0]) for x in (1, -1))
    close(there[[0, 1, 3, 4]], -back[[0, 1, 3, 4]], what="a mirror image,")
    close(there[3:5], np.array([3, -4]) / (1 + form.Quadcopter.drag / 0.5 * 5), what="velocity")
    slowed = -5 / (1 + form.Quadcopter.spin_drag / 7.03e-3 * 5)
    close(fly(form, HOVER, 1, rates=[0, 0, -5])[12], slowed, what="yaw rate")


@equation("Quadcopter.derivative")
def test_a_quarter_turn_of_yaw_turns_the_thrust(form):
    push = 9.81 * math.sin(0.3)
    for angles, expected in [
        ((0, 0.3, 0), [push, 0]),
        ((0, 0.3, math.pi / 2), [0, push]),
        ((0.3, 0, 0), [0, -push]),
    ]:
        close(fly(form, HOVER, 1, pose=(0, 0, 50, *angles), drag=0)[3:5], expected, what="velocity")


@equation("Quadcopter.derivative")
def test_angular_momentum_is_kept_without_torque(form):
    states = [
        fly(form, OFF, t, (0, 0, 500, 1, 2, 3), rates=[3, -2, 4], spin_drag=0) for t in (0, 2)
    ]
    before, after = (form.rotation(s[6:10]) @ (form.Quadcopter.inertia * s[10:]) for s in states)
    close(after, before, what="angular momentum")
    holds(abs(states[1][10:] - states[0][10:]).max() > 1, "rates that precess", states[1][10:])


@pytest.mark.parametrize("ending", ["time-out", "crash", "landing"])
def test_both_forms_fly_the_same_path(ending):
    crafts = [ddpg.Quadcopter(), import_module("minimal.ddpg_quadcopter").Quadcopter()]
    rng = np.random.default_rng(0)
    np.testing.assert_equal(*(craft.reset(seed=3) for craft in crafts))
    for craft in crafts:
        craft.state[2] = {"time-out": 200, "crash": 2, "landing": 0.01}[ending]
    terminated = truncated = False
    while not (terminated or truncated):
        action = rng.uniform(-0.4, 0.2, 4) if ending != "landing" else rng.uniform(-0.3, -0.29, 4)
        full, short = (craft.step(action) for craft in crafts)
        np.testing.assert_equal(full, short)
        terminated, truncated = full[2:4]
    assert terminated == (ending == "crash") and (crafts[1].state[2] == 0) == (ending != "time-out")


def test_attitude_is_yaw_then_pitch_then_roll():
    def turn(angle, i, j):
        matrix = np.eye(3)
        matrix[[i, j, j, i], [i, j, i, j]] = np.array([1, 1, 1, -1]) * np.repeat(
            [np.cos(angle), np.sin(angle)], 2
        )
        return matrix

    expected = turn(2.5, 0, 1) @ turn(-0.7, 2, 0) @ turn(0.4, 1, 2)
    close(ddpg.rotation(ddpg.quaternion(0.4, -0.7, 2.5)), expected)


@given(st.lists(st.sampled_from([-1e9, -1, 0, 1, math.inf]), min_size=4, max_size=4))
def test_finite_under_any_action(action):
    state = fly(ddpg, action, 4)
    assert np.isfinite(state).all() and abs(state[10:]).max() < 100
    close(np.linalg.norm(state[6:10]), 1)


@pytest.mark.parametrize("name", ["Quadcopter-v0", "QuadcopterTakeoff-v0"])
def test_check_env_and_a_constant_command_fails(name):
    check_env((env := gym.make(name)).unwrapped)
    arrivals = 0
    for seed in range(10):
        env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            _, _, terminated, truncated, info = env.step(np.zeros(4, np.float32))
        arrivals += info["distance"] < 0.25
    assert arrivals == 0


def test_a_crash_terminates_a_time_out_truncates_and_flying_pays_more():
    def outcome(action, **options):
        env, steps = gym.make("Quadcopter-v0", **options), []
        env.reset()
        while not (steps and any(steps[-1][1:3])):
            steps.append(env.step(np.float32(action))[1:])
        return steps

    *falling, crash = outcome(OFF, init_pose=[0, 0, 10, 0, 0, 0])
    assert crash[:3] == (0, True, False) and min(step[0] for step in falling) > 0
    resting = outcome(OFF, init_pose=[0] * 6, target_pos=[3, 0, 4], runtime=30)
    assert len(resting) == 1500 and resting[-1][1:] == (False, True, {"distance": 5})
    assert outcome([-1, -1, -1, -0.5], init_pose=[0] * 6)[-1][1:3] == (False, True)  # stays parked
    assert outcome(OFF, init_pose=[0, 0, 0, 2, 0, 0])[0][1]  # upside down on the ground


@pytest.mark.parametrize(
    "bad", [{"init_pose": [1, 2]}, {"target_pos": None}, {"target_pos": [0, 0, -1]}, {"runtime": 0}]
)
def test_bad_keywords_are_named(bad):
    with pytest.raises(gym.error.Error, match=next(iter(bad))):
        gym.make("Quadcopter-v0", **bad)


def test_ars_trains_on_it_without_tensorflow(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tensorflow'] = None")
    flags = "--env ddpg_quadcopter:Quadcopter-v0 --steps 1 --directions 1 --top 1 --out run"
    result = python(ROOT / "ars.py", *flags.split(), env={"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    assert float(read_log("run")[0]["eval_return"]) > 0


@equation("n_step_returns")
def test_n_step_returns_by_brute_force(form):
    check_n_step_returns(form)


@equation("ou_step")
def test_ornstein_uhlenbeck_noise(form):
    check_ou_step(form)


@pytest.mark.parametrize(("exploration", "memory"), [("ou", 0.85), ("gaussian", 0)])
def test_exploration(exploration, memory):
    config = ddpg.Config(exploration=exploration, noise=0.1)
    policy = ddpg.noisy(lambda obs: np.zeros(2), config, np.random.default_rng(0))
    actions = np.array([policy(None) for _ in range(5000)])
    close(np.corrcoef(actions[1:, 0], actions[:-1, 0])[0, 1], memory, 0.05)
    close(actions.std(0) * (1 - memory**2) ** 0.5, [0.1, 0.1], 0.01)


@pytest.mark.parametrize("size", [2, 7, 100])
def test_the_buffer_across_episode_ends_and_its_wrap(size):
    config = ddpg.Config("Toy-v0", gamma=0.5, n_step=2, buffer_size=size)
    buffer, expected = ddpg.ReplayBuffer(config, ddpg.FlatEnv(config)), []
    for terminates in [True, False, True, False]:
        env = ddpg.FlatEnv(ddpg.Config("Counter-v0", {"terminates": terminates}))
        action = len(expected) / 16  # tells the episodes apart
        buffer.add(ddpg.stack(ddpg.rollout(env, lambda obs, a=action: np.array([a]), 0)))
        alive = not terminates
        expected += [(0, action, 1.5, 0.25, 2), (1, action, 1.5, 0.25 * alive, 3)]
        expected += [(2, action, 1, 0.5 * alive, 3)]
        drawn = np.column_stack(buffer.sample(500, np.random.default_rng(0)))
        assert set(map(tuple, drawn.tolist())) == set(expected[-size:])


@equation("td_target")
def test_target_by_hand(form):
    columns = map(
        ddpg.tensorflow().constant, [[1.0, 1.0, 2.0], [0.9, 0.0, 0.5], [10.0, 10.0, -2.0]]
    )
    close(form.td_target(*columns), [10, 1, 1])
    close(form.td_target(*map(ddpg.tensorflow().constant, [[-3.0], [0.25], [8.0]])), [-1])


@equation("critic_loss")
def test_critic_loss_by_hand(form):
    tf = ddpg.tensorflow()
    q = tf.Variable([1.0, 5.0])
    with tf.GradientTape() as tape:
        loss = form.critic_loss(q, tf.constant([2.0, 8.0]))
    close(loss, 5)
    close(tape.gradient(loss, q), [-1, -3], what="gradient")
    close(form.critic_loss(tf.constant([3.0]), tf.constant([1.0])), 4)


@equation("actor_loss")
def test_the_actor_finds_a_known_critics_peak(form):
    tf = ddpg.tensorflow()
    gain, obs = tf.Variable(0.0), tf.constant([[1.0], [-1.0]])

    def critic(*inputs, peak=0.7):
        obs, action = inputs[0] if is_short(form) else inputs  # a Keras model takes a list
        return -((action - peak * obs)[:, 0] ** 2)

    close(form.actor_loss(lambda obs: gain * obs, critic, obs), 0.49)
    close(form.actor_loss(lambda obs: obs, partial(critic, peak=2), 3 * obs), 9)
    for _ in range(30):
        with tf.GradientTape() as tape:
            loss = form.actor_loss(lambda obs: gain * obs, critic, obs)
        slope = tape.gradient(loss, gain)
        holds(slope is not None, "a gradient in the actor's weights", None)
        gain.assign_sub(0.25 * slope)
    close(gain.numpy(), 0.7, what="the peak,")


@equation("polyak")
def test_polyak_in_closed_form(form):
    check_polyak(form, ddpg.tensorflow().constant)


@pytest.mark.parametrize(("terminates", "length", "value"), [(False, 5, 10), (True, 1, 1)])
def test_the_critic_bootstraps_through_time_outs(terminates, length, value):
    options = dict(
        gamma=0.9, tau=0.1, n_step=2, warmup=1, steps=100, updates_per_step=15, hidden=16
    )
    config = ddpg.Config("Toy-v0", dict(terminates=terminates, length=length), **options)
    config.step_size, config.critic_step_size = 1e-5, 0.01
    rows = [row for row, _ in ddpg.train(config) if row["mean_q"] is not None]
    close(rows[-1]["mean_q"], value, 0.3)


def test_numpy_acts_as_the_restored_network_does():
    state = final_state(ddpg, "Pendulum-v1", steps=1, seed=1, eval_episodes=1)
    state["actor"] = 3 * state["actor"]
    config, obs = ddpg.preset("Pendulum-v1"), np.array([0.3, -1.0, 2.0])
    learner = ddpg.Learner(config, env := ddpg.FlatEnv(config), state)
    for actor in (learner.actor, learner.slow_actor):
        close(
            learner.act(actor, np.float32([obs]))[0],
            ddpg.make_policy(config, env, state)(obs),
            1e-5,
        )


def test_stat_collector_feeds_the_log_and_the_graphs():
    stats = ddpg.StatCollector()
    stats.tick()
    stats.scalar("mean_q", 3)
    stats.tick()
    assert [row["mean_q"] for row in stats.rows] == [3, None]
    folder = ddpg.run(ddpg.Config("Counter-v0", steps=12, eval_every=6))
    rows = read_log(folder)
    assert [row["episode_steps_eval"] for row in rows] == ["3.0", "3.0", "", "3.0"]
    assert all(row["episode_reward_train"] == row["train_return"] == "3.0" for row in rows)
    assert (folder / "graphs.png").read_bytes().startswith(b"\x89PNG")


def test_swings_the_pendulum_up():
    assert score(ddpg, "Pendulum-v1", steps=10_000) >= -250
