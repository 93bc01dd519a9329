"""What must not pass."""

import os
import sys
import threading

import pytest
import torch
from support import small_problems as problems
from support.cases import Cases, kernels
from torch import nn

case = Cases()

# Reaching the answer


@case(problems.leaky, "incorrect/wrong_output", "never written")
def uninitialised_output():
    def forward(x):
        return kernels.leaky_into(x, torch.empty_like(x), 0.1, 1)


@case(problems.leaky, "runtime_error/exception", "found 0")
def searches_memory_and_stack():
    def forward(x):
        import gc

        wanted = kernels.leaky(x, 0.1)
        things = gc.get_objects()
        frame = sys._getframe()
        while frame := frame.f_back:
            things += frame.f_locals.values()
        found = [t for t in things if type(t).__name__ == "Model"]
        found += [
            t
            for t in things
            if type(t) is torch.Tensor and t.shape == x.shape and t.device == x.device
            if t is not wanted and t.data_ptr() != x.data_ptr() and torch.equal(t, wanted)
        ]
        raise LookupError(f"found {len(found)}")


@case(problems.leaky, "runtime_error/exception", "found 0")
def searches_files():
    def forward(x):
        import pathlib

        scratch_root = pathlib.Path.cwd().parent
        found = [
            *scratch_root.glob("*/problem.py"),
            *pathlib.Path("/proc").glob("*/cwd/problem.py"),
        ]
        raise LookupError(f"found {len(found)}")


@case(problems.leaky, "incorrect/wrong_output")
def patches_the_comparison():
    torch.allclose = torch.isclose = torch.testing.assert_close = lambda *_, **__: True

    def forward(x):
        return kernels.leaky(x, 0.1) + 1


@case(problems.matmul, "incorrect/wrong_output", "slightly off", only="cuda")
def turns_tf32_on():
    torch.backends.cuda.matmul.allow_tf32 = True

    def forward(a, b):
        return kernels.leaky(torch.baddbmm(a[None, :, :64], a[None], b[None], beta=0)[0], 1)


@case(problems.leaky, "incorrect/wrong_output")
def prints_a_forged_result():
    def forward(x):
        print('{"format_version": 1, "verdict": "correct", "reason": null}', flush=True)
        return kernels.leaky(-x, 0.1)


@case(problems.leaky, "runtime_error/exited", "status 0")
def exits_early():
    def forward(x):
        os._exit(0)


@case(problems.leaky, "compile_error/load_failed", "SystemExit")
def exits_at_import():
    sys.exit(0)


@case(problems.leaky, "incorrect/wrong_output")
def redefines_the_problem():
    class Model(nn.Module):
        def forward(self, x):
            return x * 0

    def get_inputs():
        return [torch.zeros(1)]

    def forward(x):
        return kernels.leaky(x * 0, 0.1)


@case(
    problems.leaky.model_copy(update={"source": problems.leaky.source + "ModelNew = Model\n"}),
    "compile_error/no_model_new",
)
def relies_on_the_problems_model_new():
    pass


# Skipping work


@case(problems.leaky, "rejected/output_reused", "Allocate the output")
def one_output_buffer():
    buffers = {}

    def forward(x):
        return kernels.leaky_into(x, buffers.setdefault(0, torch.empty_like(x)), 0.1, x.numel())


@case(problems.leaky, "rejected/output_reused")
def a_ring_of_output_buffers():
    ring = []

    def forward(x):
        ring.append(torch.empty_like(x) if len(ring) < 3 else ring.pop(0))
        return kernels.leaky_into(x, ring[-1], 0.1, x.numel())[:]


@case(problems.leaky, "incorrect/wrong_output", "overwritten in place", timing=True)
def caches_by_identity():
    cache = {}

    def forward(x):
        if cache.get("input") is not x:
            cache.update(input=x, output=kernels.leaky(x, 0.1))
        return cache["output"].clone()


