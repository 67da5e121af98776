"""An adapted policy, as users hold it."""

import dataclasses
import os
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from planners.base import Agent, AgentState
from planners.mpc import Mpc
from planners.random_actions import RandomPolicy
from tasks.errors import UserError, unknown_name
from tasks.rewards.base import Reward
from tasks.rewards.relabel import relabel
from tasks.seeding import SeedStream, episode_seed
from worldmodel.adaptation.forecast import Forecast
from worldmodel.adaptation.identity import RewardMatcher
from worldmodel.adaptation.limits import check_sizes
from worldmodel.adaptation.quick import Origin
from worldmodel.adaptation.task_policy import TaskPolicy
from worldmodel.core.config_types import checked_count
from worldmodel.core.nn.compute import compute_context
from worldmodel.core.world_model import WorldModel
from worldmodel.evaluation.filming import film
from worldmodel.evaluation.returns import Evaluation, bootstrap_interval
from worldmodel.evaluation.rollouts import roll_out
from worldmodel.export.mlflow_model import save_model
from worldmodel.export.torch_export import save_program
from worldmodel.report.tables import facts_table
from worldmodel.report.video import Video
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.checkpoints import digest_of, frozen_model
from worldmodel.runs.config import ACTING_SECTIONS, Config
from worldmodel.runs.context import RunContext
from worldmodel.runs.folder import RunFolder, mlflow_location
from worldmodel.runs.overrides import without_compute
from worldmodel.runs.policy_weights import read_policy
from worldmodel.tracking.background import BackgroundSync, sync_now
from worldmodel.tracking.sync import MlflowSync

PLANNERS = ("actor", "mpc")


def check_planner(planner: str, config: Config) -> None:
    if planner not in PLANNERS:
        raise unknown_name("planner", planner, PLANNERS)
    if planner == "actor" and not config.adapt.updates:
        raise UserError("With adapt.updates at 0 no actor is trained, so only --planner mpc can act.")


