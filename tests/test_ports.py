"""Servers that share a range of ports."""

import asyncio

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tensorherd.coordinator.authority import Authority
from tensorherd.settings import WorkerSettings
from tensorherd.wire.certificates import holder_name
from tensorherd.wire.channels import worker_channel
from tensorherd.wire.server import Server, bind_free

HOST, PORTS = "127.0.0.1", range(23200, 23300)


def test_a_shard_whose_port_is_taken_at_the_last_moment_serves_on_another(monkeypatch):
    credentials, rivals = Authority.create().credentials(holder_name("worker", "a"), 60), []

    def lost_to_a_rival(host, ports):
        monkeypatch.undo()
        rivals.append(bind_free(host, ports))
        return rivals[0].getsockname()[1]

    async def serve():
        server = Server(WorkerSettings(), lambda _: lambda: None, lambda: credentials, mutual=True)
        port = server.listen(HOST, PORTS)
        await server.start()
        async with worker_channel(f"{HOST}:{port}", "a", credentials, 10) as channel:
            reply = await HealthStub(channel).Check(HealthCheckRequest(), timeout=10)
        await server.stop(at_once=True)
        return port, reply.status

    monkeypatch.setattr("tensorherd.wire.server.check_free", lost_to_a_rival)
    port, status = asyncio.run(serve())
    with rivals[0] as rival:
        assert (port != rival.getsockname()[1], status) == (True, HealthCheckResponse.SERVING)
