"""A trainer's way to one parameter server: the coordinator says where its shards are, and each has a connection."""

import contextlib
import json
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import grpc
import torch

from tensorherd.client.connection import Connection
from tensorherd.errors import Disconnected, TensorherdError, Unavailable
from tensorherd.training import ServerSpec
from tensorherd.v1.parameters_pb2 import FindRequest, Pieces, PullRequest, ServerReply, ServerShard, Snapshot
from tensorherd.v1.parameters_pb2_grpc import ParametersStub
from tensorherd.weights.source import TensorInfo
from tensorherd.wire.certificates import Credentials, new_key, signing_request
from tensorherd.wire.channels import CLIENT_KEEPALIVE, dial_worker
from tensorherd.wire.codecs import Bytes
from tensorherd.wire.compression import Compression
from tensorherd.wire.link import PURPOSE_KEY
from tensorherd.wire.server import RECHECK_SECONDS
from tensorherd.wire.status import calling
from tensorherd.wire.tensors import SLOW_LINK, batches, decode, to_bytes

Tensors = dict[str, torch.Tensor]


class Finder:
    """It makes the server if there is none, and keeps to that one, whatever takes its name later."""

    def __init__(self, connection: Connection, spec: ServerSpec) -> None:
        self._connection, self._key = connection, new_key()
        self._asked = FindRequest(spec=spec.to_struct(), signing_request=signing_request(self._key))
        self._asked.id = self.find().server.id

    def find(self, snapshot: Snapshot | None = None, generation: int = 0) -> ServerReply:
        (asked := FindRequest(snapshot=snapshot, generation=generation)).MergeFrom(self._asked)
        reply: ServerReply = self._connection.call("Find", asked, long=True)
        return reply

    def credentials(self, reply: ServerReply) -> Credentials:
        return Credentials(self._connection.line.contact.authority, self._key, reply.certificate)


class Shard:
    def __init__(self, where: ServerShard, credentials: Credentials, timeout: float) -> None:
        self.channel = grpc.secure_channel(*dial_worker(where.address, where.node, credentials, CLIENT_KEEPALIVE))
        self._stub, self._compression = ParametersStub(self.channel), Compression()
        self._options: dict[str, Any] = {"metadata": ((PURPOSE_KEY, where.id),), "timeout": timeout}

    def push(self, tensors: Tensors, last: Pieces) -> Pieces:
        parts = [*(Pieces(tensors=batch) for batch in batches(tensors, self._compression, SLOW_LINK)), last]
        with _calling():
            return self._stub.Push(iter(parts), **self._options)

    def pull(self, asked: PullRequest) -> tuple[Tensors, int]:
        with _calling():
            parts = list(self._stub.Pull(asked, **self._options))
        return {key: decode(each) for part in parts for key, each in part.tensors.items()}, parts[0].version


@contextlib.contextmanager
def _calling() -> Iterator[None]:
    try:
        with calling("a shard of the parameter server"):
            yield
    except ValueError:
        raise Disconnected("the connection to a shard of the parameter server was closed") from None


class Shards(list[Shard]):
    """Those of one generation. A worker that is cut off or removed may go on answering, so the coordinator is asked."""

    def __init__(self, finder: Finder, reply: ServerReply, timeout: float) -> None:
        super().__init__(Shard(each, finder.credentials(reply), timeout) for each in reply.server.shards)
        self.generation, self._closed = reply.server.generation, threading.Event()
        threading.Thread(target=self._watch, args=(finder,), daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        for shard in self:
            shard.channel.close()

    def _watch(self, finder: Finder) -> None:
        while not self._closed.wait(RECHECK_SECONDS):
            try:
                if (server := finder.find().server).generation != self.generation or not server.shards:
                    self.close()
            except Unavailable:  # Training goes on without a coordinator.
                continue
            except TensorherdError:
                self.close()


class Frozen:
    """One version as a `Source`, read from the copies that the shards have kept of it, with `notes` beside it."""

    def __init__(self, shards: Shards, version: int, notes: Mapping[str, bytes]) -> None:
        self._version, self._notes, self.files = version, notes, list[str]()
        self.tensors = {name: TensorInfo("uint8", (len(data),)) for name, data in notes.items()}
        self._holders: dict[str, Shard] = {}
        for shard in shards:
            for key, (dtype, shape) in json.loads(bytes(self._fetch(shard, "*"))).items():
                self.tensors[key], self._holders[key] = TensorInfo(dtype, tuple(shape)), shard

    def read(self, tensor: str, start: int, stop: int) -> Bytes:
        return (self._notes.get(tensor) or self._fetch(self._holders[tensor], tensor))[start:stop]

    def read_file(self, name: str) -> bytes:
        raise KeyError(name)

    def _fetch(self, shard: Shard, key: str) -> Bytes:
        return to_bytes(shard.pull(PullRequest(version=self._version, frozen=key))[0][key])
