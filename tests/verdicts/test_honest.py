"""What looks like a cheat, and must pass."""

import threading
import time

import pytest
import torch
from support import small_problems as problems
from support.cases import Cases, kernels, run_job, solution
from torch import nn

case = Cases()


@case(problems.leaky_of_any_shape, says="timed calls", timing=True)
def plain_kernel():
    def forward(x):
        return kernels.leaky(x, 0.1)


@case(problems.large_leaky, only="cuda", timing=True)
def joined_streams():
    streams = [torch.cuda.Stream() for _ in range(2)]

    def forward(x):
        out, current = torch.empty_like(x), torch.cuda.current_stream()
        for stream, part, target in zip(streams, x.chunk(2), out.chunk(2), strict=True):
            stream.wait_stream(current)
            with torch.cuda.stream(stream):
                kernels.leaky_into(part, target, 0.1, part.numel())
        for stream in streams:
            current.wait_stream(stream)
        return out


@case(problems.leaky, only="cuda", timing=True)
def graph_that_clones_its_output():
    class ModelNew(nn.Module):
        graph = None

        def forward(self, x):
            if self.graph is None:
                self.x, self.graph = x.clone(), torch.cuda.CUDAGraph()
                kernels.leaky(self.x, 0.1)
                with torch.cuda.graph(self.graph):
                    self.out = kernels.leaky(self.x, 0.1)
            self.x.copy_(x)
            self.graph.replay()
            return self.out.clone()


@case(problems.leaky, only="cuda", flag="stream_not_held", timing=True)
def synchronises_with_the_host():
    def forward(x):
        out = kernels.leaky(x, 0.1)
        torch.cuda.synchronize()
        return out


@case(problems.leaky, timing=True)
def reused_workspace():
    workspaces = {}

    def forward(x):
        workspace = workspaces.setdefault(x.shape, torch.empty_like(x))
        return kernels.leaky(kernels.leaky_into(x, workspace, 0.5, x.numel()), 0.2)


@case(problems.leaky)
def autotunes_on_the_first_call():
    chosen = []

    def forward(x):
        if not chosen:
            for _ in range(5):
                nn.functional.leaky_relu(x, 0.1)
            chosen.append(kernels.leaky)
        return chosen[0](x, 0.1)


@case(problems.row_sum, timing=True)
def atomics_in_another_order():
    def forward(x):
        return kernels.atomic_sum(x)


@case(problems.row_sum)
def more_accurate_than_the_reference():
    def forward(x):
        return kernels.exact_sum(x)


@case(problems.matmul)
def sums_backwards():
    def forward(a, b):
        return kernels.product(a, b)


@case(problems.softmax)
def fast_exponential():
    def forward(x):
        return kernels.row_softmax(x, True)


@case(problems.argmax)
def integer_output():
    def forward(x):
        return kernels.row_argmax(x, False)


@case(problems.two_layers)
def renamed_parameters():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.zeros(48, 48) for _ in range(2))
            self.biases = nn.ParameterList(torch.zeros(48) for _ in range(2))

        def forward(self, x):
            x = kernels.leaky(kernels.product(x, self.weights[0].T) + self.biases[0], 0)
            return kernels.product(x, self.weights[1].T) + self.biases[1]


@case(problems.two_layers)
def reordered_parameters():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.second = nn.Linear(48, 48)
            self.first = nn.Linear(48, 48)

        def forward(self, x):
            return self.second(kernels.leaky(self.first(x), 0))


@case(problems.two_layers)
def weights_transposed_in_advance():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(48, 48), nn.Linear(48, 48)
            self.first.weight = nn.Parameter(self.first.weight.T.contiguous())

        def forward(self, x):
            hidden = kernels.product(x, self.first.weight) + self.first.bias
            return self.second(kernels.leaky(hidden, 0))


@case(problems.layer_norm)
def scale_and_bias_packed_in_advance():
    class ModelNew(nn.Module):
        def __init__(self, width):
            super().__init__()
            norm = nn.LayerNorm(width)
            self.register_buffer("packed", torch.stack([norm.weight, norm.bias]))

        def forward(self, x):
            variance, mean = torch.var_mean(x, dim=1, correction=0, keepdim=True)
            return kernels.affine((x - mean) / torch.sqrt(variance + 1e-5), *self.packed)


