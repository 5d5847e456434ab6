"""PyTorch's element-wise operations, spelled in the expression language.

Each takes the trace and then PyTorch's own parameters, with a Term for every tensor or number.
"""

from collections.abc import Callable
from typing import Any

import torch

from flashjit._errors import InvalidArgument
from flashjit._trace import BOOL, INT, KIND_NAMES, REAL, Term, Trace, constant, kind_of

Operation = Callable[..., Term]
_MAX_UNROLLED_POWER = 8


def convert(trace: Trace, x: Term, kind: int) -> Term:
    if x.kind == kind:
        return x
    return trace.let(f"{x.text} != 0" if kind == BOOL else f"{KIND_NAMES[kind]}({x.text})", kind)


def _apply(
    trace: Trace, template: str, terms: tuple[Term, ...], least: int, result: int = -1
) -> Term:
    """Promotes the operands to a common kind, `least` or above. By default it is the result's."""
    kind, sources = least, 0
    for term in terms:
        kind = max(kind, term.kind)
        sources |= term.sources
    text = template.format(*[convert(trace, term, kind).text for term in terms])
    return trace.let(text, kind if result < 0 else result, sources)


def _unary(template: str, least: int) -> Operation:
    return lambda trace, input: _apply(trace, template, (input,), least)


def _binary(template: str, least: int, on_truth: str = "") -> Operation:
    """`on_truth` is what PyTorch does instead when both operands are truth values."""

    def operation(trace: Trace, input: Term, other: Term) -> Term:
        if on_truth and input.kind == other.kind == BOOL:
            return _apply(trace, on_truth, (input, other), BOOL)
        return _apply(trace, template, (input, other), least)

    return operation


def _comparison(symbol: str) -> Operation:
    template = f"{{0}} {symbol} {{1}}"
    return lambda trace, input, other: _apply(trace, template, (input, other), INT, BOOL)


def _logical(template: str) -> Operation:
    return lambda trace, *terms: _apply(
        trace, template, tuple(convert(trace, term, BOOL) for term in terms), BOOL
    )


def _bitwise(template: str, least: int = BOOL) -> Operation:
    def operation(trace: Trace, *terms: Term) -> Term:
        if any(term.kind == REAL for term in terms):
            spelled = template.format("a", "b")
            raise InvalidArgument(
                f"`{spelled}` needs integers or truth values, not floats; "
                "put each comparison in brackets, as in (a < b) & (c < d)"
            )
        return _apply(trace, template, terms, least)

    return operation


def _rounding(template: str) -> Operation:
    return lambda trace, input: (
        _apply(trace, template, (input,), REAL) if input.kind == REAL else input
    )


def _cast(kind: int) -> Operation:
    return lambda trace, input: convert(trace, input, kind)


_add = _binary("{0} + {1}", INT, on_truth="{0} || {1}")
_subtract = _binary("{0} - {1}", INT)
_multiply = _binary("{0} * {1}", INT, on_truth="{0} && {1}")
_true_divide = _binary("{0} / {1}", REAL)
_floor_divide = _binary("{0} // {1}", INT)
_truncating_divide = _binary(
    "where(({0} < 0) ^ ({1} < 0), -(abs({0}) // abs({1})), abs({0}) // abs({1}))", INT
)
_minimum = _binary("min({0}, {1})", INT, on_truth="{0} && {1}")
_maximum = _binary("max({0}, {1})", INT, on_truth="{0} || {1}")


def _scaled(operation: Operation) -> Operation:
    return lambda trace, input, other, *, alpha=None: operation(
        trace, input, other if alpha is None else _multiply(trace, other, alpha)
    )


def _divide(trace: Trace, input: Term, other: Term, *, rounding_mode: str | None = None) -> Term:
    modes = {None: _true_divide, "floor": _floor_divide, "trunc": _truncating_divide}
    if rounding_mode not in modes:
        raise InvalidArgument(f"rounding_mode is {rounding_mode!r}; expected one of {list(modes)}")
    return modes[rounding_mode](trace, input, other)


def _power(trace: Trace, input: Term, exponent: Term) -> Term:
    integers = max(input.kind, exponent.kind) < REAL
    count = exponent.number
    # An integer power has to be a product. Otherwise only a constant exponent is worth one.
    if isinstance(count, int) and 0 <= count <= _MAX_UNROLLED_POWER:  # noqa: SIM102
        if integers or exponent == constant(count):
            return _apply(trace, " * ".join(["{0}"] * count) or "{0} * 0 + 1", (input,), INT)
    if not integers:
        return _apply(trace, "pow({0}, {1})", (input, exponent), REAL)
    if input.number == 2:
        return _apply(trace, "where({0} < 0, 0, 1 << {0})", (exponent,), INT)
    raise InvalidArgument(
        f"an integer power needs the base 2 or a number from 0 to {_MAX_UNROLLED_POWER} as its "
        "exponent; make the base a float, as in 3.0 ** n"
    )


def _where(trace: Trace, condition: Term, input: Term, other: Term) -> Term:
    if condition.kind != BOOL:
        raise InvalidArgument("the condition of `where` must be a truth value, such as x != 0")
    return _apply(trace, f"where({condition.text}, {{0}}, {{1}})", (input, other), BOOL)


