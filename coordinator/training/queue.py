"""Which waiting job starts next, and where. It is a function of the state."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

from tensorherd.coordinator.planning.constraints import unchosen
from tensorherd.coordinator.planning.offers import Offer, cpu_room, offers
from tensorherd.coordinator.planning.policies import find_placement, locality, ranked
from tensorherd.coordinator.state import ClusterState, Node
from tensorherd.coordinator.workloads import Job
from tensorherd.errors import InvalidRequest
from tensorherd.states import JobState
from tensorherd.training import JobSpec
from tensorherd.units import format_size
from tensorherd.v1.job_pb2 import JobPlace

AGEING_SECONDS = 600


def waiting(state: ClusterState, wall: float) -> list[Job]:
    """In their turn. One that restarts has had its turn already."""

    def turn(job: Job) -> tuple[bool, float, float]:
        aged = job.spec.priority + (wall - job.record.submitted_at) // AGEING_SECONDS
        return job.record.state != JobState.RESTARTING, -aged, job.record.submitted_at

    return sorted(
        (job for job in state.jobs.values() if job.record.state in (JobState.QUEUED, JobState.RESTARTING)), key=turn
    )


@dataclasses.dataclass(frozen=True)
class _Room:
    """What a worker has left for jobs."""

    node: Node
    offers: list[Offer]
    gpus: list[str]
    taken_cpus: int
    memory: int | None


def next_start(state: ClusterState, now: float, wall: float) -> tuple[Job, list[JobPlace]] | None:
    """A job that waits for others to end keeps the workers that it could use from all behind it, and notes why."""
    if not (queued := waiting(state, wall)):
        return None
    nodes = [node for node in state.live_nodes(now) if "jobs" in node.heartbeat.roles and not node.is_leaving]
    stopping = {key for node in state.live_nodes(now) for key in node.heartbeat.jobs}
    awaited = any(node.heard_at > now for node in state.nodes.values())  # By a coordinator that has just started.
    empty, left = list(_rooms(state, nodes, alone=True)), list(_rooms(state, nodes, alone=False))
    kept: dict[str, str] = {}
    for job in queued:
        if kept and len(kept) == len(nodes):
            job.wait = f"it is behind {next(iter(kept.values()))}"
            continue
        spec, possible = job.spec, list(_places(job.spec, empty))
        found = dict(_places(spec, [room for room in left if room.node.record.id not in kept]))
        more_soon = awaited or any(not node.heartbeat.devices and _suits(node, spec) for node in nodes)
        if job.record.id in stopping or (more_soon and spec.least <= len(found) < spec.nodes):
            job.wait = ""
        elif len(found) >= spec.least:
            try:
                order = ranked(list(found), find_placement(spec.placement) or locality, most=spec.nodes)
                return job, [found[offer] for offer in order]
            except InvalidRequest as error:
                job.wait = str(error)
                continue
        elif len(possible) >= spec.least:
            ahead = next((kept[offer.node_id] for offer, _ in possible if offer.node_id in kept), None)
            job.wait = f"it is behind {ahead}" if ahead else "other jobs have the workers that it needs"
        else:
            needs = [f"{spec.gpus} free GPUs"] * bool(spec.gpus) + [f"{spec.cpus} threads"] * bool(spec.cpus)
            room = " and ".join([*needs, f"{format_size(spec.memory_bytes)} free"])
            job.wait = f"it needs {spec.least} workers with the role jobs and {room}; {len(possible)} have that"
            continue
        kept = {offer.node_id: spec.name for offer, _ in possible} | kept
    return None


def _suits(node: Node, spec: JobSpec) -> bool:
    return not unchosen(node, spec.on, spec.zones, spec.labels)


def _rooms(state: ClusterState, nodes: Sequence[Node], *, alone: bool) -> Iterator[_Room]:
    """`alone` is as if no other job ran."""
    held = [] if alone else [place for _, place in state.job_places()]
    cpus, gpus = Counter[str](), {(place.node, gpu) for place in held for gpu in place.gpus}
    for place in held:
        cpus[place.node] += place.cpus
    offered, planned = offers(state, nodes, (), jobs=not alone), state.planned_bytes(jobs=not alone)
    for node in nodes:
        key = node.record.id
        own = [offer for offer in offered if offer.node_id == key]
        free = [each.device for each in own if each.kind == "cuda" and not each.shards and each.place not in gpus]
        if own:
            yield _Room(node, own, free, cpus[key], cpu_room(node, planned))


def _places(spec: JobSpec, rooms: Sequence[_Room]) -> Iterator[tuple[Offer, JobPlace]]:
    """Each worker that has room, as one offer."""
    for room in (room for room in rooms if _suits(room.node, spec)):
        threads, first = room.node.heartbeat.threads, room.offers[0]
        cpus = spec.cpus or min(spec.procs_per_node, threads)
        fits = room.memory is None or room.memory >= spec.memory_bytes
        if fits and len(room.gpus) >= spec.gpus and room.taken_cpus + cpus <= threads:
            on_gpus = sum(each.free_bytes for each in room.offers if each.device in room.gpus)
            left = on_gpus if spec.gpus or room.memory is None else room.memory
            offer = dataclasses.replace(first, free_bytes=left, shards=first.shards + room.taken_cpus)
            yield offer, JobPlace(node=first.node_id, gpus=room.gpus[: spec.gpus], cpus=cpus)
