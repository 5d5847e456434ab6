"""Fine-tunes a language model on packed text, with each sequence spread over all ranks:

    torchrun --nproc-per-node 4 examples/08_train_packed.py --length 32768 book.txt

FSDP2 shards the weights, flashjit balances each batch's documents over the ranks, and checkpointing
recomputes all of a layer but its attention. Without GPUs it runs on the CPU, over gloo.
"""

import argparse
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import flashjit
import flashjit.distributed  # before the first collective, since it sets a variable of NCCL's


def start() -> torch.device:
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def load_model(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    """The weights stay in float32, and the layers compute in `dtype`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation=flashjit.huggingface.register()
    )
    model.train()
    model.gradient_checkpointing_enable(
        {"use_reentrant": False, "context_fn": flashjit.keep_attention}
    )
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    return model


def packed_batches(name: str, files: list[Path], length: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Tokens and positions of [1, length]. Each '## ' section of a file is a document."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    documents = [text for file in files for text in file.read_text().split("\n## ") if text.strip()]
    if not documents:
        raise SystemExit("the files hold no text")
    tokens: list[tuple[int, int]] = []
    for text in itertools.cycle(documents):
        tokens += enumerate(tokenizer(text)["input_ids"][:length])
        if len(tokens) >= length:
            positions, ids = torch.tensor(tokens[:length]).T
            yield ids[None], positions[None]
            tokens = []


def backward(model: Any, ids: Tensor, positions: Tensor) -> Tensor:
    """Every rank passes the same batch. Gives its loss, and leaves its gradients in the model."""
    batch = flashjit.huggingface.shard_batch(model, ids, position_ids=positions, labels=ids)
    loss = model(**batch).loss
    loss.backward()
    total: Tensor = loss.detach() / dist.get_world_size()
    dist.all_reduce(total)
    return total


def train(arguments: list[str] | None, device: torch.device) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    manual = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    parser.add_argument("files", nargs="*", type=Path, default=manual, help="default: the manual")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a batch")
    parser.add_argument("--steps", type=int, default=10)
    settings = parser.parse_args(arguments)

    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = load_model(settings.model, device, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batches = packed_batches(settings.model, settings.files, settings.length)
    losses = []
    for step, (ids, positions) in enumerate(itertools.islice(batches, settings.steps)):
        losses.append(backward(model, ids, positions).item())
        flashjit.check_faults()  # so that a step that has failed changes no weight
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {losses[-1]:.4f}", flush=True)
    return losses


if __name__ == "__main__":
    train(None, start())
    flashjit.distributed.close()
    dist.destroy_process_group()
