"""Weights and optimiser state as safetensors: named tensors, and nothing that can run."""

import hashlib
import json
import zlib
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from tasks.errors import RunError
from worldmodel.core.nn.soap import optimisers_of
from worldmodel.core.world_model import WorldModel
from worldmodel.runs.atomic import write_atomically
from worldmodel.runs.config import Config
from worldmodel.runs.folder import Progress, RunFolder, reading
from worldmodel.runs.migrations import FORMAT_VERSION, migrate_tensors

_CHECK, _FORMAT = "crc32", "format_version"


def write_tensors(path: Path, tensors: dict[str, Tensor], progress: Progress | None = None) -> None:
    on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if broken := next((name for name, tensor in on_host.items() if not tensor.isfinite().all()), None):
        raise RunError(f"Training diverged: {broken} is not finite, so {path} was left as it was.")
    metadata = {"progress": json.dumps(progress._asdict())} if progress else None
    on_host[_FORMAT] = torch.tensor(FORMAT_VERSION)
    # safetensors has no check of its own, and one changed byte is a changed weight.
    on_host[_CHECK] = torch.tensor(_checksum(on_host))
    write_atomically(path, safetensors.torch.save(on_host, metadata))


def read_tensors(path: Path) -> dict[str, Tensor]:
    with reading(path):
        tensors = safetensors.torch.load(path.read_bytes())
        if _CHECK not in tensors or int(tensors.pop(_CHECK)) != _checksum(tensors):
            raise ValueError("its checksum is wrong")
        version = int(tensors.pop(_FORMAT, 1))
        return migrate_tensors(tensors, version, path)


def _checksum(tensors: dict[str, Tensor]) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).numpy().data, total)
    return total


def digest_of(tensors: dict[str, Tensor]) -> str:
    """A name for these very values."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].detach().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.partition("/")[0] == prefix}


def training_state(module: nn.Module) -> dict[str, Tensor]:
    state = prefixed("weights", module.state_dict())
    for name, optimiser in optimisers_of(module).items():
        state |= prefixed(name, optimiser.moments())
    return state


def restore_training_state(module: nn.Module, state: dict[str, Tensor]) -> None:
    module.load_state_dict(section("weights", state))
    for name, optimiser in optimisers_of(module).items():
        optimiser.load_moments(section(name, state))


def random_state(device: torch.device) -> dict[str, Tensor]:
    on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state()} | on_gpu


def restore_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"].clone())
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].clone(), device)


def frozen_model(folder: RunFolder, config: Config, weights: dict[str, Tensor]) -> WorldModel:
    with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random state
        model = WorldModel(folder.spaces, config.model)
    model.load_state_dict(weights)
    return model.requires_grad_(False)
