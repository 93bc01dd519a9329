"""Plain C++ through the real, confined compilers."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support.building import CPP_FLAGS, build_fast, cpp_request, load

from kettle.common.cache import Cache
from kettle.common.errors import MachineError
from kettle.compiler import steps
from kettle.compiler.builder import Builder
from kettle.compiler.errors import BuildLimitError, CompileError
from kettle.compiler.steps import StepFailed
from kettle.compiler.toolchain import find_toolchain
from kettle.records.job import Limits

SIGNATURES = """
torch::Tensor scale(const torch::Tensor& x, double by) {
  TORCH_CHECK_INDEX(x.dim() == 1, "one dimension, please");
  return x * by;
}
std::tuple<torch::Tensor, int64_t> many(std::vector<torch::Tensor> xs, at::IntArrayRef shape,
                                        c10::optional<torch::Tensor> bias, bool twice) {
  return {torch::cat(xs).view(shape) + bias.value_or(xs[0] * 0), twice ? 2 : 1};
}
void fill(torch::Tensor& x, std::string with) { x.fill_((float)with.size()); }
int64_t steps(std::tuple<int, int> by, const std::tuple<int64_t, int64_t, int64_t>& pad) {
  return 100 * std::get<0>(by) + 10 * std::get<1>(by) + std::get<2>(pad);
}
int narrow(int n) { if (n < 0) throw std::invalid_argument("negative"); return n; }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.doc() = "examples";
  m.def("scale", torch::wrap_pybind_function(scale), "x times by", py::arg("x"), py::arg("by") = 2);
  m.def("many", &many).def("fill", fill);
  m.def("steps", &steps, py::arg("by"), py::arg("pad") = std::make_tuple(0L, 0L, 7L));
  m.def("narrow", &narrow);
  m.def("narrow", [](torch::Tensor x) { return x.numel(); });
}
"""


def behaviour(module):
    x = torch.ones(2)
    calls = [
        lambda: module.scale(x),
        lambda: module.scale(by=3, x=x),
        lambda: module.scale(torch.ones(1, 1)),
        lambda: module.scale(None),
        lambda: module.many([x, x], (2, 2), None, True),
        lambda: module.many((x,), [2], x, False),
        lambda: module.many([x], [3], None, False),
        lambda: (module.fill(x, "abc"), x),
        lambda: module.steps((1, 2), [0, 0, 3]),
        *(lambda by=by: module.steps(by) for by in ([1, 2], (1,), (1, 2.5), "12", 1)),
        *(lambda n=n: module.narrow(n) for n in (3, -1, 2**40, 1.5, True, torch.ones(5, 5))),
    ]
    functions = module.scale, module.many, module.narrow, module.steps
    seen = [module.__doc__, *(function.__doc__ for function in functions)]
    for call in calls:
        try:
            seen.append(repr(call()))
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            seen.append(repr(error).split("Exception raised from")[0])
    return seen


@pytest.mark.slow
def test_the_prebuilt_binding_behaves_as_the_stock_build_that_it_can_fall_back_to(cpu_builder):
    fast = build_fast(cpu_builder, cpp_request(SIGNATURES))
    messages = []
    request = cpp_request(SIGNATURES, extra_cflags=("-include", "cstddef"))
    stock = cpu_builder.build(request, 500, messages.append)
    assert stock.path != "fast" and stock.fallback_reason == "the flag -include"
    assert any("stock build" in message for message in messages)
    assert behaviour(load(fast)) == behaviour(load(stock))
    assert behaviour(load(fast))[5] == "tensor([2., 2.])"


def test_extensions_keep_apart_and_the_same_source_is_cached_under_any_name(cpu_builder, tmp_path):
    sources = [f'std::string which() {{ return "{n} {tmp_path.parent.name}"; }}' for n in "ab"]
    with ThreadPoolExecutor() as pool:
        built = list(pool.map(lambda s: build_fast(cpu_builder, cpp_request(s, "which")), sources))
    assert [b.path for b in built] == ["fast", "fast"]
    assert [load(b).which()[0] for b in built] == ["a", "b"]
    again = build_fast(cpu_builder, cpp_request(f"// again\n{sources[0]}", "which", name="renamed"))
    assert (again.path, again.library) == ("cached", built[0].library)
    assert not list((tmp_path / "scratch é").iterdir())


@pytest.mark.parametrize("openmp", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_parallel_for_has_threads_only_with_openmp_as_under_the_stock_build(cpu_builder, openmp):
    source = """
    #include <atomic>
    int chunks() {
      std::atomic<int> count = 0;
      at::parallel_for(0, 1000, 1, [&](int64_t, int64_t) { ++count; });
      return count;
    }"""
    flags = [flag for flag in CPP_FLAGS if openmp or flag != "-fopenmp"]
    module = load(build_fast(cpu_builder, cpp_request(source, "chunks", extra_cflags=flags)))
    assert module.chunks() == (torch.get_num_threads() if openmp else 1)


def test_flags_are_part_of_the_key(cpu_builder):
    for number in (1, 2):
        flags = (*CPP_FLAGS, f"-DTHE_ANSWER={number}")
        request = cpp_request("int answer() { return THE_ANSWER; }", "answer", extra_cflags=flags)
        assert load(build_fast(cpu_builder, request)).answer() == number


def test_an_operator_library(cpu_builder):
    source = """
    torch::Tensor twice(torch::Tensor x) { return x * 2; }
    TORCH_LIBRARY(TORCH_EXTENSION_NAME, m) { m.def("twice", twice); }"""
    request = cpp_request(source, name="kettle_example", is_python_module=False)
    torch.ops.load_library(build_fast(cpu_builder, request).library)
    assert torch.ops.kettle_example.twice(torch.ones(1)).item() == 2


@pytest.mark.parametrize(
    ("source", "changes", "expected"),
    [
        (
            "int f() {\n  return rows;\n}",
            {},
            "line 3 (cpp_sources): error: 'rows' was not declared",
        ),
        ('void f() { asm("bogus_op"); }', {}, "assembler: no such instruction: `bogus_op'"),
        ("int g();", {}, "Add the prototype of f"),
        ("int f() { return 1 }", {}, "line 2 (cpp_sources): error: expected ';'"),
        ('#include "mine.h"\nint f();', {}, "mine.h: No such file"),
        ("int f(torch::Tensor x);", {}, "line 2 (cpp_sources): error: undefined symbol: f(at::"),
        ("int f();\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {}", {}, "only one of the two"),
        ("int f();", {"extra_cflags": ("--use_fast_math",)}, "go in extra_cuda_cflags"),
        ("int f() { return 1; }", {"extra_ldflags": ("-lnowhere",)}, "cannot find -lnowhere"),
    ],
)
def test_a_mistake_is_reported_without_the_stock_build(cpu_builder, source, changes, expected):
    with pytest.raises(CompileError) as caught:
        build_fast(cpu_builder, cpp_request(source, "f", **changes))
    text = caught.value.explain(f'source = """\n{source}\n"""')
    assert expected in text
    assert "/" not in text and "-isystem" not in text


@pytest.mark.slow
def test_the_first_build_prepares_all_that_later_ones_and_their_errors_share(tmp_path, runner):
    messages, commands = [], []
    builder = Builder(tmp_path, tmp_path, lambda c: commands.append(c) or runner(c), None)
    builder.build(cpp_request("int f() { return 0; }", "f"), 60, messages.append)
    assert any(message.startswith("Precompiling torch/types.h") for message in messages)
    commands.clear()
    with pytest.raises(CompileError, match="'rows' was not declared"):
        builder.build(cpp_request("int f() { return rows; }", "f"), 60, pytest.fail)
    assert len(commands) == 1
    Cache(tmp_path).clear()


def test_a_damaged_library_is_built_again(cpu_builder):
    request = cpp_request("int mended() { return 7; }", "mended")
    library = build_fast(cpu_builder, request).library
    library.chmod(0o644)
    library.write_bytes(library.read_bytes()[:1000])
    built = build_fast(cpu_builder, request)
    assert (built.path, load(built).mended()) == ("fast", 7)


def test_a_build_has_a_deadline(cpu_builder):
    with pytest.raises(BuildLimitError) as caught:
        cpu_builder.build(cpp_request("int late() { return 0; }", "late"), 0.05, print)
    assert caught.value.limit == "time"


def test_a_limit_that_stops_the_shared_headers_is_not_the_solutions_fault(tmp_path, runner):
    builder = Builder(tmp_path, tmp_path, partial(runner, limits=Limits(memory_bytes=2**27)), None)
    with pytest.raises(MachineError, match="memory limit"):
        builder.build(cpp_request("int f() { return 0; }", "f"), 60, print)


def test_a_missing_compiler_is_the_machines_fault(tmp_path, runner, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(MachineError, match="no-such-compiler"):
        Builder(tmp_path, tmp_path, runner, None).build(cpp_request(""), 60, print)


@pytest.mark.parametrize(("kills", "error"), [([0, 1], MachineError), ([1, 1], StepFailed)])
def test_a_killed_compiler_is_the_hosts_fault_only_if_the_kernel_says_so(
    runner, tmp_path, monkeypatch, kills, error
):
    monkeypatch.setattr(steps, "out_of_memory_kills", iter(kills).__next__)
    step = steps.BuildStep([["sh", "-c", "echo Killed signal terminated cc1plus; exit 1"]], [])
    with pytest.raises(error):
        steps.StepRunner(Cache(tmp_path), tmp_path, runner, find_toolchain()).make(
            step, time.monotonic() + 60
        )


@pytest.mark.slow
def test_one_file_may_hand_the_module_to_another(cpu_builder):
    head = "#include <torch/extension.h>\nvoid more(py::module_& m)"
    main = f"{head};\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ more(m); }}"
    other = f'{head} {{ m.attr("seven") = 7; }}'
    request = cpp_request("").model_copy(update={"cpp_sources": (main, other), "from_files": True})
    assert load(cpu_builder.build(request, 500, print)).seven == 7
