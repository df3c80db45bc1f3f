"""What coursework brings: curricula, memory, random optima and other reward scales."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.mujoco.half_cheetah_v4 import HalfCheetahEnv
from toy_envs import Follow, Toy


class Drifting(Toy):
    """The best action moves from 0 to 0.8 during each copy's first 100 episodes."""

    length, episodes = 5, 0

    def start(self):
        self.episodes += 1

    def reward(self, action):
        return -float((action[0] - 0.008 * min(self.episodes, 100)) ** 2)


class Fading(Toy):
    """An action of 1 is best, and each episode pays a little less than the last."""

    episodes = 0

    def start(self):
        self.episodes += 1

    def reward(self, action):
        return (2 + float(action[0])) / self.episodes


class Switched(Toy):
    """The short corridor of Sutton and Barto's Example 13.1. Only a random policy arrives."""

    action_space, length = spaces.Discrete(2), 60

    def start(self):
        self.place = 0

    def step(self, action):
        goes_right = (action == 1) != (self.place == 1)
        self.place, self.t = max(0, self.place + 2 * goes_right - 1), self.t + 1
        return self.obs(), -1.0, self.place == 3, self.t == self.length, {}


class Recall(Toy):
    """The first observation shows which action pays on the last step."""

    action_space, length = spaces.Discrete(2), 3

    def start(self):
        self.side = int(self.np_random.integers(2))

    def obs(self):
        return np.float32([(2 * self.side - 1) * (self.t == 0)])

    def reward(self, action):
        return float(self.t == 2 and action == self.side)


class Puck(Toy):
    """Push a puck to 0 and hold it there, for `times` × closeness + `plus` at each step."""

    length, terminates, times, plus = 20, False, 1, 0

    def start(self):
        self.x = self.np_random.uniform(-1, 1)

    def obs(self):
        return np.float32([self.x])

    def push(self, action):
        return float(action[0])

    def reward(self, action):
        self.x = min(max(self.x + self.push(action) / 4, -1), 1)
        return self.times * (1 - abs(self.x)) + self.plus


class Nudge(Puck):
    action_space = spaces.Discrete(3)

    def push(self, action):
        return action - 1


class Reverse(HalfCheetahEnv):
    """Gymnasium's pickling would forget `way`."""

    def __init__(self, way="ahead", **keywords):
        super().__init__(**keywords)
        self.way = way

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, -reward if self.way == "back" else reward, *rest


def patched(bonuses):
    """A constructor with other arguments, which gives an instance a list and a new method."""
    env = Follow()
    env.reward = lambda action: Follow.reward(env, action) + sum(bonuses)
    return env


for task in [Drifting, Fading, Switched, Recall, Puck, Nudge]:
    gym.register(f"{task.__name__}-v0", task)
gym.register("Reverse-v0", Reverse, max_episode_steps=5)
gym.register("Patched-v0", patched)
