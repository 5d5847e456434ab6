"""Every traceable operation against eager PyTorch, in every type and on awkward values."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn import functional

import flashjit
from flashjit._tracing import operations
from reference import check, random_qkv

Function = Callable[..., Any]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOATS]


def methods(names: str, arity: int) -> dict[str, Function]:
    return {x: lambda *xy, x=x: getattr(torch, x)(*xy[:arity]) for x in names.split()}


def changed_in_place(x: Tensor, y: Tensor) -> Tensor:
    x = x.clone()
    alias = x.to(x.dtype)
    alias *= y
    alias += 1
    return x


# These give PyTorch's very bits.
EXACT: dict[str, Function] = {
    **methods("neg abs sign square relu floor ceil round trunc frac reciprocal", 1),
    **methods("isnan isinf isfinite logical_not bitwise_not zeros_like ones_like", 1),
    **methods("add sub rsub mul true_divide remainder fmod minimum maximum fmin fmax", 2),
    **methods("eq ne lt le gt ge logical_and logical_or logical_xor clamp_min clamp_max", 2),
    **methods("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", 2),
    "floor_divide": lambda x, y: x // y,
    "div": lambda x, y: x.div(y, rounding_mode="trunc"),
    "where": lambda x, y: torch.where(x > y, x, 0.1),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 3.3),
    "clamp": lambda x, y: x.clamp(y, torch.full_like(y, 3)),
    "clamp to numbers": lambda x, y: x.clamp(0.1, 2),
    "hardtanh": lambda x, y: functional.hardtanh(x, 0, 3),
    "new_full": lambda x, y: x.new_full((), 0.1) + x.new_tensor(3) * x.new_ones(()) + y,
    "new_zeros": lambda x, y: x.new_zeros(()) - y,
    "in place": changed_in_place,
    "x - 1": lambda x, y: x - 1,
    "300 - x": lambda x, y: 300 - x,
    "x + 0.1": lambda x, y: x + 0.1,
    "0.1 * x": lambda x, y: 0.1 * x,
    "x * 100000": lambda x, y: x * 100000,
    "x * 1e39": lambda x, y: x * 1e39,
    "x / 0.1": lambda x, y: x / 0.1,
    "3 / x": lambda x, y: 3 / x,
    "x // 7": lambda x, y: x // -7,
    "x % 0.1": lambda x, y: x % 0.1,
    "div(x, 0.1)": lambda x, y: torch.div(x, 0.1, rounding_mode="trunc"),
    "x > 0.1": lambda x, y: x > 0.1,
    "x == -1": lambda x, y: x == -1,
    "x < 2**32": lambda x, y: x < 2**32,
    "x & True": lambda x, y: x & True,
    "1 << x": lambda x, y: 1 << x,
    "x >> 3": lambda x, y: x >> 3,
    "2 ** x": lambda x, y: 2**x if not x.dtype.is_floating_point else x,
    "decades": lambda x, y: x.clamp(1, 1e4).log10().floor(),
    "x ** 0": lambda x, y: x**0,
}
# These are within a few units in the last place of what PyTorch gives in float64. Its kernels for
# the narrower types are further off than that in the tails, each processor's in its own way.
CLOSE: dict[str, Function] = {
    **methods("exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid", 1),
    **methods("sin cos tan sinh cosh tanh erf erfc", 1),
    **methods("hypot logaddexp", 2),
    "pow": lambda x, y: x**y if x.dtype.is_floating_point else x**5,
    "x ** 3": lambda x, y: x**3,
    "x ** 0.5": lambda x, y: x**0.5,
    "x ** -2.0": lambda x, y: x**-2.0,
    "1.5 ** x": lambda x, y: 1.5**x,
    "alpha": lambda x, y: torch.sub(x, y, alpha=2),
    "lerp": lambda x, y: torch.lerp(x, y, 0.25),
    "lerp to the end": lambda x, y: torch.lerp(x, y, torch.ones_like(x)),
    "leaky_relu": lambda x, y: functional.leaky_relu(x, 0.1),
    "elu": lambda x, y: functional.elu(x, 0.3),
    "silu": lambda x, y: functional.silu(x),
    "softplus": lambda x, y: functional.softplus(x),
    "softplus with options": lambda x, y: functional.softplus(x, 0.5, 30),
    "logsigmoid": lambda x, y: functional.logsigmoid(x),
    "gelu": lambda x, y: functional.gelu(x),
    "gelu by tanh": lambda x, y: functional.gelu(x, approximate="tanh"),
}
CASTS = ("bool", "byte", "char", "short", "int", "long", "half", "bfloat16", "float", "double")


def awkward(dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        large = torch.finfo(dtype).max / 4
        sizes = [0, 1e-8, 0.1, 0.5, 1, 2.5, 5, 17, 89, 1000, large, math.inf]
        return torch.tensor([*sizes, *(-x for x in sizes[1:]), math.nan], dtype=torch.float64).to(
            dtype
        )
    info = torch.iinfo(torch.int8 if dtype == torch.bool else dtype)
    sizes = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, info.max]
    return torch.tensor([*sizes, *(-x for x in sizes[1:]), info.min]).to(dtype)


def pairs(first: torch.dtype, second: torch.dtype) -> tuple[Tensor, Tensor]:
    x, y = awkward(first), awkward(second)
    return x.repeat_interleave(len(y)), y.repeat(len(x))


def scores(score_mod: Function, heads: int, rows: int, device: str) -> Tensor:
    """[head, row]. With one key, the log-sum-exp is the score."""
    q = torch.zeros(1, rows, heads, 16, device=device)
    key = q[:, :1, :1]
    return flashjit.attention(q, key, key, score_mod=score_mod, return_lse=True)[1][0].cpu()


class Comparison:
    """Gives each function a head, so that one kernel serves all.

    The kernel itself compares, since a score cannot carry 64 bits or a NaN.
    """

    def __init__(self, *operands: Tensor) -> None:
        self.operands = operands
        self.cases: list[tuple[str, Function, Tensor, Tensor]] = []

    def add(self, name: str, function: Function, expected: Tensor, allowance: Any = 0) -> None:
        """An infinite allowance leaves a row out."""
        shape = self.operands[0].shape
        allowance = torch.as_tensor(allowance, dtype=torch.float64)
        self.cases.append((name, function, expected.expand(shape), allowance.expand(shape)))

    def failures(self, device: str) -> Iterator[str]:
        self.add("a wrong value", lambda x, *_: x.new_ones((), dtype=torch.int64), torch.tensor(2))
        names, functions, expected, allowances = zip(*self.cases, strict=True)
        operands = [x.to(device) for x in self.operands]
        wholes = torch.stack([x.long() * (not x.is_floating_point()) for x in expected]).to(device)
        reals = torch.stack([x.double() if x.is_floating_point() else x * 0.0 for x in expected])
        reals, allowed = reals.double().to(device), torch.stack(allowances).to(device)

        def score_mod(score: Any, b: Any, h: Any, q: Any, kv: Any) -> Any:
            whole, real = q * 0, (q * 0).double()
            for head, function in enumerate(functions):
                result = function(*[x[q] for x in operands])
                assert result.dtype == expected[head].dtype, names[head]
                if result.dtype.is_floating_point:
                    real = torch.where(h == 0, result.double(), real)
                else:
                    whole = torch.where(h == 0, result.long(), whole)
                h = h - 1
            h = h + len(functions)
            near = (real == reals[h, q]) | ((real - reals[h, q]).abs() <= allowed[h, q])
            near |= real.isnan() & reals[h, q].isnan()
            return ((near & (whole == wholes[h, q])) | allowed[h, q].isinf()).float()

        wrong = scores(score_mod, *wholes.shape, device) < 0.5
        assert wrong[-1].all()
        for name, rows, right in zip(names[:-1], wrong, expected, strict=False):
            for row in rows.nonzero()[:2, 0]:
                yield f"{name} of {[x[row].item() for x in self.operands[:2]]} is not {right[row]}"


def eagerly(function: Function, x: Tensor, y: Tensor) -> Tensor | None:
    try:
        return function(x, y)
    except (RuntimeError, NotImplementedError):  # PyTorch lacks it for this type
        return None


def test_the_tables_hold_every_operation() -> None:
    listed = [operations.OPERATIONS.get(name) for name in (*EXACT, *CLOSE, *CASTS)]
    known = {x.__wrapped__ for x in listed if x}
    others = {names for names, x in operations._BY_NAMES.items() if x not in known}
    used_by_others = {"to type type_as", "full_like", "new_tensor", "new_ones", "detach"}
    assert others == used_by_others | {"pos positive clone contiguous"}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_each_operation(device: str, dtype: torch.dtype) -> None:
    x, y = pairs(dtype, dtype)
    comparison = Comparison(x, y)
    for name, function in (EXACT | CLOSE).items():
        divisor, allowance = y, torch.zeros(len(x), dtype=torch.float64)
        if name in ("remainder", "fmod", "floor_divide", "div") and dtype not in FLOATS:
            # The processor would trap.
            undefined = (y == 0) | ((y == -1) & (x == awkward(dtype)[-1]) & dtype.is_signed)
            divisor, allowance[undefined] = torch.where(undefined, torch.ones_like(y), y), math.inf
        expected = eagerly(function, x, divisor)
        if expected is None:
            continue
        if name in ("remainder", "fmod", "x % 0.1") and dtype in FLOATS:
            # PyTorch's vector code gives NaN if the quotient overflows; its scalar code does not.
            allowance[expected.isnan() & x.isfinite() & (x.abs() > 1e30)] = math.inf
        if name in CLOSE and expected.is_floating_point():
            info = torch.finfo(expected.dtype)
            wide = function(x.to(expected.dtype).double(), y.to(expected.dtype).double())
            expected, units = wide.to(expected.dtype), 1 if info.bits == 16 else 4
            size = wide.abs()
            if name.startswith(("gelu", "logaddexp")):  # these cancel
                size = size.maximum((x if "gelu" in name else x.maximum(y)).abs())
            allowance = (units * info.eps * size + info.tiny).nan_to_num(0, 0)
        comparison.add(name, function, expected, allowance)
    assert len(comparison.cases) > 60
    assert list(comparison.failures(device)) == []


def test_each_cast_and_each_pair_of_types(device: str) -> None:
    count = len(awkward(torch.bool))
    # Each type's values come in another order, so that they meet in many ways.
    orders = [torch.cat([torch.randperm(count) for _ in range(8)]) for _ in TYPES]
    columns = [awkward(dtype)[order] for dtype, order in zip(TYPES, orders, strict=True)]
    comparison = Comparison(*columns)
    for (i, x), (j, y) in itertools.product(enumerate(columns), repeat=2):
        # A float that the integer cannot hold has no defined result.
        fits = y.dtype in (torch.bool, *FLOATS) or x.dtype not in FLOATS
        defined = torch.tensor(True) if fits else (x.abs() < 128) & ((x >= 0) | y.dtype.is_signed)
        cast = lambda *all, i=i, j=j: getattr(all[i], CASTS[j])()  # noqa: E731
        comparison.add(
            f"{x.dtype} to {y.dtype}", cast, cast(*columns), torch.where(defined, 0, math.inf)
        )
        for operation in (torch.mul, torch.lt) if i < j else (torch.add,):
            mixed = lambda *all, i=i, j=j, operation=operation: operation(all[i], all[j])  # noqa: E731
            comparison.add(f"{operation.__name__}({x.dtype}, {y.dtype})", mixed, mixed(*columns))
    assert list(comparison.failures(device)) == []


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_each_gradient(device: str, dtype: torch.dtype) -> None:
    points = torch.tensor([0, 1e-8, -1e-8, 0.1, -0.5, 1, -1, 2.5, 3, -5, 5, -17, 30, -60])
    operands = torch.cartesian_prod(points, points[[0, 3, 4, 5, 7]]).to(dtype).T
    functions, slopes, usable = {}, [], []
    for name, function in (EXACT | CLOSE).items():
        # Whether a value ties with a bound such as 0.1 depends on its type.
        leaves = operands.to(dtype if "clamp" in name else torch.float64, copy=True)
        leaves.requires_grad_()
        result = eagerly(function, *leaves)
        if result is None or not result.requires_grad or name in ("floor_divide", "x // 7"):
            continue
        functions[name] = function
        slopes.append(torch.autograd.grad(result.sum(), leaves)[0].double())
        usable.append((result.abs() < 1e30) & (slopes[-1].abs() < 1e30).all(0))
    used, expected = torch.stack(usable).to(device), torch.stack(slopes, 1)
    leaves = operands[:, None].expand(expected.shape).to(device, copy=True).requires_grad_()
    x, y = leaves

    def score_mod(score: Any, b: Any, h: Any, q: Any, kv: Any) -> Any:
        result, place = score, h
        for function in functions.values():
            result, place = torch.where(place == 0, function(x[h, q], y[h, q]), result), place - 1
        return torch.where(used[h, q], result, 0)

    actual = torch.autograd.grad(scores(score_mod, *used.shape, device).sum(), leaves)[0].cpu()
    # PyTorch takes some slopes from the result, as 1 - tanh(x) ** 2 is, and they cancel.
    floors = [4 * torch.finfo(dtype).eps if name == "tanh" else 1e-14 for name in functions]
    allowance = 1e-4 * expected.abs() + torch.tensor(floors)[:, None]
    right = ((actual - expected).abs() <= allowance) | ~used.cpu()
    assert [
        f"{list(functions)[head]} at {operands[:, row].tolist()}: {actual[side, head, row]}, "
        f"not {expected[side, head, row]}"
        for side, head, row in (~right).nonzero()
    ] == []


def test_values_near_zero_and_in_the_tails(device: str) -> None:
    """As scores, where a GPU takes its fast forms."""
    cases = [
        (-17, lambda x: functional.softplus(x).log()),
        (17, lambda x: (-functional.logsigmoid(x)).log()),
        (-85, lambda x: x.sigmoid().log()),
        (5, lambda x: x.erfc().log()),
        (1e-8, lambda x: x.expm1() / x + x.log1p() / x + x.sinh() / x + functional.elu(-x) / x),
        (1e30, lambda x: x.hypot(x).log()),
        (1, lambda x: torch.div(x, 0.1, rounding_mode="trunc")),
        (0.1, lambda x: (x.bfloat16() > 0.1) + 1000 * x.half().float()),
    ]
    x = torch.tensor([value for value, _ in cases], device=device)

    def score_mod(score: Any, b: Any, h: Any, q: Any, kv: Any) -> Any:
        result = score
        for head, (_, function) in enumerate(cases):
            result = torch.where(h == head, function(score + x[h]), result)
        return result

    expected = torch.stack([function(x.cpu()[head]) for head, (_, function) in enumerate(cases)])
    torch.testing.assert_close(
        scores(score_mod, len(x), 1, device)[:, 0], expected, rtol=1e-5, atol=0
    )


def test_timestamps_keep_their_bits(device: str) -> None:
    time = 1.7e9 + torch.arange(300, dtype=torch.float64, device=device)
    qkv, compiled = random_qkv((1, 2, 2, 300, 300), 64, device), []
    for now, width in ((1.7e9 + 250.25, 3.000000001), (1.7e9 + 20.125, 2.999999999)):
        check(
            *qkv,
            mask_mod=lambda b, h, q, kv, width=width: abs(time[q] - time[kv]) < width,
            score_mod=lambda score, b, h, q, kv, now=now: score + (now - time[kv]).sin(),
        )
        compiled.append(flashjit.cache_statistics(device)[:2])
    assert compiled[0] == compiled[1]


def test_captured_numbers_beyond_32_bits(device: str) -> None:
    huge, tiny, far, wraps = 10.0**39, 10.0**-300, 2**40 + 1, 2**8 + 5
    comparison = Comparison(torch.arange(8), torch.tensor(0.1, dtype=torch.float64).expand(8))
    step = torch.tensor(1 / 3, dtype=torch.float64)
    for place, function in enumerate(
        [
            lambda i, x: x * huge,
            lambda i, x: x.float() * huge,
            lambda i, x: x * tiny,
            lambda i, x: x + step,
            lambda i, x: (i + far) * far,
            lambda i, x: i.int() + far,
            lambda i, x: i.byte() < wraps,
        ]
    ):
        comparison.add(str(place), function, function(*comparison.operands))
    assert list(comparison.failures(device)) == []


def test_a_changing_integer_beyond_32_bits_compiles_nothing(device: str) -> None:
    def since(time: torch.Tensor, now: int) -> Any:
        return lambda score, b, h, q, kv: now - time[q]

    compiled = []
    for now in (2**31, 2**32 - 1, 1_700_000_000_123, -(2**31) - 1, 2**63 - 1, -(2**63) + 9):
        time = now - torch.arange(5, device=device)
        assert scores(since(time, now), 1, 5, device)[0].round().tolist() == [0, 1, 2, 3, 4]
        compiled.append(flashjit.cache_statistics(device)[:2])
    assert len(set(compiled)) == 1


def test_a_view_with_the_negative_bit(device: str) -> None:
    view = torch.randn(5, dtype=torch.complex64, device=device).conj().imag
    assert view.is_neg()
    result = scores(lambda score, b, h, q, kv: view[q] + view[q + kv], 1, 5, device)
    torch.testing.assert_close(result[0], 2 * view.cpu())


def test_a_quotient_of_integers_has_the_default_type() -> None:
    def score_mod(score: Any, b: Any, h: Any, q: Any, kv: Any) -> Any:
        return (q + 2**24) / 1 - 2**24

    q = torch.zeros(1, 4, 1, 16)
    for dtype in (torch.float64, torch.float32):
        torch.set_default_dtype(dtype)
        try:
            lse = flashjit.attention(q, q[:, :1], q[:, :1], score_mod=score_mod, return_lse=True)[1]
            expected = score_mod(0, 0, 0, torch.arange(4), 0)
        finally:
            torch.set_default_dtype(torch.float32)
        torch.testing.assert_close(lse[0, 0], expected.float())
