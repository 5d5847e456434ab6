"""Subclasses, lazy views and wrappers are resolved or refused by name, in every argument."""

import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_map_only

import flashjit
from flashjit.flash_attn_interface import flash_attn_with_kvcache


class Wrapper(Tensor):
    """Has no memory, and wraps whatever is computed from it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), 16, dtype=inner.dtype, device=inner.device
        )
        wrapper.held = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.held, (args, kwargs or {}))
        return tree_map_only(Tensor, cls, function(*args, **kwargs))


class Opaque(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


class Negated(Tensor):
    """Has memory, which does not hold its values."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            args, kwargs = tree_map_only(cls, torch.neg, (args, kwargs or {}))
            return function(*args, **kwargs)


class Tagged(Tensor):
    pass


class Gather(torch.autograd.Function):
    forward = staticmethod(lambda _, x: AsyncCollectiveTensor(torch.stack([x * 0, x])))
    backward = staticmethod(lambda _, gradient: gradient[1])


def gathered_slice(x):
    return Gather.apply(x)[1]


def zero_slice(x):
    return torch._efficientzerotensor((2, *x.shape), dtype=x.dtype, device=x.device)[1]


# Each gives a tensor with the values of x.
LAZY = {
    "collective": gathered_slice,
    "negative bit": lambda x: (-x)._neg_view(),
    "function subclass": lambda x: (-x).as_subclass(Negated),
    "tagged": lambda x: x.as_subclass(Tagged),
    "wrapper": Wrapper,
}
each_lazy = pytest.mark.parametrize("lazy", LAZY.values(), ids=LAZY)


def attend(*, table, **arguments):
    return flashjit.attention(**arguments, score_mod=lambda s, b, h, q, kv: s + table[kv])


def calls(device):
    """Functions and their tensors, which between them fill every place."""

    def floats(*shape, dtype=torch.float32):
        return torch.randn(shape, device=device).to(dtype)

    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def qkv(*shape, dtype=torch.bfloat16, names=("q", "k", "v")):
        return {name: floats(*shape, 2, 64, dtype=dtype) for name in names}

    scores = {"bias": floats(4, 4), "sinks": floats(2), "alibi_slopes": floats(2)}
    edges = {"cu_seqlens_q": integers(0, 1, 4), "cu_seqlens_k": integers(0, 3, 4)}
    descales = {f"{name}_descale": floats(2, 2).abs() for name in "qkv"}
    step = qkv(2, 1, names=("q", "k_new", "v_new")) | qkv(2, 16, names=("k_cache", "v_cache"))
    step["lengths"] = integers(5, 9)
    rotary = {"rotary_cos": floats(16, 8), "rotary_sin": floats(16, 8)}
    places = {"slots": integers(1, 0), "left_padding": integers(2, 1)}
    return [
        (attend, qkv(2, 4) | scores | {"table": floats(4)}),
        (flashjit.attention, qkv(4) | edges),
        (flashjit.attention, qkv(2, 4, dtype=torch.float8_e4m3fn) | descales),
        (flashjit.decode, step | rotary | places),
        (flashjit.decode, step | {"page_table": integers([1], [0])}),
    ]


def each_argument(device):
    """A plain call comes first, so that one of the same shapes and strides is remembered."""
    for function, tensors in calls(device):
        function(**tensors)
        for name, x in tensors.items():
            if x.element_size() > 1:  # PyTorch cannot negate fp8
                yield function, tensors, name


def same(actual, expected):
    return torch.equal(getattr(actual, "held", actual), expected)


def spelled(name):
    return "a captured tensor" if name == "table" else name


@each_lazy
def test_every_argument_is_resolved(device, lazy):
    for function, tensors, name in each_argument(device):
        if not name.endswith("_cache"):
            actual = function(**tensors | {name: lazy(tensors[name])})
            assert same(actual, function(**tensors)), name


def test_zero_tensors_are_zeros(device):
    for function, tensors, name in each_argument(device):
        if not name.endswith("_cache") and tensors[name].is_floating_point():
            zeros = torch.zeros_like(tensors[name])
            actual = function(**tensors | {name: zero_slice(zeros)})
            assert same(actual, function(**tensors | {name: zeros})), name


@pytest.mark.parametrize("kind", ["collective", "tagged", "wrapper"])
def test_an_append_reaches_a_wrapped_cache(device, kind):
    _, tensors = calls(device)[-1]
    caches = {name: LAZY[kind](tensors[name].clone()) for name in ("k_cache", "v_cache")}
    assert same(flashjit.decode(**tensors | caches), flashjit.decode(**tensors))
    assert all(same(cache, tensors[name]) for name, cache in caches.items())


