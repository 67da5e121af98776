"""The interface of an objective."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor, nn


class Transitions(NamedTuple):
    """Real or imagined. States are [..., sizes.state] and actions [..., sizes.action]."""

    state: Tensor
    action: Tensor
    next_state: Tensor


class Sizes(NamedTuple):
    state: int
    action: int
    pixels: int = 0
    """How many of a state's last values are pixels, row after row."""


class Objective(nn.Module, ABC):
    """An exploration bonus. It may watch fresh transitions and learn from replayed ones, and it scores them."""

    reads: ClassVar[Literal["features", "observation", "latent"]] = "features"
    """What a state is. Features are the standardised observation, with images made small and grey.

    Imagination has no observations, so there a head learns the scores. `latent` is the world model's own state:
    imagined transitions are scored directly, and `score` must be differentiable.
    """
    episodic: ClassVar[bool] = False
    """Whether a score depends on the episode so far, so that it cannot be computed again later."""
    non_episodic: ClassVar[bool] = False
    """Whether its return runs on across the end of an episode."""

    capturable: ClassVar[bool] = False
    """Whether `score` and `learn` may be compiled and replayed as a CUDA graph.

    They must then keep all their state in tensors that they change in place, and read no tensor's value on the host.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes

    def watch(self, transitions: Transitions, first: Tensor) -> None:
        """Row n is environment n's newest transition, seen once. `first` [N] marks an episode's first."""

    def learn(self, transitions: Transitions) -> Tensor | None:
        """A loss on replayed transitions [N, ...]. The module's parameters take one step down it."""
        return None

    @abstractmethod
    def score(self, transitions: Transitions) -> Tensor:
        """Rewards [...], of any scale."""
