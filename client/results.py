"""What the clients return."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from tensorherd.errors import look_up
from tensorherd.v1.cluster_pb2 import ClusterStatus, DeploymentStatus
from tensorherd.v1.inference_pb2 import Piece


@dataclass(frozen=True)
class Output:
    """An answer, or one piece of it. It holds the new tokens only."""

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: str | None
    """`stop` or `length`; None on every piece but the last."""
    prompt_tokens: int | None

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> "Output":
        whole, texts = Piece(), []
        for piece in pieces:
            whole.MergeFrom(piece)
            texts.append(piece.text)
        ending = (whole.finish_reason or None, whole.prompt_tokens or None)
        return cls("".join(texts), list(whole.token_ids), list(whole.logprobs) or None, *ending)


class Status:
    """The cluster at one moment. The fields of its nodes and deployments are in protos/tensorherd/v1/cluster.proto."""

    def __init__(self, message: ClusterStatus) -> None:
        self._message = message
        self.nodes, self.deployments = list(message.nodes), list(message.deployments)

    def deployment(self, name: str) -> DeploymentStatus:
        return look_up("deployment", str(name), {each.name: each for each in self.deployments})

    def to_dict(self) -> dict[str, Any]:
        return plain(self._message) | {"jobs": []}

    def __repr__(self) -> str:
        return f"Status({self.to_dict()})"


def plain(message: Message) -> dict[str, Any]:
    """Every field as JSON would hold it. protobuf's own conversion turns 64-bit numbers into strings."""

    def value(field: Any) -> Any:
        if isinstance(field, Message):
            return plain(field)
        if isinstance(field, str | int | float):
            return field
        return {key: value(field[key]) for key in sorted(field)} if hasattr(field, "keys") else list(map(value, field))

    return {field.name: value(getattr(message, field.name)) for field in message.DESCRIPTOR.fields}
