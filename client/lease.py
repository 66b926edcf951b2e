"""One read or write of the store: while it lasts, the caller is one more host among the workers."""

import contextlib
import threading
from collections.abc import Iterator

import grpc

from tensorherd.client.connection import Connection
from tensorherd.store.disk import Disk
from tensorherd.store.host import Host
from tensorherd.store.peers import Dialling, Peers
from tensorherd.store.tally import Tally
from tensorherd.v1.catalog_pb2 import Grant, LeaseRequest
from tensorherd.wire.certificates import Credentials, new_key, signing_request
from tensorherd.wire.channels import CLIENT_KEEPALIVE

CHUNK_SECONDS = 300


@contextlib.contextmanager
def leased(
    connection: Connection, request: LeaseRequest, disk: Disk | None, tally: Tally
) -> Iterator[tuple[Grant, Host]]:
    key = new_key()
    request.signing_request = signing_request(key)
    grant, grants = connection.open("Lease", request)
    peers = Peers(Dialling(lambda: credentials, CLIENT_KEEPALIVE, connection.timeout, CHUNK_SECONDS))
    host = Host(disk, peers, tally)

    def follow() -> None:
        with contextlib.suppress(grpc.RpcError):  # The members that are known serve a reader as well as before.
            for later in grants:
                host.follow(later.directory)

    try:
        credentials = Credentials(connection.line.contact.authority, key, grant.certificate)
        host.follow(grant.directory)
        threading.Thread(target=follow, daemon=True).start()
        yield grant, host
    finally:
        grants.cancel()
        peers.update([])