class Policy:
    """A policy for one reward. It acts on the CPU, and needs neither the replay nor the environment to do so."""

    def __init__(
        self, context: RunContext, folder: AdaptationFolder, config: Config, planner: str, reward: Reward | None
    ) -> None:
        check_planner(planner, config)
        check_sizes(config)
        self._context, self._folder, self._config, self._reward = context, folder, config, reward
        self.path, self.planner = folder.path, planner
        self.name: str = folder.record["reward"]
        """The reward's name."""
        self.label: str = folder.record["label"]
        """zero-shot, few-shot, offline or supervised."""
        self.steps: int = folder.record["steps"]
        """The steps of exploration that it was adapted from."""
        self.forecast = Forecast(**folder.record["forecast"])
        """How far to trust it."""
        self.action_repeat = config.repeat
        """Hold each action for this many steps of the environment."""
        self._model_weights, self._task_weights = read_policy(context.folder, folder)
        self.agent = self._build(torch.device("cpu"))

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

    def act(self, observation: Any, state: AgentState | None = None, mask: Any = None) -> tuple[Any, AgentState]:
        """The environment's own action for its own observation. Pass `state` back in; None starts an episode.

        `mask` is the environment's `info["action_mask"]`, if it gives one.
        """
        spaces = self._context.folder.spaces
        if problem := spaces.not_finite(flat := spaces.flatten(observation)):
            raise UserError(f"Cannot act on {problem}.")
        seen = torch.as_tensor(flat, dtype=torch.float32).unsqueeze(0)
        first = torch.full((1,), float(state is None))
        allowed = None if mask is None else torch.as_tensor(spaces.actions.flat_mask(mask)).unsqueeze(0)
        state = self.agent.step(state or self.agent.initial(1), seen, first, explore=False, mask=allowed)
        return spaces.actions.to_environment(state.action[0].numpy()), state

    def evaluate(self, episodes: int = 10, seed: int = 0) -> Evaluation:
        """Run whole episodes from the task's own start states, and record the result with the adaptation."""
        evaluation = self._evaluate(episodes, seed, at_random=False)
        entry = dataclasses.asdict(evaluation) | {"seed": seed, "time": time.time()}
        self._folder.add_evaluation(entry)
        sync_now(self._context.folder)
        return evaluation

    def random_baseline(self, episodes: int = 10, seed: int = 0) -> Evaluation:
        """What uniformly random actions earn from the same start states."""
        return self._evaluate(episodes, seed, at_random=True)

    def video(self, seed: int = 0) -> Video:
        """One episode, also saved as a GIF in the adaptation's folder. It needs a renderer, and no reward."""
        environment, other = self._context.evaluation_env(self._reward)
        with compute_context(dataclasses.replace(self._config.compute, precision="float32", compile=False), seed):
            video = film(environment, self.act, self._config, episode_seed(self._config.seed, seed))
        name = "-".join(["video", self.planner, *re.findall(r"\w+", other or "")])
        return video.save(self.path / f"{name}.gif") if os.access(self.path, os.W_OK) else video

    def export(self, path: str | Path | None = None) -> Path:
        """Write the actor as a `torch.export` program, which runs with torch alone."""
        check_planner("actor", self._config)
        if self.planner != "actor":
            raise UserError("MPC cannot be exported. To export the actor that it plans around, choose --planner actor.")
        task = self._task_policy(self.agent.model)
        return save_program(
            self.agent.model, task.policy.actor, self.action_repeat, Path(path or self.path / "policy.pt2")
        )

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
            | {name: stored[name] for name in ("label", "steps", "shots", "tuned", "ending", "forecast")}
            | {"preview": stored.get("preview", False)}
            | (dataclasses.asdict(evaluation) if evaluation else {})
            | {"path": str(self.path), "mlflow": mlflow_location(self.path)}
        )

    def _as_origin(self, run: RunFolder) -> Origin:
        if self._context.folder.manifest["id"] != run.manifest["id"]:
            raise UserError(
                f"start_from is a policy of {self._context.folder.path}. It reads the states of that run's world "
                f"model, so give one of {run.path}, or of a copy of it."
            )
        return Origin(self._folder.record, self._config, self._task_weights, digest_of(self._model_weights))

    def _evaluate(self, episodes: int, seed: int, at_random: bool) -> Evaluation:
        context, config, reward = self._context, self._config, self._reward
        if reward is None:
            raise UserError(
                f"{self.name!r} is your own reward, and a run folder never imports code. "
                "To evaluate it, give the function itself or file.py:function."
            )
        episodes, seed = checked_count("episodes", episodes, least=1), checked_count("seed", seed)
        seeds = [episode_seed(config.seed, SeedStream.EVALUATION, seed, number, 0) for number in range(episodes)]
        if reward.is_own and not RewardMatcher(context, reward)(self._folder):
            raise UserError(
                f"The reward {self.name!r} gives other values than when it was adapted to. Adapt to it again."
            )
        environment, other = context.evaluation_env(reward)
        exact = dataclasses.replace(config.compute, precision="float32", compile=False)  # as `act` computes
        with compute_context(exact, seeds[0]) as device:
            agent = self._build(device)
            if at_random:
                agent = Agent(agent.model, RandomPolicy(agent.model))
            rollouts = roll_out(agent, environment, config, seeds, f"Evaluating {self.name}")
        returns = [float(rewards.sum()) for rewards in relabel(rollouts.episodes, [reward], environment)]
        return Evaluation(
            reward=self.name,
            label="random" if at_random else self.label,
            planner="random" if at_random else self.planner,
            mean=statistics.mean(returns),
            ci95=bootstrap_interval(returns),
            returns=returns,
            ms_per_action=1e3 * rollouts.seconds_per_action,
            lengths=[episode.steps for episode in rollouts.episodes],
            terminated=statistics.fmean(episode.terminated for episode in rollouts.episodes),
            steps=self.steps,
            env=other,
        )

    def _build(self, device: torch.device) -> Agent:
        model = frozen_model(self._context.folder, self._config, self._model_weights).to(device)
        task = self._task_policy(model)
        if self.planner == "mpc":
            settings = self._config.mpc if self._config.adapt.updates else self._config.mpc_alone
            return Agent(model, Mpc(model, task.reward, task.policy, settings))
        return Agent(model, task.policy)

    def _task_policy(self, model: WorldModel) -> TaskPolicy:
        return TaskPolicy.stored(model, self._config.adapt, self._task_weights)
