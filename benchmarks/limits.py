"""What the hardware can do at most: loops that only read memory, or only multiply and add."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
from numba.core import cgutils

from tensorherd.worker.engine.kernels import vectors as v
from tensorherd.worker.engine.kernels.panels import FLOATS, LANES
from tensorherd.worker.engine.recording.memory import reserve

BYTES, STREAMS, CHAINS, TURNS = 3 * 2**28, 6, 12, 10**7


@v.primitive(numba.void, numba.int64, numba.int64, numba.int64)
def _chains(builder, address, turns, stride):
    """Two cache lines of each stream in a turn, or without a stride a multiply-add on each chain."""
    totals = [cgutils.alloca_once_value(builder, FLOATS([at] * LANES)) for at in range(CHAINS)]
    with builder.if_else(builder.icmp_signed("==", stride, v.I64(0))) as (arithmetic, memory):
        with arithmetic:
            factor = builder.load(v.pointer(builder, address, FLOATS), align=4)
            with cgutils.for_range(builder, turns):
                for total in totals:
                    v.accumulate(builder, total, factor, factor)
        with memory, cgutils.for_range(builder, turns) as loop:
            for at, total in enumerate(totals):
                line = builder.add(builder.mul(loop.index, v.I64(128)), v.I64(at // STREAMS * 64))
                offset = builder.add(builder.mul(stride, v.I64(at % STREAMS)), line)
                found = builder.load(v.pointer(builder, address, FLOATS, offset), align=4)
                builder.store(builder.fadd(builder.load(total), found), total)
    summed = functools.reduce(builder.fadd, map(builder.load, totals))
    builder.store(summed, v.pointer(builder, address, FLOATS, 64), align=4)


@numba.njit(nogil=True)
def _run(address, turns, stride):
    _chains((address, turns, stride))


def _best(work: Callable[[int], None], cores: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        list(pool.map(work, range(cores)))
        return time.perf_counter() - start

    with ThreadPoolExecutor(cores) as pool:
        return min(once() for _ in range(15))


@functools.cache
def bandwidth(cores: int) -> float:
    memory, stride = [reserve(BYTES).zero_() for _ in range(cores)], BYTES // STREAMS - 4096 - 128
    return cores * STREAMS * stride / _best(lambda at: _run(memory[at].data_ptr(), stride // 128, stride), cores)


@functools.cache
def flops(cores: int) -> float:
    memory = [reserve(4096) for _ in range(cores)]
    return cores * 2 * LANES * CHAINS * TURNS / _best(lambda at: _run(memory[at].data_ptr(), TURNS, 0), cores)
