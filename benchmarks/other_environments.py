"""Gymnasium's own environments: explored with no reward, then solved zero-shot.

    python benchmarks/other_environments.py [--cases Pendulum-v1] [--seed 0]

It resumes, and adds rows to benchmarks/results/other_environments.csv.
"""

import argparse
from pathlib import Path

from provenance import provenance
from zero_shot import RESULTS, add_row, explored_seconds

import worldmodel as wm
from worldmodel.core.config_types import parse_count


def backwards(physics):
    """HalfCheetah's own reward, with the direction reversed."""
    return -physics.data.qvel[0] - 0.1 * (physics.data.ctrl**2).sum()


CASES = {name: ["env"] for name in ("Pendulum-v1", "MountainCarContinuous-v0", "Acrobot-v1", "CartPole-v1")}
CASES["HalfCheetah-v5"] = ["env", backwards]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=parse_count, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/other"), help="where the run folders go")
    parser.add_argument("--results", type=Path, default=RESULTS.with_name("other_environments.csv"))
    arguments, about = parser.parse_args(), provenance()
    for case in arguments.cases:
        rewards, steps, seed = CASES[case], arguments.steps, arguments.seed
        run = wm.explore(case, out=arguments.out / f"{case}-{seed}", preset="cpu", steps=steps, seed=seed)
        for name, policy in run.adapt(rewards).items():
            evaluation = policy.evaluate()
            row = {"case": case, "reward": name, "steps": steps, "seed": seed, "mean": evaluation.mean}
            row |= dict(zip(("low", "high"), evaluation.ci95, strict=True))
            row |= {"random_policy": policy.random_baseline().mean, "forecast": policy.forecast.expected_return}
            add_row(arguments.results, row | {"explore_seconds": explored_seconds(run, steps)} | about)
            print(case, evaluation, flush=True)


if __name__ == "__main__":
    main()
