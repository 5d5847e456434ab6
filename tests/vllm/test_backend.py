"""The back end inside vLLM's own configuration, layers and models. scripts/test-vllm runs these."""

import pickle
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from runner import REQUESTS, Runner, configured
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, CrossAttention, EncoderOnlyAttention
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import KVCacheLayout

import flashjit.vllm
from flashjit._calls import prepared
from flashjit._native.library import program_path

HEADS, KV_HEADS, DIM, SCALE = 4, 2, 32, 0.7  # a scale that makes the scores peaked
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": DIM}
# Prompts in chunks beside single tokens, and requests that wait.
STEPS = [(37, 1, 0, 5), (20, 1, 16, 1), (1, 1, 1, 0), (1, 3, 1, 1)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    return folder


def layer_in(config: Any, kind: Any = Attention, dim: int = DIM, **options: Any) -> Any:
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        named = {
            "num_kv_heads": KV_HEADS,
            "cache_config": config.cache_config,
            "prefix": "layers.0",
        }
        return kind(HEADS, dim, SCALE, **named, **options)


def plain(q: Tensor, k: Tensor, v: Tensor, causal: bool = True, **options: Any) -> Tensor:
    """One request in float64, by the meanings of vLLM's options."""
    k, v = (x.double().repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * SCALE
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if cap := options.get("logits_soft_cap"):
        scores = cap * torch.tanh(scores / cap)
    if slopes := options.get("alibi_slopes"):
        scores = scores - torch.tensor(slopes)[:, None, None] * behind.abs()
    hidden = (behind.abs() >= options.get("per_layer_sliding_window", 999)) | (
        causal & (behind < 0)
    )
    sinks = options.get("sinks", torch.full((HEADS,), -torch.inf)).double()
    scores = [scores.masked_fill(hidden, -torch.inf), sinks[:, None, None].expand(-1, len(q), 1)]
    return torch.einsum("hqk,khd->qhd", torch.cat(scores, -1).softmax(-1)[..., :-1], v).flatten(1)


def projected(
    tokens: int, dtype: torch.dtype, dim: int = DIM, value_dim: int = DIM
) -> tuple[Tensor, ...]:
    """q, k and v as views of one projection."""
    sizes = [HEADS * dim, KV_HEADS * dim, KV_HEADS * value_dim]
    return torch.randn(tokens, sum(sizes)).to(dtype).split(sizes, -1)


def heads_of(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(1, (heads, -1))


def check_close(actual: Tensor, expected: Tensor) -> None:
    tolerance = 2e-5 if actual.dtype == torch.float32 else 2**-7
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


def check_steps(
    runner: Runner, layer: Any, causal: Any = True, stored: Any = None, **options: Any
) -> None:
    """`stored` gives what the cache makes of k and v."""
    history: list[list[tuple[Tensor, ...]]] = [[] for _ in range(REQUESTS)]
    for counts in STEPS:
        q, k, v = projected(sum(counts) + 3, layer.dtype, layer.head_size, layer.head_size_v)
        with runner.step(counts, spare=3, causal=causal):
            out = layer(q, k, v)
        assert not out[-3:].any()
        k, v = heads_of(k, KV_HEADS), heads_of(v, KV_HEADS)
        rows = (
            x[:-3].split(counts)
            for x in (out, heads_of(q, HEADS), *(stored(k, v) if stored else (k, v)))
        )
        for request, (actual, queries, *new) in enumerate(zip(*rows, strict=True)):
            history[request].append(tuple(new))
            own = bool(causal[request]) if isinstance(causal, Tensor) else causal
            keys, values = map(torch.cat, zip(*history[request], strict=True))
            if len(queries):
                check_close(actual, plain(queries, keys, values, own, **options))


def test_the_entry_point_names_it_in_every_process(llama: Path) -> None:
    backend = configured(llama).attention_config.backend
    assert backend.get_class().get_name() == backend.name == "FLASHJIT"
    assert flashjit.vllm.register() is backend
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).name)"
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(backend), capture_output=True
    )
    assert done.stdout.split()[-1:] == [b"FLASHJIT"], done.stderr


@pytest.mark.parametrize("layout", KVCacheLayout)
@pytest.mark.parametrize("rows", [16, 48])
def test_each_layout_of_the_cache(llama: Path, layout: KVCacheLayout, rows: int) -> None:
    config = configured(llama, dtype="bfloat16", block_size=rows)
    layer = layer_in(config)
    check_steps(Runner(config, layout), layer)


@pytest.mark.parametrize("dim", [384, 512])
def test_wide_heads(llama: Path, dim: int) -> None:
    config = configured(llama, dtype="bfloat16", block_size=16)
    layer = layer_in(config, dim=dim)
    check_steps(Runner(config), layer)


