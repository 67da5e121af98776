"""The demo: one reward-free exploration of cartpole, then three rewards."""

import dataclasses
from argparse import Namespace
from typing import Any

from tasks.physics.tolerance import tolerance
from worldmodel.api.explore import explore
from worldmodel.core.config_types import checked_count
from worldmodel.runs.overrides import gather, only_compute

_STEPS = 200_000


def park(physics: Any) -> float:
    """Park the cart at x = 1."""
    return float(tolerance(physics.cart_position(), bounds=(0.9, 1.1), margin=1))


def run_demo(arguments: Namespace) -> dict[str, Any]:
    preset, episodes = arguments.preset, checked_count("episodes", arguments.episodes, least=1)
    # The cpu preset on any hardware, since cartpole needs no more. So few updates would not repay compiling.
    defaults: dict[str, Any] = {} if preset == "tiny" else {"steps": _STEPS, "compute.compile": False}
    chosen = defaults | gather(arguments.config, arguments.settings)
    run = explore("dmc/cartpole", out=arguments.out, preset=preset or "cpu", **chosen)
    rewards = {}
    for name, policy in run.adapt(["swingup", "swingup_sparse", park], **only_compute(chosen)).items():
        rewards[name] = policy.summary(policy.evaluate(episodes))
        rewards[name]["random"] = dataclasses.asdict(policy.random_baseline(episodes))
    return {"path": str(run.path), "report": str(run.report()), "mlflow": run.info()["mlflow"], "rewards": rewards}
