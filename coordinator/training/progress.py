"""What becomes of a job that has been placed, given what its workers report. It is a function of the state."""

import copy
import signal
from collections.abc import Iterator

from tensorherd.coordinator.faults import is_lost
from tensorherd.coordinator.state import ClusterState
from tensorherd.coordinator.workloads import Job
from tensorherd.states import JobState
from tensorherd.training import HOST_RESTARTS
from tensorherd.v1.job_pb2 import JobPlace, JobRecord, JobReport

SETTLE_SECONDS = 0.3
"""A host that dies takes the others' processes with it, and they may be heard of first."""
Change = tuple[JobRecord, str]
"""With its event."""


def started(state: ClusterState, job: Job, places: list[JobPlace]) -> Change:
    record = copy.copy(job.record)
    for name in ("places", "master_port", "exit_codes"):
        record.ClearField(name)
    record.state, record.generation = JobState.RUNNING, record.generation + 1
    record.places.extend(places)
    record.visited.extend(place.node for place in places if place.node not in job.record.visited)
    return record, f"starts on {', '.join(state.node_name(place.node) for place in places)}"


def ended(job: Job, state: JobState, reason: str, wall: float) -> Change:
    record = copy.copy(job.record)
    record.state, record.reason, record.ended_at = state, reason, wall
    return record, f"is {state}" if state == JobState.CANCELLED else f"has {state}{f': {reason}' * bool(reason)}"


def advance(state: ClusterState, job: Job, now: float, wall: float) -> Change | None:
    record, count, reports = job.record, job.spec.procs_per_node, list(_reports(state, job))
    exits = {rank: each for report in reports for rank, each in report.exits.items()}
    change, codes = None, {rank: each.code for rank, each in exits.items()}
    unfinished = [at for at, report in enumerate(reports) if len(report.exits) < count]
    lost = [at for at in unfinished if reports[at].lost or is_lost(state, record.places[at].node, now)]
    names = [state.node_name(place.node) for place in record.places]
    if lost:
        change = _failed(job, lost[0] * count, f"was lost with {names[lost[0]]}", wall, host=True)
    elif refused := [at for at, report in enumerate(reports) if report.error]:
        change = ended(
            job, JobState.FAILED, f"it cannot start on {names[refused[0]]}: {reports[refused[0]].error}", wall
        )
    elif leaving := [at for at in unfinished if state.nodes[record.places[at].node].is_leaving]:
        (moved := copy.copy(record)).state, moved.reason = JobState.RESTARTING, f"{names[leaving[0]]} is draining"
        change = moved, f"restarts, since {moved.reason}"
    elif failures := [rank for rank in exits if codes[rank]]:
        job.failing_since = min(job.failing_since, now)
        doubtful = any(not state.is_live(record.places[at].node, now) for at in unfinished)
        if now - job.failing_since < SETTLE_SECONDS or doubtful:
            return None
        rank = min(failures, key=lambda rank: (codes[rank] != -signal.SIGKILL, exits[rank].time))
        how = (
            f"exited with status {codes[rank]}"
            if codes[rank] > 0
            else f"was killed by {signal.strsignal(-codes[rank])!r}"
        )
        change = _failed(job, rank, f"on {names[rank // count]} {how}", wall, host=False)
    elif not unfinished:
        change = ended(job, JobState.SUCCEEDED, "", wall)
    elif not record.master_port and all(report.port for report in reports):
        (prepared := copy.copy(record)).master_port = reports[0].port
        return prepared, ""
    if change:
        change[0].exit_codes.update(codes)
    return change


def _reports(state: ClusterState, job: Job) -> Iterator[JobReport]:
    for place in job.record.places:
        report = state.nodes[place.node].heartbeat.jobs.get(job.record.id) if place.node in state.nodes else None
        yield report if report and report.generation == job.record.generation else JobReport()


def _failed(job: Job, rank: int, how: str, wall: float, *, host: bool) -> Change:
    reason, most = (
        f"rank {rank} {how}",
        HOST_RESTARTS * host if job.spec.max_restarts is None else job.spec.max_restarts,
    )
    if job.record.restarts >= most:
        record, event = ended(job, JobState.FAILED, reason, wall)
    else:
        record, event = copy.copy(job.record), f"restarts, since {reason}"
        record.state, record.reason, record.restarts = JobState.RESTARTING, reason, record.restarts + 1
    record.failed_rank = rank
    return record, event
