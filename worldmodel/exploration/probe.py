"""A first look at an environment, which refuses what cannot work."""

import math
import time
from contextlib import closing
from typing import NamedTuple

from tasks.envs import registry
from tasks.envs.dm_env import ControlEnv
from tasks.envs.registry import EnvFactory
from tasks.envs.wrappers import Env, Pixels, can_snapshot
from tasks.errors import UserError, described
from tasks.physics.simulator import simulator_of
from tasks.spaces.observations import Spaces

LONGEST_VECTOR = 4096


class EnvInfo(NamedTuple):
    spaces: Spaces
    episode_steps: int | None
    """Its time limit, if it states one."""
    action_repeat: int
    can_snapshot: bool
    simulator_state: int
    render_seconds: float


def probe(environment: EnvFactory) -> EnvInfo:
    """Make the environment and reset it. It is not stepped."""
    with closing(environment.make()) as env:
        spaces, simulator = registry.spaces_of(env), simulator_of(env)
        for size, what in ((spaces.vector_size, "observation"), (spaces.action_size, "action")):
            if size > LONGEST_VECTOR:
                raise UserError(
                    f"{environment.name}'s {what} flattens to {size:,} values, and the limit is {LONGEST_VECTOR:,}. "
                    "Give pictures as a uint8 Box from 0 to 255, and a large Discrete as a MultiDiscrete."
                )
        if not spaces.observation_size:
            raise UserError(f"{environment.name}'s observation space, {spaces.observation}, is empty.")
        observation = spaces.flatten(_first_observation(env, environment.name))
        if problem := spaces.not_finite(observation):
            raise UserError(f"{environment.name} gave {problem} at step 0 of an episode.")
        if simulator:
            spaces.angles = [place for place in simulator.angles_in(observation) if not spaces.is_pixel[place]]
        began = time.perf_counter()
        if isinstance(env, Pixels):
            env.show(None)
        limit = env.unwrapped.step_limit if isinstance(env.unwrapped, ControlEnv) else math.inf
        limit = (env.spec and env.spec.max_episode_steps) or getattr(env.unwrapped, "horizon", limit)
        return EnvInfo(
            spaces,
            round(limit) if isinstance(limit, int | float) and math.isfinite(limit) else None,
            registry.default_action_repeat(env),
            can_snapshot(env),
            simulator.state.size if simulator else 0,
            time.perf_counter() - began,
        )


def _first_observation(env: Env, name: str) -> object:
    try:
        result = env.reset(seed=0)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{name}'s reset(seed=0) raised {described(error)}") from error
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise UserError(f"{name}'s reset must return (observation, info), as in Gymnasium.")
    return result[0]
