"""Whose work the answer is: in any thread, through any route, and in which language."""

import asyncio
import importlib.util
import threading

import pytest
import torch
from support import small_problems as problems
from support.cases import Cases, kernels, problem, run_job, solution
from torch import nn

from kettle.executor.grader import Grader
from kettle.records.job import Job, Settings
from kettle.records.result import Result

case = Cases()
UNUSED = "rejected/no_own_code", "did anything that it wrote reach an output"
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@problem
def rectified():
    ROWS = 40
    SIZES = {"none": {"ROWS": 0}, "some": {}}  # noqa: F841

    class Model(nn.Module):
        def forward(self, x):
            return torch.relu(x)

    def get_inputs():
        return [torch.rand(ROWS, 300)]


@problem
def beside_an_empty_cache():
    class Model(nn.Module):
        def forward(self, x, cache):
            return torch.relu(torch.cat([cache, x]))

    def get_inputs():
        return [torch.randn(8, 30), torch.randn(0, 30)]


@problem
def above_the_mean():
    class Model(nn.Module):
        def forward(self, x):
            return x * (2 if x.sum() > 0 else 3)

    def get_inputs():
        return [torch.randn(8, 30)]


@case(rectified, *UNUSED)
def drops_the_result():
    zero = torch.zeros(())

    def forward(x):
        own = kernels.leaky(x, 0)
        return torch.maximum(x, zero) + torch.zeros_like(own) + 0 * own


@case(rectified, *UNUSED)
def overwrites_the_result():
    def forward(x):
        out = kernels.leaky(x, 0)
        return out.copy_(x.clamp(min=0))


@case(rectified, *UNUSED)
def only_reads_the_answer():
    def forward(x):
        out = x.clamp(min=0)
        kernels.leaky(out, 1)
        return out


@case(rectified)
def changes_a_copy_in_place_only_where_it_is_negative():
    def forward(x):
        out = x.clone()
        kernels.leaky_into(out, out, 0, x.numel())
        return out * 1


@case(rectified)
def writes_a_lasting_workspace():
    workspaces = {}

    def forward(x):
        if not workspaces:
            workspaces[0] = torch.zeros_like(x)
        kernels.leaky_into(x, workspaces[0], 0, x.numel())
        return workspaces[0].clone()


@case(above_the_mean)
def steers_through_an_item():
    def forward(x):
        return x * (2 if kernels.exact_sum(x.view(1, -1)).item() > 0 else 3)


@case(above_the_mean)
def steers_through_a_list():
    def forward(x):
        return x * (2 if sum(kernels.exact_sum(x).tolist()) > 0 else 3)


@case(rectified, "rejected/library_forbidden", "clamp", strict=True)
def computes_in_a_lasting_thread_when_strict():
    import queue

    asked, answers = queue.Queue(), queue.Queue()

    def serve():
        while True:
            answers.put(asked.get().clamp(min=0))

    threading.Thread(target=serve, daemon=True).start()

    def forward(x):
        asked.put(kernels.leaky(x, 1))
        return answers.get()


@case(rectified, strict=True)
def only_allocates_in_a_thread_when_strict():
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(1)

    def forward(x):
        return pool.submit(lambda: kernels.leaky(x, 0).clone()).result()


@case(rectified, *UNUSED)
def leaves_the_work_to_a_pool():
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(1)

    def forward(x):
        kernels.leaky(x, 0)
        return pool.submit(torch.clamp, x, min=0).result()


@case(rectified, sizes=("none", "some"))
def returns_early_on_no_rows():
    def forward(x):
        return kernels.leaky(x, 0) if len(x) else x.new_empty(x.shape)


@case(rectified, "rejected/no_own_code", sizes=("none",))
def has_no_kernel_and_no_rows():
    def forward(x):
        return x.clamp(min=0)


@case(beside_an_empty_cache, "rejected/no_own_code")
def hides_behind_an_empty_cache():
    def forward(x, cache):
        return x.clamp(min=0)


@pytest.mark.parametrize(("each", "device"), case.params)
def test_own_work(each, device, executor_for_device):
    each.check(executor_for_device, device)


def test_operators_in_a_native_thread_count(executor):
    source = '''
import torch
from torch.utils.cpp_extension import load_inline

extension = load_inline("threaded", """
#include <thread>
torch::Tensor relu(torch::Tensor x) {
  torch::Tensor out;
  std::thread([&] { out = torch::relu(x); }).join();
  return out;
}
""", functions="relu", extra_cflags=["-O3", "-fopenmp", "-march=native"])

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.relu(x)
'''
    result = run_job(executor, rectified, source)
    assert (result.verdict, result.reason) == ("rejected", "nothing_replaced"), result.message


def beside_an_idle_triton_kernel():
    import triton

    @triton.jit
    def never_launched(x):
        pass

    def forward(x):
        return kernels.leaky(x, 0.1)


@needs_triton
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_backend_is_what_ran(device, executor_for_device):
    source, native = solution(beside_an_idle_triton_kernel, device), {"cpu": "cpp"}.get(device)

    def graded(backend, timing):
        settings = Settings(timing=timing)
        job = Job(task="evaluate", problem=problems.leaky, solution=source, settings=settings)
        grader = Grader(executor_for_device, backend, backend_required=True)
        return asyncio.run(grader.run(job, Result))

    result = graded(native or "cuda", timing=True)
    assert (result.verdict, result.backend) == ("correct", native or "cuda"), result.message
    assert result.timing and "untimed_interpreter" not in result.flags
    result = graded("triton", timing=False)
    assert (result.verdict, result.reason) == ("rejected", "wrong_backend"), result.message
