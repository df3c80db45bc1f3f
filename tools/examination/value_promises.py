"""The promises that show in a critic's values, and in the actions that are played."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
from examination import stages
from examination.subject import (
    NoWay,
    Subject,
    fit,
    keeps,
    reading,
    takes_several,
    torch_steps,
    with_tries,
)

GAMMA = 0.6  # far from 1, from γ², from 1 - γ and from any usual λ
TOLERANCE = 0.3  # in a value, where the prize is 2. The smallest usual mistake is 0.4
STILL = 1e-4  # a τ at which a target network stays as it began
NEVER = dict(update_every=10**6, updates_per_step=1e-9, step_size=1e-9)

ON_POLICY: dict = dict(hidden=32, layers=1, step_size=0.01, critic_step_size=0.01, gamma=GAMMA)
ON_POLICY |= dict(batch_steps=128, minibatch=64, epochs=5, objective="clip", baseline="learned")
REPLAY: dict = dict(hidden=32, minibatch=64, step_size=0.005, critic_step_size=0.005, gamma=GAMMA)
REPLAY |= dict(warmup=40, tau=0.2, n_step=1, update_every=1, updates_per_step=1)
REPLAY |= dict(mode="rl", population=1, elites=0, learner_episodes=3)  # ERL's learner alone

# What is asked, in order: the promise, the state, its true value, and how it is described.
TRUE_VALUES = [
    ("Rewards", stages.NOTHING, 0, "pays 0 and terminates"),
    ("Rewards", stages.LOSS, -1, "pays -1 and terminates"),
    ("Termination", stages.ENDED, 0, "pays 0, and terminates in a state that is worth 2"),
    ("Discount", stages.BEFORE, 2 * GAMMA, "pays 0, and leads to a state that is worth 2"),
    ("Discount", stages.FAR, 2 * GAMMA**2, "is two steps before a reward of 2"),
    ("Discount", stages.FARTHEST, 2 * GAMMA**3 - 1, "pays -1, three steps before a reward of 2"),
    ("Bootstrap", stages.CUT, 2 * GAMMA, "pays 0, and times out in a state that is worth 2"),
]
TRUE_Q = [
    ("Replay", stages.BLANK, 2, "pays 2, and has an observation of zeros, like an empty row"),
    ("Replay", stages.EARLY, 2, "pays 2, and is seen only in the warm-up"),
    ("Replay", stages.LATE, 2, "pays 2, and is seen only after the warm-up"),
]


def has_replay(subject: Subject) -> bool:
    return subject.name not in ("reinforce", "ppo")


def judge_values(values: np.ndarray, truths: list[tuple], remembers: bool) -> None:
    """`values` is one critic's, by state. Its unit is free, since rewards may be scaled."""
    prize, nothing = values[stages.PRIZE], values[stages.NOTHING]
    seen = f"A reward of 2 got the value {prize:.2f}, and a reward of 0 got {nothing:.2f}."
    keeps("Rewards", prize > nothing, seen)
    values = values / ((prize - nothing) / 2)
    for promise, state, truth, words in truths:
        seen = f"A step {words}. With γ = {GAMMA}, it is worth {truth:z.2f}."
        seen += f" The critic says {values[state]:z.2f}."
        keeps(promise, abs(values[state] - truth) < TOLERANCE, seen)
    if remembers:  # the mean is 1.3, and a buffer of only the newest steps gives 0
        seen = "A step paid 2 for two thirds of the run, and then 0. The critic says"
        keeps("Replay", values[stages.FADING] > 0.5, f"{seen} {values[stages.FADING]:z.2f}.")


def true_values(subject: Subject, lean: float, own: list) -> list[tuple]:
    """`lean` is the action that Q is asked about, and `own` has the policy's in each state."""
    if subject.name == "reinforce":  # it takes a time-out for an ending, as is usual
        return TRUE_VALUES[:-1]
    if subject.name == "ppo":
        return TRUE_VALUES
    left = right = 2.0
    if subject.name != "dqn":  # the target asks the actor, which need not have found the best
        left, right = -2 * own[stages.LEFT][0], 2 * own[stages.RIGHT][0]
    leads = "pays 0, and leads to a state where the policy's action pays"
    return [
        ("Action", stages.RIGHT, 2 * lean, f"pays {2 * lean:g} for the action that was played"),
        ("Action", stages.LEFT, -2 * lean, f"pays {-2 * lean:g} for the action that was played"),
        *TRUE_VALUES,
        ("Best", stages.TO_LEFT, GAMMA * left, f"{leads} {left:.1f}"),
        ("Best", stages.TO_RIGHT, GAMMA * right, f"{leads} {right:.1f}"),
        *TRUE_Q,
    ]


