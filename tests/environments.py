"""Small environments whose right answers are known."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box


class Slider(gymnasium.Env):
    """A point on a line, moved by up to 0.2 a step for 20 steps. It pays for being on the right."""

    observation_space = Box(-2, 2, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, reward=lambda x: x):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.uniform(-0.2, 0.2), 0
        return np.float32([self.x]), {}

    def step(self, action):
        self.x, self.steps = float(np.clip(self.x + 0.2 * action[0], -2, 2)), self.steps + 1
        return np.float32([self.x]), self.reward(self.x), False, self.steps == 20, {}


class Echo(gymnasium.Env):
    """Observes its step count and the last action, in one reused array. It ends at step 7, and pays 1 a step."""

    observation_space = Box(-np.inf, np.inf, (3,))
    action_space = Box(np.float32([0, -5]), np.float32([800, 5]))

    def __init__(self, terminates=False):
        self.terminates, self.state = terminates, np.zeros(3, np.float32)

    def reset(self, *, seed=None, options=None):
        self.state[:] = 0
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.state[:] = self.state[0] + 1, *action
        ended = bool(self.state[0] == 7)
        return self.state, 1.0, ended and self.terminates, ended and not self.terminates, {}


def near(goal):
    def closeness(observation, action, next_observation):
        return -abs(float(next_observation[0]) - goal)

    return closeness
