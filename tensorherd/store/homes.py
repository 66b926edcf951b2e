"""Which workers keep the copies of each chunk. Every host works it out alike, from the members alone."""

import functools
import hashlib
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from tensorherd.v1.store_pb2 import Member

PARTITIONS = 2048


def layout(members: Iterable[Member], full: Collection[str] = ()) -> str:
    """Equal exactly when the homes are."""
    described = sorted((m.id, m.zone, _host(m), m.weight) for m in members if m.weight and m.id not in full)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def _host(member: Member) -> str:
    return member.address.rpartition(":")[0]


class Homes:
    """Rendezvous hashing, weighted: a member that comes or goes moves only its own share."""

    def __init__(self, members: Collection[Member], full: Collection[str] = ()) -> None:
        self.layout = layout(members, full)
        self.members = sorted((each for each in members if each.weight and each.id not in full), key=lambda m: m.id)
        seeds = [hashlib.sha256(member.id.encode()).digest()[:8] for member in self.members]
        self._seeds = np.frombuffer(b"".join(seeds), "<u8")
        self._weights = np.array([member.weight for member in self.members], np.float64)
        self._zones, self._hosts = (
            np.unique(names, return_inverse=True)[1]
            for names in ([each.zone for each in self.members], list(map(_host, self.members)))
        )
        self.ranks = functools.cache(self._ranks)

    def order(self, partition: int, count: int) -> list[Member]:
        """A partition's first homes. Each goes to the zone with the fewest so far, and then to such a host."""
        mixed = self._seeds + np.uint64((partition + 1) * 0x9E3779B97F4A7C15 % 2**64)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
        waits = -np.log(((mixed >> np.uint64(12)) + 0.5) / 2**52) / self._weights
        by_wait, crowding, chosen = np.argsort(waits, kind="stable"), np.zeros(len(waits)), []
        for _ in range(min(count, len(waits))):
            chosen.append(at := by_wait[crowding[by_wait].argmin()])
            crowding += count * (self._zones == self._zones[at]) + (self._hosts == self._hosts[at])
            crowding[at] = np.inf
        return [self.members[at] for at in chosen]

    def _ranks(self, member_id: str, copies: int) -> NDArray[np.int8]:
        """For each partition, the member's place among its homes from 1, or 0."""
        orders = ([each.id for each in self.order(partition, copies)] for partition in range(PARTITIONS))
        return np.array([ids.index(member_id) + 1 if member_id in ids else 0 for ids in orders], np.int8)
