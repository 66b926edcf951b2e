"""The loop that drops the versions beyond each name's bound, and tells the workers what the store holds."""

import asyncio
import logging
import time

from tensorherd.coordinator.access import Access
from tensorherd.coordinator.catalog import Census, surplus
from tensorherd.coordinator.ledger import Ledger
from tensorherd.coordinator.membership import Membership
from tensorherd.errors import Unavailable
from tensorherd.tasks import wait_for_event

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5
SECONDS_A_MEMBER = 0.002
"""The directory goes to every member and names every member, so a large cluster gets it less often."""


async def keep_directory(ledger: Ledger, access: Access, membership: Membership) -> None:
    seen = None
    while True:
        changed, census, operators = ledger.next_change, Census(ledger.state, time.monotonic()), access.operators()
        if (now := (ledger.store_changes, census.members, operators)) != seen:
            seen = now
            membership.publish(census.directory(operators))
            try:
                await ledger.change(lambda: {f"version/{each.id}": None for each in surplus(ledger.state)})
            except Unavailable as error:
                log.warning("cannot drop old versions: %s", error)
        await asyncio.sleep(SECONDS_A_MEMBER * len(census.members))
        await wait_for_event(changed, TICK_SECONDS)
