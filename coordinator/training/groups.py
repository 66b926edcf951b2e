"""The `Groups` service. Who is in a group, and its keys, are stored; who waits for one says so again."""

import asyncio
import contextlib
import copy
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncIterator

from google.protobuf.empty_pb2 import Empty

from tensorherd.coordinator.access import Access
from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.training.keys import operate, space_of
from tensorherd.coordinator.training.rosters import check_newcomer, formed
from tensorherd.errors import Unavailable
from tensorherd.specs import NameSpec
from tensorherd.tasks import wait_for_event
from tensorherd.v1.group_pb2 import Attendance, KeyReply, KeyRequest, Roster
from tensorherd.wire.certificates import holder_name, key_id, proven_key
from tensorherd.wire.server import Call, Context

TICK_SECONDS, LAST_CALL_SECONDS, FORGET_SECONDS, LONGEST_WAIT = 0.2, 3, 600, 30
AT_ONCE = 100


class GroupService:
    def __init__(self, ledger: Ledger, access: Access) -> None:
        self._ledger, self._state, self._access = ledger, ledger.state, access
        self._waiting = defaultdict[str, dict[str, tuple[Attendance, float]]](dict)
        self._calls: dict[str, object] = {}
        """Of the members that attend."""
        self._gone_at: dict[str, float] = {}
        self._awake_at = time.monotonic() + self._state.settings.grace_period

    async def Attend(self, asked: Attendance, context: Context) -> AsyncIterator[Roster]:
        name, key, call = self._name(asked.group, context), proven_key(asked.signing_request), object()
        member = asked.member.id = key_id(key)
        certificate = self._ledger.authority.issue(
            holder_name("member", member), key, self._state.settings.certificate_ttl
        )
        if not asked.generation and not self._has(name, member):
            check_newcomer(asked, [each for other, (each, _) in self._waiting[name].items() if other != member])
            self._waiting[name][member] = (asked, time.monotonic())
        self._calls[member], sent = call, None
        self._ledger.announce()
        try:
            while True:
                changed, has = self._ledger.next_change, self._has(name, member)
                if not has and member not in self._waiting[name]:
                    raise Unavailable(f"the group {asked.group} has formed again, without this member")
                waiting = [each.member for each, _ in self._waiting[name].values()]
                if (
                    roster := Roster(
                        group=self._state.groups[name] if has else None, waiting=waiting, certificate=certificate
                    )
                ) != sent:
                    yield (sent := roster)
                await changed.wait()
        finally:
            if self._calls.get(member) is call:
                del self._calls[member]
                self._waiting[name].pop(member, None)
                self._ledger.announce()

    async def Leave(self, asked: Attendance, context: Context) -> Empty:
        name = self._name(asked.group, context)

        def decide() -> Changes:
            if not self._has(name, asked.member.id):
                return {}
            record = copy.copy(self._state.groups[name])
            next(each for each in record.members if each.id == asked.member.id).left = True
            return {f"group/{name}": record}

        await self._ledger.change(decide)
        return Empty()

    async def Use(self, asked: KeyRequest, context: Context) -> KeyReply:
        name, reply = self._name(asked.group, context), KeyReply()
        deadline = time.monotonic() + min(asked.seconds, LONGEST_WAIT)

        def decide() -> Changes:
            self._access.caller(Call.of(context))
            if (record := self._state.groups.get(name)) is None or record.generation != asked.generation:
                raise Unavailable(f"that generation of the group {asked.group} has ended")
            changes = operate(self._state.values, space_of(name, asked.generation), asked, reply)
            if record.broken and asked.operation == KeyRequest.GET and asked.seconds and not reply.HasField("value"):
                raise Unavailable(record.broken)
            return changes

        while True:
            changed = self._ledger.next_change
            await self._ledger.change(decide, store=False)
            if asked.operation != KeyRequest.GET or reply.HasField("value") or time.monotonic() >= deadline:
                return reply
            await wait_for_event(changed, deadline - time.monotonic())

    async def run(self) -> None:
        while True:
            changed, before = self._ledger.next_change, time.monotonic()
            with contextlib.suppress(Unavailable):
                await self._ledger.change(self._decide, store=False)
            await asyncio.sleep(TICK_SECONDS / 20)
            await wait_for_event(changed, TICK_SECONDS)
            if (now := time.monotonic()) - before > self._state.settings.offline_timeout:
                self._gone_at.clear()  # The silence was this coordinator's own.
                self._awake_at = max(self._awake_at, now)

    def _decide(self) -> Changes:
        now, groups = time.monotonic(), self._state.groups
        absent = (each.id for record in groups.values() for each in record.members if each.id not in self._calls)
        self._gone_at = {member: self._gone_at.get(member, max(now, self._awake_at)) for member in absent}
        for name, waiting in list(self._waiting.items()):
            for member in [member for member in waiting if self._has(name, member)]:
                del waiting[member]
            if not waiting:
                del self._waiting[name]
                continue
            asked, since = zip(*waiting.values(), strict=True)
            if len(asked) >= (asked[0].least if now - max(since) > LAST_CALL_SECONDS else asked[0].size):
                return {f"group/{name}": formed(self._state, asked[: asked[0].size], groups.get(name))}
        for name, record in groups.items():
            silences = [now - self._gone_at.get(each.id, now) for each in record.members]
            dead = [
                each
                for each, silence in zip(record.members, silences, strict=True)
                if not each.left and silence > self._state.settings.offline_timeout
            ]
            if dead and not record.broken:
                (record := copy.copy(record)).broken = f"rank {dead[0].rank}, on {dead[0].host}, has died"
                return {f"group/{name}": record}
            if min(silences) > FORGET_SECONDS:
                return {f"group/{name}": None}
        current = {space_of(name, record.generation) for name, record in groups.items()}
        stale = (
            f"value/{space}/{key}" for space, keys in self._state.values.items() if space not in current for key in keys
        )
        return dict.fromkeys(itertools.islice(stale, AT_ONCE))

    def _has(self, name: str, member: str) -> bool:
        return name in self._state.groups and any(each.id == member for each in self._state.groups[name].members)

    def _name(self, group: str, context: Context) -> str:
        name, job = NameSpec.parse({"name": group}).name, self._access.job_of(self._access.digest(Call.of(context)))
        return f"{job.record.id}.{job.record.generation}:{name}" if job else name