@pytest.mark.parametrize("lazy", [LAZY["negative bit"], zero_slice], ids=["negative bit", "zero"])
def test_an_append_to_a_lazy_view_is_refused(lazy):
    _, tensors = calls("cpu")[-1]
    with pytest.raises(flashjit.InvalidArgument, match="k_cache is a"):
        flashjit.decode(**tensors | {"k_cache": lazy(tensors["k_cache"])})


@pytest.mark.filterwarnings("ignore:.*(nested tensors|data pointer of FakeTensor)")
@pytest.mark.parametrize("kind", ["Opaque", "FakeTensor", "sparse", "nested"])
def test_every_argument_is_refused_by_name(kind):
    make = {
        "Opaque": Opaque,
        "FakeTensor": FakeTensorMode().from_tensor,
        "sparse": Tensor.to_sparse,
        "nested": lambda x: torch.nested.as_nested_tensor(list(x)),
    }[kind]
    for function, tensors, name in each_argument("cpu"):
        with pytest.raises(flashjit.InvalidArgument, match=f"^{spelled(name)} [a-z. ]*{kind}"):
            function(**tensors | {name: make(tensors[name])})
    if kind in ("sparse", "nested"):  # which cannot be sliced for their values
        q, k = torch.randn(2, 1, 4, 2, 16)
        with pytest.raises(flashjit.InvalidArgument, match=f"^k [a-z. ]*{kind}"):
            flashjit.attention(q, make(k), value_head_dim=8)


def test_a_meta_tensor_beside_a_subclass_is_refused():
    _, tensors = calls("cpu")[0]
    changes = {"q": gathered_slice(tensors["q"]), "bias": tensors["bias"].to("meta")}
    with pytest.raises(flashjit.InvalidArgument, match="bias is on meta, but q is on cpu"):
        attend(**tensors | changes)


@pytest.mark.parametrize("name", ["q", "k", "bias", "table"])
def test_transforms_are_resolved(name):
    _, tensors = calls("cpu")[0]
    expected, x = attend(**tensors), tensors[name]

    def function(x):
        return attend(**tensors | {name: x})

    assert same(torch.func.functionalize(function)(x), expected)
    assert same(torch.vmap(function)(torch.stack([x + 1, x]))[1], expected)
    (gradient,) = torch.autograd.grad(function(x.requires_grad_()).sum(), x)
    torch.testing.assert_close(torch.func.grad(lambda x: function(x).sum())(x), gradient)


def training_step(device):
    _, tensors = calls(device)[0]
    leaves = [x.requires_grad_() for x in tensors.values()]

    def gradients(incoming, **changes):
        results = attend(**tensors | changes, return_lse=True, deterministic=True)
        return torch.autograd.grad(results, leaves, incoming)

    incoming = [torch.randn_like(tensors["q"]), torch.randn(2, 2, 4, device=device)]
    return tensors, gradients, incoming


@pytest.mark.parametrize("kind", ["collective", "negative bit", "tagged"])
def test_the_backward_pass_resolves_its_tensors(device, kind):
    tensors, gradients, incoming = training_step(device)
    lazy, expected = LAZY[kind], gradients(incoming)
    assert all(map(same, gradients([lazy(x) for x in incoming]), expected))
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lazy):
        assert all(map(same, gradients(incoming), expected))
    assert all(map(same, gradients(incoming, k=lazy(tensors["k"])), expected))
    zeros = gradients([zero_slice(x) for x in incoming])
    assert not any(x.any() for x in zeros)


@pytest.mark.parametrize(("place", "name"), [(0, "dout"), (1, "dlse")])
def test_the_backward_pass_refuses_by_name(place, name):
    _, gradients, incoming = training_step("cpu")
    incoming[place] = Wrapper(incoming[place])
    with pytest.raises(flashjit.InvalidArgument, match=f"{name} is of the class Wrapper"):
        gradients(incoming)


def test_drop_ins_take_no_address_of_a_wrapper(device):
    q, qv = torch.randn(2, 1, 1, 2, 64, device=device).bfloat16()
    first, second = torch.randn(2, 1, 16, 1, 128, device=device).bfloat16()

    def latent(wrap):  # these lie as the two parts of one cache would, but in two tensors
        return flash_attn_with_kvcache(q, wrap(first)[..., 64:], wrap(second)[..., :64], qv=qv)

    assert same(latent(AsyncCollectiveTensor), latent(Tensor.clone))
    with torch.no_grad():
        expected = flashjit.scaled_dot_product_attention(q, qv, qv)
        assert same(flashjit.scaled_dot_product_attention(q, gathered_slice(qv), qv), expected)


@each_lazy
def test_merge_computes_with_pytorch(lazy):
    outs, lses = torch.randn(2, 1, 4, 2, 8), torch.randn(2, 1, 2, 4)
    actual = flashjit.merge([outs[0], lazy(outs[1])], [lses[0], lazy(lses[1])])
    assert all(map(same, actual, flashjit.merge(outs.requires_grad_(), lses)))
