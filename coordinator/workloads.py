"""What the coordinator knows of a job, and of a parameter server."""

import math
from dataclasses import dataclass

from tensorherd.states import ENDED_JOBS
from tensorherd.training import JobSpec, ServerSpec
from tensorherd.v1.job_pb2 import JobRecord
from tensorherd.v1.parameters_pb2 import ServerRecord


@dataclass(eq=False)
class Job:
    record: JobRecord
    spec: JobSpec
    wait: str = ""
    """Why it has not been placed."""
    failing_since: float = math.inf

    @property
    def is_active(self) -> bool:
        return self.record.state not in ENDED_JOBS


@dataclass(eq=False)
class Server:
    """A parameter server."""

    record: ServerRecord
    spec: ServerSpec
    changed_at: float


def shard_bytes(server: Server) -> int:
    """Its part of a snapshot with the optimizer's states, two frozen copies of that, and the pushes of a round."""
    whole = server.record.latest.size * (1 if server.record.latest.version else 3)
    return (3 * whole + (server.spec.workers or 1) * whole // 3) // server.spec.shards
