"""Keeps this worker's share of each version on its disk. A new version and a lost copy are the same case.

It fetches and syncs the share, and reports how far it has got. A commit only waits for enough such reports.
"""

import asyncio
import contextlib
import copy
import functools
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tensorherd.errors import DoesNotFit, TensorherdError
from tensorherd.settings import WorkerSettings
from tensorherd.store.homes import Homes
from tensorherd.store.keys import Prefixes
from tensorherd.store.transfer import Transfer, manifest_chunk
from tensorherd.tasks import in_thread, wait_for_event
from tensorherd.v1.store_pb2 import Directory, Holding, Holdings, Version
from tensorherd.weights.names import describe
from tensorherd.weights.source import ahead
from tensorherd.wire.status import to_message
from tensorherd.worker.store.library import Library

log = logging.getLogger(__name__)

THREADS = 8


@dataclass(eq=False)
class _Duty:
    """One version under one layout."""

    version: Version
    homes: Homes
    urgent: bool
    """A writer is waiting for it."""
    stop: threading.Event = field(default_factory=threading.Event)
    again: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] = field(init=False)


class Keeper:
    def __init__(self, library: Library, settings: WorkerSettings, changed: Callable[[], None]) -> None:
        self._library, self._disk, self._settings, self._changed = library, library.disk, settings, changed
        self._loop = asyncio.get_running_loop()
        self._duties: dict[str, _Duty] = {}
        self._holdings: dict[str, Holding] = {}
        self._counting, self._repairing = asyncio.Lock(), asyncio.Lock()
        self._report: Holdings | None = None
        self._disk.on_loss = functools.partial(self._loop.call_soon_threadsafe, self._check_again)

    @property
    def report(self) -> Holdings:
        """The same object until it changes."""
        self._report = self._report or Holdings(versions=self._holdings)
        return self._report

    def follow(self, directory: Directory) -> None:
        host, listed = self._library.host, {each.version.id: each for each in directory.listings}
        for key in self._duties.keys() - listed.keys():
            self._end(key)
        for key in self._holdings.keys() - listed.keys():
            self._hold(key, None)
        for key, listing in listed.items():
            homes, duty = host.peers.homes_without(tuple(listing.full)), self._duties.get(key)
            if duty and duty.homes.layout == homes.layout:
                continue
            if duty:
                self._end(key)
            if any(member.id == host.id for member in homes.members):
                duty = self._duties[key] = _Duty(listing.version, homes, listing.pending)
                duty.task = asyncio.create_task(self._keep(duty))

    def close(self) -> None:
        for key in list(self._duties):
            self._end(key)

    def _end(self, key: str) -> None:
        duty = self._duties.pop(key)
        duty.stop.set()
        duty.task.cancel()

    def _check_again(self) -> None:
        log.warning("a promised copy is damaged or gone, and will be fetched again")
        for duty in self._duties.values():
            duty.again.set()

    async def _keep(self, duty: _Duty) -> None:
        """A host that has gone may be back in a moment, so at first only what is here is counted."""
        if duty.urgent or not duty.version.copies:
            done = await self._attempt(duty, fetch=True)
        else:
            async with self._counting:
                done = await self._attempt(duty, fetch=False)
        while True:
            await (duty.again.wait() if done else wait_for_event(duty.again, self._settings.repair_delay))
            duty.again.clear()
            async with self._repairing:
                done = await self._attempt(duty, fetch=True)

    async def _attempt(self, duty: _Duty, *, fetch: bool) -> bool:
        holding, key = Holding(layout=duty.homes.layout), duty.version.id

        def reach(rank: int) -> None:
            holding.rank = rank
            if not duty.stop.is_set() and duty.urgent:
                self._hold(key, holding)

        try:
            done = await in_thread(self._secure, duty, fetch, lambda rank: self._loop.call_soon_threadsafe(reach, rank))
        except (TensorherdError, OSError) as error:
            known = error if isinstance(error, TensorherdError) else DoesNotFit(f"its disk fails: {error.strerror}")
            holding.error.CopyFrom(to_message(known))
            done = False
            if fetch and holding != self._holdings.get(key):
                log.warning("cannot keep a share of %s: %s", describe(duty.version.model), known)
        duty.urgent = False
        self._hold(key, holding)
        return done

    def _secure(self, duty: _Duty, fetch: bool, reached: Callable[[int], object]) -> bool:
        """First homes come first, so that a write can be acknowledged before its other copies are made."""
        host, model, copies = self._library.host, duty.version.model, duty.version.copies
        with self._disk.pinned(Prefixes.of(model.manifest)):
            for key in model.manifest:
                if not self._disk.promise(key, verify=duty.urgent):
                    self._disk.write(key, manifest_chunk(host, model, key, 0), promising=True)
                    self._disk.promise(key)
        if not copies:
            return True
        transfer = self._library.new_transfer(model, 0)
        ranks = duty.homes.ranks(host.id, copies)[transfer.manifest.partitions]
        with self._disk.pinned(transfer.manifest.prefixes(ranks > 0)):
            problem: TensorherdError | bool = False
            for rank in range(1, copies + 1):
                numbers = map(int, np.flatnonzero(ranks == rank))
                with contextlib.closing(
                    ahead(lambda n: self._promise(transfer, n, fetch, duty.urgent), numbers, THREADS)
                ) as results:
                    for result in results:
                        if duty.stop.is_set():
                            return False
                        problem = problem or result  # One chunk that is lost must not cost the others their copies.
                self._disk.sync()
                if not problem:
                    reached(rank)
        if isinstance(problem, TensorherdError):
            raise problem
        return not problem

    def _promise(self, transfer: Transfer, number: int, fetch: bool, verify: bool) -> TensorherdError | bool:
        """What stands in the way, if anything."""
        key = transfer.manifest.key(number)
        if self._disk.promise(key, verify=verify):
            return False
        try:
            return not (fetch and transfer.fetch(number, keep=True, promising=True) and self._disk.promise(key))
        except DoesNotFit:
            raise
        except TensorherdError as error:
            return error

    def _hold(self, key: str, holding: Holding | None) -> None:
        if holding != self._holdings.get(key):
            self._holdings.pop(key, None)
            if holding:
                self._holdings[key] = copy.copy(holding)
            self._report = None
            self._changed()
