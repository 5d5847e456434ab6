"""Checks a decoding call's arguments and brings them into the form that the library takes."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashjit import _options, _tensors
from flashjit._errors import InvalidArgument
from flashjit._expressions import MaskMod, ScoreMod, Window
from flashjit._options import Numbers, Sizes
from flashjit._plans import Decoding, Request
from flashjit._tensors import Descale, aligned, check_tensor, indices
from flashjit._trace import Trace

_MAX_SPLITS = 256
# Of q and the new rows, and of the cache.
_AXES = {
    "bshd": (_tensors.AXES["bshd"], "[slot or page, row, kv_head, dim]"),
    "bhsd": (_tensors.AXES["bhsd"], "[slot or page, kv_head, row, dim]"),
    "thd": (_tensors.AXES["thd"], "[slot or page, row, kv_head, dim]"),
    "bsghd": ("[batch, seq, group, head, dim]", "[slot or page, row, group, head, dim]"),
}


class DecodeCall(NamedTuple):
    request: Request
    q: Tensor
    tensors: tuple[Tensor | None, ...]  # the members of DecodeArguments, from k to sin
    inputs: list[Tensor]  # in the order of Variant.inputs
    numbers: Numbers
    out_shape: tuple[int, ...]  # in the caller's layout
    out_dtype: torch.dtype
    halves: bool
    fixed_queries: bool


def _whole_number(value: Any, name: str, least: int, most: int) -> int:
    whole = not isinstance(value, bool) and isinstance(value, (int, numbers.Integral))
    if not whole or not least <= int(value) <= most:
        raise InvalidArgument(f"{name} is {value!r}; expected an integer from {least} to {most}")
    return int(value)


def _ungrouped(tensor: Tensor, name: str, q: Tensor) -> Tensor:
    """A view of each group's one head."""
    groups, heads = tensor.shape[2:4]
    if groups != q.shape[2] or heads not in (1, q.shape[3]) or (heads > 1 and tensor.stride(3)):
        raise InvalidArgument(
            f"{name} has the shape {list(tensor.shape)} and the strides {list(tensor.stride())}; "
            f"expected q's {q.shape[2]} groups, each one head that may be expanded with stride 0"
        )
    return tensor.select(3, 0)


def _cache(tensor: Tensor, name: str, layout: str, q: Tensor) -> Tensor:
    """Never a copy. The library refuses strides that it cannot read, and says which it can."""
    check_tensor(tensor, name, max(len(layout), 4), _AXES[layout][1], q.device)
    return _ungrouped(tensor, name, q) if layout == "bsghd" else tensor


def _new_rows(tensor: Tensor, name: str, layout: str, q: Tensor, cache: Tensor) -> Tensor:
    check_tensor(tensor, name, len(layout), _AXES[layout][0], q.device)
    if tensor.dtype not in (cache.dtype, q.dtype):
        _tensors.refuse_fnuz(tensor.dtype, name)
        raise InvalidArgument(
            f"{name} has the type {tensor.dtype}; expected the cache's, {cache.dtype}, or q's"
        )
    return aligned(_ungrouped(tensor, name, q) if layout == "bsghd" else tensor)


def _rotary_table(table: Tensor, name: str, device: torch.device) -> Tensor:
    check_tensor(table, name, 2, "[positions, rotated size / 2]", device)
    if table.dtype not in _tensors.FLOAT_TYPES:
        raise InvalidArgument(
            f"{name} has the type {table.dtype}; expected bfloat16, float16 or float32"
        )
    return table if table.stride(1) == 1 else table.contiguous()


def _values(k: Tensor, v: Tensor | None, value_head_dim: int | None) -> tuple[Tensor | None, int]:
    """V's own cache, or None if V is the front of K, and V's head size."""
    if v is None:
        if value_head_dim is None:
            raise InvalidArgument(
                "there is no v_cache; give it, or value_head_dim if the values are the front of "
                "the keys, as in MLA"
            )
        return None, _whole_number(value_head_dim, "value_head_dim", 1, k.shape[-1])
    dim = v.shape[-1]
    if value_head_dim not in (None, dim):
        raise InvalidArgument(f"value_head_dim is {value_head_dim!r}, but v_cache's is {dim}")
    in_keys = (
        dim < k.shape[-1]
        and (v.data_ptr(), v.dtype, v.stride()) == (k.data_ptr(), k.dtype, k.stride())
        and v.shape[:-1] == k.shape[:-1]
    )
    return None if in_keys else v, dim


