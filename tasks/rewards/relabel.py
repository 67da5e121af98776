"""Compute any reward on stored episodes, exactly as it would have been live."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial

import numpy as np

from tasks.envs import dmc
from tasks.envs.registry import EnvFactory
from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.physics import rendering
from tasks.physics.replay import USE_TRANSITIONS, Changes, Replayer
from tasks.physics.scene import SceneState
from tasks.physics.simulator import simulator_of
from tasks.rewards.base import Reward
from tasks.rewards.goals import ACHIEVED, DESIRED


class Labeller:
    """Gives an episode's rewards as [T, rewards], summed over the steps of each action.

    Only rewards that read the simulator need the explored `environment`. It is closed before this is ready, and
    only its simulator is kept.
    """

    def __init__(self, rewards: Sequence[Reward], environment: EnvFactory | None) -> None:
        self.rewards, self.environment, self._replayer = rewards, environment, None
        self._passes: list[tuple[Changes, dict[int, partial[float]]]] = [({}, {})]
        """The rewards that can share one replay, by column, with the model's constants that they need."""
        for column, reward in enumerate(rewards):
            if reward.reads_simulator:
                assert environment is not None
                self._replayer = self._replayer or _replayer(environment, reward)
                self._add_physics_reward(column, reward, environment)

    def __call__(self, episode: Episode, goals: np.ndarray | None = None) -> np.ndarray:
        """[T, rewards], summed over the steps of each action."""
        return episode.sum_by_action(self.by_step(episode, goals))

    def by_step(self, episode: Episode, goals: np.ndarray | None = None) -> np.ndarray:
        """[S, rewards]. `goals` [T, G] are each action's. In a goal environment they stand in for its own."""
        values = np.zeros((episode.steps, len(self.rewards)))
        for column, reward in enumerate(self.rewards):
            if goals is None:
                reward.check_has_no_need_of_goals()
            if reward.reads == "record" and (goals is None or not episode.spaces.goal):
                values[:, column] = [reward.checked(value) for value in episode.step_rewards]
            elif not reward.reads_simulator:
                values[:, column] = list(_of_transitions(reward if reward.function else self._computed, episode, goals))
        with rendering.on_demand():
            for constants, columns in self._passes:
                if columns:
                    self._fill(values, episode, goals, constants, columns)
        return values

    @cached_property
    def _computed(self) -> Reward:
        assert self.environment
        return computed_reward(self.environment)

    def close(self) -> None:
        if self._replayer:
            self._replayer.close()

    def _add_physics_reward(self, column: int, reward: Reward, environment: EnvFactory) -> None:
        function, constants = reward.function, Changes()
        if function is None:
            if not environment.name.startswith(dmc.PREFIX):
                raise UserError(f"The reward {reward.name!r} is a task of dm_control's, and {environment.name} is not.")
            domain, explored = dmc.parse(environment.name)
            with closing(dmc.SuiteEnv(domain, reward.task or explored)) as own:
                own.reset(seed=0)  # dog's tasks measure the body when they reset
                function = own.task.get_reward
            constants = _task_constants(domain, reward.task, explored) if reward.task else {}
        if constants:
            self._passes.append((constants, {}))
        self._passes[-1 if constants else 0][1][column] = partial(reward.compute, function)

    def _fill(
        self,
        values: np.ndarray,
        episode: Episode,
        goals: np.ndarray | None,
        constants: Changes,
        columns: dict[int, partial[float]],
    ) -> None:
        assert self._replayer
        physics, own = self._replayer.physics, {column: self.rewards[column].is_own for column in columns}
        of_steps = None if goals is None else goals[episode.action_of_step]
        for step, restore in enumerate(self._replayer.steps(episode, constants, only_read=not any(own.values()))):
            changed = True
            for column, reward in columns.items():
                if changed:
                    restore()
                values[step, column] = reward(physics, goal=None if of_steps is None else of_steps[step])
                changed = own[column]  # a user's function may have changed physics


def computed_reward(environment: EnvFactory) -> Reward:
    """A goal environment's own reward, for whatever goal its observation is given."""
    with closing(environment.bare()) as env:
        compute = env.get_wrapper_attr("compute_reward")
    return Reward("env", "transition", "", lambda _, __, seen: compute(seen[ACHIEVED], seen[DESIRED], {}))


def _replayer(environment: EnvFactory, reward: Reward) -> Replayer:
    with closing(environment.bare()) as env:
        if simulator := simulator_of(env):
            return Replayer(simulator)
    raise UserError(
        f"The {reward.role} {reward.name!r} takes physics, which {environment.name} does not have. {USE_TRANSITIONS} "
        "If it uses MuJoCo without Composer, let it make its MjData in __init__, and keep that as `data`."
    )


def _task_constants(domain: str, task: str, explored: str) -> Changes:
    """The model entries that both tasks fix, at different values: reacher's target size, say.

    They belong to the reward. Entries that change from reset to reset belong to the episode.
    """

    def two_resets(name: str) -> list[dict[str, np.ndarray]]:
        with closing(dmc.SuiteEnv(domain, name)) as env:
            fields, models = SceneState(env.mujoco_simulator.model).fields, []
            for seed in (0, 1):
                env.reset(seed=seed)
                fields.read()
                models.append({name: value.copy() for name, value in fields.arrays.items()})
            return models

    (ours, ours_again), (theirs, theirs_again) = two_resets(task), two_resets(explored)
    constants = {}
    for name, value in ours.items():
        if name in theirs and value.shape == theirs[name].shape:
            mask = (value == ours_again[name]) & (theirs[name] == theirs_again[name]) & (value != theirs[name])
            if mask.any():
                constants[name] = np.flatnonzero(mask), value[mask]
    return constants


def _of_transitions(reward: Reward, episode: Episode, goals: np.ndarray | None) -> Iterator[float]:
    """Images are kept only where the agent saw them, so a reward that reads them cannot span a held action."""
    spaces, vectors, frames = episode.spaces, episode.step_observations, episode.frames
    held = np.diff(episode.ends, prepend=0)

    def compute(step: int, turn: int, before: int, after: int) -> float:
        """Every argument is a new copy, which the reward is free to change."""
        assert reward.function is not None
        old = spaces.unflatten(spaces.join(vectors[step], frames[before]))
        new = spaces.unflatten(spaces.join(vectors[step + 1], frames[after]))
        action = episode.actions[turn]
        action = action.copy() if isinstance(action, np.ndarray) else copy.deepcopy(action)
        goal = None if goals is None else goals[turn]
        if goal is not None and goal.size == len(spaces.goal):
            old[DESIRED].flat = new[DESIRED].flat = goal
        return reward.compute(reward.function, old, action, new, goal=goal)

    for step, turn in enumerate(episode.action_of_step.tolist()):
        value = compute(step, turn, turn, turn + 1)
        must_ignore_images = spaces.images and held[turn] > 1 and step + 1 == episode.ends[turn]
        if must_ignore_images and any(compute(step, turn, frame, frame) != value for frame in (turn, turn + 1)):
            raise UserError(
                f"The reward {reward.name!r} depends on the images, and this run kept only one image for the "
                f"{held[turn]} steps of an action. Explore with --action-repeat 1, or write the reward as a function "
                "of physics, or of the state that --obs both adds."
            )
        yield value
