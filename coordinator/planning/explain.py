"""A plan as `tensorherd plan` shows it, with the reason for each device that it leaves out."""

from collections.abc import Iterator, Sequence

from tensorherd.coordinator.checks import check_names
from tensorherd.coordinator.defaults import context_for, least_kv_tokens
from tensorherd.coordinator.placements import shards_of, stages_of
from tensorherd.coordinator.planning.constraints import Constraints, with_left_out
from tensorherd.coordinator.planning.costs import Kinds
from tensorherd.coordinator.planning.offers import PROCESS_BYTES, SILENT, Offer, hop
from tensorherd.coordinator.planning.prediction import goal_streams, predict, shared_between
from tensorherd.coordinator.planning.ranks import Ranks
from tensorherd.coordinator.planning.replicas import place_replicas, remaining
from tensorherd.coordinator.state import ClusterState
from tensorherd.errors import DoesNotFit
from tensorherd.specs import DeploymentSpec
from tensorherd.units import format_rate, format_size
from tensorherd.v1.model_pb2 import Method, ModelProfile
from tensorherd.v1.plan_pb2 import LeftOut, PlannedReplica, PlannedShard, PlanReply
from tensorherd.v1.state_pb2 import Placement

SLOWER = 1.1
SLOW_LINK_SECONDS = 0.003
"""For 64 KiB, which takes a quarter of that on gigabit Ethernet."""


