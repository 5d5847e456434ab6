"""torch.func, meta tensors, the FLOP counter and torch.jit.trace, against PyTorch's math SDPA."""

import io
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.func import grad, hessian, jacfwd, jacrev, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import flashjit
from flashjit import scaled_dot_product_attention as sdpa
from reference import boundaries

Function = Callable[..., Any]
math_sdpa = sdpa_kernel(SDPBackend.MATH)(torch.nn.functional.scaled_dot_product_attention)


def samples(device: str) -> list[Tensor]:
    """Three each of q, k, v, a mask and a bias."""
    mask = torch.rand(3, 2, 1, 9, 9, device=device) < 0.8
    bias = torch.randn(3, 2, 9, 9, device=device)
    return [*torch.randn(3, 3, 2, 2, 9, 16, device=device), mask, bias]


def loss(function: Function) -> Function:
    return lambda *tensors: function(*tensors).square().sum()


def through_autograd(function: Function, q: Tensor, *others: Tensor) -> Any:
    q = q.clone().requires_grad_()
    return torch.autograd.grad(loss(function)(q, *others), q)


USES: dict[str, Function] = {
    "vmap": lambda f, q, k, v, m, b: vmap(f)(q, k, v),
    "shared keys": lambda f, q, k, v, m, b: vmap(f, (1, None, None))(q.movedim(0, 1), k[0], v[0]),
    "nested": lambda f, q, k, v, m, b: vmap(vmap(f))(q, k, v),
    "masks": lambda f, q, k, v, m, b: vmap(f)(q, k, v, m),
    "shared mask": lambda f, q, k, v, m, b: vmap(f, (0, 0, 0, None))(q, k, v, m[0]),
    "shared bias": lambda f, q, k, v, m, b: vmap(f, (0, 0, 0, None))(q, k, v, b[:2]),
    "only masks": lambda f, q, k, v, m, b: vmap(lambda m: f(q[0], k[0], v[0], m))(m),
    "one query": lambda f, q, k, v, m, b: torch.no_grad()(vmap(f))(q[..., :1, :], k, v),
    "grad": lambda f, q, k, v, m, b: grad(loss(f), (0, 1, 2, 3))(q[0], k[0], v[0], b[0]),
    "vjp": lambda f, q, k, v, m, b: vjp(f, q[0], k[0], v[0])[1](q[1]),
    "jacrev": lambda f, q, k, v, m, b: jacrev(f, (0, 1))(q[0, 0], k[0, 0], v[0, 0]),
    "per sample": lambda f, q, k, v, m, b: vmap(grad(loss(f), (0, 1)), (0, None, 0))(q, k[0], v),
    "per sample, of a bias": lambda f, q, k, v, m, b: vmap(grad(loss(f), 3), (0, 0, 0, None))(
        q, k, v, b[0]
    ),
    "grad of vmap": lambda f, q, k, v, m, b: grad(loss(vmap(f)))(q, k, v, m),
    "autograd of vmap": lambda f, q, k, v, m, b: through_autograd(vmap(f), q, k, v),
}


