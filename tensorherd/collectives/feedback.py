"""Error feedback: what rounding to 8 bits took from a tensor's last sum is added to its next.

A tensor is known by its memory. One in new memory may be the same gradient again, or another layer's, as under FSDP2.
So of a freed tensor of its size it takes only the phase: what each value lost, as a fraction of a step of rounding.
For the same gradient that is the residual again. For another it is a dither, which makes its rounding unbiased and
carries no value from one to the other. Nor does a sharded model then need residuals as large as the whole.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tensorherd.v1.link_pb2 import Tensor
from tensorherd.wire.rounding import narrowed, scales_shape, widened
from tensorherd.wire.tensors import from_bytes

MOST_TENSORS = 4096


class Residual:
    """Of one flat piece."""

    def __init__(self) -> None:
        self._lost: torch.Tensor | None = None
        self._steps, self.inherited = b"", False

    def added_to(self, values: torch.Tensor) -> torch.Tensor:
        if (lost := self._lost) is None:
            return values.float()
        if self.inherited and (steps := narrowed(values, "int8")[1]) is not None:
            before = from_bytes(self._steps, "bfloat16", scales_shape(values.shape))
            lost = widened(lost, (steps.float() / before).nan_to_num_(0, 0, 0), torch.float32)
        return values.float() + lost

    def keep(self, wanted: torch.Tensor, sent: Tensor, read: torch.Tensor) -> None:
        """One overflow, as loss scaling provokes, must not stay in every later sum."""
        self._lost, self._steps = torch.sub(wanted, read, out=self._lost).nan_to_num_(0, 0, 0), sent.scales


class Residuals:
    def __init__(self) -> None:
        self._known = OrderedDict[tuple[StorageWeakRef, int, tuple[int, ...]], list[Residual]]()

    def of(self, tensor: torch.Tensor, sizes: Sequence[int]) -> list[Residual]:
        """One for each of its pieces, which have those sizes."""
        key = (StorageWeakRef(tensor.untyped_storage()), int(tensor.storage_offset()), tuple(sizes))
        freed = (old for old in self._known if old[2] == key[2] and old[0].expired())
        source = key if key in self._known else next(freed, key)
        self._known[key] = found = self._known.pop(source, None) or [Residual() for _ in sizes]
        for each in found:
            each.inherited = source is not key
        if len(self._known) > MOST_TENSORS:
            self._known.popitem(last=False)
        return found
