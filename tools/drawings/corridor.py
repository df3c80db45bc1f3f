"""The short corridor of Sutton and Barto's Example 13.1, where only a random policy arrives."""

import gymnasium as gym
import numpy as np


class Corridor(gym.Env):
    """Three cells that look the same, then the goal. The middle cell swaps left and right."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)  # left and right

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.cell = 0
        return np.ones(1, np.float32), {}

    def step(self, action: int) -> tuple:
        move = 1 if action == 1 else -1
        if self.cell == 1:
            move = -move
        self.cell = max(self.cell + move, 0)  # there is a wall on the left
        return np.ones(1, np.float32), -1.0, self.cell == 3, False, {}


gym.register("Corridor-v0", Corridor, max_episode_steps=200)  # type: ignore[arg-type]
