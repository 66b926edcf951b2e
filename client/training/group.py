"""`client.group`: a rendezvous at the coordinator, then collectives between the members."""

import atexit
import os
from typing import Self

from tensorherd.client.connection import Connection
from tensorherd.client.training.attending import Attending, own_host
from tensorherd.collectives.post import Post
from tensorherd.collectives.team import Team
from tensorherd.settings import MEMBER_PORTS
from tensorherd.units import Address
from tensorherd.wire.certificates import holder_name
from tensorherd.wire.server import bind_free


class Group(Team):
    """Close it when its work is done, as exiting does. A member that dies ends it, and the others' calls raise."""

    def __init__(
        self, connection: Connection, name: str, size: int, rank: int | None, zone: str, timeout: float
    ) -> None:
        host, self._pid = own_host(connection), os.getpid()
        # On one host no firewall is in the way, and any number of groups may be.
        listener = bind_free(host, range(1) if Address(host).is_loopback else MEMBER_PORTS)
        try:
            own = {"rank": rank, "port": listener.getsockname()[1], "zone": zone}
            self._attending = attending = Attending(connection, name, (size, size), own, timeout)
        except BaseException:
            listener.close()
            raise
        members = [(Address(each.host, each.port), holder_name("member", each.id)) for each in attending.record.members]
        super().__init__(Post(attending.rank, members), attending.record, timeout)
        self.name, self.generation, self.kv = name, attending.record.generation, attending.kv
        atexit.register(self.close)
        try:
            attending.watch(self._post.end)
            self._post.connect(listener, attending.credentials)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._pid:  # A fork shares the sockets.
            self._post.close()
            self._attending.leave()

    def abort(self, reason: str) -> None:
        """End it for every member."""
        self._post.end(reason)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
