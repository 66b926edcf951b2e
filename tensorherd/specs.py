"""What a user asks of the cluster."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tensorherd.cuts import Cut, check_cuts
from tensorherd.errors import InvalidRequest
from tensorherd.fields import CommaSeparated, Declared, Duration, Lowercase, Name, Pairs, Size, Text, from_text
from tensorherd.retries import Backoff, Growth

CUT_KEYS = ("stages", "layers_per_shard", "shards", "cutter")
_LOADING_KEYS = (
    *CUT_KEYS,
    *("tensor_parallel", "transport", "goal", "placement", "colocate", "apart", "towers"),
    *("nodes", "zones", "labels", "require_device", "prefer_device", "min_memory", "max_devices", "max_hosts"),
    *("max_context", "kv_tokens", "max_batch", "max_queue", "step_tokens", "prefix_cache", "speculation"),
    *("dtype", "quantize", "activations", "compression", "compression_level", "compression_min_size"),
)
IDLE_SECONDS = 300
MAX_INPUT_BYTES, MAX_OUTPUT_BYTES = 2**27, 2**29
"""Of a request with tensors or images, and of the outputs of one pass."""

DeviceKind = Annotated[Literal["cpu", "cuda", "mps"], Lowercase]
Names = Annotated[list[Name], CommaSeparated]
Shards = Annotated[
    list[Annotated[str, BeforeValidator(lambda given: str(Cut.parse(given)))]],
    CommaSeparated,
    AfterValidator(lambda shards: list(map(str, check_cuts(list(map(Cut.parse, shards)))))),
]
Scope = Literal["infer", "monitor", "operator", "admin", "join"]


def values_of(struct: Struct) -> dict[str, Any]:
    try:
        return MessageToDict(struct)
    except ValueError:
        raise InvalidRequest("a number is infinite, or not a number") from None


class Spec(Declared):
    """Travels and is stored as a protobuf Struct."""

    def to_struct(self) -> Struct:
        struct = Struct()
        struct.update(self.model_dump(mode="json", exclude_none=True))
        return struct

    @classmethod
    def from_struct(cls, struct: Struct) -> Self:
        return cls.parse(values_of(struct))


class Tower(Declared):
    """Constraints for one part of a model, beside those of the whole."""

    nodes: Names = Field(default_factory=list, max_length=1024)
    zones: Annotated[list[Text], CommaSeparated] = Field(default_factory=list, max_length=1024)
    labels: Annotated[dict[Name, Text], Pairs] = Field(default_factory=dict, max_length=64)
    require_device: Annotated[list[DeviceKind], CommaSeparated] = Field(default_factory=list, max_length=3)

    def allows(self, node: str, zone: str, labels: Mapping[str, str], kind: str) -> bool:
        listed = ((node, self.nodes), (zone, self.zones), (kind, self.require_device))
        return all(not known or each in known for each, known in listed) and self.labels.items() <= dict(labels).items()


def _towers(text: str) -> dict[str, dict[str, list[str]]]:
    """From `vision:node=a,decoder:require-device=cuda`."""
    found: dict[str, dict[str, list[str]]] = {}
    for item in text.split(","):
        if not (match := re.fullmatch(r"(\w+):([\w-]+)=(.*)", item.strip())):
            raise ValueError(f"{item[:80]!r} is not TOWER:KEY=VALUE, such as vision:node=a")
        key = match[2].replace("-", "_") + ("s" if match[2] in ("node", "zone", "label") else "")
        found.setdefault(match[1], {}).setdefault(key, []).append(match[3])
    return found


class DeploymentSpec(Spec):
    model: str = Field(
        min_length=1,
        max_length=4096,
        description="`org/name[@revision]` on the Hub, a path, `share:NAME` or `herd:NAME[@version]`.",
    )
    name: Name = Field(description="What callers ask for. By default, the last part of the model's name.")
    goal: Annotated[Literal["latency", "throughput"], Lowercase] = Field(
        "latency", description="What the planner makes fastest: `latency` for one stream, `throughput` for `max_batch`."
    )
    stages: int | None = Field(
        None, ge=1, le=1024, description="Runs of layers, each on its own devices. By default, the best number."
    )
    tensor_parallel: int | None = Field(
        None,
        ge=1,
        le=256,
        description="Devices for each stage, up to the KV heads. By default, the best number; 1 with a given cut.",
    )
    layers_per_shard: int | None = Field(None, ge=1, le=10**6, description="Cut after every so many layers.")
    shards: Shards = Field(
        default_factory=list, max_length=1024, description="The whole cut: `0-9`, `10-19@b/cuda:0`, `20-29@c+d`."
    )
    cutter: Name | None = Field(None, description="What makes the cut: `towers`, or a plug-in.")
    transport: Annotated[Literal["auto", "link", "gloo", "nccl"], Lowercase] = Field(
        "auto",
        description="Between tensor ranks: link, or unencrypted gloo or nccl. `auto` is nccl among one host's GPUs.",
    )
    replicas: int = Field(1, ge=1, le=256, description="Copies of the model that share the requests.")
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Lowercase] = Field(
        "auto",
        description="The precision of the arithmetic. `auto` is float32 on a CPU, and the checkpoint's on a GPU.",
    )
    quantize: Annotated[Literal["int8", "int4"], Lowercase] | None = Field(
        None, description="Round the weights to int8 or int4. By default, nothing is rounded."
    )
    loading: Annotated[Literal["eager", "lazy", "streaming"], Lowercase] = Field(
        "eager", description="`eager`; `lazy`, on a request; or `streaming`, which pages what does not fit from disk."
    )
    idle_timeout: Duration | None = Field(
        None, description="A lazy deployment is unloaded after this long without a request. By default, 5 minutes."
    )
    placement: Annotated[str, Lowercase] = Field(
        "auto", description="auto, first-fit, best-fit, round-robin, memory, compute, load, locality, or a plug-in."
    )
    nodes: Names = Field(default_factory=list, max_length=1024, description="Use only these workers.")
    zones: Annotated[list[Text], CommaSeparated] = Field(
        default_factory=list, max_length=1024, description="Use only workers in these zones."
    )
    labels: Annotated[dict[Name, Text], Pairs] = Field(
        default_factory=dict, max_length=64, description="KEY=VALUE. Use only workers with all of these."
    )
    require_device: Annotated[list[DeviceKind], CommaSeparated] = Field(
        default_factory=list, max_length=3, description="Use only these kinds of device: cpu, cuda or mps."
    )
    prefer_device: DeviceKind | None = Field(None, description="Use only this kind of device, if that fits.")
    min_memory: Size | None = Field(None, description="Use only devices with at least this budget.")
    max_devices: int | None = Field(None, ge=1, le=10**6, description="The most devices for one replica.")
    max_hosts: int | None = Field(None, ge=1, le=10**6, description="The most workers for one replica.")
    colocate: Names = Field(default_factory=list, max_length=64, description="Use only workers of these deployments.")
    apart: Names = Field(default_factory=list, max_length=64, description="Share no worker with these deployments.")
    towers: Annotated[dict[Annotated[Name, Lowercase], Tower], from_text(_towers)] = Field(
        default_factory=dict,
        max_length=8,
        description="Constraints for a part of the model, as `vision:node=a` or `decoder:require-device=cuda`.",
    )
    max_context: int | None = Field(
        None,
        ge=2,
        le=2**24,
        description="Of a prompt with its answer. By default, the least of the model's, `kv_tokens` and 8192.",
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
    prefix_cache: bool = Field(True, description="Reuse the KV cache of a caller's earlier prompts and answers.")
    speculation: bool = Field(
        True, description="Guess that an answer repeats its own text, while that pays. It is exact."
    )
    activations: Annotated[Literal["exact", "bf16", "int8"], Lowercase] = Field(
        "exact", description="Between stages: exact, or rounded to bf16 or int8 for a slow link."
    )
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

    @property
    def cuts(self) -> list[Cut]:
        return list(map(Cut.parse, self.shards))

    @property
    def gives_cut(self) -> bool:
        return any(getattr(self, key) for key in CUT_KEYS)

    @property
    def gives_ranks(self) -> bool:
        """It asks for several tensor ranks in some stage."""
        return (self.tensor_parallel or 1) > 1 or any(len(cut.places) > 1 for cut in self.cuts)

    @property
    def named_nodes(self) -> set[str]:
        parts: list[Cut | Tower] = [*self.cuts, *self.towers.values()]
        return {*self.nodes, *self.node_weights, *(node for part in parts for node in part.nodes)}

    def loads_like(self, other: "DeploymentSpec") -> bool:
        """Whether shards that were loaded for one serve for the other."""
        paged_alike = (self.loading == "streaming") == (other.loading == "streaming")
        return paged_alike and all(getattr(self, key) == getattr(other, key) for key in _LOADING_KEYS)

    @model_validator(mode="after")
    def _cut_is_one(self) -> Self:
        given = [key for key in CUT_KEYS if getattr(self, key)]
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} each make the cut; give one of them")
        for cut in self.cuts:
            if self.tensor_parallel and len(cut.places) not in (0, self.tensor_parallel):
                raise ValueError(f"the shard {cut} must name a device for each of {self.tensor_parallel} tensor ranks")
        if self.transport in ("gloo", "nccl") and not (self.gives_ranks or self.cutter):
            raise ValueError(f"transport: {self.transport} is between tensor ranks, and needs tensor_parallel")
        return self

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.idle_timeout and self.loading != "lazy":
            raise ValueError("idle_timeout needs loading: lazy")
        if self.prefer_device and self.prefer_device not in (self.require_device or [self.prefer_device]):
            raise ValueError(f"prefer_device is {self.prefer_device}, which require_device rules out")
        if both := {*self.colocate} & {*self.apart}:
            raise ValueError(f"{min(both)} is under both colocate and apart")
        if self.name in (*self.colocate, *self.apart):
            raise ValueError("colocate and apart name other deployments; replicas avoid each other by themselves")
        if self.node_weights and self.balancing != "weighted":
            raise ValueError("node_weights needs balancing: weighted")
        if self.kv_tokens and self.max_context and self.kv_tokens < self.max_context:
            raise ValueError(f"kv_tokens ({self.kv_tokens}) must be at least max_context ({self.max_context})")
        return self

    @model_validator(mode="before")
    @classmethod
    def _name_after_model(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("name") is None and isinstance(values.get("model"), str):
            last = re.split(r"[/:]", values["model"].partition("@")[0].rstrip("/"))[-1]
            return values | {"name": re.sub(r"[^A-Za-z0-9._-]", "-", last).lstrip("._-")[:63] or "model"}
        return values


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
    models: Names = Field(default_factory=list, max_length=256)
    max_requests: int | None = Field(None, ge=1, le=10**6)

    @model_validator(mode="after")
    def _limits_hold(self) -> Self:
        if (self.models or self.max_requests) and self.scope != "infer":
            raise ValueError("only a token of scope infer can be limited to some models or requests")
        return self


class ClientSettings(Declared):
    timeout: Duration
    disk: Size | None = None
    resume_timeout: Duration
