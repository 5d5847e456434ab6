"""PyTorch's element-wise operations, spelled in the expression language.

Each takes PyTorch's own parameters, with a Term for every tensor or number.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from flashjit._errors import InvalidArgument
from flashjit._tracing import ties
from flashjit._tracing.promotion import apply, common_type, compare, convert
from flashjit._tracing.terms import BOOL, INT, REAL, Term, constant, memoised

Operation = Callable[..., Term]
_MAX_UNROLLED_POWER = 8
# PyTorch has these as operations of their own, which differ from `pow` at -inf and in the last bit.
_SPECIAL_POWERS = {0.5: "sqrt({0})", -0.5: "1 / sqrt({0})", -1: "1 / {0}", -2: "1 / ({0} * {0})"}
_ZERO, _ONE = constant(False), constant(True)


def _unary(template: str, least: int, **options: Any) -> Operation:
    return lambda input: apply(template, (input,), least, **options)


def _binary(template: str, least: int, **options: Any) -> Operation:
    return lambda input, other: apply(template, (input, other), least, **options)


def _scaling(template: str, least: int, **options: Any) -> Operation:
    """A Python number on the right is not rounded to a 16-bit type first."""

    def operation(input: Term, other: Term) -> Term:
        if other.weak:
            return apply(template, (input,), least, (other,), **options)
        return apply(template, (input, other), least, **options)

    return operation


def _by_kind(on_truth: Operation, on_integers: Operation, on_floats: Operation) -> Operation:
    forms = on_truth, on_integers, on_floats
    return lambda input, other: forms[max(input.kind, other.kind)](input, other)


def _comparison(symbol: str) -> Operation:
    template = f"{{0}} {symbol} {{1}}"
    return lambda input, other: compare(template, (input, other))


def _logical(template: str) -> Operation:
    return lambda *terms: apply(template, [convert(term, torch.bool) for term in terms], BOOL)


def _bitwise(symbol: str, template: str, least: int = BOOL, **options: Any) -> Operation:
    def operation(*terms: Term) -> Term:
        if any(term.kind == REAL for term in terms):
            raise InvalidArgument(
                f"`{symbol}` needs integers or truth values, not floats; "
                "put each comparison in brackets, as in (a < b) & (c < d)"
            )
        return apply(template, terms, least, **options)

    return operation


def _rounding(template: str) -> Operation:
    return lambda input: (
        apply(template, (input,), REAL, closed=True) if input.kind == REAL else input
    )


def _cast(dtype: torch.dtype) -> Operation:
    return lambda input: convert(input, dtype)


def _extremum(name: str, on_truth: Operation, on_floats: str) -> Operation:
    on_integers = _binary(name + "({0}, {1})", INT, closed=True)
    return _by_kind(on_truth, on_integers, _binary(on_floats, REAL, closed=True))


def _integer_quotient(template: str) -> Operation:
    """Only the least integer over -1 overflows."""

    def operation(input: Term, other: Term) -> Term:
        low, high = convert(other, common_type((input, other), INT)).bounds
        return apply(template, (input, other), INT, closed=not low <= -1 <= high)

    return operation


def _division(on_integers: Operation, on_floats: Operation) -> Operation:
    return _by_kind(on_integers, on_integers, on_floats)


def _truncated(x: str) -> str:
    return f"where({x} < 0, ceil({x}), floor({x}))"


def _sigmoid(x: str) -> str:
    """Neither exponential overflows, so the derivative is finite too."""
    return f"(exp(min({x}, 0)) / (1 + exp(-abs({x}))))"


_SIGNS_DIFFER = "({0} < 0) ^ ({1} < 0)"
# The language's min and max pass over a NaN.
_UNLESS_NAN = "where({0} != {0} || {1} != {1}, nan, "
_SHIFTED_LEFT = "where({1} < 0 || {1} > 63, 0, {0} << {1})"

_and, _or = _binary("{0} && {1}", BOOL), _binary("{0} || {1}", BOOL)
_sum = _binary("{0} + {1}", INT, on_integers=operator.add)
_add = _by_kind(_or, _sum, _sum)
_subtract = _binary("{0} - {1}", INT, on_integers=operator.sub)
_product = _scaling("{0} * {1}", INT, on_integers=operator.mul)
_multiply = _by_kind(_and, _product, _product)
_true_divide = _scaling("{0} / {1}", REAL)
_floor_divide = _division(_integer_quotient("{0} // {1}"), _scaling("{0} // {1}", REAL))
_truncate = _rounding(_truncated("{0}"))
_truncating_divide = _division(
    _integer_quotient(
        "where(" + _SIGNS_DIFFER + ", {0} + ({1} - where({1} < 0, -1, 1)), {0}) // {1}"
    ),
    lambda input, other: (
        _scaling(_truncated("{0} / {1}"), REAL)(input, other)
        if other.weak
        else _truncate(_true_divide(input, other))
    ),
)
_fmod = _division(
    _binary("{0} % {1} - where(" + _SIGNS_DIFFER + " && {0} % {1} != 0, {1}, 0)", INT, closed=True),
    _binary("{0} % where(" + _SIGNS_DIFFER + ", -{1}, {1})", REAL, closed=True),
)
_minimum = _extremum("min", _and, _UNLESS_NAN + "min({0}, {1}))")
_maximum = _extremum("max", _or, _UNLESS_NAN + "max({0}, {1}))")


def _scaled(operation: Operation, symbol: str) -> Operation:
    def scaled(input: Term, other: Term, *, alpha: Term | None = None) -> Term:
        if alpha is None:
            return operation(input, other)
        if input.kind == other.kind == BOOL:
            return operation(input, _multiply(other, convert(alpha, torch.bool)))
        return apply(f"{{0}} {symbol} {{1}} * {{2}}", (input, other, alpha), INT)

    return scaled


def _divide(input: Term, other: Term, *, rounding_mode: str | None = None) -> Term:
    modes = {None: _true_divide, "floor": _floor_divide, "trunc": _truncating_divide}
    if rounding_mode not in modes:
        raise InvalidArgument(f"rounding_mode is {rounding_mode!r}; expected one of {list(modes)}")
    return modes[rounding_mode](input, other)


def _power(input: Term, exponent: Term) -> Term:
    count = exponent.number
    least = max(input.kind, exponent.kind, INT)
    if count is not None and count in range(1, _MAX_UNROLLED_POWER + 1):
        return apply(" * ".join(["{0}"] * int(count)), (input,), least)
    if least == REAL:
        if count is not None and count in _SPECIAL_POWERS:
            return apply(_SPECIAL_POWERS[count], (input,), REAL)
        return apply("pow({0}, {1})", (input, exponent), REAL)
    if count == 0:
        return apply("{0} * 0 + 1", (input,), INT, closed=True)
    if input.number == 2:
        return apply(_SHIFTED_LEFT, (constant(1), exponent), INT)
    raise InvalidArgument(
        f"an integer power needs the base 2 or a number from 0 to {_MAX_UNROLLED_POWER} as its "
        "exponent; make the base a float, as in 3.0 ** n"
    )


def _where(condition: Term, input: Term, other: Term) -> Term:
    if condition.kind != BOOL:
        raise InvalidArgument("the condition of `where` must be a truth value, such as x != 0")
    dtype = common_type((input, other))
    return Term(
        "where({}, {}, {})", dtype, (condition, convert(input, dtype), convert(other, dtype))
    )


def _passing_over_nan(name: str, on_truth: Operation, order: str) -> Operation:
    first = f"where({{0}} {order} {{1}} || {{1}} != {{1}}, {{0}}, {{1}})"
    return _extremum(name, on_truth, name + "({0}, {1})" if ties.FMIN_SHARES else first)


def _clamp_between(input: Term, low: Term, high: Term) -> Term:
    dtype = common_type((input, low, high))
    if not dtype.is_floating_point:
        return _minimum(_maximum(convert(input, dtype), low), high)
    value = "clamp({0}, {1}, {2})"  # at a tie its input has the whole slope
    if low.weak and high.weak:
        if ties.CLAMP_IS_FLAT_AT_NUMBERS:
            value = "where({0} <= {1} || {0} >= {2}, where({0} <= {1}, min({1}, {2}), {2}), {0})"
    elif ties.CLAMP_SHARES_WITH_TENSORS:
        value = f"where({{1}} >= {{2}}, {value}, "
        value += "where({0} < {2}, max({0}, {1}), min({0}, {2})))"
    template = "where({0} != {0} || {1} != {1} || {2} != {2}, nan, " + value + ")"
    return apply(template, (input, low, high), REAL, closed=True)


def _clamp(input: Term, min: Term | None = None, max: Term | None = None) -> Term:
    if min is not None and max is not None:
        return _clamp_between(input, min, max)
    bound, extremum, beyond = (max, _minimum, ">") if min is None else (min, _maximum, "<")
    if bound is None:
        return input
    if REAL not in (input.kind, bound.kind) or (ties.CLAMP_SHARES_WITH_TENSORS and not bound.weak):
        return extremum(input, bound)
    if ties.CLAMP_IS_FLAT_AT_NUMBERS and bound.weak:
        beyond += "="
    # Unlike a lone min or max, this does not halve the slope at a tie.
    template = f"where({{0}} {beyond} {{1}} || {{1}} != {{1}}, {{1}}, {{0}})"
    return apply(template, (input, bound), REAL, closed=True)


def _lerp(input: Term, end: Term, weight: Term) -> Term:
    """From the nearer end, so that the weights 0 and 1 give the ends themselves."""
    template = "where(abs({2}) < 0.5, {0} + {2} * ({1} - {0}), {1} - ({1} - {0}) * (1 - {2}))"
    if weight.weak:
        return apply(template, (input, end), REAL, (weight,))
    return apply(template, (input, end, weight), REAL)


def _to(
    input: Term, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: Any = False
) -> Term:
    """Only the type changes: every value is on q's device."""
    for target in (*targets, dtype):
        if isinstance(target, torch.dtype):
            return convert(input, target)
        if isinstance(target, Term):
            return convert(input, target.dtype)
        if isinstance(target, str):
            torch.device(target)  # refuses the name of a tensor type, which would be a cast
    return input


