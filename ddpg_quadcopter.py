# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium[mujoco]>=1.2,<2", "mujoco<4.3", "matplotlib", "tqdm", "tyro>=1",
#     "tensorflow>=2.18", "pygame-ce; python_version<'3.14'",
#     "box2d; python_version<'3.14' and platform_machine!='aarch64'"]
# ///
"""Deep Deterministic Policy Gradient, and a quadcopter for it to fly.

Lillicrap et al. (2015), arXiv:1509.02971. A replay buffer keeps transitions (s, a, r, s', done).
A critic Q learns from them, and an actor μ climbs the critic. Play one noisy episode, then make an
update for each of its steps. The lesson is docs/ddpg_quadcopter.md.

    (1)  y = r + γ (1 - done) Q'(s', μ'(s'))    done is 1 if terminated, and 0 at a time-out
    (2)  R = r_t + γ r_t+1 + ... + γ^(n-1) r_t+n-1,  and then R, γ^n, s_t+n replace r, γ, s' in y
    (3)  the critic minimises mean (Q(s, a) - y)², and the actor maximises mean Q(s, μ(s))
    (4)  x ← x - 0.15 x + σ N(0, I)             Ornstein-Uhlenbeck noise, to explore
    (5)  θ' ← (1 - τ) θ' + τ θ                  Q' and μ' are slow copies, the target networks

The craft has velocity v, attitude q (as a matrix, C), body rates ω, inertia J, and thrusts f.

    (6)  m dv/dt = C (0, 0, Σ f) - (0, 0, m g) - drag |v - wind| (v - wind)
    (7)  J dω/dt = torque(f) - ω × Jω - spin_drag |ω| ω
    (8)  dq/dt = q ⊗ (0, ω) / 2

    python ddpg_quadcopter.py
    python ddpg_quadcopter.py --env QuadcopterTakeoff-v0
    python ddpg_quadcopter.py --env Pendulum-v1 --n-step 1
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, flatdim
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy import ndarray as Array

tf: Any  # TensorFlow. It is imported below, on first use, so the quadcopter can fly without it.


@dataclass
class Config:
    """The defaults. A task's entry in PRESETS replaces them, and flags replace both."""

    env: str = "Quadcopter-v0"  # Gymnasium id; its actions must be a bounded Box
    seed: int = 0  # decides the whole run
    steps: int = 100_000  # training steps in the environment
    step_size: float = 0.001  # α, Adam's learning rate for the actor
    critic_step_size: float = 0.001  # and for the critic
    gamma: float = 0.98  # γ, the discount
    n_step: int = 5  # n, real rewards in a target; 1 is the paper's target
    tau: float = 0.01  # τ, how fast the target networks follow
    exploration: Literal["ou", "gaussian"] = "ou"  # noise that drifts, or is fresh at each step
    noise: float = 0.1  # σ, the size of the exploration noise
    updates_per_step: float = 1.0  # gradient steps for each step in the environment
    minibatch: int = 128  # N, transitions in each gradient step
    buffer_size: int = 100_000  # transitions in the replay buffer
    warmup: int = 1000  # steps played before the first update
    hidden: int = 64  # the width of both hidden layers
    env_kwargs: str = "{}"  # JSON, passed to gym.make
    eval_every: int = 2000  # steps between evaluations; 1 means after every iteration
    eval_episodes: int = 10  # episodes in an evaluation
    goal: float = np.inf  # stop once an evaluation reaches this return, even a lucky one
    out: str | None = None  # the run folder; by default a fresh one under runs/

    def __post_init__(self) -> None:
        check_settings(self)


def make_actor(env: gym.Env, config: Config) -> "tf.keras.Model":
    """μ: from a batch of observations to actions between -1 and 1, which start near 0."""
    layers, small = tf.keras.layers, tf.keras.initializers.RandomUniform(-0.003, 0.003)
    obs = x = tf.keras.Input([flatdim(env.observation_space)])
    for _ in range(2):
        x = layers.Dense(config.hidden, "relu", kernel_initializer="lecun_normal")(x)
    action = layers.Dense(flatdim(env.action_space), "tanh", kernel_initializer=small)(x)
    return tf.keras.Model(obs, action)


def make_critic(env: gym.Env, config: Config) -> "tf.keras.Model":
    """Q: from a batch of [observations, actions] to one value each."""
    layers, small = tf.keras.layers, tf.keras.initializers.RandomUniform(-0.003, 0.003)
    obs = tf.keras.Input([flatdim(env.observation_space)])
    action = tf.keras.Input([flatdim(env.action_space)])
    x = layers.Concatenate()([obs, action])
    for _ in range(2):
        x = layers.Dense(config.hidden, kernel_initializer="lecun_normal")(x)
        # Layer norm keeps Q from running away on actions that it has not seen.
        x = layers.LayerNormalization(epsilon=1e-5, center=False, scale=False)(x)
        x = layers.Activation("relu")(x)
    q = layers.Dense(1, kernel_initializer=small)(x)
    return tf.keras.Model([obs, action], layers.Reshape([])(q))  # from (N, 1) to (N,)


def td_target(returns: "tf.Tensor", discounts: "tf.Tensor", next_q: "tf.Tensor") -> "tf.Tensor":
    """Eq. (1). Each is (N,). For one step, a return is r, and a discount is γ (1 - done)."""
    return returns + discounts * next_q  # the second term is the bootstrap


