"""One folder for a small model, and all that must work as before once it is applied."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import cloudpickle
import pytest
import torch
from support import small_models
from support.small_models import Norm, language_model, tokens, train
from torch import distributed, nn
from torch.testing import assert_close

import kettle
from kettle.executor.opening import lending

NORM, SUM, GATE = "Norm", "Norm(x + y) in Block", "SiLU(x) * y in Mlp"
TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def made(executor, tmp_path_factory):
    model, out, lines = language_model(), tmp_path_factory.mktemp("small") / "kernels", []
    with lending(executor):
        done = kettle.accelerate(model, train, out=out, timing=False, progress=lines.append)
    return done, model, lines


@pytest.fixture
def folder(made):
    return made[0].folder


@pytest.fixture
def fast(folder):
    model = language_model()
    return model, kettle.apply(model, folder)


def calls(replaced):
    return {name: (each.kernel, each.original) for name, each in replaced.counts.items()}


def alike(found, wanted):
    assert_close(found, wanted, rtol=1e-4, atol=1e-5)


def test_the_folder_says_what_was_replaced_and_what_was_left(made):
    done, model, _ = made

    assert set(done.replaced) == {NORM, SUM, GATE}
    assert "needs a GPU" in done.left["turn in Attention"]
    assert done.record.agreement.holds and done.record.agreement.tensors > 20
    for text in (str(done), done.report.read_text(), (done.folder / "report.txt").read_text()):
        assert GATE in text and "Nothing was timed" in text
    assert not any("forward" in vars(each) for each in model.modules())
    assert all(each.grad is None for each in model.parameters())


def test_the_kernels_run_at_other_shapes_too_and_no_other_model_changes(fast):
    (model, replaced), original = fast, language_model()

    for ids in (tokens(), tokens(5, 33), tokens(1, 2)):
        alike(train(model, ids), train(original, ids))  # which accumulates gradients

    assert calls(replaced) == {NORM: (9, 0), SUM: (6, 0), GATE: (6, 0)}
    assert model.blocks[0].mlp.log == ["called"] * 3
    assert model.state_dict().keys() == original.state_dict().keys()
    assert model.head.weight is model.embedding.weight


def test_it_follows_an_optimiser_and_new_weights(fast):
    model, original = fast[0], language_model()
    for each in (model, original):
        optimiser = torch.optim.SGD(each.parameters(), lr=0.1, fused=True)
        train(each), optimiser.step(), optimiser.zero_grad()
        each.norm.weight = nn.Parameter(2 * each.norm.weight.detach())

    alike(train(model), train(original))
    assert calls(fast[1])[NORM] == (6, 0)


def test_weights_may_start_anywhere_as_in_a_mapped_file(fast):
    weight = fast[0].norm.weight
    weight.data = torch.cat([weight[:1], weight]).detach()[1:]

    alike(train(fast[0]), train(language_model()))
    assert calls(fast[1])[NORM] == (3, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(fast, reentrant):
    fast[0].checkpointing = {"use_reentrant": reentrant}

    alike(train(fast[0]), train(language_model()))
    assert calls(fast[1])[SUM] == (4, 0)


def hooked(model):
    for layer in (model.blocks[0].second, model.blocks[0].mlp.act, model.blocks[1].mlp.gate):
        layer.register_forward_hook(lambda _, args, output: output + 1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (hooked, "has hooks"),
        (lambda model: setattr(model.norm, "eps", 0.5), "its eps is 0.5"),
        (lambda model: setattr(model.blocks[1].mlp, "act", nn.ReLU()), "it is ReLU"),
        (lambda model: model.double(), "float64"),
        (lambda m: setattr(m, "forward", torch.autocast("cpu")(m.forward)), "autocast"),
    ],
)
def test_what_was_not_verified_gets_the_original(fast, change, reason):
    model, original = fast[0], language_model()
    train(model), model.zero_grad()
    change(model), change(original)

    with pytest.warns(UserWarning, match=reason):
        alike(train(model), train(original))
    with warnings.catch_warnings(action="error"):  # it is said once
        train(model)


def test_a_deep_copy_keeps_the_kernels(fast):
    model, replaced = fast
    copied, replica = copy.deepcopy(model), model.norm._replicate_for_data_parallel()
    model.norm.weight.data.zero_()

    alike(train(copied), train(language_model()))
    assert calls(replaced)[NORM] == (3, 0) and replica.forward.__self__ is replica
    assert copied.head.weight is copied.embedding.weight


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_a_pickle_is_of_the_original(fast, pickler):
    data = pickler.dumps(fast[0])

    alike(train(pickle.loads(data)), train(language_model()))
    assert b"kettle" not in data and b"runtime" not in data


def test_a_shallow_copy_reads_its_own_attributes(fast):
    norms, x = [copy.copy(m.norm) for m in (fast[0], language_model())], torch.ones(2, 2, 32)
    for each in norms:
        each.eps = 3.0

    alike(*(each(x) for each in norms))


@pytest.mark.parametrize("kind", [Norm, small_models.Mlp])
def test_a_class_that_is_patched_later_is_obeyed(fast, kind, monkeypatch):
    train(fast[0]), fast[0].zero_grad()
    monkeypatch.setattr(kind, "forward", lambda _, x: x.tanh())

    with pytest.warns(UserWarning, match="has since replaced the forward|was verified"):
        alike(train(fast[0]), train(language_model()))


def test_applying_again_and_undoing(fast, folder):
    model, first = fast
    second = kettle.apply(model, folder)
    train(model)
    second.undo()
    train(model)

    assert (calls(first)[NORM], calls(second)[NORM]) == ((0, 0), (3, 0))
    assert [set(vars(m)) for m in model.modules()] == [
        set(vars(m)) for m in language_model().modules()
    ]


def test_distributed_data_parallel(fast):
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(fast[0], find_unused_parameters=True)
        alike(train(wrapped), train(language_model()))
    finally:
        distributed.destroy_process_group()
    assert calls(fast[1])[GATE] == (2, 0)


def test_torch_compile_gets_the_originals_operators_once_for_all_layers(fast):
    def graphs(model):
        found, x = [], torch.ones(2, 3, 32)

        def backend(graph, _):
            found.append(Counter(node.target for node in graph.graph.nodes if "call" in node.op))
            return graph

        for block in model.blocks:
            compiled = torch.compile(block, fullgraph=True, backend=backend)
            compiled(x, (x[..., :16], x[..., 16:]), None)
        return found

    assert graphs(fast[0]) == (wanted := graphs(language_model())) and len(wanted) == 1


def changed_model(tmp_path, old, new):
    source = Path(small_models.__file__).read_text()
    assert old in source
    (file := tmp_path / "upgraded.py").write_text(source.replace(old, new))
    exec(compile(file.read_text(), file, "exec"), names := {"__name__": "upgraded"})
    return names["language_model"]()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.weight * wide", "(1 + self.weight) * wide"),
        ("self.act(self.gate(x)) * self.up(x)", "self.up(x) * self.act(self.gate(x))"),
        ("Mlp", "FeedForward"),
    ],
)
def test_a_folder_for_other_code_is_refused(folder, tmp_path, old, new):
    model = changed_model(tmp_path, old, new)

    with pytest.raises(kettle.KettleError, match="were made for"):
        kettle.apply(model, folder)
    assert not any("forward" in vars(each) for each in model.modules())


def test_comments_and_annotations_are_no_other_code(folder, tmp_path):
    model = changed_model(tmp_path, "def forward(self, x):", "def forward(self, x: object):  # new")

    assert len(kettle.apply(model, folder)) == 3


def test_a_folder_that_is_edited_unfinished_or_newer_is_refused(folder, tmp_path):
    record = (copied := shutil.copytree(folder, tmp_path / "copy")) / "accelerated.json"
    next(copied.glob("norm-*/kernel.py")).write_text("run = None")
    with pytest.raises(kettle.KettleError, match="not the kernel that was verified"):
        kettle.apply(language_model(), copied)
    record.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(kettle.KettleError, match="newer kettle"):
        kettle.apply(language_model(), copied)
    with pytest.raises(kettle.KettleError, match="not a folder that `accelerate` has finished"):
        kettle.apply(language_model(), tmp_path)


def test_the_folder_needs_no_kettle_and_outlives_a_killed_build(folder, tmp_path):
    for built in Path(os.environ["TORCH_EXTENSIONS_DIR"]).glob("*/rms_norm_cpp"):
        (built / "lock").touch()
    shutil.copytree(folder, tmp_path / "moved", ignore=shutil.ignore_patterns("work"))
    script = f"""
