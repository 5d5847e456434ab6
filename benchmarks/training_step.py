"""Times a training step of a Llama-shaped model with flashjit and with PyTorch's back ends.

The model is transformers' Llama in bfloat16, by default four layers of Llama 3 8B. A step is the
forward and backward pass and AdamW. The contenders take turns on one model, so that a GPU that
warms up slows them alike, and each is first checked against flashjit's loss and gradient.
PyTorch's math back end is left out on a GPU: its scores alone take 34 GB a layer at length 16384.
"""

import argparse
import contextlib
import statistics
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.masking_utils import create_causal_mask

import flashjit

OURS = "flashjit"
BACK_ENDS = {
    "cuda": {
        "cudnn": SDPBackend.CUDNN_ATTENTION,
        "flash": SDPBackend.FLASH_ATTENTION,
        "efficient": SDPBackend.EFFICIENT_ATTENTION,
    },
    "cpu": {"flash": SDPBackend.FLASH_ATTENTION, "math": SDPBackend.MATH},
}
MAX_GRADIENT_DIFFERENCE = 0.1  # of its norm; a wrong mask or scale gives about 1


def pytorch_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **unused: Any
) -> tuple[Tensor, None]:
    if q.is_cuda and torch.backends.cuda.mem_efficient_sdp_enabled():  # it has no grouped heads
        k, v = (x.repeat_interleave(module.num_key_value_groups, dim=1) for x in (k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=scaling, enable_gqa=q.shape[1] != k.shape[1]
    )
    return out.transpose(1, 2).contiguous(), None


class Trainer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.device = options.device
        self.registered = flashjit.huggingface.register()
        transformers.AttentionInterface.register("pytorch", pytorch_attention)
        config = transformers.LlamaConfig(
            vocab_size=options.vocabulary,
            hidden_size=128 * options.heads,
            intermediate_size=448 * options.heads,
            num_hidden_layers=options.layers,
            num_attention_heads=options.heads,
            num_key_value_heads=options.kv_heads,
            max_position_embeddings=options.length,
        )
        torch.manual_seed(0)
        with torch.device(self.device):
            self.model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation=self.registered
            ).train()
            self.tokens = torch.randint(options.vocabulary, (1, options.length))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)
        # Without one, transformers would wait for the device at each step to look for packing.
        self.mask = create_causal_mask(self.model.config, self.tokens[..., None], None, None)

    def passes(self, name: str) -> Tensor:
        ours = name == OURS
        self.model.config._attn_implementation = self.registered if ours else "pytorch"
        self.optimizer.zero_grad()
        with contextlib.nullcontext() if ours else sdpa_kernel(BACK_ENDS[self.device][name]):
            mask = self.mask if ours else None
            loss: Tensor = self.model(self.tokens, mask, labels=self.tokens, use_cache=False).loss
            loss.backward()
        return loss.detach()

    def first_gradient(self) -> Tensor:
        """It has passed through every layer's attention."""
        gradient: Tensor = self.model.model.layers[0].self_attn.q_proj.weight.grad
        return gradient.float()

    def step_seconds(self, name: str) -> float:
        synchronise = torch.get_device_module(self.device).synchronize
        synchronise()
        start = time.perf_counter()
        self.passes(name)
        self.optimizer.step()
        synchronise()
        return time.perf_counter() - start

    def count_synchronisations(self) -> int:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            self.passes(OURS)
            torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(x.message) for x in caught)


def checked_contenders(trainer: Trainer) -> tuple[list[str], bool]:
    """Those that run, and whether all of them agree with flashjit."""
    print(f"{OURS:10} loss {float(trainer.passes(OURS)):.4f}", flush=True)
    ours, names, agree = trainer.first_gradient(), [OURS], True
    for name in BACK_ENDS[trainer.device]:
        try:
            loss = float(trainer.passes(name))
        except RuntimeError as error:
            print(f"{name:10} does not run: {str(error).splitlines()[0]}", flush=True)
            continue
        difference = float((trainer.first_gradient() - ours).norm() / ours.norm())
        print(f"{name:10} loss {loss:.4f}, gradient differs by {difference:.2%}", flush=True)
        names.append(name)
        agree &= difference <= MAX_GRADIENT_DIFFERENCE
    return names, agree


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(BACK_ENDS), default="cuda")
    sizes = {"length": 16384, "layers": 4, "heads": 32, "kv-heads": 8, "vocabulary": 32000}
    for name, default in {**sizes, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --device cpu runs small sizes")

    where = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{where}, torch {torch.__version__}, {vars(options)}", flush=True)
    trainer = Trainer(options)
    names, agree = checked_contenders(trainer)
    if options.device == "cuda":
        print(
            f"host synchronisations with flashjit: {trainer.count_synchronisations()}", flush=True
        )
    trainer.step_seconds(OURS)  # allocates the optimiser's state

    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(options.rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(1000 * trainer.step_seconds(name))
        print(f"round {number}:", *(f"{x} {times[x][-1]:.1f}" for x in names), flush=True)
    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"\n{'attention':10} {'median ms':>10} {'least':>8} {'most':>8} {'over flashjit':>14}")
    for name, values in times.items():
        spread = f"{medians[name]:10.1f} {min(values):8.1f} {max(values):8.1f}"
        print(f"{name:10} {spread} {medians[name] / medians[OURS]:14.3f}")
    if not agree:
        print("error: the gradients disagree, so these times mean nothing", file=sys.stderr)
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
