"""Works out a step that needs the planner. It reads the state once, and then only its own copies."""

import contextlib
import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tensorherd.coordinator.faults import is_settled, lasting_faults
from tensorherd.coordinator.placements import shards_of
from tensorherd.coordinator.planning.constraints import Constraints, with_left_out
from tensorherd.coordinator.planning.costs import Kinds
from tensorherd.coordinator.planning.mending import Held, Repair, reusing
from tensorherd.coordinator.planning.offers import Offer
from tensorherd.coordinator.planning.prediction import goal_streams, predict, shared_between
from tensorherd.coordinator.planning.replicas import place_replicas
from tensorherd.coordinator.planning.shapes import is_as_asked, loosened
from tensorherd.coordinator.reconciler import (
    Edit,
    Goal,
    Plan,
    edited,
    give_up,
    layout_text,
    may_give_up,
    roster,
    take_layout,
)
from tensorherd.coordinator.state import ClusterState, Deployment, Node, Setback
from tensorherd.errors import DoesNotFit, TensorherdError
from tensorherd.specs import DeploymentSpec
from tensorherd.units import format_size
from tensorherd.v1.plan_pb2 import LeftOut
from tensorherd.v1.state_pb2 import PlacedShard, Placement
from tensorherd.wire.status import to_message

DOWNLOAD_RATE = 50e6
"""Bytes a second that a download is taken to run at, unless its host's links are slower."""
EVICTING_SECONDS = 0.2
SHORT_SECONDS = 10
CLEAR_GAIN, JITTER_SECONDS = 0.75, 0.002
"""A replica moves by choice only if a token would take at most this share of the time, and save more than a busy
host adds to a ping."""


@dataclass(frozen=True)
class Outcome:
    edit: Edit | None = None
    setback: Setback | None = None
    prefetch: Sequence[PlacedShard] = ()
    """Shards whose weights should be on their hosts' disks before the edit is made."""
    wants_worker: bool = False
    evicted: Sequence[Deployment] = ()
    """Lazy ones that must be unloaded first."""


def conclude(deployment: Deployment, step: Plan, outcome: Outcome) -> None:
    """Note what is not stored of an outcome."""
    deployment.setbacks.pop(step.replica, None)
    if outcome.setback:
        deployment.setbacks[step.replica] = outcome.setback
    for lazy in outcome.evicted:
        lazy.used_at = -math.inf


def _download_rate(offers: Iterable[Offer]) -> float:
    """Of the slowest of these hosts, each over its fastest link."""
    rates = ([path.bandwidth for path in offer.paths.values() if path.host] for offer in offers)
    return min([DOWNLOAD_RATE, *(max(own) for own in rates if own)])


