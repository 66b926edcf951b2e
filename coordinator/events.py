"""What has happened to the cluster, and why. The latest events are stored, a moment after they happen."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Hashable, Iterator

from tensorherd.coordinator.ledger import Ledger
from tensorherd.coordinator.storage import MOST_CHANGES
from tensorherd.errors import Unavailable
from tensorherd.states import NodeState
from tensorherd.v1.cluster_pb2 import Event

log = logging.getLogger(__name__)

KEPT = 1000
SAVE_SECONDS = 0.2
_NODE_NEWS = {
    NodeState.AVAILABLE: "is available",
    NodeState.DRAINING: "is draining",
    NodeState.OFFLINE: "is offline: its stream to the coordinator broke",
    NodeState.FAILED: "has failed: it was silent for too long",
}


class Events:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._state = ledger, ledger.state
        self._events = deque(sorted(ledger.stored_events, key=lambda event: event.number), maxlen=KEPT)
        self._saved = self._last
        self._added = asyncio.Event()
        self._seen: dict[Hashable, str] = {}

    @property
    def _last(self) -> int:
        return self._events[-1].number if self._events else 0

    def add(self, subject: str, message: str) -> None:
        log.info("%s: %s", subject, message)
        # Numbers follow the clock, so that a follower misses nothing when a coordinator dies with some unsaved.
        number = max(self._last + 1, time.time_ns() // 1000)
        self._events.append(Event(number=number, time=time.time(), subject=subject, message=message[:2000]))
        self._added.set()
        self._added = asyncio.Event()

    def notice(self, now: float) -> None:
        """Add what has changed among the observations."""
        seen = {}
        for key, subject, message, usual in self._conditions(now):
            if message != self._seen.get(key, usual):
                self.add(subject, message)
            seen[key] = message
        self._seen = seen

    async def since(self, after: int, *, follow: bool) -> AsyncIterator[Event]:
        while True:
            added = self._added
            for event in [each for each in self._events if each.number > after]:
                yield event
                after = event.number
            if not follow:
                return
            await added.wait()

    async def keep_saving(self) -> None:
        stored = deque(event.number for event in self._events)
        while True:
            if self._saved == self._last:
                await self._added.wait()
            await asyncio.sleep(SAVE_SECONDS)
            fresh = [event for event in self._events if event.number > self._saved][: MOST_CHANGES // 2]
            old = list(stored)[: max(len(stored) + len(fresh) - KEPT, 0)][: MOST_CHANGES // 2]
            changes = {_key(number): None for number in old} | {_key(event.number): event for event in fresh}
            try:
                await self._ledger.note(changes)
            except Unavailable as error:
                log.debug("events are not saved: %s", error)
                continue
            stored = deque([*list(stored)[len(old) :], *(event.number for event in fresh)])
            self._saved = fresh[-1].number

    def _conditions(self, now: float) -> Iterator[tuple[Hashable, str, str, str]]:
        """Each with its subject, what it says now, and what goes without saying."""
        state = self._state
        for key, node in state.nodes.items():
            shown = _NODE_NEWS.get(state.node_state(key, now), _NODE_NEWS[NodeState.AVAILABLE])
            yield key, node.record.name, shown, _NODE_NEWS[NodeState.OFFLINE]
        for deployment, placement in state.placements():
            name, route, replica = deployment.spec.name, state.route(placement), f"replica {placement.id}"
            breaker = f"the breaker of {replica} is {route.breaker.state(deployment.spec, now)}"
            yield (placement.id, "breaker"), name, breaker, f"the breaker of {replica} is closed"
            well, ill = f"{replica} passes its health checks again", f"{replica} fails its health checks"
            yield (placement.id, "health"), name, well if route.health.healthy else ill, well
            for shard in placement.shards:
                if (report := state.report(shard)).crashes:
                    crash, cause = (shard.id, report.crashes), "" if report.unreachable else report.error.message
                    news = f"{state.stage_text([shard])} stopped: {cause}" if cause else ""
                    yield crash, name, self._seen.get(crash) or news, ""


def _key(number: int) -> str:
    return f"event/{number}"
