"""A policy at work, as a video."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from tasks.envs.registry import EnvFactory
from tasks.envs.stepper import Stepper
from tasks.envs.wrappers import Camera
from worldmodel.report.video import Video
from worldmodel.runs.config import Config

_MOST_FRAMES, _SIZE = 150, (180, 240)


def film(environment: EnvFactory, act: Callable[..., tuple[Any, Any]], config: Config, seed: int) -> Video:
    """The start of an episode, at one frame for each action."""
    with closing(environment.make(drawable=True)) as env:
        stepper = Stepper(env, environment.name, config.repeat, config.collect.episode_limit)
        camera, spaces = Camera(env, config.camera), stepper.spaces
        observation, state = stepper.reset(seed), None
        frames = [camera.draw(_SIZE, keep_shape=True)]
        while not stepper.ended and len(frames) < _MOST_FRAMES:
            mask = {} if stepper.mask is None else {"mask": stepper.info["action_mask"]}
            action, state = act(spaces.unflatten(observation), state, **mask)
            *_, (observation, _) = stepper.hold(spaces.actions.to_unit(action))
            frames.append(camera.draw(_SIZE, keep_shape=True))
    return Video.of(frames)
