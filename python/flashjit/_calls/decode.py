"""Attention over a KV cache."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from flashjit._calls import block_lists
from flashjit._calls.checks import Descale
from flashjit._calls.options import MaskMod, ScoreMod, Window, overrides, window_sides
from flashjit._calls.out import filled
from flashjit._calls.passes import DECODE
from flashjit._calls.results import with_row_numbers
from flashjit._pytorch import routes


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
    indices: Tensor | None = None,
    block_size: block_lists.BlockSize | None = None,
    num_splits: int = 0,
    batch_invariant: bool = False,
    check: bool = False,
    return_lse: bool = False,
    return_max_score: bool = False,
    out: Tensor | None = None,
    softmax: str = "exp2",
    config: Mapping[str, int] | None = None,
    kernels: str = "automatic",
    allow_tf32: bool = False,
) -> Any:
    """Appends `k_new` and `v_new`, if given, and attends to each request's whole cache.

    Returns as `attention` does. It has no gradients, never copies a cache, and reads all
    tensors on their device, so a CUDA graph follows their contents. Options not listed here are
    those of `attention`.

    Args:
        q: [requests, queries, heads, dim], or as `layout` says.
        k_cache, v_cache: [slots, capacity, kv_heads, dim], or with `page_table`
            [pages, page size, kv_heads, dim]. In q's type, or fp8.
        lengths: [requests], the rows in use before the append; not updated. By default, all.
        slots: [requests], where each request lies in a contiguous cache.
        left_padding: [requests], each one's first row.
        page_table: [requests, pages for each].
        k_new, v_new: laid out as q, and written to the cache from row `lengths` on.
        rotary_cos, rotary_sin: [positions, rotated size / 2]; rotate q and `k_new`.
        rotary_interleaved: pairs are neighbours, not the two halves.
        rotary_advance_queries: else all of a request's queries are at its first new position.
        layout: "bshd", "bhsd", "thd" for packed queries, or "bsghd" for heads in groups.
        cu_seqlens_q, cu_seqlens_new: [requests + 1] boundaries in a packed q, and in the new rows.
        value_head_dim: without `v_cache`, the values are this many leading elements of the keys.
        indices, block_size: a list for each query, so the size is (1, n).
        num_splits: how many blocks share a request's keys; 0 is automatic.
        batch_invariant: a request's bits depend on nothing but the request.
        check: first waits for the device, and refuses lengths, slots, pages and indices outside the
            cache, and an append onto a row that a request reads.
    """
    block_q = block_kv = 0
    if indices is not None or block_size is not None:
        block_q, block_kv, indices = block_lists.spelled(indices, block_size)[:3]
    left, right = (-1, -1) if window is None else window_sides(window)
    names, values = ((), ()) if config is None else overrides(config)
    # fmt: off
    options = (  # as in DecodeOptions
        layout, causal, left, right, scale, softcap, softmax, names, values, kernels, allow_tf32,
        return_max_score, value_head_dim, rotary_interleaved, rotary_advance_queries, num_splits,
        batch_invariant, check, block_q, block_kv,
    )
    tensors = (  # as in decode_checks.MEMBERS
        q, k_cache, v_cache, k_new, v_new, lengths, slots, left_padding, page_table, cu_seqlens_q,
        cu_seqlens_new, rotary_cos, rotary_sin, q_descale, k_descale, v_descale, indices,
        sinks, alibi_slopes, bias,
    )
    # fmt: on
    given = routes.call(DECODE, options, tensors, score_mod, mask_mod, return_lse, out)
    result = given[0] if out is None else filled(out, given[0])
    return with_row_numbers(result, given, return_lse) if return_lse or len(given) > 3 else result


def precompile_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor | None = None, **options: Any
) -> None:
    """Compiles and loads all that `decode` would need for these arguments, and appends nothing."""
    arguments = {"q": q, "k_cache": k_cache, "v_cache": v_cache, **options}
    DECODE.prepared(routes.from_keywords(DECODE, decode, arguments))
