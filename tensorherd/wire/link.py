"""A long-lived, mutually authenticated stream of parcels from one worker to another."""

import asyncio
import contextlib
import math
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from tensorherd.errors import BadData, Unavailable
from tensorherd.v1.link_pb2 import Frame, Parcel, Receipt
from tensorherd.v1.link_pb2_grpc import LinkStub
from tensorherd.wire.status import calling

PURPOSE_KEY = "tensorherd-link"
FRAME_BYTES = 2**20
MAX_PARCEL_BYTES = 2**30
TIMED_BYTES = 2**17
"""Frames of this size or more are timed. Smaller ones would measure latency, or a shaper's burst."""
PROBES, PROBE_BYTES = 3, 2 * TIMED_BYTES


class Stream:
    """The calling side of a stream whose server speaks first, with failures as TensorherdErrors."""

    def __init__(self, call: grpc.aio.StreamStreamCall[Any, Any], peer: str) -> None:
        self._call, self._peer = call, peer

    async def accepted(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                await self.read()
        except TimeoutError:
            raise Unavailable(f"{self._peer} does not answer (silent for {timeout:g} s)") from None

    async def read(self) -> Any:
        with calling(self._peer):
            reply = await self._call.read()
        if reply is grpc.aio.EOF:
            raise Unavailable(f"{self._peer} closed the stream")
        return reply

    async def write(self, message: Any) -> None:
        """A write to a stream that has ended is dropped; `read` raises the reason."""
        with contextlib.suppress(asyncio.InvalidStateError, grpc.RpcError):
            await self._call.write(message)


class Link:
    """The sending end. It measures the link by the receipts for its larger frames."""

    def __init__(self, channel: grpc.aio.Channel, purpose: str, peer: str) -> None:
        self._stream = Stream(LinkStub(channel).Open(metadata=((PURPOSE_KEY, purpose),)), peer)
        self._timed: deque[tuple[float, int]] = deque()
        self._samples: deque[tuple[int, float]] = deque(maxlen=16)
        self._round_trip = math.inf

    @property
    def rate(self) -> float:
        """Bytes a second. A busy receiver only ever makes a link look slower, so the best recent sample counts."""
        rates = (size / max(seconds - self._round_trip, 1e-6) for size, seconds in self._samples)
        return max(rates, default=math.inf)

    @property
    def latency(self) -> float:
        """Seconds one way."""
        return self._round_trip / 2

    async def open(self, timeout: float) -> None:
        await self._stream.accepted(timeout)
        await self.ping(3)

    async def measure(self) -> None:
        for _ in range(PROBES):
            await self._time(PROBE_BYTES)
        self._samples.popleft()  # The first may have passed in a shaper's burst.

    async def ping(self, count: int) -> None:
        for _ in range(count):
            await self._time(0)

    async def _time(self, size: int) -> None:
        await self._write(Frame(data=os.urandom(size), timed=True, filler=True))
        await self._take_receipt()

    async def send(self, parcel: Parcel) -> None:
        data = parcel.SerializeToString()
        for start in range(0, max(len(data), 1), FRAME_BYTES):
            part = data[start : start + FRAME_BYTES]
            await self._write(Frame(data=part, more=start + FRAME_BYTES < len(data), timed=len(part) >= TIMED_BYTES))

    async def watch(self) -> None:
        """Take receipts until the link breaks, and raise why."""
        while True:
            await self._take_receipt()

    async def _write(self, frame: Frame) -> None:
        if frame.timed:
            self._timed.append((time.perf_counter(), frame.ByteSize()))
        await self._stream.write(frame)

    async def _take_receipt(self) -> None:
        await self._stream.read()
        if not self._timed:
            raise BadData("a receipt came for no frame")
        sent, size = self._timed.popleft()
        seconds = time.perf_counter() - sent
        self._round_trip = min(self._round_trip, seconds)
        if size >= TIMED_BYTES:
            self._samples.append((size, seconds))


async def receive(frames: AsyncIterator[Frame], deliver: Callable[[Parcel], None]) -> AsyncIterator[Receipt]:
    """The receiving end: the body of `Link.Open`."""
    yield Receipt()
    data = bytearray()
    async for frame in frames:
        if frame.timed:
            yield Receipt()
        if frame.filler:
            continue
        data += frame.data
        if len(data) > MAX_PARCEL_BYTES:
            raise BadData(f"a parcel is larger than {MAX_PARCEL_BYTES} bytes")
        if not frame.more:
            try:
                parcel = Parcel.FromString(bytes(data))
            except DecodeError:
                raise BadData("a parcel cannot be decoded") from None
            data.clear()
            deliver(parcel)
