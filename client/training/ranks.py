"""The processes of one run, and how they agree."""

import functools
import hashlib
import json
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorherd.errors import TensorherdError, named
from tensorherd.wire.status import to_message

if TYPE_CHECKING:
    from tensorherd.client.blocking import Client


def name_of_run(purpose: str) -> str:
    """The same in all the processes that were started together, and in no others."""
    run = [os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")]
    return f"{purpose[:40]}-{hashlib.sha256(f'{purpose}{run}'.encode()).hexdigest()[:16]}"


def world() -> tuple[int, int]:
    """This process's rank, and the count of them."""
    if (torch := sys.modules.get("torch")) and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Ranks:
    """For one thread at a time. They meet when they first have something to share."""

    def __init__(self, client: "Client", purpose: str, place: tuple[int, int], timeout: float) -> None:
        self.rank, self._size = rank, size = place
        self._group = functools.cache(
            functools.partial(client.group, name_of_run(purpose), size, rank, timeout=timeout)
        )

    def share(self, own: object) -> Any:
        """What each has given, which JSON must hold."""
        return [own] if self._size == 1 else list(map(json.loads, self._group().share(json.dumps(own).encode())))

    def together(self, work: Callable[[], Any]) -> Any:
        """What each rank's `work` gives. If that fails on any, it raises on all."""
        try:
            own = {"made": work()}
        except TensorherdError as error:
            own = {"failed": [to_message(error).kind, str(error)]}
        except Exception as error:
            self.share({"failed": ["", repr(error)]})
            raise
        found = self.share(own)
        for rank, each in enumerate(found):
            if "failed" in each:
                raise named(each["failed"][0], f"rank {rank}: " * (len(found) > 1) + each["failed"][1])
        return [each["made"] for each in found]
