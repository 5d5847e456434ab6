"""Scores at their extremes: a dominant key, huge scores, and rows that a finite number hides."""

import pytest
import torch

import flashjit

HIDING = [torch.finfo(torch.float32).min, -1e9]


def test_a_dominant_key_loses_nothing_to_rounding(device):
    q, k, v = torch.zeros(3, 1, 64, 1, 64, dtype=torch.bfloat16, device=device)
    q[0, :, 0, 0] = 12 + torch.arange(64, device=device) / 24
    k[0, 60, 0, 0], v[0, 60] = 12, 1.875
    out = flashjit.attention(q.requires_grad_(), k, v)
    out.sum().backward()
    assert out.eq(1.875).all()
    assert q.grad.abs().max() < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_huge_scores_pick_one_key(device, dtype):
    q, k, v, dout = torch.randn(4, 1, 200, 1, 64, device=device).to(dtype)
    chosen = (q[0, :, 0].double() @ k[0, :, 0].double().T).argmax(dim=1)
    expected = torch.zeros_like(v[0], dtype=torch.float32).index_add(0, chosen, dout[0].float())
    for exponent in (20, 24, 28, 32):
        out = flashjit.attention(q, k, v.requires_grad_(), scale=0.09 * 2**exponent)
        (dv,) = torch.autograd.grad(out, v, dout)
        assert torch.equal(out[0], v[0, chosen])
        torch.testing.assert_close(dv[0], expected.to(dtype))


def hidden_row(keys, bias, device, dtype=torch.bfloat16):
    q, k, v = (torch.zeros(1, n, 1, 64, dtype=dtype, device=device) for n in (1, keys, keys))
    return q, k, v, torch.full((keys,), bias, device=device)


@pytest.mark.parametrize("bias", HIDING)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_hidden_row_shares_its_gradient_between_its_keys(device, dtype, bias):
    q, k, v, bias = hidden_row(4, bias, device, dtype)
    flashjit.attention(q, k, v.requires_grad_(), bias=bias).sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 0.25))


@pytest.mark.parametrize("bias", HIDING)
def test_splits_of_a_hidden_row_count_by_their_keys(device, bias):
    q, k, v, bias = hidden_row(300, bias, device)
    v[:, -44:] = 1
    out = flashjit.decode(q, k, v, bias=bias, num_splits=2)
    torch.testing.assert_close(out, torch.full_like(out, 44 / 300))


def merged(q, k, v, bias):
    parts = [
        flashjit.attention(q, k[:, keys], v[:, keys], bias=bias[keys], return_lse=True)
        for keys in (slice(0, 2), slice(2, 3), slice(3, 8))
    ]
    first = flashjit.merge(*zip(*parts[:2], strict=True))
    return flashjit.merge(*zip(first, parts[2], strict=True))[0]


@pytest.mark.parametrize("compiled", [False, True])
def test_merged_parts_of_a_hidden_row_count_by_their_keys(device, compiled):
    function = torch.compile(merged, backend="aot_eager", fullgraph=True) if compiled else merged
    for bias in HIDING:
        q, k, v, bias = hidden_row(8, bias, device, torch.float32)
        v[:, 2] = 8
        out = function(q, k, v.requires_grad_(), bias)
        out.sum().backward()
        torch.testing.assert_close(out, torch.ones_like(out))
        torch.testing.assert_close(v.grad, torch.full_like(v, 1 / 8))


@pytest.mark.parametrize("trained", [False, True], ids=["by the kernel", "by PyTorch"])
def test_merge_refuses_such_parts_once_they_have_lost_their_residuals(device, trained):
    q, k, v, bias = hidden_row(3, -1e9, device)
    v[:, 2] = 3

    def parts():
        for keys in (slice(0, 2), slice(2, 3)):
            out, lse = flashjit.attention(
                q, k[:, keys], v[:, keys], bias=bias[keys], return_lse=True
            )
            yield out.requires_grad_(trained), lse.clone()

    def merge():
        out, _ = flashjit.merge(*zip(*parts(), strict=True))
        out = out.cpu()
        flashjit.check_faults()
        return out

    with pytest.raises(flashjit.InvalidArgument, match="`residual` attribute"):
        merge()
    bias[2] = 0  # a hidden part beside a visible one has no weight
    assert merge().eq(3).all()
