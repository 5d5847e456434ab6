"""Models of Hugging Face transformers, with flashjit against their own eager attention."""

import copy
from collections.abc import Callable
from typing import Any

import pytest
import torch
import transformers
from torch import Tensor

import flashjit
import training_step as benchmark

NAME = flashjit.huggingface.register()
VOCABULARY, LENGTH = 128, 150
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,  # so that attention is far from uniform
    "pad_token_id": 0,
    "eos_token_id": None,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 9},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 40},
    # Every token goes to both experts, so that rounding cannot change its route.
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
}
each_family = pytest.mark.parametrize("family", FAMILIES)


def build(family: str, device: str) -> tuple[Any, Any, Any]:
    """One model three times: flashjit and eager in bfloat16, and eager in float32."""
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    create = transformers.AutoModelForCausalLM.from_config
    ours = create(config, attn_implementation=NAME, experts_implementation="eager")
    for name, parameter in ours.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, mean=2)
    plain = copy.deepcopy(ours.to(device, torch.bfloat16))
    plain.set_attn_implementation("eager")
    assert (ours.config._attn_implementation, plain.config._attn_implementation) == (NAME, "eager")
    return ours, plain, copy.deepcopy(plain).float()


def assert_as_close_as_eager(ours: Tensor, plain: Tensor, exact: Tensor, what: str) -> None:
    error, baseline = (float((x.float() - exact).norm()) for x in (ours, plain))
    # A few numbers, such as the sinks, may by chance have no error in eager attention.
    least = 0.03 * float(exact.norm()) if exact.numel() < 32 else 0
    assert error <= 2 * max(baseline, least), what


def training_step(model: Any, tokens: Tensor, used: Tensor, forward: Any) -> dict[str, Tensor]:
    logits = forward(model)[:, :-1].float()
    losses = torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:], reduction="none")
    losses = losses[used[:, :-1]]
    losses.mean().backward()
    # By kind of module, such as q_proj: the error of a bias with two entries is a matter of luck.
    groups = {"losses": [losses.detach()]}
    for name, parameter in model.named_parameters():
        groups.setdefault(name.split(".")[-2], []).append(parameter.grad.flatten())
    return {name: torch.cat(parts) for name, parts in groups.items()}


def check_training(
    models: Any, tokens: Tensor, used: Tensor, *forwards: Callable[..., Any]
) -> None:
    """The first of `forwards` gives flashjit's logits, and the last eager attention's."""
    ours = training_step(models[0], tokens, used, forwards[0])
    plain, exact = (training_step(model, tokens, used, forwards[-1]) for model in models[1:])
    for name in exact:
        assert_as_close_as_eager(ours[name], plain[name], exact[name], name)


def padded_batch(length: int, device: str) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(1, VOCABULARY, (3, length), device=device)
    starts = torch.tensor([[0], [3], [length - 5]], device=device)
    return tokens, torch.arange(length, device=device) >= starts


@each_family
@pytest.mark.parametrize("padded", [False, True], ids=["whole", "padded"])
def test_loss_and_gradients(device: str, family: str, padded: bool) -> None:
    tokens, used = padded_batch(LENGTH, device)
    used[0, -20:] = False
    used |= not padded
    mask = used.long() if padded else None
    check_training(build(family, device), tokens, used, lambda model: model(tokens, mask).logits)


@pytest.mark.parametrize(
    ("family", "signal"),
    [("llama", "positions"), ("gpt_oss", "positions"), ("llama", "no cache"), ("mistral", "edges")],
)
def test_packed_batch_equals_its_sequences(device: str, family: str, signal: str) -> None:
    lengths = [70, 1, 79]
    tokens = torch.randint(1, VOCABULARY, (1, LENGTH), device=device)
    positions = torch.cat([torch.arange(n, device=device) for n in lengths])[None]
    options: dict[str, Any] = {"position_ids": positions, "use_cache": signal != "no cache"}
    if signal == "edges":  # with a mask of ones, the positions alone separate nothing
        edges = torch.tensor([0, 70, 71, LENGTH], device=device)
        options |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges.int(), "max_length_q": 79}
        options |= {"max_length_k": 79, "attention_mask": torch.ones_like(tokens)}
    check_training(
        build(family, device),
        tokens,
        tokens > 0,
        lambda model: model(tokens, **options).logits,
        lambda model: torch.cat([model(x).logits for x in tokens.split(lengths, dim=1)], dim=1),
    )


