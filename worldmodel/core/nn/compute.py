"""How the one implementation runs: device, threads, precision and compiled steps."""

import ctypes
import functools
import os
import platform
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, ParamSpec, TypeVar

import torch
from torch import Tensor

from tasks.errors import UserError
from tasks.workers import available_cores
from worldmodel.core.config_types import Count, Positive, Size

P = ParamSpec("P")
R = TypeVar("R")
_PRODUCT_SIZE_PER_THREAD = 3_000_000


@dataclass(frozen=True)
class ComputeSettings:
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of hidden layers' products. `auto` is bfloat16 where the hardware has it."""
    compile: bool = True
    threads: Size | None = None
    """By default as many as the products are large enough to keep busy: one for the cpu preset's exploration."""
    workers: Count | None = None
    """Processes that step environments and relabel; 0 uses this one. By default it follows the cores."""
    worker_timeout: Positive = 300
    """Seconds after which a worker that has not finished one round of actions counts as hung."""
    memory: Size | None = None
    """Bytes that a run may plan on, such as 8000M. By default what is free. Pictures that do not fit go to disk."""

    def resolve_device(self) -> torch.device:
        if self.device == "cuda" and not torch.cuda.is_available():
            raise UserError("compute.device is cuda, but torch finds no GPU.")
        if self.device == "cpu" or not torch.cuda.is_available():
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())

    def processes(self, reserved: int, sharers: int = 1) -> int:
        """How many workers to start with one of `sharers` shares of the cores, `reserved` of which have other work."""
        if self.workers is not None:
            return self.workers
        cores = available_cores() // sharers
        return min(cores - reserved, 16) if cores > 1 else 0


class _Mode:
    bfloat16 = False
    compile = False


_mode = _Mode()


@contextmanager
def compute_context(settings: ComputeSettings, seed: int, product_size: int = 0) -> Iterator[torch.device]:
    """Run the fast path, from a seed, and afterwards leave torch as the caller had it.

    `product_size` is the multiplications in the work's typical matrix product.
    """
    device = settings.resolve_device()
    before = _mode.bfloat16, _mode.compile, torch.get_num_threads()
    _mode.bfloat16 = settings.precision == "bfloat16" or (settings.precision == "auto" and has_bfloat16(device))
    _mode.compile = settings.compile
    torch.set_num_threads(settings.threads or min(max(product_size // _PRODUCT_SIZE_PER_THREAD, 1), available_cores()))
    _keep_freed_memory()
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
            if settings.compile:
                _configure_compiler(stack)
            torch.manual_seed(seed)
            yield device
    finally:
        _mode.bfloat16, _mode.compile, threads = before
        torch.set_num_threads(threads)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def fast_product(x: Tensor, weight: Tensor) -> Tensor:
    return x.bfloat16() @ weight.bfloat16() if _mode.bfloat16 else x @ weight


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Under `compute_context`, run `function` as one compiled graph of static shapes.

    Single steps are compiled, not the loops over time: unrolled loops take minutes to compile.
    Random numbers are arguments, so that compiled and eager code draw the same ones.
    """
    graph = functools.cache(lambda: torch.compile(function, fullgraph=True, dynamic=False))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        # Without gradients (acting, encoding) shapes vary and calls are few: compiling would not pay.
        if _mode.compile and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            try:
                return graph()(*args, **kwargs)
            except torch._dynamo.exc.BackendCompilerFailed as error:
                _mode.compile = False
                reason = str(error).strip().splitlines()[0]
                warnings.warn(f"Training runs uncompiled, which is slower. {reason}", stacklevel=1)
        return function(*args, **kwargs)

    return call


@functools.cache
def _keep_freed_memory() -> None:
    """glibc hands each update's large temporaries back to the kernel, and faults them in again at the next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**28)
        mallopt(mmap_threshold, 2**25)


def _configure_compiler(stack: ExitStack) -> None:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch's own default is a temporary folder, which a reboot empties.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache / "worldmodel")
    # One process may meet many environments, each with shapes of its own.
    stack.enter_context(torch._dynamo.config.patch(recompile_limit=256))
