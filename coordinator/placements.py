"""Reads the shards of a replica's placement."""

import itertools
from collections import Counter
from collections.abc import Iterable

from tensorherd.v1.state_pb2 import PlacedShard, Placement

Place = tuple[str, str]
"""A node's id, and a device's name."""


def stages_of(placement: Placement) -> list[list[PlacedShard]]:
    return [list(ranks) for _, ranks in itertools.groupby(placement.shards, lambda shard: shard.first_layer)]


def shards_of(placement: Placement) -> list[PlacedShard]:
    """With those of its successor."""
    return list({shard.id: shard for shard in (*placement.shards, *placement.successor.shards)}.values())


def bytes_by_place(shards: Iterable[PlacedShard]) -> Counter[Place]:
    totals = Counter[Place]()
    for shard in shards:
        totals[shard.node, shard.device] += shard.memory_bytes
    return totals
