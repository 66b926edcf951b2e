"""One stage's place in its ring.

The first stage owns the tokenizer and the scheduler, and the last samples. As many steps are in flight as there are
stages, each with the ring's incarnation and a number. Under tensor parallelism the ring is of each stage's first rank,
which hands every step to the others.

Whenever a link opens, a stage sees a gap in the steps, or its tensor ranks meet again, a `broken` notice goes on round
to the first stage, which starts a new incarnation. A notice that is itself lost is replaced when the link that lost it
opens again. Requests then start again from their tokens, and go on unchanged, since sampling has no state.
"""

from collections.abc import Callable

from tensorherd.v1.link_pb2 import Parcel
from tensorherd.v1.shard_pb2 import Step

BROKEN = Parcel(header=Step(broken=True).SerializeToString())


class Inlet:
    """What a stage after the first does with the parcels that reach it."""

    def __init__(self, process: Callable[[Parcel], None], pass_on: Callable[[Parcel], None], pages: int) -> None:
        self._process, self._pass_on, self._pages = process, pass_on, pages
        self._expected: tuple[int, int] | None = None

    def deliver(self, parcel: Parcel) -> None:
        step = Step.FromString(parcel.header)
        if step.pages > self._pages:  # The first stage has yet to hear of the new layout, and will start again then.
            self._expected = None
        elif not step.broken and (step.number == 0 or (step.incarnation, step.number) == self._expected):
            self._expected = (step.incarnation, step.number + 1)
            self._process(parcel)
        elif step.broken or self._expected:
            self._expected = None
            self._pass_on(BROKEN)
