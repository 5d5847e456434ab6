"""PyTorch's own SDPA and varlen_attn, run on flashjit."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn import attention as registry
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.functional import scaled_dot_product_attention as sdpa

import flashjit
from drop_ins import check_call, check_like_torch
from flashjit._native.launch import Launcher
from reference import Problem, boundaries, random_qkv, random_tensor
from serving import Requests

aten = torch.ops.aten


@pytest.fixture
def launches(monkeypatch: pytest.MonkeyPatch) -> list[Any]:
    """Has an entry for each pass that flashjit runs."""
    seen, run = [], Launcher.run
    monkeypatch.setattr(Launcher, "run", lambda *given: seen.append(run(*given)))
    return seen


@pytest.fixture
def replaced(launches: list[Any]) -> Iterator[list[Any]]:
    with flashjit.replace_sdpa():
        yield launches


def test_it_can_be_undone(device: str, launches: list[Any]) -> None:
    x = random_tensor(1, 2, 9, 64, device=device)

    def state() -> Any:
        return torch.backends.cuda.cudnn_sdp_enabled(), torch.compiler.config.cache_key_tag

    before, theirs = state(), sdpa(x, x, x)
    with flashjit.replace_sdpa() as replacement:
        flashjit.replace_sdpa().remove()
        with torch.inference_mode():
            assert torch.equal(sdpa(x, x, x), flashjit.scaled_dot_product_attention(x, x, x))
    replacement.remove()
    assert torch.equal(sdpa(x, x, x), theirs)
    assert (len(launches), state()) == (2, before)


def test_pytorchs_registry_has_it(device: str, launches: list[Any]) -> None:
    if not hasattr(registry, "restore_flash_attention_impl"):
        pytest.skip("this PyTorch cannot undo an activation")
    x = random_tensor(1, 2, 9, 64, device=device)
    registry.activate_flash_attention_impl("flashjit")
    try:
        sdpa(x, x, x)
    finally:
        registry.restore_flash_attention_impl()
    sdpa(x, x, x)
    assert len(launches) == 1


@pytest.mark.parametrize("kind", ["causal", "mask", "float32", "compiled"])
def test_sdpa(device: str, replaced: list[Any], kind: str) -> None:
    dtype = torch.float32 if kind == "float32" else torch.bfloat16
    tensors = [x.transpose(1, 2) for x in random_qkv((2, 4, 2, 30, 50), 64, device, dtype)]
    mask = torch.rand(30, 50, device=device) < 0.7 if kind in ("mask", "compiled") else None
    function = partial(sdpa, attn_mask=mask, is_causal=kind == "causal", enable_gqa=True)
    ours = torch.compile(function, backend="aot_eager") if kind == "compiled" else function
    check_like_torch(ours, function, *tensors)  # the second runs under sdpa_kernel(MATH)
    assert len(replaced) == 2


def test_compiled_code_follows_the_switch(launches: list[Any]) -> None:
    x, counts = torch.randn(1, 2, 9, 16), []
    for context in (contextlib.nullcontext, flashjit.replace_sdpa, contextlib.nullcontext):
        torch.compiler.reset()
        with context():
            torch.compile(lambda x: sdpa(x, x, x), backend="aot_eager", dynamic=True)(x)
        counts.append(len(launches))
    assert counts == [0, 1, 1]


def test_torch_func(device: str, replaced: list[Any]) -> None:
    def operator(x: Tensor) -> Tensor:
        return aten._flash_attention_forward(x, x, x, None, None, 9, 9, 0.0, False, False)[0]

    x = random_tensor(2, 9, 2, 64, device=device).requires_grad_()
    for function in (operator, lambda x: sdpa(x, x, x)):
        (expected,) = torch.autograd.grad(function(x).sum(), x)
        gradient = torch.func.grad(lambda x, function=function: function(x).sum())(x)
        assert (gradient - expected).norm() < 2**-6 * expected.norm()
    assert len(replaced) == (8 if device == "cuda" else 6)  # the CPU has no flash back end


def test_a_module_of_pytorchs_under_autocast(device: str, replaced: list[Any]) -> None:
    layer = torch.nn.MultiheadAttention(128, 2, batch_first=True, device=device)

    def attend(x: Tensor) -> Tensor:
        return layer.to(x.dtype)(x, x, x, need_weights=False)[0]

    x = random_tensor(2, 30, 128, device=device)
    layer.bfloat16()
    check_like_torch(attend, attend, x)
    with torch.autocast(device, torch.bfloat16):
        assert attend(x.float()).dtype == torch.bfloat16
    assert len(replaced) == 3


def test_pytorch_keeps_what_flashjit_cannot_do(replaced: list[Any]) -> None:
    def attend(x: Tensor) -> Tensor:
        return sdpa(x, x, x)

    x = torch.randn(2, 5, 16)
    for each in (x.double(), x.repeat(1, 1, 17)):
        weights = (each @ each.mT / each.shape[-1] ** 0.5).softmax(-1)
        torch.testing.assert_close(attend(each), weights @ each)
    assert torch.func.jvp(lambda x: sdpa(x, x, x[..., :8]), (x,), (x,))[1].shape == (2, 5, 8)
    with sdpa_kernel(SDPBackend.MATH):
        (first,) = torch.autograd.grad(attend(x.requires_grad_()).sum(), x, create_graph=True)
        first.square().sum().backward()
    assert not replaced


def test_varlen_attn(device: str, replaced: list[Any]) -> None:
    tensors = [x[0] for x in random_qkv((1, 2, 2, 60, 90), 64, device)]
    edges = boundaries([41, 19], device), boundaries([20, 70], device)
    options = {"layout": "thd", "cu_seqlens_q": edges[0], "cu_seqlens_k": edges[1], "causal": True}
    has_window = "window_size" in inspect.signature(varlen.varlen_attn).parameters
    causal = {"window_size": (-1, 0)} if has_window else {"is_causal": True}
    check_call(
        Problem(*tensors, options),
        lambda q, k, v: varlen.varlen_attn(q, k, v, *edges, 41, 70, **causal),
    )
    assert len(replaced) == 2


@pytest.mark.skipif(not hasattr(varlen, "varlen_attn_out"), reason="needs a later PyTorch")
def test_varlen_attn_over_pages(device: str, replaced: list[Any]) -> None:
    requests = Requests(device, (4, 2), [2, 130, 57], [1, 70, 5], dim=64, page_size=16)
    q, k, v, table = (requests.arguments[x] for x in ("q", "k_cache", "v_cache", "page_table"))
    given = q, k, v, requests.cu_seqlens_q, None, 70, 130
    options = {"seqused_k": requests.arguments["lengths"], "block_table": table, "enable_gqa": True}
    out = varlen.varlen_attn_out(torch.empty_like(q), *given, **options)
    requests.check({"out": out})
    assert torch.equal(varlen.varlen_attn(*given, **options), out)
    assert len(replaced) == 2


def test_flash_operators_keep_pytorchs_contract(device: str, replaced: list[Any]) -> None:
    """The strides of its meta kernels, and one pattern of dropout in both passes."""
    x = torch.eye(64, dtype=torch.bfloat16, device=device).repeat(2, 2, 1, 1).transpose(1, 2)

    def both_passes(x: Tensor) -> Any:
        call = None, None, 64, 64, 0.5, False
        out, lse, seed, unused, _ = aten._flash_attention_forward(x, x, x, *call, False)
        return (
            out,
            lse,
            seed,
            *aten._flash_attention_backward(x, x, x, x, out, lse, *call, seed, unused),
        )

    results = both_passes(x)
    for ours, meta in zip(results, both_passes(x.to("meta")), strict=True):
        assert (ours.shape, ours.stride(), ours.dtype) == (meta.shape, meta.stride(), meta.dtype)
    assert torch.equal(results[-1] != 0, results[0].transpose(1, 3) != 0)
    assert 0.4 < float((results[0] == 0).float().mean()) < 0.6


@pytest.mark.gpu
@pytest.mark.parametrize("caller", ["operator", "jagged"])
def test_pytorchs_own_callers_of_the_flash_operators(replaced: list[Any], caller: str) -> None:
    def jagged(*tensors: Tensor) -> Tensor:
        edges = boundaries([40, 40], "cuda").long()
        rows = (x.transpose(1, 2).flatten(0, 1) for x in tensors)
        q, k, v = (torch.nested.nested_tensor_from_jagged(x, edges).transpose(1, 2) for x in rows)
        return sdpa(q, k, v).transpose(1, 2).values().unflatten(0, (2, 40)).transpose(1, 2)

    def operator(*tensors: Tensor) -> Tensor:
        return aten._scaled_dot_product_flash_attention(*tensors)[0]

    function: Callable[..., Tensor] = jagged if caller == "jagged" else operator
    check_like_torch(function, sdpa, *random_tensor(3, 2, 2, 40, 64, device="cuda"))
    assert len(replaced) == 2
