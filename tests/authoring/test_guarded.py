"""What an exported folder does at run time. The kernels here are PyTorch, and wrong on purpose on
whatever they were not verified on."""

import collections
import contextlib
import copy
import dataclasses
import functools
import io
import threading
import time
import types

import pytest
import torch
from support.guards import facts_of, kernel_for
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from kettle.authoring.export.verification import Unfit
from kettle.standalone import Kernel


def smooth(way):
    return lambda x: x if way == "none" else x.tanh()


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.eps, self.unread = 1e-6, 0
        self.config = types.SimpleNamespace(gains=[1.0])
        self.weight = nn.Parameter(torch.randn(8))
        self.act, self.bias = nn.Sequential(nn.LeakyReLU(0.5)), None
        self.last = smooth("none")
        self.register_buffer("table", torch.linspace(1, 2, 8), persistent=False)

    def forward(self, x, scale=2.0, *, shift=None):
        y = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight
        y = self.act(y) * self.table * scale * self.gain()
        y = y if self.bias is None else y + self.bias
        return self.last(y if shift is None else y + shift)

    def gain(self):
        return self.config.gains[0]


class NormKernel(nn.Module):
    def __init__(self, constants=None):
        super().__init__()
        self.w = nn.Parameter(torch.randn(8))

    def forward(self, x, scale):
        x = x.as_strided(x.shape, (8, 1))[:64].float()
        y = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.w
        return torch.where(y > 0, y, y / 2) * torch.linspace(1, 2, 8) * 2


class Untraceable(NormKernel):
    def forward(self, x, scale):
        return torch.from_numpy(super().forward(x, scale).detach().numpy().copy())


class Caching(NormKernel):
    def forward(self, x, scale):
        self.w.data = vars(self).setdefault("kept", self.w.detach().clone())
        return super().forward(x, scale)


def norm_inputs():
    return [torch.randn(4, 8), 2.0]


def guarded_norm(entry=Untraceable, **options):
    kernel, module = kernel_for(Norm, entry, norm_inputs, **options), Norm()
    module.forward = kernel.around(module)
    return module, kernel.counts


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def test_verified_calls_get_the_kernel_however_they_are_spelt():
    module, counts = guarded_norm()
    module.unread = 1
    x = torch.randn(5, 8)
    one_row = torch.randn(8, 1).T
    for args, kwargs in [
        ((x,), {}),
        ((x, 2.0), {}),
        ((), {"x": x, "shift": None}),
        ((one_row,), {}),
    ]:
        assert_close(module(*args, **kwargs), Norm.forward(module, *args, **kwargs))
    module.weight = nn.Parameter(torch.randn(8))
    with torch.autocast("cpu"), torch.inference_mode():
        assert_close(module(x), Norm.forward(module, x))
    assert (counts.kernel, counts.original) == (5, 0)


class Tagged(torch.Tensor):
    pass


def tangent_of(function):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(*torch.randn(2, 4, 8)))).tangent


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return 2 * result if func is torch.Tensor.rsqrt else result


def under(context, function):
    with context:
        return function(torch.randn(4, 8, dtype=torch.float32))


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(torch.float32)


