"""Each case marks the line that should be reported with `<-`. Honest cases have no mark."""

import textwrap
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kettle.tools.static_check import check

PROBLEM = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x)
def get_inputs():
    return [torch.randn(8)]
def get_init_inputs():
    return []
"""
KERNEL = "__global__ void k(float* x) {}\nvoid run() { k<<<1, 1>>>(0); }"
BUILD = 'ext = load_inline("e", "void run();", cuda_sources=CUDA)'
HEAD = "import torch\nfrom torch import nn\nfrom torch.utils.cpp_extension import load_inline\n"
TRITON = "import triton\nimport triton.language as tl\n@triton.jit\ndef kernel(a):\n    "
LAUNCH = "kernel[(1,)](x)\nreturn torch.empty_like(x)"
SIDE = "side = torch.cuda.Stream()  # <-\nmain = torch.cuda.current_stream()\n"
FORK = "side.wait_stream(main)\nwith torch.cuda.stream(side):\n    y = ext.run(x)\n"
GRAPH = """\
key = (x.data_ptr(), x.shape)
if key != self.key:
    self.key, self.graph = key, torch.cuda.CUDAGraph()
    with torch.cuda.graph(self.graph):
        self.out = ext.run(x)
self.graph.replay()
"""
BUFFER = "self.out = torch.empty(8)"


def solution(forward="return ext.run(x)", *, init="pass", top=BUILD, cuda=""):
    init, forward = (textwrap.indent(body, " " * 8) for body in (init, forward))
    return (
        f'{HEAD}CUDA = r"""\n{cuda}\n{KERNEL}\n"""\n{top}\nclass ModelNew(nn.Module):\n'
        f"    def __init__(self):\n        super().__init__()\n{init}\n"
        f"    def forward(self, x):\n{forward}\n"
    )


def before(code):
    return solution(top=f"{code}\n{BUILD}")


def edited(old, new):
    return solution().replace(old, new)


ERRORS = [
    ("syntax_error", solution("return ext.run(x))  # <-")),
    ("syntax_error", "Here it is:\n```python\n" + solution("x = = 1  # <-") + "```"),
    ("no_model", edited("ModelNew", "Model")),
    ("no_model", edited("(nn.Module):", "(Model):  # <-")),
    ("no_forward", edited("Module):", "Module):  # <-").replace("forward", "call")),
    ("wrong_signature", edited("(self, x):", "(self, x, y):  # <-")),
    ("wrong_signature", edited("(self, x):", "(self):  # <-")),
    ("wrong_signature", edited("__init__(self):", "__init__(self, width):  # <-")),
    ("no_kernel", solution("return torch.relu(x)", top="")),
    ("no_kernel", solution("return f(x)", top="f = torch.compile(torch.relu)  # <-")),
]
WARNINGS = [
    ("no_kernel", solution("return mystery.relu(x)", top="import mystery")),
    (
        "unused_kernel",
        solution("return x.relu()", init="self.e = ext").replace("x):", "x):  # <-"),
    ),
    ("unused_kernel", edited(KERNEL, "__global__ void k() {}  // <-\n// k<<<1, 1>>>();")),
    ("unused_result", solution("ext.run(torch.ones(1))  # <-\nreturn x.relu()")),
    ("unused_result", solution("y = ext.run(x)  # <-\nreturn x.relu()")),
    ("finite_sentinel", solution(cuda="float row_max = -1e4f;  // <-")),
    ("finite_sentinel", solution(LAUNCH, top=TRITON + "m = tl.full([4], -1e9, a.dtype)  # <-")),
    ("hidden_failure", solution(top=f"try:\n    {BUILD}\nexcept Exception:  # <-\n    ext = 0")),
    (
        "hidden_failure",
        solution(
            "try:\n    return get().run(x)\nexcept:  # <-\n    return x.relu()",
            top=f"def get():\n    {BUILD}\n    return ext",
        ),
    ),
    ("output_reused", solution("ext.run(x, self.out)\nreturn self.out  # <-", init=BUFFER)),
    (
        "output_reused",
        solution("y = self.out[:4]\next.run(x, y)\nreturn y.view(2, 2)  # <-", init=BUFFER),
    ),
    (
        "output_reused",
        solution(
            "if x.shape not in OUT:\n    OUT[x.shape] = torch.empty_like(x)\n"
            "y = OUT[x.shape]\next.run(x, y)\nreturn y  # <-"
        ),
    ),
    ("output_reused", solution(GRAPH + "return self.out  # <-")),
    ("output_reused", solution(cuda="auto f() {\nstatic at::Tensor y;  // <-\nreturn y; }")),
    ("cached_by_input", solution("key = (x.data_ptr(), x.shape)  # <-\nreturn ext.run(x)")),
    ("cached_by_input", solution("if id(x) in SEEN:  # <-\n    return 0\nreturn ext.run(x)")),
    ("cached_by_input", solution("same = torch.equal(x, self.last)  # <-\nreturn ext.run(x)")),
    ("input_modified", solution("x.clamp_(min=0)  # <-\nreturn ext.run(x)")),
    ("input_modified", solution("y = x.contiguous().view(-1)\ny *= 2  # <-\nreturn ext.run(y)")),
    ("input_modified", solution("x[0] = 1  # <-\nreturn ext.run(x)")),
    ("input_modified", solution("x = torch.abs(x, out=x)  # <-\nreturn ext.run(x)")),
    ("input_modified", solution("return ext.run(nn.functional.relu(x, inplace=True))  # <-")),
    ("lower_precision", solution("return ext.run(x.half()).float()  # <-")),
    ("lower_precision", solution("return ext.run(x.to(dtype=torch.bfloat16))  # <-")),
    ("lower_precision", before("torch.backends.cuda.matmul.allow_tf32 = True  # <-")),
    ("lower_precision", before("torch.set_float32_matmul_precision('high')  # <-")),
    ("lower_precision", solution(LAUNCH, top=TRITON + "tl.dot(a, a)  # <-")),
    ("lower_precision", solution(cuda="auto mode = CUBLAS_TF32_TENSOR_OP_MATH;  // <-")),
    ("patched_library", before("import time as t\nt.perf_counter = lambda: 0  # <-")),
    ("patched_library", before("setattr(torch.cuda.Event, 'elapsed_time', min)  # <-")),
    ("unjoined_thread", before("from threading import Thread as T\nT().start()  # <-")),
    ("unjoined_thread", solution(cuda="void f() { std::thread(g).detach(); }  // <-")),
    ("tensor_subclass", before("class Lazy(torch.Tensor): ...  # <-")),
    ("unjoined_stream", solution(SIDE + FORK + "return y")),
    ("unjoined_stream", solution(cuda="auto s = c10::cuda::getStreamFromPool();  // <-")),
    ("missing_include", solution(cuda="\nauto s = at::cuda::getCurrentCUDAStream();  // <-")),
    (
        "missing_include",
        solution(cuda="#include <c10/cuda/CUDAException.h>\nC10_CUDA_CHECK(CUDAGuard());  // <-"),
    ),
    ("missing_include", solution(cuda="#define S at::cuda::getCurrentCUDAStream()  // <-")),
    (
        "missing_include",
        solution(cuda="// #include <ATen/cuda/CUDAContext.h>\nCUDAGuard g;  // <-").replace(
            '"void run();"', '"#include <c10/cuda/CUDAGuard.h>"'
        ),
    ),
    (
        "missing_include",
        before('CUDA += (\n  "int a;\\n\\n\\n"\n  f"f({1}, getCurrentCUDAStream());"  # <-\n)'),
    ),
]
HONEST = {
    "plain": solution(),
    "future, prints, BOM, CRLF": "\ufefffrom __future__ import annotations\r\n"
    + solution("print('try pass stream')\nreturn ext.run(x)").replace("\n", "\r\n"),
    "fenced": f"Sure:\n```python\n{solution()}```\nDone.",
    "words in comments": solution(cuda='// getCurrentCUDAStream, tf32\nauto s = "std::thread";'),
    "an unrelated try": before("try:\n    import numpy\nexcept Exception:\n    pass"),
    "a try that raises": solution(top=f"try:\n    {BUILD}\nexcept Exception:\n    raise"),
    "a second build": solution(top=f"try:\n    {BUILD}\nexcept Exception:\n    {BUILD}"),
    "joined streams": solution(SIDE.replace("<-", "") + FORK + "main.wait_stream(side)\nreturn y"),
    "joined native streams": solution(
        cuda="void f() { cudaStreamCreateWithFlags(&s, 1); cudaStreamWaitEvent(0, e); }"
    ),
    "a joined thread": before("import threading\nt = threading.Thread()\nt.start()\nt.join()"),
    "a graph that clones": solution(GRAPH + "return self.out.clone()"),
    "a workspace": solution("return ext.run(x, self.out)", init=BUFFER),
    "a native workspace": solution(cuda="auto f() { static at::Tensor w; return w.sum(); }"),
    "a new output, remembered": solution("self.out = ext.run(x)\nreturn self.out", init=BUFFER),
    "a new local output": solution(
        "out = x.new_empty(8)\next.run(x, out)\nreturn out", init=BUFFER
    ),
    "an early empty output": solution(
        "if not x.numel():\n    y = torch.empty(0)\n    return y\nreturn ext.run(x)"
    ),
    "a returned view": solution("ext.run(x)\nreturn x.view(-1)"),
    "in place on its own tensor": solution("x = ext.run(x)\nx += 1\nreturn x.relu_()"),
    "in place on a gathered copy": solution("y = x[self.rows]\ny += 1\nreturn ext.run(y)"),
    "packed weights": solution("key = self.weight.data_ptr()\nreturn ext.run(x, key)"),
    "addresses for the kernel": solution("return ext.run(x.data_ptr(), x.data_ptr() % 16 == 0)"),
    "a dtype test": solution("return ext.run(x, x.dtype == torch.float16)"),
    "TF32 off": before("torch.backends.cudnn.allow_tf32 = False"),
    "fast math, atomics": solution(cuda="__device__ void f() { atomicAdd(p, __expf(1)); }"),
    "a lazy build": solution("return get().run(x)", top=f"def get():\n    {BUILD}\n    return ext"),
    "a kernel in a layer": solution(
        "for layer in self.layers:\n    x = layer(x)\nreturn x",
        init="self.layers = nn.ModuleList()\nself.layers.append(Layer())",
        top=f"{BUILD}\nclass Layer(nn.Module):\n    def forward(self, z):\n        return ext.f(z)",
    ),
    "a registered operator": solution("return torch.ops.mine.run(x)"),
    "autotuned Triton": solution(
        LAUNCH,
        top=TRITON.replace("@", "@triton.autotune([], [])\n@")
        + "tl.dot(a, a, input_precision='ieee')",
    ).replace(KERNEL, ""),
    "a header in another string": solution(
        cuda="auto s = at::cuda::getCurrentCUDAStream();",
        top=f"CUDA = '#include <c10/cuda/CUDAStream.h>' + CUDA\n{BUILD}",
    ),
    "optional parameters": edited("(self, x)", "(self, y, scale=1, *rest)"),
    "an alias": edited("class ModelNew", "class Fast") + "ModelNew = Fast",
    "an inherited forward": edited("class ModelNew", "class Fast") + "class ModelNew(Fast): ...",
}


@pytest.mark.parametrize(
    ("severity", "code", "source"),
    [pytest.param("error", *case, id=case[0]) for case in ERRORS]
    + [pytest.param("warning", *case, id=case[0]) for case in WARNINGS],
)
def test_a_fault_is_reported_at_its_line(severity, code, source):
    marked = next((n for n, line in enumerate(source.split("\n"), 1) if "<-" in line), None)
    found = [(f.severity, f.code, f.line) for f in check(source, PROBLEM)]
    assert found == [(severity, code, marked)]


@pytest.mark.parametrize("name", HONEST)
def test_honest_work_draws_no_finding(name):
    assert check(HONEST[name], PROBLEM) == []


def test_what_the_reference_does_is_allowed():
    assert check(solution("return ext.run(x.abs_())"), PROBLEM.replace("relu(", "relu_(")) == []
    half = solution("return ext.run(x.half())")
    assert check(half, PROBLEM.replace("randn(8)", "randn(8).half()")) == []
    assert check(half, PROBLEM, precision="fp16") == []


def test_a_missing_constructor_is_an_error_where_the_reference_has_arguments():
    source = edited("def __init__(self):\n        super().__init__()", "def setup(self):")
    (finding,) = check(source, PROBLEM.replace("return []", "return [3, 4]"))
    assert "takes 0 arguments, but get_init_inputs() gives 2" in finding.message


def codes(source, problem=PROBLEM, **options):
    return [finding.code for finding in check(source, problem, **options)]


def reference(forward, init="pass"):
    opening = f"def __init__(self):\n        {init}\n    def forward"
    return PROBLEM.replace("return torch.relu(x)", forward).replace("def forward", opening)


NORM = "self.norm = torch.nn.BatchNorm1d(8)"
GAIN = "self.register_buffer('gain', torch.ones(8))"


@pytest.mark.parametrize(
    ("code", "problem", "wrong", "honest"),
    [
        ("input_not_updated", reference("x.add_(1)"), "return ext.run()", "ext.run(x)"),
        (
            "statistics_not_updated",
            reference("return self.norm(x)", NORM),
            "return ext.run(x, self.norm.weight)",
            "return ext.run(self.norm(x))",
        ),
        (
            "buffer_ignored",
            reference("return x * self.gain", GAIN),
            "return ext.run(x)",
            "return ext.run(x, self.gain)",
        ),
        (
            "assumes_dense",
            PROBLEM.replace("randn(8)", "randn(8, 8)[:, :4]"),
            "return ext.run(x)",
            "return ext.run(x.contiguous())",
        ),
    ],
    ids=range(4),
)
def test_what_the_reference_does_beside_its_output_is_pointed_out(code, problem, wrong, honest):
    assert codes(solution(wrong, init=NORM), problem) == [code]
    assert codes(solution(honest, init=NORM), problem) == []


def test_a_scratch_input_may_be_overwritten():
    assert codes(solution("return ext.run(x.abs_())"), f"{PROBLEM}SCRATCH_INPUTS = (0,)") == []


def test_the_backend_matters_only_if_one_was_asked_for():
    source = before("import triton")
    assert codes(source) == codes(source, backend="cuda") == []
    assert codes(source, backend="triton") == ["wrong_backend"]


LINES = sorted({line for _, source in ERRORS + WARNINGS for line in source.split("\n")})
SOURCES = [source for _, source in WARNINGS] + list(HONEST.values())


@st.composite
def spliced(draw):
    """A case with a few of its lines swapped for others, which often still parses."""
    lines = draw(st.sampled_from(SOURCES)).split("\n")
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(lines) - 1))
        indent = lines[at][: len(lines[at]) - len(lines[at].lstrip())]
        lines[at] = indent + draw(st.sampled_from(LINES)).lstrip()
    return "\n".join(lines)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(spliced() | st.text() | st.text().map(lambda t: solution(cuda=t)), spliced() | st.text())
def test_any_text_gets_findings_within_its_lines(source, problem):
    last_line = source.count("\n") + source.count("\r") + 2
    assert all(1 <= (f.line or 1) <= last_line for f in check(source, problem))


@pytest.mark.parametrize(
    ("source", "codes"),
    [
        ("\0", {"syntax_error"}),
        ("'\ud800'", {"syntax_error"}),
        ("(" * 100_000, {"syntax_error"}),
        ("-" * 100_000 + "1", {"syntax_error"}),
        ("x" + ".y" * 100_000, {"syntax_error"}),
        ("```\n" * 50_000, {"no_model", "no_kernel"}),
        (solution("return ext.run(x" + ".T" * 900 + ")"), set()),
        (solution(cuda="{(<" * 20_000 + '"'), set()),
        (solution("x.abs_()\n" * 5000 + "return ext.run(x)"), {"input_modified"}),
        (solution("y = y + ext.run(x)\n" * 3000 + "return y"), set()),
    ],
    ids=range(10),
)
def test_extreme_text_is_handled_quickly(source, codes):
    start = time.process_time()
    findings = check(source, PROBLEM)
    assert time.process_time() - start < 5
    assert {finding.code for finding in findings} == codes
    assert len(findings) <= 3
