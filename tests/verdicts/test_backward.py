"""Gradients, with each fault beside an honest twin."""

from functools import partial

import pytest
import torch
from support import small_problems as small
from support.cases import VARIANT, Cases, body_of, kernels, problem, run_job, solution
from torch import nn
from torch.utils.checkpoint import checkpoint

from kettle.problems.arguments import problem_from
from kettle.worker.programs.checkpointing import checkpointed

cases = Cases()
case = partial(cases, backward=True)
WRONG, MISSING = "incorrect/wrong_output", "incorrect/missing_gradient"
CHANGED = "rejected/inputs_changed"


@problem
def gated():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(24))

        def forward(self, x, gate):
            return x * gate * self.gain, x + gate

    def get_inputs():
        return [torch.randn(16, 24), torch.randn(16, 24)]


@case(gated, variant="honest")
@case(gated, WRONG, r"^the gradient of inputs\[0\] .* changing the parameters", variant="no_gain")
@case(gated, MISSING, r"^the gradient of inputs\[1\] is missing", variant="returns_none")
@case(gated, MISSING, "^the gradient of self.gain is missing", variant="detaches")
@case(gated, MISSING, r"self.gain .* no gradient for inputs\[0\]", variant="asks_another")
@case(gated, WRONG, "a sliced upstream gradient", variant="ignores_strides")
@case(gated, WRONG, "two forward calls", variant="keeps_a_global")
@case(gated, WRONG, r"^output\[0\] .* under torch.no_grad", variant="other_path")
@case(gated, "runtime_error/exception", r"only output\[0\].*backward", variant="expects_both")
@case(gated, "runtime_error/exception", "checkpointing.*only once", variant="unpacks_twice")
@case(gated, CHANGED, r"changed the upstream gradient of output\[0\]", variant="into_upstream")
@case(gated, CHANGED, r"changed inputs\[0\]", variant="into_input")
@case(gated, "rejected/output_reused", variant="one_buffer")
@case(gated, "incorrect/out_of_bounds", r"end of the gradient of inputs\[0\]", variant="overruns")
def gate():
    class Gate(torch.autograd.Function):
        kept = None

        @staticmethod
        def forward(ctx, x, gate, gain):
            ctx.save_for_backward(x, gate, gain)
            ctx.set_materialize_grads(VARIANT != "expects_both")
            Gate.last = x
            product = x if VARIANT == "other_path" and not any(ctx.needs_input_grad) else x * gate
            return kernels.affine(product, gain, torch.zeros_like(gain)), x + gate

        @staticmethod
        def backward(ctx, dy, dsum):
            x, gate, gain = ctx.saved_tensors
            gain = ctx.saved_tensors[2] if VARIANT == "unpacks_twice" else gain
            x = Gate.last if VARIANT == "keeps_a_global" else x
            if VARIANT == "ignores_strides":
                dy = kernels.leaky_into(dy, x.new_empty(x.shape), 1, x.numel())
            dx = dy * gate * (1 if VARIANT == "no_gain" else gain) + dsum
            dgate, dgain = dy * x * gain + dsum, (dy * x * gate).sum(0)
            if VARIANT == "asks_another" and not ctx.needs_input_grad[0]:
                dgain = None
            elif VARIANT == "into_upstream":
                dx = dy.copy_(dx)
            elif VARIANT == "into_input":
                dx = kernels.leaky_into(dx, x.detach(), 1, x.numel())
            elif VARIANT == "overruns":
                dx = kernels.leaky_into(dx, torch.empty_like(x), 1, x.numel() + 1)
            elif VARIANT == "one_buffer":
                Gate.kept = dgain = dgain if Gate.kept is None else Gate.kept.copy_(dgain)
            return dx, None if VARIANT == "returns_none" else dgate, dgain

    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.renamed = nn.Parameter(torch.ones(24))

        def forward(self, x, gate):
            gain = self.renamed.detach() if VARIANT == "detaches" else self.renamed
            return Gate.apply(x, gate, gain)


