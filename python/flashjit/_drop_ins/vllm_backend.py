"""The classes through which vLLM's attention layers call `append`, `decode` and `attention`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

from flashjit._calls.append import append
from flashjit._calls.attention import attention
from flashjit._calls.decode import decode
from flashjit._calls.head_sizes import WIDEST, need_no_padding
from flashjit._drop_ins.compatible import MaskMod
from flashjit._errors import InvalidArgument

# vLLM keeps such a cache as bytes.
_FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


@dataclass
class Metadata:
    """A step's requests. The tensors are vLLM's own, which it refills before a graph's replay."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor  # with the step's tokens
    block_table: Tensor
    causal: bool | Tensor  # for all, or for each request


class Builder(AttentionMetadataBuilder):
    """All lengths are read on the device, so there is nothing to plan or to bring up to date."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *arguments: Any, **named: Any) -> None:  # which is abstract
        super().__init__(*arguments, **named)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        step, count = common_attn_metadata, common_attn_metadata.num_reqs
        return Metadata(
            step.num_actual_tokens,
            step.query_start_loc[: count + 1],
            step.seq_lens[:count],
            step.block_table_tensor[:count],
            step.causal,
        )

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        pass


def _causal_where_asked(step: Metadata) -> MaskMod:
    causal: Any = step.causal
    ends, starts = step.seq_lens, step.query_start_loc
    return lambda b, h, q, kv: (causal[b] == 0) | (kv <= q + ends[b] - (starts[b + 1] - starts[b]))


class Implementation(AttentionImpl):
    """Of one layer."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **unknown: Any,
    ) -> None:
        if given := [name for name, x in unknown.items() if x is not None]:
            raise InvalidArgument(
                f"the model gives attention {given[0]}, which flashjit does not know; choose "
                "another attention back end"
            )
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.logits_soft_cap, self.sinks = logits_soft_cap or None, sinks
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.tensor(alibi_slopes, dtype=torch.float32)
        # A causal call ignores the right side.
        self._window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)

    def _cache(self, layer: Any, kv_cache: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """K, V and their descales. vLLM's view is [page, head, row, K and V], in any order."""
        if kv_cache.ndim != 4 or kv_cache.shape[1] != self.num_kv_heads:
            raise InvalidArgument(
                f"vLLM's cache has the shape {list(kv_cache.shape)}; expected [pages, "
                f"{self.num_kv_heads} heads, rows, keys and values], as in vLLM 0.36"
            )
        descales = {}
        if stored := _FP8_TYPES.get(self.kv_cache_dtype):
            kv_cache = kv_cache.view(stored)
            descales = {"k_descale": layer._k_scale, "v_descale": layer._v_scale}
        k, v = kv_cache.transpose(1, 2).tensor_split([self.head_size], dim=-1)
        return k, v, descales

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type in _WITHOUT_CACHE or kv_cache.numel() == 0:  # not yet, while profiling
            return
        k, v, descales = self._cache(layer, kv_cache)
        tokens = slot_mapping.shape[0]
        # The made-up tokens of a warm-up may share a slot.
        append(k, v, key[:tokens], value[:tokens], slot_mapping, allow_repeats=True, **descales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise InvalidArgument("flashjit does not quantise its output; switch that fusion off")
        if attn_metadata is None:  # vLLM is measuring its memory
            return output.zero_()
        step, tokens = attn_metadata, attn_metadata.num_actual_tokens
        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.to(query.device)
        options: dict[str, Any] = {
            "cu_seqlens_q": step.query_start_loc,
            "out": output[:tokens],
            "window": self._window,
            "scale": self.scale,
            "softcap": self.logits_soft_cap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
        }
        if self.attn_type in _WITHOUT_CACHE:
            attention(query[:tokens], key[:tokens], value[:tokens], **options)
            return output
        if isinstance(step.causal, Tensor):
            options["mask_mod"] = _causal_where_asked(step)
        else:
            options["causal"] = step.causal
        k, v, descales = self._cache(layer, kv_cache)
        options |= {"lengths": step.seq_lens, "page_table": step.block_table, **descales}
        decode(query[:tokens], k, v, **options)
        return output


class Backend(AttentionBackend):
    """What it does not claim here, vLLM refuses by name."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FP8_TYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "FLASHJIT"

    @staticmethod
    def get_impl_cls() -> type[Implementation]:
        return Implementation

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [size for size in range(1, WIDEST + 1) if need_no_padding(size, size)]

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v in cls.get_supported_head_sizes()

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_WITHOUT_CACHE)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        if kv_cache_dtype in _FP8_TYPES:
            if dtype == torch.float32 or not need_no_padding(head_size, head_size, is_fp8=True):
                return "fp8 needs a 16-bit model, and as head size a multiple of 16 other than 384"
            return None
        if kv_cache_dtype not in (None, "auto") and f"torch.{kv_cache_dtype}" != str(dtype):
            return "a cache that is not fp8 must have the model's type"
        return None
