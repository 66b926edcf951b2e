"""A checkpoint's tensors as the model wants them, which may take several that are stored."""

import math
import re
from collections.abc import Sequence
from typing import Protocol

import torch

from tensorherd.weights.source import Source
from tensorherd.wire.tensors import from_bytes
from tensorherd.worker.engine.formats.quantising import Form, Quantised

Span = tuple[str, int, int]
"""Bytes of a tensor in the checkpoint."""
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


class Stored(Protocol):
    """One tensor. Its rows are along all but its last dimension."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def form(self) -> Form: ...

    @property
    def parts(self) -> Sequence[str]:
        """The checkpoint's tensors that it is made of."""

    def spans(self, rows: range) -> list[Span]: ...

    def build(self, data: Sequence[memoryview], rows: range) -> torch.Tensor | Quantised:
        """[rows, last dimension], from the bytes of `spans`."""


def all_rows(stored: Stored) -> range:
    return range(math.prod(stored.shape[:-1]))


class Plain:
    def __init__(self, source: Source, name: str) -> None:
        info = source.tensors[name]
        self.shape, self.form, self.parts = info.shape, Form(info.dtype), [name]
        self._line = info.size // max(len(all_rows(self)), 1)

    def spans(self, rows: range) -> list[Span]:
        return [(self.parts[0], rows.start * self._line, rows.stop * self._line)]

    def build(self, data: Sequence[memoryview], rows: range) -> torch.Tensor:
        return from_bytes(data[0], self.form.name, (len(rows), *(self.shape[-1:] or [1])))


def unwrapped(source: Source) -> dict[str, Plain]:
    """torch.compile, DDP, FSDP and activation checkpointing each put a name of their own into a state dict's keys."""
    found = {_WRAPPERS.sub("", name): Plain(source, name) for name in source.tensors}
    while any(name.startswith("module.") for name in found):
        found = {name.removeprefix("module."): each for name, each in found.items()}
    return found
