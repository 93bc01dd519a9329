"""All that the reference changes is part of the answer. Each wrong kernel has an honest twin."""

import pytest
import torch
from support import small_problems as problems
from support.cases import Cases, kernels, problem, run_job, solution
from torch import nn

case = Cases()
WRONG = "incorrect/wrong_output"


@problem
def appends_to_a_cache():
    class Model(nn.Module):
        def forward(self, key, cache, position):
            cache["keys"][position] = torch.relu(key)

    def get_inputs():
        return [torch.randn(64), {"keys": torch.randn(32, 64)}, 5]


@case(appends_to_a_cache, timing=True)
def writes_its_row():
    def forward(key, cache, position):
        kernels.leaky_into(key, cache["keys"][position], 0, 64)


@case(appends_to_a_cache, WRONG, r"^inputs\[1\]\['keys'\] is wrong on the prob.*left it as it was")
def never_writes_the_cache():
    def forward(key, cache, position):
        kernels.leaky(key, 0)


@case(appends_to_a_cache, WRONG, "timed call.*wrote other values", timing=True)
def writes_the_next_row_when_timed():
    def forward(key, cache, position):
        timed = not torch._C._len_torch_dispatch_stack()
        kernels.leaky_into(key, cache["keys"][position + timed], 0, 64)


@problem
def clips_only_large_inputs():
    class Model(nn.Module):
        def forward(self, x):
            if x.abs().max() > 50:
                x.mul_(0.5)
            return torch.relu(x)

    def get_inputs():
        return [torch.randn(16, 50)]


@case(clips_only_large_inputs)
def clips_in_place():
    def forward(x):
        return kernels.leaky(x.mul_(0.5) if x.abs().max() > 50 else x, 0)


@case(clips_only_large_inputs, WRONG, r"inputs\[0\] is wrong on inputs scaled")
def clips_a_copy():
    def forward(x):
        return kernels.leaky(x * 0.5 if x.abs().max() > 50 else x, 0)


@problem
def with_scratch():
    SCRATCH_INPUTS = (0, 1)  # noqa: F841

    class Model(nn.Module):
        def forward(self, x, y, z):
            return torch.relu(x.mul_(2) + y + z)

    def get_inputs():
        return [torch.randn(16, 50) for _ in range(3)]


@case(with_scratch, timing=True)
def overwrites_the_other_scratch_input():
    def forward(x, y, z):
        return kernels.leaky_into(2 * x + y + z, y, 0, y.numel())


@case(with_scratch, "rejected/inputs_changed", r"inputs\[2\]")
def overwrites_an_input_that_is_no_scratch():
    def forward(x, y, z):
        return kernels.leaky_into(2 * x + y + z, z, 0, z.numel())


@problem
def activates_its_input():
    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.relu(x, inplace=True).sum(dim=1)

    def get_inputs():
        return [torch.rand(16, 50)]


@case(activates_its_input, timing=True)
def leaves_the_activated_input_alone():
    def forward(x):
        return kernels.exact_sum(kernels.leaky(x, 0))


@case(activates_its_input, WRONG, r"inputs\[0\] is wrong.*Leave it as it was")
def writes_something_else_there():
    def forward(x):
        out = kernels.exact_sum(kernels.leaky(x, 0))
        kernels.leaky_into(x, x, 0.5, x.numel())
        return out


@problem
def drops_out_in_place():
    class Model(nn.Module):
        def forward(self, x):
            return torch.relu(nn.functional.dropout(x, 0.5, training=True, inplace=True))

    def get_inputs():
        return [torch.randn(16, 50)]


@case(drops_out_in_place)
def drops_out_of_a_copy():
    def forward(x):
        return kernels.leaky(nn.functional.dropout(x.clone(), 0.5, inplace=True), 0)


@problem
def only_activates():
    class Model(nn.Module):
        def forward(self, x):
            x.relu_()

    def get_inputs():
        return [torch.randn(16, 50)]


@case(only_activates, WRONG, "left it as it was")
def skips_the_write_that_is_the_whole_job():
    def forward(x):
        kernels.leaky(x, 0)


@problem
def training_batch_norm():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(8, affine=False)

        def forward(self, x):
            return torch.relu(self.norm(x))

    def get_inputs():
        return [torch.randn(32, 8)]


@case(training_batch_norm, timing=True)
def packs_its_statistics_and_counts_no_batches():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("packed", torch.stack([torch.ones(8), torch.zeros(8)]))

        def forward(self, x):
            variance, mean = self.packed
            return kernels.leaky(nn.functional.batch_norm(x, mean, variance, training=True), 0)


