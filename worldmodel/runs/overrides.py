"""Settings as users give them: in a file or as keywords, nested or by dotted names."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from tasks.errors import UserError

COMPUTE = "compute."
"""These settings belong to the machine. They change how fast a run goes, and not what it is."""


def gather(file: str | Path | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a file and of keywords, by their dotted names. The keywords override the file."""
    return (read_settings(file) if file is not None else {}) | _each_once(flatten(keywords), "The call")


def read_settings(path: str | Path) -> dict[str, Any]:
    """A YAML file's settings by their dotted names."""
    try:
        settings = yaml.load(Path(path).read_bytes(), _Loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Could not read the config file {path}: {error}") from error
    if not isinstance(settings, dict):
        raise UserError(f"The config file {path} must hold `name: value` lines.")
    return _each_once(flatten(settings), f"The config file {path}")


class _Loader(yaml.BaseLoader):
    """Values stay text, so that they read exactly as flags do. PyYAML itself keeps the last of two equal keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} gives {key.value} a second time.")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _each_once(pairs: Iterable[tuple[str, Any]], source: str) -> dict[str, Any]:
    settings = {}
    for name, value in pairs:
        if name in settings:
            raise UserError(f"{source} gives {name} twice. Join the two, or remove one.")
        settings[name] = value
    return settings


def only_compute(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name.startswith(COMPUTE)}


def without_compute(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if not name.startswith(COMPUTE)}


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        name = prefix + str(key).replace("-", "_")
        if isinstance(value, Mapping):
            yield from flatten(value, name + ".")
        else:
            yield name, value


def nest(flat: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        *sections, key = name.split(".")
        level = nested
        for section in sections:
            level = level.setdefault(section, {})
        level[key] = value
    return nested
