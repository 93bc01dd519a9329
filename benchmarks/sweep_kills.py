"""A sweep is stopped by a full disk, killed at random moments, and resumed after each.

After every stop, no process may be left, no logged line may be lost, and no logged reply may have
been asked for again. At the end each episode must be there exactly once.
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import sweeps
from support.dask_cluster import running, wait_for
from support.episodes import FIXED, WRONG
from support.model_wire import call

from kettle.runs.folder import RunFolder

TURNS = 6
EARLY_SHARE = 0.25  # of the kills, which fall while the sweep reads its folder and starts up


def script(model: str, problem: int, turn: int) -> object:
    time.sleep(random.uniform(0, 0.2))
    if turn < TURNS:
        return sweeps.LINT
    return call("submit_kernel", FIXED if problem % 2 else WRONG)


def kill_once(config: Path, server: sweeps.SweepServer, moments: random.Random) -> str:
    asked, began = len(server.asked), time.monotonic()
    process = sweeps.start_kettle("sweep", config)
    if moments.random() < EARLY_SHARE:
        time.sleep(moments.uniform(0, 5))
    else:
        asked += moments.randint(1, 25)
        wait_for(lambda: len(server.asked) >= asked or not running(process))
        time.sleep(moments.uniform(0, 0.6))
    seconds = time.monotonic() - began
    children = sweeps.stop(process, signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL, f"It had ended: {process.stdout.read()}"
    return f"after {seconds:.1f} s, with {children} processes under it"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--episodes", type=int, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    moments = random.Random(options.seed)
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch, sweeps.SweepServer(script) as server:
        keys = {"concurrency": 4, "settings": {"timing": False}}
        config = sweeps.write_sweep(Path(scratch), [server.entry("a")], options.episodes, **keys)
        run = config.with_name("run")
        witness = sweeps.Witness(run, server)

        process = sweeps.start_kettle("sweep", config, through=sweeps.on_small_disk(run, 96))
        said = process.communicate(timeout=600)[0]
        assert process.returncode == 3 and "No space left" in said, said
        witness.check()
        print(f"full disk: {said.splitlines()[-1]}")
        for number in range(1, options.kills + 1):
            how = kill_once(config, server, moments)
            witness.check()
            replies = len(sweeps.recorded_replies(run))
            print(f"kill {number} {how}: {len(RunFolder(run).logs())} logs, {replies} replies")

        process = sweeps.start_kettle("sweep", config)
        said = process.communicate(timeout=3600)[0]
        assert process.returncode == 0, said
        witness.check()
        verdicts = Counter(ended.result.verdict for ended in sweeps.endings(run).values())
        replies = len(sweeps.recorded_replies(run))
    half = options.episodes // 2
    assert verdicts == Counter(correct=options.episodes - half, incorrect=half), verdicts
    print(f"{verdicts.total()} episodes, each once: {dict(verdicts)}")
    lost = len(server.asked) - replies
    print(f"{replies} replies logged and never asked for again; {lost} requests cut off by a stop")


if __name__ == "__main__":
    main()
