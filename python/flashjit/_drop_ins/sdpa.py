"""PyTorch's scaled_dot_product_attention."""

import math
from typing import Any

import torch
from torch import Tensor

from flashjit._calls.attention import attention
from flashjit._drop_ins.compatible import attend_or_decode, check_mask, element_of
from flashjit._errors import InvalidArgument


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`: tensors are [..., head, seq, dim].

    `is_causal` is aligned top-left. A boolean mask is true where a key is seen, and one of floats
    is added to the scaled scores.
    """
    if query.is_nested or key.is_nested or value.is_nested:
        return _jagged(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    of_q, of_k, of_v = query.shape, key.shape, value.shape
    if not (
        len(of_q) == len(of_k) == len(of_v) == 4
        and of_q[0] == of_k[0] == of_v[0]
        and of_k[1] == of_v[1]
        and (enable_gqa or of_k[1] == of_q[1])
    ):
        return _broadcast(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)

    seq_q, seq_k = of_q[2], of_k[2]
    options: dict[str, Any] = {}
    if attn_mask is not None and hasattr(attn_mask, "seq_len_kv"):
        is_causal, options = _causal_bias(attn_mask, is_causal, seq_q, seq_k)
    elif attn_mask is not None:
        check_mask(attn_mask, "attn_mask", (of_q[0], of_q[1], seq_q, seq_k))
        if attn_mask.dtype != torch.bool:
            options["bias"] = attn_mask
        elif attn_mask.numel() > 0:
            options["mask_mod"] = element_of(_with_rank(attn_mask, 4))
    # Under torch.jit.trace sizes are tensors, and may differ later.
    if is_causal and not isinstance(seq_q, Tensor) and seq_q == seq_k:
        options["causal"] = True
    elif is_causal:
        options["mask_mod"] = _top_left(options.get("mask_mod"))
    return attend_or_decode(query, key, value, "bhsd", dropout_p, scale=scale, **options)


def _top_left(mask_mod: Any) -> Any:
    if mask_mod is None:
        return lambda b, h, q, kv: kv <= q
    return lambda b, h, q, kv: (kv <= q) & mask_mod(b, h, q, kv)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim == rank else tensor[(None,) * (rank - tensor.ndim)]


def _causal_bias(bias: Any, is_causal: bool, seq_q: int, seq_k: int) -> tuple[bool, dict[str, Any]]:
    """`is_causal` and the options for torch.nn.attention.bias.CausalBias, which holds no data."""
    if is_causal:
        raise InvalidArgument("attn_mask is a CausalBias, so is_causal must be False")
    if (bias.seq_len_q, bias.seq_len_kv) != (seq_q, seq_k):
        raise InvalidArgument(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but there are "
            f"{seq_q} and {seq_k}"
        )
    return (False, {"causal": True}) if bias.variant.name == "LOWER_RIGHT" else (True, {})


def _broadcast(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Brings any leading axes to one batch axis and one of heads."""
    shapes = [list(x.shape) for x in (query, key, value)]
    rank = max([len(shape) for shape in shapes])
    problem = "query, key and value have the shapes {}, {} and {}; expected {}"
    if min([len(shape) for shape in shapes]) < 2:
        raise InvalidArgument(problem.format(*shapes, "[..., head, seq, dim]"))
    q, k, v = (_with_rank(x, max(rank, 4)) for x in (query, key, value))
    heads = q.shape[-3] if enable_gqa else max(q.shape[-3], k.shape[-3], v.shape[-3])
    for own in (q.shape[-3], k.shape[-3], v.shape[-3]):
        if own != 1 and own != heads and not (enable_gqa and own and heads % own == 0):
            wanted = (
                "divisors of query's heads" if enable_gqa else "equal heads, or enable_gqa=True"
            )
            raise InvalidArgument(problem.format(*shapes, wanted))
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    except RuntimeError:
        raise InvalidArgument(problem.format(*shapes, "batch axes that broadcast")) from None

    def flat(x: Tensor) -> Tensor:
        return x.expand(*batch, *x.shape[-3:]).flatten(0, -4)

    if k.shape[-3] != v.shape[-3]:
        k, v = (x.repeat_interleave(heads // x.shape[-3], dim=-3) for x in (k, v))
    if mask is not None and not hasattr(mask, "seq_len_kv"):
        check_mask(mask, "attn_mask", (*batch, heads, q.shape[-2], k.shape[-2]))
        mask = _with_rank(mask, q.ndim)
        mask = mask.flatten(0, -4) if math.prod(mask.shape[:-3]) == 1 else flat(mask)
    q = q.expand(*q.shape[:-3], heads, -1, -1)
    out = scaled_dot_product_attention(
        flat(q), flat(k), flat(v), mask, dropout_p, is_causal, scale, enable_gqa=True
    )
    return out.reshape((*batch, *out.shape[1:])[-rank:])


def _jagged(
    query: Any,
    key: Any,
    value: Any,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Nested tensors are packed sequences."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.layout != torch.jagged or x.ndim != 4 or x.lengths() is not None:
            raise InvalidArgument(
                f"{name} is not a jagged [batch, head, seq, dim] without holes; expected that of "
                "all three tensors, or of none"
            )
    if mask is not None:
        raise InvalidArgument("nested tensors take no attn_mask; flashjit.attention has mask_mod")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise InvalidArgument("query and key differ in their heads, which needs enable_gqa=True")
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    out = attention(
        q.values(),
        k.values(),
        v.values(),
        cu_seqlens_q=q.offsets(),
        cu_seqlens_k=k.offsets(),
        mask_mod=_top_left(None) if is_causal else None,
        dropout=dropout_p,
        scale=scale,
    )
    # What pads the result goes by these, and nothing public reads them without waiting for a GPU.
    extremes = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(out, q.offsets(), **extremes).transpose(1, 2)
