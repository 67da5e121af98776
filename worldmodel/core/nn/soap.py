"""SOAP (Vyas et al. 2024): Adam, run in the eigenbasis of each weight matrix's gradients.

On networks this small it costs little beside the gradient itself, and needs far fewer updates than Adam.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn

from worldmodel.core.nn import compute
from worldmodel.core.nn.cuda_graph import outside_graph
from worldmodel.core.nn.distributed import DistributedContext

_COVARIANCE_EVERY, _COVARIANCE_RATE = 3, 0.04
_EIGENBASIS_EVERY = 50
_WIDEST = 1024
"""A matrix with a longer side than this gets plain Adam: its eigenbasis would cost more than it saves."""
_NARROW = 64
"""A matrix with a side below this is rotated in float32 always: it is an output layer, and its products are cheap."""


OptimiserName = Literal["soap", "adam"]


class Soap(torch.optim.Optimizer):
    """A torch optimiser. With `kind="adam"` it never leaves the standard basis, and so is Adam.

    With `members`, each parameter's first axis counts independent networks, whose gradients never mix.
    Each member's gradient is clipped to the norm `clip`.
    `weight_decay` is decoupled, as in AdamW: each step shrinks the matrices, and no biases, by lr · weight_decay.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        clip: float,
        members: bool = True,
        momentum: float = 0.9,
        kind: OptimiserName = "soap",
        weight_decay: float = 0,
    ) -> None:
        self._members, self._rotates = members, kind == "soap"
        self.dist = DistributedContext()
        """The processes whose gradients are averaged."""
        self._work: dict[int, _Workspace] = {}
        options = {"lr": lr, "clip": clip, "momentum": momentum, "weight_decay": weight_decay, "updates": 0}
        super().__init__(params, options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in ("_members", "_rotates", "dist")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._work = {}  # `load_state_dict` comes through here, with new tensors

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        group["lr"] = group["params"][0].new_tensor(group["lr"])  # so that a captured graph sees it change
        for parameter in group["params"]:
            self.state[parameter] = _initial_moments(self._by_member(parameter.detach()), self._rotates)

    def minimise(self, loss: Tensor) -> None:
        """`zero_grad`, `backward` and `step` in one call, which computes no other parameter's gradient."""
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        self.step()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                    self._step_group(group, parameters)
        return loss

    def moments(self) -> dict[str, Tensor]:
        """The state as tensors by flat names, which is what a checkpoint holds."""
        states = enumerate(self.state.values())
        return {f"{index}.{key}": value for index, state in states for key, value in state.items()}

    def load_moments(self, moments: Mapping[str, Tensor]) -> None:
        for name, value in self.moments().items():
            value.copy_(moments[name])
        for work in self._work.values():
            for basis in work.bases.values():
                basis.refresh()
        for group in self.param_groups:
            group["updates"] = int(self.state[group["params"][0]]["count"])

    def _by_member(self, tensor: Tensor) -> Tensor:
        return tensor if self._members else _as_one_member(tensor)

    def _step_group(self, group: dict[str, Any], parameters: list[Any]) -> None:
        work, key = self._work.get(id(group)), list(map(id, parameters))
        if work is None or work.key != key:
            self._work[id(group)] = work = _Workspace(key, [self.state[each] for each in parameters])
        weights = [self._by_member(each) for each in parameters]
        torch._foreach_copy_(work.gradients, [self._by_member(each.grad.contiguous()) for each in parameters])
        if self.dist.world_size > 1:
            work.joined.copy_(self.dist.mean([work.joined])[0])
        clip_by_member(work.joined, group["clip"])
        if group["weight_decay"] and (matrices := [weight for weight in weights if weight.ndim == 3]):
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])

        # Adam moves a rotated matrix from zero, which leaves its step. It moves any other weight itself.
        moved, rotated = (
            list(weights),
            [each.contiguous() if i not in work.bases else each for i, each in enumerate(work.gradients)],
        )
        with compute.products_with(_NARROW):
            for index, basis in work.bases.items():
                moved[index], rotated[index] = basis.step.zero_(), basis.into(rotated[index])
            torch._foreach_add_(work.counts, 1)
            torch._fused_adam_(
                moved, rotated, work.means, work.squares, [], work.counts, amsgrad=False, maximize=False,
                beta1=group["momentum"], beta2=0.99, eps=1e-8, weight_decay=0, lr=group["lr"],
            )  # fmt: skip
            for index, basis in work.bases.items():
                weights[index].add_(basis.out_of(basis.step))
        outside_graph(lambda: _track_bases(group, work))


