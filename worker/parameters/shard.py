"""The `Parameters` service, in a process of its own."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Callable

import torch

from tensorherd.errors import InvalidRequest, NotFound, PermissionDenied
from tensorherd.pieces import pieces, read_shapes
from tensorherd.settings import WorkerSettings
from tensorherd.states import ShardState
from tensorherd.training import ServerSpec
from tensorherd.v1.node_pb2 import Peer, ShardAssignment, ShardReport
from tensorherd.v1.parameters_pb2 import Pieces, PullRequest
from tensorherd.v1.parameters_pb2_grpc import add_ParametersServicer_to_server
from tensorherd.weights.source import read_tensors
from tensorherd.wire.certificates import COORDINATOR, holder_name
from tensorherd.wire.compression import Compression
from tensorherd.wire.link import PURPOSE_KEY
from tensorherd.wire.server import REFLECTION, Call, Context, Server
from tensorherd.wire.tensors import SLOW_LINK, batches, decode, dtype_name, from_bytes
from tensorherd.worker.identity import IdentityFile
from tensorherd.worker.parameters.table import Table, Tensors
from tensorherd.worker.shard.threads import ComputeThread
from tensorherd.worker.shard.weights import AgentSource

REPORT_SECONDS = 0.5


class ParameterShard:
    def __init__(
        self, assignment: ShardAssignment, agent: Peer, settings: WorkerSettings, thread: ComputeThread
    ) -> None:
        self._assignment, self._agent, self._settings, self._thread = assignment, agent, settings, thread
        self._turn, self._compression = asyncio.Condition(), Compression()

    def update(self, assignment: ShardAssignment) -> None:
        self._assignment = assignment

    async def run(self, report: Callable[[ShardReport], None]) -> None:
        loading = self._thread.submit(self._load)
        while not (await asyncio.wait([loading], timeout=REPORT_SECONDS))[0]:
            report(ShardReport(state=ShardState.LOADING))
        self._table, credentials = loading.result(), IdentityFile(self._settings.dir).credentials
        server = Server(self._settings, self._guard, credentials, mutual=True, most_bytes=2**23)
        add_ParametersServicer_to_server(self, server.grpc)  # type: ignore[arg-type]
        port, incarnation = (
            server.listen(self._settings.listen.host, self._settings.port_range),
            secrets.randbits(63) + 1,
        )
        await server.start("tensorherd.v1.Parameters")
        while True:
            report(ShardReport(state=ShardState.READY, port=port, loaded=True, incarnation=incarnation))
            await asyncio.sleep(REPORT_SECONDS)

    async def Push(self, parts: AsyncIterator[Pieces], context: Context) -> Pieces:
        gradients, last = dict[str, torch.Tensor](), Pieces()
        async for last in parts:
            if not last.tensors.keys() <= self._table.values.keys():
                raise InvalidRequest("this shard has no such piece")
            gradients |= {key: decode(each) for key, each in last.tensors.items()}
        if not last.whole:
            raise InvalidRequest("the push was cut short")
        push, check = (last.trainer, last.session, last.number, last.version), self._guard(Call.of(context))

        async def apply() -> Pieces:
            async with self._turn:
                await self._turn.wait_for(lambda: not self._table.must_wait(*push))
                check()  # Its job may have been restarted while it waited.
                due = await self._thread.submit(self._table.push, *push, gradients)
                self._turn.notify_all()
                return Pieces(version=self._table.version, due=due)

        return await asyncio.shield(apply())

    async def Pull(self, asked: PullRequest, _: Context) -> AsyncIterator[Pieces]:
        table = self._table
        async with self._turn:
            await self._turn.wait_for(lambda: table.version >= asked.version)
            if asked.frozen:
                tensors, version = self._frozen(asked), asked.version
            else:
                tensors, version = {key: each.clone() for key, each in table.values.items()}, table.version
        for batch in batches(tensors, self._compression, SLOW_LINK):
            yield Pieces(tensors=batch, version=version)

    def _frozen(self, asked: PullRequest) -> Tensors:
        """The name "*" gives the dtype and shape of all that there is."""
        if (frozen := self._table.frozen.get(asked.version)) is None or asked.frozen not in ("*", *frozen):
            raise NotFound(f"this shard does not have version {asked.version} any more")
        if asked.frozen != "*":
            return {asked.frozen: frozen[asked.frozen]}
        listed = json.dumps({key: (dtype_name(each.dtype), each.shape) for key, each in frozen.items()})
        return {"*": from_bytes(listed.encode(), "uint8", (-1,))}

    def _load(self) -> Table:
        assignment, spec = self._assignment, ServerSpec.from_struct(self._assignment.spec)
        source = AgentSource(assignment.model, self._agent, self._settings, cache=True)
        own = dict.fromkeys(
            each.key for each in pieces(read_shapes(source), spec.shards) if each.shard == assignment.parameters.number
        )
        names = [name for name in source.tensors if name in own or name.rpartition(":")[0] in own]
        stored = {
            name: from_bytes(data, source.tensors[name].dtype, source.tensors[name].shape)
            for name, data in zip(names, read_tensors(source, names), strict=True)
        }
        return Table(spec, list(own), stored, assignment.parameters.version)

    def _guard(self, call: Call) -> Callable[[], None]:
        def check() -> None:
            known = (holder_name("operator", key) for key in self._assignment.parameters.operators)
            if (call.holder, call.service) == (COORDINATOR, REFLECTION):
                return
            if call.holder not in known or call.metadata.get(PURPOSE_KEY) != self._assignment.id:
                raise PermissionDenied("this shard does not know the caller, or is not the one that it wants")

        return check
