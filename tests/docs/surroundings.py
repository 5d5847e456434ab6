"""For each Python block of the manual: the names that it uses, and what it must give."""

import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing import assert_close

import flashjit
import flashjit.distributed
import recipes

# Runs the block with these names, beside `torch` and `flashjit`, and gives all that it then has.
Run = Callable[..., dict[str, Any]]


def random_qkv() -> list[Tensor]:
    return [torch.randn(2, 48, 2, 16, requires_grad=True) for _ in "qkv"]


def plain(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None = None, cap: float = 0) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.size(-1) ** 0.5
    if cap:
        scores = cap * torch.tanh(scores / cap)
    if seen is not None:
        scores = scores.masked_fill(~seen, -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def readme(run: Run) -> None:
    names = run()
    q, k, v, out, document = (names[x].cpu().float() for x in ("q", "k", "v", "out", "document"))
    seen = (document[:, None] == document).tril()
    assert_close(out, plain(q, k, v, seen, cap=30), atol=0.02, rtol=0.02)


def first_call(run: Run) -> None:
    names = run()
    start = int(names["document"].bincount()[0])  # a document's first token sees only itself
    assert_close(names["out"][:, start], names["v"][:, start])
    assert all(names[name].grad.isfinite().all() for name in "qkv")


def decode(run: Run) -> None:
    names = run(device="cpu")
    assert_close(names["out"][2, :, ::4], names["v"][2])  # this request's cache was empty
    assert_close(names["k_cache"][0, 5], names["k"][0, 0])


def append(run: Run) -> None:
    names = run(device="cpu")
    assert_close(names["v_cache"][1, 2:4], names["v"][:2])


def mla(run: Run) -> None:
    q, cache = torch.randn(2, 1, 4, 576).bfloat16(), torch.randn(2, 8, 1, 576).bfloat16()
    out = run(q=q, cache=cache, lengths=torch.tensor([1, 8]))["out"]
    assert_close(out[0, 0, 0], cache[0, 0, 0, :512])


def tree(run: Run) -> None:
    q, k, v = (x.detach() for x in random_qkv())
    ancestors = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()
    out = run(
        q=q[:, 45:],
        k=k[:, 45:].clone(),
        v=v[:, 45:].clone(),
        k_cache=k,
        v_cache=v,
        lengths=torch.tensor([45, 45]),
        ancestors=ancestors.expand(2, 3, 3),
    )["out"]
    assert_close(out, plain(q[:, 45:], k, v, torch.cat([torch.ones(3, 45).bool(), ancestors], 1)))


def lists(run: Run) -> None:
    q, k, v = torch.randn(3, 1, 13 * 128, 1, 16)
    block = torch.arange(13 * 128) // 128
    block_scores = (torch.arange(13) != 5).float().expand(1, 1, 13, 13)
    out = run(q=q, k=k, v=v, block_scores=block_scores)["out"]
    assert_close(out, plain(q, k, v, (block != 5).expand(len(block), -1).tril()))


def lists_for_each_query(run: Run) -> None:
    q, k, v = torch.randn(3, 1, 80, 2, 16)
    is_chosen = torch.arange(80) % 5 != 4
    out = run(q=q, k=k, v=v, token_scores=is_chosen.float().expand(1, 2, 80, 80))["out"]
    assert_close(out, plain(q, k, v, is_chosen.expand(80, -1).tril()))


def values_in_keys(run: Run) -> None:
    names = run(device="cpu")
    q, k = names["queries"].float(), names["latent"].float().expand(-1, -1, 16, -1)
    seen = torch.zeros(1, 1, 8, 300).scatter_(-1, names["tokens"], 1).bool()
    assert_close(names["out"].float(), plain(q, k, k[..., :512], seen), atol=0.02, rtol=0.02)


def prepared_mask(run: Run) -> None:
    q, k, v = random_qkv()
    document = torch.arange(48) // 20
    out = run(q=q, k=k, v=v, same_document=lambda b, h, q, kv: document[q] == document[kv])["out"]
    assert_close(out, plain(q, k, v, (document[:, None] == document).tril()))


def explain(run: Run) -> None:
    q = torch.empty(1, 1024, 2, 128, dtype=torch.bfloat16)
    names = run(q=q, k=q, v=q)
    assert names["report"].tiles.visible_pairs == 512 * 513
    assert names["wasted"] >= 0


def checkpointing(run: Run) -> None:
    def block(x: Tensor) -> Any:
        return flashjit.attention(x.sin(), x, x)

    x = random_qkv()[0]
    y = run(block=block, x=x)["y"]
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, block(x))))


def merge(run: Run) -> None:
    q, k, v = random_qkv()
    assert_close(run(q=q, k=k, v=v, first=slice(20), second=slice(20, 48))["out"], plain(q, k, v))


def one_rank(run: Run) -> None:
    q, k, v = random_qkv()
    packed = {f"whole_{name}": x.flatten(0, 1) for name, x in zip("qkv", (q, k, v), strict=True)}
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        out = run(**packed, cu_seqlens=torch.tensor([0, 48, 96]))["out"].view_as(q)
    finally:
        flashjit.distributed.close()
        dist.destroy_process_group()
    assert_close(out, plain(q, k, v, torch.ones(48, 48).bool().tril(), cap=30))


def saved_model(run: Run) -> None:
    import transformers  # slow, and needed only here

    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=32, vocab_size=50)
    original = transformers.GPT2LMHeadModel(config).eval()
    original.save_pretrained("model")
    names, tokens = run(path="model"), torch.arange(12)[None]
    assert names["model"].config._attn_implementation == names["name"]
    assert_close(names["model"](tokens).logits, original(tokens).logits)


def replacements(run: Run) -> None:
    q, k, v = random_qkv()
    names = run(q=q, k=k, v=v)
    for replacement in names["replacements"]:
        replacement.remove()
    assert_close(names["first"], plain(q, k, v, torch.ones(48, 48).bool().tril()))
    assert torch.equal(names["second"], flashjit.scaled_dot_product_attention(q, k, v))


BY_NAME: dict[str, Callable[[Run], None]] = {
    "README": readme,
    **recipes.BY_NAME,
    "python": first_call,
    "python/mla": values_in_keys,
    "python/prepare_mask": prepared_mask,
    "python/explain": explain,
    "python/keep_attention": checkpointing,
    "serving": decode,
    "serving/masks-in-decoding": tree,
    "serving/appending-by-slot-mapping": append,
    "serving/merging": merge,
    "serving/mla": mla,
    "sparse": lists_for_each_query,
    "sparse/block-sizes": lists,
    "distributed/from-python": one_rank,
    "drop-ins/no-import-to-change": replacements,
    "drop-ins/hugging-face-transformers": saved_model,
}
