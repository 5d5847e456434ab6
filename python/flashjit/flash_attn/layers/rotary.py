"""FlashAttention-2's `layers.rotary`, in PyTorch's own operations.

Tables are [positions, rotated size / 2]. A function that works in place also returns its result,
and gradients flow through what it returns.
"""

from typing import Any

import torch
from torch import Tensor

from flashjit._drop_ins.flash_common import split_qkv, unstacked
from flashjit._drop_ins.rotation import rotated, turned
from flashjit._errors import InvalidArgument
from flashjit._pytorch.sharded import by_rows

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """A quarter turn of each pair."""
    axis = -1 if interleaved else -2

    def turn(x: Tensor) -> Tensor:
        a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
        return torch.stack([-b, a], dim=axis).flatten(-2)

    return by_rows(turn, x)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """The tables have a row for each of x's, and may have a batch axis."""
    return turned(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def _written(x: Tensor, result: Tensor) -> Tensor:
    """The original also overwrites leaves and views, which autograd's own operations may not."""
    x.detach().copy_(result.detach())
    return result if result.requires_grad else x


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is [batch, seq, head, dim], or with `cu_seqlens` [token, head, dim]."""
    result = rotated(x, cu_seqlens, seqlen_offsets, True, cos, sin, interleaved)
    return _written(x, result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in [batch, seq, 3, head, dim], or in [batch, seq, all heads, dim]."""
    q, k, v = split_qkv(qkv, num_heads_q)
    of_keys = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = rotated(q, None, seqlen_offsets, True, cos, sin, interleaved)
    k = rotated(k, None, seqlen_offsets, True, *of_keys, interleaved)
    return _written(qkv, torch.cat([q, k, v], dim=2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates k in [batch, seq, 2, head, dim]."""
    k, v = unstacked(kv, "kv", 5)
    k = rotated(k, None, seqlen_offsets, True, cos, sin, interleaved)
    return _written(kv, torch.stack([k, v], dim=2))


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables, and lengthens them as needed. With `scale_base` it is xPos."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        scale = None if scale_base is None else (self._shares(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", scale, persistent=False)
        # Models subclass this layer and read these, so the private names are the original's too.
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _shares(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._shares(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        kept = self._cos_cached
        fits = kept is not None and (kept.device, kept.dtype) == (device, dtype)
        if fits and seqlen <= self._seq_len_cached and not (self.training and kept.is_inference()):
            return
        self._seq_len_cached = seqlen
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        rounded = self.inv_freq.dtype != torch.float32  # by a cast of the whole model
        angles = positions * (self._compute_inv_freq(device) if rounded else self.inv_freq)
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None and self.scale_base is not None:
            growth = self.scale ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / growth).to(dtype)
            tables = tables * growth
        self._cos_cached, self._sin_cached = tables.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates `qkv` in place. With `kv`, it holds only q, and both are returned."""
        if max_seqlen is None and isinstance(seqlen_offset, int):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise InvalidArgument("seqlen_offset is a tensor, so the first call needs max_seqlen")
        of_q = self._cos_cached, self._sin_cached
        of_k = of_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q
            )
        return (
            apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset),
            apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset),
        )
