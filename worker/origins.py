"""Finds the models that this worker can read."""

from tensorherd.errors import BadData
from tensorherd.settings import WorkerSettings
from tensorherd.v1.model_pb2 import PinnedModel
from tensorherd.weights.checkpoint import Checkpoint
from tensorherd.weights.folder import SHARE, shared_folder
from tensorherd.weights.hub import HubRepository
from tensorherd.weights.source import Source


def locate(model: str, settings: WorkerSettings) -> PinnedModel:
    if model.startswith(SHARE):
        return PinnedModel(origin=model, revision=Checkpoint(shared_folder(settings.share, model)).fingerprint())
    repository = HubRepository(model, settings.hub_timeout)
    return PinnedModel(origin=repository.label, revision=repository.commit)


def open_model(model: PinnedModel, settings: WorkerSettings) -> Source:
    if not model.origin.startswith(SHARE):
        return Checkpoint(HubRepository(f"{model.origin}@{model.revision}", settings.hub_timeout))
    checkpoint = Checkpoint(shared_folder(settings.share, model.origin))
    if checkpoint.fingerprint() != model.revision:
        raise BadData(f"{model.origin} has changed since it was deployed; undeploy it and deploy it again")
    return checkpoint
