"""Explore, adapt and evaluate over domains, seeds and explorers. Stop it at any time; the same command goes on.

    python benchmarks/zero_shot.py --steps 200k --domains walker --seeds 0 1 2 --planners actor

It adds a row for each task, seed, explorer and planner to the results file, and passes over rows that
are there. Several copies may run side by side on different runs. `tables.py` turns the file into docs.
"""

import argparse
import csv
import itertools
import json
import resource
import time
from pathlib import Path

import filelock
from provenance import provenance

import worldmodel as wm
from worldmodel.core.config_types import parse_count
from worldmodel.runs.config import Config

RESULTS = Path(__file__).parent / "results" / "zero_shot.csv"
TASKS = {
    "walker": ["stand", "walk", "run", "flip"],
    "cartpole": ["balance", "balance_sparse", "swingup", "swingup_sparse"],
    "pendulum": ["swingup"],
    "ball_in_cup": ["catch"],
    "reacher": ["easy", "hard"],
    "cheetah": ["run", "run_backward", "flip", "flip_backward"],
    "hopper": ["stand", "hop"],
    "quadruped": ["walk", "run", "stand", "jump"],
    "acrobot": ["swingup"],
    "finger": ["spin"],
    "finger-turn_easy": ["turn_easy", "turn_hard"],
    "humanoid": ["stand"],
}
"""By the scene that is explored. Finger's spinning and turning differ in their dynamics and observations."""
DEFAULT = Config().explorer
KEY = ("domain", "task", "steps", "explorer", "seed", "shots", "planner")


def read_rows(path=RESULTS):
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def add_row(path, row):
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{path}.lock"), path.open("a", newline="") as file:
        writer = csv.DictWriter(file, list(row), lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow({name: f"{value:.4g}" if isinstance(value, float) else value for name, value in row.items()})


def policies_for(run, rewards, arguments):
    """The stored ones if all are there, else new ones, with the seconds that they took."""
    which = {"at": arguments.steps, "shots": arguments.shots}
    try:
        return {policy.name: policy for policy in (run.policy(reward, **which) for reward in rewards)}, None
    except wm.UserError:
        began = time.perf_counter()
        return run.adapt(rewards, **which, compute=arguments.compute), time.perf_counter() - began


def explored_seconds(run, steps):
    """From the run's own throughput curve, so that it also covers runs that were stopped and resumed."""
    rows = [{"steps": 0}, *(row for row in run.metrics() if row["steps"] <= steps)]
    return sum((b["steps"] - a["steps"]) / b["speed/steps_per_second"] for a, b in itertools.pairwise(rows))


def measure(domain, explorer, seed, arguments, about):
    rewards = {task.rpartition(":")[2]: task for task in arguments.tasks or TASKS[domain]}
    done = {tuple(row[name] for name in KEY) for row in read_rows(arguments.results)}
    keys = [
        dict(zip(KEY, (domain, task, arguments.steps, explorer, seed, arguments.shots, planner), strict=True))
        for planner in arguments.planners
        for task in rewards
    ]
    keys = [key for key in keys if tuple(map(str, key.values())) not in done]
    if not keys:
        return
    out = arguments.out / f"{domain}-{explorer}-{seed}"
    settings = {"steps": arguments.steps, "explorer": explorer, "seed": seed, "compute": arguments.compute}
    run = wm.explore(f"dmc/{domain}", out=out, preset=arguments.preset, **settings)
    policies, adapt_seconds = policies_for(run, list(rewards.values()), arguments)
    for key in keys:
        policy = run.policy(rewards[key["task"]], planner=key["planner"], at=arguments.steps, shots=arguments.shots)
        evaluation, outlook = policy.evaluate(arguments.episodes), policies[key["task"]].forecast
        measured = {
            "mean": evaluation.mean,
            "low": evaluation.ci95[0],
            "high": evaluation.ci95[1],
            "episodes": arguments.episodes,
            "forecast": outlook.expected_return,
            "forecast_low": outlook.expected_low,
            "forecast_high": outlook.expected_high,
            "warned": int(bool(outlook.warning)),
            "values": outlook.values,
            "rollout_error": outlook.rollout_error,
            "rewarded_share": outlook.rewarded_share,
            "reward_error": outlook.reward_error,
            "disagreement": outlook.disagreement,
            "ms_per_action": evaluation.ms_per_action,
            "explore_seconds": explored_seconds(run, arguments.steps),
            "adapt_seconds": adapt_seconds,
            "peak_memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
            "preset": arguments.preset,
        }
        add_row(arguments.results, key | measured | about)
        print(domain, explorer, seed, evaluation, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=parse_count, default=500_000)
    parser.add_argument("--domains", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--tasks", nargs="+", help="other rewards than the domain's benchmark ones")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--explorers", nargs="+", default=[DEFAULT, "plan2explore", "random"])
    parser.add_argument("--planners", nargs="+", default=["actor", "mpc"])
    parser.add_argument("--shots", type=int, default=0)
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--preset", default="cpu")
    parser.add_argument("--compute", type=json.loads, default={}, help='such as {"compile": false}')
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), help="where the run folders go")
    parser.add_argument("--results", type=Path, default=RESULTS)
    arguments, about = parser.parse_args(), provenance()
    for domain, seed, explorer in itertools.product(arguments.domains, arguments.seeds, arguments.explorers):
        measure(domain, explorer, seed, arguments, about)


if __name__ == "__main__":
    main()
