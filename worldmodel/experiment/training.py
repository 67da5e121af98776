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

from tasks.batch import episode_seed
from worldmodel.experiment.callbacks import Budget, Checkpoints, Curves
from worldmodel.experiment.exploration import Exploration
from worldmodel.experiment.explorer_module import ExplorerModule, Plan
from worldmodel.experiment.interruption import Interruption, deferred_signals
from worldmodel.experiment.ledger import is_spent
from worldmodel.experiment.online import OnlineExploration
from worldmodel.nn.acceleration import accelerated
from worldmodel.nn.team import Team
from worldmodel.progress import progress, say
from worldmodel.runs.checkpoints import read_tensors, restore_random_state, restore_training_state, section
from worldmodel.tracking.tracker import Tracker

_RANK_SEEDS = 4


def train(plan: Plan, team: Team, tracker: Tracker | None) -> int:
    """From the folder's last checkpoint up to the budget. Returns the signal that stopped it sooner, or 0."""
    config, folder = plan.config, plan.folder
    with ExitStack() as stack:
        device = stack.enter_context(accelerated(config.compute, config.seed, config.product_size(plan.spaces)))
        module = (Exploration if config.learner == "imagination" else OnlineExploration)(plan, device, team)
        if team.size > 1:  # the same weights, and then different draws
            torch.manual_seed(episode_seed(config.seed, _RANK_SEEDS, team.rank))
        own = {}
        if folder.checkpoint.exists():
            saved = read_tensors(folder.checkpoint)
            restore_training_state(module, saved)
            module.updates, own = folder.progress().updates, section(f"rank{team.rank}", saved)
            restore_random_state(section("random", own), module.place)
            del saved
        stack.enter_context(module.collecting(section("collector", own)))
        if module.ledger.steps and team.leads:
            say(f"Resuming {folder.path} from {module.ledger.steps:,} steps.")
        interruption = stack.enter_context(deferred_signals(patient=team.size > 1))
        _fit(module, interruption, tracker)
        return 0 if is_spent(config, module.ledger.progress()) else interruption.number


def _fit(module: ExplorerModule, interruption: Interruption, tracker: Tracker | None) -> None:
    config, ledger = module.config, module.ledger
    curves = Curves(module, tracker.update if tracker else lambda: None)
    checkpoints = Checkpoints(module, curves)
    if is_spent(config, ledger.progress()):  # it was killed after its last step, or its budget was lowered
        checkpoints.on_train_end()
        return

    def done() -> int:
        return ledger.episodes if config.episodes else ledger.steps

    bar = progress("Exploring", config.episodes or config.steps, done(), shown=module.team.leads)
    with _quiet_lightning(), bar as report:
        trainer = lightning.Trainer(
            accelerator=module.place.type,
            devices=[module.place.index] if module.team.size == 1 and module.place.type == "cuda" else config.devices,
            num_nodes=config.nodes,
            # The optimisers average their own gradients, because each update has several backward passes.
            strategy=DDPStrategy(broadcast_buffers=False) if module.team.size > 1 else "auto",
            plugins=[LightningEnvironment()],  # our own ranks, also inside a Slurm job
            max_epochs=-1,
            callbacks=[Budget(module, interruption, lambda: report(done())), curves, checkpoints],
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
