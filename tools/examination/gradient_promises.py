"""The promises of REINFORCE and PPO that show in the actor's gradient. It imports torch.

The gradient is a sum over steps of a weight times ∇ log π(a|s), and each weight should be that
step's advantage. If every observation is a one-hot vector of its own, each step has a column of
the first layer to itself. So the weights can be read off, however the file computed them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from examination.loading import Enough
from examination.stages import Bandit, Step, Unique
from examination.subject import NoWay, Subject, fit, keeps, reading, takes_several, torch_steps
from torch import Tensor

SETTINGS: dict = dict(hidden=32, layers=1, gamma=0.8, lam=0.95, noise=0.2, steps=2000)
SETTINGS |= dict(normalize=False, scale_rewards=False, entropy_bonus=0.0, objective="clip")
SETTINGS |= dict(reward_to_go=True, step_size=0.0011, critic_step_size=0.0123, critic_epochs=1)
PPO = SETTINGS | dict(batch_steps=48, minibatch=16, epochs=4)
REINFORCE = SETTINGS | dict(batch_steps=0, batch_episodes=8, baseline="learned")
# Episodes, as (length, times out). REINFORCE's are all alike, since a file may divide by the
# length, and may or may not bootstrap at a time-out.
MIXED, ALIKE = [(3, True), (5, False), (4, True), (2, False), (7, True)], [(6, False)]
# A share of the weights' variance. A right file leaves about 0, and a small bug about 0.06.
UNEXPLAINED = 0.03


@dataclass
class Iteration:
    """What a file played before one of its yields, and the gradients that it made of that."""

    plays: list[list[Step]] = field(default_factory=list)  # for each actor
    gradients: list[np.ndarray] = field(default_factory=list)  # a row for each state
    values: np.ndarray = field(default_factory=lambda: np.zeros(0))  # V of each state


def weights_of(optimizer: Any) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def withhold(optimizer: Any) -> None:
    """Take the gradients away, so that the step changes nothing."""
    for weight in weights_of(optimizer):
        weight.grad = None


def is_clipped(step: Step) -> bool:
    return np.ndim(step.action) > 0 and abs(step.action).max() > 0.999


def log_probs(actor: Any, states: Any, actions: Any) -> Tensor:
    actions = torch.tensor(np.array(actions))
    pi = actor(torch.eye(Unique.size)[states])
    return pi.log_prob(actions.float() if actions.ndim > 1 else actions)


def advantages(play: list[Step], rewards: Any, values: Any, gamma: float, lam: float) -> Any:
    """One actor's, by state, from the definition. Both arrays are by state too."""
    result, later = np.zeros(Unique.size), 0.0
    for step, following in zip(play[::-1], [None, *play[::-1]]):
        goes_on = following and following.state == step.next_state
        next_value = 0 if step.terminated else values[step.next_state]
        delta = rewards[step.state] + gamma * next_value - values[step.state]
        result[step.state] = later = delta + (gamma * lam * later if goes_on else 0)
    return result


