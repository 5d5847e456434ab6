"""A prepared decoding call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flashjit._calls import decode_checks as _kv_cache
from flashjit._calls import request as _description
from flashjit._calls.decode_checks import FIRST_INPUT, K_NEW, MEMBERS
from flashjit._calls.options import DecodeOptions
from flashjit._calls.prepared import Results, Steps, Tensors
from flashjit._errors import InvalidArgument
from flashjit._native import memory as _memory
from flashjit._native.launch import Launcher, View
from flashjit._native.memory import ALIGNMENT_BYTES, aligned, dense, is_aligned
from flashjit._native.plans import Decoding, is_capturing, plan_for
from flashjit._tracing.trace import OPTION_INPUTS


def _placed(options: DecodeOptions, tensors: Tensors) -> Tensors:
    """A cache is never copied."""
    q, k, v, *new_rows = tensors[:5]
    if options.layout != "bsghd":
        q, new_rows = aligned(q), [x if x is None else aligned(x) for x in new_rows]
    else:
        heads = q.flatten(2, 3)
        if heads.data_ptr() != q.data_ptr() or not is_aligned(heads):
            q = q.clone(memory_format=torch.contiguous_format)
        new_rows = [
            x if x is None or is_aligned(x.select(3, 0)) else aligned(x.select(3, 0)).unsqueeze(3)
            for x in new_rows
        ]
    return q, k, v, *new_rows, *tensors[5:]


def _placement(tensors: Tensors) -> tuple[int, bool]:
    q, k, v, k_new, v_new = tensors[:5]
    bits = q.data_ptr()
    if k_new is not None:
        bits |= k_new.data_ptr()
    if v_new is not None:
        bits |= v_new.data_ptr()
    return bits % ALIGNMENT_BYTES, v is not None and v.data_ptr() == k.data_ptr()


def _is_front(v: Tensor, k: Tensor) -> bool:
    return (
        v.shape[-1] < k.shape[-1]
        and (v.data_ptr(), v.dtype, v.stride()) == (k.data_ptr(), k.dtype, k.stride())
        and v.shape[:-1] == k.shape[:-1]
    )


def _as_the_library_sees(layout: str, tensors: Tensors) -> Tensors:
    """Views at the same addresses: without groups, and without a v that is the front of k."""
    q, k, v, k_new, v_new = tensors[:5]
    if layout == "bsghd":
        q = q.flatten(2, 3)
        k, v, k_new, v_new = (x if x is None else x.select(3, 0) for x in (k, v, k_new, v_new))
    return q, k, None if v is None or _is_front(v, k) else v, k_new, v_new, *tensors[5:]


class DecodePass:
    def __init__(
        self,
        options: DecodeOptions,
        tensors: Tensors,
        numbers: Sequence[float],
        trained: int,
        with_lse: bool,
    ) -> None:
        _kv_cache.refuse_gradients(options, tensors, trained)
        sizes, dtype = _kv_cache.measure(options, tensors), _kv_cache.output_type(tensors)
        seen = _as_the_library_sees(options.layout, tensors)
        request, bindings, _ = _description.describe(options, seen, FIRST_INPUT, numbers, sizes)
        plan = plan_for(
            request._replace(decoding=Decoding(options.num_splits, options.batch_invariant))
        )
        self._device, self._gpu = request.device, request.device.index
        self._check = options.check
        self._out = dense((*tensors[0].shape[:-1], sizes.value_head_dim), dtype)
        self._lse = dense(sizes.lse_shape(), torch.float32) if with_lse else None

        members = _description.views_of(MEMBERS, seen, sizes)
        ungrouped = dense((*seen[0].shape[:-1], sizes.value_head_dim), dtype)
        members["out"] = View(len(tensors), ungrouped)
        if self._lse is not None:
            members["lse"] = View(len(tensors) + 1, self._lse)
            members["lse_residual"] = View(len(tensors) + 2, self._lse)
        members["halves"] = not options.rotary_interleaved
        members["fixed_queries"] = not options.rotary_advance_queries
        self._launcher = Launcher(plan, "decode", self._gpu, bindings, members)

    def run(self, tensors: Tensors, numbers: Sequence[float]) -> Results:
        if self._check and is_capturing(self._device):
            raise InvalidArgument(
                "check=True waits for the device, which a CUDA graph cannot capture; check in a "
                "call outside the capture"
            )
        results = _memory.allocate_results(self._out, self._lse, self._gpu)
        self._launcher.run((*tensors, *results), numbers, self._check)
        if tensors[K_NEW] is not None:  # so that autograd notices if it has saved the cache
            torch.autograd.graph.increment_version(tensors[1 : 2 if tensors[2] is None else 3])
        return results


_PARAMETERS = {"k": "k_cache", "v": "v_cache", "cos": "rotary_cos", "sin": "rotary_sin"}
_NAMES = tuple(_PARAMETERS.get(name, name) for name in (*MEMBERS, *OPTION_INPUTS))
STEPS = Steps(DecodeOptions, _NAMES, (1, 2), _kv_cache.checked, _placed, _placement, DecodePass)
