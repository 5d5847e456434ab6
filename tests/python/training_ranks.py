"""Compares the training example with one process. Start it with torchrun.

It takes a model's name or folder, and without one makes a small random model.
"""

import importlib.util
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import flashjit
from flashjit._native.launch import Launcher

_spec = importlib.util.spec_from_file_location(
    "example", Path(__file__).parents[2] / "examples/08_train_packed.py"
)
assert _spec is not None
assert _spec.loader is not None
example: Any = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(example)

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 256}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
WORDS = "Each rank holds some tokens, and fetches only the keys that those can see. "


def save_random_model(folder: str) -> str:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SMALL, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def loss_of_documents(model: Any, documents: list[Tensor]) -> Tensor:
    """Each document by itself, which needs no mask and no packing."""
    count = sum(len(x) - 1 for x in documents)
    losses = [model(x[None], labels=x[None], num_items_in_batch=count).loss for x in documents]
    loss = torch.stack(losses).sum()
    loss.backward()
    return loss.detach()


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).abs().max() / expected.abs().max())


def check_example(name: str, text: Path, device: torch.device) -> None:
    ids, positions = next(
        example.packed_batches(name, [text], 201 if device.type == "cpu" else 2001)
    )
    documents = list(ids[0].to(device).tensor_split((positions[0] == 0).nonzero()[1:, 0]))
    assert len(documents) > 2
    alone = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    ).to(device)
    expected = loss_of_documents(alone, documents)

    model = example.load_model(name, device, torch.float32)
    with mock.patch.object(Launcher, "run", autospec=True, side_effect=Launcher.run) as launches:
        loss = example.backward(model, ids, positions)
    assert launches.call_count == 2 * len(model.model.layers), "attention was recomputed"
    pairs = zip(model.parameters(), alone.parameters(), strict=True)
    error = max(relative_error(x.grad.full_tensor(), y.grad) for x, y in pairs)
    if dist.get_rank() == 0:
        print(f"loss {loss:.6f}, alone {expected:.6f}; gradients within {error:.1e}", flush=True)
    assert relative_error(loss, expected) < 1e-5
    assert error < 1e-3


def check_windows_and_padding(device: torch.device) -> None:
    """Gemma 2 has windowed layers between global ones, and a softcap."""
    torch.manual_seed(0)
    config = transformers.Gemma2Config(**SMALL, sliding_window=5, initializer_range=0.2)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(
        device
    )
    ids = torch.randint(1, 256, (2, 40))
    is_token = torch.arange(40) >= torch.tensor([[0], [29]])
    with pytest.raises(flashjit.InvalidArgument, match="attn_implementation is 'eager'"):
        flashjit.huggingface.shard_batch(model, ids)
    expected = loss_of_documents(model, [ids[0].to(device), ids[1, 29:].to(device)])
    wanted = [x.grad for x in model.parameters()]
    model.zero_grad()

    model.set_attn_implementation(flashjit.huggingface.register())
    batch = flashjit.huggingface.shard_batch(model, ids, attention_mask=is_token, labels=ids)
    assert torch.equal(ids.flatten()[batch["sharded_batch"].indices], batch["input_ids"][0].cpu())
    loss = model(**batch).loss / dist.get_world_size()
    loss.backward()
    shares = [loss.detach(), *(x.grad for x in model.parameters())]
    for share, whole in zip(shares, [expected, *wanted], strict=True):
        dist.all_reduce(share)
        assert relative_error(share, whole) < 1e-3


def main() -> None:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        name = sys.argv[1] if len(sys.argv) > 1 else save_random_model(folder)
        device = example.start()  # after this, only rank 0 would save
        text = Path(folder, "text.md")
        repeats = (1, 7, 2) if len(sys.argv) > 1 and device.type == "cpu" else (1, 1, 20, 3)
        text.write_text("\n## ".join(WORDS * n for n in repeats))
        check_example(name, text, device)
        check_windows_and_padding(device)
        losses = example.train(
            [str(text), "--model", name, "--length", "96", "--steps", "2"], device
        )
        assert losses[1] < losses[0]
    flashjit.distributed.close()
    print(f"rank {dist.get_rank()} passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
