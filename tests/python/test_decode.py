"""Decoding over each form of KV cache."""

from typing import Any

import pytest
import torch
from torch import Tensor

import flashjit
from reference import Problem, assert_same_bits, random_qkv, random_tensor
from serving import Requests

LENGTHS = [300, 3, 17, 128, 777]
CACHES: dict[str, dict[str, Any]] = {
    "contiguous": {"lengths": [0, *LENGTHS]},
    "left padding": {"left_padding": [0, 5, 130, 1, 64], "append": True},
    "pages of 1": {"page_size": 1},
    "pages of 4": {"page_size": 4, "append": True},
    "pages of 256": {"page_size": 256, "lengths": [0, *LENGTHS]},
    "pages of 48": {"page_size": 48, "append": True},
    "padded pages of 19": {"page_size": 19, "left_padding": [0, 5, 130, 1, 64], "append": True},
    "packed": {"queries": [200, 0, 1, 7, 1], "page_size": 16, "append": True},
    "e4m3": {"cache_dtype": torch.float8_e4m3fn, "page_size": 16, "append": True},
    "e5m2": {"cache_dtype": torch.float8_e5m2},
}


@pytest.mark.parametrize("cache", CACHES)
def test_each_cache_at_each_split_count(device: str, cache: str) -> None:
    requests = Requests(device, (6, 2), **{"lengths": LENGTHS, "queries": 3, **CACHES[cache]})
    results = [requests.run(causal=True, num_splits=n, check=True) for n in (0, 1, 4, 256)]
    requests.check(*results, causal=True)


def test_the_options_of_attention(device: str) -> None:
    requests = Requests(device, (6, 2), [0, *LENGTHS], 3, dim=64, page_size=16)
    gain, hidden = torch.rand(6, device=device) + 0.5, torch.rand(6, 777, device=device) < 0.3
    options: dict[str, Any] = {
        "window": (200, 1),
        "scale": 0.2,
        "softcap": 8.0,
        "alibi_slopes": torch.rand(6, 6, device=device) / 50,
        "sinks": torch.randn(6, device=device),
        "score_mod": lambda score, b, h, q, kv: score * gain[h] + q,
        "mask_mod": lambda b, h, q, kv: ~hidden[b, kv],
    }
    requests.check(*(requests.run(num_splits=n, **options) for n in (1, 3)), **options)


def test_each_layout_and_plain_lengths(device: str) -> None:
    q, k, v = random_qkv((2, 6, 2, 3, 150), 128, device)
    problem = Problem(q, k[:, 9:100], v[:, 9:100], {"causal": True}, backward=False)
    options: dict[str, Any] = {"causal": True, "return_lse": True}
    spans: list[dict[str, Any]] = [
        {"lengths": 100, "left_padding": 9},
        {"lengths": torch.tensor([100, 0, 100], device=device)[::2], "left_padding": 9},
    ]
    results = [flashjit.decode(q, k, v, **span, **options) for span in spans]
    results.append(flashjit.decode(q, problem.k, problem.v, **options))

    bhsd = [x.transpose(1, 2).contiguous() for x in (q, problem.k, problem.v)]
    out, lse = flashjit.decode(bhsd[0], bhsd[1], bhsd[2], layout="bhsd", **options)
    results.append((out.transpose(1, 2), lse))

    k_cache, v_cache = (x.clone()[:, :, :, None].expand(2, 150, 2, 3, 128) for x in (k, v))
    new: dict[str, Any] = {"k_new": k_cache[:, 97:100].clone()[:, :, :, :1], "left_padding": 9}
    new["v_new"] = v[:, 97:100, :, None].expand(2, 3, 2, 3, 128)
    k_cache[:, 97:, :, 0], v_cache[:, 97:, :, 0] = torch.nan, torch.nan
    new |= {"layout": "bsghd", "lengths": 97}
    out, lse = flashjit.decode(q.view(2, 3, 2, 3, 128), k_cache, v_cache, **new, **options)
    assert out.shape == (2, 3, 2, 3, 128)
    results.append((out.flatten(2, 3), lse))
    problem.check(*({"out": out, "lse": lse} for out, lse in results))