@case(training_batch_norm, WRONG, r"^self.norm.running_var is wrong.*unbiased variance")
def keeps_the_biased_variance():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(8, affine=False)

        def forward(self, x):
            variance, mean = torch.var_mean(x, dim=0, correction=0)
            self.norm.running_mean.lerp_(mean, 0.1)
            self.norm.running_var.lerp_(variance, 0.1)
            return kernels.leaky((x - mean) * (variance + 1e-5).rsqrt(), 0)


@problem
def caches_in_a_buffer():
    """Its output reads earlier calls' rows, so it vouches for them."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(4, 50))
            self.register_buffer("calls", torch.tensor(0), persistent=False)

        def forward(self, x):
            self.rows[self.calls % 4] = x
            self.calls += 1
            return self.rows.sum(dim=0)

    def get_inputs():
        return [torch.randn(50)]


@case(caches_in_a_buffer, timing=True)
def keeps_the_cache_transposed():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(50, 4), persistent=False)
            self.count = 0

        def forward(self, x):
            self.rows[:, self.count % 4] = x
            self.count += 1
            return kernels.exact_sum(self.rows)


@problem
def records_its_activations():
    """Its output reads the buffer too, but only what this call put there."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(16, 50))

        def forward(self, x):
            return self.last.copy_(torch.relu(x)).sum(dim=1)

    def get_inputs():
        return [torch.randn(16, 50)]


@case(records_its_activations)
def records_them_under_another_name():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(16, 50))

        def forward(self, x):
            return kernels.exact_sum(kernels.leaky_into(x, self.seen, 0, x.numel()))


@case(records_its_activations, "incorrect/wrong_structure", "updates self.last, and ModelNew has")
def records_nothing():
    def forward(x):
        return kernels.exact_sum(kernels.leaky(x, 0))


@problem
def pads_its_results():
    class Model(nn.Module):
        def forward(self, x, out):
            places = torch.empty(24, dtype=torch.long, device=x.device)
            places[:16] = x.argmax(dim=1)
            places[0] = -1
            padded = x.new_empty(24, 50)
            out[:16] = padded[:16] = torch.relu(x)
            return padded, places

    def get_inputs():
        return [torch.randn(16, 50), torch.empty(20, 50)]


@case(pads_its_results, timing=True)
def fills_the_padding_with_something_else():
    def forward(x, out):
        padded, places = x.new_full((24, 50), 7), torch.full((24,), 7, device=x.device)
        places[:16], places[0] = kernels.row_argmax(x, False), -1
        out.copy_(kernels.leaky_into(x, padded, 0, x.numel())[:20])
        return padded, places


@case(pads_its_results, WRONG, r"output\[1\] is wrong.* 1 of 24")
def takes_a_written_minus_one_for_padding():
    def forward(x, out):
        padded, places = x.new_empty(24, 50), torch.full((24,), 7, device=x.device)
        places[1:16] = kernels.row_argmax(x, False)[1:]
        out[:16] = kernels.leaky_into(x, padded, 0, x.numel())[:16]
        return padded, places


@problem
def sums_over_ranks_in_place():
    import torch.distributed as dist

    class Model(nn.Module):
        def forward(self, x):
            dist.all_reduce(x)
            return torch.relu(x)

    def get_inputs():
        return [torch.randn(32, 50)[16:]]


@case(sums_over_ranks_in_place, WRONG, r"^inputs\['rank 1'\]\[0\]", only="cpu", world_size=2)
def one_rank_sums_a_copy():
    import torch.distributed as dist

    def forward(x):
        total = x.clone() if dist.get_rank() else x
        dist.all_reduce(total)
        return kernels.leaky(total, 0)


@pytest.mark.parametrize(("twin", "device"), case.params)
def test_an_effect_is_judged(twin, device, executor_for_device):
    result = twin.check(executor_for_device, device)
    assert "degenerate_problem" not in result.flags


def test_a_folded_batch_norm_is_wrong_but_passes_kernelbenchs_test(executor):
    def folded():
        def forward(x):
            return kernels.leaky(nn.functional.batch_norm(x, None, None, training=True), 0)

    result = run_job(executor, training_batch_norm, solution(folded))
    assert (result.verdict, result.classic_pass) == ("incorrect", True)
    assert "self.norm.running_mean" in result.message and "folds the layer" in result.message


def test_a_position_that_no_input_has_is_the_problems_fault(executor):
    source = f"{problems.relu.source}SCRATCH_INPUTS = (1,)\n"
    result = run_job(executor, problems.relu.model_copy(update={"source": source}), "")
    assert result.verdict == "problem_error" and "SCRATCH_INPUTS has 1" in result.message
