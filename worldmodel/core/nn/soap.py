"""SOAP (Vyas et al. 2024): Adam, run in the eigenbasis of each weight matrix's gradients.

On networks this small it costs little beside the gradient itself, and needs far fewer updates than Adam.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from worldmodel.core.nn.distributed import DistributedContext

_COVARIANCE_EVERY, _COVARIANCE_RATE = 3, 0.04
_EIGENBASIS_EVERY = 50
_WIDEST = 1024
"""A matrix with a longer side than this gets plain Adam: its eigenbasis would cost more than it saves."""


class Soap(torch.optim.Optimizer):
    """For parameters whose first axis is the member, or with `members` false, for any. Members never mix.

    `minimise` stays on the device and can be captured. `refresh`, called between updates, cannot.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float,
        clip: float,
        members: bool = True,
        momentum: float = 0.9,
    ) -> None:
        self._parameters = list(parameters)
        super().__init__(self._parameters, {})
        self._weights = [each.detach() if members else _as_one_member(each.detach()) for each in self._parameters]
        self._clip, self._momentum = clip, momentum
        self.dist = DistributedContext()
        """Whose gradients are averaged."""
        self.learning_rate = self._weights[0].new_tensor(learning_rate)
        self._moments = [_initial_moments(weight) for weight in self._weights]
        self._gradients: list[Tensor] = []

    def minimise(self, loss: Tensor) -> None:
        """One step down `loss`. No other parameter's gradient is computed."""
        found = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        gradients = [gradient.reshape(weight.shape) for gradient, weight in zip(found, self._weights, strict=True)]
        self._gradients = clip_by_member(self.dist.mean(gradients), self._clip)
        with torch.no_grad():
            rotated = [
                each["left"].mT @ gradient @ each["right"] if "left" in each else gradient.contiguous()
                for gradient, each in zip(self._gradients, self._moments, strict=True)
            ]
            # torch's fused Adam, stepping from zero, leaves the step itself.
            steps = [torch.zeros_like(gradient) for gradient in rotated]
            means, squares, counts = ([each[key] for each in self._moments] for key in ("mean", "squares", "count"))
            adam(
                steps, rotated, means, squares, [], counts,
                fused=True, amsgrad=False, maximize=False,
                beta1=self._momentum, beta2=0.99, eps=1e-8, weight_decay=0, lr=self.learning_rate,
            )  # fmt: skip
            for weight, step, each in zip(self._weights, steps, self._moments, strict=True):
                if "left" in each:
                    weight.baddbmm_(each["left"] @ step, each["right"].mT)
                else:
                    weight.add_(step)

    @torch.no_grad()
    def refresh(self, updates: int) -> None:
        """Track the gradients' covariances, and turn to their eigenbases, as due after this many updates."""
        for gradient, moments in zip(self._gradients, self._moments, strict=False):
            if "left" not in moments:
                continue
            if updates % _COVARIANCE_EVERY == 1:
                for side, g in (("left", gradient), ("right", gradient.mT)):
                    moments[f"{side}_covariance"].baddbmm_(g, g.mT, beta=1 - _COVARIANCE_RATE, alpha=_COVARIANCE_RATE)
            if updates % _EIGENBASIS_EVERY == 0 or updates in (4, 16):
                _rotate_basis(moments)

    def state_dict(self) -> dict[str, Any]:
        """Tensors only, by flat names."""
        return {f"{i}.{key}": value for i, moments in enumerate(self._moments) for key, value in moments.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, value in self.state_dict().items():
            value.copy_(state_dict[name])


def optimisers_of(module: nn.Module) -> dict[str, Soap]:
    """The optimisers that `module` and its parts hold as attributes, by dotted name."""
    return {
        f"{path}.{name}": value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, Soap)
    }


def clip_by_member(gradients: list[Tensor], limit: float) -> list[Tensor]:
    """Scale each member's gradient, over all its parameters, to a norm of at most `limit`."""
    norms = torch.stack([torch.linalg.vector_norm(gradient.flatten(1), dim=1) for gradient in gradients])
    scale = limit / torch.linalg.vector_norm(norms, dim=0).clamp(min=limit)
    return [gradient * scale.view(-1, *[1] * (gradient.ndim - 1)) for gradient in gradients]


def _as_one_member(weight: Tensor) -> Tensor:
    rows = next((size for size in weight.shape if size > 1), 1)
    return weight.view(1, rows, -1) if weight.numel() > rows else weight.view(1, -1)


def _initial_moments(weight: Tensor) -> dict[str, Tensor]:
    moments = {"mean": torch.zeros_like(weight), "squares": torch.zeros_like(weight), "count": weight.new_zeros(())}
    if weight.ndim == 3 and max(weight.shape[1:]) <= _WIDEST:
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
    # In float64 with a ridge: float32 can fail to converge where many eigenvalues are zero.
    matrix = covariance.double().nan_to_num(0, 0, 0)
    matrix = matrix / matrix.abs().amax((1, 2), keepdim=True).clamp(min=1e-300)
    ridge = 1e-9 * torch.eye(matrix.shape[-1], device=matrix.device)
    eigenvectors: Tensor = torch.linalg.eigh(matrix + ridge).eigenvectors
    return eigenvectors.float()
