"""What follows from the catalog and the workers' reports: the directory, the copies that exist, and what to drop.

The catalog holds only the keys of each manifest's own chunks, 32 bytes for 128 GiB. Every worker is sent the directory
of members and versions, and works out the homes of chunks from that.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tensorherd.coordinator.state import ClusterState
from tensorherd.coordinator.storage import MOST_CHANGES
from tensorherd.errors import NotFound, look_up
from tensorherd.store.homes import layout
from tensorherd.units import Address
from tensorherd.v1.model_pb2 import Error
from tensorherd.v1.store_pb2 import Directory, Holding, Listing, Member, Version
from tensorherd.weights.names import HERD, SHARE, parse_stored

HUB_COMMITS = 3
"""Kept of each repository, besides those that a branch names."""


def _weight(disk_budget: int) -> int:
    """In GiB, rounded down to a power of two, so that it survives a restart unchanged."""
    return 1 << max(disk_budget.bit_length() - 31, 0)


def members(state: ClusterState, now: float) -> list[Member]:
    nodes = state.live_nodes(now)
    keepers = [node for node in nodes if "store" in node.heartbeat.roles]
    keeping = {node.record.id for node in [each for each in keepers if not each.record.draining] or keepers}
    return [
        Member(
            id=node.record.id,
            name=node.record.name,
            address=str(Address(node.heartbeat.host, node.heartbeat.port)),
            other_hosts=node.heartbeat.other_hosts,
            zone=node.heartbeat.zone,
            weight=_weight(node.heartbeat.disk_budget) if node.record.id in keeping else 0,
        )
        for node in nodes
    ]


def copies_held(ranks: Collection[int], copies: int) -> int:
    """Each member holds the chunks for which it is among the first `rank` homes. Any that lag may share a chunk."""
    return max((r - sum(rank < r for rank in ranks) for r in range(1, min(copies, len(ranks)) + 1)), default=0)


@dataclass(frozen=True)
class Standing:
    """How far one version's copies have got."""

    full: list[str]
    wanted: int
    held: int
    attainable: int
    """If every member that has reported no error succeeds."""
    problem: Error | None


class Census:
    def __init__(self, state: ClusterState, now: float) -> None:
        self._state, self.members = state, members(state, now)
        self.keepers = [member for member in self.members if member.weight]
        self._layout = layout(self.keepers)

    def standing(self, version: Version) -> Standing:
        nodes, wanted = self._state.nodes, min(version.copies, len(self.keepers))
        reports = {each.id: nodes[each.id].holdings.versions.get(version.id, Holding()) for each in self.keepers}
        full = [key for key, report in reports.items() if report.error.kind == "DoesNotFit"]
        full = full if len(reports) - len(full) >= wanted else []
        current = layout(self.keepers, full) if full else self._layout
        reports = {
            key: each if each.layout == current else Holding() for key, each in reports.items() if key not in full
        }
        errors = (
            Error(kind=each.error.kind, message=f"{self._state.node_name(key)}: {each.error.message}")
            for key, each in reports.items()
            if each.error.kind
        )
        held = copies_held([each.rank for each in reports.values()], wanted)
        attainable = copies_held([each.rank if each.error.kind else wanted for each in reports.values()], wanted)
        return Standing(full, wanted, max(held, 0), attainable, next(errors, None))

    def listing(self, version: Version, *, pending: bool = False) -> Listing:
        if not version.copies:
            return Listing(version=version)
        standing = self.standing(version)
        settled = not pending and standing.held == standing.wanted == version.copies
        return Listing(version=version, pending=pending, full=standing.full, settled=settled)

    def directory(self, operators: Sequence[str]) -> Directory:
        state = self._state
        writes = {key: lease for key, lease in state.leases.items() if lease.writes}
        listings = [self.listing(version) for version in state.versions.values()]
        listings += [
            self.listing(lease.version, pending=True)
            for key, lease in writes.items()
            if lease.version and key not in state.versions
        ]
        return Directory(
            members=self.members, listings=listings, leases=writes, operators=operators, hold=state.cluster.hold
        )


def versions_of(state: ClusterState, origin: str) -> list[Version]:
    """Oldest first."""
    return _ordered([version for version in state.versions.values() if version.model.origin == origin])


def _ordered(versions: list[Version]) -> list[Version]:
    return sorted(versions, key=lambda each: int(each.model.revision) if each.copies else each.created_at)


def find_stored(state: ClusterState, model: str) -> Version:
    name, number = parse_stored(model)
    names = {each.model.origin.removeprefix(HERD): None for each in state.versions.values() if each.copies}
    look_up("set of weights", name, names)
    versions = {int(each.model.revision): each for each in versions_of(state, HERD + name)}
    if number is not None and number not in versions:
        raise NotFound(f"{HERD}{name} has no version {number}; it has {', '.join(map(str, list(versions)[-20:]))}")
    return versions[max(versions) if number is None else number]


def find_cached(state: ClusterState, model: str) -> Version | None:
    """The commit that a Hub name last stood for."""
    name, _, revision = model.partition("@")
    matches = (each for each in versions_of(state, name) if (revision or "main") in (each.model.revision, *each.refs))
    return None if model.startswith(SHARE) else next(matches, None)


def users(state: ClusterState) -> Mapping[tuple[str, str], list[str]]:
    """By origin and revision: the deployments of a version, and an empty name for each read of it."""
    found = defaultdict(list)
    for name, deployment in state.deployments.items():
        if not deployment.record.HasField("failure"):
            models = (deployment.record.wanted.profile.model, deployment.record.previous.profile.model)
            for key in {(model.origin, model.revision) for model in models}:
                found[key].append(name)
    held = [(f"job {name}", job.record.files) for name, job in state.jobs.items() if job.is_active]
    held += [
        (f"parameters {name}", each.model)
        for name, s in state.servers.items()
        for each in (s.record.start, s.record.latest)
    ]
    for name, key in dict.fromkeys((name, (model.origin, model.revision)) for name, model in held):
        found[key].append(name)
    for lease in state.leases.values():
        if lease.version and not lease.writes:
            found[lease.version.model.origin, lease.version.model.revision].append("")
    return found


def surplus(state: ClusterState, adding: Version | None = None, keep: int = 0) -> list[Version]:
    """The versions beyond each name's bound that are not in use, as if `adding` were there with the bound `keep`."""
    by_origin, used, dropped = defaultdict(list), users(state), []
    for version in (*state.versions.values(), *filter(None, [adding])):
        by_origin[version.model.origin].append(version)
    for origin, versions in by_origin.items():
        if adding and origin == adding.model.origin:
            bound = keep
        elif origin.startswith(HERD):
            bound = state.sets[origin.removeprefix(HERD)].keep
        else:
            bound = 1 if origin.startswith(SHARE) else HUB_COMMITS
        old = _ordered(versions)[:-bound] if bound else []
        dropped += [each for each in old if not each.refs and (origin, each.model.revision) not in used]
    return dropped[: MOST_CHANGES - 2]  # A commit writes its set and its version along with them.
