"""Checkpoints and the parameter server."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from tensorherd import Client, DoesNotFit, InvalidRequest, LocalCluster, NotFound, RolledBack
from tests.support.ranks import on_each, run_ranks, start_ranks
from tests.support.trainers import loss_of, network, train
from tests.support.waiting import wait_for


def fresh():
    optimizer = torch.optim.Adam((model := network()).parameters(), 0.01)
    return {"model": model, "optimizer": optimizer}


def trained(steps):
    train(*(state := fresh()).values(), range(steps))
    return state


def test_training_goes_on_from_a_checkpoint_bit_for_bit(client, tmp_path):
    checkpoints, state = client.checkpoints("run", keep=2, every_steps=2), fresh()
    assert checkpoints.restore(state) is None
    for step in range(1, 8):
        train(*state.values(), [step - 1])
        checkpoints.maybe_save(state | {"seen": {"rows": (48 * step, None)}}, step, {"note": f"at {step}"})
    checkpoints.wait()
    wait_for(lambda: [(each.step, each.metadata["note"]) for each in checkpoints.list()] == [(4, "at 4"), (6, "at 6")])
    again = fresh() | {"seen": None}
    assert checkpoints.restore(again) == 6 and again.pop("seen") == {"rows": (288, None)}
    train(*again.values(), [6])
    torch.testing.assert_close(again["model"].state_dict(), state["model"].state_dict(), rtol=0, atol=0)
    [file] = checkpoints.export(tmp_path / "out", step=4, key="model").glob("*.safetensors")
    torch.testing.assert_close(load_file(file), dict(trained(4)["model"].state_dict()), rtol=0, atol=0)


def test_what_does_not_fit_a_checkpoint_is_refused_and_changes_nothing(client):
    (checkpoints := client.checkpoints("refusing")).save(trained(1), step=1).result()
    with pytest.raises(InvalidRequest, match="Random"):
        checkpoints.save({"chance": random.Random()}, step=2)
    other = torch.nn.Sequential(torch.nn.Linear(3, 3))
    before = other[0].weight.clone()
    with pytest.raises(InvalidRequest, match="only in the checkpoint"):
        checkpoints.restore({"model": other})
    with pytest.raises(NotFound, match="step 5"):
        checkpoints.restore(fresh(), step=5)
    assert torch.equal(other[0].weight, before) and [each.step for each in checkpoints.list()] == [1]


@pytest.mark.long
def test_a_sharded_checkpoint_is_restored_at_another_world_size(cluster, client):
    assert run_ranks(cluster.token, 2, "resumed", "resized", 3) == [1, 1]
    assert run_ranks(cluster.token, 3, "resumed", "resized", 6) == [2, 2, 2]
    state, expected = fresh(), trained(6)["model"].state_dict()
    assert client.checkpoints("resized").restore(state) == 6
    torch.testing.assert_close(state["model"].state_dict(), expected, rtol=1e-3, atol=1e-4)
    published = {name: each.bfloat16() for name, each in state["model"].state_dict().items()}
    torch.testing.assert_close(client.weights.load("herd:resized-final"), published, rtol=0, atol=0)


@pytest.mark.long
def test_a_kill_within_a_save_leaves_the_last_checkpoint_whole(cluster, client):
    chance, checkpoints = random.Random(0), client.checkpoints("killed", keep=2)
    for turn in range(8):
        ranks = start_ranks(cluster.token, 2, "saving", "killed")
        committed = int(ranks[0].stdout.readline())
        time.sleep(chance.uniform(0, 0.4))
        for each in ranks[turn % 2], ranks[1 - turn % 2]:
            each.kill()
            each.communicate()
        step = checkpoints.restore(state := {"values": torch.zeros(4, 2**19)})
        assert step >= committed and state["values"].unique().tolist() == [step]


def test_a_full_disk_leaves_the_last_checkpoint_whole():
    with LocalCluster(workers=1, role=["store"], disk="8MiB") as cluster, Client(cluster.token) as client:
        checkpoints, first = client.checkpoints("full", keep=1), torch.randn(2**19)
        checkpoints.save({"values": first}, step=1).result()
        with pytest.raises(DoesNotFit):
            checkpoints.save({"values": torch.randn(2**22)}, step=2).result()
        assert checkpoints.restore(state := {"values": torch.zeros(2**19)}) == 1
        assert torch.equal(state["values"], first)


def push_from(server, model, step, rank=0, size=1):
    tensors, version = server.pull()
    model.load_state_dict(tensors)
    model.zero_grad()
    loss_of(model, step, rank, size).backward()
    server.push({name: each.grad for name, each in model.named_parameters()})
    return version


def test_synchronous_training_equals_one_process_on_the_whole_batch(client):
    spec = {"shards": 2, "optimizer": {"name": "adam", "lr": 0.01}, "mode": "sync", "workers": 3}
    models = [network() for _ in range(3)]

    def trainer(rank):
        (server := client.parameters("sync", rank=rank, timeout=60, **spec)).init(models[rank].state_dict())
        assert [push_from(server, models[rank], step, rank, 3) for step in range(5)] == [0, 1, 2, 3, 4]
        return server.pull()[0]

    try:
        for found in on_each(range(3), trainer):
            torch.testing.assert_close(found, dict(trained(5)["model"].state_dict()), rtol=1e-3, atol=1e-4)
        with pytest.raises(InvalidRequest, match=r"no tensor '0\.bias' of the shape"):
            client.parameters("sync", rank=0, **spec).push({"0.bias": torch.ones(2)})
    finally:
        client.remove_parameters("sync")


def test_a_push_that_is_sent_again_counts_once(client):
    server = client.parameters("twice", optimizer={"name": "sgd", "lr": 1}, timeout=60)
    server.init({"x": torch.zeros(3 * 2**20)})
    server.pull()
    [shard] = server._shards
    shard.push = lambda *given, push=shard.push: [push(*given), push(*given)][1]
    assert server.push({"x": torch.ones(3 * 2**20)}) == 1
    assert server.pull()[0]["x"].unique().tolist() == [-1]
    server.remove()


def test_a_trainer_waits_when_it_is_too_far_ahead(client):
    spec = {"optimizer": {"name": "sgd", "lr": 1}, "mode": "bounded", "workers": 2, "staleness": 1}
    fast, slow = (client.parameters("bounded", rank=rank, timeout=60, **spec) for rank in range(2))
    fast.init({"x": torch.zeros(1)})
    gradient = {"x": torch.ones(1)}
    assert [fast.push(gradient), fast.push(gradient)] == [1, 2]
    with ThreadPoolExecutor(1) as thread:
        third = thread.submit(fast.push, gradient)
        with pytest.raises(TimeoutError):
            third.result(0.3)
        assert (slow.push(gradient), third.result()) == (3, 4)
    assert fast.pull()[0]["x"].item() == -4
    fast.remove()


@pytest.mark.long
def test_after_a_lost_host_all_shards_return_to_one_version():
    spec = {"shards": 2, "optimizer": {"name": "adam", "lr": 0.01}, "snapshot_every": 3, "timeout": 90}
    with LocalCluster(workers=3, role=["store", "parameters"]) as cluster, Client(cluster.token) as client:
        (server := client.parameters("mortal", **spec)).init((model := network()).state_dict())
        for step in range(5):
            push_from(server, model, step)
        server.snapshot.result()
        cluster.workers[client.status().to_dict()["parameters"][0]["nodes"][0]].process.kill()
        with pytest.raises(RolledBack) as lost:
            wait_for(lambda: not server.pull())
        assert lost.value.version == 3
        assert [push_from(server, model, step) for step in range(3, 6)] == [3, 4, 5]
        torch.testing.assert_close(server.pull()[0], dict(trained(6)["model"].state_dict()), rtol=0, atol=1e-6)