class Experiment:
    """A few iterations in which the networks never change, and every gradient is kept."""

    def __init__(self, subject: Subject, actions: str, settings: dict, actors: int = 1) -> None:
        self.subject, self.config = subject, subject.config(settings)
        episodes = MIXED if subject.name == "ppo" else ALIKE
        self.stages: list = [
            Unique(actions, subject.seed + i, episodes[i:] + episodes[:i]) for i in range(actors)
        ]
        for stage in self.stages:
            stage.states = self.stages[0].states
        self.policy = subject.new_policy(self.stages[0], self.config)
        with reading():
            self.actor, critic = self.policy.network, self.policy.critic
            inputs = [x for x in self.actor.parameters() if x.shape[1:] == (Unique.size,)]
            self.first_layer = inputs[0]
        # A new critic says about 0 everywhere, and would hide what is done with its values.
        obs, wanted = torch.eye(Unique.size), torch.arange(Unique.size).square().sin()
        fit(critic.parameters(), lambda: ((critic(obs).flatten() - wanted) ** 2).mean(), 20)
        self.iterations: list[Iteration] = []
        self.stepped: set[Tensor] = set()  # the weights that were to be changed
        self.rate = 0.0  # the actor's learning rate

    def run(self, iterations: int) -> None:
        now, played = Iteration(), [0] * len(self.stages)

        def before_step(optimizer: Any) -> None:
            reached = {x for x in weights_of(optimizer) if x.grad is not None}
            self.stepped |= reached
            if self.first_layer in reached:
                now.gradients.append(-self.first_layer.grad.numpy().T.astype(float))
                self.rate = self.rate or optimizer.param_groups[0]["lr"]
                if not now.values.size:
                    states = list(range(Unique.size))
                    now.values = self.subject.values(self.policy, self.stages[0], states, 0)[0]
            withhold(optimizer)

        def after_iteration(_: Any) -> None:
            nonlocal now, played
            now.plays = [stage.log[start:] for stage, start in zip(self.stages, played)]
            self.iterations.append(now)
            now, played = Iteration(), [len(stage.log) for stage in self.stages]
            if len(self.iterations) == iterations:
                raise Enough

        with torch_steps(before_step):
            self.subject.train(self.stages, self.config, after_iteration, self.policy)
        foreign = self.stepped - set(self.policy.parameters())  # a critic of its own, perhaps
        complete = len(self.iterations) == iterations
        if (
            foreign
            or not complete
            or not all(x.gradients and all(x.plays) for x in self.iterations)
        ):
            raise NoWay

    def scores(self, steps: list[Step]) -> np.ndarray:
        """∇ log π(a|s) in the first layer, with a row for each state."""
        states = [step.state for step in steps]
        with reading():
            total = log_probs(self.actor, states, [step.action for step in steps]).sum()
            scores = torch.autograd.grad(total, self.first_layer)[0].numpy().T.astype(float)
        if np.delete(scores, states, axis=0).any():  # the observation is changed on its way in
            raise NoWay
        return scores

    def weights(self, iteration: Iteration, clipped_too: bool = False) -> list[tuple]:
        """For each gradient: the states whose weights can be read, and those weights."""
        steps = [step for play in iteration.plays for step in play]
        scores = self.scores(steps)
        sizes = (scores**2).sum(1)
        for step in steps:
            if is_clipped(step) and not clipped_too:
                sizes[step.state] = 0  # it was clipped, so we do not know what was drawn
        found = []
        for gradient in iteration.gradients:
            states = np.flatnonzero(gradient.any(1) & (sizes > 0))
            found.append((states, (gradient * scores).sum(1)[states] / sizes[states]))
        return found

    def terms(self, iteration: Iteration) -> np.ndarray:
        """The advantages' part from the rewards, their part from the critic, and a constant."""
        rewards, zeros = np.zeros((2, Unique.size))
        for step in [step for play in iteration.plays for step in play]:
            rewards[step.state] = step.reward
        rates = self.config.gamma, self.config.lam if self.subject.name == "ppo" else 1
        paid = sum(advantages(x, rewards, zeros, *rates) for x in iteration.plays)
        valued = sum(advantages(x, zeros, iteration.values, *rates) for x in iteration.plays)
        return np.column_stack([paid, valued, zeros + 1])


def explain(weights: list[tuple], terms: np.ndarray) -> tuple[float, np.ndarray]:
    """The share of the weights that the terms leave unexplained, and each term's factor.

    Each minibatch has factors of its own, since a file may scale it, or standardise it.
    """
    shares, factors = [], []
    for states, found in weights:
        if len(states) >= 2 * terms.shape[1]:
            factor = np.linalg.lstsq(terms[states], found, rcond=None)[0]
            # Weights that are all equal have no variance, and hold no advantage either.
            varies = found.std() > 1e-4 * abs(found).max()
            shares.append((found - terms[states] @ factor).var() / found.var() if varies else 1)
            factors.append(factor)
    if not shares:
        raise NoWay
    return float(np.mean(shares)), np.median(factors, axis=0)


