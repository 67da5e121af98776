"""One explorer with one seed in one environment: explore, then measure. Doing a job again resumes it."""

import os
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from tasks.coverage import CellOf
from tasks.envs.registry import Factory
from tasks.errors import UserError
from tasks.rewards.base import RewardLike
from worldmodel.api.explore import lead
from worldmodel.api.run import Run
from worldmodel.evaluation.exploration_stats import ExplorationStats, exploration_stats
from worldmodel.exploration.spec import ResolvedConfig, prepare, resolve
from worldmodel.progress import be_quiet
from worldmodel.runs.adaptations import names_apart
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.overrides import only_compute


class Job(NamedTuple):
    env: str | Factory
    env_kwargs: Any
    out: Path
    preset: str
    settings: dict[str, Any]
    rewards: list[RewardLike]
    coverage: CellOf | None
    group: dict[str, str]

    def resolve(self) -> ResolvedConfig:
        return resolve(self.env, RunFolder(self.out), self.preset, self.settings, self.env_kwargs)


class Result(NamedTuple):
    stats: ExplorationStats
    curves: list[dict[str, float]]
    returns: dict[str, float]
    """The mean return of the policy that was adapted to each reward."""
    label: str | None

    @property
    def final_return(self) -> float:
        """The mean of the environment's own return over the last tenth of the episodes."""
        return statistics.fmean(self.stats.returns[-max(len(self.stats.returns) // 10, 1) :])


def do(job: Job) -> Result:
    spec, entries, description = prepare(RunFolder(job.out), job.resolve())
    lead(spec, entries | {"group": job.group}, description)
    run, policies = Run(job.out, job.env), {}
    if job.rewards:
        compute = only_compute(job.settings)
        try:
            stored = [run.policy(reward, at=run.info()["steps"], **compute) for reward in job.rewards]
            policies = dict(zip(names_apart(policy.name for policy in stored), stored, strict=True))
        except UserError:
            policies = run.adapt(job.rewards, **compute)
    returns = {name: policy.evaluate().mean for name, policy in policies.items()}
    label = next((policy.label for policy in policies.values()), None)
    return Result(exploration_stats(run.context, job.coverage), run.metrics(), returns, label)


def do_elsewhere(job: Job, folder: str, variables: dict[str, str]) -> Result:
    """Do a job in a Ray worker, which began without the caller's working folder and MLflow settings."""
    os.chdir(folder)
    os.environ.update(variables)
    be_quiet()
    return do(job)
