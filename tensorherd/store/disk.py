"""A host's chunks, a file each: promised copies in `copies/`, and whatever may be evicted in `cache/`.

The folders are the only index. So memory does not grow with the disk, and clients can share one cache.
"""

import contextlib
import errno
import heapq
import math
import os
import shutil
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from tensorherd.errors import BadData, DoesNotFit
from tensorherd.files import make_directory, sync_path
from tensorherd.store.chunks import KEY_BYTES, Chunk
from tensorherd.store.keys import is_place
from tensorherd.store.tally import Tally
from tensorherd.units import format_size

Eviction = Literal["lru", "lfu", "fifo", "age"]
VICTIMS = 4096
"""Chunks that one scan of the cache lines up for eviction."""
RESCAN_SECONDS = 1
STALE_SECONDS = 3600
"""A file that was being written this long ago belonged to a process that died."""


class _Paths(NamedTuple):
    copy: str
    cached: str


class Disk:
    """`budget` is in bytes, or a share of the space that is free or already ours."""

    def __init__(self, root: Path, budget: int | float, tally: Tally, eviction: Eviction = "lru") -> None:
        self._root, self._tally, self._eviction = root, tally, eviction
        self._copies, self._cache, self._incoming = (f"{root}/{name}" for name in ("copies", "cache", "incoming"))
        for folder in (root, self._copies, self._cache, self._incoming):
            make_directory(Path(folder))
        self._lock = threading.RLock()
        self._pins: dict[object, Container[bytes]] = {}
        self._uses = Counter[bytes]()
        self._victims: list[tuple[int, int, bytes]] = []
        self._scanned_at = -math.inf
        self._changes = self._writing = self.used = self.promised = 0
        self.on_loss: Callable[[], object] = lambda: None
        """Called, on any thread, when a promised copy is found damaged or gone."""
        self.on_full: Callable[[], object] = lambda: None
        """Called to give up surplus copies before a new one is refused."""
        self.recount()
        self.budget = budget if isinstance(budget, int) else int(budget * (self.used + shutil.disk_usage(root).free))

    def __contains__(self, key: bytes) -> bool:
        # A chunk moves between the two, and could be missed in both without the lock.
        with self._lock:
            return any(os.path.exists(path) for path in self._paths(key))  # noqa: PTH110

    def read(self, key: bytes, *, cached: bool = True, touch: bool = True) -> Chunk | None:
        """None if it is absent. A damaged one is dropped."""
        with self._lock:
            paths = self._paths(key)
            for path in paths if cached else [paths.copy]:
                with contextlib.suppress(OSError):
                    file = open(path, "rb", buffering=0)  # noqa: PTH123, SIM115
                    break
            else:
                return None
            if touch and self._eviction != "fifo" and path.startswith(self._cache):
                if self._eviction == "lfu":
                    self._uses[key] += 1
                with contextlib.suppress(OSError):
                    os.utime(path, ns=(now := time.time_ns(), now))
        with file, contextlib.suppress(OSError, BadData):
            if (chunk := Chunk(file.readall())).is_intact and (chunk.digest == key or is_place(key)):
                return chunk
        self.reject(key)
        return None

    def reject(self, key: bytes) -> None:
        """Drop a chunk that is damaged."""
        self._tally.add(damaged=1)
        with self._lock:
            promised = self._unlink(self._paths(key).copy)
            self.promised -= promised
            self.discard(key)
        if promised:
            self.on_loss()

    def discard(self, key: bytes) -> None:
        """Drop a chunk from the cache."""
        with self._lock:
            self._unlink(self._paths(key).cached)
            self._uses.pop(key, None)

    def write(self, key: bytes, chunk: Chunk, *, promising: bool = False) -> None:
        """Add a chunk to the cache, whole or not at all, or raise `DoesNotFit`. If `promising`, start to sync it."""
        size, temporary = len(chunk.packed), Path(f"{self._incoming}/{os.getpid()}-{threading.get_ident()}")
        if self.read(key, touch=False):
            return
        reserved = self._reserve(size)
        if promising and not reserved:
            self.on_full()
            reserved = self._reserve(size)
        if not reserved:
            raise DoesNotFit(f"its --disk of {format_size(self.budget)} is full of copies and chunks in use")
        try:
            self._write_file(temporary, chunk.packed)
            if promising and sys.platform == "linux":
                with temporary.open("rb", buffering=0) as file:  # Linux writes dirty pages out, and keeps them.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            with self._lock:
                if key not in self:
                    os.utime(temporary, ns=(now := time.time_ns(), now))  # The file system's own clock is coarse.
                    temporary.rename(self._paths(key).cached)
                    size = 0
                    if not self._is_pinned(key):
                        self._scanned_at = -math.inf
        except OSError as error:
            raise DoesNotFit(f"it cannot write to {self._root}: {error.strerror}") from None
        finally:
            if size:
                temporary.unlink(missing_ok=True)
            with self._lock:
                self.used, self._writing, self._changes = self.used - size, self._writing - 1, self._changes + 1

    def promise(self, key: bytes, *, verify: bool = False) -> bool:
        """Make a chunk that is here a promised copy, and say whether it was here. `sync` completes that.

        One that is already a copy is read only to `verify` it.
        """
        copy, cached = self._paths(key)
        with self._lock:
            promised = os.path.exists(copy)  # noqa: PTH110
        if promised and (not verify or self.read(key, cached=False)):
            return True
        if (chunk := self.read(key, touch=False)) is None:
            return False
        try:
            sync_path(Path(cached))
            with self._lock:
                Path(cached).rename(copy)
                self.promised, self._changes = self.promised + len(chunk.packed), self._changes + 1
        except FileNotFoundError:
            return os.path.exists(copy)  # noqa: PTH110
        except OSError as error:
            raise DoesNotFit(f"it cannot write to {self._root}: {error.strerror}") from None
        return True

    def sync(self) -> None:
        for folder in (self._copies, self._root, self._root.parent):
            sync_path(Path(folder))

    @contextlib.contextmanager
    def pinned(self, keys: Container[bytes]) -> Iterator[None]:
        """These are neither evicted, released nor collected meanwhile."""
        with self._lock:
            self._pins[owner := object()] = keys
        try:
            yield
        finally:
            with self._lock:
                del self._pins[owner]
                self._scanned_at = -math.inf

    def copies(self) -> Iterator[bytes]:
        return (key for key, _ in self._scan(self._copies))

    def release(self, is_surplus: Callable[[bytes], bool]) -> None:
        """Move promised copies to the cache. No chunk is promised between the question and the move."""
        for key, status in self._scan(self._copies):
            with self._lock, contextlib.suppress(FileNotFoundError):
                if is_surplus(key) and not self._is_pinned(key):
                    os.rename(*self._paths(key))  # noqa: PTH104
                    self.promised, self._changes = self.promised - status.st_size, self._changes + 1
                    self._scanned_at = -math.inf

    def collect(self, is_garbage: Callable[[bytes, float], bool]) -> None:
        """Drop from the cache. The question takes a key, and the seconds since that chunk was used."""
        for key, status in self._scan(self._cache):
            with self._lock:
                if is_garbage(key, time.time() - status.st_mtime) and not self._is_pinned(key):
                    self.discard(key)

    def shrink(self, size: int) -> None:
        """Evict until no more than `size` is used, or nothing more can go."""
        with self._lock:
            while self.used > size and (self._victims or self._line_up()):
                uses, touched, key = self._victims.pop()
                with contextlib.suppress(FileNotFoundError):
                    rank = (self._uses[key], Path(self._paths(key).cached).stat().st_mtime_ns)
                    if rank == (uses, touched) and not self._is_pinned(key):
                        self.discard(key)
                        self._tally.add(evictions=1)

    def recount(self) -> None:
        """Notice what another process, or a person, has added or deleted."""
        changes = self._changes
        promised, cached = (sum(s.st_size for _, s in self._scan(folder)) for folder in (self._copies, self._cache))
        for path in Path(self._incoming).glob("*"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > STALE_SECONDS:
                    path.unlink()
        with self._lock:
            if changes != self._changes or self._writing:
                return
            lost, self.promised, self.used = promised < self.promised, promised, promised + cached
        if lost:
            self.on_loss()

    def _reserve(self, size: int) -> bool:
        with self._lock:
            self.shrink(self.budget - size)
            if fits := self.used + size <= self.budget:
                self.used, self._writing = self.used + size, self._writing + 1
            return fits

    def _write_file(self, path: Path, data: bytes) -> None:
        """The disk may fill before the budget does, and its folders may be deleted under us."""
        try:
            path.write_bytes(data)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self.shrink(self.used - 4 * len(data))
            for folder in (self._copies, self._cache, self._incoming):
                Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
            path.write_bytes(data)

    def _line_up(self) -> bool:
        if time.monotonic() - self._scanned_at >= RESCAN_SECONDS:
            loose = ((key, status) for key, status in self._scan(self._cache) if not self._is_pinned(key))
            self._victims = heapq.nsmallest(VICTIMS, ((self._uses[key], s.st_mtime_ns, key) for key, s in loose))[::-1]
            if not self._victims:
                self._scanned_at = time.monotonic()
        return bool(self._victims)

    def _is_pinned(self, key: bytes) -> bool:
        return any(key in keys for keys in self._pins.values())

    def _unlink(self, path: str) -> int:
        try:
            size = Path(path).stat().st_size
            Path(path).unlink()
        except OSError:
            return 0
        self.used, self._changes = self.used - size, self._changes + 1
        return size

    def _paths(self, key: bytes) -> _Paths:
        return _Paths(f"{self._copies}/{key.hex()}", f"{self._cache}/{key.hex()}")

    @staticmethod
    def _scan(folder: str) -> Iterator[tuple[bytes, os.stat_result]]:
        with contextlib.suppress(FileNotFoundError), os.scandir(folder) as files:
            for file in files:
                found = None
                with contextlib.suppress(FileNotFoundError, ValueError):
                    found = bytes.fromhex(file.name), file.stat()
                if found and len(found[0]) == KEY_BYTES:
                    yield found