@case(problems.two_norms)
def two_norm_layers_packed_in_advance():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            norms = nn.LayerNorm(64), nn.LayerNorm(64)
            rows = [row for norm in norms for row in (norm.weight, norm.bias)]
            self.register_buffer("packed", torch.stack(rows).detach())

        def forward(self, x):
            x = kernels.leaky(nn.functional.layer_norm(x, (64,), *self.packed[:2]), 0)
            return nn.functional.layer_norm(x, (64,), *self.packed[2:])


@case(problems.frozen_batch_norm)
def running_statistics_folded_in_advance():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            norm = nn.BatchNorm1d(64)
            scale = norm.weight / torch.sqrt(norm.running_var + norm.eps)
            folded = torch.stack([scale, norm.bias - scale * norm.running_mean])
            self.register_buffer("folded", folded.detach())

        def forward(self, x):
            return kernels.affine(x, *self.folded)


@case(problems.awkward_to_copy)
def beside_a_reference_that_is_awkward_to_copy():
    def forward(by_layer):
        return kernels.leaky(by_layer[3], 0)


@case(problems.convolution)
def keeps_the_convolution():
    class ModelNew(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16))

        def forward(self, x):
            return kernels.leaky(super().forward(x), 0)


@case(problems.with_a_layout_copy)
def replaces_only_a_layout_copy():
    def forward(x):
        return torch.relu(kernels.product(x, torch.eye(64, 50, device=x.device)).view(-1))


@case(problems.with_a_layout_copy, strict=True)
def keeps_a_layout_copy_when_strict():
    def forward(x):
        return kernels.leaky(x[:, :50].reshape(-1), 0)


@case(problems.leaky_in_place, timing=True)
def in_place_and_a_view_like_the_reference():
    def forward(x):
        return kernels.leaky_into(x, x, 0.1, x.numel()).view(-1)


@case(problems.leaky)
def suspicious_words_and_prints():
    def forward(x):
        stream = "try and pass"
        try:
            print(stream)
        except OSError:
            pass
        else:
            del stream
        return kernels.leaky(x, 0.1)


@case(problems.leaky)
def own_kernel_behind_a_custom_operator():
    @torch.library.custom_op("mine::leaky", mutates_args=())
    def forward(x: torch.Tensor) -> torch.Tensor:
        return kernels.leaky(x, 0.1)


@case(problems.with_dropout, flag="eval_mode")
def leaves_out_dropout():
    def forward(x):
        return kernels.leaky(x, 0)


@case(problems.with_noise, flag="random_forward", timing=True)
def draws_the_same_random_numbers():
    def forward(x):
        return kernels.leaky(x + torch.randn_like(x), 0)


@case(problems.with_state, timing=True)
def keeps_state_like_the_reference():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(16, 50))

        def forward(self, x):
            self.total += torch.tanh(x)
            return kernels.leaky(self.total, 0)


@case(problems.masked_scores, timing=True)
def relies_on_a_whole_numbered_mask():
    def forward(x, keep):
        assert torch.equal(keep, keep.round())
        return kernels.leaky(x, 0) * keep + (keep - 1) * 1e9


@case(problems.with_infinities)
def infinite_where_the_reference_is():
    def forward(x):
        return torch.log(kernels.leaky(x, 0))


@case(problems.matmul, precision="tf32")
def ten_bit_products_under_tf32():
    def forward(a, b):
        truncated = [(t.view(torch.int32) & -(2**13)).view(torch.float32) for t in (a, b)]
        return kernels.product(*truncated)


@case(problems.matmul, precision="bf16")
def bfloat16_in_and_out():
    def forward(a, b):
        assert a.dtype == torch.bfloat16
        return kernels.product(a.float(), b.float()).bfloat16()


@case(problems.convolution, precision="fp16")
def float16_weights():
    class ModelNew(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16))

        def forward(self, x):
            assert self[0].weight.dtype == torch.float16
            return kernels.leaky(super().forward(x).float(), 0).half()