@with_tries
def check_values(subject: Subject, budget: int) -> None:
    """Each critic must reach the true values, on both sides of an ending and of a time-out."""
    actions = subject.actions[0]
    leans = [-1, 1] if actions == "discrete" else [-0.6, 0.6]
    states = [*range(stages.Values.size), stages.BLANK]
    stage: stages.Values
    if has_replay(subject):
        # Wide exploration, so that Q has seen every action that it is asked about.
        settings = REPLAY | dict(steps=700 * budget, epsilon=1.0, noise=1.0, n_step=2)
        settings |= dict(warmup=150 * budget, exploration="gaussian")
        stage = stages.ActionValues(actions, subject.seed)
        stage.warmup, stage.fades = settings["warmup"], 0.65 * settings["steps"]
    else:
        settings = ON_POLICY | dict(steps=1280 * budget)
        stage = stages.Values(actions, subject.seed)
    config = subject.config(settings)
    due, readings = [0.9 * config.steps, 0.95 * config.steps, config.steps], []
    own: list = []

    def read(policy: Any) -> None:
        if due and len(stage.log) >= due[0]:
            readings.append([subject.values(policy, stage, states, x) for x in leans])
            own[:] = own or stage.ask(policy)
            due.pop(0)

    if has_replay(subject):
        subject.train([stage], config, read)
    else:
        train_its_own_critic(subject, stage, config, read)
    if not readings:
        raise NoWay
    # The median of a few readings, since a critic that is still being trained jitters.
    for lean, critics in zip(leans, np.median(readings, axis=0)):
        for values in critics:
            judge_values(values, true_values(subject, lean, own), has_replay(subject))


def train_its_own_critic(subject: Subject, stage: stages.Stage, config: Any, each: Any) -> None:
    """A file may leave policy.critic unused, and keep another of which we know nothing."""
    policy, calls = subject.new_policy(stage, config), []
    with reading():
        hook = policy.critic.register_forward_hook(lambda *_: calls.append(1))

    def unwatched(policy: Any) -> None:
        before = len(calls)
        each(policy)
        del calls[before:]

    with hook:
        subject.train([stage], config, unwatched, policy)
    if not calls:
        raise NoWay


def check_lag(subject: Subject) -> None:
    """Each time that the target network catches up, one more reward joins the value."""
    stage = stages.Loops(subject.actions[0], subject.seed)
    # Large steps, so that only the targets hold Q back.
    fast = dict(step_size=0.01, critic_step_size=0.01, epsilon=1.0, noise=0.5)
    config = subject.config(REPLAY | fast, steps=280, warmup=60, gamma=0.99, tau=STILL)
    values = subject.values(subject.last_policy(stage, config), stage, [0, 1], 0.0)
    rewards = (values[0, 0] - values[0, 1]) / (2 * stage.reward)
    seen = f"With τ = {STILL}, the targets hardly change, so Q should hold about one step's reward."
    # Some files copy the whole network after each episode, which gives 11. No target gives 70.
    keeps("Lag", rewards < 25, f"{seen} It held {rewards:.0f}.")


def check_twins(subject: Subject) -> None:
    """The two critics begin in disagreement. Their slow copies stay so, and the lower must win."""
    torch, stage = sys.modules["torch"], stages.Doors("box", subject.seed)
    config = subject.config(REPLAY, steps=160, gamma=0.9, tau=STILL, noise=0.5)
    policy = subject.new_policy(stage, config)
    with reading():
        first, second = policy.critics
    obs, actions = torch.eye(6).repeat(5, 1), torch.linspace(-1, 1, 5).repeat_interleave(6)[:, None]
    wanted = torch.tensor([0.0, 0, 0, 2, -2, 0]).repeat(5)

    def loss() -> Any:
        errors = first(obs, actions).flatten() - wanted, second(obs, actions).flatten() + wanted
        return (errors[0] ** 2 + errors[1] ** 2).mean()

    fit(policy.critics.parameters(), loss, 60)
    if loss() > 0.2:
        raise NoWay
    values = subject.values(subject.last_policy(stage, config, policy), stage, [0, 1, 2], 0.0)[0]
    for door, said in enumerate(["2 and -2", "-2 and 2"]):
        used = (values[door] - values[2]) / config.gamma
        seen = f"The target critics valued the next state at {said}. The target used {used:z.1f}."
        keeps("Twins", used < -0.8, seen)


