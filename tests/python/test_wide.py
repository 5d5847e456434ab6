"""Heads up to 512, values inside the keys, lists for single queries, and the models with those."""

import copy
from typing import Any
from unittest import mock

import pytest
import torch
from torch import Tensor

import flashjit
from architectures import NAME, build
from drop_ins import check_call
from flashjit._calls import values
from flashjit._drop_ins import latent, selection
from reference import Problem, check, random_qkv, random_tensor
from serving import Requests
from tiny_models import LENGTH, PADDING, tiny_settings


def draw(device: str, *rows: int, blocks: int, count: int) -> Tensor:
    indices = torch.rand(*rows, blocks, device=device).argsort()[..., :count]
    return torch.where(torch.rand(indices.shape, device=device) < 0.2, -1, indices)


def as_function(indices: Tensor, size: int, heads: int, blocks: int) -> Any:
    listed = (indices[..., None] == torch.arange(blocks, device=indices.device)).any(-2)
    listed = listed.repeat_interleave(heads // listed.shape[1], 1)
    return lambda b, h, q, kv: listed[b, h, q, kv // size]


@pytest.mark.parametrize(("dim", "v_dim"), [(512, 512), (300, 320), (64, 400)])
def test_wide_heads(device: str, dim: int, v_dim: int) -> None:
    check(*random_qkv((1, 4, 2, 100, 150), dim, device, v_dim=v_dim), causal=True)


@pytest.mark.parametrize(("size", "groups"), [(1, 1), (16, 2), (128, 8)])
def test_each_query_has_a_list(device: str, size: int, groups: int) -> None:
    blocks = -(-300 // size)
    indices = draw(device, 2, groups, 70, blocks=blocks, count=blocks // 3 + 1)
    options = {"causal": True, "softcap": 4.0}
    seen = {"mask_mod": as_function(indices, size, 8, blocks)}
    check_call(
        Problem(*random_qkv((2, 8, 2, 70, 300), 64, device), options | seen),
        lambda q, k, v: flashjit.attention(
            q, k, v, indices=indices, block_size=(1, size), return_lse=True, **options
        ),
    )


def test_decoding_takes_lists(device: str) -> None:
    q, k, v = random_qkv((2, 8, 2, 3, 320), 64, device)
    indices = draw(device, 2, 2, 3, blocks=80, count=20)
    table = torch.randperm(40, device=device).view(2, 20)
    k_pages, v_pages = (x.view(40, 16, 2, 64)[table.flatten().argsort()] for x in (k, v))
    options: dict[str, Any] = {"indices": indices, "block_size": (1, 4), "page_table": table}
    check_call(
        Problem(q, k, v, {"mask_mod": as_function(indices, 4, 8, 80)}, backward=False),
        lambda q, k, v: flashjit.decode(q, k_pages, v_pages, **options),
    )
    indices[1, 0, 2, 5] = 80
    with pytest.raises(flashjit.InvalidArgument, match="hold 80; the keys have 80 blocks"):
        flashjit.decode(q, k_pages, v_pages, check=True, **options)


@pytest.mark.parametrize("page_size", [1, 7, 48, 130])
@pytest.mark.parametrize(
    ("size", "cache"),
    [
        (1, {"heads": (16, 1), "dim": 576, "front_values": 512}),
        (16, {"heads": (8, 2), "dim": 64, "cache_dtype": torch.float8_e4m3fn}),
    ],
    ids=["latent", "fp8"],
)
def test_lists_count_from_the_left_padding_in_pages_of_any_size(
    device: str, page_size: int, size: int, cache: dict[str, Any]
) -> None:
    lengths, (heads, groups) = [300, 77], cache["heads"]
    requests = Requests(
        device, lengths=lengths, queries=3, page_size=page_size, left_padding=[5, 133], **cache
    )
    blocks = [-(-length // size) for length in lengths]
    indices = torch.stack([draw(device, groups, 3, blocks=x, count=blocks[1]) for x in blocks])
    results = requests.run(indices=indices, block_size=(1, size), causal=True, check=True)
    requests.check(results, causal=True, mask_mod=as_function(indices, size, heads, blocks[0]))


def latent_results(attend: Any, q: Tensor, k: Tensor) -> list[Tensor]:
    q, k = q.detach().requires_grad_(), k.detach().requires_grad_()
    out = attend(q, k)
    return [out, *torch.autograd.grad(out, (q, k), q.detach()[..., : out.shape[-1]])]


@pytest.mark.parametrize(("dim", "v_dim"), [(576, 512), (320, 320), (44, 20)])
@pytest.mark.parametrize("form", ["view", "value_head_dim", "compiled"])
def test_keys_get_the_gradient_of_the_values_inside_them(
    device: str, form: str, dim: int, v_dim: int
) -> None:
    q, k, _ = random_qkv((1, 4, 1, 9, 70), dim, device, torch.float32)
    options = {"indices": draw(device, 1, 1, 9, blocks=70, count=30), "block_size": (1, 1)}

    def attend(q: Tensor, k: Tensor) -> Any:
        if form == "view":
            return flashjit.attention(q, k, k[..., :v_dim], **options)
        return flashjit.attention(q, k, value_head_dim=v_dim, **options)

    def apart(q: Tensor, k: Tensor) -> Any:
        return flashjit.attention(q, k, k[..., :v_dim].clone(), **options)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=False)
    actual = latent_results(compiled if form == "compiled" else attend, q, k)
    torch.testing.assert_close(actual, latent_results(apart, q, k), rtol=1e-4, atol=1e-4)


def test_values_are_taken_from_the_keys_only_if_autograd_would_agree() -> None:
    def is_inside(k: Tensor, v: Tensor) -> bool:
        return values.spelled(k, v, None, False)[1]

    leaf = random_tensor(1, 3, 1, 576, device="cpu").requires_grad_()
    for k in (leaf, leaf * 2):
        assert is_inside(k, k)
        assert is_inside(k, k[:, :, :, :512])
        assert is_inside(k, k.split([512, 64], -1)[0])
        assert is_inside(k.detach(), k.detach()[..., :512])
        assert not is_inside(k, k[..., 64:])
        assert not is_inside(k, k.detach()[..., :512])
        assert not is_inside(k.detach(), k[..., :512])
        assert not is_inside(k, k.detach().requires_grad_()[..., :512])


def twins(family: str, device: str) -> list[Any]:
    return [build(family, tiny_settings(family), name).to(device) for name in (NAME, "eager")]


def assert_agree(ours: Any, eager: Any, device: str, pads_left: bool = True) -> None:
    """In training, with the gradients of the attention layers, and in generation."""
    tokens = torch.randint(5, 20, (2, LENGTH), device=device)
    is_token = torch.ones_like(tokens)
    is_token[1, -PADDING:] = 0
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    options["attention_mask"] = is_token.flip(1) if pads_left else None
    results = []
    for model in (ours, eager):
        padded = model(tokens, attention_mask=is_token).logits[is_token.bool()]
        logits = torch.cat([model(tokens).logits.flatten(0, 1), padded])
        logits.square().mean().backward()
        generated = model.generate(tokens, min_new_tokens=3, max_new_tokens=3, **options).logits
        gradients = [x.grad for name, x in model.named_parameters() if "self_attn" in name]
        results.append([logits, *generated, *gradients])
    for actual, expected in zip(*results, strict=True):
        size = 0 if expected is None else float(expected.detach().abs().max())
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4 * size + 1e-8)


@pytest.mark.parametrize("family", ["gemma4_text", "deepseek_v4"])
def test_models_with_heads_of_512_agree_with_eager_attention(device: str, family: str) -> None:
    ours, eager = twins(family, device)
    assert 512 in [layer.self_attn.head_dim for layer in ours.model.layers]
    assert_agree(ours, eager, device)


@pytest.mark.parametrize(
    ("family", "is_latent"),
    [
        *((family, False) for family in ("deepseek_v32", "glm_moe_dsa", "minimax_m3_vl_text")),
        *((family, True) for family in latent.FAMILIES),
    ],
)
@pytest.mark.parametrize("form", ["lists", "table"])
def test_models_that_list_keys_agree_with_eager_attention(
    device: str, family: str, is_latent: bool, form: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    choice = mock.Mock(return_value=form == "lists")
    monkeypatch.setattr(selection, "_is_worth_gathering", choice)
    ours, eager = twins(family, device)
    if is_latent:
        flashjit.huggingface.keep_latent(ours)
        ours = copy.deepcopy(ours)
        cache = ours(torch.ones(1, 5, dtype=torch.long, device=device)).past_key_values
        assert cache.layers[-1].keys.shape[1] == 1
    # MiniMax's indexer scores padding tokens too, whose states are not defined.
    assert_agree(ours, eager, device, pads_left=not family.startswith("minimax"))
    assert choice.called


def test_a_key_that_glm_lists_twice_counts_once(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(selection, "_ROWS_FOR_A_READ", 0)
    settings = tiny_settings("glm5_next")
    settings["text_config"] |= {"index_kpool": 4, "index_topk": 16}
    ours, eager = (build("glm5_next", settings, name) for name in (NAME, "eager"))
    flashjit.huggingface.keep_latent(ours)
    tokens = torch.randint(5, 20, (1, LENGTH))
    is_token = torch.ones_like(tokens).index_fill(1, torch.tensor(5), 0)
    actual, expected = (x(tokens, is_token).logits[is_token.bool()] for x in (ours, eager))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "groups", "count", "size", "least"),
    [(128, 1, 1, 2048, 1, 2048), (64, 4, 4, 16, 128, 16384), (128, 128, 1, 2048, 1, 262144)],
    ids=["latent", "minimax", "expanded"],
)
def test_keys_are_gathered_where_enough_heads_share_them(
    heads: int, kv_heads: int, groups: int, count: int, size: int, least: int
) -> None:
    def gathers(queries: int, keys: int) -> bool:
        indices = torch.empty(1, groups, queries, count, device="meta")
        return selection._is_worth_gathering(indices, size, (1, heads, queries, keys), kv_heads)

    assert gathers(least, least)
    assert not gathers(least - 1, least - 1)
    assert gathers(1, count * size)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm5_next"])
def test_keep_latent_refuses_what_it_would_get_wrong(family: str) -> None:
    with pytest.raises(flashjit.InvalidArgument, match="no layer that keep_latent knows"):
        flashjit.huggingface.keep_latent(torch.nn.Linear(1, 1))
    ours, eager = twins(family, "cpu")
    for model in (ours, eager):
        flashjit.huggingface.keep_latent(model)
    tokens = torch.randint(5, 20, (1, LENGTH))
    torch.testing.assert_close(ours(tokens).logits, eager(tokens).logits, rtol=1e-4, atol=1e-4)
    layer = next(x for x in ours.modules() if latent.is_patched(x))
    layer.kv_b_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(flashjit.InvalidArgument, match="plain Linear"):
        ours(tokens)
