"""Checks an attention call's arguments and brings them into the form that the library takes."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashjit import _expressions as expressions
from flashjit._errors import InvalidArgument
from flashjit._expressions import MaskMod, ScoreMod, Window, finite_number
from flashjit._library import BACKWARD_FORMS, DTYPE_NAMES
from flashjit._plans import Request, Variant
from flashjit._proxy import trace_score
from flashjit._trace import Trace

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_AXES = {
    "bshd": "[batch, seq, head, dim]",
    "bhsd": "[batch, head, seq, dim]",
    "thd": "[token, head, dim]",
}
_HEAD_DIM_MULTIPLE = 8
_ALIGNMENT_BYTES = 16


class Operands(NamedTuple):
    """The tensors that both passes read, apart from the expressions' inputs."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    sinks: Tensor | None


class Numbers(NamedTuple):
    """The plain values of a call."""

    scale: float
    scalars: list[float]  # in the order of Variant.scalars
    lse_shape: tuple[int, ...]


class Call(NamedTuple):
    request: Request
    operands: Operands
    inputs: list[Tensor]  # in the order of Variant.inputs
    numbers: Numbers
    value_head_dim: int  # before padding


def aligned(tensor: Tensor) -> Tensor:
    """The tensor itself if the kernels can read its vectors where they lie, else a copy."""
    *outer, last = tensor.stride()
    size = tensor.element_size()
    bits = tensor.data_ptr() | (outer[0] | outer[1] | outer[-1]) * size
    if last == 1 and bits % _ALIGNMENT_BYTES == 0 and 0 not in outer:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _padded(tensor: Tensor, head_dim: int) -> Tensor:
    extra = -head_dim % _HEAD_DIM_MULTIPLE
    return aligned(torch.nn.functional.pad(tensor, (0, extra)) if extra else tensor)


def _bucket(extent: int) -> int:
    """Plans are made for powers of two, so that changing lengths need few of them."""
    return 1 << (extent - 1).bit_length() if extent > 1 else 1


