"""Acting in the environments beside the learner, and storing what happens."""

import math
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from planners.agent import Agent
from planners.objectives.base import Transitions
from tasks import episode_files
from tasks.batch import EnvironmentBatch, episode_seed
from tasks.episodes import Episode
from tasks.errors import RunError, UserError
from worldmodel.experiment.ledger import Ledger
from worldmodel.nn.capture import Captured
from worldmodel.nn.memory import bytes_as_tensor
from worldmodel.nn.team import Team
from worldmodel.replay.buffer import Replay
from worldmodel.replay.store import BULK
from worldmodel.runs.config import Config
from worldmodel.runs.folder import RunFolder

_SEED_STREAM = 0


class Collector:
    """Works in rounds of one action for each environment: `start_round`, other work, `finish_round`.

    The learner runs in between, so what it samples is always exactly one round old, however fast the workers are.
    """

    def __init__(
        self, environments: EnvironmentBatch, agent: Agent, replay: Replay, config: Config, team: Team
    ) -> None:
        self._environments, self._agent, self._replay, self._config, self._team = (
            environments,
            agent,
            replay,
            config,
            team,
        )
        size, device = environments.size, agent.model.device
        self._streams = range(team.rank * size, (team.rank + 1) * size)
        self._state = agent.initial(size)
        self._observation = torch.zeros(size, agent.model.spaces.observation_size, device=device)
        self._first = torch.ones(size, device=device)
        self._choose = Captured(self._act, device)

    def open(self, folder: RunFolder, saved: dict[str, Tensor], exact: bool) -> Ledger:
        """Take up the folder's episodes, and what `state` gave at its last checkpoint."""
        spaces = folder.spaces
        files = [saved[name] for index in range(len(self._streams)) if (name := f"episode/{index}") in saved]
        own = [episode_files.read(file.numpy().tobytes(), spaces)[0] for file in files]
        self.ledger = Ledger(folder, self._team, exact, list(chain(*self._team.gather(own))))
        own = own if exact else []

        def episodes(*without: str) -> chain[Episode]:
            return chain(
                (each for each in self.ledger.store.read(without=without) if each.stream in self._streams), own
            )

        self._replay.rebuild([(each.stream, each.began, len(each)) for each in episodes(*BULK)], episodes("snapshots"))
        if own:
            self._environments.call("resume", {i: (each, saved[f"snapshot/{i}"].numpy()) for i, each in enumerate(own)})
            for name, tensor in self._carried().items():
                tensor.copy_(saved[name])
        else:
            self._begin(list(range(len(self._streams))))
        return self.ledger

    def start_round(self) -> None:
        config, steps = self._config, self.ledger.steps
        self._choose()
        if steps < config.collect.prefill:
            self._state.action.copy_(self._agent.model.actions.uniform(len(self._streams)))
        self._chosen = self._state.action.cpu().numpy().copy()
        if not (np.isfinite(self._chosen).all() and self._state.latent.isfinite().all()):
            raise RunError(f"Training diverged: the agent's state was not finite at step {steps:,}.")
        # The last round leaves some environments out, to end on the budget.
        each = (config.action_repeat or 1) * self._team.size
        count = min(len(self._streams), math.ceil((config.steps - steps) / each))
        self._environments.start_step(dict(enumerate(self._chosen[:count])), clock=steps + count * each)

    def finish_round(self) -> None:
        outcomes, ledger = self._environments.finish_step(), self.ledger
        observation, reward, terminal, steps, _, episodes = zip(*outcomes.values(), strict=True)
        if self._config.task_weight and not np.isfinite(reward).all():
            raise UserError(
                f"The environment's reward was not finite at step {ledger.steps:,}, and task_weight uses it."
            )
        count, observations = len(outcomes), np.stack(observation)
        self._replay.add(
            list(self._streams[:count]), observations, self._chosen[:count], np.array(reward), np.array(terminal)
        )
        fresh = Transitions(
            self._observation[:count].clone(), self._state.action[:count].clone(), self._tensor(observations)
        )
        with torch.no_grad():
            self._agent.planner.watch(fresh, self._first[:count].clone())
        self._observation[:count] = fresh.next_state
        self._first.zero_()

        ended = {index: episode for index, episode in enumerate(episodes) if episode}
        ledger.rounds += 1
        for taken, actions, finished in self._team.gather((sum(steps), count, list(ended.values()))):
            ledger.steps += taken
            ledger.actions += actions
            for episode in finished:
                ledger.keep(episode)
        if ended:
            self._begin(list(ended))

    def state(self) -> dict[str, Tensor]:
        """The episodes under way, with all that is needed to go on with them."""
        state = {name: tensor.cpu() for name, tensor in self._carried().items()}
        for index, episode in self._environments.call("so_far").items():
            state[f"episode/{index}"] = bytes_as_tensor(episode_files.to_bytes([episode]))
        return state | {
            f"snapshot/{i}": torch.from_numpy(each) for i, each in self._environments.call("snapshot").items()
        }

    def cut(self) -> None:
        """Store the episodes under way as they are. No round may follow."""
        for episode in chain(*self._team.gather(list(self._environments.call("so_far").values()))):
            if len(episode):
                self.ledger.keep(episode)
        self.ledger.returns.clear()

    def _carried(self) -> dict[str, Tensor]:
        return self._state._asdict() | {"observation": self._observation, "first": self._first}

    def _act(self) -> None:
        state = self._agent.step(self._state, self._observation, self._first, explore=True)
        for kept, new in zip(self._state, state, strict=True):
            kept.copy_(new)

    def _begin(self, indices: list[int]) -> None:
        began, streams = self.ledger.rounds, [self._streams[index] for index in indices]
        calls = [(episode_seed(self._config.seed, _SEED_STREAM, stream, began), stream, began) for stream in streams]
        observations = list(self._environments.call("reset", dict(zip(indices, calls, strict=True))).values())
        self._replay.start(dict(zip(streams, observations, strict=True)))
        self._observation[indices] = self._tensor(np.stack(observations))
        self._first[indices] = 1

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self._first.device)
