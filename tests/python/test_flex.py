"""flashjit.flex_attention against PyTorch's, which has no backward pass on the CPU."""

import inspect
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as original

import flashjit
from drop_ins import check_call
from reference import Problem, random_qkv

SHAPE = (2, 4, 2, 200, 300)


def qkv(device: str, dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (x.transpose(1, 2) for x in random_qkv(SHAPE, 64, device, dtype))
    return q, k, v


def causal_documents(device: str) -> Any:
    document = torch.arange(300, device=device) // 70
    return original.and_masks(
        lambda b, h, q, kv: q >= kv, lambda b, h, q, kv: document[q] == document[kv]
    )


def relative(table: Tensor) -> Any:
    return lambda score, b, h, q, kv: score + table[h, (q - kv).abs() // 16]


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_signature(name: str) -> None:
    def parameters(module: Any) -> list[Any]:
        listed = inspect.signature(getattr(module, name)).parameters.values()
        return [(x.name, x.kind, x.default) for x in listed]

    # Ours have the keywords of later versions too.
    assert parameters(flashjit)[: len(parameters(original))] == parameters(original)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("maker", [original, flashjit], ids=["torch's mask", "our mask"])
def test_same_as_pytorch(device: str, maker: Any) -> None:
    mask_mod, table = causal_documents(device), torch.randn(4, 19, device=device)
    problem = Problem(
        *qkv(device),
        {"layout": "bhsd", "mask_mod": mask_mod, "scale": 0.2},
        trained={"table": table},
        capture=lambda table: {"score_mod": relative(table)},
        lse_gradient=True,
    )

    def run(module: Any, maker: Any, q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Any:
        mask = maker.create_block_mask(mask_mod, None, None, 200, 300, device)
        request = original.AuxRequest(lse=True)
        out, aux = module.flex_attention(
            q, k, v, relative(table), mask, 0.2, True, return_aux=request
        )
        return out, aux.lse

    check_call(problem, lambda **tensors: run(flashjit, maker, **tensors))
    # So the reference means what PyTorch does.
    q, k, v = (x.float() for x in (problem.q, problem.k, problem.v))
    out, lse = run(original, original, q, k, v, table)
    problem.check({"out": out, "lse": lse})


@pytest.mark.parametrize("size", [64, (96, 48)], ids=str)
def test_lists_of_blocks_hide_keys_and_may_change(device: str, size: Any) -> None:
    rows, columns = (size, size) if isinstance(size, int) else size
    shape = (1, 4, -(-200 // rows), -(-300 // columns))
    indices = torch.rand(shape, device=device).argsort().int()
    counts = torch.randint(0, 4, shape[:3], dtype=torch.int32, device=device)
    mask = original.BlockMask.from_kv_blocks(
        counts, indices, BLOCK_SIZE=size, seq_lengths=(200, 300)
    )
    for _ in range(2):
        listed = mask.to_dense().bool()
        options = {
            "layout": "bhsd",
            "mask_mod": lambda b, h, q, kv, listed=listed: listed[0, h, q // rows, kv // columns],
        }
        check_call(
            Problem(*qkv(device), options, backward=False),
            lambda q, k, v: flashjit.flex_attention(q, k, v, None, mask, None, True, True),
        )
        counts += 1


@pytest.mark.parametrize("size", [48, 64], ids=["table", "lists"])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_function_does_not_cut_full_blocks(device: str, compiled: bool, size: int) -> None:
    # Head 0 has its full blocks below the diagonal, as create_block_mask lists them; 1 has none.
    states = torch.randint(0, 3, (1, 4, 4, 7), device=device)
    states[:, 0], states[:, 1] = 2 * torch.ones(4, 7).tril(-1) + torch.eye(4, 7), 1
    states = states[..., : -(-300 // size)]
    states[:, 2, 0, -1] = 2
    lists = [
        x.int()
        for listed in (states == 1, states == 2)
        for x in (listed.sum(-1), listed.int().argsort(descending=True))
    ]
    mask = original.BlockMask.from_kv_blocks(
        *lists, BLOCK_SIZE=(64, size), mask_mod=lambda b, h, q, kv: q >= kv, seq_lengths=(200, 300)
    )

    def visible(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        state = states[0, h, q // 64, kv // size]
        return (state == 2) | ((state == 1) & (q >= kv))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return flashjit.flex_attention(q, k, v, None, mask, None, True, True)

    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    check_call(Problem(*qkv(device), {"layout": "bhsd", "mask_mod": visible}), function)


def test_mask_first_used_in_inference_mode_can_train() -> None:
    q, k, v = qkv("cpu")
    mask = original.create_block_mask(lambda b, h, q, kv: q >= kv, 2, 4, 200, 300, "cpu")
    with torch.inference_mode():
        expected = flashjit.flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
    out = flashjit.flex_attention(q.requires_grad_(), k, v, block_mask=mask, enable_gqa=True)
    out.sum().backward()
    assert torch.equal(out, expected)


def test_keys_shared_by_the_batch(device: str) -> None:
    q, k, v = qkv(device)
    shared = flashjit.flex_attention(q, k[:1], v[:1], enable_gqa=True)
    assert torch.equal(shared, flashjit.flex_attention(q, k[[0, 0]], v[[0, 0]], enable_gqa=True))
    assert shared.transpose(1, 2).is_contiguous()


def test_hints_are_not_passed_over_in_silence() -> None:
    with pytest.warns(UserWarning, match="kernel_options"):
        flashjit.flex_attention(*qkv("cpu"), enable_gqa=True, kernel_options={"BLOCK_M": 64})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_gqa": False}, "enable_gqa=True"),
        ({"return_aux": original.AuxRequest(), "return_lse": True}, "not both"),
        ({"block_mask": original.noop_mask}, "create_block_mask"),
        (
            {"block_mask": flashjit.create_block_mask(original.noop_mask, 2, 4, 200, 200)},
            "made for",
        ),
    ],
)
def test_refusals(options: dict[str, Any], message: str) -> None:
    with pytest.raises(flashjit.InvalidArgument, match=message):
        flashjit.flex_attention(*qkv("cpu"), **{"enable_gqa": True, **options})
