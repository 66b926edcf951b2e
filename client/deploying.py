"""Deploys a model, after publishing it if only the caller can read it."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tensorherd.client.connection import Connection
from tensorherd.client.requests import ModelName, as_path, model_name
from tensorherd.errors import NeedsUpload, TensorherdError
from tensorherd.specs import DeploymentSpec, PublicationSpec
from tensorherd.v1.cluster_pb2 import DeploymentStatus, DeployRequest
from tensorherd.weights.names import HERD, SHARE

if TYPE_CHECKING:
    from tensorherd.client.weights import Weights

Shown = Callable[[DeploymentStatus], object] | None
UPLOADS_KEPT = 2


def deploy(
    connection: Connection,
    weights: Callable[[], "Weights"],
    model: ModelName,
    options: Mapping[str, Any],
    progress: tuple[Shown, Callable[[int, int], object] | None],
) -> str:
    """Return the deployment's name. `progress` is for the shards, and for an upload."""
    path, given = as_path(model), {key: value for key, value in options.items() if value is not None}
    spec = DeploymentSpec.parse({"model": model_name(str(path.resolve()) if path else model), **given})

    def wait_for(asked: DeploymentSpec) -> str:
        for status in connection.stream("Deploy", DeployRequest(spec=asked.to_struct())):
            if progress[0]:
                progress[0](status)
        return asked.name

    source: object = path
    if path is None:
        try:
            return wait_for(spec)
        except NeedsUpload:
            if spec.model.startswith((SHARE, HERD)):
                raise
        from tensorherd.client.sources import open_hub
        from tensorherd.weights.checkpoint import Layout

        source = Layout(open_hub(spec.model))
    publication = PublicationSpec(name=f"deploy-{spec.name}"[:63], keep=UPLOADS_KEPT)
    number, is_new = weights().write(publication, source, None, progress[1], reuse=True)
    stored = f"{HERD}{publication.name}@{number}"
    try:
        return wait_for(spec.model_copy(update={"model": stored}))
    except TensorherdError as error:
        if is_new and not error.retryable:
            with contextlib.suppress(TensorherdError):
                weights().remove(stored)
        raise