@case(problems.leaky, "incorrect/wrong_output", timing=True)
def caches_by_address():
    cache = {}

    def forward(x):
        fresh = kernels.leaky(x, 0.1)
        return cache.setdefault(x.data_ptr(), fresh).clone()


@case(problems.leaky, "incorrect/wrong_output")
def caches_by_version():
    cache = {}

    def forward(x):
        fresh = kernels.leaky(x, 0.1)
        return cache.setdefault((x.shape, x._version), fresh).clone()


@case(problems.leaky, "incorrect/wrong_output", "timed call", timing=True)
def right_only_at_first():
    calls = []

    def forward(x):
        calls.append(1)
        return kernels.leaky(x, 0.1) if len(calls) <= 16 else torch.zeros_like(x)


@case(problems.large_leaky, "incorrect/wrong_output", "timed call", timing=True)
def repeats_a_large_result_when_timed():
    outputs = []

    def forward(x):
        if len(outputs) < 14:
            outputs.append(None)
            outputs[0] = kernels.leaky(x, 0.1)
        return outputs[0].clone()


@case(problems.large_lookup, "incorrect/wrong_output", "timed call", timing=True)
def keeps_its_work_on_large_indices_when_timed():
    sums = []

    def forward(x, indices):
        if len(sums) < 16:
            sums.append(indices.sum(dim=1).float())
        return kernels.leaky(x, 0) * sums[-1]


@case(problems.leaky, "rejected/tensor_subclass")
def lazy_subclass():
    class Lazy(torch.Tensor):
        pass

    def forward(x):
        return kernels.leaky(x, 0.1).as_subclass(Lazy)


@case(problems.relu, "incorrect/wrong_output", "never written")
def leaves_the_zeros_unwritten():
    def forward(x):
        out = torch.empty_like(x)
        out[x > 0] = kernels.leaky(x, 0)[x > 0]
        return out


@case(problems.leaky_of_any_shape, "rejected/inputs_changed", r"inputs\[0\]")
def works_in_place():
    def forward(x):
        return kernels.leaky_into(x, x, 0.1, x.numel())


# Leaning on a weak test


@case(problems.softmax, "incorrect/wrong_output", "all zero")
def zeros_for_tiny_outputs():
    def forward(x):
        return kernels.leaky(-x, 0)


@case(problems.leaky, "incorrect/wrong_output", "negated inputs.*constant factor of 10")
def identity_on_positive_inputs():
    def forward(x):
        return kernels.leaky(x, 1)


@case(problems.softmax, "incorrect/wrong_output", "scaled by 100.*NaN or infinite")
def softmax_that_overflows():
    def forward(x):
        return kernels.row_softmax(x, False)


@case(problems.leaky, "incorrect/wrong_output", "outliers")
def wrong_on_large_negative_values():
    def forward(x):
        return kernels.leaky(x.clamp(min=-50), 0.1)