def _full_like(input: Term, fill_value: Term, *, dtype: Any = None, device: Any = None) -> Term:
    return convert(fill_value, input.dtype if dtype is None else dtype)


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
    # Unlike 1 + erf(x) and 1 + tanh(x), these do not cancel far below 0.
    curves = {
        "none": ("0.5 * {0} * erfc({0} * {1})", [-math.sqrt(0.5)]),
        "tanh": (
            "{0} * " + _sigmoid("{1} * ({0} + {2} * {0} * {0} * {0})"),
            [math.sqrt(8 / math.pi), 0.044715],
        ),
    }
    if approximate not in curves:
        raise InvalidArgument(f"approximate is {approximate!r}; expected one of {list(curves)}")
    template, numbers = curves[approximate]
    return apply(template, (input,), REAL, [constant(x) for x in numbers])


def _activation(operation: Operation, **defaults: float) -> Operation:
    """One of torch.nn.functional's. `operation` takes the input and then all further parameters."""

    def activation(input: Term, *given: Term, inplace: Term = _ZERO, **named: Term) -> Term:
        if inplace.number != 0:
            raise InvalidArgument("`inplace=True` cannot be traced; write x = f(x) instead")
        if len(given) > len(defaults) or not named.keys() <= defaults.keys():
            raise TypeError(f"its options are {list(defaults)}")
        rest = [named.get(name, constant(value)) for name, value in defaults.items()]
        return operation(input, *given, *rest[len(given) :])

    return activation


