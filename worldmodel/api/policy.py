"""An adapted policy, as users hold it."""

import dataclasses
import os
import re
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from planners.base import Agent, AgentState
from planners.mpc import Mpc
from planners.random_actions import RandomPolicy
from tasks.errors import UserError, unknown_name
from tasks.rewards.base import Reward, RewardLike, own_function
from tasks.seeding import SeedStream, episode_seed
from tasks.spaces.observations import Spaces
from worldmodel.adaptation.forecast import Forecast
from worldmodel.adaptation.identity import RewardMatcher
from worldmodel.adaptation.limits import check_sizes
from worldmodel.adaptation.quick import Origin
from worldmodel.adaptation.task_policy import TaskPolicy, TaskShape
from worldmodel.core.config_types import checked_count
from worldmodel.core.nn.compute import compute_context
from worldmodel.evaluation.filming import film
from worldmodel.evaluation.outcomes import Criteria, as_arrays, judge
from worldmodel.evaluation.returns import Evaluation
from worldmodel.evaluation.rollouts import roll_out
from worldmodel.export.mlflow_model import save_model
from worldmodel.export.onnx_export import save_onnx
from worldmodel.export.torch_export import Program, save_program
from worldmodel.report.tables import facts_table
from worldmodel.report.video import Video
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.checkpoints import digest_of, frozen_model
from worldmodel.runs.config import ACTING_SECTIONS, Config
from worldmodel.runs.context import RunContext
from worldmodel.runs.folder import RunFolder, mlflow_location
from worldmodel.runs.overrides import without_compute
from worldmodel.runs.policy_weights import read_policy, remove_policy
from worldmodel.tracking.background import BackgroundSync, sync_now
from worldmodel.tracking.sync import MlflowSync

PLANNERS = ("actor", "mpc")
_LONGEST_NAME = 100


def check_planner(planner: str, config: Config) -> None:
    if planner not in PLANNERS:
        raise unknown_name("planner", planner, PLANNERS)
    if planner == "actor" and not config.adapt.updates:
        raise UserError("With adapt.updates at 0 no actor is trained, so only --planner mpc can act.")


