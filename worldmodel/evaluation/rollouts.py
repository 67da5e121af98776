"""Whole episodes of a trained agent, from the task's own start states."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from planners.base import Agent, AgentState
from tasks.envs.recorder import Recorder
from tasks.envs.registry import EnvFactory
from tasks.envs.vector import VectorEnv
from tasks.episodes import Episode
from tasks.spaces.actions import stack_masks
from worldmodel.progress import progress
from worldmodel.runs.config import Config

_AT_ONCE = 32
ContextOf = Callable[[list[int], Tensor], Tensor | None]
"""From the numbers of some episodes and their observations [N, O], what the planner is told of their goals."""


class EpisodeRollouts(NamedTuple):
    episodes: list[Episode]
    seconds_per_action: float
    """The agent's time, shared between the episodes that ran together."""


def roll_out(
    agent: Agent,
    environment: EnvFactory,
    config: Config,
    seeds: list[int],
    label: str,
    explore: bool = False,
    context: ContextOf | None = None,
) -> EpisodeRollouts:
    """One episode for each seed."""
    if not seeds:
        return EpisodeRollouts([], 0)
    episodes: dict[int, Episode] = {}
    size, seconds = min(len(seeds), _AT_ONCE, environment.most_open or _AT_ONCE), 0.0
    batch = VectorEnv(partial(Recorder, environment, config.repeat, config.collect.episode_limit), size)
    with closing(batch), progress(label, len(seeds)) as report:
        for offset in range(0, len(seeds), size):
            observations = batch.call("reset", dict(enumerate((seed,) for seed in seeds[offset : offset + size])))
            masks = list(batch.call("action_mask", dict.fromkeys(observations, ())).values())
            state, first = agent.initial(len(observations)), True
            while observations:
                began = time.perf_counter()
                seen = torch.as_tensor(np.stack(list(observations.values()))).float().to(agent.model.device)
                mask = None if (stacked := stack_masks(masks)) is None else torch.as_tensor(stacked, device=seen.device)
                told = context([offset + index for index in observations], seen) if context else None
                state = agent.step(state, seen, seen.new_full((len(seen),), first), explore, mask, told)
                actions = state.action.cpu().numpy()
                seconds += time.perf_counter() - began
                batch.step_async(dict(zip(observations, actions, strict=True)))
                outcomes = batch.step_wait()
                episodes |= {offset + index: each.episode for index, each in outcomes.items() if each.episode}
                going = [each.episode is None for each in outcomes.values()]
                observations = {index: each.observation for index, each in outcomes.items() if each.episode is None}
                masks = [outcomes[index].mask for index in observations]
                state, first = AgentState(*(part[going] for part in state)), False
                report(len(episodes))
    ordered = [replace(episodes[index], spaces=agent.model.spaces) for index in range(len(seeds))]
    return EpisodeRollouts(ordered, seconds / sum(map(len, ordered)))
