"""Reading a robot's file, and giving it the actuators and the ranges of actions that it leaves unsaid."""

from pathlib import Path
from typing import Any

import numpy as np

from tasks.errors import UserError
from tasks.physics.libraries import mujoco
from tasks.spaces.servos import Servo

_JOINT = mujoco.mjtJoint
_ON_AN_AXIS = int(_JOINT.mjJNT_HINGE), int(_JOINT.mjJNT_SLIDE)
_SERVO_FREQUENCY, _WHEEL_SPEED = 20.0, 10.0
"""In radians a second. A servo is critically damped, for the inertia that its joint has in the file's own pose."""


def read_model(path: str) -> Any:
    """An MJCF file's `MjModel`, or a URDF file's with a servo on each joint."""
    spec = mujoco.MjSpec.from_file(path)
    if path.endswith(".urdf"):
        for mesh in spec.meshes:
            mesh.file = _mesh_file(mesh.file, Path(path))
        _excuse_overlaps(spec, bare := spec.compile())
        _add_servos(spec, bare)
    model = spec.compile()
    if not model.nu:
        raise UserError("it has no actuators, so an agent could change nothing. Add an <actuator> section.")
    for number in np.flatnonzero(model.actuator_ctrllimited == 0).tolist():
        if (found := _meant_range(model, number)) is not None:
            model.actuator_ctrllimited[number], model.actuator_ctrlrange[number] = 1, np.sort(found)
    check_ranges(model)
    return model


def check_ranges(model: Any) -> None:
    unlimited = np.flatnonzero(model.actuator_ctrllimited == 0)
    if len(unlimited):
        names = ", ".join(model.actuator(int(number)).name or f"number {number}" for number in unlimited)
        raise UserError(
            f"these actuators have no ctrlrange, which would bound their actions: {names}. In the model, give each "
            'one a ctrlrange such as "-1 1", or inheritrange="1" if it is a position actuator on a limited joint.'
        )


def arm_servos(model: Any, qpos: np.ndarray) -> list[Servo]:
    """Where observations begin with qpos. Those of a free body are left out: legs must move fast, and stand stiffly."""
    free, servos = model.jnt_bodyid[model.jnt_type == _JOINT.mjJNT_FREE], []
    for number, (joint, _) in enumerate(model.actuator_trnid):
        if _is_servo(model, number) and model.body_rootid[model.jnt_bodyid[joint]] not in free:
            (low, high), forces = model.actuator_ctrlrange[number], _force_range(model, number)
            half, position = (high - low) / 2, int(model.jnt_qposadr[joint])
            scale, offset = model.actuator_gear[number, 0] / half, -1 - low / half
            reach = 2 if forces is None else abs(forces / model.actuator_gainprm[number, 0]).max() / half
            figures = scale, offset, np.clip(scale * qpos[position] + offset, -1, 1), min(reach, 2)
            servos.append(Servo(number, position, *map(float, figures)))
    return servos


def _meant_range(model: Any, number: int) -> np.ndarray | None:
    """A position servo may ask for any of its joint's range, and a motor for any force that is allowed."""
    if model.actuator_biastype[number] == mujoco.mjtBias.mjBIAS_NONE and _is_proportional(model, number):
        forces = _force_range(model, number)
        return None if forces is None else forces / model.actuator_gainprm[number, 0]
    joint, gear = model.actuator_trnid[number, 0], model.actuator_gear[number, 0]
    return model.jnt_range[joint] * gear if _is_servo(model, number) and model.jnt_limited[joint] else None


def _is_on_joint(model: Any, number: int) -> bool:
    direct = model.actuator_trntype[number] == mujoco.mjtTrn.mjTRN_JOINT
    return bool(direct and model.jnt_type[model.actuator_trnid[number, 0]] in _ON_AN_AXIS)


def _is_proportional(model: Any, number: int) -> bool:
    """Whether the control enters the force as it is, times a constant."""
    fixed = model.actuator_gaintype[number] == mujoco.mjtGain.mjGAIN_FIXED
    integrates = model.actuator_dyntype[number] == mujoco.mjtDyn.mjDYN_INTEGRATOR
    return bool(fixed and not integrates and model.actuator_gainprm[number, 0] and model.actuator_gear[number, 0])


def _is_servo(model: Any, number: int) -> bool:
    gain, bias = model.actuator_gainprm[number, 0], model.actuator_biasprm[number]
    pulls = model.actuator_biastype[number] == mujoco.mjtBias.mjBIAS_AFFINE and (bias[0], bias[1]) == (0, -gain)
    return bool(pulls and _is_proportional(model, number) and _is_on_joint(model, number))


def _force_range(model: Any, number: int) -> np.ndarray | None:
    if model.actuator_forcelimited[number]:
        return np.asarray(model.actuator_forcerange[number])
    joint = model.actuator_trnid[number, 0]
    limited = _is_on_joint(model, number) and model.jnt_actfrclimited[joint]
    return model.jnt_actfrcrange[joint] / model.actuator_gear[number, 0] if limited else None


def _mesh_file(name: str, urdf: Path) -> str:
    """`package://NAME/REST` is looked for in the folders above the file, with and without its package's name."""
    if not name.startswith("package://"):
        return name.removeprefix("file://")
    inside = name.removeprefix("package://")
    places = (folder / each for folder in urdf.parents for each in (inside, inside.partition("/")[2]))
    return str(next((each for each in places if each.is_file()), name))


def _excuse_overlaps(spec: Any, model: Any) -> None:
    """MuJoCo lets a link touch the fixed base that it is mounted on, which would jam its joint."""
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    for first, second in {tuple(sorted(pair)) for pair in model.geom_bodyid[data.contact.geom].tolist()}:
        if model.body_weldid[first] == 0 == model.body_weldid[model.body_parentid[second]]:
            spec.add_exclude(bodyname1=model.body(first).name, bodyname2=model.body(second).name)


def _add_servos(spec: Any, model: Any) -> None:
    """URDF has no actuators. A joint with limits follows a position, and one without a speed, within its effort.

    One that mimics another is moved by that.
    """
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST  # stiff servos on light links need it
    followers = {each.name1 for each in spec.equalities if each.type == mujoco.mjtEq.mjEQ_JOINT}
    if not (model.jnt_type == _JOINT.mjJNT_FREE).any():  # as an arm's own controller does, within the same effort
        for body in spec.bodies[1:]:
            body.gravcomp = 1
        for each in spec.joints:
            each.actgravcomp = True
    for joint in map(model.joint, range(model.njnt)):
        if joint.type[0] in _ON_AN_AXIS and joint.name not in followers:
            inertia = joint.M0[0]
            servo = spec.add_actuator(name=joint.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
            if joint.limited[0]:
                servo.set_to_position(kp=inertia * _SERVO_FREQUENCY**2, kv=2 * inertia * _SERVO_FREQUENCY)
            else:
                servo.set_to_velocity(kv=inertia * _SERVO_FREQUENCY)
                servo.ctrlrange = [-_WHEEL_SPEED, _WHEEL_SPEED]