def _measure(
    q: Tensor,
    k: Tensor,
    value_head_dim: int,
    layout: str,
    cu_seqlens_q: Tensor | None,
    page_table: Tensor | None,
) -> Sizes:
    """`seq_k` is the most keys that a request can have."""
    if cu_seqlens_q is not None:
        batch = cu_seqlens_q.shape[0] - 1
        (seq_q, heads, head_dim), (_, rows, kv_heads, key_dim) = q.shape, k.shape
    elif layout == "bshd":
        (batch, seq_q, heads, head_dim), (_, rows, kv_heads, key_dim) = q.shape, k.shape
    else:
        (batch, heads, seq_q, head_dim), (_, kv_heads, rows, key_dim) = q.shape, k.shape
    if key_dim != head_dim or head_dim == 0:
        raise InvalidArgument(
            f"q has the head size {head_dim} and k_cache {key_dim}; they must be equal and positive"
        )
    capacity = rows if page_table is None else rows * page_table.shape[1]
    return Sizes(batch, heads, kv_heads, seq_q, capacity, head_dim, value_head_dim, layout == "thd")


def _per_request(
    given: Tensor | int | None, name: str, requests: int, most: int, device: torch.device
) -> Tensor | None:
    """A plain number is known on the host, so it is always checked against `most`."""
    if given is None:
        return None
    if not isinstance(given, Tensor) and isinstance(given, numbers.Number):
        value = _whole_number(given, name, 0, most)
        return torch.full((requests,), value, dtype=torch.int32, device=device)
    return indices(given, name, 1, "[requests]", device)


def describe(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None = None,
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
    softmax: str = "exp2",
    config: Mapping[str, int] | None = None,
    kernels: str = "automatic",
    allow_tf32: bool = False,
) -> DecodeCall:
    """Takes the arguments of `decode`."""
    if cu_seqlens_q is not None or cu_seqlens_new is not None:
        layout = _options.packed_layout(layout)
    if layout not in _AXES:
        raise InvalidArgument(f"layout is {layout!r}; expected one of {list(_AXES)}")
    check_tensor(q, "q", len(layout), _AXES[layout][0], None)
    device, rows_shape = q.device, q.shape[:-1]
    k = _cache(k_cache, "k_cache", layout, q)
    v = None if v_cache is None else _cache(v_cache, "v_cache", layout, q)
    v, value_head_dim = _values(k, v, value_head_dim)
    dtypes = q.dtype, k.dtype, k.dtype if v is None else v.dtype
    out_dtype = _tensors.output_type(*dtypes, cached=True)
    if k_new is not None:
        k_new = _new_rows(k_new, "k_new", layout, q, k)
    if v_new is not None:
        v_new = _new_rows(v_new, "v_new", layout, q, k if v is None else v)
    if layout == "bsghd":
        q, layout = q.flatten(2, 3), "bshd"
    elif layout == "thd":
        if cu_seqlens_q is None:
            raise InvalidArgument("the layout 'thd' needs cu_seqlens_q")
        cu_seqlens_q = _tensors.boundaries(cu_seqlens_q, "cu_seqlens_q", device)
        if cu_seqlens_new is not None:
            cu_seqlens_new = _tensors.boundaries(cu_seqlens_new, "cu_seqlens_new", device)
    if page_table is not None:
        page_table = indices(page_table, "page_table", 2, "[requests, pages for each]", device)
    sizes = _measure(q, k, value_head_dim, layout, cu_seqlens_q, page_table)
    new_rows = 0 if k_new is None or sizes.packed else k_new.shape[layout.index("s")]

    trace = Trace(device)
    # fmt: off
    tensors = (
        k, v,
        _per_request(lengths, "lengths", sizes.batch, sizes.seq_k - new_rows, device),
        None if slots is None else indices(slots, "slots", 1, "[requests]", device),
        _per_request(left_padding, "left_padding", sizes.batch, sizes.seq_k, device),
        page_table, k_new, v_new, cu_seqlens_q, cu_seqlens_new, sinks,
        *_tensors.descales(q_descale, k_descale, v_descale, sizes.batch, sizes.kv_heads, device),
        None if rotary_cos is None else _rotary_table(rotary_cos, "rotary_cos", device),
        None if rotary_sin is None else _rotary_table(rotary_sin, "rotary_sin", device),
    )
    variant, sources = _options.variant_of(
        trace, sizes, dtypes, (sizes.head_dim, value_head_dim), layout, causal, window, softcap,
        alibi_slopes, bias, sinks, score_mod, mask_mod, softmax, values_in_keys=v is None,
    )
    _tensors.refuse_gradients("decode", (q, *tensors, *_options.differentiable(trace, sources)))
    request = Request(
        variant, device, _options.planned_shape(sizes), False, "automatic", False, (),
        _options.overrides(config),
        Decoding(_whole_number(num_splits, "num_splits", 0, _MAX_SPLITS), bool(batch_invariant)),
        _options.kernels_of(kernels), bool(allow_tf32),
    )
    return DecodeCall(
        request, aligned(q), tensors, trace.tensors, _options.numbers_of(trace, sizes, scale),
        (*rows_shape, value_head_dim), out_dtype,
        not rotary_interleaved, not rotary_advance_queries,
    )
    # fmt: on
