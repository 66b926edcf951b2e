"""What Prometheus scrapes, and the recent speeds that `status` shows. Labels hold only names, and never a prompt."""

import time
from collections import Counter as Tally
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tensorherd.coordinator.state import ClusterState
from tensorherd.coordinator.views import cluster_status
from tensorherd.states import JobState
from tensorherd.v1.cluster_pb2 import ClusterStatus, Speed

RECENT_SECONDS = 5
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
_STORE = {
    "hits_total": ("hits", "Chunks that were asked for and on the disk."),
    "misses_total": ("misses", "Chunks that were asked for and not on the disk."),
    "transfers_total": ("transfers", "Attempts to move a chunk."),
    "failed_transfers_total": ("failed_transfers", "Those that failed."),
    "damaged_total": ("damaged", "Chunks found damaged."),
    "evictions_total": ("evictions", "Chunks dropped from the cache."),
    "peer_bytes_total": ("peer_bytes", "Taken from other workers, before compression."),
    "origin_bytes_total": ("origin_bytes", "Taken from the Hub or a shared folder."),
    "wire_bytes_total": ("wire_bytes", "What chunks from peers and publishers took on the wire."),
    "budget_bytes": ("disk_budget", "The disk that it may use."),
    "used_bytes": ("disk_bytes", "Copies and cache on the disk."),
    "promised_bytes": ("promised_bytes", "Copies that cannot be evicted."),
}
Sample = tuple[str, str, dict[str, str], float]


class Metrics:
    def __init__(self, state: ClusterState) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._state, self.registry = state, CollectorRegistry()
        shared: dict[str, Any] = {"namespace": "tensorherd", "registry": self.registry}
        self.requests = Counter("requests", "That have ended.", ["deployment", "interface", "outcome"], **shared)
        self.tokens = Counter("tokens", "Of prompts, and of answers.", ["deployment", "kind"], **shared)
        timing: dict[str, Any] = shared | {"labelnames": ["deployment"], "buckets": _BUCKETS}
        self._first = Histogram("time_to_first_token_seconds", "With the time in queues.", **timing)
        self._between = Histogram("time_between_tokens_seconds", "Within one answer.", **timing)
        self._recent = defaultdict[str, deque[tuple[int, Tally[str]]]](lambda: deque(maxlen=RECENT_SECONDS + 1))
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def note_token(self, deployment: str, now: float, waited: float, *, first: bool) -> None:
        (self._first if first else self._between).labels(deployment).observe(waited)
        if not (recent := self._recent[deployment]) or recent[-1][0] != int(now):
            recent.append((int(now), Tally()))
        recent[-1][1]["firsts" if first else "others"] += 1
        recent[-1][1]["first" if first else "between"] += waited  # type: ignore[assignment]

    def status(self) -> ClusterStatus:
        status = cluster_status(self._state, now := time.monotonic())
        for each in status.deployments:
            start = int(now) - RECENT_SECONDS
            sums = sum((own for second, own in self._recent.get(each.name, ()) if second >= start), Tally[str]())
            speed = Speed(
                tokens_per_second=(sums["firsts"] + sums["others"]) / (now - start),
                first_token_seconds=sums["first"] / max(sums["firsts"], 1),
                between_tokens_seconds=sums["between"] / max(sums["others"], 1),
            )
            each.speed.CopyFrom(speed)
        return status

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Any] = {}
        for name, meaning, labels, value in (*self._of_tokens(), *_samples(self.status())):
            if name not in families:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                families[name] = kind(f"tensorherd_{name}", meaning, labels=list(labels))
            families[name].add_metric(list(labels.values()), value)
        return iter(families.values())

    def _of_tokens(self) -> Iterator[Sample]:
        for name, usage in ((each.info.name, each.info.usage) for each in self._state.tokens.values()):
            if usage.requests:
                yield "caller_requests_total", "By the caller's token.", {"caller": name}, usage.requests
                for kind, count in (("prompt", usage.prompt_tokens), ("answer", usage.answer_tokens)):
                    yield "caller_tokens_total", "By the caller's token.", {"caller": name, "kind": kind}, count


def _samples(status: ClusterStatus) -> Iterator[Sample]:
    for node in status.nodes:
        own = {"node": node.name}
        yield "node_up", "Whether its heartbeats arrive.", own, node.state not in ("offline", "failed")
        yield "node_load_ratio", "Of its CPU time.", own, node.load
        for device in node.devices:
            place = own | {"device": device.name}
            yield "device_budget_bytes", "For weights, cache and activations.", place, device.memory_bytes
            yield "device_planned_bytes", "Of that budget.", place, node.planned_bytes[device.name]
        for name, (field, meaning) in _STORE.items():
            yield f"store_{name}", meaning, own, getattr(node.store, field)
    for kind in JobState:
        yield "jobs", "Of those that are listed.", {"state": kind}, sum(job.state == kind for job in status.jobs)
    for job in status.jobs:
        yield "job_restarts_total", "After failures.", {"name": job.name}, job.restarts
    for deployment in status.deployments:
        own = {"deployment": deployment.name}
        yield "deployment_state", "1, with the state as a label.", own | {"state": deployment.state}, 1
        for replica in deployment.replicas:
            yield from _of_replica(replica, own | {"replica": replica.id})


def _of_replica(replica: Any, own: dict[str, str]) -> Iterator[Sample]:
    usage = replica.usage
    yield "requests_running", "That hold KV pages.", own, usage.running
    yield "requests_waiting", "In its queue.", own, usage.waiting
    yield "kv_used_ratio", "Of its pages, by running requests.", own, usage.kv_pages_used / max(usage.kv_pages, 1)
    yield "preemptions_total", "For lack of KV pages.", own, usage.preemptions
    yield "cached_tokens_total", "Of prompts, found in the cache.", own, usage.cached_tokens
    yield "guessed_tokens_total", "By speculation.", own, usage.guessed_tokens
    yield "accepted_tokens_total", "Guesses that were right.", own, usage.accepted_tokens
    yield "breaker_open", "Whether it is open or half open.", own, replica.breaker != "closed"
    yield "replica_healthy", "By its health checks.", own, replica.healthy
    for shard in replica.shards:
        stage = own | {
            "node": shard.node,
            "layers": f"{shard.layers[0]}-{shard.layers[1] - 1}",
            "rank": str(shard.rank),
        }
        yield "stage_busy_ratio", "Of the last second, spent computing.", stage, shard.busy
        yield "link_raw_bytes_total", "To the next stage, before compression.", stage, shard.traffic.raw_bytes
        yield "link_wire_bytes_total", "To the next stage, after compression.", stage, shard.traffic.wire_bytes
