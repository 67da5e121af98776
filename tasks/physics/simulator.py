"""The MuJoCo simulation under an environment: its steps, made so that they can be reproduced later."""

from functools import cached_property
from typing import Any

import numpy as np

from tasks.errors import RunError, UserError
from tasks.physics import rendering
from tasks.physics.rendering import mujoco
from tasks.physics.scene import SceneState

from dm_control.mujoco import engine, wrapper  # isort: skip
from dm_control.rl.control import PhysicsError  # isort: skip

_STATE = mujoco.mjtState.mjSTATE_INTEGRATION


class Simulator:
    """`state` is the simulator's before the step's last physics sub-step.

    Running that one sub-step again (`replay`) reproduces all that a reward can read, including contact
    forces and touch sensors, which a forward pass from the end state would give differently.
    """

    def __init__(self, physics: Any, camera: int = 0) -> None:
        self.physics, self._camera = physics, camera if physics.model.ncam > camera else -1
        self._model, self._data = physics.model.ptr, physics.data.ptr
        self.state = np.zeros(mujoco.mj_stateSize(self._model, _STATE))
        self.stage = SceneState(self._model)

    def advance(self, sub_steps: int) -> None:
        try:
            with self.physics.check_invalid_state():
                if sub_steps > 1:
                    mujoco.mj_step(self._model, self._data, sub_steps - 1)
                mujoco.mj_getState(self._model, self._data, self.state, _STATE)
                self._last_sub_step()
        except PhysicsError as error:
            raise RunError(
                f"The simulation became unstable. {error} A shorter timestep or weaker actuators usually mend that."
            ) from error

    def replay(self, state: np.ndarray) -> None:
        """Put `physics` as it was at the end of the step that gave `state`."""
        self.state[:] = state
        mujoco.mj_setState(self._model, self._data, self.state, _STATE)
        self._last_sub_step()

    def render(self, height: int, width: int, camera: str | None = None) -> np.ndarray:
        """[height, width, 3]. Without shadows and reflections, which are most of the cost in software."""
        rendering.prepare()
        visual = self._model.vis
        visual.quality.shadowsize = 0
        visual.global_.offheight = max(visual.global_.offheight, height)
        visual.global_.offwidth = max(visual.global_.offwidth, width)
        chosen, plain = self._camera_number(camera), {"shadow": False, "reflection": False}
        try:
            return np.array(self.physics.render(height, width, chosen, render_flag_overrides=plain))
        except (RuntimeError, ImportError, mujoco.FatalError) as error:
            raise UserError(rendering.failure(error)) from error

    @cached_property
    def joints(self) -> list[tuple[int, bool]]:
        """The coordinates that say what pose the body is in: each one's place in qpos, and whether it is an angle.

        Unlimited horizontal travel is left out, since walking on would count as exploring for ever.
        """
        model, kinds, indices = self._model, mujoco.mjtJoint, []
        for kind, place, axis, limited in zip(
            model.jnt_type, model.jnt_qposadr, model.jnt_axis, model.jnt_limited, strict=True
        ):
            if kind == kinds.mjJNT_FREE:  # height, and the two parts of the quaternion that tilt
                indices += [(place + 2, False), (place + 4, False), (place + 5, False)]
            elif kind == kinds.mjJNT_HINGE or (kind == kinds.mjJNT_SLIDE and (limited or axis[2])):
                indices.append((place, kind == kinds.mjJNT_HINGE))
        return indices

    def angles_in(self, observation: np.ndarray) -> list[int]:
        """Which values of the present flat observation are the angles of hinges that can turn without end.

        They are known by being equal, so a hinge that stands at exactly 0 is missed.
        """
        model = self._model
        free = (model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE) & (model.jnt_limited == 0)
        angles = self._data.qpos[model.jnt_qposadr[free]].astype(np.float32)
        return [int(place) for place in np.flatnonzero(np.isin(observation.astype(np.float32), angles[angles != 0]))]

    def _last_sub_step(self) -> None:
        mujoco.mj_step(self._model, self._data)
        mujoco.mj_step1(self._model, self._data)  # as dm_control does: positions and velocities are current

    def _camera_number(self, camera: str | None) -> int:
        if camera is None:
            return self._camera
        names = [self._model.camera(number).name for number in range(self._model.ncam)]
        numbers = {str(number): number for number in range(-1, len(names))} | {
            name: names.index(name) for name in names
        }
        if camera not in numbers:
            raise UserError(f"Unknown camera {camera!r}. Valid: {', '.join(filter(None, numbers))}.")
        return numbers[camera]


class GymnasiumSimulator(Simulator):
    """Takes over the stepping of one of Gymnasium's `MujocoEnv`s, and computes what it would have."""

    def __init__(self, env: Any) -> None:
        super().__init__(engine.Physics(wrapper.MjData(env.data)))
        env._step_mujoco_simulation = self._step

    def _step(self, control: np.ndarray, sub_steps: int) -> None:
        self._data.ctrl[:] = control
        self.advance(sub_steps)

    def _last_sub_step(self) -> None:
        mujoco.mj_step(self._model, self._data)
        mujoco.mj_rnePostConstraint(self._model, self._data)


def simulator_of(env: Any) -> Simulator | None:
    """The simulator under any wrappers, if it is MuJoCo."""
    inner = env.unwrapped
    if not hasattr(inner, "mujoco_simulator") and hasattr(inner, "_step_mujoco_simulation"):
        inner.mujoco_simulator = GymnasiumSimulator(inner)
    return getattr(inner, "mujoco_simulator", None)
