"""The custom operators: under torch.compile, autocast and checkpointing, and by opcheck."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import and_masks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import flashjit
from flashjit._native.launch import Launcher
from reference import Problem, boundaries, random_qkv, random_tensor
from serving import Requests
from test_tracing import OPERATIONS

SMALL = (3, 4, 2, 70, 90)  # sizes that happen to be equal would be compiled as always equal
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")


@pytest.fixture(autouse=True)
def _fresh_dynamo() -> Iterator[None]:
    # A cached graph would hide a change in an operator's fake results or its backward formula.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield
    torch.compiler.reset()


def compiled(function: Callable[..., Any], backend: Any = "aot_eager", **options: Any) -> Any:
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def leaves(*tensors: Tensor) -> list[Tensor]:
    return [x.detach().requires_grad_() for x in tensors]


def with_gradients(function: Callable[..., Any], *tensors: Tensor) -> list[Tensor]:
    trained = leaves(*tensors)
    results = function(*trained)
    results = [results] if isinstance(results, Tensor) else list(results)
    loss = torch.stack([x.float().sin().sum() for x in results]).sum()
    return [x.detach().clone() for x in (*results, *torch.autograd.grad(loss, trained))]


def assert_as_eager(function: Callable[..., Any], other: Any, *tensors: Tensor) -> None:
    torch.testing.assert_close(with_gradients(other, *tensors), with_gradients(function, *tensors))


def documents(q: Tensor, k: Tensor, v: Tensor, table: Tensor, sinks: Tensor) -> Any:
    """Its functions capture an argument, values of the graph, and sizes."""
    document = torch.arange(k.shape[1], device=q.device).expand(len(k), -1) // 32
    shift, gain = k.shape[1] - q.shape[1], table.sigmoid()

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score * gain[h][0] + table[h, (q + shift - kv).clamp(0, 7)]

    mask_mod = and_masks(
        lambda b, h, q, kv: q + shift >= kv,
        lambda b, h, q, kv: document[b, q + shift] == document[b][kv],
    )
    options: dict[str, Any] = {"softcap": 9.0, "deterministic": True, "return_lse": True}
    return flashjit.attention(
        q, k, v, score_mod=score_mod, mask_mod=mask_mod, sinks=sinks, **options
    )


def documents_arguments(shape: tuple[int, ...], device: str) -> tuple[Tensor, ...]:
    table, sinks = torch.randn(4, 8, device=device), torch.randn(4, device=device)
    return *random_qkv(shape, 64, device), table, sinks


def test_functions_and_their_captured_tensors_with_dynamic_shapes(device: str) -> None:
    function = compiled(documents, dynamic=True)
    assert_as_eager(documents, function, *documents_arguments(SMALL, device))
    kernels = flashjit.cache_statistics(device)[:2]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_eager(documents, function, *documents_arguments((3, 4, 2, 77, 125), device))
    assert flashjit.cache_statistics(device)[:2] == kernels


def test_inductor_meets_the_accuracy_rule(device: str, monkeypatch: pytest.MonkeyPatch) -> None:
    def capture(bias: Tensor, gain: Tensor) -> dict[str, Any]:
        return {"bias": bias, "score_mod": lambda score, b, h, q, kv: score * gain[h]}

    # Transposed views, as a model makes them. Inductor checks the strides of every result.
    q, k, v = (x.transpose(1, 2) for x in random_qkv(SMALL, 64, device))
    trained = {"bias": torch.randn(70, 90, device=device), "gain": torch.rand(4, device=device)}
    options = {"layout": "bhsd", "causal": True, "window": (40, 0)}
    problem = Problem(q, k, v, options, trained, capture, lse_gradient=True)
    monkeypatch.setattr(
        flashjit, "attention", compiled(flashjit.attention, "inductor", dynamic=True)
    )
    problem.check()


def test_plain_options_may_be_symbolic() -> None:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        options: dict[str, Any] = {"scale": q.shape[-1] ** -0.4, "window": (k.shape[1] // 2, None)}
        k = k[:1].expand_as(k)
        return flashjit.attention(q, k, v, causal=q.shape[1] > 1, **options)

    function = compiled(attend, dynamic=True)
    assert_as_eager(attend, function, *random_qkv(SMALL, 20, "cpu", v_dim=12))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_eager(attend, function, *random_qkv((5, 4, 2, 33, 50), 20, "cpu", v_dim=12))


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_numbers_are_never_stale(dynamic: bool | None) -> None:
    def attend(q: Tensor, scale: float, gain: float, shift: int) -> Any:
        return flashjit.attention(
            *(q, q, q),
            scale=scale,
            score_mod=lambda score, b, h, q, kv: score + gain * (q - kv),
            mask_mod=lambda b, h, q, kv: q + shift >= kv,
        )

    q, function = torch.randn(1, 20, 2, 8), compiled(attend, dynamic=dynamic)
    for numbers in [(0.5, 0.25, 3), (0.5, 0.5, 4), (0.75, 0.125, 5), (0.75, 2.0, 6)]:
        torch.testing.assert_close(function(q, *numbers), attend(q, *numbers))


def test_only_a_modules_parameters_are_trained() -> None:
    class Bias(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.table = torch.nn.Embedding(8, 4)
            self.gains = torch.nn.Parameter(torch.rand(3, 4))
            self.layer = torch.tensor(2)

        def forward(self, score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            score *= self.gains[self.layer][h]
            score += self.table((q - kv) % 8)[h]
            return score

    def attend() -> Any:
        return flashjit.attention(*qkv, score_mod=bias, mask_mod=lambda b, h, q, kv: True)

    qkv, bias = random_qkv(SMALL, 64, "cpu", torch.float32), Bias()
    losses = [function().square().sum() for function in (attend, compiled(attend))]
    torch.testing.assert_close(*[torch.autograd.grad(x, list(bias.parameters())) for x in losses])


def test_packed_and_misaligned_tensors_with_dropout_then_merged() -> None:
    cu_seqlens = boundaries([30, 0, 45], "cpu").long()

    def attend(fused: Tensor) -> Any:
        q, k, v = fused[..., 1:].chunk(3, dim=1)
        options: dict[str, Any] = {"cu_seqlens_q": cu_seqlens, "return_lse": True, "dropout": 0.2}
        parts = [flashjit.attention(q, *pair, **options) for pair in ((k, v), (v, k))]
        return flashjit.merge(*zip(*parts, strict=True))

    fused, results = torch.randn(75, 6, 65), []
    for function in (attend, compiled(attend)):
        torch.manual_seed(1)
        results.append(with_gradients(function, fused))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_decoding_appends_to_the_callers_cache(
    device: str, backend: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(flashjit, "decode", compiled(flashjit.decode, backend, dynamic=True))
    first = torch.tensor([0, 3, 50], device=device)
    for lengths in ([9, 200, 77], [300, 4, 51]):
        requests = Requests(device, (6, 2), lengths, page_size=16, append=True)
        requests.check(mask_mod=lambda b, h, q, kv: kv >= first[b])


def test_decoding_with_a_length_that_is_a_number() -> None:
    def step(q: Tensor, cache: Tensor, length: int) -> Any:
        return flashjit.decode(q, cache, cache[..., :32], lengths=length)

    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(step, counter)
    q, cache = (random_tensor(2, rows, 1, 64, device="cpu") for rows in (1, 40))
    for length in range(5, 10):
        assert torch.equal(function(q, cache, length), step(q, cache, length))
    assert counter.frame_count == 2


def test_every_operation_comes_through_a_graph_as_it_is_traced_eagerly() -> None:
    def attend(q: Tensor) -> Any:
        def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            x, i, j = score + (q - 20) / 4, q - 17, torch.where(b < 3, b - 3, b - 2)
            for head, operation in enumerate(operations):
                score = torch.where(h == head, operation(x, i, j), score)
            return score

        return flashjit.attention(q, q[:, :1], q[:, :1], score_mod=score_mod, return_lse=True)[1]

    # Dynamo makes arrays of NumPy's numbers.
    operations = [operation for name, operation in OPERATIONS.items() if name != "numpy"]
    q = torch.zeros(7, 41, len(operations), 8)
    torch.testing.assert_close(compiled(attend)(q), attend(q))


def test_what_cannot_be_traced_is_refused_when_compiled_too() -> None:
    def attend(score_mod: Any) -> Any:
        return flashjit.attention(*qkv, score_mod=score_mod)

    qkv = random_qkv(SMALL, 64, "cpu")
    with pytest.raises(Exception, match="`lgamma` cannot be traced"):
        compiled(attend)(lambda s, b, h, q, kv: torch.lgamma(s))
    with pytest.raises(flashjit.InvalidArgument, match=r"Python `if`.*torch\.where"):
        torch.compile(attend, backend="aot_eager")(lambda s, b, h, q, kv: s if q > kv else -s)


def test_a_graph_break_inside_a_function_leaves_the_result_right() -> None:
    def attend(q: Tensor, k: Tensor, v: Tensor, gain: Tensor) -> Any:
        def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            scaled = score * gain[h]
            torch._dynamo.graph_break()
            return scaled

        return flashjit.attention(q, k, v, score_mod=score_mod)

    arguments = (*random_qkv(SMALL, 64, "cpu"), torch.rand(4))
    assert_as_eager(attend, torch.compile(attend, backend="aot_eager"), *arguments)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_the_operator(strict: bool) -> None:
    class Model(torch.nn.Module):
        def forward(self, *arguments: Tensor) -> Any:
            return documents(*arguments)

    program = torch.export.export(Model(), documents_arguments(SMALL, "cpu"), strict=strict)
    assert torch.ops.flashjit.attention.default in [node.target for node in program.graph.nodes]
    assert_as_eager(documents, program.module(), *documents_arguments(SMALL, "cpu"))


@pytest.mark.parametrize("wrapper", [lambda x: x, compiled], ids=["eager", "compiled"])
def test_autocast_rounds_q_k_and_v_but_no_cache(device: str, wrapper: Any) -> None:
    def by_autocast(q: Tensor, k: Tensor, v: Tensor) -> Any:
        with torch.autocast(device, torch.bfloat16):
            return flashjit.attention(q, k.half(), v, deterministic=True)

    def by_hand(q: Tensor, k: Tensor, v: Tensor) -> Any:
        rounded = (x.bfloat16() for x in (q, k.half(), v))
        return flashjit.attention(*rounded, deterministic=True)

    q, k, v = random_qkv(SMALL, 64, device, torch.float32)
    assert_as_eager(by_hand, wrapper(by_autocast), q, k, v)
    expected = flashjit.decode(q[:, :1].half(), k.half(), v.half())
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(wrapper(flashjit.decode)(q[:, :1], k.half(), v.half()), expected)


@pytest.mark.parametrize("wrapper", [lambda x: x, compiled], ids=["eager", "compiled"])
def test_checkpointing_can_keep_attention(
    device: str, wrapper: Any, monkeypatch: pytest.MonkeyPatch
) -> None:
    def block(q: Tensor, *rest: Tensor) -> Any:
        return documents(q * 2, *rest)[0].square()

    def counted(self: Launcher, *arguments: Any) -> None:
        launches.append(self)
        run(self, *arguments)

    launches: list[Launcher] = []
    run, arguments = Launcher.run, documents_arguments(SMALL, device)
    expected = with_gradients(block, *arguments)
    monkeypatch.setattr(Launcher, "run", counted)
    keeping: dict[str, Any] = {"context_fn": flashjit.keep_attention}
    for options, count in (({}, 3), (keeping, 2)):
        launches.clear()
        function = functools.partial(checkpoint, block, use_reentrant=False, **options)
        torch.testing.assert_close(with_gradients(wrapper(function), *arguments), expected)
        assert len(launches) == count


def test_a_compiled_checkpoint_drops_the_same_weights_in_both_passes(device: str) -> None:
    def block(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return flashjit.attention(q, k, v, dropout=0.5)

    def kept(*qkv: Tensor) -> Any:
        return checkpoint(block, *qkv, use_reentrant=False, context_fn=flashjit.keep_attention)

    # With one-hot values, out is the matrix of weights; with one-hot dout, dv is its transpose.
    q, k, _ = random_qkv((2, 3, 3, 64, 64), 64, device)
    identity = torch.eye(64, dtype=q.dtype, device=device)[:, None].expand_as(q).contiguous()
    (v,) = leaves(identity)
    # For the CPU, Inductor would spend longer in the C++ compiler than all these tests take.
    function, masks = compiled(kept, "inductor" if device == "cuda" else "aot_eager"), []
    for _ in range(2):
        out = function(q, k, v)
        (dv,) = torch.autograd.grad(out, v, identity)
        masks.append(out > 0)
        assert torch.equal(masks[-1], dv.transpose(1, 3) > 0)
    assert not torch.equal(*masks)


@pytest.mark.gpu
def test_inductors_cuda_graphs_follow_new_data() -> None:
    function = compiled(documents, "inductor", mode="reduce-overhead")
    skipped = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):  # warms up, records, and replays
        torch.compiler.cudagraph_mark_step_begin()
        arguments = documents_arguments(SMALL, "cuda")
        actual, expected = (with_gradients(x, *arguments) for x in (function, documents))
        # Inductor's sigmoid has other last bits, which can move a 16-bit result by one step.
        torch.testing.assert_close(actual, expected, rtol=2**-6, atol=2**-6)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skipped


class Recorder(TorchDispatchMode):
    """Collects the arguments that flashjit's operators really get."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, tuple[Any, Any]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "flashjit":
            self.calls[func.__name__.removesuffix(".default")] = func, args
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["attention", "attention_backward", "decode", "append_and_decode"])
def test_opcheck(name: str) -> None:
    with Recorder() as recorder:
        if name.startswith("attention"):
            with_gradients(documents, *documents_arguments(SMALL, "cpu"))
        else:
            q, k, v = random_qkv((2, 4, 2, 1, 40), 64, "cpu")
            new: dict[str, Any] = (
                {} if name == "decode" else {"k_new": q[:, :, :2], "v_new": q[:, :, 2:]}
            )
            flashjit.decode(q, k, v, lengths=torch.tensor([9, 30]), **new)
    operator, arguments = recorder.calls[name]
    arguments = torch.utils._pytree.tree_map_only(
        Tensor,
        lambda x: x.detach().requires_grad_(name == "attention" and x.is_floating_point()),
        arguments,
    )
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
