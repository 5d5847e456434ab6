"""Checks an attention call's arguments and brings them into the form that the library takes."""

import torch
from torch import Tensor

from flashjit._calls import block_lists, checks, head_sizes
from flashjit._calls.checks import Tensors, cast, check_tensor
from flashjit._calls.options import (
    AttentionOptions,
    checked_options,
    finite_number,
    layout_of,
    one_of,
)
from flashjit._calls.request import Checked, Request, Sizes, describe
from flashjit._errors import InvalidArgument
from flashjit._native.library import FP8_TYPES
from flashjit._native.memory import ALIGNMENT_BYTES, aligned, is_aligned

# A call's tensors are these members of the library's struct, and then the expressions' inputs.
MEMBERS = (
    *("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"),
    *("q_descale", "k_descale", "v_descale"),
    *block_lists.BlockLists._fields,
    "sinks",
)
PARAMETERS: dict[str, str] = {}  # the names that differ in the public function
FIRST_INPUT = len(MEMBERS)
SINKS = MEMBERS.index("sinks")
_LISTS = MEMBERS.index("indices")
_FULL_INDICES = MEMBERS.index("full_indices")

_BACKWARD_FORMS = ("automatic", "fused", "split")


def autocast(tensors: Tensors) -> Tensors:
    q, k, v = tensors[:3]
    dtype = checks.autocast_type(q)
    if dtype is None:
        return tensors
    return (cast(q, dtype), cast(k, dtype), cast(v, dtype), *tensors[3:])


def output_type(tensors: Tensors) -> torch.dtype:
    q, k, v = tensors[:3]
    return checks.result_type(q.dtype, k.dtype, v.dtype, cached=False)


def _layout(options: AttentionOptions, tensors: Tensors) -> str:
    return layout_of(options.layout, tensors[3] is not None or tensors[4] is not None)


def measure(options: AttentionOptions, tensors: Tensors) -> Sizes:
    q, k, v, cu_seqlens_q = tensors[:4]
    layout = _layout(options, tensors)
    if layout == "thd":
        batch = cu_seqlens_q.shape[0] - 1
        (seq_q, heads, head_dim), (seq_k, kv_heads, key_dim) = q.shape, k.shape
    elif layout == "bshd":
        (batch, seq_q, heads, head_dim), (_, seq_k, kv_heads, key_dim) = q.shape, k.shape
    else:
        (batch, heads, seq_q, head_dim), (_, kv_heads, seq_k, key_dim) = q.shape, k.shape
    if key_dim != head_dim or head_dim == 0:
        raise InvalidArgument(
            f"q has the head size {head_dim} and k {key_dim}; they must be equal and positive"
        )
    return Sizes(batch, heads, kv_heads, seq_q, seq_k, head_dim, v.shape[-1], layout)


def _padded(tensor: Tensor, size: int) -> Tensor:
    missing = size - tensor.shape[-1]
    return tensor if missing == 0 else torch.nn.functional.pad(tensor, (0, missing))


def checked(options: AttentionOptions, tensors: Tensors) -> tuple[AttentionOptions, Tensors]:
    """Copies that it makes are part of the autograd graph."""
    (q, k, v), packing, factors, rest = (
        tensors[:3],
        tensors[3:5],
        tensors[5:_LISTS],
        tensors[SINKS:],
    )
    lists = tensors[_LISTS:SINKS]
    layout = one_of(_layout(options, tensors), "layout", checks.AXES)
    rank, axes = len(layout), checks.AXES[layout]
    check_tensor(q, "q", rank, axes, None)
    check_tensor(k, "k", rank, axes, q.device)
    check_tensor(v, "v", rank, axes, q.device)
    output_type(tensors)
    checks.check_optional(sinks=rest[0], alibi_slopes=rest[1], bias=rest[2])
    if layout == "thd":
        packing = checks.packing(packing, "cu_seqlens_k", q.device)
        if packing[1] is None and q.shape[0] != k.shape[0]:
            raise InvalidArgument(f"q has {len(q)} tokens and k {len(k)}, so give cu_seqlens_k too")
    sizes = measure(options, tensors)
    factors = checks.descales(factors, (sizes.batch, sizes.kv_heads), q.device)
    if options.block_q:
        lists = block_lists.checked(lists, layout == "thd", q.device)
    head_dim, value_head_dim = head_sizes.padded(
        sizes.head_dim, sizes.value_head_dim, q.dtype in FP8_TYPES, options.values_in_keys
    )
    if options.scale is None and sizes.head_dim != head_dim:
        options = options._replace(scale=sizes.head_dim**-0.5)
    options = checked_options(
        options,
        dropout=finite_number(options.dropout, "dropout"),
        deterministic=bool(options.deterministic),
        backward_form=one_of(options.backward_form, "backward_form", _BACKWARD_FORMS),
    )
    padded = (_padded(q, head_dim), _padded(k, head_dim), _padded(v, value_head_dim))
    return options, (*padded, *packing, *factors, *lists, *rest)


def _is_column_major(v: Tensor, layout: str) -> bool:
    """Whether v is fp8 with its keys, not its vectors' elements, side by side, and can stay so."""
    if v.dtype not in FP8_TYPES or v.stride(-1) == 1:
        return False
    return is_aligned(v.transpose(-2 if layout == "bhsd" else -3, -1))


def placed(options: AttentionOptions, tensors: Tensors) -> Tensors:
    q, k, v, *rest = tensors
    return aligned(q), aligned(k), v if _is_column_major(v, options.layout) else aligned(v), *rest


def as_the_library_sees(values_in_keys: bool, tensors: Tensors) -> Tensors:
    return (*tensors[:2], None, *tensors[3:]) if values_in_keys else tensors


def placement(tensors: Tensors) -> int:
    bits: int = tensors[0].data_ptr() | tensors[1].data_ptr() | tensors[2].data_ptr()
    return bits % ALIGNMENT_BYTES


def gradients(options: AttentionOptions, tensors: Tensors, trained: int) -> int:
    """Which of the trained places get a gradient."""
    wanted = checks.wanted_gradients(trained, FIRST_INPUT, options.sources)
    if tensors[0].dtype in FP8_TYPES:
        checks.refuse_gradients("attention in fp8", tensors, wanted)
    return wanted


def request_of(call: Checked[AttentionOptions], wanted: int, check_bias: bool = True) -> Request:
    options, tensors, numbers = call
    if not wanted:
        options = options._replace(deterministic=False, backward_form="automatic")
    elif torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    sizes, passes = measure(options, tensors), ["forward", "backward"] if wanted else ["forward"]
    seen = as_the_library_sees(options.values_in_keys, tensors)
    request = describe((options, seen, numbers), FIRST_INPUT, sizes, passes, check_bias)
    if trained := [name for name, x in request.bindings.inputs.items() if wanted >> x.place & 1]:
        request.entry["input_gradients"] = trained
    if options.block_q:
        request.entry["full_blocks"] = tensors[_FULL_INDICES] is not None
    return request
