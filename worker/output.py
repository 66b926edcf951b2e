"""What the agent's children print goes into its log. The last lines of those that failed are kept for callers."""

import asyncio
import logging
import socket
import time
from collections import deque

from tensorherd.daemon import read_log_line
from tensorherd.errors import TensorherdError
from tensorherd.v1.diagnosis_pb2 import Failure, Failures
from tensorherd.wire.status import to_message

log = logging.getLogger(__name__)

KEPT_LINES, KEPT_FAILURES, LINE_BYTES = 100, 20, 1000
SEE_LOGS = " (`tensorherd logs` shows its last lines)"


class Output:
    """One child's standard output and error, read until the child has gone. A library's own crash shows here too."""

    def __init__(self, end: socket.socket) -> None:
        self.lines = deque[str](maxlen=KEPT_LINES)
        self._end, self._unfinished = end, b""
        end.setblocking(False)
        asyncio.get_running_loop().add_reader(end, self._read)

    def _read(self) -> None:
        data = self._end.recv(2**16)
        *lines, rest = (self._unfinished + (data or b"\n")).split(b"\n")
        self._unfinished = rest[:LINE_BYTES]
        for line in filter(bytes.strip, lines):
            level, text = read_log_line(line[:LINE_BYTES].decode(errors="replace"))
            log.log(level, "%s", text)
            self.lines.append(text)
        if not data:
            asyncio.get_running_loop().remove_reader(self._end)
            self._end.close()


class Postmortems:
    def __init__(self) -> None:
        self._kept = deque[tuple[Failure, Output | None]](maxlen=KEPT_FAILURES)

    def add(self, name: str, shard: str, error: TensorherdError, output: Output | None) -> None:
        """Lines that are still on their way are shown with it too."""
        self._kept.append((Failure(name=name, shard=shard, time=time.time(), error=to_message(error).message), output))

    def listed(self) -> Failures:
        found = Failures()
        for failure, output in self._kept:
            found.failures.add(lines=output.lines if output else ()).MergeFrom(failure)
        return found
