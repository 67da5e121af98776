"""The returns of some episodes, with their uncertainty."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from worldmodel.report.tables import facts_table


@dataclass(frozen=True)
class Evaluation:
    reward: str
    label: str
    """zero-shot, few-shot, supervised, or random for the baseline."""
    planner: str
    mean: float
    ci95: tuple[float, float]
    """A bootstrap interval for the mean over episodes. It says nothing about other seeds of exploration."""
    returns: list[float]
    ms_per_action: float

    @classmethod
    def of(cls, reward: str, label: str, planner: str, returns: list[float], seconds: float) -> "Evaluation":
        return cls(
            reward, label, planner, statistics.mean(returns), bootstrap_interval(returns), returns, seconds * 1e3
        )

    def _repr_html_(self) -> str:
        facts = {"reward": self.reward, "result": self.label, "planner": self.planner, "episodes": len(self.returns)}
        return facts_table(facts | {"mean return": self.mean, "95% interval": "{:.4g} to {:.4g}".format(*self.ci95)})

    def __str__(self) -> str:
        low, high = self.ci95
        return (
            f"{self.reward}: {self.mean:.4g} (95% interval {low:.4g} to {high:.4g}, "
            f"{len(self.returns)} episodes, {self.label}, {self.planner})"
        )


def bootstrap_interval(values: Sequence[float], statistic: Callable[..., object] = np.mean) -> tuple[float, float]:
    from scipy import stats  # slow to import

    if min(values) == max(values):
        return values[0], values[0]
    result = stats.bootstrap((values,), statistic, method="percentile", batch=500, rng=np.random.default_rng(0))
    return float(result.confidence_interval.low), float(result.confidence_interval.high)
