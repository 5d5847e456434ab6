"""flashjit as an attention implementation of Hugging Face transformers."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from flashjit._drop_ins import continuous, latent, packing, selection, sequence_parallel
from flashjit._drop_ins.compatible import attend_or_decode, both, check_mask, element_of
from flashjit._drop_ins.flex import mask_of, options_of
from flashjit._drop_ins.model_mask import ModelMask, make_mask
from flashjit._errors import InvalidArgument

__all__ = ["keep_latent", "register", "shard_batch"]

# transformers takes any name that contains "flash" for a version of FlashAttention, and loads that.
_NAME = "fjit"
_UNSUPPORTED = ("output_attentions", "head_mask")
_KNOWN = (*packing.KEYWORDS, *selection.KEYWORDS, *continuous.KEYWORDS)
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
    *("aimv2", "bigbird_pegasus", "bridgetower", "diffusion_gemma", "git", "informer", "umt5"),
    *("lightglue", "moonshine", "moonshine_streaming", "nllb_moe", "pegasus_x", "videoprism"),
    "phi4_multimodal",
)
_OTHER_IMPLEMENTATIONS = ("sdpa", "flash_attn", "flex_attn", "attention_backend")
# Files of models that claim none of those, so that nothing has ever read their layers' `is_causal`.
_only_eager: set[str] = set()


def register() -> str:
    """Registers flashjit with transformers, and returns the name for `attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, make_mask)
    continuous.enable(_NAME, _attention)
    choose = PreTrainedModel.get_correct_attn_implementation
    if not hasattr(choose, "checks_for_flashjit"):
        PreTrainedModel.get_correct_attn_implementation = _checking_models(choose)
    return _NAME


def shard_batch(
    model: torch.nn.Module,
    input_ids: Tensor,
    *,
    position_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    labels: Tensor | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The arguments of a causal language model for this rank's share of a batch.

    Every rank of the group passes the same whole batch. Its rows are laid end to end without their
    padding, and a document ends wherever `position_ids` do not rise by one. The mean of the ranks'
    losses is the batch's, so their gradients are averaged as in data parallelism.

    Args:
        labels: not shifted. The first of each document is left out.
        options: `group`, `schedule` and `ulysses_degree`, as for `flashjit.distributed.Sharding`.
    """
    given = input_ids, position_ids, attention_mask, labels
    return sequence_parallel.shard_batch(model, _NAME, *given, options)


def keep_latent(model: torch.nn.Module) -> None:
    """Has a model with MLA and lists of keys attend to its latent keys, and cache only those.

    Its results stay the same. Under another `attn_implementation` it does as before.
    """
    layers = [
        x for x in model.modules() if hasattr(x, "expand_kv") and _family(x) in latent.FAMILIES
    ]
    if not layers:
        raise InvalidArgument(
            f"a {type(model).__name__} has no layer that keep_latent knows; expected a model of "
            f"the type {', '.join(latent.FAMILIES)}"
        )
    for layer in layers:
        latent.patch(layer, _NAME)


def _checking_models(choose: Callable[..., str]) -> Callable[..., str]:
    """Wraps the method that a model calls when it is built or given another implementation."""

    @functools.wraps(choose)
    def checked(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention in (_NAME, f"paged|{_NAME}"):
            _keep_own_attention(model)
            _note_only_eager(model)
        return choose(model, requested_attention, *args, **kwargs)

    checked.checks_for_flashjit = True  # type: ignore[attr-defined]
    return checked


def _keep_own_attention(model: Any) -> None:
    """Older models pick their attention layers from a table, by the implementation's name."""
    modules = {x.__module__ for x in type(model).__mro__} - {"transformers.modeling_utils"}
    defined = [x for name in modules & sys.modules.keys() for x in vars(sys.modules[name]).items()]
    for name, table in defined:
        if name.endswith("ATTENTION_CLASSES") and "eager" in table:
            table.setdefault(_NAME, table["eager"])
    has_attention = any(
        name.endswith("Attention") and getattr(layer, "__module__", None) in modules
        for name, layer in defined
    )
    if has_attention and "ALL_ATTENTION_FUNCTIONS" not in dict(defined):
        warnings.warn(
            f"{type(model).__name__} has attention of its own, which flashjit cannot replace",
            stacklevel=3,
        )


def _note_only_eager(model: Any) -> None:
    for name in {x.__module__ for x in type(model).__mro__} & sys.modules.keys():
        classes = [x for x in vars(sys.modules[name]).values() if isinstance(x, type)]
        models = [x for x in classes if x.__module__ == name and hasattr(x, "_supports_sdpa")]
        if models and not any(
            getattr(x, f"_supports_{other}", False)
            for x in models
            for other in _OTHER_IMPLEMENTATIONS
        ):
            _only_eager.add(name)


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
        if name not in _PASSING_THROUGH and name not in _KNOWN and _holds_tensor(value):
            raise InvalidArgument(
                f"attention was given a tensor as {name}, which flashjit does not know; if the "
                'model needs it, use attn_implementation="eager", and otherwise leave it out'
            )


def _family(module: torch.nn.Module) -> str:
    return type(module).__module__.rpartition(".modeling_")[2]


def _is_causal_without_mask(module: torch.nn.Module, queries: int) -> bool:
    """Eager attention then sees every key, and the other implementations ask the layer."""
    if not getattr(module, "is_causal", True) or _family(module) in _MASK_DECIDES:
        return False
    if queries > 1 and type(module).__module__ in _only_eager:
        raise InvalidArgument(
            f"a {type(module).__name__} gets no mask, and its model is written only for eager "
            'attention, which ignores is_causal; use attn_implementation="eager", or set '
            "is_causal = False on the layer"
        )
    return True


def _window_sides(window: int | tuple[int, int] | None) -> tuple[int, int] | None:
    return window if window is None or isinstance(window, tuple) else (window - 1, window - 1)


def _check_is_causal(module: torch.nn.Module, is_causal: bool, mask: ModelMask) -> None:
    """Eager attention follows the mask and the flash path the layer, so no guess is safe."""
    if is_causal == mask.is_causal or mask.shape[2] == 1:
        return
    config = getattr(module, "config", None)
    if mask.is_causal:  # as in PaliGemma, whose overlay opens the prefix
        intended = mask.has_overlay and getattr(config, "use_bidirectional_attention", False)
    else:
        intended = mask.has_overlay or not getattr(config, "is_causal", True)
    if not intended and _family(module) not in _MASK_DECIDES:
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
    attention_mask: ModelMask | BlockMask | selection.ListedKeys | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, head, seq, dim], and gives [batch, seq, head, dim] and no weights."""
    _refuse_unknown(others)
    is_latent = latent.is_patched(module)
    if isinstance(attention_mask, selection.ListedKeys):
        others["indices"], attention_mask, is_causal = attention_mask.indices, None, False
    if continuous.is_batch(others):
        if is_latent:
            raise InvalidArgument("continuous batching takes no model that keep_latent has patched")
        others |= {"attention_mask": attention_mask, "position_bias": position_bias}
        scores = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
        return continuous.attend(module, query, key, value, others, **scores), None
    if others.get(sequence_parallel.KEYWORD) is not None:
        others["position_bias"] = position_bias
        scores = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout}
        return sequence_parallel.attend(query, key, value, attention_mask, others, **scores), None
    if is_causal is None and attention_mask is None:
        is_causal = _is_causal_without_mask(module, query.shape[2])
    elif is_causal is None:
        is_causal = getattr(module, "is_causal", None)
    scores_shape = (*query.shape[:3], key.shape[2])
    causal, window, mask_mod, padding, bias = False, None, None, None, position_bias
    if isinstance(attention_mask, ModelMask) and not attention_mask.serves(*scores_shape[2:]):
        attention_mask = attention_mask.dense()
    if isinstance(attention_mask, ModelMask):
        if is_causal is not None:
            _check_is_causal(module, bool(is_causal), attention_mask)
        causal, mask_mod = attention_mask.causal, attention_mask.mask_mod
        padding = attention_mask.padding
        by_positions = attention_mask.is_causal and _may_restart(attention_mask, others)
    elif isinstance(attention_mask, BlockMask):
        by_positions = False
    elif attention_mask is None or attention_mask.ndim == 2:
        causal = by_positions = is_causal is None or bool(is_causal)
        # transformers' own models put a window into the mask wherever eager attention has one.
        if attention_mask is not None or not type(module).__module__.startswith("transformers."):
            window = _window_sides(sliding_window)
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
    selected, options = selection.given(module, others, scores_shape, key.shape[1])
    mask_mod = both(both(mask_mod, packed), selected)
    if query.dtype != value.dtype or key.dtype != value.dtype:  # from float32 norms or rotations
        query, key = query.to(value.dtype), key.to(value.dtype)
    if is_latent:
        of_keys, of_values = latent.weights_of(module)
        query, options["value_head_dim"] = latent.absorbed(query, of_keys), of_values.shape[-1]
    elif value is key:
        options["value_head_dim"] = key.shape[-1]
    if others.get("deterministic") and query.requires_grad:
        options["deterministic"] = True
    if isinstance(attention_mask, BlockMask):
        # No other mask would cut the lists' full blocks, and `decode` takes no such lists.
        if mask_mod is None and "indices" not in options and query.shape[2] > 1:
            options |= options_of(attention_mask, query, key.shape[2])
            mask_mod = options.pop("mask_mod")
        else:
            mask_mod = both(mask_of(attention_mask, query, key.shape[2]), mask_mod)
    out = attend_or_decode(
        query.transpose(1, 2),
        key.transpose(1, 2),
        None if "value_head_dim" in options else value.transpose(1, 2),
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
    return (latent.expanded(out, of_values) if is_latent else out).contiguous(), None


def _may_restart(mask: ModelMask, others: dict[str, Any]) -> bool:
    """Keeps training without padding or packing on the plain causal kernel.

    There transformers has just waited for the device itself, to look at the same positions.
    """
    from transformers.utils import is_tracing

    if mask.padding is not None or others.get("use_cache") is not False or is_tracing():
        return True
    if mask.restarts is None:
        mask.restarts = packing.positions_restart(others, mask.shape)
    return mask.restarts
