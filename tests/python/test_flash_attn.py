"""FlashAttention-2's functions, and what FlashAttention-3's share with them."""

import inspect
import math
import warnings
from typing import Any
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import flashjit
from drop_ins import check_call, check_like_torch, with_kvcache
from flashjit import flash_attn as fa2
from flashjit import flash_attn_interface as fa3
from flashjit._drop_ins import flash_common
from reference import Problem, boundaries, random_qkv, random_tensor
from serving import Requests

OPTIONS_2 = """dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0
    alibi_slopes=None deterministic=False return_attn_probs=False"""
OPTIONS_3 = """softmax_scale=None causal=False qv=None q_descale=None k_descale=None v_descale=None
    window_size=(-1,-1) attention_chunk=0 softcap=0.0 num_splits=1 pack_gqa=None deterministic=False
    sm_margin=0 return_attn_probs=False"""
PACKING = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
CACHE = "rotary_cos=None rotary_sin=None cache_seqlens=None cache_batch_idx=None cache_leftpad=None"
SIGNATURES = {
    fa2.flash_attn_func: f"q k v {OPTIONS_2}",
    fa2.flash_attn_kvpacked_func: f"q kv {OPTIONS_2}",
    fa2.flash_attn_qkvpacked_func: f"qkv {OPTIONS_2}",
    fa2.flash_attn_varlen_func: f"q k v {PACKING} {OPTIONS_2} block_table=None",
    fa2.flash_attn_varlen_kvpacked_func: f"q kv {PACKING} {OPTIONS_2}",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {OPTIONS_2}",
    fa2.flash_attn_with_kvcache: f"""q k_cache v_cache k=None v=None {CACHE} block_table=None
        softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 rotary_interleaved=True
        alibi_slopes=None num_splits=0 return_softmax_lse=False""",
    fa3.flash_attn_func: f"q k v {OPTIONS_3}",
    fa3.flash_attn_varlen_func: f"q k v {PACKING} seqused_q=None seqused_k=None {OPTIONS_3}",
    fa3.flash_attn_with_kvcache: f"""q k_cache v_cache k=None v=None qv=None {CACHE} page_table=None
        cu_seqlens_q=None cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None q_descale=None
        k_descale=None v_descale=None softmax_scale=None causal=False window_size=(-1,-1)
        attention_chunk=0 softcap=0.0 rotary_interleaved=True scheduler_metadata=None num_splits=0
        pack_gqa=None sm_margin=0 return_softmax_lse=False""",
}
both_versions = pytest.mark.parametrize("module", [fa2, fa3], ids=["2", "3"])


def test_signatures() -> None:
    for function, expected in SIGNATURES.items():
        assert [
            x.name if x.default is x.empty else f"{x.name}={x.default}".replace(" ", "")
            for x in inspect.signature(function).parameters.values()  # type: ignore[arg-type]
        ] == expected.split()


@both_versions
def test_same_as_pytorch(device: str, module: Any) -> None:
    """With an odd head size, and an open side of the window given as -2."""
    mask = torch.ones(50, 90, dtype=torch.bool, device=device).triu(40 - 25)

    def theirs(*tensors: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in tensors)
        return scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)

    def ours(*tensors: Tensor) -> Any:
        return module.flash_attn_func(*tensors, window_size=(25, -2))

    check_like_torch(ours, theirs, *random_qkv((2, 4, 2, 50, 90), 59, device))


@pytest.mark.parametrize("form", ["", "kvpacked_", "qkvpacked_"])
@pytest.mark.parametrize("varlen", ["", "varlen_"])
def test_every_form_takes_every_option(device: str, varlen: str, form: str) -> None:
    q, k, v = random_qkv((2, 2, 2, 70, 70), 64, device)
    slopes = torch.rand(2, 2, device=device) / 4
    options = {
        "scale": 0.3,
        "causal": True,
        "window": (20, 0),
        "softcap": 4.0,
        "alibi_slopes": slopes,
    }
    packing: list[Any] = []
    if varlen:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        edges = boundaries([101, 39], device)
        options |= {"layout": "thd", "cu_seqlens_q": edges}
        packing = [edges, 101] if form == "qkvpacked_" else [edges, edges, 101, 101]

    def run(q: Tensor, k: Tensor, v: Tensor) -> Any:
        tensors = {
            "": [q, k, v],
            "kvpacked_": [q, torch.stack([k, v], dim=-3)],
            "qkvpacked_": [torch.stack([q, k, v], dim=-3)],
        }[form]
        function = getattr(fa2, f"flash_attn_{varlen}{form}func")
        result = function(*tensors, *packing, 0.0, 0.3, True, (20, 5), 4.0, slopes, True, True)
        assert result[2].numel() == 0
        return result

    check_call(Problem(q, k, v, options), run)


