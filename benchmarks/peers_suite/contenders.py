"""flashjit and its peers behind one interface. All but decoding store their log-sum-exp."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashjit
from flashjit._drop_ins.flex import options_of
from peers_suite import packages
from peers_suite.cases import (
    GATHERED,
    KEY_PADDING,
    PASSES,
    Case,
    Data,
    block_mask_of,
    define,
    function_of,
    key_lengths_of,
    make_data,
    mask_of,
)
from peers_suite.masks import BOOLEAN, FUNCTIONS, LISTS
from peers_suite.storage import STORAGES, Stored, store, swap_to_layout

Run = Callable[[], tuple[Tensor, ...]]  # gives (out,), or (dq, dk, dv, *of trained tensors)
Make = Callable[[Case, Data], Callable[[], Tensor]]  # gives a peer's forward pass


def _bind(attend: Callable[[], Tensor], case: Case, data: Data, pass_name: str) -> Run:
    if pass_name == "fwd":
        return lambda: (attend().detach(),)
    qkv = [data.q, data.k] if case.is_mla else [data.q, data.k, data.v]
    out, leaves = attend(), (*qkv, *function_of(case).trained)
    unchecked: list[Tensor] = [define(case).options["sinks"]] if case.sinks else []

    def differentiate() -> tuple[Tensor, ...]:
        gradients = torch.autograd.grad(out, (*leaves, *unchecked), data.dout, retain_graph=True)
        return gradients[: len(leaves)]

    return differentiate


def _heads_first(data: Data) -> list[Tensor]:
    return [x.transpose(1, 2) for x in (data.q, data.k, data.v)]


def _is_plain(case: Case) -> bool:
    """PyTorch aligns its causal mask top-left, which is the same only for equal lengths."""
    square_causal = case.variant == "causal" and case.seq_q == case.seq_k
    return not case.packed and not case.window and (case.variant == "full" or square_causal)


def _suits_sdpa(case: Case) -> bool:
    return not case.sinks and (_is_plain(case) or case.variant in (BOOLEAN, KEY_PADDING))


def _suits_flash_attention_2(case: Case) -> bool:
    known = case.variant in ("full", "causal", "window1024")
    return known and not case.sinks and not case.narrower_values


def _has_block_mask(case: Case) -> bool:
    return case.variant in FUNCTIONS or case.variant in LISTS


def _sdpa(backend: SDPBackend, case: Case, data: Data) -> Callable[[], Tensor]:
    function = function_of(case)
    mask = mask_of(case).dense if case.variant == BOOLEAN else function.bias
    if case.variant == KEY_PADDING:
        keys = torch.arange(case.seq_k, device=case.device)
        mask = keys < key_lengths_of(case).view(-1, 1, 1, 1)
    causal, grouped = case.plain.variant == "causal", case.heads != case.kv_heads

    def attend() -> Tensor:
        q, k, v = _heads_first(data)
        if grouped and backend == SDPBackend.EFFICIENT_ATTENTION:  # which has no groups
            k, v = (x.repeat_interleave(case.heads // case.kv_heads, 1) for x in (k, v))
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, function.dropout, is_causal=causal, enable_gqa=grouped
            )
        return out.transpose(1, 2)

    return attend


def _flash_attention_2(case: Case, data: Data) -> Callable[[], Tensor]:
    if _is_plain(case.plain):
        return _sdpa(SDPBackend.FLASH_ATTENTION, case, data)
    longest = (max(case.lengths),) * 2 if case.packed else (case.seq_q, case.seq_k)
    left, right = (None if x < 0 else x for x in define(case).options.get("window", (-1, -1)))
    no_dropout, causal, no_debug_mask = 0.0, case.variant != "full", False
    if causal and right is not None:
        right = 0
    return lambda: torch.ops.aten._flash_attention_forward(
        *(data.q, data.k, data.v, data.cu_seqlens, data.cu_seqlens, *longest),
        *(no_dropout, causal, no_debug_mask),
        window_size_left=left,
        window_size_right=right,
    )[0]


@functools.cache
def _compiled_flex() -> Any:
    import torch._dynamo.config
    import torch._functorch.config
    import torch._inductor.config
    from torch.nn.attention.flex_attention import flex_attention

    torch._dynamo.config.recompile_limit = 256  # past the limit it would run uncompiled
    torch._functorch.config.donated_buffer = False  # the backward pass is run many times
    torch._inductor.config.compile_threads = 1
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _flex(case: Case, data: Data) -> Callable[[], Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask

    _, mask_mod, score_mod = define(case)
    if _has_block_mask(case):
        blocks = block_mask_of(case)
    else:
        blocks = mask_mod and create_block_mask(
            mask_mod, None, None, case.seq_q, case.seq_k, case.device
        )
    options: dict[str, Any] = {"enable_gqa": case.heads != case.kv_heads}

    def attend() -> Tensor:
        out: Tensor = _compiled_flex()(*_heads_first(data), score_mod, blocks, **options)
        return out.transpose(1, 2)

    if blocks is not None and blocks.BLOCK_SIZE == (64, 64):
        options["kernel_options"] = {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64, "fwd_num_warps": 4}
        _compile_with_tiles_of_64(attend)
    return attend


def _compile_with_tiles_of_64(attend: Callable[[], Tensor]) -> None:
    """The backward pass drops tiles that do not divide the blocks before it reads any option."""
    from torch._inductor.choices import InductorChoices
    from torch._inductor.template_heuristics.triton import FlexBwDConfig

    tiles = [FlexBwDConfig(64, 64, 64, 64, 3, 4)]
    with (
        mock.patch.object(InductorChoices, "get_flex_attention_bwd_configs", return_value=tiles),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        attend()


def load_flex_compiler() -> None:
    """The seconds of importing and hashing that come before a process's first compile."""
    _compiled_flex()
    import torch._inductor.codecache
    import torch._inductor.compile_fx
    import torch.utils._triton

    torch._inductor.codecache.torch_key()
    torch.utils._triton.triton_hash_with_backend()


