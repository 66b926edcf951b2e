"""Deploys or updates to a model, after publishing it if only the caller can read it."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from google.protobuf.empty_pb2 import Empty

from tensorherd.client.connection import Connection
from tensorherd.client.requests import ModelName, as_path, model_name, named
from tensorherd.client.results import Status
from tensorherd.errors import InvalidRequest, NeedsUpload, TensorherdError
from tensorherd.specs import DeploymentSpec, PublicationSpec
from tensorherd.v1.cluster_pb2 import DeploymentStatus, DeployRequest
from tensorherd.weights.names import HERD, is_on_hub

if TYPE_CHECKING:
    from tensorherd.client.weights import Weights

Shown = Callable[[DeploymentStatus], object] | None
UPLOADS_KEPT = 2


@dataclass(frozen=True)
class Deploying:
    connection: Connection
    weights: Callable[[], "Weights"]
    progress: Shown
    upload_progress: Callable[[int, int], object] | None

    def deploy(self, model: ModelName, options: Mapping[str, Any]) -> str:
        """Return the deployment's name."""
        spec = spec_of(model, options)
        self._send("Deploy", DeployRequest(spec=spec.to_struct()), model)
        return spec.name

    def update(self, name: str, changes: Mapping[str, Any]) -> None:
        """Only the coordinator knows the other keys, so only it can check the whole."""
        request, model = DeployRequest(), changes.get("model")
        if "name" in changes or ("model" in changes and model is None):
            raise InvalidRequest("a deployment cannot be renamed, and its model has no default")
        Status(self.connection.call("Status", Empty())).deployment(name)  # Before a long upload.
        try:
            request.spec.update({key: _sendable(value) for key, value in changes.items() if key != "model"})
        except (ValueError, TypeError, OverflowError):
            raise InvalidRequest("an option's value must be text, a number, a list or a dict") from None
        request.spec.update({"name": named(name).name, **({} if model is None else {"model": _text(model)})})
        self._send("Update", request, model)

    def _send(self, method: str, request: DeployRequest, model: ModelName | None) -> None:
        source: Any = as_path(model)
        if source is None:
            try:
                return self._follow(method, request)
            except NeedsUpload:
                if not is_on_hub(model):
                    raise
            from tensorherd.client.sources import open_hub
            from tensorherd.weights.checkpoint import Layout

            source = Layout(open_hub(str(model)))
        publication = PublicationSpec(name=f"deploy-{request.spec['name']}"[:63], keep=UPLOADS_KEPT)
        number, is_new = self.weights().write(publication, source, None, self.upload_progress, reuse=True)
        request.spec["model"] = stored = f"{HERD}{publication.name}@{number}"
        try:
            return self._follow(method, request)
        except TensorherdError as error:
            if is_new and not error.retryable:
                with contextlib.suppress(TensorherdError):
                    self.weights().remove(stored)
            raise

    def _follow(self, method: str, request: DeployRequest) -> None:
        for status in self.connection.stream(method, request):
            if self.progress:
                self.progress(status)


def spec_of(model: ModelName, options: Mapping[str, Any]) -> DeploymentSpec:
    given = {key: value for key, value in options.items() if value is not None}
    return DeploymentSpec.parse({"model": _text(model), **given})


def _sendable(value: Any) -> Any:
    if isinstance(value, range):
        return [value.start, value.stop]
    if isinstance(value, Mapping):
        return {key: _sendable(each) for key, each in value.items()}
    return list(map(_sendable, value)) if isinstance(value, list | tuple) else value


def _text(model: ModelName) -> str:
    return model_name(str(path.resolve()) if (path := as_path(model)) else model)