@pytest.mark.parametrize(("interleaved", "advance"), [(True, True), (False, True), (True, False)])
def test_rotary_embedding(device: str, interleaved: bool, advance: bool) -> None:
    requests = Requests(device, (6, 2), LENGTHS, 3, page_size=16, append=True)
    # Quarter turns are exact, so turning the inputs back leaves the expected results as they are.
    angles = torch.randint(0, 4, (800, 32), device=device) * torch.pi / 2
    cos, sin = angles.cos().round(), angles.sin().round()
    firsts = torch.arange(0, 64, 2) if interleaved else torch.arange(32)
    seconds = firsts + (1 if interleaved else 32)

    def turned_back(x: Tensor, step: int) -> Tensor:
        at = requests.arguments["lengths"][:, None] + step * torch.arange(3, device=device)
        c, s = (table[at][:, :, None].to(x.dtype) for table in (cos, sin))
        a, b, x = x[..., firsts], x[..., seconds], x.clone()
        x[..., firsts], x[..., seconds] = a * c + b * s, b * c - a * s
        return x

    results = requests.run(
        q=turned_back(requests.arguments["q"], advance),
        k_new=turned_back(requests.arguments["k_new"], 1),
        rotary_cos=cos,
        rotary_sin=sin,
        rotary_interleaved=interleaved,
        rotary_advance_queries=advance,
        causal=True,
    )
    requests.check(results, causal=True)


def test_a_batch_invariant_request_has_the_same_bits_alone(device: str) -> None:
    lengths = [5000, *LENGTHS] * (8 if device == "cuda" else 1)
    requests = Requests(device, (6, 2), lengths, page_size=16)
    together = requests.run(causal=True, batch_invariant=True)
    requests.check(together, causal=True)
    for i in (0, 5):
        own = {name: requests.arguments[name][i : i + 1] for name in ("q", "lengths", "page_table")}
        own["page_table"] = own["page_table"][:, : lengths[i] // 16 + 1]
        alone = requests.run(causal=True, batch_invariant=True, **own)
        assert_same_bits(alone, {name: x[i : i + 1] for name, x in together.items()})


def test_an_append_to_a_distant_slot_changes_only_its_rows(device: str) -> None:
    stride = 2**30 if device == "cuda" else 2**16
    q, k, v = random_qkv((1, 6, 2, 3, 13), 128, device)
    memory = torch.zeros(4 * stride + 2**16, dtype=q.dtype, device=device)
    caches = [memory.as_strided((5, 64, 2, 128), (stride, 256, 128, 1), at) for at in (0, 2**15)]
    caches[0][4, :10], caches[1][4, :10] = k[0, :10], v[0, :10]
    new: dict[str, Any] = {"k_new": k[:, 10:], "v_new": v[:, 10:], "lengths": 10}
    out = flashjit.decode(q, *caches, slots=torch.tensor([4], device=device), causal=True, **new)
    Problem(q, k, v, {"causal": True}, backward=False).check({"out": out})
    for cache, rows in zip(caches, (k, v), strict=True):
        assert torch.equal(cache[4, :13], rows[0])
        cache[4, :13] = 0
    assert not memory.view(torch.int64).any()


@pytest.mark.parametrize(
    ("page_size", "name", "value"),
    [(0, "lengths", 2**30), (0, "lengths", -5), (0, "slots", 6), (16, "page_table", 2**40)],
)
def test_an_index_outside_the_cache_is_an_error_and_harmless(
    device: str, page_size: int, name: str, value: int
) -> None:
    requests = Requests(device, (6, 2), LENGTHS, 3, page_size=page_size, append=True)
    expected = requests.run(causal=True)
    bad = requests.arguments[name].long()
    bad[2] = value
    refused = pytest.raises(flashjit.InvalidArgument, match=f"request 2: .*{name}")
    with refused:
        requests.run(causal=True, check=True, **{name: bad})
    before = [memory.clone() for memory in requests.memory]
    own_slot: set[int] = set()
    if device == "cpu":
        with refused:
            requests.run(causal=True, **{name: bad})
    else:
        results, others = requests.run(causal=True, **{name: bad}), [0, 1, 3, 4]
        assert torch.equal(results["out"][others], expected["out"][others])
        with refused:
            requests.run(causal=True)
        own_slot = set() if page_size else {1 + int(requests.arguments["slots"][2])}
    flashjit.check_faults()
    rows = requests.arguments["k_cache"].shape[1]
    for memory, old in zip(requests.memory, before, strict=True):
        assert set(((memory != old).nonzero()[:, 0] // rows).tolist()) <= own_slot


def test_a_drop_in_refuses_an_append_to_a_full_cache(device: str) -> None:
    q, k, v = random_qkv((2, 2, 2, 1, 16), 128, device)
    lengths = torch.tensor([3, 16], dtype=torch.int32, device=device)

    def step() -> None:
        flashjit.flash_attn.flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=lengths).cpu()
        flashjit.check_faults()

    with pytest.raises(flashjit.InvalidArgument, match="request 1: 1 new rows do not fit"):
        step()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "value"), [("lengths", 64), ("page_table", -1)])
