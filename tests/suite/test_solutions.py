"""The tuned solutions against their references, on what the judge's draws do not reach."""

import copy
import functools
import importlib.util
import itertools
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import pytest
import torch
from support.building import build_fast, load
from support.shipped import SOLUTIONS, import_file, problem_file, run_interpreted, solved_in
from torch.utils import cpp_extension

from kettle.compiler.builder import Builder
from kettle.compiler.request import BuildRequest

INF, NAN = math.inf, math.nan
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYERED = ["gather_linear", "pipeline_mlp"]
MEMORY_BOUND = [name for name in solved_in("cuda") if name not in LAYERED]
ARITHMETIC = ["gelu_sum", "logsumexp", "masked_sum", "mean"]
WIDE = 40_000  # past every switch to wide loads, or to several threads


class Target(NamedTuple):
    name: str
    backend: str
    device: str

    @property
    def interpreted(self):
        return (self.backend, self.device) == ("triton", "cpu")

    @property
    def wide(self):
        return 1200 if self.interpreted else WIDE


def targets(*names, devices=("cpu", "cuda")):
    pairs = [("cpp", "cpu"), ("triton", "cpu"), ("triton", "cuda"), ("cuda", "cuda")]
    found = [
        pytest.param(
            Target(name, backend, device),
            id=f"{name}-{backend}-{device}",
            marks=[pytest.mark.gpu] if device == "cuda" else [],
        )
        for backend, device in pairs
        for name in solved_in(backend)
        if name in names and device in devices
    ]
    return pytest.mark.parametrize("target", found)


@pytest.fixture(scope="module")
def shipped(cache_dir, tmp_path_factory, runner):
    """Gives a solution's `ModelNew`, with kettle's builder behind PyTorch's `load_inline`."""
    interpreter = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def interpret(name, *inputs):
        return interpreter.submit(run_interpreted, name, *inputs).result(300)

    @functools.cache
    def model_class(target):
        if target.backend == "triton" and not importlib.util.find_spec("triton"):
            pytest.skip("needs Triton")
        if target.interpreted:
            return lambda: functools.partial(interpret, target.name)
        capability = torch.cuda.get_device_capability() if target.device == "cuda" else None
        builder = Builder(cache_dir, tmp_path_factory.mktemp("build"), runner, capability)

        def load_inline(name, functions, **lists):
            lists = {k: (v,) if isinstance(v, str) else tuple(v) for k, v in lists.items()}
            request = BuildRequest(name=name, functions={f: f for f in functions}, **lists)
            return load(build_fast(builder, request))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cpp_extension, "load_inline", load_inline)
            return import_file(SOLUTIONS / f"{target.name}.{target.backend}.py").ModelNew

    with interpreter:
        yield model_class


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@functools.cache
def reference(name):
    return problem_file(f"collectives/{name}").Model


def truth_of(model, x, *rest):
    if not x.is_floating_point():
        return model(x, *rest)
    truth = copy.deepcopy(model).double()(x.double(), *rest)
    return truth.to(x.dtype) if truth.is_floating_point() else truth


def assert_matches(shipped, target, x, *rest):
    truth = truth_of(reference(target.name)(), x, *rest)
    torch.testing.assert_close(shipped(target)()(x, *rest), truth, equal_nan=True)


def inputs_for(name, x):
    """A problem's inputs, from a matrix of floats whose layout they keep."""
    ranks, width = x.shape
    match name:
        case "masked_sum":
            return x, torch.randint(width + 1, (ranks,), device=x.device)
        case "masked_broadcast":
            return x, (torch.rand(2 * ranks, device=x.device) < 0.5)[::2]
        case "all_to_all":
            chunk = width // max(ranks, 1)
            return (x[:, : ranks * chunk].unflatten(1, (ranks, chunk)),)
        case "or_popcount":
            return (x.view(torch.int32) if x.element_size() == 4 else x.view(torch.int16).int(),)
    return (x,)


