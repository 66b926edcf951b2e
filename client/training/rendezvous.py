"""`torchrun --rdzv-backend=tensorherd`: each agent is a member of a group, which forms anew for each start."""

import hashlib
from collections.abc import Callable

from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)

from tensorherd.client.blocking import Client
from tensorherd.client.training.attending import Attending, own_host
from tensorherd.client.training.store import Store
from tensorherd.errors import TensorherdError

_CLOSED = "closed"


class Handler(RendezvousHandler):
    def __init__(self, parameters: RendezvousParameters) -> None:
        self._parameters, self._connection = parameters, Client().connection
        self._attending: Attending | None = None

    def get_backend(self) -> str:
        return "tensorherd"

    def get_run_id(self) -> str:
        return str(self._parameters.run_id)

    def next_rendezvous(self) -> RendezvousInfo:
        if self.is_closed():
            raise RendezvousClosedError
        self.shutdown()
        given, name = self._parameters, f"torchrun-{hashlib.sha256(self.get_run_id().encode()).hexdigest()[:16]}"
        try:
            patience = given.get_as_int("join_timeout") or 600
            self._attending = own = Attending(self._connection, name, (given.min_nodes, given.max_nodes), {}, patience)
        except TensorherdError as error:
            raise RendezvousConnectionError(str(error)) from None
        store, host = Store(own.kv), given.local_addr or own_host(self._connection)
        return RendezvousInfo(
            store, own.rank, len(own.record.members), RendezvousStoreInfo.build(own.rank, store, host)
        )

    def num_nodes_waiting(self) -> int:
        """A spare is no reason to restart a group that is whole."""
        if not self._attending:
            return 0
        roster = self._attending.roster
        present = 0 if roster.group.broken else sum(not each.left for each in roster.group.members)
        return len(roster.waiting) * (present < self._parameters.max_nodes) + self._attending.is_shut_out

    def is_closed(self) -> bool:
        return bool(self._attending and not self._attending.is_shut_out and _CLOSED in self._attending.kv)

    def set_closed(self) -> None:
        if self._attending:
            self._attending.kv.set(_CLOSED, b"")

    def shutdown(self) -> bool:
        if self._attending:
            self._attending.leave()
        self._attending = None
        return True


def creator() -> Callable[[RendezvousParameters], Handler]:
    return Handler
