"""The checks of PPO's equations."""

from typing import Any

import numpy as np
import torch
from examination.subject import takes_several
from marking import gradient_checks
from marking.gradient_checks import gradient
from marking.judging import close, equation, plain

value_loss_by_hand = gradient_checks.value_loss_by_hand


def gae(script: Any, *columns: Any, gamma: float = 1, lam: float = 1) -> Any:
    """The columns are rewards, values, next values, terminated and truncated."""
    return script.gae(*(torch.tensor(x, dtype=torch.float32) for x in columns), gamma, lam)


@equation("gae")
def episode_ends(script: Any) -> None:
    close(gae(script, [1], [0], [10], [0], [1]), [11], what="a time-out bootstraps:")
    close(gae(script, [1], [0], [10], [1], [0]), [1], what="a termination does not:")
    close(gae(script, [1], [0], [10], [1], [1]), [1], what="nor do both at once:")
    zeros = [0, 0, 0]
    advantages = gae(script, [0, 0, 100], zeros, zeros, zeros, [0, 1, 0])
    close(advantages, [0, 0, 100], what="no leak across a reset:")


@equation("gae")
def gae_limits(script: Any) -> None:
    steps = [1, 2, 4], [1, 2, 6], [2, 6, 8], [0, 0, 0], [0, 0, 0]
    close(gae(script, *steps, gamma=0.5, lam=0), [1, 3, 2], what="TD errors")
    close(gae(script, *steps, gamma=0.5, lam=1), [3, 4, 2], what="returns less values")


@equation("gae")
def gae_is_the_double_sum(script: Any) -> None:
    rng = np.random.default_rng(0)
    for gamma, lam in [(0, 1), (1, 0), (1, 1), *rng.random((27, 2)).tolist()]:
        rewards, values, nexts = rng.normal(size=(3, 8))
        ended, cut = rng.random((2, 8)) < 0.2
        expected = np.zeros(8)
        for t in range(8):
            for k in range(t, 8):
                delta = rewards[k] + (0 if ended[k] else gamma * nexts[k]) - values[k]
                expected[t] += (gamma * lam) ** (k - t) * delta
                if ended[k] or cut[k]:
                    break
        close(gae(script, rewards, values, nexts, ended, cut, gamma=gamma, lam=lam), expected, 1e-5)


@equation("gae", calls="a call for each of two actors, and then one for both")
def each_actor_has_a_column(script: Any) -> None:
    if takes_several(script):  # a file whose train takes one environment only ever has (T,)
        rewards, values, nexts = np.random.default_rng(1).normal(size=(3, 4, 2))
        ended, cut = np.zeros((2, 4, 2))
        ended[1, 0] = cut[2, 1] = 1
        columns = np.array([rewards, values, nexts, ended, cut])
        alone = [plain(gae(script, *columns[..., n], gamma=0.9, lam=0.8)) for n in range(2)]
        close(gae(script, *columns, gamma=0.9, lam=0.8), np.transpose(alone), 1e-5)


@equation("clipped_loss")
def clipping_stops_the_gradient_in_exactly_two_regions(script: Any) -> None:
    ratios = torch.tensor([0.7, 0.9, 1.0, 1.1, 1.3] * 2, requires_grad=True)
    loss = script.clipped_loss(ratios, torch.tensor([2.0] * 5 + [-1.0] * 5), 0.2)
    close(loss, -(2 * 4.9 - 5.1) / 10)
    slopes = [-0.2, -0.2, -0.2, -0.2, 0, 0, 0.1, 0.1, 0.1, 0.1]
    close(gradient(loss, ratios), slopes, what="gradient")
    close(script.clipped_loss(ratios[:5], torch.ones(5), 0.05), -4.7 / 5)
    close(script.clipped_loss(ratios[:5], -torch.ones(5), 0.05), 5.3 / 5)


@equation("clipped_loss")
def at_ratio_one_it_is_the_policy_gradient(script: Any) -> None:
    logits = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
    log_probs, advantages = logits.log_softmax(0), torch.tensor([1.0, -2.0, 3.0])
    expected = gradient(-(log_probs * advantages).mean(), logits)
    loss = script.clipped_loss((log_probs - log_probs.detach()).exp(), advantages, 0.2)
    close(gradient(loss, logits), expected, what="gradient")
