"""The jobs and the shards of parameter servers that each worker should run."""

from tensorherd.coordinator.access import Access
from tensorherd.coordinator.state import ClusterState
from tensorherd.states import JobState
from tensorherd.v1.job_pb2 import JobAssignment
from tensorherd.v1.node_pb2 import Assignment, ShardAssignment
from tensorherd.v1.parameters_pb2 import ParameterAssignment


def with_training(found: dict[str, Assignment], state: ClusterState, access: Access) -> dict[str, Assignment]:
    for record in (job.record for job in state.jobs.values() if job.record.state == JobState.RUNNING):
        hosts = [state.nodes[each.node].heartbeat.host if each.node in state.nodes else "" for each in record.places]
        token = access.job_token(record).encode()
        for rank, place in enumerate(record.places):
            assignment = JobAssignment(
                spec=record.spec,
                files=record.files,
                generation=record.generation,
                restarts=record.restarts,
                place=place,
                node_rank=rank,
                nodes=len(hosts),
                token=token,
                host=hosts[rank],
                master_host=hosts[0],
                master_port=record.master_port,
            )
            found.setdefault(place.node, Assignment()).jobs[record.id].CopyFrom(assignment)
    operators = access.operators() if state.servers else []
    for kept in (server.record for server in state.servers.values()):
        for number, shard in enumerate(kept.shards):
            own = ParameterAssignment(number=number, version=kept.start.version, operators=operators)
            made = ShardAssignment(id=shard.id, spec=kept.spec, model=kept.start.model, device="cpu", parameters=own)
            found.setdefault(shard.node, Assignment()).shards[shard.id].CopyFrom(made)
    return found