@targets(*MEMORY_BOUND)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_shape(shipped, target, dtype):
    # On a GPU, each number of ranks up to 8 is a kernel of its own.
    ranks = [*range(10), 37] if target.device == "cuda" else [0, 1, 8, 9, 19]
    widths = [0, 1, 7, 16, 257, target.wide, target.wide + 3]
    if target.name in ("argmax", "or_popcount"):
        ranks.remove(0)  # their references need a rank
    for shape in itertools.product(ranks, widths):
        x = torch.randn(shape, dtype=dtype, device=target.device)
        assert_matches(shipped, target, *inputs_for(target.name, x))


@targets(*MEMORY_BOUND)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_layout(shipped, target, dtype):
    flat = torch.randn(10 * target.wide + 1, dtype=dtype, device=target.device)
    unaligned = flat[1:].view(10, -1)
    transposed = flat[:-1].view(-1, 10).T
    for x in (unaligned, transposed, unaligned[::2, ::3], flat[:64].expand(5, 64)):
        assert_matches(shipped, target, *inputs_for(target.name, x))


@targets(*ARITHMETIC, "argmax", "or_popcount")
def test_an_unsupported_type_is_refused(shipped, target):
    x = torch.ones(2, 3, dtype=torch.int16, device=target.device)
    with pytest.raises(RuntimeError, match=r"x must be (float32, float16 or bfloat16|int32)"):
        shipped(target)()(x, *inputs_for(target.name, x)[1:])


@targets("logsumexp", "gelu_sum")
def test_any_scale_and_number_of_axes(shipped, target):
    for shape in [(5,), (4, 10, 32), (3, 2, 5, 7), (100, 3)]:
        for scale in [0, 0.01, 1, 100, 1e4, 1e35]:
            assert_matches(shipped, target, torch.randn(shape, device=target.device) * scale)


@targets("gelu_sum")
def test_gelu_is_as_exact_as_float32(shipped, target):
    x = torch.linspace(-12, 12, target.wide, device=target.device)[None]
    truth = truth_of(reference("gelu_sum")(), x)
    torch.testing.assert_close(shipped(target)()(x), truth, rtol=1e-6, atol=1e-7)
    specials = torch.tensor([[INF, -INF, NAN]], device=target.device)
    expected = specials.new_tensor([INF, NAN, NAN])  # -inf times a probability of 0
    torch.testing.assert_close(shipped(target)()(specials), expected, equal_nan=True)


