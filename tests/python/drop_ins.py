"""Holds a drop-in to the accuracy rule, against the reference or against PyTorch's own function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flashjit import flash_attn
from reference import Problem
from serving import Requests

Function = Callable[..., Any]


def check_call(problem: Problem, function: Function) -> None:
    """`function(q, k, v, **trained)` gives `out` or `(out, lse, ...)` for the problem's options."""
    tensors = {"q": problem.q, "k": problem.k, "v": problem.v, **problem.trained}
    leaves = {name: x.detach().requires_grad_(problem.backward) for name, x in tensors.items()}
    result = function(**leaves)
    outputs = (result,) if isinstance(result, Tensor) else result[:2]
    results = dict(zip(("out", "lse"), (x.detach() for x in outputs), strict=False))
    assert results["out"].shape == problem.dout.shape
    if problem.backward:
        count = 1 + problem.lse_gradient
        incoming = (problem.dout, problem.dlse)[:count]
        gradients = torch.autograd.grad(outputs[:count], list(leaves.values()), incoming)
        results |= {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
    problem.check(results)


def _with_gradients(function: Function, tensors: list[Tensor], dout: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_(torch.is_grad_enabled()) for x in tensors]
    out = function(*leaves)
    assert out.shape == dout.shape
    gradients = torch.autograd.grad(out, leaves, dout.to(out.dtype)) if out.requires_grad else ()
    return [out.detach(), *gradients]


def check_like_torch(ours: Function, theirs: Function, *tensors: Tensor) -> None:
    """`theirs` calls PyTorch's SDPA: in float64 for the truth, and as the plain implementation."""
    reduced = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # else it works in float32
    try:
        with sdpa_kernel(SDPBackend.MATH):
            dout = torch.randn_like(theirs(*tensors))
            exact = _with_gradients(theirs, [x.double() for x in tensors], dout)
            plain = _with_gradients(theirs, list(tensors), dout)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(reduced)
    actual = _with_gradients(ours, list(tensors), dout)
    for place, (result, right, usual) in enumerate(zip(actual, exact, plain, strict=True)):
        assert (result.shape, result.dtype) == (usual.shape, usual.dtype)
        error, baseline = (float((x - right).abs().max()) for x in (result, usual))
        assert error <= (3 if place else 2) * baseline + 1e-5, f"result {place}"


def with_kvcache(module: Any, requests: Requests, **options: Any) -> dict[str, Tensor]:
    """`requests.run`, through either version's flash_attn_with_kvcache."""
    names = {
        "k_new": "k",
        "v_new": "v",
        "lengths": "cache_seqlens",
        "slots": "cache_batch_idx",
        "left_padding": "cache_leftpad",
        "page_table": "block_table" if module is flash_attn else "page_table",
    }
    arguments = {names.get(name, name): x for name, x in requests.arguments.items()}
    result = module.flash_attn_with_kvcache(**arguments | options, return_softmax_lse=True)
    assert len(result) == (2 if module is flash_attn else 4)
    return {"out": result[0], "lse": result[1]}