def _clamp(trace: Trace, input: Term, min: Term | None = None, max: Term | None = None) -> Term:
    if min is not None and max is not None:
        return _minimum(trace, _maximum(trace, input, min), max)
    bound, extremum, beyond = (max, _minimum, ">") if min is None else (min, _maximum, "<")
    if bound is None:
        return input
    if REAL not in (input.kind, bound.kind):
        return extremum(trace, input, bound)
    # At a tie a clamp gives its input the whole slope, where a lone min or max would halve it.
    return _apply(trace, f"where({{0}} {beyond} {{1}}, {{1}}, {{0}})", (input, bound), REAL)


def _to(trace: Trace, input: Term, *targets: Any, dtype: Any = None, device: Any = None) -> Term:
    """Only the kind changes: floats stay 32 bits wide, integers 64, and all on q's device."""
    for target in (*targets, dtype):
        if isinstance(target, torch.dtype):
            return convert(trace, input, kind_of(target))
        if isinstance(target, Term):
            return convert(trace, input, target.kind)
        if isinstance(target, str):
            torch.device(target)  # refuses the name of a tensor type, which would be a cast
    return input


def _full_like(
    trace: Trace, input: Term, fill_value: Term, *, dtype: Any = None, device: Any = None
) -> Term:
    return convert(trace, fill_value, input.kind if dtype is None else kind_of(dtype))


def _new_full(trace: Trace, input: Term, size: Any, fill_value: Term, **options: Any) -> Term:
    if size not in ((), []):
        raise InvalidArgument("a mask or score function works on one element, so the size is ()")
    return _full_like(trace, input, fill_value, **options)


_ZERO, _ONE = constant(False), constant(True)
_ROUND_TO_EVEN = (
    "floor({0}) + float({0} - floor({0}) > 0.5 || ({0} - floor({0}) == 0.5 && floor({0}) % 2 == 1))"
)

# By every name under which PyTorch offers them, as functions, methods or operators.
_BY_NAMES: dict[str, Operation] = {
    "add": _scaled(_add),
    "sub subtract": _scaled(_subtract),
    "mul multiply": _multiply,
    "div divide": _divide,
    "truediv true_divide": _true_divide,
    "floordiv floor_divide": _floor_divide,
    "mod remainder": _binary("{0} % {1}", INT),
    "fmod": _binary("where({0} < 0, -(-{0} % abs({1})), {0} % abs({1}))", INT),
    "pow": _power,
    "neg negative": _unary("-{0}", INT),
    "pos positive clone contiguous": lambda trace, input: input,
    "abs absolute": _unary("abs({0})", INT),
    "sign sgn": _unary("where({0} > 0, 1, where({0} < 0, -1, abs({0})))", INT),
    "square": _unary("{0} * {0}", INT),
    "relu": lambda trace, input, inplace=False: _apply(
        trace, "where({0} <= 0, 0, {0})", (input,), INT
    ),
    "min minimum": _minimum,
    "max maximum": _maximum,
    "clamp clip": _clamp,
    "clamp_min": lambda trace, input, min: _clamp(trace, input, min=min),
    "clamp_max": lambda trace, input, max: _clamp(trace, input, max=max),
    "where": _where,
    "masked_fill": lambda trace, input, mask, value: _where(
        trace, mask, convert(trace, value, input.kind), input
    ),
    **{
        name: _unary(f"{name}({{0}})", REAL)
        for name in ("exp", "exp2", "log", "log2", "sqrt", "tanh", "sin", "cos", "erf")
    },
    "log10": _unary("log2({0}) * 0.30102999566", REAL),
    "log1p": _unary("log(1 + {0})", REAL),
    "expm1": _unary("exp({0}) - 1", REAL),
    "rsqrt": _unary("1 / sqrt({0})", REAL),
    "reciprocal": _unary("1 / {0}", REAL),
    # The bound keeps the derivative from dividing infinity by infinity.
    "sigmoid": _unary("1 / (1 + exp(min(-{0}, 80)))", REAL),
    "floor": _rounding("floor({0})"),
    "ceil": _rounding("ceil({0})"),
    "trunc": _rounding("where({0} < 0, ceil({0}), floor({0}))"),
    "round": _rounding(_ROUND_TO_EVEN),
    "eq": _comparison("=="),
    "ne not_equal": _comparison("!="),
    "lt less": _comparison("<"),
    "le less_equal": _comparison("<="),
    "gt greater": _comparison(">"),
    "ge greater_equal": _comparison(">="),
    "logical_and": _logical("{0} && {1}"),
    "logical_or": _logical("{0} || {1}"),
    "logical_xor": _logical("{0} ^ {1}"),
    "logical_not": _logical("!{0}"),
    "and bitwise_and": _bitwise("{0} & {1}"),
    "or bitwise_or": _bitwise("{0} | {1}"),
    "xor bitwise_xor": _bitwise("{0} ^ {1}"),
    "invert bitwise_not": _bitwise("~{0}"),
    "lshift bitwise_left_shift": _bitwise("{0} << {1}", INT),
    "rshift bitwise_right_shift": _bitwise("{0} >> {1}", INT),
    "to type type_as": _to,
    "bool": _cast(BOOL),
    "int long": _cast(INT),
    "float double half bfloat16": _cast(REAL),
    "full_like": _full_like,
    "zeros_like": lambda trace, input, **options: _full_like(trace, input, _ZERO, **options),
    "ones_like": lambda trace, input, **options: _full_like(trace, input, _ONE, **options),
    "new_full": _new_full,
    "new_zeros": lambda trace, input, size, **rest: _new_full(trace, input, size, _ZERO, **rest),
    "new_ones": lambda trace, input, size, **rest: _new_full(trace, input, size, _ONE, **rest),
}
OPERATIONS = {name: operation for names, operation in _BY_NAMES.items() for name in names.split()}
