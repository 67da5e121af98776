"""The presets: what each lays over the defaults."""

from collections.abc import Mapping
from typing import Any

import torch

from tasks.errors import unknown_name
from worldmodel.runs.config import Config
from worldmodel.runs.overrides import without_compute

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "steps": 4000,
        "collect": {"envs": 2, "prefill": 500, "actions_per_update": 40},
        "model": {"units": 32, "recurrent": 32, "ensemble_units": 16, "cnn_depth": 8},
        "train": {"batch": 16, "average_rate": 0.2},
        "actor": {"units": 32, "starts": 32, "horizon": 4},
        "adapt": {
            "reward_updates": 60,
            "reward_batch": 128,
            "updates": 40,
            "shot_updates": 10,
            "actor": {"units": 32, "starts": 32, "horizon": 4},
        },
        "dqn": {"capacity": 5000},
        "mpc": {"samples": 16, "horizon": 3, "iterations": 1},
        "mpc_alone": {"samples": 64, "horizon": 3},
        "save": {"every": 2000, "keep_from": 1000, "log_every": 500},
        "compute": {"precision": "float32", "compile": False, "threads": 1, "workers": 0},
    },
    "cpu": {},
    "gpu": {},  # it will differ only where a measurement on a GPU supports that
}


def default_preset() -> str:
    return "gpu" if torch.cuda.is_available() else "cpu"


def from_preset(name: str) -> Config:
    if name not in PRESETS:
        raise unknown_name("preset", name, PRESETS)
    return Config().override(PRESETS[name])


def stored_config(manifest: Mapping[str, Any]) -> Config:
    """A run's settings. `compute` belongs to the machine, so it is the preset's again."""
    compute = PRESETS.get(manifest["preset"], {}).get("compute", {})
    return Config().override({"compute": compute} | without_compute(manifest["config"]))
