"""Predicted Q against the true value, with and without each cure for overestimation."""

from pathlib import Path
from types import ModuleType

import dqn
import gymnasium as gym
import numpy as np
import td3
from drawings.style import BLUE, GREY, ORANGE, panels
from matplotlib.axes import Axes

SEEDS = {"dqn": range(205, 210), "td3": range(200, 205)}  # those of the lessons' tables


def predictions(
    axes: Axes, script: ModuleType, task: str, steps: int, variants: dict[str, dict]
) -> None:
    seeds = SEEDS[script.NAME]
    for (label, settings), style, colour in zip(variants.items(), ["--", "-"], [ORANGE, BLUE]):
        for seed in seeds:
            config = script.Config(seed=seed, steps=steps, **settings)
            rows = [row for row, _ in script.train(gym.make(f"drawings.casino:{task}"), config)]
            curve = [x["steps"] for x in rows], [x["mean_q"] for x in rows]
            axes.plot(*curve, style, color=colour, label=label if seed == seeds[0] else None)
    axes.axhline(0, color=GREY, ls=":", lw=2, label="true value")
    axes.set(xlabel="training steps", ylabel="predicted value, mean_q")
    axes.set_title(f"Training in the casino, on {len(seeds)} seeds")
    axes.legend()


def twin_errors(axes: Axes) -> None:
    """A sketch: two made-up critics, whose errors have mean 0 over the actions."""
    actions = np.linspace(-1, 1, 400)
    angles = np.pi * actions
    first = 0.5 * np.sin(angles) + 0.35 * np.sin(3 * angles - 2) + 0.2 * np.sin(5 * angles + 1.5)
    second = 0.4 * np.sin(2 * angles + 0.8) + 0.3 * np.sin(4 * angles + 2)
    peak = first.argmax()
    axes.axhline(0, color=GREY, ls=":", lw=2)
    axes.plot(actions, first, "--", color=ORANGE, label="first critic")
    axes.plot(actions, second, color=BLUE, label="second critic")
    axes.plot(actions[[peak, peak]], [first[peak], second[peak]], "ko-", lw=0.8, mfc="white")
    label = "the actor's action"
    axes.annotate(
        label, (actions[peak], first[peak]), (0, 8), textcoords="offset points", ha="center"
    )
    axes.set(xlabel="action a", ylabel="predicted value, Q(s, a)", ylim=(-1.1, 1.4))
    axes.set_xticks([-1, -0.5, 0, 0.5, 1])
    axes.set_title("A sketch of two critics, in one state")
    axes.legend(loc="upper left")


def of_dqn(path: Path) -> None:
    # Small minibatches and long steps make errors that come and go, which is what double DQN cures.
    noisy = {"minibatch": 8, "update_every": 4, "step_size": 0.03, "tau": 0.05, "gamma": 0.9}
    figure, (axes,) = panels(1, 1, (6.4, 3.6))
    predictions(
        axes, dqn, "Casino-v0", 5000, {"DQN": noisy | {"double": False}, "double DQN": noisy}
    )
    figure.savefig(path)


def of_td3(path: Path) -> None:
    plain = {"twin": False, "delay": 1, "smoothing": 0}
    figure, (left, right) = panels(1, 2, (10, 3.6))
    twin_errors(left)
    predictions(right, td3, "BoxCasino-v0", 2000, {"DDPG": plain, "TD3": {}})
    figure.savefig(path)
