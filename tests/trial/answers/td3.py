# ruff: noqa: F821 (this is put at the end of the script, and replaces these parts of it)
"""An optimiser for each critic, Huber's loss, rewards times 3, and updates after each episode."""


def mlp(inputs, widths, outputs, layer_norm=False):
    hidden = [nn.Linear(inputs, 48), nn.LeakyReLU(), nn.Linear(48, 24), nn.LeakyReLU()]
    return nn.Sequential(*hidden, nn.Linear(24, outputs))


def train(env, config, state=None):
    torch.manual_seed(config.seed)
    policy, rng = make_policy(env, config, state), np.random.default_rng(config.seed)
    slow, replay, updates = deepcopy(policy), ReplayBuffer(config.buffer_size), 0
    networks = [*policy.critics, policy.network]
    optimizers = [torch.optim.Adam(x.parameters(), config.step_size) for x in networks]

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    while policy.steps < config.steps:
        obs, total, done = env.reset()[0], 0.0, False
        while not done:
            action = policy.network(tensor(obs)).detach().numpy()
            action = rng.normal(action, config.noise).clip(-1, 1)
            next_obs, reward, terminated, truncated, _ = env.step(to_env(env.action_space, action))
            replay.add(obs, action, 3 * reward, next_obs, 1 - terminated)
            obs, total, done = next_obs, total + reward, terminated or truncated
            policy.steps += 1
        while updates < (policy.steps - config.warmup) / config.update_every:
            updates += 1
            s, a, r, s2, alive = map(torch.tensor, replay.sample(config.minibatch, rng))
            a2 = smooth(slow.network(s2), config.smoothing)
            y = r + config.gamma * alive * torch.minimum(*[x(s2, a2) for x in slow.critics])
            for critic, optimizer in zip(policy.critics, optimizers):
                descend(optimizer, nn.functional.huber_loss(critic(s, a), y.detach()))
            if updates % config.delay == 0:
                descend(optimizers[-1], -policy.critics[1](s, policy.network(s)).mean())
                follow(slow, policy, config.tau)
        policy.episodes += 1
        row = {"steps": policy.steps, "episodes": policy.episodes, "train_return": total}
        yield row, deepcopy(policy)
