"""Frees the disk of what no version needs, and looks for copies that have rotted.

It acts only on the newest directory, and a write pins its chunks until a manifest names them, so the two cannot race.
"""

import asyncio
import contextlib
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorherd.errors import TensorherdError
from tensorherd.settings import WorkerSettings
from tensorherd.store.keys import PREFIX_BYTES, Prefixes
from tensorherd.store.manifest import identify
from tensorherd.tasks import in_thread
from tensorherd.v1.store_pb2 import Directory, Listing
from tensorherd.worker.store.library import Library

log = logging.getLogger(__name__)

VERIFIED = 64
CACHE_AGE = 7 * 86400
REST = 50
"""A sweep is followed by a rest this many times as long, so that a large disk is not swept all day."""


@dataclass
class _Staged:
    """The chunks of one write, which no manifest names yet."""

    seen_at: float
    pin: contextlib.ExitStack | None = None
    prefixes: set[bytes] = field(default_factory=set)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, bytes) and key[:PREFIX_BYTES] in self.prefixes


class Collector:
    def __init__(self, library: Library, settings: WorkerSettings) -> None:
        self._library, self._host, self._disk, self._settings = library, library.host, library.disk, settings
        self._staged: dict[str, _Staged] = {}
        self._named: dict[str, Prefixes] = {}
        """The chunks of each version, until a while after it was dropped."""
        self._listed_at: dict[str, float] = {}
        self._unverified: Iterator[bytes] = iter(())
        self._started_at, self._sweeping = time.monotonic(), threading.Lock()
        self._dropped: deque[Listing] = deque()
        self._leaving = False
        self._followed = self._host.directory
        """The host has a new one a moment earlier, before its ended writes and dropped versions are known here."""
        self._swept: Directory | None = None
        self._disk.on_full = self._catch_up

    def stage(self, lease: str, key: bytes) -> None:
        """A straggler of a write that has ended does not pin that write again."""
        under_way = lease not in self._staged or lease in self._host.directory.leases
        staged = self._staged.setdefault(lease, _Staged(0))
        staged.seen_at = time.monotonic()
        staged.prefixes.add(key[:PREFIX_BYTES])
        if staged.pin is None and under_way:
            staged.pin = contextlib.ExitStack()
            staged.pin.enter_context(self._disk.pinned(staged))

    def follow(self, new: Directory) -> None:
        """A write that has ended may be evicted. One that was cut short is not collected for a while."""
        old, listed = self._followed, {each.version.id for each in new.listings}
        self._dropped += [each for each in old.listings if each.version.id not in listed]
        committed = {each.version.id for each in new.listings if not each.pending}
        for lease, staged in list(self._staged.items()):
            silent = time.monotonic() - staged.seen_at > self._settings.connect_timeout
            ended = lease in old.leases or lease in committed or silent
            if staged.pin and lease not in new.leases and ended:
                staged.pin.close()
                staged.pin, staged.seen_at = None, time.monotonic()
            forgotten = lease in committed or time.monotonic() - staged.seen_at > self._settings.resume_window
            if staged.pin is None and forgotten:
                del self._staged[lease]
        self._followed = new

    async def run(self) -> None:
        audited_at = time.monotonic()
        while True:
            start, directory = time.monotonic(), self._followed
            self.follow(directory)
            audit = start - audited_at >= self._settings.audit_interval
            try:
                if audit or self._leaving or self._staged or directory is not self._swept:
                    await in_thread(self._sweep)
                if audit:
                    audited_at = start
                    await in_thread(self._audit)
            except OSError as error:
                log.warning("cannot sweep the disk: %s", error)
            shortest = min(self._settings.collect_delay / 4, self._settings.audit_interval)
            await asyncio.sleep(max(shortest, min(REST * (time.monotonic() - start), 100 * shortest)))

    def _catch_up(self) -> None:
        """A sweep frees nothing if the directory changes under it."""
        for _ in range(3):
            if self._swept is not self._followed:
                self._sweep()

    def _sweep(self) -> None:
        with self._sweeping:
            if (directory := self._followed).members and not directory.hold:
                self._sweep_under(directory)
            self._swept = directory

    def _sweep_under(self, directory: Directory) -> None:
        """While any manifest is out of reach, only chunks that are known to be of a dropped version can go."""
        settings, now, shares, blind = self._settings, time.monotonic(), list[Prefixes](), False
        for listing in directory.listings:
            key = listing.version.id
            self._listed_at[key] = now
            try:
                shares += self._chunks(listing, own_share=True)
                self._name(listing)
            except TensorherdError:
                blind = key not in self._named or blind
                shares.append(self._named.get(key) or Prefixes.of(listing.version.model.manifest))
        while self._dropped:  # It may have come and gone between two sweeps.
            listing = self._dropped.popleft()
            self._listed_at[listing.version.id] = now
            with contextlib.suppress(TensorherdError):
                self._name(listing)
        gone = [key for key, at in self._listed_at.items() if now - at > settings.collect_delay]
        expired = Prefixes.union(self._named.pop(key) for key in gone if key in self._named)
        self._listed_at = {key: at for key, at in self._listed_at.items() if key not in gone}
        self._leaving = len(self._listed_at) > len(directory.listings)
        named, promised, staged = Prefixes.union(self._named.values()), Prefixes.union(shares), [*self._staged.values()]
        oldest = (settings.cache_age or CACHE_AGE) if settings.eviction == "age" else None
        # What was staged before a restart is not known.
        orphans_go = not blind and now - self._started_at > settings.resume_window

        def is_surplus(key: bytes) -> bool:
            return key not in promised and (not blind or key in named or key in expired)

        def is_garbage(key: bytes, unused: float) -> bool:
            if key in named:
                return oldest is not None and unused > oldest and key not in promised
            unnamed = key in expired or (orphans_go and unused > settings.collect_delay)
            return unnamed and not any(key in each for each in staged)

        # A newer directory may name any of these chunks.
        self._disk.release(lambda key: self._host.directory is directory and is_surplus(key))
        self._disk.collect(lambda key, unused: self._host.directory is directory and is_garbage(key, unused))
        self._disk.shrink(self._disk.budget)

    def _name(self, listing: Listing) -> None:
        if listing.version.id not in self._named:
            self._named[listing.version.id] = Prefixes.union(self._chunks(listing, own_share=False))

    def _chunks(self, listing: Listing, *, own_share: bool) -> Iterator[Prefixes]:
        version = listing.version
        yield Prefixes.of(version.model.manifest)
        yield Prefixes.of([] if own_share else [identify(version.model.manifest)])  # An origin's, and derived ones.
        if not version.copies:
            return
        if own_share and listing.settled:
            manifest = self._library.manifest(version.model, 0)
            ranks = self._host.peers.homes_without(tuple(listing.full)).ranks(self._host.id, version.copies)
            yield manifest.prefixes(ranks[manifest.partitions] > 0)
        else:
            yield self._library.manifest(version.model, 0).prefixes()

    def _audit(self) -> None:
        self._disk.recount()
        if not (keys := list(itertools.islice(self._unverified, VERIFIED))):
            self._unverified = self._disk.copies()
            keys = list(itertools.islice(self._unverified, VERIFIED))
        for key in keys:
            self._disk.read(key, touch=False)
