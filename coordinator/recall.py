"""Remembers where the workers listen, and tells those that do not come where the coordinator is now."""

import asyncio
import contextlib
import copy
import itertools
import time

from tensorherd.coordinator.access import Access
from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.state import ClusterState, Node
from tensorherd.coordinator.storage import MOST_CHANGES
from tensorherd.coordinator.workers import Workers
from tensorherd.errors import TensorherdError
from tensorherd.tasks import run_together
from tensorherd.units import Address
from tensorherd.v1.node_pb2 import RecallRequest

TICK_SECONDS, LONGEST_REST, AT_ONCE = 1, 60, 128


async def keep_recalling(ledger: Ledger, access: Access, workers: Workers) -> None:
    await run_together(_keep_addresses(ledger), _keep_calling(ledger.state, access, workers))


async def _keep_addresses(ledger: Ledger) -> None:
    while True:
        await asyncio.sleep(TICK_SECONDS)
        with contextlib.suppress(TensorherdError):
            await ledger.change(lambda: _moved(ledger.state), store=False)


def _moved(state: ClusterState) -> Changes:
    def listening(node: Node) -> list[str]:
        return [str(Address(host, node.heartbeat.port)) for host in (node.heartbeat.host, *node.heartbeat.other_hosts)]

    moved = (node for node in state.nodes.values() if node.connected and listening(node) != node.record.addresses)
    changes = {}
    for node in itertools.islice(moved, MOST_CHANGES):
        record = changes[f"node/{node.record.id}"] = copy.copy(node.record)
        record.addresses[:] = listening(node)
    return changes


async def _keep_calling(state: ClusterState, access: Access, workers: Workers) -> None:
    """Ever less often, until the coordinator's own addresses change."""
    turns, told, rest, due = asyncio.Semaphore(AT_ONCE), access.addresses, TICK_SECONDS, 0.0

    async def call(node: Node, address: str) -> None:
        request = RecallRequest(coordinators=map(str, access.addresses))
        with contextlib.suppress(TensorherdError):
            async with turns, workers.agent(node, address) as agent:
                await agent.Recall(request, timeout=state.settings.connect_timeout)

    while True:
        await asyncio.sleep(TICK_SECONDS)
        if access.addresses != told:
            told, rest, due = access.addresses, TICK_SECONDS, 0
        if (now := time.monotonic()) >= due:
            absent = [node for key, node in state.nodes.items() if not state.is_live(key, now)]
            await asyncio.gather(*(call(node, address) for node in absent for address in node.record.addresses))
            rest, due = min(2 * rest, LONGEST_REST), now + rest
