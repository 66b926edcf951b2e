"""Inputs for the coordinator's pure cores."""

from tensorherd.coordinator.planning.offers import Offer
from tensorherd.v1.model_pb2 import ModelProfile, Splitting, Unit

GIB = 2**30
LAYER = 50_000_000


def model_profile(layers=24, head=2, parameters=LAYER, heads=1, parts=64):
    """In bfloat16, with an embedding and a head that are each `head` layers large."""

    def unit(count, **others):
        sizes = {"packed_bytes": 2 * count, "stored_bytes": 2 * count, "quantizable_parameters": count}
        return Unit(parameters=count, **sizes, **others)

    split = {"head_parameters": parameters // 4, "kv_split": True, "exchanges": 2, "exchanged_values": 4096}
    return ModelProfile(
        layers=[unit(parameters, active_parameters=parameters, kv_values=1024, **split)] * layers,
        embedding=unit(head * parameters, exchanges=1, exchanged_values=2048),
        head=unit(head * parameters, active_parameters=head * parameters, exchanges=1, exchanged_values=32000),
        max_context=32768,
        vocabulary=32000,
        activation_values=20000,
        dtype="bfloat16",
        splitting=Splitting(heads=heads, parts=parts),
        carried_values=2048,
        largest_matrix=parameters // 4,
    )


def offer(name, gibibytes, speed=1.0, device="cpu", **others):
    return Offer(name, name, device, int(gibibytes * GIB), 20e9 * speed, 100e9 * speed, **others)