def n_step_returns(
    rewards: np.ndarray, terminated: bool, gamma: float, n: int
) -> tuple[np.ndarray, ...]:
    """Eq. (2), for each step of one episode. R is cut short where the episode ends.

    Gives R, the discount on the value that follows it, and the index of the last step in R.
    With n = 1, those are r_t, γ (1 - done) and t.
    """
    t = np.arange(len(rewards))
    counts = np.minimum(n, len(rewards) - t)  # how many rewards are in each R
    returns = np.array([rewards[i : i + k] @ gamma ** np.arange(k) for i, k in zip(t, counts)])
    last = t + counts - 1
    done = terminated & (last == t[-1])  # the done mask: after a time-out the task could go on
    return returns, gamma**counts * (1 - done), last


def critic_loss(q: "tf.Tensor", targets: "tf.Tensor") -> "tf.Tensor":
    """Eq. (3), the critic's half. Both are (N,)."""
    return tf.reduce_mean((q - targets) ** 2)


def actor_loss(actor: "tf.keras.Model", critic: "tf.keras.Model", obs: "tf.Tensor") -> "tf.Tensor":
    """Eq. (3), the actor's loss. They are called as actor(obs) and critic([obs, action])."""
    return -tf.reduce_mean(critic([obs, actor(obs)]))


