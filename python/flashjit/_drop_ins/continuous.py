"""transformers' continuous batching, which packs requests into one row over a paged cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashjit._calls.attention import attention
from flashjit._calls.decode import decode
from flashjit._calls.head_sizes import need_no_padding
from flashjit._drop_ins import selection
from flashjit._errors import InvalidArgument

KEYWORDS = (
    *("write_index", "read_index", "block_table", "k_cache", "v_cache"),
    *("logits_indices", "logits_processor_args"),
)


def enable(name: str, attend: Callable[..., Any]) -> None:
    """transformers would refuse the name or exchange it, and gives block tables only to its own."""
    from transformers import AttentionInterface
    from transformers.generation.continuous_batching import continuous_api, initialization

    # Versions with such names leave it to attention to update the cache.
    paged = f"paged|{name}" if "paged|sdpa" in AttentionInterface() else name

    def only_paged(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_batch(kwargs):
            raise InvalidArgument(
                f'"{paged}" is for continuous batching, but a {type(module).__name__} was not '
                f'given its cache; use generate, with attn_implementation="{name}"'
            )
        return attend(module, *args, **kwargs)

    def switch(original: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        present = model.config._attn_implementation
        if present not in (name, paged):
            original(manager, model, *args, **kwargs)
        elif present != paged:
            model.set_attn_implementation(paged)
            manager._original_attn_impl = present

    def check_tables(original: Any, config: Any, batching: Any, *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation != paged:
            original(config, batching, *args, **kwargs)
        elif not _reads_pages(config):
            batching.max_blocks_per_request = 0

    if paged != name:
        AttentionInterface.register(paged, only_paged)
    _wrap(continuous_api.ContinuousBatchingManager, "switch_to_cb_friendly_attn", switch)
    _wrap(initialization, "ensure_decode_fast_path_is_available", check_tables)
    _wrap(initialization, "ensure_block_table_is_available", check_tables)


def _wrap(owner: Any, name: str, wrapper: Callable[..., None]) -> None:
    """Each version of transformers has only some of the names."""
    original = getattr(owner, name, None)
    if original is None or hasattr(original, "serves_flashjit"):
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> None:
        wrapper(original, *args, **kwargs)

    wrapped.serves_flashjit = True  # type: ignore[attr-defined]
    setattr(owner, name, wrapped)


def _layer_type(config: Any, layer: int) -> str:
    """As the cache sees it, which keeps a ring of keys for a sliding layer."""
    if types := getattr(config, "layer_types", None):
        return str(types[layer])
    slides = getattr(config, "sliding_window", None) is not None
    return "sliding_attention" if slides else "full_attention"


def _reads_pages(config: Any) -> bool:
    """Whether `decode` can use the cache where it lies. Rings and latents have no block tables."""
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return (
        all(_layer_type(config, i) == "full_attention" for i in range(config.num_hidden_layers))
        and not hasattr(config, "kv_lora_rank")
        and need_no_padding(head, head)
    )


def is_batch(keywords: dict[str, Any]) -> bool:
    return "write_index" in keywords


def _updated(
    layer: int, k: Tensor, v: Tensor, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """Packed keys and values. With a block table they are the new ones, and the pages follow."""
    cache, table = keywords.get("cache"), keywords.get("block_table")
    pages: tuple[Tensor, ...] = ()
    if cache is None and (table is None or "k_cache" in keywords):  # the model has asked its cache
        if table is not None:
            pages = keywords["k_cache"], keywords["v_cache"], table
    elif cache is None or not hasattr(cache, "layer_index_to_group_indices"):
        raise InvalidArgument(
            f"layer {layer} has not updated the cache of continuous batching; use generate"
        )
    elif k.shape[-1] != cache.head_dim:
        raise InvalidArgument(
            f"layer {layer} has keys of size {k.shape[-1]}, but this version of transformers has "
            f"made its paged cache for {cache.head_dim}; use generate, or a later version"
        )
    elif table is None:
        if extra := k.shape[-1] - v.shape[-1]:  # the cache has one head size
            v = torch.nn.functional.pad(v, (0, extra))
        k, v = cache.update(k, v, layer, keywords["read_index"], keywords["write_index"])
        return k, v[..., : v.shape[-1] - extra], ()
    else:
        group, place = cache.layer_index_to_group_indices[layer]
        both = cache.key_cache[place], cache.value_cache[place]
        pages = (*(x.unflatten(0, (-1, cache.block_size)) for x in both), table[group])
    return k[0].transpose(0, 1), v[0].transpose(0, 1), pages


def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any], **options: Any
) -> Tensor:
    """Takes [1, head, token, dim], and gives [1, token, head, dim]."""
    for name in ("attention_mask", "position_bias", *selection.KEYWORDS):
        if keywords.get(name) is not None:
            raise InvalidArgument(
                f"a {type(module).__name__} gives attention its own {name}, which continuous "
                "batching cannot align with the cache; use generate"
            )
    kind = _layer_type(module.config, module.layer_idx)
    edges_q, edges_k = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"]
    edges_k = edges_k[kind] if isinstance(edges_k, dict) else edges_k
    if kind == "sliding_attention":
        options["window"] = (module.config.sliding_window - 1, 0)
    q = q[0].transpose(0, 1).to(v.dtype)
    k, v, pages = _updated(module.layer_idx, k.to(v.dtype), v, keywords)
    # Tokens that pad the batch belong to no request, but pass through the rest of the model.
    out = q.new_zeros(*q.shape[:2], v.shape[-1])
    options |= {"cu_seqlens_q": edges_q, "causal": True, "out": out}
    if pages:
        options |= {"lengths": edges_k.diff() - edges_q.diff(), "page_table": pages[2]}
        decode(q, *pages[:2], k_new=k, v_new=v, layout="thd", **options)
    else:
        attention(q, k, v, cu_seqlens_k=edges_k, **options)
    return out[None]
