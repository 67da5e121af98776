"""Gymnasium's own environments, and dm_control from pictures: explored with no reward, then solved zero-shot.

    python benchmarks/other_environments.py [--cases Pendulum-v1 pixels] [--seed 0]

It resumes, and adds rows to benchmarks/results/other_environments.csv.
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


def backwards(physics):
    """HalfCheetah's own reward, with the direction reversed."""
    return -physics.data.qvel[0] - 0.1 * (physics.data.ctrl**2).sum()


CASES = {
    **{name: (name, ["env"], {}) for name in ("Pendulum-v1", "MountainCarContinuous-v0", "Acrobot-v1", "CartPole-v1")},
    "HalfCheetah-v5": ("HalfCheetah-v5", ["env", backwards], {}),
    "pixels": ("dmc/cartpole", ["swingup"], {"obs": "pixels", "size": 32}),
}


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
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=parse_count, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/other"), help="where the run folders go")
    parser.add_argument("--results", type=Path, default=RESULTS.with_name("other_environments.csv"))
    arguments, about = parser.parse_args(), provenance()
    for case in arguments.cases:
        (env, rewards, settings), steps, seed = CASES[case], arguments.steps, arguments.seed
        run = wm.explore(env, out=arguments.out / f"{case}-{seed}", preset="cpu", steps=steps, seed=seed, **settings)
        for name, policy in run.adapt(rewards).items():
            evaluation = policy.evaluate()
            row = {"case": case, "reward": name, "steps": steps, "seed": seed, "mean": evaluation.mean}
            row |= dict(zip(("low", "high"), evaluation.ci95, strict=True))
            row |= {"random_policy": policy.random_baseline().mean, "forecast": policy.forecast.expected_return}
            add_row(arguments.results, row | {"explore_seconds": explored_seconds(run, steps)} | about)
            print(case, evaluation, flush=True)
        if run.config.obs == "pixels":
            save_open_loop(run, run.path / "open_loop.png")


if __name__ == "__main__":
    main()
