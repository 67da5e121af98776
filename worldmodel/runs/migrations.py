"""Reading what earlier releases wrote, as today's format.

Every stored file says its own format, and a file that says none has format 1. A file is migrated in memory, each time
that it is read, and is never rewritten for that alone. So one run may hold files of several formats.

To change the format, add a step to `_STEPS`, and freeze a run of the last release in `tests/frozen/`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tasks.errors import UserError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Step:
    """From one format to the next."""

    renamed_settings: Mapping[str, str | None] = field(default_factory=dict)
    """Each old name's new one, or None for a setting that was retired."""
    new_settings: Mapping[str, Any] = field(default_factory=dict)
    """With the value that gives the behaviour from before the setting existed, whatever its default is now."""
    trained_with: Mapping[str, Any] = field(default_factory=dict)
    """Those in which stored policies differ from the policies that an old run is given now."""
    renamed_tensors: Mapping[str, str] = field(default_factory=dict)
    """Regular expressions and their replacements, applied in turn to each tensor's name."""
    record: Mapping[str, Any] = field(default_factory=dict)
    """New entries of `adaptation.json`."""


_OBJECTIVES_OF_FORMAT_1 = (
    *("disagreement", "count", "simhash", "pseudo_count", "icm", "prediction_error", "rnd", "reachability"),
    *("learning_progress", "own"),
)
_ACTOR_OF_FORMAT_1 = {"noise": 1.0, "smooth": 0.0, "rest": 0.0, "carried": 0.0, "servo_reach": 0.0}
_TASK_ACTOR_OF_FORMAT_2 = {"noise": None, "smooth": 0.0, "rest": 0.2, "carried": 0.35, "servo_reach": 0.1}
_STEPS = [
    Step(
        renamed_settings={
            "model.picture_depth": "model.cnn_depth",
            "actor.return_mix": "actor.td_lambda",
            "adapt.actor.return_mix": "adapt.actor.td_lambda",
        },
        new_settings={
            "collect.longest_hold": 32,
            "collect.slowest_servo": 0.0,
            "adapt.sample": None,
            "fit_drawing": False,
            "toward_weight": 3.0,
            "model.state": "latent",
            "model.cell": "deep",
            "model.coder_layers": 1,
            "model.image_waves": 0,
            "model.angle_features": True,
            "train.carried": 0.0,
            "train.inverse_error_weights": True,
            "train.kl_scaling": True,
            "train.free_nats": 0.0,
            "train.weight_decay": 0.0,
            "train.annealed_share": 0.0,
            **{f"{section}.optimiser": "soap" for section in ("train", "actor", "adapt.actor")},
            "adapt.values": "auto",
            "adapt.misses": 1.0,
            **{f"actor.{name}": value for name, value in _ACTOR_OF_FORMAT_1.items()},
            **{f"adapt.actor.{name}": value for name, value in _TASK_ACTOR_OF_FORMAT_2.items()},
            **{
                f"objectives.novelty.{key}": each
                for key, each in (("weight", 1.0), ("discount", None), ("entropy", -1.5))
            },
            "objectives.disagreement.measure": "std",
            "objectives.disagreement.noise_power": None,
            **{f"objectives.{name}.weight": 1.0 for name in _OBJECTIVES_OF_FORMAT_1},
            **{f"objectives.{name}.discount": None for name in _OBJECTIVES_OF_FORMAT_1},
        },
        trained_with={"adapt.values": "imagined", "adapt.misses": 0.0}
        | {f"adapt.actor.{name}": x for name, x in _ACTOR_OF_FORMAT_1.items()},
        record={"fingerprint": None, "ending": "goal", "tuned": None, "preview": False, "shape": {}}
        | {"goals": None, "avoid": None},
        renamed_tensors={
            r"\brssm\.": "dynamics.",
            r"coder\.pictures\.": "coder.images.",
            r"\bstandardiser\.": "normaliser.",
            r"/collector/memory$": "/collector/planner_state",
            r"^weights/planner\.memory\.": "weights/planner.buffer.",
        },
    ),
]
FORMAT_VERSION = len(_STEPS) + 1


def migrate_manifest(manifest: dict[str, Any], path: Path) -> dict[str, Any]:
    """The content of a `run.json`."""
    for step in _steps_from(manifest["format_version"], path):
        manifest = {**manifest, "config": _settings(manifest["config"], step, whole=True)}
    return manifest | {"format_version": FORMAT_VERSION}


def migrate_record(record: dict[str, Any], path: Path) -> dict[str, Any]:
    """The content of an `adaptation.json`."""
    for step in _steps_from(record.get("format_version", 1), path):
        settings = {**_settings(record["settings"], step, whole=False), **step.trained_with}
        record = {**step.record, **record, "settings": settings}
    return {"function": record["reward"].partition("#")[0]} | record | {"format_version": FORMAT_VERSION}


def migrate_tensors(tensors: dict[str, Value], version: int, path: Path) -> dict[str, Value]:
    for step in _steps_from(version, path):
        for old, new in step.renamed_tensors.items():
            tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def _steps_from(version: int, path: Path) -> list[Step]:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has run format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade worldmodel-explorer."
        )
    return _STEPS[version - 1 :]


def _settings(settings: Mapping[str, Any], step: Step, whole: bool) -> dict[str, Any]:
    """An adaptation stores only some sections of the settings, and gains new settings in those alone."""
    renamed = {new: value for name, value in settings.items() if (new := step.renamed_settings.get(name, name))}
    sections = {name.partition(".")[0] for name in renamed}
    added = {name: value for name, value in step.new_settings.items() if whole or name.partition(".")[0] in sections}
    return added | renamed
