"""Each collective begins with every member telling every other what it is about to do.

So a mismatch raises on them all, before anything has moved, and the group goes on.
"""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import torch

from tensorherd.collectives.post import Post
from tensorherd.errors import InvalidRequest

_CALLS = 0
"""Its box."""


def form_of(tensor: object) -> Any:
    plain = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)] if plain else f"a {type(tensor).__name__}"  # type: ignore[attr-defined]


def check_dense(call: str, forms: Sequence[Any]) -> None:
    if strange := [each for each in forms if isinstance(each, str)]:
        raise InvalidRequest(f"{call} takes dense tensors, not {strange[0]}")


class Agreement:
    def __init__(self, post: Post) -> None:
        self._post, self._calls = post, itertools.count(_CALLS + 1)

    def is_awaited_by(self, rank: int) -> bool:
        return self._post.has(_CALLS, rank)

    def reach(self, call: dict[str, Any], own: bytes, seconds: float) -> tuple[int, dict[int, bytearray]]:
        """Return a box for the call, and what each rank has sent with it."""
        text, number = json.dumps(call, default=repr).encode(), next(self._calls)
        told, awaited = {self._post.rank: (text, bytearray(own))}, {*self._post.others}
        with self._post.in_step():
            self._post.send(self._post.others, _CALLS, len(text), text, own)
            while awaited:
                sender, length, body = self._post.take(_CALLS, awaited, seconds, only=True)
                told[sender] = bytes(body[:length]), body[length:]
                awaited.remove(sender)
        if odd := next((rank for rank in range(self._post.size) if told[rank][0] != told[0][0]), None):
            first, other = json.loads(told[0][0]), json.loads(told[odd][0])
            key = next(key for key in first if first[key] != other.get(key))
            raise InvalidRequest(
                f"the ranks differ in their {key}: rank 0 has {first[key]}, and rank {odd} {other.get(key)}"
            )
        check_dense(call["call"], [call.get("tensor"), *call.get("tensors", ())])
        return number, {rank: body for rank, (_, body) in told.items()}
