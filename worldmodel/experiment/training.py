"""Run an exploration under a Lightning Trainer."""

import itertools
import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]

from tasks.batch import EnvironmentBatch, episode_seed
from tasks.environments import Environment
from worldmodel.experiment.callbacks import Checkpoints, Curves
from worldmodel.experiment.collection import Collector
from worldmodel.experiment.exploration import Exploration
from worldmodel.experiment.progress import progress, say
from worldmodel.experiment.tracking import Tracker
from worldmodel.runs.checkpoints import read_tensors, restore_training_state
from worldmodel.runs.folder import RunFolder


def train(module: Exploration, environment: Environment, folder: RunFolder) -> None:
    """From the folder's last checkpoint and all its episodes, up to the budget."""
    config = module.config
    if folder.checkpoint.exists():
        restore_training_state(module, read_tensors(folder.checkpoint))
        module.updates = folder.progress().updates
        torch.manual_seed(episode_seed(config.seed, module.updates))
    with closing(environments_for(module, environment)) as environments:
        tracker = Tracker(folder)
        folder.update_manifest(mlflow=tracker.location())
        tracker.log_curves(folder.read_metrics())
        module.collector = Collector(environments, module.agent, module.replay, folder.episodes(), config)
        if module.collector.steps:
            say(f"Resuming {folder.path} from {module.collector.steps:,} steps.")
        status = "FAILED"
        try:
            tracker.set_status("RUNNING")
            with progress("Exploring", config.steps, module.collector.steps) as report:
                checkpoints = Checkpoints(folder, module)
                if module.collector.steps < config.steps:
                    fit(module, [checkpoints, Curves(folder, module, tracker, report)])
                else:  # killed between its last episode and its last checkpoint
                    checkpoints.on_train_end()
            status = "FINISHED" if module.collector.steps >= config.steps else "KILLED"
        finally:
            tracker.set_status(status)
    if status == "KILLED":
        say(f"Stopped and saved at {module.collector.steps:,} steps. The same command goes on from there.")
        raise KeyboardInterrupt


def environments_for(module: Exploration, environment: Environment) -> EnvironmentBatch:
    config = module.config
    processes = config.compute.processes(reserved=1)
    return EnvironmentBatch(
        environment, config.collect.envs, config.action_repeat or 1, config.collect.episode_limit, processes
    )


def fit(module: Exploration, callbacks: list[lightning.Callback]) -> None:
    with ExitStack() as stack:
        stack.enter_context(_quiet_lightning())
        trainer = lightning.Trainer(
            accelerator=module.agent.model.device.type,
            devices=1,
            plugins=[LightningEnvironment()],  # one process, also inside a Slurm job
            max_epochs=-1,
            callbacks=callbacks,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        stack.enter_context(_stop_on_signals(trainer))
        trainer.fit(module, itertools.count())


@contextmanager
def _stop_on_signals(trainer: lightning.Trainer) -> Iterator[None]:
    """Ctrl-C and SIGTERM end the round under way, so that all is saved. A second one does not wait."""

    def stop(*_: object) -> None:
        if trainer.should_stop:
            raise KeyboardInterrupt
        trainer.should_stop = True

    class Listen(lightning.Callback):
        # Once training starts, so as to replace Lightning's handler, which exits with status 0 and saves nothing.
        def on_train_start(self, *_: object, **__: object) -> None:
            for number in before:
                signal.signal(number, stop)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.getsignal(number) for number in numbers}
    trainer.callbacks.append(Listen())  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    finally:
        logger.setLevel(level)
