"""Solutions of several files, which `load` builds."""

import asyncio
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kettle.backends.example_job import example_job
from kettle.backends.table import BACKENDS
from kettle.compiler.cxx.includes import leading_headers
from kettle.compiler.cxx.local_includes import CannotInline, inline_includes
from kettle.compiler.cxx.tokens import code_tokens
from kettle.compiler.diagnostics.origins import origin_of
from kettle.compiler.request import BuildRequest
from kettle.worker.programs.source_files import reading_files, with_own_headers

GUARDS = ["#pragma once\n{text}", "#ifndef H{n}\n#define H{n}\n{text}#endif  // H{n}\n", "{text}"]
CONDITIONS = ["{}", "#if 0\n{}#endif\n", "#if 1\n{}#endif\n", "#ifdef H1\n{}#endif\n"]
_includes = st.lists(st.tuples(st.integers(0, 3), st.sampled_from(CONDITIONS)), max_size=3)

FILES = {
    "include/gap.h": '\ufeff#pragma once\r\n#include <torch/extension.h>\r\n#include "square.h"\r\n'
    "torch::Tensor gap(torch::Tensor a, torch::Tensor b);\r\n",
    "include/square.h": "#ifndef SQUARE_H\n#define SQUARE_H\n"
    "inline float square(float x) { return x * x; }\n#endif\n",
    "my gap.cpp": """#include <gap.h>
#include "include/square.h"
torch::Tensor gap(torch::Tensor a, torch::Tensor b) {
  auto out = torch::empty_like(a);
  const float *x = a.data_ptr<float>(), *y = b.data_ptr<float>();
  for (int64_t i = 0; i < a.numel(); ++i) out.data_ptr<float>()[i] = square(x[i] - y[i]);
  return out;
}""",
    "module.cc": '#include "gap.h"\n'
    'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("gap", gap); }',
}
SOLUTION = """
import pathlib, torch
from torch.utils.cpp_extension import load

here = pathlib.Path(__file__).parent
(here / "include").mkdir()
for name, text in {files!r}.items():
    (here / name).write_bytes(text.encode())
extension = load(
    "gap",
    [str(here / "my gap.cpp"), "module.cc"],
    extra_cflags=["-O3", "-fopenmp", "-march=native"],
    extra_include_paths=[str(here / "include")],
)

class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        return extension.gap(a, b)
"""


def preprocess(file):
    done = subprocess.run(["c++", "-E", "-P", file], capture_output=True, text=True, check=True)
    return done.stdout.split()


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(GUARDS), _includes), min_size=4, max_size=4), _includes)
def test_inlined_headers_read_as_the_preprocessor_reads_them(headers, top):
    def body(name, included):
        lines = [condition.format(f'#include "{n}.h"\n') for n, condition in included]
        return "".join([f"before_{name}\n", *lines, f"after_{name}\n"])

    with tempfile.TemporaryDirectory() as name:
        root = Path(name).resolve()
        for n, (guard, included) in enumerate(headers):
            # Only guarded files may include each other.
            included = [
                each
                for each in included
                if each[0] > n or GUARDS[2] not in (guard, headers[each[0]][0])
            ]
            (root / f"{n}.h").write_text(guard.format(n=n, text=body(n, included)))
        (file := root / "top.cpp").write_text(body("top", top))
        flat = inline_includes(file.read_text(), file, [], root)
        (root / "flat.cpp").write_text(flat)
        assert "#include" not in flat
        assert preprocess(root / "flat.cpp") == preprocess(file)
        for number, line in enumerate(flat.split("\n"), 1):
            if line.startswith(("before", "after")):
                origin, at = origin_of(flat, number)
                assert (root / origin).read_text().split("\n")[at - 1] == line


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "include").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_bytes(text.encode())
    return tmp_path.resolve()


def test_a_request_names_no_path_and_keeps_torchs_header_first(home):
    request = BuildRequest(
        name="a", cpp_sources=('#include "gap.h"',), extra_cflags=(f"-I{home}/include", "-O3")
    )
    for sent in (with_own_headers(request), reading_files(request, [home / "my gap.cpp"])):
        assert str(home) not in sent.model_dump_json() and sent.extra_cflags == ("-O3",)
        assert leading_headers(code_tokens(sent.cpp_sources[0])) == ["torch/extension.h"]
        assert sent.cpp_sources[0].count("inline float square") == 1


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("a.cpp", '#include "a.cpp"', ()),
        ("a.cpp", '#define NAME "gap.h"\n#include NAME', ()),
        ("a.cpp", "", ("helper.o",)),
        ("a.sycl", "", ()),
    ],
)
def test_what_cannot_be_sent_is_left_to_torch(home, name, text, flags):
    (home / name).write_text(text)
    with pytest.raises(CannotInline):
        reading_files(BuildRequest(name="a", cpp_sources=(), extra_ldflags=flags), [home / name])


def test_load_gets_the_cached_fast_build_and_errors_name_the_file(executor, tmp_path):
    def grade(files):
        job = example_job(BACKENDS["cpp"], "evaluate")
        job = job.model_copy(update={"solution": SOLUTION.format(files=files)})
        return asyncio.run(executor.submit(job))

    files = FILES | {"my gap.cpp": f'{FILES["my gap.cpp"]}\nauto own = "{tmp_path.parent.name}";'}
    results = [grade(files), grade(files)]
    assert [(r.verdict, r.build.path) for r in results] == [
        ("correct", "fast"),
        ("correct", "cached"),
    ]
    broken = grade(files | {"include/square.h": FILES["include/square.h"].replace("* x", "* y")})
    assert broken.verdict == "compile_error"
    assert broken.message.startswith("square.h, line 3: error: 'y' was not declared")
    assert broken.message.count("error:") == 1
