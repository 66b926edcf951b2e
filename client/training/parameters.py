"""`client.parameters`: tensors that live on workers, with the optimizer beside them."""

import contextlib
import json
import logging
import math
import os
import secrets
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import TYPE_CHECKING, Any, TypeVar

import grpc
import torch

from tensorherd.client.tensors import StateDict
from tensorherd.errors import InvalidRequest, NotFound, PermissionDenied, RolledBack, TensorherdError, Unavailable
from tensorherd.pieces import LAYOUT, Shapes, describe, pieces, read_shapes
from tensorherd.specs import PublicationSpec
from tensorherd.training import ServerSpec
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.v1.parameters_pb2 import FindRequest, Pieces, PullRequest, ServerReply, Snapshot
from tensorherd.v1.parameters_pb2_grpc import ParametersStub
from tensorherd.weights.names import version_name
from tensorherd.weights.source import Source, TensorInfo
from tensorherd.wire.certificates import Credentials, new_key, signing_request
from tensorherd.wire.channels import CLIENT_KEEPALIVE, dial_worker
from tensorherd.wire.codecs import Bytes
from tensorherd.wire.compression import Compression
from tensorherd.wire.link import PURPOSE_KEY
from tensorherd.wire.status import calling
from tensorherd.wire.tensors import SLOW_LINK, batches, decode, dtype_name, from_bytes, to_bytes

if TYPE_CHECKING:
    from tensorherd.client.blocking import Client

log = logging.getLogger(__name__)

T = TypeVar("T")
RETRY_SECONDS, LAG_SECONDS = 0.1, 5
Tensors = dict[str, torch.Tensor]


class _Shard:
    def __init__(self, channel: grpc.Channel, key: str, timeout: float) -> None:
        self.channel, self._stub, self._compression = channel, ParametersStub(channel), Compression()
        self._options: dict[str, Any] = {"metadata": ((PURPOSE_KEY, key),), "timeout": timeout}

    def push(self, tensors: Tensors, last: Pieces) -> Pieces:
        parts = [*(Pieces(tensors=batch) for batch in batches(tensors, self._compression, SLOW_LINK)), last]
        with calling("a shard of the parameter server"):
            return self._stub.Push(iter(parts), **self._options)

    def pull(self, asked: PullRequest) -> tuple[Tensors, int]:
        with calling("a shard of the parameter server"):
            parts = list(self._stub.Pull(asked, **self._options))
        return {key: decode(each) for part in parts for key, each in part.tensors.items()}, parts[0].version


class _Frozen:
    """One version as a `Source`, read from the copies that the shards have kept of it."""

    def __init__(self, shards: list[_Shard], version: int, layout: bytes) -> None:
        self._version, self._layout, self.files = version, layout, list[str]()
        self.tensors, self._holders = {LAYOUT: TensorInfo("uint8", (len(layout),))}, dict[str, _Shard]()
        for shard in shards:
            for key, (dtype, shape) in json.loads(bytes(to_bytes(self._fetch(shard, "*")))).items():
                self.tensors[key], self._holders[key] = TensorInfo(dtype, tuple(shape)), shard

    def read(self, tensor: str, start: int, stop: int) -> Bytes:
        return (self._layout if tensor == LAYOUT else to_bytes(self._fetch(self._holders[tensor], tensor)))[start:stop]

    def read_file(self, name: str) -> bytes:
        raise KeyError(name)

    def _fetch(self, shard: _Shard, key: str) -> torch.Tensor:
        return shard.pull(PullRequest(version=self._version, frozen=key))[0][key]