def test_dropout(device: str) -> None:
    q, k, v = random_qkv((2, 2, 2, 70, 70), 64, device)
    torch.manual_seed(1)
    expected = flashjit.attention(q, k, v, dropout=0.5)
    torch.manual_seed(1)
    assert torch.equal(fa2.flash_attn_func(q, k, v, 0.5), expected)


@pytest.mark.parametrize(
    ("module", "seq_k", "mark"), [(fa2, 3, math.inf), (fa3, 3, -math.inf), (fa3, 0, math.inf)]
)
def test_rows_that_see_no_key(device: str, module: Any, seq_k: int, mark: float) -> None:
    tensors = random_qkv((1, 2, 2, 5, seq_k), 64, device)
    out, lse, *_ = module.flash_attn_func(*tensors, causal=True, return_attn_probs=True)
    assert not out[:, : 5 - seq_k].any()
    assert lse[..., : 5 - seq_k].unique().tolist() == [mark]
    assert lse[..., 5 - seq_k :].isfinite().all()


@both_versions
@pytest.mark.parametrize(
    "cache",
    [{"left_padding": [3, 0, 9]}, {"page_size": 16}, {"page_size": 48}, {"dim": 59}],
    ids=str,
)
def test_kv_cache(device: str, module: Any, cache: dict[str, Any]) -> None:
    requests = Requests(device, (4, 2), [2, 130, 57], 2, append=True, **{"dim": 64, **cache})
    options = {"causal": True, "softcap": 4.0}
    results = with_kvcache(module, requests, window_size=(40, -1), num_splits=2, **options)
    requests.check(results, window=(40, 0), **options)


@pytest.mark.parametrize(
    ("module", "dim", "cache_dtype"),
    [
        *((module, dim, None) for module in (fa2, fa3) for dim in (320, 392, 512)),
        (fa3, 384, torch.float8_e4m3fn),
    ],
)
def test_kv_cache_with_wide_heads(device: str, module: Any, dim: int, cache_dtype: Any) -> None:
    """Only the values need padding, so the keys are read in place."""
    cache: dict[str, Any] = {"cache_dtype": cache_dtype, "page_size": 16, "append": True}
    requests = Requests(device, (4, 2), [2, 70], 2, dim, **cache)
    with mock.patch.object(flash_common, "decode", wraps=flashjit.decode) as decode:
        requests.check(with_kvcache(module, requests, causal=True), causal=True)
    k_cache, v_cache = decode.call_args.args[1:]
    assert k_cache is requests.arguments["k_cache"]
    assert (v_cache is requests.arguments["v_cache"]) == (dim == 512)


@both_versions
@pytest.mark.parametrize("dim", [320, 512])
def test_wide_heads(device: str, module: Any, dim: int) -> None:
    problem = Problem(*random_qkv((1, 4, 2, 20, 40), dim, device), {"causal": True})
    check_call(problem, lambda q, k, v: module.flash_attn_func(q, k, v, causal=True))


def test_kv_cache_with_alibi_and_one_length(device: str) -> None:
    requests = Requests(device, (4, 2), [57, 57], dim=64)
    slopes = torch.rand(4, device=device)
    results = with_kvcache(fa2, requests, cache_seqlens=57, alibi_slopes=slopes, softmax_scale=0.3)
    requests.check(results, alibi_slopes=slopes, scale=0.3)


@both_versions
@pytest.mark.parametrize("causal", [False, True])
def test_rotary_moves_queries_only_under_a_mask(device: str, module: Any, causal: bool) -> None:
    q, k, v = random_qkv((2, 4, 2, 3, 3), 64, device)
    caches = random_tensor(2, 2, 40, 2, 64, device=device)
    expected_caches, angles = caches.clone(), torch.rand(40, 16, device=device) * 6
    lengths = torch.tensor([5, 30], dtype=torch.int32, device=device)
    options = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": False}
    options |= {"causal": causal}
    out = module.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, **options)
    options |= {"lengths": lengths, "k_new": k, "v_new": v, "rotary_advance_queries": causal}
    assert torch.equal(out, flashjit.decode(q, *expected_caches, **options))  # type: ignore[arg-type]
    assert torch.equal(caches, expected_caches)


def test_varlen_over_pages(device: str) -> None:
    requests = Requests(device, (4, 2), [2, 130, 57], [1, 70, 5], dim=64, page_size=16)
    q, k, v, table = (requests.arguments[x] for x in ("q", "k_cache", "v_cache", "page_table"))
    packing = requests.cu_seqlens_q, requests.cu_seqlens_k, 70, 130
    out = fa2.flash_attn_varlen_func(q, k, v, *packing, causal=True, block_table=table)
    requests.check({"out": out}, causal=True)


