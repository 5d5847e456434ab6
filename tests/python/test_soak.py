"""Many calls with changing shapes leak nothing."""

import ctypes
import gc
import os
import random
import sys

import pytest
import torch

import flashjit
from flashjit._calls import prepared

# Taken before the tests' fixture makes them poison what they return, which costs a launch each.
ALLOCATORS = {"empty": torch.empty, "empty_like": torch.empty_like}


class HeapStatistics(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("fields", ctypes.c_size_t * 10),)


def heap_bytes() -> int:
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = HeapStatistics
    fields = mallinfo2().fields
    return int(fields[4] + fields[7])  # mapped, and in use


def holdings(device: str) -> dict[str, int]:
    gc.collect()
    held = {}
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        held["tensors"] = torch.cuda.memory_allocated()
    if device == "cuda" and os.environ.get("FLASHJIT_TEST_ALONE") == "1":
        unused, total = torch.cuda.mem_get_info()
        held["gpu"] = total - unused
    # The recent calls are remembered, and how many there are just now is a matter of chance.
    assert len(prepared._calls) <= prepared._MOST_CALLS
    prepared._calls.clear()
    gc.collect()
    return held | {"objects": sys.getallocatedblocks(), "heap": heap_bytes()}


class Traffic:
    def __init__(self, device: str) -> None:
        self.random = random.Random(0)
        self.longest = 500 if device == "cuda" else 32
        self.q, self.k, self.v = torch.randn(3, 4, self.longest, 2, 64, device=device).bfloat16()
        self.ids = torch.arange(self.longest, device=device) // 100
        self.lengths = torch.tensor([17, 1, 9, 0], dtype=torch.int32, device=device)

    def call(self, kind: int, batch: int, queries: int, keys: int) -> None:
        q, k, v = self.q[:batch, :queries], self.k[:batch, :keys], self.v[:batch, :keys]
        if kind == 0:
            out = flashjit.attention(q.requires_grad_(), k, v, causal=True)
            out.backward(q.detach())
        elif kind == 1:
            ids = self.ids[: max(queries, keys)]  # a new function and a new tensor each time
            flashjit.attention(q, k, v, mask_mod=lambda b, h, i, j: ids[i] == ids[j])
        elif kind == 2:
            with pytest.raises(flashjit.InvalidArgument):
                flashjit.attention(q, k[..., :8], v)
        elif kind == 3:
            flashjit.attention(q, k, v, window=(keys, 0), softcap=1 + self.random.random())
        elif kind % 2:
            flashjit.decode(q[:, :3], k, v, lengths=self.lengths[:batch])
        else:
            flashjit.attention(q, k, v, causal=True)

    def run(self, calls: int) -> None:
        """Like a model's layers, twenty calls share each shape."""
        for _ in range(calls // 20):
            # A plan is kept for each power of two, and the first half must meet them all.
            queries, keys = (self.random.randint(self.longest // 2 + 1, self.longest) for _ in "qk")
            batch = self.random.randint(1, 4)
            for kind in range(20):
                self.call(kind, batch, queries, keys)


def test_calls_with_changing_shapes_leak_nothing(
    device: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    for name, allocate in ALLOCATORS.items():
        monkeypatch.setattr(torch, name, allocate)
    monkeypatch.setattr(prepared, "_MOST_CALLS", 256)
    calls = int(os.environ.get("FLASHJIT_TEST_CALLS", 100_000 if device == "cuda" else 8000))
    traffic = Traffic(device)
    traffic.run(calls // 2)
    before = holdings(device)
    traffic.run(calls // 2)
    growth = {name: held - before[name] for name, held in holdings(device).items()}
    print(f"growth in the second half of {calls} calls: {growth}")
    assert growth.pop("objects") < 500
    assert growth.pop("heap") < (64 << 10) + 4 * calls
    assert all(change <= 0 for change in growth.values())


@pytest.mark.parametrize("changing", ["dropout", "heads", "strides of dout"])
def test_a_value_that_never_comes_back_leaks_nothing(device, changing, monkeypatch):
    if changing == "heads":
        monkeypatch.setattr(prepared, "_MOST_PLANS", 16)
    x = torch.randn(1, 2, 1100, 64, device=device).bfloat16()
    q = x[:, :, :1].clone().requires_grad_()

    def call(step):
        if changing == "dropout":
            flashjit.attention(q, q, q, dropout=step / 2000)
        elif changing == "heads":
            flashjit.attention(x[:, :1, :step], q.detach(), q.detach())
        else:
            dout = x.as_strided(q.shape, (64, 64 * step, 64, 1))
            torch.autograd.grad(flashjit.attention(q, q, q), q, dout)

    def peak(steps):
        most = 0
        for step in steps:
            call(step)
            most = max(most, heap_bytes())
        return most

    before = peak(range(1, 400))
    assert peak(range(400, 1000)) - before < 256 << 10
