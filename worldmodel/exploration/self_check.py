"""A learner with made-up experience, on which a machine's fast path can be checked and timed."""

import warnings

import numpy as np
import torch
from gymnasium.spaces import Box

from planners.registry import find
from tasks.spaces.observations import Spaces
from worldmodel.core.nn.compute import compute_context
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.exploration.base import ExplorationSpec
from worldmodel.exploration.plan2explore import Plan2Explore
from worldmodel.runs.config import Config
from worldmodel.runs.folder import RunFolder

_OBSERVED, _ACTIONS, _ROWS = 24, 6, 4000


def learner_on_noise(config: Config, device: torch.device) -> Plan2Explore:
    """It has walker's sizes, and writes nothing."""
    spaces, random = Spaces(Box(-9, 9, (_OBSERVED,)), Box(-1, 1, (_ACTIONS,))), np.random.default_rng(0)
    spec = ExplorationSpec(RunFolder("unused"), config, None, find(config.explorer)[1], spaces, False)  # type: ignore[arg-type]
    module, zeros = Plan2Explore(spec, device, DistributedContext()), np.zeros(_ROWS)
    actions = random.uniform(-1, 1, (_ROWS, _ACTIONS))
    module.replay.start({0: np.zeros(_OBSERVED)})
    module.replay.add([0] * _ROWS, actions @ random.normal(size=(_ACTIONS, _OBSERVED)), actions, zeros, zeros)
    return module


def check_fast_path() -> list[str]:
    """Why the default exploration would take a slower path here, if it would."""
    config = Config()
    with warnings.catch_warnings(record=True) as said, compute_context(config.compute, seed=0) as device:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "Training runs")
        module = learner_on_noise(config, device)
        module.learn()
        module.learn()
    return [str(each.message) for each in said]
