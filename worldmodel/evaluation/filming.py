"""A policy at work, as a video."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from tasks.envs.registry import EnvFactory
from tasks.envs.wrappers import image_of
from worldmodel.report.video import Video
from worldmodel.runs.config import Config

_MOST_FRAMES, _SIZE = 150, (180, 240)


def film(environment: EnvFactory, act: Callable[[Any, Any], tuple[Any, Any]], config: Config, seed: int) -> Video:
    """The start of an episode, at one frame for each action."""
    with closing(environment.make(drawable=True)) as env:
        observation, state, ended = env.reset(seed=seed)[0], None, False
        frames = [image_of(env, _SIZE, config.camera, keep_shape=True)]
        while not ended and len(frames) < _MOST_FRAMES:
            action, state = act(observation, state)
            for _ in range(config.action_repeat or 1):
                observation, _, terminated, truncated, _ = env.step(action)
                if ended := terminated or truncated:
                    break
            frames.append(image_of(env, _SIZE, config.camera, keep_shape=True))
    return Video.of(frames)
