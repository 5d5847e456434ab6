"""PyTorch's element-wise operations, spelled in the expression language.

Each takes PyTorch's own parameters, with a Term for every tensor or number.
"""

from collections.abc import Callable
from typing import Any

import torch

from flashjit._errors import InvalidArgument
from flashjit._terms import BOOL, INT, KIND_NAMES, REAL, Term, constant, kind_of, memoised

Operation = Callable[..., Term]
_MAX_UNROLLED_POWER = 8
_ZERO, _ONE = constant(False), constant(True)


@memoised
def convert(x: Term, kind: int) -> Term:
    if x.kind == kind:
        return x
    return Term("{0} != 0" if kind == BOOL else f"{KIND_NAMES[kind]}({{0}})", kind, (x,))


def _apply(template: str, terms: tuple[Term, ...], least: int, result: int = -1) -> Term:
    """Promotes the operands to a common kind, `least` or above. By default it is the result's."""
    kind = max(least, *[term.kind for term in terms])
    return Term(template, kind if result < 0 else result, tuple(convert(x, kind) for x in terms))


def _unary(template: str, least: int) -> Operation:
    return lambda input: _apply(template, (input,), least)


def _binary(template: str, least: int, on_truth: str = "") -> Operation:
    """`on_truth` is what PyTorch does instead when both operands are truth values."""

    def operation(input: Term, other: Term) -> Term:
        if on_truth and input.kind == other.kind == BOOL:
            return _apply(on_truth, (input, other), BOOL)
        return _apply(template, (input, other), least)

    return operation


def _comparison(symbol: str) -> Operation:
    template = f"{{0}} {symbol} {{1}}"
    return lambda input, other: _apply(template, (input, other), INT, BOOL)


def _logical(template: str) -> Operation:
    return lambda *terms: _apply(template, tuple(convert(term, BOOL) for term in terms), BOOL)


def _bitwise(template: str, least: int = BOOL) -> Operation:
    def operation(*terms: Term) -> Term:
        if any(term.kind == REAL for term in terms):
            spelled = template.format("a", "b")
            raise InvalidArgument(
                f"`{spelled}` needs integers or truth values, not floats; "
                "put each comparison in brackets, as in (a < b) & (c < d)"
            )
        return _apply(template, terms, least)

    return operation


def _rounding(template: str) -> Operation:
    return lambda input: _apply(template, (input,), REAL) if input.kind == REAL else input


def _cast(kind: int) -> Operation:
    return lambda input: convert(input, kind)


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
    return lambda input, other, *, alpha=None: operation(
        input, other if alpha is None else _multiply(other, alpha)
    )


def _divide(input: Term, other: Term, *, rounding_mode: str | None = None) -> Term:
    modes = {None: _true_divide, "floor": _floor_divide, "trunc": _truncating_divide}
    if rounding_mode not in modes:
        raise InvalidArgument(f"rounding_mode is {rounding_mode!r}; expected one of {list(modes)}")
    return modes[rounding_mode](input, other)


def _power(input: Term, exponent: Term) -> Term:
    integers = max(input.kind, exponent.kind) < REAL
    count = exponent.number
    if isinstance(count, int) and 0 <= count <= _MAX_UNROLLED_POWER:
        return _apply(" * ".join(["{0}"] * count) or "{0} * 0 + 1", (input,), INT)
    if not integers:
        return _apply("pow({0}, {1})", (input, exponent), REAL)
    if input.number == 2:
        return _apply("where({0} < 0, 0, 1 << {0})", (exponent,), INT)
    raise InvalidArgument(
        f"an integer power needs the base 2 or a number from 0 to {_MAX_UNROLLED_POWER} as its "
        "exponent; make the base a float, as in 3.0 ** n"
    )


def _where(condition: Term, input: Term, other: Term) -> Term:
    if condition.kind != BOOL:
        raise InvalidArgument("the condition of `where` must be a truth value, such as x != 0")
    kind = max(input.kind, other.kind)
    return Term("where({}, {}, {})", kind, (condition, convert(input, kind), convert(other, kind)))


