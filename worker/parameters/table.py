"""One shard's pieces with their optimizer, and the rules for when a push counts. It has no clock or I/O."""

import functools
from collections import Counter
from collections.abc import Mapping

import torch

from tensorherd.errors import InvalidRequest
from tensorherd.training import ServerSpec

Tensors = dict[str, torch.Tensor]
FROZEN = 2
_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


class Table:
    """`stored` is its part of a snapshot: pieces, and their states under "PIECE:STATE"."""

    def __init__(self, spec: ServerSpec, pieces: list[str], stored: Tensors, version: int) -> None:
        self._spec, self.version, self.values = spec, version, {key: stored[key] for key in pieces}
        options = spec.optimizer.model_dump(exclude={"name"}, exclude_none=True)
        self._optimizer = _OPTIMIZERS[spec.optimizer.name]([{"params": list(self.values.values())}], **options)
        for key in stored.keys() - self.values.keys():
            piece, _, state = key.rpartition(":")
            self._optimizer.state[self.values[piece]][state] = stored[key]
        self._numbers, self._clocks = dict[str, int](), Counter[str]()
        self._round: dict[str, Tensors] = {}
        self.frozen: dict[int, Tensors] = {}

    def must_wait(self, trainer: str, session: str, number: int, base: int) -> bool:
        """For the other trainers."""
        if self._numbers.get(session, 0) >= number or self._spec.staleness is None or self._spec.workers is None:
            return self._spec.mode == "sync" and base > self.version
        slowest = min(self._clocks.values()) if len(self._clocks) >= self._spec.workers else 0
        return self._clocks[trainer] - slowest > self._spec.staleness

    def push(self, trainer: str, session: str, number: int, base: int, gradients: Tensors) -> bool:
        """Return whether it has made a version whose snapshot is due. A push that has come before does nothing."""
        for key, gradient in gradients.items():
            if key not in self.values or gradient.shape != self.values[key].shape or not gradient.is_floating_point():
                raise InvalidRequest(f"this shard has no piece like {key[:80]!r}")
        if self._numbers.get(session, 0) >= number:
            return False
        self._numbers[session] = number
        self._clocks[trainer] += 1
        if self._spec.mode == "sync" and base < self.version:
            return False  # A process that has since died had pushed this round here, and not to every shard.
        self._round[trainer] = gradients
        if self._spec.mode == "sync" and len(self._round) < (self._spec.workers or 1):
            return False
        self._step([self._round.pop(name) for name in sorted(self._round)])
        if self.version % self._spec.snapshot_every:
            return False
        self.frozen = dict(list(self.frozen.items())[1 - FROZEN :]) | {self.version: self._copy()}
        return True

    def _step(self, pushes: list[Tensors]) -> None:
        for key, value in self.values.items():
            given = [each[key].to(value.dtype) for each in pushes if key in each]
            value.grad = functools.reduce(torch.add, given) / len(pushes) if given else None
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.version += 1

    def _copy(self) -> Tensors:
        states: Mapping[torch.Tensor, Mapping[str, object]] = self._optimizer.state
        own = {
            f"{key}:{name}": each for key, value in self.values.items() for name, each in states.get(value, {}).items()
        }
        return {key: each.clone() for key, each in (self.values | own).items() if isinstance(each, torch.Tensor)}
