"""The time and memory that `kettle sweep` takes to plan, and to resume, 10,000 episodes.

The run folder is filled with copies of one real episode of ten turns. One in a hundred is cut
short. The logs are dropped from the page cache before each measurement.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import sweeps
from support.dask_cluster import running, wait_for
from support.episodes import FIXED
from support.model_wire import call

from kettle.runs.events_file import read_events
from kettle.runs.folder import EPISODES_FOLDER, EVENTS_FILE, RunFolder
from kettle.sweep.plan import Sweep, read_config

PROBLEMS, MODELS, TURNS = 250, 4, 10
THOUGHT = "The rows are short, so one pass over them will do. " * 60


def script(model: str, problem: int, turn: int) -> object:
    tool = "submit_kernel" if turn == TURNS else "static_check"
    return call(tool, f"{FIXED}# attempt {turn}\n", reasoning=THOUGHT)


def fill(config: Path, model_log: Path) -> int:
    """Returns the bytes written."""
    sweep, written = Sweep(*read_config(config)), 0
    started, (_, *rest) = read_events(model_log)[0], model_log.read_bytes().splitlines(True)
    for index, cell in enumerate(sweep.cells("cpp")):
        names = {"episode_id": cell.id, "label": cell.label, "model": cell.label}
        more = {"problem": sweep.tasks[cell.problem].problem, "sample": cell.sample}
        first = started.model_copy(update=names | more).model_dump_json().encode() + b"\n"
        folder = sweep.folder / EPISODES_FOLDER / cell.id
        folder.mkdir(exist_ok=True)
        lines = rest if index % 100 else rest[:8]
        written += (folder / EVENTS_FILE).write_bytes(b"".join([first, *lines]))
    return written


def uncache(run: Path) -> None:
    os.sync()
    for log in RunFolder(run).logs():
        with log.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(what: str, config: Path, server: sweeps.SweepServer, *options: str) -> None:
    """To the command's end, or to its first request for an episode."""
    uncache(config.with_name("run"))
    asked, began, peak_mb, cpu_s = len(server.asked), time.monotonic(), 0.0, 0.0
    with tempfile.TemporaryFile("w+") as said:
        process = sweeps.start_kettle("sweep", config, *options, stdout=said)

        def is_done() -> bool:
            nonlocal peak_mb, cpu_s
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM"):
                    peak_mb = int(line.split()[1]) * 1024 / 1e6
            cpu_s = sum(process.cpu_times()[:2])
            return len(server.asked) > asked or not running(process)

        wait_for(is_done)
        seconds = time.monotonic() - began
        sweeps.stop(process, signal.SIGINT)
        said.seek(0)
        assert process.returncode == (0 if options else 130), said.read()
    print(f"{what}: {seconds:.1f} s ({cpu_s:.1f} s of CPU), {peak_mb:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10, help="each makes 1,000 episodes")
    samples = parser.parse_args().samples
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch, sweeps.SweepServer(script) as server:
        folder, models = Path(scratch), [server.entry(f"m{n}") for n in range(MODELS)]
        config = sweeps.write_sweep(folder, models, PROBLEMS, samples=samples)
        measure("planning, with --dry-run", config, server, "--dry-run")

        sweeps.write_sweep(folder, models[:1], problems=[{"path": "problems", "ids": [1]}])
        process = sweeps.start_kettle("sweep", config)
        said = process.communicate(timeout=900)[0]
        assert process.returncode == 0, said
        sweeps.write_sweep(folder, models, PROBLEMS, samples=samples)
        written = fill(config, *RunFolder(folder / "run").logs())
        print(f"{len(RunFolder(folder / 'run').logs()):,} logs, {written / 1e9:.2f} GB")
        measure("planning and reading the folder, with --dry-run", config, server, "--dry-run")
        measure("resuming, to the first request", config, server)


if __name__ == "__main__":
    main()
