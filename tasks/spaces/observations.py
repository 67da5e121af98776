"""An environment's spaces as the learner and the run folder see them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gymnasium import spaces

from tasks.errors import UserError, unknown_name
from tasks.spaces import serialise
from tasks.spaces.actions import Actions
from tasks.spaces.serialise import Space, leaves
from tasks.spaces.servos import Servo

_SMALLEST_IMAGE, _MOST_CHANNELS = 8, 16
_LARGEST = 1e15  # the square of a value must fit in float32
_FOUND = ("angles", "goal", "names", "servos")


class ImageSpec(NamedTuple):
    """Where an image lies in the flat observation, as [before, height, width, after].

    `before` counts leading channels or stacked frames, and `after` trailing channels.
    """

    start: int
    before: int
    height: int
    width: int
    after: int

    @property
    def channels(self) -> int:
        return self.before * self.after

    @property
    def indices(self) -> slice:
        return slice(self.start, self.start + self.channels * self.height * self.width)


class NamedObservation(dict[str, np.ndarray]):
    """A model file's observation. A key such as `qpos/elbow` gives the values of one joint, actuator or sensor."""

    def __init__(self, parts: dict[str, np.ndarray], named: dict[str, tuple[str, slice]]) -> None:
        super().__init__(parts)
        self._named = named

    def __missing__(self, name: str) -> np.ndarray:
        if name not in self._named:
            raise KeyError(str(unknown_name("part of the observation", str(name), [*self, *self._named])))
        key, part = self._named[name]
        return self[key][part]