def test_refusals() -> None:
    q, k, v = random_qkv((1, 2, 2, 5, 5), 64, "cpu")
    edges = boundaries([5], "cpu")
    with pytest.raises(flashjit.InvalidArgument, match=r"expected \[batch, seq, 3, head, dim\]"):
        fa2.flash_attn_qkvpacked_func(torch.stack([k, v], dim=2))
    with pytest.raises(flashjit.InvalidArgument, match="window_size"):
        fa2.flash_attn_func(q, k, v, window_size=(1, 2, 3))
    with pytest.raises(flashjit.InvalidArgument, match="dropout_p=0"):
        fa2.flash_attn_varlen_func(q[0], k, v, edges, edges, 5, 5, 0.1, block_table=edges[None])


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_attention_probabilities_show_the_dropout(device: str, packed: bool) -> None:
    q, k, v = random_qkv((2, 4, 2, 20, 150), 16, device, torch.float32)
    options = {"dropout_p": 0.25, "causal": True, "return_attn_probs": True}
    if packed:
        edges = boundaries([20, 20], device), boundaries([150, 150], device)
        rows = (x.flatten(0, 1) for x in (q, k, v))
        out, _, signed = fa2.flash_attn_varlen_func(*rows, *edges, 20, 150, **options)
    else:
        out, _, signed = fa2.flash_attn_func(q, k, v, **options)
    assert signed.shape == (2, 4, 128, 256)
    k, v = (x.repeat_interleave(2, dim=2).double() for x in (k, v))
    hidden = torch.ones(20, 150, dtype=torch.bool, device=device).triu(131)
    scores = (torch.einsum("bqhd,bkhd->bhqk", q.double(), k) / 4).masked_fill(hidden, -math.inf)
    signed, weights = signed[..., :20, :150], scores.softmax(-1)
    expected = torch.einsum("bhqk,bkhd->bqhd", weights * (signed > 0) / 0.75, v)
    torch.testing.assert_close(out.view(q.shape), expected.float())
    for keys in (slice(0, 128), slice(128, 150)):
        greatest = weights[..., keys.start :].amax(-1, keepdim=True)
        torch.testing.assert_close(signed[..., keys].abs(), (weights[..., keys] / greatest).float())


def without_a_backward_pass(device: str) -> dict[str, Any]:
    k, v = random_tensor(2, 1, 16, 2, 64, device=device)
    table, edges = torch.zeros(1, 1, dtype=torch.int32, device=device), boundaries([16], device)
    fp8 = torch.float8_e4m3fn
    return {
        "fp8": lambda q: fa3.flash_attn_func(q.to(fp8), k.to(fp8), v.to(fp8)),
        "latent cache": lambda q: fa3.flash_attn_with_kvcache(q, k, v, qv=q),
        "page_table": lambda q: fa3.flash_attn_with_kvcache(q, k, v, page_table=table),
        "append": lambda q: fa2.flash_attn_with_kvcache(k, k * 1, v * 1, q, q, cache_seqlens=0),
        "block_table": lambda q: fa2.flash_attn_varlen_func(
            q[0], k, v, edges, edges, 16, 16, block_table=table
        ),
    }


@pytest.mark.parametrize("kind", without_a_backward_pass("cpu"))
def test_only_backward_is_refused_where_there_is_none(device: str, kind: str) -> None:
    function = without_a_backward_pass(device)[kind]
    q = random_tensor(1, 16, 2, 64, device=device)
    expected = function(q)
    if kind == "fp8":
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    out = function(q.requires_grad_())
    assert torch.equal(out, expected)
    with pytest.raises(flashjit.InvalidArgument, match="has no gradients"):
        out.sum().backward()


@both_versions
def test_what_the_originals_ignore_is_ignored(module: Any) -> None:
    q, k, v = random_qkv((1, 2, 2, 5, 9), 64, "cpu")
    ignored: dict[str, Any] = {"softcap": -1.0}
    of_cache: dict[str, Any] = {"num_splits": -1}
    if module is fa3:
        ignored |= {"attention_chunk": -1, "k_descale": torch.full((1, 2), 3.0)}
        of_cache["rotary_seqlens"] = torch.tensor([1], dtype=torch.int32)
        of_cache["cu_seqlens_k_new"] = boundaries([5], "cpu")
        of_cache["scheduler_metadata"] = fa3.get_scheduler_metadata(1, 5, 9, 2, 2, 64, q)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for function, more in (
            (module.flash_attn_func, {}),
            (module.flash_attn_with_kvcache, of_cache),
        ):
            assert torch.equal(function(q, k, v, **ignored, **more), function(q, k, v))
