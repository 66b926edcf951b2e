"""Messages between all the members of a training group, over a connection each way.

The rendezvous is the coordinator's, so unlike a ring's links these are never opened again: a group that has lost one
has ended.
"""

import contextlib
import socket
import ssl
import struct
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from queue import SimpleQueue

from tensorherd.errors import Unavailable
from tensorherd.units import Address
from tensorherd.wire import sockets
from tensorherd.wire.certificates import Credentials, tls_context
from tensorherd.wire.codecs import Bytes

MAX_MESSAGE_BYTES, QUICK_BYTES, BACKLOG_BYTES = 2**26, 2**16, 2**26
CONNECT_SECONDS, FLUSH_SECONDS = 10, 30
_HEADER = struct.Struct("<qqI")
Message = tuple[int, int, bytearray]
"""Its sender, its label and its body."""


class _Line:
    """To one member. What is small and has nothing before it is written by the caller; the rest, by a thread."""

    def __init__(self, connection: ssl.SSLSocket) -> None:
        self.connection, self._queue = connection, SimpleQueue[bytes | None]()
        self._room, self._backlog = threading.Condition(), 0
        self._writer = threading.Thread(target=self._drain, daemon=True)
        self._writer.start()

    def send(self, data: bytes) -> None:
        with self._room:
            if not self._backlog and len(data) <= QUICK_BYTES:
                self._write(data)
                return
            self._room.wait_for(lambda: self._backlog < BACKLOG_BYTES)
            self._backlog += len(data)
            self._queue.put(data)

    def finish(self) -> None:
        self._queue.put(None)

    def flush(self) -> None:
        """However slow the link, so long as it moves."""
        before = -1
        while self._writer.is_alive() and before != (before := self._backlog):
            self._writer.join(FLUSH_SECONDS)

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # Whoever then waits for that member finds that it has gone.
            self.connection.sendall(data)

    def _drain(self) -> None:
        while data := self._queue.get():
            self._write(data)
            with self._room:
                self._backlog -= len(data)
                self._room.notify_all()
        with self._room:
            self.connection.close()


class Post:
    """Each message goes to a box. Those from one member arrive in the order sent."""

    def __init__(self, rank: int, members: Sequence[tuple[Address, str]]) -> None:
        """Each member's address, and the name in its certificate."""
        self.rank, self.size, self._members = rank, len(members), members
        self.others = [each % self.size for each in range(rank + 1, rank + self.size)]
        self._lines, self._incoming = dict[int, _Line](), dict[int, ssl.SSLSocket]()
        self._boxes, self._arrived = defaultdict[int, deque[Message]](deque), threading.Condition()
        self._gone, self.ended = list[int](), ""
        self.sent_bytes = 0

    def connect(self, listener: socket.socket, credentials: Credentials) -> None:
        serving, dialling = (tls_context(credentials, server=each) for each in (True, False))
        serving.num_tickets = 0  # A socket that is closed with one unread would be reset, and lose what it has sent.
        threading.Thread(target=self._accept, args=(listener, serving), daemon=True).start()
        try:
            for rank in self.others:
                address, name = self._members[rank]
                (connection := sockets.dial(dialling, address, name, CONNECT_SECONDS)).settimeout(None)
                self._lines[rank] = _Line(connection)
        except OSError as error:
            self.end(f"rank {self.rank} cannot reach rank {rank} at {address}: {error.strerror or error}")
        with self._arrived:
            if not self._arrived.wait_for(
                lambda: self.ended or len(self._incoming) == self.size - 1, 2 * CONNECT_SECONDS
            ):
                missing = {*range(self.size)} - {self.rank, *self._incoming}
                self.end(f"{ranks_text(missing)} cannot reach rank {self.rank} at {self._members[self.rank][0]}")
        sockets.hang_up(listener)
        self.check()

    def send(self, ranks: Collection[int], box: int, label: int, *body: Bytes) -> None:
        self.check()
        data = b"".join([_HEADER.pack(box, label, sum(map(len, body))), *body]) if ranks else b""
        self.sent_bytes += len(data) * len(ranks)
        for rank in ranks:
            self._lines[rank].send(data)

    def take(
        self, box: int, awaited: Collection[int], seconds: float, *, only: bool = False, stuck: Callable[[], str] = str
    ) -> Message:
        """The next in a box; with `only`, the next from the `awaited`. The group ends if that cannot come."""
        deadline = time.monotonic() + seconds
        with self._arrived:
            while True:
                messages = self._boxes.get(box, ())
                if found := next((each for each in messages if not only or each[0] in awaited), None):
                    self._boxes[box].remove(found)
                    if not messages:
                        del self._boxes[box]
                    return found
                if any(each in awaited for each in self._gone):  # The later ones may only have followed the first.
                    then = f", and then {ranks_text(self._gone[1:])}" * (len(self._gone) > 1)
                    self.end(f"rank {self._gone[0]} left the group, or died{then}")
                elif reason := stuck():
                    self.end(reason)
                elif not self.ended and not self._arrived.wait(max(deadline - time.monotonic(), 0)):
                    self.end(f"{ranks_text(awaited)} did not answer within {seconds:g} s")
                self.check()

    def has(self, box: int, sender: int | None = None) -> bool:
        with self._arrived:
            return any(sender in (None, each[0]) for each in self._boxes.get(box, ()))

    def check(self) -> None:
        if self.ended:
            raise Unavailable(self.ended)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """A rank that stops halfway, if only for an interrupt, would take what is left for a later call's."""
        try:
            yield
        except BaseException:
            self.end(f"rank {self.rank} has failed within a collective")
            raise

    def end(self, reason: str) -> None:
        """The others see the connections close."""
        with self._arrived:
            self.ended = self.ended or reason
            self._arrived.notify_all()
            for connection in (*self._incoming.values(), *(line.connection for line in self._lines.values())):
                sockets.hang_up(connection)

    def close(self) -> None:
        """What has been sent still arrives."""
        for line in self._lines.values():
            line.finish()
        for line in self._lines.values():
            line.flush()
        self.end("the group has been closed")
        with self._arrived:
            self._boxes.clear()

    def _accept(self, listener: socket.socket, context: ssl.SSLContext) -> None:
        with contextlib.suppress(OSError), listener:
            while True:
                threading.Thread(target=self._read, args=(listener.accept()[0], context), daemon=True).start()

    def _read(self, plain: socket.socket, context: ssl.SSLContext) -> None:
        try:
            connection, name = sockets.accept(context, plain, CONNECT_SECONDS)
        except OSError:
            return
        with connection:
            sender = next((rank for rank, (_, known) in enumerate(self._members) if known == name), None)
            with self._arrived:
                if sender is None or self.ended or self._incoming.setdefault(sender, connection) is not connection:
                    return
                self._arrived.notify_all()
            connection.settimeout(None)
            with contextlib.suppress(OSError):
                while True:
                    box, label, size = _HEADER.unpack(sockets.read_exactly(connection, _HEADER.size))
                    if size > MAX_MESSAGE_BYTES:
                        break
                    body = sockets.read_exactly(connection, size)
                    with self._arrived:
                        self._boxes[box].append((sender, label, body))
                        self._arrived.notify_all()
            with self._arrived:
                self._gone.append(sender)
                self._arrived.notify_all()


def ranks_text(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)[:32]))}"
