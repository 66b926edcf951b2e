"""Links from one member of a group to every other, and the rendezvous that makes meetings of them.

When all its links are open, rank 0 calls the roll of a new generation. A member answers if all its own are, and the
meeting begins with the last answer, so nothing reaches a member before it knows the generation. Whoever sees a link
open or close ends its meeting and tells rank 0, which calls again. A call that is lost is repeated when its link opens.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterable, Sequence

from tensorherd.collectives.meeting import Meeting
from tensorherd.tasks import run_together
from tensorherd.v1.link_pb2 import Envelope, Parcel
from tensorherd.v1.node_pb2 import Peer
from tensorherd.wire.outlet import Outlet


class Mesh:
    """It belongs to the event loop. `changed` is called when `meeting` has, and `notice` for `Meeting.notify`."""

    def __init__(
        self,
        rank: int,
        size: int,
        new_outlet: Callable[[Callable[[], None]], Outlet],
        changed: Callable[[], None],
        notice: Callable[[Parcel], None],
    ) -> None:
        self._rank, self._size, self._changed, self._notice = rank, size, changed, notice
        self.outlets = {each: new_outlet(self._start_again) for each in range(size) if each != rank}
        self._loop = asyncio.get_running_loop()
        self._called, self._answered = 0, set[int]()
        self.meeting: Meeting | None = None

    def aim(self, members: Sequence[Peer]) -> None:
        """By rank, or none while they are not known."""
        for rank, outlet in self.outlets.items():
            outlet.aim(members[rank] if members else Peer())

    async def run(self) -> None:
        await run_together(*(outlet.run() for outlet in self.outlets.values()))

    def deliver(self, sender: int, parcel: Parcel) -> None:
        envelope = Envelope.FromString(parcel.header)
        if envelope.roll_call:
            (self._take_answer if self._rank == 0 else self._answer)(sender, envelope.generation)
        elif self.meeting and envelope.generation == self.meeting.generation:
            if envelope.HasField("notice"):
                parcel.header = envelope.notice
                self._notice(parcel)
            else:
                self.meeting.take(sender, envelope, parcel)

    @property
    def _is_linked(self) -> bool:
        return all(outlet.is_open for outlet in self.outlets.values())

    def _start_again(self) -> None:
        self._replace(0)
        if self._rank == 0:
            self._called, self._answered = secrets.randbits(63) + 1 if self._is_linked else 0, set()
        self._call(self.outlets if self._rank == 0 else [0], self._called)

    def _answer(self, _: int, generation: int) -> None:
        self._replace(generation if self._is_linked else 0)
        if self.meeting:
            self._call([0], generation)

    def _take_answer(self, sender: int, generation: int) -> None:
        if not generation:
            self._start_again()
        elif generation == self._called:
            self._answered.add(sender)
            if len(self._answered) == len(self.outlets):
                self._replace(generation)

    def _replace(self, generation: int) -> None:
        if old := self.meeting:
            old.end()
        rate = min(outlet.rate for outlet in self.outlets.values())
        self.meeting = Meeting(generation, self._rank, self._size, self._post, rate) if generation else None
        if old or self.meeting:
            self._changed()

    def _call(self, ranks: Iterable[int], generation: int) -> None:
        self._post(ranks, Parcel(header=Envelope(generation=generation, roll_call=True).SerializeToString()))

    def _post(self, ranks: Iterable[int], parcel: Parcel) -> None:
        for rank in ranks:
            self._loop.call_soon_threadsafe(self.outlets[rank].send, parcel)
