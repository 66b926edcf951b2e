"""Replays a tape on a GPU: all that lies between two pieces of opaque Python is one CUDA graph."""

from collections.abc import Sequence

import torch

from tensorherd.worker.engine.recording.fusion import Kernels
from tensorherd.worker.engine.recording.replay import Call
from tensorherd.worker.engine.recording.tape import Kind, Unrecordable


class Graphs:
    """The graphs of one stage never run at once, so they share their memory."""

    joined = frozenset(Kind) - {Kind.OPAQUE}

    def __init__(self, device: torch.device, kernels: Kernels) -> None:
        self.kernels, self._memory = kernels, torch.empty(0, dtype=torch.uint8, device=device)
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def memory(self, size: int) -> torch.Tensor:
        """Earlier replays keep the smaller blocks, so each is at least twice the last."""
        if size > len(self._memory):
            self._memory = self._memory.new_zeros(max(size, 2 * len(self._memory)))
        return self._memory

    def join(self, calls: Sequence[Call]) -> Call:
        """`torch.cuda.graph` would empty the allocator's cache for each of a step's many graphs."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                for call in calls:  # Triton compiles, and cuBLAS takes its memory, which neither may while captured.
                    call()
                self._stream.synchronize()
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    for call in calls:
                        call()
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            first = error.__context__ or error  # Ending a capture that has failed raises too.
            if isinstance(first, torch.OutOfMemoryError):
                raise first from None
            raise Unrecordable(f"a failed CUDA graph: {first}") from None
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
        return graph.replay
