"""Models of transformers that look at their mask, choose their keys, or attend by themselves."""

import copy
from collections.abc import Callable
from typing import Any

import pytest
import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import flex_attention
from transformers.masking_utils import create_sliding_window_causal_mask

import flashjit
from architectures import NAME, build, compare
from tiny_models import LENGTH, settings_of

SPREAD = {
    "they slice or inspect the mask": "doge t5gemma2 deepseek_v4 recurrent_gemma",
    "they list each query's keys": "deepseek_v32 glm_moe_dsa minimax_m3_vl_text",
    "their mask broadcasts": "bridgetower",
    "a layer has a window that no mask applies": "moonshine_streaming_encoder",
    "other decoders": "gpt2 llama4_text qwen3_next gemma3",
    "encoders and towers": "modernbert bart whisper vit qwen2_vl_vision",
}


@pytest.mark.parametrize("family", " ".join(SPREAD.values()).split())
def test_architecture_agrees_with_eager_attention(device: str, family: str) -> None:
    verdict, reason = compare(family, device)
    assert verdict == "agrees", reason


@pytest.mark.parametrize("family", ["bloom", "falcon", "gptj", "mpt"])
def test_a_model_warns_exactly_if_it_keeps_attention_of_its_own(
    family: str, recwarn: pytest.WarningsRecorder
) -> None:
    """Which ones do depends on the version of transformers."""
    verdict, reason = compare(family)
    warned = any("has attention of its own" in str(x.message) for x in recwarn)
    assert verdict == ("agrees without flashjit" if warned else "agrees"), reason


@pytest.mark.filterwarnings("error:.*attention of its own")
def test_a_users_subclass_gets_flashjit_without_a_warning() -> None:
    kind = type("Mine", (transformers.LlamaModel,), {"__module__": "__main__"})
    config = transformers.LlamaConfig(**next(settings_of("llama")), attn_implementation=NAME)
    with pytest.raises(flashjit.InvalidArgument, match="output_attentions"):
        kind(config)(padded()[0], output_attentions=True)


def twins(family: str, device: str = "cpu") -> list[Any]:
    settings = next(settings_of(family))
    return [build(family, settings, name).to(device) for name in (NAME, "eager")]


def padded(device: str = "cpu") -> tuple[Tensor, Tensor]:
    used = torch.arange(LENGTH) >= torch.tensor([[0], [3]])
    return torch.randint(5, 20, used.shape, device=device), used.to(device)


def assert_close(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "compiled"), [("doge", False), ("deepseek_v32", False), ("deepseek_v32", True)]
)
def test_gradients_through_a_mask_that_is_read(family: str, compiled: bool) -> None:
    (tokens, used), gradients = padded(), []
    for model in twins(family):
        layers = model.model.layers if compiled and not gradients else []
        for layer in layers:  # the mask is then an argument of the compiled code
            layer.self_attn.compile(backend="aot_eager", fullgraph=True)
        model(tokens, used.flip(1), use_cache=False).logits[used.flip(1)].square().mean().backward()
        gradients.append({name: x.grad for name, x in model.named_parameters()})
    assert_close(*gradients)


@pytest.mark.parametrize("family", ["doge", "deepseek_v32"])
@torch.no_grad()
def test_a_static_cache_with_a_mask_that_is_read(device: str, family: str) -> None:
    tokens, used = padded(device)
    options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 3}
    options |= {"cache_implementation": "static", "disable_compile": True}
    models = twins(family, device)
    assert_close(
        *(x.generate(tokens, attention_mask=used.long(), **options).logits for x in models)
    )


def masks() -> list[Any]:
    """What a model gets for flashjit, and for eager attention."""
    embeddings, used = torch.zeros(2, LENGTH, 8, dtype=torch.bfloat16), padded()[1]
    configs = [
        transformers.MistralConfig(sliding_window=4, attn_implementation=x) for x in (NAME, "eager")
    ]
    return [create_sliding_window_causal_mask(x, embeddings, used, None) for x in configs]


