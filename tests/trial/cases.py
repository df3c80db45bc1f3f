"""The doctor's trial: right agents, and one-line bugs to plant in them.

A model wrote the agents, the bugs and their labels. The kinds of bug come from public reports:

    broadcast   github.com/PacktPublishing/Deep-Reinforcement-Learning-Hands-On/issues/74
                github.com/RITCHIEHuang/DeepRL_Algorithms/issues/13
    softmax     github.com/DeepReinforcementLearning/DeepReinforcementLearningInAction/issues/32
    shift       github.com/openai/spinningup/issues/50
    shuffle     github.com/UoA-CARES/cares_reinforcement_learning/issues/46
    order       github.com/lorenmt/minimal-isaac-gym/issues/4
    mask        github.com/navneet-nmk/pytorch-rl/issues/2
    leak        github.com/vietnh1009/Super-mario-bros-PPO-pytorch/issues/21
    target      github.com/kakaoenterprise/JORLDY/issues/120
    scale       github.com/vwxyzjn/cleanrl/pull/211

The other kinds are the doctor's own list. Every third bug is held out, and so are the last three
agents written from scratch, with all their bugs: none of those was run while the doctor was tuned.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHIPPED = "hill_climbing ars openai_es reinforce ppo ddpg_quadcopter erl"
SHIPPED += " extras/cem extras/dqn extras/td3"
SCRATCH = "reinforce_episodic reinforce_numpy dqn_classes ppo_flat a2c_gaussian ddpg_arrays"
SCRATCH += " q_table es_numpy"
HELD_OUT_AGENTS = ["sarsa_linear", "vpg_batch", "sac_small"]
AGENTS = [
    *SHIPPED.split(),
    *(f"sb3/{name}" for name in ["PPO", "A2C", "DQN", "TD3"]),
    *SCRATCH.split(),
    *HELD_OUT_AGENTS,
]

# For each agent: the cause in tools/examination/report.py, the right text, and the wrong text.
PLANTS = {
    "reinforce_episodic": [
        ("sign", "loss = -(torch", "loss = (torch"),
        ("order", "returns.insert(0, g)", "returns.append(g)"),
        ("order", "in reversed(rewards)", "in rewards"),
        ("softmax", "Softmax(dim=1)", "Softmax(dim=0)"),
        ("broadcast", "torch.cat(log_probs)", "torch.stack(log_probs)"),
        ("truncated", "terminated or truncated", "terminated"),
    ],
    "reinforce_numpy": [
        ("stale", "s = s2", "pass"),
        ("order", "rewards[i:]", "rewards[: i + 1]"),
        ("shift", "- p, s))", "- p, s2))"),
        ("step", "w += alpha", "w + alpha"),
        ("seed", "env.reset()", "env.reset(seed=0)"),
        ("sign", "np.eye(n)[a] - p", "p - np.eye(n)[a]"),
    ],
    "dqn_classes": [
        ("target", "if t % 500 == 0:", "if t == 0:"),
        ("mask", " * (1 - done))", ")"),
        ("bootstrap", "(1 - done))", "done)"),
        ("stale", "state = next_state", "pass"),
        ("explore", "agent.act(state, eps)", "agent.act(state)"),
        ("broadcast", ".unsqueeze(1)).squeeze(1)", ".unsqueeze(1))"),
        ("gradient", "Adam(self.online.", "Adam(self.target."),
    ],
    "ppo_flat": [
        ("leak", "lam * alive * last", "lam * last"),
        ("shuffle", "adv = advantages[mb]", "adv = advantages[np.sort(mb)]"),
        ("mask", "alive = 1 - dones[t]", "alive = 1"),
        ("zero_grad", "optimizer.zero_grad()", "pass"),
        (
            "sign",
            "dist.log_prob(actions[mb]) - logps[mb]",
            "logps[mb] - dist.log_prob(actions[mb])",
        ),
    ],
    "a2c_gaussian": [
        ("outside", "np.clip(a, -1, 1)", "a"),
        ("step", "v_opt.step()", "pass"),
        ("leak", "0.99 * mask * ret", "0.99 * ret"),
        ("broadcast", "logp.sum(-1)", "logp.sum(-1, keepdim=True)"),
    ],
    "ddpg_arrays": [
        ("scale", "(high + low) / 2 + a * (high - low) / 2", "np.clip(a, low, high)"),
        ("sign", "actor_loss = -critic", "actor_loss = critic"),
        ("target", "soft_update(critic_target, critic)", "pass"),
        ("mask", "0.99 * (1 - d) *", "0.99 *"),
    ],
    "q_table": [
        ("explore", "epsilon=0.1", "epsilon=0.0"),
        ("bootstrap", "r if terminated else", "r if not terminated else"),
        ("stale", "        s = s2\n", ""),
    ],
    "es_numpy": [("shuffle", "tensordot(z, noise, 1)", "tensordot(np.sort(z), noise, 1)")],
    "ppo": [
        ("mask", "gamma * (1 - terminated) * next_values", "gamma * next_values"),
        ("leak", "lam * (1 - terminated) * (1 - truncated)", "lam + 0 * rewards"),
        ("stale", "current[n] = next_obs[t, n]", "pass"),
        ("broadcast", "value_loss(critic(obs[i]), ", "value_loss(critic(obs[i])[:, None], "),
    ],
    "reinforce": [
        ("order", "reversed(range(len(rewards)))", "range(len(rewards))"),
        ("zero_grad", "        optimizer.zero_grad()\n", ""),
    ],
    "ars": [("sign", "policy.theta + ars_step", "policy.theta - ars_step")],
    "extras/dqn": [
        ("shift", "replay.add(obs, action", "replay.add(next_obs, action"),
        ("bootstrap", "rewards + gamma * (1 - terminated) * next_q", "rewards"),
    ],
    "extras/cem": [("sign", "np.argsort(-scores)", "np.argsort(scores)")],
    "sarsa_linear": [("mask", "0 if terminated else self.w[a2]", "self.w[a2]")],
    "vpg_batch": [
        ("softmax", "pi(x), dim=1", "pi(x), dim=0"),
        ("shift", "observations.append(ob.copy())", "observations.append(next_ob.copy())"),
    ],
    "sac_small": [
        (
            "scale",
            "space.low + (a + 1) / 2 * (space.high - space.low)",
            "a.clip(space.low, space.high)",
        ),
    ],
}
BUGS = [(agent, *plant) for agent, plants in PLANTS.items() for plant in plants]
HELD_OUT_BUGS = [x for i, x in enumerate(BUGS) if i % 3 == 2 or x[0] in HELD_OUT_AGENTS]


def source(agent, old="", new=""):
    """An agent's text, with a bug if one is given."""
    if agent.startswith("sb3/"):
        return source("sb3", "PPO", agent.removeprefix("sb3/"))
    folder = ROOT if agent in SHIPPED.split() else ROOT / "tests/trial/agents"
    text = (folder / f"{agent}.py").read_text(encoding="utf-8")
    assert not old or text.count(old) == 1, f"{agent} must have {old!r} once"
    return text.replace(old, new)
