"""Replicas, drains, updates and a coordinator's restart, on real daemons under load."""

import asyncio
import json
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from tensorherd import (
    AsyncClient,
    Client,
    DoesNotFit,
    InUse,
    InvalidRequest,
    LocalCluster,
    TensorherdError,
    Unavailable,
)
from tests.support.command import fails, succeeds
from tests.support.faults import install_plugins, says
from tests.support.load import Load, answers_to, requests
from tests.support.models import SMOL, VOCABULARY, greedy, hub_folder, tiny_model
from tests.support.processes import shard_processes
from tests.support.waiting import node_states, shards, wait_for

ASKED = requests(60)


@pytest.fixture(scope="module")
def own(share, tmp_path_factory):
    folder = install_plugins(tmp_path_factory.mktemp("plugins"))
    path = ["env", f"PYTHONPATH={folder}"]
    note = (
        f"import os, pathlib; pathlib.Path({str(folder / 'asked')!r}).write_text(os.environ['TENSORHERD_DEPLOYMENT'])"
    )
    timing = {"heartbeat_interval": 0.25, "failure_timeout": 2, "settle_time": 1}
    coordinator = {"launcher": path, "scale_out_command": f'{sys.executable} -c "{note}"', **timing}
    with LocalCluster([{"launcher": path}] * 3, coordinator=coordinator, share=share, stall_timeout=1.5) as local:
        local.plugins = folder
        yield local


@pytest.fixture
def admin(own):
    with Client(own.token) as client:
        wait_for(lambda: list(node_states(client).values()) == ["available"] * 3)
        own.wait_for_workers()
        yield client
        for deployment in client.status().deployments:
            client.undeploy(deployment.name)


def replicas(model):
    return list(model.client.status().deployment(model.name).replicas)


def sent(model):
    return {replica.shards[0].node: replica.requests for replica in replicas(model)}


def loaded(model):
    return Load(model, ASKED, answers_to(model, ASKED))


@pytest.mark.long
def test_text_and_stop_strings_go_on_unchanged_on_another_replica(own, admin, tmp_path):
    """Bytes are its tokens, so most characters span several, and some are held back when the replica dies."""
    tokenizer = AutoTokenizer.from_pretrained(hub_folder(SMOL))
    tiny_model("llama").save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = admin.deploy(tmp_path, name="texts", replicas=2)
    options = {"max_tokens": 1500, "temperature": 1, "seed": 9, "stop": "e never", "ignore_eos": True, "session": "k"}
    expected, stream = model.generate([5, 6], **options), model.stream([5, 6], **options)
    pieces = [next(stream)]
    [process] = shard_processes(own.workers[max(sent(model), key=sent(model).get)])
    process.kill()
    pieces += stream
    assert [token for piece in pieces for token in piece.token_ids] == expected.token_ids
    assert "".join(piece.text for piece in pieces) == expected.text
    assert sorted(sent(model).values()) == [1, 2]


def test_requests_are_balanced_as_asked_and_sessions_stick(admin):
    model = admin.deploy("share:llama", replicas=3, balancing="round-robin")

    def spread(count, **options):
        before = sent(model)
        for _ in range(count):
            model.generate([5], max_tokens=1, **options)
        return [total - before[name] for name, total in sorted(sent(model).items())]

    processes = [replica.id for replica in replicas(model)]
    assert (spread(9), sorted(spread(9, session="alice"))) == ([3, 3, 3], [0, 0, 9])
    model.update(sticky="address")
    assert sorted(spread(9)) == [0, 0, 9]
    model.update(sticky="off", balancing="weighted", node_weights={"worker-1": 4, "worker-2": 2})
    assert spread(70, session="alice") == pytest.approx([40, 20, 10], abs=2)
    model.update(balancing="last-by-name", node_weights=None)
    assert spread(5) == [0, 0, 5]
    with pytest.raises(InvalidRequest, match="did you mean 'weighted'"):
        model.update(balancing="weightd")
    assert [replica.id for replica in replicas(model)] == processes


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """Its last token makes every activation NaN."""
    model, folder = tiny_model("llama"), tmp_path_factory.mktemp("poisoned")
    with torch.no_grad():
        model.model.embed_tokens.weight[-1] = torch.nan
    model.save_pretrained(folder)
    return folder


def test_a_request_that_crashes_shards_is_failed_and_its_neighbours_are_not(admin, poisoned, share):
    model, start = (
        admin.deploy(poisoned, name="p", stages=2, replicas=2, compression="tripwire", compression_min_size=0),
        time.time(),
    )
    harmless = [
        each for each in requests(20, 8)[::2] if VOCABULARY - 1 not in each[0] + greedy(share / "llama", each[0], 20)[0]
    ]
    with Load(model, harmless, answers_to(model, harmless)) as load:
        with pytest.raises(TensorherdError, match="crashed under this request 3 times"):
            model.generate([5, VOCABULARY - 1])
        load.wait_for_tokens(100)
    assert len(says(admin, "exited with status 70", start)) == 3