class Policy:
    """A policy for one reward. It acts on the CPU, and needs neither the replay nor the environment to do so."""

    def __init__(
        self,
        context: RunContext,
        folder: AdaptationFolder,
        config: Config,
        planner: str,
        reward: Reward | None,
        avoid: Reward | None = None,
    ) -> None:
        check_planner(planner, config)
        check_sizes(config)
        self._context, self._folder, self._config, self._reward = context, folder, config, reward
        self.path, self.planner, self._avoid = folder.path, planner, avoid
        self.name: str = folder.record["reward"]
        """The reward's name."""
        self.label: str = folder.record["label"]
        """zero-shot, few-shot, offline, steered or supervised."""
        self.steps: int = folder.record["steps"]
        """The steps of exploration that it was adapted from."""
        self.forecast = Forecast(**folder.record["forecast"])
        """How far to trust it."""
        self.action_repeat = config.repeat
        """Hold each action for this many steps of the environment."""
        self._model_weights, self._task_weights, self._goals = read_policy(context.folder, folder)
        self.agent, self._task = self._build(torch.device("cpu"))

    @classmethod
    def stored(
        cls,
        context: RunContext,
        folder: AdaptationFolder,
        reward: Reward | None,
        planner: str | None,
        settings: dict[str, Any],
    ) -> "Policy":
        """With the settings that it was trained with, and `settings` for acting."""
        trained = without_compute(folder.record["settings"])
        config = context.config.override(trained).override(settings, only=ACTING_SECTIONS)
        return cls(context, folder, config, planner or folder.record["planner"], reward)

    def __repr__(self) -> str:
        return f"Policy({self.name!r}, {self.label}, steps={self.steps}, planner={self.planner!r})"

    def _repr_html_(self) -> str:
        facts = {"reward": self.name, "result": self.label, "planner": self.planner}
        return facts_table(facts | dataclasses.asdict(self.forecast))

    def act(
        self, observation: Any, state: AgentState | None = None, mask: Any = None, *, goal: Any = None
    ) -> tuple[Any, AgentState]:
        """The environment's own action for its own observation. Pass `state` back in; None starts an episode.

        `mask` is the environment's `info["action_mask"]`, if it gives one. A policy for a family of goals needs a
        `goal`, which may change at any action. In a goal environment it is by default the observation's.
        """
        spaces = self._context.folder.spaces
        if problem := spaces.not_finite(flat := spaces.flatten(observation)):
            raise UserError(f"Cannot act on {problem}.")
        if goal is None and self._goals and not spaces.goal:
            raise UserError(f"{self.name!r} is a policy for a family of goals, so give `act` one, with goal=.")
        seen = torch.as_tensor(flat, dtype=torch.float32).unsqueeze(0)
        first = torch.full((1,), float(state is None))
        allowed = None if mask is None else torch.as_tensor(spaces.actions.flat_mask(mask)).unsqueeze(0)
        context = _told(self._task, None if goal is None else self._chosen_goals(goal, 1, 0), spaces, [0], seen)
        state = self.agent.step(state or self.agent.initial(1), seen, first, False, allowed, context)
        return spaces.actions.to_environment(state.action[0].numpy()), state

    def evaluate(
        self,
        episodes: int = 10,
        seed: int = 0,
        *,
        goal: Any = None,
        success: RewardLike | None = None,
        measures: Mapping[str, RewardLike] | None = None,
        avoid: RewardLike | None = None,
        env_kwargs: Mapping[str, Any] | str | None = None,
    ) -> Evaluation:
        """Run whole episodes from the task's own start states, and record the result with the adaptation.

        `goal` is one for all episodes, or an array with one for each. By default each draws one, or in a goal
        environment is given one. `success`, `measures` and `avoid` take the arguments that rewards take. The first two
        are read at an episode's last step. `avoid` is by default the one that `adapt` was given, if that made this
        object. `env_kwargs` change the environment, and the result is labelled with them.
        """
        evaluation, rewards = self._evaluate(episodes, seed, False, goal, success, measures, avoid, env_kwargs)
        kept = self._folder.add_trajectories(as_arrays(evaluation.trajectories, rewards))
        evaluation = dataclasses.replace(evaluation, trajectories_file=kept)
        self._folder.add_evaluation(evaluation.as_record() | {"seed": seed, "time": time.time()})
        sync_now(self._context.folder)
        return evaluation

    def random_baseline(self, episodes: int = 10, seed: int = 0, **options: Any) -> Evaluation:
        """What uniformly random actions earn from the same start states. `options` are those of `evaluate`."""
        return self._evaluate(episodes, seed, True, **options)[0]

    def video(self, seed: int = 0, *, goal: Any = None, env_kwargs: Mapping[str, Any] | str | None = None) -> Video:
        """One episode, also saved as a GIF in the adaptation's folder. It needs a renderer, and no reward."""
        environment, other = self._context.evaluation_env(self._reward, env_kwargs)
        goals, start = self._chosen_goals(goal, 1, seed), episode_seed(self._config.seed, seed)
        with compute_context(dataclasses.replace(self._config.compute, precision="float32", compile=False), seed):
            video = film(environment, partial(self.act, goal=None if goals is None else goals[0]), self._config, start)
        name = "-".join(["video", self.planner, *re.findall(r"\w+", other or "")])[:_LONGEST_NAME]
        return video.save(self.path / f"{name}.gif") if os.access(self.path, os.W_OK) else video

    def export(self, path: str | Path | None = None) -> Path:
        """Write the actor as a `torch.export` program, which runs with torch alone. A `.onnx` path gives ONNX."""
        return self._exported(Path(path or self.path / "policy.pt2"), onnx=Path(path or "").suffix.lower() == ".onnx")

    def export_onnx(self, path: str | Path | None = None) -> Path:
        """Write the actor as an ONNX model, which runs without torch. Writing it needs the `onnx` extra."""
        return self._exported(Path(path or self.path / "policy.onnx"), onnx=True)

    def remove(self) -> None:
        """Delete it from the run's folder, with its evaluations. Its run in MLflow stays."""
        remove_policy(self._context.folder, self._folder)

    def export_mlflow(self, path: str | Path | None = None) -> tuple[Path, str]:
        """Write that program as an MLflow model, and log it. Returns its folder, and the URI that loads it."""
        with tempfile.TemporaryDirectory() as scratch:
            folder = save_model(self.export(Path(scratch, "policy.pt2")), Path(path or self.path / "mlflow-model"))
        run, logged = self._context.folder, []

        def log(sync: MlflowSync) -> None:
            sync.send(run)
            run_id = mlflow_location(self.path)["run_id"]
            sync.client.log_artifacts(run_id, str(folder), "model")
            logged.append(f"runs:/{run_id}/model")

        with BackgroundSync(run.path.parent, lambda: run.manifest["env"], log):
            pass
        return folder, logged[0] if logged else folder.as_uri()

    def summary(self, evaluation: Evaluation | None) -> dict[str, Any]:
        """This policy's entry in `--json` output."""
        stored = self._folder.record
        return (
            {"mean": None, "ci95": None, "returns": [], "planner": self.planner, "zero_shot": self.label == "zero-shot"}
            | {
                name: stored[name]
                for name in ("label", "steps", "shots", "tuned", "ending", "forecast", "preview", "avoid")
            }
            | (evaluation.as_record() if evaluation else {})
            | {"path": str(self.path), "mlflow": mlflow_location(self.path)}
        )

    def _as_origin(self, run: RunFolder) -> Origin:
        if self._context.folder.manifest["id"] != run.manifest["id"]:
            raise UserError(
                f"start_from is a policy of {self._context.folder.path}. It reads the states of that run's world "
                f"model, so give one of {run.path}, or of a copy of it."
            )
        return Origin(self._folder.record, self._config, self._task_weights, digest_of(self._model_weights))

    def _exported(self, path: Path, onnx: bool) -> Path:
        check_planner("actor", self._config)
        if self.planner != "actor":
            raise UserError("MPC cannot be exported. To export the actor that it plans around, choose --planner actor.")
        goal_scale = (self._task.goal_mean, self._task.goal_std) if self._goals else None
        program = Program(self.agent.model, self._task.policy.actor, self.action_repeat, goal_scale)
        return (save_onnx if onnx else save_program)(program, path.expanduser())

    def _chosen_goals(self, goal: Any, episodes: int, seed: int) -> np.ndarray | None:
        """[episodes, G]. None for a policy with no goals, and where the environment gives them."""
        if goal is not None and not self._goals:
            raise UserError(f"{self.name!r} takes no goal. For one that does, give `adapt` a family, with goals=.")
        if not self._goals or (goal is None and self._context.folder.spaces.goal):
            return None
        if goal is None:
            return self._goals.draw(np.random.default_rng([self._config.seed, SeedStream.GOALS, 2, seed]), episodes)
        return self._goals.checked(goal, episodes)

    def _evaluate(
        self,
        episodes: int,
        seed: int,
        at_random: bool,
        goal: Any = None,
        success: RewardLike | None = None,
        measures: Mapping[str, RewardLike] | None = None,
        avoid: RewardLike | None = None,
        env_kwargs: Mapping[str, Any] | str | None = None,
    ) -> tuple[Evaluation, list[np.ndarray]]:
        context, config, reward, spaces = self._context, self._config, self._reward, self._context.folder.spaces
        if reward is None:
            raise UserError(
                f"{self.name!r} is your own reward, and a run folder never imports code. "
                "To evaluate it, give the function itself or file.py:function."
            )
        episodes, seed = checked_count("episodes", episodes, least=1), checked_count("seed", seed)
        criteria = Criteria.of(
            reward, success, self._avoid if avoid is None else own_function(avoid, "constraint"), measures
        )
        criteria = criteria if self._goals else criteria.keeping_defaults()
        goals = self._chosen_goals(goal, episodes, seed)
        for each in criteria.functions if goals is None and not spaces.goal else ():
            each.check_has_no_need_of_goals()
        seeds = [episode_seed(config.seed, SeedStream.EVALUATION, seed, number, 0) for number in range(episodes)]
        if reward.is_own and not RewardMatcher(context, reward)(self._folder):
            raise UserError(
                f"The reward {self.name!r} gives other values than when it was adapted to. Adapt to it again."
            )
        environment, other = context.evaluation_env(reward, env_kwargs)
        exact = dataclasses.replace(config.compute, precision="float32", compile=False)  # as `act` computes
        with compute_context(exact, seeds[0]) as device:
            agent, task = self._build(device)
            if at_random:
                agent = Agent(agent.model, RandomPolicy(agent.model))
            told = partial(_told, task, goals, spaces)
            rollouts = roll_out(agent, environment, config, seeds, f"Evaluating {self.name}", context=told)
        found, rewards = judge(rollouts.episodes, goals, criteria, environment)
        evaluation = Evaluation(
            reward=self.name,
            label="random" if at_random else self.label,
            planner="random" if at_random else self.planner,
            ms_per_action=1e3 * rollouts.seconds_per_action,
            steps=self.steps,
            env=other,
            trajectories=rollouts.episodes,
            **found,
        )
        return evaluation, rewards

    def _build(self, device: torch.device) -> tuple[Agent, TaskPolicy]:
        model = frozen_model(self._context.folder, self._config, self._model_weights).to(device)
        shape = TaskShape(**self._folder.record["shape"])
        task = TaskPolicy.stored(model, self._config.adapt, shape, self._task_weights)
        if self.planner == "mpc":
            settings = self._config.mpc if self._config.adapt.updates else self._config.mpc_alone
            return Agent(model, Mpc(model, task.gain, task.policy, settings)), task
        return Agent(model, task.policy), task


def _told(
    task: TaskPolicy, goals: np.ndarray | None, spaces: Spaces, episodes: list[int], seen: Tensor
) -> Tensor | None:
    """The context for these episodes: their chosen goals, or else those in their observations."""
    if not task.shape.goal_size:
        return None
    return task.context(seen[:, spaces.goal] if goals is None else seen.new_tensor(goals[episodes]))
