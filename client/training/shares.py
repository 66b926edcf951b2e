"""From what each rank holds of a state: a checkpoint's index, and which rank stores which part."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from tensorherd.client.training import states
from tensorherd.client.training.saved import FORMAT, first_names, own_part, part_name
from tensorherd.errors import InvalidRequest
from tensorherd.training import MAX_NOTE_BYTES
from tensorherd.wire.tensors import dtype_name

Tensors = dict[str, torch.Tensor]


def plan_of(
    state: Mapping[str, Any], step: int, metadata: Mapping[str, Any] | None, tensors: Tensors
) -> dict[str, Any]:
    """What this rank has."""
    try:
        note = json.dumps({"step": step.__index__(), "metadata": dict(metadata or {})})
    except (TypeError, ValueError, AttributeError):
        raise InvalidRequest("a step is a whole number, and metadata is a dict that JSON can hold") from None
    if len(note) > MAX_NOTE_BYTES or not all(isinstance(key, str) and "/" not in key for key in state):
        raise InvalidRequest(
            f"the keys of a state are text without a slash, and metadata has at most {MAX_NOTE_BYTES} bytes"
        )
    trees = {key: states.flatten(states.state_of(key, state), key, tensors) for key in state}
    if odd := [path for path, each in tensors.items() if each.layout != torch.strided or each.is_meta]:
        raise InvalidRequest(f"{odd[0][:200]} is sparse or on the meta device, which cannot be stored")
    held, firsts = {}, first_names(tensors)
    for path, tensor in tensors.items():
        offsets, own = own_part(tensor)
        held[path] = {
            "dtype": dtype_name(own.dtype),
            "shape": list(tensor.shape),
            "at": offsets,
            "size": own.nbytes,
            "alias": firsts[path],
        }
    return {"note": note, "state": trees, "tensors": held}


def merge(plans: list[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, int]]:
    """The index, and the rank that stores each part: of those that have it, the one with the least so far."""
    index, owners, loads = (
        {"format": FORMAT, **json.loads(plans[0]["note"]), "state": {}, "tensors": {}},
        {},
        Counter[int](),
    )
    if len(steps := {json.loads(plan["note"])["step"] for plan in plans}) > 1:
        raise InvalidRequest(f"the ranks are saving different steps: {sorted(steps)}")
    for key in dict.fromkeys(key for plan in plans for key in plan["state"]):
        first, *others = (plan["state"][key] for plan in plans if key in plan["state"])
        if any(json.dumps(each) != json.dumps(first) for each in others):
            raise InvalidRequest(f"{key!r} differs between the ranks; put the rank into the key of what is its own")
        index["state"][key] = first
    for path in dict.fromkeys(path for plan in plans for path in plan["tensors"]):
        held = {rank: plan["tensors"][path] for rank, plan in enumerate(plans) if path in plan["tensors"]}
        if len({(each["dtype"], *each["shape"]) for each in held.values()}) > 1:
            raise InvalidRequest(
                f"{path} has different shapes on the ranks; put the rank into the key of what is its own"
            )
        like, holders = next(iter(held.values())), {rank: each for rank, each in held.items() if each["size"]}
        aliases = {each["alias"] for each in holders.values()}
        alias, parts = (
            aliases.pop() if len(aliases) == 1 else path,
            sorted({tuple(each["at"]) for each in holders.values()}),
        )
        index["tensors"][path] = {"dtype": like["dtype"], "shape": like["shape"], "parts": parts, "alias": alias}
        for offsets in parts if alias == path else ():
            owner = min((rank for rank, each in holders.items() if tuple(each["at"]) == offsets), key=loads.__getitem__)
            owners[part_name(path, offsets)], loads[owner] = owner, loads[owner] + holders[owner]["size"]
    return index, owners