def test_a_breaker_opens_on_a_replicas_errors_never_on_a_callers_and_shuts_out_no_last_replica(admin, poisoned):
    model = admin.deploy(poisoned, name="p", breaker_timeout=1)
    for prompt, error, state in (([VOCABULARY], InvalidRequest, "closed"), ([VOCABULARY - 1], TensorherdError, "open")):
        for _ in range(5):
            with pytest.raises(error):
                model.generate(prompt)
        assert replicas(model)[0].breaker == state
    assert model.generate([5], max_tokens=1).token_ids
    wait_for(lambda: replicas(model)[0].breaker == "half-open")
    for _ in range(3):
        model.generate([5], max_tokens=1)
    assert replicas(model)[0].breaker == "closed"


def test_health_checks_take_a_silent_replica_out_and_bring_it_back(own, admin):
    """Each freeze is too short for the agent, which sees the process report in between."""
    checks = {"health_interval": 0.1, "health_timeout": 0.1, "health_failures": 1, "health_successes": 6}
    model = admin.deploy("share:llama", replicas=2, **checks)
    [process] = shard_processes(own.workers[sick := replicas(model)[0].shards[0].node])
    process.suspend()
    try:
        wait_for(lambda: not replicas(model)[0].healthy)
        for _ in range(4):
            model.generate([5], max_tokens=1)
    finally:
        process.resume()
    assert sent(model)[sick] == 0
    wait_for(lambda: replicas(model)[0].healthy)


@pytest.mark.long
def test_a_slow_stage_is_never_taken_for_dead(own, admin):
    model, done, start = (
        admin.deploy(SMOL, name="slow", health_interval=0.2, health_timeout=1),
        threading.Event(),
        time.time(),
    )
    [process] = shard_processes(own.workers[shards(model)[0].node])

    def throttle():
        while not done.is_set():
            process.suspend()
            time.sleep(0.25)
            process.resume()
            time.sleep(0.02)

    with ThreadPoolExecutor() as pool:
        pool.submit(throttle)
        try:
            began = time.monotonic()
            assert model.generate(list(range(100, 220)), max_tokens=1).token_ids
        finally:
            done.set()
    assert time.monotonic() - began > 2
    assert (says(admin, "stopped:", start), says(admin, "health checks", start)) == ([], [])


SLOW_COMPILER = """
import threading, time
from tensorherd.worker.engine.recording.programs import Programs

def memory(*given, real=Programs.memory):
    time.sleep(4 * threading.current_thread().name.startswith("compute"))
    return real(*given)

Programs.memory = memory
"""


@pytest.mark.long
def test_a_step_that_waits_for_its_kernels_to_compile_is_not_taken_for_a_hang(share, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SLOW_COMPILER)
    worker = {"launcher": ["env", f"PYTHONPATH={tmp_path}"], "stall_timeout": 1.5}
    with (
        LocalCluster([worker], coordinator={"heartbeat_interval": 0.25}, share=share) as cluster,
        Client(cluster.token) as client,
    ):
        model, prompt = client.deploy("share:llama", health_interval=0.2, health_timeout=1), list(range(100, 220))
        began, out = time.monotonic(), model.generate(prompt, max_tokens=3, temperature=0, ignore_eos=True)
        assert out.token_ids == greedy(share / "llama", prompt, 3)[0] and time.monotonic() - began > 4
        assert (says(client, "stopped:"), says(client, "health checks")) == ([], [])


def test_a_drain_moves_one_shard_under_load_and_a_resume_gives_the_host_back(own, admin):
    model = admin.deploy("share:llama", stages=2)
    kept, drained = (shard.node for shard in shards(model))
    process = shard_processes(own.workers[kept])
    with loaded(model) as load:
        assert succeeds("node", "drain", drained, token=own.token) == f"Drained {drained}.\n"
        load.wait_for_tokens()
    assert (node_states(admin)[drained], shard_processes(own.workers[drained])) == ("draining", [])
    assert shard_processes(own.workers[kept]) == process
    assert "each of 3 stages" in fails("deploy", "share:qwen2", "--stages", 3, token=own.token)
    succeeds("node", "resume", drained, token=own.token)
    model.undeploy()
    stuck = admin.deploy("share:qwen2", nodes=[drained])
    with pytest.raises(DoesNotFit, match="qwen2 cannot move off it"):
        admin.drain_node(drained)
    with loaded(stuck) as load:  # A shard that cannot move still only pauses when it crashes.
        shard_processes(own.workers[drained])[0].kill()
        assert stuck.generate([5], max_tokens=1).token_ids
        load.wait_for_tokens(100)
    admin.resume_node(drained)


@pytest.mark.long
def test_sigterm_drains_and_the_stages_spread_again_when_the_host_is_back(own, admin):
    model = admin.deploy("share:llama", stages=3)
    leaving = own.workers[shards(model)[0].node]
    with loaded(model) as load:
        leaving.process.send_signal(signal.SIGTERM)
        assert (leaving.process.wait(30), len(shards(model))) == (0, 2)
        assert says(admin, "has moved")
        leaving.stop()
        leaving.start()
        wait_for(lambda: load.check() or len(shards(model)) == 3, 90)
        load.wait_for_tokens()


