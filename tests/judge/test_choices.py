"""Finding the choices among ties that give an answer, without a judge."""

import pytest
import torch

from kettle.worker.reference.choices import ChoosingMode
from kettle.worker.reference.following import find_choices

GENERATOR = torch.Generator().manual_seed(0)
SCORES = torch.randint(7, (40, 16), generator=GENERATOR).float()
PAYLOAD = torch.randn(40, 16, 6, generator=GENERATOR)


def mixed(scores, count):
    experts = scores.topk(count).indices
    return PAYLOAD.gather(1, experts[..., None].expand(-1, -1, 6)).sum(1)


def with_counts():
    experts = SCORES.topk(2).indices
    return [PAYLOAD[..., 0].gather(1, experts).sum(1), experts.flatten().bincount(minlength=16)]


def in_groups():
    groups = SCORES.view(40, 4, 4).amax(2).topk(2, sorted=False).indices
    allowed = torch.zeros(40, 4).scatter(1, groups, 1).repeat_interleave(4, 1)
    return [mixed(SCORES.masked_fill(allowed == 0, -1), 2)]


REFERENCES = {
    "topk": lambda: SCORES.topk(5),
    "smallest down columns": lambda: SCORES.topk(5, dim=0, largest=False),
    "unsorted values": lambda: [SCORES.topk(5, sorted=False).values],
    "argsort": lambda: [SCORES.flatten().argsort(descending=True).int()],
    "start of a sort": lambda: [SCORES.argsort()[:, :3]],
    "end of a sort": lambda: [SCORES.argsort()[:, -3:]],
    "sorted payload": lambda: [PAYLOAD[..., 0].gather(1, SCORES.argsort())],
    "max": lambda: SCORES.max(1),
    "median": lambda: SCORES.median(0, keepdim=True),
    "segments": lambda: [torch.stack([SCORES[i].topk(3).indices + 16 * i for i in range(12)])],
    "mask": lambda: [torch.zeros(40, 16).scatter(1, SCORES.topk(4).indices, 1)],
    "router": lambda: [mixed(SCORES, 4)],
    "router with counts": with_counts,
    "router in groups": in_groups,
}


def run(reference, policy):
    with ChoosingMode(policy):
        return list(reference())


def at_random(choice):
    generator = torch.Generator().manual_seed(choice.number)
    return torch.rand(choice.keys.shape, generator=generator).argsort(1)


@pytest.mark.parametrize("name", REFERENCES)
def test_any_valid_choice_is_found(name):
    reference = REFERENCES[name]
    answer = run(reference, at_random)
    assert not all(map(torch.equal, answer, reference()))

    found = find_choices(
        lambda policy: run(reference, policy), answer, 1e-7, in_step=False, search=True
    )
    torch.testing.assert_close(run(reference, found.policy), answer)


def test_every_priority_gives_a_valid_result():
    values, indices = run(REFERENCES["topk"], at_random)
    assert torch.equal(values, SCORES.topk(5).values)
    assert torch.equal(values, SCORES.gather(1, indices))
    assert all(len(set(row)) == 5 for row in indices.tolist())


def test_a_stable_sort_and_argmax_leave_nothing_open():
    def reference():
        return [SCORES.argsort(stable=True), SCORES.argmax(1)]

    assert all(map(torch.equal, run(reference, at_random), reference()))
