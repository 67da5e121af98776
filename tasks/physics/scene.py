"""What a task changes in a MuJoCo model, such as targets, terrain or damping, found with no knowledge of the task."""

import ctypes
from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Any

import numpy as np

from tasks.errors import UserError

Scene = dict[str, np.ndarray]
"""The model's arrays that differ from the model as it was loaded, by MuJoCo's names."""

_ASSETS = ("mesh_", "tex_", "skin_", "bvh_", "oct_")
"""These can take gigabytes, so they are never copied whole, nor compared at every step."""
_PADDING, _AROUND_OPTIONS = 64, 512
"""Bytes. The options lie in the middle of the model's C struct, where they are read far quicker than one by one."""
_PHYSICAL = {
    "opt.": "timestep gravity wind density viscosity integrator cone impratio solver iterations disableflags",
    "": "qpos0 qpos_spring key_qpos key_qvel wrap_prm eq_data pair_friction numeric_data hfield_size hfield_data",
    "body_": "parentid pos quat ipos mass inertia gravcomp",
    "jnt_": "type bodyid pos axis limited range stiffness actfrcrange",
    "dof_": "damping armature frictionloss",
    "geom_": "type bodyid size pos quat friction contype conaffinity condim solref solimp margin",
    "site_": "bodyid pos quat size",
    "actuator_": "trnid gear gainprm biasprm dynprm ctrlrange forcerange",
    "tendon_": "stiffness damping range",
    "sensor_": "type objid",
    "mesh_": "vertnum scale",
}
"""What a model's author decides about its mechanics. What MuJoCo derives from these varies with its version."""


