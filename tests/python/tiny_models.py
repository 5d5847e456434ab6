"""Tiny configurations of any architecture of transformers, and inputs that it may take.

Nothing says which settings are sizes, so both are guessed, and the caller tries each guess.
"""

import importlib
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

LENGTH, PADDING, VOCABULARY = 12, 3, 300

_HIDDEN = """hidden_size d_model n_embd embed_dim dim embedding_size hidden_dim emb_dim
    out_hidden_size output_dim input_embedding_size output_embedding_size pooler_hidden_size
    word_embed_proj_dim encoder_hidden_size cross_attention_hidden_size lru_width d_embed
    attention_hidden_size mm_hidden_size text_hidden_size embedding_dim true_hidden_size d_latents
    hidden_size_global projection_dim"""
_HEADS = """num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads
    decoder_attention_heads encoder_num_attention_heads decoder_num_attention_heads
    encoder_num_key_value_heads decoder_num_key_value_heads"""
_HEAD_SIZES = """head_dim d_kv d_head global_head_dim v_head_dim kv_channels swa_head_dim
    attention_head_dim"""
_DEPTHS = """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth
    num_decoder_layers num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers
    num_global_layers num_self_attends_per_block"""
_OTHERS = {
    32: """intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size mlp_dim dff
        intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size d_inner q_lora_rank
        kv_lora_rank o_lora_rank dim_feedforward index_head_dim prefix_dense_intermediate_size""",
    16: """qk_head_dim hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim
        linear_head_dim mamba_d_state ssm_state_size mamba_chunk_size""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads
        linear_num_key_heads linear_num_value_heads linear_num_heads index_block_size
        zero_expert_num sliding_window attention_chunk_size index_topk keep_window_size
        sliding_window_size local_attention""",
    2: """num_experts_per_tok moe_topk moe_k top_k_experts index_topk_blocks o_groups
        num_global_key_value_heads""",
    1: "n_group topk_group first_k_dense_replace n_shared_experts",
    0: "num_kv_shared_layers",
}
_OFTEN_UNSET = """head_dim num_key_value_heads num_experts num_experts_per_tok n_routed_experts
    n_shared_experts"""
