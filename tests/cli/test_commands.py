"""The commands, as a user's script would use them."""

import json
import re
import subprocess
import sys

import pytest
from support import small_problems as problems
from support.cases import kernels, solution


def honest():
    def forward(x):
        return kernels.leaky(x, 0.1)


def command(*arguments, within=()):
    return subprocess.run(
        [*within, sys.executable, "-m", "kettle", *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=500,
        check=False,
    )


@pytest.fixture
def files(tmp_path):
    """Saved as Windows would, in a folder with a space and an accent."""
    folder = tmp_path / "mes problèmes"
    folder.mkdir()
    texts = {"1_leaky.py": problems.leaky.source, "solution.txt": solution(honest)}
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    return [folder / name for name in texts]


def test_eval_prints_one_json_document(files):
    done = command("eval", *files, "--device", "cpu", "--json", "--seed", "7")
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result["format_version"]) == (0, "correct", 1)
    assert result["environment"]["seed"] == 7
    assert {"median_us", "mean_us", "std_us", "min_us", "samples", "call_us"} <= set(
        result["timing"]["solution"]
    )


def test_a_solutions_fault_is_status_1_and_its_text_cannot_drive_the_terminal(files):
    files[1].write_text("raise ValueError('\\x1b[2J[bold]')")
    done = command("compile", *files, "--device", "cpu")
    assert done.returncode == 1
    assert "[bold]" in done.stdout and "\x1b" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("text", "verdict"),
    [("", "compile_error"), (f"```python\n{solution(honest)}```", "correct")],
    ids=["empty", "fenced"],
)
def test_whatever_a_model_left_in_the_file_gets_a_verdict(files, text, verdict):
    files[1].write_text(text)
    done = command("eval", *files, "--device", "cpu", "--json", "--no-timing")
    assert json.loads(done.stdout)["verdict"] == verdict


def test_a_missing_gpu_is_status_3(files):
    done = command("eval", *files, "--device", "cuda:99")
    assert done.returncode == 3
    assert "--device cpu" in done.stdout


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (["--precision", "fp8"], "'fp8' for precision"),
        (["--timeout", "0"], "for timeout"),
        (["--limit", "ram=1"], "memory_bytes"),
        (["--limit", "source_bytes=10"], "solution.txt"),
        (["--device", "tpu"], "cuda:N"),
    ],
)
def test_bad_usage_is_status_2_and_one_line(files, options, says):
    done = command("eval", *files, *options)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert says in done.stderr


def test_lint_runs_nothing(files):
    assert command("lint", *files).returncode == 0
    files[1].write_text("import os\nos._exit(0)\n")
    done = command("lint", *files, "--json")
    assert done.returncode == 1
    assert "ModelNew" in json.loads(done.stdout)["findings"][0]["message"]


def test_lint_reads_a_solution_under_its_precision(files):
    files[1].write_text(files[1].read_text() + "\ntorch.backends.cuda.matmul.allow_tf32 = True\n")

    def count(*options):
        return len(json.loads(command("lint", *files, "--json", *options).stdout)["findings"])

    assert count() == count("--precision", "tf32") + 1


def test_problems_lists_selects_and_checks(files):
    assert re.search(r"^collectives/logsumexp +small, .*large$", command("problems").stdout, re.M)
    second_level = command("problems", "core", "--level", "2").stdout
    assert "core/swiglu" in second_level and "core/csr_spmm" not in second_level
    folder = files[0].parent
    (folder / "2_broken.py").write_text(problems.leaky.source.replace("(x, 0.1)", "(y, 0.1)"))
    (folder / "3_noisy.py").write_text(problems.with_noise.source)
    listed = json.loads(command("problems", folder, "--id", "1,3-3", "--json").stdout)
    assert [row["number"] for row in listed["problems"]] == [1, 3]
    done = command("problems", folder, "--check", "--device", "cpu")
    first, second, third, summary = done.stdout.splitlines()
    assert first.endswith(": ok") and third.endswith(": ok, random_forward")
    assert "broken" in second and "NameError" in second
    assert (summary, done.returncode) == ("2 of 3 references pass.", 2)


def test_help_does_not_import_torch():
    code = "import sys, kettle.cli.app, kettle.api.functions; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60, check=False).returncode == 0


def test_a_host_without_namespaces_warns_once_and_can_be_refused(files):
    # The limit belongs to the new user namespace, so the host's own stays as it is.
    script = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'
    restricted = ["unshare", "--map-root-user", "sh", "-c", script, "sh"]
    if subprocess.run([*restricted, "true"], timeout=30, check=False).returncode:
        pytest.skip("this host has no user namespaces to take away")
    # A new constant, so that the compilers have to work there too.
    files[1].write_text(solution(honest).replace("slope * x[i]", "slope * x[i] * 1.0f"))
    options = ["eval", *files, "--device", "cpu", "--json"]
    done = command(*options, within=restricted)
    result = json.loads(done.stdout)
    assert result["verdict"] == "correct", result["message"]
    assert "namespaces" in result["environment"]["sandbox_missing"]
    assert done.stderr.count("warning: This host lacks namespaces") == 1
    refused = command(*options, "--require-sandbox", within=restricted)
    assert (refused.returncode, json.loads(refused.stdout)["reason"]) == (3, "sandbox_incomplete")
