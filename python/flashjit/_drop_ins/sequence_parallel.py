"""A transformers model with the tokens of each batch spread over the ranks of a group."""

from typing import Any

import torch
from torch import Tensor

from flashjit._drop_ins import packing, selection
from flashjit._drop_ins.model_mask import ModelMask
from flashjit._errors import InvalidArgument

KEYWORD = "sharded_batch"
_IGNORED = -100  # the label of a token without a loss
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "attention")


class ShardedBatch:
    """What a model hands down to its attention. No tuple or dataclass, which FSDP takes apart."""

    def __init__(self, sharding: Any, cu_seqlens: Tensor, indices: Tensor) -> None:
        self.sharding = sharding
        self.cu_seqlens = cu_seqlens  # of all documents, with the batch's rows end to end
        self.indices = indices  # of this rank's tokens in `input_ids.flatten()`


def _check_model(model: Any, name: str) -> None:
    """A layer that did not come to `attend` would silently mix only this rank's tokens."""
    from transformers import PreTrainedModel

    inner = next((x for x in model.modules() if isinstance(x, PreTrainedModel)), None)
    if inner is None:
        raise InvalidArgument(f"model is a {type(model).__name__}; expected one of transformers")
    config, kind = inner.config.get_text_config(), type(inner).__name__
    if config._attn_implementation != name:
        raise InvalidArgument(
            f"the model's attn_implementation is {config._attn_implementation!r}; expected "
            "flashjit.huggingface.register()"
        )
    if not inner._supports_attention_backend or config.is_encoder_decoder:
        raise InvalidArgument(f"{kind} is no decoder that hands its keywords down to attention")
    others = set(getattr(config, "layer_types", None) or ()).difference(_ATTENTION_LAYERS)
    if others or inner._is_stateful or any(isinstance(x, torch.nn.Conv1d) for x in inner.modules()):
        raise InvalidArgument(
            f"{kind} mixes tokens by other means than full or sliding attention, which cannot be "
            "spread over ranks"
        )
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(x for x in rope.values() if isinstance(x, dict))):
        if each.get("rope_type") in ("dynamic", "longrope"):
            raise InvalidArgument(
                f"the rope_type {each['rope_type']!r} goes by the greatest position that a rank "
                "holds, so the ranks would differ; expected a fixed one"
            )


def _like(ids: Tensor, x: Tensor | None, name: str, default: Tensor) -> Tensor:
    if x is None:
        x = default
    if not isinstance(x, Tensor) or x.shape not in (ids.shape, (1, ids.shape[1])):
        raise InvalidArgument(f"{name} must be a tensor with the shape {list(ids.shape)}")
    return x.cpu().expand_as(ids)


def shard_batch(
    model: Any,
    name: str,
    input_ids: Tensor,
    position_ids: Tensor | None,
    attention_mask: Tensor | None,
    labels: Tensor | None,
    options: dict[str, Any],
) -> dict[str, Any]:
    from flashjit import distributed

    _check_model(model, name)
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:
        raise InvalidArgument("input_ids must be a tensor of [batch, seq]")
    ids = input_ids.cpu()
    kept = (
        _like(ids, attention_mask, "attention_mask", torch.ones_like(ids)).flatten().nonzero()[:, 0]
    )
    positions = _like(ids, position_ids, "position_ids", torch.arange(ids.shape[1])[None])
    positions, rows = positions.flatten()[kept], kept // ids.shape[1]
    starts = torch.ones(len(kept), dtype=torch.bool)
    # A gap that padding leaves in the positions does not end a document.
    steps = positions.diff()
    starts[1:] = (rows.diff() != 0) | ((steps != 1) & (steps != kept.diff()))
    cu_seqlens = torch.cat([starts.nonzero()[:, 0], torch.tensor([len(kept)])]).int()

    config = next(x.config for x in model.modules() if hasattr(x, "config")).get_text_config()
    sizes = {"heads": config.num_attention_heads}
    sizes["kv_heads"] = getattr(config, "num_key_value_heads", None) or sizes["heads"]
    sharding = distributed.Sharding(
        len(kept), causal=True, cu_seqlens=cu_seqlens, **(sizes | options)
    )
    ranks, device = len(sharding.ranges), next(model.parameters()).device
    if not all(sharding.ranges):
        raise InvalidArgument(f"the batch has {len(kept)} tokens, too few for {ranks} ranks")
    own = distributed.tokens(sharding=sharding)

    def row(x: Tensor) -> Tensor:
        return x[own][None].to(device, non_blocking=True)

    batch = {
        "input_ids": row(ids.flatten()[kept]),
        "position_ids": row(positions),
        # With a mask, the model does not look for documents in this rank's positions.
        "attention_mask": torch.ones(1, len(own), dtype=torch.bool, device=device),
        "use_cache": False,
        KEYWORD: ShardedBatch(sharding, cu_seqlens.to(device, non_blocking=True), kept[own]),
    }
    if labels is not None:
        targets = _like(ids, labels, "labels", ids).flatten()[kept]
        targets = targets.masked_fill(starts, _IGNORED).roll(-1)
        batch["labels"] = batch["shift_labels"] = row(targets)
        batch["num_items_in_batch"] = max(int((targets != _IGNORED).sum()), 1) / ranks
    return batch


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    keywords: dict[str, Any],
    **options: Any,
) -> Tensor:
    """Takes [1, head, token, dim], and gives [1, token, head, dim]."""
    from flashjit import distributed

    batch = keywords[KEYWORD]
    if (
        not isinstance(mask, ModelMask)
        or not mask.is_causal
        or mask.has_overlay
        or mask.tensor is not None
    ):
        raise InvalidArgument(
            "a sharded batch needs the model's own causal or sliding mask; this layer has another"
        )
    for name in (*packing.KEYWORDS, *selection.KEYWORDS, "position_bias"):
        if name != "position_ids" and keywords.get(name) is not None:
            raise InvalidArgument(f"a sharded batch takes no {name}")
    if query.shape[0] != 1 or key.shape[2] != query.shape[2] or mask.padding is None:
        raise InvalidArgument(
            "a sharded batch has one row, a mask of ones and no cache; pass it on as it is"
        )
    if keywords.get("deterministic") and query.requires_grad:
        options["deterministic"] = True
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    out: Tensor = distributed.attention(
        q,
        k,
        v,
        sharding=batch.sharding,
        cu_seqlens_q=batch.cu_seqlens,
        causal=mask.causal,
        mask_mod=mask.mask_mod,  # of positions within a document
        **options,
    )
    return out[None]
