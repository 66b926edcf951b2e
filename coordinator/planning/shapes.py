"""What a spec fixes of a layout: the cut, the numbers of stages and ranks, and named devices."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tensorherd.coordinator.defaults import context_for, least_kv_tokens
from tensorherd.coordinator.placements import stages_of
from tensorherd.coordinator.planning.costs import Kinds
from tensorherd.coordinator.planning.offers import Offer
from tensorherd.cuts import Cut, check_cuts, layers_text
from tensorherd.errors import DoesNotFit, InvalidRequest, suggest
from tensorherd.plugins import find_named
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.model_pb2 import Method, ModelProfile
from tensorherd.v1.state_pb2 import Placement

Cutter = Callable[[ModelProfile, Sequence[Offer]], Iterable[Any]]
"""Returns shards in any form that the option `shards` takes."""
Group = tuple[Offer, ...]
"""The devices of one stage."""
Order = tuple[Group, ...]


def by_towers(profile: ModelProfile, _: Sequence[Offer]) -> Iterator[range]:
    end = 0
    for _name, layers in itertools.groupby(unit.tower for unit in profile.layers):
        yield range(end, end := end + len(list(layers)))


def find_cutter(name: str) -> Cutter:
    return find_named("cutter", name, dict[str, Cutter](towers=by_towers), "tensorherd.cutters")


def no_worker(spec: DeploymentSpec) -> str:
    limits = (spec.nodes, spec.zones, spec.labels, spec.require_device, spec.min_memory, spec.colocate, spec.apart)
    advice = "loosen its constraints, or start one" if any(limits) else "start one"
    return f"no worker is available for {spec.name}; {advice} with `tensorherd worker --join TOKEN`"


def _written_cuts(profile: ModelProfile, spec: DeploymentSpec) -> list[Cut]:
    if size := spec.layers_per_shard:
        return [Cut(at, min(at + size, len(profile.layers))) for at in range(0, len(profile.layers), size)]
    return spec.cuts


def _cuts(profile: ModelProfile, spec: DeploymentSpec, offers: Sequence[Offer]) -> list[Cut]:
    cuts, layers = _written_cuts(profile, spec), len(profile.layers)
    if spec.cutter:
        cutter = find_cutter(spec.cutter)
        try:
            cuts = check_cuts([Cut.parse(each) for each in cutter(profile, offers)] or [Cut(layers, layers)])
        except Exception as error:
            cause = error if type(error) is ValueError else repr(error)
            raise InvalidRequest(f"the cutter {spec.cutter} failed: {cause}") from None
    if cuts and cuts[-1].end > layers:
        raise InvalidRequest(f"{spec.name} has {layers_text(0, layers)}, so there is no shard {cuts[-1]}")
    if cuts and cuts[-1].end < layers:
        raise InvalidRequest(f"the shards leave a gap: none has {layers_text(cuts[-1].end, layers)}")
    return cuts


def _check(profile: ModelProfile, spec: DeploymentSpec, degree: int) -> None:
    towers = {unit.tower for unit in profile.layers}
    if stray := next((name for name in spec.towers if name not in towers), None):
        raise InvalidRequest(f"{spec.name} has no tower named {stray!r}; {suggest(stray, towers)}")
    if profile.method.cutting == Method.NOWHERE and (spec.stages or 1) > 1:
        raise InvalidRequest(f"{spec.name} runs only whole, on one device, since no cut of it is proved")
    if spec.stages and spec.stages > len(profile.layers):
        raise InvalidRequest(f"{spec.name} has {len(profile.layers)} layers, which cannot make {spec.stages} stages")
    if context_for(spec, profile) > profile.max_context:
        raise InvalidRequest(
            f"max_context is {spec.max_context}, but the most for {spec.model} is {profile.max_context}"
        )
    if degree > 1 and profile.splitting.refusal:
        raise InvalidRequest(f"{spec.name} cannot be split between tensor ranks: {profile.splitting.refusal}")
    if degree > (heads := max(profile.splitting.heads, 1)):
        raise InvalidRequest(
            f"{spec.name} has {heads} KV head{'s' if heads > 1 else ''}, which {degree} ranks cannot share"
        )


class Shape:
    """Raises if no layout can have it."""

    def __init__(self, kinds: Kinds, offers: Sequence[Offer], most_hosts: int, most_devices: int) -> None:
        profile, spec = kinds.profile, kinds.spec
        self._spec, self._layers, degree = spec, len(profile.layers), spec.tensor_parallel or 1
        self.cuts = _cuts(profile, spec, offers)
        _check(profile, spec, max([degree, *(len(cut.places) for cut in self.cuts)]))
        needed = sum(len(cut.places) or degree for cut in self.cuts) or (spec.stages or 1) * degree
        if spec.max_devices and needed > spec.max_devices:
            raise InvalidRequest(f"{spec.name} needs {needed} devices for its shards, more than --max-devices")
        if not offers:
            raise DoesNotFit(no_worker(spec))
        self._pinned, self.open = _pin(kinds, self.cuts, offers)
        """The devices that no shard names."""
        if len(offers) < needed:
            stages = len(self.cuts) or spec.stages or 1
            each = f"{needed} stages" if needed == stages else f"{needed} tensor ranks"
            have = ", ".join(map(str, offers[:16])) + (", ..." if len(offers) > 16 else "")
            raise DoesNotFit(f"{spec.name} needs a device for each of {each}; available: {have}. Add a worker.")
        free = spec.tensor_parallel is None and not (self.cuts or spec.stages) and spec.placement == "auto"
        self._devices = min(filter(None, (len(offers), spec.max_devices, most_devices and max(most_devices, needed))))
        self.degrees = range(1, min(max(profile.splitting.heads, 1), self._devices) + 1) if free else [degree]
        self.most_hosts = min(filter(None, (spec.max_hosts, most_hosts, len(offers))))

    def counts(self, degree: int) -> Sequence[int]:
        """Of the stages for which devices are to be chosen."""
        if self.cuts:
            return [sum(not cut.places for cut in self.cuts)]
        return [self._spec.stages] if self._spec.stages else range(1, min(self._devices // degree, self._layers) + 1)

    def completed(self, chosen: Order) -> Order:
        """With the stages that name their devices."""
        rest = iter(chosen)
        return tuple(group or next(rest) for group in self._pinned) or chosen

    def allows(self, order: Order) -> bool:
        return len({offer.node_id for group in order for offer in group}) <= self.most_hosts


def _pin(kinds: Kinds, cuts: Sequence[Cut], offers: Sequence[Offer]) -> tuple[list[Group], list[Offer]]:
    """A place without a device takes the fastest of its host's that has room, or else the roomiest."""

    def merit(offer: Offer, cut: Cut) -> tuple[float, int]:
        memory = kinds.of(offer).memory(least_kv_tokens(kinds.spec, kinds.profile), False)
        share = 1 / len(cut.places)
        fits = memory.share(share, share)[cut.first, cut.end] <= offer.free_bytes
        return offer.bandwidth if fits else 0, offer.free_bytes

    left, found = list(offers), {}
    wanted = [(at, rank, place) for at, cut in enumerate(cuts) for rank, place in enumerate(cut.places)]
    for at, rank, place in sorted(wanted, key=lambda each: "/" not in each[2]):
        there = (each for each in left if _is_at(place, each.node_name, each.device))
        offer = max(there, key=functools.partial(merit, cut=cuts[at]), default=None)
        if offer is None and any(_is_at(place, each.node_name, each.device) for each in offers):
            raise InvalidRequest(f"{place} is named for more shards than it has devices; each needs one of its own")
        if offer is None:
            raise DoesNotFit(f"{place} is not available for the shard {cuts[at]}")
        found[at, rank] = offer
        left.remove(offer)
    pinned = [tuple(found[at, rank] for rank in range(len(cut.places))) for at, cut in enumerate(cuts)]
    return pinned, [offer for offer in offers if offer in left]


