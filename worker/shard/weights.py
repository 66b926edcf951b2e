"""A child reads models through its agent, which owns the cache."""

from tensorherd.settings import WorkerSettings
from tensorherd.store.chunks import Chunk
from tensorherd.store.manifest import ChunkedSource, Manifest
from tensorherd.store.peers import Dialling, Peer
from tensorherd.v1 import node_pb2
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.v1.store_pb2 import Member, ReadRequest
from tensorherd.wire.codecs import Bytes
from tensorherd.worker.identity import IdentityFile


def open_model(model: PinnedModel, agent: node_pb2.Peer, settings: WorkerSettings, *, cache: bool) -> ChunkedSource:
    # The agent bounds each of its own attempts, and a child does not outlive it.
    dialling = Dialling(IdentityFile(settings.dir).credentials, settings.keepalive, settings.connect_timeout, None)
    own = Peer(Member(id=agent.id, name="the agent", address=agent.address), dialling)

    def fetch(number: int) -> tuple[Bytes, bool]:
        reply = own.call("Read", ReadRequest(model=model, number=number, bypass=not cache))
        return Chunk(reply.chunk).raw(), reply.fetched

    return ChunkedSource(Manifest([fetch(-1 - part)[0] for part in range(len(model.manifest))]), fetch)
