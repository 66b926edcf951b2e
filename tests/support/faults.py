"""Ways to strike one stage of a deployment whose workers are in namespaces. Each checks that it took effect."""

import contextlib
import signal
import time
from dataclasses import dataclass

import psutil

from tensorherd import Client, LocalCluster
from tests.support.network import Network
from tests.support.processes import is_gone, shard_processes
from tests.support.waiting import node_states, shards, wait_for

PLUGINS = """
import math, os, pathlib, time, numpy
from tensorherd.wire.codecs import Codec, find_codec

def trip(data):
    while pathlib.Path(__file__).with_name(f"hang-{os.getpid()}").exists():
        time.sleep(1)
    if numpy.isnan(numpy.frombuffer(data, "f4")).any():
        os._exit(70)
    return data

planes = find_codec("planes")
tripwire = Codec(lambda data, *rest: planes.compress(trip(data), *rest), lambda *all: trip(planes.decompress(*all)))

def last_by_name(replica):
    return -int(replica.nodes[0][-1])

def last_first(device, taken):
    return -int(device.node_name[-1])

def one_and_the_rest(model, devices):
    return [range(1), f"1-{len(model.layers) - 1}@{devices[0].node_name}"]
"""
ENTRY_POINTS = """[tensorherd.codecs]
tripwire = plugins:tripwire
[tensorherd.balancers]
last-by-name = plugins:last_by_name
[tensorherd.placements]
last-first = plugins:last_first
[tensorherd.cutters]
one-and-the-rest = plugins:one_and_the_rest
"""


def install_plugins(folder):
    """The codec `tripwire` hangs a shard's compute thread when told to, and kills its process on a NaN."""
    (folder / "plugins.py").write_text(PLUGINS)
    (info := folder / "plugins-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    return folder


def says(client, text, after=0):
    return [event for event in client.events() if text in f"{event.subject}: {event.message}" and event.time >= after]


@dataclass
class Hosts:
    network: Network
    cluster: LocalCluster
    client: Client
    plugins: object

    def number(self, name):
        return list(self.cluster.workers).index(name) + 1

    def wait_until_whole(self):
        wait_for(lambda: set(node_states(self.client).values()) <= {"available", "busy"}, 60)
        self.cluster.wait_for_workers()

    @contextlib.contextmanager
    def cut(self, name, *others):
        self.network.partition(self.number(name), *others)
        try:
            yield
        finally:
            self.network.heal(self.number(name))


def _moved_off(model, name):
    wait_for(lambda: name not in [shard.node for shard in shards(model)], 60)


@contextlib.contextmanager
def _frozen(daemon):
    processes = [own := psutil.Process(daemon.process.pid), *own.children(recursive=True)]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


@contextlib.contextmanager
def kill_9(hosts, model, name):
    daemon = hosts.cluster.workers[name]
    daemon.process.kill()
    assert daemon.process.wait() == -signal.SIGKILL
    _moved_off(model, name)
    yield
    daemon.stop()
    daemon.start()


@contextlib.contextmanager
def sigstop(hosts, model, name):
    with _frozen(hosts.cluster.workers[name]):
        wait_for(lambda: node_states(hosts.client)[name] == "failed")
        _moved_off(model, name)
        yield


@contextlib.contextmanager
def shard_crash(hosts, _, name):
    [process], start = shard_processes(hosts.cluster.workers[name]), time.time()
    process.kill()
    wait_for(lambda: says(hosts.client, f"on {name} stopped: the process that runs the model was killed", start))
    yield


@contextlib.contextmanager
def shard_hang(hosts, _, name):
    [process], start = shard_processes(hosts.cluster.workers[name]), time.time()
    (hosts.plugins / f"hang-{process.pid}").touch()
    blamed = wait_for(lambda: says(hosts.client, "made no progress", start), 60)
    assert (f"on {name} stopped" in blamed[0].message, node_states(hosts.client)[name] != "failed") == (True, True)
    wait_for(lambda: is_gone(process))
    yield
    assert len(says(hosts.client, "made no progress", start)) == 1


@contextlib.contextmanager
def link_drop(hosts, _, name):
    """For long enough that every connection of the host is given up."""
    everyone = [number for number in range(len(hosts.cluster.workers) + 1) if number != hosts.number(name)]
    with hosts.cut(name, *everyone):
        wait_for(lambda: node_states(hosts.client)[name] == "failed")
    yield


@contextlib.contextmanager
def pair_partition(hosts, model, name):
    ring, start = [shard.node for shard in shards(model)], time.time()
    following = ring[(ring.index(name) + 1) % len(ring)]
    with hosts.cut(name, hosts.number(following)):
        wait_for(lambda: not {name, following} <= {shard.node for shard in shards(model)}, 60)
        assert says(hosts.client, "cannot reach", start)
        yield


@contextlib.contextmanager
def coordinator_partition(hosts, model, name):
    with hosts.cut(name, 0):
        _moved_off(model, name)
        assert shard_processes(hosts.cluster.workers[name])
        yield


@contextlib.contextmanager
def stale_return(hosts, model, name):
    """The host thaws with its old shard and links while it cannot hear the coordinator, and is told only later."""
    daemon = hosts.cluster.workers[name]
    [stale] = shard_processes(daemon)
    with hosts.cut(name, 0):
        with _frozen(daemon):
            _moved_off(model, name)
            wait_for(lambda: hosts.client.status().deployment(model.name).state == "ready", 60)
        yield
        assert not is_gone(stale)
    wait_for(lambda: is_gone(stale), 60)


FAULTS = [kill_9, sigstop, shard_crash, shard_hang, link_drop, pair_partition, coordinator_partition, stale_return]


@contextlib.contextmanager
def in_namespaces(count, plugins, coordinator=(), **settings):
    with Network(count) as network:
        path = ["env", f"PYTHONPATH={plugins}"]
        workers = [{"launcher": [*network.launcher(host + 1), *path]} for host in range(count)]
        coordinating = {"listen": f"{network.address(0)}:0", "launcher": path, **dict(coordinator)}
        with (
            LocalCluster(workers, coordinator=coordinating, listen="0.0.0.0", **settings) as cluster,
            Client(cluster.token) as client,
        ):
            yield Hosts(network, cluster, client, plugins)
