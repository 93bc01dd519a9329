"""Exports of real kernels, in CUDA graphs, under torch.compile and autocast, and in training."""

import asyncio
import copy
import importlib.util
import subprocess
import sys

import pytest
import torch
from support.guards import kernel_for
from torch.testing import assert_close

import kettle
from kettle.authoring.export.verification import establish_guard
from kettle.problems.arguments import problem_from
from kettle.records.job import Settings
from kettle.standalone import Kernel

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]

PROBLEM = """\
import torch


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        return x.square() * self.gain


def get_inputs():
    return [torch.randn(4, 48, 256)]


def get_init_inputs():
    return [256]
"""
TRITON = """\
import torch
import triton
import triton.language as tl


@triton.jit
def product(a, b, c, out, factor, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    tl.store(out + at, tl.load(a + at) * tl.load(b + at) * tl.load(c + columns) * factor)


def launch(a, b, c, factor):
    out = torch.empty_like(a)
    product[(a.numel() // 256,)](a, b, c, out, factor, WIDTH=256)
    return out


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return launch(x, x, gain, 1.0)

    @staticmethod
    def backward(ctx, upstream):
        x, gain = ctx.saved_tensors
        return launch(x, upstream.contiguous(), gain, 2.0), (x.square() * upstream).sum((0, 1))


class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.g = torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        return Square.apply(x, self.g)
"""
# It ignores the current stream, and a grid's second axis ends at 65,535.
CUDA = '''\
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
__global__ void square(const float* x, const float* gain, float* out) {
    long at = blockIdx.y * 256L + threadIdx.x;
    out[at] = x[at] * x[at] * gain[threadIdx.x];
}

torch::Tensor squared(torch::Tensor x, torch::Tensor gain) {
    auto out = torch::empty_like(x);
    square<<<dim3(1, x.numel() / 256), 256>>>(
        x.data_ptr<float>(), gain.data_ptr<float>(), out.data_ptr<float>());
    return out;
}
"""
DECLARATION = "torch::Tensor squared(torch::Tensor x, torch::Tensor gain);"
extension = load_inline("squares", DECLARATION, SOURCE, functions=["squared"])


class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        return extension.squared(x, self.gain)
'''


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    original, fast = module.problem.Model(256).cuda(), module.ModelNew(256).cuda()
    fast.load_state_dict(original.state_dict())
    return original, fast, module.counts


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    return imported(*kettle.export(PROBLEM, TRITON, out=out, timing=False, backward=True))


@pytest.fixture
def models(trained):
    trained[2].reset()
    return copy.deepcopy(trained[0]), copy.deepcopy(trained[1]), trained[2]


def draw(batch=4, tokens=48):
    return torch.randn(batch, tokens, 256, device="cuda")


