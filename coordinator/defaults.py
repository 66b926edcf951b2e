"""What a spec leaves to its model: the context, the batch and the least cache."""

from tensorherd.sizes import DEFAULT_CONTEXT, UNBOUNDED
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.model_pb2 import Method, ModelProfile

DEFAULT_POSITIONS = 1536
"""For an encoder that states no limit: 30 s of speech, or 600 pixels square in patches of 16."""
MOST_APART = 8


def goes_by_example(profile: ModelProfile) -> bool:
    """It neither generates nor states a context, as most models of images and sound, so only its example has a size."""
    return profile.method.decoding == Method.NONE and profile.max_context >= UNBOUNDED


def context_for(spec: DeploymentSpec, profile: ModelProfile) -> int:
    if goes_by_example(profile):
        return spec.max_context or max(DEFAULT_POSITIONS, profile.positions)
    return spec.max_context or min(DEFAULT_CONTEXT, profile.max_context, spec.kv_tokens or DEFAULT_CONTEXT)


def least_kv_tokens(spec: DeploymentSpec, profile: ModelProfile) -> int:
    return spec.kv_tokens or context_for(spec, profile)


def batch_for(spec: DeploymentSpec, profile: ModelProfile) -> int:
    """Sequences that run one at a time gain nothing from being many, and each may hold a large state."""
    return spec.max_batch if profile.method.decoding == Method.FLAT else min(spec.max_batch, MOST_APART)
