"""Trying again: how long to wait, how often that may be done, and from where an answer goes on."""

from dataclasses import dataclass
from typing import Literal

from tensorherd.v1.inference_pb2 import GenerateRequest, Piece

Growth = Literal["fixed", "linear", "exponential"]
RESERVE = 100


@dataclass(frozen=True)
class Backoff:
    growth: Growth = "exponential"
    first: float = 0.05
    longest: float = 1
    jitter: float = 0.5

    def delay(self, retry: int, chance: float) -> float:
        """Before retry number 1, 2 and so on. `chance` is uniform from 0 to 1."""
        factor: int = {"fixed": 1, "linear": retry, "exponential": 2 ** min(retry - 1, 60)}[self.growth]
        return min(self.first * factor, self.longest) * (1 - self.jitter * chance)


@dataclass
class Budget:
    """Retries are earned by requests, so that they cannot multiply the load on a cluster that is already failing."""

    balance: float = RESERVE

    def earn(self, retries: float) -> None:
        self.balance = min(self.balance + retries, RESERVE)

    def spend(self) -> bool:
        if self.balance < 1:
            return False
        self.balance -= 1
        return True


def note_delivered(request: GenerateRequest, piece: Piece) -> None:
    """After this, the same request asks for what follows `piece`."""
    if piece.HasField("resume"):
        request.resume.CopyFrom(piece.resume)
    request.resume.token_ids.extend(piece.token_ids)
