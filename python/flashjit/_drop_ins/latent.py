"""Keeps the keys and values of a layer with MLA latent, where transformers would expand them.

The layer's `kv_b_proj` is linear, so its two halves can be applied to the queries and to the output
in place of every key. All heads then share one key, whose front is the value.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from flashjit._drop_ins.selection import ListedKeys
from flashjit._errors import InvalidArgument

# Their layers list each query's keys, and do nothing with what `expand_kv` gives but cache it.
FAMILIES = ("axk2", "deepseek_v32", "glm5_next", "glm_moe_dsa", "hy_v4")


def patch(layer: Any, name: str) -> None:
    """It holds only while the layer's implementation has this name."""
    layer.expand_kv = functools.partial(_expand_unless, name, layer)
    if hasattr(layer, "build_attention_mask_from_topk"):  # it would hand on no lists
        layer.build_attention_mask_from_topk = functools.partial(_mask_unless, name, layer)
    layer.keeps_latent_under = name


def is_patched(layer: Any) -> bool:
    name = getattr(layer, "keeps_latent_under", None)
    return name is not None and name == layer.config._attn_implementation


def _expand_unless(name: str, layer: Any, latent: Tensor, rotated: Tensor) -> Any:
    if name != layer.config._attn_implementation:
        return type(layer).expand_kv(layer, latent, rotated)
    keys = torch.cat([latent, rotated], dim=-1)
    return keys, keys.detach()[..., :1]  # a cache wants values, and nothing reads these


def _mask_unless(name: str, layer: Any, topk_indices: Tensor, *args: Any, **kwargs: Any) -> Any:
    if name != layer.config._attn_implementation:
        return type(layer).build_attention_mask_from_topk(layer, topk_indices, *args, **kwargs)
    # After a gap in the padding mask its lists may name a key twice, which would count twice.
    keys = topk_indices.sort().values
    return ListedKeys(keys.masked_fill(keys.diff(prepend=keys[..., :1] - 1) == 0, -1))


def weights_of(layer: Any) -> tuple[Tensor, Tensor]:
    """[head, size, latent] for the keys, and the same for the values."""
    linear = layer.kv_b_proj
    has_hooks = linear._forward_hooks or linear._forward_pre_hooks
    if type(linear) is not torch.nn.Linear or linear.bias is not None or has_hooks:
        raise InvalidArgument(
            f"kv_b_proj is a {type(linear).__name__} that does more than multiply by its weight; "
            "keep_latent needs a plain Linear there, with no bias, hook or adapter"
        )
    sizes = layer.qk_nope_head_dim, layer.v_head_dim
    of_keys, of_values = linear.weight.unflatten(0, (-1, sum(sizes))).split(sizes, dim=1)
    return of_keys, of_values


def absorbed(query: Tensor, of_keys: Tensor) -> Tensor:
    """Both are [batch, head, seq, dim]."""
    size = of_keys.shape[1]
    front = torch.einsum("bhsd,hdl->bshl", query[..., :size], of_keys.to(query.dtype))
    return torch.cat([front, query[..., size:].transpose(1, 2)], dim=-1).transpose(1, 2)


def expanded(out: Tensor, of_values: Tensor) -> Tensor:
    """Both are [batch, seq, head, dim]."""
    return torch.einsum("bshl,hdl->bshd", out, of_values.to(out.dtype))
