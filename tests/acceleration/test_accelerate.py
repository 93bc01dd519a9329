"""What `accelerate` keeps, with a scripted language model for the kernels."""

import contextlib
import json
import os
import subprocess
import sys
import time

import pytest
import torch
from support import small_models
from support.guards import facts_of
from support.model_server import KEY, ModelServer
from support.model_wire import Responses, call
from support.small_models import language_model, tokens, train
from torch import nn

import kettle
from kettle.acceleration.comparing import Comparison
from kettle.acceleration.record import Speed
from kettle.acceleration.survey import survey
from kettle.acceleration.timing import gpu_saving_us, race
from kettle.acceleration.usage import Usage
from kettle.common.errors import MachineError
from kettle.executor.opening import lending


def cube(x):
    return x * x * x


class Slow(nn.Module):
    """In place of a layer that is worth a kernel on any machine, however busy."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        for _ in range(300):
            x = x + 0
        return cube(x) * self.gain


KERNEL = '''
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <Python.h>

static PyObject* cube(PyObject*, PyObject* arguments) {
  Py_ssize_t x, gain, out, count;
  if (!PyArg_ParseTuple(arguments, "nnnn", &x, &gain, &out, &count)) return nullptr;
  for (Py_ssize_t i = 0; i < count; ++i) {
    const float value = ((float*)x)[i];
    ((float*)out)[i] = value * value * value * *(float*)gain;
  }
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"cube", cube, METH_VARARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cube", nullptr, -1, methods};
#define JOINED(left, right) left##right
#define ENTRY(name) JOINED(PyInit_, name)
PyMODINIT_FUNC ENTRY(TORCH_EXTENSION_NAME)() { return PyModule_Create(&definition); }
"""
extension = load_inline("cube", SOURCE, no_implicit_headers=True)


def run(x, gain):
    out = torch.empty_like(x)
    extension.cube(x.data_ptr(), gain.data_ptr(), out.data_ptr(), x.numel())
    return out