def _clamp(input: Term, min: Term | None = None, max: Term | None = None) -> Term:
    if min is not None and max is not None:
        return _minimum(_maximum(input, min), max)
    bound, extremum, beyond = (max, _minimum, ">") if min is None else (min, _maximum, "<")
    if bound is None:
        return input
    if REAL not in (input.kind, bound.kind):
        return extremum(input, bound)
    # At a tie a clamp gives its input the whole slope, where a lone min or max would halve it.
    return _apply(f"where({{0}} {beyond} {{1}}, {{1}}, {{0}})", (input, bound), REAL)


def _to(
    input: Term, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: Any = False
) -> Term:
    """Only the kind changes: floats stay 32 bits wide, integers 64, and all on q's device."""
    for target in (*targets, dtype):
        if isinstance(target, torch.dtype):
            return convert(input, kind_of(target))
        if isinstance(target, Term):
            return convert(input, target.kind)
        if isinstance(target, str):
            torch.device(target)  # refuses the name of a tensor type, which would be a cast
    return input


def _full_like(input: Term, fill_value: Term, *, dtype: Any = None, device: Any = None) -> Term:
    return convert(fill_value, input.kind if dtype is None else kind_of(dtype))


def _new_full(input: Term, size: Any, fill_value: Term, **options: Any) -> Term:
    if size != ():
        raise InvalidArgument("a mask or score function works on one element, so the size is ()")
    return _full_like(input, fill_value, **options)


def _detach(input: Term) -> Term:
    if input.sources:
        raise InvalidArgument(
            "`detach` cannot be traced on a score or a captured float; detach the captured tensor "
            "before it is indexed"
        )
    return input


def _gelu(input: Term, approximate: str = "none") -> Term:
    curves = {
        "none": "erf({0} * 0.70710678119)",
        "tanh": "tanh(0.7978845608 * ({0} + 0.044715 * {0} * {0} * {0}))",
    }
    if approximate not in curves:
        raise InvalidArgument(f"approximate is {approximate!r}; expected one of {list(curves)}")
    return _apply("0.5 * {0} * (1 + " + curves[approximate] + ")", (input,), REAL)


def _activation(template: str, least: int, **defaults: float) -> Operation:
    """One of torch.nn.functional's. Its further parameters are {1} and so on in the template."""

    def operation(input: Term, *given: Term, inplace: Term = _ZERO, **named: Term) -> Term:
        if inplace.number != 0:
            raise InvalidArgument("`inplace=True` cannot be traced; write x = f(x) instead")
        if len(given) > len(defaults) or not named.keys() <= defaults.keys():
            raise TypeError(f"its options are {list(defaults)}")
        rest = [named.get(name, constant(value)) for name, value in defaults.items()]
        return _apply(template, (input, *given, *rest[len(given) :]), least)

    return operation


# The bound keeps the derivative from dividing infinity by infinity.
_SIGMOID = "1 / (1 + exp(min(-{0}, 80)))"
_TRUNCATED = "where({0} < 0, ceil({0}), floor({0}))"
_ROUND_TO_EVEN = (
    "floor({0}) + float({0} - floor({0}) > 0.5 || ({0} - floor({0}) == 0.5 && floor({0}) % 2 == 1))"
)

