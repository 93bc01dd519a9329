"""Each case takes about a second at most, and would take minutes if time grew with the square."""

import time

import pytest

from kettle.compiler.cxx.split import Split
from kettle.compiler.cxx.tokens import code_tokens
from kettle.compiler.diagnostics.source_lines import LineFinder
from kettle.compiler.errors import NeedsStockBuild
from kettle.tools.arguments import Edit, KernelArguments
from kettle.tools.static_check import check


@pytest.fixture(autouse=True)
def in_good_time():
    start = time.process_time()
    yield
    assert time.process_time() - start < 20


def test_many_handlers_of_a_long_try():
    source = "try:\n" + " f(x)\n" * 5000 + "except Exception: pass\n" * 5000
    assert {finding.code for finding in check(source, "")} == {"no_model", "no_kernel"}


def test_a_line_among_many_strings():
    solution = "".join(f'é{n} = """é\nint a{n};"""\n' for n in range(10_000))
    assert LineFinder(solution, "int a9000;").find(1) == 18_002


def test_a_kernel_call_after_many_comparisons():
    source = "__global__ void k() {} void f() {" + "a > (b) + " * 20_000 + "k<A<(1 > 0)>>(); }"
    with pytest.raises(NeedsStockBuild, match="a call of the kernel k"):
        Split(code_tokens(source))


def test_nested_launches():
    source = "__global__ void k() {} void f() {" + "k<<<1, 1>>>(" * 5000 + ")" * 5000 + "; }"
    with pytest.raises(NeedsStockBuild, match="among the arguments"):
        Split(code_tokens(source)).host_half()


def test_many_uses_of_a_long_chain_of_macros():
    macros = "".join(f"#define M{n} M{n + 1}\n" for n in range(4000))
    with pytest.raises(NeedsStockBuild, match="chains of macros"):
        Split(code_tokens(macros + "void f() { M0; }" * 4000))


def test_an_edit_that_nearly_matches_everywhere():
    search = "ab" + "a" * 300_000
    edit = Edit(search=search, replace="c")
    arguments = KernelArguments(kernel_code=search + "a" * 700_000, edits=(edit,))
    assert arguments.source({}) == "c" + "a" * 700_000
