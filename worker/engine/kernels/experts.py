"""Products in which each row goes by the matrix of the expert that was chosen for it."""

from typing import Any

import numba
import numpy as np
import torch

from tensorherd.worker.engine.kernels import matmul
from tensorherd.worker.engine.kernels import vectors as v
from tensorherd.worker.engine.kernels.panels import COLUMNS
from tensorherd.worker.engine.kernels.vectors import FIELDS, Instruction, Opcode, floats, integers, kernel

GATHERED = 48
"""Rows of one expert that are multiplied at once."""
_OWN = 15
"""The fields before this are those of a product."""


def encode(
    out: torch.Tensor, x: torch.Tensor, chosen: torch.Tensor, table: torch.Tensor, live: torch.Tensor, *first: Any
) -> Instruction:
    """out [tokens, choices, outputs]; x [tokens, inputs] or [tokens, choices, inputs]; chosen [tokens, choices].

    `table` has the addresses of each expert's panels, scales and bias, and `first` the weights of one of them.
    """
    product = matmul.encode(out, x, table, live, *first)
    product[0], product[6] = Opcode.EXPERTS, GATHERED
    assert len(product) == _OWN
    return [*product, chosen.data_ptr(), *chosen.shape, len(table), chosen.shape[1] if x.ndim == 2 else 1]


def scratch_floats(instruction: Instruction) -> int:
    return matmul.scratch_floats(instruction) + 2 * (FIELDS + GATHERED) + GATHERED * (instruction[7] + instruction[8])


@kernel
def multiply(instruction: Any, part: int, parts: int, scratch: int) -> None:
    out, x, table, inputs, outputs = (
        floats(instruction[1]),
        instruction[2],
        integers(instruction[4]),
        instruction[7],
        instruction[8],
    )
    chosen, choices, repeats = integers(instruction[_OWN]), instruction[_OWN + 2], instruction[_OWN + 4]
    live, count = min(integers(instruction[5])[0], instruction[_OWN + 1]) * choices, -(-outputs // COLUMNS)
    first, end = count * part // parts * COLUMNS, min(count * (part + 1) // parts * COLUMNS, outputs)
    product, rows = numba.carray(integers(scratch), FIELDS, np.int64), integers(scratch + 8 * FIELDS)
    gathered = scratch + 8 * (FIELDS + GATHERED)
    made = gathered + 4 * GATHERED * inputs
    for at in range(_OWN):
        product[at] = instruction[at]
    product[1], product[2], product[5] = (
        made,
        gathered,
        scratch + 8 * 6,
    )  # Its own count of rows says how many are live.
    for row in range(instruction[_OWN + 1] * choices):
        if row >= live or not 0 <= chosen[row] < instruction[_OWN + 3]:
            for at in range(first, end):
                out[row * outputs + at] = 0
    for expert in range(instruction[_OWN + 3]):
        product[3], product[10], product[4] = table[3 * expert], table[3 * expert + 1], table[3 * expert + 2]
        found = 0
        for row in range(live):
            if chosen[row] == expert:
                v.copy(gathered + 4 * found * inputs, x + 4 * (row // repeats) * inputs, inputs)
                rows[found], found = row, found + 1
            if found == GATHERED or (found and row == live - 1):
                product[6] = found
                matmul.matmul(product, part, parts, made + 4 * GATHERED * outputs)
                for at in range(found):
                    v.copy(
                        instruction[1] + 4 * (rows[at] * outputs + first),
                        made + 4 * (at * outputs + first),
                        end - first,
                    )
                found = 0
