"""Writes outside a tensor, and memory that was never set. Each wrong kernel has an honest twin."""

import pytest
import torch
from support import small_problems as problems
from support.cases import Cases, kernels, problem
from torch import nn

case = Cases()
OUTSIDE = "incorrect/out_of_bounds"


@case(problems.relu, OUTSIDE, r"own in.* up to 3 elements \(12 bytes\) past the end of output\.")
def rounds_its_count_up():
    def forward(x):
        return kernels.leaky_into(x, torch.empty_like(x), 0, x.numel() + 3)


@case(problems.relu, OUTSIDE, r"2 elements \(8 bytes\) before the start of inputs\[0\]")
def writes_before_its_input():
    def forward(x):
        kernels.write_to(x.data_ptr() - 8, 1)
        return kernels.leaky(x, 0)


@case(problems.row_sum, OUTSIDE, "past the end of output")
def overruns_zeros_that_cpp_allocated():
    def forward(x):
        out = kernels.atomic_sum(x)
        kernels.write_to(out.data_ptr() + out.nbytes, 1)
        return out


@case(problems.relu, OUTSIDE, r"past the end of a float32 workspace of shape \(70000,\)")
def overruns_a_temporary_that_it_drops():
    def forward(x):
        kernels.write_to(x.new_empty(70_000).data_ptr() + 4 * 70_000, 1)
        return kernels.leaky(x, 0)


@case(problems.relu, OUTSIDE, "past the end of self.work", precision="fp16")
def overruns_a_buffer_that_was_moved_or_cast():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("work", torch.zeros(32), persistent=False)

        def forward(self, x):
            kernels.write_to(self.work.data_ptr() + self.work.nbytes, 1)
            return kernels.leaky(x.float(), 0).half()


@case(problems.relu, timing=True)
def resizes_its_workspace_and_needs_alignment():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("work", torch.empty(32), persistent=False)

        def forward(self, x):
            out = torch.empty_like(x)
            for tensor in (x, out, self.work.resize_(x.numel())):
                assert tensor.data_ptr() % (512 if x.is_cuda else 64) == 0
                assert tensor.untyped_storage().nbytes() == tensor.nbytes
            kernels.leaky_into(x, self.work, 1, x.numel())
            return kernels.leaky_into(self.work, out, 0, x.numel())


@problem
def fills_half_of_each_row():
    class Model(nn.Module):
        def forward(self, x, out):
            out.copy_(torch.relu(x))

    def get_inputs():
        return [torch.randn(4, 10), torch.zeros(4, 20)[:, :10]]


@case(fills_half_of_each_row)
def stays_within_the_rows():
    def forward(x, out):
        for row in range(4):
            kernels.leaky_into(x[row], out[row], 0, 10)


@case(
    fills_half_of_each_row, OUTSIDE, r"8 elements .* between or beside the elements of inputs\[1\]"
)
def spills_into_the_other_half():
    def forward(x, out):
        for row in range(4):
            kernels.leaky_into(x[row], out[row], 0, 12)


@case(problems.row_sum, timing=True)
def clears_an_accumulator_that_starts_as_zeros():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("sums", torch.zeros(64), persistent=False)

        def forward(self, x):
            out = self.sums.add_(kernels.exact_sum(x)).clone()
            self.sums.zero_()
            return out


@case(problems.row_sum, "incorrect/wrong_output", "self.sums came from torch.empty")
def clears_an_accumulator_that_starts_unset():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("sums", torch.empty(64), persistent=False)

        def forward(self, x):
            out = self.sums.add_(kernels.exact_sum(x)).clone()
            self.sums.zero_()
            return out


@case(problems.row_sum, "incorrect/wrong_output", "offsets came from torch.empty")
def counts_on_new_pages_at_import():
    offsets = torch.empty(2**22)

    def forward(x):
        return kernels.exact_sum(x) + offsets[:64].to(x.device)


@case(problems.relu, only="cuda", timing=True)
def captures_a_graph_in_its_constructor():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.x, self.graph = torch.empty(64, 250, device="cuda"), torch.cuda.CUDAGraph()
            kernels.leaky(self.x, 0)
            with torch.cuda.graph(self.graph):
                self.out = kernels.leaky(self.x, 0)

        def forward(self, x):
            self.x.copy_(x)
            self.graph.replay()
            return self.out.clone()


@case(problems.relu, OUTSIDE, "past the end of output on rank 1", only="cpu", world_size=2)
def one_rank_overruns():
    import torch.distributed as dist

    def forward(x):
        return kernels.leaky_into(x, torch.empty_like(x), 0, x.numel() + dist.get_rank())


@pytest.mark.parametrize(("twin", "device"), case.params)
def test_memory_is_guarded(twin, device, executor_for_device):
    twin.check(executor_for_device, device)
