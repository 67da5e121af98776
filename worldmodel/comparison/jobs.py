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
from worldmodel.exploration.base import ExplorationSpec
from worldmodel.exploration.spec import choose, prepare
from worldmodel.progress import be_quiet
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.overrides import only_compute


class Job(NamedTuple):
    env: str | Factory
    env_kwargs: Any
    out: Path
    preset: str | None
    settings: dict[str, Any]
    rewards: list[RewardLike]
    coverage: CellOf | None
    group: dict[str, str]

    def prepare(self) -> tuple[ExplorationSpec, dict[str, Any], str]:
        folder = RunFolder(self.out)
        return prepare(self.env, self.env_kwargs, folder, choose(folder, self.preset, None, self.settings))


class Result(NamedTuple):
    stats: ExplorationStats
    curves: list[dict[str, float]]
    returns: dict[str, float]
    """Of the policy that was adapted to each reward."""
    label: str | None

    @property
    def final_return(self) -> float:
        """The environment's own, over the last tenth of the episodes."""
        return statistics.fmean(self.stats.returns[-max(len(self.stats.returns) // 10, 1) :])


def do(job: Job) -> Result:
    spec, entries, description = job.prepare()
    lead(spec, entries | {"group": job.group}, description)
    run, policies = Run(job.out, job.env), {}
    if job.rewards:
        compute = only_compute(job.settings)
        try:
            stored = [run.policy(reward, at=run.info()["steps"], **compute) for reward in job.rewards]
            policies = {policy.name: policy for policy in stored}
        except UserError:
            policies = run.adapt(job.rewards, **compute)
    returns = {name: policy.evaluate().mean for name, policy in policies.items()}
    label = next((policy.label for policy in policies.values()), None)
    return Result(exploration_stats(run.context, job.coverage), run.metrics(), returns, label)


def do_elsewhere(job: Job, folder: str, tracking_uri: str | None) -> Result:
    """In a process that began without the caller's folder and environment."""
    os.chdir(folder)
    if tracking_uri:
        os.environ["MLFLOW_TRACKING_URI"] = tracking_uri
    be_quiet()
    return do(job)
