import copy
import random

import pytest
import torch
from support import small_models
from support.small_models import WIDTH, language_model, tokens, train
from torch import nn

import kettle
from kettle.acceleration.survey import record_calls
from kettle.acceleration.usage import Usage
from kettle.executor.opening import lending


@pytest.fixture(scope="module")
def rows(executor):
    with lending(executor):
        return {row.name: row for row in kettle.survey(language_model(), train)}


def test_it_lists_classes_and_the_functions_that_they_call(rows):
    calls = {name: row.calls for name, row in rows.items()}

    assert next(iter(rows)) == "LanguageModel"
    assert calls.items() >= {
        ("Norm", 5),
        ("Linear", 13),
        ("turn in Attention", 2),
        ("next_token_loss in LanguageModel", 1),
        ("SiLU(x) * y in Mlp", 2),
        ("Norm(x + y) in Block", 2),
    }


def test_forward_and_backward_time_go_to_the_site_and_to_those_around_it(rows):
    for inner, outer in [("turn in Attention", "Attention"), ("Attention", "Block")]:
        assert 0 < rows[inner].forward_us < rows[outer].forward_us
        assert 0 < rows[inner].backward_us < rows[outer].backward_us
    norm = rows["Norm"]
    assert 0 < norm.floor_us < norm.forward_us + norm.backward_us
    assert 1 < norm.most_gain < 1 / (1 - norm.share)


def test_a_workload_is_the_real_call(rows):
    seen, model = [], language_model()
    model.blocks[0].first.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    train(model)

    (norm,), (turn,) = rows["Norm"].workloads, rows["turn in Attention"].workloads
    assert torch.equal(norm.args[0], seen[0]) and norm.calls == 5
    assert rows["turn in Attention"].subject is small_models.turn
    assert turn.args[0].stride() == (12 * WIDTH, WIDTH // 2, WIDTH, 1)


def test_it_says_why_it_leaves_a_module_out(rows):
    assert "takes a Cache" in rows["Attention"].left_out
    assert "random numbers" in rows["Dropout"].left_out
    assert "sets its own attributes" in rows["Mlp"].left_out
    assert not rows["Attention"].workloads and rows["Norm"].left_out is None


def test_inference_mode_hides_no_operator():
    probes, recorder = record_calls(
        Usage(language_model().eval(), torch.inference_mode()(lambda m: m(tokens(), tokens())))
    )

    sites = {site.name: site for site in probes.sites}
    assert sites["Linear"].multiplies_matrices and not sites["Dropout"].left_out
    assert recorder.classes == {small_models.CLASSES}


class Keywords(nn.Module):
    def forward(self, pair, *, scale):
        return {"sum": (pair[0] + pair[1]) * scale}


def test_tuples_and_keywords_are_recorded(judge):
    a, b = torch.randn(2, 3, 4)

    (row,) = found = kettle.survey(Keywords(), lambda model: model((a, b), scale=2.0))

    torch.testing.assert_close(row.workloads[0].args, ((a, b),))
    assert row.workloads[0].kwargs == {"scale": 2.0} and row.backward_us == 0
    assert "Keywords" in str(found)


def test_it_leaves_no_trace(judge):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), small_models.Norm(4))
    model.eval()[0].weight.grad = grad = torch.ones(4, 4)
    before, attributes = copy.deepcopy(model.state_dict()), [set(vars(m)) for m in model.modules()]
    generators = torch.get_rng_state(), random.getstate()

    kettle.survey(model, lambda m: m.train()(torch.randn(8, 4) + random.random()).sum().backward())

    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.grad is grad and grad.eq(1).all() and model[0].bias.grad is None
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert [set(vars(m)) for m in model.modules()] == attributes and not model[1].training


def test_an_optimiser_is_stopped_before_its_step(judge):
    model = language_model()
    optimiser, before = torch.optim.SGD(model.parameters()), copy.deepcopy(model.state_dict())

    with pytest.raises(kettle.KettleError, match="optimiser's step"):
        kettle.survey(model, lambda m: (train(m), optimiser.step()))

    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "write", [lambda m: m.norm.weight.data.mul_(0.999), nn.Module.double, nn.Module.bfloat16]
)
def test_a_write_that_pytorch_does_not_count_ends_the_first_run(judge, write):
    runs = []

    with pytest.raises(kettle.KettleError, match="must not change the weights"):
        kettle.survey(language_model(), lambda m: runs.append((train(m), write(m))))

    assert len(runs) == 1


@pytest.mark.parametrize(
    ("make", "use", "message"),
    [
        (lambda: "llama", train, "must be a torch.nn.Module"),
        (language_model, tokens(), "must be a function"),
        (language_model, lambda model: None, "called no module"),
        (language_model, lambda model: 1 / 0, "`use` failed at .*ZeroDivisionError"),
        (lambda: nn.LazyLinear(3), train, "no values yet"),
        (lambda: nn.Sequential(torch.compile(nn.ReLU(), backend="eager")), train, "0 is compiled"),
    ],
)
def test_bad_arguments(judge, make, use, message):
    with pytest.raises(kettle.KettleError, match=message):
        kettle.survey(make(), use)
