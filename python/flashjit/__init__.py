"""Attention for PyTorch, with kernels compiled for exactly the variant that a call describes."""

import typing as _typing

from flashjit import flash_attn, flash_attn_interface, huggingface
from flashjit._calls.append import append
from flashjit._calls.attention import attention, precompile
from flashjit._calls.decode import decode, precompile_decode
from flashjit._calls.merge import merge
from flashjit._calls.prepare_mask import prepare_mask
from flashjit._calls.prepared_mask import PreparedMask
from flashjit._calls.tune import tune, tune_decode
from flashjit._drop_ins.aliases import replace_flash_attn
from flashjit._drop_ins.aten import replace_sdpa
from flashjit._drop_ins.block_mask import create_block_mask
from flashjit._drop_ins.flex import flex_attention
from flashjit._drop_ins.sdpa import scaled_dot_product_attention
from flashjit._errors import Error, InternalError, InvalidArgument, PlatformError
from flashjit._explain import explain
from flashjit._explanation import Explanation
from flashjit._native.faults import check_faults
from flashjit._native.library import version as _version
from flashjit._native.plans import CacheStatistics, cache_statistics
from flashjit._pytorch.checkpointing import keep_attention

if _typing.TYPE_CHECKING:
    __version__: str
else:
    # On demand, so that importing the package does not load the library.
    def __getattr__(name: str) -> str:
        if name == "__version__":
            return _version()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "CacheStatistics",
    "Error",
    "Explanation",
    "InternalError",
    "InvalidArgument",
    "PlatformError",
    "PreparedMask",
    "append",
    "attention",
    "cache_statistics",
    "check_faults",
    "create_block_mask",
    "decode",
    "explain",
    "flash_attn",
    "flash_attn_interface",
    "flex_attention",
    "huggingface",
    "keep_attention",
    "merge",
    "precompile",
    "precompile_decode",
    "prepare_mask",
    "replace_flash_attn",
    "replace_sdpa",
    "scaled_dot_product_attention",
    "tune",
    "tune_decode",
]
