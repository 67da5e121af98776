"""From an explored run and some rewards to one stored policy for each."""

import copy
import dataclasses
import hashlib
import json
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasks.episodes import Episode
from tasks.rewards.base import Reward
from tasks.rewards.relabel import Labeller
from tasks.seeding import SeedStream, episode_seed
from worldmodel.adaptation import few_shot, forecast
from worldmodel.adaptation.cache import labelled_replay
from worldmodel.adaptation.dataset import LatentDataset
from worldmodel.adaptation.goal_labels import GoalLabeller
from worldmodel.adaptation.identity import fingerprint
from worldmodel.adaptation.labels import label_episodes
from worldmodel.adaptation.observability import check_observable
from worldmodel.adaptation.quick import Origin
from worldmodel.adaptation.task import Task
from worldmodel.adaptation.task_module import TaskModule
from worldmodel.adaptation.task_policy import TaskPolicy, TaskShape
from worldmodel.adaptation.trust import Trust, trust_in
from worldmodel.core.nn.compute import compute_context
from worldmodel.core.world_model import WorldModel
from worldmodel.progress import say
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.checkpoints import prefixed, write_tensors
from worldmodel.runs.config import Config
from worldmodel.runs.context import RunContext
from worldmodel.runs.episode_store import EpisodeStore
from worldmodel.runs.folder import only_writer, write_rows
from worldmodel.runs.overrides import without_compute
from worldmodel.runs.policy_weights import share_model
from worldmodel.training.offline import load_model
from worldmodel.training.signals import Interrupted, deferred_signals
from worldmodel.training.trainer import Hooks

ENDINGS = ("failure", "goal")
_LEAST_WIDTH = 4
"""Fewer rewards get the threads of so many: the products that span whole rollouts repay a second one."""


class AdaptRequest(NamedTuple):
    config: Config
    planner: str
    shots: int
    at: int | None
    ending: str | None
    hooks: Hooks
    preview: bool = False
    origin: Origin | None = None
    afresh: Config | None = None
    """The settings of the preview that is made where `origin` turns out to be no help."""

    def may_end(self, reward: Reward) -> bool:
        """Whether terminating is worth nothing more, as it is to the environment's own reward, and not the worst."""
        return self.ending == "goal" if self.ending else not reward.is_own


