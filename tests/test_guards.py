"""Every RPC and route, found by reflection, refuses whom it should."""

import asyncio
import http.client
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import torch
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from tensorherd import Client, LocalCluster, PermissionDenied
from tensorherd.coordinator.authority import Authority
from tensorherd.coordinator.http.server import Http
from tensorherd.settings import CoordinatorSettings
from tensorherd.tokens import Token
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.v1.state_pb2 import ClusterRecord, DeploymentRecord
from tensorherd.v1.store_pb2 import GetRequest
from tensorherd.v1.store_pb2_grpc import StoreStub
from tensorherd.wire.certificates import COORDINATOR, Credentials, holder_name
from tensorherd.wire.channels import contact, dial_worker, worker_channel
from tensorherd.wire.link import Link
from tensorherd.wire.outlet import link_name
from tensorherd.wire.status import calling
from tensorherd.worker.identity import IdentityFile
from tests.support.processes import shard_ports
from tests.support.waiting import stored_records, wait_for

CODES = grpc.StatusCode
SCOPES = ("infer", "monitor", "operator", "admin", "join")
LOOKING, OPERATING = {"infer", "monitor", "operator", "admin"}, {"operator", "admin"}
ALLOWED = {
    "ServerReflection": LOOKING,
    "Cluster/Identify": LOOKING,
    "Cluster/Status": LOOKING,
    "Inference": {"infer", *OPERATING},
    "Cluster/Events": {"monitor", *OPERATING},
    **{f"Cluster/{name}": OPERATING for name in ("Plan", "Deploy", "Update", "Undeploy", "Diagnose", "ListFailures")},
    **dict.fromkeys(("Catalog", "Groups", "Jobs", "Servers"), OPERATING),
    "Cluster": {"admin"},
    "Membership/Join": {"join", "admin"},
    "Membership": set(),
}
"""As the docs have it, by method or by service. A new service fails the walk until it stands here."""
OPEN_ROUTES = {
    "/healthz",
    "/readyz",
    "/",
    "/style.css",
    *(f"/{each}.js" for each in ("chat", "main", "map", "panels", "text")),
}


def paths_of(channel, token=None):
    """As grpcurl finds them. Health checks are open to all, and tell nothing."""
    intercepted = grpc.intercept_channel(channel, _Bearer(token)) if token else channel
    database = ProtoReflectionDescriptorDatabase(intercepted)
    services = map(descriptor_pool.DescriptorPool(database).FindServiceByName, database.get_services())
    return [f"/{each.full_name}/{method.name}" for each in services if each.name != "Health" for method in each.methods]


class _Bearer(grpc.StreamStreamClientInterceptor):
    def __init__(self, token):
        self._metadata = bearer(token)

    def intercept_stream_stream(self, continuation, details, requests):
        return continuation(details._replace(metadata=self._metadata), requests)


def bearer(token):
    return [("authorization", f"Bearer {token}")] if token else []


def status_of(channel, path, token=None, request=b""):
    try:
        list(channel.stream_stream(path)(iter([request]), metadata=bearer(token), timeout=10))
    except grpc.RpcError as error:
        return error.code()
    return CODES.OK


def route_status(url, verb, path, token):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=10)
    try:
        connection.request(verb, path, "{}" if verb == "POST" else None, dict(bearer(token)))
        return connection.getresponse().status
    finally:
        connection.close()


@pytest.fixture(scope="module")
def own(share):
    with LocalCluster(2, share=share, connect_timeout=1) as local, Client(local.token) as client:
        client.deploy("share:llama", shards="0-1@worker-1,2-3@worker-2", recovery="manual")
        client.parameters("table", shards=2, optimizer={"name": "sgd", "lr": 0.1}).init({"w": torch.randn(8)})
        yield local


def test_every_rpc_and_route_refuses_no_token_a_revoked_token_and_too_narrow_a_scope(own):
    client = Client(own.token)
    tokens = {scope: client.create_token(f"walk-{scope}", scope) for scope in SCOPES}
    tokens["a worker's own"] = IdentityFile(own.workers["worker-1"].dir).read().token
    revoked = client.create_token("revoked", "admin")
    client.revoke_token("revoked")

    with grpc.secure_channel(*contact(Token.parse(own.token), 5).dial(10)) as channel:
        paths = paths_of(channel, own.token)
        assert len(paths) > 35
        for path in paths:
            assert status_of(channel, path) == status_of(channel, path, revoked) == CODES.UNAUTHENTICATED, path
            service, method = path.rpartition(".")[2].split("/")
            allowed = ALLOWED.get(f"{service}/{method}", ALLOWED[service]) or {"a worker's own"}
            for scope in tokens.keys() - allowed:
                assert status_of(channel, path, tokens[scope]) == CODES.PERMISSION_DENIED, (path, scope)
        assert status_of(channel, "/no.Such/Method") == CODES.UNAUTHENTICATED
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=""))
        assert health.status == health_pb2.HealthCheckResponse.SERVING

    url, routes = own.url, Http(CoordinatorSettings(), []).application().router.routes()
    guarded = [(each.method, each.resource.canonical) for each in routes if each.resource.canonical not in OPEN_ROUTES]
    assert len(guarded) > 10
    for verb, pattern in guarded:
        path = pattern.replace("{name}", "llama").replace("{_}", "unknown")
        if verb == "OPTIONS":  # A browser asks this before it sends a token, and gets no body.
            assert route_status(url, verb, path, None) == 204
            continue
        verb = verb.replace("*", "DELETE")
        assert route_status(url, verb, path, None) == route_status(url, verb, path, revoked) == 401, path
        allowed = {"infer" if path.startswith("/v1/") else "monitor", *OPERATING}
        for scope, token in tokens.items() if "unknown" not in path else ():
            assert (route_status(url, verb, path, token) == 403) == (scope not in allowed), (path, scope)