def assert_same(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_same_as_math_attention(device: str, use: Function) -> None:
    tensors = samples(device)
    assert_same(use(sdpa, *tensors), use(math_sdpa, *tensors))


def test_compiled_per_sample_gradients(device: str) -> None:
    tensors = samples(device)[:3]
    compiled = torch.compile(vmap(grad(loss(sdpa))), fullgraph=True, backend="aot_eager")
    assert_same(compiled(*tensors), vmap(grad(loss(math_sdpa)))(*tensors))


def test_a_plain_vmap_is_one_call() -> None:
    with torch.profiler.profile() as profile:
        vmap(sdpa)(*samples("cpu")[:3])
    assert [x.name for x in profile.events()].count("flashjit::attention") == 2  # outside, inside


def test_a_tensor_that_only_the_mask_reads_has_no_gradient() -> None:
    q, k, v, _, bias = samples("cpu")

    def attend(q: Tensor) -> Any:
        def sees(b: Any, h: Any, q: Any, kv: Any) -> Any:
            return bias[0, h, q, kv] > -1

        return flashjit.attention(q, k[0], v[0], layout="bhsd", mask_mod=sees)

    bias.requires_grad_()
    expected = through_autograd(math_sdpa, q, k[0], v[0], bias[0] > -1)
    assert_same(through_autograd(vmap(attend), q), expected)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_vmaps_randomness(device: str, randomness: str) -> None:
    x = torch.eye(16, device=device)[None, None]

    def weights_and_gradient(v: Tensor) -> Any:
        out, pull = vjp(lambda v: sdpa(x, x, v, dropout_p=0.5), v)
        return out, pull(x)[0]

    out, dv = vmap(weights_and_gradient, randomness=randomness)(torch.stack([x, x]))
    assert torch.equal(out[0], out[1]) == (randomness == "same")
    assert_same(dv, out.mT)


def test_what_cannot_be_done_is_refused() -> None:
    q, k, v = (x[0] for x in samples("cpu")[:3])
    for transform in (jacfwd, hessian):
        with pytest.raises(flashjit.InvalidArgument, match="forward mode"):
            transform(loss(sdpa))(q, k, v)
    with pytest.raises(flashjit.InvalidArgument, match="second derivative"):
        grad(loss(grad(loss(sdpa))))(q, k, v)
    with pytest.raises(flashjit.InvalidArgument, match="decode has no gradients"):
        through_autograd(vmap(flashjit.decode), q[None], k[None], v[None])
    with pytest.raises(flashjit.InvalidArgument, match="k_new is wrapped by a transform"):
        vmap(lambda x: flashjit.decode(q, k, v, lengths=0, k_new=x, v_new=x))(q[None])


def flops(function: Function, *tensors: Any, **options: Any) -> int:
    with FlopCounterMode(display=False) as counter:
        out = function(*tensors, **options)
        if out.requires_grad:
            out.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("queries", [1, 9])
def test_flops_are_those_of_math_attention(device: str, queries: int) -> None:
    shapes = (2, 4, queries, 16), (2, 2, 12, 16), (2, 2, 12, 32)
    tensors = [torch.randn(x, device=device, requires_grad=True) for x in shapes]
    with torch.set_grad_enabled(queries > 1):
        ours, theirs = (flops(f, *tensors, enable_gqa=True) for f in (sdpa, math_sdpa))
    assert ours == theirs > 0


def test_flops_follow_the_lengths() -> None:
    x, cache, each_pair = torch.randn(10, 2, 16), torch.randn(2, 20, 2, 16), 2 * 2 * (16 + 16)
    edges, lengths = boundaries([3, 7], "cpu"), torch.tensor([4, 1])
    assert flops(flashjit.attention, x, x, x, cu_seqlens_q=edges) == each_pair * (9 + 49)
    step = {"cu_seqlens_q": edges, "lengths": lengths, "k_new": x, "v_new": x}
    assert flops(flashjit.decode, x, cache, cache + 1, **step) == each_pair * (3 * 7 + 7 * 8)


def test_meta_tensors() -> None:
    q, k, v, mask, bias = (x[0].to("meta") for x in samples("cpu"))
    out = sdpa(q, k, v[..., :5], bias.requires_grad_(), is_causal=True)
    assert (out.shape, out.is_meta) == ((2, 2, 9, 5), True)
    assert torch.autograd.grad(out.sum(), bias)[0].shape == bias.shape
    assert sdpa(q, k, v, mask, 0.1).shape == q.shape
    out = flashjit.flash_attn.flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=0)
    assert (out.shape, out.is_meta) == (q.shape, True)
    with pytest.raises(flashjit.InvalidArgument, match="k is on cpu, but q is on meta"):
        sdpa(q, torch.zeros(k.shape), v)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("masked", [False, True], ids=["causal", "masked"])
def test_a_saved_jit_trace_takes_other_tensors(device: str, masked: bool) -> None:
    q, k, v, mask, _ = samples(device)

    def with_options(function: Function) -> Function:
        return lambda q, k, v, mask: function(
            q, k, v, mask if masked else None, is_causal=not masked, scale=q.size(-1) ** -0.3
        )

    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(with_options(sdpa), (q[0], k[0], v[0], mask[0, :1])), file)
    traced, plain = torch.jit.load(io.BytesIO(file.getvalue())), with_options(math_sdpa)
    others = q[1, :, :, :5], k[1], v[1], mask[1, :, :, :5]
    assert_same(traced(*others), plain(*others))
    assert_same(through_autograd(traced, *others), through_autograd(plain, *others))
