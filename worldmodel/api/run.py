"""An explored run, as users hold it."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, overload

import numpy as np

from tasks.coverage import CellOf
from tasks.envs.registry import Factory
from tasks.episodes import Episode
from tasks.errors import UserError, unknown_name
from tasks.rewards.base import RewardLike
from tasks.rewards.goals import GoalsLike
from worldmodel.adaptation.adapt import ENDINGS, Adaptation, AdaptRequest
from worldmodel.adaptation.identity import built_in_reward, choose
from worldmodel.adaptation.imagined_env import ImaginedEnv, imagined_env
from worldmodel.adaptation.labels import label_episodes
from worldmodel.adaptation.limits import check_sizes
from worldmodel.adaptation.quick import PREVIEW, Origin, quickened
from worldmodel.adaptation.task import Rewards, Task, named_rewards, tasks_of
from worldmodel.api.policy import Policy, check_planner
from worldmodel.api.report import write_report
from worldmodel.core.config_types import checked_count
from worldmodel.core.world_model import WorldModel
from worldmodel.evaluation.exploration_stats import exploration_stats
from worldmodel.export import minari
from worldmodel.progress import say
from worldmodel.report.tables import facts_table
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.config import ADAPTATION_SECTIONS, Config
from worldmodel.runs.context import RunContext
from worldmodel.runs.overrides import gather
from worldmodel.runs.policy_weights import remove_policy
from worldmodel.runs.presets import PRESETS, from_preset
from worldmodel.runs.summary import summarise
from worldmodel.tracking.background import sync_now
from worldmodel.training.offline import load_model
from worldmodel.training.trainer import Callbacks, Hooks, Loggers


def load(path: str | Path, env: str | Factory | None = None) -> "Run":
    """Open a run folder. Give `env` again if it is your own code and policies are to be evaluated in it."""
    return Run(path, env)


class Run:
    """An explored run. `explore` and `load` give one."""

    def __init__(self, path: str | Path, env: str | Factory | None = None) -> None:
        self.context = RunContext(path, env)
        self.path, self.config = self.context.folder.path, self.context.config

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, env={self.context.env_name!r}, steps={self.context.folder.progress().steps})"

    def _repr_html_(self) -> str:
        return facts_table({name: value for name, value in self.info().items() if not isinstance(value, list | dict)})

    @cached_property
    def model(self) -> WorldModel:
        """The frozen world model, with `encode`, `imagine`, `decode` and `disagreement`."""
        return load_model(self.context)[1]

    def info(self) -> dict[str, Any]:
        """What `worldmodel info` shows: the environment, the progress and the stored policies."""
        return summarise(self.context.folder)

    def metrics(self) -> list[dict[str, float]]:
        """Exploration's curves: one row for each logged step count."""
        return self.context.folder.read_metrics()

    def coverage(self, cell: CellOf | None = None) -> int:
        """How many cells of the grid were reached. `cell` replaces the grid: it maps an observation to its cell."""
        return len(exploration_stats(self.context, cell).visits)

    def episodes(self) -> Iterator[Episode]:
        """The explored episodes, read one at a time."""
        return self.context.folder.episodes().read()

    def relabel(self, reward: RewardLike) -> list[np.ndarray]:
        """For each episode, `reward` for each of its actions, summed over the steps that the action was held."""
        context = self.context
        labels = label_episodes(context, context.folder.episodes(), [context.reward(reward)], self.config)
        return [label[:, 0] for label in labels.values()]

    @overload
    def adapt(self, reward: RewardLike, **options: Any) -> Policy: ...
    @overload
    def adapt(
        self, reward: list[RewardLike] | tuple[RewardLike, ...] | Mapping[str, RewardLike], **options: Any
    ) -> dict[str, Policy]: ...
    def adapt(
        self,
        reward: Rewards,
        *,
        goals: GoalsLike | None = None,
        avoid: RewardLike | None = None,
        smooth: float | None = None,
        planner: str = "actor",
        shots: int = 0,
        at: int | str | None = None,
        preset: str | None = None,
        config: str | Path | None = None,
        ending: str | None = None,
        start_from: Policy | str | Path | None = None,
        callbacks: Callbacks = None,
        logger: Loggers = None,
        evaluable: bool = False,
        **settings: Any,
    ) -> Policy | dict[str, Policy]:
        """A policy for `reward`, with no environment step unless `shots` episodes are asked for.

        `goals` makes it one policy for a whole family, where the reward takes a goal. They are a `Box`, an array
        [N, G], or a function that gives the goal which an observation achieves. `avoid` takes what a reward takes, and
        is true where the policy must not be. `smooth` is `adapt.actor.smooth`, the cost of changing the action.

        A list of rewards shares the work, and gives their policies by name. A dict chooses the names.
        `at` uses the model and the data as they were at that many steps. `preset`, `config` and `settings`
        choose the `adapt`, `mpc` and `compute` settings and the seed. With `evaluable`, an environment that cannot be
        made is refused before training.

        `preset="preview"` gives a rough policy in seconds, from a sample of the episodes. `start_from` goes on from a
        policy of this run, with a fraction of the work. It is a `Policy`, a stored one's reward name, or its folder.

        `ending` says what terminating an episode is worth. With `failure`, the default for your own rewards, it is
        worth the worst reward seen (or 0, if that is lower) for ever. With `goal`, the default for `env`,
        it is worth 0.
        `callbacks` and `logger` are Lightning's own, and follow the zero-shot training.
        """
        rewards = named_rewards(self.context, reward)
        tasks = tasks_of(self.context, rewards, goals, avoid)
        origin = None if start_from is None else self._origin(start_from)
        overrides = gather(config, settings | ({} if smooth is None else {"adapt.actor.smooth": smooth}))
        if ending is not None and ending not in ENDINGS:
            raise unknown_name("ending", ending, ENDINGS)
        shots, at, hooks, requests = checked_count("shots", shots), _steps(at), Hooks.of(callbacks, logger), []
        for task in tasks:
            chosen, afresh = self._adapt_configs(task, preset, overrides, origin, at)
            check_planner(planner, chosen)
            check_sizes(chosen, len(task.rewards), shots)
            if shots and not chosen.adapt.updates:
                raise UserError("Few-shot episodes are collected by the task policy, so adapt.updates cannot be 0.")
            if shots and (task.goals or task.avoid):
                raise UserError("shots cannot go with goals or avoid. For more experience, explore with start_from.")
            requests.append(AdaptRequest(chosen, planner, shots, at, ending, hooks, preset == PREVIEW, origin, afresh))
        if shots or evaluable:
            for each in rewards:
                self.context.environment(each)
        policies = {}
        for task, request in zip(tasks, requests, strict=True):
            for each, folder in zip(task.rewards, Adaptation(self.context, task, request).run(), strict=True):
                trained = request.config.override(folder.record["settings"])
                policies[each.name] = Policy(self.context, folder, trained, planner, each, task.avoid)
            sync_now(self.context.folder)
        return policies if isinstance(reward, list | tuple | Mapping) else policies[rewards[0].name]

    def policy(
        self,
        reward: RewardLike | Mapping[str, RewardLike] | None = None,
        *,
        planner: str | None = None,
        shots: int = 0,
        at: int | str | None = None,
        **settings: Any,
    ) -> Policy:
        """The stored policy for `reward`: the newest of those with `shots` episodes and the most exploration.

        With no reward it is the newest. Your own reward's bare name is enough to act; to evaluate, give the reward,
        or `{name: reward}`.
        """
        stored = AdaptationFolder.all_in(self.context.folder)
        if reward is None and not stored:
            raise UserError(f"{self.path} has no policy yet. Adapt to a reward first.")
        resolved = None
        try:
            resolved = None if reward is None else named_rewards(self.context, reward)[0]
        except UserError:
            if not any(each.record["reward"] == reward for each in stored):
                raise
        reward = stored[-1].record["reward"] if reward is None else reward
        folder = choose(self.context, resolved or str(reward), checked_count("shots", shots), _steps(at))
        return Policy.stored(self.context, folder, resolved or built_in_reward(self.context, folder), planner, settings)

    def remove(self, policy: Policy | str | Path) -> Path:
        """Delete a stored policy, and give the folder that it had. A name must be that of only one."""
        found = self._stored_as(
            policy.path if isinstance(policy, Policy) else policy, AdaptationFolder.all_in(self.context.folder)
        )
        if len(found) > 1:
            raise UserError(
                f"{policy} names {len(found)} policies. Give one: {', '.join(each.path.name for each in found)}."
            )
        remove_policy(self.context.folder, found[0])
        return found[0].path

    def imagined_env(self, reward: RewardLike = "env") -> ImaginedEnv:
        """The world model as a Gymnasium environment that pays `reward`, in the explored one's own spaces."""
        return imagined_env(self.context, self.model, self.context.reward(reward))

    def report(self, coverage: CellOf | None = None) -> Path:
        """Write the run's HTML page, and log it to MLflow. Its videos and its random baseline step the environment."""
        return write_report(self.context, coverage)

    def export_minari(self, path: str | Path | None = None, reward: RewardLike = "env") -> Path:
        """The explored episodes as a Minari dataset with these rewards. The folder's name is its id, as `walk-v0`."""
        name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{self.path.name}-{self.context.reward(reward).name}")
        folder = Path(path) if path else self.path / "exports" / f"{name}-v0"
        minari.check_target(folder)
        episodes = self.context.folder.episodes().read(without=["snapshots"])
        labelled = zip(episodes, self.relabel(reward), strict=False)
        return minari.write(folder, labelled, self.context.folder.spaces, self.config.repeat)

    def _origin(self, given: Policy | str | Path) -> Origin:
        if isinstance(given, Policy):
            return given._as_origin(self.context.folder)
        if not isinstance(given, str | Path):
            raise UserError(f"start_from takes a policy, a stored one's reward name or its folder, not {given!r}.")
        stored = AdaptationFolder.readable_in(self.context.folder)[0]
        # By its name alone: the function has usually been edited since.
        found = self._stored_as(given, stored)
        folder = sorted(found, key=lambda each: (each.record["steps"], not each.record["shots"]))[-1]
        return self._origin(Policy.stored(self.context, folder, None, None, {}))

    def _stored_as(self, given: str | Path, stored: list[AdaptationFolder]) -> list[AdaptationFolder]:
        """Those with this folder, or else with this reward's name."""
        name, path = str(given).rpartition(":")[2], Path(given).expanduser().resolve()
        found = [each for each in stored if name == each.path.name or path == each.path]
        if found := found or [each for each in stored if name == each.record["reward"]]:
            return found
        names = sorted({each.record["reward"] for each in stored})
        raise UserError(f"{str(given)!r} is no policy of {self.path}. Stored: {', '.join(names) or 'none'}.")

    def _adapt_configs(
        self, task: Task, preset: str | None, given: dict[str, Any], origin: Origin | None, at: int | None
    ) -> tuple[Config, Config | None]:
        """The run's settings, under those of the policy to start from, of the preset and of the call.

        Where those go on from a policy with little work, the second are for a preview in their place.
        """
        if preset not in (None, PREVIEW, *PRESETS):
            raise unknown_name("preset", str(preset), [PREVIEW, *PRESETS])
        base = self.config.override(origin.settings()) if origin else self.config
        if preset and preset != PREVIEW:
            base = base.override(from_preset(preset).for_adaptation())
        free = ("seed", *ADAPTATION_SECTIONS)
        going_on = False
        if origin:
            asked = base.override(given, only=free)
            check_sizes(asked)
            model = load_model(self.context, at, asked)[1]
            origin.check_fits(model, asked)
            if not (going_on := origin.is_at_home_in(model)):
                say("start_from was not trained in this very world model, so it gets a full adaptation's updates.")
        observed = self.config.model.observes_state(self.context.folder.spaces)
        chosen = quickened(base, task, preset == PREVIEW, going_on, observed).override(given, only=free)
        return chosen, quickened(self.config, task, True, False, observed).override(given) if going_on else None


def _steps(at: int | str | None) -> int | None:
    return None if at is None else checked_count("at", at, least=1)