class Explanation:
    """It reads the state once. What a deployment of the same name holds, or a lazy one, counts as free."""

    def __init__(self, state: ClusterState, profile: ModelProfile, spec: DeploymentSpec, now: float) -> None:
        check_names(state, spec)
        self._profile, self._spec, self._kinds = profile, spec, Kinds(profile, spec)
        constraints = Constraints(state, spec, now)
        standby = [node for node in constraints.nodes() if node.heartbeat.standby]
        self._left_out = constraints.left_out() + [LeftOut(node=each.record.name, reason="standby") for each in standby]
        nodes = [node for node in constraints.nodes() if not node.heartbeat.standby]
        own = [s for each, p in state.placements() if each.spec.name == spec.name for s in shards_of(p)]
        lazy = [
            s for each, p in state.placements() if each.spec.loading == "lazy" for s in shards_of(p) if s not in own
        ]
        self._choices = [constraints.offers(nodes, own)]
        """What is free, and then what would be without the lazy deployments."""
        if lazy:
            self._choices.append(constraints.offers(nodes, own + lazy))

    def reply(self) -> PlanReply:
        spec, (placements, free) = self._spec, self._place()
        reply = PlanReply(
            name=spec.name, model=spec.model, goal=spec.goal, max_context=context_for(spec, self._profile)
        )
        reply.notes.extend(_notes(self._profile.method))
        places = {(shard.node, shard.device) for placement in placements for shard in placement.shards}
        used, left_out = [offer for offer in free if offer.place in places], list(self._left_out)
        for offer in (offer for offer in free if offer.place not in places):
            left_out.append(LeftOut(node=offer.node_name, device=offer.device, reason=self._why_not(offer, used)))
        reply.left_out.extend(sorted(left_out, key=lambda each: (each.node, each.device)))
        free = shared_between(placements, free)
        for placement in placements:
            reply.replicas.append(self._replica(placement, free))
            free = remaining(free, placement)
        return reply

    def _place(self) -> tuple[list[Placement], list[Offer]]:
        for free in self._choices:
            try:
                return place_replicas(self._profile, self._spec, free, []), free
            except DoesNotFit as error:
                lack = str(error)
        raise DoesNotFit(with_left_out(lack, self._left_out))

    def _replica(self, placement: Placement, free: Sequence[Offer]) -> PlannedReplica:
        kinds, stages, known = self._kinds, stages_of(placement), {offer.place: offer for offer in free}
        alone, together = (predict(kinds, placement, free, streams) for streams in (1, self._spec.max_batch))
        replica = PlannedReplica(
            stages=len(stages),
            tensor_parallel=max(map(len, stages)),
            kv_tokens=placement.kv_tokens,
            tokens_per_second=1 / alone.token_seconds,
            batch_tokens_per_second=1 / together.token_seconds,
            streams=self._spec.max_batch,
        )
        for shards, seconds, link in zip(stages, alone.stages, alone.links, strict=True):
            ranks = Ranks.like(kinds, [known[each.node, each.device] for each in shards], shards)
            for shard, offer, costs, fractions in zip(shards, ranks.offers, ranks.costs, ranks.fractions, strict=True):
                span = (shard.first_layer, shard.end_layer)
                weights = costs.weights.share(*fractions)[span]
                planned = PlannedShard(
                    node=offer.node_name,
                    device=offer.device,
                    dtype=shard.dtype,
                    layers=span,
                    rank=shard.share.rank,
                    share=weights / costs.weights.share(1, 1)[span],
                    memory_bytes=shard.memory_bytes,
                    weights_bytes=int(weights) - shard.paged_bytes,
                    kv_bytes=int(costs.kv(placement.kv_tokens).share(*fractions)[span]),
                    process_bytes=PROCESS_BYTES,
                    paged_bytes=shard.paged_bytes,
                    free_bytes=offer.free_bytes,
                    seconds=seconds,
                    link_seconds=link,
                    towers=dict.fromkeys(unit.tower for unit in self._profile.layers[span[0] : span[1]]),
                )
                replica.shards.append(planned)
        return replica

    def _why_not(self, offer: Offer, used: Sequence[Offer]) -> str:
        spec, kinds = self._spec, self._kinds

        def seconds(each: Offer) -> float:
            return float(Ranks(kinds, [each]).unit_seconds(goal_streams(spec)).sum())

        least = Ranks(kinds, [offer]).resident(0, least_kv_tokens(spec, self._profile)).diagonal(1).min()
        nearest = min(used, key=lambda each: hop(offer, each).seconds())
        link, slowest = hop(offer, nearest), max(used, key=seconds)
        if spec.shards and all(cut.places for cut in spec.cuts):
            return "no shard names it"
        if kinds.barred(offer).diagonal(1).all():
            return "the constraints of every tower rule it out"
        if offer.free_bytes < least:
            return f"has {format_size(offer.free_bytes)} free, and one layer needs {format_size(least)}"
        if spec.prefer_device and offer.kind != spec.prefer_device == slowest.kind:
            return f"the {spec.prefer_device} devices, which are preferred, are enough"
        if spec.placement != "auto":
            return f"the placement {spec.placement} ranks it lower, and the others are enough"
        if link is SILENT:
            return f"has no link to {nearest.node_name} that answers"
        if link.seconds() > SLOW_LINK_SECONDS:
            speed = f"{link.latency * 1000:.1f} ms and {format_rate(link.bandwidth)}"
            return f"its link to {nearest.node_name}, at {speed}, would cost more than it adds"
        ratio = seconds(offer) / seconds(slowest)
        slower = f"{ratio:.1f} times as slow as {slowest}, and " if ratio > SLOWER else ""
        if spec.gives_cut:
            return f"{slower}every stage that was asked for has a device at least as suitable"
        if spec.max_devices and len(used) >= spec.max_devices * spec.replicas:
            return f"{slower}--max-devices is reached"
        if spec.max_hosts and len({each.node_id for each in used}) >= spec.max_hosts * spec.replicas:
            return f"{slower}--max-hosts is reached"
        return f"{slower}no layout with it gives {'one stream' if spec.goal == 'latency' else 'a batch'} more tokens/s"


def _notes(method: Method) -> Iterator[str]:
    if method.decoding == Method.NONE:
        yield "It does not generate, so a token below stands for one input to `forward` or `embed`."
    elif method.decoding != Method.FLAT:
        why = f", since in a flat batch {method.not_flat}" if method.not_flat else ""
        yield f"It generates one sequence at a time{why}."
    elif method.images:
        yield "A request with images runs one sequence at a time. Others are batched."
    if method.decoding == Method.UNCACHED:
        yield "It has no cache that is proved, so each token runs the whole sequence again."
    if method.cutting == Method.NOWHERE:
        yield "No cut of it is proved, so it counts as one layer."
    if method.no_images:
        yield f"It takes no images: {method.no_images}."
    if method.no_forward:
        yield f"It takes no `forward`: {method.no_forward}."
