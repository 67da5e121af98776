"""What some episodes earned and achieved, with the uncertainty."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tasks.episodes import Episode
from worldmodel.report.tables import facts_table, outcome_cells


@dataclass(frozen=True)
class Evaluation:
    """What a policy earned and achieved over some episodes."""

    reward: str
    """The reward's name."""
    label: str
    """zero-shot, few-shot, offline, steered, supervised, or random for the baseline."""
    planner: str
    """actor, mpc or random."""
    mean: float
    """The mean return."""
    ci95: tuple[float, float]
    """A bootstrap interval for the mean over episodes. It says nothing about other seeds of exploration."""
    returns: list[float]
    """Each episode's return."""
    ms_per_action: float
    """The policy's time for one action, shared between the episodes that ran together."""
    lengths: list[int]
    """Each episode's length, in simulator steps."""
    terminated: float
    """The share of the episodes that terminated, and did not just run out of time."""
    steps: int
    """The steps of exploration that the policy was adapted from."""
    env: str | None
    """The environment's name, if it is not the explored one."""
    goals: list[list[float]] | None = None
    """Each episode's goal, at its last step."""
    successes: list[bool] | None = None
    """Whether `success` held at each episode's last step."""
    success_rate: float | None = None
    """Their share."""
    success_ci95: tuple[float, float] | None = None
    """Wilson's interval for it."""
    violations: list[bool] | None = None
    """Whether `avoid` held at any step of each episode."""
    violation_rate: float | None = None
    """Their share."""
    violation_ci95: tuple[float, float] | None = None
    """Wilson's interval for it."""
    measures: dict[str, list[float]] = field(default_factory=dict)
    """Each measure's value at each episode's last step."""
    trajectories: list[Episode] = field(default_factory=list, repr=False, compare=False)
    """The episodes themselves."""
    trajectories_file: str | None = field(default=None, compare=False)
    """The name of their copy in the policy's folder, as plain arrays."""

    def as_record(self) -> dict[str, Any]:
        """All that JSON can hold."""
        return {name: value for name, value in vars(self).items() if name != "trajectories"}

    def _repr_html_(self) -> str:
        facts = {"reward": self.reward, "result": self.label, "planner": self.planner, "episodes": len(self.returns)}
        facts |= {"mean length": statistics.fmean(self.lengths), "terminated": f"{self.terminated:.0%}"}
        facts |= {"explored steps": self.steps} | ({"other environment": self.env} if self.env else {})
        facts |= {"mean return": self.mean, "95% interval": "{:.4g} to {:.4g}".format(*self.ci95)}
        return facts_table(facts | outcome_cells(self.as_record()))

    def __str__(self) -> str:
        (low, high), length = self.ci95, statistics.fmean(self.lengths)
        return (
            f"{self.reward}: {self.mean:.4g} (95% interval {low:.4g} to {high:.4g}; "
            f"{len(self.returns)} episodes of {length:,.0f} steps, {self.terminated:.0%} terminated; "
            f"{self.label} from {self.steps:,} steps, {self.planner}{f', on {self.env}' if self.env else ''})"
        ) + "".join(f"; {name} {value}" for name, value in outcome_cells(self.as_record()).items())


def bootstrap_interval(values: Sequence[float], statistic: Callable[..., object] = np.mean) -> tuple[float, float]:
    from scipy import stats  # slow to import

    if min(values) == max(values):
        return values[0], values[0]
    result = stats.bootstrap((values,), statistic, method="percentile", batch=500, rng=np.random.default_rng(0))
    return float(result.confidence_interval.low), float(result.confidence_interval.high)


def wilson_interval(outcomes: Sequence[bool]) -> tuple[float, float]:
    """For a share. Unlike the bootstrap's, it has a width where all outcomes are alike."""
    from scipy import stats

    low, high = stats.binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    return float(low), float(high)
