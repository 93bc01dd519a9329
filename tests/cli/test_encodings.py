import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[1] / "fixtures" / "run_v1"


def kettle(encoding, *arguments):
    command = [sys.executable, "-m", "kettle", *arguments]
    env = os.environ | {"PYTHONIOENCODING": encoding}
    return subprocess.run(command, capture_output=True, env=env, timeout=300, check=False)


@pytest.mark.parametrize("encoding", ["ascii", "latin-1"])
def test_a_table_is_printed_in_any_encoding(encoding):
    done = kettle(encoding, "scores", RUN)

    assert done.returncode == 0 and b"timed by wall clock" in done.stdout, done.stderr


def test_json_is_valid_and_whole_in_any_encoding(tmp_path):
    (solution := tmp_path / "solution.py").write_text('raise ValueError("é→😀")\n', "utf-8")
    done = kettle(
        "latin-1", "eval", "collectives/masked_sum", solution, "--device", "cpu", "--json"
    )

    assert "é→😀" in json.loads(done.stdout)["message"]
