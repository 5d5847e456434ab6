"""flashjit as an attention implementation of Hugging Face transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashjit._drop_ins import packing
from flashjit._drop_ins.compatible import MaskMod, attend_or_decode, both, check_mask, element_of
from flashjit._errors import InvalidArgument

__all__ = ["register"]

# transformers takes any name that contains "flash" for a version of FlashAttention, and loads that.
_NAME = "fjit"
_UNSUPPORTED = ("output_attentions", "head_mask", "indices", "block_indices")
# Models hand their own inputs and the loss's down through every layer. These are not for attention.
_PASSING_THROUGH = frozenset(
    """
    assistant_masks cache_position cross_attention_mask decoder_attention_mask decoder_input_ids
    decoder_inputs_embeds decoder_position_ids encoder_outputs full_text_row_masked_out_mask
    image_sizes input_ids inputs_embeds labels logits_to_keep max_length_k max_length_q max_seqlen
    mm_token_type_ids num_items_in_batch offset_mapping position_embeddings shift_labels
    special_tokens_mask t_cond token_type_ids
    """.split()  # noqa: SIM905
)
# Models whose layers, as they are built, have an `is_causal` that their masks overrule.
_MASK_DECIDES = (
    *("aimv2", "bigbird_pegasus", "diffusion_gemma", "git", "informer", "lightglue", "moonshine"),
    *("moonshine_streaming", "nllb_moe", "pegasus_x", "umt5", "videoprism"),
)


def register() -> str:
    """Registers flashjit with transformers, and returns the name for `attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _make_mask)
    return _NAME


class _Mask:
    """The model's own mask function, which is traced into the kernel and never made dense."""

    ndim = 4  # so that transformers takes it for a finished mask

    def __init__(self, shape: tuple[int, ...], is_causal: bool, has_overlay: bool) -> None:
        self.shape = shape
        self.is_causal = is_causal  # which kind of mask the model asked for
        self.has_overlay = has_overlay  # whether it added a pattern of its own
        self.causal = False  # aligned bottom-right, in place of `mask_mod`
        self.mask_mod: MaskMod = None
        self.padding: Tensor | None = None  # [batch, kv]
        self.restarts: bool | None = None  # whether positions do, once the host has looked


def _make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    use_vmap: bool = False,
    allow_is_bidirectional_skip: bool | None = None,  # given for bidirectional masks only
    **unused: Any,
) -> _Mask:
    from transformers.masking_utils import (
        bidirectional_mask_function,
        causal_mask_function,
        prepare_padding_mask,
    )

    if isinstance(attention_mask, _Mask):  # `generate` has made it beforehand, for a static cache
        return attention_mask
    mask = _Mask(
        (batch_size, 1, q_length, kv_length),
        is_causal=allow_is_bidirectional_skip is None
        and mask_function is not bidirectional_mask_function,
        has_overlay=use_vmap or getattr(mask_function, "__name__", "") == "or_mask",
    )
    if attention_mask is not None:
        padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
        assert padding is not None
        mask.padding = padding[:, kv_offset : kv_offset + kv_length]
    if mask_function is bidirectional_mask_function:
        return mask
    if isinstance(q_offset, Tensor):
        # A static cache advances this tensor in place before attention runs.
        q_offset = q_offset.reshape(1).clone()
    elif mask_function is causal_mask_function and q_offset + q_length == kv_offset + kv_length:
        mask.causal = True
        return mask
    mask.mask_mod = lambda b, h, q, kv: mask_function(b, h, q + q_offset, kv + kv_offset)
    return mask


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return any(_holds_tensor(entry) for entry in value)
    return isinstance(value, Tensor)


def _refuse_unknown(keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if name in _UNSUPPORTED and value is not None and value is not False:
            raise InvalidArgument(f'{name} is not supported; it needs attn_implementation="eager"')
        if name not in _PASSING_THROUGH and name not in packing.KEYWORDS and _holds_tensor(value):
            raise InvalidArgument(
                f"attention was given a tensor as {name}, which flashjit does not know; if the "
                'model needs it, use attn_implementation="eager", and otherwise leave it out'
            )


def _check_is_causal(module: torch.nn.Module, is_causal: bool, mask: _Mask) -> None:
    """Eager attention follows the mask and the flash path the layer, so no guess is safe."""
    if is_causal == mask.is_causal or mask.shape[2] == 1:
        return
    config = getattr(module, "config", None)
    if mask.is_causal:  # as in PaliGemma, whose overlay opens the prefix
        intended = mask.has_overlay and getattr(config, "use_bidirectional_attention", False)
    else:
        intended = mask.has_overlay or not getattr(config, "is_causal", True)
    if not intended and type(module).__module__.rpartition(".modeling_")[2] not in _MASK_DECIDES:
        raise InvalidArgument(
            f"a {type(module).__name__} has is_causal={is_causal}, but the model made a "
            f"{'causal' if mask.is_causal else 'bidirectional'} mask for it; choose with the "
            "model's configuration, such as config.is_causal = False, or give a mask of four axes"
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
    _refuse_unknown(others)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", None)
    scores_shape = (*query.shape[:3], key.shape[2])
    causal, window, mask_mod, padding, bias = False, None, None, None, position_bias
    if isinstance(attention_mask, _Mask):
        if attention_mask.shape[2:] != scores_shape[2:]:
            raise InvalidArgument(
                f"the model made a mask of shape {list(attention_mask.shape)} for scores of shape "
                f'{list(scores_shape)}; it needs attn_implementation="sdpa" or "eager"'
            )
        if is_causal is not None:
            _check_is_causal(module, bool(is_causal), attention_mask)
        causal, mask_mod = attention_mask.causal, attention_mask.mask_mod
        padding = attention_mask.padding
        by_positions = attention_mask.is_causal and _may_restart(attention_mask, others)
    elif attention_mask is None or attention_mask.ndim == 2:
        causal = by_positions = is_causal is None or bool(is_causal)
        window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        padding = None if attention_mask is None else attention_mask.bool()
    else:
        by_positions = False
        check_mask(attention_mask, "attention_mask", scores_shape)
        if attention_mask.dtype == torch.bool:
            mask_mod = element_of(attention_mask[(None,) * (4 - attention_mask.ndim)])
        else:
            bias = attention_mask if bias is None else bias + attention_mask

    if padding is not None:
        is_token = padding.to(query.device)
        check_mask(is_token[:, None, None], "attention_mask", scores_shape)
        mask_mod = both(mask_mod, lambda b, h, q, kv: is_token[b, kv])
    packed = packing.given(others, scores_shape, query.device)
    if packed is None and by_positions:
        packed = packing.by_positions(others, scores_shape, padding, query.device)
    mask_mod = both(mask_mod, packed)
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


def _may_restart(mask: _Mask, others: dict[str, Any]) -> bool:
    """Keeps training without padding or packing on the plain causal kernel.

    There transformers has just waited for the device itself, to look at the same positions.
    """
    from transformers.utils import is_tracing

    if mask.padding is not None or others.get("use_cache") is not False or is_tracing():
        return True
    if mask.restarts is None:
        mask.restarts = packing.positions_restart(others, mask.shape)
    return mask.restarts
