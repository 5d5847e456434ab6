"""transformers' generate_batch, against eager attention on one request at a time."""

import collections
import inspect
from typing import Any

import pytest
import torch
import transformers

import flashjit
from architectures import NAME, build
from flashjit._drop_ins import continuous

NEW_TOKENS = 6
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 16}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 8}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "grouped heads": ("llama", {}),
    "an odd head size": ("llama", {"head_dim": 12}),
    "a wide head that is padded": ("llama", {"head_dim": 320}),
    "a window": ("mistral", {"sliding_window": 7}),
    "softcap": ("gemma2", {"sliding_window": 7, "attn_logit_softcapping": 0.05}),
    "sinks and a window": ("gpt_oss", {"sliding_window": 7, "num_local_experts": 4}),
    "a latent cache": ("deepseek_v3", LATENT),
    "sinks": ("gpt_oss", {"layer_types": ["full_attention"] * 2, "num_local_experts": 4}),
}


@pytest.fixture
def calls(monkeypatch: pytest.MonkeyPatch) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for name in ("attention", "decode"):

        def counted(*args: Any, name: str = name, **kwargs: Any) -> Any:
            counts[name] += 1
            return getattr(flashjit, name)(*args, **kwargs)

        monkeypatch.setattr(continuous, name, counted)
    return counts


def batched(model: Any, prompts: list[list[int]], page: int = 8, **options: Any) -> list[Any]:
    kind = transformers.ContinuousBatchingConfig
    options["page_size" if "page_size" in inspect.signature(kind).parameters else "block_size"] = (
        page
    )
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        kind(num_blocks=64, max_batch_tokens=16, return_logprobs=True, **options),
        progress_bar=False,
    )
    by_prompt = {tuple(x.prompt_ids): x for x in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in prompts]


@torch.no_grad()
def check(results: list[Any], eager: Any, prompts: list[list[int]]) -> None:
    """Each token is eager attention's choice after the ones before it, with its probability."""
    for result, prompt in zip(results, prompts, strict=True):
        assert len(result.generated_tokens) == NEW_TOKENS, result.error
        tokens = torch.tensor([prompt + result.generated_tokens[:-1]], device=eager.device)
        best = eager(tokens).logits[0, -NEW_TOKENS:].log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert result.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


def twins(kind: str, device: str) -> list[Any]:
    family, settings = MODELS[kind]
    return [build(family, SIZES | settings, name).to(device) for name in (NAME, "eager")]


def random_prompts() -> list[list[int]]:
    """The long ones are prefilled in chunks, beside others' decoding. Two share their front."""
    prompts = [torch.randint(3, 64, (length,)).tolist() for length in (3, 37, 1, 16, 9)]
    return [*prompts, prompts[1][:26]]


@pytest.mark.parametrize("kind", [x for x in MODELS if x != "a latent cache"])
def test_a_batch_agrees_with_eager_attention(device: str, kind: str, calls: Any) -> None:
    (ours, eager), prompts = twins(kind, device), random_prompts()
    check(batched(ours, prompts), eager, prompts)
    assert calls["attention"] > 0
    assert (calls["decode"] > 0) == (kind in ("grouped heads", "sinks"))
    assert ours.config._attn_implementation == NAME


def test_a_latent_cache_works_if_transformers_has_one(device: str) -> None:
    (ours, eager), prompts = twins("a latent cache", device), random_prompts()
    results = batched(ours, prompts)
    if "paged|sdpa" in transformers.AttentionInterface():
        assert all("made its paged cache for 16" in x.error for x in results)
    else:
        check(results, eager, prompts)


def test_pages_of_any_size_are_read_in_place(device: str, calls: Any) -> None:
    (ours, eager), prompts = twins("grouped heads", device), random_prompts()
    check(batched(ours, prompts, page=12), eager, prompts)
    assert calls["decode"] > 0


@pytest.mark.parametrize("kind", ["grouped heads", "sinks and a window"])
def test_a_compiled_model_gets_padded_batches(device: str, kind: str) -> None:
    (ours, eager), prompts = twins(kind, device), random_prompts()
    how = transformers.CompileConfig(backend="eager", mode=None, fullgraph=False, dynamic=True)
    torch.compiler.reset()
    compiled = {"varlen_compile_config": how, "decode_compile_config": how}
    results = batched(ours, prompts, use_cuda_graph=False, **compiled)
    check(results, eager, prompts)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["grouped heads", "a window"])
def test_cuda_graphs(kind: str) -> None:
    (ours, eager), prompts = twins(kind, "cuda"), random_prompts()
    check(batched(ours, prompts, use_cuda_graph=True, use_async_batching=True), eager, prompts)


def test_a_layers_own_bias_is_refused() -> None:
    qkv, attend = torch.randn(3, 1, 2, 4, 16), transformers.AttentionInterface()[NAME]
    with pytest.raises(flashjit.InvalidArgument, match=r"position_bias.*continuous batching"):
        attend(torch.nn.Module(), *qkv, None, position_bias=torch.zeros(4, 4), write_index=[])
