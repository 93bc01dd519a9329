"""Follows docs/quickstart.md as a reader would."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "quickstart.md").read_text(encoding="utf-8")
FILES = re.findall(r"as\s`([\w.]+)`:\n\n```python\n(.*?)```", PAGE, re.DOTALL)
STEPS = re.findall(r"```sh\n([^`]*)```\n\n```text\n([^`]*)```", PAGE)
# A number, or the words that a measurement or the cache decides.
VARYING = re.compile(
    r"\d[\d,.]*(e[-+]\d+)?( [μm]?s\b)?|-(?=\d)"
    r"|(?<=: )(faster|slower|cannot tell which is faster)"
    r"|memory bandwidth|the cost of a launch|fast build|from the cache"
)


def wording(output):
    """Without line breaks, since the page wraps long lines."""
    return VARYING.sub("", " ".join(output.split()))


@pytest.mark.idle_cores
def test_the_commands_print_what_the_page_shows(tmp_path):
    assert [name for name, _ in FILES] == ["model.py", "solution.py"]
    assert len(STEPS) == PAGE.count("```text") == 3
    for name, text in FILES:
        (tmp_path / name).write_text(text, encoding="utf-8")
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    env = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    statuses = []
    for command, shown in STEPS:
        done = subprocess.run(
            ["bash", "-ec", command],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            encoding="utf-8",
            timeout=500,
            check=False,
        )
        assert wording(done.stdout) == wording(shown), done.stderr
        statuses.append(done.returncode)
    assert statuses == [0, 0, 1]