class Fields:
    """Some arrays and scalars of a MuJoCo struct, which can be compared with an earlier reading in microseconds."""

    def __init__(self, struct: Any, names: list[str]) -> None:
        members = {name: attrgetter(name)(struct) for name in names}
        scalars = [name for name, value in members.items() if not isinstance(value, np.ndarray)]
        self._struct, self._get_scalars, self._scalars = struct, attrgetter(*scalars), np.zeros(len(scalars))
        self.arrays: Scene = members | {name: self._scalars[index : index + 1] for index, name in enumerate(scalars)}
        """The fields by name. Arrays are live, and scalars are as the last `read` found them."""
        self._names, self._parts = list(self.arrays), list(self.arrays.values())
        self._starts = np.cumsum([0, *(array.nbytes for array in self._parts)])

    def read(self) -> bytes:
        self._scalars[:] = self._get_scalars(self._struct)
        return b"".join(self._parts)  # type: ignore[arg-type]

    def differences(self, one: bytes, other: bytes) -> dict[str, np.ndarray]:
        """For each field in which two readings differ, the flat indices at which they do."""
        if one == other:
            return {}
        offsets = np.flatnonzero(np.frombuffer(one, np.uint8) != np.frombuffer(other, np.uint8))
        edges = np.searchsorted(offsets, self._starts)
        found = {}
        for field in np.flatnonzero(np.diff(edges)):
            within = offsets[edges[field] : edges[field + 1]] - self._starts[field]
            found[self._names[field]] = np.unique(within // self._parts[field].itemsize)
        return found

    def revert(self, reading: bytes) -> None:
        for name, indices in self.differences(self.read(), reading).items():
            array, start = self.arrays[name], self._starts[self._names.index(name)]
            write(self._struct, name, indices, np.frombuffer(reading, array.dtype, array.size, start)[indices])


class SceneState:
    """Captures and restores the scenes of one `mujoco.MjModel`.

    The arrays named in `varying` are part of every scene, because each instance loads them differently.
    """

    def __init__(self, model: Any, varying: Collection[str] = ()) -> None:
        self._varying, self._memory = set(varying), list[Any]()
        self._bind(model)
        self.loaded, self._loaded_assets = self.fields.read(), self.asset_sums()
        self._replaced_assets: Scene = {}

    def follow(self, model: Any) -> bool:
        """Go on with a model that replaces this one. False if its arrays have other shapes."""
        if model is not self.model:
            if _shapes(model) != _shapes(self.model):
                return False
            self._bind(model)
        return True

    def capture(self) -> Scene:
        changed = {*self.fields.differences(self.fields.read(), self.loaded), *self._varying}
        changed |= {name for name, total in self.asset_sums().items() if total != self._loaded_assets[name]}
        return {name: value.copy() for name, value in self.arrays.items() if name in changed}

    def restore(self, scene: Scene) -> None:
        self.fields.revert(self.loaded)
        for name, value in (self._replaced_assets | scene).items():
            if name not in self.arrays or self.arrays[name].shape != value.shape:
                raise UserError(f"The stored scene's {name!r} does not fit this version of the MuJoCo model.")
            if name in self._assets and name not in self._replaced_assets:
                self._replaced_assets[name] = self._assets[name].copy()
            write(self.model, name, np.arange(value.size), value.ravel())

    def guard(self) -> Callable[[], None]:
        """A function that puts `fields` back as they are now. It takes a microsecond if nothing changed them."""
        if not self._memory:
            arrays = [each for name, each in self.fields.arrays.items() if not name.startswith("opt.")]
            options = self.model.opt.gravity.ctypes.data - _AROUND_OPTIONS, 2 * _AROUND_OPTIONS
            self._memory = _pieces([options, *((each.ctypes.data, each.nbytes) for each in arrays)])
        memory, reading, before = self._memory, self.fields.read(), b"".join(self._memory)

        def put_back() -> None:
            if b"".join(memory) != before:
                self.fields.revert(reading)

        return put_back

    def asset_sums(self) -> dict[str, int]:
        """Sums of their bytes, eight at a time, which is ten times quicker than a hash."""
        raw = {name: value.reshape(-1).view(np.uint8) for name, value in self._assets.items()}
        return {name: int(each[: each.size // 8 * 8].view(np.uint64).sum()) for name, each in raw.items()}

    def _bind(self, model: Any) -> None:
        names = list(_shapes(model))
        self.model, self.fields = model, Fields(model, [name for name in names if not name.startswith(_ASSETS)])
        self._assets = {name: getattr(model, name) for name in names if name.startswith(_ASSETS)}
        self.arrays = self.fields.arrays | self._assets
        self._memory = []


def _pieces(blocks: list[tuple[int, int]]) -> list[Any]:
    """Live views of memory, given by address and size. MuJoCo lays most arrays end to end, so few views cover them."""
    spans: list[list[int]] = []
    for address, size in sorted(blocks):
        if not spans or address - spans[-1][1] >= _PADDING:
            spans.append([address, address])
        spans[-1][1] = max(spans[-1][1], address + size)
    return [(ctypes.c_char * (end - start)).from_address(start) for start, end in spans]


def write(struct: Any, name: str, indices: np.ndarray, values: np.ndarray) -> None:
    """Set flat entries of an array of a MuJoCo struct, or one of its scalars, such as `opt.timestep`."""
    member = attrgetter(name)(struct)
    if isinstance(member, np.ndarray):
        member.flat[indices] = values
    else:
        setattr(struct.opt if name.startswith("opt.") else struct, name.removeprefix("opt."), type(member)(values[0]))


def mechanics(model: Any) -> dict[str, float]:
    """A checksum of each array that decides how the model moves."""
    names = [prefix + name for prefix, group in _PHYSICAL.items() for name in group.split()]
    return {name: checksum(attrgetter(name)(model)) for name in names}


def checksum(values: Any) -> float:
    """A number that changes with any of the values or their order. Unlike a hash, it is hardly moved by rounding."""
    flat = np.asarray(values, np.float64).ravel()
    flat = np.where(np.isfinite(flat), flat, 0)
    return float((flat + 2 * abs(flat)) @ (2 + np.cos(np.arange(flat.size))))


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    members = {name: getattr(model, name) for name in dir(model) if not name.startswith("_")}
    arrays = {name: value.shape for name, value in members.items() if isinstance(value, np.ndarray) and value.size}
    return arrays | {f"opt.{name}": () for name in dir(model.opt) if not name.startswith("_")}
