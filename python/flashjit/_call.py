"""Checks an attention call's arguments and brings them into the form that the library takes."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from flashjit import _options, _tensors
from flashjit._errors import InvalidArgument
from flashjit._expressions import MaskMod, ScoreMod, Window, finite_number
from flashjit._library import BACKWARD_FORMS, FP8_TYPES
from flashjit._options import Numbers, Sizes
from flashjit._plans import Request
from flashjit._tensors import Descale, Descales, aligned, check_tensor
from flashjit._trace import Trace

_HEAD_DIM_MULTIPLE = 8
_FP8_HEAD_DIM_MULTIPLE = 16


class Operands(NamedTuple):
    """The tensors that both passes read, apart from the expressions' inputs."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    sinks: Tensor | None


class Call(NamedTuple):
    request: Request
    operands: Operands
    inputs: list[Tensor]  # in the order of Variant.inputs
    numbers: Numbers
    value_head_dim: int  # before padding
    out_dtype: torch.dtype
    descales: Descales


def _padded(tensor: Tensor, head_dim: int) -> Tensor:
    extra = head_dim - tensor.shape[-1]
    return aligned(torch.nn.functional.pad(tensor, (0, extra)) if extra else tensor)


def _is_column_major(v: Tensor, layout: str, head_dim: int) -> bool:
    """Whether v is fp8 with its keys, not its vectors' elements, side by side, and can stay so."""
    if v.dtype not in FP8_TYPES or v.stride(-1) == 1 or v.shape[-1] != head_dim:
        return False
    return _tensors.is_aligned(v.transpose(-2 if layout == "bhsd" else -3, -1))


def _check_qkv(q: Tensor, k: Tensor, v: Tensor, layout: str) -> torch.dtype:
    """Checks what padding or copying would hide, and gives the output's type."""
    if layout not in _tensors.AXES:
        raise InvalidArgument(f"layout is {layout!r}; expected one of {list(_tensors.AXES)}")
    rank, axes = len(layout), _tensors.AXES[layout]
    check_tensor(q, "q", rank, axes, None)
    device = q.device
    check_tensor(k, "k", rank, axes, device)
    check_tensor(v, "v", rank, axes, device)
    return _tensors.output_type(q.dtype, k.dtype, v.dtype, cached=False)


def _packing(
    cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, q: Tensor, k: Tensor
) -> tuple[Tensor, Tensor]:
    if cu_seqlens_q is None:
        raise InvalidArgument("the layout 'thd' needs cu_seqlens_q")
    of_queries = _tensors.boundaries(cu_seqlens_q, "cu_seqlens_q", q.device)
    if cu_seqlens_k is not None:
        return of_queries, _tensors.boundaries(cu_seqlens_k, "cu_seqlens_k", q.device)
    if len(q) != len(k):
        raise InvalidArgument(f"q has {len(q)} tokens and k {len(k)}, so give cu_seqlens_k too")
    return of_queries, of_queries


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: str = "bshd",
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    deterministic: bool = False,
    softmax: str = "exp2",
    backward_form: str = "automatic",
    config: Mapping[str, int] | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    kernels: str = "automatic",
    allow_tf32: bool = False,
    *,
    check_bias: bool = True,
) -> Call:
    """Takes the arguments of `attention`. Copies that it makes are part of the autograd graph."""
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        layout = _options.packed_layout(layout)
    out_dtype = _check_qkv(q, k, v, layout)
    device, fp8 = q.device, q.dtype in FP8_TYPES
    if layout == "thd":
        cu_seqlens_q, cu_seqlens_k = _packing(cu_seqlens_q, cu_seqlens_k, q, k)
    sizes = _measure(q, k, v, layout, cu_seqlens_q)
    if backward_form not in BACKWARD_FORMS:
        raise InvalidArgument(
            f"backward_form is {backward_form!r}; expected one of {list(BACKWARD_FORMS)}"
        )

    multiple = _FP8_HEAD_DIM_MULTIPLE if fp8 else _HEAD_DIM_MULTIPLE
    dim = sizes.head_dim + -sizes.head_dim % multiple
    value_dim = sizes.value_head_dim + -sizes.value_head_dim % multiple
    operands = Operands(
        _padded(q, dim),
        _padded(k, dim),
        v if fp8 and _is_column_major(v, layout, value_dim) else _padded(v, value_dim),
        cu_seqlens_q,
        cu_seqlens_k,
        sinks,
    )
    descales = _tensors.descales(
        q_descale, k_descale, v_descale, sizes.batch, sizes.kv_heads, device
    )
    trace = Trace(device)
    # fmt: off
    variant, sources = _options.variant_of(
        trace, sizes, (q.dtype, k.dtype, v.dtype), (dim, value_dim), layout, causal, window,
        softcap, alibi_slopes, bias, sinks, score_mod, mask_mod, softmax,
        dropout=finite_number(dropout, "dropout"), check_bias=check_bias,
    )
    # fmt: on
    backward, input_gradients = _wanted_gradients(operands, trace.tensors, sources)
    if fp8:
        read = (q, k, v, sinks, *descales, *_options.differentiable(trace, sources))
        _tensors.refuse_gradients("attention in fp8", read)
    request = Request(
        variant,
        device,
        _options.planned_shape(sizes),
        backward,
        backward_form if backward else "automatic",
        backward and (bool(deterministic) or torch.are_deterministic_algorithms_enabled()),
        input_gradients,
        _options.overrides(config),
        kernels=_options.kernels_of(kernels),
        allow_tf32=bool(allow_tf32),
    )
    numbers = _options.numbers_of(trace, sizes, scale)
    return Call(
        request, operands, trace.tensors, numbers, sizes.value_head_dim, out_dtype, descales
    )


def _measure(q: Tensor, k: Tensor, v: Tensor, layout: str, cu_seqlens_q: Tensor | None) -> Sizes:
    if cu_seqlens_q is not None:
        batch = len(cu_seqlens_q) - 1
        (seq_q, heads, head_dim), (seq_k, kv_heads, key_dim) = q.shape, k.shape
    elif layout == "bshd":
        (batch, seq_q, heads, head_dim), (_, seq_k, kv_heads, key_dim) = q.shape, k.shape
    else:
        (batch, heads, seq_q, head_dim), (_, kv_heads, seq_k, key_dim) = q.shape, k.shape
    if key_dim != head_dim or head_dim == 0:
        raise InvalidArgument(
            f"q has the head size {head_dim} and k {key_dim}; they must be equal and positive"
        )
    return Sizes(batch, heads, kv_heads, seq_q, seq_k, head_dim, v.shape[-1], layout == "thd")


def _wanted_gradients(
    operands: Operands, inputs: list[Tensor], sources: int
) -> tuple[bool, tuple[int, ...]]:
    """Whether a backward pass may follow, and the places of the inputs that it serves."""
    if not torch.is_grad_enabled():
        return False, ()
    places = tuple([i for i, x in enumerate(inputs) if sources >> i & 1 and x.requires_grad])
    q, k, v, _, _, sinks = operands
    trained = q.requires_grad or k.requires_grad or v.requires_grad
    return trained or bool(places) or (sinks is not None and sinks.requires_grad), places
