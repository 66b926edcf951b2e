"""Gives a request to one of the replicas that are ready for it."""

from collections.abc import Collection

from tensorherd.coordinator.balancing import Candidate, choose
from tensorherd.coordinator.prefixes import marks
from tensorherd.coordinator.session import Session
from tensorherd.coordinator.state import ClusterState
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.inference_pb2 import GenerateRequest

FORGET_SECONDS = 30
"""A replica's response time counts half after this long without a request, so that a slow one is tried again."""


def choose_session(
    state: ClusterState,
    spec: DeploymentSpec,
    ready: Collection[Session],
    request: GenerateRequest,
    key: str,
    now: float,
) -> Session:
    """Requests with the same `key` keep to one replica."""
    preferred = sorted(_preferred(spec, ready, now), key=lambda each: each.chosen_at)
    sessions = {each.placement.id: each for each in preferred}
    prompt = marks(request) if spec.prefix_cache and spec.replicas > 1 else []
    picked = choose([_candidate(state, each, prompt, now) for each in preferred], spec.balancing, key)
    session = sessions[picked.id]
    session.prefixes.note(prompt, session.placement.kv_tokens)
    speed = 1 / max(max(shard.seconds for shard in session.placement.shards), 1e-9)
    weight = min(spec.node_weights.get(node, 1) for node in picked.nodes) if spec.node_weights else speed
    # A replica that was away has no claim to all that it missed.
    floor = max(each.due - each.stride for each in preferred)
    session.due, session.stride = max(session.due, floor) + 1 / weight, 1 / weight
    session.chosen_at = now
    session.route.requests += 1
    return session


def _preferred(spec: DeploymentSpec, ready: Collection[Session], now: float) -> Collection[Session]:
    """Each preference yields if no replica meets it, so the last one is never shut out."""
    ready = [each for each in ready if each.route.health.healthy] or ready
    ready = [each for each in ready if each.route.breaker.admits(spec, now, each.route.under_way)] or ready
    return [each for each in ready if not each.placement.retiring] or ready


def _candidate(state: ClusterState, session: Session, prompt: list[int], now: float) -> Candidate:
    shards = session.placement.shards
    usage, nodes = state.report(shards[0]).usage, [state.nodes[shard.node] for shard in shards]
    return Candidate(
        id=session.placement.id,
        nodes=tuple(node.record.name for node in nodes),
        requests=session.route.under_way,
        due=session.due,
        response_seconds=session.response_seconds / 2 ** min((now - session.chosen_at) / FORGET_SECONDS, 30),
        kv_share=usage.kv_pages_used / max(usage.kv_pages, 1),
        host_load=max(node.heartbeat.load for node in nodes),
        cached_tokens=session.prefixes.tokens(prompt),
    )
