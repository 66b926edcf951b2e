"""Asks the workers what `doctor` and `logs` show."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from google.protobuf.empty_pb2 import Empty

from tensorherd.coordinator.access import Access
from tensorherd.coordinator.diagnosis import Examined, diagnose
from tensorherd.coordinator.ledger import Ledger
from tensorherd.coordinator.state import Node
from tensorherd.coordinator.workers import Workers
from tensorherd.errors import TensorherdError
from tensorherd.examination import examine, why_closed
from tensorherd.release import VERSION
from tensorherd.tasks import in_thread
from tensorherd.units import Address
from tensorherd.v1.diagnosis_pb2 import Diagnosis, Failures, Ports, ReachRequest

T = TypeVar("T")
MOST_PEERS = 64
"""In a larger cluster each worker tries only so many others, the next by name."""
AT_ONCE, ANSWER_SECONDS = 128, 10
MOST_FAILURES = 100


class Doctor:
    def __init__(self, ledger: Ledger, access: Access, workers: Workers) -> None:
        self._ledger, self._state, self._access, self._workers = ledger, ledger.state, access, workers
        self._turn = asyncio.Lock()

    async def diagnose(self) -> Diagnosis:
        started = time.time()
        async with self._turn:  # A second examination would close the spare ports of the first.
            nodes = self._state.live_nodes(time.monotonic())
            hosts = {node.record.id: Examined(node) for node in nodes}
            await _for_each(list(hosts.values()), self._examine)
            await _for_each(list(hosts.values()), lambda host: self._reach(host, hosts))
        own = await in_thread(lambda: examine(self._state.settings.dir, computes=False))
        found = diagnose(self._state, own, hosts, self._access.user_agents, self._ledger.authority, time.monotonic())
        return Diagnosis(findings=found, version=VERSION, clock=started, seconds=time.time() - started)

    async def failures(self) -> Failures:
        found, now = Failures(), time.monotonic()
        found.silent.extend(
            node.record.name for key, node in self._state.nodes.items() if not self._state.is_live(key, now)
        )

        async def ask(node: Node) -> None:
            try:
                async with self._workers.agent(node) as agent:
                    for failure in (await agent.ListFailures(Empty(), timeout=ANSWER_SECONDS)).failures:
                        found.failures.add(node=node.record.name).MergeFrom(failure)
            except TensorherdError:
                found.silent.append(node.record.name)

        await _for_each(self._state.live_nodes(now), ask)
        latest = sorted(found.failures, key=lambda each: each.time)[-MOST_FAILURES:]
        return Failures(failures=latest, silent=sorted(found.silent))

    async def _examine(self, host: Examined) -> None:
        try:
            async with self._workers.agent(host.node) as agent:
                asked = time.time()
                host.report = await agent.Examine(Empty(), timeout=ANSWER_SECONDS)
                host.asked_between = (asked, time.time())
        except TensorherdError as error:
            host.error = error
            return
        port = host.report.ports.spare
        if port and (cause := await in_thread(why_closed, Address(host.node.heartbeat.host, port))):
            host.closed_to_coordinator.causes[port] = cause

    async def _reach(self, host: Examined, hosts: dict[str, Examined]) -> None:
        keys, own = list(hosts), host.node.record.id
        others = (keys[keys.index(own) + 1 :] + keys[: keys.index(own)])[:MOST_PEERS]
        if host.report:
            try:
                async with self._workers.agent(host.node) as agent:
                    trains = "jobs" in host.node.heartbeat.roles
                    request = ReachRequest(
                        members={key: Ports(ports=hosts[key].ports(of_members=trains)) for key in others}
                    )
                    host.reached = await agent.Reach(request, timeout=ANSWER_SECONDS)
            except TensorherdError as error:
                host.error = error


async def _for_each(items: Sequence[T], work: Callable[[T], Awaitable[None]]) -> None:
    turns = asyncio.Semaphore(AT_ONCE)

    async def in_turn(item: T) -> None:
        async with turns:
            await work(item)

    await asyncio.gather(*map(in_turn, items))
