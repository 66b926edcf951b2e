"""The coordinator's core among simulated workers, in simulated time. As a program, it runs random fault histories."""

import copy
import os
import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from tensorherd.coordinator.assignments import assignments
from tensorherd.coordinator.faults import observe
from tensorherd.coordinator.moves import Move, conclude
from tensorherd.coordinator.placements import stages_of
from tensorherd.coordinator.reconciler import Plan, reconcile
from tensorherd.coordinator.state import ClusterState, Route
from tensorherd.coordinator.views import condition
from tensorherd.settings import CoordinatorSettings
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.model_pb2 import Error
from tensorherd.v1.node_pb2 import Assignment, Device, Epoch, Heartbeat, ShardReport
from tensorherd.v1.state_pb2 import DeploymentRecord, NodeRecord, Revision
from tensorherd.worker.membership import is_current
from tests.support.cores import GIB, model_profile

SETTINGS = CoordinatorSettings.parse({"dir": "/unused"})
LOAD_SECONDS = 2


@dataclass
class Worker:
    name: str
    gibibytes: float
    speed: float = 1
    standby: bool = False
    share: float = 1
    up: bool = True
    heard: bool = True
    """False while it is frozen, or cut off from the coordinator."""
    broken: bool = False
    """No shard starts on it."""
    stopping: bool = False
    epoch: Epoch | None = None
    shards: dict = field(default_factory=dict)
    """Each with its assignment, and when it began to load."""
    cached: set = field(default_factory=set)
    loads: int = 0


