"""What each algorithm with a critic promises. The marker and the doctor check copies for it.

The ladder's tasks ask only whether the right action is found in the end. These checks find the
bugs that slow learning without stopping it.
"""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from examination.subject import Broken, NoWay, Subject


class Promise(NamedTuple):
    ability: str  # it follows "it can"
    causes: str


PROMISES = {
    "Rewards": Promise(
        "bring its critic to the true values",
        "The critic is not trained, or its targets are wrong: standardised advantages, a reward"
        " that was changed or summed, or another step's target.",
    ),
    "Termination": Promise(
        "expect nothing after a termination",
        "The done mask is missing, or is not `terminated`.",
    ),
    "Discount": Promise(
        "add the next state's value, discounted by gamma",
        "γ is missing, or swapped with another setting. Or the next value is of the wrong state,"
        " or comes from a target network that never moves.",
    ),
    "Bootstrap": Promise(
        "count the next state's value at a time-out",
        "The done mask includes `truncated`, or the observation after the reset is stored as the"
        " next one.",
    ),
    "Action": Promise(
        "value each action as it was played",
        "The stored action lacks its noise, or is in the environment's units. Or the loss takes Q"
        " of another action, or one of the critics is not trained.",
    ),
    "Best": Promise(
        "value the next state by its best action",
        "The next action is not the best one, or is chosen for another observation. Or the target"
        " actor never moves.",
    ),
    "Replay": Promise(
        "learn from all that is in its replay buffer",
        "The buffer is too small or is emptied. Or minibatches hold only the newest steps, only the"
        " oldest, or rows that were never filled.",
    ),
    "Lag": Promise(
        "take its targets from a slow copy",
        "The target comes from the trained network, the target network is the same object and not"
        " a copy, or τ and 1 - τ are swapped.",
    ),
    "Twins": Promise(
        "take the lower of its two critics",
        "The target uses one critic, their mean or the higher one.",
    ),
    "Noise": Promise(
        "explore as much as its settings say",
        "The noise is missing, one-sided or of the wrong size. Or ε falls at once, or never.",
    ),
    "Play": Promise(
        "play what it has learned",
        "It acts with an old copy or a target network, or the actor climbs a target critic. Or π"
        " cannot become sure, as when a softmax is taken twice.",
    ),
    "Updates": Promise(
        "update as its settings say",
        "An optimiser is made inside the loop, lacks some weights, or has the wrong learning rate."
        " Or the update is outside the loop that it belongs in.",
    ),
    "Batch": Promise(
        "learn from all of its newest batch, and from nothing else",
        "Old steps are never cleared, an observation is stale or a step late, or some minibatches"
        " or epochs are left out.",
    ),
    "Credit": Promise(
        "weight each action by its own advantage",
        "The returns or advantages get a wrong argument, run across a reset, are standardised"
        " within an episode, or are paired with other steps. Or log π is of another action.",
    ),
    "Drawn": Promise(
        "learn from each action as it was drawn",
        "The clipped action is stored. Only the environment should get that one.",
    ),
    "Baseline": Promise(
        "subtract a baseline",
        "The baseline is left out, is added, or is never fitted.",
    ),
    "Actors": Promise(
        "credit each actor's rewards to that actor",
        "(T, N) is flattened before the advantages are summed, or in two different orders.",
    ),
    "Clip": Promise(
        "stop moving the policy at the clip",
        "The old log-probabilities are computed afresh, so the ratio is always 1. Or the ratio is"
        " not exp(new - old), or the clip is not config.clip.",
    ),
    "Entropy": Promise("reward entropy", "The entropy bonus is added to the loss, not subtracted."),
}

# Each check's module, and the promise that stands for it in the doctor's list.
CHECKS = {
    "values": ("value_promises", "Rewards"),
    "lag": ("value_promises", "Lag"),
    "twins": ("value_promises", "Twins"),
    "epsilon": ("value_promises", "Noise"),
    "noise": ("value_promises", "Noise"),
    "play": ("value_promises", "Play"),
    "credit": ("gradient_promises", "Credit"),
    "drawn": ("gradient_promises", "Drawn"),
    "baseline": ("gradient_promises", "Baseline"),
    "actors": ("gradient_promises", "Actors"),
    "clip": ("gradient_promises", "Clip"),
}
MADE_BY = {
    "reinforce": ["values", "credit", "drawn", "baseline", "play"],
    "ppo": ["values", "credit", "drawn", "actors", "clip", "play"],
    "dqn": ["values", "lag", "epsilon", "play"],
    "ddpg_quadcopter": ["values", "lag", "noise", "play"],
    "td3": ["values", "lag", "twins", "noise", "play"],
    "erl": ["values", "lag", "twins", "noise", "play"],
}


def try_check(subject: Subject, check: str) -> Broken | bool:
    """True if it passes, False if there is no way to tell, or else the promise that is broken."""
    # By name, since one of the modules imports torch, which must not meet TensorFlow.
    run: Callable = getattr(import_module(f"examination.{CHECKS[check][0]}"), f"check_{check}")
    try:
        run(subject)
    except NoWay:
        return False
    except Broken as broken:
        return broken
    return True
