"""Compute any reward on stored episodes, exactly as it would have been live."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice

import numpy as np

from tasks import dmc, workers
from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.rewards import Reward


def relabel(
    episodes: Iterable[Episode], rewards: Sequence[Reward], env_name: str, processes: int = 0
) -> Iterator[np.ndarray]:
    """Each episode's rewards as [T, rewards], in order, summed over the steps of each action."""
    with ExitStack() as stack:
        pool = workers.start([partial(Labeller, rewards, env_name)] * max(processes, 1), processes > 0)
        for worker in pool:
            stack.callback(worker.close)
        remaining = iter(episodes)
        while share := list(islice(remaining, len(pool))):
            for worker, episode in zip(pool, share, strict=False):
                worker.send(episode)
            yield from [worker.receive() for worker in pool[: len(share)]]


class Labeller:
    def __init__(self, rewards: Sequence[Reward], env_name: str) -> None:
        self._rewards = rewards
        self._passes: list[_PhysicsPass] = []
        for column, reward in enumerate(rewards):
            if reward.reads in ("task", "physics"):
                self._add_physics_reward(column, reward, env_name)

    def __call__(self, episode: Episode) -> np.ndarray:
        values = np.zeros((episode.steps, len(self._rewards)))
        for column, reward in enumerate(self._rewards):
            if reward.reads == "record":
                values[:, column] = [reward.checked(value) for value in episode.step_rewards]
            elif reward.reads == "transition":
                values[:, column] = _of_transitions(reward, episode)
        for physics_pass in self._passes:
            physics_pass.fill(values, episode)
        return episode.sum_by_action(values)

    def close(self) -> None:
        for physics_pass in self._passes:
            physics_pass.env.close()

    def _add_physics_reward(self, column: int, reward: Reward, env_name: str) -> None:
        if not env_name.startswith(dmc.PREFIX):
            raise UserError(
                f"The reward {reward.name!r} takes physics, which {env_name} does not have. "
                "Write it as a function of (observation, action, next_observation)."
            )
        domain, explored = dmc.parse(env_name)
        with closing(dmc.ControlEnv(domain, reward.task or explored)) as own:
            own.reset(seed=0)  # dog's tasks measure the body when they reset
            constants = _task_constants(own, explored) if reward.task else []
            function = reward.function or own.task.get_reward
        shared = next((each for each in self._passes if not each.constants and not constants), None)
        if shared is None:
            shared = _PhysicsPass(dmc.ControlEnv(domain, explored), constants)
            self._passes.append(shared)
        shared.rewards[column] = partial(reward.compute, function)


_Constant = tuple[str, np.ndarray, np.ndarray]
"""A model array's name, a mask of its entries, and their values."""


class _PhysicsPass:
    """The rewards that can share one replay of the simulator."""

    def __init__(self, env: dmc.ControlEnv, constants: list[_Constant]) -> None:
        self.env, self.constants = env, constants
        self.rewards: dict[int, partial[float]] = {}

    def fill(self, values: np.ndarray, episode: Episode) -> None:
        if episode.snapshots.shape[1:] != self.env.snapshot.shape:
            raise UserError("The stored simulator states do not fit the installed dm_control and MuJoCo.")
        self.env.stage.restore(episode.scene)
        for name, mask, constant in self.constants:
            self.env.stage.arrays[name][mask] = constant
        for step, snapshot in enumerate(episode.snapshots):
            self.env.replay(snapshot)
            for column, reward in self.rewards.items():
                values[step, column] = reward(self.env.physics)


def _task_constants(own: dmc.ControlEnv, explored: str) -> list[_Constant]:
    """The model entries that both tasks fix, at different values: reacher's target size, say.

    They belong to the reward. Entries that change from reset to reset belong to the episode.
    """

    def two_resets(env: dmc.ControlEnv) -> list[dict[str, np.ndarray]]:
        models = []
        for seed in (0, 1):
            env.reset(seed=seed)
            models.append({name: value.copy() for name, value in env.stage.arrays.items()})
        return models

    with closing(dmc.ControlEnv(own.domain, explored)) as other:
        (ours, ours_again), (theirs, theirs_again) = two_resets(own), two_resets(other)
    constants = []
    for name, value in ours.items():
        if name in theirs and value.shape == theirs[name].shape:
            mask = (value == ours_again[name]) & (theirs[name] == theirs_again[name]) & (value != theirs[name])
            if mask.any():
                constants.append((name, mask, value[mask]))
    return constants


def _of_transitions(reward: Reward, episode: Episode) -> list[float]:
    assert reward.function is not None
    actions = np.repeat(episode.actions, np.diff(episode.ends, prepend=0), axis=0)
    rows, unflatten = episode.step_observations, episode.spaces.unflatten
    return [
        reward.compute(reward.function, unflatten(before), action, unflatten(after))
        for before, action, after in zip(rows[:-1], actions, rows[1:], strict=True)
    ]
