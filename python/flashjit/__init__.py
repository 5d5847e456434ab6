"""Attention for PyTorch, with kernels compiled for exactly the variant that a call describes."""

from flashjit._attention import attention, precompile
from flashjit._decode import decode, precompile_decode
from flashjit._errors import Error, InternalError, InvalidArgument, PlatformError
from flashjit._merge import merge
from flashjit._plans import CacheStatistics, cache_statistics

__all__ = [
    "CacheStatistics",
    "Error",
    "InternalError",
    "InvalidArgument",
    "PlatformError",
    "attention",
    "cache_statistics",
    "decode",
    "merge",
    "precompile",
    "precompile_decode",
]
