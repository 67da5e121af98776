"""The memory in use over 2M steps, with a replay that is full after 200k.

python benchmarks/long_run.py
"""

import json
import subprocess
import sys
import tempfile
import time

import psutil
from provenance import provenance

from worldmodel.runs.folder import RunFolder

FLAGS = "--preset tiny --steps 2M --collect.capacity 50k --collect.envs 20 --collect.actions_per_update 100"


def main():
    with tempfile.TemporaryDirectory() as folder:
        run, sizes = RunFolder(f"{folder}/run"), {}
        flags = [*FLAGS.split(), "--save.every", "20k", "--save.log_every", "4k", "--out", run.path]
        with psutil.Popen(
            [sys.executable, "-m", "worldmodel", "explore", "dmc/cartpole", *flags], stdout=subprocess.DEVNULL
        ) as process:
            while process.poll() is None:
                sizes.setdefault(run.progress().steps // 200_000 * 200_000, process.memory_info().rss / 2**20)
                time.sleep(0.5)
        assert run.progress().steps == 2_000_000
    print(
        json.dumps(
            {"resident_mb_by_steps": {steps: round(size) for steps, size in sizes.items() if 0 < steps < 2e6}}
            | provenance(),
            indent=2,
        )
    )


if __name__ == "__main__":
    main()
