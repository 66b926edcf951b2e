"""Kernels for a GPU, in Triton, which comes only with torch's build for CUDA.

None depends on the host's view of the batch, so a CUDA graph can hold them. Each launcher writes to its first argument.
"""
