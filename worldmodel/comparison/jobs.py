"""One explorer with one seed in one environment: explore, then measure. Doing a job again resumes it."""

import os
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from tasks.coverage import CellOf
from tasks.environments import Factory
from tasks.errors import UserError
from tasks.rewards import RewardLike
from worldmodel.experiment import launch, request
from worldmodel.experiment.explorer_module import Plan
from worldmodel.experiment.run import Run
from worldmodel.experiment.survey import Survey, survey_run
from worldmodel.progress import be_quiet
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.settings import only_compute


class Job(NamedTuple):
    env: str | Factory
    env_kwargs: Any
    out: Path
    preset: str | None
    settings: dict[str, Any]
    rewards: list[RewardLike]
    coverage: CellOf | None
    group: dict[str, str]

    def prepare(self) -> tuple[Plan, dict[str, Any], str]:
        folder = RunFolder(self.out)
        return request.prepare(
            self.env, self.env_kwargs, folder, request.choose(folder, self.preset, None, self.settings)
        )


class Result(NamedTuple):
    survey: Survey
    curves: list[dict[str, float]]
    returns: dict[str, float]
    """Of the policy that was adapted to each reward."""
    label: str | None

    @property
    def final_return(self) -> float:
        """The environment's own, over the last tenth of the episodes."""
        return statistics.fmean(self.survey.returns[-max(len(self.survey.returns) // 10, 1) :])


def do(job: Job) -> Result:
    plan, entries, description = job.prepare()
    launch.lead(plan, entries | {"group": job.group}, description)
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
    return Result(survey_run(run.site, job.coverage), run.metrics(), returns, label)


def do_elsewhere(job: Job, folder: str, tracking_uri: str | None) -> Result:
    """In a process that began without the caller's folder and environment."""
    os.chdir(folder)
    if tracking_uri:
        os.environ["MLFLOW_TRACKING_URI"] = tracking_uri
    be_quiet()
    return do(job)
