"""What `flashjit warm` makes of several files, of `--pass`, and of a model's config.json.

Nothing is compiled: `warm` lists its variants before it finds that it may not.
"""

import json
from pathlib import Path
from typing import Any

import pytest
from test_cli import flashjit, refusal, report

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 576,
    "num_attention_heads": 9,
    "torch_dtype": "bfloat16",
}
MANIFEST = {
    "passes": ["forward", "backward"],
    "variants": [
        {"head_dim": 16, "score": "score + table[kv]", "input_gradients": ["table"]},
        {"head_dim": 32, "passes": ["forward", "decode"], "batch_invariant": True},
        {"head_dim": 48, "passes": ["decode"]},
    ],
}


@pytest.fixture(autouse=True)
def _without_compiling(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLASHJIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FLASHJIT_NO_COMPILE", "1")


def saved(document: Any, name: str = "config.json") -> str:
    Path(name).write_text(json.dumps(document))
    return name


def warmed(*words: str) -> list[dict[str, Any]]:
    assert "FLASHJIT_NO_COMPILE" in flashjit("warm", *words, status=1).stderr
    entries: list[dict[str, Any]] = json.loads(Path("cache/warmed.json").read_text())["variants"]
    return entries


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--pass", "forward"), {16: ["forward"], 32: ["forward"]}),
        (("--decode",), {16: ["decode"], 32: ["decode"], 48: ["decode"]}),
        (("--pass=backward",), {16: ["backward"]}),
    ],
)
def test_passes_beside_a_manifest(flags: tuple[str, ...], expected: dict[int, list[str]]) -> None:
    entries = warmed(*flags, saved(MANIFEST))
    assert {x["head_dim"]: x["passes"] for x in entries} == expected


def test_several_files_and_a_models_folder() -> None:
    Path("model").mkdir()
    saved(LLAMA, "model/config.json")
    other = saved({"architectures": "sm_80", "variants": {"head_dim": 24}}, "other.json")
    entries = warmed(saved(MANIFEST), "--pass", "decode", "model", "--manifest", other)
    assert {x["head_dim"] for x in entries} == {16, 32, 48, 64, 24}
    assert json.loads(Path("cache/warmed.json").read_text())["architectures"] == ["sm_90a", "sm_80"]


GEMMA = {"model_type": "gemma3_text", "hidden_size": 3840, "num_attention_heads": 16}
VISION = {"embed_dim": 1280, "hidden_size": 3584, "num_heads": 16}
LATENT = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512}
# Changes to LLAMA, flags, and each head size that must come of them, with words of its entries.
MODELS: dict[str, tuple[dict[str, Any], tuple[str, ...], dict[int, set[str]]]] = {
    "plain": ({"time_step_limit": [0, float("inf")]}, (), {64: {"bf16", "decode"}}),
    "a head of its own": ({"head_dim": 100, "dtype": "float16"}, (), {104: {"fp16", "decode"}}),
    "layers with heads of their own": (
        {"per_layer_config": {"05": {"head_dim": 512}, "06": {"num_key_value_heads": 1}}},
        (),
        {x: {"bf16", "decode"} for x in (64, 512)},
    ),
    "no type": (
        {"torch_dtype": None, "alibi": True},
        ("--decode",),
        {64: {"fp32", "decode", "slopes"}},
    ),
    "other types": ({}, ("--dtype=fp16", "--key-dtype=e4m3"), {64: {"fp16", "e4m3", "decode"}}),
    "an unused window": (
        {"sliding_window": 9, "use_sliding_window": False},
        (),
        {64: {"bf16", "decode"}},
    ),
    "training": ({"attn_pdrop": 0.1}, ("--backward",), {64: {"bf16", "dropout", "backward"}}),
    "defaults left out": (
        {"text_config": GEMMA, "vision_config": VISION},
        (),
        {256: {"bf16", "left", "decode"}, 80: {"bf16"}},
    ),
    "a latent cache": (
        LATENT | {"head_dim": 64},
        ("--decode",),
        {x: {"bf16", "decode"} for x in (192, 576)},
    ),
}
WORDS = ("bf16", "fp16", "fp32", "e4m3", "left", "slopes", "dropout", "backward", "decode")