OPTIONS: dict[str, dict[str, Any]] = {
    "a window": {"per_layer_sliding_window": 7},
    "a softcap": {"logits_soft_cap": 5.0},
    "ALiBi": {"alibi_slopes": [0.5, 0.25, 0.1, 0.01]},
    "sinks": {"sinks": torch.tensor([9.0, 0.0, -3.0, 5.0]), "per_layer_sliding_window": 20},
    "narrower values": {"head_size_v": 16},
    "not causal": {"causal": False, "per_layer_sliding_window": 7},
    "causal for some": {"causal": torch.tensor([True, False, False, True, True])},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_of_a_layer(llama: Path, name: str) -> None:
    config, options = configured(llama, dtype="float32", block_size=16), OPTIONS[name]
    layer = layer_in(config, **{key: x for key, x in options.items() if key != "causal"})
    check_steps(Runner(config), layer, **options)


@pytest.mark.parametrize(
    ("name", "dtype", "descale"),
    [("fp8", torch.float8_e4m3fn, [0.25, 0.03]), ("fp8_e5m2", torch.float8_e5m2, 0.3)],
)
def test_an_fp8_cache(llama: Path, name: str, dtype: torch.dtype, descale: Any) -> None:
    config = configured(llama, dtype="bfloat16", block_size=16)
    config.cache_config.cache_dtype = name
    layer = layer_in(config)
    layer._k_scale, layer._v_scale = scales = torch.tensor(descale), 2 * torch.tensor(descale)

    def stored(*rows: Tensor) -> Iterator[Tensor]:
        for x, scale in zip(rows, scales, strict=True):
            yield (x.float() / scale[..., None]).to(dtype).double() * scale[..., None]

    check_steps(Runner(config), layer, stored=stored)


def test_an_encoder(llama: Path) -> None:
    config, counts = configured(llama, dtype="float32", block_size=16), STEPS[0]
    layer = layer_in(config, EncoderOnlyAttention, per_layer_sliding_window=9)
    q, k, v = projected(sum(counts), torch.float32)
    with Runner(config).step(counts):
        out = layer(q, k, v)
    qkv = heads_of(q, HEADS), heads_of(k, KV_HEADS), heads_of(v, KV_HEADS)
    for actual, *own in zip(*(x.split(counts) for x in (out, *qkv)), strict=True):
        check_close(actual, plain(*own, causal=False, per_layer_sliding_window=9))


def test_cross_attention(llama: Path) -> None:
    config, lengths = configured(llama, dtype="float32", block_size=16), [30, 5, 17, 40]
    layer = layer_in(config, CrossAttention)
    runner, encoded = Runner(config), torch.tensor([*lengths, 0], dtype=torch.int32)
    _, k, v = projected(sum(lengths), torch.float32)
    for counts, new in (((3, 1, 2, 1), (k, v)), ((1, 1, 1, 1), (None, None))):
        q = projected(sum(counts), torch.float32)[0]
        with runner.step(counts, encoder_seq_lens=encoded, encoder_seq_lens_cpu=encoded.numpy()):
            out = layer(q, *new)
        queries = (x.split(counts) for x in (out, heads_of(q, HEADS)))
        keys = (heads_of(x, KV_HEADS).split(lengths) for x in (k, v))
        for actual, *own in zip(*queries, *keys, strict=True):
            check_close(actual, plain(*own, causal=False))


def test_profiling_needs_no_cache(llama: Path) -> None:
    config = configured(llama, dtype="float32")
    layer = layer_in(config)
    with set_forward_context(None, config, slot_mapping={"layers.0": torch.arange(5)}):
        assert not layer(*projected(5, torch.float32)).any()


@pytest.mark.parametrize(
    ("cache", "options", "cause"),
    [
        ("auto", {"dim": 36}, "head_size not supported"),
        ("auto", {"dim": 320}, "head_size not supported"),
        ("fp8", {"dim": 24}, "a multiple of 16"),
        ("fp8", {"dim": 384}, "other than 384"),
        ("float16", {}, "the model's type"),
        ("int8_per_token_head", {}, "kv_cache_dtype not supported"),
        ("auto", {"alibi_slopes": [1.0] * HEADS, "use_alibi_sqrt": True}, "use_alibi_sqrt"),
        ("auto", {"dual_chunk_attention_config": {}}, "dual_chunk_attention_config"),
    ],
)
def test_what_it_cannot_do_is_refused(llama: Path, cache: str, options: Any, cause: str) -> None:
    config = configured(llama, dtype="bfloat16")
    config.cache_config.cache_dtype = cache
    with pytest.raises(ValueError, match=cause):
        layer_in(config, **options)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("Llama", {}), ("Gemma2", {"sliding_window": 8, "attn_logit_softcapping": 1.0})],
)
def test_a_model_of_vllms_agrees_with_transformers(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, family: str, settings: Any
) -> None:
    description = getattr(transformers, f"{family}Config")(
        **SIZES, **settings, initializer_range=0.2
    )
    eager = transformers.AutoModelForCausalLM.from_config(description, attn_implementation="eager")
    eager.save_pretrained(tmp_path)
    monkeypatch.setenv("FLASHJIT_RECORD", str(tmp_path / "recorded.json"))
    prepared.forget()
    config = configured(
        tmp_path, dtype="float32", block_size=16, compilation_config={"custom_ops": ["none"]}
    )
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{tmp_path}/ranks", 0, "gloo")
        try:
            initialize_model_parallel()
            model = get_model(vllm_config=config)
            runner, tokens = Runner(config), torch.randint(3, 64, (REQUESTS, 64))
            expected = eager.model(tokens).last_hidden_state
            for counts in STEPS:
                owners = torch.arange(REQUESTS).repeat_interleave(torch.tensor(counts))
                with runner.step(counts) as positions:
                    actual = model(tokens[owners, positions], positions)
                torch.testing.assert_close(
                    actual, expected[owners, positions], atol=1e-4, rtol=1e-4
                )
        finally:
            cleanup_dist_env_and_memory()

    monkeypatch.setenv("FLASHJIT_NO_COMPILE", "1")
    keys = []
    for name in ("recorded", "config"):  # `warm` lists its kernels before it may not compile them
        command = [program_path(), "warm", tmp_path / f"{name}.json", "--output", tmp_path / name]
        subprocess.run(command, capture_output=True)
        keys.append(set((tmp_path / name / "kernels-v1/warmed").read_text().split()))
    assert keys[0] < keys[1], "warming the model must cover vLLM's calls"
