"""Fills an empty storage from a backup."""

import asyncio
import contextlib
import time
from pathlib import Path

from tensorherd.backups import read_backup
from tensorherd.coordinator.daemon import open_storage
from tensorherd.coordinator.ledger import read_cluster
from tensorherd.coordinator.storage import MOST_CHANGES
from tensorherd.daemon import own_directory
from tensorherd.errors import AlreadyExists
from tensorherd.settings import CoordinatorSettings
from tensorherd.tasks import run_together
from tensorherd.v1.state_pb2 import NodeRecord

BATCH_BYTES = 2**19
"""etcd takes 1.5 MiB in a request."""


def restore(backup: Path, settings: CoordinatorSettings, *, take_over: bool = False) -> None:
    """Unless it is to take over, it forgets where the workers are. A drill must not draw them from the real one."""
    records = read_backup(backup)
    for key in (key for key in records if key.startswith("node/") and not take_over):
        (node := NodeRecord.FromString(records[key])).ClearField("addresses")
        records[key] = node.SerializeToString()
    cluster = read_cluster(records.pop("cluster"))
    # Terms otherwise grow by one, so the time in milliseconds is above any that a worker has seen since the backup.
    cluster.term, cluster.hold = max(cluster.term, time.time_ns() // 10**6), True
    with own_directory(settings.dir):
        asyncio.run(_write(records, cluster.SerializeToString(), settings))


async def _write(records: dict[str, bytes], cluster: bytes, settings: CoordinatorSettings) -> None:
    where = "this etcd" if settings.etcd else settings.dir
    occupied = AlreadyExists(f"{where} already holds a cluster; restore into an empty one")

    async def fill() -> None:
        if "cluster" in (found := await storage.read()):
            raise occupied
        batch: dict[str, bytes | None] = {}
        for key, value in (dict.fromkeys(found) | records).items():
            batch[key] = value
            if len(batch) >= MOST_CHANGES or sum(len(each or b"") for each in batch.values()) > BATCH_BYTES:
                await storage.write(batch)
                batch = {}
        await storage.write(batch | {"cluster": cluster})  # Last, so that no coordinator starts from half a state.

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((storage := open_storage(settings)).close)
        try:
            await asyncio.wait_for(storage.campaign([]), 2 * settings.leader_ttl + settings.connect_timeout)
        except TimeoutError:
            raise occupied from None
        await run_together(fill(), storage.hold())