@with_tries
def check_epsilon(subject: Subject, budget: int) -> None:
    """With no updates, Q stays as it is, and each other action is a random one."""
    stage = stages.Idle("discrete", subject.seed)
    config = subject.config(REPLAY | NEVER, steps=2000 * budget, epsilon=0.1)
    policy = subject.last_policy(stage, config)
    greedy = stage.ask(policy)
    others = np.array([step.action != greedy[step.state] for step in stage.log])
    # One random action in four is the greedy one.
    first, last = [min(1, x.mean() / 0.75) for x in (others[:60], others[-config.steps // 6 :])]
    seen = f"ε should fall from 1 to 0.1. It began near {first:.2f}, and ended near {last:.2f}."
    keeps("Noise", first > 0.45 and 0 < last < 0.35, seen)


def check_noise(subject: Subject) -> None:
    """With no updates, the actor stays as it is, and the rest of each action is noise."""
    stage, sigma = stages.Idle("box", subject.seed), 0.1
    config = subject.config(REPLAY | NEVER, steps=800, noise=sigma)
    policy = subject.last_policy(stage, config)
    quiet = stage.ask(policy)
    noise = np.array([step.action - quiet[step.state] for step in stage.log[100:]])
    for mean, spread in zip(noise.mean(0), noise.std(0)):
        seen = f"With σ = {sigma}, the noise had mean {mean:.2f} and spread {spread:.2f}."
        # Ornstein-Uhlenbeck noise has 1.9 σ, noise that fades has less, and a random action 5.8 σ.
        keeps("Noise", 0.25 * sigma < spread < 4 * sigma and abs(mean) < 0.7 * spread, seen)
    together = np.corrcoef(noise.T)[0, 1]
    keeps("Noise", abs(together) < 0.8, "Both numbers of an action got the same noise.")


@contextmanager
def learning_rates(subject: Subject) -> Iterator[dict[Any, list[float]]]:
    """Gives, by the end, each optimiser's learning rate at each of its steps."""
    rates: dict[Any, list[float]] = defaultdict(list)
    if subject.name != "ddpg_quadcopter":
        with torch_steps(lambda x: rates[x].append(float(x.param_groups[0]["lr"]))):
            yield rates
        return
    base, optimizers = sys.modules["tensorflow"].keras.optimizers.Optimizer, []
    make = base.__init__

    def made(optimizer: Any, *args: Any, **keywords: Any) -> None:
        make(optimizer, *args, **keywords)
        optimizers.append(optimizer)

    with patch.object(base, "__init__", made):
        yield rates
    for optimizer in optimizers:  # a compiled step calls no hook
        if steps := int(optimizer.iterations.numpy()):
            rates[optimizer] = [float(optimizer.learning_rate.numpy())] * steps


def judge_updates(rates: dict[Any, list[float]], asked: int) -> None:
    """`asked` is how many updates the settings ask for, at the least."""
    remembering = [x for x in rates if getattr(x, "state", True)]  # plain SGD has nothing to lose
    seen = f"It made {len(remembering)} optimisers, and each new one forgets what the last knew."
    keeps("Updates", len(remembering) <= 5, seen)  # an actor, two critics, and some to spare
    for used in [rates[x] for x in remembering]:
        seen = f"The settings ask for {asked} updates. One optimiser made {len(used)}."
        keeps("Updates", len(used) >= asked / 6, seen)  # an actor may be delayed
        if len(used) >= 6:
            first, middle, last = [part.mean() for part in np.array_split(used, 3)]
            seen = f"In each third of the run, a learning rate was {first:.1g}, {middle:.1g}"
            seen += f" and {last:.1g}. It should stay as it is, or fall gently."
            keeps("Updates", min(used) >= 0 and middle > first / 5 and last < 2.5 * first, seen)


@with_tries
def check_play(subject: Subject, budget: int) -> None:
    """Late in training, it must be playing the better action, and with all of its actors."""
    actions = subject.actions[0]
    count = 2 if takes_several(subject.script) else 1
    envs: list = [stages.Sides(actions, subject.seed + i) for i in range(count)]
    if has_replay(subject):  # a target network that plays, or leads the actor, stays behind
        config = subject.config(REPLAY, steps=400 * budget, tau=STILL, epsilon=0.1, noise=0.1)
        asked = config.steps - config.warmup
    else:
        small = dict(batch_steps=64, minibatch=32, epochs=3, critic_epochs=2, step_size=0.02)
        config, asked = subject.config(ON_POLICY | small, steps=1280 * budget, gamma=0.3), 0
    with learning_rates(subject) as rates:
        subject.train(envs, config, lambda policy: None)
    judge_updates(rates, asked)
    for env in envs:
        if late := env.log[-len(env.log) // 5 :]:
            # A softmax that is taken twice never gets above 0.46.
            mean = np.mean([step.reward for step in late])
            seen = "The better action pays 1, and the worse -1."
            keeps("Play", mean > 0.65, f"{seen} Late in training it earned {mean:.2f} a step.")
