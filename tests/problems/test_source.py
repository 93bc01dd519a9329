import ast
import codecs
import runpy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kettle.backends.table import BACKENDS, detect_backend
from kettle.common.errors import UsageError
from kettle.problems.source import clean_solution, read_source
from kettle.problems.workloads import named_workloads
from kettle.records.job import Problem

CODE = 'class ModelNew:\n\tname = "café"\n'
quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@pytest.fixture
def read(tmp_path):
    def write_and_read(data, limit_bytes=1000):
        path = tmp_path / "ma solución.py"
        path.write_bytes(data)
        return read_source(path, limit_bytes)

    return write_and_read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_and_line_ends_change_nothing(read, newline):
    assert read(("\ufeff" + CODE.replace("\n", newline)).encode()) == CODE


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_what_python_cannot_import_is_refused(read, encoding, mark):
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        read((mark + CODE).encode(encoding))


@pytest.mark.parametrize(
    "header", ["# -*- coding: latin-1 -*-\n", "#!/bin/py\r\n# coding=cp1252\n"]
)
def test_a_file_with_a_coding_line_means_the_same_when_saved_again(read, tmp_path, header):
    copy = tmp_path / "copy.py"
    copy.write_text(read((header + CODE).encode("latin-1")), encoding="utf-8")
    assert runpy.run_path(str(copy))["ModelNew"].name == "café"


def test_a_coding_line_after_code_is_only_a_comment(read):
    text = "x = 'é'\n# coding: latin-1\n"
    assert read(text.encode()) == text


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (CODE.encode("latin-1"), "line 2: the text is not valid utf-8"),
        (b"# coding: klingon\n", "unknown encoding: klingon"),
        (b"# coding: hex\n", "'hex' is not a text encoding"),
        (b"x = 1\n".decode().encode("utf-16-le"), "NUL bytes"),
        (codecs.BOM_UTF8 + b"# coding: latin-1\n", "Save it as UTF-8"),
        (b"#" * 1001, "limit of 1,000 bytes"),
    ],
)
def test_unreadable_text_is_refused_with_its_cause(read, data, complaint):
    with pytest.raises(UsageError, match=complaint):
        read(data)


def test_a_file_of_exactly_the_limit_is_read(read):
    assert len(read(b"#" * 1000)) == 1000


def test_a_huge_file_is_refused_without_reading_it(tmp_path):
    with (tmp_path / "huge.py").open("wb") as sparse:
        sparse.truncate(2**40)
    with pytest.raises(UsageError, match="larger than"):
        read_source(tmp_path / "huge.py", 1000)


@pytest.mark.parametrize(("name", "cause"), [("gone.py", "No such file"), ("", "Is a directory")])
def test_a_bad_path_is_refused_with_its_cause(tmp_path, name, cause):
    with pytest.raises(UsageError, match=cause):
        read_source(tmp_path / name, 1000)


@quick
@given(
    st.sampled_from([b"", codecs.BOM_UTF8, codecs.BOM_UTF16_BE, b"#coding:utf-7\n", b"#coding:"]),
    st.binary(max_size=40),
)
def test_any_bytes_give_clean_text_or_a_usage_error(tmp_path_factory, prefix, data):
    path = tmp_path_factory.getbasetemp() / "any.py"
    path.write_bytes(prefix + data)
    try:
        text = read_source(path, 1000)
    except UsageError as error:
        assert "any.py" in str(error)
    else:
        assert not {0, ord("\r")} & set(text.encode())


@pytest.mark.parametrize(
    "reply",
    [
        f"```python\n{CODE}```",
        f"\ufeffHere's the kernel:\r\n\r\n```py\r\n{CODE}```\r\nIt's faster.",
        f"~~~\n{CODE}~~~\n",
        f"```python\n{CODE.rstrip()}```\n",
        f"Cut short:\n```python\n{CODE}",
        f"{CODE}```\n",
        f"Install:\n```bash\npip install ninja\n```\n```python\n{CODE}```\n```python\nrun()\n```",
        f"First:\n```python\nclass ModelNew: 0\n```\nBetter:\n```python\n{CODE}```",
        "1. Save this:\n   ```python\n   class ModelNew:\n       name = 'café'\n   ```",
        f'```python\n"""Use:\n```\nModelNew()\n```\n"""\n{CODE}```',
    ],
)
def test_a_fenced_solution_keeps_its_line_numbers(reply):
    model = ast.parse(clean_solution(reply)).body[-1]
    assert model.body[0].value.value == "café"
    assert "café" in reply.splitlines()[model.lineno]


@pytest.mark.parametrize("ending", ["", "def broken(:\n"])
def test_code_that_only_mentions_a_fence_is_left_alone(ending):
    code = f'"""Use:\n```python\nModelNew()\n```\n"""\n{CODE}{ending}'
    assert clean_solution(code) == code


def test_a_syntax_error_inside_a_fence_stays_at_its_line():
    with pytest.raises(SyntaxError) as caught:
        ast.parse(clean_solution("It's here:\n```python\nclass ModelNew:\n    x = = 1\n```"))
    assert caught.value.lineno == 4


@quick
@given(st.lists(st.sampled_from(["```", "~~~py", '"""', "class ModelNew: 0"]) | st.text()))
def test_cleaning_any_text_only_blanks_lines(lines):
    text = "\n".join(lines).replace("\r", "").replace("\ufeff", "")
    for before, after in zip(text.split("\n"), clean_solution(text).split("\n"), strict=False):
        assert after.strip() in before


BUILD = "from torch.utils.cpp_extension import load_inline as build\n"


@pytest.mark.parametrize(
    ("source", "backend"),
    [
        (BUILD + "build('a', CPP, cuda_sources=CUDA)", "cuda"),
        (BUILD + "def f():\n  build('a', '', '__global__ void k() {}')", "cuda"),
        (BUILD + "import triton\nbuild('a', CPP, with_cuda=True)", "cuda"),
        (BUILD + "build('a', CPP, cuda_sources=None)  # not __global__", "cpp"),
        ("import torch\ntorch.utils.cpp_extension.load_inline('a', CPP)", "cpp"),
        ("import triton.language as tl", "triton"),
        ("from triton import jit", "triton"),
        ("import triton\nfrom triton.experimental import gluon\ngluon.jit", "gluon"),
        ("import triton, cutlass.cute as cute\ncute.jit", "cute"),
        ("import triton, tilelang\ntilelang.jit", "tilelang"),
        ("import torch\ntorch.cuda._compile_kernel('__global__ void k() {}', 'k')", "cuda"),
        ("from torch.utils.cpp_extension import load\nload('a', ['a.cu'])", "cuda"),
        ("import torch  # no triton, no load_inline", None),
        ("def broken(:", None),
        ("\0", None),
        pytest.param("-" * 100_000 + "1", None, id="deep"),
    ],
)
def test_the_backend_is_read_off_the_code(source, backend):
    assert detect_backend(source) == BACKENDS.get(backend)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("SIZES = {'small': {'N': 1}, 'large': {'N': 2**30}}", ["small", "large", "xl"]),
        ("SIZES: dict = dict(xl={}, tiny={})", ["xl", "tiny"]),
        ("SIZES = [64, 128]", ["xl"]),
        ("def f():\n    SIZES = {'local': {}}", ["xl"]),
        ("def broken(:", ["xl"]),
    ],
)
def test_sizes_come_from_the_file_and_its_copies(source, names):
    assert (
        list(named_workloads(Problem(name="p", source=source, sized_sources={"xl": ""}))) == names
    )
