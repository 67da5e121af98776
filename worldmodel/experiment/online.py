"""Exploring with no world model, as a LightningModule: one environment, and a planner that sees each step at once."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch
from torch import Tensor

from planners.modelfree.base import OnlinePlanner
from tasks.batch import episode_seed
from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.recorder import Recorder
from worldmodel.experiment.explorer_module import ExplorerModule, Plan
from worldmodel.experiment.ledger import Ledger
from worldmodel.nn.optimiser import Soap
from worldmodel.nn.team import Team

_SEED_STREAM = 0


class OnlineExploration(ExplorerModule):
    """A training step is one episode. It runs on the CPU: its networks are too small to repay a GPU."""

    def __init__(self, plan: Plan, device: torch.device, team: Team) -> None:
        super().__init__(plan, torch.device("cpu"), team)
        assert plan.config.learner != "auto"
        self.planner = plan.explorer.online[plan.config.learner](plan.config.brief(plan.spaces))
        self._seen: defaultdict[str, list[float]] = defaultdict(list)

    @property
    def updates(self) -> int:
        return self.planner.updates

    @updates.setter
    def updates(self, count: int) -> None:
        self.planner.updates = count

    def training_step(self, batch: int) -> None:
        planner, ledger, config = self.planner, self.ledger, self.config
        seed, left = episode_seed(config.seed, _SEED_STREAM, 0, ledger.rounds), config.steps - ledger.steps
        episode = play(self._recorder, planner, seed, left, ledger.rounds, rewarded=bool(config.task_weight))
        episode.clock[:] += ledger.steps
        ledger.steps += episode.steps
        ledger.actions += len(episode)
        ledger.rounds += len(episode)
        ledger.keep(episode, wait=True)
        while planner.metrics:
            name, value = planner.metrics.popitem()
            self._seen[name].append(value)

    @contextmanager
    def collecting(self, saved: dict[str, Tensor]) -> Iterator[None]:
        with closing(self.plan.recorder()()) as self._recorder:
            self.ledger = Ledger(self.plan.folder, self.team, self.plan.exact)
            yield

    def take_metrics(self) -> dict[str, float]:
        seen, self._seen = self._seen, defaultdict(list)
        return {name: sum(values) / len(values) for name, values in seen.items()}

    def configure_optimizers(self) -> list[Soap] | None:  # type: ignore[override]
        return super().configure_optimizers() or None


def play(
    recorder: Recorder, planner: OnlinePlanner, seed: int, steps: int, began: int = 0, rewarded: bool = False
) -> Episode:
    """One episode, of at most `steps`. `rewarded` says that the planner uses the environment's reward."""
    start, episode = planner.begin(seed), None
    observation = recorder.reset(start.seed, 0, began, start.snapshot)
    while episode is None and steps > 0 and (action := planner.act(observation)) is not None:
        outcome = recorder.step(action)
        if rewarded and not math.isfinite(outcome.reward):
            raise UserError(f"The environment's reward was {outcome.reward}, and task_weight uses it.")
        planner.watch(observation, action, outcome, recorder.snapshot)
        observation, episode, steps = outcome.observation, outcome.episode, steps - outcome.steps
    return episode or recorder.so_far()