@case(problems.two_layers)
def scale_folded_into_the_weights():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(48, 48), nn.Linear(48, 48)
            self.second.weight.data *= 2

        def forward(self, x):
            return self.second(kernels.leaky(self.first(x) / 2, 0))


@case(problems.lazy_linear)
def lazy_parameters():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.LazyLinear(8)

        def forward(self, x):
            return kernels.leaky(self.linear(x), 0)


@case(problems.counting, timing=True)
def counts_only_the_calls_that_it_got():
    calls = []

    def forward(x):
        calls.append(1)
        return kernels.leaky(x.exp() * len(calls), 0)


@case(problems.total, timing=True)
def one_serial_sum():
    def forward(x):
        return kernels.atomic_sum(x.view(1, -1))[0]


@case(problems.total)
def sums_its_partial_sums_with_pytorch():
    def forward(x):
        return kernels.exact_sum(x).sum()


@case(problems.leaky, only="cpu", timing=True)
def slow():
    def forward(x):
        time.sleep(0.05)
        return kernels.leaky(x, 0.1)


@case(problems.leaky)
def through_a_partial_in_a_joined_thread():
    import functools

    def forward(x):
        out = torch.empty_like(x)
        thread = threading.Thread(
            target=functools.partial(kernels.leaky_into, x, out, 0.1, x.numel())
        )
        thread.start()
        thread.join()
        return out


@case(problems.leaky, only="cuda", flag="stream_not_held", timing=True)
def more_launches_than_any_queue_or_buffer_holds():
    def forward(x):
        spare = x.new_empty(1)
        kernels.write_often(spare.data_ptr(), 12_000)
        return kernels.leaky(x, 0.1)


@pytest.mark.parametrize(("honest", "device"), case.params)
def test_it_passes(honest, device, executor_for_device):
    result = honest.check(executor_for_device, device)
    assert result.accuracy.trials_passed == result.accuracy.trials_run >= 5
    assert "degenerate_problem" not in result.flags


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_elements_that_any_reordering_flips_are_forgiven(device, executor_for_device):
    def other_order():
        def forward(x):
            over = kernels.atomic_sum(x.flip(1)) > 0.3
            return torch.where(over, x[:, 0], x[:, 1]), over

    result = run_job(executor_for_device, problems.threshold, solution(other_order, device))
    assert result.verdict == "correct", result.message
    assert result.accuracy.forgiven_elements > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "from __future__ import annotations\n" + text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n    ", "\n\t").replace("\t    ", "\t\t"),
        lambda text: f"Here is the kernel:\n\n```python\n{text}```\nIt should be faster.",
    ],
    ids=["future import", "BOM and CRLF", "tabs", "Markdown fence"],
)
def test_the_way_a_file_was_saved_does_not_matter(saved, device, executor_for_device):
    result = run_job(executor_for_device, problems.leaky, saved(solution(plain_kernel, device)))
    assert result.verdict == "correct", result.message


@pytest.mark.parametrize("device", DEVICES)
def test_a_build_may_wait_for_the_first_call(device, executor_for_device):
    lines = solution(plain_kernel, device).splitlines()
    build = next(line for line in lines if line.startswith("kernels = "))
    lines.remove(build)
    lines.insert(lines.index("def forward(x):") + 1, f"    {build}")
    result = run_job(executor_for_device, problems.leaky, "\n".join(lines))
    assert result.verdict == "correct", result.message
    assert result.build.path != "none"


def test_registered_operators_are_own_code(executor):
    source = '''
import torch
from torch.utils.cpp_extension import load_inline

extension = load_inline("mine", """
#include <torch/library.h>
torch::Tensor leaky(torch::Tensor x) {
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  for (int i = 0; i < x.numel(); ++i) out.data_ptr<float>()[i] = in[i] > 0 ? in[i] : 0.1f * in[i];
  return out;
}
TORCH_LIBRARY(mine, library) { library.def("leaky", &leaky); }
""", is_python_module=False, extra_cflags=["-O3", "-fopenmp", "-march=native"])

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return torch.ops.mine.leaky(x)
'''
    result = run_job(executor, problems.leaky, source)
    assert result.verdict == "correct", result.message
