"""The check before training: what the run will need, and whether that is here."""

import math
import shutil
from datetime import timedelta
from typing import NamedTuple

import torch

from tasks.errors import UserError
from tasks.spaces.observations import Spaces
from worldmodel.core.encoders import ImageEncoder
from worldmodel.core.nn.compute import free_memory
from worldmodel.exploration.probe import EnvInfo
from worldmodel.runs.config import Config
from worldmodel.runs.folder import RunFolder

_BASE_MEMORY, _WORKER_MEMORY, _INSTANCE_MEMORY = 1_500_000_000, 200_000_000, 20_000
_LEARNER_MEMORY = 600_000_000
_LOADING = 5
"""Loading a MuJoCo model takes this many times its size, and a process keeps much of that."""
_BYTES_A_BATCH_VALUE, _BYTES_A_WEIGHT, _BYTES_AN_ACTIVATION = 48, 64, 24
"""A weight has gradients, moments, eigenbases and averages, and a checkpoint copies them."""
_BYTES_A_FILE = 8192
_CPU_FLOPS, _SECONDS_AN_UPDATE = 40e9, 0.02
"""The speed of one laptop core on matrix products of this size, and the fixed cost of an update."""


class ResourceEstimate(NamedTuple):
    memory: int
    disk: int
    spill: bool


def check_room(
    found: EnvInfo, config: Config, folder: RunFolder, steps_done: int, actors: int = 1, inherited: int = 0
) -> ResourceEstimate:
    """Estimate the most memory and disk that the run can take, and refuse it if this machine has less."""
    spaces, repeat, modelled = found.spaces, config.repeat, config.has_world_model
    vector = spaces.vector_size * (1 if spaces.binary else 8)
    action = spaces.pixel_size + 5 * spaces.action_size + 40 + repeat * (vector + 8 + 8 * found.simulator_state)
    episode = min(found.episode_steps or config.collect.episode_limit, config.collect.episode_limit) / repeat
    envs, actions = (
        config.collect.envs if modelled else 1,
        (max(config.steps - steps_done, 0) + inherited * (not steps_done)) / repeat,
    )
    under_way = 3 * min(envs * episode, config.steps / repeat) * action
    workers = min(config.compute.processes(reserved=1, sharers=config.devices), envs) * modelled
    rows, weights = config.replay_rows(spaces, inherited) * modelled, _network_sizes(spaces, config)[0]

    # Each need is filed under the settings that would lower it.
    instances, loading = envs * (_INSTANCE_MEMORY + found.instance_bytes), _LOADING * found.model_bytes
    on_host = {"collect.envs": under_way + instances + workers * _WORKER_MEMORY + (workers + 1) * loading}
    learning = _network_bytes(spaces, config)
    learning["collect.capacity, steps or size"] = rows * (4 * (spaces.vector_size + spaces.action_size) + 20)
    device = config.compute.resolve_device()
    on_gpu, free = modelled and device.type == "cuda", (config.compute.memory or free_memory()) / config.devices
    on_host |= {} if on_gpu else learning
    if modelled and not on_gpu and config.devices * config.nodes == 1:
        on_host["compute.learners"] = config.learning_processes(spaces, 1 + max(actors, 1)) * _LEARNER_MEMORY
    free_on_gpu, needed_on_gpu = (torch.cuda.mem_get_info(device)[0], sum(learning.values())) if on_gpu else (0, 0)
    free_beside = free_on_gpu - needed_on_gpu if on_gpu else free - _BASE_MEMORY - sum(on_host.values())
    pixels = rows * spaces.pixel_size
    spill = pixels > max(free_beside / 2, 0)
    memory = (_BASE_MEMORY + sum(on_host.values()) + pixels * (not spill and not on_gpu)) * config.devices
    checkpoints = 2 * _BYTES_A_WEIGHT * sum(weights.values())
    disk = actions * action + under_way + spill * pixels * config.devices + checkpoints
    # Unless the environment is one that never terminates, each action might end an episode, and start a file.
    files = actions / episode + envs if found.simulator_state and found.environment.origin != "code" else actions
    needs = ResourceEstimate(int(memory), int(disk + files * (_BYTES_A_FILE + vector + spaces.pixel_size)), spill)

    existing = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    room = {
        "memory": (memory, free * config.devices + _BASE_MEMORY, max(on_host, key=on_host.__getitem__)),
        "GPU memory": (needed_on_gpu, free_on_gpu, max(learning, key=learning.__getitem__)),
        "disk": (disk, shutil.disk_usage(existing).free, "steps or size"),
    }
    for name, (need, have, settings) in room.items():
        if need > have:
            raise UserError(
                f"This run needs up to {_bytes(needs.memory)} of memory and {_bytes(disk)} of disk, and there is only "
                f"{_bytes(have)} of {name}, where {_bytes(need)} is needed. Lower {settings}."
            )
    return needs


