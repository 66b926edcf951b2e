"""Inputs for the coordinator's pure cores."""

from tensorherd.coordinator.costs import Offer
from tensorherd.v1.model_pb2 import ModelProfile, Unit

GIB = 2**30
LAYER = 50_000_000


def model_profile(layers=24, head=2, parameters=LAYER):
    """In bfloat16, with an embedding and a head that are each `head` layers large."""
    end = {
        "parameters": head * parameters,
        "packed_bytes": 2 * head * parameters,
        "stored_bytes": 2 * head * parameters,
    }
    return ModelProfile(
        layers=[
            Unit(
                parameters=parameters,
                active_parameters=parameters,
                packed_bytes=2 * parameters,
                stored_bytes=2 * parameters,
                kv_values=1024,
            )
        ]
        * layers,
        embedding=Unit(**end),
        head=Unit(**end, active_parameters=head * parameters),
        max_context=32768,
        vocabulary=32000,
        activation_values=20000,
        dtype="bfloat16",
    )


def offer(name, gibibytes, speed=1.0, device="cpu"):
    return Offer(name, name, device, int(gibibytes * GIB), 20e9 * speed, 100e9 * speed)
