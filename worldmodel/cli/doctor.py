"""What this machine offers: the device, the renderer and the tracking store."""

import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from tasks.workers import available_cores
from worldmodel.core.nn.compute import ComputeSettings, has_bfloat16
from worldmodel.runs.folder import versions
from worldmodel.runs.presets import default_preset
from worldmodel.tracking import backend

_RENDER = """
from tasks.envs import dmc
from tasks.physics import rendering
from tasks import errors
try:
    dmc.SuiteEnv("cartpole", "swingup").mujoco_simulator.render(8, 8)
    print(rendering.backend())
except errors.UserError as error:
    raise SystemExit(error)
"""
_TRAIN = """
from worldmodel.exploration.self_check import check_fast_path
if problems := check_fast_path():
    raise SystemExit(" ".join(problems))
"""
_TRACK = """
from worldmodel.tracking import backend
with backend.quiet_mlflow():
    import mlflow
    uri = mlflow.get_tracking_uri()
    try:
        backend.knock(uri)
        mlflow.MlflowClient().search_experiments(max_results=1)
    except Exception as error:
        raise SystemExit(backend.refusal(error, uri) or f"It failed ({type(error).__name__}).")
"""


def examine(runs: Path) -> dict[str, Any]:
    device = ComputeSettings().resolve_device()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.processor() or platform.machine()
    compiler = next(filter(None, map(shutil.which, ("g++", "clang++", "cl"))), None)
    renderer, no_images = _attempt(_RENDER)
    return {
        "device": {"type": device.type, "name": name, "cores": available_cores(), "bfloat16": has_bfloat16(device)}
        | {"compiler": compiler, "preset": default_preset()}
        | ({"problem": _attempt(_TRAIN, seconds=600)[1]} if device.type == "cuda" else {}),
        "renderer": {"backend": renderer or None, "problem": no_images},
        "tracking": {
            "uri": backend.without_credentials(backend.tracking_uri(runs)),
            "problem": _unwritable(runs) if backend.uses_own_store() else _attempt(_TRACK)[1],
        },
        "versions": versions() | {"python": platform.python_version()},
    }


def _attempt(code: str, seconds: float = 60) -> tuple[str, str | None]:
    """Run `code` in another process, which a broken driver may crash or hang. Returns its output and any problem."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", code], capture_output=True, text=True, timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        return "", "It gave no answer."
    last = (done.stderr.strip().splitlines() or [f"It crashed with status {done.returncode}."])[-1]
    return done.stdout.strip(), last if done.returncode else None


def _unwritable(folder: Path) -> str | None:
    try:
        with tempfile.TemporaryFile(dir=folder):
            return None
    except OSError as error:
        return f"Its folder cannot be written: {error.strerror}."
