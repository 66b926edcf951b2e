"""State in etcd, through its JSON gateway, for several coordinators.

The one that creates the key `leader`, under its lease, leads. That key's value counts the leader's writes, and each
write is a transaction that compares and advances it. So a deposed leader can write nothing, and a write that is sent
twice, or arrives late, takes effect at most once and in its turn.
"""

import asyncio
import base64
import contextlib
import logging
import math
import secrets
import ssl
import time
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp

from tensorherd.coordinator.sealing import Seal
from tensorherd.coordinator.storage import Deposed
from tensorherd.errors import ConfigError, Unavailable
from tensorherd.settings import CoordinatorSettings
from tensorherd.units import Address

log = logging.getLogger(__name__)

POLL_SECONDS, REGISTER_SECONDS = 0.2, 60
MOST_COORDINATORS = 5
"""Those that were seen last are made known, so the addresses of retired ones give way."""
Json = dict[str, Any]


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _has_taken_effect(reply: Json, after: str) -> bool:
    """A transaction that fails may be the second sending of one that has succeeded."""
    if reply.get("succeeded"):
        return True
    return any(leader["value"] == after for leader in reply["responses"][0]["response_range"].get("kvs", ()))


class _Refused(Unavailable):
    """etcd has answered, and has certainly done nothing."""