@targets("logsumexp", "argmax", "mean")
def test_infinities_nan_and_ties(shipped, target):
    # A sum of the largest floats overflows, where the truth in fp64 does not.
    largest = 1.0 if target.name == "mean" else torch.finfo(torch.float32).max
    values = torch.tensor([-INF, -largest, -4, 0, 2.5, largest, INF, NAN], device=target.device)
    for repeats in (1, target.wide // 512):
        triples = torch.cartesian_prod(values, values, values).T.repeat(1, repeats)
        assert_matches(shipped, target, triples)
        # Spread over many ranks, so that they meet in different batches of loads.
        spread = torch.full((20, triples.shape[1]), -INF, device=target.device)
        spread[[2, 9, 19]] = triples
        assert_matches(shipped, target, spread)


@targets("masked_sum")
def test_padding_never_counts(shipped, target):
    for width in (20, target.wide, target.wide + 3):
        edges = [-(2**63), -1, 0, 1, 2, 3, width - 1, width, width + 1, 2**63 - 1]
        lengths = torch.tensor(edges, device=target.device).repeat_interleave(2)[::2]
        x = torch.randn(len(edges), width, device=target.device)
        x[torch.arange(width, device=target.device) >= lengths[:, None]] = NAN
        assert_matches(shipped, target, x, lengths)
        assert shipped(target)()(x, lengths).isfinite().all()


@targets("all_to_all", "masked_broadcast")
def test_bytes_are_moved_too(shipped, target):
    for shape in [(3, 303), (3, 3 * WIDE + 3), (9, 9 * 16 * WIDE)]:
        x = torch.randint(256, shape, dtype=torch.uint8, device=target.device)
        assert_matches(shipped, target, *inputs_for(target.name, x))


def layered_pair(shipped, target, arguments, dtype):
    models = reference(target.name)(*arguments), shipped(target)(*arguments)
    models[1].load_state_dict(models[0].state_dict())
    return [model.to(target.device, dtype) for model in models]


def assert_layers_match(shipped, target, arguments, x):
    theirs, ours = layered_pair(shipped, target, arguments, x.dtype)
    bound = 1e-5 if x.dtype == torch.float32 else 4 * torch.finfo(x.dtype).eps
    truth = truth_of(theirs, x)
    torch.testing.assert_close(ours(x), truth, rtol=bound, atol=bound, equal_nan=True)


def layouts(shape, dtype, device):
    flat = torch.randn(math.prod(shape) + 1, dtype=dtype, device=device)
    if len(flat) > 1000:
        flat[500] = NAN  # spoils its own row and no other
    return flat[:-1].view(shape), flat[1:].view(shape), flat[:-1].view(shape[::-1]).permute(2, 1, 0)


@targets("gather_linear")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gather_linear_on_both_sides_of_its_switch(shipped, target, dtype):
    shapes = [(1, 1, 1), (3, 0, 5), (3, 7, 43), (8, 2, 128), (8, 3, 129), (5, 300, 168)]
    for shape, outputs in itertools.product(shapes, [1, 30]):
        for x in layouts(shape, dtype, target.device):
            assert_layers_match(shipped, target, (shape[0] * shape[2], outputs), x)


@targets("pipeline_mlp")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_pipeline_on_both_sides_of_its_switch(shipped, target, dtype):
    shapes = [(1, 1, 1), (2, 0, 5), (3, 3, 37), (1, 4, 256), (2, 3, 257), (7, 37, 5)]
    for shape, hidden in itertools.product(shapes, [3, 131, 256, 257]):
        for x in layouts(shape, dtype, target.device):
            assert_layers_match(shipped, target, (shape[2], hidden), x)


@targets(*MEMORY_BOUND, *LAYERED, devices=["cuda"])
def test_work_goes_to_the_current_stream(shipped, target):
    file = problem_file(f"collectives/{target.name}")
    theirs, ours = layered_pair(shipped, target, file.get_init_inputs(), torch.float32)
    with torch.device("cuda"):
        inputs, later = file.get_inputs(), file.get_inputs()
    ours(*inputs)
    # A capture records its own stream alone, so a launch elsewhere would not be replayed.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ours(*inputs)
    for tensor, values in zip(inputs, later, strict=True):
        tensor.copy_(values)
    graph.replay()
    torch.testing.assert_close(out, truth_of(theirs, *later))


@pytest.fixture
def gigabytes():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


@targets(*MEMORY_BOUND, devices=["cuda"])
@pytest.mark.parametrize("width", [2**31 + 4096, 2**31 + 4102])
def test_more_than_two_billion_columns(shipped, target, width, gigabytes):
    dtype = torch.float32 if target.name == "or_popcount" else torch.float16
    x, *rest = inputs_for(target.name, torch.ones(2, width, dtype=dtype, device="cuda"))
    tail = x[..., -5000:].view(dtype).normal_().view(x.dtype).clone()
    rest_of_tail = rest
    if target.name == "masked_sum":
        rest_of_tail = [torch.tensor([4993, 5000], device="cuda")]
        rest = [rest_of_tail[0] + (width - 5000)]
    out = shipped(target)()(x, *rest)
    truth = truth_of(reference(target.name)(), tail, *rest_of_tail)
    torch.testing.assert_close(out[..., -5000:], truth[..., -5000:])


@targets(*LAYERED, devices=["cuda"])
def test_more_than_two_billion_features(shipped, target, gigabytes):
    arguments = (128, 8) if target.name == "gather_linear" else (64, 128)
    theirs, ours = layered_pair(shipped, target, arguments, torch.float16)
    x = torch.randn(2, 2**24 + 3, 64, dtype=torch.float16, device="cuda")
    truth = truth_of(theirs, x[:, -100:])
    torch.testing.assert_close(ours(x)[..., -100:, :], truth, rtol=4e-3, atol=4e-3)