class _Workspace:
    """What every step needs for the same parameters. On small networks, making it anew would be a fifth of the step."""

    def __init__(self, key: list[int], states: list[dict[str, Tensor]]) -> None:
        self.key = key
        self.means, self.squares, self.counts = (
            [state[key] for state in states] for key in ("mean", "squares", "count")
        )
        self.joined = torch.cat([mean.flatten(1) for mean in self.means], 1)
        """Each member's whole gradient, of which `gradients` are views."""
        parts = self.joined.split([mean[0].numel() for mean in self.means], 1)
        self.gradients = [part.view(mean.shape) for part, mean in zip(parts, self.means, strict=True)]
        self.bases = {index: _Basis(state) for index, state in enumerate(states) if "left" in state}


class _Basis:
    """A matrix's eigenbases, held at the precision that they multiply in. `state` has the float32 originals."""

    def __init__(self, state: dict[str, Tensor]) -> None:
        self.state, self.step = state, torch.zeros_like(state["mean"])
        self._dtype = torch.float32 if min(state["mean"].shape[1:]) < _NARROW else compute.fast_dtype()
        self._left, self._right = state["left"].to(self._dtype), state["right"].to(self._dtype)
        self._left_inverse, self._right_inverse = self._left.mT, self._right.mT

    def refresh(self) -> None:
        self._left.copy_(self.state["left"])
        self._right.copy_(self.state["right"])

    def into(self, matrix: Tensor) -> Tensor:
        return self._left_inverse.bmm(matrix.to(self._dtype)).bmm(self._right).float()

    def out_of(self, matrix: Tensor) -> Tensor:
        return self._left.bmm(matrix.to(self._dtype)).bmm(self._right_inverse).float()


def _track_bases(group: dict[str, Any], work: _Workspace) -> None:
    """Follow the gradients' covariances, and now and then rotate to their eigenbases."""
    group["updates"] = updates = group["updates"] + 1
    if updates % _COVARIANCE_EVERY == 1:
        for index, basis in work.bases.items():
            gradient = work.gradients[index].contiguous()
            for side, g in (("left", gradient), ("right", gradient.mT)):
                basis.state[f"{side}_covariance"].lerp_(g.bmm(g.mT), _COVARIANCE_RATE)
    if updates % _EIGENBASIS_EVERY == 0 or updates in (4, 16):
        for basis in work.bases.values():
            _rotate_basis(basis.state)
            basis.refresh()


def optimisers_of(module: nn.Module) -> dict[str, Soap]:
    """The optimisers that `module` and its parts hold as attributes, by dotted name."""
    return {
        f"{path}.{name}": value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, Soap)
    }


def clip_by_member(gradient: Tensor, limit: float) -> Tensor:
    """Scale each member's gradient [M, values] to a norm of at most `limit`, in place."""
    return gradient.mul_(limit / torch.linalg.vector_norm(gradient, dim=1, keepdim=True).clamp(min=limit))


def _as_one_member(weight: Tensor) -> Tensor:
    rows = next((size for size in weight.shape if size > 1), 1)
    return weight.view(1, rows, -1) if weight.numel() > rows else weight.view(1, -1)


def _initial_moments(weight: Tensor, rotates: bool) -> dict[str, Tensor]:
    moments = {"mean": torch.zeros_like(weight), "squares": torch.zeros_like(weight), "count": weight.new_zeros(())}
    if rotates and weight.ndim == 3 and max(weight.shape[1:]) <= _WIDEST:
        for side, size in zip(("left", "right"), weight.shape[1:], strict=True):
            moments[side] = torch.eye(size, device=weight.device).repeat(len(weight), 1, 1)
            moments[f"{side}_covariance"] = torch.zeros_like(moments[side])
    return moments


def _rotate_basis(moments: dict[str, Tensor]) -> None:
    """Move to the current eigenbases, and carry Adam's moments into them."""
    left, right = (_eigenbasis(moments[f"{side}_covariance"]) for side in ("left", "right"))
    turn_left, turn_right = left.mT @ moments["left"], moments["right"].mT @ right
    moments["mean"].copy_(turn_left @ moments["mean"] @ turn_right)
    moments["squares"].copy_(turn_left.square() @ moments["squares"] @ turn_right.square())
    moments["left"].copy_(left)
    moments["right"].copy_(right)


def _eigenbasis(covariance: Tensor) -> Tensor:
    matrix = covariance.nan_to_num(0, 0, 0)
    matrix = matrix / matrix.abs().amax((1, 2), keepdim=True).clamp(min=1e-37)
    ridge = 1e-9 * torch.eye(matrix.shape[-1], device=matrix.device)
    with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        # At these sizes one core is quicker than a GPU.
        eigenvectors: Tensor = torch.linalg.eigh((matrix + ridge).cpu()).eigenvectors.to(matrix.device)
        if eigenvectors.isfinite().all():
            return eigenvectors
    # float32 is twice as fast, but can fail to converge where many eigenvalues are zero.
    eigenvectors = torch.linalg.eigh(matrix.double() + ridge).eigenvectors
    return eigenvectors.float()