class Move:
    def __init__(self, state: ClusterState, deployment: Deployment, step: Plan, held: Held, now: float) -> None:
        self._state, self._goal, self._held, self._now = state, step.goal, held, now
        self._record, self._recovery = deployment.record, deployment.spec.recovery
        self._old = old = next((each for each in self._record.replicas if each.id == step.replica), Placement())
        self._spec = deployment.spec_of(old) if old.id else deployment.spec
        self._profile = (deployment.revision(old) if old.id else self._record.wanted).profile
        self._faults = lasting_faults(state, deployment, old, now)
        if self._goal is Goal.IMPROVE:
            known = {each.id: deployment.considered.get(each.id) for each in self._record.replicas}
            deployment.considered = known | {step.replica: roster(state, deployment, now)}
        self._shunned = [nodes for nodes, (until, _) in deployment.shunned.items() if until > now]
        self._apart = [nodes for nodes in self._shunned if len(nodes) > 1]
        self._names = {shard.node: state.node_name(shard.node) for shard in old.shards}
        self._draining = {key for key in self._names if key in state.nodes and state.nodes[key].record.draining}
        constraints, busy = Constraints(state, self._spec, now), {shard.node for shard in state.placed_shards()}
        reasons = [(node, self._against(node, busy)) for node in constraints.nodes()]
        nodes = [node for node, reason in reasons if not reason]
        self._left_out = constraints.left_out() + [LeftOut(node=n.record.name, reason=why) for n, why in reasons if why]
        self._free = constraints.offers(nodes)
        present = {offer.place for offer in self._free}
        self._kept = [s for s in old.shards if (s.node, s.device) in present and s.id not in state.crowded]
        outgoing = [each for each in self._record.replicas if not deployment.is_current(each) and not each.retiring]
        self._outgoing = sorted(outgoing, key=lambda each: state.is_ready(each, now))
        self._vacated = constraints.offers(nodes, [shard for each in outgoing for shard in shards_of(each)])
        self._freed = {each.id: constraints.offers(nodes, shards_of(each)) for each in ([old] if old.id else outgoing)}
        self._evictions, gone = list[tuple[Deployment, list[Offer]]](), list[PlacedShard]()
        """The lazy deployments that may give way, each with what is free once it and those before it have."""
        for lazy in self._evictable(deployment) if self._goal is Goal.ADD else ():
            gone += [shard for each in lazy.record.replicas for shard in shards_of(each)]
            self._evictions.append((lazy, constraints.offers(nodes, gone)))

    def work_out(self) -> Outcome:
        try:
            return {Goal.ADD: self._add, Goal.IMPROVE: self._improve}.get(self._goal, self._repair)()
        except TensorherdError as error:
            if isinstance(error, DoesNotFit):
                error = DoesNotFit(with_left_out(str(error), self._left_out))
            if self._goal is Goal.ADD and may_give_up(self._record):
                return Outcome(give_up(self._record, to_message(error)))
            if self._goal is Goal.IMPROVE:
                return Outcome()
            return self._setback(str(error), wants_worker=self._recovery == "scale-out")

    def _against(self, node: Node, busy: set[str]) -> str:
        key, scales_out = node.record.id, self._recovery == "scale-out"
        if frozenset([key]) in self._shunned:
            return "avoided after a fault"
        if self._goal is Goal.IMPROVE and key not in self._names and not is_settled(self._state, node, self._now):
            return "not up for long enough"
        if scales_out and self._goal is Goal.MEND:
            return "in use" if key in busy and key not in self._names and not node.heartbeat.standby else ""
        ours = any(shard.node == key for placement in self._record.replicas for shard in placement.shards)
        takes_standby = scales_out and self._goal is Goal.EVACUATE
        return "standby" if node.heartbeat.standby and not ours and not takes_standby else ""

    def _evictable(self, deployment: Deployment) -> list[Deployment]:
        """The longest idle first. Only another lazy one waits for those that are in use."""
        loaded = (each for each in self._state.deployments.values() if each.record.replicas and each is not deployment)
        lazy = (each for each in loaded if each.spec.loading == "lazy" and not each.record.HasField("previous"))
        idle = (each for each in lazy if self._spec.loading == "lazy" or not self._state.is_in_use(each))
        return sorted(idle, key=lambda each: (self._state.is_in_use(each), each.used_at))

    def _add(self) -> Outcome:
        record, generation = copy.copy(self._record), self._record.wanted.generation
        current = [each for each in record.replicas if each.generation == generation and not each.retiring]
        waking = self._spec.loading == "lazy" and not record.replicas
        rolling = len(current) < len(record.replicas) or (record.served and not may_give_up(record))
        spec = self._spec.model_copy(update={"replicas": len(current) + 1}) if rolling and not waking else self._spec
        if waking and not record.served:  # It is only shown to fit.
            self._place(spec, self._evictions[-1][1] if self._evictions else self._free, [])
            record.served = True
            return Outcome(Edit(record, "is ready, and loads on its first request"))
        try:
            new = self._place(spec, self._free, current, loosely=False)
        except DoesNotFit:
            if made_room := self._evict(spec, current) or self._swap_any(spec, current):
                return made_room
            new = self._place(spec.model_copy(update={"replicas": 1}) if waking else spec, self._free, current)
        for placement in new:
            placement.generation = generation
        record.replicas.extend(new)
        described = (f"replica {each.id} is placed: layers {layout_text(self._state, each)}" for each in new)
        return Outcome(Edit(record, "; ".join(described)))

    def _evict(self, spec: DeploymentSpec, current: Sequence[Placement]) -> Outcome | None:
        for count, (_, free) in enumerate(self._evictions, 1):
            with contextlib.suppress(DoesNotFit):
                hosts = {s.node for each in self._place(spec, free, current, loosely=False) for s in each.shards}
                lazy = [each for each, _ in self._evictions[:count]]
                evicted = [d for d in lazy if any(s.node in hosts for each in d.record.replicas for s in each.shards)]
                reason = f"It waits for the memory of {', '.join(each.spec.name for each in evicted)}."
                return Outcome(
                    setback=Setback(self._goal.name, reason, self._now + EVICTING_SECONDS, False), evicted=evicted
                )
        return None

    def _swap_any(self, spec: DeploymentSpec, current: Sequence[Placement]) -> Outcome | None:
        if self._outgoing and may_give_up(self._record):  # Nothing is stopped for an update that cannot be finished.
            self._place(self._spec, self._vacated, current)
        return next(filter(None, (self._swap(spec, current, outgoing) for outgoing in self._outgoing)), None)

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

    def _place(
        self, spec: DeploymentSpec, free: Sequence[Offer], current: Sequence[Placement], *, loosely: bool = True
    ) -> list[Placement]:
        """A deployment that has served as it is takes any cut, rather than none."""
        loosely &= self._goal is not Goal.ADD or not may_give_up(self._record)
        for each in loosened(spec) if loosely else [spec]:
            try:
                new = place_replicas(self._profile, each, self._together(free), current)[len(current) :]
            except DoesNotFit as error:
                lack = error
                continue
            for placement in new:
                placement.mended = each is not spec
            return new
        raise lack

    def _repair(self) -> Outcome:
        reason = self._faults[0].reason if self._faults else "a worker is draining"
        drained = self._draining and all(fault.nodes <= self._draining for fault in self._faults)
        forced = drained or any(fault.final for fault in self._faults)
        if self._recovery == "restart" and not forced:
            return self._setback("Recovery is restart, so it waits for that to be mended.", hopeless=False)
        if self._recovery == "manual" and not drained:
            return self._setback("Recovery is manual, so `tensorherd update` places it.")
        if self._faults and not forced and self._now < self._state.outage_until:
            return self._setback("Most workers vanished together, so nothing moves for now.", hopeless=False)
        stretch = self._recovery != "scale-out" or not self._faults

        def repair(free: Sequence[Offer]) -> Repair:
            return Repair(self._profile, self._spec, self._old, self._kept, free, self._held, self._apart, stretch)

        if not self._faults and (beside := repair(self._free).best()):
            return self._moved(beside, reason, gradually=True)
        one, freed = self._spec.model_copy(update={"replicas": 1}), self._freed[self._old.id]
        if (layout := repair(freed).best()) is None:
            if not stretch:
                raise DoesNotFit("No standby worker has room for the lost layers.")
            layout = reusing(self._place(one, freed, [])[0], self._old)
        size, hosts = repair(freed).download(layout), {shard.node for shard in layout.shards if shard not in self._kept}
        seconds = size / _download_rate(offer for offer in freed if offer.node_id in hosts)
        absent = [fault.absent_since for fault in self._faults if fault.absent_since is not None]
        # Waiting for as long as the download would take costs at most twice what knowing the future would.
        wait = min(seconds, self._state.settings.host_wait)
        if absent and not forced and seconds > SHORT_SECONDS and self._now - min(absent) < wait:
            waiting = f"It waits up to {wait:.0f} s for that host, rather than download {format_size(size)}."
            return self._setback(waiting, hopeless=False)
        return self._moved(layout, reason, gradually=False)

    def _improve(self) -> Outcome:
        old, spec, freed = self._old, self._spec, self._freed[self._old.id]
        others, kinds = [each for each in self._record.replicas if each.id != old.id], Kinds(self._profile, spec)
        crowded = shared_between(others, freed, besides=1)

        def seconds(layout: Placement) -> float:
            return predict(kinds, layout, crowded, goal_streams(spec)).token_seconds

        restores = len(self._kept) < len(old.shards) or not is_as_asked(self._profile, spec, old, self._names)
        if not restores and (spec.placement != "auto" or spec.cutter):
            return Outcome()
        one = spec.model_copy(update={"replicas": len(others) + 1})
        for free in [self._free, freed] if restores else [self._free]:
            try:
                layout = reusing(self._place(one, free, others, loosely=False)[0], old)
            except DoesNotFit:
                continue
            if restores:
                return self._moved(
                    layout, "there are hosts for the layout that was asked for", gradually=free is self._free
                )
            if seconds(layout) <= min(CLEAR_GAIN * seconds(old), seconds(old) - JITTER_SECONDS):
                return self._moved(
                    layout, f"a token will take {seconds(layout) / seconds(old):.0%} of the time", gradually=True
                )
        return Outcome()

    def _moved(self, layout: Placement, reason: str, *, gradually: bool) -> Outcome:
        record, placement = edited(self._record, self._old.id)
        layout = Placement(shards=layout.shards, kv_tokens=layout.kv_tokens, mended=self._goal is not Goal.IMPROVE)
        if gradually:
            placement.successor.CopyFrom(layout)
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
