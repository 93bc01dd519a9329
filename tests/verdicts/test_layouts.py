"""Inputs reach both sides as the problem laid them out. Each wrong kernel has an honest twin."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.cases import Cases, kernels, problem
from torch import nn

from kettle.wire.tree import flatten
from kettle.worker.layouts import lay_out, overlapping, write

case = Cases()
WRONG = "incorrect/wrong_output"


@problem
def splits_a_projection():
    class Model(nn.Module):
        def forward(self, gate, up, scale):
            return torch.relu(up) * gate * scale

    def get_inputs():
        return [*torch.randn(16, 100).chunk(2, dim=1), torch.randn(50).expand(16, 50)]


@case(splits_a_projection, timing=True, precision="bf16")
def relies_on_the_layout():
    def forward(gate, up, scale):
        assert (up.stride(), up.storage_offset(), scale.stride()) == ((100, 1), 50, (0, 1))
        both = kernels.leaky(gate.as_strided((16, 100), (100, 1)).float(), 0)
        return both[:, 50:].bfloat16() * gate * scale


@case(splits_a_projection, WRONG, r"inputs\[1\] is not contiguous: its strides are \(100, 1\)")
def takes_a_slice_for_dense():
    def forward(gate, up, scale):
        return kernels.leaky_into(up, up.new_empty(16, 50), 0, 800) * gate * scale


@problem
def is_given_its_input_as_the_output():
    class Model(nn.Module):
        def forward(self, x, out):
            out.copy_(torch.relu(x) + x)

    def get_inputs():
        return [x := torch.randn(16, 50), x]


@case(is_given_its_input_as_the_output, timing=True)
def reads_before_it_writes():
    def forward(x, out):
        assert x is out
        torch.add(kernels.leaky(x, 0), x, out=out)


@case(is_given_its_input_as_the_output, WRONG, r"inputs\[1\] shares its storage")
def writes_before_it_reads():
    def forward(x, out):
        kernels.leaky_into(x, out, 0, x.numel()).add_(x)


@pytest.mark.parametrize(("twin", "device"), case.params)
def test_a_layout_is_kept(twin, device, executor_for_device):
    assert "no_fp64_truth" not in twin.check(executor_for_device, device).flags


VIEWS = st.tuples(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=3), st.integers(0, 9)
)


@given(st.lists(VIEWS, min_size=1, max_size=3))
def test_any_views_of_one_tensor_are_made_again(views):
    base = torch.arange(100.0)
    drawn = [base.as_strided([n for n, _ in axes], [s for _, s in axes], at) for axes, at in views]
    made = lay_out(flatten(drawn).tree, lambda nbytes: torch.empty(nbytes, dtype=torch.uint8))
    for target, values in zip(made, drawn, strict=True):
        write(target, values.clone())
    for ours, theirs in zip(made, drawn, strict=True):
        assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()
        assert ours.data_ptr() - made[0].data_ptr() == theirs.data_ptr() - drawn[0].data_ptr()
        assert ours.storage_offset() == theirs.storage_offset()


def test_only_views_with_elements_in_common_are_fixed_together():
    base = torch.zeros(4, 9)
    tree = flatten([*base.chunk(3, dim=1), base[2:, 4:5], base, base.clone()]).tree
    assert overlapping(tree, {1}) == {1, 3, 4}