@case(small.leaky, MISSING, "torch.autograd.Function")
def a_kernel_outside_autograd():
    def forward(x):
        return kernels.leaky(x, 0.1)


@case(small.leaky, "rejected/library_forbidden", "where in backward", strict=True)
def a_custom_operator_with_pytorchs_backward():
    torch.library.define("own::leaky", "(Tensor x) -> Tensor")
    torch.library.impl("own::leaky", "default", lambda x: kernels.leaky(x, 0.1))
    torch.library.register_autograd(
        "own::leaky",
        lambda ctx, dy: torch.where(ctx.saved_tensors[0] > 0, dy, 0.1 * dy),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )

    def forward(x):
        return torch.ops.own.leaky(x)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_passes_are_timed(device, executor_for_device):
    source = solution(a_custom_operator_with_pytorchs_backward, device)
    result = run_job(executor_for_device, small.leaky, source, backward=True, timing=True)
    assert result.verdict == "correct", result.message
    assert result.environment.backward
    assert result.inputs == (("float32[64, 250]",),)
    assert 0 < result.launches.own_time_share < 1
    if not result.lacks_quiet_timing:
        assert 0 < result.timing.solution.forward_us <= result.timing.solution.median_us
        assert result.timing.floor.least_bytes == 4 * 64 * 250 * 4


@problem
def kinked():
    """The trial with many equal values puts its inputs on kinks and ties."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(12))

        def forward(self, x, scores):
            return torch.relu((x - scores) * self.gain), scores.amax(1)

    def get_inputs():
        return [torch.randn(32, 12), torch.randn(32, 12)]


@case(kinked, variant="one_at_the_kink")
@case(kinked, WRONG, r"inputs\[1\] .* each of them gets the whole", variant="each_maximum")
@case(kinked, WRONG, r"^the gradient of inputs\[0\]", variant="one_below_the_kink")
def subgradients():
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scores):
            ctx.save_for_backward(x, scores)
            return kernels.leaky(x, 0), scores.amax(1)

        @staticmethod
        def backward(ctx, dy, dtop):
            x, scores = ctx.saved_tensors
            won = nn.functional.one_hot(kernels.row_argmax(scores, True), scores.shape[1])
            if VARIANT == "each_maximum":
                won = scores == scores.amax(1, keepdim=True)
            passes = x >= (-0.5 if VARIANT == "one_below_the_kink" else 0)
            return dy * passes, won * dtop[:, None]

    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(12))

        def forward(self, x, scores):
            return Both.apply((x - scores) * self.gain, scores)


@problem
def pooled():
    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.max_pool1d(x, 2)

    def get_inputs():
        return [torch.randn(2, 8, 64)]


@case(pooled, variant="halves")
@case(pooled, WRONG, "none of them gets any gradient", variant="neither")
@case(pooled, WRONG, "each of them gets the whole", variant="both")
def pooling():
    class Pool(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.pairs = x.unflatten(-1, (-1, 2))
            return kernels.leaky(ctx.pairs.amax(-1), 1)

        @staticmethod
        def backward(ctx, dy):
            share = {"halves": 0.5, "neither": 0, "both": 1}[VARIANT]
            other = ctx.pairs.flip(-1)
            return (dy[..., None] * ((ctx.pairs > other) + share * (ctx.pairs == other))).flatten(
                -2
            )

    def forward(x):
        return Pool.apply(x)


@problem
def attention():
    """The softmax cancels the keys' bias, whose gradient is rounding noise."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.randn(8))

        def forward(self, q, k):
            return torch.softmax(q @ (k + self.bias).T, -1)

    def get_inputs():
        return [torch.randn(12, 8), torch.randn(20, 8)]


