import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kettle.backends.table import detect_backend
from kettle.cli.problems import problems_command
from kettle.common.errors import UsageError
from kettle.problems.catalog import (
    SUITE,
    builtin_problems,
    find_problem,
    find_problems,
    shipped_solution,
)
from kettle.problems.selection import Selection
from kettle.records.job import Placement, Settings

PROBLEM = "raise SystemExit('never run')\nclass Model: ...\ndef get_inputs(): ...\n"


def write(root, *names, text=PROBLEM, encoding="utf-8"):
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}# {name}\n", encoding=encoding, errors="replace")
    return str(root)


def names(problems):
    return [problem.name for problem in problems]


@pytest.fixture
def checkout(tmp_path):
    write(tmp_path, "src/prompts/example.py")
    write(tmp_path, "KernelBench/level1/popcorn/helper.py", text="x = 1\n")
    write(
        tmp_path / "KernelBench",
        "level1/original/10_Ten.py",
        "level1/original/2_Two.py",
        "level1/popcorn/2_Ring.py",
        "level1/popcorn/_sources/2_Ring.py",
        "level2/popcorn2/7_Scan.py",
        "stress_refs/large/level1/popcorn/2_Ring.py",
        "stress_refs/xl/level1/popcorn/2_Ring.py",
        "stress_refs2/awkward/level2/popcorn2/7_Scan.py",
    )
    return tmp_path


def test_a_checkout_gives_its_problems_in_order(checkout):
    found = [(p.name, p.level, p.variant, p.number) for p in find_problems(str(checkout))]
    assert found == [
        ("level1/original/2_Two", 1, "original", 2),
        ("level1/original/10_Ten", 1, "original", 10),
        ("level1/popcorn/2_Ring", 1, "popcorn", 2),
        ("level2/popcorn2/7_Scan", 2, "popcorn2", 7),
    ]


def test_rescaled_copies_become_sizes(checkout):
    plain, _, ring, scan = find_problems(str(checkout))
    assert plain.sized_sources == {}
    assert list(ring.sized_sources) == ["large", "xl"]
    assert "stress_refs/xl/" in ring.sized_sources["xl"]
    assert list(scan.sized_sources) == ["awkward"]


@pytest.mark.parametrize("spec", ["..", ".", "2_Ring.py", "../../.."])
def test_a_problem_is_the_same_from_any_folder(checkout, monkeypatch, spec):
    expected = find_problems(str(checkout), variant="popcorn")
    monkeypatch.chdir(checkout / "KernelBench/level1/popcorn")
    assert find_problems(spec, variant="popcorn") == expected


def test_filters_combine(checkout):
    found = find_problems(str(checkout), levels=[1], variant="original", ids=[2])
    assert names(found) == ["level1/original/2_Two"]


def test_kernelbench_files_count_as_the_original_variant(tmp_path):
    (problem,) = find_problems(write(tmp_path, "level3/5_Net.py"), variant="original")
    assert (problem.name, problem.level, problem.variant) == ("level3/5_Net", 3, None)


def test_an_empty_selection_says_what_there_is(checkout):
    with pytest.raises(UsageError, match=r"Levels: 1, 2\. Variants: original, popcorn, popcorn2"):
        find_problems(str(checkout), variant="popcron")


def test_an_id_that_is_missing_is_not_passed_over(checkout):
    with pytest.raises(UsageError, match="id 99"):
        find_problems(str(checkout), ids=[2, 99])


def test_names_stay_unique(tmp_path):
    folder = write(tmp_path, "a/level1/1_X.py", "b/level1/1_X.py", "c/mine.py", "d/mine.py")
    assert sorted(names(find_problems(folder))) == [
        "a/level1/1_X",
        "b/level1/1_X",
        "c/mine",
        "d/mine",
    ]


def test_odd_files_in_a_folder_are_found_or_skipped(tmp_path):
    write(tmp_path, "wide é.py", encoding="utf-8-sig")
    write(tmp_path, "broken.py", text=PROBLEM + "def (:\n")
    write(tmp_path, os.fsdecode(b"caf\xe9.py"), ".venv/hidden.py")
    (tmp_path / "generated.py").write_text("#" * 5_000_000)
    (tmp_path / "dangling.py").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.py")
    assert names(find_problems(str(tmp_path))) == ["broken", "caf\ufffd", "wide é"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32"])
def test_a_file_that_python_cannot_read_is_not_skipped(tmp_path, encoding):
    write(tmp_path, "good.py")
    write(tmp_path, "wide.py", encoding=encoding)
    with pytest.raises(UsageError, match=r"wide\.py.*Save it as UTF-8"):
        find_problems(str(tmp_path))


def test_a_folder_without_problems_is_an_error(tmp_path):
    with pytest.raises(UsageError, match="holds no problem"):
        find_problems(str(tmp_path))


def test_a_suite_is_found_by_its_name():
    suite = find_problems("collectives")
    assert {"collectives/logsumexp", "collectives/masked_sum"} <= set(names(suite))
    assert suite == [p for p in builtin_problems() if p.name.startswith("collectives/")]
    with pytest.raises(UsageError, match="Name one, such as collectives/"):
        find_problem("collectives")


def test_a_built_in_file_keeps_its_name():
    by_path = find_problem(str(SUITE / "collectives/logsumexp.py"))
    assert by_path == find_problem("collectives/logsumexp")


@pytest.mark.parametrize(
    ("spec", "nearest"),
    [
        ("logsumexp", "collectives/logsumexp"),
        ("collectives/masked-sum", "collectives/masked_sum"),
        ("mine/19_relu.py", "mine/19_ReLU.py"),
    ],
)
def test_a_miss_names_the_nearest(tmp_path, monkeypatch, spec, nearest):
    monkeypatch.chdir(write(tmp_path, "mine/19_ReLU.py"))
    with pytest.raises(UsageError, match=f"Did you mean {nearest}"):
        find_problem(spec)


def test_a_selection_from_nothing_is_not_ignored():
    with pytest.raises(UsageError, match="a folder or a suite"):
        problems_command(Settings(), Placement(), Selection(levels=(2,)))


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text() | st.just("x" * 5000))
def test_any_unknown_name_is_a_usage_error(text):
    with pytest.raises(UsageError, match="is not a file"):
        find_problems(f"no such problem {text}")


@pytest.mark.parametrize("backend", ["cuda", "cpp"])
@pytest.mark.parametrize("name", ["collectives/logsumexp", "collectives/masked_sum"])
def test_shipped_solutions_belong_to_the_problems_text(name, backend):
    problem = find_problem(name)
    assert detect_backend(shipped_solution(problem, backend)).name == backend
    assert shipped_solution(problem.model_copy(update={"source": PROBLEM}), backend) is None
