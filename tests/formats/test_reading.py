"""Other benchmarks' files: what is found in them, and what is said of bad ones."""

import json
import re
import subprocess
import sys

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from support import benchmarks
from support.benchmarks import CASES, KERNEL, MATRIX, manifest, sol, write

from kettle.common.errors import UsageError
from kettle.problems.arguments import problem_from
from kettle.problems.catalog import find_problem, find_problems
from kettle.problems.formats.arithmetic import calculate
from kettle.problems.formats.table import FORMATS
from kettle.problems.hub import named_models
from kettle.problems.solutions import pack, read_solution, solution_files, unpack
from kettle.problems.source import clean_solution
from kettle.problems.workloads import named_workloads, select_workloads, sizes_in_brief
from kettle.search.terms import problem_terms
from kettle.sweep.solution_files import match_solutions
from kettle.tools.static_check import check_solution

EXTENSION = 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ m.def("{}", &f); }}\n'


def within(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


@pytest.fixture
def checkout(tmp_path):
    files = within("sol/gap", sol()) | within("trace", benchmarks.flashinfer())
    files |= within("mode", benchmarks.GPU_MODE) | within("site", benchmarks.KERNELBENCH_COM)
    return write(tmp_path / "mes tâches", files | within("robust", benchmarks.ROBUST))


def test_a_checkout_lists_each_problem_once_and_runs_none(checkout, tmp_path):
    for path in checkout.rglob("*.py"):
        with path.open("a") as file:
            file.write(f"\nopen({str(tmp_path / 'ran')!r}, 'w')\n")
    listed = {p.name: (p.format, *named_workloads(p)) for p in find_problems(str(checkout))}
    assert listed == {
        "sol/gap": ("sol", "1", "2"),
        "gap": ("flashinfer", "1", "2"),
        "idle": ("flashinfer",),
        "mode/gap_py": ("gpu_mode", "test-1", "benchmark-1", "benchmark-2"),
        "site/01_gap": ("kernelbench_com", "1", "2"),
        "robust/gap/forward": ("robust_forward", "multi-1", "single-1"),
        "robust/gap/backward": ("robust_backward", "multi-1", "single-1"),
    }
    assert not (tmp_path / "ran").exists()


def test_a_listing_names_a_malformed_file_and_goes_on(checkout):
    write(checkout, within("sol/gap", sol(CASES * 2)) | {"a/task.yml": "files:\n\t- a"})
    command = [sys.executable, "-m", "kettle", "problems", checkout]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    listed = dict(line.split(maxsplit=1) for line in done.stdout.splitlines())
    assert (len(listed), listed["sol/gap"], listed["idle"]) == (7, "1 to 4", "(no workloads)")
    assert done.returncode == 2 and "a/task.yml, line 2" in done.stderr


def test_a_data_file_may_lie_in_another_copy_of_the_data_set(tmp_path, monkeypatch):
    stored = {"a": {"type": "safetensors", "path": "./blob/a.safetensors", "tensor_key": "a"}}
    traces = (json.dumps({"workload": case}) for case in (CASES[0] | {"inputs": stored}, CASES[1]))
    files = benchmarks.flashinfer() | {"workloads/elementwise/gap.jsonl": "\n".join(traces)}
    path = str(write(tmp_path / "trace", files) / "definitions/elementwise/gap.json")
    assert sizes_in_brief(find_problem(path)) == "1, 2 (a file is missing for 1)"
    save_file({"a": numpy.zeros((3, 8), "float32")}, tmp_path / "a.safetensors")
    monkeypatch.setenv("FLASHINFER_TRACE_DIR", str(tmp_path))
    assert sizes_in_brief(find_problem(path)) == "1, 2"


@pytest.mark.parametrize(
    ("folder", "names"),
    [
        ("sol/gap", "definition.json workload.jsonl"),
        ("mode/gap_py", "task.yml reference.py"),
        ("site/01_gap", "problem.yaml reference.py"),
    ],
)
def test_a_problem_is_its_folder_or_one_of_its_files(checkout, folder, names):
    whole = find_problem(str(checkout / folder))
    assert [find_problem(str(checkout / folder / name)) for name in names.split()] == [whole] * 2


def test_files_joined_as_tail_does_are_the_same_problem(checkout):
    files = {name: text for name, text in sol().items() if name != "reference.py"}
    joined = problem_from(
        "\n".join(f"==> gap/{name} <==\n{text}\n" for name, text in files.items())
    )
    assert named_workloads(joined) == named_workloads(find_problem(str(checkout / "sol/gap")))
    with pytest.raises(UsageError, match="not a problem in any format"):
        problem_from("==> notes.txt <==\n")


def test_tests_are_timed_only_if_one_comes_last(checkout):
    problem = find_problem(str(checkout / "mode/gap_py"))
    assert [each.timed for each in select_workloads(problem, ())] == [False, True, True]
    assert select_workloads(problem, ["test-1"])[0].timed


def test_a_changed_workload_makes_another_problem_for_a_resumed_run(tmp_path):
    both = [write(tmp_path / str(n), sol(CASES[:n])) for n in (1, 2)]
    assert len({problem_terms(find_problem(str(each)), None).source for each in both}) == 2


def with_axis(expression):
    return sol(axes={"rows": {"type": "var"}, "width": {"type": "expr", "expression": expression}})


@pytest.mark.parametrize(
    ("files", "says"),
    [
        (sol() | {"definition.json": '{\n"name": 1,,}'}, r"definition.json, line 2: .* not valid"),
        (
            sol(inputs={"a": MATRIX | {"dtype": "float"}}),
            "definition.json: `inputs.a.dtype` should",
        ),
        (sol([CASES[0], {"axes": {}}]), "workload.jsonl, line 3: the axis 'rows' has no value"),
        (sol([{"axes": {"rows": 1}, "inputs": {"a": {"type": "scalar"}}}]), "needs a `value`"),
        (with_axis("rows / 2"), "the axis width comes to 1.5"),
        (with_axis("9 ** 9 ** 9"), "too large"),
        (with_axis("__import__('os')"), "only numbers, names"),
        ({"task.yml": "files:\n\t- a"}, "task.yml, line 2: this is not valid YAML"),
        ({"task.yml": f"a: &a [1]\nb: [{'*a, ' * 17}]"}, "more than 16 aliases"),
        ({"task.yml": "files: !!python/object/apply:os.getcwd []"}, "not valid YAML"),
        ({"task.yml": "files: [{name: reference.py, source: task.yml}]"}, "not a Python file"),
        ({"task.yml": "files: [{name: ../a.py, source: a.py}]"}, "`files.0.name` should"),
        (benchmarks.KERNELBENCH_COM | {"01_gap/shapes.py": "SHAPES = f()"}, "must spell SHAPES"),
        (benchmarks.KERNELBENCH_COM | {"01_gap/shapes.py": "\nSHAPES = ["}, "line 2: .* Python"),
        (benchmarks.ROBUST | {"gap/config_forward.json": "[]"}, "config_forward.json: it should"),
    ],
)
def test_a_malformed_file_is_named(tmp_path, files, says):
    with pytest.raises(UsageError, match=says) as raised:
        find_problems(str(write(tmp_path, files)))
    assert str(tmp_path) in str(raised.value)


FORMULAS = st.recursive(
    st.sampled_from(["n", "m", "0", "3", "17", "2.5"]),
    lambda parts: (
        st.tuples(parts, st.sampled_from(["+", "-", "*", "/", "//", "%"]), parts).map(" ".join)
        | parts.map("({})".format)
        | parts.map("-{}".format)
        | parts.map("({}) ** 2".format)
    ),
    max_leaves=5,
)


@given(FORMULAS)
def test_a_formula_has_the_value_that_python_gives_it(formula):
    values = {"n": 6, "m": 4}
    try:
        expected = eval(formula, {}, values)
    except ZeroDivisionError:
        with pytest.raises(ValueError, match="zero"):
            calculate(formula, values)
    else:
        assert abs(expected) > 2**80 or calculate(f" {formula} ", values) == expected


@given(st.text("n019e.j+-*/%() \n[],'\0é", max_size=12))
def test_any_text_is_a_real_number_or_a_clear_error(text):
    try:
        assert abs(float(calculate(text, {"n": 3}))) <= 2**80
    except ValueError as error:
        assert re.match(r"(?s).* cannot be worked out: .", str(error))


LINES = st.lists(st.sampled_from(["x = 1", "```", "// ==", "", "<think>", " ==> a <=="]))
PATHS = st.sampled_from(["a.py", "pkg/b c.py", "k.cu", "inc/k.h"])


@given(st.dictionaries(PATHS, LINES.map("\n".join), min_size=1))
def test_files_come_back_from_their_one_text(files):
    returned = unpack(clean_solution(pack(files)))
    assert returned == {path: f"{text.rstrip()}\n" for path, text in files.items()}


@pytest.mark.parametrize("path", ["../up.py", "/etc/x.py", "a/../../b.py", ".hidden/a.py", "a//b"])
def test_no_file_of_a_solution_lies_outside_it(path, tmp_path):
    for text in (f"# ==> {path} <==\n", manifest({path: "x"}, f"{path}::run")):
        with pytest.raises(UsageError, match="plain relative path"):
            solution_files(text, FORMATS["sol"])


@pytest.mark.parametrize("suffix", [".py", ".cu", ".json"])
def test_too_long_a_name_is_a_clear_error(tmp_path, suffix):
    with pytest.raises(UsageError):
        read_solution(tmp_path / f"{'x' * 300}{suffix}", 100)


def test_a_solution_folder_gives_only_code_and_knows_its_entry(tmp_path):
    files = {f"{way}.cu": EXTENSION.format(way) for way in ("forward", "backward")}
    files |= {"shared.cu": '#include "part.cu"', "part.cu": "", "secret.txt": "x", ".git/a.py": ""}
    text = read_solution(write(tmp_path, files | benchmarks.ROBUST), 10**5)
    found = solution_files(text, FORMATS["robust_backward"])
    assert (found.entry_file, found.compiled) == ("backward.cu", ["backward.cu", "shared.cu"])
    assert "secret" not in text and ".git" not in text
    with pytest.raises(UsageError, match="larger than the limit of 300 bytes"):
        read_solution(tmp_path, 300)
    (tmp_path / "link.h").symlink_to("secret.txt")
    with pytest.raises(UsageError, match=r"link\.h is not an existing Python, C"):
        read_solution(tmp_path, 10**5)


def test_a_manifest_finds_the_sources_that_it_only_names(tmp_path):
    write(tmp_path, {"solution.json": manifest({"kernel.py": None}), "kernel.py": "run = 1"})
    found = solution_files(read_solution(tmp_path, 10**5), FORMATS["sol"])
    assert (found.files, found.manifest.name) == ({"kernel.py": "run = 1\n"}, "mine")
    (tmp_path / "kernel.py").unlink()
    with pytest.raises(UsageError, match=r"lists kernel\.py with no content"):
        read_solution(tmp_path / "solution.json", 10**5)


@pytest.mark.parametrize("name", ["best.py", "tuned.cu", "tuned.json"])
def test_the_one_text_reads_back_from_any_file(tmp_path, name):
    text = read_solution(write(tmp_path, {"k.cu": '#include "k.h"', "k.h": ""}) / "k.cu", 999)
    (tmp_path / name).write_text(text)
    assert (list(unpack(text)), read_solution(tmp_path / name, 999)) == (["k.cu", "k.h"], text)


def test_stored_solutions_are_matched_by_their_folders(checkout, tmp_path):
    names = ("gap_py/submission.py", "gap/backward.cu", "sol/gap/solution.json", "scores.json")
    folder = write(tmp_path / "kernels", dict.fromkeys(names, ""))
    matched = match_solutions(folder, find_problems(str(checkout)))
    assert {path.name: problem.name for path, problem in matched.items()} == {
        "submission.py": "mode/gap_py",
        "backward.cu": "robust/gap/backward",
        "solution.json": "sol/gap",
    }


@pytest.mark.parametrize(
    ("problem", "solution", "codes"),
    [
        ("sol/gap", f"{KERNEL}def run(b, a, out):\n    gap(a, b, out)\n", []),
        ("sol/gap", EXTENSION.format("run"), []),
        ("sol/gap", manifest({"kernel.py": "def run(:", "other.py": ""}), ["syntax_error"]),
        ("sol/gap", json.dumps({"sources": []}), ["no_model"]),
        ("mode/gap_py", f"{KERNEL}def custom_kernel(data):\n    return gap(*data)\n", []),
        ("mode/gap_py", f"{KERNEL}def run(data):\n    return gap(*data)\n", ["no_model"]),
        ("site/01_gap", benchmarks.KERNELBENCH_COM["01_gap/solution.py"], []),
    ],
    ids=lambda value: str(value)[:12],
)
def test_lint_knows_each_kind_of_solution(checkout, problem, solution, codes):
    found = check_solution(solution, find_problem(str(checkout / problem)), "fp32")
    assert [finding.code for finding in found] == codes


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("name = 'a/b-1.5'\nA.from_pretrained(self.name)\nB.from_pretrained(name)", ("a/b-1.5",)),
        ("A.from_pretrained('gpt2')  # B.from_pretrained('other')", ("gpt2",)),
        ("'''Use A.from_pretrained('gpt2').'''", ()),
        *(
            (f"A.from_pretrained({bad!r})", ())
            for bad in ("..", "a/../b", "/a", "a/b/c", "a--b", "")
        ),
    ],
)
def test_only_a_hub_name_is_a_model(source, names):
    assert named_models(source) == names
