"""What a GPU falls back to without CUPTI, or without shareable device memory."""

import os

import pytest
import torch

from kettle.wire.arena import Arena
from kettle.wire.tree import flatten
from kettle.worker.clocks.timers import EventClock

pytestmark = pytest.mark.gpu


def test_events_time_the_device_and_notice_a_call_that_waits():
    values = torch.ones(2**26, device="cuda")
    clock = EventClock(values.device)

    def measure(call):
        return [clock.time(call, lambda: None, 0.2).measurement for _ in range(3)][-1]

    once = measure(values.neg_)
    tenfold = measure(lambda: [values.neg_() for _ in range(10)])
    assert once.held and tenfold.held
    assert tenfold.time_us > 3 * once.time_us > 0
    assert not measure(lambda: values.sum().item()).held


def test_an_arena_on_the_host_carries_device_tensors():
    values = flatten([torch.randn(5, 7, device="cuda").T])
    ours, descriptor = Arena.create(4096, torch.device("cpu"))
    theirs = Arena.open(descriptor, ours.nbytes, ours.device)
    os.close(descriptor)
    ours.write(values)
    assert torch.equal(theirs.view(values.tree).tensors[0].cuda(), values.tensors[0])
