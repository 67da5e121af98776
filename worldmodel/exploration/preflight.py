"""The check before training: what the run will need, and whether that is here."""

import math
import shutil
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from tasks.errors import UserError
from tasks.spaces.observations import Spaces
from worldmodel.core.encoders import Encoder
from worldmodel.exploration.probe import EnvInfo
from worldmodel.runs.config import Config
from worldmodel.runs.folder import RunFolder

_BASE_MEMORY, _BYTES_A_BATCH_VALUE = 1_500_000_000, 48
_CPU_FLOPS, _SECONDS_AN_UPDATE = 40e9, 0.02
"""One laptop core's pace on products of this size, and what else an update costs."""


class ResourceEstimate(NamedTuple):
    memory: int
    disk: int
    spill: bool


def check_room(found: EnvInfo, config: Config, folder: RunFolder, steps_done: int) -> ResourceEstimate:
    """Upper bounds, as if nothing compressed. What is not there is refused."""
    spaces, repeat, modelled = found.spaces, config.action_repeat or 1, config.learner == "imagination"
    vector = spaces.vector_size * (1 if spaces.binary else 8)
    action = spaces.pixel_size + 4 * spaces.action_size + 40 + repeat * (vector + 8 + 8 * found.simulator_state)
    episode = min(found.episode_steps or config.collect.episode_limit, config.collect.episode_limit) / repeat
    under_way = 3 * min(config.collect.envs * episode if modelled else episode, config.steps / repeat) * action
    rows = config.replay_rows(spaces) * modelled
    working = modelled * config.train.batch * config.train.length * spaces.observation_size * _BYTES_A_BATCH_VALUE
    memory = _BASE_MEMORY + under_way + working + rows * (4 * (spaces.vector_size + spaces.action_size) + 20)
    pixels, free = rows * spaces.pixel_size, (config.compute.memory or _free_memory()) / config.devices
    device = config.compute.resolve_device()
    spill = pixels > (torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free - memory) / 2 and pixels > 0
    disk = max(config.steps - steps_done, 0) / repeat * action + under_way + spill * pixels * config.devices
    needs = ResourceEstimate(int(memory + (not spill) * pixels) * config.devices, int(disk), spill)

    place = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    room = {
        "memory": (needs.memory, free * config.devices + _BASE_MEMORY),
        "disk": (disk, shutil.disk_usage(place).free),
    }
    if short := [f"only {_bytes(have)} of {name}" for name, (need, have) in room.items() if need > have]:
        raise UserError(
            f"This run needs up to {_bytes(needs.memory)} of memory and {_bytes(needs.disk)} of disk, and there is "
            f"{' and '.join(short)}. Lower --steps, --size, --collect.envs or --collect.capacity."
        )
    return needs


def summary(name: str, found: EnvInfo, config: Config, needs: ResourceEstimate, steps_done: int) -> str:
    spaces, repeat = found.spaces, config.action_repeat or 1
    seen = [f"{spaces.vector_size} values"] * bool(spaces.vector_size)
    seen += [f"a picture of {each.height}×{each.width}×{each.channels}" for each in spaces.images]
    length = f"{found.episode_steps:,} steps at most" if found.episode_steps else "no stated limit"
    if (found.episode_steps or math.inf) > config.collect.episode_limit:
        length += f", cut at {config.collect.episode_limit:,}"
    actions = max(config.steps - steps_done, 0) / repeat
    lines = [
        f"{name}, explored by {config.explorer} ({config.learner})",
        f"  observations  {' and '.join(seen)}",
        f"  actions       {' '.join(str(spaces.action).split())}, each held for {repeat} step{'s' * (repeat > 1)}",
        f"  episodes      {length}; {'resumed exactly' if found.can_snapshot else 'begun anew on resuming'}",
        f"  needs         up to {_bytes(needs.memory)} of memory and {_bytes(needs.disk)} of disk"
        + needs.spill * "; pictures are replayed from disk",
    ]
    if config.learner == "imagination" and config.compute.resolve_device().type == "cpu":
        seconds = actions * (found.render_seconds + _update_seconds(spaces, config) / config.collect.actions_per_update)
        rounded = timedelta(minutes=math.ceil(seconds / config.devices / config.nodes / 60))
        lines.append(f"  time          roughly {rounded} on one core, and the environment's own")
    return "\n".join(lines)


def _update_seconds(spaces: Spaces, config: Config) -> float:
    """Six operations for each weight that a row meets, with the networks taken as square layers."""
    model, actor = config.model, config.actor
    with torch.device("meta"):
        images = sum(each.products() for each in Encoder(spaces, 1, model.cnn_depth, 1).images)  # type: ignore[operator]
    encoded = 9 * model.units**2 + 3 * spaces.vector_size * model.units + 6 * images
    imagined = 4 * model.units**2 + 5 * actor.units**2
    products = config.train.batch * config.train.length * encoded + actor.starts * actor.horizon * imagined
    return float(_SECONDS_AN_UPDATE + 6 * products / _CPU_FLOPS)


def _free_memory() -> int:
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # a container's limit, which the machine's figure knows nothing of
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def _bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{math.ceil(count / 1e6)} MB"
