"""Episodic curiosity through reachability (Savinov et al. 2019)."""

import torch
from torch import Tensor
from torch.nn import functional

from planners.objectives.base import Objective, Sizes, Transitions
from worldmodel.core.nn.layers import MLP

_NEAR, _FAR = 4, 12
"""States at most `_NEAR` actions apart are within reach, and those more than `_FAR` apart are taken not to be."""
_UNITS, _FEATURES, _MEMORY, _HISTORY, _MOST_ENVS = 64, 16, 32, 2048, 32


class Reachability(Objective):
    """1 less the chance that a state is within reach of one in this episode's memory, which it then joins if new.

    Row n of what is scored is compared with environment n's memory, and further rows go round the environments again.
    """

    episodic = True
    history: Tensor
    memory: Tensor
    remembered: Tensor
    rounds: Tensor
    envs: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.embed = MLP(sizes.state, _UNITS, 1, _FEATURES)
        self.compare = MLP(_FEATURES, _UNITS // 2, 1, 1)
        # The comparator learns from the first environment's recent past.
        self.register_buffer("history", torch.zeros(_HISTORY, sizes.state))
        self.register_buffer("memory", torch.zeros(_MOST_ENVS, _MEMORY, sizes.state))
        for name, shape in {"remembered": (_MOST_ENVS,), "rounds": (), "envs": ()}.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.long))

    def watch(self, transitions: Transitions, first: Tensor) -> None:
        fresh = Transitions(*(part[:_MOST_ENVS] for part in transitions))
        self.envs.fill_(len(fresh.state))
        self.history[self.rounds % _HISTORY] = fresh.next_state[0]
        self.rounds += 1
        for env in first[:_MOST_ENVS].nonzero()[:, 0]:
            self.memory[env], self.remembered[env] = fresh.state[env], 1
        for env in (self.score(fresh) > 0.5).nonzero()[:, 0]:
            self.memory[env, self.remembered[env] % _MEMORY] = fresh.next_state[env]
            self.remembered[env] += 1

    def learn(self, transitions: Transitions) -> Tensor | None:
        count, held = len(transitions.state), min(int(self.rounds), _HISTORY)
        if held <= 2 * _FAR:
            return None
        near = torch.rand(count) < 0.5
        gap = torch.where(near, torch.randint(_NEAR + 1, (count,)), torch.randint(_FAR + 1, held - _FAR, (count,)))
        earlier = int(self.rounds) - held + (torch.rand(count) * (held - gap)).long()
        one, other = (self.embed(self.history[time % _HISTORY]) for time in (earlier, earlier + gap))
        return functional.binary_cross_entropy_with_logits(self._within_reach(one, other), near.to(one))

    def score(self, transitions: Transitions) -> Tensor:
        state, envs = self.embed(transitions.next_state), max(int(self.envs), 1)
        memory = self.embed(self.memory[:envs])[torch.arange(len(state)) % envs]
        return 1 - self._within_reach(memory, state.unsqueeze(1)).amax(1).sigmoid()

    def _within_reach(self, one: Tensor, other: Tensor) -> Tensor:
        logit: Tensor = self.compare((one - other).abs())
        return logit.squeeze(-1)
