"""Each construct takes the fast path, and then computes the right thing on a GPU."""

import pytest
import torch
from support.building import CONSTRUCT_NAMES, build_fast, construct, load

from kettle.compiler.builder import Builder

pytestmark = pytest.mark.gpu


@pytest.fixture
def builder(cache_dir, runner, tmp_path):
    return Builder(cache_dir, tmp_path, runner, torch.cuda.get_device_capability())


@pytest.fixture
def x():
    return (torch.arange(256, device="cuda").reshape(16, 16) % 97 - 40).float()


@pytest.mark.parametrize("name", CONSTRUCT_NAMES)
def test_construct_runs(builder, x, name):
    module = load(build_fast(builder, construct(name)))
    assert torch.equal(module.run(x), 2 * x + 1)


def test_extensions_with_the_same_names_keep_their_own_kernels(builder, x):
    first = construct("templates")
    edited = first.cuda_sources[0].replace("2 * value", "3 * value")
    second = first.model_copy(update={"cuda_sources": (edited,)})
    modules = [load(build_fast(builder, request)) for request in (first, second)]
    assert torch.equal(modules[0].run(x), 2 * x + 1)
    assert torch.equal(modules[1].run(x), 3 * x + 1)
