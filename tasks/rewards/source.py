"""A reward function as text: what the report and MLflow show of it."""

import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np

_LARGEST_CONSTANT = 100


def source_of(function: Any) -> str:
    """Its source, with the numbers and the helpers from its own module that it uses.

    So `goal(1)` and `goal(2)` differ although they share their code. Strings are left out: they may be secrets.
    """
    return "\n".join(_parts("reward", function, seen=set()))


def _parts(name: str, value: Any, seen: set[int]) -> Iterator[str]:
    if _is_numeric(value):
        yield f"{name} = {value.tolist() if isinstance(value, np.ndarray | np.generic) else value!r}"
    elif callable(value) and id(value) not in seen:
        seen.add(id(value))
        for inner_name, inner in _uses(value).items():
            yield from _parts(inner_name, inner, seen)
        if isinstance(value, FunctionType):
            yield _text(value)


def _uses(value: Any) -> dict[str, Any]:
    if isinstance(value, partial):
        return {f"argument_{i}": each for i, each in enumerate(value.args)} | value.keywords | {"": value.func}
    if inspect.ismethod(value):
        return getattr(value.__self__, "__dict__", {}) | {"": value.__func__}
    if not isinstance(value, FunctionType):
        return {} if inspect.isclass(value) or not inspect.ismethod(value.__call__) else {"": value.__call__}
    variables, parameters = inspect.getclosurevars(value), inspect.signature(value).parameters.values()
    own = {
        name: each
        for name, each in variables.globals.items()
        if not callable(each) or getattr(each, "__module__", None) == value.__module__
    }
    return dict(sorted({**own, **variables.nonlocals, **{each.name: each.default for each in parameters}}.items()))


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.size <= _LARGEST_CONSTANT and value.dtype.kind in "biuf"
    if isinstance(value, list | tuple | dict):
        items = list(value.values()) if isinstance(value, dict) else value
        return 0 < len(items) <= _LARGEST_CONSTANT and all(map(_is_numeric, items))
    return isinstance(value, int | float)


def _text(function: FunctionType) -> str:
    try:
        text = textwrap.dedent(inspect.getsource(function))
    except OSError:
        return f"# The source of {function.__name__} was not available. Its code: {_digest(function.__code__)}\n"
    # A lambda's source is its whole line, which it may share with others.
    return f"{text.rstrip()}  # {_digest(function.__code__)}\n" if function.__name__ == "<lambda>" else text


def _digest(code: CodeType) -> str:
    constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
    return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()[:12]
