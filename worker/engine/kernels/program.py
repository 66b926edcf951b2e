"""Runs a list of instructions in one call, without the GIL."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

from tensorherd.worker.engine.kernels import attention, elementwise, experts, matmul
from tensorherd.worker.engine.kernels.vectors import FIELDS, Instruction, Opcode, kernel
from tensorherd.worker.engine.ticks import TICKS

_SCRATCH: dict[int, Any] = {
    Opcode.ATTEND: attention.scratch_floats,
    Opcode.MATMUL: matmul.scratch_floats,
    Opcode.EXPERTS: experts.scratch_floats,
}


@kernel
def _execute(instruction: Any, part: Any, parts: int, scratch: Any) -> None:
    opcode = instruction[0]
    if opcode == Opcode.MATMUL:
        matmul.matmul(instruction, part, parts, scratch)
    elif opcode == Opcode.STORE_KV:
        attention.store_kv(instruction, part, parts)
    elif opcode == Opcode.ATTEND:
        attention.attend(instruction, part, parts, scratch)
    elif opcode == Opcode.NORM:
        elementwise.norm(instruction, part, parts)
    elif opcode == Opcode.ROTATE:
        elementwise.rotate(instruction, part, parts)
    elif opcode == Opcode.COMBINE:
        elementwise.combine(instruction, part, parts)
    elif opcode == Opcode.EXPERTS:
        experts.multiply(instruction, part, parts, scratch)


@functools.cache
def _interpreter() -> Any:
    """Loading it starts numba's threading layer, which must not happen before a fork."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()

    # numba's disk cache watches this file alone, but its key includes what the function closes over.
    @numba.njit("void(int64[:, ::1], int64, int64, int64[::1])", nogil=True, parallel=True, cache=True)  # type: ignore[untyped-decorator]
    def run(instructions: Any, scratch_floats: int, threads: int, ticks: Any) -> None:
        assert len(sources)
        scratch = np.empty((threads, scratch_floats), np.float32)
        start = np.int64(scratch.ctypes.data)
        for index in range(len(instructions)):
            instruction = instructions[index]
            ticks[0] += 1
            if threads == 1:
                _execute(instruction, np.int64(0), threads, start)
            else:
                for part in numba.prange(threads):
                    _execute(instruction, np.int64(part), threads, start + 4 * np.int64(part) * scratch_floats)
        scratch[0, 0] = 0  # Keeps it allocated until here.

    return run


class Program:
    """The tensors that its instructions address must outlive it."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._table = np.array([each + [0] * (FIELDS - len(each)) for each in instructions], np.int64)
        most = max((_SCRATCH[each[0]](each) for each in instructions if each[0] in _SCRATCH), default=0)
        self._scratch_floats = most // 16 * 16 + 32

    def __call__(self) -> None:
        _interpreter()(self._table, self._scratch_floats, torch.get_num_threads(), TICKS)
