"""Start this node's ranks of a DDP run, and see them to their end.

They are workers of ours, because Lightning's own launcher would run the user's script again in each.
"""

import os
import signal
import socket
from contextlib import ExitStack, closing
from functools import partial

import cloudpickle
import torch
from torch import distributed

from tasks.errors import RunError, UserError
from tasks.workers import Process, available_cores, ready
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.exploration.base import ExplorationSpec
from worldmodel.exploration.train import train
from worldmodel.process import LOW_SPIN
from worldmodel.runs.config import Config
from worldmodel.tracking.background import Tracker
from worldmodel.training.signals import deferred_signals


def node_rank(config: Config) -> int:
    """This node's number. It also checks that the node has its GPUs and can find the others."""
    if config.compute.resolve_device().type == "cuda" and config.devices > torch.cuda.device_count():
        raise UserError(f"--devices is {config.devices}, but there are {torch.cuda.device_count()} GPUs.")
    if config.nodes == 1:
        return 0
    rank = os.environ.get("NODE_RANK", os.environ.get("SLURM_NODEID", ""))
    if not (rank.isdecimal() and int(rank) < config.nodes and {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()):
        raise UserError(
            f"With --nodes {config.nodes}, run the same command on each node, with MASTER_ADDR and MASTER_PORT naming "
            f"the first, and NODE_RANK (or Slurm's SLURM_NODEID) from 0 to {config.nodes - 1}."
        )
    return int(rank)


def train_ranks(spec: ExplorationSpec, node: int, tracker: Tracker | None) -> int:
    """Run `train` in a process for each of this node's ranks. Returns the signal that stopped them early, or 0."""
    config = spec.config
    shared = LOW_SPIN | {"NODE_RANK": str(node), "WORLD_SIZE": str(config.devices * config.nodes)}
    if config.nodes == 1:
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
    threads = config.compute.threads or max(available_cores() // config.devices // 2, 1)
    shared["OMP_NUM_THREADS"] = str(threads)  # or Lightning chooses a number of its own
    spec = spec._replace(config=config.override({"compute.threads": threads}))
    with ExitStack() as stack:
        interruption, running, numbers = stack.enter_context(deferred_signals()), [], []
        for local in range(config.devices):
            dist = DistributedContext(node * config.devices + local, config.devices * config.nodes)
            rank = Process(cloudpickle.dumps(partial(_Rank, spec, dist)), None, shared | {"LOCAL_RANK": str(local)})
            running.append(stack.enter_context(closing(rank)))
            rank.send()
        while running:
            for rank in ready(running, timeout=1):
                running.remove(rank)
                numbers.append(rank.receive())
            for rank in running if interruption.number else ():
                rank.signal(signal.Signals(interruption.number))
            if tracker:
                tracker.update()
    return int(max(numbers))


class _Rank:
    def __init__(self, spec: ExplorationSpec, dist: DistributedContext) -> None:
        self._spec, self._dist = spec, dist

    def __call__(self) -> int:
        on_gpu = self._spec.config.compute.resolve_device().type == "cuda"
        if on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        try:
            backend = "nccl" if on_gpu else "gloo"
            distributed.init_process_group(backend, rank=self._dist.rank, world_size=self._dist.world_size)
            return train(self._spec, self._dist, None)
        except RuntimeError as error:
            if isinstance(error, distributed.DistError) or "gloo" in str(error):
                raise RunError(f"Rank {self._dist.rank} lost the others: {error}") from error
            raise

    def close(self) -> None:
        if distributed.is_initialized():
            distributed.destroy_process_group()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
