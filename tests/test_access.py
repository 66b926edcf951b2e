"""Tokens, scopes and certificates."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tensorherd import AlreadyExists, Client, InvalidRequest, PermissionDenied, TensorherdError, Unauthenticated
from tensorherd.coordinator.authority import Authority
from tensorherd.tokens import Token
from tensorherd.v1.node_pb2 import LocateRequest, RenewRequest
from tensorherd.v1.node_pb2_grpc import AgentStub, MembershipStub
from tensorherd.wire.certificates import (
    COORDINATOR,
    Credentials,
    key_id,
    new_key,
    proven_key,
    signing_request,
)
from tensorherd.wire.channels import contact, worker_channel
from tensorherd.wire.link import Link
from tensorherd.wire.status import calling, to_message
from tensorherd.worker.identity import IdentityFile
from tests.support.processes import shard_ports
from tests.support.waiting import usage, wait_for


@pytest.fixture
def channel(cluster):
    with grpc.secure_channel(*contact(Token.parse(cluster.token), 5).dial(10)) as opened:
        yield opened


def bearer(token):
    return [("authorization", f"Bearer {token}")] if token else []


def test_each_scope_allows_what_it_says(client):
    infer, operator = (Client(client.create_token(scope, scope)) for scope in ("infer", "operator"))
    operator.deploy("share:llama")
    assert infer.model("llama").generate([5], max_tokens=1).token_ids
    assert (infer.status().nodes, list(infer.status().deployment("llama").replicas)) == ([], [])
    for call in (lambda: infer.undeploy("llama"), lambda: infer.deploy("share:qwen2"), operator.tokens):
        with pytest.raises(PermissionDenied, match="needs a token of scope"):
            call()


def test_a_wrong_expired_or_foreign_token_says_which(client, cluster):
    admin = Token.parse(cluster.token)
    with pytest.raises(Unauthenticated, match="does not know the token"):
        Client(Token(admin.addresses, admin.pin).encode()).status()
    with pytest.raises(Unauthenticated, match="another cluster"):
        Client(Token(admin.addresses, bytes(32), admin.secret).encode())
    brief = Client(client.create_token("brief", "infer", ttl="1s"))
    expiry = brief.identify().expires_at
    wait_for(lambda: time.time() > expiry)
    with pytest.raises(Unauthenticated, match="brief expired"):
        brief.status()
    assert client.create_token("brief", "infer")


def test_revoking_a_token_ends_its_streams(client):
    client.deploy("share:llama")
    stream = Client(client.create_token("leaked", "infer")).model("llama").stream([5], ignore_eos=True)
    next(stream)
    client.revoke_token("leaked")
    with pytest.raises(Unauthenticated, match="leaked was revoked"):
        list(stream)


def test_a_name_is_used_once_and_the_last_admin_stays(client):
    with pytest.raises(AlreadyExists):
        client.create_token("admin", "infer")
    with pytest.raises(InvalidRequest, match="only admin token"):
        client.revoke_token("admin")
    join = next(info for info in client.tokens() if info.name == "join")
    assert join.expires_at - join.created_at == pytest.approx(86400)


def test_secrets_are_private_on_disk_and_absent_from_logs(cluster):
    files = [*cluster.coordinator.dir.glob("*.token"), *cluster.coordinator.dir.glob("state.db*")]
    files += [daemon.dir / "identity.json" for daemon in cluster.workers.values()]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    assert not any(Token.parse(cluster.token).secret in path.read_bytes() for path in files)
    assert not any("th1_" in daemon.log.read_text() for daemon in (cluster.coordinator, *cluster.workers.values()))


def test_a_workers_secret_renews_only_its_own_key(cluster, channel):
    token = IdentityFile(cluster.workers["worker-1"].dir).read().token
    with pytest.raises(PermissionDenied, match="not the key"), calling("it"):
        MembershipStub(channel).Renew(RenewRequest(signing_request=signing_request(new_key())), metadata=bearer(token))


def test_worker_ports_serve_only_whom_they_expect(client, cluster):
    client.deploy("share:llama", stages=2, nodes=["worker-1", "worker-2"])
    target, outsider = (IdentityFile(cluster.workers[name].dir).credentials() for name in ("worker-1", "worker-3"))
    node_id, forged = key_id(proven_key(signing_request(target.key))), Authority.create().credentials(COORDINATOR, 60)
    agent, [shard] = client.status().nodes[0].address, shard_ports(cluster.workers["worker-1"])

    async def refusal(address, credentials):
        async with worker_channel(address, node_id, credentials, 10) as dialled:
            with pytest.raises(TensorherdError) as raised, calling("it"):
                await (
                    AgentStub(dialled).Locate(LocateRequest()) if address == agent else Link(dialled, "", "it").open(5)
                )
            return to_message(raised.value).kind

    for address in (agent, f"127.0.0.1:{shard}"):
        assert asyncio.run(refusal(address, outsider)) == "PermissionDenied"
        assert (
            asyncio.run(refusal(address, Credentials(target.authority, forged.key, forged.certificate)))
            == "Unavailable"
        )
        assert asyncio.run(refusal(address, Credentials(target.authority, None, None))) == "Unavailable"


def test_revoking_a_token_ends_a_call_that_is_still_queued(client):
    model = client.deploy("share:llama", max_batch=1)
    ahead = [model.stream([5], ignore_eos=True) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        for stream in ahead:
            pool.submit(list, stream)
        wait_for(lambda: usage(model).waiting == 2)
        queued = pool.submit(Client(client.create_token("queued", "infer")).model("llama").generate, [5])
        wait_for(lambda: usage(model).waiting == 3)
        client.revoke_token("queued")
        with pytest.raises(Unauthenticated, match="revoked"):
            queued.result()
        assert usage(model).running
        client.undeploy("llama")
