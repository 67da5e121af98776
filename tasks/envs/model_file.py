"""A bare MuJoCo model, an MJCF or URDF file, as an environment with no reward."""

from typing import Any

import numpy as np

from tasks.envs.actuation import read_model
from tasks.envs.dmc import ControlEnv
from tasks.physics.libraries import control, engine, mujoco, suite, wrapper
from tasks.spaces.observations import Spaces

_ATTEMPTS, _SLACK = 12, 5e-4
_JOINT, _CONSTRAINT = mujoco.mjtJoint, mujoco.mjtConstraint
_Violations = dict[tuple[int, ...], float]


class _Free(suite.base.Task):  # type: ignore[misc]
    """It starts near the first keyframe, or else the model's own pose, and observes all of the state."""

    def __init__(self, start_noise: float) -> None:
        super().__init__()
        self._start_noise = start_noise

    def initialize_episode(self, physics: Any) -> None:
        """Draws with less and less noise, until a start breaks no constraint more than the pose itself does."""
        model, data = physics.model.ptr, physics.data.ptr
        if model.nkey:
            mujoco.mj_resetDataKeyframe(model, data, 0)
        self._nudge(model, data.qpos, np.zeros(model.njnt))
        pose, allowed = data.qpos.copy(), _violations(model, data)
        noise = self._start_noise * ~_coupled(model, data)

        def excess() -> float:
            return max((depth - allowed.get(key, 0) for key, depth in _violations(model, data).items()), default=0)

        for attempt in range(_ATTEMPTS):
            self._nudge(model, data.qpos, noise * 0.6**attempt)
            if (depth := excess()) > _SLACK:  # moving a standing robot's joints nearly always sinks a foot
                data.qpos[_heights_of_grounded(model, data, depth)] += depth
            if excess() <= _SLACK:
                return
            data.qpos[:] = pose

    def get_observation(self, physics: Any) -> dict[str, np.ndarray]:
        data = physics.data
        parts = {"qpos": data.qpos, "qvel": data.qvel, "act": data.act, "sensors": data.sensordata}
        return {name: values for name, values in parts.items() if values.size}

    def get_reward(self, physics: Any) -> float:
        return 0

    def _nudge(self, model: Any, qpos: np.ndarray, noises: np.ndarray) -> None:
        """Angles move by up to the noise in radians, and lengths by that share of their range or the model's size.

        A free body only slides and turns in the horizontal plane. Limited joints end within their range.
        """
        uniform = self.random.uniform
        joints = zip(noises, model.jnt_type, model.jnt_qposadr, model.jnt_limited, model.jnt_range, strict=True)
        for noise, kind, index, limited, (low, high) in joints:
            length = noise * min(model.stat.extent, 1)
            if kind == _JOINT.mjJNT_FREE:
                qpos[index : index + 2] += uniform(-length, length, 2)
                turn, facing = uniform(-noise, noise) / 2, qpos[index + 3 : index + 7]
                mujoco.mju_mulQuat(facing, np.array([np.cos(turn), 0, 0, np.sin(turn)]), facing.copy())
            elif kind == _JOINT.mjJNT_BALL:
                reach = min(high, 1) if limited else 1
                mujoco.mju_quatIntegrate(qpos[index : index + 4], uniform(-noise, noise, 3), reach)
            elif limited:
                centre, width = np.clip(qpos[index], low, high), noise * min(high - low, 1)
                qpos[index] = uniform(max(centre - width, low), min(centre + width, high))
            else:
                qpos[index] += uniform(-1, 1) * (noise if kind == _JOINT.mjJNT_HINGE else length)


def load(path: str, control_period: float = 0.02, episode_steps: int = 1000, start_noise: float = 0.05) -> ControlEnv:
    physics = engine.Physics(wrapper.MjData(wrapper.MjModel(read_model(path))))
    sub_steps = max(round(control_period / physics.timestep()), 1)
    seconds = episode_steps * sub_steps * physics.timestep()
    return ControlEnv(control.Environment(physics, _Free(start_noise), seconds, n_sub_steps=sub_steps))


def names_of_values(model: Any, spaces: Spaces) -> list[str]:
    """For each observed value, its part and its owner, as `qpos/elbow`. With images or noise there are none."""
    if list(getattr(spaces.observation, "spaces", ()))[:1] != ["qpos"]:
        return []
    joints = [_name_of_joint(model, number) for number in range(model.njnt)]
    owners = {
        "qpos": zip(joints, np.diff(model.jnt_qposadr, append=model.nq), strict=True),
        "qvel": zip(joints, np.diff(model.jnt_dofadr, append=model.nv), strict=True),
        "act": ((model.actuator(i).name or str(i), count) for i, count in enumerate(model.actuator_actnum)),
        "sensors": ((model.sensor(i).name or str(i), count) for i, count in enumerate(model.sensor_dim)),
    }
    return [f"{part}/{name}" for part, each in owners.items() for name, count in each for _ in range(count)]


def _name_of_joint(model: Any, number: int) -> str:
    """A body's only joint, such as a free one, may go by the body's name."""
    joint = model.joint(number)
    body = model.body(int(joint.bodyid[0]))
    taken = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_JOINT, body.name) >= 0
    return str(joint.name or (body.name if body.jntnum[0] == 1 and not taken else "") or number)


def _violations(model: Any, data: Any) -> _Violations:
    """How deep each pair of geoms overlaps, and how far each limit and equality is broken."""
    mujoco.mj_fwdPosition(model, data)
    found: _Violations = {}
    for pair, distance in zip(data.contact.geom.tolist(), data.contact.dist, strict=True):
        found[-1, *pair] = max(found.get((-1, *pair), 0), -distance)
    for kind, number, position in zip(data.efc_type, data.efc_id, data.efc_pos, strict=True):
        if kind <= int(_CONSTRAINT.mjCNSTR_LIMIT_TENDON):
            broken = abs(position) if kind == int(_CONSTRAINT.mjCNSTR_EQUALITY) else -position
            found[kind, number] = max(found.get((kind, number), 0), broken)
    return found


def _coupled(model: Any, data: Any) -> np.ndarray:
    """Whether each joint is tied by an equality, as a gripper's fingers are. Noise on it would only break the tie."""
    forces = np.zeros(model.nv)
    if data.ne:  # equalities are the first rows, and these weights do not cancel
        mujoco.mj_mulJacTVec(model, data, forces, np.r_[2 + np.cos(np.arange(data.ne)), np.zeros(data.nefc - data.ne)])
    return np.isin(np.arange(model.njnt), model.dof_jntid[abs(forces) > 1e-3])


def _heights_of_grounded(model: Any, data: Any, depth: float) -> np.ndarray:
    """The indices in qpos of the heights of the free bodies that are this deep in something fixed."""
    bodies = model.geom_bodyid[data.contact.geom[data.contact.dist <= -depth]]
    roots = model.body_rootid[bodies[(model.body_weldid[bodies] == 0).any(1)]]
    return np.asarray(model.jnt_qposadr[(model.jnt_type == _JOINT.mjJNT_FREE) & np.isin(model.jnt_bodyid, roots)] + 2)