'''


@pytest.fixture
def dummy_key(monkeypatch):
    for name in list(os.environ):
        if name.startswith("OPENAI_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.mark.slow
def test_a_language_model_writes_what_is_left(judge, dummy_key, tmp_path):
    model, x, said = Slow(), torch.randn(64), []

    def use(model):
        with torch.no_grad():
            return model(x)

    with ModelServer(Responses, [call("submit_kernel", KERNEL)]) as server:
        options = {
            "out": tmp_path / "kernels",
            "llm": server.spec,
            "budget": {"max_tokens": 10**6},
            "model_options": {"base_url": server.url, "tools": "popcorn"},
            "progress": lambda line: said.append((line, len(server.requests))),
        }
        done = kettle.accelerate(model, use, **options)
        prompt = server.told(0)[-1]

    ((notice, requests),) = (each for each in said if "about to be sent" in each[0])
    assert requests == 0 and "unconfined" in notice and "(Slow)" in notice
    assert "return x * x * x" in prompt
    assert done.replaced == ["Slow"] and done.speedup > 2, done.left
    replaced = kettle.apply(model, done.folder)
    model.gain.data.fill_(3)
    torch.testing.assert_close(use(model), 3 * cube(x))
    assert replaced.counts["Slow"].kernel == 1


def test_a_cap_is_for_the_whole_job_and_a_bad_plan_costs_no_work(judge, dummy_key, tmp_path):
    from kettle.acceleration.searching import Llm

    assert Llm.checked("openai/x", {"max_tokens": 5}, judge, print).search.max_total_tokens == 5
    for options, message in [
        ({"llm": "nobody"}, "not a model"),
        ({"llm": "openai/x", "budget": {"dollars": 5}}, "Unknown setting"),
        ({"llm": "openai/x", "budget": {"max_cost_usd": 5}}, "needs the prices"),
        ({"budget": {"max_turns": 5}}, "need llm"),
    ]:
        with pytest.raises(kettle.KettleError, match=message):
            kettle.accelerate(Slow(), pytest.fail, out=tmp_path, **options)


def test_if_nothing_helps_it_says_so(judge, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8))

    done = kettle.accelerate(model, lambda m: m(torch.ones(2, 8)), out=tmp_path, progress=None)

    assert "Nothing made the model faster" in str(done) and done.speedup is None
    assert "matrix" in done.left["Linear"] and kettle.apply(model, tmp_path) == []


def test_a_folder_with_other_files_is_left_alone(judge, tmp_path):
    (tmp_path / "apply.py").write_text("mine")

    with pytest.raises(kettle.KettleError, match="holds other files"):
        kettle.accelerate(language_model(), train, out=tmp_path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


def test_a_weight_is_never_grown_to_find_what_may_vary():
    seen = set()

    def run(x, weight):
        seen.add(weight.shape)
        return x @ weight.T

    facts = facts_of(run, lambda: [torch.randn(3, 8), torch.randn(50, 8)], varying=[("x", 0)])

    assert seen == {(50, 8)} and [group.axes for group in facts.groups] == [((0, 0),)]


def test_a_kernel_is_graded_again_if_the_machine_failed(executor, tmp_path):
    class FullAtFirst:
        machine, faults = executor.machine, iter([MachineError("The GPU is full.")])

        async def submit(self, job, progress=None):
            if job.task != "roofline" and (fault := next(self.faults, None)):
                raise fault
            return await executor.submit(job, progress)

    model, x = small_models.Norm(), torch.randn(4, small_models.WIDTH)
    with lending(FullAtFirst()), torch.no_grad():
        done = kettle.accelerate(model, lambda m: m(x), out=tmp_path, timing=False)

    assert done.replaced == ["Norm"] and not [*FullAtFirst.faults]


def comparison_for(use, executor, dtype=torch.float32):
    usage = Usage(language_model().to(dtype), use)
    findings = survey(usage, executor, lambda _: None)
    sites = [row.site for row in findings.survey if row.name == "Norm"]
    return Comparison(usage, findings, sites), usage.model


@contextlib.contextmanager
def hook(layer, change):
    layer.register_forward_hook(lambda _, args, output: change(output))
    yield


@pytest.mark.parametrize(("dtype", "off"), [(torch.float32, 1.002), (torch.bfloat16, 1.2)])
def test_the_whole_models_check_allows_rounding_and_no_more(executor, dtype, off):
    comparison, model = comparison_for(lambda m: train(m) and m.zero_grad(), executor, dtype)
    layer = model.blocks[1].first

    rounded = comparison.check(hook(layer, lambda y: y * 3 / 3))
    wrong = comparison.check(hook(layer, lambda y: y * off))
    wrong_gradient = comparison.check(hook(layer, lambda y: (y - y.detach()) * off + y.detach()))

    assert rounded.holds and rounded.error > 0 and not wrong.holds
    assert not wrong_gradient.holds and "the gradient of" in wrong_gradient.worst


def test_a_use_that_takes_a_new_batch_each_time_is_refused(executor):
    batches = ((tokens() + number) % 50 for number in range(99))

    with pytest.raises(kettle.KettleError, match="other inputs in a second run"):
        comparison_for(lambda model: model(next(batches)), executor)


def test_a_change_that_costs_host_time_is_not_faster():
    usage = Usage(nn.ReLU(), lambda model: model(torch.ones(2)))

    def slower():
        return hook(usage.model, lambda _: time.sleep(0.02))

    assert not race(usage, contextlib.nullcontext, slower).is_faster
    assert race(usage, slower, contextlib.nullcontext).is_faster


@pytest.mark.parametrize(
    ("interval", "saving_us", "helps"),
    [
        ((1.01, 1.1), None, True),
        ((0.98, 1.1), None, False),
        ((0.98, 1.1), 4000, True),
        ((0.9, 0.99), 4000, False),
    ],
)
def test_the_profiler_decides_only_where_the_wall_clock_cannot(interval, saving_us, helps):
    times = {"original_us": 1, "accelerated_us": 1, "gpu_saving_us": saving_us}

    assert Speed(speedup=sum(interval) / 2, speedup_ci=interval, **times).helps == helps


@pytest.mark.gpu
def test_only_the_launches_that_differ_count_as_a_saving():
    layer, x = nn.Linear(1024, 1024).cuda(), torch.ones(4096, 1024).cuda()
    usage, plain = Usage(layer, lambda model: model(x)), contextlib.nullcontext

    def slower():
        return hook(layer, torch.tanh)

    assert gpu_saving_us(usage, plain, plain) == 0
    assert gpu_saving_us(usage, plain, slower) < 0 < gpu_saving_us(usage, slower, plain)


def command(folder, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "kettle", "accelerate", *arguments, "--out", "kernels"],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=500,
    )


MODEL_FILE = """
import torch

def make():
    print("loading")
    return torch.nn.RMSNorm(16), lambda model: model(torch.ones(2, 16).cumsum(1)).sum().backward()
"""


@pytest.mark.slow
def test_the_command(tmp_path):
    (tmp_path / "model.py").write_text(MODEL_FILE)

    done = command(tmp_path, "model.py:make", "--no-timing", "--json")
    missing = command(tmp_path, "model.py:mkae")

    assert [each["name"] for each in json.loads(done.stdout)["replaced"]] == ["RMSNorm"]
    assert missing.returncode == 2 and "mkae failed" in missing.stderr
