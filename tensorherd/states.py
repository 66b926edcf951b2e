"""The states that `status` shows."""

from enum import StrEnum, auto


class NodeState(StrEnum):
    AVAILABLE = auto()
    BUSY = auto()
    DRAINING = auto()
    OFFLINE = auto()
    FAILED = auto()


class ShardState(StrEnum):
    PENDING = auto()
    LOADING = auto()
    READY = auto()
    MIGRATING = auto()
    FAILED = auto()


class DeploymentState(StrEnum):
    PLANNING = auto()
    DEPLOYING = auto()
    READY = auto()
    DEGRADED = auto()
    UPDATING = auto()
    FAILED = auto()


class JobState(StrEnum):
    QUEUED = auto()
    RUNNING = auto()
    RESTARTING = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    CANCELLED = auto()


ENDED_JOBS = (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)
