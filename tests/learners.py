"""A tiny learner with a filled replay, for tests of single updates."""

import numpy as np
import torch
from gymnasium.spaces import Box

from planners.registry import find
from tasks.spaces.observations import Spaces
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.exploration.base import ExplorationSpec
from worldmodel.exploration.plan2explore import Plan2Explore
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.presets import from_preset


def exploration(device="cpu", noise=0.0, action_space=None, **settings):
    """In its replay, the next observation is the action just taken, plus `noise`."""
    torch.manual_seed(0)
    name, explorer = find(settings.pop("explorer", "disagreement"))
    config = from_preset("tiny").override(explorer.defaults).override(settings | {"explorer": name})
    spaces = Spaces(Box(-9, 9, (2,)), action_space or Box(-1, 1, (2,)))
    module = Plan2Explore(
        ExplorationSpec(RunFolder("unused"), config, None, explorer, spaces, False),
        torch.device(device),
        DistributedContext(),
    )
    random = np.random.default_rng(0)
    actions = random.uniform(-1, 1, (2000, 2))
    observations = actions + noise * random.normal(size=actions.shape)
    module.replay.start({0: np.zeros(2)})
    module.replay.add([0] * len(actions), observations, actions, actions[:, 0], np.zeros(len(actions)))
    return module


def weights(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def strike(monkeypatch, owner, method, mishaps):
    """Make each mishap happen at its call of the method, counted over all runs. Returns the calls."""
    real, calls = getattr(owner, method), []

    def counted(*arguments, **options):
        calls.append(1)
        mishaps.get(len(calls), lambda: None)()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, method, counted)
    return calls
