import importlib
import sys

import pytest
import torch
import torch.distributed as dist

from kettle.worker.programs.collectives import install


@pytest.fixture
def collectives(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    install(torch.device("meta"))
    yield importlib.import_module("kernelbench.distributed_collectives")
    del sys.modules["kernelbench"], sys.modules["kernelbench.distributed_collectives"]


def test_a_lone_process_is_rank_zero_of_one(collectives):
    collectives.maybe_init_process_group()
    assert not dist.is_initialized()
    assert (collectives.get_rank(), collectives.get_world_size()) == (0, 1)
    assert collectives.default_device() == torch.device("meta")


@pytest.mark.parametrize(
    ("variables", "distributed"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2"}, True),
        ({"RANK": "0", "WORLD_SIZE": "1"}, False),
        ({"WORLD_SIZE": "2"}, False),
    ],
)
def test_a_run_is_distributed_with_a_rank_among_several(
    collectives, monkeypatch, variables, distributed
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert collectives.is_distributed_run() is distributed
    assert (collectives.get_rank(), collectives.get_world_size()) == (0, 1)  # no group yet


def test_the_rest_of_kernelbench_is_not_there(collectives):
    with pytest.raises(ModuleNotFoundError, match=r"kernelbench\.eval"):
        importlib.import_module("kernelbench.eval")
