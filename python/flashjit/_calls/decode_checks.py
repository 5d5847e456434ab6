"""Checks a decoding call's arguments and brings them into the form that the library takes."""

import numbers

import torch
from torch import Tensor

from flashjit._calls import block_lists, checks
from flashjit._calls.checks import AXES, Tensors, cast, check_tensor, indices
from flashjit._calls.options import DecodeOptions, checked_options, layout_of, one_of, whole_number
from flashjit._calls.request import Sizes
from flashjit._calls.values import is_front
from flashjit._errors import InvalidArgument
from flashjit._native.memory import ALIGNMENT_BYTES, aligned, is_aligned

# A call's tensors are these members of the library's struct, and then the expressions' inputs.
MEMBERS = (
    *("q", "k", "v", "k_new", "v_new", "lengths", "slots", "left_padding", "page_table"),
    *("cu_seqlens_q", "cu_seqlens_new", "cos", "sin", "q_descale", "k_descale", "v_descale"),
    *("indices", "sinks"),
)
PARAMETERS = {"k": "k_cache", "v": "v_cache", "cos": "rotary_cos", "sin": "rotary_sin"}
FIRST_INPUT = len(MEMBERS)
K_NEW = MEMBERS.index("k_new")
_PAGE_TABLE = MEMBERS.index("page_table")

_MAX_SPLITS = 256
# Of q and the new rows, and of the cache.
_AXES = {
    "bshd": (AXES["bshd"], "[slot or page, row, kv_head, dim]"),
    "bhsd": (AXES["bhsd"], "[slot or page, kv_head, row, dim]"),
    "thd": (AXES["thd"], "[slot or page, row, kv_head, dim]"),
    "bsghd": ("[batch, seq, group, head, dim]", "[slot or page, row, group, head, dim]"),
}


def autocast(tensors: Tensors) -> Tensors:
    """A cache is never copied, so unless it is fp8 the other tensors take its type."""
    q, k, v, k_new, v_new = tensors[:5]
    dtype = checks.autocast_type(q)
    if dtype is None:
        return tensors
    if isinstance(k, Tensor) and k.dtype in checks.FLOAT_TYPES:
        dtype = k.dtype
    return (cast(q, dtype), k, v, cast(k_new, dtype), cast(v_new, dtype), *tensors[5:])


def _check_rows(tensor: Tensor, name: str, layout: str, q: Tensor, cached: bool) -> None:
    """Of a cache, or new ones. The library refuses strides that it cannot read, and says why."""
    rank = max(len(layout), 4) if cached else len(layout)
    check_tensor(tensor, name, rank, _AXES[layout][1 if cached else 0], q.device)
    if layout != "bsghd":
        return
    groups, heads = tensor.shape[2:4]
    if groups != q.shape[2] or heads not in (1, q.shape[3]) or (heads > 1 and tensor.stride(3)):
        raise InvalidArgument(
            f"{name} has the shape {list(tensor.shape)} and the strides {list(tensor.stride())}; "
            f"expected q's {q.shape[2]} groups, each one head that may be expanded with stride 0"
        )


def _check_new_rows(tensor: Tensor, name: str, layout: str, q: Tensor, cache: Tensor) -> None:
    _check_rows(tensor, name, layout, q, cached=False)
    if tensor.dtype not in (cache.dtype, q.dtype):
        checks.refuse_fnuz(tensor.dtype, name)
        raise InvalidArgument(
            f"{name} has the type {tensor.dtype}; expected the cache's, {cache.dtype}, or q's"
        )


def _rotary_table(table: Tensor, name: str, device: torch.device) -> Tensor:
    check_tensor(table, name, 2, "[positions, rotated size / 2]", device)
    if table.dtype not in checks.FLOAT_TYPES:
        raise InvalidArgument(
            f"{name} has the type {table.dtype}; expected bfloat16, float16 or float32"
        )
    return table if table.stride(1) == 1 else table.contiguous()


def _value_head_dim(k: Tensor, v: Tensor | None, given: int | None) -> int:
    if v is None:
        if given is None:
            raise InvalidArgument(
                "there is no v_cache; give it, or value_head_dim if the values are the front of "
                "the keys, as in MLA"
            )
        return whole_number(given, "value_head_dim", 1, k.shape[-1])
    if given is not None and given != v.shape[-1]:
        raise InvalidArgument(f"value_head_dim is {given!r}, but v_cache's is {v.shape[-1]}")
    return v.shape[-1]


def output_type(tensors: Tensors) -> torch.dtype:
    q, k, v = tensors[:3]
    return checks.result_type(q.dtype, k.dtype, k.dtype if v is None else v.dtype, cached=True)


def _layout(options: DecodeOptions, tensors: Tensors) -> str:
    cu_seqlens_q, cu_seqlens_new = tensors[_PAGE_TABLE + 1 : _PAGE_TABLE + 3]
    return layout_of(options.layout, cu_seqlens_q is not None or cu_seqlens_new is not None)


def measure(options: DecodeOptions, tensors: Tensors) -> Sizes:
    """Without groups. `seq_k` is the most keys that a request can have."""
    q, k, v = tensors[:3]
    page_table, cu_seqlens_q = tensors[_PAGE_TABLE : _PAGE_TABLE + 2]
    layout, rows, kv_heads = _layout(options, tensors), k.shape[1], k.shape[2]
    if layout == "thd":
        batch, seq_q, heads = cu_seqlens_q.shape[0] - 1, q.shape[0], q.shape[1]
    elif layout == "bhsd":
        (batch, heads, seq_q, _), rows, kv_heads = q.shape, kv_heads, rows
    else:
        batch, seq_q, heads = q.shape[:3]
        if layout == "bsghd":
            layout, heads = "bshd", heads * q.shape[3]
    head_dim, key_dim = q.shape[-1], k.shape[-1]
    if key_dim != head_dim or head_dim == 0:
        raise InvalidArgument(
            f"q has the head size {head_dim} and k_cache {key_dim}; they must be equal and positive"
        )
    capacity = rows if page_table is None else rows * page_table.shape[1]
    value_head_dim = _value_head_dim(k, v, options.value_head_dim)
    return Sizes(batch, heads, kv_heads, seq_q, capacity, head_dim, value_head_dim, layout)


