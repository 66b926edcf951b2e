"""Where a model's large weights go, and the products through which its modules reach them."""

import enum
from dataclasses import dataclass, field

import torch

from tensorherd.worker.engine.backends.backend import Matrix, Routed
from tensorherd.worker.engine.model.attention import current_run
from tensorherd.worker.engine.recording.tape import opaque


class Exchange(enum.Enum):
    """What the tensor ranks do with their slices' products."""

    SUM = enum.auto()
    GATHER = enum.auto()
    GATHER_ON_FIRST = enum.auto()


@dataclass(eq=False)
class Slot:
    """One matrix, or one for each expert. `rows` and `columns` are the outputs and inputs that this rank keeps."""

    outputs: int
    inputs: int
    transposed: bool = False
    """It is stored as [inputs, outputs]."""
    rows: tuple[range, ...] = field(init=False)
    columns: range = field(init=False)
    exchange: Exchange | None = None
    matrices: list[Matrix] | None = None
    routed: Routed | None = None

    def __post_init__(self) -> None:
        self.rows, self.columns = (range(self.outputs),), range(self.inputs)

    @property
    def width(self) -> int:
        return sum(map(len, self.rows))

    def own_bias(self, bias: torch.Tensor) -> torch.Tensor:
        """[..., outputs]. Of products that are summed, the first rank's has it."""
        kept = torch.cat([bias[..., each.start : each.stop] for each in self.rows], dim=-1)
        return torch.zeros_like(kept) if self.columns.start else kept

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None, live: torch.Tensor | None) -> torch.Tensor:
        """Until it has its matrix it returns zeros."""
        if self.matrices is None:
            if x.shape[-1] != len(self.columns):
                raise ValueError(f"a matrix of {len(self.columns)} inputs is given {x.shape[-1]}")
            return x.new_zeros(*x.shape[:-1], self.outputs if self.exchange else self.width)
        product = self.matrices[0].multiply(x, bias, live)
        return exchanged(self.exchange, product, self.outputs, live) if self.exchange else product

    def look_up(self, indices: torch.Tensor, live: torch.Tensor | None) -> torch.Tensor:
        assert self.matrices
        if not self.exchange:
            return self.matrices[0].rows(indices)
        own = (indices - self.rows[0].start).clamp(0, self.width - 1)
        found = self.matrices[0].rows(own) * (own + self.rows[0].start == indices)[..., None]
        return exchanged(Exchange.SUM, found, self.inputs, live)


def exchanged(exchange: Exchange, own: torch.Tensor, outputs: int, live: torch.Tensor | None) -> torch.Tensor:
    """own [..., this rank's outputs] to [..., outputs]. Rows from `live[0]` on are padding, and stay here."""
    out = torch.empty((*own.shape[:-1], outputs), dtype=own.dtype, device=own.device)
    return opaque(_exchange, out, own.reshape(-1, own.shape[-1]), out.view(-1, outputs), exchange, live)


def _exchange(_: object, own: torch.Tensor, out: torch.Tensor, exchange: Exchange, live: torch.Tensor | None) -> None:
    group, count = current_run.get().group, len(own) if live is None else min(int(live), len(own))
    assert group
    if count < len(own):
        out[count:] = 0
        own, out = own[:count], out[:count]
    if exchange is Exchange.SUM and count:
        group.all_reduce(out.copy_(own))
    elif count and (parts := (group.all_gather if exchange is Exchange.GATHER else group.gather)(own)):
        torch.cat(parts, dim=1, out=out)