def ou_step(x: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Eq. (4), the next noise. Its spread settles at about 1.9 σ."""
    return x - 0.15 * x + sigma * rng.standard_normal(x.shape)


def polyak(slow: "tf.Tensor", fast: "tf.Tensor", tau: float) -> "tf.Tensor":
    """Eq. (5), a target network's new weights."""
    return (1 - tau) * slow + tau * fast


class ReplayBuffer:
    """The newest `size` transitions, in an array for each part of a transition."""

    def __init__(self, size: int) -> None:
        self.size, self.added = size, 0
        self.arrays: list[Array] = []

    def add(self, *transition: Any) -> None:
        if not self.arrays:  # the first transition shows the shapes
            self.arrays = [np.zeros((self.size, *np.shape(x)), np.float32) for x in transition]
        for array, part in zip(self.arrays, transition):
            array[self.added % self.size] = part  # once full, this replaces the oldest
        self.added += 1

    def sample(self, count: int | tuple, rng: np.random.Generator) -> list[Array]:
        rows = rng.integers(min(self.added, self.size), size=count)
        return [array[rows] for array in self.arrays]


class Learner:
    """The actor, the critic, their target networks, and the update that trains them."""

    def __init__(self, env: gym.Env, config: Config, policy: "Policy") -> None:
        self.actor, self.target_actor = make_actor(env, config), make_actor(env, config)
        self.critic, self.target_critic = make_critic(env, config), make_critic(env, config)
        for actor in [self.actor, self.target_actor]:
            actor.set_weights(policy.actor_weights)
        for critic in [self.critic, self.target_critic]:
            critic.set_weights(policy.critic_weights)
        self.actor_optimizer = tf.keras.optimizers.Adam(config.step_size)
        self.actor_optimizer.build(self.actor.trainable_weights)
        self.critic_optimizer = CriticAdam(self.critic, config.critic_step_size)
        self.tau = config.tau
        self.update_many = compile_updates(self.update)  # the same update, on many minibatches

    def update(self, batch: list) -> "tf.Tensor":
        """One step for each network. Gives the critic's loss, the actor's loss and the mean Q."""
        obs, actions, returns, discounts, next_obs = batch
        next_q = self.target_critic([next_obs, self.target_actor(next_obs)])
        targets = td_target(returns, discounts, next_q)
        with tf.GradientTape() as tape:  # only what is computed in here gets a gradient
            q = self.critic([obs, actions], training=True)
            q_loss = critic_loss(q, targets)
        weights = self.critic.trainable_weights
        self.critic_optimizer.apply(tape.gradient(q_loss, weights), weights)

        with tf.GradientTape() as tape:
            mu_loss = actor_loss(partial(self.actor, training=True), self.critic, obs)
        weights = self.actor.trainable_weights
        self.actor_optimizer.apply(tape.gradient(mu_loss, weights), weights)

        for target, network in [(self.target_actor, self.actor), (self.target_critic, self.critic)]:
            for slow, fast in zip(target.weights, network.weights):
                slow.assign(polyak(slow, fast, self.tau))
        return tf.stack([q_loss, mu_loss, tf.reduce_mean(q)])


def rollout(env: Any, act: Callable, config: Config, rng: np.random.Generator) -> tuple:
    """One noisy episode: its observations with the last, actions, rewards, and `terminated`."""
    obs, _ = env.reset(seed=int(rng.integers(2**31)))
    observations, actions, rewards = [obs], [], []
    noise = np.zeros(flatdim(env.action_space))
    terminated = truncated = False
    while not (terminated or truncated):
        if config.exploration == "ou":
            noise = ou_step(noise, config.noise, rng)
        else:
            noise = rng.normal(0, config.noise, noise.shape)
        action = (act(obs) + noise).clip(-1, 1)
        obs, reward, terminated, truncated, _ = env.step(to_env(env.action_space, action))
        observations.append(obs)
        actions.append(action)
        rewards.append(reward)
    return observations, actions, np.array(rewards), terminated


def train(env: Any, config: Config, state: dict | None = None) -> Iterator:
    """After each iteration, `yield` hands the caller a row of the log and the policy."""
    tf.keras.utils.set_random_seed(config.seed)
    policy = make_policy(env, config, state)
    env = Guarded(env)
    learner, replay = Learner(env, config, policy), ReplayBuffer(config.buffer_size)
    act = compile_actor(learner.actor)  # the same actor, for one observation
    rng = np.random.default_rng([config.seed, policy.steps])
    updates_due, learning = 0.0, False
    while policy.steps < config.steps:  # an iteration is one episode
        observations, actions, rewards, terminated = rollout(env, act, config, rng)
        returns, discounts, last = n_step_returns(rewards, terminated, config.gamma, config.n_step)
        for t in range(len(rewards)):  # with n = 1, this stores (s, a, r, γ (1 - done), s')
            next_obs = observations[last[t] + 1]
            replay.add(observations[t], actions[t], returns[t], discounts[t], next_obs)

        if not learning and replay.added >= config.warmup:
            size_critic(learner, replay.sample(1000, rng))  # start Q near this task's returns
            learning = True
        if learning:
            updates_due += config.updates_per_step * len(rewards)
        results = []
        while updates_due >= 50:  # always 50 minibatches in a call, so that it compiles only once
            results.extend(learner.update_many(replay.sample((50, config.minibatch), rng)).numpy())
            updates_due -= 50

        steps, episodes = policy.steps + len(rewards), policy.episodes + 1
        actor_weights, critic_weights = learner.actor.get_weights(), learner.critic.get_weights()
        policy = Policy(env, config, actor_weights, critic_weights, steps, episodes)
        # Each key of a row is a series, which the StatCollector collects and draws.
        row = {"steps": steps, "episodes": episodes, "train_return": rewards.sum()}
        row.update(episode_reward_train=rewards.sum(), episode_steps_train=len(rewards))
        means = np.mean(results, axis=0) if results else np.full(3, np.nan)
        row.update(critic_loss=means[0], actor_loss=means[1], mean_q=means[2])
        yield row, policy


# The algorithm ends here. What follows fits it to any task, and saves what it learns.
@cache
def tensorflow() -> Any:
    # No chatter, and plain code on one thread, which is fastest for such small networks.
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")
    os.environ.update(KERAS_BACKEND="tensorflow")
    module = import_module("tensorflow")
    module.get_logger().setLevel("ERROR")
    with suppress(RuntimeError):  # too late, in a program that has already used a GPU
        module.config.set_visible_devices([], "GPU")  # XLA fails on Apple's, and none is faster
    return module


class OnFirstUse:
    """Stands for `import tensorflow as tf`, so that other scripts can fly the craft without it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(tensorflow(), name)


tf = OnFirstUse()


def compile_actor(actor: "tf.keras.Model") -> Callable[[Array], Array]:
    """The same network, for one observation. Calling a Keras model directly is much slower."""
    one_obs = tf.TensorSpec(actor.input_shape[1:])
    compiled = tf.function(lambda obs: actor(obs[None])[0], autograph=False)
    function = compiled.get_concrete_function(one_obs)
    return lambda obs: function(tf.constant(np.array(obs, np.float32))).numpy()


def compile_updates(update: Callable) -> Callable:
    """Calling TensorFlow costs more than an update does, so one compiled call makes many.

    To print or debug inside `update`, first call tf.config.run_functions_eagerly(True).
    """
    loop = partial(tf.map_fn, update, fn_output_signature="float32", parallel_iterations=1)
    return tf.function(loop, jit_compile=True, autograph=False)


class CriticAdam:
    """Adam, with a learning rate of its own for the last two weights: the output layer's."""

    def __init__(self, critic: "tf.keras.Model", step_size: float) -> None:
        self.hidden = tf.keras.optimizers.Adam(step_size)
        self.output = tf.keras.optimizers.Adam(step_size)
        self.hidden.build(critic.trainable_weights[:-2])
        self.output.build(critic.trainable_weights[-2:])

    def apply(self, gradients: list, weights: list) -> None:
        self.hidden.apply(gradients[:-2], weights[:-2])
        self.output.apply(gradients[-2:], weights[-2:])


def size_critic(learner: Learner, batch: list[Array]) -> None:
    """Start Q at the task's mean value, and let its output move as far as the returns vary.

    Adam moves a weight by about α a step. So Q would otherwise spend thousands of updates on
    reaching -300, say, and until then would not tell one action from another.
    """
    obs, actions, returns, discounts, next_obs = batch
    next_q = learner.critic([next_obs, learner.actor(next_obs).numpy()]).numpy()
    errors = returns + discounts * next_q - learner.critic([obs, actions]).numpy()
    shift, spread = level_and_spread(errors, discounts)
    for critic in [learner.critic, learner.target_critic]:
        bias = critic.trainable_weights[-1]
        if bias.shape == (1,):  # an edited critic may have none
            bias.assign_add([shift])
    learner.critic_optimizer.output.learning_rate *= spread


def level_and_spread(errors: Array, discounts: Array) -> tuple[float, float]:
    """What to add to every Q so that the errors y - Q average 0, and their spread, at least 1."""
    # Adding c to Q adds discount × c to y, so it takes (1 - discount) c off an error.
    shift = errors.mean() / max(1 - discounts.mean(), 0.001)
    return float(shift), max(1.0, float(np.std(errors - (1 - discounts) * shift)))


@dataclass
class Policy:
    """What is saved. Calling it gives the action for one observation, without noise."""

    env: gym.Env
    config: Config
    actor_weights: list[Array]
    critic_weights: list[Array]
    steps: int = 0
    episodes: int = 0

    @cached_property  # built on first use, since that is slow and most policies never play
    def network(self) -> "tf.keras.Model":
        actor = make_actor(self.env, self.config)
        actor.set_weights(self.actor_weights)
        return actor

    @cached_property
    def act(self) -> Callable[[Array], Array]:
        return compile_actor(self.network)

    def __call__(self, obs: Array) -> Array:
        require(np.ndim(obs) == 1, "give the policy one observation at a time")
        return to_env(self.env.action_space, self.act(obs))

    def reset(self) -> None:
        """Called as each episode starts. If you give the policy a memory, clear it here."""

    def state(self) -> dict[str, Array]:
        weights = {f"actor.{i:02}": x.copy() for i, x in enumerate(self.actor_weights)}
        weights |= {f"critic.{i:02}": x.copy() for i, x in enumerate(self.critic_weights)}
        return weights | {"steps": np.array(self.steps), "episodes": np.array(self.episodes)}


def make_policy(env: gym.Env, config: Config, state: dict | None = None) -> Policy:
    """The policy that was saved as `state`, or else one that has learned nothing."""
    check_spaces(env)
    require(isinstance(env.action_space, Box), "this needs a Box of actions: for Discrete, use DQN")
    if not state:
        actor, critic = make_actor(env, config), make_critic(env, config)
        return Policy(env, config, actor.get_weights(), critic.get_weights())
    actor = [state[name] for name in sorted(state) if name.startswith("actor")]
    critic = [state[name] for name in sorted(state) if name.startswith("critic")]
    return Policy(env, config, actor, critic, int(state["steps"]), int(state["episodes"]))


def to_env(space: Any, action: Array) -> Array:
    """Numbers from -1 to 1, stretched over a Box's range."""
    require(np.isfinite(action).all(), "the weights diverged, or an observation is NaN")
    fraction = (action.astype(float).reshape(space.shape) + 1) / 2
    scaled = (1 - fraction) * space.low + fraction * space.high
    if space.dtype.kind != "f":
        scaled = scaled.round()
    return np.array(scaled.clip(space.low, space.high), space.dtype)


def skew(v: Array) -> Array:
    """The matrix for which skew(v) @ u is the cross product v × u."""
    x, y, z = v.tolist()
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])