def test_each_replay_of_a_graph_raises_its_faults(name: str, value: int) -> None:
    requests = Requests("cuda", (6, 2), [40] * 4, page_size=16, capacity=64, append=True)
    graph, _ = requests.captured(causal=True)
    indices = requests.arguments[name]
    good = indices.clone()
    for _ in range(2):
        indices[3] = value
        graph.replay()
        torch.cuda.synchronize()
        with pytest.raises(flashjit.InvalidArgument, match=f"request 3: .*{name}"):
            flashjit.check_faults()
        indices.copy_(good)
        graph.replay()
        torch.cuda.synchronize()
        flashjit.check_faults()


def test_autograd_notices_an_append() -> None:
    requests = Requests("cpu", (6, 2), [9], append=True)
    saved = (torch.ones((), requires_grad=True) * requests.arguments["v_cache"]).sum()
    requests.run(causal=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


@pytest.mark.gpu
@pytest.mark.parametrize("append", [False, True], ids=["reading", "appending"])
@pytest.mark.parametrize("page_size", [0, 16])
def test_a_graph_follows_new_lengths(page_size: int, append: bool) -> None:
    def requests(lengths: list[int]) -> Requests:
        lengths = [max(length, append) for length in lengths]
        return Requests("cuda", (6, 2), lengths, page_size=page_size, capacity=32768, append=append)

    first = requests([16] * 8)
    graph, results = first.captured(causal=True)
    for lengths in ([32768, 1, 0, 0, 17, 4096, 255, 256], [16] * 8):
        later = requests(lengths)
        later.take_over(first)
        graph.replay()
        later.check(results, causal=True)


@pytest.mark.gpu
def test_first_uses_inside_a_capture_give_a_valid_graph(monkeypatch: pytest.MonkeyPatch) -> None:
    requests = Requests("cuda", (6, 2), LENGTHS, 3, page_size=16, append=True)
    problem = Problem(*random_qkv((1, 2, 2, 200, 200), 128, "cuda"), backward=False)
    monkeypatch.setattr("flashjit._native.plans._engines", {})
    monkeypatch.setattr("flashjit._calls.prepared._plans", {})
    monkeypatch.setattr("flashjit._calls.prepared._calls", {})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = requests.run(causal=True)
        out = flashjit.attention(problem.q, problem.k, problem.v)
        with pytest.raises(flashjit.InvalidArgument, match="outside the capture"):
            requests.run(causal=True, check=True)
    graph.replay()
    requests.check(results, causal=True)
    problem.check({"out": out})


def test_a_plan_that_fails_inside_a_capture_names_the_warm_up_call(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    def refuse(*request: Any) -> None:
        raise flashjit.PlatformError("operation not permitted when stream is capturing")

    monkeypatch.setattr("flashjit._calls.prepared._plans", {})
    monkeypatch.setattr("flashjit._calls.prepared._calls", {})
    monkeypatch.setattr("flashjit._calls.prepared.make_plan", refuse)
    monkeypatch.setattr("flashjit._calls.prepared.is_capturing", lambda device: True)
    with pytest.raises(flashjit.PlatformError, match=r"not permitted.*flashjit\.precompile_decode"):
        Requests("cpu", (6, 2), [9]).run()


Q, CACHE = random_tensor(2, 1, 6, 128, device="cpu"), random_tensor(2, 8, 2, 128, device="cpu")
GROUPED = {"layout": "bsghd", "q": Q.unflatten(2, (2, 3)), "v_cache": CACHE[:, :, :, None]}
NEW = {"k_new": CACHE[:, :1], "v_new": CACHE[:, :1], "lengths": 2}
TABLE = torch.zeros(2, 1, dtype=torch.int32)
REFUSED: list[tuple[dict[str, Any], str]] = [
    ({"k_cache": CACHE[0]}, r"k_cache has the shape \[8, 2, 128\]; expected \[slot or page"),
    ({"k_cache": CACHE.mT.contiguous().mT}, r"cache\.k has the strides .*the last to be 1"),
    ({"k_cache": CACHE[..., :64]}, "q has the head size 128 and k_cache 64"),
    ({"q": Q[..., :60], "k_cache": CACHE[..., :60]}, "head_dim is 60; expected a multiple of 8"),
    ({"k_cache": CACHE.half()}, "16-bit q over an fp8 cache"),
    ({"v_cache": CACHE.to(torch.float8_e5m2fnuz)}, "v_cache has the type torch.float8_e5m2fnuz"),
    ({"v_cache": None}, "there is no v_cache; give it, or value_head_dim"),
    ({"value_head_dim": 64}, "value_head_dim is 64, but v_cache's is 128"),
    ({**GROUPED, "k_cache": CACHE[:, :, :, None].repeat(1, 1, 1, 3, 1)}, "with stride 0"),
    ({"lengths": [8, 8]}, "lengths is a list; expected a tensor"),
    ({"lengths": 2.5}, "lengths is 2.5; expected an integer"),
    ({"lengths": 9}, "lengths is 9; expected an integer from 0 to 8"),
    ({**NEW, "lengths": 8}, "lengths is 8; expected an integer from 0 to 7"),
    ({"lengths": torch.ones(2)}, "lengths is torch.float32"),
    ({"lengths": torch.tensor([8])}, r"lengths has the shape \[1\]; expected \[2\]"),
    ({"slots": torch.tensor([0, 1], device="meta")}, "slots is on meta, but q is on cpu"),
    ({"page_table": TABLE, "slots": TABLE[:, 0]}, "slots is given, but the cache is paged"),
    ({"page_table": TABLE, "k_cache": CACHE[:, :0], "v_cache": CACHE[:, :0]}, "pages of 0 rows"),
    ({**NEW, "lengths": None}, "lengths is missing"),
    ({**NEW, "k_new": CACHE[:, :1].float()}, "k_new has the type torch.float32"),
    ({"rotary_cos": torch.ones(8, 16), "rotary_sin": torch.ones(8, 16)}, "without k_new"),
    ({"k_descale": 2.0}, "only fp8 has one"),
    ({"num_splits": 257}, "num_splits is 257; expected an integer from 0 to 256"),
    ({"q": Q.clone().requires_grad_()}, r"decode has no gradients.*torch\.no_grad"),
    ({"sinks": torch.ones(6, requires_grad=True)}, r"decode has no gradients.*shape \[6\]"),
    ({"q": Q[:, 0], "layout": "thd"}, "'thd' needs cu_seqlens_q"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=[text for _, text in REFUSED])
def test_decode_refuses(changes: dict[str, Any], message: str) -> None:
    arguments: dict[str, Any] = {"q": Q, "k_cache": CACHE, "v_cache": CACHE.clone(), **changes}
    with pytest.raises(flashjit.InvalidArgument, match=message):
        flashjit.decode(**arguments, causal=True)