def replayed(model, x):
    static = torch.zeros_like(x)
    model(static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(static)
    static.copy_(x)
    graph.replay()
    return y


def step(model, x, call=None):
    x = x.clone().requires_grad_()
    y = model(x) if call is None else call(x)
    return y, torch.autograd.grad(y.sin().sum(), [x, model.gain])


@torch.no_grad()
def test_other_batches_and_lengths_get_the_kernel(models):
    original, fast, counts = models
    for x in (draw(), draw(1, 1), draw(3, 1001), draw(500, 1), draw(16, 2048)):
        assert_close(fast(x), original(x))
    with torch.autocast("cuda"):
        assert_close(fast(x), original(x))
    assert (counts.kernel, counts.original) == (6, 0), counts
    assert_close(fast(x.transpose(0, 1)), original(x.transpose(0, 1)))
    assert_close(fast.cpu()(x.cpu()), original.cpu()(x.cpu()))
    assert counts.original == 2


@torch.no_grad()
def test_autocast_is_noticed_after_a_plain_call():
    def square(x):
        return x @ x.mT

    kernel = kernel_for(square, square, lambda: [torch.randn(4, 48, 256)])
    kernel.guard.update(device="cuda")
    fast = kernel.around(square)
    fast(x := draw())
    with torch.autocast("cuda"):
        fast(x)
    assert (kernel.counts.kernel, kernel.counts.original) == (1, 1)


@torch.no_grad()
def test_a_cuda_graph_holds_the_kernel(models):
    original, fast, counts = models
    assert_close(replayed(fast, x := draw()), original(x))
    assert (counts.kernel, counts.original) == (2, 0), counts


def test_a_saved_program_holds_the_kernel(models, tmp_path):
    original, fast, counts = models
    shapes = torch.export.ShapesCollection()
    shapes[x := draw()] = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
    torch.export.save(torch.export.export(fast, (x,), dynamic_shapes=shapes), tmp_path / "p.pt2")
    assert_close(torch.export.load(tmp_path / "p.pt2").module()(x := draw(3, 7)), original(x))
    assert (counts.kernel, counts.original) == (1, 0), counts


@pytest.mark.parametrize("mode", ["eager", "default", "reduce-overhead"])
def test_training_gets_the_kernel(models, mode):
    original, fast, counts = models
    call = fast if mode == "eager" else torch.compile(fast, fullgraph=True, mode=mode)
    for x in (draw(), draw(), draw(), draw(5, 33)):
        assert_close(step(fast, x, call), step(original, x), rtol=1e-3, atol=1e-3)
    assert counts.kernel and not counts.original, counts


@torch.no_grad()
def test_a_kernel_on_the_default_stream_stays_out_of_graphs_and_within_its_grid(gpu_executor):
    given = problem_from(PROBLEM), CUDA, Settings(), gpu_executor
    guard = asyncio.run(establish_guard(*given, varying=[("x", 1)]))
    problem = {}
    exec(PROBLEM, problem)
    original = problem["Model"](256).cuda()

    class Unbuilt(problem["Model"]):
        pass

    kernel = Kernel("squares", guard.model_dump(mode="json"), Unbuilt, arguments=lambda _: [256])
    fast = kernel.around(original)
    assert fast.select((draw(4, 8192),)) is not None
    assert fast.select((draw(4, 16384),)) is None, guard.summary()
    assert_close(replayed(fast, x := draw()), original(x))
    assert any("CUDA graph" in reason for reason in kernel.counts.reasons)


@pytest.mark.slow
@torch.no_grad()
def test_the_command_exports_cuda_for_all_sizes_within_its_grid(tmp_path):
    source = CUDA.replace("256>>>", "256, 0, c10::cuda::getCurrentCUDAStream()>>>")
    source = source.replace("__global__", "#include <c10/cuda/CUDAStream.h>\n__global__")
    (tmp_path / "square.py").write_text(PROBLEM)
    (tmp_path / "mine.py").write_text(source)
    command = [sys.executable, "-m", "kettle", "export", "square.py", "mine.py", "--out", "out"]
    subprocess.run([*command, "--no-timing"], cwd=tmp_path, timeout=550, check=True)
    original, fast, counts = imported(tmp_path / "out/square/fast_square.py")
    for x in (draw(1, 1), draw(300, 1), draw(3, 100), draw(5, 2001)):
        assert_close(fast(x), original(x))
    assert (counts.kernel, counts.original) == (4, 0), counts
    for x in (draw(1, 65_536), draw(65_536, 1), draw(256, 256)):
        assert_close(fast(x), original(x))
    assert (counts.kernel, counts.original) == (4, 3), counts
    assert_close(replayed(fast, x := draw(3, 100)), original(x))
    assert_close(torch.compile(fast, fullgraph=True)(x), original(x))
    assert (counts.kernel, counts.original) == (7, 3), counts


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(256))
        self.register_buffer("keep", torch.arange(256) < 100)

    def forward(self, x):
        return x * self.gain * self.keep


class Baking(Masked):
    def forward(self, x):
        return x * vars(self).setdefault("baked", self.gain * self.keep)


@torch.no_grad()
def test_writes_to_what_a_kernel_has_baked_in_are_noticed():
    kernel = kernel_for(Masked, Baking, lambda: [torch.randn(4, 48, 256)], weights="copied")
    kernel.guard.update(device="cuda")
    fast, x = kernel.around(module := Masked().cuda()), draw()
    data, module.gain.grad = module.gain.data, torch.ones_like(module.gain)

    def follows(*changes):
        for change in changes:
            fast(x), change()
            assert_close(fast(x), module(x))

    fused = torch.optim.Adam([module.gain], lr=1, fused=True)
    follows(data.normal_, fused.step, lambda: torch._foreach_mul_([data], 2.0))
    kernel.assume_frozen_weights()
    follows(data.normal_, lambda: torch._foreach_mul_([module.gain], 2.0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        fast(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (kernel.counts.kernel, kernel.counts.original) == (11, 0), kernel.counts


class Cutting(Masked):
    def __init__(self):
        super().__init__()
        self.register_buffer("own", (torch.arange(256) < 100).float(), persistent=False)

    def forward(self, x):
        return x * self.gain * self.own


@torch.no_grad()
@pytest.mark.parametrize("compiled", [False, True])
def test_a_kernel_that_relies_on_a_table_is_in_a_graph_only_with_that_table(compiled):
    kernel = kernel_for(Masked, Cutting, lambda: [torch.randn(4, 48, 256)])
    kernel.guard.update(device="cuda", any_stream=True)
    module, x = Masked().cuda(), draw()
    module.forward = kernel.around(module)
    fast = torch.compile(module, fullgraph=True, mode="reduce-overhead") if compiled else module
    for _ in range(4):
        assert_close(fast(x) if compiled else replayed(fast, x), Masked.forward(module, x))
    assert kernel.counts.kernel and not kernel.counts.original, kernel.counts
    if not compiled:
        module.keep.data.logical_not_()
        assert_close(replayed(fast, x), Masked.forward(module, x))
        assert kernel.counts.original == 2
