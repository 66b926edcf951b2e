"""Our kernels for the two functions in which the recurrent layers of Qwen3-Next and its kin spend their time.

transformers looks those up in the model's own module, as it does its kernels from the Hub. Ours serve only flat
batches in float32 on a CPU, so the proof compares them with the originals.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from transformers.activations import ACT2FN

from tensorherd.worker.engine.model.attention import current_run


@numba.njit(cache=True, nogil=True, fastmath={"contract", "reassoc", "nsz"})  # type: ignore[untyped-decorator]
def _scan(out: Any, state: Any, query: Any, key: Any, value: Any, decay: Any, beta: Any, normalise: bool) -> None:
    """state [heads, key size, value size] is updated in place; the others are [tokens, heads, ...]."""
    heads, size, width = state.shape
    delta = np.empty(width, np.float32)
    for head in range(heads):
        for token in range(len(out)):
            own, memory, read = head // (heads // key.shape[1]), state[head], out[token, head]
            q, k, fading = query[token, own], key[token, own], np.exp(decay[token, head])
            q_scale, k_scale = np.float32(size**-0.5), np.float32(1)
            if normalise:
                q_scale /= np.sqrt((q * q).sum() + np.float32(1e-6))
                k_scale /= np.sqrt((k * k).sum() + np.float32(1e-6))
            delta[:], read[:] = 0, 0
            for row in range(size):
                line, weight = memory[row], k[row] * k_scale * fading
                for at in range(width):
                    delta[at] += line[at] * weight
            for at in range(width):
                delta[at] = (value[token, head, at] - delta[at]) * beta[token, head]
            for row in range(size):
                line, weight, asking = memory[row], k[row] * k_scale, q[row] * q_scale
                for at in range(width):
                    line[at] = line[at] * fading + weight * delta[at]
                    read[at] += line[at] * asking


def _delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """[1, tokens, heads, size] each; `g` and `beta` have no size."""
    if initial_state is None:
        state = torch.zeros(1, value.shape[2], key.shape[3], value.shape[3])
    else:
        state = initial_state.contiguous() if output_final_state else initial_state.clone()
    out = torch.empty(value.shape)
    arrays = (np.ascontiguousarray(each.numpy()[0]) for each in (out, state, query, key, value, g, beta))
    _scan(*arrays, use_qk_l2norm_in_kernel)
    return out, state if output_final_state else None


@numba.njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _slide(out: Any, x: Any, state: Any, weight: Any) -> None:
    kept, taps = state.shape[1], weight.shape[1]
    for channel in range(len(x)):
        total = x[channel] * weight[channel, taps - 1]
        for at in range(1, taps):
            total += state[channel, kept - at] * weight[channel, taps - 1 - at]
        for at in range(kept - 1):
            state[channel, at] = state[channel, at + 1]
        out[channel], state[channel, kept - 1] = total, x[channel]


def _convolve(
    hidden_states: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    """One token: [1, channels, 1], after the state [1, channels, tokens]."""
    out = torch.empty(hidden_states.shape)
    _slide(out.numpy()[0, :, 0], hidden_states.numpy()[0, :, 0], conv_state.numpy()[0], weight.detach().numpy())
    out = out if bias is None else out + bias[:, None]
    return out if activation is None else ACT2FN[activation](out)


def _is_delta_rule(*args: Any, **options: Any) -> bool:
    decay = args[3] if args[3:] else options["g"]
    return len(args) <= 5 and decay.ndim == 3 and options.get("cu_seqlens") is None


def _is_one_token(x: torch.Tensor, *args: Any, **options: Any) -> bool:
    return x.shape[2:] == (1,) and len(args) + len(options) <= 4 and args[0].shape[2] >= max(args[1].shape[1] - 1, 1)


_SWAPS: dict[str, tuple[Callable[..., Any], Callable[..., bool]]] = {
    "torch_chunk_gated_delta_rule": (_delta_rule, _is_delta_rule),
    "torch_recurrent_gated_delta_rule": (_delta_rule, _is_delta_rule),
    "causal_conv1d_update": (_convolve, _is_one_token),
}


def _either(theirs: Callable[..., Any], name: str, *args: Any, **options: Any) -> Any:
    (ours, fits), run = _SWAPS[name], current_run.get(None)
    plain = all(
        each.is_cpu and each.dtype == torch.float32 for each in (*args, *options.values()) if torch.is_tensor(each)
    )
    if run and run.pages and run.batch and plain and fits(*args, **options):
        return ours(*args, **options)
    return theirs(*args, **options)


def swap_in_kernels(mixer: torch.nn.Module) -> None:
    source = sys.modules[type(mixer).__module__]
    for name in _SWAPS:
        if (theirs := getattr(source, name, None)) and getattr(theirs, "func", None) is not _either:
            setattr(source, name, functools.partial(_either, theirs, name))