def check_networks(spaces: Spaces, config: Config) -> None:
    """Refuse a world model that could not be trained here. This is for a run that has no environment to probe."""
    needs, device = _network_bytes(spaces, config), config.compute.resolve_device()
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else config.compute.memory or free_memory()
    if (need := sum(needs.values())) > free:
        largest = max(needs, key=needs.__getitem__)
        raise UserError(f"This run needs {_bytes(need)} of memory, and there is only {_bytes(free)}. Lower {largest}.")


def _network_bytes(spaces: Spaces, config: Config) -> dict[str, int]:
    weights, activations = _network_sizes(spaces, config)
    needs = {name: _BYTES_A_WEIGHT * count for name, count in weights.items()}
    return needs | {name: _BYTES_AN_ACTIVATION * count for name, count in activations.items()}


def _network_sizes(spaces: Spaces, config: Config) -> tuple[dict[str, int], dict[str, int]]:
    """The weights, and the values that one update keeps for its backward pass, by the settings that decide them.

    They are counted and not built, since building is what must not be tried. A run with no world model fits one later.
    """
    model, actor, train, dqn = config.model, config.actor, config.train, config.dqn
    stochastic, ends = model.stochastic or 48, spaces.vector_size + spaces.action_size
    latent, images = model.recurrent + stochastic, sum(each.height * each.width for each in spaces.images)
    width = (model.layers + 2) * model.units + 3 * latent
    ensemble = model.ensemble_members * (3 * model.ensemble_units + 2 * stochastic)
    world_model = model.units * (width + 4 * model.units + 4 * latent + 3 * ends) + 3 * latent**2
    weights = {
        "model.units, model.layers, model.recurrent or model.stochastic": world_model,
        "model.cnn_depth": len(spaces.images) * 1000 * model.cnn_depth**2,
        "model.ensemble_members or model.ensemble_units": ensemble * (model.ensemble_units + latent),
    }
    of_images = (_BYTES_A_BATCH_VALUE * spaces.observation_size + 8 * images * model.cnn_depth) // _BYTES_AN_ACTIVATION
    activations = {"train.batch, train.length or size": train.batch * train.length * (2 * width + ensemble + of_images)}
    if config.has_world_model:
        weights["actor.units"] = 4 * actor.units * (2 * actor.units + latent)
        imagined = actor.starts * actor.horizon
        activations["actor.starts or actor.horizon"] = imagined * (width + ensemble + 6 * actor.units)
    elif config.learner == "dqn":
        inputs = spaces.vector_size + min(images, 1024 * len(spaces.images))
        weights["dqn.units or dqn.heads"] = 2 * dqn.units * (dqn.units + inputs + 2 * dqn.heads * spaces.action_size)
        row = 2 * inputs + spaces.action_size + dqn.heads + 3
        activations["dqn.batch or dqn.capacity"] = dqn.batch * (row + 4 * dqn.units) + dqn.capacity * row // 2
    return weights, activations


def summary(name: str, found: EnvInfo, config: Config, needs: ResourceEstimate, steps_done: int) -> str:
    spaces, repeat = found.spaces, config.repeat
    seen = [f"{spaces.vector_size} values"] * bool(spaces.vector_size)
    seen += [f"an image of {each.height}×{each.width}×{each.channels}" for each in spaces.images]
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
        + needs.spill * "; images are replayed from disk",
    ]
    if config.has_world_model and config.compute.resolve_device().type == "cpu":
        seconds = actions * (found.render_seconds + _update_seconds(spaces, config) / config.collect.actions_per_update)
        rounded = timedelta(minutes=math.ceil(seconds / config.devices / config.nodes / 60))
        lines.append(f"  time          roughly {rounded} on one core, and the environment's own")
    return "\n".join(lines)


def _update_seconds(spaces: Spaces, config: Config) -> float:
    """Six operations for each weight that a row meets, with the networks taken as square layers."""
    model, actor = config.model, config.actor
    with torch.device("meta"):
        images = sum(ImageEncoder(each, model.cnn_depth).products() for each in spaces.images)
    replayed = 9 * model.units**2 + 3 * spaces.vector_size * model.units + 3 * images
    imagined = 4 * model.units**2 + 5 * actor.units**2
    products = config.train.batch * config.train.length * replayed + actor.starts * actor.horizon * imagined
    return float(_SECONDS_AN_UPDATE + 6 * products / _CPU_FLOPS)


def _bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{math.ceil(count / 1e6)} MB"
