"""What others import from FlashAttention beside its attention functions, and under its names."""

import importlib
import importlib.metadata
import sys
from types import ModuleType
from typing import Any

import pytest
import torch
from torch import Tensor

import flashjit
from flashjit import flash_attn_interface as fa3
from flashjit.flash_attn import bert_padding
from flashjit.flash_attn import flash_attn_interface as fa2
from flashjit.flash_attn.layers import rotary
from reference import Problem, boundaries, random_qkv
from serving import Requests


def test_imports_find_the_drop_ins() -> None:
    with flashjit.replace_flash_attn():
        flashjit.replace_flash_attn().remove()
        import flash_attn
        import flash_attn_interface
        from flash_attn.bert_padding import unpad_input
        from flash_attn.flash_attn_interface import _wrapped_flash_attn_forward
        from flash_attn.layers.rotary import apply_rotary_emb
        from flash_attn_3.flash_attn_interface import _flash_attn_forward

        assert flash_attn.flash_attn_func is fa2.flash_attn_func
        assert flash_attn_interface.flash_attn_func is fa3.flash_attn_func
        assert (unpad_input, apply_rotary_emb) == (
            bert_padding.unpad_input,
            rotary.apply_rotary_emb,
        )
        assert _wrapped_flash_attn_forward is fa2._flash_attn_forward
        assert _flash_attn_forward is fa3._flash_attn_forward
        assert importlib.metadata.version("flash-attn") == flash_attn.__version__
        assert importlib.metadata.distribution("flash-attn-3").name == "flash_attn_3"
        with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.ops"):
            importlib.import_module("flash_attn.ops.triton.cross_entropy")
    assert not [name for name in sys.modules if name.startswith("flash_attn")]
    assert getattr(importlib.util.find_spec("flash_attn"), "origin", None) != "flashjit"


def test_an_original_that_is_in_use_is_not_replaced(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(sys.modules, "flash_attn", ModuleType("flash_attn"))
    with pytest.raises(flashjit.InvalidArgument, match="flash_attn is imported already"):
        flashjit.replace_flash_attn()


@pytest.mark.parametrize("version", ["2", "3", "2, compiled"])
def test_single_passes_make_a_ring(device: str, version: str) -> None:
    """Each part of the keys is differentiated with the `out` and `lse` of the whole."""
    problem = Problem(*random_qkv((2, 4, 2, 30, 50), 60, device), {"scale": 0.2, "softcap": 4.0})
    q, dout = problem.q, problem.dout
    parts = list(zip(problem.k.split(27, dim=1), problem.v.split(27, dim=1), strict=True))
    options = {"softmax_scale": 0.2, "softcap": 4.0}
    options |= {"window_size_left": -1, "window_size_right": -1}
    if version == "3":
        forward, backward, of_forward = fa3._flash_attn_forward, fa3._flash_attn_backward, {}
    else:
        forward, backward = fa2._flash_attn_forward, fa2._flash_attn_backward
        options |= {"dropout_p": 0.0, "causal": False, "alibi_slopes": None}
        of_forward = {"return_softmax": False}
    if "compiled" in version:
        forward, backward = (
            torch.compile(x, fullgraph=True, backend="aot_eager", dynamic=False)
            for x in (forward, backward)
        )
    outs, lses, _, _ = zip(*(forward(q, *x, **options, **of_forward) for x in parts), strict=True)
    out, lse = flashjit.merge(outs, lses)
    gradients = [[torch.empty_like(x) for x in (q, *part)] for part in parts]
    for part, (dq, dk, dv) in zip(parts, gradients, strict=True):
        backward(dout, q, *part, out, lse, dq=dq, dk=dk, dv=dv, deterministic=False, **options)
    dq, dk, dv = zip(*gradients, strict=True)
    problem.check({"out": out, "dq": sum(dq), "dk": torch.cat(dk, 1), "dv": torch.cat(dv, 1)})


def test_single_passes_share_their_dropout(device: str) -> None:
    """With packed sequences, and rows that see no key."""
    leaves = [x[0].requires_grad_() for x in random_qkv((1, 2, 2, 40, 30), 64, device)]
    call = boundaries([25, 15], device), boundaries([10, 20], device), 25, 20, 0.3, 0.2, True
    torch.manual_seed(1)
    expected = fa2.flash_attn_varlen_func(*leaves, *call, deterministic=True)
    torch.manual_seed(1)
    out, lse, _, state = fa2._flash_attn_varlen_forward(*leaves, *call)
    assert torch.equal(out, expected)
    assert not out.requires_grad
    gradients = [torch.empty_like(x) for x in leaves]
    arguments = out, *leaves, out, lse, *gradients, *call, -1, -1, 0.0, None, True
    fa2._flash_attn_varlen_backward(*arguments, state)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, leaves, out))
    with pytest.raises(flashjit.InvalidArgument, match="rng_state"):
        fa2._flash_attn_varlen_backward(*arguments)