@pytest.mark.parametrize(
    ("family", "cache"),
    [*((family, "dynamic") for family in FAMILIES), ("llama", "static"), ("gemma2", "static")],
)
@torch.no_grad()
def test_generation(device: str, family: str, cache: str) -> None:
    """Each step's logits are those of eager attention, without a cache, on the same text."""
    ours, *eager = build(family, device)
    tokens, used = padded_batch(7, device)  # the window fills on the way
    generated = ours.generate(
        tokens,
        attention_mask=used.long(),
        max_new_tokens=6,
        do_sample=False,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    mask = torch.nn.functional.pad(used.long(), (0, 6), value=1)
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    plain, exact = (x(generated.sequences, mask, positions).logits[:, 6:-1] for x in eager)
    assert_as_close_as_eager(torch.stack(generated.logits, dim=1), plain, exact, "logits")


@pytest.mark.parametrize("kind", [torch.bool, torch.float32])
@torch.no_grad()
def test_mask_of_four_axes(kind: torch.dtype) -> None:
    ours, _, exact = build("llama", "cpu")
    tokens = torch.randint(1, VOCABULARY, (2, 20))
    seen = (torch.rand(2, 1, 20, 20) < 0.5) | torch.eye(20, dtype=torch.bool)
    bias = torch.where(seen, 0, torch.finfo(torch.float32).min)
    actual = ours.float()(tokens, seen if kind == torch.bool else bias).logits
    torch.testing.assert_close(actual, exact(tokens, bias).logits, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_encoder_and_decoder_with_a_position_bias() -> None:
    def logits(implementation: str) -> Any:
        torch.manual_seed(1)
        config = transformers.T5Config(vocab_size=VOCABULARY, d_model=32, d_ff=32, num_layers=1)
        create = transformers.AutoModelForSeq2SeqLM.from_config
        model = create(config, attn_implementation=implementation).eval()
        return model(tokens, used, decoder_input_ids=tokens[:, :9]).logits

    tokens, used = padded_batch(20, "cpu")
    torch.testing.assert_close(logits(NAME), logits("eager"), atol=1e-4, rtol=1e-4)


def test_attention_weights_are_refused() -> None:
    with pytest.raises(flashjit.InvalidArgument, match="output_attentions"):
        build("llama", "cpu")[0](torch.ones(1, 4, dtype=torch.long), output_attentions=True)


def twins(family, kind=transformers.AutoModel):
    """flashjit and eager attention, in float32 on the CPU."""
    sizes = SIZES | {"num_hidden_layers": 1, "hidden_size": 64, "head_dim": 16}
    if family == "umt5":
        sizes = {"vocab_size": VOCABULARY, "d_model": 32, "d_ff": 32, "num_layers": 1}
    config = transformers.AutoConfig.for_model(family, **sizes, **FAMILIES.get(family, {}))
    ours = kind.from_config(config, attn_implementation=NAME).eval()
    eager = copy.deepcopy(ours)
    eager.set_attn_implementation("eager")
    if family == "umt5":  # its stacks have configurations of their own
        eager.encoder.set_attn_implementation("eager")
        eager.decoder.set_attn_implementation("eager")
    return ours, eager


def assert_same_states(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mistral", "biogpt"])
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("ones", [False, True], ids=["no mask", "mask of ones"])
@pytest.mark.parametrize("use_cache", [False, True], ids=["no cache", "cache"])
@torch.no_grad()
def test_a_row_starts_anew_at_its_least_position(family, first, ones, use_cache):
    ours, eager = twins(family)
    tokens = torch.randint(1, VOCABULARY, (1, 9))
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]) + first
    mask = torch.ones_like(tokens) if ones else None
    actual = ours(tokens, attention_mask=mask, position_ids=positions, use_cache=use_cache)[0]
    parts = [eager(tokens[:, s], position_ids=positions[:, s])[0] for s in (slice(4), slice(4, 9))]
    assert_same_states(actual, torch.cat(parts, dim=1))


@pytest.mark.parametrize(
    ("family", "mask"),
    [("bert", None), ("bert", [1] * 6), ("llama", [1, 1, 1, 1, 1, 0])],
    ids=["encoder", "encoder with a mask", "padded"],
)
@torch.no_grad()
def test_positions_pack_only_causal_rows_without_padding(family, mask):
    tokens = torch.randint(1, VOCABULARY, (1, 6))
    options = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])}
    options["attention_mask"] = mask and torch.tensor([mask])
    assert_same_states(*(model(tokens, **options)[0] for model in twins(family)))


