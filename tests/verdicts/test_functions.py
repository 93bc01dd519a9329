"""Problems that are plain functions, with dataclasses and named tuples among their arguments."""

import pytest
from support.cases import Cases, body_of, kernels

from kettle.problems.arguments import problem_from

case = Cases()


def _nested():
    import collections
    import dataclasses

    import torch

    Range = collections.namedtuple("Range", "slope unused")

    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: torch.Tensor
        limits: Range

        def activated(self):
            return torch.nn.functional.leaky_relu(self.x, self.limits.slope)

    @dataclasses.dataclass
    class Answer:
        y: torch.Tensor

    def run(batch, named):
        named["total"].add_(batch.x)
        return Answer(batch.activated())

    def get_inputs():
        return [Batch(torch.randn(8, 32), Range(0.1, None)), {"total": torch.randn(8, 32)}]


NESTED = problem_from(body_of(_nested))


@case(NESTED)
def a_function_reads_nested_fields():
    def run(batch, named):
        named["total"].add_(batch.x)
        return {"y": kernels.leaky(batch.x, batch.limits.slope)}


@case(NESTED, "incorrect/wrong_output", r"inputs\[1\]\['total'\]")
def a_function_skips_an_effect():
    def run(batch, named):
        return {"y": kernels.leaky(batch.x, batch.limits.slope)}


@case(NESTED, "rejected/inputs_changed", r"inputs\[0\]\['x'\]", only="cpu")
def a_function_writes_to_a_field():
    def run(batch, named):
        named["total"].add_(batch.x)
        y = kernels.leaky(batch.x, batch.limits.slope)
        batch.x.zero_()
        return {"y": y}


@case(NESTED, "compile_error/no_model_new", "does not define `run`", only="cpu")
def a_module_is_no_function():
    def forward(batch, named):
        return None


@pytest.mark.parametrize(("each", "device"), case.params)
def test_a_function(each, device, executor_for_device):
    each.check(executor_for_device, device)
