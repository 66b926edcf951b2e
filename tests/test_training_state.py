"""Checkpoints and the parameter server."""

import copy
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tensorherd import Client, DoesNotFit, InvalidRequest, LocalCluster, NotFound, RolledBack, Unavailable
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


def test_a_restore_that_is_refused_leaves_the_optimizer_fresh(client):
    (checkpoints := client.checkpoints("unfit")).save(trained(1) | {"x": torch.ones(2)}, step=1).result()
    with pytest.raises(InvalidRequest, match="x has the shape"):
        checkpoints.restore((state := fresh()) | {"x": torch.ones(3)})
    assert not state["optimizer"].state


def test_a_restore_fills_what_the_caller_holds_at_any_depth_and_leaves_nothing_else(client):
    def made():
        plain = {"list": [torch.randn(3, requires_grad=True)], "deep": {"a": {"b": torch.randn(2)}}}
        return plain | {"array": np.random.default_rng().random(()) + np.zeros(2), "model": torch.nn.Linear(2, 2)}

    saved, own, checkpoints = made(), made(), client.checkpoints("filled")
    wave = torch.randn(2, dtype=torch.complex64)
    others = {"empty": torch.ones(1), "scalar": np.array(2.5), "waves": [wave, wave.conj()], "seen": {"a", "b"}}
    checkpoints.save(saved | others | {"best": torch.nn.Linear(2, 2).state_dict()}, step=1)
    held = [own["list"][0], own["deep"]["a"]["b"], own["array"], own["model"].weight]
    own["deep"]["later"], own["best"] = 1, own["model"].state_dict()
    own |= {"empty": torch.ones(0), "scalar": None, "waves": [torch.zeros_like(wave)] * 2, "seen": (seen := {"c"})}
    assert client.checkpoints("filled").restore(own) == 1
    expected = [saved["list"][0], saved["deep"]["a"]["b"], saved["array"], saved["model"].weight]
    torch.testing.assert_close(held, expected, rtol=0, atol=0)
    assert (list(own["deep"]), seen, own["scalar"].shape, own["empty"].tolist()) == (["a"], {"a", "b"}, (), [1])
    assert torch.equal(torch.stack(own["waves"]), torch.stack(others["waves"]))
    assert own["list"][0] is held[0] and not torch.equal(own["best"]["weight"], own["model"].weight)


@pytest.mark.parametrize(
    ("value", "cause"),
    [({torch.ones(1): 1}, "as a key"), (np.array(["a"]), "array of <U1"), (torch.eye(2).to_sparse(), "sparse")],
)
def test_what_could_not_be_restored_is_not_saved(client, value, cause):
    with pytest.raises(InvalidRequest, match=cause):
        client.checkpoints("never").save({"value": value}, step=1)


def test_a_save_is_whole_though_the_wait_for_it_is_interrupted_and_its_first_write_is_lost(client, monkeypatch):
    checkpoints, state, go = client.checkpoints("interrupted"), {"x": torch.ones(3)}, threading.Event()
    uploading, leases = client.weights.uploading, itertools.count()

    def slowly(*given, **options):
        go.wait()
        if not next(leases):
            raise Unavailable("the lease of this write has ended")
        return uploading(*given, **options)

    monkeypatch.setattr(client.weights, "uploading", slowly)
    checkpoints.save(state, step=1)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        checkpoints.wait()
    signal.signal(signal.SIGUSR1, before)
    threading.Timer(0.05, go.set).start()
    checkpoints.save({"x": state["x"] * 2}, step=2)
    for step in (1, 2):
        assert (checkpoints.restore(state, step), state["x"].tolist()) == (step, [step] * 3)


def test_closing_a_client_waits_for_its_save(cluster, client):
    with Client(cluster.token) as own:
        own.checkpoints("closing").save({"x": torch.randn(2**18)}, step=1)
    assert [each.step for each in client.checkpoints("closing").list()] == [1]


def test_every_seconds_goes_by_the_time_since_the_last_save(client):
    with pytest.raises(InvalidRequest, match="every_seconds"):
        client.checkpoints("timed", every_seconds=-1)
    started, checkpoints = time.monotonic(), client.checkpoints("timed", every_seconds="0.3s")
    wait_for(lambda: checkpoints.maybe_save({"x": 1}, 1))
    assert time.monotonic() - started >= 0.3 and checkpoints.maybe_save({"x": 2}, 2) is None
    checkpoints.wait()


@pytest.mark.long
def test_a_save_outlasts_the_process_group_and_the_program(cluster, client):
    run_ranks(cluster.token, 2, "hasty", "hasty")
    assert [each.step for each in client.checkpoints("hasty").list()] == [1]
    client.checkpoints("hasty").restore(state := {"rank 0": None, "rank 1": None})
    assert [each.tolist() for each in state.values()] == [[0], [1]]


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


def test_tied_weights_learn_as_one(client):
    torch.manual_seed(0)
    alone = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32), torch.nn.Linear(32, 3))
    alone[1].weight = alone[0].weight
    server = client.parameters("tied", optimizer={"name": "sgd", "lr": 0.1}, timeout=60)
    server.init((model := copy.deepcopy(alone)).state_dict())
    for step in range(3):
        push_from(server, model, step)
    train(alone, torch.optim.SGD(alone.parameters(), 0.1), range(3))
    torch.testing.assert_close(server.pull()[0], dict(alone.state_dict()))
    with pytest.raises(InvalidRequest, match="tied"):
        server.push({"0.weight": torch.ones(32, 32), "1.weight": torch.zeros(32, 32)})
    server.remove()


def test_pushes_from_many_threads_all_count_and_no_snapshot_is_outrun(client, caplog):
    server = client.parameters("hurried", optimizer={"name": "sgd", "lr": 1}, snapshot_every=8, timeout=60)
    server.init({"x": torch.zeros(2)})
    on_each(range(32), lambda _: server.push({"x": torch.ones(2)}))
    server.snapshot.result()
    assert server.pull()[0]["x"].tolist() == client.weights.load("herd:hurried-parameters")["x#0"].tolist() == [-32] * 2
    assert "no snapshot" not in caplog.text
    server.remove()


def test_a_removed_server_stays_removed_and_its_trainers_do_not_take_its_namesake_for_it(client):
    spec = {"optimizer": {"name": "sgd", "lr": 1}, "timeout": 5}
    old = client.parameters("gone", **spec)
    client.remove_parameters("gone")
    with pytest.raises(NotFound, match="removed"):
        old.pull()
    assert "gone" not in [each["name"] for each in client.status().to_dict()["parameters"]]
    new = client.parameters("gone", **spec)
    with pytest.raises(NotFound, match="removed"):
        old.init({"x": torch.ones(1)})
    new.remove()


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
