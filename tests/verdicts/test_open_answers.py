"""Answers that are not unique: ties, open order, and a problem's own check."""

import pytest
import torch
from support.cases import Cases, kernels, problem
from torch import nn

case = Cases()
WRONG = "incorrect/wrong_output"


@problem
def router():
    class Model(nn.Module):
        def forward(self, scores, by_expert):
            top, experts = scores.topk(2)
            return (top.softmax(1) * by_expert.gather(1, experts)).sum(1)

    def get_inputs():
        return [torch.randint(6, (16, 8)).float(), torch.randn(16, 8)]


@problem
def best_of_each_row():
    class Model(nn.Module):
        def forward(self, x):
            return x.topk(2, sorted=False).indices.int()

    def get_inputs():
        return [torch.randn(50, 12)]


@problem
def any_positive():
    class Model(nn.Module):
        def forward(self, x):
            return (x > x.mean(1, keepdim=True)).int().argmax(1)

    def get_inputs():
        return [torch.randn(50, 12)]

    def check(inputs, outputs):
        (x,) = inputs
        below = x.gather(1, outputs[:, None])[:, 0] < x.mean(1)
        return f"row {int(below.nonzero()[0])} is below its mean" if below.any() else None


@case(router)
def routes_ties_by_the_parity_of_the_row():
    def forward(scores, by_expert):
        left, chosen = scores.clone(), []
        odd = torch.arange(len(scores), device=scores.device) % 2 == 1
        for _ in range(2):
            best = torch.where(odd, kernels.row_argmax(left, True), kernels.row_argmax(left, False))
            left.scatter_(1, best[:, None], -torch.inf)
            chosen.append(best)
        experts = torch.stack(chosen, 1)
        return (scores.gather(1, experts).softmax(1) * by_expert.gather(1, experts)).sum(1)


@case(router, WRONG, "own inputs.*taken twice")
def routes_a_tie_to_one_expert_twice():
    def forward(scores, by_expert):
        top = scores.sort(descending=True).values[:, :2]
        found = [kernels.row_argmax((scores == top[:, [i]]).float(), False) for i in range(2)]
        return (top.softmax(1) * by_expert.gather(1, torch.stack(found, 1))).sum(1)


@case(best_of_each_row, timing=True)
def gives_the_second_best_first():
    def forward(x):
        first = kernels.row_argmax(x, True)
        second = kernels.row_argmax(x.scatter(1, first[:, None], -torch.inf), False)
        return torch.stack([second, first], 1).int()


@case(best_of_each_row, WRONG, "many equal values.*taken twice")
def repeats_an_index_on_a_tie():
    def forward(x):
        top = x.sort(descending=True).values
        found = [kernels.row_argmax((x == top[:, [i]]).float(), False) for i in range(2)]
        return torch.stack(found, 1).int()


@case(any_positive, timing=True)
def gives_another_answer_that_the_check_takes():
    def forward(x):
        return kernels.row_argmax(x, False)


@case(any_positive, WRONG, r"`check` fails the output on the problem's own inputs: row \d+ is")
def gives_an_answer_that_the_check_refuses():
    def forward(x):
        return kernels.row_argmax(-x, False)


@case(any_positive, WRONG, "out of bounds", only="cpu")
def gives_an_answer_on_which_the_check_raises():
    def forward(x):
        return kernels.row_argmax(x, False) + 100


@case(
    any_positive.model_copy(update={"source": any_positive.source.replace("] < x", "] > x")}),
    "problem_error/reference_failed",
    "fails the reference's own outputs",
)
def meets_a_check_that_nothing_passes():
    def forward(x):
        return kernels.row_argmax(x, False)


@pytest.mark.parametrize(("each", "device"), case.params)
def test_open_answers(each, device, executor_for_device):
    each.check(executor_for_device, device)
