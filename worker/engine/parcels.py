"""How the tensors that go round the ring with a step are named, so that each finds its sequence or its batch."""

from collections.abc import Iterable, Mapping

import torch

from tensorherd.worker.engine.model.relay import Tensors

PADDED = "job "
"""Starts the names that belong to a padded batch. All the stages of a ring must agree on it."""


def of_slot(slot: int) -> str:
    """Starts the names that belong to a sequence which runs by itself."""
    return f"{slot} "


def inputs_of(owner: str) -> str:
    """Starts the names of what a caller has sent. A sequence's go with its first segment."""
    return f"{owner}input "


def is_input(name: str) -> bool:
    return name.partition(" ")[2].startswith("input ")


def prefixed(prefix: str, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def sequence_inputs(starting: Iterable[tuple[int, Mapping[str, torch.Tensor]]]) -> Tensors:
    """From the slots and inputs of the sequences that begin in a step."""
    found: Tensors = {}
    for slot, inputs in starting:
        found |= prefixed(inputs_of(of_slot(slot)), inputs)
    return found


def padded_inputs(inputs: Mapping[str, torch.Tensor]) -> Tensors:
    return prefixed(inputs_of(PADDED), inputs)
