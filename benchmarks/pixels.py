"""dm_control from pictures alone: explored with no reward, then solved zero-shot.

    python benchmarks/pixels.py [--domains cartpole] [--size 32] [--steps 250k] [--seed 0]

It resumes, adds rows to benchmarks/results/pixels.csv, and leaves `open_loop.png` in each run's folder.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from provenance import provenance
from zero_shot import RESULTS, add_row, explored_seconds

import worldmodel as wm
from worldmodel.core.config_types import parse_count
from worldmodel.evaluation.open_loop import open_loop

TASKS = {"cartpole": "swingup", "ball_in_cup": "catch", "walker": "walk"}


def save_open_loop(run, path):
    """Every second frame that the model predicts from actions alone, under the truth, and its error by horizon."""
    store = run.context.folder.episodes()
    result = open_loop(run.model, list(store.read(start=len(store) - 8)))
    rows = [np.hstack(each[:24:2].reshape(-1, *run.context.folder.spaces.observation.shape)) for each in result[:2]]
    Image.fromarray(np.vstack(rows).clip(0, 255).astype(np.uint8).repeat(2, 0).repeat(2, 1)).save(path)
    for ahead in (1, 5, 10, 20, 40):
        print(
            f"{ahead} ahead: error {result.error[ahead - 1]:.2f}, of no change {result.unchanged_error[ahead - 1]:.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--domains", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--steps", type=parse_count, default=250_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/pixels"), help="where the run folders go")
    parser.add_argument("--results", type=Path, default=RESULTS.with_name("pixels.csv"))
    arguments, about = parser.parse_args(), provenance()
    settings = {name: getattr(arguments, name) for name in ("size", "steps", "seed")}
    for domain in arguments.domains:
        out = arguments.out / f"{domain}-{arguments.size}-{arguments.seed}"
        run = wm.explore(f"dmc/{domain}", out=out, preset="cpu", obs="pixels", **settings)
        policy = run.adapt(TASKS[domain])
        evaluation = policy.evaluate()
        row = {"domain": domain, "task": TASKS[domain], **settings, "mean": evaluation.mean}
        row |= dict(zip(("low", "high"), evaluation.ci95, strict=True))
        row |= {"random_policy": policy.random_baseline().mean, "forecast": policy.forecast.expected_return}
        row |= {"values": policy.forecast.values, "explore_seconds": explored_seconds(run, arguments.steps)}
        add_row(arguments.results, row | about)
        print(domain, evaluation, flush=True)
        save_open_loop(run, run.path / "open_loop.png")


if __name__ == "__main__":
    main()
