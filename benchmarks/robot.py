"""What a roboticist asks of one exploration: goals, pushing, a pose, a keep-out disc, a maze, and SAC in the model.

    pip install -e ".[bench]"
    python benchmarks/robot.py [--seeds 0 1 2] [--cases reach push pose avoid maze medium-maze sac]

It resumes explorations, and adds rows to benchmarks/results/robot.csv.
"""

import argparse
import itertools
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from numpy.linalg import norm
from provenance import provenance
from zero_shot import RESULTS, add_row

import worldmodel as wm

ARM = str(Path(__file__).parent.parent / "docs" / "arm.xml")
TIP_GOALS, PUCK_GOALS = (
    Box(np.float32([0.15, -0.25]), np.float32([0.4, 0.25])),
    Box(np.float32([0.2, -0.15]), np.float32([0.4, 0.25])),
)
POSE, FAR_SIDE, DISC, RADIUS, PUCK_START = [0.5, -0.6, 1.0], [0.33, 0.22], [0.41, 0.05], 0.07, [0.33, 0.05]
ENVIRONMENTS = {
    "arm": (ARM, {"steps": 200_000, "env_kwargs": {"episode_steps": 200}}),
    "maze": ("gymnasium_robotics:PointMaze_UMaze-v3", {"steps": 100_000}),
    "medium-maze": ("gymnasium_robotics:PointMaze_Medium-v3", {"steps": 200_000}),
    "sac": ("Pendulum-v1", {"steps": 60_000}),
}


def tip_to(observation, action, next_observation, goal=FAR_SIDE):
    return -norm(next_observation["sensors/tip"][:2] - goal)


def puck_to(observation, action, next_observation, goal):
    return -norm(next_observation["qpos/puck"][:2] - goal)


def posed(observation, action, next_observation):
    return -norm(next_observation["qpos"][:3] - POSE)


def in_disc(observation, action, next_observation):
    return norm(next_observation["sensors/tip"][:2] - DISC) < RADIUS


def judged(run, reward, episodes, evaluation=None, **options):
    began = time.perf_counter()
    policy = run.adapt(reward, **options)
    seconds = time.perf_counter() - began
    result = policy.evaluate(episodes, measures={"reward": reward}, **evaluation or {})
    errors = np.abs(result.measures["reward"])
    speeds = [norm(each["qvel"][:3]) for episode in result.trajectories for each in episode.observations[-25:]]
    figures = {"median error": np.median(errors), "speed": np.mean(speeds), "adapt seconds": seconds}
    return figures, errors, result


def reach(run):
    return judged(run, tip_to, 50, goals=TIP_GOALS)[0]


def push(run):
    """The arm starts on one side of the puck. It must go round it for the goals that are not ahead."""
    figures, errors, result = judged(run, puck_to, 100, goals=PUCK_GOALS)
    near, ahead = errors < 0.05, np.array(result.goals)[:, 1] > PUCK_START[1]
    return figures | {"within 5 cm": near.mean(), "within 5 cm, of goals ahead": near[ahead].mean()}


def pose(run):
    return judged(run, posed, 10)[0]


def avoid(run):
    figures, _, result = judged(run, tip_to, 40, avoid=in_disc)
    unconstrained = run.adapt(tip_to, preset="preview").evaluate(40, avoid=in_disc)
    return figures | {"violations": result.violation_rate, "violations without avoid": unconstrained.violation_rate}


def maze(run):
    def arrived(observation, action, seen):
        return norm(seen["achieved_goal"] - seen["desired_goal"]) <= 0.45

    return {"success": run.adapt("env").evaluate(100, success=arrived).success_rate}


def sac(run):
    from stable_baselines3 import SAC
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    options = {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}, "device": "cpu"}
    agent = SAC("MlpPolicy", run.imagined_env("env"), seed=run.config.seed, **options).learn(10_000)
    real = Monitor(gymnasium.make("Pendulum-v1"))
    real.reset(seed=0)
    return {"real return": evaluate_policy(agent, real, 20)[0]}


CASES = {"reach": reach, "push": push, "pose": pose, "avoid": avoid, "maze": maze, "medium-maze": maze, "sac": sac}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/robot"), help="where the run folders go")
    parser.add_argument("--results", type=Path, default=RESULTS.with_name("robot.csv"))
    arguments, about = parser.parse_args(), provenance()
    for seed, case in itertools.product(arguments.seeds, arguments.cases):
        env, settings = ENVIRONMENTS[name := case if case in ENVIRONMENTS else "arm"]
        run = wm.explore(env, out=arguments.out / f"{name}-{seed}", preset="cpu", seed=seed, **settings)
        for figure, value in (figures := CASES[case](run)).items():
            add_row(arguments.results, {"case": case, "seed": seed, "figure": figure, "value": float(value)} | about)
        print(case, seed, {name: float(value) for name, value in figures.items()}, flush=True)


if __name__ == "__main__":
    main()