def _check_tensor(
    tensor: Any, name: str, rank: int, axes: str, device: torch.device | None
) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidArgument(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.ndim != rank:
        raise InvalidArgument(f"{name} has the shape {list(tensor.shape)}; expected {axes}")
    if device is not None and tensor.device != device:
        raise InvalidArgument(f"{name} is on {tensor.device}, but q is on {device}")


def _check_qkv(q: Tensor, k: Tensor, v: Tensor, layout: str) -> torch.device:
    """Checks what padding or copying would hide. The library checks the rest."""
    if layout not in _AXES:
        raise InvalidArgument(f"layout is {layout!r}; expected one of {list(_AXES)}")
    rank, axes = len(layout), _AXES[layout]
    _check_tensor(q, "q", rank, axes, None)
    device, dtype = q.device, q.dtype
    _check_tensor(k, "k", rank, axes, device)
    _check_tensor(v, "v", rank, axes, device)
    if dtype not in _FLOAT_TYPES or k.dtype != dtype or v.dtype != dtype:
        raise InvalidArgument(
            f"q, k and v have the types {dtype}, {k.dtype} and {v.dtype}; expected all to be "
            "bfloat16, or all float16, or all float32"
        )
    return device


def _boundaries(cu_seqlens: Any, name: str, device: torch.device) -> Tensor:
    _check_tensor(cu_seqlens, name, 1, "[sequences + 1]", device)
    if cu_seqlens.dtype not in (torch.int32, torch.int64) or len(cu_seqlens) == 0:
        raise InvalidArgument(
            f"{name} is {cu_seqlens.dtype} of shape {list(cu_seqlens.shape)}; "
            "expected int32 or int64 of shape [sequences + 1]"
        )
    result: Tensor = cu_seqlens.to(torch.int32).contiguous()
    return result


def _packing(
    cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, q: Tensor, k: Tensor
) -> tuple[Tensor, Tensor]:
    if cu_seqlens_q is None:
        raise InvalidArgument("the layout 'thd' needs cu_seqlens_q")
    of_queries = _boundaries(cu_seqlens_q, "cu_seqlens_q", q.device)
    if cu_seqlens_k is not None:
        return of_queries, _boundaries(cu_seqlens_k, "cu_seqlens_k", q.device)
    if len(q) != len(k):
        raise InvalidArgument(f"q has {len(q)} tokens and k {len(k)}, so give cu_seqlens_k too")
    return of_queries, of_queries


def _check_sinks(sinks: Tensor, heads: int, device: torch.device) -> None:
    _check_tensor(sinks, "sinks", 1, f"[{heads}]", device)
    if sinks.dtype not in _FLOAT_TYPES or len(sinks) != heads:
        raise InvalidArgument(
            f"sinks is {sinks.dtype} of shape {list(sinks.shape)}; expected bfloat16, float16 or "
            f"float32 of shape [{heads}], one for each query head"
        )


def _overrides(config: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
    try:
        entries = sorted((name, operator.index(value)) for name, value in config.items())
        if all(name.isprintable() and abs(value) < 2**31 for name, value in entries):
            return tuple(entries)
    except (AttributeError, TypeError):
        pass
    raise InvalidArgument(f"config is {config!r}; expected a dict of names and 32-bit integers")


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
    *,
    check_bias: bool = True,
) -> Call:
    """Takes the arguments of `attention`. Copies that it makes are part of the autograd graph."""
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        layout = _packed_layout(layout)
    device = _check_qkv(q, k, v, layout)
    if layout == "thd":
        cu_seqlens_q, cu_seqlens_k = _packing(cu_seqlens_q, cu_seqlens_k, q, k)
    sizes = _measure(q, k, v, layout, cu_seqlens_q)
    if sinks is not None:
        _check_sinks(sinks, sizes.heads, device)
    if backward_form not in BACKWARD_FORMS:
        raise InvalidArgument(
            f"backward_form is {backward_form!r}; expected one of {list(BACKWARD_FORMS)}"
        )

    trace = Trace(device)
    score, sources = _score_text(trace, sizes, softcap, alibi_slopes, bias, score_mod, check_bias)
    mask = expressions.mask_text(trace, causal, window, mask_mod)
    variant = Variant(
        DTYPE_NAMES[q.dtype],
        sizes.head_dim + -sizes.head_dim % _HEAD_DIM_MULTIPLE,
        sizes.value_head_dim + -sizes.value_head_dim % _HEAD_DIM_MULTIPLE,
        layout,
        mask,
        score,
        softmax,
        sinks is not None,
        finite_number(dropout, "dropout"),
        tuple(trace.inputs),
        tuple(trace.scalars),
    )
    operands = Operands(
        _padded(q, sizes.head_dim),
        _padded(k, sizes.head_dim),
        _padded(v, sizes.value_head_dim),
        cu_seqlens_q,
        cu_seqlens_k,
        sinks,
    )
    backward, input_gradients = _wanted_gradients(operands, trace.tensors, sources)
    request = Request(
        variant,
        device,
        (
            _bucket(sizes.batch),
            sizes.heads,
            sizes.kv_heads,
            _bucket(sizes.seq_q),
            _bucket(sizes.seq_k),
        ),
        backward,
        backward_form if backward else "automatic",
        backward and (bool(deterministic) or torch.are_deterministic_algorithms_enabled()),
        input_gradients,
        () if config is None else _overrides(config),
    )
    factor = sizes.head_dim**-0.5 if scale is None else finite_number(scale, "scale")
    lse_shape = (sizes.batch, sizes.heads, sizes.seq_q)[sizes.packed :]
    numbers = Numbers(factor, trace.values, lse_shape)
    return Call(request, operands, trace.tensors, numbers, sizes.value_head_dim)


class _Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    seq_q: int
    seq_k: int
    head_dim: int
    value_head_dim: int
    packed: bool


def _packed_layout(layout: str) -> str:
    """Boundaries turn the default layout into the packed one."""
    if layout == "bhsd":
        raise InvalidArgument("cu_seqlens describe the layout 'thd', but layout is 'bhsd'")
    return "thd" if layout == "bshd" else layout


def _measure(q: Tensor, k: Tensor, v: Tensor, layout: str, cu_seqlens_q: Tensor | None) -> _Sizes:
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
    return _Sizes(batch, heads, kv_heads, seq_q, seq_k, head_dim, v.shape[-1], layout == "thd")


def _score_text(
    trace: Trace,
    sizes: _Sizes,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    bias: Tensor | None,
    score_mod: ScoreMod | None,
    check_bias: bool,
) -> tuple[str, int]:
    """The score function, and the bits of the inputs that it has a gradient for."""
    score = expressions.SCORE
    if softcap is not None:
        score = expressions.with_softcap(trace, score, softcap)
    if alibi_slopes is not None:
        score = expressions.with_alibi(trace, score, alibi_slopes, sizes.batch, sizes.heads)
    if bias is not None:
        if sizes.packed:
            raise InvalidArgument(
                "bias needs the layout 'bshd' or 'bhsd'; with packed sequences, index it in a "
                "score_mod, as in score + bias[b, h, q, kv]"
            )
        extents = (sizes.batch, sizes.heads, sizes.seq_q, sizes.seq_k)
        score = expressions.with_bias(trace, score, bias, extents if check_bias else None)
    if score_mod is not None:
        score = trace_score(trace, score_mod, score)
    return trace.finish(score.text), score.sources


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
