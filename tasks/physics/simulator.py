"""Finding the MuJoCo simulation under an environment, and looking at it without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, reduce
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tasks.errors import UserError
from tasks.physics import drawing
from tasks.physics.libraries import engine, mujoco, wrapper

_USUAL_NAMES = ("physics", "_physics", "data", "_data")
_DEEPEST, _MOST_OBJECTS = 12, 2000
_CALLBACKS = [
    (getattr(mujoco, f"get_mjcb_{name}"), getattr(mujoco, f"set_mjcb_{name}"))
    for name in ("control", "passive", "sensor", "contactfilter", "act_bias", "act_dyn", "act_gain")
]


class Simulator:
    """The `Physics` or `MjData` at a path of attributes. It is looked up each time, since a reset may replace it."""

    def __init__(self, root: Any, path: tuple[str, ...], camera: int = 0) -> None:
        self._root, self._path, self._camera = root, path, camera
        self._copy: Any = None

    @property
    def physics(self) -> Any:
        """The environment's own dm_control `Physics`, or None if it uses MuJoCo directly."""
        found = reduce(getattr, self._path, self._root)
        return found if isinstance(found, engine.Physics) else None

    @property
    def data(self) -> Any:
        found = reduce(getattr, self._path, self._root)
        return found.data.ptr if isinstance(found, engine.Physics) else found

    @property
    def model(self) -> Any:
        return self.data.model

    @property
    def has_renderer(self) -> bool:
        """Whether the environment's own `render` is MuJoCo's, so that ours shows the same."""
        return self.physics is not None or hasattr(reduce(getattr, self._path[:-1], self._root), "mujoco_renderer")

    def render(self, height: int, width: int, camera: str | None = None, fit: bool = True) -> np.ndarray:
        """[height, width, 3]"""
        physics = self.physics or self._copied_physics()
        return drawing.draw(self, physics, height, width, self._camera_number(camera), fit)

    @cached_property
    def joints(self) -> list[tuple[int, bool]]:
        """The coordinates that say what pose the body is in: each one's index in qpos, and whether it is an angle.

        Unlimited horizontal travel is left out, since walking on would count as exploring for ever.
        An object that the robot can move comes first, by where it lies.
        """
        model, kinds, indices = self.model, mujoco.mjtJoint, []
        joints = zip(
            model.jnt_type, model.jnt_qposadr, model.jnt_axis, model.jnt_limited, model.jnt_bodyid, strict=True
        )
        objects = []
        for kind, index, axis, limited, body in joints:
            if kind == kinds.mjJNT_FREE and model.njnt > 1 and _is_loose(model, body):
                objects += [(index + each, False) for each in range(3)]
            elif kind == kinds.mjJNT_FREE:  # height, and the two parts of the quaternion that tilt
                indices += [(index + 2, False), (index + 4, False), (index + 5, False)]
            elif kind == kinds.mjJNT_HINGE or (kind == kinds.mjJNT_SLIDE and (limited or axis[2])):
                indices.append((index, kind == kinds.mjJNT_HINGE))
        return objects[:3] + indices + objects[3:]

    def angles_in(self, observation: np.ndarray) -> list[int]:
        """Which values of the present flat observation are the angles of hinges that can turn without end.

        They are known by being equal, so a hinge that stands at exactly 0 is missed.
        """
        model = self.model
        free = (model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE) & (model.jnt_limited == 0)
        angles = self.data.qpos[model.jnt_qposadr[free]].astype(np.float32)
        return [int(index) for index in np.flatnonzero(np.isin(observation.astype(np.float32), angles[angles != 0]))]

    def _copied_physics(self) -> Any:
        if self._copy is None or self._copy.model.ptr is not self.model:
            self._copy = new_physics(self.model)
        mujoco.mj_copyData(self._copy.data.ptr, self.model, self.data)
        return self._copy

    def _camera_number(self, camera: str | None) -> int:
        model = self.model
        if camera is None:
            return self._camera if model.ncam > self._camera else -1
        names = [model.camera(number).name for number in range(model.ncam)]
        numbers = {str(number): number for number in range(-1, len(names))}
        numbers |= {name: names.index(name) for name in names}
        if camera not in numbers:
            raise UserError(f"Unknown camera {camera!r}. Valid: {', '.join(filter(None, numbers))}.")
        return numbers[camera]


def _is_loose(model: Any, body: int) -> bool:
    """Whether a free body has no other joint, and no thruster."""
    thrusters = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_SITE, 0]
    return bool((model.body_rootid[np.r_[model.jnt_bodyid, model.site_bodyid[thrusters]]] == body).sum() == 1)


def simulator_of(env: Any) -> Simulator | None:
    """The simulator under any wrappers, if it is MuJoCo."""
    inner = env.unwrapped
    if isinstance(own := vars(inner).get("mujoco_simulator"), Simulator):
        return own
    path = find(inner, (engine.Physics, mujoco.MjData))
    return None if path is None else Simulator(inner, path)


def find(root: Any, kinds: tuple[type, ...]) -> tuple[str, ...] | None:
    """The shortest path of attributes from `root` to an object of these kinds. None if there is no clear one.

    Composer's environments are passed over: each reset compiles a new model, in which a stored state means nothing.
    """
    level: list[tuple[tuple[str, ...], Any]] = [((), root)]
    seen = {id(root)}
    while level and len(level[0][0]) <= _DEEPEST and len(seen) < _MOST_OBJECTS:
        if found := [(path, value) for path, value in level if isinstance(value, kinds)]:
            found = [each for each in found if each[0] and each[0][-1] in _USUAL_NAMES] or found
            return found[0][0] if len({id(value) for _, value in found}) == 1 else None
        level = [
            ((*path, name), member)
            for path, value in level
            if not any(each.__module__.startswith("dm_control.composer") for each in type(value).__mro__)
            for name, member in _attributes(value).items()
            if id(member) not in seen and not isinstance(member, type | ModuleType | FunctionType)
        ]
        seen |= {id(value) for _, value in level}
    return None


def _attributes(value: Any) -> dict[str, Any]:
    """Those that it stores, so no property of the user's is run."""
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    stored = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return stored | (dict(vars(value)) if type(value).__dictoffset__ else {})


def new_physics(model: Any) -> Any:
    """A dm_control `Physics` with data of its own. Making one runs a forward pass, which live data must be spared."""
    with no_callbacks():
        return engine.Physics(wrapper.MjData(mujoco.MjData(model)))


@contextmanager
def no_callbacks() -> Iterator[None]:
    """MuJoCo's callbacks belong to the whole process, and a user's controller must not see our own simulations."""
    installed = [(install, callback) for get, install in _CALLBACKS if (callback := get())]
    for install, _ in installed:
        install(None)
    try:
        yield
    finally:
        for install, callback in installed:
            install(callback)