def judge_batch(iteration: Iteration, epochs: int) -> None:
    states = [step.state for play in iteration.plays for step in play]
    uses = np.sum([gradient.any(1) for gradient in iteration.gradients], axis=0)
    strays = np.count_nonzero(np.delete(uses, states))
    seen = f"It trained on {strays} observations at which it had not acted in this iteration."
    keeps("Batch", not strays, seen)
    # Minibatches that are drawn with replacement miss a few steps.
    used, often = np.count_nonzero(uses), uses.sum() / len(states)
    keeps("Batch", used > 0.8 * len(states), f"It trained on {used} of its {len(states)} steps.")
    seen = f"With {epochs} epochs, each step was used {often:.1f} times, on average."
    keeps("Batch", often > epochs / 2, seen)


def judge_credit(experiment: Experiment, iteration: Iteration, promise: str) -> None:
    weights, terms = experiment.weights(iteration), experiment.terms(iteration)
    share, (paid, valued, _) = explain(weights, terms)
    if experiment.subject.name == "reinforce":  # the textbook's factor γ^t is right too
        t = np.arange(Unique.size)[:, None] % (ALIKE[0][0] + 1)
        textbook = explain(weights, terms * experiment.config.gamma**t)
        if textbook[0] < share:
            share, (paid, valued, _) = textbook
    seen = "Each ∇ log π(a|s) should be weighted by that step's advantage."
    fits = f"{seen} The true advantages explain only {1 - share:.0%} of its weights."
    keeps(promise, share < UNEXPLAINED, fits)
    keeps(promise, paid > 0, f"{seen} Its weights have the opposite sign.")
    # Rewards may be scaled. REINFORCE may have another baseline, which check_baseline judges.
    least = 0.05 if experiment.subject.name == "ppo" else -0.3
    seen = (
        f"In its advantages, the critic's values had {valued / paid:.1f} times their true weight."
    )
    keeps("Baseline", valued / paid > least, seen)


def check_credit(subject: Subject) -> None:
    for actions in subject.actions:
        experiment = Experiment(subject, actions, PPO if subject.name == "ppo" else REINFORCE)
        experiment.run(2)  # the second shows what is left over from the first
        for iteration in experiment.iterations:
            judge_batch(iteration, PPO["epochs"] if subject.name == "ppo" else 1)
            judge_credit(experiment, iteration, "Credit")

        step = experiment.stages[0].log[0]
        named = {name: x for name, x in experiment.actor.named_parameters() if x.requires_grad}
        total = log_probs(experiment.actor, [step.state], [step.action]).sum()
        slopes = torch.autograd.grad(total, list(named.values()), allow_unused=True)
        for (name, weight), slope in zip(named.items(), slopes):
            seen = f"π depends on the actor's {name}, but no optimiser changes that."
            keeps("Updates", slope is None or weight in experiment.stepped, seen)
        seen = "The actor's learning rate is config.critic_step_size."
        keeps("Updates", experiment.rate != SETTINGS["critic_step_size"], seen)


def check_drawn(subject: Subject) -> None:
    """With a wide π, the actions that the environment saw must not be enough to explain it."""
    if "box" not in subject.actions:
        raise NoWay
    settings = PPO if subject.name == "ppo" else REINFORCE
    experiment = Experiment(subject, "box", settings | dict(noise=2.0))
    experiment.run(1)
    (iteration,) = experiment.iterations
    clipped = np.mean([is_clipped(step) for step in iteration.plays[0]])
    share, _ = explain(experiment.weights(iteration, True), experiment.terms(iteration))
    seen = (
        f"{clipped:.0%} of its actions were clipped, and its gradient is that of the clipped ones."
    )
    keeps("Drawn", clipped < 0.3 or share > 1e-4, seen)  # an exact fit leaves only rounding


def check_actors(subject: Subject) -> None:
    if not takes_several(subject.script):
        raise NoWay
    experiment = Experiment(subject, subject.actions[0], PPO, actors=3)
    experiment.run(2)
    for iteration in experiment.iterations:
        judge_batch(iteration, PPO["epochs"])
        judge_credit(experiment, iteration, "Actors")


