"""What each exercise leaves out of its script, and the hints that stand in its place."""

# Every exercise leaves out these, and marks each. A hint gives what the docstring does not.
EQUATIONS: dict[str, dict[str, str]] = {
    name: dict.fromkeys(functions.split(), "")
    for name, functions in {
        "hill_climbing": "perturb climb next_sigma",
        "ars": "linear_policy ars_step",
        "openai_es": "centred_ranks es_gradient descent_gradient adam_step",
        "reinforce": "reward_to_go reinforce_loss value_loss",
        "ppo": "gae clipped_loss value_loss",
        "ddpg_quadcopter": "td_target n_step_returns critic_loss actor_loss ou_step polyak",
        "erl": "tournament crossover mutate td_target polyak",
        "cem": "perturb select refit",
        "dqn": "explore next_value td_target polyak",
        "td3": "smooth next_value td_target polyak",
    }.items()
}
EQUATIONS["ars"]["ars_step"] = "If the returns that are kept all tie, the change is 0."
EQUATIONS["reinforce"]["reinforce_loss"] = """Not marked, but --standardize needs it:
    with `standardize`, give the advantages mean 0 and standard deviation 1."""
EQUATIONS["ddpg_quadcopter"]["Quadcopter.derivative"] = """Give the rate of change of all 13.
    The rotors are front, left, back and right, each self.arm from the centre.
    Front and back yaw the body to the left, by self.reaction times their thrust, and the others
    to the right. Use rotation, skew and product. The wind is not marked."""
EQUATIONS["ppo"]["gae"] = "Loop over the rows, from the last. Then the same code takes both shapes."
EQUATIONS["erl"]["td_target"] = "With n-step targets, `gamma` is a tensor with an entry a row."

START = """Start from make_policy(env, config, state).
    Guarded(env) is the same task, with checks. It gives a fresh array for each observation."""
LOOP = f"""{START}
    Until config.steps have been played:"""
SEED = "Seed torch with config.seed."
ROW = 'Yield a row that has "steps", "episodes" and "train_return",'
NEW = f"{ROW} and a new Policy."
COPY = f"""Add to policy.steps and policy.episodes.
    {ROW} and a deepcopy of the policy."""
POOL = """in_parallel(trial, envs, tasks) plays them, where envs has a Guarded for env and for each
    of more_envs. A task is a tuple of trial's arguments, without the first."""
STATS = "With config.normalize, then add the episodes' statistics by with_stats."
STOCHASTIC = {
    "make_critic": """An mlp with one output, behind the normalizer. The result has shape (N,), and
        not (N, 1).""",
    "mlp": """An nn.Linear and an activation for each width, and then a linear output.
        Scale the last layer's first weights by `gain`.""",
    "Actor.__init__": """Call super().__init__(). flatdim(space) gives the size of either space.
        Keep self.normalizer, which is a Standardize with config.normalize, or else nn.Identity().
        Keep an mlp, and for a Box, an nn.Parameter for log σ, where σ starts at config.noise.""",
    "Actor.forward": """Standardise the observation, and pass it through the network.
        Give a Categorical for a Discrete space, and otherwise a Normal.
        Independent(normal, 1) makes log_prob sum over the numbers of an action.""",
}
RELU = """For each width: an nn.Linear, an nn.LayerNorm if asked for, and an activation.
    Then a linear output."""
DETERMINISTIC = {
    "mlp": RELU,
    "Actor.__init__": "Call super().__init__(), and keep an mlp. flatdim(space) gives the sizes.",
    "Actor.forward": "Squash the network's outputs to between -1 and 1.",
    "Critic.__init__": "Call super().__init__(), and keep an mlp with one output.",
    "Critic.forward": "Concatenate the inputs. The result has shape (N,), and not (N, 1).",
}
REPLAY = f"""{SEED} {START}
    Make a Learner and a ReplayBuffer.
    Until config.steps have been played: play an episode through to_env, and add each step's
    (obs, action, reward, next_obs, terminated) to the buffer.
    Past config.warmup, update on a sample once in config.update_every steps."""
BATCH = "The batch is five arrays: obs, actions, rewards, next_obs and terminated."

