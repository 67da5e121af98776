"""Small environments whose right answers are known."""

import copy

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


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


class Anything(gymnasium.Env):
    """Random observations from any space. It insists that actions lie in theirs."""

    def __init__(self, observation_space, action_space, length=10):
        self.observation_space, self.action_space, self.length = copy.deepcopy(observation_space), action_space, length

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps += 1
        return self.observation_space.sample(), self.steps % 2, False, self.steps == self.length, {}


class Stepper(Slider):
    """The slider with three buttons, of which the middle one goes left. It can fall off the right end."""

    action_space = Discrete(3, start=-1)

    def step(self, action):
        observation, reward, _, truncated, info = super().step([{-1: 0, 0: -1, 1: 1}[action]])
        return observation, reward, self.x > 1, truncated, info


class Dot(Slider):
    """The slider, seen as a bright bar in an image."""

    observation_space = Box(0, 255, (8, 16), np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.draw(super().reset(seed=seed)[0]), {}

    def step(self, action):
        observation, *rest = super().step(action)
        return self.draw(observation), *rest

    def draw(self, x):
        return np.tile(255 * np.exp(-((np.linspace(-2, 2, 16) - x) ** 2) / 0.3), (8, 1)).astype(np.uint8)
