"""How the one implementation runs: device, threads, precision and compiled steps."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

import psutil
import torch
from torch import Tensor, fx

from tasks.errors import UserError
from tasks.workers import available_cores
from worldmodel.core.config_types import Count, Positive, Size

P = ParamSpec("P")
R = TypeVar("R")
_OPTIONS: dict[str, Any] = {
    "size_asserts": False,  # the shapes have been checked already
    "cpp.use_decompose_tanh": True,  # from one exp, at a third of the cost
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds
}
_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_PRODUCT_SIZE_PER_THREAD = 3_000_000
_FEW_ROWS = 100


@dataclass(frozen=True)
class ComputeSettings:
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train. `auto` takes a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of hidden layers' products. `auto` is bfloat16 where the hardware has it.
    `float32` also keeps compiled activations exact."""
    compile: bool = True
    """Whether to run the training steps through `torch.compile`."""
    threads: Size | None = None
    """Threads for torch. By default there are as many as the matrix products are large enough to keep busy."""
    workers: Count | None = None
    """Processes that step environments and relabel; 0 uses this one. By default it follows the cores."""
    learners: Count | None = None
    """Further processes for the model and the explorers to learn in. By default it follows the cores and `workers`."""
    worker_timeout: Positive = 300
    """Seconds after which a worker that has not finished one round of actions counts as hung."""
    memory: Size | None = None
    """Bytes that a run may plan on, such as 8000M. By default what is free. Images that do not fit go to disk."""

    def resolve_device(self) -> torch.device:
        if self.device == "cuda" and not torch.cuda.is_available():
            raise UserError("compute.device is cuda, but torch finds no GPU.")
        if self.device == "cpu" or not torch.cuda.is_available():
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())

    def learning_processes(self, jobs: int, product_size: int) -> int:
        """How many of an update's `jobs` to move to other processes. Large products use the cores better as threads."""
        cores = available_cores()
        if self.learners is not None:
            return min(self.learners, jobs - 1)
        alone = self.workers == 0 or cores == 1 or (self.threads or product_size // _PRODUCT_SIZE_PER_THREAD) > cores
        return 0 if alone else min(cores, jobs - 1)

    def processes(self, reserved: int, sharers: int = 1) -> int:
        """How many workers to start with one of `sharers` shares of the cores, `reserved` of which have other work."""
        if self.workers is not None:
            return self.workers
        cores = available_cores() // sharers
        return min(max(cores - reserved, 1), 16) if cores > 1 else 0


class _Mode:
    bfloat16 = False
    exact = True
    compile = False
    capture = True
    onednn = False
    tracing = False


_mode = _Mode()


@contextmanager
def compute_context(settings: ComputeSettings, seed: int, product_size: int = 0) -> Iterator[torch.device]:
    """Run the fast path, from a seed, and afterwards leave torch as the caller had it.

    `product_size` is the multiplications in the work's typical matrix product.
    """
    device = settings.resolve_device()
    before = _mode.bfloat16, _mode.exact, _mode.compile, _mode.capture, torch.get_num_threads()
    _mode.bfloat16 = settings.precision == "bfloat16" or (settings.precision == "auto" and has_bfloat16(device))
    _mode.exact, _mode.compile = settings.precision == "float32", settings.compile
    torch.set_num_threads(settings.threads or min(max(product_size // _PRODUCT_SIZE_PER_THREAD, 1), available_cores()))
    _keep_freed_memory()
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices=[device] if device.type == "cuda" else []))
            if _mode.bfloat16 and device.type == "cpu":
                _use_onednn_for_float32(stack)
            if settings.compile:
                _configure_compiler(stack)
            torch.manual_seed(seed)
            yield device
    finally:
        _mode.bfloat16, _mode.exact, _mode.compile, _mode.capture, threads = before
        torch.set_num_threads(threads)


@contextmanager
def sharing_cores(settings: ComputeSettings, processes: int) -> Iterator[ComputeSettings]:
    """Keep to the threads that are left for each of so many processes. Gives the settings for the others."""
    before = torch.get_num_threads()
    threads = settings.threads or min(before, max(available_cores() // processes, 1))
    torch.set_num_threads(threads)
    try:
        yield replace(settings, threads=threads)
    finally:
        torch.set_num_threads(before)


def free_memory() -> int:
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # a container's limit, which the machine's figure knows nothing of
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def fast_dtype() -> torch.dtype:
    return torch.bfloat16 if _mode.bfloat16 else torch.float32


def is_exact() -> bool:
    return _mode.exact


def fast_product(x: Tensor, weight: Tensor) -> Tensor:
    return x.bfloat16() @ weight.bfloat16() if _mode.bfloat16 else x @ weight


@contextmanager
def products_with(rows: int) -> Iterator[None]:
    """Surround many small products. With few rows, oneDNN takes longer to set one up than MKL takes over it."""
    if not _mode.onednn or rows > _FEW_ROWS:
        yield
        return
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    products.fp32_precision = "ieee"
    try:
        yield
    finally:
        products.fp32_precision = "bf16"


def compiles() -> bool:
    """Whether to take the compiled path here.

    Without gradients (acting, encoding) shapes vary and calls are few: compiling would not pay.
    """
    return _mode.compile and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def approximates(x: Tensor) -> bool:
    """Whether `x` is being compiled for a CPU, and float32 was not asked for."""
    return not _mode.exact and (_mode.tracing or torch.compiler.is_compiling()) and x.device.type == "cpu"


@contextmanager
def uncompiled(tracing: bool = False) -> Iterator[None]:
    """Run eagerly. `tracing` says that the operations are recorded, to be compiled afterwards."""
    before, _mode.compile, _mode.tracing = (_mode.compile, _mode.tracing), False, tracing
    try:
        yield
    finally:
        _mode.compile, _mode.tracing = before


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Under `compute_context`, run `function` as one compiled graph of static shapes.

    A loop over time belongs in a `scan`. Random numbers are arguments, so that compiled and eager code draw the same.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if compiles():
            try:
                graph: Callable[P, R] = _compiled_graph(function)
                return graph(*args, **kwargs)
            except torch._dynamo.exc.ShortenTraceback as error:
                stop_compiling(error)
        return function(*args, **kwargs)

    return call


@functools.cache
def _compiled_graph(function: Callable[P, R]) -> Callable[P, R]:
    return torch.compile(function, fullgraph=True, dynamic=False, options=_OPTIONS)


def compile_graph(graph: fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
    """A traced graph, compiled for inputs with the examples' shapes and strides. Nothing checks later ones."""
    if _mode.compile:
        try:
            return torch._inductor.standalone_compile(
                graph,
                list(examples),
                dynamic_shapes="from_example_inputs",
                options={"config_patches": _OPTIONS},
            )
        except torch._dynamo.exc.ShortenTraceback as error:
            stop_compiling(error)
    return graph


def stop_compiling(error: Exception) -> None:
    """After a failed backend, no Triton, too old a GPU, or a wrong result."""
    _mode.compile = False
    _warn_slower("uncompiled", error)


def captures() -> bool:
    return _mode.capture


def stop_capturing(error: Exception) -> None:
    _mode.capture = False
    _warn_slower("without CUDA graphs", error)


def _warn_slower(how: str, error: Exception) -> None:
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    warnings.warn(f"Training runs {how}, which is slower. {reason}", stacklevel=1)


def _keep_freed_memory() -> None:
    """glibc hands each update's large temporaries back to the kernel, and faults them in again at the next.

    It stops doing so for blocks up to the size of the largest that it has freed, to a limit of 32 MB.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8)


def _use_onednn_for_float32(stack: ExitStack) -> None:
    """On AMD's processors with AVX-512, oneDNN's float32 products are twice as fast as MKL's.

    torch sends them there only if oneDNN is allowed to round them to bfloat16. It takes that up only with Intel's AMX.
    """
    if torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported():
        products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        stack.callback(setattr, products, "fp32_precision", before := products.fp32_precision)
        stack.callback(setattr, _mode, "onednn", _mode.onednn)
        products.fp32_precision = "bf16"
        fine = torch.full((128, 128), 1 + 2**-12)
        _mode.onednn = torch.equal(fine @ torch.eye(128), fine)
        if not _mode.onednn:  # it rounds after all
            products.fp32_precision = before


def _configure_compiler(stack: ExitStack) -> None:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch's own default is a temporary folder, which a reboot empties.
    if os.environ.get(_CACHE, default_cache_dir()) == default_cache_dir():
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        stack.callback(_restore_variables, {name: os.environ.get(name) for name in (_CACHE, "TRITON_CACHE_DIR")})
        os.environ[_CACHE] = str(cache / "worldmodel")
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "TensorFloat32")  # the layers that are in float32 need all of it
    # One process may meet many environments, each with shapes of its own.
    stack.enter_context(torch._dynamo.config.patch(recompile_limit=256))
    # Or graphs with our own activations would be traced again at every start.
    stack.enter_context(torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=True))


def _restore_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
