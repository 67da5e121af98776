"""dm_control's suite, by name."""

import logging
import math
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from tasks.envs.dm_env import ControlEnv
from tasks.errors import unknown_name

from dm_control import suite  # isort: skip

PREFIX = "dmc/"
DOMAINS = tuple(suite.TASKS_BY_DOMAIN)
EPISODE_STEPS = 1000
# Where the suite's first task is not the natural scene to explore.
_DEFAULT_TASKS = {"cartpole": "swingup", "walker": "walk", "quadruped": "walk", "hopper": "hop"}
_CAMERAS = {"quadruped": 2}  # as in published results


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
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # cheetah's model uses a deprecated attribute
            logging.getLogger("absl").addFilter(_not_about_total_mass)
            # lqr draws its model when loaded, so every process must load with one seed.
            super().__init__(suite.load(domain, task, {"random": 0} | task_kwargs), _CAMERAS.get(domain, 0))
        if domain == "lqr":  # it has no bounds and no time limit
            self.action_space = spaces.Box(-1, 1, self.action_space.shape, np.float64)
        if math.isinf(self.step_limit) and "time_limit" not in task_kwargs:
            self.step_limit = EPISODE_STEPS

    def snapshot(self) -> np.ndarray:
        return np.append(self.mujoco_simulator.state, self._steps)

    def restore(self, snapshot: np.ndarray) -> Any:
        self._steps = int(snapshot[-1])
        if self._steps:
            self.mujoco_simulator.replay(snapshot[:-1])
        return self._observe()


def _not_about_total_mass(record: logging.LogRecord) -> bool:
    return "settotalmass" not in record.getMessage()
