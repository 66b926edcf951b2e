"""How fast a layout decodes.

Both goals are one formula, for one stream or for a batch: steps go round the ring freely, or queue for its slowest
stage or link.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tensorherd.coordinator.placements import stages_of
from tensorherd.coordinator.planning.costs import Kinds
from tensorherd.coordinator.planning.offers import Hop, Offer, hop
from tensorherd.coordinator.planning.ranks import Ranks
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.state_pb2 import Placement


def goal_streams(spec: DeploymentSpec) -> int:
    return 1 if spec.goal == "latency" else spec.max_batch


class Pipeline:
    """Streams on a ring of stages, whose first ranks are `ring`. Each stage may have a step in flight."""

    def __init__(self, kinds: Kinds, ring: Sequence[Offer], streams: int) -> None:
        self.steps = min(len(ring), streams)
        self.batch = min(streams / self.steps, kinds.spec.step_tokens)
        hops = [hop(*pair) for pair in zip(ring, (*ring[1:], ring[0]), strict=True)] if len(ring) > 1 else [Hop(0, 1)]
        sizes = [self.batch * kinds.profile.carried_values * kinds.of(offer).sent_width for offer in ring[:-1]] + [0]
        self.links = [each.seconds(size) for each, size in zip(hops, sizes, strict=True)]
        """Seconds from each stage to the next. The last sends only token ids."""
        self._sending = max(size / each.bandwidth for each, size in zip(hops, sizes, strict=True))

    def token_seconds(self, slowest: float, total: float) -> float:
        """Given the stages' seconds for a step: the steps queue for the slowest part, or else go round freely."""
        return max(self.steps * max(slowest, self._sending), total + sum(self.links)) / (self.steps * self.batch)


@dataclass(frozen=True)
class Prediction:
    token_seconds: float
    """Over all the streams."""
    stages: Sequence[float]
    links: Sequence[float]


def shared_between(replicas: Iterable[Placement], offers: Iterable[Offer], besides: int = 0) -> list[Offer]:
    """The devices as each replica finds them while all are busy, with `besides` more on every one."""
    users = Counter((shard.node, shard.device) for placement in replicas for shard in placement.shards)
    slowed = ((offer, max(users[offer.place] + besides, 1)) for offer in offers)
    return [replace(offer, bandwidth=offer.bandwidth / count, flops=offer.flops / count) for offer, count in slowed]


def predict(kinds: Kinds, placement: Placement, offers: Iterable[Offer], streams: int) -> Prediction:
    known = {offer.place: offer for offer in offers}
    stages = [(shards, [known[each.node, each.device] for each in shards]) for shards in stages_of(placement)]
    pipeline, seconds = Pipeline(kinds, [own[0] for _, own in stages], streams), []
    for shards, own in stages:
        disk = max(shard.paged_bytes / max(offer.disk_bandwidth, 1) for shard, offer in zip(shards, own, strict=True))
        table = Ranks.like(kinds, own, shards).seconds(pipeline.batch)
        seconds.append(float(table[shards[0].first_layer, shards[0].end_layer]) + disk)
    # A stage under a quota saves it up while it waits for the others. The search does not count on that.
    firsts = (own[0] for _, own in stages)
    saved = sum(min(each * o.share, o.burst) * (1 / o.share - 1) for each, o in zip(seconds, firsts, strict=True))
    return Prediction(pipeline.token_seconds(max(seconds), sum(seconds) - saved), seconds, pipeline.links)
