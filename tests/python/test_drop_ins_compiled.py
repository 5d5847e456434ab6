"""Each drop-in under torch.compile(fullgraph=True) gives what it gives without."""

from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
import transformers
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex

import flashjit
from flashjit import flash_attn as fa2
from flashjit import flash_attn_interface as fa3
from reference import boundaries, random_qkv, random_tensor

SHAPE = (2, 4, 2, 70, 90)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


@pytest.fixture(autouse=True)
def _fresh_dynamo() -> Iterator[None]:
    yield
    torch.compiler.reset()


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def check(function: Callable[..., Tensor], *tensors: Tensor, **options: Any) -> None:
    """Compares the output, the gradients, and what became of the arguments."""

    def results(function: Callable[..., Tensor]) -> Any:
        copies = [x.clone().requires_grad_(torch.is_grad_enabled()) for x in tensors]
        out = function(*copies)
        return out, copies, out.requires_grad and torch.autograd.grad(out.sin().sum(), copies)

    # A GPU sums gradients in no fixed order.
    expected, actual = results(function), results(compiled(function, **options))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1.6e-2)


def heads_first(shape: tuple[int, ...], device: str) -> list[Tensor]:
    return [x.transpose(1, 2) for x in random_qkv(shape, 64, device)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_sdpa(device: str, dynamic: bool) -> None:
    mask = torch.rand(2, 1, 1, 90, device=device) < 0.7

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flashjit.scaled_dot_product_attention(q, k, v, mask, 0.0, True, enable_gqa=True)

    check(attend, *heads_first(SHAPE, device), dynamic=dynamic)


@torch.no_grad()
def test_sdpa_with_a_single_query_and_broadcasting() -> None:
    q, k, v = heads_first((2, 4, 1, 1, 90), "cpu")
    check(flashjit.scaled_dot_product_attention, q, k[0], v[0], torch.randn(90))


@pytest.mark.parametrize("maker", [torch_flex, flashjit], ids=["torch's mask", "our mask"])
def test_flex(device: str, maker: Any) -> None:
    document, shift = torch.arange(90, device=device) // 25, 20

    def sees(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return document[q + shift] == document[kv]

    made = maker.create_block_mask(sees, None, None, 70, 90, device)

    def attend(q: Tensor, k: Tensor, v: Tensor, gain: Tensor) -> Any:
        def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            return score * gain[h]

        mask = flashjit.create_block_mask(sees, None, None, 70, 90) if maker is flashjit else made
        request = torch_flex.AuxRequest(lse=True)
        out, aux = flashjit.flex_attention(q, k, v, score_mod, mask, None, True, return_aux=request)
        return out + aux.lse[..., None]

    check(attend, *heads_first(SHAPE, device), torch.rand(4, device=device))


def test_flash_attn_2() -> None:
    edges = boundaries([50, 20], "cpu")

    def attend(qkv: Tensor) -> Any:
        out, lse, _ = fa2.flash_attn_varlen_qkvpacked_func(
            qkv, edges, 50, causal=True, window_size=(9, 0), return_attn_probs=True
        )
        return out + lse.T[..., None] + fa2.flash_attn_qkvpacked_func(qkv[None])[0]

    check(attend, random_tensor(70, 3, 2, 59, device="cpu"))


def test_flash_attn_3_which_still_warns() -> None:
    used = torch.tensor([80, 75], dtype=torch.int32)

    def attend(q: Tensor, k: Tensor, v: Tensor, sm_margin: int = 0) -> Any:
        options: Any = {"causal": True, "attention_chunk": 24, "sm_margin": sm_margin}
        return fa3.flash_attn_varlen_func(q, k, v, None, None, 70, 90, None, used, **options)

    tensors = random_qkv(SHAPE, 64, "cpu")
    check(attend, *tensors)
    with pytest.warns(UserWarning, match="sm_margin"):
        compiled(attend)(*tensors, 8)


@pytest.mark.parametrize(("module", "dim"), [(fa2, 64), (fa3, 59)], ids=["2", "3"])
@torch.no_grad()
def test_kv_cache(device: str, module: Any, dim: int) -> None:
    lengths = torch.tensor([5, 30], dtype=torch.int32, device=device)

    def step(*tensors: Tensor) -> Any:
        return module.flash_attn_with_kvcache(*tensors, cache_seqlens=lengths, causal=True)

    q, k, v = random_qkv((2, 4, 2, 2, 2), dim, device)
    check(step, q, *random_tensor(2, 2, 40, 2, dim, device=device), k, v)


def mistral() -> Any:
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    config = transformers.MistralConfig(**sizes, **heads, sliding_window=9, initializer_range=0.1)
    name = flashjit.huggingface.register()
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name)


def test_training_a_model_with_padding() -> None:
    model, mask = mistral(), torch.arange(30) >= torch.tensor([[0], [7]])
    check(
        lambda x: model(inputs_embeds=x, attention_mask=mask, use_cache=False).logits,
        torch.randn(2, 30, 64),
    )


@torch.no_grad()
def test_generating_with_a_static_cache() -> None:
    model, tokens = mistral(), torch.randint(3, 64, (2, 5))
    options = {
        "attention_mask": (torch.arange(5) >= torch.tensor([[0], [2]])).long(),
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = model.generate(tokens, **options).logits
    model.forward = compiled(model.forward)
    actual = model.generate(tokens, cache_implementation="static", **options).logits
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