class Simulation:
    def __init__(self, workers):
        self.workers = {each.name: each for each in workers}
        self.now, self.term, self.counter, self.stored, self.cuts = 0.0, 0, 0, {}, set()
        self.events, self.sent, self.sizes, self.asked_for_worker = [], [], {}, False
        self.busy = set()
        """Replicas that have a request."""
        self.restart()
        for name in self.workers:
            self.store(f"node/{name}", NodeRecord(id=name, name=name, digest=name))

    def restart(self):
        self.term, self.counter, self.state = self.term + 1, 0, ClusterState(SETTINGS, self.now)
        for key, record in self.stored.items():
            self.state.apply(key, record, self.now + SETTINGS.grace_period * key.startswith("node/"))

    def store(self, key, record):
        self.stored[key] = record
        self.state.apply(key, record, self.now)

    def deploy(self, profile=None, name="m", **options):
        spec = DeploymentSpec.parse({"model": "org/m", "name": name, "max_context": 1024, **options})
        wanted = Revision(spec=spec.to_struct(), profile=profile or model_profile())
        self.store(f"deployment/{name}", DeploymentRecord(id=name, wanted=wanted))
        return self.run(8)

    def update(self, name="m", profile=None):
        record = copy.copy(self.state.deployments[name].record)
        if record.served and not record.HasField("previous"):
            record.previous.CopyFrom(record.wanted)
            record.ClearField("update_failure")
            record.wanted.profile.CopyFrom(profile or record.wanted.profile)
            record.wanted.generation += 1
            record.wanted.profile.model.manifest[:] = [bytes([record.wanted.generation])]
            self.store(f"deployment/{name}", record)

    def drain(self, name, draining=True):
        self.store(f"node/{name}", NodeRecord(id=name, name=name, digest=name, draining=draining))

    def kill(self, name):
        worker = self.workers[name]
        worker.up, worker.stopping, worker.shards, worker.epoch = False, False, {}, None
        if worker.heard:
            self.state.disconnect(name, self.now)

    def layouts(self, name="m"):
        replicas = self.state.deployments[name].record.replicas
        return [[(shard.node, shard.first_layer, shard.end_layer) for shard in each.shards] for each in replicas]

    def condition(self, name="m"):
        return condition(self.state, self.state.deployments[name], self.now)

    def run(self, seconds, step=1.0):
        for _ in range(round(seconds / step)):
            self.now += step
            self._listen()
            for _ in range(4):
                if not self._decide():
                    break
            self._assign()
        return self

    def deliver(self, worker, assignment):
        if not worker.up or not is_current(assignment.epoch, worker.epoch):
            return
        order = (assignment.epoch.term, assignment.epoch.counter)
        assert worker.epoch is None or order >= (worker.epoch.term, worker.epoch.counter), "a stale epoch was obeyed"
        worker.epoch, worker.loads = assignment.epoch, worker.loads + len({*assignment.shards} - {*worker.shards})
        worker.shards = {k: (each, worker.shards.get(k, (0, self.now))[1]) for k, each in assignment.shards.items()}
        if assignment.released:
            self.kill(worker.name)

    def _listen(self):
        for name, worker in self.workers.items():
            if worker.up and worker.heard:
                size = int(worker.gibibytes * GIB)
                speed = worker.speed * worker.share
                speeds = {"bandwidth": 20e9 * speed, "flops": 1e11 * speed, "share": worker.share}
                device = Device(name="cpu", description=name, memory_bytes=size, available_bytes=size, **speeds)
                shards = {key: self._report(worker, *shard) for key, shard in worker.shards.items()}
                flags = {"standby": worker.standby, "stopping": worker.stopping, "roles": ["serve"]}
                self.state.hear(name, Heartbeat(host=name, devices=[device], shards=shards, **flags), self.now)
        for _, placement in self.state.placements():
            route, first = self.state.routes.setdefault(placement.id, Route()), placement.shards[0]
            route.connected = first.id in self.workers[first.node].shards and self.workers[first.node].heard
            route.verified |= self.state.is_ready(placement, self.now)
            route.under_way = int(placement.id in self.busy and self.state.is_ready(placement, self.now))

    def _report(self, worker, assignment, since):
        if worker.broken:
            return ShardReport(state="failed", error=Error(message="it does not start"), crashes=3, failed_starts=3)
        if self.now - since < LOAD_SECONDS:
            return ShardReport(state="loading", port=7452)
        worker.cached |= set(range(assignment.first_layer, assignment.end_layer))
        peers = [*assignment.ranks, *[assignment.next] * (assignment.stages > 1 and not assignment.share.rank)]
        if cut := next((peer.shard for peer in peers if frozenset([worker.name, peer.id]) in self.cuts), None):
            return ShardReport(state="failed", port=7452, loaded=True, unreachable=cut, error=Error(message="cut off"))
        linked = len(assignment.ranks) == assignment.share.ranks and all(
            peer.id in self.workers and peer.shard in self.workers[peer.id].shards for peer in peers
        )
        return ShardReport(state="ready" if linked else "loading", port=7452, loaded=True)

    def _decide(self):
        acted = False
        for name, deployment in list(self.state.deployments.items()):
            observe(self.state, self.now)
            edit = step = reconcile(self.state, deployment, self.now)
            if isinstance(step, Plan):
                units = np.arange(len(deployment.record.wanted.profile.layers) + 2)
                held = {key: np.isin(units, list(each.cached)) * 1.0 for key, each in self.workers.items()}
                outcome = Move(self.state, deployment, step, held, self.now).work_out()
                edit, self.asked_for_worker = outcome.edit, self.asked_for_worker or outcome.wants_worker
                conclude(deployment, step, outcome)
            if edit:
                self.store(f"deployment/{name}", edit.record)
                self.events.append((self.now, edit.event))
            acted |= step is not None
        return acted

    def _assign(self):
        observe(self.state, self.now)
        self.counter += 1
        self.sizes |= {shard.id: shard.memory_bytes for shard in self.state.placed_shards()}
        found, self.sent = assignments(self.state), self.sent[-60:]
        for name, worker in self.workers.items():
            assignment = found.get(name) or Assignment()
            assignment.epoch.CopyFrom(Epoch(cluster="c", term=self.term, counter=self.counter))
            if worker.up and worker.heard:
                assert sum(map(self.sizes.get, assignment.shards)) <= worker.gibibytes * GIB, "memory is overcommitted"
                self.deliver(worker, assignment)
                self.sent.append((worker, assignment))
        for deployment, placement in self.state.placements():
            profile, stages = deployment.revision(placement).profile, stages_of(placement)
            ends = [0, *(ranks[0].end_layer for ranks in stages)]
            assert [ranks[0].first_layer for ranks in stages] == ends[:-1] and ends[-1] == len(profile.layers)
            for shares in ([shard.share for shard in ranks] for ranks in stages if len(ranks) > 1):
                bounds = [(0, 0), *((share.end_head, share.end_part) for share in shares)]
                assert [(share.first_head, share.first_part) for share in shares] == bounds[:-1]
                assert bounds[-1] == (profile.splitting.heads, profile.splitting.parts)


