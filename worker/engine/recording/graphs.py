"""Replays a tape on a GPU: all that lies between two pieces of opaque Python is one CUDA graph."""

from collections.abc import Callable, Sequence

import torch

from tensorherd.worker.engine.recording.fusion import Kernels
from tensorherd.worker.engine.recording.replay import Call
from tensorherd.worker.engine.recording.tape import Kind, Unrecordable

BRANCHES = 3


class Graphs:
    """The graphs of one stage never run at once, so they share their memory."""

    joined = frozenset(Kind) - {Kind.OPAQUE}

    def __init__(self, device: torch.device, kernels: Kernels) -> None:
        self.kernels, self._memory = kernels, torch.empty(0, dtype=torch.uint8, device=device)
        self._pool, self._streams = torch.cuda.graph_pool_handle(), [torch.cuda.Stream() for _ in range(BRANCHES)]

    def memory(self, size: int) -> torch.Tensor:
        """Earlier replays keep the smaller blocks, so each is at least twice the last."""
        if size > len(self._memory):
            self._memory = self._memory.new_zeros(max(size, 2 * len(self._memory)))
        return self._memory

    def join(self, calls: Sequence[Call]) -> Callable[[], object]:
        graph, waves = torch.cuda.CUDAGraph(), _waves(calls)
        self._streams[0].wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._streams[0]):
                self._run(waves)  # Triton compiles, and cuBLAS takes its memory, which neither may while captured.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    self._run(waves)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            first = error.__context__ or error  # Ending a capture that has failed raises too.
            if isinstance(first, torch.OutOfMemoryError):
                raise first from None
            raise Unrecordable(f"a failed CUDA graph: {first}") from None
        finally:
            torch.cuda.current_stream().wait_stream(self._streams[0])
        return graph.replay

    def _run(self, waves: Sequence[Sequence[Call]]) -> None:
        main, *others = self._streams
        for first, *beside in waves:
            for stream, call in zip(others, beside, strict=False):
                stream.wait_stream(main)
                with torch.cuda.stream(stream):
                    call.run()
            first.run()
            for stream in others[: len(beside)]:
                main.wait_stream(stream)


def _waves(calls: Sequence[Call]) -> list[list[Call]]:
    """Neighbours that need nothing of each other, as a layer's queries, keys and values, fill the GPU together."""
    waves: list[list[Call]] = []
    for call in calls:
        if waves and len(waves[-1]) < BRANCHES and all(call.ignores(each) for each in waves[-1]):
            waves[-1].append(call)
        else:
            waves.append([call])
    return waves
