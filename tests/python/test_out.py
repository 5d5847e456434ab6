"""`out=` on `attention` and `decode`."""

import pytest
import torch

import flashjit
from flashjit._native import memory

SHAPE = (2, 5, 4, 64)
each_function = pytest.mark.parametrize("function", [flashjit.attention, flashjit.decode])


def operands(device="cpu", shape=SHAPE):
    return [torch.randn(shape, device=device).bfloat16() for _ in "qkv"]


def blank(*shape, device="cpu"):
    return torch.full(shape, torch.nan, dtype=torch.bfloat16, device=device)


@each_function
def test_the_result_goes_into_any_view(device, function, monkeypatch):
    def allocate(geometry, gpu):
        shapes.append(geometry.shape)
        return usual(geometry, gpu)

    qkv, shapes, usual = operands(device), [], memory.allocate
    expected, expected_lse = function(*qkv, return_lse=True)
    monkeypatch.setattr(memory, "allocate", allocate)
    wide = blank(2, 5, 4, 200, device=device)
    for out, in_place in [
        (blank(*SHAPE, device=device), True),
        (blank(2, 4, 5, 64, device=device).transpose(1, 2), True),
        (wide[..., 8:72], True),
        (wide[..., 73:137], False),
        (blank(2, 5, 64, 4, device=device).mT, False),
    ]:
        shapes.clear()
        version = out._version
        result, lse = function(*qkv, out=out, return_lse=True)
        assert result is out
        assert torch.equal(out, expected)
        assert torch.equal(lse, expected_lse)
        assert out._version > version
        assert (SHAPE not in shapes) == in_place
    assert wide.isnan().sum() == 2 * 5 * 4 * (200 - 128)


def test_a_padded_head_size():
    qkv, out = operands(shape=(2, 5, 4, 60)), blank(2, 5, 4, 60)
    assert flashjit.attention(*qkv, out=out) is out
    assert torch.equal(out, flashjit.attention(*qkv))
    with pytest.raises(flashjit.InvalidArgument, match=r"expected .* \[2, 5, 4, 60\]"):
        flashjit.attention(*qkv, out=blank(*SHAPE))


def test_heads_in_groups():
    q, k, v = (x.unflatten(2, (2, 2)) for x in operands())
    arguments = q, k[:, :, :, :1], v[:, :, :, :1]
    for out in (blank(*q.shape), blank(*q.shape).transpose(2, 3)):
        flashjit.decode(*arguments, layout="bsghd", out=out)
        assert torch.equal(out, flashjit.decode(*arguments, layout="bsghd"))


@each_function
def test_overlaps(function):
    q, k, v = operands()
    buffer = torch.cat([v, v])
    with pytest.raises(flashjit.InvalidArgument, match="out overlaps q"):
        function(q, k, v, out=q)
    with pytest.raises(flashjit.InvalidArgument, match="out overlaps v"):
        function(q, k, buffer[:2], out=buffer[1:3])
    with pytest.raises(flashjit.InvalidArgument, match="out overlaps a captured tensor"):
        function(q, k, v, out=buffer[:2], score_mod=lambda s, b, h, i, j: s + buffer[0, 0, 0, j])
    expected, fused = function(q, k, v), torch.cat([q, q], dim=-1)
    assert torch.equal(function(q, k, buffer[:2], out=buffer[2:]), expected)
    assert torch.equal(function(fused[..., :64], k, v, out=fused[..., 64:]), expected)


@each_function
@pytest.mark.parametrize(
    ("out", "message"),
    [
        ([], "out is a list; expected a tensor"),
        (blank(2, 5, 4, 32), r"out is .* \[2, 5, 4, 32\] on cpu; expected .* \[2, 5, 4, 64\]"),
        (blank(0), r"out is .* \[0\]"),
        (blank(*SHAPE).float(), "out is torch.float32 .*; expected torch.bfloat16"),
        (blank(*SHAPE).to("meta"), "on meta; expected .* on cpu"),
        (blank(64).expand(SHAPE), "its elements overlap"),
        (blank(*SHAPE).requires_grad_(), "out= has no gradients, but out requires one"),
    ],
)
def test_a_wrong_out_is_refused(function, out, message):
    with pytest.raises(flashjit.InvalidArgument, match=message):
        function(*operands(), out=out)


def test_a_refused_call_appends_nothing():
    q, k, v = operands()
    cache = torch.zeros(2, *SHAPE, dtype=torch.bfloat16)
    with pytest.raises(flashjit.InvalidArgument, match="out is"):
        flashjit.decode(q, *cache, lengths=0, k_new=k, v_new=v, out=blank(3))
    assert not cache.any()


def test_gradients_are_refused():
    (q, k, v), out = operands(), blank(*SHAPE)
    with pytest.raises(flashjit.InvalidArgument, match="out= has no gradients, but an argument"):
        flashjit.attention(q, k.requires_grad_(), v, out=out)
    assert out.isnan().all()
    with torch.no_grad():
        flashjit.precompile(q, k, v, out=out)
        assert torch.equal(flashjit.attention(q, k, v, out=out), flashjit.attention(q, k, v))


@each_function
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_under_torch_compile(device, function):
    def step(q, k, v, out):
        return function(q, k, v, out=out)

    qkv, out = operands(device), blank(*SHAPE, device=device)
    assert torch.compile(step, backend="aot_eager", fullgraph=True)(*qkv, out) is out
    assert torch.equal(out, function(*qkv))


@each_function
@pytest.mark.gpu
def test_in_a_cuda_graph(function):
    qkv, out = operands("cuda"), blank(*SHAPE, device="cuda")
    function(*qkv, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function(*qkv, out=out)
    qkv[0].normal_()
    graph.replay()
    assert torch.equal(out, function(*qkv))
