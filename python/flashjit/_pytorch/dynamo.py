"""Takes mask and score functions through torch.compile. Importing this imports Dynamo.

Dynamo traces the functions on fake scalars, which puts their operations into its graph and makes
what they capture a value of that graph. When the graph is run, as the next stage of compiling does,
`_begin` and `_indices` give Proxy objects for the scalars. The graph's operations are then traced
just as the functions are in an eager call, and `_finish` calls the operator with the result.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import (
    _disable_side_effect_safety_checks_for_current_subtracer as _with_side_effects,
)
from torch._dynamo.utils import get_current_node
from torch._functorch.autograd_function import autograd_function_apply
from torch._higher_order_ops.wrap import wrap
from torch.overrides import TorchFunctionMode

from flashjit._calls import residuals
from flashjit._calls.checks import Tensors
from flashjit._pytorch import operators
from flashjit._tracing.mods import NO_MODS, evaluate, evaluate_eagerly, indices_beside, mods_of
from flashjit._tracing.proxy import Proxy
from flashjit._tracing.trace import (
    INCOMING,
    OPTION_INPUTS,
    Trace,
    refuse_custom_gradient,
    trains_score,
)

torch.compiler.allow_in_graph([residuals.attach, residuals.read])


def _only_shapes_matter() -> bool:
    """Whether Dynamo is finding a node's fake result, as opposed to something running the graph."""
    return get_current_node() is not None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _begin(tensors: Any) -> Any:
    """The score. Unless it requires a gradient, Dynamo drops an autograd.Function's backward."""
    if _only_shapes_matter():
        trained = torch.is_grad_enabled() and trains_score(tensors)
        return tensors[0].new_empty((), dtype=torch.float32, requires_grad=trained).clone()
    return Proxy(Trace(tensors, in_graph=True), INCOMING)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _indices(score: Any) -> tuple[Any, ...]:
    if isinstance(score, Proxy):
        return indices_beside(score)
    return tuple(score.new_empty((), dtype=torch.int64) for _ in range(4))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _element(tensor: Any, index: tuple[Any, ...]) -> Any:
    if _only_shapes_matter():
        return tensor[tuple(0 if _is_scalar(entry) else entry for entry in index)].clone()
    if isinstance(tensor, Tensor) and all(type(x) is int or _is_scalar(x) for x in index):
        entries = [torch.as_tensor(entry, device=tensor.device) for entry in index]
        return torch.ops.aten.index(tensor, entries)  # the scalars are the graph's own
    return tensor[index]


class _IndexingByScalars(TorchFunctionMode):
    """PyTorch would ask a scalar index for its value, and a fake one has none."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__getitem__ or func is operator.getitem:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(_is_scalar(entry) for entry in index):
                return _element(args[0], index)
        return func(*args, **(kwargs or {}))


def _evaluate(score_mod: Any, mask_mod: Any, score: Tensor) -> Any:
    with _IndexingByScalars():
        return evaluate(score_mod, mask_mod, score, _indices)


def _refuse_identities(last: Any) -> None:
    """An autograd.Function whose forward returns its argument leaves nothing for a Proxy to see."""
    traced = set()
    for node in last.graph.nodes:
        inputs = [x.meta.get("example_value") for x in node.all_input_nodes if x in traced]
        if inputs or node.target is _begin:
            traced.add(node)
        if node.target is autograd_function_apply and any(
            isinstance(x, Tensor) and x.requires_grad for x in inputs
        ):
            forward = InstructionTranslator.current_tx().output.nn_modules[node.args[0].target]
            results = forward.graph.output_node().args[0][0]
            results = results if isinstance(results, (tuple, list)) else [results]
            if any(getattr(x, "op", None) == "placeholder" for x in results):
                refuse_custom_gradient()


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _finish(
    name: str,
    options: tuple[Any, ...],
    tensors: Tensors,
    score: Any,
    results: tuple[Any, ...],
    site: tuple[Any, ...],
) -> Any:
    def function(*call: Any) -> Any:
        if name == "distributed":
            from flashjit._distributed.operators import attention

            return attention(*call, *site)
        return getattr(operators, name)(*call)

    if isinstance(score, Proxy):
        trace = score._trace
        mods = mods_of(trace, results)
        return function((*options, *mods), (*tensors, *trace.tensors), trace.numbers)
    if _only_shapes_matter():
        _refuse_identities(get_current_node())
    if isinstance(results[0], Tensor):  # as if captured, so that out needs a gradient if it does
        sources = INCOMING.sources | 1 << len(OPTION_INPUTS)
        return function((*options, *NO_MODS[:2], sources), (*tensors, results[0]), ())
    return function((*options, *NO_MODS), tensors, ())


def call_operator(
    name: str,
    options: tuple[Any, ...],
    tensors: Tensors,
    score_mod: Any,
    mask_mod: Any,
    site: tuple[Any, ...] = (),
) -> Any:
    """Calls `operators.attention` or `operators.decode`, or the distributed one at `site`."""

    def traced() -> Any:
        if torch.compiler.is_dynamo_compiling():
            score = _begin(tensors)
            # Dynamo counts entering a mode as a side effect, although it is left again.
            results = _with_side_effects(_evaluate, score_mod, mask_mod, score)
        else:  # it has given up, and left this to Python
            score, results = evaluate_eagerly(score_mod, mask_mod, tensors)
        return _finish(name, options, tensors, score, results, site)

    # One node, which no graph break or partitioning can cut while Proxy objects are in flight.
    return wrap(traced)
