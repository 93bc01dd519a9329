"""kettle as pip installs it, away from the checkout. Nothing is downloaded."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src/kettle"
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=550
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def contents(package):
    files = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(package): path.read_bytes() for path in files if path.is_file()}


@pytest.fixture
def project(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "project/src/kettle", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "project")
    return tmp_path / "project"


def install(requirement, venv):
    """Into a new venv that borrows this one's packages, and so its torch, but not its kettle."""
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=venv.parent)
    (site,) = venv.glob("lib/python*/site-packages")
    borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    pip = [venv / "bin/python", "-m", "pip", "install", "--ignore-installed", "--no-compile"]
    run(*pip, *OFFLINE, requirement, cwd=venv)
    return site / "kettle"


def test_the_wheel_runs_the_main_job(project, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, project, cwd=tmp_path)
    installed = install(*tmp_path.glob("kettle-*-py3-none-any.whl"), tmp_path / "my venv")
    assert contents(installed) == contents(project / "src/kettle")
    shutil.rmtree(project)

    python, kettle = tmp_path / "my venv/bin/python", tmp_path / "my venv/bin/kettle"
    found = run(python, "-c", "import kettle; print(kettle.__path__[0])", cwd=tmp_path)
    assert Path(found.strip()) == installed
    job = ["run", "collectives/masked_sum", "--model", "shipped", "--device", "cpu", "--json"]
    (episode,) = json.loads(run(kettle, *job, "--out", "run", cwd=tmp_path))["episodes"]
    assert episode["result"]["verdict"] == "correct"
    assert "masked_sum" in (tmp_path / "run/report/index.html").read_text()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_git_url_installs_the_same_files(project, tmp_path):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *step, cwd=project)
    installed = install(f"git+{project.as_uri()}", tmp_path / "venv")
    assert contents(installed) == contents(project / "src/kettle")
    assert "kettle" in run(tmp_path / "venv/bin/kettle", "--help", cwd=tmp_path)


def test_all_that_is_imported_is_declared():
    """The venvs above have every package, so they would not show one that is left out."""

    def name_of(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [needs for name, needs in project["optional-dependencies"].items() if name != "dev"]
    declared = {name_of(need) for needs in (project["dependencies"], *extras) for need in needs}
    for package in list(declared):  # and what those bring with them
        for distribution in metadata.distributions(name=package):
            needs = distribution.requires or ()
            declared |= {name_of(n) for n in needs if not re.search("extra == .(?!distributed)", n)}
    providers = metadata.packages_distributions()
    imported = {
        (node.module if isinstance(node, ast.ImportFrom) else alias.name).partition(".")[0]
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0)
        for alias in node.names
    }
    undeclared = {
        module
        for module in (imported - {"kettle"}) & providers.keys()
        if not declared & set(map(name_of, providers[module]))
    }
    assert not undeclared
