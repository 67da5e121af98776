"""An explored run, as users hold it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, overload

import numpy as np

from tasks.environments import Factory
from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.rewards import Reward, RewardLike
from worldmodel.experiment.adaptation import Adaptation, Request, label_episodes
from worldmodel.experiment.policy import Policy, check_planner
from worldmodel.experiment.site import Site
from worldmodel.model.world import WorldModel
from worldmodel.quantities import checked_count
from worldmodel.runs.adaptations import AdaptationFolder, choose
from worldmodel.runs.config import ACTING_SECTIONS, ADAPTATION_SECTIONS, flatten, from_preset, read_settings
from worldmodel.runs.summary import summarise


def load(path: str | Path, env: str | Factory | None = None) -> "Run":
    """Open a run folder. Give `env` again if it is your own code and policies are to be evaluated in it."""
    return Run(path, env)


class Run:
    def __init__(self, path: str | Path, env: str | Factory | None = None) -> None:
        self._site = Site(path, env)
        self.path, self.config = self._site.folder.path, self._site.config

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, env={self._site.env_name!r}, steps={self._site.folder.progress().steps})"

    @cached_property
    def model(self) -> WorldModel:
        """The frozen world model, with `encode`, `imagine`, `decode` and `disagreement`."""
        return self._site.load_model()[1]

    def info(self) -> dict[str, Any]:
        return summarise(self._site.folder)

    def metrics(self) -> list[dict[str, float]]:
        """Exploration's curves: one row for each logged step count."""
        return self._site.folder.read_metrics()

    def episodes(self) -> Iterator[Episode]:
        """The explored episodes, read one at a time."""
        return self._site.folder.episodes().read()

    def relabel(self, reward: RewardLike) -> list[np.ndarray]:
        """For each episode, `reward` for each of its actions, summed over the steps that the action was held."""
        labels = label_episodes(self._site, self._site.folder.episodes(), [self._site.reward(reward)], self.config)
        return [label[:, 0] for label in labels]

    @overload
    def adapt(self, reward: RewardLike, **options: Any) -> Policy: ...
    @overload
    def adapt(self, reward: list[RewardLike] | tuple[RewardLike, ...], **options: Any) -> dict[str, Policy]: ...
    def adapt(
        self,
        reward: RewardLike | Sequence[RewardLike],
        *,
        planner: str = "actor",
        shots: int = 0,
        at: int | str | None = None,
        preset: str | None = None,
        config: str | Path | None = None,
        evaluable: bool = False,
        **settings: Any,
    ) -> Policy | dict[str, Policy]:
        """A policy for `reward`, with no environment step unless `shots` episodes are asked for.

        A list of rewards shares the work, and gives their policies by name. `at` uses the model and the
        data as they were at that many steps. `preset`, `config` and `settings` choose the `adapt`, `mpc`
        and `compute` settings and the seed. With `evaluable`, an environment that cannot be made
        is refused before training.
        """
        several = isinstance(reward, list | tuple)
        given: Any = reward if several else [reward]
        rewards = _named_apart([self._site.reward(each) for each in given])
        base = self.config.override(from_preset(preset).for_adaptation()) if preset else self.config
        chosen = base.override(read_settings(config) | dict(flatten(settings)), only=("seed", *ADAPTATION_SECTIONS))
        check_planner(planner, chosen)
        request = Request(chosen, planner, checked_count("shots", shots), _steps(at))
        if request.shots and not chosen.adapt.updates:
            raise UserError("Few-shot episodes are collected by the task policy, so adapt.updates cannot be 0.")
        if request.shots or evaluable:
            for each in rewards:
                self._site.environment(each)
        folders = Adaptation(self._site, rewards, request).run()
        policies = {
            each.name: Policy(self._site, folder, chosen, planner, each)
            for each, folder in zip(rewards, folders, strict=True)
        }
        return policies if several else policies[rewards[0].name]

    def policy(
        self,
        reward: RewardLike,
        *,
        planner: str | None = None,
        shots: int = 0,
        at: int | str | None = None,
        **settings: Any,
    ) -> Policy:
        """The stored policy for `reward`: the newest of those with `shots` episodes and the most exploration.

        Your own reward's bare name is enough to act. To evaluate, give the reward itself.
        """
        stored = AdaptationFolder.all_in(self._site.folder)
        try:
            resolved = self._site.reward(reward)
        except UserError:
            if not any(each.record["reward"] == reward for each in stored):
                raise
            resolved = None
        folder = choose(stored, resolved or str(reward), checked_count("shots", shots), _steps(at))
        trained = {key: value for key, value in folder.record["settings"].items() if not key.startswith("compute.")}
        chosen = self.config.override(trained).override(settings, only=ACTING_SECTIONS)
        return Policy(self._site, folder, chosen, planner or folder.record["planner"], resolved)


def _steps(at: int | str | None) -> int | None:
    return None if at is None else checked_count("at", at, least=1)


def _named_apart(rewards: list[Reward]) -> list[Reward]:
    """Two lambdas become `lambda` and `lambda#2`."""
    if not rewards:
        raise UserError("Give at least one reward.")
    seen: Counter[str] = Counter()
    named = []
    for reward in rewards:
        seen[reward.name] += 1
        count = seen[reward.name]
        named.append(reward if count == 1 else dataclasses.replace(reward, name=f"{reward.name}#{count}"))
    return named