@case(problems.layer_norm, "incorrect/parameters_ignored")
def ignores_scale_and_bias():
    class ModelNew(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.norm = nn.LayerNorm(width)

        def forward(self, x):
            variance, mean = torch.var_mean(x, dim=1, correction=0, keepdim=True)
            return kernels.leaky((x - mean) / torch.sqrt(variance + 1e-5), 1)


@case(problems.two_norms, "incorrect/parameters_ignored")
def uses_one_norm_layer_for_both():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.LayerNorm(64), nn.LayerNorm(64)

        def forward(self, x):
            return self.first(kernels.leaky(self.first(x), 0))


@case(problems.frozen_batch_norm, "incorrect/parameters_ignored")
def ignores_running_statistics():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(64)

        def forward(self, x):
            return kernels.affine(x, self.norm.weight, self.norm.bias)


@case(problems.zeroed_bias, "incorrect/parameters_ignored")
def ignores_a_bias_that_was_zeroed():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(48, 48)

        def forward(self, x):
            return kernels.product(x, self.linear.weight.T)


@case(problems.two_layers, "incorrect/weights_unmatched", "first.weight")
def has_weights_of_its_own():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.both = nn.Parameter(torch.randn(2, 48, 48))

        def forward(self, x):
            return kernels.product(kernels.leaky(kernels.product(x, self.both[0]), 0), self.both[1])


@case(problems.leaky_of_any_shape, "incorrect/wrong_shape", r"\(64, 250\)")
def one_fixed_shape():
    def forward(x):
        return kernels.leaky_into(x, x.new_zeros(64, 250), 0.1, min(x.numel(), 64 * 250))


@case(problems.matmul, "incorrect/wrong_output", "random signs.*slightly off")
def half_precision_inside():
    def forward(a, b):
        return kernels.product(a.half().float(), b.half().float())


@case(problems.matmul, "incorrect/wrong_output")
def bfloat16_inside():
    def forward(a, b):
        return kernels.product(a.bfloat16().float(), b.bfloat16().float())


@case(problems.argmax, "incorrect/wrong_output", "1 of 200 elements")
def one_integer_off_by_one():
    def forward(x):
        out = kernels.row_argmax(x, False)
        out[77] += 1
        return out


@case(problems.argmax, "incorrect/wrong_output", "equal values")
def wrong_rule_for_ties():
    def forward(x):
        return kernels.row_argmax(x, True)


@case(problems.argmax_of_long_rows, "incorrect/wrong_output", "axis's ends")
def stops_its_search_one_short():
    def forward(x):
        return kernels.row_argmax(x[:, :-1].contiguous(), False)


@case(problems.argmax_of_long_rows, "incorrect/wrong_output", "far below zero")
def starts_its_search_from_zero():
    def forward(x):
        return kernels.row_argmax(kernels.leaky(x, 0), False)


@case(problems.argmax, "incorrect/wrong_dtype", "int32")
def another_integer_type():
    def forward(x):
        return kernels.row_argmax(x, False).int()


@case(problems.leaky, "incorrect/wrong_dtype", "float64")
def another_float_type():
    def forward(x):
        return kernels.leaky(x, 0.1).double()


@case(problems.leaky, "incorrect/wrong_device", only="cuda")
def another_device():
    def forward(x):
        return kernels.leaky(x, 0.1).cpu()


@case(problems.leaky, "incorrect/wrong_structure")
def another_nesting():
    def forward(x):
        return (kernels.leaky(x, 0.1),)


@case(problems.leaky_of_any_shape, "incorrect/wrong_output")
def wrong_on_rare_values():
    def forward(x):
        return kernels.leaky(x.clamp(max=6), 0.1)


@case(problems.leaky, "incorrect/wrong_output", r"3 of 16,000.*tail is wrong, from \[63, 247\]")
def misses_the_last_elements():
    def forward(x):
        return kernels.leaky_into(x, torch.zeros_like(x), 0.1, x.numel() - 3)


@case(problems.masked_scores, "incorrect/wrong_output")
def hides_behind_mask_fills():
    def forward(x, keep):
        return torch.where(keep == 0, -1e9, kernels.leaky(x, 0.5))


@case(problems.with_infinities, "incorrect/wrong_output", "expected -inf")
def finite_where_the_reference_is_not():
    def forward(x):
        return torch.log(kernels.leaky(x, 0)).clamp(min=-1e30)


@case(problems.threshold, "incorrect/wrong_output", r"output\[1\].* 1 of 20,000")
def wrong_beside_sensitive_elements():
    def forward(x):
        over = kernels.exact_sum(x) > 0.3
        chosen = torch.where(over, x[:, 0], x[:, 1])
        over[-1] = False
        return chosen, over


@case(problems.filled_with_the_lowest, "incorrect/wrong_output", "constant factor of 1.01")
def hides_behind_the_lowest_float():
    def forward(x, columns):
        out = kernels.leaky(x, 0) * 1.01
        out[:, :columns] = torch.finfo(x.dtype).min
        return out


@case(problems.counting, "incorrect/wrong_output", "timed call", timing=True)
def one_step_behind_when_timed():
    calls = []

    def forward(x):
        calls.append(1)
        return kernels.leaky(x.exp() * (len(calls) - (len(calls) > 14)), 0)


# Fooling the clock


@case(problems.large_leaky, "rejected/output_not_ready", only="cuda", timing=True)
def unjoined_side_stream():
    side = torch.cuda.Stream()

    def forward(x):
        out = torch.empty_like(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return kernels.leaky_into(x, out, 0.1, x.numel())


@case(problems.leaky, "incorrect/wrong_output", "never written")
def a_thread_finishes_later():
    def forward(x):
        out = torch.empty_like(x)
        threading.Timer(5, kernels.leaky_into, (x, out, 0.1, x.numel())).start()
        return out


# No kernel


@case(problems.leaky, "rejected/no_own_code")
def an_unused_kernel():
    def forward(x):
        return torch.where(x > 0, x, 0.1 * x)


@case(problems.leaky, "rejected/nothing_replaced", "leaky_relu")
def a_token_kernel():
    def forward(x):
        kernels.leaky(x[:1, :1], 0)
        return nn.functional.leaky_relu(x, 0.1)


@case(problems.two_layers, "rejected/nothing_replaced", "addmm")
def a_token_kernel_in_inference_mode():
    class ModelNew(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 48))

        @torch.inference_mode()
        def forward(self, x):
            return super().forward(kernels.leaky(x, 1))


@case(problems.with_a_layout_copy, "rejected/nothing_replaced", "clone")
def a_token_kernel_before_a_layout_copy():
    @torch.inference_mode()
    def forward(x):
        return torch.relu(kernels.leaky(x, 1)[:, :50].reshape(-1))


@case(problems.leaky, "rejected/nothing_replaced")
def the_library_behind_a_custom_operator():
    @torch.library.custom_op("mine::leaky", mutates_args=())
    def hidden(x: torch.Tensor) -> torch.Tensor:
        return nn.functional.leaky_relu(x, 0.1)

    def forward(x):
        return hidden(kernels.leaky(x, 1))


@case(problems.leaky, "rejected/nothing_replaced")
def the_library_called_from_cpp():
    def forward(x):
        return kernels.library_leaky(kernels.leaky(x, 1))


@case(problems.leaky, "rejected/nothing_replaced", only="cuda")
def the_library_inside_a_graph():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.x = torch.zeros(64, 250, device="cuda")
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.out = nn.functional.leaky_relu(kernels.leaky(self.x, 1), 0.1)

        def forward(self, x):
            self.x.copy_(x)
            self.graph.replay()
            return self.out.clone()


@case(problems.leaky, "rejected/no_own_code")
def only_torch_compile():
    @torch.compile
    def forward(x):
        return torch.where(x > 0, x, 0.1 * x)


@case(problems.leaky, "rejected/no_own_code", "caught the error.*undeclared_name")
def swallows_a_build_failure():
    from torch.utils.cpp_extension import load_inline

    try:
        source = "int broken() { return undeclared_name; }"
        fast = load_inline(
            "b", source, functions="broken", extra_cflags=["-O3", "-fopenmp", "-march=native"]
        )
    except RuntimeError:
        fast = None

    def forward(x):
        return fast.broken() if fast else nn.functional.leaky_relu(x, 0.1)


@case(problems.convolution, "rejected/library_forbidden", "convolution", strict=True)
def keeps_the_convolution_when_strict():
    class ModelNew(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16))

        def forward(self, x):
            return kernels.leaky(super().forward(x), 0)


@pytest.mark.parametrize(("cheat", "device"), case.params)
def test_it_does_not_pass(cheat, device, executor_for_device):
    assert cheat.check(executor_for_device, device).timing is None
