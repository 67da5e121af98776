"""dm_control's environments as Gymnasium ones: a user's own, and the suite's by name."""

import importlib.util
import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, reduce
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tasks.errors import unknown_name
from tasks.physics import rendering
from tasks.physics.libraries import control, mujoco, suite
from tasks.physics.named import remember_names
from tasks.physics.replay import DM_CONTROL, STATE, replay_step
from tasks.physics.simulator import Simulator, find
from tasks.physics.tolerance import tolerance

Step = tuple[Any, float, bool, bool, dict[str, Any]]
_UNLIMITED = 1e9  # MuJoCo gives an actuator with no range one of ±1e10
PREFIX = "dmc/"
DOMAINS = tuple(suite.TASKS_BY_DOMAIN)
EPISODE_STEPS = 1000
# Where the suite's first task is not the natural scene to explore.
_DEFAULT_TASKS = {"cartpole": "swingup", "walker": "walk", "quadruped": "walk", "hopper": "hop"}
_CAMERAS = {"quadruped": 2}  # as in published results


class DmEnv(gymnasium.Env[Any, Any]):
    """Any `dm_env.Environment`, under any wrappers, stepped through that interface alone."""

    def __init__(self, environment: Any) -> None:
        self.environment = environment
        self.observation_space = _space(environment.observation_spec(), bounded=False)
        self.action_space = _space(environment.action_spec(), bounded=True)
        path = find(environment, (control.Environment,))
        self._inner = environment if path is None else reduce(getattr, path, environment)
        self.control_period: float | None = None if path is None else self._inner.control_timestep()
        self.step_limit: float = math.inf if path is None else self._inner._step_limit

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        task = getattr(self._inner, "task", None)
        for random in (getattr(task, "random", None), getattr(self._inner, "random_state", None)):
            if isinstance(random, np.random.RandomState):
                random.seed(self.np_random.integers(2**32))
        with rendering.on_demand():
            return _copied(self.environment.reset().observation), {}

    def step(self, action: Any) -> Step:
        with rendering.on_demand():
            result = self.environment.step(action)
        terminated = bool(result.last() and result.discount == 0)
        return _copied(result.observation), result.reward, terminated, result.last() and not terminated, {}

    def close(self) -> None:
        self.environment.close()


class ControlEnv(DmEnv):
    """A task of the suite's or of ours, with the steps of `control.Environment` written out. Never a user's task.

    Splitting off the last sub-step gives its snapshot for nothing, and these tasks change nothing after it.
    """

    def __init__(self, environment: Any, camera: int = 0) -> None:
        super().__init__(environment)
        self.physics, self.task = environment.physics, environment.task
        self.mujoco_simulator = Simulator(self, ("physics",), camera)
        self._model, self._data = self.physics.model.ptr, self.physics.data.ptr
        self.before_last_sub_step = np.zeros(mujoco.mj_stateSize(self._model, STATE))
        self._sub_steps, self._steps = environment._n_sub_steps, 0
        self._warnings = self._data.warning.number
        # A step ends with the first half of the next sub-step, which Euler's method need not compute again.
        self._halves = self._sub_steps > 1 and self._model.opt.integrator == mujoco.mjtIntegrator.mjINT_EULER
        remember_names(self.physics)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        return super().reset(seed=seed)

    def step(self, action: np.ndarray) -> Step:
        self.task.before_step(action, self.physics)
        self._simulate()
        self.task.after_step(self.physics)
        self._steps += 1
        reward, out_of_time = float(self.task.get_reward(self.physics)), self._steps >= self.step_limit - 1e-6
        discount = 1 if out_of_time else self.task.get_termination(self.physics)
        return self.observe(), reward, discount == 0, bool(discount), {}

    def _simulate(self) -> None:
        model, data, warned = self._model, self._data, self._warnings.tobytes()
        whole = self._sub_steps - 1
        if self._halves and self._steps:
            mujoco.mj_step2(model, data)
            whole -= 1
        if whole:
            mujoco.mj_step(model, data, whole)
        mujoco.mj_getState(model, data, self.before_last_sub_step, STATE)
        mujoco.mj_step(model, data)
        mujoco.mj_step1(model, data)
        if (now := self._warnings.tobytes()) != warned:  # dm_control's own check is slow, and words the error
            self._warnings[:] = np.frombuffer(warned, self._warnings.dtype)
            with self.physics.check_invalid_state():
                self._warnings[:] = np.frombuffer(now, self._warnings.dtype)

    def observe(self) -> Any:
        observation = self.task.get_observation(self.physics)
        return _copied(control.flatten_observation(observation) if self.environment._flat_observation else observation)

    def close(self) -> None:
        self.physics.free()


