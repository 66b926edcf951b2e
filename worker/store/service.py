"""The `Store` service."""

import asyncio
import contextlib
import functools
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from google.protobuf.empty_pb2 import Empty

from tensorherd.errors import BadData, DoesNotFit, InvalidRequest, PermissionDenied
from tensorherd.settings import WorkerSettings
from tensorherd.store.chunks import KEY_BYTES, Chunk
from tensorherd.tasks import in_thread, wait_for_event
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.v1.store_pb2 import (
    Directory,
    FillProgress,
    FillRequest,
    GetReply,
    GetRequest,
    Holds,
    PutReply,
    PutRequest,
    ReadRequest,
    StoreStats,
)
from tensorherd.wire.server import Call, Context
from tensorherd.worker.store.collector import Collector
from tensorherd.worker.store.library import Library
from tensorherd.worker.store.relays import Relays

T = TypeVar("T")
RELAY_SECONDS = 20
"""How long a caller that was sent here waits for a chunk that is on its way."""
START_SECONDS = 1.5
"""How far this worker may be behind the next in a chain, as when they start."""
PROGRESS_SECONDS = 0.2


class StoreService:
    def __init__(self, library: Library, collector: Collector, settings: WorkerSettings) -> None:
        self._library, self._host, self._collector, self._settings = library, library.host, collector, settings
        self._relays, self._followed = Relays(), asyncio.Event()
        self._admitted: set[str] = set()
        self._listed: set[tuple[bytes, ...]] = set()
        # A call that waits for another worker must not take the threads with which this one answers that worker.
        self._disk, self._own, self._relayed = (ThreadPoolExecutor(count, "store") for count in (8, 32, 16))

    def follow(self, directory: Directory) -> None:
        self._admitted = {self._host.id, *(member.id for member in directory.members), *directory.operators}
        self._listed = {tuple(each.version.model.manifest) for each in directory.listings}
        self._followed.set()
        self._followed = asyncio.Event()

    async def Survey(self, model: PinnedModel, context: Context) -> Holds:
        await self._admit(context)
        return Holds(chunks=await _run(self._disk, self._library.survey, model))

    async def Get(self, request: GetRequest, context: Context) -> GetReply:
        caller, start, chunk = await self._admit(context), time.monotonic(), None
        _check_keys(request.key, request.base)
        if request.relays and (relay := self._relays.pass_on(request.key, caller, request.avoid, request.claim, start)):
            return GetReply(redirect=relay, serving=self._library.serving())
        while request.follows and time.monotonic() - start < START_SECONDS and request.key not in self._host.arriving:
            if chunk := await _run(self._disk, self._host.read, request.key):
                break
            await asyncio.sleep(START_SECONDS / 100)
        if request.wait and not chunk and (arriving := self._host.arriving.get(request.key)):
            done, _ = await asyncio.wait([asyncio.wrap_future(arriving)], timeout=RELAY_SECONDS)
            chunk = arriving.result() if done else None
        waited = time.monotonic() - start
        if chunk is None or request.base:
            chunk = await _run(self._disk, self._read, request.key, request.base, chunk)
        return GetReply(chunk=chunk.packed if chunk else None, waited_seconds=waited, serving=self._library.serving())

    async def Read(self, request: ReadRequest, context: Context) -> GetReply:
        relayed = await self._admit(context) != self._host.id
        if relayed and not await self._learns(lambda: tuple(request.model.manifest) in self._listed):
            raise InvalidRequest("that model is not in the catalog")
        read = functools.partial(self._library.read, bypass=request.bypass, relayed=relayed)
        chunk, fetched = await _run(self._relayed if relayed else self._own, read, request.model, request.number)
        return GetReply(chunk=chunk.packed, fetched=fetched, serving=relayed and self._library.serving())

    async def Put(self, request: PutRequest, context: Context) -> PutReply:
        await self._admit(context)
        _check_keys(request.key, request.base)
        self._collector.stage(request.lease, request.key)
        known = request.lease in self._host.directory.leases
        try:
            return await _run(self._disk, self._take, request)
        except DoesNotFit:
            # The directory that names this write may also drop a version, and so make room.
            if known or not await self._learns(lambda: request.lease in self._host.directory.leases):
                raise
            return await _run(self._disk, self._take, request)

    async def Keep(self, request: PutRequest, context: Context) -> PutReply:
        if await self._admit(context) != self._host.id:
            raise PermissionDenied("only this worker's own shards may cache what they convert")
        _check_keys(request.key, request.base)
        await _run(self._disk, self._host.cache, request.key, Chunk(request.chunk))
        return PutReply()

    async def Fill(self, request: FillRequest, _: Context) -> AsyncIterator[FillProgress]:
        latest, stop = FillProgress(), threading.Event()

        def fill() -> None:
            nonlocal latest
            with contextlib.closing(self._library.fill(request)) as steps:
                for step in steps:
                    latest = step
                    if stop.is_set():
                        return

        filling = in_thread(fill)
        try:
            while not filling.done():
                await asyncio.wait([filling], timeout=PROGRESS_SECONDS)
                yield latest
            filling.result()
            yield latest
        finally:
            stop.set()
            filling.cancel()

    async def Stats(self, _: Empty, __: Context) -> StoreStats:
        return self._library.stats()

    def _read(self, key: bytes, base_key: bytes, chunk: Chunk | None) -> Chunk | None:
        if base_key and (known := self._host.memory.get(key + base_key)):
            return known
        if (chunk := chunk or self._host.read(key)) and base_key and (base := self._host.read(base_key, touch=False)):
            with contextlib.suppress(BadData):
                return self._host.memory.put(key + base_key, chunk.against(base))
        return chunk

    def _take(self, request: PutRequest) -> PutReply:
        host, disk, packed = self._host, self._library.disk, request.chunk
        if packed:
            chunk = Chunk(packed)
            if chunk.digest != request.key or not chunk.is_intact:
                raise BadData("a chunk does not match its key")
            raw = chunk.raw(host.read(request.base, touch=False) if chunk.is_difference else None)
            disk.write(request.key, chunk.whole(raw), promising=True)
            if chunk.is_difference:
                host.memory.put(request.key + request.base, chunk)
            host.tally.add(transfers=1, published_bytes=chunk.size, wire_bytes=len(packed))
        held = bool(packed) or disk.read(request.key, touch=False) is not None
        return PutReply(
            held=held, holds_base=bool(request.base) and request.base in disk, serving=self._library.serving()
        )

    async def _admit(self, context: Context) -> str:
        """A certificate outlasts a removal or a revocation, so each call is checked against the directory."""
        caller = sys.intern(Call.of(context).holder.partition(".")[0])
        if caller not in (self._host.id, "coordinator") and not await self._learns(lambda: caller in self._admitted):
            raise PermissionDenied("this worker does not know the caller as a member or an operator")
        return caller

    async def _learns(self, fact: Callable[[], bool]) -> bool:
        """The caller may have had its directory before this worker."""
        deadline = time.monotonic() + self._settings.connect_timeout
        while not fact() and (left := deadline - time.monotonic()) > 0:
            await wait_for_event(self._followed, left)
        return fact()


def _run(pool: ThreadPoolExecutor, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(pool, function, *args)


def _check_keys(key: bytes, base: bytes) -> None:
    if len(key) != KEY_BYTES or len(base) not in (0, KEY_BYTES):
        raise InvalidRequest(f"a chunk's key has {KEY_BYTES} bytes")
