"""Where to cut the layers between given stages, each with a table of what every run of layers costs it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorherd.coordinator.planning.costs import Table
from tensorherd.coordinator.planning.prediction import Pipeline

TIE = 0.01
"""A cut this close to the fastest is as good, and the one that keeps its stages most evenly busy wins."""
ASKED_TIE = 0.25
"""Whoever asks for stages wants each to work, so the even cut wins from this far behind."""
HALVINGS = 7


class Cutting(NamedTuple):
    token_seconds: float
    bounds: Sequence[int]
    slowest: float


@functools.cache
def no_layers(size: int) -> Table:
    """Infinite for the entries that are no run of layers. Every table for `cheapest_cut` has it added."""
    return np.where(np.tri(size, dtype=bool), np.inf, 0)


def cheapest_cut(tables: Sequence[Table], combine: Callable[[Table, Table], Table]) -> tuple[float, list[int]]:
    """The least combined cost of giving each table a run of layers, and the boundaries that achieve it."""
    reached = [np.where(np.arange(len(tables[0])) == 0, 0.0, np.inf)]
    for table in tables:
        rows = np.flatnonzero(reached[-1] < np.inf)
        if not len(rows):
            return np.inf, []
        own = slice(rows[0], rows[-1] + 1)
        reached.append(combine(reached[-1][own, None], table[own]).min(axis=0))
    bounds = [len(tables[0]) - 1]
    for before, table in zip(reached[-2::-1], tables[::-1], strict=True):
        bounds.append(int(combine(before, table[:, bounds[-1]]).argmin()))
    return float(reached[-1][-1]), bounds[::-1]


def timed(tables: Sequence[Table], pipeline: Pipeline, bounds: Sequence[int]) -> Cutting:
    seconds = [float(table[span]) for table, span in zip(tables, itertools.pairwise(bounds), strict=True)]
    return Cutting(pipeline.token_seconds(max(seconds), sum(seconds)), bounds, max(seconds))


def fastest_cut(tables: Sequence[Table], pipeline: Pipeline) -> Cutting | None:
    """The least total makes one stream fastest, and the least slowest stage many. Slow links call for some of each."""
    cost, bounds = cheapest_cut(tables, np.add if pipeline.steps == 1 else np.maximum)
    if np.isinf(cost):
        return None
    best, low = timed(tables, pipeline, bounds), cost
    for _ in range(HALVINGS if pipeline.steps > 1 else 0):
        high = best.token_seconds * pipeline.batch
        if high <= low * (1 + TIE / 4):
            break
        found = _capped(tables, pipeline, cap := (low + high) / 2)
        best, low = min(best, found), cap if found.token_seconds * pipeline.batch > cap else low
    return best


def evened(tables: Sequence[Table], pipeline: Pipeline, fastest: Cutting, *, asked: bool) -> Cutting:
    limit, best = fastest.token_seconds * (1 + TIE), fastest
    low = cap = cheapest_cut(tables, np.maximum)[0]
    bent = [table + table**2 * (1e-4 / fastest.slowest) for table in tables]  # Among equal totals, the most even.
    if asked and pipeline.steps == 1:
        even = _capped(tables, pipeline, cap, bent)
        if even.token_seconds <= fastest.token_seconds * (1 + ASKED_TIE):
            return even
    for _ in range(HALVINGS):
        if (found := _capped(tables, pipeline, cap, bent)).token_seconds <= limit:
            best = found
        else:
            low = cap
        if best.slowest <= low * (1 + TIE):
            break
        cap = (low + best.slowest) / 2
    return best


def _capped(tables: Sequence[Table], pipeline: Pipeline, cap: float, costs: Sequence[Table] = ()) -> Cutting:
    """The least total with no stage slower than `cap`."""
    allowed = [np.where(table <= cap, cost, np.inf) for table, cost in zip(tables, costs or tables, strict=True)]
    return timed(tables, pipeline, cheapest_cut(allowed, np.add)[1])