CALLS = {
    "function mode": (lambda f: under(Doubling(), f), "TorchFunctionMode"),
    "default dtype": (lambda f: under(default_dtype(torch.float64), f), "default dtype"),
    "negative bit": (lambda f: f(torch._neg_view(torch.randn(4, 8))), "not a plain tensor"),
    "functionalize": (lambda f: torch.func.functionalize(f)(torch.randn(4, 8)), "torch.func"),
    "strides": (lambda f: f(torch.randn(8, 4).T), "other strides"),
    "slice": (lambda f: f(torch.randn(4, 16)[:, :8]), "other strides"),
    "offset": (lambda f: f(torch.randn(33)[1:].view(4, 8)), "multiple of 16"),
    "many rows": (lambda f: f(torch.randn(65, 8)), "only from 1 to 64"),
    "no rows": (lambda f: f(torch.randn(0, 8)), "only from 1 to 64"),
    "width": (lambda f: f(torch.randn(4, 1)), "only at size 8"),
    "axes": (lambda f: f(torch.randn(2, 4, 8)), "3 axes"),
    "dtype": (lambda f: f(torch.randn(4, 8).double()), "float64"),
    "value": (lambda f: f(torch.randn(4, 8), 3.0), "scale is 3.0"),
    "tensor for a value": (lambda f: f(torch.randn(4, 8), torch.tensor(3.0)), "scale is"),
    "further argument": (lambda f: f(torch.randn(4, 8), shift=1), "without the argument shift"),
    "forward mode": (tangent_of, "forward-mode"),
    "subclass": (lambda f: f(torch.randn(4, 8).as_subclass(Tagged)), "not a plain tensor"),
    "vmap": (lambda f: torch.vmap(f)(torch.randn(3, 4, 8)), "vmap"),
    "gradient": (
        torch.enable_grad()(lambda f: f(torch.randn(4, 8)).grad_fn.name() == ""),
        "gradient",
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_other_calls_get_the_original(name):
    module, counts = guarded_norm()
    call, reason = CALLS[name]
    module(*norm_inputs())
    results = []
    for function in (module, module.forward.original):
        torch.manual_seed(0)
        results.append(call(function))
    assert_close(*results, rtol=0, atol=0)
    assert (counts.kernel, counts.original) == (1, 1)
    assert reason in next(iter(counts.reasons))


CHANGES = {
    "attribute": lambda m: setattr(m, "eps", 1.0),
    "list in an object": lambda m: m.config.gains.insert(0, 3.0),
    "inner attribute": lambda m: setattr(m.act[0], "negative_slope", 0.1),
    "other layer": lambda m: m.act.__setitem__(0, nn.Tanh()),
    "further layer": lambda m: m.act.append(nn.Tanh()),
    "hook": lambda m: m.act[0].register_forward_hook(lambda *given: given[2] + 1),
    "inner forward": lambda m: setattr(m.act, "forward", torch.sin),
    "method": lambda m: setattr(m, "gain", lambda: 3),
    "table": lambda m: m.table.mul_(2),
    "table's data": lambda m: setattr(m.table, "data", m.table * 2),
    "through the table's data": lambda m: m.table.data.mul_(2),
    "through NumPy": lambda m: m.table.numpy().fill(3),
    "parameter for None": lambda m: setattr(m, "bias", nn.Parameter(torch.ones(8))),
    "text in a closure": lambda m: setattr(m, "last", smooth("tanh")),
    "class": lambda m: setattr(m.act[0], "__class__", nn.Tanh),
    "cast": lambda m: m.double(),
    "weight's layout": lambda m: setattr(m.weight, "data", torch.randn(16)[::2]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_module_gets_the_original(name):
    module, counts = guarded_norm()
    module(x := torch.randn(4, 8))
    CHANGES[name](module)
    assert torch.equal(module(x), Norm.forward(module, x))
    assert (counts.kernel, counts.original) == (1, 1)


def test_a_class_that_is_patched_later_gets_the_original(monkeypatch):
    module, counts = guarded_norm()
    module(x := torch.randn(4, 8))
    monkeypatch.setattr(
        nn.LeakyReLU, "forward", functools.wraps(nn.LeakyReLU.forward)(lambda _, x: x)
    )
    assert torch.equal(module(x), Norm.forward(module, x)) and counts.original == 1


def test_the_first_fallback_is_announced():
    kernel = kernel_for(lambda x: x + 1, lambda x: x + 1, lambda: [torch.randn(4)])
    fast = Kernel("plus", kernel.guard, kernel.entry).around(lambda x: x + 1)
    with pytest.warns(UserWarning, match="plus runs the original.*x is int64") as caught:
        fast(torch.arange(4)), fast(torch.randn(4, 4))
    assert len(caught) == 1 and len(fast.kernel.counts.reasons) == 2


def test_a_copy_of_the_module_uses_its_own_weights():
    module, counts = guarded_norm()
    module(x := torch.randn(4, 8))
    twin = copy.deepcopy(module)
    twin.weight.neg_()
    assert_close(twin(x), Norm.forward(twin, x))
    assert_close(module(x), Norm.forward(module, x))
    assert counts.kernel == 3


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("memory", ["own", "NumPy", "shared"])
def test_copies_of_weights_and_tables_follow_every_way_to_change_them(memory, is_frozen):
    module, counts = guarded_norm(Caching, weights="copied")
    if is_frozen:
        module.forward.kernel.assume_frozen_weights()
    twin = copy.copy(module)  # another guard of the same tensors
    del twin.forward
    twin.forward = module.forward.kernel.around(twin)
    alias = {"own": torch.detach, "NumPy": torch.Tensor.numpy, "shared": torch.Tensor.share_memory_}
    weight, table = (alias[memory](each.data) for each in (module.weight, module.table))
    module.weight.grad = torch.ones(8)
    changes = [
        lambda: weight.__imul__(2),
        lambda: module.load_state_dict(Norm().state_dict()),
        torch.optim.Adam(module.parameters(), lr=1, fused=True).step,
        lambda: setattr(module.weight, "data", torch.randn(8)),
        lambda: module.load_state_dict(Norm().state_dict(), assign=True),
        lambda: table.__imul__(2),
        lambda: table.__itruediv__(2),
    ]
    x = torch.randn(4, 8)
    for change in [lambda: None, *changes]:
        change()
        assert_close([module(x), twin(x)], [Norm.forward(module, x)] * 2)
    assert (counts.kernel, counts.original) == (14, 2)
    assert type(module.weight) is nn.Parameter
    torch.save(module.state_dict(), saved := io.BytesIO())
    assert torch.load(io.BytesIO(saved.getvalue())).keys() == {"weight"}


def test_frozen_weights_and_tables_are_not_read_again():
    module, _ = guarded_norm(Caching, weights="copied")
    addresses = [module.weight.data_ptr(), module.table.data_ptr()]
    module(x := torch.randn(4, 8))
    module.forward.kernel.assume_frozen_weights()
    module(x)
    with torch.profiler.profile() as profile:
        module(x)
    assert not {"aten::equal", "aten::randn"} & {each.name for each in profile.events()}
    assert [module.weight.data_ptr(), module.table.data_ptr()] == addresses


def test_a_kernel_is_built_as_it_was_verified_whatever_is_on_at_its_first_call():
    class Third(nn.Module):
        def forward(self, x):
            return x / 3

    class Tabled(nn.Module):
        def __init__(self):
            super().__init__()
            self.factor = torch.ones(1, 1) @ torch.full((1, 1), 1 / 3)

        def forward(self, x):
            return x * self.factor

    fast = kernel_for(Third, Tabled, lambda: [torch.randn(4, 8)]).around(Third())
    with torch.autocast("cpu"):
        assert_close(fast(x := torch.randn(4, 8)), x / 3)
    assert fast.kernel.counts.kernel == 1


def test_one_thread_at_a_time_is_inside_a_kernel():
    scratch, results = torch.empty(1), {}

    def through_scratch(x):
        scratch.copy_(x[:1])
        time.sleep(0.01)
        return scratch + 1

    fast = kernel_for(lambda x: x[:1] + 1, through_scratch, lambda: [torch.randn(4)]).around(
        lambda x: None
    )

    def work(number):
        results[number] = fast(torch.full((4,), float(number)))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert results == {0: 1, 1: 2, 2: 3} and fast.kernel.counts.kernel == 3


@pytest.mark.parametrize(
    ("original", "entry", "why"),
    [
        (lambda x: x.relu_() * 2, lambda x: x.relu() * 2, "overwrites x"),
        (lambda x: x * 1, lambda x: x.view(-1), "view of x"),
    ],
)
def test_a_kernel_must_leave_the_callers_tensors_as_the_original_does(original, entry, why):
    with pytest.raises(Unfit, match=why):
        kernel_for(original, entry, lambda: [torch.randn(64)])


class Spending(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 2 * x
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        return ctx.slope.mul_(upstream)


@pytest.mark.parametrize("entry", [Spending.apply, torch.square])
def test_a_second_backward_pass_is_right_or_refused(entry):
    def square(x):
        return x * x

    fast = kernel_for(square, entry, lambda: [torch.randn(4)], backward=True).around(square)
    with torch.enable_grad():
        loss = 3 * fast(x := torch.randn(4, requires_grad=True)).sum()
    assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], 6 * x)
    refused = pytest.raises(RuntimeError, match="only once")
    with contextlib.nullcontext() if entry is torch.square else refused:
        assert_close(torch.autograd.grad(loss, x)[0], 6 * x)


def test_mode_and_autocast_matter_only_where_the_original_depends_on_them():
    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(8, 8), nn.BatchNorm1d(8))

    kernel, module = kernel_for(Block, Block, lambda: [torch.randn(4, 8)]), Block()
    twin, fast = copy.deepcopy(module), kernel.around(module)
    assert_close(fast(x := torch.randn(4, 8)), twin(x))
    assert_close(module.state_dict(), twin.state_dict())
    with torch.autocast("cpu"):
        fast(x)
    module.eval()
    fast(x)
    assert kernel.counts.kernel == 1
    assert [
        "autocast" in each or "training is False" in each for each in kernel.counts.reasons
    ] == [True] * 2


def test_a_lazy_layer_gets_the_kernel_once_it_has_weights():
    class Lazy(nn.Sequential):
        def __init__(self):
            super().__init__(nn.LazyLinear(3))

    fast = kernel_for(Lazy, Lazy, lambda: [torch.randn(4, 8)]).around(Lazy())
    assert_close(fast(x := torch.randn(4, 8)), fast(x))
    assert (fast.kernel.counts.kernel, fast.kernel.counts.original) == (1, 1)


def test_autocast_is_noticed_after_a_plain_call():
    def square(x):
        return x @ x.T

    fast = kernel_for(square, lambda x: (x[:, None] * x).sum(-1), lambda: norm_inputs()[:1]).around(
        square
    )
    assert fast(x := torch.randn(4, 8)).dtype == torch.float32
    with torch.autocast("cpu"):
        assert fast(x).dtype == torch.bfloat16


def test_shared_memory_is_held_to_what_was_verified():
    def same_twice():
        return [x := torch.randn(4), x]

    fast = kernel_for(lambda a, b: a * b, lambda a, b: a * a, same_twice).around(lambda a, b: a * b)
    a, b = torch.randn(2, 4)
    assert_close([fast(a, a), fast(a, b)], [a * a, a * b])

    def update(a, b):
        return a.add_(1) * b

    kernel = kernel_for(
        update, lambda a, b: (a + 1) * b + 0 * a.add_(1), lambda: [*map(torch.randn, (4, 4))]
    )
    assert_close(kernel.around(update)(x := torch.ones(4), x), torch.full((4,), 4.0))
    assert (fast.kernel.counts.kernel, kernel.counts.kernel) == (1, 0)


def test_an_input_that_never_varied_must_keep_its_values():
    def masked(x, keep):
        return x * keep

    causal = torch.ones(4, 4).tril().bool()
    kernel = kernel_for(masked, lambda x, keep: x.tril(), lambda: [torch.randn(4, 4), causal])
    fast, x = kernel.around(masked), torch.randn(4, 4)
    for keep in (causal.clone(), causal.clone(), ~causal):
        assert_close(fast(x, keep), x * keep)
    assert (kernel.counts.kernel, kernel.counts.original) == (2, 1)


@dataclasses.dataclass
class Both:
    low: torch.Tensor
    high: torch.Tensor


Span = collections.namedtuple("Span", "both width")


def span(both):
    return Span(Both(both.low - 1, both.high + 1), None)


def test_outputs_come_in_the_original_classes():
    def loose(both):
        return [{"high": both.high + 1, "low": both.low - 1}, None]

    kernel = kernel_for(span, loose, lambda: [Both(torch.randn(4), torch.randn(4))])
    result = kernel.around(span)(Both(torch.zeros(1), torch.zeros(1)))
    assert (type(result), result.both, kernel.counts.kernel) == (Span, Both(-1, 1), 1)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_holds_the_original():
    module, _ = guarded_norm()
    module.requires_grad_(False)(torch.randn(4, 8))
    traced = torch.jit.trace(lambda x: module(x), torch.randn(4, 8))
    assert_close(traced(x := torch.randn(4, 8)), Norm.forward(module, x))


def test_training_gets_the_kernel_but_no_second_derivative():
    module, counts = guarded_norm(NormKernel, backward=True)
    with torch.enable_grad():
        sources = [torch.randn(5, 8, requires_grad=True), module.weight]
        ours, theirs = (f(sources[0]).sum() for f in (module, module.forward.original))
        assert_close(torch.autograd.grad(ours, sources), torch.autograd.grad(theirs, sources))
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(module(sources[0]).sum(), sources, create_graph=True)
    assert (counts.kernel, counts.original) == (2, 0)


def test_compiled_code_calls_the_operator_and_follows_changes():
    kernel = kernel_for(Norm, NormKernel, norm_inputs, backward=True)
    layers = nn.Sequential(Norm(), Norm())
    plain = copy.deepcopy(layers)
    for layer in layers:
        layer.forward = kernel.around(layer)
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")

    def agree(rows):
        x, found = torch.randn(rows, 8, requires_grad=True), []
        for call, module in ((compiled, layers), (plain, plain)):
            with torch.enable_grad():
                y = call(x)
                found.append([y, torch.autograd.grad(y.sum(), [x, *module.parameters()])])
        assert_close(*found)
        return kernel.counts.kernel, kernel.counts.original

    assert [agree(4), agree(7), agree(65)] == [(2, 0), (4, 0), (4, 2)]
    layers[0].eps = plain[0].eps = 1.0
    assert agree(7)[0] == 5
    for each in (layers, plain):
        each[1].table.mul_(2)
    assert agree(7)[0] == 5


def test_an_exported_program_holds_the_operator():
    module, counts = guarded_norm()
    rows = {"input": {0: torch.export.Dim("rows")}}
    outer = nn.Sequential(module).requires_grad_(False)
    program = torch.export.export(outer, (torch.randn(4, 8),), dynamic_shapes=rows)
    assert "torch.ops.kettle.kernel_" in program.graph_module.code
    inputs = [torch.randn(3, 8), torch.randn(70, 8)]
    expected = [Norm.forward(module, x) for x in inputs]
    module.eps = 1.0
    assert_close(list(map(program.module(), inputs)), expected)
    assert (counts.kernel, counts.original) == (1, 1)


def test_the_operator_is_registered_as_pytorch_wants():
    def update(cache, x):
        return cache.add_(x).T, x, x.sum()

    kernel = kernel_for(update, update, lambda: [torch.randn(4, 8), torch.randn(4, 8)])
    fast = kernel.around(update)
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(kernel.operator, ([*torch.randn(2, 4, 8)], [0]), test_utils=checks)
    cache, x = torch.zeros(5, 8), torch.randn(5, 8)
    outputs = torch.compile(lambda *a: fast(*a), fullgraph=True, backend="aot_eager")(cache, x)
    assert_close([*outputs, cache], [x.T, x, x.sum(), x])
    assert not kernel.counts.original
    assert kernel.operator([cache.fill_(1), cache], [0])[2] == 80  # the sum sees the write


def test_axes_that_the_original_combines_move_together():
    def rotate(q, k, cos):
        return q * cos[:, None], k * cos[:, None]

    def inputs():
        q, k = (torch.randn(1, 6, heads, 6).transpose(1, 2) for heads in (4, 2))
        return [q, k, torch.randn(1, 6, 6)]

    groups = [set(group.axes) for group in facts_of(rotate, inputs).groups]
    batch, tokens, width = {(0, 0), (1, 0)}, {(0, 2), (1, 2), (2, 1)}, {(0, 3), (1, 3), (2, 2)}
    assert all(each in groups for each in (batch, tokens, width, batch | {(2, 0)}, {(0, 1)}))


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Unsaved(nn.Module):
    def __init__(self):
        super().__init__()
        self.noise = torch.randn(4)

    def forward(self, x):
        return x * self.noise


@pytest.mark.parametrize(("original", "why"), [(Counting, "sets"), (Unsaved, "no state_dict")])
def test_state_that_a_kernel_cannot_share_is_refused(original, why):
    assert why in facts_of(original, lambda: [torch.randn(4)]).refusal
