"""Asks for a plan."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorherd.client.connection import Connection
from tensorherd.client.requests import as_path
from tensorherd.descriptions import ClusterDescription
from tensorherd.errors import InvalidRequest, NeedsUpload
from tensorherd.profiling import profile_here
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.plan_pb2 import PlanReply, PlanRequest
from tensorherd.weights.names import is_on_hub
from tensorherd.yamlfile import read_mapping

Described = str | os.PathLike[str] | Mapping[str, Any]


def read_description(cluster: Described) -> ClusterDescription:
    if isinstance(cluster, str | os.PathLike):
        return ClusterDescription.parse(*read_mapping(Path(cluster), InvalidRequest))
    return ClusterDescription.parse(cluster)


def request_plan(connection: Connection, spec: DeploymentSpec, cluster: Described | None) -> PlanReply:
    """A model that only the caller can read is profiled here, and not published."""
    described = None if cluster is None else read_description(cluster).to_struct()
    request = PlanRequest(spec=spec.to_struct(), cluster=described)

    def ask() -> PlanReply:
        reply: PlanReply = connection.call("Plan", request, long=True)
        return reply

    if not as_path(spec.model):
        try:
            return ask()
        except NeedsUpload:
            if not is_on_hub(spec.model):
                raise
    request.profile.CopyFrom(profile_here(spec.model))
    return ask()
