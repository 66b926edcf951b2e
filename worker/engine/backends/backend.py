"""What differs between devices: how a matrix is kept and multiplied, and how the KV cache is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.formats.quantising import Form, Quantised

ROW_BLOCK = 32
"""A matrix is filled from multiples of this."""
Take = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]
"""Gives zeroed memory."""
Recorder = Callable[[Callable[[], Any], Sequence[torch.Tensor]], Callable[[], Any]]
"""From a step and the tensors that it reads, makes what repeats it. It raises `Unrecordable` if it cannot."""


@dataclass(frozen=True)
class AttentionShape:
    """One call of attention, as the model made it."""

    kv_heads: int
    key_size: int
    value_size: int
    window: int
    """How many tokens a query sees, itself included. 0 is all."""
    group: int = 1
    """The heads that share a KV head."""


class Matrix(Protocol):
    def fill(self, first: int, rows: torch.Tensor | Quantised) -> None:
        """Take [count, inputs] as the outputs from `first` on."""

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None, live: torch.Tensor | None = None) -> torch.Tensor:
        """x [..., inputs] to [..., outputs]. Rows from `live[0]` on are padding."""

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """As an embedding: [...] to [..., inputs]."""


class Routed(Protocol):
    def __call__(
        self, x: torch.Tensor, chosen: torch.Tensor, biases: torch.Tensor | None, live: torch.Tensor | None
    ) -> torch.Tensor:
        """By the experts in chosen [tokens, choices]: x [tokens, (choices,) inputs] to [tokens, choices, outputs]."""


class Pages(Protocol):
    """The KV cache of one attention call."""

    def attend(
        self,
        batch: Batch,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        cap: float,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Store the new keys and values, and attend. [1, heads, tokens, size] each, to [1, tokens, heads, size]."""


class Backend(Protocol):
    device: torch.device
    dtype: torch.dtype

    def recorder(self) -> Recorder | None:
        """For one stage, once that has its pages. Without one, each step runs the model's Python."""

    def matrix(self, outputs: int, inputs: int, form: Form, take: Take | None = None) -> Matrix:
        """An empty one for weights of that form, in the device's memory or in what `take` gives."""

    def routed(self, experts: Sequence[Matrix]) -> Routed | None:
        """What multiplies by all of them in one call, if the backend has that."""

    def pages(self, shape: AttentionShape, count: int) -> Pages: ...
