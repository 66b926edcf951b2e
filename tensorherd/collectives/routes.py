"""The algorithms of all-reduce. Each is a pair of trees for every piece of the tensor: one to sum, and one to spread.

A tree maps each rank but its root to its parent. The roots take turns, so that all links carry the same load.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Tree = dict[int, int]


@dataclass(frozen=True)
class Shape:
    order: tuple[int, ...]
    """The ranks, with near ones side by side."""
    clusters: tuple[tuple[int, ...], ...] = ()
    branching: int = 2


def _turned(ranks: Sequence[int], by: int) -> list[int]:
    return [*ranks[by % len(ranks) :], *ranks[: by % len(ranks)]]


def chains(ranks: Sequence[int]) -> tuple[Tree, Tree]:
    """From the first round to the first again, and on round from there. Both use the links one way."""
    return dict(itertools.pairwise([*ranks[1:], ranks[0]])), {
        child: parent for parent, child in itertools.pairwise(ranks)
    }


def ring(shape: Shape, piece: int) -> tuple[Tree, Tree]:
    return chains(_turned(shape.order, piece))


def tree(shape: Shape, piece: int) -> tuple[Tree, Tree]:
    ranks = _turned(shape.order, piece)
    parents = {rank: ranks[(at - 1) // shape.branching] for at, rank in enumerate(ranks) if at}
    return parents, parents


def butterfly(shape: Shape, piece: int) -> tuple[Tree, Tree]:
    """Recursive halving, then doubling. Ranks beyond a power of two go through a partner."""
    order, size = shape.order, 1 << len(shape.order).bit_length() - 1
    root = piece % size
    parents = {order[at]: order[at ^ 1 << (at ^ root).bit_length() - 1] for at in range(size) if at != root}
    parents |= {order[at]: order[at - size] for at in range(size, len(order))}
    return parents, parents


def hierarchy(shape: Shape, piece: int) -> tuple[Tree, Tree]:
    """A ring within each cluster, and one through their leaders."""
    up, down, count = Tree(), Tree(), len(shape.clusters)
    clusters = [_turned(each, piece // count) for each in shape.clusters]
    for ranks in (*clusters, _turned([each[0] for each in clusters], piece)):
        inward, outward = chains(ranks)
        up, down = up | inward, down | outward
    return up, down


ALGORITHMS: dict[str, Callable[[Shape, int], tuple[Tree, Tree]]] = {
    each.__name__: each for each in (ring, tree, butterfly, hierarchy)
}


def choose(shape: Shape, size: int, latency: float, slowest: float, fastest: float) -> str:
    """For `size` bytes, on links whose bandwidths lie between the last two."""
    ranks, clusters = len(shape.order), len(shape.clusters)
    moved = 2 * size * (ranks - 1) / ranks
    folded = ranks & (ranks - 1) > 0
    seconds = {
        "ring": 2 * (ranks - 1) * latency + moved / slowest,
        "butterfly": 2 * (ranks.bit_length() - 1 + folded) * latency
        + (moved + size * folded) / slowest * (1 + (clusters > 1)),
    }
    if 1 < clusters < ranks:  # The links between clusters are shared, and seldom measured as slow as they then are.
        largest, across = max(map(len, shape.clusters)), 2 * size * (clusters - 1) / clusters
        seconds["hierarchy"] = 2 * (largest + clusters - 2) * latency + max(across / slowest, moved / fastest)
    return (
        min(reversed(seconds), key=seconds.__getitem__)
        if "hierarchy" in seconds
        else min(seconds, key=seconds.__getitem__)
    )
