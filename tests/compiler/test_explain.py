import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kettle.compiler.cxx.header_names import scan_names
from kettle.compiler.diagnostics.hints import hint
from kettle.compiler.diagnostics.parsing import Diagnostic, last_words, parse_diagnostics
from kettle.compiler.diagnostics.source_lines import LineFinder
from kettle.compiler.errors import CompileError
from kettle.compiler.fast.error_triage import UnitContext, certain_errors

CUDA = """#include <torch/extension.h>
void run() {
  k<<<1, 32, 0, at::cuda::getCurrentCUDAStream()>>>();
}"""
NINJA_LOG = """[1/3] /usr/bin/c++ -MMD -isystem /opt/env/include -c /tmp/b/main.cpp -o main.o
FAILED: [code=2] cuda.cuda.o
/usr/local/cuda/bin/nvcc -O3 -c /tmp/b/cuda.cu -o cuda.cuda.o
nvcc warning : incompatible redefinition for option 'compiler-bindir'
/tmp/b/cuda.cu(2): warning #177-D: variable "n" was declared but never referenced
/tmp/b/cuda.cu(3): error: namespace "at::cuda" has no member "getCurrentCUDAStream"
    k<<<1, 32, 0, at::cuda::getCurrentCUDAStream()>>>();
                            ^
1 error detected in the compilation of "/tmp/b/cuda.cu".
ninja: build stopped: subcommand failed.
"""


def test_an_instruction_of_one_architecture_names_its_target():
    log = (
        "ptxas k.ptx, line 21; error   : Instruction 'wgmma.fence' not supported on .target 'sm_90'"
    )
    assert '"9.0a"' in CompileError(parse_diagnostics(log), {}).explain("")


def test_a_log_becomes_the_error_at_the_solutions_line_with_its_fix():
    error = CompileError(parse_diagnostics(NINJA_LOG), {"cuda.cu": CUDA})
    assert error.explain(f'import torch\n\nsource = r"""\n{CUDA}\n"""\n').split("\n") == [
        'line 6 (cuda_sources): error: namespace "at::cuda" has no member "getCurrentCUDAStream"',
        "    k<<<1, 32, 0, at::cuda::getCurrentCUDAStream()>>>();",
        "  Likely fix: Add `#include <ATen/cuda/CUDAContext.h>` to cuda_sources.",
    ]


@pytest.mark.parametrize(
    "log",
    [
        "main.cpp:7:9:   required from here\n/usr/include/a.h:90:3: error: static assertion failed",
        "/usr/include/a.h(90): error: static assertion failed\n   detected during:\n"
        '     instantiation of "void f<T>() [with T=int]" at line 7 of cuda.cu',
    ],
)
def test_an_error_in_a_header_is_placed_at_the_line_that_led_there(log):
    (diagnostic,) = parse_diagnostics(log)
    assert (diagnostic.line, diagnostic.header) == (7, "a.h")


def test_a_flood_is_cut_short_and_escape_codes_are_dropped():
    log = "\n".join(f"main.cpp:{n}:1: error: \x1b[2J /tmp/a/b.h {'x' * 9000}" for n in range(1, 99))
    text = CompileError(parse_diagnostics(log), {"main.cpp": "y" * 9000}).explain("")
    assert len(text) < 3000
    assert "\x1b" not in text and "/tmp" not in text
    assert text.endswith("... and 93 more.")


