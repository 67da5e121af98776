"""A bare MuJoCo model, an XML file, as an environment with no reward."""

from typing import Any

import numpy as np

from tasks.envs.dm_env import ControlEnv
from tasks.errors import UserError

from dm_control import mujoco  # isort: skip
from dm_control.rl import control  # isort: skip
from dm_control.suite import base  # isort: skip


class _Free(base.Task):  # type: ignore[misc]
    """It starts near the first keyframe, or else the model's own pose, and observes all of the state."""

    def __init__(self, start_noise: float) -> None:
        super().__init__()
        self._start_noise = start_noise

    def initialize_episode(self, physics: Any) -> None:
        if physics.model.nkey:
            mujoco.mj_resetDataKeyframe(physics.model.ptr, physics.data.ptr, 0)
        nudge = self.random.uniform(-self._start_noise, self._start_noise, physics.model.nv)
        mujoco.mj_integratePos(physics.model.ptr, physics.data.qpos, nudge, 1)

    def get_observation(self, physics: Any) -> dict[str, np.ndarray]:
        data = physics.data
        parts = {"qpos": data.qpos, "qvel": data.qvel, "act": data.act, "sensors": data.sensordata}
        return {name: values for name, values in parts.items() if values.size}

    def get_reward(self, physics: Any) -> float:
        return 0


def load(path: str, control_period: float = 0.02, episode_steps: int = 1000, start_noise: float = 0.05) -> ControlEnv:
    physics = mujoco.Physics.from_xml_path(path)
    if not physics.model.actuator_ctrllimited.all():
        raise UserError("each actuator needs a ctrlrange, which bounds its action.")
    sub_steps = max(round(control_period / physics.timestep()), 1)
    seconds = episode_steps * sub_steps * physics.timestep()
    return ControlEnv(control.Environment(physics, _Free(start_noise), seconds, n_sub_steps=sub_steps))
