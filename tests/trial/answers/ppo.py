# ruff: noqa: F821 (this is put at the end of the script, and replaces these parts of it)
"""Wider networks, two optimisers, Huber's loss, halved rewards, and a fixed entropy bonus.

It standardises each minibatch, draws them with replacement, and stops early if π moves far.
"""


def mlp(inputs, widths, outputs, gain):
    hidden = [nn.Linear(inputs, 96), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(96, outputs))


def improve(policy, optimizers, batch, config):
    obs, actions = batch.obs.transpose(0, 1), batch.actions.transpose(0, 1)
    advantages, targets = [], []
    with torch.no_grad():
        for n in range(len(obs)):  # one actor at a time
            values, next_values = policy.critic(obs[n]), policy.critic(batch.next_obs[:, n])
            flags = batch.terminated[:, n], batch.truncated[:, n]
            rewards = batch.rewards[:, n] / 2
            advantages.append(gae(rewards, values, next_values, *flags, config.gamma, config.lam))
            targets.append(advantages[-1] + values)
        obs, actions = obs.flatten(0, 1), actions.flatten(0, 1)
        advantages, targets = torch.cat(advantages), torch.cat(targets)
        old = policy.actor(obs).log_prob(actions)

    for _ in range(config.epochs * math.ceil(len(obs) / config.minibatch)):
        i = np.random.choice(len(obs), min(config.minibatch, len(obs)), replace=False)
        optimizers[1].zero_grad()
        nn.functional.huber_loss(policy.critic(obs[i]), targets[i]).backward()
        optimizers[1].step()
        pi = policy.actor(obs[i])
        change = pi.log_prob(actions[i]) - old[i]
        if (change.exp() - 1 - change).mean() < 0.1:
            weights = (advantages[i] - advantages[i].mean()) / (advantages[i].std() + 1e-6)
            optimizers[0].zero_grad()
            (
                clipped_loss(change.exp(), weights, config.clip) - 0.01 * pi.entropy().mean()
            ).backward()
            optimizers[0].step()


def train(env, config, *more_envs, state=None):
    torch.manual_seed(config.seed)
    policy, envs = make_policy(env, config, state), [Guarded(x) for x in [env, *more_envs]]
    optimizers = [
        torch.optim.AdamW(x.parameters(), config.step_size) for x in [policy.actor, policy.critic]
    ]
    length = config.batch_steps // len(envs)
    seeds = [config.seed + n for n in range(len(envs))]
    for batch, returns in batches(envs, policy.actor, length, seeds):
        improve(policy, optimizers, batch, config)
        policy.steps += length * len(envs)
        policy.episodes += len(returns)
        row = {"steps": policy.steps, "episodes": policy.episodes}
        yield row | {"train_return": np.mean(returns or np.nan)}, deepcopy(policy)
        if policy.steps >= config.steps:
            break