def product(p: Iterable[float], q: Iterable[float]) -> Array:
    """The product p ⊗ q of two quaternions, each (w, x, y, z)."""
    w, x, y, z = p
    return np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]]) @ [*q]


def rotation(q: Array) -> Array:
    """The matrix that takes the body's axes to the world's, for a unit quaternion."""
    cross = skew(q[1:])
    return np.eye(3) + 2 * (q[0] * cross + cross @ cross)


def quaternion(roll: float, pitch: float, yaw: float) -> Array:
    """The attitude after a yaw about z, a pitch about the new y, and a roll about the new x."""
    about_x = [math.cos(roll / 2), math.sin(roll / 2), 0, 0]
    about_y = [math.cos(pitch / 2), 0, math.sin(pitch / 2), 0]
    about_z = [math.cos(yaw / 2), 0, 0, math.sin(yaw / 2)]
    return product(product(about_z, about_y), about_x)


class Quadcopter(gym.Env):
    """An AscTec Hummingbird that must reach a point and stay. SI units; x forward, y left, z up.

    Action: a command for the front, left, back and right rotors. -1 is off, 0 holds a hover, and
    1 is twice that thrust. Observation, in the body's axes: the offset to the target, the
    velocity, which way is up, and the body rates / 5.

    For a task of your own, edit start, reward and is_over, or override them as the lesson shows.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 50}
    dt, gravity, mass, arm = 0.02, 9.81, 0.5, 0.17
    inertia = np.array([3.65e-3, 3.68e-3, 7.03e-3])
    reaction = 1.36e-7 / 5.57e-6  # a rotor's yaw torque per newton: both go as its speed squared
    drag, spin_drag = 0.01, 2e-4

    def __init__(
        self,
        init_pose: Any = None,  # an exact start at rest: x, y, z, roll, pitch, yaw
        target_pos: Any = (0, 0, 10),
        runtime: float = 5.0,
        takeoff: bool = False,  # random starts are on the ground below the target
        wind: Any = (0, 0, 0),  # the air's velocity
        render_mode: str | None = None,
    ) -> None:
        self.init_pose = None if init_pose is None else np.array(init_pose, float)
        self.target, self.wind = np.array(target_pos, float), np.array(wind, float)
        pose = np.zeros(6) if self.init_pose is None else self.init_pose
        require(pose.shape == (6,) and pose[2] >= 0, "init_pose takes 6 numbers, with z ≥ 0")
        require(self.target.shape == (3,) and self.target[2] >= 0, "target_pos takes x, y, z ≥ 0")
        require(self.wind.shape == (3,), "wind takes 3 numbers, its speed along x, y and z")
        require(runtime > 0, "runtime takes seconds above 0")
        self.runtime, self.takeoff, self.render_mode = runtime, takeoff, render_mode
        self.action_space, self.observation_space = Box(-1, 1, (4,)), Box(-10, 10, (12,))

    def start(self) -> tuple[Array, Array]:
        """The pose (x, y, z, roll, pitch, yaw), and the motion (3 velocities, 3 body rates)."""
        if self.init_pose is not None:
            return self.init_pose, np.zeros(6)
        pose = self.np_random.uniform(-1, 1, 6) * [1, 1, 1, 0.19, 0.19, math.pi]
        pose[:3] += self.target
        if self.takeoff or pose[2] <= 0:
            pose[2:5] = 0  # level, on the ground
            return pose, np.zeros(6)
        return pose, self.np_random.uniform(-0.5, 0.5, 6)

    def reward(self) -> float:
        """Above 0 in flight and 0 on the ground, so that neither crashing nor sitting pays."""
        airborne = min(1, self.position[2] / 0.5)
        return airborne / (1 + self.distance + 0.1 * math.hypot(*self.rates))

    def is_over(self) -> bool:
        """Whether the episode terminates. Running out of time is not decided here."""
        return self.crashed

    position = property(lambda self: self.state[:3])
    velocity = property(lambda self: self.state[3:6])
    attitude = property(lambda self: self.state[6:10])  # q
    rates = property(lambda self: self.state[10:])  # ω
    distance = property(lambda self: math.dist(self.position, self.target))

    def derivative(self, state: Array, thrusts: Array) -> Array:
        """Eq. (6), (7) and (8). `state` is 3 positions, 3 velocities, q and 3 body rates."""
        v, q, omega = state[3:6], state[6:10], state[10:]
        airspeed = v - self.wind
        force = rotation(q)[:, 2] * thrusts.sum() - self.drag * math.hypot(*airspeed) * airspeed
        d_v = force / self.mass - [0, 0, self.gravity]
        front, left, back, right = thrusts
        # The front and back rotors turn clockwise, and so yaw the body to the left.
        yaw = self.reaction * (front + back - left - right)
        torque = np.array([self.arm * (left - right), self.arm * (back - front), yaw])
        torque -= self.spin_drag * math.hypot(*omega) * omega
        d_omega = (torque - skew(omega) @ (self.inertia * omega)) / self.inertia
        d_q = product(q, [0, *omega]) / 2
        return np.concatenate([v, d_v, d_q, d_omega])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Array, dict]:
        super().reset(seed=seed)
        pose, motion = self.start()
        self.state = np.concatenate([pose[:3], motion[:3], quaternion(*pose[3:]), motion[3:]])
        self.path, self.landed, self.crashed = [self.position], False, False
        return self.observe(), {"distance": self.distance}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict]:
        # 0 always holds a hover, so a heavier craft gets stronger rotors.
        self.thrusts = self.mass * self.gravity / 4 * (1 + np.array(action, float).clip(-1, 1))
        k1 = self.derivative(self.state, self.thrusts)  # fourth-order Runge-Kutta
        k2 = self.derivative(self.state + self.dt / 2 * k1, self.thrusts)
        k3 = self.derivative(self.state + self.dt / 2 * k2, self.thrusts)
        k4 = self.derivative(self.state + self.dt * k3, self.thrusts)
        self.state = self.state + self.dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        self.state[6:10] /= math.hypot(*self.attitude)

        self.landed = self.crashed = False
        if self.position[2] < 0:  # a landing is safe below 1 m/s and 30° of tilt
            tilted = rotation(self.attitude)[2, 2] < math.cos(math.radians(30))
            self.crashed = bool(tilted or math.hypot(*self.velocity) > 1)
            self.landed = not self.crashed
            self.state[2:6] = self.state[10:] = 0  # the ground stops the craft
            if self.landed:  # it settles level, and keeps its heading
                w, _, _, z = self.attitude
                self.attitude[:] = quaternion(0, 0, 2 * math.atan2(z, w))
        self.path.append(self.position)

        out_of_time = len(self.path) > round(self.runtime / self.dt)
        info = {"distance": self.distance}
        return self.observe(), float(self.reward()), bool(self.is_over()), out_of_time, info

    def observe(self) -> Array:
        offset, axes = self.target - self.position, rotation(self.attitude)
        # A vector @ axes goes from the world's axes to the body's.
        obs = np.concatenate([offset @ axes, self.velocity @ axes, axes[2], self.rates / 5])
        return obs.clip(-10, 10).astype(np.float32)

    def render(self) -> Any:
        canvas = FigureCanvasAgg(Figure(figsize=(4.4, 4)))
        axes = canvas.figure.add_axes((0, 0.06, 0.92, 0.9), projection="3d")
        axes.plot(*self.target, "x", color="tab:red", markersize=10, label="target")
        axes.plot(*np.transpose(self.path), label="path")
        for arm in self.arm * rotation(self.attitude).T[:2]:
            axes.plot(*np.transpose([self.position - arm, self.position + arm]), "ko-", ms=4)
        centre = (self.path[0] + self.target) / 2
        reach = max(1, abs(np.array(self.path) - centre).max() + self.arm)
        x, y, z = centre[:, None] + [-reach, reach]
        axes.set(xlim=x, ylim=y, zlim=z.clip(0), xlabel="x (m)", ylabel="y (m)", zlabel="z (m)")
        axes.locator_params(nbins=4)
        axes.legend(loc="upper left", title=f"{(len(self.path) - 1) * self.dt:.1f} s")
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3]


TASKS = {"Quadcopter-v0": {}, "QuadcopterTakeoff-v0": {"takeoff": True, "target_pos": (0, 0, 3)}}
for task, keywords in TASKS.items():
    gym.registry.pop(task, None)  # so that running a notebook cell again takes up its edits
    gym.register(task, Quadcopter, kwargs=keywords)  # type: ignore[arg-type]


def eval_columns(policy: Policy, returns: Array, lengths: Array) -> dict[str, Array]:
    """Two more series for the StatCollector, which gets the mean of each at every evaluation."""
    return {"episode_reward_eval": returns, "episode_steps_eval": lengths}


def draw_pictures(folder: Path, stats: "StatCollector") -> None:
    """As a run ends, the StatCollector draws each of these series in a panel of graphs.png."""
    names = ["episode_reward_train", "episode_steps_train", "episode_reward_eval"]
    names += ["episode_steps_eval", "critic_loss", "actor_loss", "mean_q"]
    figure = Figure(figsize=(14, 6), layout="constrained")
    for panel, name in enumerate(names, 1):
        axes = figure.add_subplot(2, 4, panel, title=name, xlabel="episode")
        stats.draw(axes, name, against="episodes")
    figure.savefig(folder / "graphs.png")


class Guarded:
    """The same task, with a stop at the faults that would spoil a run in silence."""

    def __init__(self, env: Any, limit: float = 100_000) -> None:
        self.env, self.limit = env, limit
        self.observation_space, self.action_space = env.observation_space, env.action_space

    unwrapped = property(lambda self: self.env.unwrapped)

    def reset(self, **keywords: Any) -> tuple:
        obs, info = self.env.reset(**keywords)
        require(np.isfinite(obs).all(), "the environment returned NaN or infinity")
        self.length = 0
        return np.array(obs, float), info  # a copy, since an environment may reuse its array

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs, reward = np.array(obs, float), np.array(reward).item()
        finite = np.vdot(obs, obs) < np.inf  # quicker than np.isfinite, and NaN fails it too
        require(finite and abs(reward) < np.inf, "the environment returned NaN or infinity")
        self.length += 1
        remedy = """add TimeLimit, or --env-kwargs '{"max_episode_steps": 1000}'"""
        require(self.length <= self.limit, f"an episode does not end: {remedy}")
        return obs, reward, terminated, truncated, info


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_settings(config: Config) -> None:
    sizes = "step_size critic_step_size n_step tau updates_per_step minibatch buffer_size hidden"
    check_ranges(config, above_zero=sizes, from_zero="noise warmup", up_to_one="gamma tau")
    require(config.exploration in ["ou", "gaussian"], "exploration must be ou or gaussian")
    require(config.steps > config.warmup, "steps must be above warmup, or nothing is learned")


def check_ranges(config: Config, above_zero: str, from_zero: str = "", up_to_one: str = "") -> None:
    """Each text lists the names of some settings."""
    settings = vars(config)
    for name in f"steps eval_every eval_episodes {above_zero}".split():
        require(0 < settings[name] < np.inf, f"{name} must be above 0")
    for name in f"seed {from_zero}".split():
        require(0 <= settings[name] < np.inf, f"{name} must be 0 or more")
    for name in up_to_one.split():
        require(0 <= settings[name] <= 1, f"{name} must be from 0 to 1")
    try:
        dict(**json.loads(config.env_kwargs))
    except (ValueError, TypeError):
        raise ValueError("""env_kwargs must be JSON text, such as '{"size": 5}'""") from None


def check_spaces(env: gym.Env) -> None:
    is_gymnasium = isinstance(getattr(env, "observation_space", None), gym.Space)
    require(is_gymnasium, "env has no Gymnasium spaces: see docs/homework.md#other-interfaces")
    sees, acts = env.observation_space, env.action_space
    is_vector = isinstance(sees, Box) and len(sees.shape) == 1
    require(is_vector, f"{sees} is not a vector: pass one environment, in FlattenObservation")
    bounded = isinstance(acts, Box) and np.abs([acts.low, acts.high], dtype=float).max() < 1e6
    advice = "remove ClipAction, or see docs/usage.md#other-kinds-of-action"
    require(bounded or isinstance(acts, Discrete), f"{acts} is not a bounded Box: {advice}")


NAME = "ddpg_quadcopter"
# The settings tuned for each task. They replace Config's defaults, and flags replace both.
PRESETS: dict[str, dict] = {
    "Quadcopter": dict(steps=50_000, eval_every=4000, eval_episodes=5),
    "QuadcopterTakeoff": dict(steps=200_000, n_step=10, tau=0.02, eval_every=4000, eval_episodes=5),
    "Pendulum": dict(steps=20_000, n_step=3, exploration="gaussian"),
    "LunarLanderContinuous": dict(
        steps=130_000,
        gamma=0.99,
        n_step=10,
        tau=0.03,
        noise=0.2,
        updates_per_step=0.5,
        buffer_size=50_000,
        eval_every=10_000,
    ),
    "Swimmer": dict(
        steps=300_000,
        gamma=0.999,
        n_step=20,
        noise=0.2,
        updates_per_step=0.1,
        eval_every=20_000,
        eval_episodes=2,
    ),
}

# --- utils: begin ---
import argparse
import csv
import hashlib
import json
import sys
import time
import warnings
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path

import tyro
from matplotlib.figure import Figure
from tqdm import tqdm

FILE = Path(globals().get("__file__", NAME))  # a notebook has no __file__, and so no CODE
TEXT = FILE.read_text("utf-8-sig", "replace") if FILE.is_file() else ""
CODE = hashlib.sha256(TEXT.encode()).hexdigest()[:16] if TEXT else None


def preset(env: str = Config.env, **overrides: Any) -> Config:
    task = env.split(":")[-1].split("/")[-1].split("-v")[0]  # whatever its version
    return Config(env, **PRESETS.get(task, {}) | overrides)


def flatten(space: Any, obs: Any) -> np.ndarray:
    """Gymnasium's own would read a state of -1 as the last, and 0.5 in an integer Box as 0."""
    if isinstance(space, gym.spaces.Box):
        return np.asarray(obs).reshape(space.low.size)
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        keys: Any = space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
        return np.concatenate([flatten(space[key], obs[key]) for key in keys])
    if obs not in space:
        raise ValueError(f"the observation {obs} is not in {space}")
    return np.asarray(gym.spaces.flatten(space, obs), float)