class EtcdStorage:
    def __init__(self, settings: CoordinatorSettings) -> None:
        self._settings, self._endpoints = settings, [url.rstrip("/") for url in settings.etcd]
        try:
            tls = ssl.create_default_context(cafile=settings.etcd_ca)
            if settings.etcd_certificate:
                tls.load_cert_chain(settings.etcd_certificate, settings.etcd_key, password="")
        except OSError as error:
            raise ConfigError(f"cannot read the certificates for etcd: {error.strerror or error}") from None
        self._http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls))
        self._ttl, self._lease, self._mark, self._writes = math.ceil(settings.leader_ttl), "", "", 0
        self._seal: Seal
        """Set by the first campaign."""
        self._sure_until = 0.0
        """The lease was renewed by a request sent this long before, so it cannot have ended sooner."""

    async def campaign(self, addresses: Sequence[Address]) -> None:
        await self._resign()
        register_at, problem = 0.0, ""
        while True:
            try:
                if not hasattr(self, "_seal"):
                    self._seal = await self._unseal()
                if addresses and time.monotonic() >= register_at:
                    entry = f"{time.time():.0f} {','.join(map(str, addresses))}".encode()
                    await self._call("kv/put", self._put(f"coordinator/{addresses[0]}", entry))
                    register_at = time.monotonic() + REGISTER_SECONDS
                if not await self._range("leader", prefix=False) and await self._take_lead():
                    return
            except Unavailable as error:
                if not addresses:  # A command is waiting, not a daemon.
                    raise
                if str(error) != problem:
                    log.warning("%s; trying again", problem := str(error))
            await asyncio.sleep(POLL_SECONDS)

    async def hold(self) -> None:
        while (sent := time.monotonic()) < self._sure_until:
            with contextlib.suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(self._sure_until - sent):
                    reply = await self._call("lease/keepalive", {"ID": self._lease})
                # A lease that has ended is answered with no TTL, and no error.
                if self._lease:
                    self._sure_until = sent + int(reply["result"].get("TTL", 0))
                await asyncio.sleep(min(self._ttl / 4 - POLL_SECONDS, self._sure_until - time.monotonic()))
            await asyncio.sleep(POLL_SECONDS)
        raise Deposed("this coordinator's lease in etcd has ended")

    async def coordinators(self) -> list[Address]:
        listed = [self._seal.open(key, value).decode() for key, value in (await self._range("coordinator/")).items()]
        latest = sorted(entry.partition(" ")[2] for entry in sorted(listed)[-MOST_COORDINATORS:])
        return [Address.parse(each) for addresses in latest for each in addresses.split(",")]

    async def read(self) -> dict[str, bytes]:
        found = await self._range("state/")
        return {key.removeprefix("state/"): self._seal.open(key, value) for key, value in found.items()}

    async def write(self, changes: Mapping[str, bytes | None]) -> None:
        before, after = (_text(f"{self._mark} {count}".encode()) for count in (self._writes, self._writes + 1))
        leader, steps = self._key("leader"), list[Json]()
        for key, value in changes.items():
            deletion = {"request_delete_range": {"key": self._key(f"state/{key}")}}
            steps.append(deletion if value is None else {"request_put": self._put(f"state/{key}", value)})
        transaction = {
            "compare": [{"key": leader, "target": "VALUE", "result": "EQUAL", "value": before}],
            "success": [{"request_put": {"key": leader, "value": after, "ignore_lease": True}}, *steps],
            "failure": [{"request_range": {"key": leader}}],
        }
        reply, doubtful = None, False
        while reply is None and self._lease:
            try:
                reply = await self._call("kv/txn", transaction)
            except Unavailable as error:
                if isinstance(error, _Refused) and not doubtful and "key not found" not in str(error):
                    raise Unavailable(f"the coordinator cannot save its state: {error}") from None
                doubtful = True
                if time.monotonic() > self._sure_until:
                    break
                await asyncio.sleep(POLL_SECONDS)
        if reply and _has_taken_effect(reply, after):
            self._writes += 1
            return
        self._lease, self._sure_until = "", 0
        raise Deposed("this coordinator no longer leads")

    async def close(self) -> None:
        await self._resign()
        await self._http.close()

    async def _unseal(self) -> Seal:
        """The first coordinator leaves a sealed probe, by which any other finds out at once if its key is wrong."""
        path = self._settings.cluster_key or self._settings.dir / "cluster.key"
        if not path.exists() and not await self._range("probe", prefix=False):
            Seal.create(path)
        seal = Seal(path)
        await self._create("probe", {"key": self._key("probe"), "value": _text(seal.close("probe", b""))})
        seal.open("probe", (await self._range("probe", prefix=False))["probe"])
        return seal

    async def _take_lead(self) -> bool:
        sent, self._mark, self._writes = time.monotonic(), secrets.token_hex(8), 0
        lease = await self._call("lease/grant", {"TTL": self._ttl})
        self._lease, self._sure_until = lease["ID"], sent + int(lease["TTL"])
        value = _text(f"{self._mark} 0".encode())
        return await self._create("leader", {"key": self._key("leader"), "value": value, "lease": self._lease})

    async def _create(self, key: str, put: Json) -> bool:
        absent = {"key": self._key(key), "target": "CREATE", "result": "EQUAL", "create_revision": 0}
        return bool(
            (await self._call("kv/txn", {"compare": [absent], "success": [{"request_put": put}]})).get("succeeded")
        )

    async def _resign(self) -> None:
        lease, self._lease, self._sure_until = self._lease, "", 0
        if lease:
            with contextlib.suppress(Unavailable):
                await self._call("lease/revoke", {"ID": lease})

    def _key(self, key: str) -> str:
        return _text(f"{self._settings.etcd_prefix}{key}".encode())

    def _put(self, key: str, value: bytes) -> Json:
        return {"key": self._key(key), "value": _text(self._seal.close(key, value))}

    async def _range(self, key: str, *, prefix: bool = True) -> dict[str, bytes]:
        end = {"range_end": self._key(key[:-1] + chr(ord(key[-1]) + 1))} if prefix else {}
        found = (await self._call("kv/range", {"key": self._key(key), **end})).get("kvs", ())
        pairs = ((base64.b64decode(each["key"]).decode(), base64.b64decode(each.get("value", ""))) for each in found)
        return {name.removeprefix(self._settings.etcd_prefix): value for name, value in pairs}

    async def _call(self, method: str, body: Json) -> Json:
        """Each endpoint is tried in turn, starting with the one that last answered."""
        problems: list[str] = []
        seconds = self._ttl / 4 if method == "lease/keepalive" else self._ttl / 2
        timeout = aiohttp.ClientTimeout(sock_connect=self._ttl / 4, sock_read=seconds)
        for url in list(self._endpoints):
            try:
                async with self._http.post(
                    f"{url}/v3/{method}", json=body, timeout=timeout, allow_redirects=False
                ) as reply:
                    answer: Json = await reply.json(content_type=None)
                if reply.status == 200 and "error" not in answer:
                    self._endpoints.sort(key=lambda each: each != url)
                    return answer
                problem = f"{url}: {answer.get('message') or answer.get('error')}"
                if reply.status in (400, 401, 403, 429) and not problems:
                    raise _Refused(f"etcd refuses the call ({problem})")
            except (aiohttp.ClientError, TimeoutError, ValueError, AttributeError) as error:
                problem = f"{url}: {str(error) or type(error).__name__}"
            problems.append(problem)
        raise Unavailable(f"etcd does not answer ({'; '.join(problems)})")