@dataclass(frozen=True)
class Peer:
    name: str
    device: str
    covers: Callable[[Case], bool]  # outside the grid `scores`, whose rows name their peers
    make: Make
    passes: tuple[str, ...] = ("fwd", "bwd")
    storage: str = "plain"
    widest: int = 256
    serves: bool = False  # it takes uneven batches over a paged cache, and MLA
    package: str = ""  # which must be installed, if PyTorch is not enough

    @property
    def is_installed(self) -> bool:
        return not self.package or packages.is_installed(self.package)

    def supports(self, case: Case) -> bool:
        covered = self.name in case.row.peers if case.row else self.covers(case)
        special = case.is_mla or case.requests or case.head_dim > self.widest
        if case.variant in GATHERED or (special and not self.serves):
            return False
        return case.device == self.device and covered

    def bind(self, case: Case, data: Data, pass_name: str) -> Run:
        return _bind(self.make(case, data), case, data, pass_name)

    def precompile(self, case: Case, pass_name: str) -> None:
        """A peer builds or loads its kernels in its first call."""
        self.bind(case, make_data(case, filled=False), pass_name)()


def _flashinfer(name: str, covers: Callable[[Case], bool], make: Make) -> Peer:
    return Peer(name, "cuda", covers, make, PASSES[:1], serves=True, package=packages.FLASHINFER)