# With --whole, these go too.
HINTS: dict[str, dict[str, str]] = {
    "hill_climbing": {
        "train": f"""{LOOP} perturb, play, climb, and choose the next σ.
            Play θ again beside its neighbours, all from the same seeds, and count every step.
            replace(policy, theta=...) gives a player for rollout.
            {NEW}""",
    },
    "ars": {
        "train": f"""{LOOP} draw directions, and make a task for each one with each sign.
            {POOL}
            Both signs share a seed. Add ars_step to θ.
            {STATS}
            {NEW}""",
    },
    "openai_es": {
        "network": """For each pair of sizes, cut (inputs + 1) * outputs numbers off θ for a layer.
            Put an activation between the layers, and none after the last.""",
        "train": f"""{LOOP} draw a seed for each pair, and make a task with +σ and one with -σ.
            {POOL}
            epsilon_from gives each seed's ε again. Follow Eq. (1) to (4), unless g is all zeros.
            {STATS}
            {NEW}""",
    },
    "reinforce": STOCHASTIC
    | {
        "train": f"""{SEED} {LOOP} get episodes from play_batch.
            Find their rewards to go, and their baselines with choose_baselines.
            Step policy.actor on Eq. (2), with an optimiser that you made before the loop.
            Only then fit the baseline. For "linear", the default, call fit_linear_baseline.
            For "learned", call centre_critic, and then step policy.critic on Eq. (3).
            {COPY}""",
    },
    "ppo": STOCHASTIC
    | {
        "improve": """The networks are policy.actor and policy.critic. The batch is (T, N, ...).
            With no gradient, find the values before and after each step. The critic gives them
            flat, so make them (T, N) again. Find the advantages, and only then flatten T and N.
            Find the critic's targets and the old log-probabilities. Standardise the advantages.
            For each epoch and shuffled minibatch, take a step on Eq. (2) plus Eq. (3).
            Give a dict, which may be empty.""",
        "train": f"""{SEED} {LOOP} take the next batch from `batches`.
            Make that once, before the loop, with env and all of more_envs as the N actors.
            T is config.batch_steps / N, rounded up.
            With config.scale_rewards, pass it through scale_rewards.
            On the first batch of a new run, call start_critic.
            Then improve, with one optimiser for all of policy.parameters(), made before the loop.
            With config.normalize, only then update policy.actor.normalizer, with (T × N) rows.
            {COPY}""",
    },
    "ddpg_quadcopter": {
        "make_actor": """A tf.keras.Model with two hidden layers, and tanh on its output.
            flatdim(space) gives the size of either space.""",
        "make_critic": """A tf.keras.Model with two inputs, which it concatenates, and hidden layers
            with layer norm. Its output has shape (N,), and not (N, 1).""",
        "Learner.update": """The batch is obs, actions, returns, discounts and next_obs.
            Make the targets with the target networks, outside any tf.GradientTape.
            Take one step for the critic, and then one for the actor.
            Move every weight of both target networks with polyak.
            Give the three figures as one tensor, with tf.stack.""",
        "train": f"""Seed Keras with config.seed. {START}
            Make a Learner and a ReplayBuffer. compile_actor gives what rollout needs.
            Until config.steps have been played: play an episode, and store for each step its
            observation, action, R, discount, and the observation after R.
            When config.warmup is reached, call size_critic once, on a sample of 1000.
            From then on, make config.updates_per_step updates for each step.
            update_many takes a sample of shape (50, config.minibatch).
            {NEW}""",
    },
    "erl": DETERMINISTIC
    | {
        "Learner.update": """The batch is an array for each part of what rollout stores.
            Make the targets with the target networks and no gradient, and step every critic.
            TD3 smooths the next actions, takes the lower critic, and does the rest every 2nd time.
            Step the actor up the first critic, and move the target networks with follow.""",
        "train": f"""{SEED} {START}
            Make a Learner and a ReplayBuffer. Until config.steps have been played:
            play each of policy.population config.repeats times, with no noise.
            The fittest becomes policy.network, and evolve gives the next population.
            Play config.learner_episodes noisy episodes, and call learner.learn after each.
            Put a copy of the learner's actor in the population's last place.
            {COPY}""",
    },
    "cem": {
        "train": f"""{LOOP} perturb, play all from the same seeds, select, and refit.
            replace(policy, theta=...) gives a player for rollout.
            Leave the Gaussian as it is if all the scores tie.
            Not marked: if config.covariance is "full", use perturb_full and refit_full.
            {NEW}""",
    },
    "dqn": {
        "mlp": RELU,
        "make_critic": "An mlp, with an output for each action. flatdim(space) gives the sizes.",
        "Learner.update": f"""{BATCH}
            Make the targets with no gradient. Pick out Q of the actions taken, as (N,).
            The buffer keeps actions as floats, so an index needs actions.long().
            Take one step on the squared error, and move the target network with follow.""",
        "train": f"""{REPLAY}
            Just before the first update, call size_critic once, on a sample of 1000.
            Act by explore, with an ε that falls from 1 to config.epsilon.
            {COPY}""",
    },
    "td3": DETERMINISTIC
    | {
        "Learner.update": f"""{BATCH}
            Make the targets with the target networks and no gradient, and step every critic.
            Once in config.delay calls, step the actor up the first critic, and move the target
            networks with follow.""",
        "train": f"""{REPLAY}
            Act at random during the warm-up, and then by the actor plus noise, within ±1.
            Not marked: for a config.n_step above 1, add the steps with store_oldest. The batch
            then has a sixth array, the discounts, which Learner.update uses in place of γ.
            {COPY}""",
    },
}
