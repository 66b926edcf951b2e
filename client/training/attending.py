"""One process's place in a group at the coordinator, kept across that one's restarts."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from tensorherd.client.connection import Connection
from tensorherd.client.training.keys import Keys
from tensorherd.errors import Disconnected, InvalidRequest, TensorherdError, Unavailable
from tensorherd.v1.group_pb2 import Attendance, Attendee, Roster
from tensorherd.wire.certificates import Credentials, key_id, new_key, proven_key, signing_request

RETRY_SECONDS = 0.2


def own_host(connection: Connection) -> str:
    return os.environ.get("TENSORHERD_MEMBER_HOST") or connection.line.contact.local_host


class Attending:
    """It returns once the group has formed. `ended` is then called if a member dies, or this one is shut out."""

    def __init__(
        self, connection: Connection, name: str, sizes: tuple[int, int], member: dict[str, Any], timeout: float
    ) -> None:
        self._connection, self._key, self.name = connection, new_key(), name
        request, self._pid = signing_request(self._key), os.getpid()
        try:
            own = Attendee(id=key_id(proven_key(request)), host=own_host(connection), **member)
            self._asked = Attendance(group=name, least=sizes[0], size=sizes[1], member=own, signing_request=request)
        except (TypeError, ValueError):
            raise InvalidRequest("a group has a name, and its size and ranks are whole numbers") from None
        self.roster, self._formed, self._closed = Roster(), threading.Event(), False
        self._error: TensorherdError | None = None
        self._replies: Any = None
        self._ended: Callable[[str], None] = lambda _: None
        threading.Thread(target=self._follow, daemon=True).start()
        try:
            if not self._formed.wait(timeout):
                raise Unavailable(f"the group {name} did not form within {timeout:g} s: {self._absent()}")
            if self._error and not self.roster.HasField("group"):
                raise self._error
        except BaseException:
            self._hang_up()
            raise
        self.record = self.roster.group
        self.rank = next(each.rank for each in self.record.members if each.id == own.id)
        self.credentials = Credentials(connection.line.contact.authority, self._key, self.roster.certificate)
        self.kv = Keys(connection, name, self.record.generation, timeout)
        atexit.register(self.leave)

    @property
    def is_shut_out(self) -> bool:
        return self._error is not None

    def watch(self, ended: Callable[[str], None]) -> None:
        self._ended = ended
        if reason := self._error or self.roster.group.broken:
            ended(str(reason))

    def leave(self) -> None:
        atexit.unregister(self.leave)
        if not self._closed and os.getpid() == self._pid:
            with contextlib.suppress(TensorherdError):
                self._connection.call("Leave", self._asked, repeatable=False)
            self._hang_up()

    def _hang_up(self) -> None:
        self._closed = True
        if self._replies:
            self._replies.cancel()

    def _absent(self) -> str:
        waiting, size = self.roster.waiting, self._asked.least
        if waiting and all(each.HasField("rank") for each in waiting):
            return f"it lacks the ranks {sorted({*range(size)} - {each.rank for each in waiting})[:64]}"
        return f"{len(waiting)} of {size} members have come, from {', '.join(sorted({each.host for each in waiting}))}"

    def _follow(self) -> None:
        """However long the coordinator is away, the members go on."""
        while not self._closed and not self._error:
            try:
                first, self._replies = self._connection.open("Attend", self._asked)
                if self._closed:
                    self._replies.cancel()
                self._take(first)
                with self._connection.line.calling():
                    for roster in self._replies:
                        self._take(roster)
            except Disconnected:
                time.sleep(RETRY_SECONDS)
            except TensorherdError as error:
                self._end(error)

    def _take(self, roster: Roster) -> None:
        self.roster = roster
        if roster.HasField("group"):
            self._asked.generation = roster.group.generation
            self._formed.set()
        if roster.group.broken:
            self._ended(roster.group.broken)

    def _end(self, error: TensorherdError) -> None:
        self._error = error
        self._formed.set()
        if not self._closed:
            self._ended(str(error))
