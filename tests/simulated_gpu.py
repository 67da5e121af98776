"""A GPU that is simulated on the CPU: it refuses what a real one would, and its graphs replay what they recorded.

Storages are marked as the device's. Tensors in them say that they are on cuda:0, cannot meet the host's in one
operation, and cannot be read on the host during a capture.
"""

import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import lightning
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from worldmodel.core.nn.journal import Journal

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "bincount", "linalg_eigh"}
_MAY_MIX = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._marked, self.capturing, self.replays = weakref.WeakSet(), False, 0

    def holds(self, tensor):
        return tensor.untyped_storage() in self._marked

    def __torch_function__(self, function, _, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("to", "cpu"):
            return self._move(name, args[0], args[1:], kwargs)
        tensors = _tensors(args[:1] if name == "__deepcopy__" else (args, kwargs))
        on_device = any(map(self.holds, tensors))
        if on_device:
            self._check(name, args, tensors)
        if kwargs.get("device") is not None:
            on_device, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
            if name in ("as_tensor", "tensor") and on_device and not (tensors and self.holds(tensors[0])):
                self._refuse_in_capture("a copy from the host")
                return self._mark(function(*args, **kwargs).clone())
        result = function(*args, **kwargs)
        if name == "__set__" and isinstance(args[1], Tensor) and not self.holds(args[1]):
            return result
        return self._mark(result, known=tensors) if on_device else result

    def _attribute(self, function, tensor):
        if function.__self__ is Tensor.device and self.holds(tensor):
            return CUDA
        return self.holds(tensor) if function.__self__ is Tensor.is_cuda else function(tensor)

    def _check(self, name, args, tensors):
        on_host = [each for each in tensors if each.ndim and not self.holds(each)]
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in _READS or on_host:
            self._refuse_in_capture(name)
        if name in ("__getitem__", "__setitem__"):  # the host's indices may pick from the device, and not the reverse
            if any(each.dtype == torch.bool for each in _tensors(args[1])):
                self._refuse_in_capture("indexing by a mask")
            indices = {id(each) for each in _tensors(args[1])}
            on_host = [each for each in on_host if id(each) not in indices]
        if on_host and name not in _MAY_MIX:
            raise RuntimeError(f"{name} expected all tensors to be on the same device")

    def _move(self, name, tensor, args, kwargs):
        device, dtype, *_ = (CPU, None) if name == "cpu" else torch._C._nn._parse_to(*args, **kwargs)
        there = self.holds(tensor) if device is None else device.type == "cuda"
        if there != self.holds(tensor):
            self._refuse_in_capture("a copy between devices")
        moved = tensor.to(dtype or tensor.dtype, copy=there != self.holds(tensor))
        return self._mark(moved) if there else moved

    def _mark(self, result, known=()):
        """A result in memory that was given, as that of `copy_` is, stays where it was."""
        given = {id(each.untyped_storage()) for each in known}
        self._marked.update(s for each in _tensors(result) if id(s := each.untyped_storage()) not in given)
        return result

    def _refuse_in_capture(self, what):
        if self.capturing:
            raise RuntimeError(f"{what} is not permitted when the stream is capturing")


class Graph(TorchDispatchMode):
    """It does the same operations again on the same memory, and no Python of the captured function."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu, self.operations = gpu, []

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        self._gpu.replays += 1
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for operation, args, kwargs, recorded in self.operations:
                for old, new in zip(_tensors(recorded), _tensors(operation(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def simulated_gpu(patch):
    gpu = SimulatedGpu()
    stream = SimpleNamespace(device=CUDA, wait_stream=lambda _: None)

    @contextmanager
    def capture(graph, stream):
        """A capture runs nothing, so what the recording did is undone."""
        random, gpu.capturing, journal = torch.get_rng_state(), True, Journal()
        try:
            with journal, graph:
                yield
        finally:
            gpu.capturing = False
            with torch._C.DisableTorchFunction():
                journal.undo()
            torch.set_rng_state(random)

    replaced = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "is_bf16_supported": lambda **_: False,
        "is_current_stream_capturing": lambda: gpu.capturing,
        "mem_get_info": lambda _: (2**36, 2**36),
        "Stream": lambda _: stream,
        "current_stream": lambda: stream,
        "stream": lambda _: nullcontext(),
        "CUDAGraph": lambda: Graph(gpu),
        "graph": capture,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "get_rng_state_all": list,
    }
    for name, function in replaced.items():
        patch.setattr(torch.cuda, name, function)
    trainer = lightning.Trainer

    def on_simulated_gpu(accelerator, devices, strategy, **options):
        strategy = SingleDeviceStrategy(CUDA if accelerator == "cuda" else CPU)
        return trainer(accelerator=_Accelerator(), devices=1, strategy=strategy, **options)

    patch.setattr(lightning, "Trainer", on_simulated_gpu)
    with gpu:
        yield gpu


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        """The CPU's own would refuse cuda:0."""
