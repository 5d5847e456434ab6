"""The options that `attention` and `decode` share, as a variant and the numbers of a call."""

import operator
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from flashjit import _expressions as expressions
from flashjit._errors import InvalidArgument
from flashjit._expressions import MaskMod, ScoreMod, Window, finite_number
from flashjit._library import DTYPE_NAMES, KERNELS
from flashjit._plans import Variant
from flashjit._proxy import trace_score
from flashjit._tensors import FLOAT_TYPES, check_tensor
from flashjit._trace import Trace


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    seq_q: int
    seq_k: int
    head_dim: int
    value_head_dim: int
    packed: bool


class Numbers(NamedTuple):
    """The plain values of a call."""

    scale: float
    scalars: list[float]  # in the order of Variant.scalars
    lse_shape: tuple[int, ...]


def packed_layout(layout: str) -> str:
    """Boundaries turn the default layout into the packed one."""
    if layout in ("bhsd", "bsghd"):
        raise InvalidArgument(f"cu_seqlens describe the layout 'thd', but layout is {layout!r}")
    return "thd" if layout == "bshd" else layout


def _bucket(extent: int) -> int:
    return 1 << (extent - 1).bit_length() if extent > 1 else 1


def planned_shape(sizes: Sizes) -> tuple[int, int, int, int, int]:
    """Plans are made for powers of two, so that changing lengths need few of them."""
    batch, heads, kv_heads, seq_q, seq_k, _, _, _ = sizes
    return _bucket(batch), heads, kv_heads, _bucket(seq_q), _bucket(seq_k)


def numbers_of(trace: Trace, sizes: Sizes, scale: float | None) -> Numbers:
    factor = sizes.head_dim**-0.5 if scale is None else finite_number(scale, "scale")
    return Numbers(factor, trace.values, (sizes.batch, sizes.heads, sizes.seq_q)[sizes.packed :])


def kernels_of(kernels: str) -> str:
    if not isinstance(kernels, str) or kernels not in KERNELS:
        raise InvalidArgument(f"kernels is {kernels!r}; expected one of {list(KERNELS)}")
    return kernels


def overrides(config: Mapping[str, int] | None) -> tuple[tuple[str, int], ...]:
    if config is None:
        return ()
    try:
        entries = sorted((name, operator.index(value)) for name, value in config.items())
        if all(name.isprintable() and abs(value) < 2**31 for name, value in entries):
            return tuple(entries)
    except (AttributeError, TypeError):
        pass
    raise InvalidArgument(f"config is {config!r}; expected a dict of names and 32-bit integers")


def _check_sinks(sinks: Tensor, heads: int, device: torch.device) -> None:
    check_tensor(sinks, "sinks", 1, f"[{heads}]", device)
    if sinks.dtype not in FLOAT_TYPES or len(sinks) != heads:
        raise InvalidArgument(
            f"sinks is {sinks.dtype} of shape {list(sinks.shape)}; expected bfloat16, float16 or "
            f"float32 of shape [{heads}], one for each query head"
        )


def _score_text(
    trace: Trace,
    sizes: Sizes,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    bias: Tensor | None,
    score_mod: ScoreMod | None,
    check_bias: bool,
) -> tuple[str, int]:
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


def variant_of(
    trace: Trace,
    sizes: Sizes,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    head_dims: tuple[int, int],
    layout: str,
    causal: bool,
    window: Window | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    score_mod: ScoreMod | None,
    mask_mod: MaskMod | None,
    softmax: str,
    *,
    dropout: float = 0.0,
    check_bias: bool = True,
    values_in_keys: bool = False,
) -> tuple[Variant, int]:
    """The variant, and the bits of the trace's inputs that its scores have a gradient for."""
    if sinks is not None:
        _check_sinks(sinks, sizes.heads, trace.device)
    score, sources = _score_text(trace, sizes, softcap, alibi_slopes, bias, score_mod, check_bias)
    mask = expressions.mask_text(trace, causal, window, mask_mod)
    variant = Variant(
        DTYPE_NAMES[dtypes[0]],
        DTYPE_NAMES[dtypes[1]],
        DTYPE_NAMES[dtypes[2]],
        values_in_keys,
        *head_dims,
        layout,
        mask,
        score,
        softmax,
        sinks is not None,
        dropout,
        tuple(trace.inputs),
        tuple(trace.scalars),
    )
    return variant, sources


def differentiable(trace: Trace, sources: int) -> list[Tensor]:
    return [x for place, x in enumerate(trace.tensors) if sources >> place & 1]