def test_a_forward_pass_over_a_part_of_the_keys(device: str) -> None:
    q, k, v = (x[0] for x in random_qkv((1, 2, 2, 8, 60), 64, device))
    used = [*range(3, 20), *range(30, 55)]
    edges = boundaries([5, 3], device), boundaries([30, 30], device)
    first, end = torch.tensor([[3, 0], [20, 25]], dtype=torch.int32, device=device)
    out, lse, _, _ = fa2._flash_attn_varlen_forward(
        q, k, v, *edges, 5, 30, 0.0, 0.2, True, leftpad_k=first, seqused_k=end
    )
    options = {"layout": "thd", "causal": True, "scale": 0.2, "cu_seqlens_q": edges[0]}
    options["cu_seqlens_k"] = boundaries([17, 25], device)
    Problem(q, k[used], v[used], options, backward=False).check({"out": out, "lse": lse})


def test_version_3s_forward_pass_over_pages(device: str) -> None:
    requests = Requests(device, (4, 2), [2, 130, 57], [1, 70, 5], dim=64, page_size=16)
    given = requests.arguments
    out = torch.empty_like(given["q"])
    options = {name: given[name] for name in ("q", "page_table", "cu_seqlens_q")}
    options |= {"k": given["k_cache"], "v": given["v_cache"], "seqused_k": given["lengths"]}
    _, lse, _, _ = fa3._flash_attn_forward(**options, out_=out, causal=True)
    requests.check({"out": out, "lse": lse}, causal=True)


def test_padding() -> None:
    x = torch.randn(2, 4, 3, requires_grad=True)
    mask, unused = torch.tensor([[[1, 1, 1, 0], [0, 1, 0, 0]], [[0, 0, 0, 0], [0, 0, 1, 0]]])
    rows, indices, edges, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert (edges.tolist(), longest, used.tolist()) == ([0, 3, 5], 3, [3, 1])
    assert edges.dtype == used.dtype == torch.int32
    padded, kept = bert_padding.pad_input(rows, indices, 2, 4), (mask + unused)[..., None]
    assert torch.equal(padded, x * kept)
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], x * kept)
    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    rows, _, edges, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (edges.tolist(), longest) == ([0, 2, 3, 7], 4)
    assert torch.equal(rows, torch.cat([x[0, :3], x[1]]))


def by_complex_numbers(x: Tensor, factors: Tensor, interleaved: bool) -> Tensor:
    """Rotates the first 8 elements of [batch, seq, head, dim] by [..., seq, 4]."""
    order = torch.arange(8).view(4, 2) if interleaved else torch.arange(8).view(2, 4).T
    result, pairs = x.clone(), torch.view_as_complex(x[..., order].contiguous())
    result[..., order] = torch.view_as_real(pairs * factors[..., None, :])
    return result


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("form", ["plain", "in place", "packed"])
def test_apply_rotary_emb(interleaved: bool, form: str) -> None:
    x, offsets = torch.randn(2, 5, 3, 12, requires_grad=True), torch.tensor([4, 1])
    table = torch.polar(torch.ones(9, 4), torch.rand(9, 4) * 6)
    expected = by_complex_numbers(x, table[offsets[:, None] + torch.arange(5)], interleaved)
    given = x.detach().clone().requires_grad_()
    rows, edges = (
        (given.flatten(0, 1), boundaries([5, 5], "cpu")) if form == "packed" else (given, None)
    )
    options: Any = table.real, table.imag, interleaved, form == "in place", offsets, edges
    out = rotary.apply_rotary_emb(rows, *options).view(x.shape)
    torch.testing.assert_close((out, given), (expected, expected if form == "in place" else x))
    torch.testing.assert_close(*(torch.autograd.grad(*y, x) for y in ((out, given), (expected, x))))
    with pytest.raises(flashjit.InvalidArgument, match="rotary position lies outside"):
        rotary.apply_rotary_emb(x, table.real, table.imag, seqlen_offsets=5)


@pytest.mark.parametrize("scale_base", [None, 16.0])
def test_the_rotary_layer(scale_base: float | None) -> None:
    layer, qkv = rotary.RotaryEmbedding(8, 100, scale_base=scale_base), torch.randn(2, 5, 3, 2, 12)
    shares, positions = torch.arange(4) / 4, torch.arange(3.0, 8.0)[:, None]
    factors = torch.polar(torch.ones(5, 4), positions * 100**-shares)
    growth = ((shares + 0.4) / 1.4) ** ((positions - 4) / scale_base) if scale_base else 1
    q, k, v = qkv.unbind(2)
    q, k = (
        by_complex_numbers(q, factors * growth, False),
        by_complex_numbers(k, factors / growth, False),
    )
    expected = torch.stack([q, k, v], dim=2)
    torch.testing.assert_close(layer(qkv.clone(), seqlen_offset=3), expected)
    heads = layer(qkv.flatten(2, 3).clone(), seqlen_offset=3, num_heads_q=2)
    torch.testing.assert_close(heads, expected.flatten(2, 3))
    layer(qkv[:, :, 0], qkv[:, :, 1:], 3)
    torch.testing.assert_close(qkv, expected)