_HYBRID = ["linear_attention", "full_attention"]
# Settings that have no default, or that are tied to the sizes above. They apply at any depth.
_SPECIAL: dict[str, Any] = {
    "prediction_length": 4,
    "vocabulary_map": {"<image>": 3, "<|extra_200|>": 4},
    "upsample_groups": 64,
    "encoder_hash_byte_group_vocab": 50,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_ssm": 128,
    "attn_layer_indices": [1],
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "index_kpool": 2,
    "num_experts_per_token": 2,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
    **dict.fromkeys(("per_layer_config", "projector_patch_to_query_dict")),
}
_BY_FAMILY: dict[str, dict[str, Any]] = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "dense"]},
    "diffusion_gemma_text": {"top_k_experts": 2, "moe_intermediate_size": 32},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "hunyuan_vl_text": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 2, 2, 2]}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "pix2struct_text_model": {"initializer_range": 0.02},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid", "hybrid"], "attention_hidden_size": 128},
    "zamba2": {"mamba_headdim": 16, "hybrid_layer_ids": [1], "attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(settings: dict[str, Any], layers: int, sizes: dict[str, int]) -> dict[str, Any]:
    """Lists with an entry for each layer keep one entry of each kind."""
    small = dict(settings)
    depths = [settings[x] for x in _DEPTHS.split() if type(settings.get(x)) is int]
    heads = sizes.get("num_attention_heads")
    for name, value in settings.items():
        if not isinstance(name, str):
            continue
        if name in _SPECIAL and sizes:
            small[name] = _SPECIAL[name]
        elif isinstance(value, dict) and not name.startswith("rope"):
            small[name] = _shrunk(value, layers, sizes)
        elif isinstance(value, (list, tuple)) and len(value) in depths and len(value) > layers:
            kinds = [x for place, x in enumerate(value) if x not in value[:place]]
            small[name] = (kinds * layers)[:layers]
        elif value is None and name in _OFTEN_UNSET.split() and sizes and "vocab_size" in settings:
            small[name] = sizes.get(name, heads)
        elif "vocab_size" in name and (type(value) is int or name == "vocab_size"):
            small[name] = min(value or VOCABULARY, VOCABULARY)
        elif type(value) is not int:
            continue
        elif name in _DEPTHS.split():
            small[name] = min(value, layers)
        elif name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            small[name] = VOCABULARY - 1 - value % 97
        elif name in sizes and value > 0:
            small[name] = sizes[name]
        elif heads and name in ("num_key_value_heads", "num_kv_heads"):
            small[name] = heads if value == settings.get("num_attention_heads") else heads // 2
        elif heads and name == "image_size":
            patch = settings.get("patch_size")
            small[name] = min(value, 8 * patch if type(patch) is int else 128)
    if heads and "kv_lora_rank" in settings:  # MLA has a key for each head
        small["num_key_value_heads"] = heads
        small.pop("head_dim", None)
    for name in (
        "out_features",
        "out_indices",
        "stage_names",
        "_name_or_path",
        "output_attentions",
    ):
        if name.startswith(("_", "output")) or depths:
            small.pop(name, None)
    return small | _BY_FAMILY.get(settings.get("model_type", ""), {})


def _sizes(heads: int, head_size: int) -> dict[str, int]:
    groups = [*_OTHERS.items(), (heads * head_size, _HIDDEN), (heads, _HEADS)]
    return {
        name: size for size, names in (*groups, (head_size, _HEAD_SIZES)) for name in names.split()
    }


def settings_of(family: str) -> Iterator[dict[str, Any]]:
    """From the smallest on. Rotary sections, for one, need heads of the original size."""
    settings, tiny = transformers.CONFIG_MAPPING[family]().to_dict(), _sizes(4, 16)
    wider = [(2, _sizes(2, size)) for size in (128, 64, 256)]
    for layers, sizes in ((2, tiny), (4, tiny), *wider, (100, tiny), (2, {}), (100, {})):
        yield _shrunk(settings, layers, sizes)


def tiny_settings(family: str) -> dict[str, Any]:
    """The smallest, with the kinds of layers that the family is known for."""
    settings = next(settings_of(family))
    if family.startswith("gemma4"):
        del settings["per_layer_config"]  # so that it is made anew, with heads of 512
    if family == "deepseek_v4":
        settings |= {"head_dim": 512, "index_head_dim": 128}
    if family == "minimax_m3_vl_text":  # by default it has no sparse layer
        settings["layer_types"] = ["full_attention", "minimax_m3_sparse"]
    return settings


def model_class(family: str) -> Any:
    """One that generates if there is one, so that caches are tried too. None for a mere part."""
    tables = [
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_MAPPING_NAMES,
    ]
    if family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        del tables[1:3]  # an encoder, which is a decoder only if it is configured as one
    for table in tables:
        if family in table:
            names = table[family]
            return getattr(transformers, names if isinstance(names, str) else names[0])
    config = transformers.CONFIG_MAPPING[family]
    module = importlib.import_module(config.__module__.replace(".configuration_", ".modeling_"))
    for kind in vars(module).values():
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        if is_model and kind.config_class is config and kind.forward is not torch.nn.Module.forward:
            return kind
    return None


def _other_than_text(config: Any) -> list[dict[str, Tensor]]:
    def setting(source: Any, name: str, default: Any) -> Any:
        return getattr(source, name, None) or default

    vision = setting(config, "vision_config", config)
    side = setting(vision, "image_size", 128)
    sides = (side, side) if isinstance(side, int) else tuple(side)[-2:]
    patch = setting(vision, "patch_size", 1)
    patch_pixels = 3 * patch * patch if isinstance(patch, int) else 1
    bins = setting(config, "num_mel_bins", setting(config, "feature_size", 80))
    frames = 2 * setting(config, "max_source_positions", 32)
    shapes = {
        "pixel_values": [(2, 3, *sides), (1, setting(vision, "num_frames", 2), 3, *sides)],
        "pixel_values_videos": [(1, 2, 3, *sides)],
        "input_values": [(2, 4000), (2, 1, 4000), (2, setting(config, "max_length", 1), bins)],
        "input_features": [(2, bins, frames), *[(2, 64, x) for x in (bins, 128, 160, 320)]],
        "inputs_embeds": [(2, LENGTH, setting(config, "hidden_size", 64))],
        "past_values": [(2, setting(config, "context_length", 32), 1)],
        "flattened_patches": [(2, LENGTH, 770)],
    }
    inputs = [{name: torch.rand(x)} for name in shapes for x in shapes[name] if math.prod(x) < 2e6]
    for features in shapes["input_features"][:1]:
        is_frame = torch.ones(2, frames, dtype=torch.long)
        inputs.append({"input_features": torch.randn(features), "input_features_mask": is_frame})
    for name in ("pixel_values", "hidden_states"):  # two images as one run of patches
        for depth in (2, 1):
            grid = torch.tensor([[1, 4, 4], [1, 2, 4]])
            inputs.append({name: torch.randn(24, depth * patch_pixels), "grid_thw": grid})
    return inputs


def inputs_of(model: Any, left: bool) -> Iterator[dict[str, Tensor]]:
    """The second row of tokens is padded, on the left or on the right."""
    parameters, places = inspect.signature(model.forward).parameters, torch.arange(LENGTH)
    used = torch.stack([places >= 0, places >= PADDING if left else places < LENGTH - PADDING])
    torch.manual_seed(1)
    tokens = torch.randint(5, 20, (2, LENGTH))
    others = [x for x in _other_than_text(model.config) if x.keys() <= parameters.keys()]
    text = {"input_ids": tokens, "attention_mask": used.long()}
    decoder = {"decoder_input_ids": tokens[:, :7]} if "decoder_input_ids" in parameters else {}
    with_text = [text | x for x in ({}, *others)] if "input_ids" in parameters else []
    for inputs in (*with_text, *others):
        yield inputs | decoder
