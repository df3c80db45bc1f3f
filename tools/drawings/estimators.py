"""What REINFORCE and PPO estimate, on tasks whose exact answer is known."""

from pathlib import Path

import numpy as np
import torch
from drawings.style import BLUE, GREY, ORANGE, panels

import ppo
import reinforce

GAINS = np.array([1, -0.5] * 4)  # each of 8 rewards is 1, plus this if a button is pressed
EXACT = np.array([1, -0.5])  # 4 steps × the gain × the sigmoid's slope at 0, which is 1/4


def estimate(kind: str, episodes: int, rng: np.random.Generator) -> np.ndarray:
    """One batch's gradient. θ holds the logit of pressing at even steps, and at odd ones."""
    theta, presses = torch.zeros(2, requires_grad=True), rng.integers(2, size=(episodes, 8))
    returns = np.array([reinforce.reward_to_go(list(1 + GAINS * x), 1) for x in presses])
    values = reinforce.reward_to_go(list(1 + GAINS / 2), 1) * (kind == "With a baseline")
    weights = returns[:, :1].repeat(8, axis=1) if kind == "Whole return" else returns
    pi = torch.distributions.Bernoulli(logits=theta.repeat(4))
    columns = pi.log_prob(reinforce.tensor(presses)), *map(reinforce.tensor, (weights, values))
    loss = reinforce.reinforce_loss(columns[0], columns[1], columns[2], episodes)
    return -torch.autograd.grad(loss, theta)[0].numpy()


def gradient_cloud(path: Path) -> None:
    figure, all_axes = panels(1, 3, (9.6, 4), sharex=True, sharey=True)
    for axes, kind in zip(all_axes, ["Whole return", "Reward to go", "With a baseline"]):
        rng = np.random.default_rng(100)
        cloud = np.array([estimate(kind, 16, rng) for _ in range(500)])
        axes.plot(*cloud.T, ".", color=BLUE, alpha=0.3, ms=4, label="estimate from 16 episodes")
        axes.plot(*EXACT, "*", mfc=ORANGE, mec="k", ms=13, label="exact gradient")
        axes.axhline(0, color=GREY, lw=0.7)
        axes.axvline(0, color=GREY, lw=0.7)
        title = f"{kind}\nvariance {cloud.var(axis=0).sum():.1f}\n"
        title += f"{(cloud @ EXACT < 0).mean():.0%} point the wrong way"
        axes.set(title=title, xlabel="derivative for the first weight")
    all_axes[0].set_ylabel("derivative for the second weight")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(path)


def clipping(path: Path) -> None:
    figure, all_axes = panels(1, 2, (8.4, 3.4))
    ratios = torch.linspace(0.5, 1.5, 101)
    for axes, sign, action in zip(all_axes, [1.0, -1.0], ["good", "bad"]):
        objective = [-ppo.clipped_loss(x, torch.tensor(sign), 0.2).item() for x in ratios]
        axes.axvspan(0.8, 1.2, color="0.92", label="1 ± ε")
        axes.plot(ratios, sign * ratios, "--", color=ORANGE, label="ρA, unclipped")
        axes.plot(ratios, objective, color=BLUE, lw=2.5, label="clipped objective")
        axes.plot(1, sign, "ko", label="before the first update")
        axes.set(title=f"A {action} action, A = {sign:+.0f}".replace("-", "−"), ylabel="objective")
        axes.set_xlabel("ratio ρ = π(a|s) / π_old(a|s)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path)


def first_advantages(error: float, lam: float, rng: np.random.Generator) -> np.ndarray:
    """A_0 in 4,000 episodes whose true values are 0. After step 0, the critic predicts `error`."""
    rewards = ppo.tensor(rng.normal(0, 0.6, (40, 4000)))  # a column for each episode
    values, next_values = torch.full_like(rewards, error), torch.full_like(rewards, error)
    values[0] = 0
    terminated, truncated = torch.zeros_like(rewards), torch.zeros_like(rewards)
    terminated[-1] = 1
    return ppo.gae(rewards, values, next_values, terminated, truncated, 0.9, lam)[0].numpy()


def bias_and_variance(path: Path) -> None:
    """Left and right are equally good. An error that both shared could not bias a gradient."""
    lams, gaps = np.linspace(0, 1, 41), []
    for lam in lams:
        rng = np.random.default_rng(100)
        left, right = first_advantages(2, lam, rng), first_advantages(0, lam, rng)
        gaps.append(left - right)
    bias, variance = np.mean(gaps, axis=1), np.var(gaps, axis=1)
    figure, (axes,) = panels(1, 1, (6.4, 3.6))
    axes.plot(lams, bias**2, "--", color=ORANGE, lw=2, label="bias², from the critic's error")
    axes.plot(lams, variance, ":", color="k", lw=2, label="variance, from the rewards' noise")
    axes.plot(lams, bias**2 + variance, color=BLUE, lw=2, label="their sum")
    axes.set(xlabel="λ, with γ = 0.9", ylabel="squared error of A(left) − A(right)")
    axes.legend(loc=(0.02, 0.3))
    figure.savefig(path)
