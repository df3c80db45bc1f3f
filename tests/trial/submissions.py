"""The marker's trial: right answers in other styles, and bugs in the loops. A model wrote them."""

import json
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
STYLES = ["reinforce", "ppo", "dqn", "td3", "ddpg_quadcopter"]

# For each promise, a bug that breaks it: the script, the check, right text and wrong text.
KNOWN_BUGS = {
    "Clip": ("ppo", "clip", "- old_log_probs[i])", "- pi.log_prob(actions[i]).detach())"),
    "Rewards": (
        "ppo",
        "values",
        "targets = advantages + values",
        "targets = (advantages - advantages.mean()) / (advantages.std() + 1e-8) + values",
    ),
    "Actors": (
        "ppo",
        "actors",
        "gae(rewards, values, next_values, terminated, truncated,",
        "gae(*map(torch.flatten, [rewards, values, next_values, terminated, truncated]),",
    ),
    "Bootstrap": (
        "ppo",
        "values",
        "batch.terminated, batch.truncated\n",
        "batch.terminated.max(batch.truncated), batch.truncated\n",
    ),
    "Discount": ("ppo", "values", "config.gamma, config.lam)", "config.lam, config.gamma)"),
    "Credit": (
        "ppo",
        "credit",
        "rewards, terminated, truncated = batch.rewards, batch.terminated, batch.truncated",
        "rewards, terminated, truncated = batch.rewards, batch.terminated, 0 * batch.truncated",
    ),
    "Batch": ("ppo", "credit", "for _ in range(config.epochs):", "for _ in range(1):"),
    "Entropy": ("ppo", "clip", "loss - config.entropy_bonus", "loss + config.entropy_bonus"),
    "Updates": ("ppo", "play", "(1 - policy.steps / config.steps)", "policy.steps / config.steps"),
    "Play": ("ppo", "play", "batches(envs, policy.actor,", "batches(envs, deepcopy(policy.actor),"),
    "Baseline": ("reinforce", "credit", "returns, baselines, len(", "returns, -baselines, len("),
    "Drawn": ("reinforce", "drawn", "actions.append(action)", "actions.append(action.clip(-1, 1))"),
    "Termination": (
        "ppo",
        "values",
        "next_values, terminated, truncated, config",
        "next_values, 0 * terminated, terminated.max(truncated), config",
    ),
    "Replay": (
        "dqn",
        "values",
        "rows = rng.integers(min(self.added, self.size), size=count)",
        "rows = rng.integers(2 * self.added, size=count)",
    ),
    "Lag": ("dqn", "lag", "= deepcopy(self.critic)", "= self.critic"),
    "Noise": ("dqn", "epsilon", "(obs)), epsilon, rng)", "(obs)), 0, rng)"),
    "Best": (
        "dqn",
        "values",
        "next_value(next_q, slow_next_q,",
        "next_value(-next_q, slow_next_q,",
    ),
    "Action": (
        "dqn",
        "values",
        "[torch.arange(len(obs)), actions.long()]  # of the actions taken",
        ".amax(1)",
    ),
    "Twins": ("td3", "twins", "next_value(next_q), disc", "next_q.mean(0), disc"),
}


def planted_bugs():
    """Those that harm learning, of 20 from a reader that had not seen the checks."""
    return [x for x in json.loads((HERE / "planted_bugs.json").read_bytes()) if x["harmful"]]


def shipped(name):
    (path,) = [x for x in [ROOT / f"{name}.py", ROOT / f"extras/{name}.py"] if x.exists()]
    return path.read_text(encoding="utf-8").partition("# --- utils: begin")[0]


def with_bug(name, old, new):
    assert shipped(name).count(old) == 1, f"{name} must have {old!r} once"
    return shipped(name).replace(old, new)


def in_another_style(name):
    return shipped(name) + (HERE / f"answers/{name}.py").read_text(encoding="utf-8")
