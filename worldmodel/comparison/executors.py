"""Doing a comparison's jobs: in this process, in local worker processes or on a Ray cluster.

Doing a job again resumes it, so a job whose worker is lost is given to another.
"""

import os
import signal
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch

from tasks.coverage import CellOf
from tasks.envs.registry import Factory
from tasks.errors import RunError, UserError
from tasks.rewards.base import RewardLike
from tasks.workers import ONE_THREAD, Process, WorkerLost, ready
from worldmodel.api.explore import lead
from worldmodel.api.run import Run
from worldmodel.comparison.results import Result
from worldmodel.evaluation.exploration_stats import exploration_stats
from worldmodel.exploration.prepare import prepare
from worldmodel.exploration.spec import ResolvedConfig, resolve
from worldmodel.process import LOW_SPIN
from worldmodel.progress import be_quiet, say
from worldmodel.runs.adaptations import names_apart
from worldmodel.runs.folder import RunFolder
from worldmodel.runs.overrides import only_compute
from worldmodel.tracking.backend import DESTINATION
from worldmodel.training.signals import Interrupted, deferred_signals

_TRIES, _GPUS = 4, "CUDA_VISIBLE_DEVICES"
Done = Iterator[tuple[int, Result | Exception]]
"""Each job's number, with its result or what ended it. One failure does not stop the others."""


class Job(NamedTuple):
    """One explorer with one seed in one environment."""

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


def do(job: Job) -> Result:
    spec, entries, description = prepare(RunFolder(job.out), job.resolve())
    lead(spec, entries | {"group": job.group}, description)
    return measure(Run(job.out, job.env), job.rewards, job.coverage, only_compute(job.settings))


def measure(run: Run, rewards: list[RewardLike], cell: CellOf | None, compute: dict[str, Any]) -> Result:
    """The run is adapted to the rewards, unless it has their policies."""
    policies = {}
    if rewards:
        try:
            stored = [run.policy(reward, at=run.info()["steps"], **compute) for reward in rewards]
            policies = dict(zip(names_apart(policy.name for policy in stored), stored, strict=True))
        except UserError:
            policies = run.adapt(rewards, **compute)
    returns = {name: policy.evaluate().mean for name, policy in policies.items()}
    label = next((policy.label for policy in policies.values()), None)
    return Result(exploration_stats(run.context, cell), run.metrics(), returns, label)


def do_elsewhere(job: Job, folder: str, variables: dict[str, str]) -> Result:
    """Do a job in a Ray worker, which began without the caller's working folder and MLflow settings."""
    os.chdir(folder)
    os.environ.update(variables)
    be_quiet()
    return do(job)


def here(jobs: list[Job]) -> Done:
    for number, job in enumerate(jobs):
        try:
            yield number, do(job)
        except (RunError, UserError) as error:
            yield number, error


def in_processes(jobs: list[Job], count: int, on_gpu: bool) -> Done:
    waiting, tries = deque(range(len(jobs))), Counter[int]()
    idle: list[Process] = []
    busy: dict[Process, int] = {}
    gpus, gpu_of = visible_gpus() if on_gpu else [], dict[Process, str | None]()

    def start() -> Process:
        """Give a new worker the GPU that the fewest others use."""
        gpu = min(gpus, key=[gpu_of[each] for each in busy].count, default=None)
        variables = ONE_THREAD | LOW_SPIN
        worker = Process(cloudpickle.dumps(_Worker), variables=variables | ({_GPUS: gpu} if gpu else {}))
        gpu_of[worker] = gpu
        return worker

    with deferred_signals() as interruption:
        try:
            while busy or (waiting and not interruption.number):
                while waiting and len(busy) < count and not interruption.number:
                    worker, number = idle.pop() if idle else start(), waiting.popleft()
                    worker.send(cloudpickle.dumps(jobs[number]))
                    busy[worker] = number
                for worker in ready(busy, timeout=0.5):
                    number = busy.pop(worker)
                    try:
                        result = worker.receive()
                    except (RuntimeError, UserError) as error:
                        worker.close()
                        tries[number] += 1
                        if isinstance(error, WorkerLost) and tries[number] < _TRIES:
                            waiting.append(number)
                        else:
                            yield number, error
                    else:
                        idle.append(worker)
                        if result:
                            yield number, result
                for worker in busy if interruption.number else ():
                    worker.signal(signal.SIGTERM)
        finally:
            for worker in [*idle, *busy]:
                worker.close()
    if interruption.number:
        say("Stopped and saved. The same command goes on from there.")
        raise Interrupted(interruption.number)


def visible_gpus() -> list[str]:
    """This process's GPUs, as CUDA_VISIBLE_DEVICES names them."""
    count = torch.cuda.device_count()
    return os.environ[_GPUS].split(",")[:count] if _GPUS in os.environ else list(map(str, range(count)))


def on_ray(jobs: list[Job], address: str, gpus: float) -> Done:
    """Every node needs this package, and the working folder and the runs' folder at the same paths."""
    try:
        import ray
    except ImportError as error:
        raise UserError("--ray needs an extra: pip install ray.") from error
    own = not ray.is_initialized()
    try:
        if own:
            ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise UserError(f"No Ray cluster answers at {address}: {error}") from error
    remote = ray.remote(num_cpus=1, num_gpus=gpus, max_retries=_TRIES)(do_elsewhere)
    context = str(Path.cwd()), {name: os.environ[name] for name in DESTINATION if name in os.environ}
    pending = {remote.remote(job, *context): number for number, job in enumerate(jobs)}
    try:
        while pending:
            (done,), _ = ray.wait(list(pending))
            try:
                yield pending[done], ray.get(done)
            except ray.exceptions.RayError as error:
                yield pending[done], getattr(error, "cause", error)
            del pending[done]
    finally:
        if own:
            ray.shutdown()


class _Worker:
    def __call__(self, job: bytes) -> Result | None:
        be_quiet()
        try:
            return do(cloudpickle.loads(job))
        except Interrupted:
            return None

    def close(self) -> None:
        pass
