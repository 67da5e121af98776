"""Write settings.md from the settings' dataclasses: their fields, defaults and docstrings. `make docs` runs this."""

import dataclasses
import json
from collections import defaultdict
from functools import cache
from pathlib import Path

import griffe

from worldmodel.runs.config import Config
from worldmodel.runs.presets import PRESETS, from_preset

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """# Settings

<!-- Made by `make docs` from the code. Change the docstrings there, not this page. -->

Each setting is a flag (`--model.units 256`), a line in a YAML file (`--config FILE`) and a keyword argument
(`model={"units": 256}`). Flags and keywords override the file, which overrides the preset.
Counts may be written `500k`, `5e5` or `500_000`.
After exploring, only `seed`, `adapt.*`, `mpc.*`, `mpc_alone.*` and `compute.*` can still be chosen.

The defaults are the `cpu` preset's, with the other presets' in brackets where they differ. Some explorers change
defaults too: `worldmodel explore ENV --print-config` shows the values that a run would use.
"""


@cache
def source_of(kind):
    return griffe.load(f"{kind.__module__}.{kind.__name__}", search_paths=[PAGE.parents[1]], submodules=True)


def docstring(kind, field):
    found = source_of(kind).all_members[field].docstring
    return " ".join(found.value.split()) if found else ""


def described(settings, prefix=""):
    """Each setting's dotted name and its docstring."""
    for field in dataclasses.fields(settings):
        if dataclasses.is_dataclass(value := getattr(settings, field.name)):
            yield from described(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, docstring(type(settings), field.name)


def page():
    presets, sections = {name: from_preset(name).flat() for name in PRESETS}, defaultdict(list)
    for name, text in described(Config()):
        if not text:
            raise ValueError(f"The setting {name} has no docstring.")
        values = {preset: json.dumps(each[name]).strip('"') for preset, each in presets.items()}
        others = ", ".join(f"{preset} {value}" for preset, value in values.items() if value != values["cpu"])
        default = f"{values['cpu']} ({others})" if others else values["cpu"]
        sections[name.partition(".")[0] if "." in name else ""].append(f"| `{name}` | {default} | {text} |")
    parts = [INTRODUCTION]
    for section, rows in sections.items():
        heading = f"## {section}\n\n{docstring(Config, section)}" if section else "## The run"
        parts.append("\n".join([heading, "", "| Setting | Default | Meaning |", "|---|---|---|", *rows, ""]))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
