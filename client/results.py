"""What the clients return."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from tensorherd.errors import look_up
from tensorherd.v1.catalog_pb2 import VersionStatus
from tensorherd.v1.cluster_pb2 import ClusterStatus, DeploymentStatus
from tensorherd.v1.inference_pb2 import Piece
from tensorherd.v1.plan_pb2 import PlanReply
from tensorherd.v1.store_pb2 import StoreStats
from tensorherd.wire.messages import joined, plain

if TYPE_CHECKING:
    from tensorherd.weights.source import TensorInfo


@dataclass(frozen=True)
class Output:
    """An answer, or one piece of it. It holds the new tokens only."""

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: str | None
    """`stop` or `length`; None on every piece but the last."""
    prompt_tokens: int | None
    version: str
    """The weights that answered, as `NAME@VERSION`."""
    cached_tokens: int = field(default=0, compare=False)
    """Of the prompt, that were found in the cache."""

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> "Output":
        whole = joined(pieces)
        ending = (whole.finish_reason or None, whole.prompt_tokens or None, whole.version, whole.cached_tokens)
        return cls(whole.text, list(whole.token_ids), list(whole.logprobs) or None, *ending)


class Status:
    """The cluster at one moment. The fields of its nodes and deployments are in protos/tensorherd/v1/cluster.proto."""

    def __init__(self, message: ClusterStatus) -> None:
        self._message = message
        self.nodes, self.deployments = list(message.nodes), list(message.deployments)
        self.http_url, self.jobs = message.http_url, list(message.jobs)
        self.leader, self.collection_held = message.leader, message.collection_held

    def deployment(self, name: str) -> DeploymentStatus:
        return look_up("deployment", str(name), {each.name: each for each in self.deployments})

    def to_dict(self) -> dict[str, Any]:
        made = plain(self._message)
        for job, known in zip(made["jobs"], self.jobs, strict=True):
            job["failed_rank"] = known.failed_rank if known.HasField("failed_rank") else None
        return made

    def __repr__(self) -> str:
        return f"Status({self.to_dict()})"


class Plan:
    """The fields of its replicas, and of the devices that are left out, are in protos/tensorherd/v1/plan.proto."""

    def __init__(self, message: PlanReply) -> None:
        self._message, self.name, self.goal, self.max_context = message, message.name, message.goal, message.max_context
        self.replicas, self.left_out, self.notes = list(message.replicas), list(message.left_out), list(message.notes)

    def to_dict(self) -> dict[str, Any]:
        return plain(self._message)

    def __repr__(self) -> str:
        return f"Plan({self.to_dict()})"


@dataclass(frozen=True)
class StoredVersion:
    name: str
    """`herd:NAME`, `org/name` or `share:NAME`."""
    version: str
    size: int
    tensors: int
    created_at: float
    copies: int
    """0 for what is only cached."""
    copies_held: int
    """Every chunk is known to be on at least so many connected workers."""
    deployments: list[str]
    problem: str
    keep: int
    """The bound on the versions of its name. 0 is none."""
    note: str = ""
    """Of a checkpoint: its step and metadata, in JSON."""

    @classmethod
    def of(cls, status: VersionStatus) -> "StoredVersion":
        it, standing = status.version, (status.copies, list(status.deployments), status.problem, status.keep)
        return cls(
            it.model.origin, it.model.revision, it.size, it.tensors, it.created_at, it.copies, *standing, it.note
        )


@dataclass(frozen=True)
class Description:
    name: str
    version: str
    size: int
    tensors: Mapping[str, "TensorInfo"]
    files: Mapping[str, int]
    """The size of each."""


Counts = dict[str, Any]
"""The fields of StoreStats in protos/tensorherd/v1/store.proto, and hit_rate, success_rate, mean_load_seconds and
saved_bytes. A rate is None until there is something to count."""


@dataclass(frozen=True)
class Statistics:
    nodes: dict[str, Counts]
    total: Counts
    """Over the workers."""
    client: Counts

    @classmethod
    def of(cls, nodes: Mapping[str, StoreStats], own: StoreStats) -> "Statistics":
        counted = {name: plain(nodes[name]) for name in sorted(nodes)}
        total = {key: sum(each[key] for each in counted.values()) for key in plain(own)}
        return cls(
            {name: _with_rates(each) for name, each in counted.items()}, _with_rates(total), _with_rates(plain(own))
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def _with_rates(counts: Counts) -> Counts:
    def ratio(part: str, *whole: str) -> float | None:
        return counts[part] / total if (total := sum(counts[key] for key in whole)) else None

    return counts | {
        "hit_rate": ratio("hits", "hits", "misses"),
        "success_rate": ratio("transfers", "transfers", "failed_transfers"),
        "mean_load_seconds": ratio("load_seconds", "loads"),
        "saved_bytes": max(counts["peer_bytes"] + counts["published_bytes"] - counts["wire_bytes"], 0),
    }
