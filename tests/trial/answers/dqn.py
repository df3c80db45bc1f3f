# ruff: noqa: F821 (this is put at the end of the script, and replaces these parts of it)
"""Calls none of its equations: a deque, Huber's loss, whole copies, and an exponential ε."""

import random
from collections import deque


def mlp(inputs, widths, outputs, layer_norm=False):
    hidden = [nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 48), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(48, outputs))


def train(env, config, state=None):
    policy = make_policy(env, config, state)
    online, target = policy.network, deepcopy(policy.network)
    optimizer = torch.optim.AdamW(online.parameters(), config.step_size, amsgrad=True)
    memory, updates = deque(maxlen=config.buffer_size), 0
    while policy.steps < config.steps:
        obs, total, done = env.reset()[0], 0.0, False
        while not done:
            decay = np.exp(-10 * policy.steps / config.steps)
            if random.random() < config.epsilon + (1 - config.epsilon) * decay:
                action = env.action_space.sample()
            else:
                action = policy(obs)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            memory.append((obs, action, reward, next_obs, terminated))
            obs, total, done = next_obs, total + reward, terminated or truncated
            policy.steps += 1
            if len(memory) < config.warmup or policy.steps % config.update_every:
                continue

            sample = random.sample(memory, min(len(memory), config.minibatch))
            s, a, r, s2, ended = map(tensor, zip(*sample))
            y = torch.where(ended > 0, r, r + config.gamma * target(s2).max(1).values.detach())
            optimizer.zero_grad()
            nn.SmoothL1Loss()(online(s).gather(1, a.long()[:, None]), y[:, None]).backward()
            nn.utils.clip_grad_value_(online.parameters(), 100)
            optimizer.step()
            updates += 1
            if updates % 100 == 0:
                target.load_state_dict(online.state_dict())
        policy.episodes += 1
        row = {"steps": policy.steps, "episodes": policy.episodes, "train_return": total}
        yield row, deepcopy(policy)
