"""Commands that write under a path that the user names replace only what kettle wrote."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.event_logs import faster, sample

from kettle.authoring.export import plan_folders
from kettle.authoring.export.candidates import find_candidates
from kettle.authoring.export.checks import Checked
from kettle.authoring.export.folder import Verified, write_folder
from kettle.authoring.new import check_free, write_captured
from kettle.common.errors import UsageError
from kettle.records.job import Settings
from kettle.report.site import write_report
from kettle.rl.trajectories.export import export_trajectories
from kettle.runs.episode_log import best_kernels
from kettle.runs.folder import RunFolder
from kettle.serve.mcp.session import McpSession

FIXTURES = Path(__file__).parents[1] / "fixtures"
MINE = '<!doctype html>\n<html lang="en">\n<head>\n<title>My notes · kettle</title>'


@pytest.fixture
def run(tmp_path):
    sample(tmp_path / "run", "softmax", faster(2))
    return tmp_path / "run"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("page", ["index.html", "episodes.html", "episodes/*", "problems/*"])
@pytest.mark.parametrize("linked", [False, True])
def test_a_page_that_the_user_has_replaced_stops_the_report(tmp_path, run, page, linked):
    out = write_report([run], tmp_path / "site").parent
    (path,) = out.glob(page)
    if linked:
        path.symlink_to(path.rename(tmp_path / "moved.html"))
    else:
        path.write_text(MINE, encoding="utf-8")
    sample(run, "softmax", faster(3))
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=re.escape(f"replace {path},")):
        write_report([run], out)
    assert contents(tmp_path) == before


def test_pages_of_the_first_release_are_replaced_without_a_ledger(tmp_path, run):
    (tmp_path / "index.html").write_bytes((FIXTURES / "report_v1_start.html").read_bytes())
    assert "softmax" in write_report([run], tmp_path).read_text(encoding="utf-8")


def test_a_ledger_gives_no_right_to_other_files(tmp_path, run):
    ledger = write_report([run], tmp_path / "site").with_name(".ledger.json")
    listed = json.loads(ledger.read_bytes())
    others = [tmp_path / "outside.html", tmp_path / "site/notes.html"]
    for path in others:
        path.write_text("mine")
        listed["pages"][os.path.relpath(path, ledger.parent)] = listed["pages"]["index.html"]
    ledger.write_text(json.dumps(listed, separators=(",", ":")))
    write_report([run], ledger.parent)
    assert "outside" not in ledger.read_text()
    ledger.write_text("mine")
    write_report([run], ledger.parent)
    assert {path.read_text() for path in (*others, ledger)} == {"mine"}


def test_the_mcp_server_refuses_at_the_start(tmp_path):
    (tmp_path / "report").mkdir()
    (tmp_path / "report/index.html").write_text("mine")
    with pytest.raises(UsageError, match=r"report/index\.html, which kettle did not write"):
        McpSession(None, Settings(), None, "default", tmp_path)


def test_a_link_to_nowhere_is_not_a_free_name(tmp_path):
    for name in ("block", "block.py", "chat.jsonl"):
        (tmp_path / name).symlink_to(tmp_path / "absent")
    with pytest.raises(UsageError, match="block exists"):
        plan_folders({"block": []}, tmp_path, overwrite=False)
    with pytest.raises(UsageError, match=r"block\.py exists"):
        check_free(tmp_path / "block.py", overwrite=False)
    with pytest.raises(UsageError, match=r"already holds chat\.jsonl"):
        export_trajectories([FIXTURES / "run_v1"], tmp_path)


def test_capturing_keeps_another_file_that_has_the_name_of_the_weights(tmp_path):
    arguments = (tmp_path / "block.py", torch.nn.Linear(2, 2), [((torch.randn(2, 2),), {})], (), ())
    write_captured(*arguments)
    write_captured(*arguments, overwrite=True)
    (weights,) = tmp_path.glob("*.pt")
    weights.write_text("mine")
    with pytest.raises(UsageError, match="does not hold these weights"):
        write_captured(*arguments, overwrite=True)
    assert weights.read_text() == "mine"


def test_capturing_keeps_a_file_that_has_appeared_since_the_first_check(tmp_path):
    check_free(mine := tmp_path / "block.py", overwrite=False)
    mine.write_text("mine")
    with pytest.raises(UsageError, match=r"block\.py exists"):
        write_captured(mine, torch.nn.Linear(2, 2), [((torch.randn(2, 2),), {})], (), ())
    assert mine.read_text() == "mine"


def test_an_export_keeps_a_folder_that_has_appeared_since_the_first_check(tmp_path):
    ((kernel, *_),) = find_candidates(FIXTURES / "run_v1", None).values()
    (folder,) = plan_folders({"block": [kernel]}, tmp_path, overwrite=False)
    folder.mkdir()
    (folder / "problem.py").write_text("mine")
    record = Verified.model_validate_json((FIXTURES / "verified_v2.json").read_text())
    (_, log), *_ = RunFolder(FIXTURES / "run_v1").episodes()
    checked = Checked(best_kernels([log])[0].result, record.guard)
    with pytest.raises(UsageError, match="block exists"):
        write_folder(folder, kernel, checked, overwrite=False)
    assert [file.read_text() for file in tmp_path.rglob("*.*")] == ["mine"]
    write_folder(folder, kernel, checked, overwrite=True)
    assert (folder / "problem.py").read_text() == kernel.problem.source


def test_pages_and_scores_are_utf8_in_an_ascii_locale(tmp_path):
    sample(tmp_path, "softmax", faster(2), model="chat/模型")
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    def kettle(*arguments):
        command = [sys.executable, "-m", "kettle", *arguments, tmp_path]
        return subprocess.check_output(command, env=env, timeout=120).decode()

    assert "模型" in kettle("scores", "--csv")
    assert json.loads(kettle("scores", "--json"))["scores"][0]["model"] == "chat/模型"
    assert "模型" in Path(kettle("report").strip()).read_text(encoding="utf-8")