def history(seed):
    """Raises if an invariant breaks. Returns how often each fault struck, and each thing was done about one."""
    chance = random.Random(seed)
    layers, parameters = chance.choice([(12, 5e6), (24, 5e7), (32, 2.2e8), (80, 8.56e8)])
    size, count = 2.3 * (layers + 4) * parameters / GIB + 0.5, chance.randint(3, 7)
    replicas = chance.choice([1, 1, 2])
    shares = [chance.uniform(1.25, 3.5) * replicas / count for _ in range(count)]
    workers = [Worker(f"w{at}", size * share + 0.6, chance.choice([1, 1, 3])) for at, share in enumerate(shares)]
    budgets, sim = [each.gibibytes for each in workers], Simulation(workers)
    options = {"recovery": chance.choice(["redistribute"] * 3 + ["restart", "scale-out"]), "replicas": replicas}
    cut = chance.choice([{}, {"stages": count}, {"stages": count}, {"goal": "throughput"}])
    sim.deploy(model_profile(layers, 2, int(parameters), heads=chance.choice([1, 4])), **cut, **options)
    if chance.random() < 0.3:
        sim.deploy(model_profile(6, 1, 10**6), name="small", loading=chance.choice(["eager", "lazy"]))
    served = [name for name, each in sim.state.deployments.items() if each.record.served]
    assert "m" in served, sim.condition()

    def heal(worker):
        worker.gibibytes = budgets[workers.index(worker)]
        worker.up, worker.heard, worker.broken = True, True, False
        sim.cuts = {pair for pair in sim.cuts if worker.name not in pair}
        sim.drain(worker.name, False)

    faults = {
        "kill": lambda w: sim.kill(w.name),
        "freeze": lambda w: setattr(w, "heard", False),
        "cut": lambda w: sim.cuts.add(frozenset([w.name, chance.choice([o for o in workers if o is not w]).name])),
        "break": lambda w: setattr(w, "broken", True),
        "shrink": lambda w: (sim.kill(w.name), heal(w), setattr(w, "gibibytes", w.gibibytes * chance.random())),
        "drain": lambda w: sim.drain(w.name),
        "sigterm": lambda w: setattr(w, "stopping", w.up),
        "outage": lambda w: [sim.kill(each.name) for each in workers if each is not w],
        "restart": lambda _: sim.restart(),
        "update": lambda _: sim.update(),
        "late message": lambda _: [
            sim.deliver(*each) for each in chance.sample(sim.sent, min(len(sim.sent), 5)) if each[0].epoch
        ],
        "heal": heal,
    }
    struck = Counter(chance.choices(list(faults), [1] * (len(faults) - 1) + [4], k=chance.randint(2, 10)))
    for name in chance.sample(sorted(struck.elements()), struck.total()):
        sim.busy = {each.id for _, each in sim.state.placements() if chance.random() < 0.5}
        faults[name](chance.choice(workers))
        sim.run(chance.choice([1, 1, 3, 9]))
    sim.busy = set()
    for worker in workers:
        worker.stopping = False
        heal(worker)
    sim.run(16).run(1200, 100).run(10**5, 10**4)
    sim.run(8)
    settled = len(sim.events)
    sim.run(10**5, 5 * 10**4)
    assert sim.condition() == ("ready", "") and {sim.condition(name)[0] for name in served} == {"ready"}, (
        "it did not converge"
    )
    assert sim.events[settled:] == [], "it flaps"
    done = ("placed again", "has moved", "swapped in place", "is updated", "rolled back to")
    return (
        struck
        + Counter(each for _, event in sim.events for each in done if each in event)
        + Counter([f"{layers} layers"])
    )


def _checked(seed):
    try:
        return history(seed)
    except Exception as error:
        error.add_note(f"in history {seed}")
        raise


if __name__ == "__main__":
    with ProcessPoolExecutor(os.cpu_count()) as pool:
        total = sum(pool.map(_checked, range(int(sys.argv[1])), chunksize=20), Counter())
    print(f"{sys.argv[1]} histories kept every invariant:", dict(sorted(total.items())))