# By every name under which PyTorch offers them, as functions, methods or operators.
_BY_NAMES: dict[str, Operation] = {
    "add": _scaled(_add),
    "sub subtract": _scaled(_subtract),
    "rsub": lambda input, other: _subtract(other, input),
    "mul multiply": _multiply,
    "div divide": _divide,
    "truediv true_divide": _true_divide,
    "floordiv floor_divide": _floor_divide,
    "mod remainder": _binary("{0} % {1}", INT),
    "fmod": _binary("where({0} < 0, -(-{0} % abs({1})), {0} % abs({1}))", INT),
    "pow": _power,
    "neg negative": _unary("-{0}", INT),
    "pos positive clone contiguous squeeze": lambda input: input,
    "detach": _detach,
    "abs absolute": _unary("abs({0})", INT),
    "sign sgn": _unary("where({0} > 0, 1, where({0} < 0, -1, abs({0})))", INT),
    "square": _unary("{0} * {0}", INT),
    "relu": _activation("where({0} <= 0, 0, {0})", INT),
    "leaky_relu": _activation("where({0} > 0, {0}, {0} * {1})", REAL, negative_slope=0.01),
    "elu": _activation("where({0} > 0, {0}, {1} * (exp(min({0}, 1)) - 1))", REAL, alpha=1.0),
    "hardtanh": _activation(
        "where({0} <= {1}, {1}, where({0} >= {2}, {2}, {0}))", REAL, min_val=-1.0, max_val=1.0
    ),
    "silu": _activation("{0} * " + _SIGMOID, REAL),
    "gelu": _gelu,
    "softplus": _activation(
        "where({0} * {1} > {2}, {0}, log(1 + exp(min({0} * {1}, 80))) / {1})",
        REAL,
        beta=1,
        threshold=20,
    ),
    "log_sigmoid logsigmoid": _unary("min({0}, 0) - log(1 + exp(-abs({0})))", REAL),
    "min minimum fmin": _minimum,
    "max maximum fmax": _maximum,
    "clamp clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "where": _where,
    "masked_fill": lambda input, mask, value: _where(mask, convert(value, input.kind), input),
    **{
        name: _unary(f"{name}({{0}})", REAL)
        for name in ("exp", "exp2", "log", "log2", "sqrt", "tanh", "sin", "cos", "erf")
    },
    "log10": _unary("log2({0}) * 0.30102999566", REAL),
    "log1p": _unary("log(1 + {0})", REAL),
    "expm1": _unary("exp({0}) - 1", REAL),
    "rsqrt": _unary("1 / sqrt({0})", REAL),
    "reciprocal": _unary("1 / {0}", REAL),
    "sigmoid expit": _unary(_SIGMOID, REAL),
    "tan": _unary("sin({0}) / cos({0})", REAL),
    "sinh": _unary("(exp({0}) - exp(-{0})) / 2", REAL),
    "cosh": _unary("(exp({0}) + exp(-{0})) / 2", REAL),
    "erfc": _unary("1 - erf({0})", REAL),
    "hypot": _binary("sqrt({0} * {0} + {1} * {1})", REAL),
    "logaddexp": _binary(
        "max({0}, {1}) + log(1 + exp(where({0} == {1}, 0, -abs({0} - {1}))))", REAL
    ),
    "lerp": lambda input, end, weight: _apply(
        "{0} + {2} * ({1} - {0})", (input, end, weight), REAL
    ),
    "isnan": lambda input: _apply("{0} != {0}", (input,), REAL, BOOL),
    "isinf": lambda input: _apply("abs({0}) == inf", (input,), REAL, BOOL),
    "isfinite": lambda input: _apply("abs({0}) < inf", (input,), REAL, BOOL),
    "frac": _unary("{0} - " + _TRUNCATED, REAL),
    "floor": _rounding("floor({0})"),
    "ceil": _rounding("ceil({0})"),
    "trunc fix": _rounding(_TRUNCATED),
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
    "zeros_like": lambda input, **options: _full_like(input, _ZERO, **options),
    "ones_like": lambda input, **options: _full_like(input, _ONE, **options),
    "new_tensor": lambda input, data, **options: _full_like(input, data, **options),
    "new_full": _new_full,
    "new_zeros": lambda input, size, **rest: _new_full(input, size, _ZERO, **rest),
    "new_ones": lambda input, size, **rest: _new_full(input, size, _ONE, **rest),
}
OPERATIONS = {
    name: memoised(operation) for names, operation in _BY_NAMES.items() for name in names.split()
}