def test_manual_recovery_waits_for_an_update_and_scale_out_runs_the_coordinators_command(own, admin):
    model = admin.deploy("share:llama", recovery="manual")
    [process] = shard_processes(own.workers[shards(model)[0].node])
    process.kill()
    wait_for(lambda: "Recovery is manual" in admin.status().deployment("llama").reason)
    with pytest.raises(Unavailable, match="SIGKILL"):
        model.generate([5])
    model.update(recovery="scale-out", nodes=["worker-1"])
    assert model.generate([5], max_tokens=1).token_ids
    own.workers["worker-1"].process.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: says(admin, "the scale-out command exited with status 0"))
    finally:
        own.workers["worker-1"].process.send_signal(signal.SIGCONT)
    assert (own.plugins / "asked").read_text() == "llama"


@pytest.fixture(scope="module")
def versions(own, tmp_path_factory):
    """Two sound versions with their answers, and a third whose logits are not finite."""
    expected, broken = {}, tiny_model("llama")
    broken.model.norm.weight.data[0] = torch.nan
    with Client(own.token) as client:
        for number, model in enumerate((tiny_model("llama", 1), tiny_model("llama", 2), broken), 1):
            client.weights.publish("v", model)
            model.save_pretrained(folder := tmp_path_factory.mktemp("version"))
            asked = [each for each in ASKED if not each[1]["temperature"]]
            expected[f"herd:v@{number}"] = [(greedy(folder, prompt, 60)[0], "") for prompt, _ in asked]
    return asked, expected


@pytest.mark.parametrize("spare", [pytest.param(True, marks=pytest.mark.long), False])
def test_an_update_fails_no_request_mixes_no_versions_and_rolls_back(own, admin, versions, spare):
    device = admin.status().nodes[0].devices[0]
    # The cache takes 1,536 bytes a token, and is not resident until it is used.
    whole = int(0.55 * device.memory_bytes / 1536)
    room = {"stages": 2, "replicas": 2} if spare else {"nodes": ["worker-1"], "kv_tokens": whole}
    model, start = admin.deploy("herd:v@1", **room), time.time()
    with Load(model, *versions) as load:
        assert succeeds("update", "v", "--model", "herd:v@2", token=own.token) == "v runs herd:v@2.\n"
        assert model.generate([5], max_tokens=1).version == "herd:v@2"
        with pytest.raises(TensorherdError, match=r"rolled back: .*not finite"):
            model.update(model="herd:v@3")
        load.wait_for_tokens(200)
    assert load.versions == {"herd:v@1", "herd:v@2"}
    assert bool(says(admin, "swapped in place", start)) != spare
    assert [replica.version for replica in replicas(model)] == ["herd:v@2"] * room.get("replicas", 1)


def test_scaling_fails_no_request_and_one_that_cannot_fit_changes_nothing(admin):
    model = admin.deploy("share:llama")
    with loaded(model):
        model.update(replicas=3)
        assert len(replicas(model)) == 3
        with pytest.raises(DoesNotFit, match="rolled back"):
            model.update(kv_tokens=2**30)
        model.update(replicas=1)
        wait_for(lambda: len(replicas(model)) == 1)


def test_a_later_update_replaces_one_that_is_under_way(admin):
    model = admin.deploy("share:llama")
    with ThreadPoolExecutor() as pool:
        earlier = pool.submit(model.update, replicas=3, max_context=100)
        wait_for(lambda: admin.status().deployment("llama").state == "updating")
        model.update(max_batch=8)
        with pytest.raises(InUse, match="later"):
            earlier.result()
    assert (len(replicas(model)), admin.status().deployment("llama").max_context) == (1, 4096)


def test_both_clients_resume_their_streams_over_a_coordinators_restart_and_events_say_so(own, admin):
    model, options = admin.deploy("share:llama", stages=2), {"max_tokens": 1200, "ignore_eos": True, "top_k": 50}
    expected, processes = model.generate([5], seed=3, **options), [shard_processes(w) for w in own.workers.values()]

    async def awaited():
        async with AsyncClient(own.token) as client:
            return await client.model("llama").generate([5], seed=3, **options)

    with ThreadPoolExecutor() as pool:
        outs = [pool.submit(model.generate, [5], seed=3, **options), pool.submit(asyncio.run, awaited())]
        wait_for(lambda: replicas(model)[0].usage.running == 2)
        own.coordinator.process.kill()
        own.coordinator.stop()
        assert not any(out.done() for out in outs)
        own.coordinator.start()
        assert [out.result() for out in outs] == [expected] * 2
    told = [json.loads(line)["message"] for line in succeeds("events", "--json", token=own.token).splitlines()]
    assert [shard_processes(each) for each in own.workers.values()] == processes, told[-6:]
    assert [message[-6:] for message in told if "leads" in message] == ["term 1", "term 2"]
    assert "llama: is ready, with share:llama@" in succeeds("events", token=own.token)
