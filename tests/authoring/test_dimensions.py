"""What is claimed of a kernel's sizes, given a judge that knows where the kernel is right."""

import asyncio
import functools
import itertools
import random

import pytest
import torch
from support.guards import facts_of
from torch.utils._python_dispatch import TorchDispatchMode

from kettle.authoring.export.dimensions import covers, rigid, widened
from kettle.records.guard import Guard
from kettle.standalone import Kernel
from kettle.worker.exporting.shapes import Drawer


def double(x):
    return x * 2


@functools.cache
def facts(*shape):
    return facts_of(double, lambda: [torch.randn(shape)])


def claimed(shape, is_right):
    async def judge(trials):
        outcomes = [all(is_right(*shapes[0]) for shapes in trial) for trial in trials]
        return outcomes[: outcomes.index(False) + 1] if False in outcomes else outcomes

    return asyncio.run(widened(facts(*shape).case, facts(*shape).groups, 2**24, judge))


def accepts(case):
    guard = Guard(device="cpu", parameters=("x",), cases=(case,)).model_dump(mode="json")
    kernel, memory = Kernel("sizes", guard, double, operator=False), torch.empty(2**25)

    def accepted(rows, width):
        fits = rows * width <= len(memory)
        x = fits and memory[: rows * width].view(rows, width)
        return fits and not isinstance(kernel.plan(guard["cases"][0], [x]), str)

    return accepted


KERNELS = {
    "any size": (lambda rows, width: True, [(1, 1), (4097, 3), (3, 4097), (100_000, 1)]),
    "one width": (lambda rows, width: width == 64, [(1, 64), (60_000, 64)]),
    "one block a row": (lambda rows, width: width <= 1024, [(1, 1), (900, 500)]),
    "float4": (lambda rows, width: width % 4 == 0, [(7, 16), (7, 4096)]),
    "one wrong tail": (lambda rows, width: width % 4 != 3, [(5, 64)]),
    "powers of two": (lambda rows, width: width & (width - 1) == 0, [(5, 64)]),
    "a grid's second axis": (lambda rows, width: rows * width <= 65_535, [(1, 64), (500, 64)]),
    "one far corner": (lambda rows, width: rows < 10_000 or width > 1, [(500, 1), (1, 500)]),
    "one wrong branch": (lambda rows, width: not 1024 < width <= 2048, [(5, 512)]),
    "a squeeze": (lambda rows, width: rows > 1, [(2, 1)]),
    "even counts": (lambda rows, width: rows * width % 2 == 0, [(7, 64)]),
}


@pytest.mark.parametrize("name", KERNELS)
def test_no_size_is_claimed_at_which_the_kernel_is_wrong(name):
    is_right, wanted = KERNELS[name]
    accepted, generator = accepts(claimed((48, 64), is_right)), random.Random(0)
    sizes = [*range(1, 20), *(int(2 ** generator.uniform(4, 18)) for _ in range(40)), 48, 64]
    wrong = (point for point in itertools.product(sizes, sizes) if not is_right(*point))
    assert [point for point in wrong if accepted(*point)] == []
    assert [point for point in [(48, 64), *wanted] if not accepted(*point)] == []


def test_a_size_that_another_covers_needs_no_case():
    wide = claimed((48, 64), lambda rows, width: width == 64)
    assert covers(wide, rigid(facts(1, 64).case)) and not covers(wide, rigid(facts(48, 65).case))


def test_large_inputs_are_at_most_doubled_to_find_what_may_vary():
    seen = []

    def run(x, square):
        seen.append(x.numel() + square.numel())
        return x @ square @ square

    found = facts_of(run, lambda: [torch.randn(1, 40, 256), torch.randn(256, 256)])

    assert max(seen) <= 2 * (40 + 256) * 256
    work = {group.size: group.work for group in found.groups}
    assert work.keys() == {1, 40, 256}
    # The inputs, and two products that are each reshaped.
    assert work[256] == pytest.approx((0, 5 * 40 * 256, 256**2), abs=1e-3)


def test_resizing_takes_no_index_for_each_element():
    """On a GPU, indexing spreads each of several indices to their common shape, in int64."""

    class Indices(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.index.Tensor:
                given = (each.shape for each in args[1] if each is not None)
                sizes.append(torch.broadcast_shapes(*given).numel())
            return func(*args, **(kwargs or {}))

    problem = {"get_inputs": lambda: [torch.randint(2**30, (1, 1, 64))], "popcorn_pri": None}
    case, sizes = facts_of(double, problem["get_inputs"]).case, []
    with Indices():
        (x,) = Drawer(problem, None).resized(case, [(40, 30, 50)])

    assert x.shape == (40, 30, 50) and 0 < max(sizes) <= 4 * 50
    assert not any((x == x.narrow(axis, 0, 1)).all() for axis in range(3))
