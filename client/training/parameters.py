"""`client.parameters`: tensors that live on workers, with the optimizer beside them."""

import contextlib
import json
import logging
import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from tensorherd.client.tensors import StateDict
from tensorherd.client.training.shards import Finder, Frozen, Shard, Shards, Tensors
from tensorherd.errors import InvalidRequest, NotFound, PermissionDenied, RolledBack, TensorherdError, Unavailable
from tensorherd.pieces import LAYOUT, Shapes, describe, pieces, read_shapes
from tensorherd.specs import PublicationSpec
from tensorherd.training import ServerSpec
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.v1.parameters_pb2 import Pieces, PullRequest, Snapshot
from tensorherd.weights.names import version_name
from tensorherd.weights.source import Source, read_tensors
from tensorherd.wire.tensors import from_bytes

if TYPE_CHECKING:
    from tensorherd.client.blocking import Client

log = logging.getLogger(__name__)

T = TypeVar("T")
RETRY_SECONDS, LAG_SECONDS = 0.1, 5
TIES = "ties.json"
"""In a snapshot: for each further name of a tensor, the name under which the shards have it."""


class ParameterServer:
    """One trainer's handle. After a lost host, its next push or pull raises `RolledBack`, once."""

    def __init__(self, client: "Client", spec: ServerSpec, rank: int | None, timeout: float) -> None:
        self._client, self._spec, self._timeout = client, spec, timeout
        self._finder, self._session, self._pushes = Finder(client.connection, spec), secrets.token_hex(8), 0
        self._trainer = os.environ.get("RANK", self._session) if rank is None else str(rank)
        self._shards: Shards | None = None
        self._generation, self._expected, self._snapshot_version = 0, -1, 0
        self._threads, self._snapshots = ThreadPoolExecutor(spec.shards, "shard"), ThreadPoolExecutor(1, "snapshot")
        self._turn = threading.RLock()
        """A shard would take a push that another thread's had overtaken for one that is sent again."""
        self.snapshot: Future[None] | None = None
        """The last one that this trainer has been asked to store."""

    def init(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Only the first call counts, whichever trainer makes it. It returns when the shards are ready."""
        given = _checked(tensors)
        infos = StateDict(given, {}).tensors
        shapes = {name: (each.dtype, each.shape) for name, each in infos.items() if not each.alias}
        ties = {name: each.alias for name, each in infos.items() if each.alias}
        if not any(each.numel() for each in given.values()):
            raise InvalidRequest("a parameter server needs some parameters")
        while not self._finder.find().server.HasField("latest"):
            flat = {name: piece for each in _dealt(given, shapes, 1) for name, piece in each.items()}
            notes = {name: from_bytes(data, "uint8", (-1,)) for name, data in _notes(shapes, ties).items()}
            with contextlib.suppress(NotFound):  # Others have pushed it out with theirs.
                self._store(StateDict(flat | notes, {}), 0, 0)
        with self._turn:
            self._connected()
        if _untied(shapes, ties) != _untied(self._shapes, self._ties):
            raise InvalidRequest(f"{self._spec.name} has other tensors already; remove it, or choose another name")

    def push(self, gradients: Mapping[str, torch.Tensor | None]) -> int:
        """Return the version. However often it is sent, it counts once. A gradient of None leaves its tensor alone."""
        given = _checked({name: each for name, each in gradients.items() if each is not None})
        with self._turn:
            if self._expected < 0:
                self.pull()
            dealt, self._pushes = _dealt(self._fitted(given), self._shapes, self._spec.shards), self._pushes + 1
            last = Pieces(
                version=self._expected, trainer=self._trainer, session=self._session, number=self._pushes, whole=True
            )
            replies = self._on_each(lambda at, shard: shard.push(dealt[at], last))
            self._expected += self._spec.mode == "sync"
            version = min(each.version for each in replies)
            if replies[0].due:
                # The shards keep few copies, so training that outran its snapshots would never have one.
                if self.snapshot and self._snapshot_version <= version:
                    wait([self.snapshot])
                self._snapshot_version = replies[0].version
                self.snapshot = self._snapshots.submit(self._take_snapshot, self._connected(), replies[0].version)
        return version

    def pull(self) -> tuple[Tensors, int]:
        """The tensors and their version. In the mode sync, that includes this trainer's last push."""
        with self._turn:
            found = self._on_each(lambda _, shard: shard.pull(PullRequest(version=max(self._expected, 0))))
            self._expected = version = min(version for _, version in found)
        tensors = {
            name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, (dtype, shape) in self._shapes.items()
        }
        for piece in pieces(self._shapes, self._spec.shards):
            tensors[piece.tensor].view(-1)[piece.span] = found[piece.shard][0][piece.key]
        return _untied(tensors, self._ties), version

    def remove(self) -> None:
        """Stop its shards. Its snapshots stay in the store."""
        self._client.remove_parameters(self._spec.name)
        self._hang_up()

    def _fitted(self, gradients: Tensors) -> Tensors:
        """By the names that the shards know."""
        found = Tensors()
        for name, each in gradients.items():
            first = self._ties.get(name, name)
            if first not in self._shapes or tuple(each.shape) != tuple(self._shapes[first][1]):
                raise InvalidRequest(f"{self._spec.name} has no tensor {name[:200]!r} of the shape {list(each.shape)}")
            if found.setdefault(first, each) is not each and not torch.equal(found[first], each):
                raise InvalidRequest(f"{first[:200]!r} is tied to another name, and they have different gradients")
        return found

    def _on_each(self, work: Callable[[int, Shard], T]) -> list[T]:
        done, deadline, refused = dict[int, T](), time.monotonic() + self._timeout, math.inf
        while len(done) < self._spec.shards:
            shards = enumerate(self._connected())
            calls = {self._threads.submit(work, at, each): at for at, each in shards if at not in done}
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

    def _connected(self) -> Shards:
        if self._shards:
            return self._shards
        deadline = time.monotonic() + self._timeout
        while (reply := self._finder.find()).problem:
            if time.monotonic() > deadline:
                raise Unavailable(f"{self._spec.name} is not ready after {self._timeout:g} s: {reply.problem}")
            time.sleep(RETRY_SECONDS)
        server, before = reply.server, self._generation
        if not before:
            with self._client.weights.open(version_name(server.start.model), cache=False) as source:
                self._shapes: Shapes = read_shapes(source)
                ties = b"".join(read_tensors(source, [TIES] * (TIES in source.tensors)))
                self._ties: dict[str, str] = json.loads(ties or "{}")
        self._shards, self._generation = Shards(self._finder, reply, self._timeout), server.generation
        weakref.finalize(self, self._shards.close)
        if before not in (0, server.generation):
            self._expected = version = server.start.version
            raise RolledBack(f"{self._spec.name} has lost a shard, and gone back to version {version}", version)
        return self._shards

    def _hang_up(self) -> None:
        shards, self._shards = self._shards, None
        if shards:
            shards.close()

    def _take_snapshot(self, shards: Shards, version: int) -> None:
        try:
            self._store(Frozen(shards, version, _notes(self._shapes, self._ties)), version, shards.generation)
        except TensorherdError as error:
            log.warning("version %d of %s has no snapshot: %s", version, self._spec.name, error)

    def _store(self, source: Source, version: int, generation: int) -> None:
        number = self._client.weights.write_source(PublicationSpec(name=self._spec.snapshots, keep=2), source, {})[0]
        self._finder.find(Snapshot(model=PinnedModel(revision=str(number)), version=version), generation)


def _checked(tensors: Mapping[str, Any]) -> Tensors:
    for name, each in tensors.items():
        if not (
            isinstance(name, str) and name.isprintable() and isinstance(each, torch.Tensor) and each.is_floating_point()
        ):
            raise InvalidRequest(
                f"{str(name)[:200]!r} is not the name of a tensor of floats; a server keeps parameters, and no buffers"
            )
    return {name: each.detach().to_dense() for name, each in tensors.items()}


def _dealt(tensors: Tensors, shapes: Shapes, shards: int) -> list[Tensors]:
    """The pieces for each shard."""
    flat = {name: each.cpu().reshape(-1) for name, each in tensors.items() if name in shapes}
    dealt = [Tensors() for _ in range(shards)]
    for piece in pieces({name: shapes[name] for name in flat}, shards):
        dealt[piece.shard][piece.key] = flat[piece.tensor][piece.span]
    return dealt


def _untied(named: Mapping[str, T], ties: Mapping[str, str]) -> dict[str, T]:
    return {**named, **{name: named[first] for name, first in ties.items()}}


def _notes(shapes: Shapes, ties: Mapping[str, str]) -> dict[str, bytes]:
    return {LAYOUT: describe(shapes)} | ({TIES: json.dumps(ties).encode()} if ties else {})
