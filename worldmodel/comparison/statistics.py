"""Results over seeds: interquartile means with bootstrap intervals (Agarwal et al. 2021)."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from worldmodel.comparison.jobs import Result
from worldmodel.evaluation.exploration_stats import ExplorationStats, audit
from worldmodel.evaluation.returns import bootstrap_interval


def interquartile_mean(values: Any, axis: int = 0) -> Any:
    from scipy import stats  # slow to import

    return stats.trim_mean(values, 0.25, axis=axis)


def spread(values: Sequence[float]) -> dict[str, Any]:
    return {"iqm": float(interquartile_mean(values)), "ci95": bootstrap_interval(values, interquartile_mean)}


def censored(values: Sequence[int | None], budgets: Sequence[int]) -> dict[str, Any]:
    """A seed that never succeeded counts as its whole budget, which makes the figures lower bounds."""
    solved = sum(value is not None for value in values)
    filled = [budget if value is None else value for value, budget in zip(values, budgets, strict=True)]
    lower_bound = len(values) - solved > len(values) // 4
    return spread(filled) | {"solved": solved, "seeds": len(values), "lower_bound": lower_bound}


def summarise(results: Sequence[Result], random: ExplorationStats) -> dict[str, Any]:
    """One explorer's figures: lists by seed, their `summary`, and the `audit`."""
    all_stats = [result.stats for result in results]
    by_seed: dict[str, Any] = {
        "first_success": [each.first_success for each in all_stats],
        "steps_to_success": [each.steps_to_success for each in all_stats],
        "steps": [each.steps for each in all_stats],
        "episodes": [len(each.returns) for each in all_stats],
        "coverage": [len(each.visits) for each in all_stats],
        "final_return": [each.final_return if np.isfinite(each.final_return) else None for each in results],
    }
    if all_stats[0].tv_share is not None:
        by_seed["tv_share"] = [each.tv_share for each in all_stats]
    rewards = {name: [each.returns[name] for each in results] for name in results[0].returns}
    measured = [name for name in ("coverage", "final_return", "tv_share") if None not in by_seed.get(name, [None])]
    summary = {name: spread(by_seed[name]) for name in measured}
    summary["first_success"] = censored(by_seed["first_success"], by_seed["episodes"])
    summary["steps_to_success"] = censored(by_seed["steps_to_success"], by_seed["steps"])
    summary["rewards"] = {name: spread(values) for name, values in rewards.items()}
    audits = [audit(each.stats, random, each.curves) for each in results]
    answers = {name: _typical([each[name] for each in audits]) for name in audits[0]}
    return by_seed | {"rewards": rewards, "label": results[0].label, "summary": summary, "audit": answers}


def _typical(answers: list[Any]) -> Any:
    given = [answer for answer in answers if answer is not None]
    return statistics.median_high(given) if given else None
