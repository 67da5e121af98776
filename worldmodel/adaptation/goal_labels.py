"""Labelling the stored episodes for a family of goals: each action once for any goal, and once for one that it nears.

Goals drawn at random are nearly all far away, and would teach nothing of how the reward behaves where it matters.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tasks.errors import UserError
from tasks.rewards.base import Reward
from tasks.rewards.goals import Achieved, Goals, achieved_goal, achieved_in
from tasks.seeding import SeedStream
from worldmodel.adaptation.dataset import GoalLabels, LatentDataset
from worldmodel.adaptation.labels import Labels, label_episodes, sample_of
from worldmodel.adaptation.task_policy import TaskPolicy, TaskShape
from worldmodel.core.world_model import WorldModel
from worldmodel.progress import track
from worldmodel.runs.config import Config
from worldmodel.runs.context import RunContext

_POOL, _CANDIDATES, _STRIDE, _SCOUT_UPDATES, _BINS = 8192, 64, 4, 150, 3


class GoalLabeller:
    """`functions` are one reward, and then its constraint if it has one."""

    def __init__(
        self,
        context: RunContext,
        functions: list[Reward],
        given: Goals | Achieved,
        config: Config,
        steps: int,
        share: float,
    ) -> None:
        store, self._config = context.folder.episodes(), config
        self._random = np.random.default_rng([config.seed, SeedStream.GOALS])
        numbers, self._achieved = sample_of(store.size, share), None
        if isinstance(given, Goals):
            self.goals = given
        else:
            found, asked = [], []
            for _, episode in track(store.numbered(numbers, steps, ["snapshots"]), "Reading goals", len(numbers)):
                found.append(achieved_in(episode, given))
                asked += [episode.desired_goals[0]] if given is achieved_goal else []
            if len({each.shape[1] for each in found}) > 1:
                raise UserError("The goals function must give the same number of values for every observation.")
            self._achieved = np.concatenate(found)
            pool = _spread_evenly(self._achieved, self._random)
            if asked:
                pool[::2] = Goals(np.array(asked)).draw(self._random, len(pool[::2]))
            self.goals = Goals(pool)
        if (size := len(context.folder.spaces.goal)) and size != self.goals.size:
            raise UserError(f"These goals have {self.goals.size} values, and the environment's have {size}.")
        self._label = partial(label_episodes, context, store, functions, config, steps, share)
        self._any = partial(_any_goals, self.goals, config.seed)
        self.labels: Labels = self._label(goals=self._any)
        """For goals drawn at random."""

    def completed(self, dataset: LatentDataset, model: WorldModel) -> LatentDataset:
        """`dataset`, which holds `labels`, with its goals and the labels for near ones."""
        tensor = partial(torch.as_tensor, dtype=torch.float32, device=model.device)
        lengths = [len(each) for each in self.labels.values()]
        drawn = tensor(np.concatenate([self._any(*each) for each in zip(self.labels, lengths, strict=True)]))
        pool, ends = self.goals.draw(self._random, _POOL), torch.tensor(lengths, device=model.device).cumsum(0)
        known = GoalLabels(drawn[None], dataset.rewards, drawn, tensor(pool), ends[dataset.episode] - 1)
        anchors = np.arange(0, len(drawn), _STRIDE)
        if self._achieved is None:
            near = pool[self._best(_scout(dataset._replace(goals=known), model, self._config), len(anchors))]
        else:
            achieved = tensor(self._achieved[anchors])
            near = pool[
                self._best(lambda some, at: -(known.pool[at] - achieved[some, None]).norm(dim=-1), len(anchors))
            ]
            near[::2] = self._achieved[anchors[::2]]
        # Its neighbours in time share an anchor's goal, and so lie at many small distances from it.
        near = near.repeat(_STRIDE, 0)[: len(drawn)]
        by_episode = dict(zip(self.labels, np.split(near, np.cumsum(lengths)[:-1]), strict=True))
        labels = self._label(goals=lambda number, _: by_episode[number])
        second = dataset.with_labels(list(labels.values()), dataset.violated is not None)
        goals = known._replace(
            labelled=torch.stack([drawn, tensor(near)]),
            rewards=torch.cat([dataset.rewards, second.rewards]),
            reached=tensor(near if self._achieved is None else self._achieved),
        )
        both = [each.violated for each in (dataset, second) if each.violated is not None]
        return dataset._replace(goals=goals, violated=torch.cat(both) if both else None)

    @torch.no_grad()
    def _best(self, score: Callable[[Tensor, Tensor], Tensor], anchors: int) -> np.ndarray:
        """For each anchor, the best of some places in the pool. `score` takes anchors [n] and places [n, K]."""
        best = []
        for some in torch.arange(anchors).split(256):
            places = torch.as_tensor(self._random.integers(_POOL, size=(len(some), _CANDIDATES)))
            best.append(places.gather(1, score(some, places).argmax(1, keepdim=True).cpu())[:, 0])
        return torch.cat(best).numpy()


def _scout(dataset: LatentDataset, model: WorldModel, config: Config) -> Callable[[Tensor, Tensor], Tensor]:
    """Where nothing says which goal a state achieves, a hastily fitted head guesses which would pay most."""
    dataset = dataset._replace(violated=None)
    task = TaskPolicy(model, config.adapt, shape=TaskShape.of(dataset))
    task.calibrate(dataset, [True])
    update = task.reward_phase(lambda: (dataset, dataset.weights(0.3)), _SCOUT_UPDATES).prepare()
    for _ in range(_SCOUT_UPDATES):
        update()

    def score(anchors: Tensor, places: Tensor) -> Tensor:
        assert dataset.goals
        latent = dataset.states(_STRIDE * anchors)[None, :, None].expand(1, *places.shape, -1)
        return task.reward.forward(latent, task.context(dataset.goals.pool[places]))[0]

    return score


def _any_goals(goals: Goals, seed: int, episode: int, actions: int) -> np.ndarray:
    return goals.draw(np.random.default_rng([seed, SeedStream.GOALS, 1, episode]), actions)


def _spread_evenly(achieved: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A sample that makes less of crowded places, such as where an object lies until it is touched."""
    cells = np.round(_BINS * (achieved - achieved.mean(0)) / (achieved.std(0).max() + 1e-30))
    _, cell, counts = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
    weights = counts[cell.ravel()] ** -0.5
    return np.asarray(random.choice(achieved, _POOL, p=weights / weights.sum()))
