# ruff: noqa: F821 (this is put at the end of the script, and replaces these parts of it)
"""The textbook's factor γ^t, a mean over each episode, ReLU, Huber's loss and RMSprop."""


def mlp(inputs, widths, outputs, gain):
    layers = [nn.Linear(inputs, 48), nn.ReLU(), nn.Linear(48, outputs)]
    layers[-1].weight.data *= gain
    return nn.Sequential(*layers)


def train(env, config, state=None):
    torch.manual_seed(config.seed)
    policy = make_policy(env, config, state)
    actor_optimizer = torch.optim.RMSprop(policy.network.parameters(), config.step_size / 3)
    critic_optimizer = torch.optim.Adam(policy.critic.parameters(), config.critic_step_size)
    rng = np.random.default_rng(config.seed)
    while policy.steps < config.steps:
        episodes = play_batch(Guarded(env), policy.network, config, rng)
        to_go = [reward_to_go(x.rewards, config.gamma) for x in episodes]
        lengths = [len(x.rewards) for x in episodes]
        baselines = choose_baselines(config.baseline, policy, episodes, to_go).split(lengths)
        actor_optimizer.zero_grad()
        for episode, returns, baseline in zip(episodes, to_go, baselines):
            discounts = config.gamma ** torch.arange(len(returns))
            log_probs = policy.network(episode.obs).log_prob(episode.actions)
            (-(discounts * (tensor(returns) - baseline) * log_probs).mean()).backward()
        actor_optimizer.step()

        obs, returns = torch.cat([x.obs for x in episodes]), tensor(np.concatenate(to_go))
        if config.baseline == "linear":
            fit_linear_baseline(policy, episodes, returns)
        if config.baseline == "learned":
            for _ in range(config.critic_epochs):
                critic_optimizer.zero_grad()
                nn.functional.smooth_l1_loss(policy.critic(obs), returns).backward()
                critic_optimizer.step()
        policy.steps += sum(lengths)
        policy.episodes += len(episodes)
        row = {"steps": policy.steps, "episodes": policy.episodes}
        yield row | {"train_return": np.mean([sum(x.rewards) for x in episodes])}, deepcopy(policy)
