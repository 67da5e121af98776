"""Explore walker with this checkout and with another, in turn on the same cores, and compare their speeds.

    git worktree add ../release COMMIT
    python benchmarks/against_release.py ../release [--cores 2] [--explorer disagreement]

Each runs the `cpu` preset as a user would, workers included. The figures come from the rows of metrics after the
first four, in which it compiles. `steps_per_second` is their median. `overall_steps_per_second` is all their steps
over all their time, so it also counts storing episodes and writing checkpoints.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from provenance import provenance


def explore(checkout, flags):
    """The steps a second in each row, and the seconds that the whole command took."""
    with tempfile.TemporaryDirectory() as folder:
        out, began = Path(folder, "run"), time.perf_counter()
        command = [sys.executable, "-P", "-m", "worldmodel", "explore", "dmc/walker", "--out", out, *flags]
        variables = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        subprocess.run(command, env=variables, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines()[4:])
        return [row["speed/steps_per_second"] for row in rows], time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--steps", default="50k")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each side")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--explorer", default="disagreement", help="or `default`, for each side's own")
    arguments, speeds, seconds = parser.parse_args(), defaultdict(list), defaultdict(list)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])
    flags = ["--preset", "cpu", "--steps", arguments.steps, "--save.log_every", "2000"]
    flags += [] if arguments.explorer == "default" else ["--explorer", arguments.explorer]
    sides = [("this", Path(__file__).parents[1]), ("other", arguments.other)]
    for _ in range(arguments.rounds):
        for side, checkout in sides:
            rows, whole = explore(checkout, flags)
            speeds[side] += rows
            seconds[side].append(whole)
        sides.reverse()  # so that a machine that drifts favours neither
    result = {
        side: {
            "steps_per_second": statistics.median(own),
            "overall_steps_per_second": statistics.harmonic_mean(own),
            "command_seconds": seconds[side],
        }
        for side, own in speeds.items()
    }
    ratios = {
        name.replace("steps_per_second", "speedup"): result["this"][name] / result["other"][name]
        for name in ("steps_per_second", "overall_steps_per_second")
    }
    asked = {"steps": arguments.steps, "explorer": arguments.explorer}
    print(json.dumps(ratios | result | asked | provenance(), indent=2))


if __name__ == "__main__":
    main()