class Spaces:
    """Observations are flattened in Gymnasium's way. Their images are stored apart from the rest, the vector."""

    def __init__(
        self,
        observation: Space,
        action: Space,
        angles: Sequence[int] = (),
        goal: Sequence[int] = (),
        names: Sequence[str] = (),
        servos: Sequence[Sequence[Any]] = (),
    ) -> None:
        self.observation, self.action, self.actions = observation, action, Actions(action)
        self.angles = list(angles)
        """Which flat values are angles that can wind on past a full turn."""
        self.goal = list(goal)
        """Which flat values are a goal environment's desired goal. It is no part of the world, so no model sees it."""
        self.names = list(names)
        """For a model file, the joint, actuator or sensor that each flat value belongs to, as `qpos/elbow`."""
        self.servos = [Servo(*each) for each in servos]
        """For a model file, the position servos of joints on a fixed base."""
        self.action_size, self.observation_size = self.actions.size, 0
        self.images: list[ImageSpec] = []
        self._leaves = dict(leaves(observation))
        for leaf in self._leaves.values():
            if shape := _image_shape(leaf):
                self.images.append(ImageSpec(self.observation_size, *shape))
            self.observation_size += spaces.flatdim(leaf)
        self.is_pixel = np.zeros(self.observation_size, bool)
        for image in self.images:
            self.is_pixel[image.indices] = True
        self.pixel_size = int(self.is_pixel.sum())
        self.vector_size = self.observation_size - self.pixel_size
        self.countable = all(np.dtype(leaf.dtype).kind != "f" for leaf in self._leaves.values())
        """Whether observations are whole numbers, so that the same one can be met twice."""
        flags = [not isinstance(leaf, spaces.Box) for leaf in self._leaves.values()]
        self.is_flag = np.repeat(flags, [spaces.flatdim(leaf) for leaf in self._leaves.values()]).astype(bool)
        """Which flat values are always 0 or 1."""
        self.binary = all(flags)
        self._boxes = _boxes_in(observation)
        self.flatten = flattener(observation, "observation")
        """Gives a flat copy of one observation, or an error that says how it does not fit."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers send it with each episode, and `flatten` cannot be pickled."""
        return Spaces, (self.observation, self.action, *(getattr(self, name) for name in _FOUND))

    def __eq__(self, other: object) -> bool:
        """What is found by a look at the environment, such as its angles, is not always known, or compared."""
        return isinstance(other, Spaces) and self._records() == other._records()

    def unflatten(self, observation: np.ndarray) -> Any:
        """A copy of one flat observation, in the environment's own form."""
        if self._boxes is None:
            return spaces.unflatten(self.observation, observation.copy())
        parts = {key: observation[part].astype(dtype).reshape(shape) for key, part, dtype, shape in self._boxes}
        return NamedObservation(parts, self._named) if self.names else parts

    def nearest(self, predicted: np.ndarray, seen: np.ndarray) -> Any:
        """The valid observation that is nearest to any flat values. A desired goal stays as in the flat one `seen`."""
        values, parts = np.where(self.is_goal, seen, predicted), []
        for leaf in self._leaves.values():
            part, values = np.split(values, [spaces.flatdim(leaf)])
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                counts = np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec)
                parts += [np.arange(len(each)) == each.argmax() for each in np.split(part, counts.cumsum()[:-1])]
            else:
                box: Any = spaces.flatten_space(leaf)
                parts.append((part if box.dtype.kind == "f" else part.round()).clip(box.low, box.high))
        return self.unflatten(np.concatenate(parts).astype(np.float64))

    @property
    def is_goal(self) -> np.ndarray:
        return np.isin(np.arange(self.observation_size), self.goal)

    def indices_of(self, key: str) -> list[int]:
        """Where a part of a Dict lies in the flat form."""
        sizes = [spaces.flatdim(leaf) for leaf in self._leaves.values()]
        return np.flatnonzero(np.repeat([path == f"[{key!r}]" for path in self._leaves], sizes)).tolist()

    @cached_property
    def _named(self) -> dict[str, tuple[str, slice]]:
        found: dict[str, tuple[str, slice]] = {}
        for key, part, *_ in self._boxes or ():
            for place, name in enumerate(self.names[part]):
                found[name] = key, slice(found[name][1].start if name in found else place, place + 1)
        return found

    def split(self, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Flat observations [..., O] as their vectors and their pixels."""
        return flat[..., ~self.is_pixel], flat[..., self.is_pixel].astype(np.uint8)

    def join(self, vector: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        if not (self.images and self.vector_size):
            return pixels if self.images else vector
        flat = np.empty((*vector.shape[:-1], self.observation_size), np.result_type(vector, pixels))
        flat[..., ~self.is_pixel], flat[..., self.is_pixel] = vector, pixels
        return flat

    def not_finite(self, flat: np.ndarray) -> str | None:
        """Names the first value of a flat observation that is NaN, infinite or too large to learn from."""
        if flat.dtype == np.float64 and flat.size and np.maximum.reduce(abs(flat), None) <= _LARGEST:
            return None
        if self.countable or (finite := np.abs(flat, dtype=np.float64) <= _LARGEST).all():
            return None
        index = int(finite.argmin())
        return f"{'NaN' if np.isnan(flat[index]) else flat[index]} in {self.name_of(index)}"

    def name_of(self, index: int) -> str:
        """The name of a flat observation's value, such as `observation['velocity'][2]`."""
        if self.names:
            name = self.names[index]
            return f"observation[{name!r}]" + f"[{self.names[:index].count(name)}]" * (self.names.count(name) > 1)
        for path, leaf in self._leaves.items():
            if index < (size := spaces.flatdim(leaf)):
                return f"observation{path}{f'[{index}]' if size > 1 or not path else ''}"
            index -= size
        raise IndexError(index)

    def describe(self) -> dict[str, Any]:
        """The spaces as plain data, which `from_description` reads."""
        return self._records() | {name: getattr(self, name) for name in _FOUND}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Spaces":
        observation, action = (serialise.build(description[name]) for name in ("observation", "action"))
        return cls(observation, action, *(description.get(name, ()) for name in _FOUND))

    def _records(self) -> dict[str, Any]:
        return {"observation": serialise.describe(self.observation), "action": serialise.describe(self.action)}


def flattener(space: Any, name: str) -> Callable[[Any], np.ndarray]:
    """Make a function that flattens as Gymnasium does, but refuses what that would round, wrap around or reorder."""

    def refuse(problem: str) -> NoReturn:
        raise UserError(f"{name} {problem}, which does not fit {space}. Change the value or the space.")

    def container(value: Any) -> np.ndarray:
        try:
            members = [value[key] for key in parts]
        except (LookupError, TypeError):
            refuse(f"is {repr(value)[:80]}")
        if forms and forms == [(each.shape, each.dtype) for each in members if type(each) is np.ndarray]:
            return np.concatenate(members, axis=None)
        return np.concatenate([part(member) for part, member in zip(parts.values(), members, strict=True)])

    def values(value: Any) -> np.ndarray:
        try:
            given = np.asarray(value)
        except (TypeError, ValueError):
            refuse(f"is {repr(value)[:80]}")
        if given.shape != shape and given.squeeze().shape != tuple(size for size in shape if size != 1):
            refuse(f"has {given.size} values in the shape {given.shape}")
        if given.dtype == dtype and not bounds:
            return given.flatten()
        if given.dtype.kind not in "biuf":
            refuse(f"is {repr(value)[:80]}")
        with np.errstate(all="ignore"):
            flat: np.ndarray = given.astype(dtype).ravel()
        if dtype.kind != "f":
            wrong = flat != given.ravel()
            if (wrong := wrong | (flat < bounds[0]) | (flat > bounds[1]) if bounds else wrong).any():
                refuse(f"holds {given.flat[wrong.argmax()]}")
        return flat

    def one_hot(value: Any) -> np.ndarray:
        flat = np.zeros(size, dtype)
        if not shape and isinstance(value, int | np.integer) and first <= value < first + size:
            flat[int(value) - first] = 1  # a tabular learner's whole step is quicker than the general way
        else:
            flat[offsets + values(value)] = 1
        return flat

    if isinstance(space, spaces.Dict | spaces.Tuple):
        items: list[tuple[Any, Any]] = list(space.items() if isinstance(space, spaces.Dict) else enumerate(space))
        parts = {key: flattener(item, f"{name}[{key!r}]") for key, item in items}
        boxes = all(isinstance(item, spaces.Box) for _, item in items)
        forms = [(item.shape, item.dtype) for _, item in items] if boxes else None
        return container
    shape, dtype, size = space.shape, space.dtype, spaces.flatdim(space)
    bounds: tuple[Any, ...] = (0, 1) if isinstance(space, spaces.MultiBinary) else ()
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return values
    counts = np.ravel(space.nvec if hasattr(space, "nvec") else space.n).astype(int)
    starts = np.ravel(space.start).astype(int)
    bounds, offsets, first = (starts, starts + counts - 1), counts.cumsum() - counts - starts, int(starts[0])
    return one_hot


def _boxes_in(space: Space) -> list[tuple[Any, slice, Any, tuple[int, ...]]] | None:
    """Where each part of a Dict of Boxes lies in the flat form. Gymnasium works that out again at every call."""
    if not (isinstance(space, spaces.Dict) and all(isinstance(each, spaces.Box) for each in space.values())):
        return None
    edges = pairwise(accumulate(map(spaces.flatdim, space.values()), initial=0))
    boxes: list[tuple[Any, Any]] = list(space.items())
    return [(key, slice(*ends), box.dtype, box.shape) for (key, box), ends in zip(boxes, edges, strict=True)]


def _image_shape(space: Space) -> tuple[int, int, int, int] | None:
    """An image is a uint8 Box up to 255, at least 8 × 8, with any channels and stacked frames before or after."""
    if not (isinstance(space, spaces.Box) and space.dtype == np.uint8 and (space.high == 255).all()):
        return None
    shape = space.shape
    if len(shape) == 2:
        shape = (1, *shape, 1)
    elif len(shape) == 3:
        shape = (1, *shape) if shape[2] <= shape[0] else (*shape, 1)
    if len(shape) != 4 or min(shape[1:3]) < _SMALLEST_IMAGE or max(shape[0], shape[3]) > _MOST_CHANNELS:
        return None
    return shape[0], shape[1], shape[2], shape[3]
