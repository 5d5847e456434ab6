"""flashjit as an attention implementation of Hugging Face transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashjit._compatible import MaskMod, attend_or_decode, both, check_mask, element_of
from flashjit._errors import InvalidArgument

__all__ = ["register"]

# transformers takes any name that contains "flash" for a version of FlashAttention, and loads that.
_NAME = "fjit"
# Other keywords that a model passes down have no bearing on attention.
_UNSUPPORTED = ("output_attentions", "head_mask", "indices", "block_indices")


def register() -> str:
    """Registers flashjit with transformers, and returns the name for `attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _make_mask)
    return _NAME


class _Mask:
    """The model's own mask function, which is traced into the kernel and never made dense."""

    ndim = 4  # so that transformers takes it for a finished mask

    def __init__(
        self, shape: tuple[int, ...], causal: bool, mask_mod: MaskMod, padding: Tensor | None
    ) -> None:
        self.shape = shape
        self.causal = causal  # aligned bottom-right
        self.mask_mod = mask_mod
        self.padding = padding  # [batch, kv]


def _make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    **unused: Any,
) -> _Mask:
    from transformers.masking_utils import (
        bidirectional_mask_function,
        causal_mask_function,
        prepare_padding_mask,
    )

    if isinstance(attention_mask, _Mask):  # `generate` has made it beforehand, for a static cache
        return attention_mask
    padding = None
    if attention_mask is not None:
        padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
        assert padding is not None
        padding = padding[:, kv_offset : kv_offset + kv_length]
    shape = (batch_size, 1, q_length, kv_length)
    if mask_function is bidirectional_mask_function:
        return _Mask(shape, False, None, padding)
    if isinstance(q_offset, Tensor):
        # A static cache advances this tensor in place before attention runs.
        first = q_offset.reshape(1).clone()
        return _Mask(
            shape,
            False,
            lambda b, h, q, kv: mask_function(b, h, q + first, kv + kv_offset),
            padding,
        )
    aligned = q_offset + q_length == kv_offset + kv_length
    if mask_function is causal_mask_function and aligned:
        return _Mask(shape, True, None, padding)
    return _Mask(
        shape, False, lambda b, h, q, kv: mask_function(b, h, q + q_offset, kv + kv_offset), padding
    )


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, head, seq, dim], and gives [batch, seq, head, dim] and no weights."""
    for name in _UNSUPPORTED:
        if others.get(name) is not None and others[name] is not False:
            raise InvalidArgument(f'{name} is not supported; it needs attn_implementation="eager"')
    scores_shape = (*query.shape[:3], key.shape[2])
    causal, window, mask_mod, padding, bias = False, None, None, None, position_bias
    if isinstance(attention_mask, _Mask):
        if attention_mask.shape[2:] != scores_shape[2:]:
            raise InvalidArgument(
                f"the model made a mask of shape {list(attention_mask.shape)} for scores of shape "
                f'{list(scores_shape)}; it needs attn_implementation="sdpa" or "eager"'
            )
        causal, mask_mod = attention_mask.causal, attention_mask.mask_mod
        padding = attention_mask.padding
    elif attention_mask is None or attention_mask.ndim == 2:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        padding = None if attention_mask is None else attention_mask.bool()
    else:
        check_mask(attention_mask, "attention_mask", scores_shape)
        if attention_mask.dtype == torch.bool:
            mask_mod = element_of(attention_mask[(None,) * (4 - attention_mask.ndim)])
        else:
            bias = attention_mask if bias is None else bias + attention_mask

    if padding is not None:
        padding = padding[:, None, None].to(query.device)
        check_mask(padding, "attention_mask", scores_shape)
        mask_mod = both(mask_mod, element_of(padding))
    if others.get("cu_seq_lens_q") is not None:
        mask_mod = both(mask_mod, _same_sequence(others, scores_shape, query.device))
    elif padding is None and isinstance(attention_mask, _Mask):
        mask_mod = both(mask_mod, _same_run_of_positions(others, scores_shape))
    if query.dtype != value.dtype or key.dtype != value.dtype:  # from float32 norms or rotations
        query, key = query.to(value.dtype), key.to(value.dtype)
    options = {"deterministic": True} if others.get("deterministic") and query.requires_grad else {}
    out = attend_or_decode(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        "bshd",
        dropout,
        scale=scaling,
        causal=causal,
        window=window,
        mask_mod=mask_mod,
        softcap=softcap,
        bias=bias,
        sinks=s_aux,
        **options,
    )
    return out.contiguous(), None


def _same_sequence(others: dict[str, Any], shape: tuple[int, ...], device: Any) -> MaskMod:
    """For a batch packed by `cu_seq_lens_q` and `cu_seq_lens_k`, which run through all its rows."""
    batch, _, seq_q, seq_k = shape
    if seq_q != seq_k:
        raise InvalidArgument(
            f"cu_seq_lens_q is for self-attention without earlier keys, but there are {seq_q} "
            f"queries and {seq_k} keys"
        )
    tokens = torch.arange(batch * seq_q, device=device).view(batch, seq_q)

    def numbers(edges: Tensor) -> Tensor:
        return torch.bucketize(tokens, edges.to(device), right=True, out_int32=True)

    edges_q, edges_k = others["cu_seq_lens_q"], others.get("cu_seq_lens_k")
    of_q = numbers(edges_q)
    of_k = of_q if edges_k is None or edges_k is edges_q else numbers(edges_k)
    return lambda b, h, q, kv: of_q[b, q] == of_k[b, kv]


def _same_run_of_positions(others: dict[str, Any], shape: tuple[int, ...]) -> MaskMod:
    """For one row that is packed by positions restarting at 0, as transformers' flash path has it.

    The model's mask function sees to that only if there is no cache, not even an empty one.
    """
    batch, _, seq_q, seq_k = shape
    positions = others.get("position_ids")
    if others.get("use_cache") is False or positions is None or batch != 1:
        return None
    if seq_q != seq_k or positions.shape != (1, seq_q):
        return None
    numbers = (positions[0] == 0).cumsum(0, dtype=torch.int32)
    return lambda b, h, q, kv: numbers[q] == numbers[kv]
