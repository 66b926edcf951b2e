"""Error feedback: what rounding took from a tensor's last sum is added to its next."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch.multiprocessing.reductions import StorageWeakRef

MOST_TENSORS, MOST_INHERITED = 4096, 0.25


class Residuals:
    """A tensor is known by its memory. A new one inherits from the oldest of its size that has been freed."""

    def __init__(self) -> None:
        self._known = OrderedDict[tuple[StorageWeakRef, int, int], torch.Tensor]()

    def of(self, tensor: torch.Tensor, pieces: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """One for each of its flat pieces, in float32, and to be changed in place."""
        size = sum(sizes := [each.numel() for each in pieces])
        key = (StorageWeakRef(tensor.untyped_storage()), int(tensor.storage_offset()), size)
        heirs = (old for old in self._known if old[2] == key[2] and old[0].expired())
        found = self._known.pop(key if (own := key in self._known) else next(heirs, key), None)
        if found is not None and not own and _norm([found]) > MOST_INHERITED * _norm(pieces):
            found.zero_()  # It was some larger tensor's, and would drown this one.
        self._known[key] = found = torch.zeros(size) if found is None else found
        if len(self._known) > MOST_TENSORS:
            self._known.popitem(last=False)
        return found.split_with_sizes(sizes)


def _norm(pieces: Sequence[torch.Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(each.float())) for each in pieces))
