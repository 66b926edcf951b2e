"""A child reads models through its agent, which owns the cache."""

from tensorherd.settings import WorkerSettings
from tensorherd.store.chunks import CHUNK_BYTES, Chunk
from tensorherd.store.keys import derived_key
from tensorherd.store.manifest import ChunkedSource, Manifest
from tensorherd.store.peers import Dialling, Peer
from tensorherd.v1 import node_pb2
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.v1.store_pb2 import GetRequest, Member, PutRequest, ReadRequest
from tensorherd.wire.codecs import Bytes
from tensorherd.worker.identity import IdentityFile


class AgentSource(ChunkedSource):
    """Also the cache of what is converted from the model."""

    def __init__(self, model: PinnedModel, agent: node_pb2.Peer, settings: WorkerSettings, *, cache: bool) -> None:
        # The agent bounds each of its own attempts, and a child does not outlive it.
        dialling = Dialling(IdentityFile(settings.dir).credentials, settings.keepalive, settings.connect_timeout, None)
        self._agent = Peer(Member(id=agent.id, name="the agent", address=agent.address), dialling)

        def fetch(number: int) -> tuple[Bytes, bool]:
            reply = self._agent.call("Read", ReadRequest(model=model, number=number, bypass=not cache))
            return Chunk(reply.chunk).raw(), reply.fetched

        super().__init__(Manifest([fetch(-1 - part)[0] for part in range(len(model.manifest))]), fetch)

    def get(self, name: str) -> Bytes | None:
        reply = self._agent.call("Get", GetRequest(key=derived_key(self.manifest.id, name)))
        return Chunk(reply.chunk).raw() if reply.HasField("chunk") else None

    def put(self, name: str, data: bytes) -> None:
        if len(data) <= CHUNK_BYTES:
            chunk = Chunk.of(data, "uint8").packed
            self._agent.call("Keep", PutRequest(key=derived_key(self.manifest.id, name), chunk=chunk))
