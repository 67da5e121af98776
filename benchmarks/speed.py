"""Our exploration beside SheepRL's `p2e_dv3_exploration`, end to end on walker, in alternating blocks.

    pip install -e ".[bench]"
    python benchmarks/speed.py [--shapes cpu pixels large] [--json]

Each side runs its own real training loop in a process of its own (speed_sides.py), and pauses
after every block of updates, so that all of them meet the same machine.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from provenance import provenance
from speed_sides import SHAPES

from tasks.workers import available_cores
from worldmodel.core.nn.compute import has_bfloat16


class Side:
    def __init__(self, name, shape, block, folder):
        began = time.perf_counter()
        self.log = (folder / f"{name}.log").open("w+")
        command = [sys.executable, str(Path(__file__).with_name("speed_sides.py")), name, shape, str(block)]
        self.process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log, text=True
        )
        self.facts = self.read()
        self.facts["start_up_seconds"] = time.perf_counter() - began
        self.blocks = []

    def read(self):
        if line := self.process.stdout.readline():
            return json.loads(line)
        self.log.seek(0)
        raise SystemExit(self.log.read()[-3000:])

    def run_block(self):
        print(file=self.process.stdin, flush=True)
        self.blocks.append(self.read())

    def close(self):
        self.process.kill()
        self.process.wait()
        self.log.close()

    def result(self):
        names = ("steps_per_second", "ms_per_update")
        medians = {name: statistics.median(block[name] for block in self.blocks) for name in names}
        return self.facts | medians | {"peak_memory_mb": self.blocks[-1]["peak_memory_mb"]}


def product_ceiling(device):
    """The best GFLOP/s of plain matrix products, at the precision that we train in."""
    dtype, best = torch.bfloat16 if has_bfloat16(device) else torch.float32, 0
    for size in (512, 1024, 8192 if device.type == "cuda" else 2048):
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        for _ in range(5):
            began = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            best = max(best, 2 * size**3 / (time.perf_counter() - began) / 1e9)
    return best


def measure(shape, arguments, device):
    # SheepRL gets every precision that the hardware has, and the best one counts.
    rivals = ["sheeprl-32-true", *(["sheeprl-bf16-mixed"] if has_bfloat16(device) else [])]
    block = arguments.block or (100 if device.type == "cuda" else SHAPES[shape]["cpu_block"])
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        sides = {}
        for name in ("ours-with-task", "ours", *rivals):
            print(f"{shape}: starting {name}", file=sys.stderr)
            sides[name] = Side(name, shape, block, Path(folder))
            stack.callback(sides[name].close)
        for _ in range(arguments.rounds):
            for side in sides.values():
                side.run_block()
        results = {name: side.result() for name, side in sides.items()}
    ceiling = product_ceiling(device)
    rival = max((results[name] for name in rivals), key=lambda result: result["steps_per_second"])
    for result in results.values():
        result["speedup"] = result["steps_per_second"] / rival["steps_per_second"]
        result["update_speedup"] = rival["ms_per_update"] / result["ms_per_update"]
        if "gflop_per_update" in result:
            result["share_of_ceiling"] = result["gflop_per_update"] / result["ms_per_update"] * 1e3 / ceiling
    return {"ceiling_gflops": ceiling, "updates_timed": block * arguments.rounds, "sides": results}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3, help="blocks that each side runs")
    parser.add_argument("--block", type=int, help="updates in a block")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(available_cores())
    about = provenance()
    shapes = {shape: measure(shape, arguments, device) for shape in arguments.shapes}
    first = shapes[arguments.shapes[0]]["sides"]
    if arguments.json:
        ratios = {
            "speedup_over_sheeprl": first["ours-with-task"]["speedup"],
            "speedup_without_task_update": first["ours"]["speedup"],
        }
        print(json.dumps(ratios | about | {"shapes": shapes}, indent=2))
        return
    for shape, measured in shapes.items():
        print(f"{shape}: matrix products reach {measured['ceiling_gflops']:.0f} GFLOP/s")
        for name, result in measured["sides"].items():
            print(f"  {name}: " + ", ".join(f"{key} {value:.4g}" for key, value in result.items()))


if __name__ == "__main__":
    main()