def changed(mask: Any) -> Any:
    mask[..., 0] = 0
    mask *= 0.5
    return mask.clone()


USES: list[Callable[[Any], Any]] = [
    lambda mask: mask[:, 0, -1:, :5],
    lambda mask: (1 - mask / 2, torch.ones(LENGTH) + mask, ~(mask < 0), -mask == mask),
    lambda mask: torch.cat([mask, mask], dim=-1),
    lambda mask: functional.pad(input=mask, pad=(0, 2)),
    lambda mask: (mask.to(torch.float32), mask.bool().sum(-1), mask.mT, len(mask), *mask),
    changed,
]


@pytest.mark.parametrize("use", USES)
def test_the_mask_is_eager_attentions_when_it_is_read(use: Callable[[Any], Any]) -> None:
    torch.testing.assert_close(*map(use, masks()), atol=0, rtol=0)


def test_attention_sees_a_change_in_place() -> None:
    qkv, (ours, eager) = torch.randn(3, 2, 1, LENGTH, 16), masks()
    for mask in (ours, eager):
        mask[0, 0, :, 5].zero_()
    out = transformers.AttentionInterface()[NAME](torch.nn.Module(), *qkv, ours)[0].transpose(1, 2)
    assert_close(out[0], functional.scaled_dot_product_attention(*qkv, eager.float())[0])


def test_describing_or_moving_the_mask_makes_no_tensor() -> None:
    ours, eager = masks()
    described = [(x.dtype, x.device, x.size(), x.size(-1), x.dim(), x.shape) for x in (ours, eager)]
    assert described[0] == described[1]
    assert hasattr(ours, "float")
    assert ours.to("cpu", non_blocking=True) is ours
    moved = copy.deepcopy(ours).to("meta")
    assert (ours.tensor, moved.tensor, moved[0].device.type) == (None, None, "meta")


@pytest.mark.parametrize("maker", [flex_attention, flashjit], ids=["torch's mask", "our mask"])
def test_a_block_mask_as_the_attention_mask(device: str, maker: Any) -> None:
    def sees(b: Any, h: Any, q: Any, kv: Any) -> Any:
        return (kv < 5 + 40 * b) | ((kv <= q) & (kv // 70 == q // 70))

    (ours, eager), tokens = twins("llama", device), torch.randint(5, 20, (2, 150), device=device)
    seen = flex_attention.create_mask(sees, 2, 1, 150, 150, device)
    assert_close(
        ours(tokens, maker.create_block_mask(sees, 2, None, 150, 150, device)).logits,
        eager(tokens, torch.where(seen, 0, -1e30)).logits,
    )
    with pytest.raises(flashjit.InvalidArgument, match="made for the shape"):
        ours(tokens, maker.create_block_mask(sees, 2, None, 128, 128, device))


@pytest.mark.parametrize("name", ["indices", "block_indices"])
def test_lists_of_keys_in_another_form_are_refused(name: str) -> None:
    with pytest.raises(flashjit.InvalidArgument, match=name):
        twins("llama")[0](padded()[0], **{name: torch.zeros(2, 4, LENGTH, 3, dtype=torch.int32)})


def test_a_layer_without_a_mask_has_no_window_and_is_causal_only_if_meant(device: str) -> None:
    def attend(layer: torch.nn.Module) -> Any:
        function = transformers.AttentionInterface()[NAME]
        return function(layer, *qkv, None, sliding_window=2)[0].transpose(1, 2)

    qkv = torch.randn(3, 2, 1, LENGTH, 16, device=device)
    causal = functional.scaled_dot_product_attention(*qkv, is_causal=True)
    assert_close(attend(twins("llama")[0].model.layers[0].self_attn), causal)
    known = twins("bridgetower")[0].cross_modal_image_layers[0].attention.self
    assert known.is_causal
    assert_close(attend(known), functional.scaled_dot_product_attention(*qkv))
    with pytest.raises(flashjit.InvalidArgument, match="written only for eager"):
        attend(next(x for x in twins("splinter")[0].modules() if hasattr(x, "query")))
