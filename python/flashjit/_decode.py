"""Attention over a KV cache."""

import ctypes
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flashjit import _launch, _library
from flashjit._errors import InvalidArgument
from flashjit._expressions import MaskMod, ScoreMod, Window
from flashjit._kv_cache import DecodeCall, describe
from flashjit._library import DecodeArguments, library, write_tensors
from flashjit._plans import Plan, is_capturing, plan_for
from flashjit._tensors import Descale

_TENSORS = DecodeArguments.q.offset


def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None = None,
    *,
    lengths: Tensor | int | None = None,
    slots: Tensor | None = None,
    left_padding: Tensor | int | None = None,
    page_table: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = True,
    rotary_advance_queries: bool = True,
    layout: str = "bshd",
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_new: Tensor | None = None,
    value_head_dim: int | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    num_splits: int = 0,
    batch_invariant: bool = False,
    check: bool = False,
    return_lse: bool = False,
    softmax: str = "exp2",
    config: Mapping[str, int] | None = None,
    kernels: str = "automatic",
    allow_tf32: bool = False,
) -> Any:
    """Appends `k_new` and `v_new`, if given, and attends to each request's whole cache.

    Returns `out`, or `(out, lse)`. It has no gradients, never copies a cache, and reads all
    tensors on their device, so a CUDA graph follows their contents. Options not listed here are
    those of `attention`.

    Args:
        q: [requests, queries, heads, dim], or as `layout` says.
        k_cache, v_cache: [slots, capacity, kv_heads, dim], or with `page_table`
            [pages, page size, kv_heads, dim]. In q's type, or fp8.
        lengths: [requests], the rows in use before the append; not updated. By default, all.
        slots: [requests], where each request lies in a contiguous cache.
        left_padding: [requests], each one's first row in a contiguous cache.
        page_table: [requests, pages for each]. The page size is a power of two.
        k_new, v_new: laid out as q, and written to the cache from row `lengths` on.
        rotary_cos, rotary_sin: [positions, rotated size / 2]; rotate q and `k_new`.
        rotary_interleaved: pairs are neighbours, not the two halves.
        rotary_advance_queries: else all of a request's queries are at its first new position.
        layout: "bshd", "bhsd", "thd" for packed queries, or "bsghd" for heads in groups.
        cu_seqlens_q, cu_seqlens_new: [requests + 1] boundaries in a packed q, and in the new rows.
        value_head_dim: without `v_cache`, the values are this many leading elements of the keys.
        num_splits: how many blocks share a request's keys; 0 is automatic.
        batch_invariant: a request's bits depend on nothing but the request.
        check: first waits for the device, and refuses lengths, slots and pages outside the cache.
    """
    # fmt: off
    call = describe(
        q, k_cache, v_cache, lengths, slots, left_padding, page_table, k_new, v_new, rotary_cos,
        rotary_sin, rotary_interleaved, rotary_advance_queries, layout, cu_seqlens_q,
        cu_seqlens_new, value_head_dim, q_descale, k_descale, v_descale, causal, window, scale,
        softcap, alibi_slopes, bias, sinks, score_mod, mask_mod, num_splits, batch_invariant,
        softmax, config, kernels, allow_tf32,
    )
    # fmt: on
    out, lse = _run(plan_for(call.request), call, return_lse, check)
    if k_new is not None:  # so that autograd notices if it has saved the cache for another use
        torch.autograd.graph.increment_version([k_cache, k_cache if v_cache is None else v_cache])
    return (out, lse) if return_lse else out


def _run(plan: Plan, call: DecodeCall, with_lse: bool, check: bool) -> tuple[Tensor, Tensor | None]:
    device, c = call.request.device, library()
    out = torch.empty(*call.out_shape, dtype=call.out_dtype, device=device)
    lse = _launch.allocate_lse(call.numbers, device) if with_lse else None
    ungrouped = out.flatten(2, 3) if len(call.out_shape) == len("bsghd") else out
    arguments = DecodeArguments()
    write_tensors(arguments, _TENSORS, call.q, ungrouped, lse, *call.tensors)
    arguments.halves, arguments.fixed_queries = call.halves, call.fixed_queries
    _launch.fill_numbers(arguments, plan, call.inputs, call.numbers)
    if check:
        if is_capturing(device):
            raise InvalidArgument(
                "check=True waits for the device, which a CUDA graph cannot capture; check in a "
                "call outside the capture"
            )
        stream = _launch.current_stream(device)
        _library.check(c.flashjit_check_cache(plan.handle, ctypes.addressof(arguments), stream))
    _launch.run(
        c.flashjit_decode_workspace_bytes, c.flashjit_decode, plan.handle, arguments, device
    )
    return out, lse


def precompile_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor | None = None, **options: Any
) -> None:
    """Compiles and loads all that `decode` would need for these arguments, and appends nothing."""
    options.pop("return_lse", None)
    options.pop("check", None)
    plan_for(describe(q, k_cache, v_cache, **options).request)