@torch.no_grad()
def test_seq_idx_separates_sequences():
    ours, eager = twins("llama")
    tokens = torch.randint(1, VOCABULARY, (2, 6))
    actual = ours(tokens, seq_idx=torch.tensor([[0, 0, 1, 1, 1, 1]] * 2))[0]
    assert_same_states(actual, torch.cat([eager(x)[0] for x in tokens.split([2, 4], 1)], dim=1))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sinks", torch.zeros(1, 4, 6)),
        ("gates", {"first": (None, torch.zeros(4))}),
        ("cu_seq_lens_k", torch.tensor([0, 2, 6])),
        ("seq_idx", torch.zeros(6)),
    ],
)
def test_a_tensor_that_cannot_be_honoured_is_refused(name, value):
    with pytest.raises(flashjit.InvalidArgument, match=name):
        twins("llama")[0](torch.ones(1, 6, dtype=torch.long), **{name: value})


@torch.no_grad()
def test_a_trainers_and_a_tokenizers_tensors_pass_through():
    tokens = torch.randint(1, VOCABULARY, (1, 6))
    options = {"labels": tokens, "num_items_in_batch": torch.tensor(5), "token_type_ids": tokens}
    models = twins("llama", transformers.AutoModelForCausalLM)
    assert_same_states(*(model(tokens, **options).loss for model in models))


@pytest.mark.parametrize("family", ["llama", "mistral", "bert"])
def test_a_layer_whose_is_causal_contradicts_its_mask_is_refused(family):
    ours, _ = twins(family)
    for layer in ours.modules():
        if hasattr(layer, "is_causal"):
            layer.is_causal = not layer.is_causal
    with pytest.raises(flashjit.InvalidArgument, match=f"is_causal={family == 'bert'}"):
        ours(torch.ones(1, 6, dtype=torch.long))


@pytest.mark.parametrize("family", ["llama", "umt5"])
@torch.no_grad()
def test_is_causal_follows_the_model(family):
    """UMT5's decoder is causal, although its layers never say so."""
    tokens = torch.randint(1, VOCABULARY, (1, 6))
    options = {"is_causal": False, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])}
    if family == "umt5":
        options = {"decoder_input_ids": tokens}
    assert_same_states(*(model(tokens, **options)[0] for model in twins(family)))


def test_benchmark_checks_and_times_each_contender(capsys: pytest.CaptureFixture[str]) -> None:
    sizes = "--length 40 --layers 1 --heads 2 --kv-heads 1 --vocabulary 64 --rounds 1"
    assert benchmark.main(["--device", "cpu", *sizes.split()]) == 0
    rows = capsys.readouterr().out.splitlines()[-3:]
    assert [row.split()[0] for row in rows] == ["flashjit", "flash", "math"]


@pytest.fixture(scope="module")
def distilgpt2() -> tuple[Any, Any]:
    name = "distilbert/distilgpt2"

    def load(**options: Any) -> tuple[Any, Any]:
        return (
            transformers.AutoTokenizer.from_pretrained(name, padding_side="left", **options),
            transformers.AutoModelForCausalLM.from_pretrained(name, **options),
        )

    try:
        return load(local_files_only=True)
    except (OSError, ValueError):
        try:
            return load()
        except OSError as error:
            pytest.skip(f"cannot download {name}: {error}")


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "left padding"])
@torch.no_grad()
def test_pretrained_model_gives_the_same_logits_and_text(distilgpt2: Any, count: int) -> None:
    tokenizer, model = distilgpt2
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The lighthouse keeper climbed the stairs every night, until one day", "Bread is"]
    batch = tokenizer(prompts[:count], padding=True, return_tensors="pt")

    def run(implementation: str) -> tuple[Tensor, list[str]]:
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        tokens = model.generate(**batch, max_new_tokens=10, do_sample=False, pad_token_id=0)
        return model(**batch).logits[batch.attention_mask.bool()], tokenizer.batch_decode(tokens)

    (logits, text), (expected_logits, expected_text) = run(NAME), run("eager")
    torch.testing.assert_close(logits, expected_logits, atol=1e-4, rtol=1e-5)
    assert text == expected_text
