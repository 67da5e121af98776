"""From an explored run and some rewards to one stored policy for each."""

import copy
import dataclasses
import hashlib
import json
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasks.episodes import Episode
from tasks.rewards.base import Reward
from tasks.rewards.relabel import Labeller
from tasks.seeding import SeedStream, episode_seed
from worldmodel.adaptation import few_shot, forecast
from worldmodel.adaptation.cache import encoded_replay
from worldmodel.adaptation.dataset import LatentDataset
from worldmodel.adaptation.identity import fingerprint
from worldmodel.adaptation.labels import label_episodes
from worldmodel.adaptation.observability import check_observable
from worldmodel.adaptation.quick import Origin
from worldmodel.adaptation.task_module import TaskModule
from worldmodel.adaptation.task_policy import TaskPolicy
from worldmodel.adaptation.trust import Trust, trust_in
from worldmodel.core.nn.compute import compute_context
from worldmodel.core.world_model import WorldModel
from worldmodel.progress import say
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.checkpoints import prefixed, write_tensors
from worldmodel.runs.config import DATASET, Config
from worldmodel.runs.context import RunContext
from worldmodel.runs.episode_store import BULK, EpisodeStore
from worldmodel.runs.folder import only_writer, write_rows
from worldmodel.runs.overrides import without_compute
from worldmodel.runs.policy_weights import share_model
from worldmodel.training.offline import load_model
from worldmodel.training.signals import Interrupted, deferred_signals
from worldmodel.training.trainer import Hooks

ENDINGS = ("failure", "goal")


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

    def __init__(self, context: RunContext, rewards: Sequence[Reward], request: AdaptRequest) -> None:
        self._context, self._rewards, self._request, self._config = context, rewards, request, request.config
        # A model that has yet to be fitted takes minutes, so a faulty reward is found first.
        saved = load_model(context, request.at) if context.config.has_world_model else None
        self._steps, self._store = saved[0] if saved else context.steps(request.at), context.folder.episodes()
        share = min((request.config.adapt.sample or self._steps) / self._steps, 1)
        self._labels = label_episodes(context, self._store, rewards, request.config, self._steps, share)
        self._fingerprints = [
            fingerprint(
                context, reward, {number: each[:, member] for number, each in self._labels.items()}, self._steps
            )
            for member, reward in enumerate(rewards)
        ]
        self._model = (saved or load_model(context, self._steps, request.config))[1]
        self._work = context.folder.adaptations / f"unfinished-{self._digest()}"

    def run(self) -> list[AdaptationFolder]:
        config, request = self._config, self._request
        with ExitStack() as stack:
            stack.enter_context(
                only_writer(self._work, f"Another process is making this very adaptation, in {self._work}.")
            )
            dataset = self._dataset()
            if request.origin and request.afresh and request.origin.is_unlike(self._model, dataset):
                say("start_from had a very different reward, so this is a preview. Leave it out for a full policy.")
                self._config = config = request.afresh.override({"adapt.sample": config.adapt.sample})
                self._request = request = request._replace(config=config, origin=None, preview=True)
            product_size = config.adapt.actor.product_size(len(self._rewards))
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

    def _dataset(self) -> LatentDataset:
        # On threads of its own choice, so that the states are the same for any number of rewards.
        with compute_context(self._config.compute, self._config.seed) as device:
            encoded, numbers = encoded_replay(self._context.folder, self._store, self._model.to(device), self._steps)
        chosen = torch.tensor([number in self._labels for number in numbers])
        return encoded.labelled(list(self._labels.values()), device, chosen)

    def _digest(self) -> str:
        """The same for the same request, so that it finds what it left unfinished."""
        request, rewards = self._request, [(reward.name, reward.task) for reward in self._rewards]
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
        check_observable(self._rewards[member].name, self._explored(), self._labels_of(member))

    def _finish(self, member: int, module: TaskModule, dataset: LatentDataset, trust: Trust) -> AdaptationFolder:
        """Take one reward's policy out of the batch, give it its shots if any, forecast it and store it."""
        config, request, reward = self._config, self._request, self._rewards[member]
        folder = AdaptationFolder(self._work / str(member))
        model, weights = self._model, module.task.member_state(member)
        dataset, tuned = dataset._replace(rewards=dataset.rewards[member : member + 1]), None
        if request.shots:
            better = self._take_shots(member, weights, folder)
            (model, weights, dataset), tuned = better or (model, weights, dataset), bool(better)
            trust = trust_in(model, dataset) if tuned else trust
        task = self._task_policy(model, weights)
        starts, actions = self._starts(reward, model, dataset), self._episode_actions
        outlook = forecast.forecast(model, task, dataset, starts, actions, module.notes["errors"][member], trust)
        if outlook.warning:
            say(f"{reward.name}: {outlook.warning}")
        record: dict[str, Any] = {
            "id": uuid.uuid4().hex,
            "time": time.time(),
            "reward": reward.name,
            "reads": reward.reads,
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
        write_tensors(
            folder.weights, prefixed("model", model.state_dict() if tuned else {}) | prefixed("task", weights)
        )
        rows = [{name: each if name == "steps" else each[member] for name, each in row.items()} for row in module.rows]
        write_rows(folder.metrics, rows)
        folder.write(record)
        return folder

    def _task_policy(self, model: WorldModel, weights: dict[str, Tensor]) -> TaskPolicy:
        task = TaskPolicy(model, self._config.adapt)
        task.load_state_dict(weights)
        return task

    def _label(self) -> str:
        if self._config.task_weight:
            return "supervised"
        if self._request.origin and self._request.origin.record["label"] == "few-shot":
            return "few-shot"
        # Nothing is known of how a dataset was gathered, so what follows from one is not called zero-shot.
        return "few-shot" if self._request.shots else "offline" if self._config.explorer == DATASET else "zero-shot"

    def _take_shots(
        self, member: int, weights: dict[str, Tensor], folder: AdaptationFolder
    ) -> tuple[WorldModel, dict[str, Tensor], LatentDataset] | None:
        """The fine-tuned model, policy and dataset, if the episodes show that they are better."""
        context, reward, model = self._context, self._rewards[member], copy.deepcopy(self._model)
        labels, store = [each[:, None] for each in self._labels_of(member)], EpisodeStore(folder.shots, model.spaces)
        with closing(Labeller([reward], context.simulated([reward]))) as label:
            task = few_shot.Task(
                context.environment(reward), label, self._request.may_end(reward), self._explored, labels
            )
            checkpoint, policy = self._work / f"shots-{member}.safetensors", self._task_policy(model, weights)
            module = few_shot.FewShotModule(
                checkpoint, model, policy, task, self._request.shots, store, self._config, context.folder
            )
            module.run(self._interruption)
            if module.gained():
                model.to(self._model.device)  # Lightning leaves it on the CPU
                return model, policy.state_dict(), few_shot.with_shots(model, task, list(store.read()))
        reason = "its episodes showed no gain from fine-tuning" if len(store) > 1 else "one episode can show no gain"
        say(f"{reward.name}: {reason}, so the zero-shot policy is kept.")
        return None

    @cached_property
    def _episode_actions(self) -> int:
        """How many actions an evaluated episode has, unless it terminates."""
        config, steps = self._config, self._context.folder.manifest["episode_steps"]
        if not steps:  # the environment states no time limit, but may have shown one
            episodes = self._store.read(self._steps, without=BULK)
            if shown := [len(each) for each in episodes if each.truncated or config.explorer == DATASET]:
                return max(shown)
        limit = config.collect.episode_limit
        return -(-min(steps or limit, limit) // config.repeat)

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
