"""What a host's transfers share: its disk, its peers, and the chunks that are on their way."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future

from tensorherd.errors import DoesNotFit
from tensorherd.recent import Recent
from tensorherd.store.chunks import Chunk
from tensorherd.store.disk import Disk
from tensorherd.store.peers import Peers
from tensorherd.store.tally import Tally
from tensorherd.v1.store_pb2 import Directory

MEMORY_BYTES = 32 * 2**20


class Host:
    """A worker has an `id`, and serves what it fetches. A client has none, and may have no disk."""

    def __init__(self, disk: Disk | None, peers: Peers, tally: Tally, own_id: str = "") -> None:
        self.disk, self.peers, self.tally, self.id = disk, peers, tally, own_id
        self.directory = Directory()
        self.arriving: dict[bytes, Future[Chunk | None]] = {}
        self.memory = Recent[bytes, Chunk](MEMORY_BYTES, lambda chunk: len(chunk.packed) + 256)
        """Manifests, which must be at hand on a full disk too, and differences, by both keys, for the next peer."""

    def follow(self, directory: Directory, fastest: Mapping[str, str] | None = None) -> None:
        self.directory = directory
        self.peers.update(directory.members, fastest)

    def read(self, key: bytes, *, cached: bool = True, touch: bool = True) -> Chunk | None:
        return (self.disk and self.disk.read(key, cached=cached, touch=touch)) or self.memory.get(key)

    def cache(self, key: bytes, chunk: Chunk) -> None:
        """Keep it if there is room."""
        if self.disk:
            with contextlib.suppress(DoesNotFit):
                self.disk.write(key, chunk)

    @contextlib.contextmanager
    def fetching(self, key: bytes) -> Iterator[tuple[Chunk | None, Callable[[Chunk | None], None]]]:
        """Yields the chunk if another thread has just fetched it, and what ends others' wait for this one."""
        own = Future[Chunk | None]()
        own.set_running_or_notify_cancel()
        chunk = None
        while chunk is None and (first := self.arriving.setdefault(key, own)) is not own:
            chunk = first.result()

        def announce(arrived: Chunk | None) -> None:
            if self.arriving.get(key) is own:
                del self.arriving[key]
                own.set_result(arrived)

        try:
            yield chunk, announce
        finally:
            announce(None)