def test_every_rpc_of_a_worker_refuses_no_certificate_a_revoked_tokens_and_too_narrow_a_one(own):
    client, worker = Client(own.token), own.workers["worker-1"]
    cluster = ClusterRecord.FromString(stored_records(client)["cluster"])
    authority, node = Authority(cluster.certificate, cluster.key), IdentityFile(worker.dir).read().id
    digests = {name: Token.parse(client.create_token(name, "operator")).digest[:32] for name in ("valid", "ended")}
    valid, ended = (authority.credentials(holder_name("operator", each), 60) for each in digests.values())
    leader, forged = (each.credentials(COORDINATOR, 60) for each in (authority, Authority.create()))
    agent, request = client.status().nodes[0].address, GetRequest(key=bytes(32))
    with grpc.secure_channel(*dial_worker(agent, node, ended, 10)) as channel:
        assert not StoreStub(channel).Get(request).chunk
        client.revoke_token("ended")
        wait_for(lambda: status_of(channel, "/tensorherd.v1.Store/Get", None, request.SerializeToString()) != CODES.OK)

    def walk(address):
        with grpc.secure_channel(*dial_worker(address, node, leader, 10)) as channel:
            paths = paths_of(channel)
        for credentials, code, spared in [
            (Credentials(authority.certificate, None, None), CODES.UNAVAILABLE, ()),
            (Credentials(authority.certificate, forged.key, forged.certificate), CODES.UNAVAILABLE, ()),
            (authority.credentials(holder_name("member", "x"), 60), CODES.PERMISSION_DENIED, ()),
            (authority.credentials(holder_name("worker", "removed"), 60), CODES.PERMISSION_DENIED, ()),
            (ended, CODES.PERMISSION_DENIED, ()),
            (valid, CODES.PERMISSION_DENIED, ("/Survey", "/Get", "/Read", "/Put", "/Push", "/Pull")),
        ]:
            asked = [path for path in paths if not path.endswith(spared)]
            with (
                grpc.secure_channel(*dial_worker(address, node, credentials, 10)) as channel,
                ThreadPoolExecutor(20) as pool,
            ):
                assert dict(
                    zip(asked, pool.map(lambda path: status_of(channel, path), asked), strict=True)
                ) == dict.fromkeys(asked, code)
        return {path.split("/")[1].rpartition(".")[2] for path in paths}

    with ThreadPoolExecutor() as pool:
        walked = set().union(*pool.map(walk, [agent, *(f"127.0.0.1:{port}" for port in shard_ports(worker))]))
    assert walked == {"Agent", "Store", "Link", "Replica", "Parameters", "ServerReflection"}


def test_a_removed_worker_is_refused_by_its_peers_on_connections_that_are_open(own):
    client, (peer, removed) = Client(own.token), own.workers.values()
    [layout] = DeploymentRecord.FromString(stored_records(client)["deployment/llama"]).replicas
    first, last = layout.shards
    credentials, agent = IdentityFile(removed.dir).credentials(), client.status().nodes[0].address
    frozen = [psutil.Process(removed.process.pid)]
    frozen += frozen[0].children(recursive=True)

    def connected():
        ports = {each.laddr.port for process in frozen for each in process.net_connections() if not each.raddr}
        tree = psutil.Process(peer.process.pid).children(recursive=True)
        return [
            each for process in tree for each in process.net_connections() if each.raddr and each.raddr.port in ports
        ]

    async def open_link(address, purpose):
        channel = worker_channel(address, first.node, credentials, 10)
        await (link := Link(channel, purpose, "it")).open(5)
        return channel, link

    async def scene():
        shards = [open_link(f"127.0.0.1:{port}", link_name(last.id, first.id)) for port in shard_ports(peer)]
        opened = await asyncio.gather(open_link(agent, "probe"), *shards, return_exceptions=True)
        (channel, probe), (_, ring) = (each for each in opened if not isinstance(each, Exception))
        await StoreStub(channel).Get(GetRequest(key=bytes(32)))
        assert connected()
        for process in frozen:  # Or it would notice, and leave by itself.
            process.send_signal(signal.SIGSTOP)
        await asyncio.to_thread(client.remove_node, "worker-2")
        for link in (probe, ring):
            with pytest.raises(PermissionDenied):
                await asyncio.wait_for(link.watch(), 8)
        with pytest.raises(PermissionDenied), calling("it"):
            await StoreStub(channel).Survey(PinnedModel())

    try:
        asyncio.run(scene())
        wait_for(lambda: not connected(), 5)  # Nor is it sent any more activations.
    finally:
        for process in frozen:
            process.kill()
