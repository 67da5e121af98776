"""Gymnasium's fixed-size spaces as plain data for the run folder, and taken apart into their leaves."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from tasks.errors import UserError

Space = spaces.Space[Any]


def leaves(space: Space, path: str = "") -> Iterator[tuple[str, Space]]:
    """The spaces inside Dicts and Tuples, each with its subscripts, in the order that Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, item in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield path, space
    else:
        raise UserError(
            f"The space {space}{f' at {path}' if path else ''} has no fixed size. Turn it into a Box, Discrete, "
            "MultiDiscrete or MultiBinary with gymnasium.wrappers.TransformObservation or TransformAction."
        )


def describe(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[key, describe(item)] for key, item in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [describe(item) for item in space]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Box):
        bounds = {"low": _bound(space.low), "high": _bound(space.high)}
        return {"type": "Box", **bounds, "shape": list(space.shape), "dtype": str(space.dtype)}
    kind, sizes = ("Discrete", space.n) if isinstance(space, spaces.Discrete) else ("MultiDiscrete", space.nvec)
    return {"type": kind, "n": sizes.tolist(), "start": space.start.tolist(), "dtype": str(space.dtype)}


def build(record: dict[str, Any]) -> Space:
    match record["type"]:
        case "Dict":
            return spaces.Dict([(key, build(item)) for key, item in record["items"]])
        case "Tuple":
            return spaces.Tuple([build(item) for item in record["items"]])
        case "MultiBinary":
            return spaces.MultiBinary(record["n"])
        case "Discrete":
            return spaces.Discrete(record["n"], start=record["start"], dtype=record["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(record["n"], start=record["start"], dtype=record["dtype"])
    low, high = (np.full(record["shape"], np.array(record[end]).astype(record["dtype"])) for end in ("low", "high"))
    return spaces.Box(low, high, dtype=record["dtype"])


def _bound(values: np.ndarray) -> Any:
    """One value where all are alike. Floats are text, because JSON has no infinity."""
    if values.size and (values == values.flat[0]).all():
        values = np.asarray(values.flat[0])
    return (values.astype(str) if values.dtype.kind == "f" else values).tolist()
