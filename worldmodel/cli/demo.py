"""The demo: one reward-free exploration of cartpole, then three rewards."""

import dataclasses
from typing import Any

from tasks.rewards.builtin import tolerance
from worldmodel.api.explore import explore
from worldmodel.runs.overrides import gather, only_compute

_STEPS = 200_000


def park(physics: Any) -> float:
    """Park the cart at x = 1."""
    return float(tolerance(physics.cart_position(), bounds=(0.9, 1.1), margin=1))


def run_demo(
    out: str, episodes: int, preset: str | None, config: str | None, settings: dict[str, Any]
) -> dict[str, Any]:
    # The cpu preset on any hardware, since cartpole needs no more. So few updates would not repay compiling.
    defaults: dict[str, Any] = {} if preset == "tiny" else {"steps": _STEPS, "compute.compile": False}
    chosen = defaults | gather(config, settings)
    run = explore("dmc/cartpole", out=out, preset=preset or "cpu", **chosen)
    rewards = {
        name: policy.summary(policy.evaluate(episodes))
        | {"random": dataclasses.asdict(policy.random_baseline(episodes))}
        for name, policy in run.adapt(["swingup", "swingup_sparse", park], **only_compute(chosen)).items()
    }
    return {"path": str(run.path), "report": str(run.report()), "mlflow": run.info()["mlflow"], "rewards": rewards}
