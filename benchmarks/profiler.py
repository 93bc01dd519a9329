"""Runs the profiler, the disassembler and the sanitizer on the planted and the tuned kernels.

    python benchmarks/profiler.py FOLDER              all cases, side by side
    python benchmarks/profiler.py FOLDER small_grid   one case: run it again to time a built one

It needs a GPU. For each case it prints the seconds and the text, and writes FOLDER/CASE.json.gz
with the record and all that ncu or compute-sanitizer printed, which the tests can replay.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.planted import BUGS, FLAWS, planted_job, triton_job, tuned_job

from kettle.common.cache import default_cache_dir
from kettle.records.job import Inspection
from kettle.sandbox.sandbox import Sandbox
from kettle.tools.disassemble import describe_disassembly
from kettle.tools.profile import describe_profile
from kettle.tools.sanitize import describe_sanitization

DESCRIBE = {
    "profile": describe_profile,
    "disassemble": describe_disassembly,
    "sanitize": describe_sanitization,
}


def cases():
    small = tuned_job("masked_sum", "small")
    jobs = {name: planted_job(name, "profile") for name in FLAWS}
    jobs |= {name: planted_job(name, "sanitize") for name in BUGS}
    jobs |= {f"tuned_{name}": tuned_job(name, "large") for name in ("logsumexp", "masked_sum")}
    return jobs | {
        "tuned_small": small,
        "reference": small.model_copy(update={"inspection": Inspection(of_reference=True)}),
        "triton": triton_job("profile"),
        "disassembly": tuned_job("logsumexp", "small", "disassemble"),
    }


def listen(recording):
    """Keep what the tools print, and the line tables that their counters are read with."""
    from kettle.judge.tasks.nvidia_tools import read_left_file
    from kettle.judge.tasks.profile import counters
    from kettle.judge.tasks.specimen import Specimen

    probe, read_counters = Specimen.probe, counters.read_counters

    def recorded_probe(*arguments, **options):
        start = time.monotonic()
        probed = probe(*arguments, **options)
        logs = [read_left_file(probed.scratch / name) for name in ("ncu.csv", "sanitizer.log")]
        recording["probes"].append(
            {
                "seconds": time.monotonic() - start,
                "status": probed.status,
                "output": probed.output,
                "failure": probed.failure and probed.failure.model_dump(),
                "log": "".join(logs),
            }
        )
        return probed

    def recorded_counters(reading, capability, lines, quote):
        recording["lines"][reading.symbol] = lines
        return read_counters(reading, capability, lines, quote)

    Specimen.probe, counters.read_counters = recorded_probe, recorded_counters


def record(name, job, folder, scratch):
    sandbox = Sandbox("kettle.worker.main", scratch, hidden=[default_cache_dir()])
    from kettle.judge.judge import Judge

    recording = {"solution": job.solution, "probes": [], "lines": {}, "steps": []}
    listen(recording)
    try:
        judge = Judge("cuda", default_cache_dir(), sandbox)
        recording["machine"] = judge.machine.model_dump(mode="json")
        start = time.monotonic()
        steps = recording["steps"]
        outcome = judge.run(job, lambda step: steps.append((time.monotonic() - start, step)))
        seconds = time.monotonic() - start
        recording["outcome"] = outcome.model_dump(mode="json")
    finally:
        (folder / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(recording).encode()))
        sandbox.close()
    text = DESCRIBE[job.task](outcome)
    spent = f"building {outcome.build.seconds:.1f} s, {outcome.spent}"
    print(f"== {name}: {seconds:.1f} s ({spent}), {len(text)} characters\n{text}\n", flush=True)


def side_by_side(names, folder):
    """A judge takes one job at a time. They build at once, and take turns on the device."""
    children = [subprocess.Popen([sys.executable, __file__, folder, name]) for name in names]
    return max(child.wait(600) for child in children)


def lacks_counters(file):
    recording = json.loads(gzip.decompress(file.read_bytes())) if file.exists() else {}
    return bool(recording.get("outcome", {}).get("counters_missing"))


def main():
    jobs = cases()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("case", nargs="?", choices=list(jobs))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    if given.case:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            return record(given.case, jobs[given.case], given.folder, Path(scratch))
    status = side_by_side(jobs, given.folder)
    # Each confined ncu has a lock file of its own, so they may have got in each other's way.
    for name in [name for name in jobs if lacks_counters(given.folder / f"{name}.json.gz")]:
        status = max(status, side_by_side([name], given.folder))
    return status


if __name__ == "__main__":
    sys.exit(main())