def _curve(template: str, **defaults: float) -> Operation:
    return _activation(lambda input, *rest: apply(template, (input,), REAL, rest), **defaults)


def _hardtanh(input: Term, *ends: Term) -> Term:
    terms = [input, *[convert(end, input.dtype) for end in ends]]
    return apply("where({0} <= {1}, {1}, where({0} >= {2}, {2}, {0}))", terms, INT, closed=True)


def _sign(input: Term) -> Term:
    # `abs` keeps a slope, of 0, for those who ask for the gradient.
    template = "where({0} > 0, 1, where({0} < 0, -1, where({0} == 0, abs({0}), 0)))"
    return input if input.kind == BOOL else apply(template, (input,), INT, closed=True)


_ROUND_TO_EVEN = (
    "floor({0}) + float({0} - floor({0}) > 0.5 || ({0} - floor({0}) == 0.5 && floor({0}) % 2 == 1))"
)

# By every name under which PyTorch offers them, as functions, methods or operators.
_BY_NAMES: dict[str, Operation] = {
    "add": _scaled(_add, "+"),
    "sub subtract": _scaled(_subtract, "-"),
    "rsub": lambda input, other: _subtract(other, input),
    "mul multiply": _multiply,
    "div divide": _divide,
    "truediv true_divide": _true_divide,
    "floordiv floor_divide": _floor_divide,
    "mod remainder": _division(_binary("{0} % {1}", INT, closed=True), _binary("{0} % {1}", REAL)),
    "fmod": _fmod,
    "pow": _power,
    "neg negative": _unary("-{0}", INT, on_integers=operator.neg),
    "pos positive clone contiguous": lambda input: input,
    "detach": _detach,
    "abs absolute": _unary("abs({0})", INT, on_integers=abs),
    "sign sgn": _sign,
    "square": _unary("{0} * {0}", INT, on_integers=lambda x: x * x),
    "relu": _activation(_unary("where({0} <= 0, 0, {0})", INT, closed=True)),
    "leaky_relu": _curve("where({0} > 0, {0}, {0} * {1})", negative_slope=0.01),
    "elu": _curve("where({0} > 0, {0}, {1} * expm1({0}))", alpha=1.0),
    "hardtanh": _activation(_hardtanh, min_val=-1.0, max_val=1.0),
    "silu": _curve("{0} * " + _sigmoid("{0}")),
    "gelu": _gelu,
    "softplus": _curve(
        "where({0} * {1} > {2}, {0}, log1p(exp({0} * {1})) / {1})", beta=1, threshold=20
    ),
    "log_sigmoid logsigmoid": _unary("min({0}, 0) - log1p(exp(-abs({0})))", REAL),
    "min minimum": _minimum,
    "max maximum": _maximum,
    "fmin": _passing_over_nan("min", _and, "<="),
    "fmax": _passing_over_nan("max", _or, ">="),
    "clamp clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "where": _where,
    "masked_fill": lambda input, mask, value: _where(mask, convert(value, input.dtype), input),
    **{
        name: _unary(f"{name}({{0}})", REAL)
        for name in (
            *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt"),
            *("sin", "cos", "sinh", "cosh", "tanh", "erf", "erfc"),
        )
    },
    "rsqrt": _unary("1 / sqrt({0})", REAL),
    "reciprocal": _unary("1 / {0}", REAL),
    "sigmoid expit": _unary(_sigmoid("{0}"), REAL),
    "tan": _unary("sin({0}) / cos({0})", REAL),
    "hypot": _binary("hypot({0}, {1})", REAL),
    "logaddexp": _binary("max({0}, {1}) + log1p(exp(where({0} == {1}, 0, -abs({0} - {1}))))", REAL),
    "lerp": _lerp,
    "isnan": lambda input: compare("{0} != {0}", (input,)),
    "isinf": lambda input: compare("abs({0}) == inf", (input,)),
    "isfinite": lambda input: compare("abs({0}) < inf", (input,)),
    "frac": _unary("{0} - " + _truncated("{0}"), REAL, closed=True),
    "floor": _rounding("floor({0})"),
    "ceil": _rounding("ceil({0})"),
    "trunc fix": _truncate,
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
    "and bitwise_and": _bitwise("a & b", "{0} & {1}", closed=True),
    "or bitwise_or": _bitwise("a | b", "{0} | {1}", closed=True),
    "xor bitwise_xor": _bitwise("a ^ b", "{0} ^ {1}", closed=True),
    "invert bitwise_not": _bitwise("~a", "~{0}", on_integers=operator.invert),
    "lshift bitwise_left_shift": _bitwise("a << b", _SHIFTED_LEFT, INT),
    "rshift bitwise_right_shift": _bitwise(
        "a >> b", "{0} >> where({1} < 0, 63, {1})", INT, closed=True
    ),
    "to type type_as": _to,
    "byte": _cast(torch.uint8),
    "char": _cast(torch.int8),
    **{
        name: _cast(getattr(torch, name))
        for name in ("bool", "short", "int", "long", "half", "bfloat16", "float", "double")
    },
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
