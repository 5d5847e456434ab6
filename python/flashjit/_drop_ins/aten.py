"""Makes PyTorch's own `scaled_dot_product_attention` and `varlen_attn` run on flashjit.

PyTorch's flash operators, which `varlen_attn` calls, take neither masks nor float32. So SDPA is
also replaced as a whole, ahead of its choice of a back end.
"""

import warnings
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor
from torch.autograd import forward_ad
from torch.backends import cuda
from torch.nn.attention import register_flash_attention_impl

from flashjit._calls.checks import FLOAT_TYPES
from flashjit._calls.head_sizes import NARROW, WIDEST
from flashjit._calls.out import filled
from flashjit._drop_ins import flash2, single_passes
from flashjit._drop_ins.handle import Replacement
from flashjit._drop_ins.sdpa import scaled_dot_product_attention
from flashjit._errors import InvalidArgument
from flashjit._pytorch.lazy import transforms_are_active
from flashjit._pytorch.sharded import is_sharded

NAME = "flashjit"
_SDPA = torch.ops.aten.scaled_dot_product_attention.default


def _has_its_own_way(query: Any) -> bool:
    """Such tensors know PyTorch's operators only, and reach flashjit by the flash operators.

    Among them are context parallelism's DTensors, whose tokens may be out of order, and those of
    torch.func, whose transform is half done by the time that a kernel runs.
    """
    if transforms_are_active():
        return True
    if is_sharded(query):
        return any(getattr(x, "dim", None) == query.ndim - 2 for x in query.placements)
    return bool(query.is_nested or hasattr(query, "__tensor_flatten__"))


def _sdpa(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Any:
    # Not every card has the shared memory for wide heads in float32.
    largest = NARROW if query.dtype == torch.float32 else WIDEST
    if (
        cuda.flash_sdp_enabled()  # sdpa_kernel(MATH) is how one asks for a second derivative
        and query.dtype in FLOAT_TYPES
        and min(query.ndim, value.ndim) > 1
        and 0 < query.shape[-1] <= largest
        and 0 < value.shape[-1] <= largest
        and forward_ad._current_level < 0
        and not _has_its_own_way(query)
    ):
        return scaled_dot_product_attention(query, key, value, *rest, **named)
    return _SDPA.decompose(query, key, value, *rest, **named)


def _options(
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    alibi_slopes: Tensor | None = None,
    **unknown: Any,
) -> flash2.Options:
    if given := [name for name, x in unknown.items() if x is not None]:
        raise InvalidArgument(f"flashjit does not know the argument {given[0]} of PyTorch's")
    window = [-1 if x is None else x for x in (window_size_left, window_size_right)]
    return flash2.options_of(
        cum_seq_q, cum_seq_k, dropout_p, scale, is_causal, window, 0.0, alibi_slopes
    )


def _laid_out(x: Tensor, like: Tensor) -> Tensor:
    """Compiled code relies on the strides that PyTorch's own kernels give."""
    if x.shape != like.shape or x.stride() == like.stride():
        return x
    wanted = torch.empty_like(like, dtype=x.dtype)
    return x if x.stride() == wanted.stride() else wanted.copy_(x)


def _flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    **named: Any,
) -> tuple[Tensor, ...]:
    if return_debug_mask:
        raise InvalidArgument("return_debug_mask asks for weights that flashjit never stores")
    options = _options(cum_seq_q, cum_seq_k, dropout_p, is_causal, **named)
    out, lse, seed = flash2.forward(
        query, key, value, options, block_table, max_k, seqused_k, num_splits=num_splits or 0
    )
    unused = query.new_empty((), dtype=torch.uint64)
    return _laid_out(out, query), lse, seed.view(torch.uint64), unused, query.new_empty(0)


def _flash_forward_into(out: Tensor, *arguments: Any, **named: Any) -> Tensor:
    result, lse, *_ = _flash_forward(*arguments, **named)
    filled(out, result)
    return lse


def _flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    grad_logsumexp: Tensor | None = None,
    **named: Any,
) -> tuple[Tensor, ...]:
    options = _options(cum_seq_q, cum_seq_k, dropout_p, is_causal, **named)
    qkv, seed = (query, key, value), rng_state.view(torch.int64) if dropout_p else None
    gradients = single_passes.backward(qkv, out, logsumexp, seed, grad_out, grad_logsumexp, options)
    return tuple(map(_laid_out, gradients, qkv))


_FLASH_OPERATORS = {
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_forward_no_dropout_inplace": _flash_forward_into,
    "_flash_attention_backward": _flash_backward,
}


_libraries: list[torch.library.Library] = []


def _registered() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for device in ("CPU", "CUDA"):
            library.impl(_SDPA, _sdpa, device)
            library.impl(_SDPA, _sdpa, f"Autograd{device}")
            for name, kernel in _FLASH_OPERATORS.items():
                if hasattr(torch.ops.aten, name):
                    library.impl(name, kernel, device)
    return library


def replace_sdpa() -> Replacement:
    """From now on, PyTorch's `scaled_dot_product_attention` and `varlen_attn` run on flashjit.

    If that is so already, nothing changes, and the result has nothing to remove.
    """
    if _libraries:
        return Replacement()
    config, cudnn = torch.compiler.config, cuda.cudnn_sdp_enabled()
    _libraries.append(_registered())
    _SDPA._dispatch_cache.clear()  # where compilers remember which kernel it has
    cuda.enable_cudnn_sdp(False)  # on Hopper, PyTorch would prefer it to the flash operators
    config.cache_key_tag += NAME  # compiled code is kept by a graph in which SDPA is still whole

    def undo() -> None:
        _libraries.pop()._destroy()
        _SDPA._dispatch_cache.clear()
        cuda.enable_cudnn_sdp(cudnn)
        config.cache_key_tag = config.cache_key_tag.removesuffix(NAME)

    return Replacement(undo)


register_flash_attention_impl(NAME, register_fn=replace_sdpa)
