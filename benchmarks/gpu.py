"""Everything that needs a GPU, in one command: its tests, the time of an update, and walker with both presets.

    python benchmarks/gpu.py [--steps 200k] > benchmarks/results/gpu.json

The tests and the two trainings run side by side, so give it eight cores. The updates are timed afterwards, alone.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from provenance import provenance

import worldmodel as wm
from worldmodel.core.config_types import parse_count
from worldmodel.core.nn.compute import compute_context
from worldmodel.exploration.self_check import learner_on_noise
from worldmodel.runs.presets import from_preset

SHAPES = {"64x8": {}, "16x64": {"train.batch": 16, "train.length": 64, "actor.starts": 1024, "actor.horizon": 15}}
"""The preset's batch, and Dreamer's, which imagines from every replayed state."""
TASKS = ["stand", "walk", "run", "flip"]


def train(preset, steps, seed, folder):
    compute, began = {"device": "cuda" if preset == "gpu" else "cpu", "workers": 2}, time.perf_counter()
    run = wm.explore("dmc/walker", out=folder / preset, preset=preset, steps=steps, seed=seed, compute=compute)
    explored = time.perf_counter()
    policies = run.adapt(TASKS, compute=compute)
    times = {"explore_seconds": explored - began, "adapt_seconds": time.perf_counter() - explored}
    rates = sorted(row["speed/steps_per_second"] for row in run.metrics())
    returns = {name: policy.evaluate().mean for name, policy in policies.items()}
    return times | {"median_steps_per_second": rates[len(rates) // 2], "returns": returns}


def time_update(shape, compile, updates=300):
    """The time includes the optimisers' changes of basis."""
    config = from_preset("gpu").override(SHAPES[shape] | {"compute.compile": compile})
    with compute_context(config.compute, seed=0) as device:
        module = learner_on_noise(config, device)
        for count in (50, updates):
            began = time.perf_counter()
            for _ in range(count):
                module.learn()
            torch.cuda.synchronize()
    return {"ms": (time.perf_counter() - began) / updates * 1e3, "differences": module.checked_update.differences}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=parse_count, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments, root = parser.parse_args(), Path(__file__).parent.parent
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU, and torch finds none.")
    began, command = time.perf_counter(), [sys.executable, "-m", "pytest", "-q", "tests/core/test_gpu_path.py"]
    tests = subprocess.Popen(command, cwd=root, stdout=sys.stderr)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        runs = {
            name: pool.submit(train, name, arguments.steps, arguments.seed, Path(folder)) for name in ("gpu", "cpu")
        }
        for shape in SHAPES:  # compiled meanwhile
            pool.submit(time_update, shape, True, 1)
        found = {"walker": {name: each.result() for name, each in runs.items()}, "tests_pass": tests.wait() == 0}
    paths = {"captured": False, "compiled and captured": True}
    found["updates"] = {shape: {name: time_update(shape, each) for name, each in paths.items()} for shape in SHAPES}
    print(json.dumps(vars(arguments) | found | {"seconds": time.perf_counter() - began} | provenance(), indent=2))
    return 0 if found["tests_pass"] else 1


if __name__ == "__main__":
    sys.exit(main())
