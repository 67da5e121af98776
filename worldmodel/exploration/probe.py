"""A first look at an environment, which refuses what cannot work."""

import math
import time
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import gymnasium
import psutil

from tasks.envs import actuation, model_file, registry
from tasks.envs.dmc import DmEnv
from tasks.envs.identity import Identity, identify
from tasks.envs.registry import LONGEST_VECTOR, EnvFactory
from tasks.envs.stepper import Stepper
from tasks.envs.wrappers import Env, Pixels, can_snapshot
from tasks.errors import RunError, UserError
from tasks.physics.libraries import mujoco
from tasks.physics.replay import STATE
from tasks.physics.simulator import Simulator, simulator_of
from tasks.rewards.goals import DESIRED, is_goal_env
from tasks.spaces.observations import Spaces
from tasks.spaces.serialise import leaves

_RUNNING_STATISTICS = ("obs_rms", "return_rms")
"""What Gymnasium's normalising wrappers, and the many copies of them, call their statistics."""


class EnvInfo(NamedTuple):
    spaces: Spaces
    episode_steps: int | None
    """Its time limit, if it states one."""
    action_repeat: int
    can_snapshot: bool
    simulator_state: int
    render_seconds: float
    environment: EnvFactory
    """The probed environment, which now knows the model arrays that vary between its instances."""
    identity: Identity | None
    """None for a built-in environment, whose name says what it is."""
    instance_bytes: int
    """The memory that each instance takes."""
    model_bytes: int
    """The part of that which is its MuJoCo model."""


def probe(environment: EnvFactory) -> EnvInfo:
    """Make the environment and reset it. It is not stepped, and only one instance is open at a time."""
    identity = None if environment.builtin else identify(environment)
    resident = psutil.Process().memory_info().rss  # by now its modules are imported, which happens only once
    with closing(environment.make()) as env:
        grown = psutil.Process().memory_info().rss - resident if identity else 0
        stepper, simulator = Stepper(env, environment.name, 1, 1), simulator_of(env)
        spaces = stepper.spaces
        _check_sizes(environment.name, spaces)
        _check_actions(environment.name, spaces, simulator)
        _check_wrappers(environment.name, env)
        try:
            observation = stepper.reset(seed=0)
        except RunError as error:
            raise UserError(f"On reset(seed=0), {error}") from error
        if simulator:
            spaces.angles = [index for index in simulator.angles_in(observation) if not spaces.is_pixel[index]]
        spaces.goal = spaces.indices_of(DESIRED) if is_goal_env(env) else []
        if simulator and environment.origin == "model file":
            spaces.names = model_file.names_of_values(simulator.model, spaces)
            spaces.servos = actuation.arm_servos(simulator.model, simulator.data.qpos) if spaces.names else []
        began = time.perf_counter()
        if isinstance(env, Pixels):
            env.show(None)
        limit = env.unwrapped.step_limit if isinstance(env.unwrapped, DmEnv) else math.inf
        limit = (env.spec and env.spec.max_episode_steps) or getattr(env.unwrapped, "horizon", limit)
        model_bytes = simulator.model.nbuffer if simulator else 0
        return EnvInfo(
            spaces,
            round(limit) if isinstance(limit, int | float) and math.isfinite(limit) else None,
            registry.default_action_repeat(env),
            can_snapshot(env),
            mujoco.mj_stateSize(simulator.model, STATE) if simulator else 0,
            time.perf_counter() - began,
            replace(environment, varying=tuple(identity["varying"])) if identity else environment,
            identity,
            max(grown, model_bytes + (2 * simulator.data.nbuffer if simulator else 0)),
            model_bytes,
        )


def _check_sizes(name: str, spaces: Spaces) -> None:
    for size, what in ((spaces.vector_size, "observation"), (spaces.action_size, "action")):
        if size > LONGEST_VECTOR:
            raise UserError(
                f"{name}'s {what} flattens to {size:,} values, and the limit is {LONGEST_VECTOR:,}. "
                "Give images as a uint8 Box from 0 to 255, and a large Discrete as a MultiDiscrete."
            )
    if not spaces.observation_size:
        raise UserError(f"{name}'s observation space, {spaces.observation}, is empty.")


def _check_actions(name: str, spaces: Spaces, simulator: Simulator | None) -> None:
    boxes = [leaf for _, leaf in leaves(spaces.action) if isinstance(leaf, gymnasium.spaces.Box)]
    if simulator and any(((box.low == 0) & (box.high == 0)).any() for box in boxes):
        try:  # Gymnasium bounds an actuator with no range by 0 and 0
            actuation.check_ranges(simulator.model)
        except UserError as error:
            raise UserError(f"{name}'s action space, {spaces.action}, is stuck at 0, because {error}") from None
    if not spaces.actions.discrete_parts and all((box.low == box.high).all() for box in boxes):
        raise UserError(f"{name}'s action space, {spaces.action}, holds only one action. Give it wider bounds.")


def _check_wrappers(name: str, env: Env) -> None:
    while isinstance(env, gymnasium.Wrapper):
        if any(each in vars(env) for each in _RUNNING_STATISTICS) and getattr(env, "update_running_mean", True):
            raise UserError(
                f"{name} is wrapped in {type(env).__name__}, whose statistics start again in each instance, so "
                "evaluation would see other numbers than exploration did. Remove it: the learner normalises by itself."
            )
        env = env.env
