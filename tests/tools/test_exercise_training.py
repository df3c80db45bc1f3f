"""The training mark: bugs in the loop lose it, and right answers keep it."""

import sys
import time
from pathlib import Path

import pytest
from examination.report import RUNGS
from helpers import edited, source
from marking import learning_checks, marker
from marking.trials import TRIALS

DQN_TARGETS = """\
            next_values = next_value(next_q, slow_next_q, self.config.double)
            targets = td_target(rewards, terminated, next_values, self.config.gamma)
"""
DQN_FOLLOW = "follow(self.target_critic, self.critic, self.config.tau)"
DQN_EXPLORE = "explore(learner.critic(tensor(obs)), epsilon, rng)"
DQN_HARD_COPY = """self.updates = getattr(self, "updates", 0) + 1
        if self.updates % 100 == 0:
            self.target_critic.load_state_dict(self.critic.state_dict())"""
TD3_FOLLOW = "follow(self.target_critics, self.critics, self.config.tau)"
NEXT_OBS = "obs = np.array(next_obs)"
UNSCALED = "(1 - fraction) * space.low + fraction * space.high", "2 * fraction.clip(0, 1) - 1"
FIRST_REWARD = "episode.sum() for episode in rewards]\n", "episode[0] for episode in rewards]\n"


def dqn_without_its_equations(mask):
    targets = f"            targets = rewards + self.config.gamma * {mask} * slow_next_q.amax(1)\n"
    choice = "int(learner.critic(tensor(obs)).argmax())"
    choice += " if np.random.rand() > epsilon else np.random.randint(env.action_space.n)"
    return [(DQN_TARGETS, targets), (DQN_FOLLOW, DQN_HARD_COPY), (DQN_EXPLORE, choice)]


# As (script, the task that shows it, right text, wrong text).
BUGS = [
    ("hill_climbing", "Cue", "score, candidates, scores)\n", "-score, candidates, -scores)\n"),
    (
        "hill_climbing",
        "Cue",
        "score, scores = means[0], means[1:]",
        "score, scores = means[0], means[:-1]",
    ),
    ("hill_climbing", "Delay", "(episode, config.gamma)", "(episode, 0.1)"),
    ("hill_climbing", "Reach", *UNSCALED),
    ("cem", "Cue", "theta=theta, sigma=sigma, steps", "sigma=sigma, steps"),
    ("cem", "Pairing", *FIRST_REWARD),
    ("ars", "Cue", "policy.theta + ars_step", "policy.theta - ars_step"),
    ("ars", "Pairing", ".reshape(-1, 2)", ".reshape(2, -1).T"),
    (
        "openai_es",
        "Cue",
        "epsilon_from(seed, policy.theta.size) for",
        "epsilon_from(seed + 1, policy.theta.size) for",
    ),
    ("openai_es", "Cue", "adam_step(d, moments", "adam_step(gradient, moments"),
    ("reinforce", "Cue", "torch.cat(actions))", "torch.cat(actions[::-1]))"),
    ("reinforce", "Explore", "[-1]).sample())", "[-1]).mode)"),
    (
        "reinforce",
        "Pairing",
        "reward_to_go(episode, config.gamma) for",
        "reward_to_go(episode[::-1], config.gamma) for",
    ),
    ("reinforce", "Delay", "reward_to_go(episode, config.gamma) for", "np.array(episode) for"),
    (
        "reinforce",
        "Leak",
        "tensor(np.concatenate(to_go))",
        "tensor(reward_to_go(sum(rewards, []), config.gamma))",
    ),
    (
        "ppo",
        "Cue",
        "ratios, advantages[i], config.clip",
        "ratios, advantages[: len(i)], config.clip",
    ),
    ("ppo", "Pairing", "obs, total = next_obs, total", "obs, total = obs, total"),
    ("ppo", "Delay", "config.gamma, config.lam)", "0, config.lam)"),
    (
        "ppo",
        "Ending",
        "next_values, terminated, truncated, config",
        "next_values, 0 * terminated, truncated, config",
    ),
    (
        "ppo",
        "Leak",
        "next_values, terminated, truncated, config",
        "next_values * (1 - terminated), 0 * terminated, truncated, config",
    ),
    ("ppo", "Reach", *UNSCALED),
    ("dqn", "Explore", DQN_EXPLORE, DQN_EXPLORE.replace("epsilon", "0")),
    ("dqn", "Pairing", NEXT_OBS, "pass"),
    ("dqn", "Pairing", "replay.add(obs, action", "replay.add(next_obs, action"),
    ("dqn", "Delay", "self.target_critic(next_obs)", "self.target_critic(obs)"),
    ("dqn", "Ending", "td_target(rewards, terminated,", "td_target(rewards, 0 * terminated,"),
    ("td3", "Cue", "actor_loss = -self", "actor_loss = self"),
    ("td3", "Delay", TD3_FOLLOW, "pass"),
    ("td3", "Ending", "next_obs, terminated)\n", "next_obs, truncated)\n"),
    ("td3", "Reach", *UNSCALED),
    ("erl", "Cue", "policy.population[-1] = deepcopy(learner.actor)", "pass"),
    ("erl", "Delay", TD3_FOLLOW, "pass"),
    ("erl", "Ending", "td_target(returns, terminated,", "td_target(returns, 0 * terminated,"),
    ("erl", "Reach", "policy.population, fate = evolve", "_, fate = evolve"),
    (
        "ddpg_quadcopter",
        "Delay",
        "slow.assign(polyak(slow, fast, self.tau))",
        "polyak(slow, fast, self.tau)",
    ),
    (
        "ddpg_quadcopter",
        "Ending",
        "n_step_returns(rewards, terminated,",
        "n_step_returns(rewards, False,",
    ),
]


