"""Frees the disk of what no version needs, and looks for copies that have rotted."""

import asyncio
import contextlib
import itertools
import logging
import time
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

    def stage(self, lease: str, key: bytes) -> None:
        staged = self._staged.setdefault(lease, _Staged(0))
        staged.seen_at = time.monotonic()
        staged.prefixes.add(key[:PREFIX_BYTES])
        if staged.pin is None:
            staged.pin = contextlib.ExitStack()
            staged.pin.enter_context(self._disk.pinned(staged))

    def follow(self, old: Directory, new: Directory) -> None:
        """A write that has ended may be evicted. One that was cut short is not collected for a while."""
        committed = {each.version.id for each in new.listings if not each.pending}
        for lease, staged in list(self._staged.items()):
            ended = lease in old.leases or time.monotonic() - staged.seen_at > self._settings.connect_timeout
            if staged.pin and lease not in new.leases and ended:
                staged.pin.close()
                staged.pin, staged.seen_at = None, time.monotonic()
            forgotten = lease in committed or time.monotonic() - staged.seen_at > self._settings.resume_window
            if staged.pin is None and forgotten:
                del self._staged[lease]

    async def run(self) -> None:
        audited_at, swept = time.monotonic(), None
        while True:
            start, directory = time.monotonic(), self._host.directory
            self.follow(directory, directory)
            audit = start - audited_at >= self._settings.audit_interval
            leaving = self._staged or len(self._named) > len(directory.listings)
            try:
                if directory.members and (audit or leaving or directory is not swept):
                    await in_thread(self._sweep, directory)
                    swept = None if leaving else directory
                if audit:
                    audited_at = start
                    await in_thread(self._audit)
            except (TensorherdError, OSError) as error:
                log.debug("nothing is collected for now: %s", error)
            shortest = min(self._settings.collect_delay / 4, self._settings.audit_interval)
            await asyncio.sleep(max(shortest, min(REST * (time.monotonic() - start), 100 * shortest)))

    def _sweep(self, directory: Directory) -> None:
        """Raises while any manifest is out of reach, since what it names is unknown."""
        settings, now = self._settings, time.monotonic()
        for listing in directory.listings:
            self._listed_at[listing.version.id] = now
            if listing.version.id not in self._named:
                self._named[listing.version.id] = Prefixes.union(self._chunks(listing, own_share=False))
        for key in [key for key, at in self._listed_at.items() if now - at > settings.collect_delay]:
            del self._listed_at[key]
            self._named.pop(key, None)
        named, staged = Prefixes.union(self._named.values()), list(self._staged.copy().values())
        promised = Prefixes.union(each for it in directory.listings for each in self._chunks(it, own_share=True))
        oldest = settings.cache_age or CACHE_AGE if settings.eviction == "age" else None

        def is_garbage(key: bytes, unused: float) -> bool:
            if key in named:
                return oldest is not None and unused > oldest and key not in promised
            return unused > settings.collect_delay and not any(key in each for each in staged)

        # A newer directory may name any of these chunks.
        self._disk.release(lambda key: self._host.directory is directory and key not in promised)
        self._disk.collect(lambda key, unused: self._host.directory is directory and is_garbage(key, unused))
        self._disk.shrink(self._disk.budget)

    def _chunks(self, listing: Listing, *, own_share: bool) -> Iterator[Prefixes]:
        version = listing.version
        yield Prefixes.of(version.model.manifest)
        if not version.copies:
            yield Prefixes.of([] if own_share else [identify(version.model.manifest)])
        elif own_share and listing.settled:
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