class Adaptation:
    """One call's work. Relabelling, encoding and training are shared between its rewards."""

    def __init__(self, context: RunContext, task: Task, request: AdaptRequest) -> None:
        self._context, self._task, self._request, self._config = context, task, request, request.config
        self._rewards, config = task.rewards, request.config
        # A model that has yet to be fitted takes minutes, so a faulty reward is found first.
        saved = load_model(context, request.at) if context.config.has_world_model else None
        self._steps, self._store = saved[0] if saved else context.steps(request.at), context.folder.episodes()
        available = self._steps + context.folder.inherited.steps
        share = min((config.adapt.sample or available) / available, 1)
        self._labeller = task.goals and GoalLabeller(context, task.functions, task.goals, config, self._steps, share)
        self._goals = self._labeller.goals if self._labeller else None
        self._labels = (
            self._labeller.labels
            if self._labeller
            else label_episodes(context, self._store, task.functions, config, self._steps, share)
        )
        self._fingerprints = [
            fingerprint(
                context, reward, dict(zip(self._labels, self._labels_of(member), strict=True)), self._steps, self._goals
            )
            for member, reward in enumerate(self._rewards)
        ]
        self._model = (saved or load_model(context, self._steps, request.config))[1]
        self._work = context.folder.adaptations / f"unfinished-{self._digest()}"

    def run(self) -> list[AdaptationFolder]:
        config, request = self._config, self._request
        with ExitStack() as stack:
            stack.enter_context(
                only_writer(self._work, f"Another process is making this very adaptation, in {self._work}.")
            )
            stack.callback(self._remove_if_empty)
            dataset = self._dataset()
            if request.origin:
                request.origin.check_task(TaskShape.of(dataset))
            if request.origin and request.afresh and request.origin.is_unlike(self._model, dataset):
                say("start_from had a very different reward, so this is a preview. Leave it out for a full policy.")
                self._config = config = request.afresh.override({"adapt.sample": config.adapt.sample})
                self._request = request = request._replace(config=config, origin=None, preview=True)
            product_size = config.adapt.actor.product_size(max(len(self._rewards), _LEAST_WIDTH))
            stack.enter_context(compute_context(config.compute, config.seed, product_size))
            self._interruption = stack.enter_context(deferred_signals())
            trust = trust_in(self._model, dataset)
            if config.adapt.values == "auto":
                self._config = config = config.override({"adapt.values": trust.values})
            may_end = [request.may_end(reward) for reward in self._rewards]
            module = TaskModule(
                self._work / "task.safetensors", self._model, dataset, config.adapt, may_end, self._look_into
            )
            if request.origin:
                request.origin.load_into(module.task)
            module.run(self._interruption, request.hooks)
            finished = [self._finish(member, module, dataset, trust) for member in range(len(self._rewards))]
            published = [folder.publish(self._context.folder) for folder in finished]
            shutil.rmtree(self._work)
        if self._interruption.number:
            say("Stopped, with the policies stored. `worldmodel evaluate` measures them.")
            raise Interrupted(self._interruption.number)
        return published

    def _remove_if_empty(self) -> None:
        """After a refusal there is only the lock, and nothing to go on from."""
        if [each.suffix for each in self._work.glob("*")] == [".lock"]:
            shutil.rmtree(self._work)

    def _dataset(self) -> LatentDataset:
        # On threads of its own choice, so that the states are the same for any number of rewards.
        with compute_context(self._config.compute, self._config.seed) as device:
            model, avoids = self._model.to(device), bool(self._task.avoid)
            dataset = labelled_replay(self._context.folder, self._store, model, self._steps, self._labels, avoids)
            return self._labeller.completed(dataset, model) if self._labeller else dataset

    def _digest(self) -> str:
        """The same for the same request, so that it finds what it left unfinished."""
        request, rewards = self._request, [(each.name, each.task, each.role) for each in self._task.functions]
        facts = [without_compute(self._config.flat()), rewards, self._steps, request.shots, request.ending]
        digest = hashlib.sha256(json.dumps([*facts, request.origin and request.origin.record["id"]]).encode())
        for labels in self._labels.values():
            digest.update(labels.tobytes())
        return digest.hexdigest()[:16]

    def _explored(self) -> Iterator[Episode]:
        return (episode for _, episode in self._store.numbered(self._labels, self._steps, ["snapshots"]))

    def _labels_of(self, member: int) -> list[np.ndarray]:
        return [each[:, member] for each in self._labels.values()]

    def _look_into(self, member: int) -> None:
        if not self._goals:  # observations alone could not predict a reward of goals
            check_observable(self._rewards[member].name, self._explored(), self._labels_of(member))

    def _finish(self, member: int, module: TaskModule, dataset: LatentDataset, trust: Trust) -> AdaptationFolder:
        """Take one reward's policy out of the batch, give it its shots if any, forecast it and store it."""
        config, request, reward = self._config, self._request, self._rewards[member]
        folder = AdaptationFolder(self._work / str(member))
        model, weights, shape = self._model, module.task.member_state(member), module.task.shape
        dataset, tuned = dataset._replace(rewards=dataset.rewards[member : member + 1]), None
        if request.shots:
            better = self._take_shots(member, shape, weights, folder)
            (model, weights, dataset), tuned = better or (model, weights, dataset), bool(better)
            trust = trust_in(model, dataset) if tuned else trust
        task = TaskPolicy.stored(model, config.adapt, shape, weights)
        starts, actions = self._starts(reward, model, dataset), self._context.episode_actions
        outlook = forecast.forecast(model, task, dataset, starts, actions, module.notes["errors"][member], trust)
        if outlook.warning:
            say(f"{reward.name}: {outlook.warning}")
        record: dict[str, Any] = {
            "id": uuid.uuid4().hex,
            "time": time.time(),
            "reward": reward.name,
            "function": reward.own_name,
            "reads": reward.reads,
            "shape": shape._asdict(),
            "goals": self._goals and ("box" if self._goals.is_box else "set"),
            "avoid": self._task.avoid and {"name": self._task.avoid.name, "source": self._task.avoid.source},
            "source": reward.source,
            "fingerprint": self._fingerprints[member],
            "ending": "goal" if request.may_end(reward) else "failure",
            "label": self._label(),
            "steps": self._steps,
            "shots": request.shots,
            "tuned": tuned,
            "preview": request.preview,
            "start_from": request.origin and request.origin.record["id"],
            "model": None if tuned else share_model(self._context.folder, model.state_dict()),
            "planner": request.planner,
            "settings": config.for_adaptation() | {"seed": config.seed},
            "forecast": dataclasses.asdict(outlook),
            "evaluations": [],
        }
        own = prefixed("task", weights) | ({"goals": torch.from_numpy(self._goals.values)} if self._goals else {})
        write_tensors(folder.weights, prefixed("model", model.state_dict() if tuned else {}) | own)
        rows = [{name: each if name == "steps" else each[member] for name, each in row.items()} for row in module.rows]
        write_rows(folder.metrics, rows)
        folder.write(record)
        return folder

    def _label(self) -> str:
        explored, origin = self._context.label, self._request.origin
        took_shots = self._request.shots or (origin and origin.record["label"] == "few-shot")
        return "few-shot" if took_shots and explored in ("zero-shot", "offline") else explored

    def _take_shots(
        self, member: int, shape: TaskShape, weights: dict[str, Tensor], folder: AdaptationFolder
    ) -> tuple[WorldModel, dict[str, Tensor], LatentDataset] | None:
        """The fine-tuned model, policy and dataset, if the episodes show that they are better."""
        context, reward, model = self._context, self._rewards[member], copy.deepcopy(self._model)
        labels, store = [each[:, None] for each in self._labels_of(member)], EpisodeStore(folder.shots, model.spaces)
        with closing(Labeller([reward], context.simulated([reward]))) as label:
            task = few_shot.Task(
                context.environment(reward), label, self._request.may_end(reward), self._explored, labels
            )
            checkpoint = self._work / f"shots-{member}.safetensors"
            policy = TaskPolicy.stored(model, self._config.adapt, shape, weights)
            module = few_shot.FewShotModule(
                checkpoint, model, policy, task, self._request.shots, store, self._config, context.folder
            )
            module.run(self._interruption)
            if module.gained():
                model.to(self._model.device)  # Lightning leaves it on the CPU
                return model, policy.member_state(0), few_shot.with_shots(model, task, list(store.read()))
        reason = "its episodes showed no gain from fine-tuning" if len(store) > 1 else "one episode can show no gain"
        say(f"{reward.name}: {reason}, so the zero-shot policy is kept.")
        return None

    def _starts(self, reward: Reward, model: WorldModel, dataset: LatentDataset) -> Tensor:
        """The explored episodes' first states, unless the task has its own: then it is reset, and never stepped."""
        if reward.task is None:
            return dataset.starts[torch.randint(len(dataset.starts), (forecast.ROLLOUTS,))]
        with closing(self._context.environment(reward).make()) as env:
            seeds = [
                episode_seed(self._config.seed, SeedStream.FORECAST, number) for number in range(forecast.ROLLOUTS)
            ]
            observations = np.stack([self._context.folder.spaces.flatten(env.reset(seed=seed)[0]) for seed in seeds])
        return model.start(torch.as_tensor(observations, dtype=torch.float32, device=model.device))
