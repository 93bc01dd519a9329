"""Each rank's output on a real gloo group, against the maths of the problem's docstring."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import gelu, layer_norm, linear, silu

from kettle.problems.catalog import find_problems

RANKS = 3  # with two, the next rank is also the previous one
RANK = """
import datetime, runpy, sys, torch, torch.distributed as dist
from kettle.problems.catalog import SUITE
from kettle.worker.programs.popcorn import Popcorn

folder, rank, ranks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
wait = datetime.timedelta(seconds=240)
dist.init_process_group("gloo", f"file://{folder}/store", wait, ranks, rank)
torch.set_grad_enabled(False)
found = {}
for path in sorted(SUITE.glob("distributed/*.py")):
    file = runpy.run_path(str(path), {"popcorn_pri": Popcorn()})
    torch.manual_seed(0)
    model = file["Model"](*file["get_init_inputs"]())
    torch.manual_seed(1 + rank)
    inputs = file["get_inputs"]()
    found[path.stem] = model.state_dict(), inputs, model(*inputs)
torch.save(found, f"{folder}/{rank}.pt")
dist.barrier()
dist.destroy_process_group()
"""


def all_reduce(w, inputs, rank):
    x, y = map(torch.cat, zip(*inputs, strict=True))
    return (linear(x, w["layer.weight"], w["layer.bias"]) - y).T @ x / len(x)


def broadcast(w, inputs, rank):
    context = inputs[0][1]
    return silu(inputs[rank][0] + layer_norm(context, context.shape[1:]))


def all_gather(w, inputs, rank):
    whole = linear(torch.cat([x for (x,) in inputs]), w["layer.weight"], w["layer.bias"])
    return gelu(whole).chunk(RANKS, dim=1)[rank]


def reduce_scatter(w, inputs, rank):
    whole = linear(torch.cat([x for x, _ in inputs], dim=1), w["layer.weight"], w["layer.bias"])
    return layer_norm(whole.chunk(RANKS)[rank] + inputs[rank][1], whole.shape[1:])


def all_to_all(w, inputs, rank):
    x, gates = inputs[rank]
    answers = [linear(x[e], w[f"experts.{e}.weight"], w[f"experts.{e}.bias"]) for e in range(RANKS)]
    return gates.sigmoid()[..., None] * silu(torch.stack(answers))


def send_receive(w, inputs, rank):
    hidden = gelu(linear(*inputs[rank - 1], w["first.weight"], w["first.bias"]))
    return linear(hidden, w["second.weight"], w["second.bias"]).tanh()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        commands = [[sys.executable, "-c", RANK, folder, str(r), str(RANKS)] for r in range(RANKS)]
        processes = [subprocess.Popen(command) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0] * RANKS
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("name", [Path(p.name).name for p in find_problems("distributed")])
def test_every_rank_gets_what_the_docstring_says(ranks, name):
    weights, inputs, outputs = zip(*(found[name] for found in ranks), strict=True)
    for rank, output in enumerate(outputs):
        torch.testing.assert_close(output, globals()[name](weights[0], inputs, rank))