import sys
sys.modules["kettle"] = None
sys.path.append({str(TESTS)!r})
from moved.apply import apply
from support.small_models import language_model, train
replaced = apply(model := language_model())
print(float(train(model)[0]), replaced.counts["Norm"].kernel)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )

    assert done.returncode == 0, done.stderr
    assert [*map(float, done.stdout.split())] == pytest.approx(
        [train(language_model())[0].item(), 3]
    )


def test_the_same_folder_resumes(made, judge):
    done, model, first = made
    again = kettle.accelerate(
        model, train, out=done.folder, timing=False, progress=(lines := []).append
    )

    assert sum("Grading" in line for line in first) == 3
    assert not any("Grading" in line for line in lines) and set(again.replaced) == {NORM, SUM, GATE}


def test_a_kernel_that_a_later_run_drops_is_not_lost(folder, judge, tmp_path):
    out = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("work"))
    kernels = {file.parent.name: file.read_text() for file in out.glob("*/kernel.py")}

    kettle.accelerate(nn.Linear(8, 8), lambda m: m(torch.ones(2, 8)), out=out, progress=None)

    assert len(kernels) == 3 and not list(out.glob("*/kernel.py"))
    assert {f.parent.name: f.read_text() for f in out.glob("work/kernels/*/kernel.py")} == kernels


def test_a_folder_of_the_first_format_still_applies():
    model, x = nn.Sequential(Norm()), torch.randn(4, small_models.WIDTH)

    replaced = kettle.apply(model, TESTS / "fixtures" / "accelerated_v1")

    alike(model(x), Norm()(x))
    assert calls(replaced) == {NORM: (1, 0)}
