"""The distributed passes as custom operators, for torch.compile and for checkpointing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group

from flashjit._calls import attention_checks
from flashjit._calls.checks import Tensors
from flashjit._calls.options import AttentionOptions
from flashjit._calls.passes import ATTENTION, draw_dropout_seed, gradient_geometry, gradient_places
from flashjit._calls.prepared import Results, trained_places
from flashjit._distributed import calls
from flashjit._distributed.groups import member_of
from flashjit._distributed.sharding import placements
from flashjit._native.memory import aligned
from flashjit._pytorch import operators
from flashjit._pytorch.autograd import refuse_second_derivative

# A sharding is a tensor here, so that each batch's runs in the same compiled code.
_SITE = "Tensor? ticket, str group, str schedule, bool overlap, float timeout, int wanted"
_OWN = _SITE.count(",") + 1


def _prepared(site: Sequence[Any], call: Sequence[Any]) -> tuple[Any, Tensors, Sequence[float]]:
    ticket, name, schedule, overlap, timeout, wanted = site
    placement = None if ticket is None else placements[int(ticket)]
    if placement is None:
        group = member_of(_resolve_process_group(name) if name else None)
    else:
        group = placement.group
    gathered = operators.gathered(ATTENTION.names, call)
    where = calls.Site(placement, group, schedule or None, overlap, timeout, call[0].device)
    return *where.prepared(gathered, wanted), gathered[2]


def _forward(*arguments: Any) -> Any:
    passes, tensors, numbers = _prepared(arguments[:_OWN], arguments[_OWN + 1 :])
    return passes.forward(tensors, numbers, arguments[_OWN])


def _fake_forward(*arguments: Any) -> Results:
    return operators.empty_results(ATTENTION, *arguments[_OWN + 1 :])


def _backward(dout: Any, dlse: Any, out: Tensor, lse: Tensor, residual: Tensor, *rest: Any) -> Any:
    passes, tensors, numbers = _prepared(rest[:_OWN], rest[_OWN + 1 :])
    saved = (*tensors, rest[_OWN], aligned(out), lse.contiguous(), residual.contiguous())
    return passes.backward(saved, numbers, dout, dlse)


def _fake_backward(dout: Any, dlse: Any, out: Tensor, lse: Any, residual: Any, *rest: Any) -> Any:
    options, tensors, _ = operators.gathered(ATTENTION.names, rest[_OWN + 1 :])
    places = gradient_places(rest[_OWN - 1], AttentionOptions(*options).values_in_keys)
    geometries = (gradient_geometry(tensors, x, False) for x in places)
    return [out.new_empty_strided(x.shape, x.strides, dtype=x.dtype) for x in geometries]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    ctx.options, tensors, ctx.numbers = operators.gathered(ATTENTION.names, inputs[_OWN + 1 :])
    ctx.site = inputs[1:_OWN]
    ctx.save_for_backward(*output, inputs[0], inputs[_OWN], *tensors)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Any) -> tuple[Any, ...]:
    out, lse, residual, ticket, seed, *tensors = ctx.saved_tensors
    call = operators.spelled(ATTENTION.names, ctx.options, tuple(tensors), ctx.numbers)
    given = torch.ops.flashjit.distributed_attention_backward.default(
        dout, dlse, out, lse, residual, ticket, *ctx.site, seed, *call
    )
    gradients: list[Tensor | None] = [None] * len(tensors)
    places = gradient_places(ctx.site[-1], AttentionOptions(*ctx.options).values_in_keys)
    for place, gradient in zip(places, given, strict=True):
        gradients[place] = gradient
    return *[None] * (_OWN + 1), *operators.spelled_gradients(ctx, gradients)


_PARAMETERS = f"{_SITE}, Tensor? seed, {operators.CALL}"
_SAVED = "Tensor? dout, Tensor? dlse, Tensor out, Tensor lse, Tensor lse_residual"


def _define(name: str, schema: str, run: Any, fake: Any) -> Any:
    # A graph that the compiler captured would go on replaying the first batch's plan.
    tags = (torch.Tag.cudagraph_unsafe,)
    operator = torch.library.custom_op(name, run, mutates_args=(), schema=schema, tags=tags)
    operator.register_fake(fake)
    return operator


_define(
    "flashjit::distributed_attention",
    f"({_PARAMETERS}) -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
).register_autograd(_differentiate, setup_context=_save)
_define(
    "flashjit::distributed_attention_backward",
    f"({_SAVED}, {_PARAMETERS}) -> Tensor[]",
    _backward,
    _fake_backward,
).register_autograd(refuse_second_derivative)


def attention(
    plain: tuple[Any, ...], tensors: Tensors, numbers: Sequence[float], *site: Any
) -> Any:
    """The `Results`, with out's head size still padded. `site` is `_SITE` without its last."""
    options, tensors = calls.checked((plain, tensors, numbers))
    wanted = attention_checks.gradients(options, tensors, trained_places(tensors))
    seed = draw_dropout_seed(tensors[0].device) if options.dropout else None
    call = operators.spelled(
        ATTENTION.names, options, operators.only_trained(tensors, wanted), numbers
    )
    return torch.ops.flashjit.distributed_attention.default(*site, wanted, seed, *call)