PEERS = {
    peer.name: peer
    for peer in (
        Peer("cudnn", "cuda", _suits_sdpa, functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION)),
        Peer(
            "flex",
            "cuda",
            lambda c: not (c.packed or c.model) and c.variant not in ("causal_by_hand", BOOLEAN),
            _flex,
        ),
        Peer("fa2", "cuda", _suits_flash_attention_2, _flash_attention_2),
        Peer(
            "fa4",
            "cuda",
            packages.suits_flash_attention_4,
            packages.flash_attention_4,
            package=packages.FLASH_ATTENTION_4,
        ),
        _flashinfer("flashinfer", packages.suits_flashinfer, packages.flashinfer),
        _flashinfer("fi_batch", packages.suits_flashinfer_batch, packages.flashinfer_batch),
        Peer(
            "efficient",
            "cuda",
            lambda c: c.head_dim > 256 and c.kind == "attention" and _is_plain(c),
            functools.partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
            widest=512,
        ),
        Peer(
            "torch",
            "cpu",
            lambda c: _suits_sdpa(c) and not c.narrower_values,
            functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
        ),
    )
}


@dataclass(frozen=True)
class Flashjit:
    name: str
    overrides: dict[str, Any] = field(default_factory=dict)  # options of the function called
    passes: tuple[str, ...] = PASSES
    storage: str = "plain"

    def supports(self, case: Case) -> bool:
        foreign = "backward_form" if case.kind == "decode" else "num_splits"
        return self.storage in STORAGES[case.kind] and foreign not in self.overrides

    def _arguments(self, case: Case, data: Data, pass_name: str) -> Stored:
        tensors, options = store(case, data, self.storage)
        if case.packed:
            options |= {"cu_seqlens_q": data.cu_seqlens}
        if case.kind != "decode":
            options |= {"deterministic": pass_name == "det", "return_lse": True}
        return Stored(tensors, {**define(case).options, **options, **self.overrides})

    def precompile(self, case: Case, pass_name: str) -> None:
        tensors, options = self._arguments(case, make_data(case, filled=False), pass_name)
        function: Any = flashjit.precompile_decode if case.kind == "decode" else flashjit.precompile
        with torch.set_grad_enabled(pass_name != "fwd"):
            function(*tensors, **options)

    def bind(self, case: Case, data: Data, pass_name: str) -> Run:
        tensors, options = self._arguments(case, data, pass_name)
        if case.kind == "decode":
            return lambda: (swap_to_layout(case, flashjit.decode(*tensors, **options)),)

        def attend() -> Tensor:
            with torch.set_grad_enabled(pass_name != "fwd"):
                out: Tensor = flashjit.attention(*tensors, **options)[0]
            return swap_to_layout(case, out)

        return _bind(attend, case, data, pass_name)


@dataclass(frozen=True)
class FlexDropIn(Flashjit):
    """`flashjit.flex_attention`, given the BlockMask that FlexAttention gets."""

    def supports(self, case: Case) -> bool:
        return _has_block_mask(case)

    def precompile(self, case: Case, pass_name: str) -> None:
        q, k, v = _heads_first(make_data(case, filled=False))
        options = options_of(block_mask_of(case), q, case.seq_k)
        with torch.set_grad_enabled(pass_name != "fwd"):
            flashjit.precompile(*(x.transpose(1, 2) for x in (q, k, v)), **options)

    def bind(self, case: Case, data: Data, pass_name: str) -> Run:
        blocks = block_mask_of(case)

        def attend() -> Tensor:
            with torch.set_grad_enabled(pass_name != "fwd"):
                q, k, v = _heads_first(data)
                out: Tensor = flashjit.flex_attention(q, k, v, None, blocks, return_lse=True)[0]
            return out.transpose(1, 2)

        return _bind(attend, case, data, pass_name)


@dataclass(frozen=True)
class Plain(Flashjit):
    """The same shape and mask, without the score function or dropout."""

    name: str = "plain"

    def precompile(self, case: Case, pass_name: str) -> None:
        super().precompile(case.plain, pass_name)

    def bind(self, case: Case, data: Data, pass_name: str) -> Run:
        return super().bind(case.plain, data, pass_name)


Contender = Peer | Flashjit
