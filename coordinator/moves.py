"""Works out a step that needs the planner. It reads the state once, and then only its own copies."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from tensorherd.coordinator.costs import Offer
from tensorherd.coordinator.faults import is_settled, lasting_faults
from tensorherd.coordinator.mending import Held, Repair, reusing
from tensorherd.coordinator.placement import offers, place_replicas
from tensorherd.coordinator.planner import plan
from tensorherd.coordinator.reconciler import Edit, Goal, Plan, edited, give_up, layout_text, may_give_up, take_layout
from tensorherd.coordinator.state import ClusterState, Deployment, Node, Setback, shards_of
from tensorherd.errors import DoesNotFit, TensorherdError
from tensorherd.specs import DeploymentSpec
from tensorherd.units import format_size
from tensorherd.v1.state_pb2 import PlacedShard, Placement
from tensorherd.wire.status import to_message

DOWNLOAD_RATE = 50e6
"""Bytes a second that a download is taken to run at, until links are measured."""
SHORT_SECONDS = 10
CLEAR_GAIN = 0.75
"""A replica moves by choice only if a token would take at most this share of the time."""


@dataclass(frozen=True)
class Outcome:
    edit: Edit | None = None
    setback: Setback | None = None
    prefetch: Sequence[PlacedShard] = ()
    """Shards whose weights should be on their hosts' disks before the edit is made."""
    wants_worker: bool = False


def usable_nodes(state: ClusterState, spec: DeploymentSpec, now: float) -> list[Node]:
    """Standby workers are among them."""
    named = (node for node in state.live_nodes(now) if not spec.nodes or node.record.name in spec.nodes)
    return [node for node in named if node.heartbeat.devices and not node.is_leaving]