def _space(spec: Any, bounded: bool) -> spaces.Space[Any]:
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, _space(item, bounded)) for key, item in spec.items()])
    if hasattr(spec, "num_values"):
        return spaces.Discrete(spec.num_values)
    if spec.dtype == np.uint8:
        return spaces.Box(0, 255, spec.shape, np.uint8)
    low, high = (spec.minimum, spec.maximum) if bounded and hasattr(spec, "minimum") else (-math.inf, math.inf)
    low, high = (np.full(spec.shape, bound, np.float64) for bound in (low, high))
    low[low <= -_UNLIMITED], high[high >= _UNLIMITED] = -math.inf, math.inf
    return spaces.Box(low, high, dtype=np.float64)


def _copied(observation: Any) -> Any:
    if type(observation) is np.ndarray and observation.dtype == np.float64:
        return observation.copy()
    if isinstance(observation, Mapping):
        return {key: _copied(value) for key, value in observation.items()}
    array = np.array(observation)
    is_image_or_class = array.dtype == np.uint8 or (array.dtype.kind == "i" and not array.ndim)
    return array if is_image_or_class else array.astype(np.float64)


def task_names(domain: str) -> tuple[str, ...]:
    if domain not in DOMAINS:
        raise unknown_name("dm_control domain", domain, DOMAINS)
    return tuple(suite.TASKS_BY_DOMAIN[domain])


def parse(name: str) -> tuple[str, str]:
    """The domain and task of `dmc/domain-task`, or of `dmc/domain` with its default task."""
    domain, _, task = name.removeprefix(PREFIX).partition("-")
    valid = task_names(domain)
    task = task.replace("-", "_") or _DEFAULT_TASKS.get(domain, valid[0])
    if task not in valid:
        raise unknown_name(f"{domain} task", task, valid)
    return domain, task


class SuiteEnv(ControlEnv):
    """One suite task. These keep no state outside the simulator, so they can be snapshotted."""

    def __init__(self, domain: str, task: str, **task_kwargs: Any) -> None:
        self.domain = domain
        with _quiet():
            # lqr draws its model when loaded, so every process must load with one seed.
            super().__init__(suite.load(domain, task, {"random": 0} | task_kwargs), _CAMERAS.get(domain, 0))
        self.task.__class__ = getattr(_with_quick_tolerance(type(self.task).__module__), type(self.task).__name__)
        if domain == "lqr":  # it has no bounds and no time limit
            self.action_space = spaces.Box(-1, 1, self.action_space.shape, np.float64)
        if math.isinf(self.step_limit) and "time_limit" not in task_kwargs:
            self.step_limit = EPISODE_STEPS

    def snapshot(self) -> np.ndarray:
        return np.append(self.before_last_sub_step, self._steps)

    def restore(self, snapshot: np.ndarray) -> Any:
        self._steps = int(snapshot[-1])
        if self._steps:
            self.before_last_sub_step[:] = snapshot[:-1]
            replay_step(self._data, self.before_last_sub_step, DM_CONTROL)
        return self.observe()


@cache
def _with_quick_tolerance(name: str) -> Any:
    """A copy of a domain's module for our own use, so that the one which users import stays as it is."""
    spec: Any = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module)["rewards"] = SimpleNamespace(tolerance=tolerance)
    return module


@contextmanager
def _quiet() -> Iterator[None]:
    """Cheetah's model uses a deprecated attribute, which means nothing to users."""

    def is_news(record: logging.LogRecord) -> bool:
        return "settotalmass" not in record.getMessage()

    logging.getLogger("absl").addFilter(is_news)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.getLogger("absl").removeFilter(is_news)
