"""Python, C++, `explain` and `warm` agree on a call's kernels, which are told by their keys.

Nothing is compiled: each front end names the kernel that FLASHJIT_NO_COMPILE denies it.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import flashjit
from architectures import NAME, build
from flashjit._calls import prepared
from flashjit._drop_ins import latent, selection
from tiny_models import tiny_settings

ROOT = Path(__file__).parents[2]
PROGRAM = Path(os.environ.get("FLASHJIT_CLI", ROOT / "build/bin/flashjit"))
HARNESS = PROGRAM.parents[1] / "harness/run"
WINDOW = {"causal": True, "window": (4095, 0)}
WINDOW_FLAGS = ("--mask", "scalar size: int = 4095; window(size, 0)")
CAP_FLAGS = ("--score", "scalar c: float = 50; softcap(c)")
# A manifest, queries, keys, Python's options and the command line's. A single query decodes.
CALLS = [
    ("llama-3", 4097, 4097, {"causal": True}, ("--causal",)),
    ("llama-3", 4096, 4096, {"causal": True}, ("--causal",)),
    ("llama-3", 1, 4097, {"causal": True}, ("--causal",)),
    ("wan2.1", 300, 163, {}, ()),
    ("wan2.1", 300, 177, {}, ()),
    ("mistral-7b", 300, 300, WINDOW, WINDOW_FLAGS),
    ("gemma-2", 300, 300, WINDOW | {"softcap": 50}, WINDOW_FLAGS + CAP_FLAGS),
]
# The tensors stay on the CPU, and only the plan is asked of the harness's GPU.
PYTHON = """
import json, sys, torch, flashjit
from flashjit._native import plans
gpu = plans.engine(torch.device("cuda", 0))
plans.engine = lambda device: gpu
for _, queries, keys, options, _ in json.loads(sys.argv[1]):
    q, k = (torch.empty(1, n, 1, 128, dtype=torch.bfloat16) for n in (queries, keys))
    try:
        (flashjit.decode if queries == 1 else flashjit.attention)(q, k, k, **options)
    except flashjit.PlatformError as error:
        print(error)
"""


def output_of(*command):
    environment = os.environ | {"FLASHJIT_NO_COMPILE": "1", "PYTHONPATH": str(ROOT / "python")}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    return done.stdout + done.stderr


def keys_in(text):
    keys = re.findall(r"\(([0-9a-f]{32})\)", text)
    assert keys, text
    return keys


def warmed_keys(manifest, folder, *flags):
    """`warm` lists the keys before it compiles."""
    keys_in(output_of(PROGRAM, "warm", manifest, "--output", folder, *flags))
    return set((folder / "kernels-v1/warmed").read_text().split())


@pytest.mark.skipif(not HARNESS.exists(), reason="needs the harness")
def test_all_front_ends_choose_the_same_kernels(tmp_path):
    empty_cache = ("env", f"FLASHJIT_CACHE_DIR={tmp_path}")
    chosen = keys_in(
        output_of(HARNESS, *empty_cache, sys.executable, "-c", PYTHON, json.dumps(CALLS))
    )
    assert len(set(chosen)) == len(CALLS)
    for key, (model, queries, keys, _, variant) in zip(chosen, CALLS, strict=True):
        flags = (*variant, "--batch=1", "--heads=1", f"--seq-q={queries}", f"--seq-k={keys}")
        flags += ("--head-dim=128", "--decode") if queries == 1 else ("--head-dim=128",)
        planned = output_of(HARNESS, *empty_cache, PROGRAM, "run", "--device=cuda", *flags)
        assert keys_in(planned)[0] == key, flags
        assert keys_in(output_of(*empty_cache, PROGRAM, "explain", *flags))[0] == key, flags
        assert key in warmed_keys(ROOT / f"manifests/{model}.json", tmp_path / model), flags


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """The manifest of all that the test plans."""
    monkeypatch.setenv("FLASHJIT_RECORD", str(tmp_path / "recorded.json"))
    monkeypatch.setattr(prepared, "_plans", {})
    monkeypatch.setattr(prepared, "_calls", {})
    return tmp_path / "recorded.json"


def train_and_generate(model):
    for batch in (1, 2):
        tokens = torch.randint(1, 16, (batch, 9))
        ones = torch.ones_like(tokens)
        for mask in (None, ones, ones.index_fill(1, torch.tensor(0), 0)):
            for use_cache in (False, True):
                model(tokens, mask, labels=tokens, use_cache=use_cache).loss.backward()
            if model.can_generate():
                model.generate(tokens, attention_mask=mask, max_new_tokens=3, do_sample=False)


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "GptOss", "Bert"])
def test_a_models_configuration_covers_transformers(family, recorded, tmp_path):
    sizes = {"vocab_size": 16, "hidden_size": 128, "intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "pad_token_id": 0, "eos_token_id": None}
    decodes = family != "Bert"
    if decodes:
        sizes |= {"num_key_value_heads": 1, "head_dim": 128}
    if family == "GptOss":
        sizes |= {"num_local_experts": 2, "num_experts_per_tok": 2}
    auto = transformers.AutoModelForCausalLM if decodes else transformers.AutoModelForMaskedLM
    config = getattr(transformers, f"{family}Config")(**sizes)
    model = auto.from_config(config, attn_implementation=flashjit.huggingface.register()).bfloat16()
    model.save_pretrained(tmp_path / "model")
    train_and_generate(model)

    entries = json.loads(recorded.read_text())["variants"]
    passes = {x for entry in entries for x in entry["passes"]}
    assert len(passes) == 2 + decodes
    needed = warmed_keys(recorded, tmp_path / "needed")
    assert needed <= warmed_keys(tmp_path / "model", tmp_path / "own", "--pass", ",".join(passes))
    if family == "Llama":
        assert needed <= warmed_keys(ROOT / "manifests/llama-3.json", tmp_path / "shipped")


@pytest.mark.parametrize(
    ("family", "manifest"),
    [
        ("gemma4_text", "gemma-4"),
        ("deepseek_v32", "deepseek-v3.2"),
        ("glm_moe_dsa", "deepseek-v3.2"),
        ("deepseek_v4", "deepseek-v4"),
        ("minimax_m3_vl_text", "minimax-m3"),
    ],
)
def test_a_wide_or_sparse_model_is_covered(family, manifest, recorded, tmp_path, monkeypatch):
    """By its shipped manifest, and by its configuration."""
    real = transformers.CONFIG_MAPPING[family]().to_dict()
    kept = ("head_dim", "kv_lora_rank", "index_block_size")  # these decide the kernels
    settings = tiny_settings(family) | {x: real[x] for x in real if x.endswith(kept)}
    model = build(family, settings, NAME).bfloat16()

    def at_any_length():
        train_and_generate(model)
        if family not in ("gemma4_text", "deepseek_v4"):
            with monkeypatch.context() as patch:
                patch.setattr(selection, "_ROWS_FOR_A_READ", 0)  # as at long lengths
                train_and_generate(model)

    at_any_length()
    if family in latent.FAMILIES:
        flashjit.huggingface.keep_latent(model)
        at_any_length()
    needed = warmed_keys(recorded, tmp_path / "needed")
    assert needed <= warmed_keys(ROOT / f"manifests/{manifest}.json", tmp_path / "shipped")
    if family != "deepseek_v4":  # whose mask is its own
        model.config.save_pretrained(tmp_path / "model")
        flags = "--dtype=bf16", "--pass=forward,backward,decode"
        assert needed <= warmed_keys(tmp_path / "model", tmp_path / "own", *flags)
