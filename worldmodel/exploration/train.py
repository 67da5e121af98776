"""Run one rank of an exploration under a Lightning Trainer."""

import itertools
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.strategies import DDPStrategy

from tasks.seeding import SeedStream, episode_seed
from worldmodel.core.nn.compute import compute_context
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.exploration.base import ExplorationSpec, ExplorerModule
from worldmodel.exploration.callbacks import Checkpoints, MetricsWriter, StopAtBudget
from worldmodel.exploration.episode_log import budget_reached
from worldmodel.exploration.model_free import ModelFreeExploration
from worldmodel.exploration.plan2explore import Plan2Explore
from worldmodel.progress import progress, say
from worldmodel.runs.checkpoints import read_tensors, restore_random_state, restore_training_state, section
from worldmodel.tracking.background import Tracker
from worldmodel.training.signals import Interruption, deferred_signals


def train(spec: ExplorationSpec, dist: DistributedContext, tracker: Tracker | None) -> int:
    """From the folder's last checkpoint up to the budget. Returns the signal that stopped it sooner, or 0."""
    config, folder = spec.config, spec.folder
    with ExitStack() as stack:
        device = stack.enter_context(compute_context(config.compute, config.seed, config.product_size(spec.spaces)))
        module = (Plan2Explore if config.learner == "imagination" else ModelFreeExploration)(spec, device, dist)
        if dist.world_size > 1:  # the same weights, and then different draws
            torch.manual_seed(episode_seed(config.seed, SeedStream.RANKS, dist.rank))
        own = {}
        if folder.checkpoint.exists():
            saved = read_tensors(folder.checkpoint)
            restore_training_state(module, saved)
            module.updates, own = folder.progress().updates, section(f"rank{dist.rank}", saved)
            restore_random_state(section("random", own), module.place)
            del saved
        stack.enter_context(module.collecting(section("collector", own)))
        if module.episode_log.steps and dist.is_global_zero:
            say(f"Resuming {folder.path} from {module.episode_log.steps:,} steps.")
        interruption = stack.enter_context(deferred_signals(patient=dist.world_size > 1))
        _fit(module, interruption, tracker)
        return 0 if budget_reached(config, module.episode_log.progress()) else interruption.number


def _fit(module: ExplorerModule, interruption: Interruption, tracker: Tracker | None) -> None:
    config, episode_log = module.config, module.episode_log
    curves = MetricsWriter(module, tracker.update if tracker else lambda: None)
    checkpoints = Checkpoints(module, curves)
    if budget_reached(config, episode_log.progress()):  # it was killed after its last step, or its budget was lowered
        checkpoints.on_train_end()
        return

    def done() -> int:
        return episode_log.episodes if config.episodes else episode_log.steps

    bar = progress("Exploring", config.episodes or config.steps, done(), shown=module.dist.is_global_zero)
    with _quiet_lightning(), bar as report:
        trainer = lightning.Trainer(
            accelerator=module.place.type,
            devices=[module.place.index]
            if module.dist.world_size == 1 and module.place.type == "cuda"
            else config.devices,
            num_nodes=config.nodes,
            # The optimisers average their own gradients, because each update has several backward passes.
            strategy=DDPStrategy(broadcast_buffers=False) if module.dist.world_size > 1 else "auto",
            plugins=[LightningEnvironment()],  # our own ranks, also inside a Slurm job
            max_epochs=-1,
            callbacks=[StopAtBudget(module, interruption, lambda: report(done())), curves, checkpoints],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, itertools.count())


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))}
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
