"""Zero-shot adaptation, as a LightningModule: fit each reward's head, then train its policy in imagination."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from worldmodel.adaptation.dataset import LatentDataset
from worldmodel.adaptation.observability import SUSPECT_ERROR
from worldmodel.adaptation.task_policy import TaskPolicy, TaskShape
from worldmodel.core.world_model import WorldModel
from worldmodel.runs.config import AdaptSettings
from worldmodel.training.phases import PhasedModule, once

_HELD_OUT_EVERY, _RARE_SHARE = 10, 0.05
_REWARDED_SHARE = 0.3
"""The share of the reward head's batches that is drawn in proportion to reward, so that rare rewards are fitted."""


class TaskModule(PhasedModule):
    """`may_end` says which rewards mean to terminate. `look_into` is called with each one that its head cannot fit."""

    def __init__(
        self,
        checkpoint: Path,
        model: WorldModel,
        dataset: LatentDataset,
        settings: AdaptSettings,
        may_end: Sequence[bool],
        look_into: Callable[[int], None],
    ) -> None:
        super().__init__(checkpoint, model.device)
        self._dataset, self._look_into = dataset, look_into
        self.task = task = TaskPolicy(model, settings, len(may_end), TaskShape.of(dataset))
        task.calibrate(dataset, list(may_end))
        self._held_out, last = dataset.episode % _HELD_OUT_EVERY == 1, settings.reward_updates // 4
        self.notes["errors"] = [None] * len(may_end)
        # An observed state is exact enough for the head to find a reward's peak, if it looks mostly there.
        heads = partial(_for_heads, dataset, model.observes_state and not dataset.goals)
        # The heads are measured on every tenth episode, and only then finish on all.
        self.phases = [
            task.reward_phase(lambda: (dataset, heads() * ~self._held_out), settings.reward_updates - last),
            once("Checking the reward", self._check_rewards),
            task.reward_phase(lambda: (dataset, heads()), last),
            task.policy_phase(lambda: (dataset, dataset.weights(settings.rewarded_starts)), settings.updates),
        ]

    def _check_rewards(self) -> None:
        rewards, held_out = self._dataset.rewards, self._held_out
        if held_out.any():
            errors = self.task.reward_error(self._dataset, held_out.nonzero()[:, 0])
            self.notes["errors"] = errors.tolist()
            of_a_constant = (rewards[:, held_out] - rewards[:, ~held_out].mean(1, keepdim=True)).square().mean(1).sqrt()
            for member in (errors > SUSPECT_ERROR * of_a_constant.minimum(rewards.std(1))).nonzero()[:, 0].tolist():
                self._look_into(member)


def _for_heads(dataset: LatentDataset, by_rank: bool) -> Tensor:
    """Terminations and violations may be rare too."""
    rare = [dataset.terminal, *([] if dataset.violated is None else [dataset.violated.amax(0)])]
    weights = dataset.weights(_REWARDED_SHARE) + (dataset.weights_by_rank() if by_rank else 0)
    return weights + sum(_RARE_SHARE * each / each.sum().clamp(min=1) for each in rare)
