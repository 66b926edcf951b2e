"""What becomes of open connections in training, and between tensor ranks, when a token ends or a worker is removed."""

import contextlib
import secrets
import signal

import psutil
import pytest
import torch

from tensorherd import Client, LocalCluster, PermissionDenied, RolledBack, Unauthenticated, Unavailable
from tensorherd.client.training.shards import Shard
from tensorherd.v1.parameters_pb2 import Pieces, PullRequest
from tests.support.processes import shard_ports, shard_processes
from tests.support.ranks import on_each
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long
SGD = {"optimizer": {"name": "sgd", "lr": 1}, "timeout": 60}


@pytest.fixture(params=["revoked", "cancelled"])
def mortal(request, client, tmp_path):
    """A client, and what ends its token."""
    name = f"mortal-{secrets.token_hex(3)}"
    if request.param == "revoked":
        token, end = client.create_token(name, "operator"), client.revoke_token
    else:
        client.jobs.submit(["sh", "-c", "echo $TENSORHERD_TOKEN; sleep 600"], name=name, workdir=tmp_path)
        token = next(line.text for line in client.jobs.logs(name, follow=True) if line.rank == 0)
        end = client.jobs.cancel
    with Client(token) as own:
        yield own, lambda: end(name)


@contextlib.contextmanager
def removed_unawares(cluster, client, name):
    """Its agent is frozen, so its shards go on as if nothing had happened."""
    cluster.workers[name].process.send_signal(signal.SIGSTOP)
    try:
        client.remove_node(name)
        yield
    finally:
        cluster.workers[name].process.send_signal(signal.SIGCONT)


def raises(kind, call):
    try:
        call()
    except kind as error:
        return error
    return None


def test_a_shard_refuses_a_token_that_has_ended_and_drops_its_waiting_push(client, mortal):
    (own, end), name, spec = mortal, secrets.token_hex(4), SGD | {"mode": "bounded", "workers": 2, "staleness": 0}
    (server := own.parameters(name, rank=0, **spec)).init({"x": torch.zeros(1)})
    assert server.push({"x": torch.ones(1)}) == 1
    reply = server._finder.find()
    kept = Shard(reply.server.shards[0], server._finder.credentials(reply), 60)  # Nothing will hang this one up.
    parts = [Pieces(trainer="0", session="kept", number=1, whole=True)]
    waiting = kept._stub.Push.future(iter(parts), **kept._options)
    assert kept.pull(PullRequest())[1] == 1
    end()
    wait_for(lambda: raises(PermissionDenied, lambda: kept.pull(PullRequest())), 5)
    with pytest.raises(Unauthenticated):
        server.push({"x": torch.ones(1)})
    (other := client.parameters(name, rank=1, **spec)).push({"x": torch.ones(1)})
    assert "does not know the caller" in waiting.exception().details()
    assert other.pull() == ({"x": torch.tensor([-2.0])}, 2)
    other.remove()


def test_a_group_ends_with_its_token(mortal):
    own, end = mortal
    groups = on_each(range(2), lambda rank: own.group("ends", 2, rank, timeout=30))
    end()
    for group in groups:
        with pytest.raises(Unavailable, match=r"revoked|moved on|left the group"):
            group.recv(torch.zeros(1), 1 - group.rank)
        group.close()


def test_the_others_hang_up_on_a_member_whose_token_is_revoked_though_it_goes_on(client):
    with Client(client.create_token("deaf", "operator")) as deaf:
        groups = on_each(range(2), lambda rank: (client, deaf)[rank].group("deaf", 2, rank, timeout=30))
        groups[1]._attending.watch(lambda _: None)
        client.revoke_token("deaf")

        def exchange():
            groups[1].send(torch.ones(1), 0)
            groups[0].recv(torch.zeros(1), 1)

        wait_for(lambda: raises(Unavailable, exchange), 10)
        with pytest.raises(Unavailable, match="rank 1"):
            groups[0].barrier()
        on_each(groups, lambda group: group.close())


def test_a_trainer_leaves_the_shard_of_a_removed_worker_though_it_answers():
    with LocalCluster(workers=2, role=["store", "parameters"]) as cluster, Client(cluster.token) as client:
        (server := client.parameters("left", **SGD)).init({"x": torch.zeros(1)})
        wait_for(lambda: all(each.copies == 2 for each in client.weights.list()))
        server.push({"x": torch.ones(1)})
        with removed_unawares(cluster, client, client.status().to_dict()["parameters"][0]["nodes"][0]):
            assert wait_for(lambda: raises(RolledBack, server.pull), 30).version == 0
            assert server.push({"x": torch.ones(1)}) == 1


@pytest.mark.parametrize("recovery", ["redistribute", "manual"])
def test_tensor_ranks_keep_no_link_or_lane_to_a_removed_worker(share, recovery):
    with LocalCluster(workers=2, share=share) as cluster, Client(cluster.token) as client:
        model = client.deploy("share:llama", stages=1, tensor_parallel=2, recovery=recovery)
        model.generate([5, 6, 7], max_tokens=2)
        removed = client.status().deployment(model.name).replicas[0].shards[1].node
        [stays] = cluster.workers.keys() - {removed}
        [outcast] = shard_processes(cluster.workers[removed])

        def ports(process, end):
            with contextlib.suppress(psutil.NoSuchProcess):
                open_ones = (each for each in process.net_connections() if each.status == psutil.CONN_ESTABLISHED)
                return {(each.laddr.port, each.raddr.port)[::end] for each in open_ones}
            return set()

        def between():
            """On the shard's own port it is the calls that are refused, and the caller that hangs up."""
            own, guarded = shard_processes(cluster.workers[stays]), shard_ports(cluster.workers[stays])
            return [pair for each in own for pair in ports(outcast, 1) & ports(each, -1) if pair[1] not in guarded]

        assert len(between()) == 2  # A link and a lane.
        with removed_unawares(cluster, client, removed):
            wait_for(lambda: not between(), 15)
