"""Acting in the environments beside the learner, and storing what happens."""

import math
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from planners.base import Agent
from planners.objectives.base import Transitions
from tasks import episode_files
from tasks.envs.vector import VectorEnv
from tasks.episodes import Episode
from tasks.errors import RunError, UserError
from tasks.rewards.relabel import Labeller
from tasks.seeding import SeedStream, episode_seed
from tasks.spaces.actions import stack_masks
from worldmodel.core.nn.checked import CheckedStep
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.core.nn.extra_state import bytes_as_tensor
from worldmodel.core.replay_buffer import ReplayBuffer
from worldmodel.exploration.episode_log import EpisodeLog
from worldmodel.runs.config import Config
from worldmodel.runs.episode_store import BULK
from worldmodel.runs.folder import RunFolder


class Collector:
    """Works in rounds of one action for each environment: `start_round`, other work, `finish_round`.

    The learner runs in between, so what it samples is always exactly one round old, however fast the workers are.
    With `toward`, the replay holds that reward for the episodes that have ended, and NaN for those under way.
    """

    def __init__(
        self,
        environments: VectorEnv,
        agent: Agent,
        replay: ReplayBuffer,
        config: Config,
        dist: DistributedContext,
        toward: Labeller | None = None,
    ) -> None:
        self._environments, self._agent, self._replay = environments, agent, replay
        self._config, self._dist, self._toward = config, dist, toward
        size, device = environments.size, agent.model.device
        self._env_indices = range(dist.rank * size, (dist.rank + 1) * size)
        self._state = agent.initial(size)
        self._observation = torch.zeros(size, agent.model.spaces.observation_size, device=device)
        self._first = torch.ones(size, device=device)
        self._mask: Tensor | None = None
        """The action masks [N, A]. It is None until an environment has given one."""
        self._choose = CheckedStep(self._act, device)

    def open(self, folder: RunFolder, saved: dict[str, Tensor], exact: bool) -> EpisodeLog:
        """Fill the replay from the folder's episodes, and resume those that `state` saved at the last checkpoint."""
        spaces = folder.spaces
        files = [saved[name] for index in range(len(self._env_indices)) if (name := f"episode/{index}") in saved]
        own = [episode_files.read(file.numpy().tobytes(), spaces)[0] for file in files]
        self.episode_log = EpisodeLog(folder, self._dist, exact, list(chain(*self._dist.gather(own))))
        own = own if exact else []

        def episodes(*without: str) -> chain[Episode]:
            stored = self.episode_log.store.read(without=without)
            return chain((each for each in stored if each.env_index in self._env_indices), own)

        outlines = [(each.env_index, each.began, len(each)) for each in episodes(*BULK)]
        if self._toward:
            self._replay.rebuild(
                outlines, (self._steered(each, any(each is one for one in own)) for each in episodes())
            )
        else:
            self._replay.rebuild(outlines, episodes("snapshots"))
        if own:
            self._environments.call("resume", {i: (each, saved[f"snapshot/{i}"].numpy()) for i, each in enumerate(own)})
            for name, tensor in self._carried().items():
                tensor.copy_(saved[name])
            self._see_masks(self._environments.call("action_mask"))
        else:
            self._begin(list(range(len(self._env_indices))))
        return self.episode_log

    def start_round(self) -> None:
        config, steps = self._config, self.episode_log.steps
        self._choose()
        if steps < config.collect.prefill:
            self._state.action.copy_(self._agent.model.actions.uniform(len(self._env_indices), self._mask))
        self._chosen = self._state.action.cpu().numpy().copy()
        if not (np.isfinite(self._chosen).all() and self._state.latent.isfinite().all()):
            raise RunError(f"Training diverged: the agent's state was not finite at step {steps:,}.")
        # The last round leaves some environments out, to end on the budget.
        each = config.repeat * self._dist.world_size
        count = min(len(self._env_indices), math.ceil((config.steps - steps) / each))
        self._environments.step_async(dict(enumerate(self._chosen[:count])), clock=steps + count * each)

    def finish_round(self) -> None:
        outcomes, episode_log = self._environments.step_wait(), self.episode_log
        observation, reward, terminal, steps, _, episodes, masks = zip(*outcomes.values(), strict=True)
        if self._config.task_weight and not np.isfinite(reward).all():
            raise UserError(
                f"The environment's reward was not finite at step {episode_log.steps:,}, and task_weight uses it."
            )
        count, observations = len(outcomes), np.stack(observation)
        env_indices = list(self._env_indices[:count])
        self._replay.add(
            env_indices,
            observations,
            self._chosen[:count],
            np.full(count, np.nan) if self._toward else np.array(reward),
            np.array(terminal),
        )
        before, action = self._observation[:count].clone(), self._state.action[:count].clone()
        fresh = Transitions(before, action, self._tensor(observations))
        with torch.no_grad():
            self._agent.planner.watch(fresh, self._first[:count].clone(), self._state.latent[:count])
        self._observation[:count] = fresh.next_state
        self._first.zero_()
        self._see_masks(dict(enumerate(masks)))

        ended = {index: episode for index, episode in enumerate(episodes) if episode}
        for index, episode in ended.items() if self._toward else ():
            self._replay.relabel(self._env_indices[index], self._steered(episode, False).rewards)
        episode_log.rounds += 1
        for taken, actions, finished in self._dist.gather((sum(steps), count, list(ended.values()))):
            episode_log.steps += taken
            episode_log.actions += actions
            for episode in finished:
                episode_log.keep(episode)
        if ended:
            self._begin(list(ended))

    def state(self) -> dict[str, Tensor]:
        """The episodes under way, with all that is needed to go on with them."""
        state = {name: tensor.cpu() for name, tensor in self._carried().items()}
        for index, episode in self._environments.call("so_far").items():
            state[f"episode/{index}"] = bytes_as_tensor(episode_files.to_bytes([episode]))
        for index, snapshot in self._environments.call("snapshot").items():
            state[f"snapshot/{index}"] = torch.from_numpy(snapshot)
        return state

    def cut(self) -> None:
        """Store the episodes under way as they are. No round may follow."""
        for episode in chain(*self._dist.gather(list(self._environments.call("so_far").values()))):
            if len(episode):
                self.episode_log.keep(episode)
        self.episode_log.returns.clear()

    def _steered(self, episode: Episode, under_way: bool) -> Episode:
        assert self._toward
        episode = replace(episode, spaces=self._agent.model.spaces)
        rewards = np.full(episode.steps, np.nan) if under_way else self._toward.by_step(episode)[:, 0]
        return replace(episode, step_rewards=rewards)

    def _carried(self) -> dict[str, Tensor]:
        return self._state._asdict() | {"observation": self._observation, "first": self._first}

    def _act(self) -> None:
        state = self._agent.step(self._state, self._observation, self._first, explore=True, mask=self._mask)
        for kept, new in zip(self._state, state, strict=True):
            kept.copy_(new)

    def _begin(self, indices: list[int]) -> None:
        began, env_indices = self.episode_log.rounds, [self._env_indices[index] for index in indices]
        seeds = [episode_seed(self._config.seed, SeedStream.EXPLORATION, each, began) for each in env_indices]
        calls = {index: (seed, self._env_indices[index], began) for index, seed in zip(indices, seeds, strict=True)}
        observations = list(self._environments.call("reset", calls).values())
        self._replay.start(dict(zip(env_indices, observations, strict=True)))
        self._observation[indices] = self._tensor(np.stack(observations))
        self._first[indices] = 1
        if self._agent.model.spaces.actions.discrete_parts:
            self._see_masks(self._environments.call("action_mask", dict.fromkeys(indices, ())))

    def _see_masks(self, masks: dict[int, np.ndarray | None]) -> None:
        stacked = stack_masks(list(masks.values()))
        if self._mask is None and stacked is not None:
            self._mask = torch.ones_like(self._state.action, dtype=torch.bool)
            self._choose = CheckedStep(self._act, self._mask.device)  # a graph captured earlier would not read it
        if self._mask is not None:
            self._mask[list(masks)] = True if stacked is None else torch.as_tensor(stacked, device=self._mask.device)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self._first.device)