def trial_of(name, rung):
    return next(trial for trial in TRIALS[name] if trial.rung.__name__ == rung)


@pytest.fixture
def mark(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # the marker adds the student's folder

    def verdicts(name, edits):
        Path("mine.py").write_text(source(name, edits), encoding="utf-8")
        return dict(marker.verdicts(name, Path("mine.py"), 15))

    return verdicts


@pytest.mark.parametrize(
    ("name", "rung", "old", "new"), BUGS, ids=[f"{name}-{rung}" for name, rung, *_ in BUGS]
)
def test_a_bug_in_the_loop_fails_the_task_that_needs_it(name, rung, old, new, monkeypatch):
    # The longer tries take nine times as long, so only the DQN submissions below get them.
    monkeypatch.setattr(learning_checks, "BUDGETS", [1])
    script = edited(name, (old, new))
    with pytest.raises(AssertionError, match=f"expected: it can {RUNGS[rung].ability}"):
        learning_checks.check_ability(script, trial_of(name, rung), lambda: None)


def test_every_exercise_and_every_ability_has_a_planted_bug():
    assert {name for name, *_ in BUGS} == set(TRIALS) == set(marker.EQUATIONS)
    rungs = {trial.rung.__name__ for trials in TRIALS.values() for trial in trials}
    assert {rung for _, rung, *_ in BUGS} == rungs


@pytest.mark.parametrize(
    ("edits", "rung"),
    [([(DQN_FOLLOW, "pass")], "Delay"), (dqn_without_its_equations(mask="1"), "Ending")],
    ids=["frozen target", "no done mask"],
)
def test_a_dqn_that_cannot_learn_cartpole_loses_the_training_mark(edits, rung, mark):
    verdicts = mark("dqn", edits)
    assert f"wrong\n    expected: it can {RUNGS[rung].ability}\n" in verdicts.pop("training")
    assert set(verdicts.values()) == {"right"}


def test_a_right_dqn_need_not_call_its_equations(mark):
    verdicts = mark("dqn", dqn_without_its_equations(mask="(1 - terminated)"))
    assert set(verdicts.values()) == {"right"}


def test_a_file_that_seeds_nothing_plays_the_same_each_time():
    script = edited(
        "dqn",
        ("torch.manual_seed(config.seed)", "pass"),
        ("default_rng([config.seed, policy.steps])", "default_rng()"),
        ("env.reset(seed=int(rng.integers(2**31)))", "env.reset()"),
    )
    trial = trial_of("dqn", "Cue")
    first, second = trial.task(0), trial.task(0)
    for task in [first, second]:
        settings = trial.settings | dict(seed=0, steps=150)
        learning_checks.last_policy(script, task, settings, lambda: None)
    assert len(first.record.plays) >= 150 and first.record.plays == second.record.plays


def test_slow_training_is_not_taken_for_a_hang():
    pause = "__import__('time').sleep(0.02)\n        rng = np.random.default_rng([config"
    script = edited("cem", ("rng = np.random.default_rng([config", pause))
    start, seconds = time.monotonic(), 0.8 / marker.TRAINING_TIMEOUTS
    assert marker.mark_training(script, "cem", TRIALS["cem"], Path("edited.py"), seconds) == "right"
    assert time.monotonic() - start > 0.8
