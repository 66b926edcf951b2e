"""Replays a tape on a CPU: our kernels that follow one another are one program."""

from collections.abc import Sequence

import torch

from tensorherd.worker.engine.kernels import elementwise
from tensorherd.worker.engine.kernels.program import Program
from tensorherd.worker.engine.recording.fusion import Kernels
from tensorherd.worker.engine.recording.memory import reserve
from tensorherd.worker.engine.recording.replay import ALIGNMENT, Call
from tensorherd.worker.engine.recording.tape import Kind

SPARE, MOST_SPARE_BYTES = 256, 2**30


class Programs:
    kernels = Kernels(elementwise.encode_norm, elementwise.encode_rotate, elementwise.encode_combine, torch.float32)
    joined = (Kind.NATIVE,)

    def __init__(self) -> None:
        self._memory = reserve(ALIGNMENT)

    def memory(self, size: int) -> torch.Tensor:
        """Only what is touched is resident, so it leaves room for the larger steps that are recorded later."""
        if size > len(self._memory):
            self._memory = reserve(max(size, min(size * SPARE, MOST_SPARE_BYTES)))
        return self._memory

    def join(self, calls: Sequence[Call]) -> Program:
        return Program([encode() for encode in calls])