def make_env(config: Config) -> Any:
    warnings.filterwarnings("ignore", ".*(is out of date|settotalmass)")  # about the v4 tasks
    with suppress(ImportError):
        import_module("mujoco").set_mju_user_warning(warnings.warn)  # and not to MUJOCO_LOG.TXT
    if config.env.startswith("."):
        raise ImportError(f"{config.env} is a path: name a module, as in my_env:Mine-v0")
    if ":" in config.env:
        sys.path.insert(0, str(Path.cwd()))  # where my_env:Mine-v0 finds my_env.py
    env = gym.make(config.env, **{"disable_env_checker": True, **json.loads(config.env_kwargs)})
    space = env.observation_space
    flat = gym.spaces.flatten_space(space)
    return gym.wrappers.TransformObservation(env, lambda obs: flatten(space, obs), flat)


def starts(config: Config, purpose: int, count: int) -> list[int]:
    """Seeds for episodes. Purpose 1 evaluates, and 2 scores. Training uses neither."""
    return np.random.default_rng([config.seed, 0, purpose]).integers(2**31, size=count).tolist()


def evaluate(env: Any, policy: Policy, seeds: list[int]) -> dict[str, Any]:
    if hasattr(env, "remotely"):  # it is in another process
        return env.remotely(evaluate, policy, seeds)
    env, returns, lengths = Guarded(env), np.zeros(len(seeds)), np.zeros(len(seeds))
    for i, seed in enumerate(seeds):
        policy.reset()
        obs, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = env.step(policy(obs))
            returns[i] += reward
        lengths[i] = env.length
    if "eval_columns" in globals():  # a script may add columns of its own
        return {"eval_return": returns} | eval_columns(policy, returns, lengths)  # type: ignore
    return {"eval_return": returns}


