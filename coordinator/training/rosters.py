"""Makes a group of those that wait: their ranks, their zones, and a ring through near neighbours."""

import copy
import functools
from collections.abc import Sequence

from tensorherd.coordinator.planning.offers import UNMEASURED, UNMEASURED_ZONES, WITHIN_HOST, Hop
from tensorherd.coordinator.state import ClusterState
from tensorherd.errors import AlreadyExists, InvalidRequest
from tensorherd.v1.group_pb2 import Attendance, Attendee, GroupRecord

MOST_MEMBERS = 1024


def check_newcomer(asked: Attendance, waiting: Sequence[Attendance]) -> None:
    if not 1 <= asked.least <= asked.size <= MOST_MEMBERS:
        raise InvalidRequest(f"a group has 1 to {MOST_MEMBERS} members")
    if asked.member.HasField("rank") and not 0 <= asked.member.rank < asked.least:
        raise InvalidRequest(f"the ranks of {asked.group} are 0 to {asked.least - 1}, not {asked.member.rank}")
    if len(asked.member.host) > 253 or len(asked.member.zone) > 253:
        raise InvalidRequest("a host or a zone has at most 253 characters")
    for other in waiting:
        if (other.least, other.size) != (asked.least, asked.size):
            raise InvalidRequest(f"the others wait for {asked.group} to have {other.size} members, not {asked.size}")
        if asked.member.HasField("rank") and other.member.HasField("rank") and other.member.rank == asked.member.rank:
            raise AlreadyExists(
                f"a process on {other.member.host} is already rank {other.member.rank} of {asked.group}"
            )


def formed(state: ClusterState, asked: Sequence[Attendance], before: GroupRecord | None) -> GroupRecord:
    """A member's links are those that the worker on its host has measured."""
    nodes = {host: node for node in state.nodes.values() for host in (*node.heartbeat.other_hosts, node.heartbeat.host)}
    members = [copy.copy(each.member) for each in asked]
    free = iter(sorted({*range(len(members))} - {each.rank for each in members if each.HasField("rank")}))
    for each in sorted(members, key=lambda each: each.host):
        each.rank = each.rank if each.HasField("rank") else next(free)
        each.zone = each.zone or (nodes[each.host].heartbeat.zone if each.host in nodes else "")
    members.sort(key=lambda each: each.rank)

    @functools.cache
    def between(sender: str, receiver: str) -> Hop | None:
        ends = (nodes.get(sender), nodes.get(receiver))
        path = ends[0] and ends[1] and ends[0].paths.get(ends[1].record.id)
        return WITHIN_HOST if sender == receiver else Hop(path.latency, path.bandwidth) if path and path.host else None

    def hop(sender: Attendee, receiver: Attendee) -> Hop:
        return between(sender.host, receiver.host) or (UNMEASURED if sender.zone == receiver.zone else UNMEASURED_ZONES)

    order, left = members[:1], members[1:]
    while left:
        nearest = min(
            range(len(left)), key=lambda at: (left[at].zone != order[-1].zone, hop(order[-1], left[at]).seconds())
        )
        order.append(left.pop(nearest))
    hops = list(map(hop, order, [*order[1:], order[0]]))
    return GroupRecord(
        generation=(before.generation if before else 0) + 1,
        members=members,
        order=[each.rank for each in order],
        latency=max(each.latency for each in hops),
        bandwidth=min(each.bandwidth for each in hops),
        best_bandwidth=max(each.bandwidth for each in hops),
    )
