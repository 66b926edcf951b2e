"""Judges the cluster from what its hosts have said."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tensorherd.coordinator.authority import Authority
from tensorherd.coordinator.state import ClusterState, Node
from tensorherd.coordinator.views import condition
from tensorherd.errors import Incompatible, TensorherdError
from tensorherd.findings import completed, failure, judge_clock, judge_disk, judge_driver, least_skew, warning
from tensorherd.release import VERSION, check_protocol
from tensorherd.states import DeploymentState
from tensorherd.units import format_size
from tensorherd.v1.diagnosis_pb2 import Closed, Finding, HostReport, Reached

FULL_SHARE = 0.9
EXPIRY_NOTICE_SECONDS = 30 * 86400


@dataclass
class Examined:
    """A worker that is connected."""

    node: Node
    report: HostReport | None = None
    error: TensorherdError | None = None
    asked_between: tuple[float, float] = (0, 0)
    reached: Reached = field(default_factory=Reached)
    closed_to_coordinator: Closed = field(default_factory=Closed)

    @property
    def name(self) -> str:
        return self.node.record.name

    def ports(self, *, of_members: bool = True) -> dict[int, str]:
        """Those to try, each with the range that it stands for."""
        report, agent = self.report or HostReport(), self.node.heartbeat.port
        ranges = (report.ports, *[report.member_ports] * of_members)
        return {agent: report.ports.name or str(agent), **{each.spare: each.name for each in ranges if each.spare}}


def diagnose(
    state: ClusterState,
    own: HostReport,
    hosts: Mapping[str, Examined],
    user_agents: Mapping[str, str],
    authority: Authority,
    now: float,
) -> list[Finding]:
    reports = {host.name: host.report for host in hosts.values() if host.report}
    found = [
        *_absent(state, hosts, user_agents),
        *(finding for host in hosts.values() for finding in (*_closed(host, hosts), *_judged(host))),
        *judge_disk("the coordinator", own),
        *_versions({"the coordinator": own, **reports}),
        *_expiry(authority, own.clock),
        *_deployments(state, now),
    ]
    ways = sum(len(host.reached.members) for host in hosts.values())
    least = min(each.disk_free for each in (own, *reports.values()))
    gpus = sum(each.graphics.gpus for each in reports.values())
    well = {
        "reachability": f"every worker is connected, and all ways between workers are open ({ways} tried)",
        "clocks": "the clocks agree",
        "versions": f"every host runs tensorherd {VERSION}",
        "disks": f"every host can write, and has at least {format_size(least)} free",
        "drivers": f"{gpus} NVIDIA GPUs have a driver that suits torch" if gpus else "no worker has an NVIDIA GPU",
        "certificates": f"the CA is valid until {_day(authority.expires_at)}",
        "deployments": "none is degraded or has failed",
    }
    return completed(found, well)


def _absent(state: ClusterState, hosts: Mapping[str, Examined], user_agents: Mapping[str, str]) -> Iterator[Finding]:
    if not state.nodes:
        yield warning("reachability", "no worker has joined", "Start one with `tensorherd worker --join TOKEN`.")
    for key in sorted(state.nodes.keys() - hosts.keys(), key=state.node_name):
        name = state.node_name(key)
        try:
            check_protocol(user_agents.get(key, ""), "the coordinator")
        except Incompatible as error:
            yield failure("versions", f"{name} is refused: {error}", f"Install tensorherd {VERSION} on {name}.")
        else:
            yield failure(
                "reachability",
                f"{name} is not connected to the coordinator",
                f"Start it, and read its log. If it is gone for good, run `tensorherd node remove {name}`.",
            )


def _closed(host: Examined, hosts: Mapping[str, Examined]) -> Iterator[Finding]:
    """One finding for each range of this host's ports, however many callers it is closed to."""
    tried = {"the coordinator": host.closed_to_coordinator} | {
        other.name: other.reached.members[host.node.record.id]
        for other in hosts.values()
        if host.node.record.id in other.reached.members
    }
    callers = defaultdict[str, dict[str, str]](dict)
    for caller, closed in tried.items():
        for port, cause in closed.causes.items():
            callers[host.ports()[port]][caller] = cause
    for ports, causes in callers.items():
        yield failure(
            "reachability",
            f"{_some(list(causes))} cannot reach {host.name} at {host.node.heartbeat.host} on ports {ports} "
            f"({next(iter(causes.values()))})",
            f"Open TCP {ports} on {host.name} to them, or give it another --advertise.",
        )


def _judged(host: Examined) -> Iterator[Finding]:
    name, store = host.name, host.node.heartbeat.store
    if isinstance(host.error, Incompatible):
        yield warning("versions", str(host.error), f"Install tensorherd {VERSION} on {name}, and restart it.")
    elif host.error:
        remedy = f"Open its ports, from {host.node.heartbeat.port} on, to the coordinator, and see that it still runs."
        yield failure("reachability", str(host.error).partition(". ")[0], remedy)
    if host.report:
        yield from judge_clock(name, least_skew(host.report.clock, host.asked_between))
        yield from judge_disk(name, host.report)
        yield from judge_driver(name, host.report.graphics)
        devices = [each.name for each in host.node.heartbeat.devices]
        if host.report.wants_gpus and host.report.graphics.gpus and devices == ["cpu"]:
            remedy = "See that its user can open /dev/nvidia* (`nvidia-modprobe -u -c 0` makes them), and restart it."
            yield warning("drivers", f"{name} has a GPU, but computes on its CPU", remedy)
        if (room := store.disk_budget - store.disk_bytes) > host.report.disk_free:
            message = f"{name} may store {format_size(room)} more, but has {format_size(host.report.disk_free)} free"
            yield warning("disks", message, "Free space there, or lower its --disk.")
    if store.promised_bytes > FULL_SHARE * store.disk_budget:
        message = f"copies fill {format_size(store.promised_bytes)} of the {format_size(store.disk_budget)} of {name}"
        yield warning("disks", message, "Raise its --disk, add a worker, or run `tensorherd weights remove`.")


def _versions(reports: Mapping[str, HostReport]) -> Iterator[Finding]:
    """The CPU and CUDA builds of one torch are the same version."""
    for package in ("tensorherd", "torch", "transformers"):
        holders = defaultdict[str, list[str]](list)
        for name, report in reports.items():
            if package in report.versions:
                holders[report.versions[package].partition("+")[0]].append(name)
        if len(holders) > 1:
            listed = "; ".join(f"{version} on {_some(names)}" for version, names in sorted(holders.items()))
            remedy = f"Install one version of {package} on all of them, and restart those that change."
            yield warning("versions", f"{package} differs: {listed}", remedy)


def _expiry(authority: Authority, clock: float) -> Iterator[Finding]:
    if authority.expires_at - clock < EXPIRY_NOTICE_SECONDS:
        yield warning(
            "certificates",
            f"the CA expires on {_day(authority.expires_at)}",
            "Renew its certificate for the same key and name, and restart the coordinator with --ca-certificate.",
        )


def _deployments(state: ClusterState, now: float) -> Iterator[Finding]:
    for name, deployment in sorted(state.deployments.items()):
        shown, reason = condition(state, deployment, now)
        if shown in (DeploymentState.DEGRADED, DeploymentState.FAILED):
            remedy = f"See `tensorherd logs {name}` and `tensorherd events`."
            yield failure("deployments", f"{name} is {shown}: {reason}", remedy)


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)


def _day(seconds: float) -> str:
    return time.strftime("%F", time.gmtime(seconds))
