"""Run one rank of an exploration under a Lightning Trainer."""

from contextlib import ExitStack

import torch

from tasks.seeding import SeedStream, episode_seed
from worldmodel.core.nn.compute import compute_context
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.exploration.base import ExplorationSpec
from worldmodel.exploration.model_free import ModelFreeExploration
from worldmodel.exploration.plan2explore import Plan2Explore
from worldmodel.progress import say
from worldmodel.tracking.background import Tracker
from worldmodel.training.signals import deferred_signals
from worldmodel.training.trainer import fit


def train(spec: ExplorationSpec, dist: DistributedContext, tracker: Tracker | None) -> int:
    """From the folder's last checkpoint up to the budget. Returns the signal that stopped it sooner, or 0."""
    config, folder = spec.config, spec.folder
    with ExitStack() as stack:
        device = stack.enter_context(compute_context(config.compute, config.seed, config.product_size(spec.spaces)))
        module = (Plan2Explore if config.has_world_model else ModelFreeExploration)(spec, device, dist)
        if dist.world_size > 1:  # the same weights, and then different draws
            torch.manual_seed(episode_seed(config.seed, SeedStream.RANKS, dist.rank))
        module.on_metrics = tracker.update if tracker else module.on_metrics
        stack.enter_context(module.opened())
        if module.episode_log.steps and dist.is_global_zero:
            say(f"Resuming {folder.path} from {module.episode_log.steps:,} steps.")
        interruption = stack.enter_context(deferred_signals(patient=dist.world_size > 1))
        return 0 if fit(module, interruption, spec.hooks, config.nodes) else interruption.number