def _is_at(place: str, node: str, device: str) -> bool:
    return place in (node, f"{node}/{device}")


def is_as_asked(profile: ModelProfile, spec: DeploymentSpec, placement: Placement, names: Mapping[str, str]) -> bool:
    """A fault may have left it otherwise. `names` are the nodes', by id."""
    stages, cuts = stages_of(placement), _written_cuts(profile, spec)
    if (spec.cutter and placement.mended) or len(stages) != (len(cuts) or spec.stages or len(stages)):
        return False
    for shards, cut in itertools.zip_longest(stages, cuts):
        places = cut.places if cut else ()
        if len(shards) != (len(places) or spec.tensor_parallel or len(shards)):
            return False
        if cut and (cut.first, cut.end) != (shards[0].first_layer, shards[0].end_layer):
            return False
        if not all(_is_at(at, names.get(s.node, ""), s.device) for at, s in zip(places, shards, strict=False)):
            return False
    return True


def loosened(spec: DeploymentSpec) -> Iterator[DeploymentSpec]:
    """The spec, and then what will do after a fault: any cut, and any number of ranks."""
    split = spec.gives_ranks
    yield spec
    if spec.gives_cut:
        uncut: dict[str, Any] = {"stages": None, "layers_per_shard": None, "shards": [], "cutter": None}
        spec = spec.model_copy(update=uncut | {"tensor_parallel": spec.tensor_parallel or 1})
        yield spec
    if split:
        yield spec.model_copy(update={"tensor_parallel": None})
