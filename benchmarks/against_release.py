"""Explore walker with this checkout and with another, side by side on a core each, and compare their speeds.

    git worktree add ../release COMMIT
    python benchmarks/against_release.py ../release

The two swap cores half-way. Each figure is the median over rows of metrics, leaving out those in which it compiles.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from provenance import provenance

FLAGS = "--preset cpu --explorer disagreement --compute.workers 0 --save.log_every 2000".split()  # noqa: SIM905


def explore(checkout, core, out, steps):
    command = [
        sys.executable,
        "-P",
        "-m",
        "worldmodel",
        "explore",
        "dmc/walker",
        "--out",
        out,
        "--steps",
        steps,
        *FLAGS,
    ]
    return subprocess.Popen(
        command,
        env=os.environ | {"PYTHONPATH": str(checkout.resolve())},
        stdout=subprocess.DEVNULL,
        preexec_fn=partial(os.sched_setaffinity, 0, [core]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--steps", default="50k")
    arguments, rows = parser.parse_args(), defaultdict(list)
    sides = {"this": Path(__file__).parents[1], "other": arguments.other}
    for cores in ((0, 1), (1, 0)):
        with tempfile.TemporaryDirectory() as folder:
            outs = {side: Path(folder, side, "run") for side in sides}
            running = [
                explore(sides[side], core, outs[side], arguments.steps) for side, core in zip(sides, cores, strict=True)
            ]
            assert not any([process.wait() for process in running])  # noqa: C419
            for side, out in outs.items():
                rows[side] += [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()[4:]]
    result = {
        side: {
            "steps_per_second": statistics.median(row["speed/steps_per_second"] for row in own),
            "ms_per_update": statistics.median(
                1e3 * row["time/learning"] / row["speed/updates_per_second"] for row in own
            ),
        }
        for side, own in rows.items()
    }
    print(json.dumps(result | provenance(), indent=2))


if __name__ == "__main__":
    main()
