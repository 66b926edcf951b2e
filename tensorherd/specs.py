"""What a user asks of the cluster."""

import re
from typing import Annotated, Any, Literal, Self

from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct
from pydantic import Field, model_validator

from tensorherd.fields import CommaSeparated, Declared, Duration, Lowercase, Name, Pairs, Size
from tensorherd.retries import Backoff, Growth

PAGE_TOKENS = 16
DEFAULT_CONTEXT = 8192
GATHERED_TOKENS = 2**14
"""The most cached tokens that attention through torch copies out of their pages at once, but for one long sequence."""

_LOADING_KEYS = (
    *("stages", "dtype", "nodes", "max_context", "kv_tokens", "max_batch", "max_queue", "step_tokens"),
    *("compression", "compression_level", "compression_min_size"),
)

Scope = Literal["infer", "operator", "admin", "join"]


class Spec(Declared):
    """Travels and is stored as a protobuf Struct."""

    def to_struct(self) -> Struct:
        struct = Struct()
        struct.update(self.model_dump(mode="json", exclude_none=True))
        return struct

    @classmethod
    def from_struct(cls, struct: Struct) -> Self:
        return cls.parse(MessageToDict(struct))


class DeploymentSpec(Spec):
    model: str = Field(
        min_length=1,
        max_length=4096,
        description="`org/name[@revision]` on the Hub, a path, `share:NAME` or `herd:NAME[@version]`.",
    )
    name: Name = Field(description="What callers ask for. By default, the last part of the model's name.")
    stages: int | None = Field(
        None, ge=1, le=1024, description="Devices to cut the layers over. By default, the fastest number that fits."
    )
    replicas: int = Field(1, ge=1, le=256, description="Copies of the model that share the requests.")
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Lowercase] = Field(
        "auto",
        description="The precision of the arithmetic. `auto` is float32 on a CPU, and the checkpoint's on a GPU.",
    )
    nodes: Annotated[list[Name], CommaSeparated] = Field(
        default_factory=list, max_length=1024, description="Use only these workers."
    )
    max_context: int | None = Field(
        None,
        ge=2,
        le=2**24,
        description="The most tokens in a prompt and its answer. By default, the smaller of the model's and 8192.",
    )
    kv_tokens: int | None = Field(
        None,
        ge=2,
        le=2**30,
        description="Tokens in each replica's KV cache. By default, one to four contexts, as memory allows.",
    )
    max_batch: int = Field(64, ge=1, le=4096, description="Requests that a replica runs at once.")
    max_queue: int = Field(256, ge=0, le=65536, description="Requests that may wait beyond those; more are refused.")
    step_tokens: int = Field(256, ge=1, le=16384, description="The most tokens in a step. Longer prompts are chunked.")
    compression: Annotated[str, Lowercase] = Field(
        "auto", description="The codec between stages: auto, none, lz4, zstd, gzip, planes, or a plug-in's name."
    )
    compression_level: int | None = Field(None, description="The codec's level. By default, a fast one.")
    compression_min_size: Size = Field(4096, description="Smaller tensors are sent as they are.")
    cache: bool = Field(
        True, description="Load through the workers' caches. Without it, they are neither read nor filled."
    )

    recovery: Annotated[Literal["redistribute", "restart", "scale-out", "manual"], Lowercase] = Field(
        "redistribute", description="After a fault: redistribute, restart, scale-out or manual."
    )
    balancing: Annotated[str, Lowercase] = Field(
        "least-loaded",
        description="Over replicas: least-loaded, round-robin, weighted, response-time, resources, or a plug-in.",
    )
    node_weights: Annotated[dict[Name, Annotated[float, Field(gt=0, le=1e6)]], Pairs] = Field(
        default_factory=dict,
        max_length=1024,
        description="WORKER=WEIGHT, for `weighted`; others weigh 1. By default, replicas weigh their predicted speed.",
    )
    sticky: Annotated[Literal["session", "address", "off"], Lowercase] = Field(
        "session", description="Keep to one replica by a request's `session` key; by that or else `address`; or `off`."
    )
    breaker_failures: int = Field(5, ge=1, le=10**6, description="Failures in a row that open a replica's breaker.")
    breaker_timeout: Duration = Field(60, description="How long a breaker stays open.")
    breaker_trials: int = Field(3, ge=1, le=10**6, description="Trial calls that must then succeed to close it.")
    health_interval: Duration = Field(5, description="A replica that gives no token for this long is given a step.")
    health_timeout: Duration = Field(3, description="That check fails when no stage makes progress for this long.")
    health_failures: int = Field(3, ge=1, le=1000, description="Failed checks in a row that take a replica out.")
    health_successes: int = Field(2, ge=1, le=1000, description="Passed checks in a row that bring it back.")
    retry_backoff: Annotated[Growth, Lowercase] = Field(
        "exponential", description="How the wait between a request's retries grows: fixed, linear or exponential."
    )
    retry_delay: Duration = Field(0.05, description="The first of those waits.")
    retry_max_delay: Duration = Field(5, description="The longest.")
    retry_jitter: float = Field(0.5, ge=0, le=1, description="The share of each wait that is left to chance.")
    retry_deadline: Duration = Field(120, description="How long a request may wait for a replica without a token.")
    retry_budget: float = Field(
        0.2, ge=0, le=100, description="Repeated retries for each request, on average. A first retry is always free."
    )

    @property
    def backoff(self) -> Backoff:
        return Backoff(self.retry_backoff, self.retry_delay, self.retry_max_delay, self.retry_jitter)

    def loads_like(self, other: "DeploymentSpec") -> bool:
        """Whether shards that were loaded for one serve for the other."""
        return all(getattr(self, key) == getattr(other, key) for key in _LOADING_KEYS)

    @model_validator(mode="after")
    def _weights_are_used(self) -> Self:
        if self.node_weights and self.balancing != "weighted":
            raise ValueError("node_weights needs balancing: weighted")
        return self

    @model_validator(mode="before")
    @classmethod
    def _name_after_model(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("name") is None and isinstance(values.get("model"), str):
            last = re.split(r"[/:]", values["model"].partition("@")[0].rstrip("/"))[-1]
            return values | {"name": re.sub(r"[^A-Za-z0-9._-]", "-", last).lstrip("._-")[:63] or "model"}
        return values

    @model_validator(mode="after")
    def _cache_holds_a_context(self) -> Self:
        if self.kv_tokens and self.max_context and self.kv_tokens < self.max_context:
            raise ValueError(f"kv_tokens ({self.kv_tokens}) must be at least max_context ({self.max_context})")
        return self


class PublicationSpec(Spec):
    name: Name = Field(description="The set that gets a new version.")
    copies: int | None = Field(
        None, ge=1, le=16, description="Workers that keep each chunk. By default two, where there are two."
    )
    ack: Annotated[Literal["one", "quorum", "all"], Lowercase] = Field(
        "quorum", description="How many copies are on disk when the call returns: one, quorum or all. The rest follow."
    )
    keep: int | None = Field(
        None, ge=1, le=10**6, description="Versions of this name to keep, from now on. By default, as before, or all."
    )


class NameSpec(Declared):
    name: Name


class TokenSpec(NameSpec):
    scope: Annotated[Scope, Lowercase]
    ttl: Duration | None = None


class ClientSettings(Declared):
    timeout: Duration
    disk: Size | None = None
    resume_timeout: Duration
