"""The longest pause in one stream when a host or the leader is lost, with every timeout at its default."""

import contextlib
import itertools
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from tensorherd import Client, LocalCluster
from tensorherd.client.blocking import Model
from tensorherd.local import Daemon
from tests.support.etcd import Etcd, free_ports
from tests.support.models import SMOL
from tests.support.waiting import wait_for

PROMPT, TOKENS, STRUCK_AT = list(range(1000, 1032)), 128, 48
OPTIONS = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}


def longest_pause(model: Model, strike: Callable[[], object]) -> float:
    expected, tokens, times = model.generate(PROMPT, **OPTIONS).token_ids, [], []
    for piece in model.stream(PROMPT, **OPTIONS):
        tokens += piece.token_ids
        times.append(time.perf_counter())
        if len(tokens) == STRUCK_AT:
            strike()
    assert tokens == expected
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def send(daemon: Daemon, number: int) -> None:
    """To the daemon and all its children, as when the host itself goes."""
    for process in [own := psutil.Process(daemon.process.pid), *own.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def lose_worker(cluster: LocalCluster, client: Client, number: int, **spec: int) -> float:
    wait_for(lambda: all(node.state == "available" for node in client.status().nodes))
    cluster.wait_for_workers()
    model, struck = client.deploy(SMOL, name="smol", **spec), []

    def strike() -> None:
        serving = max(client.status().deployment("smol").replicas, key=lambda replica: replica.usage.running)
        struck.append(cluster.workers[serving.shards[-1].node])
        send(struck[0], number)

    seconds = longest_pause(model, strike)
    model.undeploy()
    if number == signal.SIGSTOP:
        send(struck[0], signal.SIGKILL)
    struck[0].stop()
    struck[0].start()
    return seconds


def lose_leader(number: int) -> float:
    with tempfile.TemporaryDirectory() as scratch, Etcd(Path(scratch)) as etcd:
        settings = etcd.settings | {"cluster_key": Path(scratch, "key")}
        with LocalCluster(2, coordinator=settings) as cluster, Client(cluster.token) as client:
            own = {"listen": f"127.0.0.1:{free_ports(1)[0]}", "http": "off", "login": False}
            (second := Daemon("coordinator", Path(scratch, "second"), settings | own)).start()
            try:
                return longest_pause(client.deploy(SMOL, stages=2), lambda: send(cluster.coordinator, number))
            finally:
                cluster.coordinator.process.kill()
                second.stop()


def main() -> None:
    def show(fault: str, seconds: float) -> None:
        print(f"| {fault} | {seconds:.2f} |", flush=True)

    print(f"\nThe longest pause in a stream of {TOKENS} tokens from {SMOL}\n\n| Fault | Seconds |\n|---|---|")
    with LocalCluster(2) as cluster, Client(cluster.token) as client:
        client.weights.prefetch(SMOL)
        show("a host is killed, with a spare replica", lose_worker(cluster, client, signal.SIGKILL, replicas=2))
        show(
            "a host is killed, with a new plan from cached weights",
            lose_worker(cluster, client, signal.SIGKILL, stages=2),
        )
        show(
            "a host freezes, with a new plan from cached weights",
            lose_worker(cluster, client, signal.SIGSTOP, stages=2),
        )
    if shutil.which("etcd"):
        show("the leader is killed", lose_leader(signal.SIGKILL))
        show("the leader freezes", lose_leader(signal.SIGSTOP))


if __name__ == "__main__":
    main()
