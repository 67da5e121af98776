"""dm_control's environments, the suite's or a user's own, as Gymnasium ones."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tasks.physics.simulator import Simulator

from dm_control.rl import control  # isort: skip

Step = tuple[Any, float, bool, bool, dict[str, Any]]
_UNLIMITED = 1e9  # MuJoCo gives an actuator with no range one of ±1e10


class DmEnv(gymnasium.Env[Any, Any]):
    """Any `dm_env.Environment`, through that interface alone."""

    def __init__(self, environment: Any) -> None:
        self.environment = environment
        self.observation_space = _space(environment.observation_spec(), bounded=False)
        self.action_space = _space(environment.action_spec(), bounded=True)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        task = getattr(self.environment, "task", None)
        for random in (getattr(task, "random", None), getattr(self.environment, "random_state", None)):
            if isinstance(random, np.random.RandomState):
                random.seed(self.np_random.integers(2**32))
        return _copied(self.environment.reset().observation), {}

    def step(self, action: Any) -> Step:
        result = self.environment.step(action)
        terminated = bool(result.last() and result.discount == 0)
        return _copied(result.observation), float(result.reward), terminated, result.last() and not terminated, {}

    def close(self) -> None:
        self.environment.close()


class ControlEnv(DmEnv):
    """A `control.Environment`, stepped here so that each step's simulator state is kept."""

    def __init__(self, environment: Any, camera: int = 0) -> None:
        super().__init__(environment)
        self.physics, self.task = environment.physics, environment.task
        self.mujoco_simulator = Simulator(self.physics, camera)
        self.control_period: float = environment.control_timestep()
        self._sub_steps = round(self.control_period / self.physics.timestep())
        self.step_limit: float = environment._step_limit
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        return super().reset(seed=seed)

    def step(self, action: np.ndarray) -> Step:
        self.task.before_step(action, self.physics)
        self.mujoco_simulator.advance(self._sub_steps)
        self.task.after_step(self.physics)
        self._steps += 1
        terminated = self.task.get_termination(self.physics) is not None
        reward = float(self.task.get_reward(self.physics))
        return self._observe(), reward, terminated, self._steps >= self.step_limit - 1e-6, {}

    def close(self) -> None:
        self.physics.free()

    def _observe(self) -> Any:
        observation = self.task.get_observation(self.physics)
        return _copied(control.flatten_observation(observation) if self.environment._flat_observation else observation)


def adopt(environment: Any) -> gymnasium.Env[Any, Any]:
    """Composer's environments rebuild their model at each reset, so their simulator states cannot be kept."""
    return ControlEnv(environment) if isinstance(environment, control.Environment) else DmEnv(environment)


def _space(spec: Any, bounded: bool) -> spaces.Space[Any]:
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, _space(item, bounded)) for key, item in spec.items()])
    if hasattr(spec, "num_values"):
        return spaces.Discrete(spec.num_values)
    if spec.dtype == np.uint8:
        return spaces.Box(0, 255, spec.shape, np.uint8)
    low, high = (spec.minimum, spec.maximum) if bounded and hasattr(spec, "minimum") else (-math.inf, math.inf)
    low, high = (np.full(spec.shape, bound, np.float64) for bound in (low, high))
    return spaces.Box(
        np.where(low > -_UNLIMITED, low, -math.inf), np.where(high < _UNLIMITED, high, math.inf), dtype=np.float64
    )


def _copied(observation: Any) -> Any:
    if isinstance(observation, Mapping):
        return {key: _copied(value) for key, value in observation.items()}
    array = np.array(observation)
    return (
        array if array.dtype == np.uint8 or (array.dtype.kind == "i" and not array.ndim) else array.astype(np.float64)
    )
