"""Makes the deployments that a file declares be as it says."""

import difflib
import graphlib
import os
from pathlib import Path

from google.protobuf.empty_pb2 import Empty

from tensorherd.client.deploying import Deploying
from tensorherd.client.requests import as_path
from tensorherd.client.training.jobs import Jobs
from tensorherd.errors import AlreadyExists, InvalidRequest, NotFound, TensorherdError
from tensorherd.files import expanded
from tensorherd.specs import DeploymentSpec
from tensorherd.states import DeploymentState
from tensorherd.training import Declaration, JobSpec
from tensorherd.v1.cluster_pb2 import DeploymentStatus
from tensorherd.v1.job_pb2 import JobDifference
from tensorherd.v1.plan_pb2 import PlanRequest
from tensorherd.yamlfile import read_mapping


def read_declaration(file: Path) -> tuple[list[DeploymentSpec], list[JobSpec]]:
    """Those that name their workers come first, and each after those that it is colocated with."""
    values, origins = read_mapping(file, InvalidRequest)
    alone = values and "jobs" not in values and difflib.get_close_matches("deployments", values) == []
    declared = (
        Declaration(deployments=[DeploymentSpec.parse(values, origins)])
        if alone
        else Declaration.parse(values, origins)
    )
    try:
        folders = [file.absolute().parent / expanded(each.workdir or ".") for each in declared.jobs]
    except ValueError as error:
        raise InvalidRequest(f"{file}: workdir: {error}") from None
    jobs = [each.model_copy(update={"workdir": str(at)}) for each, at in zip(declared.jobs, folders, strict=True)]
    specs = sorted(
        declared.deployments,
        key=lambda spec: not (spec.named_nodes or spec.zones or spec.labels or spec.require_device),
    )
    by_name = {spec.name: _with_path(spec, file) for spec in specs}
    order = graphlib.TopologicalSorter[str](dict.fromkeys(by_name, ()))
    for spec in specs:
        order.add(spec.name, *(name for name in spec.colocate if name in by_name))
    try:
        return [by_name[name] for name in order.static_order()], jobs
    except graphlib.CycleError as cycle:
        raise InvalidRequest(f"{file}: colocate goes in a circle, {' to '.join(cycle.args[1])}") from None


def _with_path(spec: DeploymentSpec, file: Path) -> DeploymentSpec:
    beside = as_path(spec.model if spec.model.startswith("~") else str(file.absolute().parent / spec.model))
    if beside and os.path.exists(beside):  # noqa: PTH110 - Path.exists raises on a name that is too long
        return spec.model_copy(update={"model": str(beside)})
    if as_path(spec.model):
        raise NotFound(f"{file}: there is no file or folder {beside}")
    return spec


def apply(deploying: Deploying, jobs: Jobs, file: Path) -> dict[str, str]:
    """Return created, updated or unchanged for each name. The whole file is checked first."""
    (specs, declared_jobs), outcomes = read_declaration(file), dict[str, str]()
    for spec in specs:
        outside = spec.model_copy(update={"colocate": sorted({*spec.colocate} - {each.name for each in specs})})
        try:
            deploying.connection.call("Plan", PlanRequest(spec=outside.to_struct(), names_only=True))
        except (InvalidRequest, NotFound) as error:
            raise type(error)(f"{file}: {spec.name}: {error}") from None
    listed = {job.name for job in declared_jobs if _is_listed(deploying, job, file)}
    for spec in specs:
        try:
            outcomes[spec.name] = _apply(deploying, spec)
        except TensorherdError as error:
            done = ", ".join(f"{name} is {outcome}" for name, outcome in outcomes.items())
            raise type(error)(f"{spec.name} is not applied{f' ({done})' * bool(done)}: {error}") from None
    for job in declared_jobs:  # One that is listed has been run already, and is not run again.
        outcomes[f"job {job.name}"] = "unchanged" if job.name in listed else jobs.submit_spec(job) and "created"
    return outcomes


def _is_listed(deploying: Deploying, job: JobSpec, file: Path) -> bool:
    found: JobDifference = deploying.connection.call("Compare", job.to_struct())
    if found.keys:
        raise AlreadyExists(
            f"{file}: a job named {job.name} is listed, and differs in {', '.join(found.keys)}; give it a new name"
        )
    return found.listed


def _apply(deploying: Deploying, spec: DeploymentSpec) -> str:
    def look() -> DeploymentStatus | None:
        return next((d for d in deploying.connection.call("Status", Empty()).deployments if d.name == spec.name), None)

    before, wanted = look(), spec.model_dump(mode="json")
    if before is None or before.state == DeploymentState.FAILED or not before.HasField("spec"):
        deploying.deploy(wanted.pop("model"), wanted)
        return "created"
    current = DeploymentSpec.from_struct(before.spec).model_dump(mode="json")
    changes = {key: value for key, value in wanted.items() if value != current[key]}
    if before.state in (DeploymentState.PLANNING, DeploymentState.DEPLOYING):
        deploying.deploy(current.pop("model"), current)
    if not changes:
        return "unchanged"
    deploying.update(spec.name, changes)  # A path always seems to differ, until it is found in the store as it is.
    after = look()
    return "unchanged" if after and after.spec == before.spec else "updated"
