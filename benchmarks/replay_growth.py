"""The time of an update and the memory in use with 100k and with 1M stored walker steps.

    python benchmarks/replay_growth.py

One real episode is stored many times. Two learners take turns, so that both meet the same machine.
"""

import json
import statistics
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from provenance import provenance

from planners.registry import EXPLORERS
from tasks.envs import registry
from tasks.envs.recorder import Recorder
from worldmodel.core.nn.compute import compute_context
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.exploration.base import ExplorationSpec
from worldmodel.exploration.plan2explore import Plan2Explore
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.presets import from_preset


def resident_mb():
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmRSS"))
    return int(line.split()[1]) / 1024


def ms_per_update(module, updates=50):
    began = time.perf_counter()
    for _ in range(updates):
        module.learn()
    module.take_metrics()
    return (time.perf_counter() - began) / updates * 1e3


def main():
    with closing(Recorder(registry.resolve("dmc/walker"), 2, 1000)) as recorder:
        recorder.reset(seed=0)
        episode = [recorder.step(action, 0) for action in np.random.default_rng(0).uniform(-1, 1, (500, 6))][-1].episode
    config = from_preset("cpu")
    spec = ExplorationSpec(RunFolder("unused"), config, None, EXPLORERS[config.explorer], episode.spaces, exact=True)
    with compute_context(config.compute, seed=0) as device:
        small, large = (Plan2Explore(spec, device, DistributedContext()) for _ in range(2))
        for module in (small, large):
            for _ in range(100):
                module.replay.add_episode(episode)
            ms_per_update(module)
        before = resident_mb()
        for _ in range(900):
            large.replay.add_episode(episode)
        times = [(ms_per_update(small), ms_per_update(large)) for _ in range(3)]
    result = {
        "ms_per_update_at_100k": statistics.median(pair[0] for pair in times),
        "ms_per_update_at_1M": statistics.median(pair[1] for pair in times),
        "memory_growth_mb": resident_mb() - before,
        # A row is the observation, the action and three more floats, and a link of 8 bytes.
        "data_growth_mb": 900 * 501 * ((24 + 6 + 3) * 4 + 8) / 2**20,
    }
    print(json.dumps(result | provenance(), indent=2))


if __name__ == "__main__":
    main()