def check_baseline(subject: Subject) -> None:
    """Every episode ends with a large bonus, which any baseline takes off again."""
    for kind in ["learned", "linear"]:
        experiment = Experiment(subject, subject.actions[0], REINFORCE | dict(baseline=kind))
        experiment.stages[0].bonus = 10.0
        try:
            experiment.run(3)
        except NotImplementedError:  # only the learned baseline has to be written
            continue
        weights = experiment.weights(last := experiment.iterations[-1])
        found = np.concatenate([x for _, x in weights])
        _, (paid, valued, _) = explain(weights, experiment.terms(last))
        # The critic is held still, so it cannot take the bonus off. Using it is enough.
        uses_critic = kind == "learned" and paid > 0 and valued > 0.3 * paid
        seen = f'With baseline "{kind}", {(found > 0).mean():.0%} of its advantages were above 0.'
        keeps("Baseline", uses_critic or abs(found.mean()) < 1.5 * found.std(), seen)


def push_after(subject: Subject, chance: float, entropy_bonus: float = 0.0) -> float:
    """How hard the second epoch pushes π on, as a share of the first, if the first took π this far.

    `chance` is the better action's, which was about 0.5 when the batch was played.
    """
    stage = Bandit("discrete", subject.seed)
    settings = PPO | dict(batch_steps=64, minibatch=64, epochs=2, clip=0.2)
    config = subject.config(settings, entropy_bonus=entropy_bonus)
    policy, pushes = subject.new_policy(stage, config), list[float]()
    with reading():
        weights = list(policy.network.parameters())
        bias = [x for x in weights if x.shape == (2,) and slope(policy, x).any()][-1]
        move(policy, bias, 0.5)

    def before_step(optimizer: Any) -> None:
        if bias in set(weights_of(optimizer)) and bias.grad is not None:
            pushes.append(float(bias.grad[0] - bias.grad[1]))
            move(policy, bias, chance)
        withhold(optimizer)

    def stop(_: Any) -> None:
        raise Enough

    with torch_steps(before_step):
        subject.train([stage], config, stop, policy)
    if len(pushes) < 2 or not pushes[0] > 0:  # it may stop early once π has moved far
        raise NoWay
    return pushes[1] / pushes[0]


def log_odds(policy: Any) -> Tensor:
    pi = policy.network(torch.eye(Bandit.size)[:1])
    return (pi.log_prob(torch.tensor([1])) - pi.log_prob(torch.tensor([0]))).sum()


def slope(policy: Any, weight: Tensor) -> Tensor:
    with torch.enable_grad():
        return torch.autograd.grad(log_odds(policy), weight, materialize_grads=True)[0]


@torch.no_grad()
def move(policy: Any, bias: Tensor, chance: float) -> None:
    """Shift the output's bias, until the better action has this chance."""
    bias.data[1] += (np.log(chance / (1 - chance)) - log_odds(policy)) / slope(policy, bias)[1]


def check_clip(subject: Subject) -> None:
    """However many epochs it runs, the push must end once every ratio is past the clip."""
    if "discrete" not in subject.actions:
        raise NoWay
    # Unclipped, the push at 0.7 is 0.84 of the first one. Clipped, it is 0.
    tests: list[tuple[str, float, float, Callable, str]] = [
        ("Clip", 0.53, 0, lambda x: x > 0.3, "1.06, which is inside the clip, it should push on"),
        ("Clip", 0.7, 0, lambda x: x < 0.3, "1.4, which is past the clip, the push should be 0"),
        ("Clip", 0.3, 0, lambda x: x > 0.3, "0.6, which is the wrong way, it should push back"),
        ("Entropy", 0.7, 5, lambda x: x < 0.3, "1.4, a bonus for entropy should push π back"),
    ]
    for promise, chance, bonus, is_right, words in tests:
        push = push_after(subject, chance, bonus)
        seen = f"The clip is 0.2. Once the better action's ratio is {words}."
        keeps(promise, is_right(push), f"{seen} It pushed {push:.0%} as hard as at the start.")
