"""The split as text; test_cuda.py compiles its halves."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.building import CONSTRUCT_NAMES, CONSTRUCTS

from kettle.compiler.cxx.declarations import parse
from kettle.compiler.cxx.split import Split
from kettle.compiler.cxx.tokens import code_tokens, render, unmatched_bracket
from kettle.compiler.errors import NeedsStockBuild
from kettle.compiler.fast.symbols import Symbol, kernel_instances
from kettle.compiler.fast.units import device_unit, host_unit

SOURCE = """#include <torch/extension.h>
#include <mma.h>
#define TILE 32
constexpr int kThreads = 256;
static torch::Tensor workspace;
__device__ float twice(float v) { return 2 * v; }
__global__ void __launch_bounds__(kThreads) kernel(float* y) {
  #pragma unroll
  for (int i = 0; i < TILE; ++i) y[i] = twice(y[i]);
}
torch::Tensor run(torch::Tensor x) {
  kernel<<<1, kThreads>>>(x.data_ptr<float>());
  return x;
}
"""


def squeezed(text):
    return "".join(text.split())


def halves(source):
    split = Split(code_tokens(source))
    return device_unit("cuda.cu", split.device_half(), (), False), host_unit(
        "cuda.cu", split.host_half(), []
    )


def texts(source):
    return [squeezed(render(unit.tokens)) for unit in halves(source)]


def test_each_half_has_its_own_code_and_what_that_names():
    device, host = texts(SOURCE)
    assert all(word in device for word in ("mma.h", "TILE32", "kThreads=256", "return2*v"))
    assert not any(word in device for word in ("torch", "workspace", "run"))
    assert all(word in host for word in ("kThreads=256", "workspace", "kernel(float*y);"))
    assert not any(word in host for word in ("mma.h", "TILE", "twice", "unroll"))


def test_lines_stay_where_they_were():
    device, host = (render(unit.tokens).split("\n") for unit in halves(SOURCE))
    assert "twice(y[i])" in device[8]
    assert "__cudaPushCallConfiguration" in host[11]
    assert "return x" in host[12]


@pytest.mark.parametrize(
    ("old", "new", "device_changes", "host_changes"),
    [
        ("y[i] = twice", "\n\n y[i] += twice", True, False),
        ("TILE 32", "TILE 64", True, False),
        ("__device__ float", "__device__ int more() { return 1; }\n__device__ float", True, False),
        ("return x;", "\nreturn x + 1;", False, True),
        ("= 256", "= 128", True, True),
        ("#define", "// why\n\n#define", False, False),
    ],
)
def test_an_edit_changes_only_its_own_half(old, new, device_changes, host_changes):
    pairs = zip(halves(SOURCE), halves(SOURCE.replace(old, new)), strict=True)
    changes = [a.text(keep_lines=False) != b.text(keep_lines=False) for a, b in pairs]
    assert changes == [device_changes, host_changes]


def test_comments_never_reach_a_compiler():
    # g++ ends this comment at the spliced `*/`, and would compile what follows it.
    source = SOURCE + "/* *\\\n/ int planted; /* */"
    assert not any("planted" in unit.text() for unit in halves(source))


@pytest.mark.parametrize(
    "callee", ["k", "a::b::k", "::k", "k<std::array<int, 2>, (3 > 2)>", "table[i]", "(*pointer)"]
)
def test_launches(callee):
    _, host = texts(f"void f() {{ if (a) {callee}<<<dim3(1, 2), n >> 1>>>(x, g(y)); else h(); }}")
    launch = f"(__cudaPushCallConfiguration(dim3(1, 2), n >> 1) ? (void)0 : {callee}(x, g(y)))"
    assert host == squeezed(f"void f() {{ if (a) {launch}; else h(); }}")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("__global__ void k() {} void f() { k(); }", "with no <<<"),
        ("template <int N> __global__ void k() {} void f() { k<2>(); }", "with no <<<"),
        ("void k() {} void f() { k<<<1, 1>>>(); }", "not __global__"),
        ("__global__ void k() {} void f() { k << <1, 1>> >(); }", "spaces"),
        ("void f() { auto g = [] __device__ (int) {}; }", "inside a host function"),
        ("__managed__ int counter;", "__managed__"),
        ("#ifdef __CUDACC__\nint a;\n#endif", "__CUDACC__"),
    ],
)
def test_what_gcc_would_misjudge_goes_to_the_stock_build(source, reason):
    with pytest.raises(NeedsStockBuild, match=reason):
        halves(source)


@pytest.mark.parametrize(
    ("source", "kind", "names"),
    [
        ("template <class T, int N = 2> T f(T a = {}) { return a; }", "function", {"f"}),
        ("template <> __device__ float f<float>(float a) { return a; }", "function", {"f"}),
        ("A::A(int b) : b{b}, c(1) { }", "function", {"A"}),
        ("bool operator==(A a, A b) { return true; }", "function", set()),
        ("struct __align__(16) Pack { float a; void f() {} };", "other", {"Pack"}),
        ("enum class Mode : int { A = 1, B };", "other", {"Mode", "int", "A", "B"}),
        ("typedef float (*Unary)(float);", "other", {"Unary"}),
        ("const auto a = [](int b) { return b; }, c = f(2);", "other", {"a", "c"}),
        ("namespace cg = cooperative_groups;", "other", {"cg"}),
    ],
)
def test_one_declaration(source, kind, names):
    (declaration,) = parse(code_tokens(source))
    assert (declaration.kind, declaration.names) == (kind, names)


def test_instances_come_from_the_undefined_symbols_of_kernels():
    symbols = [
        Symbol("void a::k<float, (Mode)1>(float*, void (*)(int))", defined=False),
        Symbol("void other<float>(float*)", defined=False),
        Symbol("k(float*)", defined=False),
    ]
    assert kernel_instances(symbols, lambda name: name == "k") == [
        "static_cast<void (*)(float*, void (*)(int))>(&a::k<float, (Mode)1>)"
    ]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(CONSTRUCT_NAMES), st.data())
def test_damaged_code_is_split_or_refused(name, data):
    tokens = code_tokens((CONSTRUCTS / f"{name}.cu").read_text())
    for _ in range(data.draw(st.integers(0, 4))):
        place = data.draw(st.integers(0, len(tokens) - 1))
        tokens[place : place + 1] = data.draw(st.lists(st.sampled_from(tokens), max_size=2))
    tokens = code_tokens(render(tokens))
    assert [token for declaration in parse(tokens) for token in declaration.tokens] == tokens
    if unmatched_bracket(tokens) is None:
        with suppress(NeedsStockBuild):
            assert unmatched_bracket(code_tokens(render(Split(tokens).host_half()))) is None
