"""A folder's code beside the user's own, and beside that of other folders."""

import os
import sys
import types

import pytest
import torch
from support.guards import facts_of, kernel_for

from kettle.standalone import Kernel, changed_copy, changed_import, load

BLOCK = """\
import torch, types
GAIN, SHIFT = 2.0, torch.ones(8)
TABLE, CONFIG = {"gain": 4, "rate": 0.1}, types.SimpleNamespace(eps=1e-5, steps=10)

class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * TABLE["gain"] + CONFIG.eps + SHIFT

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(max=9)

def helper(x):
    return Clipped.apply(x).flip(-1) * GAIN * helper.sign

helper.sign = -1

class Inner(torch.nn.Module):
    shift = 1

    @staticmethod
    def act(x, power=2):
        return x**power

    def forward(self, x):
        return self.act(x) + self.shift

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x):
        return helper(self.inner(x)) - x if x.dim() > 1 else x
"""


def module_of(name, source):
    exec(source, vars(module := types.ModuleType(name)))
    return module


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("(x)) - x", "(x)) + x", "Model.forward"),
        ("dim() > 1", "dim() < 1", "Model.forward"),
        ("flip(-1)", "flip(0)", "helper"),
        ("= 2.0", "= 3.0", "GAIN"),
        ("ones(8)", "zeros(8)", "SHIFT"),
        ('"gain": 4', '"gain": 5', "TABLE.gain"),
        ("eps=1e-5", "eps=1e-6", "CONFIG.eps"),
        ("sign = -1", "sign = 1", "helper.sign"),
        ("max=9", "max=8", "Clipped.backward"),
        ("steps=10", "steps=20", None),
        ('"rate": 0.1', '"rate": 0.2', None),
        ("shift = 1", "shift = 0", "Inner.shift"),
        ("power=2", "power=3", "Inner.act"),
        ("(self, x):\n", "(self, x: torch.Tensor):\n        'Docs.'\n        # More.\n", None),
        ("helper(self.inner(x))", "helper(\n self.inner(x),\n)", None),
        ("= Inner()", "= Inner(); self.more = 1", None),
    ],
)
def test_a_class_that_has_changed_is_not_taken_for_its_copy(old, new, changed):
    problem = module_of("problem", BLOCK.replace("class Model", "class OriginalModel"))
    mine = module_of("mine", BLOCK.replace(old, new)).Model()
    assert old in BLOCK and changed_copy(mine, problem, problem.OriginalModel) == changed


def test_a_change_to_an_imported_part_of_the_original_is_noticed(tmp_path, monkeypatch):
    (file := tmp_path / "my_blocks.py").write_text(BLOCK)
    monkeypatch.syspath_prepend(tmp_path)
    facts = facts_of(__import__("my_blocks").Model, lambda: [torch.randn(4, 8)])
    del sys.modules["my_blocks"]
    assert "my_blocks" in facts.sources and not changed_import(facts.sources)
    file.write_text(BLOCK.replace("2.0", "3.00"))
    assert "my_blocks" in changed_import(facts.sources)
    del sys.modules["my_blocks"]


OPERATOR = """\
import os, torch
BUILDS = os.environ["TORCH_EXTENSIONS_DIR"]  # as torch.utils.cpp_extension reads it

@torch.library.custom_op("mine::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    return x * FACTOR

def run(x):
    return scale(x)
"""


def test_two_kernels_with_the_same_names_do_not_take_each_others_place(tmp_path):
    guard = kernel_for(lambda x: x * 1, lambda x: x * 1, lambda: [torch.randn(4)]).guard
    __import__("torch._dynamo")  # its first import sets a variable of its own
    made, builds, before = {}, set(), dict(os.environ)
    for factor in (2, 3):
        (tmp_path / f"{factor}.py").write_text(OPERATOR.replace("FACTOR", str(factor)))
        builds.add((solution := load(tmp_path / f"{factor}.py")).BUILDS)
        kernel = Kernel("scale", guard, solution.run, identity=str(factor), quiet=True)
        made[factor] = kernel.around(lambda x, factor=factor: x * factor)
        assert made[factor](torch.ones(1)) == factor and kernel.counts.kernel == 1
    assert made[2](torch.ones(1)) == 2 and "mine::scale" in str(made[2].kernel.counts)
    assert len(builds) == 2 and os.environ == before
    assert not made[3].kernel.key.startswith(made[2].kernel.key)  # whichever is imported first
