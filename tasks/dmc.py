"""dm_control's suite as Gymnasium environments whose steps can be reproduced later."""

import logging
import os
import sys
import warnings
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from tasks.errors import UserError, unknown_name
from tasks.scene import Stage

# Read at import. On a headless machine the default backend warns, and states need no backend at all.
if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
    os.environ.setdefault("MUJOCO_GL", "disable")

import mujoco
from dm_control import suite

PREFIX = "dmc/"
DOMAINS = tuple(suite.TASKS_BY_DOMAIN)
EPISODE_STEPS = 1000
_STATE = mujoco.mjtState.mjSTATE_INTEGRATION
# Where the suite's first task is not the natural scene to explore.
_DEFAULT_TASKS = {"cartpole": "swingup", "walker": "walk", "quadruped": "walk", "hopper": "hop"}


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


class ControlEnv(gymnasium.Env[Any, np.ndarray]):
    """One suite task. A step is one of dm_control's control steps.

    `snapshot` is the simulator's state before the step's last physics sub-step. Running that one
    sub-step again (`replay`) reproduces all that a reward can read, including contact forces and
    touch sensors, which a forward pass from the end state would give differently.
    """

    def __init__(self, domain: str, task: str) -> None:
        self.domain, self.task_name = domain, task
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # cheetah's model uses a deprecated attribute
            logging.getLogger("absl").addFilter(_not_about_total_mass)
            # lqr draws its model when loaded, so every process must load with one seed.
            environment = suite.load(domain, task, task_kwargs={"random": 0})
        self.physics, self.task = environment.physics, environment.task
        self.control_period: float = environment.control_timestep()
        self._sub_steps = round(self.control_period / self.physics.timestep())
        self._model, self._data = self.physics.model.ptr, self.physics.data.ptr
        self.stage = Stage(self._model)
        self.snapshot = np.zeros(mujoco.mj_stateSize(self._model, _STATE))
        self._steps = 0

        self.observation_space = spaces.Dict(
            [
                (key, spaces.Box(-np.inf, np.inf, spec.shape, np.float64))
                for key, spec in environment.observation_spec().items()
            ]
        )
        bounds = environment.action_spec()
        low, high = (np.where(abs(bound) < 1e9, bound, np.sign(bound)) for bound in (bounds.minimum, bounds.maximum))
        self.action_space = spaces.Box(low, high, dtype=np.float64)  # lqr's bounds of 1e10 become 1

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        self.task.random.seed(self.np_random.integers(2**32))
        self._steps = 0
        try:
            with self.physics.reset_context():
                self.task.initialize_episode(self.physics)
        except (RuntimeError, mujoco.FatalError) as error:
            if "gl" not in str(error).lower():
                raise
            raise UserError(
                f"{self.domain} {self.task_name} needs OpenGL even from states. Install OSMesa "
                "(libosmesa6 on Debian) and set MUJOCO_GL=osmesa."
            ) from error
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        self.task.before_step(action, self.physics)
        with self.physics.check_invalid_state():
            if self._sub_steps > 1:
                mujoco.mj_step(self._model, self._data, self._sub_steps - 1)
            mujoco.mj_getState(self._model, self._data, self.snapshot, _STATE)
            self._last_sub_step()
        self.task.after_step(self.physics)
        self._steps += 1
        terminated = self.task.get_termination(self.physics) is not None
        reward = float(self.task.get_reward(self.physics))
        return self._observe(), reward, terminated, self._steps >= EPISODE_STEPS, {}

    def replay(self, snapshot: np.ndarray) -> None:
        """Put `physics` as it was at the end of the step that gave `snapshot`."""
        mujoco.mj_setState(self._model, self._data, snapshot, _STATE)
        self._last_sub_step()

    def close(self) -> None:
        self.physics.free()

    def _last_sub_step(self) -> None:
        mujoco.mj_step(self._model, self._data)
        mujoco.mj_step1(self._model, self._data)  # as dm_control does: positions and velocities are current

    def _observe(self) -> dict[str, np.ndarray]:
        return {key: np.array(value, np.float64) for key, value in self.task.get_observation(self.physics).items()}


def _not_about_total_mass(record: logging.LogRecord) -> bool:
    return "settotalmass" not in record.getMessage()
