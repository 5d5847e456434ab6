"""Heads up to 512, values inside the keys, lists for single queries, and the models with those."""

import copy
from typing import Any

import pytest
import torch
from torch import Tensor

import flashjit
from architectures import NAME, build
from drop_ins import check_call
from flashjit._calls import values
from flashjit._drop_ins import selection
from reference import Problem, check, random_qkv, random_tensor
from tiny_models import LENGTH, settings_of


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
    settings = next(settings_of(family))
    if family.startswith("gemma4"):
        del settings["per_layer_config"]  # so that it is made anew, with heads of 512
    return [build(family, settings, name).to(device) for name in (NAME, "eager")]


def assert_agree(ours: Any, eager: Any, device: str) -> None:
    """In training, with the gradients of the attention layers, and in generation."""
    tokens = torch.randint(5, 20, (2, LENGTH), device=device)
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    results = []
    for model in (ours, eager):
        logits = model(tokens).logits
        logits.square().mean().backward()
        generated = model.generate(tokens, min_new_tokens=3, max_new_tokens=3, **options).logits
        gradients = [x.grad for name, x in model.named_parameters() if "self_attn" in name]
        results.append([logits, *generated, *gradients])
    for actual, expected in zip(*results, strict=True):
        size = 0 if expected is None else float(expected.detach().abs().max())
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4 * size + 1e-8)


def test_gemma_4_agrees_with_eager_attention(device: str) -> None:
    ours, eager = twins("gemma4_text", device)
    assert 512 in [layer.self_attn.head_dim for layer in ours.model.layers]
    assert_agree(ours, eager, device)


@pytest.mark.parametrize(
    ("family", "latent"),
    [
        ("deepseek_v32", False),
        ("minimax_m3_vl_text", False),
        *((family, True) for family in ("deepseek_v32", "glm_moe_dsa", "hy_v4", "axk2")),
    ],
)
def test_models_that_list_keys_agree_with_eager_attention(
    device: str, family: str, latent: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(selection, "_ROWS_FOR_A_READ", 1)  # as at long lengths
    monkeypatch.setattr(selection, "_as_mask", None)
    ours, eager = twins(family, device)
    if latent:
        flashjit.huggingface.keep_latent(ours)
        ours = copy.deepcopy(ours)
        cache = ours(torch.ones(1, 5, dtype=torch.long, device=device)).past_key_values
        assert cache.layers[0].keys.shape[1] == 1
    assert_agree(ours, eager, device)


def test_keep_latent_refuses_what_it_would_get_wrong() -> None:
    with pytest.raises(flashjit.InvalidArgument, match="no layer that keep_latent knows"):
        flashjit.huggingface.keep_latent(torch.nn.Linear(1, 1))
    ours, eager = twins("deepseek_v32", "cpu")
    for model in (ours, eager):
        flashjit.huggingface.keep_latent(model)
    tokens = torch.randint(5, 20, (1, LENGTH))
    torch.testing.assert_close(ours(tokens).logits, eager(tokens).logits, rtol=1e-4, atol=1e-4)
    ours.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(flashjit.InvalidArgument, match="plain Linear"):
        ours(tokens)
