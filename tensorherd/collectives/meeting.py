"""One generation of a group, as one member's threads see it. It ends for good when any member or link is lost."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import NoReturn, TypeVar

from tensorherd.errors import Unavailable
from tensorherd.v1.link_pb2 import Envelope, Parcel, Tensor

T = TypeVar("T")
EXPLAIN_SECONDS = 3


class Ended(Unavailable):
    """The meeting has ended, and whatever was under way in it is lost."""


class Meeting:
    """`post` sends a parcel to some ranks, from any thread. `rate` is the slowest link's, in bytes a second."""

    def __init__(
        self, generation: int, rank: int, size: int, post: Callable[[Iterable[int], Parcel], None], rate: float
    ) -> None:
        self.generation, self.rank, self.size, self._post, self.rate = generation, rank, size, post, rate
        self.others = [each for each in range(size) if each != rank]
        self._inboxes = [deque[Tensor]() for _ in range(size)]
        self._values: dict[str, bytes] = {}
        self._changed, self.ended = threading.Condition(), False
        self._at_end: list[Callable[[], None]] = []
        self.waiting = False
        """For another member, so a stall is not this one's."""
        self._header = Envelope(generation=generation).SerializeToString()

    def send(self, ranks: Iterable[int], tensor: Tensor) -> None:
        self._post(ranks, Parcel(header=self._header, tensors={"": tensor}))

    def receive(self, sender: int) -> Tensor:
        """In the order sent."""
        return self.until(lambda: self._inboxes[sender]).popleft()

    def notify(self, parcel: Parcel) -> None:
        """Hand a parcel to whoever uses the group on each other member."""
        envelope = Envelope(generation=self.generation, notice=parcel.header)
        self._post(self.others, Parcel(header=envelope.SerializeToString(), tensors=parcel.tensors))

    def set(self, key: str, value: bytes) -> None:
        """Every member can then `get` it."""
        envelope = Envelope(generation=self.generation, key=key, value=value)
        self._post(self.others, parcel := Parcel(header=envelope.SerializeToString()))
        self.take(self.rank, envelope, parcel)

    def get(self, key: str) -> bytes:
        self.until(lambda: key in self._values)
        return self._values[key]

    def has(self, key: str) -> bool:
        return key in self._values

    def until(self, condition: Callable[[], T], timeout: float | None = None) -> T:
        """Wait for what a delivery or `wake` brings about, or raise `Ended`."""
        with self._changed:
            self.waiting = True
            self._changed.wait_for(lambda: self.ended or condition(), timeout)
            self.waiting = False
        self.check()
        return condition()

    def check(self) -> None:
        if self.ended:
            raise Ended("a member of the group was lost")

    def fail(self, reason: str) -> NoReturn:
        """For a connection outside the mesh. If the meeting soon ends, that was the cause, and this raises `Ended`."""
        self.until(bool, EXPLAIN_SECONDS)
        raise Unavailable(reason) from None

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def take(self, sender: int, envelope: Envelope, parcel: Parcel) -> None:
        if envelope.HasField("key"):
            self._values[envelope.key] = envelope.value
        else:
            self._inboxes[sender].append(parcel.tensors[""])
        self.wake()

    def at_end(self, action: Callable[[], None]) -> None:
        """It is called from any thread, and at once if the meeting has ended."""
        self._at_end.append(action)
        if self.ended:
            action()

    def end(self) -> None:
        self.ended = True
        self.wake()
        for action in self._at_end:
            action()
