"""Record one episode, and draw it over time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

Panels = dict[str, dict[str, Any]]  # by the axis's label, then by the line's
NAMED = 12  # a panel with more lines than this has no legend


def attitude_in_degrees(q: np.ndarray) -> np.ndarray:
    """Roll, pitch and yaw for each quaternion, with no jump where an angle passes 180°."""
    w, x, y, z = q.T
    roll = np.arctan2(2 * (w * x + y * z), 1 - 2 * (x**2 + y**2))
    pitch = np.arcsin(np.clip(2 * (w * y - z * x), -1, 1))
    yaw = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y**2 + z**2))
    return np.degrees(np.unwrap([roll, pitch, yaw]))


class Recorder:
    """Called after each step of an episode."""

    def __init__(self, task: Any) -> None:
        self.task, self.steps, self.flight = task, list[tuple](), list[tuple]()
        self.flies = all(hasattr(type(task), name) for name in ["position", "attitude"])

    def __call__(self, obs: np.ndarray, action: Any, reward: float) -> None:
        self.steps.append((obs, np.ravel(action), reward))
        if self.flies:
            task = self.task
            self.flight.append((task.position.copy(), task.attitude.copy(), task.thrusts.copy()))

    def panels(self) -> Panels:
        obs, actions, rewards = map(np.array, zip(*self.steps))
        if self.flies:
            positions, attitudes, thrusts = map(np.array, zip(*self.flight))
            panels = {
                "position (m)": dict(zip("xyz", positions.T)),
                "attitude (°)": dict(zip(["roll", "pitch", "yaw"], attitude_in_degrees(attitudes))),
                "rotor thrust (N)": dict(zip(["front", "left", "back", "right"], thrusts.T)),
            }
        else:
            panels = {
                "observation": {f"obs[{i}]": line for i, line in enumerate(obs.T)},
                "action": {f"action[{i}]": line for i, line in enumerate(actions.T)},
            }
        return panels | {"reward": {"reward": rewards}}

    def draw(self, title: str) -> Figure:
        panels, count = self.panels(), len(self.steps)
        figure = Figure(figsize=(8, 2.2 * len(panels)), layout="constrained", dpi=120)
        figure.suptitle(title, parse_math=False)
        times = np.arange(1, count + 1) * self.task.dt if self.flies else np.arange(count)
        for axes, (label, lines) in zip(figure.subplots(len(panels), sharex=True), panels.items()):
            for name, line in lines.items():
                axes.plot(times, line, label=name, linewidth=1.2, marker="." if count < 50 else "")
            if label == "position (m)":
                for line, name, target in zip(list(axes.lines), "xyz", self.task.target):
                    axes.axhline(target, color=line.get_color(), ls="--", label=f"target {name}")
            if 1 < len(lines) <= NAMED:
                axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=7, frameon=False)
            axes.set_ylabel(label)
            axes.grid(alpha=0.3)
        axes.set_xlabel("time (s)" if self.flies else "step")
        return figure


def play(
    env: Any, policy: Callable, seed: int | None, show: Callable, note: Callable | None = None
) -> float:
    """One episode's return. `show` comes before each step, with its number, and `note` after."""
    if hasattr(policy, "reset"):  # which clears any memory
        policy.reset()
    obs, _ = env.reset(seed=seed)
    total, steps, terminated, truncated = 0.0, 0, False, False
    while not (terminated or truncated):
        show(steps)
        seen, action = np.array(obs), policy(obs)
        obs, reward, terminated, truncated, _ = env.step(action)
        total, steps = total + np.array(reward).item(), steps + 1
        if note:
            note(seen, action, np.array(reward).item())
        if steps > 100_000:
            raise TimeoutError("an episode does not end: add max_episode_steps to its env_kwargs")
    return total
