"""Moves one chunk, in either direction, by the first of several ways that works."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensorherd.errors import BadData, NeedsUpload, TensorherdError, Unavailable
from tensorherd.store.chunks import Chunk
from tensorherd.store.host import Host
from tensorherd.wire.codecs import Bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fetched:
    chunk: Chunk
    """As it is stored, if it was to be kept."""
    raw: Bytes | None = None
    """Set, and verified, if it came from elsewhere."""


Attempt = Callable[[], Fetched | None]


class CutOff(Exception):
    """The cause of an error that only says that a host cannot read an origin, which is no failed transfer."""


def first_success(host: Host, what: str, attempts: Callable[[], Iterator[Attempt]], patience: float) -> Fetched:
    """Go through the attempts, and again for `patience` seconds while some failure may pass."""
    deadline = None
    while True:
        errors: list[TensorherdError] = []
        for attempt in attempts():
            try:
                if fetched := attempt():
                    return fetched
            except TensorherdError as error:
                log.debug("%s: %s", what, error)
                host.tally.add(failed_transfers=not isinstance(error.__cause__, CutOff))
                errors.append(error)
        deadline = deadline or time.monotonic() + patience
        if time.monotonic() >= deadline or (errors and not any(error.retryable for error in errors)):
            lost = Unavailable("no connected worker has it")
            cause = min(errors, key=lambda e: (type(e) is not BadData, type(e) is not NeedsUpload), default=lost)
            raise type(cause)(str(cause) if str(cause).startswith(f"cannot {what}") else f"cannot {what}: {cause}")
        time.sleep(0.25)
