# ruff: noqa: F821 (this is put at the end of the script, and replaces these parts of it)
"""The paper's critic, which meets the action in its second layer, one-step targets and Huber."""


def make_critic(env, config):
    layers = tf.keras.layers
    obs = tf.keras.Input([flatdim(env.observation_space)])
    action = tf.keras.Input([flatdim(env.action_space)])
    x = layers.Concatenate()([layers.Dense(40, "relu")(obs), action])
    return tf.keras.Model([obs, action], layers.Dense(1)(layers.Dense(30, "relu")(x))[:, 0])


def train(env, config, state=None):
    tf.keras.utils.set_random_seed(config.seed)
    rng, replay = np.random.default_rng(config.seed), ReplayBuffer(config.buffer_size)
    actor, slow_actor = make_actor(env, config), make_actor(env, config)
    critic, slow_critic = make_critic(env, config), make_critic(env, config)
    slow_actor.set_weights(actor.get_weights())
    slow_critic.set_weights(critic.get_weights())
    actor_adam = tf.keras.optimizers.Adam(config.step_size)
    critic_adam = tf.keras.optimizers.Adam(config.critic_step_size)

    @tf.function(autograph=False)
    def update(s, a, r, s2, done):
        y = r + config.gamma * (1 - done) * slow_critic([s2, slow_actor(s2)])
        with tf.GradientTape(persistent=True) as tape:
            q_loss = tf.keras.losses.huber(y, critic([s, a]))
            mu_loss = actor_loss(actor, critic, s)
        critic_adam.apply(tape.gradient(q_loss, critic.weights), critic.weights)
        actor_adam.apply(tape.gradient(mu_loss, actor.weights), actor.weights)
        for slow, fast in zip(
            slow_actor.weights + slow_critic.weights, actor.weights + critic.weights
        ):
            slow.assign(polyak(slow, fast, config.tau))

    act, steps, episodes, updates = compile_actor(actor), 0, 0, 0
    while steps < config.steps:
        obs, total, done = env.reset()[0], 0.0, False
        while not done:
            action = rng.normal(act(obs), config.noise).clip(-1, 1)
            if steps < config.warmup:
                action = rng.uniform(-1, 1, action.shape)
            next_obs, reward, terminated, truncated, _ = env.step(to_env(env.action_space, action))
            replay.add(obs, action, reward, next_obs, terminated)
            obs, total, done, steps = next_obs, total + reward, terminated or truncated, steps + 1
            while updates + 1 <= (steps - config.warmup) * config.updates_per_step:
                update(*replay.sample(config.minibatch, rng))
                updates += 1
        episodes += 1
        policy = Policy(env, config, actor.get_weights(), critic.get_weights(), steps, episodes)
        yield {"steps": steps, "episodes": episodes, "train_return": total}, policy