class ParameterServer:
    """One trainer's handle. After a lost host, its next push or pull raises `RolledBack`, once."""

    def __init__(self, client: "Client", spec: ServerSpec, rank: int | None, timeout: float) -> None:
        self._client, self._spec, self._timeout, self._key = client, spec, timeout, new_key()
        self._session, self._pushes = secrets.token_hex(8), 0
        self._trainer = os.environ.get("RANK", self._session) if rank is None else str(rank)
        self._shards, self._generation, self._expected = list[_Shard](), 0, -1
        self._threads, self._snapshots = ThreadPoolExecutor(spec.shards, "shard"), ThreadPoolExecutor(1, "snapshot")
        self.snapshot: Future[None] | None = None
        """The last one that this trainer has been asked to store."""
        self._find()

    def init(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Only the first call counts, whichever trainer makes it. It returns when the shards are ready."""
        given = _checked(tensors)
        shapes = {name: (dtype_name(each.dtype), tuple(each.shape)) for name, each in given.items()}
        if not any(each.numel() for each in given.values()):
            raise InvalidRequest("a parameter server needs some parameters")
        while not self._find().server.HasField("latest"):
            flat = {each.key: given[each.tensor].reshape(-1)[each.span] for each in pieces(shapes, 1)}
            with contextlib.suppress(NotFound):  # Others have pushed it out with theirs.
                self._store(StateDict(flat | {LAYOUT: from_bytes(describe(shapes), "uint8", (-1,))}, {}), 0, 0)
        self._connect()
        if shapes != self._shapes:
            raise InvalidRequest(f"{self._spec.name} has other tensors already; remove it, or choose another name")

    def push(self, gradients: Mapping[str, torch.Tensor | None]) -> int:
        """Return the version. However often it is sent, it counts once. A gradient of None leaves its tensor alone."""
        given = _checked({name: each for name, each in gradients.items() if each is not None})
        if self._expected < 0:
            self.pull()
        for name, each in given.items():
            if name not in self._shapes or tuple(each.shape) != tuple(self._shapes[name][1]):
                raise InvalidRequest(f"{self._spec.name} has no tensor {name[:200]!r} of the shape {list(each.shape)}")
        self._pushes, dealt = self._pushes + 1, [Tensors() for _ in range(self._spec.shards)]
        for piece in pieces({name: self._shapes[name] for name in given}, self._spec.shards):
            dealt[piece.shard][piece.key] = given[piece.tensor].reshape(-1)[piece.span]
        last = Pieces(
            version=self._expected, trainer=self._trainer, session=self._session, number=self._pushes, whole=True
        )
        replies = self._on_each(lambda at, shard: shard.push(dealt[at], last))
        self._expected += self._spec.mode == "sync"
        if replies[0].due:
            self.snapshot = self._snapshots.submit(
                self._take_snapshot, self._shards, replies[0].version, self._generation
            )
        return min(each.version for each in replies)

    def pull(self) -> tuple[Tensors, int]:
        """The tensors and their version. In the mode sync, that includes this trainer's last push."""
        found = self._on_each(lambda _, shard: shard.pull(PullRequest(version=max(self._expected, 0))))
        tensors = {
            name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, (dtype, shape) in self._shapes.items()
        }
        for piece in pieces(self._shapes, self._spec.shards):
            tensors[piece.tensor].view(-1)[piece.span] = found[piece.shard][0][piece.key]
        self._expected = min(version for _, version in found)
        return tensors, self._expected

    def remove(self) -> None:
        """Stop its shards. Its snapshots stay in the store."""
        self._client.remove_parameters(self._spec.name)

    def _on_each(self, work: Callable[[int, _Shard], T]) -> list[T]:
        done, deadline, refused = dict[int, T](), time.monotonic() + self._timeout, math.inf
        while len(done) < self._spec.shards:
            if not self._shards:
                self._connect()
            calls = {self._threads.submit(work, at, each): at for at, each in enumerate(self._shards) if at not in done}
            try:
                for call in as_completed(calls):
                    done[calls[call]] = call.result()
            except (Unavailable, PermissionDenied) as error:  # A shard may hear of a new token after its holder does.
                refused = min(refused, time.monotonic()) if isinstance(error, PermissionDenied) else math.inf
                self._hang_up()
                if time.monotonic() > min(deadline, refused + LAG_SECONDS):
                    raise
                time.sleep(RETRY_SECONDS)
        return [done[at] for at in sorted(done)]

    def _connect(self) -> None:
        deadline = time.monotonic() + self._timeout
        while (reply := self._find()).problem:
            if time.monotonic() > deadline:
                raise Unavailable(f"{self._spec.name} is not ready after {self._timeout:g} s: {reply.problem}")
            time.sleep(RETRY_SECONDS)
        server, before = reply.server, self._generation
        if not before:
            with self._client.weights.open(version_name(server.start.model), cache=False) as source:
                self._shapes: Shapes = read_shapes(source)
        self._hang_up()
        own = Credentials(self._client.connection.line.contact.authority, self._key, reply.certificate)
        channels = (
            grpc.secure_channel(*dial_worker(each.address, each.node, own, CLIENT_KEEPALIVE)) for each in server.shards
        )
        self._shards = [
            _Shard(channel, each.id, self._timeout) for channel, each in zip(channels, server.shards, strict=True)
        ]
        self._generation = server.generation
        if before not in (0, server.generation):
            self._expected = server.start.version
            raise RolledBack(
                f"{self._spec.name} has lost a shard, and gone back to version {self._expected}", self._expected
            )

    def _hang_up(self) -> None:
        shards, self._shards = self._shards, []
        for shard in shards:
            shard.channel.close()

    def _find(self, snapshot: Snapshot | None = None, generation: int = 0) -> ServerReply:
        asked = FindRequest(
            spec=self._spec.to_struct(),
            snapshot=snapshot,
            generation=generation,
            signing_request=signing_request(self._key),
        )
        reply: ServerReply = self._client.connection.call("Find", asked, long=True)
        return reply

    def _take_snapshot(self, shards: list[_Shard], version: int, generation: int) -> None:
        try:
            self._store(_Frozen(shards, version, describe(self._shapes)), version, generation)
        except (TensorherdError, ValueError) as error:
            log.warning("version %d of %s has no snapshot: %s", version, self._spec.name, error)

    def _store(self, source: Source, version: int, generation: int) -> None:
        number = self._client.weights.write_source(PublicationSpec(name=self._spec.snapshots, keep=2), source, {})[0]
        self._find(Snapshot(model=PinnedModel(revision=str(number)), version=version), generation)


def _checked(tensors: Mapping[str, Any]) -> Tensors:
    for name, each in tensors.items():
        if not (
            isinstance(name, str) and name.isprintable() and isinstance(each, torch.Tensor) and each.is_floating_point()
        ):
            raise InvalidRequest(f"{str(name)[:200]!r} is not the name of a tensor of floats")
    return {name: each.detach().to_dense().cpu().contiguous() for name, each in tensors.items()}