@pytest.mark.parametrize("model", MODELS)
def test_what_is_read_from_a_model(model: str) -> None:
    changes, flags, expected = MODELS[model]
    found: dict[int, set[str]] = {}
    for entry in warmed(saved(LLAMA | changes), *flags):
        text = json.dumps(entry)
        found.setdefault(entry["head_dim"], set()).update(x for x in WORDS if f'"{x}"' in text)
    assert found == expected


@pytest.mark.parametrize(
    ("changes", "flags", "expected"),
    [
        ({"head_dim": 320}, (), {(320, 384)}),
        ({"head_dim": 390}, (), {(392, 512)}),
        ({"head_dim": 328}, ("--key-dtype=e4m3",), {(328, 384), (336, 512)}),
        ({"vision_config": {"head_dim": 320}}, (), {(64, 64), (320, 384)}),
        (LATENT | {"kv_lora_rank": 288}, (), {(192, 128), (384, 384)}),
    ],
)
def test_heads_are_padded_as_in_python(
    changes: dict[str, Any], flags: tuple[str, ...], expected: set[tuple[int, int]]
) -> None:
    entries = warmed(saved(LLAMA | changes), *flags)
    assert {(x["head_dim"], x.get("value_head_dim", x["head_dim"])) for x in entries} == expected


SPARSE = {"layer_types": ["full_attention", "minimax_m3_sparse"]}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (LATENT, set()),
        (LATENT | {"index_topk": 2048}, {(192, 1), (576, 1), (192, "table"), (576, "table")}),
        (SPARSE | {"index_block_size": 128}, {(64, 128), (64, "table")}),
        (SPARSE | {"index_block_size": 96}, {(64, "table")}),
        ({"layer_types": ["full_attention"], "index_block_size": 128}, set()),
        ({"sparse_attention_config": {"sparse_block_size": 64}}, {(64, 64), (64, "table")}),
    ],
)
def test_lists_of_keys(changes: dict[str, Any], expected: set[tuple[int, Any]]) -> None:
    entries = warmed(saved(LLAMA | changes))
    lists = {(x["head_dim"], x["block_size"][1]) for x in entries if "block_size" in x}
    tables = {(x["head_dim"], "table") for x in entries if "listed" in x.get("mask", "")}
    assert lists | tables == expected


def test_the_report_says_what_was_read(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("FLASHJIT_NO_COMPILE")
    bert = {"model_type": "bert", "type_vocab_size": 2, "head_dim": 8, "dtype": "bfloat16"}
    counts = report("warm", saved(bert), "--arch", "sm_80")
    assert counts["models"] == ["config.json is 'bert': bf16, heads of 8, bidirectional"]
    assert counts["compiled"] == counts["kernels"] > 1


def test_mistakes_name_their_cause() -> None:
    for changes, cause in [
        ({"num_attention_heads": None}, "config.json has no head_dim"),
        ({"hidden_size": "wide"}, "'hidden_size' of config.json"),
        ({"head_dim": -64}, "'head_dim' of config.json"),
        ({"head_dim": 1000}, "heads of 1000"),
        ({"relative_attention_num_buckets": 32}, "FLASHJIT_RECORD"),
    ]:
        assert cause in refusal("warm", saved(LLAMA | changes))
    assert "expected no flag" in refusal("warm", saved(LLAMA), "--head-dim", "32")
    assert "for a model's config.json" in refusal("warm", saved(MANIFEST), "--dtype", "fp16")
    only_decodes = saved({"variants": {"passes": "decode"}})
    assert "no variants for the pass forward" in refusal("warm", only_decodes, "--pass", "forward")
    assert "absent.json" in refusal("warm", saved(LLAMA), "absent.json")
    assert not Path("cache").exists()