class Move:
    def __init__(self, state: ClusterState, deployment: Deployment, step: Plan, held: Held, now: float) -> None:
        self._state, self._goal, self._held, self._now = state, step.goal, held, now
        self._record, self._recovery = deployment.record, deployment.spec.recovery
        self._old = old = next((each for each in self._record.replicas if each.id == step.replica), Placement())
        self._spec = deployment.spec_of(old) if old.id else deployment.spec
        self._profile = (deployment.revision(old) if old.id else self._record.wanted).profile
        self._faults = lasting_faults(state, deployment, old, now)
        shunned = [nodes for nodes, (until, _) in deployment.shunned.items() if until > now]
        self._apart, own = [nodes for nodes in shunned if len(nodes) > 1], {shard.node for shard in old.shards}
        nodes = [each for each in usable_nodes(state, self._spec, now) if frozenset([each.record.id]) not in shunned]
        if self._goal is Goal.IMPROVE:
            nodes = [each for each in nodes if each.record.id in own or is_settled(state, each, now)]
        ours = {shard.node for placement in self._record.replicas for shard in placement.shards}
        if self._recovery == "scale-out" and self._goal is Goal.MEND:
            busy = {shard.node for shard in state.placed_shards()}
            nodes = [each for each in nodes if each.heartbeat.standby or each.record.id not in busy - own]
        elif self._recovery != "scale-out" or self._goal is not Goal.EVACUATE:
            nodes = [each for each in nodes if not each.heartbeat.standby or each.record.id in ours]
        present = {each.record.id for each in nodes}
        others = [each for each in state.live_nodes(now) if each.heartbeat.devices and each.record.id not in present]
        self._left_out = ", ".join(f"{each.record.name} ({_why_not(each, self._spec, shunned)})" for each in others[:8])
        self._kept = [shard for shard in old.shards if shard.node in present and shard.id not in state.crowded]
        self._draining = {key for key in own if key in state.nodes and state.nodes[key].record.draining}
        self._free = offers(state, nodes, [])
        outgoing = [each for each in self._record.replicas if not deployment.is_current(each) and not each.retiring]
        self._outgoing = sorted(outgoing, key=lambda each: state.is_ready(each, now))
        self._vacated = offers(state, nodes, [shard for each in outgoing for shard in shards_of(each)])
        self._freed = {each.id: offers(state, nodes, shards_of(each)) for each in ([old] if old.id else self._outgoing)}

    def work_out(self) -> Outcome:
        try:
            return {Goal.ADD: self._add, Goal.IMPROVE: self._improve}.get(self._goal, self._repair)()
        except TensorherdError as error:
            if isinstance(error, DoesNotFit) and self._left_out:
                error = DoesNotFit(f"{str(error).rstrip('.')}. Left out: {self._left_out}.")
            if self._goal is Goal.ADD and may_give_up(self._record):
                return Outcome(give_up(self._record, to_message(error)))
            if self._goal is Goal.IMPROVE:
                return Outcome()
            return self._setback(str(error), wants_worker=self._recovery == "scale-out")

    def _add(self) -> Outcome:
        record, generation = copy.copy(self._record), self._record.wanted.generation
        current = [each for each in record.replicas if each.generation == generation and not each.retiring]
        rolling = len(current) < len(record.replicas) or (record.served and not may_give_up(record))
        spec = self._spec.model_copy(update={"replicas": len(current) + 1}) if rolling else self._spec
        try:
            new = self._place(spec, self._free, current)
        except DoesNotFit:
            if self._outgoing and may_give_up(record):  # Nothing is stopped for an update that cannot be finished.
                self._place(self._spec, self._vacated, current)
            for outgoing in self._outgoing:
                if swapped := self._swap(spec, current, outgoing):
                    return swapped
            raise
        for placement in new:
            placement.generation = generation
        record.replicas.extend(new)
        described = (f"replica {each.id} is placed: layers {layout_text(self._state, each)}" for each in new)
        return Outcome(Edit(record, "; ".join(described)))

    def _swap(self, spec: DeploymentSpec, current: Sequence[Placement], outgoing: Placement) -> Outcome | None:
        """Without spare memory, an old replica finishes its requests and gives its place to the new one."""
        try:
            [new] = self._place(spec, self._freed[outgoing.id], current)
        except DoesNotFit:
            return None
        record, placement = edited(self._record, outgoing.id)
        placement.retiring = True
        event = f"replica {outgoing.id} is swapped in place once its requests are done, since no memory is spare"
        return Outcome(Edit(record, event), prefetch=new.shards)

    def _place(self, spec: DeploymentSpec, free: Sequence[Offer], current: Sequence[Placement]) -> list[Placement]:
        """A deployment that has served as it is takes any number of stages, rather than none."""
        try:
            return place_replicas(self._profile, spec, self._together(free), current)[len(current) :]
        except DoesNotFit:
            if may_give_up(self._record) or not spec.stages:
                raise
            return self._place(spec.model_copy(update={"stages": None}), free, current)

    def _repair(self) -> Outcome:
        reason = self._faults[0].reason if self._faults else "a worker is draining"
        drained = self._draining and all(fault.nodes <= self._draining for fault in self._faults)
        forced = drained or any(fault.final for fault in self._faults)
        if self._recovery in ("restart", "manual") and not (forced if self._recovery == "restart" else drained):
            waits = "it waits for that to be mended" if self._recovery == "restart" else "`tensorherd update` places it"
            return self._setback(f"Recovery is {self._recovery}, so {waits}.", hopeless=self._recovery == "manual")
        if self._faults and not forced and self._now < self._state.outage_until:
            return self._setback("Most workers vanished together, so nothing moves for now.", hopeless=False)
        stretch = self._recovery != "scale-out" or not self._faults

        def repair(free: Sequence[Offer]) -> Repair:
            return Repair(self._profile, self._spec, self._old, self._kept, free, self._held, self._apart, stretch)

        if not self._faults and (beside := repair(self._free).best()):
            return self._moved(beside, reason, gradually=True)
        freed = self._freed[self._old.id]
        if (layout := repair(freed).best()) is None:
            if not stretch:
                raise DoesNotFit("No standby worker has room for the lost layers.")
            loose = self._spec.model_copy(update={"stages": None})
            layout = reusing(plan(self._profile, loose, self._together(freed)), self._old)
        size = repair(freed).download(layout)
        absent = [fault.absent_since for fault in self._faults if fault.absent_since is not None]
        # Waiting for as long as the download would take costs at most twice what knowing the future would.
        wait = min(size / DOWNLOAD_RATE, self._state.settings.host_wait)
        if absent and not forced and size / DOWNLOAD_RATE > SHORT_SECONDS and self._now - min(absent) < wait:
            waiting = f"It waits up to {wait:.0f} s for that host, rather than download {format_size(size)}."
            return self._setback(waiting, hopeless=False)
        return self._moved(layout, reason, gradually=False)

    def _improve(self) -> Outcome:
        old, others = self._old, [each for each in self._record.replicas if each.id != self._old.id]
        shared = [(shard.node, shard.device) for each in others for shard in each.shards]

        def seconds(layout: Placement) -> float:
            return sum(shard.seconds * (1 + shared.count((shard.node, shard.device))) for shard in layout.shards)

        restores = self._spec.stages not in (None, len(old.shards))
        one = self._spec.model_copy(update={"replicas": len(others) + 1})
        for free in (self._free, *[self._freed[old.id]] * restores):
            try:
                layout = reusing(place_replicas(self._profile, one, self._together(free), others)[-1], old)
            except DoesNotFit:
                continue
            if restores or seconds(layout) <= CLEAR_GAIN * seconds(old):
                gain = f"a token will take {seconds(layout) / seconds(old):.0%} of the time"
                why = f"there are hosts for its {self._spec.stages} stages again" if restores else gain
                return self._moved(layout, why, gradually=free is self._free)
        return Outcome()

    def _moved(self, layout: Placement, reason: str, *, gradually: bool) -> Outcome:
        record, placement = edited(self._record, self._old.id)
        if gradually:
            placement.successor.CopyFrom(Placement(shards=layout.shards, kv_tokens=layout.kv_tokens))
        else:
            take_layout(placement, layout)
        verb = "starts to move" if gradually else "is placed again"
        event = f"replica {placement.id} {verb}, since {reason.rstrip('.')}: layers {layout_text(self._state, layout)}"
        return Outcome(Edit(record, event))

    def _together(self, free: Sequence[Offer]) -> list[Offer]:
        """Without the smaller of each two hosts that cannot reach each other."""
        left = list(free)
        for pair in self._apart:
            both = [offer for offer in left if offer.node_id in pair]
            if {offer.node_id for offer in both} == pair:
                smaller = min(both, key=lambda offer: offer.free_bytes).node_id
                left = [offer for offer in left if offer.node_id != smaller]
        return left

    def _setback(self, reason: str, *, hopeless: bool = True, wants_worker: bool = False) -> Outcome:
        command = wants_worker and self._state.settings.scale_out_command
        setback = Setback(
            self._goal.name, reason, self._now + self._state.settings.replan_interval, hopeless and not command
        )
        return Outcome(setback=setback, wants_worker=wants_worker)


def _why_not(node: Node, spec: DeploymentSpec, shunned: Sequence[frozenset[str]]) -> str:
    reasons = {
        "not among its --node": bool(spec.nodes) and node.record.name not in spec.nodes,
        "draining": node.is_leaving,
        "avoided after a fault": frozenset([node.record.id]) in shunned,
        "standby": node.heartbeat.standby,
    }
    return next((reason for reason, applies in reasons.items() if applies), "in use")