def match(env: gym.Env, rivals: list[Policy], seeds: list[int]) -> np.ndarray:
    """Returns, as (seeds, rivals). The rivals take turns, in case the task is still changing."""
    if hasattr(env, "remotely"):  # it is in another process
        return env.remotely(match, rivals, seeds)
    return np.array(
        [[evaluate(env, x, [seed])["eval_return"][0] for x in rivals] for seed in seeds]
    )


class StatCollector(list):
    """A run's rows, in which each column is a named series. It saves them, and draws them."""

    def __init__(self, config: Config) -> None:
        self.folder = Path(config.out or f"runs/{NAME}-{time.time_ns()}")
        if (self.folder / "progress.csv").exists():
            raise FileExistsError(f"{self.folder} already holds a run: choose another --out")
        settings = {"script": NAME, "file": FILE.stem, "code": CODE} | vars(config) | {"out": None}
        for name, x in settings.items():
            is_plain = np.isscalar(x) or isinstance(x, tuple | list | dict | None)
            require(is_plain, f"the setting {name} cannot be saved: use a number, text or a tuple")
        self.settings = json.dumps(settings, indent=2, default=np.generic.item)
        self.best: dict = {}  # the state with the highest evaluation
        self.best_return = -np.inf

    def start(self, columns: list[str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "config.json", "x") as file:  # "x" fails if a run has been first
            file.write(self.settings.replace('"goal": Infinity', '"goal": 1e999'))  # valid JSON
        self.file = open(self.folder / "progress.csv", "x", 1, "utf-8", newline="")  # noqa: SIM115
        first = ["iteration", "steps", "episodes", "seconds", "train_return", "eval_return"]
        self.log = csv.DictWriter(self.file, dict.fromkeys(first + columns))
        self.log.writeheader()
        tqdm.write(f"Writing to {self.folder}")

    def add(self, row: dict, state: dict) -> None:
        require(all(np.isfinite(x).all() for x in state.values()), "the weights diverged")
        require(not any(name.startswith("best_") for name in state), "rename Policy's best_ field")
        if not self:
            self.start(list(row))
        require(set(row) <= set(self.log.fieldnames), "give every column in the first row, as NaN")
        row = {"iteration": len(self) + 1} | {name: x for name, x in row.items() if x == x}
        self.log.writerow(row)  # where a value was NaN, its cell is empty
        score, self.latest = row.get("eval_return", np.nan), state
        if score >= self.best_return:
            self.best, self.best_return = state, score
        self.append(row)
        if "eval_return" in row:
            with suppress(PermissionError):  # a virus scanner may have it open: try next time
                self.save()

    def save(self) -> None:
        arrays: dict = self.latest | {"format_version": 2, "best_return": self.best_return}
        arrays |= {f"best_{name}": x for name, x in self.best.items()}
        np.savez(self.folder / "draft.npz", **arrays)
        (self.folder / "draft.npz").replace(self.folder / "checkpoint.npz")  # whole, or not at all

    def draw(self, axes: Any, name: str, against: str = "steps") -> None:
        known = [row for row in self if name in row]
        axes.plot([row[against] for row in known], [row[name] for row in known], ".-", label=name)

    def close(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if not self:
            return
        self.file.close()
        self.save()
        if error:
            (self.folder / "error.txt").write_text(ascii(error))
        figure = Figure(layout="constrained")
        axes = figure.add_subplot(xlabel="training steps", ylabel="return")
        self.draw(axes, "train_return")
        self.draw(axes, "eval_return")
        axes.legend()
        figure.savefig(self.folder / "curve.png")
        if "draw_pictures" in globals():  # a script may add its own
            draw_pictures(self.folder, self)  # type: ignore


def run(config: Config) -> Path:
    """Train, and leave the settings, the log, the best policy and its score in a new folder."""
    stats, due, training, start = StatCollector(config), 0, np.nan, time.monotonic()
    with ExitStack() as stack:  # closes and saves on the way out, also after Ctrl-C or an error
        eval_env = stack.enter_context(make_env(config))
        drifts = eval_env.has_wrapper_attr("update_running_mean")  # each copy would in its own way
        require(not drifts, "remove NormalizeObservation and NormalizeReward, or scores are wrong")
        if "training_envs" in globals():  # a script may train on several
            env, *more_envs = [stack.enter_context(x) for x in training_envs(config)]  # type: ignore
        else:
            env, more_envs = stack.enter_context(make_env(config)), []
        stack.push(stats.close)
        bar = stack.enter_context(tqdm(total=config.steps, unit="step", disable=None, leave=False))
        seeds = starts(config, 1, config.eval_episodes)
        for row, policy in train(env, config, *more_envs):
            judges_itself = "eval_return" in row
            if row["steps"] >= min(due, config.steps) and not judges_itself:
                results = evaluate(eval_env, policy, seeds)
                row = row | {name: np.mean(values) for name, values in results.items()}
            due = (row["steps"] // config.eval_every + 1) * config.eval_every
            stats.add({"seconds": round(time.monotonic() - start, 3)} | row, policy.state())
            bar.update(row["steps"] - bar.n)
            training = stats[-1].get("train_return", training)
            if (score := stats[-1].get("eval_return")) is not None:
                bar.write(
                    f"{row['steps']:,} steps: training {training:.2f}, evaluation {score:.2f}"
                )
                if score >= config.goal:
                    break

        # A task may change as it trains, so the rivals meet on the task as training has left it.
        require(stats.best, "no row had a number for its eval_return")
        last, best = [make_policy(eval_env, config, x) for x in [stats.latest, stats.best]]
        if stats.best is not stats.latest and not judges_itself:
            best = [last, best][match(env, [last, best], seeds).mean(0).argmax()]
        if "challenge" in globals():  # a script may have more rivals
            best = challenge(env, config, best, last)  # type: ignore
        stats.best = best.state()
        saved = make_policy(eval_env, config, stats.best)  # just as load_policy will give it
        returns = evaluate(env, saved, starts(config, 2, 20))["eval_return"]
    result = {"mean": returns.mean(), "std": returns.std(), "episodes": len(returns)}
    (stats.folder / "score.json").write_text(json.dumps(result))
    how = ", sampling its actions" if stats.best.get("samples") else ""
    print(
        f"Score: {returns.mean():.2f} ± {returns.std():.2f} on {len(returns)} fresh episodes{how}"
    )
    print(f'Run folder: {stats.folder}\nWatch it: python tools/watch.py "{stats.folder}"')
    return stats.folder


def load_policy(run_dir: str | Path) -> Any:
    """A run's best policy, from the environment's own observation to a valid action."""
    saved = dict(np.load(Path(run_dir, "checkpoint.npz")))
    require(saved["format_version"] == 2, "an older format: convert it with tools/upgrade.py")
    settings = json.loads(Path(run_dir, "config.json").read_bytes())
    require(settings.pop("script") == NAME, f"{run_dir} is not a run of {NAME}")
    config = Config(**{name: x for name, x in settings.items() if name not in ["file", "code"]})
    module = config.env.rpartition(":")[0].replace(".", "/")  # what gym.make would import
    homes = [x.resolve() for root in [".", *sys.path] for x in Path(root, module, "_").parents]
    require(not module or Path(run_dir).resolve() not in homes, "env imports from the run folder")
    del saved["best_return"]
    best = {name.removeprefix("best_"): x for name, x in saved.items() if name.startswith("best_")}
    with make_env(config) as env:
        policy = make_policy(env, config, best)
    act: Any = lambda obs: policy(env.observation(obs))  # noqa: E731
    act.reset = policy.reset
    return act


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):  # a pipe's encoding may have no Greek
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    args = [] if "kernel_launcher" in sys.argv[0] else sys.argv[1:]  # a notebook has no flags
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--env", default=Config.env)  # the task chooses the other flags' defaults
    mistakes = gym.error.Error, ImportError, FileExistsError, NotADirectoryError, PermissionError
    try:
        run(tyro.cli(Config, args=args, default=preset(first.parse_known_args(args)[0].env)))
    except (*mistakes, KeyboardInterrupt) as error:
        sys.exit(f"Stopped: {str(error) or 'interrupted'}")


# --- utils: end ---

if __name__ == "__main__":
    main()
