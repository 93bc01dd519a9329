import re
import shlex
import subprocess
from pathlib import Path

import dask
import pytest
from support import small_problems as problems
from support.dask_cluster import Cluster
from support.http_service import serving

from kettle.common.errors import MachineError
from kettle.executor.dask_pool import DaskPool

MANUAL = Path(__file__).parents[2] / "docs" / "clusters.md"
TOKEN = "a-token-for-this-test"


def follow_the_manual(folder):
    """Makes the certificate, and returns the variables that the manual exports."""
    script = re.search(r"## TLS.*?```sh\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    folder.mkdir()
    command = ["bash", "-ec", f"cd {shlex.quote(str(folder))}\n{script}env -0"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    return dict(line.split("=", 1) for line in printed.stdout.split("\0") if line[:5] == "DASK_")


def test_the_service_grades_on_a_tls_cluster_behind_its_token_and_strangers_stay_out(tmp_path):
    env = follow_the_manual(tmp_path / "ours")
    with Cluster(tmp_path, "--protocol", "tls", env=env) as cluster:
        assert cluster.address.startswith("tls://127.0.0.1:")
        cluster.add_worker()
        with serving("--scheduler", cluster.address, env=env | {"KETTLE_TOKEN": TOKEN}) as service:
            body = {"problem": problems.leaky.source, "solution": "def ("}
            for wrong in ("", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é"):
                assert service.ask("POST", "/v1/evaluate", body, {"Authorization": wrong})[0] == 401
            headers = {"Authorization": f"Bearer {TOKEN}", "Host": "grader.test"}
            _, result = service.ask("POST", "/v1/evaluate", body, headers)
            assert result["verdict"] == "compile_error"
            assert not service.process.children()

        with pytest.raises(MachineError, match=r"Cannot connect.*TLS"):
            DaskPool(cluster.address, "cpu", answer_s=1)
        # A stranger who trusts our certificate, but has a key of their own.
        theirs = follow_the_manual(tmp_path / "theirs")
        theirs |= {name: value for name, value in env.items() if name.endswith("CA_FILE")}
        tls = dask.config.collect_env(theirs)["distributed"]["comm"]["tls"]
        security = {f"distributed.comm.tls.{name}": tls[name] for name in ("ca_file", "client")}
        with dask.config.set(security), pytest.raises(MachineError, match=r"(?i)ssl|closed"):
            DaskPool(cluster.address, "cpu", answer_s=1)