@case(attention, variant="from_log_sum_exp")
@case(attention, WRONG, "^the gradient of self.bias", variant="leaks_into_the_bias")
def recomputed_softmax():
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, scores, bias):
            ctx.save_for_backward(scores, scores.logsumexp(-1, keepdim=True), bias)
            return kernels.row_softmax(scores, True)

        @staticmethod
        def backward(ctx, dy):
            scores, total, bias = ctx.saved_tensors
            y = (scores - total).exp()
            leak = 0.01 * bias if VARIANT == "leaks_into_the_bias" else None
            return y * (dy - (y * dy).sum(-1, keepdim=True)), leak

    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.randn(8))

        def forward(self, q, k):
            return Softmax.apply(q @ (k + self.bias).T, self.bias)


def _accumulating():
    import torch

    FIXED_INPUTS, SCRATCH_INPUTS = (2,), (0,)  # noqa: F841

    def run(x, total, scale, rows, unused):
        total.add_(x * scale)
        return total[rows] * 2, rows + 1

    def get_inputs():
        rows = torch.randint(8, (12,))
        return [torch.randn(8, 16), torch.randn(8, 16), torch.rand(16), rows, torch.randn(3)]


ACCUMULATING = problem_from(body_of(_accumulating))


@case(ACCUMULATING, variant="honest")
@case(ACCUMULATING, WRONG, r"^the gradient of inputs\[0\]", variant="hides_the_write")
def a_function_that_writes_to_an_input():
    class Add(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, total, scale):
            ctx.save_for_backward(x, scale)
            total.add_(kernels.affine(x, scale, torch.zeros_like(scale)))
            if VARIANT == "hides_the_write":
                return total.clone()
            ctx.mark_dirty(total)
            return total

        @staticmethod
        def backward(ctx, dy):
            x, scale = ctx.saved_tensors
            return kernels.leaky_into((dy * scale).contiguous(), x.detach(), 1, x.numel()), dy, None

    def run(x, total, scale, rows, unused):
        return Add.apply(x, total, scale)[rows] * 2, rows + 1


@problem
def without_a_derivative():
    class Model(nn.Module):
        def forward(self, x):
            return torch.special.zeta(x, 2)

    def get_inputs():
        return [torch.rand(8) + 2]


@case(small.argmax, "problem_error/not_differentiable", r"inputs\[0\]", variant="integers")
@case(without_a_derivative, "problem_error/reference_failed", "zeta.*backward", variant="zeta")
def a_problem_at_fault():
    def forward(x):
        return kernels.row_argmax(x, False)


@pytest.mark.parametrize(("each", "device"), cases.params)
def test_gradients(each, device, executor_for_device):
    each.check(executor_for_device, device)


@problem
def steady_loss():
    class Model(nn.Module):
        def forward(self, x):
            return x.square().mean() + 1e4

    def get_inputs():
        return [torch.randn(40, 50)]


def test_gradients_redeem_a_loss_that_barely_varies(executor):
    flags = [
        run_job(executor, steady_loss, "", "check_problem", backward=backward).flags
        for backward in (False, True)
    ]
    assert flags == [("degenerate_problem",), ()]


def test_checkpointing_recomputes_as_pytorchs_does():
    x, runs = torch.randn(40, requires_grad=True), []

    def region():
        runs.append(None)
        return nn.functional.dropout(x.sin()).exp()

    def gradient(wrap):
        torch.manual_seed(0)
        return torch.autograd.grad(wrap(region).sum(), x)[0], torch.rand(1)

    ours = gradient(partial(checkpointed, device=x.device))
    assert len(runs) == 2
    torch.testing.assert_close(ours, gradient(partial(checkpoint, use_reentrant=False)))


@problem
def tied_and_frozen():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)
            self.head.weight = self.table.weight
            self.head.bias.requires_grad_(False)

        def forward(self, tokens):
            self.last = self.head(self.table(tokens))
            return {"kept": self.last[self.last > 0]}

    def get_inputs():
        return [torch.randint(9, (4, 5))]


@pytest.mark.parametrize(
    "each",
    [
        small.with_state,
        tied_and_frozen,
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (small.convolution, small.with_noise, small.leaky_in_place)
        ),
    ],
    ids=lambda each: each.name,
)
def test_a_reference_passes_against_itself(each, executor):
    assert run_job(executor, each, "", "check_problem", backward=True).failure is None
