"""dm_control's suite, by name."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces

from tasks.envs.dm_env import ControlEnv
from tasks.errors import unknown_name
from tasks.physics.libraries import suite
from tasks.physics.replay import DM_CONTROL, replay_step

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
        with _quiet():
            # lqr draws its model when loaded, so every process must load with one seed.
            super().__init__(suite.load(domain, task, {"random": 0} | task_kwargs), _CAMERAS.get(domain, 0))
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
