"""The plain options of a call, and their checks. torch.compile traces these."""

import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from flashjit._errors import InvalidArgument

Window = Sequence[int | None]
MaskMod = Callable[[Any, Any, Any, Any], Any]
ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]


class AttentionOptions(NamedTuple):
    """The operators' schemas are made from these members and their types."""

    layout: str
    causal: bool
    window_left: int
    window_right: int
    scale: float | None
    softcap: float | None
    softmax: str
    config_names: tuple[str, ...]
    config_values: tuple[int, ...]
    kernels: str
    allow_tf32: bool
    return_max_score: bool
    dropout: float
    deterministic: bool
    backward_form: str
    block_q: int  # 0 without lists of blocks
    block_kv: int
    values_in_keys: bool
    score_mod: str  # these three are the Mods
    mask_mod: str
    sources: int


class DecodeOptions(NamedTuple):
    layout: str
    causal: bool
    window_left: int
    window_right: int
    scale: float | None
    softcap: float | None
    softmax: str
    config_names: tuple[str, ...]
    config_values: tuple[int, ...]
    kernels: str
    allow_tf32: bool
    return_max_score: bool
    value_head_dim: int | None
    rotary_interleaved: bool
    rotary_advance_queries: bool
    num_splits: int
    batch_invariant: bool
    check: bool
    block_q: int
    block_kv: int
    score_mod: str
    mask_mod: str
    sources: int


Options = AttentionOptions | DecodeOptions
Either = TypeVar("Either", AttentionOptions, DecodeOptions)
# A manifest's entry has these under the same names.
_ENTRY_KEYS = frozenset(
    (
        *("softmax", "kernels", "allow_tf32", "dropout", "deterministic", "backward_form"),
        *("num_splits", "batch_invariant"),
    )
)


def entry_keys(options: Options) -> dict[str, Any]:
    """Those that differ from the library's defaults."""
    given = zip(options._fields, options, strict=True)
    keys: dict[str, Any] = {
        name: x for name, x in given if name in _ENTRY_KEYS and x and x != "automatic"
    }
    if options.return_max_score:
        keys["max_score"] = True
    if options.block_q:
        keys["block_size"] = [options.block_q, options.block_kv]
    if options.config_names:
        keys["config"] = dict(zip(options.config_names, options.config_values, strict=True))
    return keys


def finite_number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(
        value, (float, int, torch.SymFloat, torch.SymInt, numbers.Real)
    ):
        raise InvalidArgument(f"{name} is a {type(value).__name__}; expected a number")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise InvalidArgument(f"{name} is {value}; expected a finite number")
    return number


def whole_number(value: Any, name: str, least: int, most: int) -> int:
    if not isinstance(value, bool) and isinstance(value, (int, torch.SymInt, numbers.Integral)):
        number = _integer(value)
        if least <= number <= most:
            return number
    raise InvalidArgument(f"{name} is {value!r}; expected an integer from {least} to {most}")


def one_of(value: Any, name: str, choices: Any) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidArgument(f"{name} is {value!r}; expected one of {list(choices)}")
    return value


def _integer(value: Any) -> int:
    """Leaves a symbolic one symbolic."""
    exact: int = value if type(value) in (int, torch.SymInt) else operator.index(value)
    return exact


def window_sides(window: Window) -> tuple[int, int]:
    try:
        before, after = window
        left = -1 if before is None else _integer(before)
        right = -1 if after is None else _integer(after)
        if left >= -1 and right >= -1:
            return left, right
    except (TypeError, ValueError):
        pass
    raise InvalidArgument(
        f"window is {window!r}; expected (left, right), each a number of keys, or -1 for no "
        "limit; the last n keys are (n - 1, 0)"
    )


def overrides(config: Mapping[str, int]) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The names, and their values."""
    try:
        names = tuple(sorted(config))
        values = tuple([operator.index(config[name]) for name in names])
        if all(name.isprintable() for name in names) and all(abs(x) < 2**31 for x in values):
            return names, values
    except (AttributeError, TypeError):
        pass
    raise InvalidArgument(f"config is {config!r}; expected a dict of names and 32-bit integers")


def layout_of(layout: str, packed: bool) -> str:
    """Boundaries turn the default layout into the packed one."""
    if packed and layout in ("bhsd", "bsghd"):
        raise InvalidArgument(f"cu_seqlens describe the layout 'thd', but layout is {layout!r}")
    return "thd" if packed and layout == "bshd" else layout


def checked_options(options: Either, **own: Any) -> Either:
    """Gives the shared options their exact types. `own` are the others, already checked."""
    causal, scale, softcap = options.causal, options.scale, options.softcap
    if not isinstance(causal, (bool, torch.SymBool)) and causal not in (False, True):
        raise InvalidArgument(f"causal is {causal!r}; expected True or False")
    return options._replace(
        causal=True if causal else False,  # noqa: SIM210, since bool() would stay symbolic
        scale=None if scale is None else finite_number(scale, "scale"),
        softcap=None if softcap is None else finite_number(softcap, "softcap"),
        softmax=one_of(options.softmax, "softmax", ("exp2", "exp")),
        kernels=one_of(options.kernels, "kernels", ("automatic", "portable")),
        allow_tf32=bool(options.allow_tf32),
        return_max_score=bool(options.return_max_score),
        **own,
    )
