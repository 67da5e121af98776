"""Compute any reward on stored episodes, exactly as it would have been live."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice

import numpy as np

from tasks import workers
from tasks.envs import dmc
from tasks.envs.registry import EnvFactory
from tasks.envs.wrappers import Env
from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.physics.simulator import Simulator, simulator_of
from tasks.rewards.base import Reward


def relabel(
    episodes: Iterable[Episode], rewards: Sequence[Reward], environment: EnvFactory | None, processes: int = 0
) -> Iterator[np.ndarray]:
    """Each episode's rewards as [T, rewards], in order, summed over the steps of each action.

    Only rewards that read the simulator need the explored `environment`, and it is never stepped.
    """
    with ExitStack() as stack:
        pool = workers.start([partial(Labeller, rewards, environment)] * max(processes, 1), processes > 0)
        for worker in pool:
            stack.callback(worker.close)
        remaining = iter(episodes)
        while share := list(islice(remaining, len(pool))):
            for worker, episode in zip(pool, share, strict=False):
                worker.send(episode)
            yield from [worker.receive() for worker in pool[: len(share)]]


class Labeller:
    def __init__(self, rewards: Sequence[Reward], environment: EnvFactory | None) -> None:
        self._rewards = rewards
        self._passes: list[_PhysicsPass] = []
        for column, reward in enumerate(rewards):
            if reward.reads_simulator:
                assert environment is not None
                self._add_physics_reward(column, reward, environment)

    def __call__(self, episode: Episode) -> np.ndarray:
        values = np.zeros((episode.steps, len(self._rewards)))
        for column, reward in enumerate(self._rewards):
            if reward.reads == "record":
                values[:, column] = [reward.checked(value) for value in episode.step_rewards]
            elif reward.reads == "transition":
                values[:, column] = list(_of_transitions(reward, episode))
        for physics_pass in self._passes:
            physics_pass.fill(values, episode)
        return episode.sum_by_action(values)

    def close(self) -> None:
        for physics_pass in self._passes:
            physics_pass.env.close()

    def _add_physics_reward(self, column: int, reward: Reward, environment: EnvFactory) -> None:
        function, constants = reward.function, []
        if function is None:
            domain, explored = dmc.parse(environment.name)
            with closing(dmc.SuiteEnv(domain, reward.task or explored)) as own:
                own.reset(seed=0)  # dog's tasks measure the body when they reset
                function, constants = own.task.get_reward, _task_constants(own, explored) if reward.task else []
        shared = next((each for each in self._passes if not each.constants and not constants), None)
        if shared is None:
            env = environment.bare()
            if not (simulator := simulator_of(env)):
                env.close()
                raise UserError(
                    f"The reward {reward.name!r} takes physics, which {environment.name} does not have. "
                    "Write it as a function of (observation, action, next_observation)."
                )
            shared = _PhysicsPass(env, simulator, constants)
            self._passes.append(shared)
        shared.rewards[column] = partial(reward.compute, function)


_Constant = tuple[str, np.ndarray, np.ndarray]
"""A model array's name, a mask of its entries, and their values."""


class _PhysicsPass:
    """The rewards that can share one replay of the simulator."""

    def __init__(self, env: Env, simulator: Simulator, constants: list[_Constant]) -> None:
        self.env, self._simulator, self.constants = env, simulator, constants
        self.rewards: dict[int, partial[float]] = {}

    def fill(self, values: np.ndarray, episode: Episode) -> None:
        if episode.snapshots.shape[1:] != self._simulator.state.shape:
            raise UserError("The stored simulator states do not fit the environment, or the installed MuJoCo.")
        self._simulator.stage.restore(episode.scene)
        for name, mask, constant in self.constants:
            self._simulator.stage.arrays[name][mask] = constant
        for step, snapshot in enumerate(episode.snapshots):
            self._simulator.replay(snapshot)
            for column, reward in self.rewards.items():
                values[step, column] = reward(self._simulator.physics)


def _task_constants(own: dmc.SuiteEnv, explored: str) -> list[_Constant]:
    """The model entries that both tasks fix, at different values: reacher's target size, say.

    They belong to the reward. Entries that change from reset to reset belong to the episode.
    """

    def two_resets(env: dmc.SuiteEnv) -> list[dict[str, np.ndarray]]:
        models = []
        for seed in (0, 1):
            env.reset(seed=seed)
            models.append({name: value.copy() for name, value in env.mujoco_simulator.stage.arrays.items()})
        return models

    with closing(dmc.SuiteEnv(own.domain, explored)) as other:
        (ours, ours_again), (theirs, theirs_again) = two_resets(own), two_resets(other)
    constants = []
    for name, value in ours.items():
        if name in theirs and value.shape == theirs[name].shape:
            mask = (value == ours_again[name]) & (theirs[name] == theirs_again[name]) & (value != theirs[name])
            if mask.any():
                constants.append((name, mask, value[mask]))
    return constants


def _of_transitions(reward: Reward, episode: Episode) -> Iterator[float]:
    """Pictures are kept only where the agent saw them, so a held action's steps share its two."""
    assert reward.function is not None
    spaces, vectors, frames = episode.spaces, episode.step_observations, episode.frames
    for step, turn in enumerate(np.repeat(np.arange(len(episode)), np.diff(episode.ends, prepend=0))):
        before, after = (spaces.unflatten(spaces.join(vectors[step + i], frames[turn + i])) for i in (0, 1))
        yield reward.compute(reward.function, before, episode.actions[turn], after)