@pytest.mark.parametrize(
    ("solution", "line"),
    [
        ('a = 1\ns = """\nfirst;\n  bad;\n"""', 4),
        ('s = """\\\nfirst;\nbad;"""', 3),
        ('s = "first;\\nbad;\\n"', 1),
        ('s = ("first;\\n"  # it\'s "a\n\n     "bad;\\n")', 3),
        ('s = r"""puts("\\n");\nfirst;\nbad;"""', 3),
        ('n = "ad"\ns = f"""{{\nfirst;\nb{n};\n}}"""', 4),
        ('old = """other;\nbad;"""\nnew = """first;\nbad;"""', 4),
        ('\ufeffs = """\r\nfirst;\r\nbad;\r\n"""', 3),
        ("s = read()", None),
        ("s = (", None),
    ],
)
def test_finding_the_solutions_line(solution, line):
    assert LineFinder(solution, "#include <a>\nfirst;\nbad;").find(3) == line


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab {}\\'\"#é", max_size=6), min_size=1, max_size=6))
def test_each_line_is_found_in_literals_side_by_side(pieces):
    lines = [f"{piece}{number};" for number, piece in enumerate(pieces)]
    solution = "(\n" + "".join(f"{line + chr(10)!r}\n" for line in lines) + ")"
    source = ast.literal_eval(solution)
    found = [LineFinder(solution, source).find(number + 1) for number in range(len(lines))]
    assert found == list(range(2, len(lines) + 2))


HEADERS = """#define WARP 32
extern "C" { int from_c(int idx); }
namespace at { namespace cuda { struct Known { int member; }; } }
"""


@pytest.mark.parametrize(
    ("message", "line", "certain"),
    [
        ('identifier "idx" is undefined', "idx;", True),
        ('identifier "WARP" is undefined', "WARP;", False),
        ('identifier "from_c" is undefined', "from_c(1);", False),
        ('identifier "dropped" is undefined', "dropped;", False),
        ("'member' is not a member of 'at::cuda'", "at::cuda::member;", True),
        ("'Known' is not a member of 'at::cuda'", "at::cuda::Known k;", False),
        ("'at::cuda' has not been declared", "at::cuda::Guard g;", True),
        ("'at::cuda' has not been declared", "at::cuda::Known k;", False),
        ("name must be a namespace name", "using namespace nvcuda;", True),
        ("name must be a namespace name", "using namespace at;", False),
        ('expected a ";"', "a b c", True),
        ("cannot convert 'c10::Half*' to '__half*'", "f(p);", True),
        ("cannot convert 'c10::Half' to '__half'", "f(v);", False),
    ],
)
def test_an_error_is_certain_unless_something_dropped_could_explain_it(message, line, certain):
    context = UnitContext(line, [range(1, 2)], {"dropped"}, lambda: scan_names(HEADERS))
    assert bool(certain_errors([Diagnostic(message, "cuda.cu", 1)], context)) == certain


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("main.cpp: Assembler messages:\nmain.cpp:1: Error: junk `x'", "assembler: junk `x'"),
        ("/tmp/cc1.s:40: Fatal error: .abort detected.", "assembler: .abort detected"),
        ("{standard input}:9: Error: bad register name", "operands in asm(...)"),
        ("ptxas a.ptx, line 21; error   : Not a name of any known instruction: 'x'", "takes PTX"),
        ("/usr/bin/ld: main.o: relocation R_X86_64_PC32 against `a'\nld: final", "against `a'"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "out of memory"),
        ("main.cpp:1:5: internal compiler error: Segmentation fault", "Segmentation fault"),
        ("something unheard of", "something unheard of"),
        ("", "with status 137"),
    ],
)
def test_every_failure_says_something_to_act_on(said, expected):
    log = f"FAILED: [code=137] main.o\nc++ -c main.cpp\n{said}\nninja: build stopped.\n\n"
    error = CompileError(parse_diagnostics(log) or [last_words(log)], {"main.cpp": "int f();"})
    assert expected in str(error) and "ninja" not in str(error)


@pytest.mark.timeout(20)
def test_thousands_of_errors_and_an_endless_word_are_read_quickly():
    output = "".join(f"main.cpp:{n % 30_000}:1: error: bad {n % 30_000}\n" for n in range(60_000))
    assert len(parse_diagnostics(output)) == 30_000
    error = Diagnostic("expected namespace name", "main.cpp", 1)
    assert hint(error, {"main.cpp": "a" * 500_000}) is None
