"""Ceilings count only if they were undisturbed, and only ever rise."""

import os
import subprocess
import sys

import pytest
import torch
from support.event_logs import MACHINE

from kettle.common.cache import Cache
from kettle.judge.timing.roofline import _stored, keep_ceilings, known_ceilings
from kettle.records.roofline import Ceilings
from kettle.worker.clocks.ceilings import _Sampler, measure_ceilings
from kettle.worker.clocks.timers import EventClock, WallClock

BUSY = Ceilings(dram_gb_s=10, fp32_tflops=3, launch_floor_us=9, disturbed=True)
QUIET = Ceilings(dram_gb_s=20, fp32_tflops=2, launch_floor_us=1)


def test_disturbed_ceilings_are_not_used_and_a_later_run_only_raises_them(tmp_path):
    cache = Cache(tmp_path)
    keep_ceilings(cache, MACHINE, BUSY)
    assert known_ceilings(cache, MACHINE) is None
    keep_ceilings(cache, MACHINE, QUIET)
    keep_ceilings(cache, MACHINE, BUSY)
    assert known_ceilings(cache, MACHINE) == QUIET.model_copy(update={"fp32_tflops": 3})


@pytest.mark.parametrize(
    ("ceilings", "age_s", "is_due"),
    [(BUSY, 1, False), (BUSY, 100, True), (QUIET, 100, False), (QUIET, 10**5, True)],
)
def test_they_are_measured_again_and_sooner_if_disturbed(ceilings, age_s, is_due, tmp_path):
    keep_ceilings(Cache(tmp_path), MACHINE, ceilings)
    (file,) = tmp_path.rglob("ceilings.json")
    os.utime(file, (0, file.stat().st_mtime - age_s))
    assert _stored(Cache(tmp_path), MACHINE) == (ceilings, is_due)


def test_a_process_on_the_same_core_is_noticed():
    cores, sampler = os.sched_getaffinity(0), _Sampler(WallClock())
    os.sched_setaffinity(0, {min(cores)})
    spin = [sys.executable, "-Suc", "print()\nwhile True: pass"]
    with subprocess.Popen(spin, stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            sampler.times_us(lambda: sum(range(2 * 10**6)), 3)
        finally:
            rival.kill()
            os.sched_setaffinity(0, cores)
    assert sampler.disturbed


@pytest.mark.gpu
def test_a_gpus_ceilings_are_disturbed_only_while_another_process_uses_it():
    """It needs the GPU to itself."""
    device = torch.zeros(1, device="cuda").device
    clock = EventClock(device)
    tf32 = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    def measure():
        try:
            return measure_ceilings(clock, device)
        finally:
            torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = tf32

    assert not measure().disturbed
    code = "import torch; x = torch.ones(8192, 8192).cuda(); x @ x; print()\nwhile True: x @ x"
    with subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            assert measure().disturbed
        finally:
            rival.kill()