def _per_request(
    given: Tensor | int | None, name: str, requests: int, most: int, device: torch.device
) -> Tensor | None:
    """A plain number is known on the host, so it is always checked against `most`."""
    if given is None:
        return None
    if not isinstance(given, Tensor) and isinstance(given, (int, torch.SymInt, numbers.Number)):
        value = whole_number(given, name, 0, most)
        return torch.full((requests,), value, dtype=torch.int32, device=device)
    return indices(given, name, 1, "[requests]", device)


def checked(options: DecodeOptions, tensors: Tensors) -> tuple[DecodeOptions, Tensors]:
    q, k, v, k_new, v_new, lengths, slots, left_padding, page_table, *rest = tensors
    cu_seqlens_q, cu_seqlens_new, cos, sin, q_descale, k_descale, v_descale, lists, *rest = rest
    packing: Tensors = cu_seqlens_q, cu_seqlens_new
    layout = one_of(_layout(options, tensors), "layout", _AXES)
    check_tensor(q, "q", len(layout), _AXES[layout][0], None)
    device = q.device
    _check_rows(k, "k_cache", layout, q, cached=True)
    if v is not None:
        _check_rows(v, "v_cache", layout, q, cached=True)
    output_type(tensors)
    checks.check_optional(sinks=rest[0], alibi_slopes=rest[1], bias=rest[2])
    if k_new is not None:
        _check_new_rows(k_new, "k_new", layout, q, k)
    if v_new is not None:
        _check_new_rows(v_new, "v_new", layout, q, k if v is None else v)
    if layout == "thd":
        packing = checks.packing(packing, "cu_seqlens_new", device)
    if page_table is not None:
        page_table = indices(page_table, "page_table", 2, "[requests, pages for each]", device)
    if options.block_q > 1:
        raise InvalidArgument(
            f"block_size is {options.block_q, options.block_kv}, but decode takes lists only for "
            "single queries; expected (1, n), or look the blocks up in a mask_mod"
        )
    sizes = measure(options, tensors)
    new_rows = 0 if k_new is None or layout == "thd" else k_new.shape[layout.index("s")]
    options = checked_options(
        options,
        value_head_dim=None if options.value_head_dim is None else sizes.value_head_dim,
        rotary_interleaved=bool(options.rotary_interleaved),
        rotary_advance_queries=bool(options.rotary_advance_queries),
        num_splits=whole_number(options.num_splits, "num_splits", 0, _MAX_SPLITS),
        batch_invariant=bool(options.batch_invariant),
        check=bool(options.check),
    )
    return options, (
        *(q, k, v, k_new, v_new),
        _per_request(lengths, "lengths", sizes.batch, sizes.seq_k - new_rows, device),
        None if slots is None else indices(slots, "slots", 1, "[requests]", device),
        _per_request(left_padding, "left_padding", sizes.batch, sizes.seq_k, device),
        *(page_table, *packing),
        None if cos is None else _rotary_table(cos, "rotary_cos", device),
        None if sin is None else _rotary_table(sin, "rotary_sin", device),
        *checks.descales((q_descale, k_descale, v_descale), (sizes.batch, sizes.kv_heads), device),
        *block_lists.checked((lists,), layout == "thd", device),
        *rest,
    )


def check_gradients(options: DecodeOptions, tensors: Tensors, trained: int) -> None:
    checks.refuse_gradients(
        "decode", tensors, checks.wanted_gradients(trained, FIRST_INPUT, options.sources)
    )


def placed(options: DecodeOptions, tensors: Tensors) -> Tensors:
    """A cache is never copied."""
    q, k, v, *new_rows = tensors[:5]
    if options.layout != "bsghd":
        q, new_rows = aligned(q), [x if x is None else aligned(x) for x in new_rows]
    else:
        heads = q.flatten(2, 3)
        if heads.data_ptr() != q.data_ptr() or not is_aligned(heads):
            q = q.clone(memory_format=torch.contiguous_format)
        new_rows = [
            x if x is None or is_aligned(x.select(3, 0)) else aligned(x.select(3, 0)).unsqueeze(3)
            for x in new_rows
        ]
    return q, k, v, *new_rows, *tensors[5:]


def placement(tensors: Tensors) -> tuple[int, bool]:
    q, k, v, k_new, v_new = tensors[:5]
    bits = q.data_ptr()
    if k_new is not None:
        bits |= k_new.data_ptr()
    if v_new is not None:
        bits |= v_new.data_ptr()
    return bits % ALIGNMENT_BYTES, v is not None and v.data_ptr() == k.data_ptr()


def as_the_library_sees(layout: str, tensors: Tensors) -> Tensors:
    """Views at the same addresses: without groups, and without a v that is the front of k."""
    q, k, v, k_new, v_new = tensors[:5]
    if layout == "bsghd":
        q = q.flatten(2, 3)
        k, v, k_new, v_new = (x if x is None else x.select(3, 0) for x in (k, v, k_new, v_new))
    is_inside = v is None or (v.shape[-1] < k.shape[-1] and is_front(v, k))
    return q, k, None if is_inside else v, k_new, v_new, *tensors[5:]
