"""CPU kernels in numba: float32 arithmetic over weights of any float width, or of 8 or 4 bits.

An instruction is a row of int64: an opcode, then addresses, sizes and strides. Each module has a function that
encodes an instruction from tensors, and a kernel that runs one thread's part of it.
"""
