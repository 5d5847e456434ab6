"""What a model of transformers holds in place of its mask, until it looks at the elements."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashjit._drop_ins.compatible import MaskMod

# Models that pass over a mask that is no instance of Tensor.
_NEED_A_TENSOR = ("deepseek_v4",)
# Models that mix padding tokens into others, so that the output of a row without keys counts.
_READ_PADDING = ("recurrent_gemma",)


class ModelMask:
    """The model's own mask function, which is traced into the kernel.

    Used as a tensor, it is the mask that eager attention would get. It is no subclass of Tensor,
    since torch.compile could then neither make one nor take one as an argument.
    """

    ndim = 4  # so that transformers takes it for a finished mask

    def __init__(self, arguments: dict[str, Any], is_causal: bool, has_overlay: bool) -> None:
        """`arguments` are those of `eager_mask`."""
        self._arguments = arguments
        self.shape: tuple[int, ...]
        self.shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
        self.dtype = arguments["dtype"]
        self.device = arguments["device"]
        self.is_causal = is_causal  # which kind of mask the model asked for
        self.has_overlay = has_overlay  # whether it added a pattern of its own
        self.causal = False  # aligned bottom-right, in place of `mask_mod`
        self.mask_mod: MaskMod = None
        self.padding: Tensor | None = None  # [batch, kv]
        self.restarts: bool | None = None  # whether positions do, once the host has looked
        self.tensor: Tensor | None = None

    def dense(self) -> Tensor:
        from transformers.masking_utils import eager_mask

        if self.tensor is None:
            self.tensor = eager_mask(**self._arguments).to(self.device, self.dtype)
        return self.tensor

    def serves(self, seq_q: int, seq_k: int) -> bool:
        """Whether its functions do. Models reuse a mask for other lengths if it broadcasts."""
        if self.tensor is not None and (
            torch.compiler.is_compiling() or self.tensor.is_inference() or self.tensor._version
        ):
            return False  # the model has changed it in place, or may have
        if self.causal or self.mask_mod is not None:
            return self.shape[2] == seq_q and self.shape[3] == seq_k
        return True

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A model that is spread over devices moves each layer's arguments."""
        if self.tensor is not None:
            return self.tensor.to(*args, **kwargs)
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if target.dtype != self.dtype:
            return self.dense().to(*args, **kwargs)
        if target.device == self.device:
            return self
        moved = copy.copy(self)
        moved.device = target.device
        return moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if callable(getattr(Tensor, name)):  # so that `hasattr` makes nothing
            return lambda *args, **kwargs: getattr(self.dense(), name)(*args, **kwargs)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        named = {name: _as_tensors(value) for name, value in (kwargs or {}).items()}
        return function(*_as_tensors(args), **named)


def _as_tensors(value: Any) -> Any:
    if isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
        return type(value)([_as_tensors(entry) for entry in value])
    return value.dense() if isinstance(value, ModelMask) else value


def _define(name: str) -> None:
    setattr(ModelMask, name, lambda self, *args: getattr(self.dense(), name)(*_as_tensors(args)))


for _name in "getitem setitem len iter neg abs invert eq ne lt le gt ge".split():  # noqa: SIM905
    _define(f"__{_name}__")
for _name in ("add", "sub", "mul", "truediv", "and", "or"):
    for _form in ("", "r", "i"):
        _define(f"__{_form}{_name}__")


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    use_vmap: bool = False,
    allow_is_bidirectional_skip: bool | None = None,  # given for bidirectional masks only
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    **unused: Any,
) -> ModelMask | Tensor:
    from transformers.masking_utils import (
        bidirectional_mask_function,
        causal_mask_function,
        prepare_padding_mask,
    )

    if isinstance(attention_mask, ModelMask):  # `generate` has made it, for a static cache
        return attention_mask
    if isinstance(q_offset, Tensor):
        # A static cache advances this tensor in place before attention runs.
        q_offset = q_offset.reshape(1).clone()
    mask = ModelMask(
        {
            "batch_size": batch_size,
            "q_length": q_length,
            "kv_length": kv_length,
            "q_offset": q_offset,
            "kv_offset": kv_offset,
            "mask_function": mask_function,
            "attention_mask": attention_mask,
            "use_vmap": use_vmap,
            "dtype": dtype,
            "device": torch.device(device),
        },
        is_causal=allow_is_bidirectional_skip is None
        and mask_function is not bidirectional_mask_function,
        has_overlay=use_vmap or getattr(mask_function, "__name__", "") == "or_mask",
    )
    family = getattr(config, "model_type", None)
    if family in _NEED_A_TENSOR or (family in _READ_PADDING and attention_mask is not None):
        return mask.dense()
    if attention_mask is not None:
        padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
        assert padding is not None
        mask.padding = padding[:, kv_offset : kv_offset + kv_length]
    if mask_function is bidirectional_mask_function:
        return mask
    if (
        mask_function is causal_mask_function
        and not isinstance(q_offset, Tensor)
        and q_offset + q_length == kv_offset + kv_length
    ):
        mask.causal = True
    else:
        mask.mask_mod = lambda b, h, q, kv: mask_function(b, h, q + q_offset, kv + kv_offset)
    return mask
