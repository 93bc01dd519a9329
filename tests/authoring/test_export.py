"""Exported modules, used as their owner would: without kettle."""

import asyncio
import functools
import hashlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import episodes
from support.event_logs import correct, failed, times, whole_episode
from support.model_server import ModelServer
from support.model_wire import Chat, call

import kettle
from kettle.authoring.export.folder import Verified, warnings_for
from kettle.authoring.export.verification import establish_guard
from kettle.backends.table import BACKENDS
from kettle.problems.arguments import problem_from
from kettle.records.events import EpisodeEnded
from kettle.records.job import Problem, Settings
from kettle.runs.events_file import append_event, read_events
from kettle.runs.folder import RunFolder
from kettle.standalone import Kernel

ROOT = Path(__file__).parents[2]
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

PROBLEM = Problem(
    name="level2/7_Affine",
    source="""\
import torch
from kernelbench.distributed_collectives import get_world_size

ROWS = 2
SIZES = {"tall": {"ROWS": 10}}


class Model(torch.nn.Module):
    def __init__(self, width):
        super(Model, self).__init__()
        self.scale = torch.nn.Parameter(torch.randn(width))
        self.shift = torch.nn.Parameter(torch.zeros(width))

    def forward(self, x, factor):
        return (x * self.scale + self.shift) * factor * get_world_size()


def get_inputs():
    return [torch.randn(popcorn_pri.jitter_int(ROWS), 16), 2.0]


def get_init_inputs():
    return [16]
""",
)
# Triton's interpreter needs no build, which keeps these quick.
RENAMING = """\
import torch
import triton
import triton.language as tl


@triton.jit
def affine(x, a, b, out, factor, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    y = tl.load(x + at, at < count) * tl.load(a + at % 16) + tl.load(b + at % 16)
    tl.store(out + at, y * factor, at < count)


class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super(ModelNew, self).__init__()
        self.a = torch.nn.Parameter(torch.randn(width))
        self.b = torch.nn.Parameter(torch.zeros(width))

    def forward(self, values, by):
        out = torch.empty_like(values)
        affine[(1,)](values, self.a, self.b, out, by, values.numel(), BLOCK=256)
        return out
"""
USING_A_COPY = RENAMING.replace("(values, self.a,", "(values, self.copy,")
COPYING_AT_FIRST_CALL = USING_A_COPY.replace(
    "        out = torch",
    "        vars(self).setdefault('copy', self.a.clone())\n        out = torch",
)
COPYING_IN_INIT = USING_A_COPY.replace(
    "        self.b =", "        self.copy = self.a.detach().clone()\n        self.b ="
)


@pytest.fixture
def run_with(tmp_path, executor):
    """A run folder in which these kernels passed, the first being the fastest."""
    whole_episode(tmp_path / "template")
    started = read_events(*RunFolder(tmp_path / "template").logs())[0]
    machine = asyncio.run(executor.machine())

    def write(problem, *kernels, result=None, **settings):
        for index, kernel in enumerate(kernels):
            (folder := tmp_path / "run/episodes" / f"sample-{index}").mkdir(parents=True)
            facts = {"problem": problem, "machine": machine, "settings": Settings(**settings)}
            ended = EpisodeEnded(
                ending="submitted",
                message="",
                result=result or correct(solution_us=100.0 + index),
                solution=kernel,
            )
            for event in (started.model_copy(update=facts | {"episode_id": folder.name}), ended):
                append_event(folder / "events.jsonl", event)
        return tmp_path / "run"

    return write


def python(*arguments, cwd, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=550,
        check=False,
    )


def as_its_owner(folder, code):
    """Runs the exported test, and then `code`, where kettle cannot be imported."""
    opening = (
        "import sys, unittest, warnings, pytest, torch\n"
        "sys.modules['kettle'] = None\n"
        "from test_fast_7_affine import TestKernel\n"
        "outcome = unittest.main(exit=False).result\n"
        "assert outcome.wasSuccessful() and outcome.testsRun and not outcome.skipped\n"
        "counts = TestKernel.exported.counts\ncounts.reset()\n"
        "original, fast = TestKernel.problem.Model(16), TestKernel.exported.ModelNew(16)\n"
        "x = torch.randn(10, 16)\n"
    )
    done = python("-c", opening + code, cwd=folder)
    assert done.returncode == 0, done.stderr


USE = """
with pytest.raises(RuntimeError, match="Unexpected key"):  # the kernel's names, and any others
    fast.load_state_dict({"a": original.scale, "b": original.shift})
torch.set_grad_enabled(False)
with warnings.catch_warnings(action="error"):
    fast(x, 2.0)
    original.shift.normal_()
    torch.nn.ModuleDict({"part": fast}).load_state_dict(original.state_dict(prefix="part."))
    for rows in (x, x[:1], torch.randn(13, 16)):
        torch.testing.assert_close(fast(rows, factor=2.0), original(rows, factor=2.0))
assert (counts.kernel, counts.original) == (4, 0)
with pytest.warns(UserWarning, match="axis 0 of x was verified only from 1 to 16"):
    tall = torch.randn(17, 16)  # the kernel would be wrong
    assert torch.equal(fast(tall, 2.0), original(tall, 2.0))
with pytest.raises(TypeError, match="gain"):
    fast(x, gain=2.0)
with torch.enable_grad():
    assert fast(x, 2.0).requires_grad

TestKernel.exported._kernel.entry.forward = lambda self, x, factor: original(x, factor) * 1.001
assert TestKernel("test_it_computes_what_the_original_does").run().failures
"""


@needs_triton
def test_the_fastest_kernel_that_loads_the_original_state_is_exported(run_with, tmp_path):
    needing_kettle = f"import kernelbench\n{RENAMING}"
    # Its last line works in a worker, but not after a plain `import torch`.
    fit = f"from __future__ import annotations\n{RENAMING}torch.utils.cpp_extension.load_inline\n"
    run = run_with(PROBLEM, needing_kettle, COPYING_IN_INIT, fit, sizes=("tall",))
    with pytest.warns(UserWarning) as caught:
        (module,) = kettle.export(run, "7_Affine.py", out=tmp_path / "out")
    first, second, third = (str(warning.message) for warning in caught)
    assert "sample-0 is left out. It uses kernelbench" in first
    assert "sample-1 is left out" in second and "derive nothing from them" in second
    assert "interpreter" in third

    record = Verified.model_validate_json((module.parent / "verified.json").read_text())
    assert record.module_sha256 == hashlib.sha256(module.read_bytes()).hexdigest()
    assert (record.episode_id, record.loads_weights) == ("sample-2", "at_any_time")
    assert (record.inputs[0], record.sizes) == (("float32[10, 16]", "2.0"), ("tall",))
    as_its_owner(module.parent, USE)
    with pytest.raises(kettle.KettleError, match="7_affine exists"):
        kettle.export(run, out=tmp_path / "out")


LOAD_LATE = """
fast, original, x = fast.half(), original.half(), x.half()
with torch.no_grad():
    fast(x, 2.0)
    fast.load_state_dict(original.state_dict())
    torch.testing.assert_close(fast(x, 2.0), original(x, 2.0), rtol=0.01, atol=0.01)
assert (counts.kernel, counts.original) == (2, 0)
"""


@needs_triton
@pytest.mark.filterwarnings("ignore:.*interpreter")
@pytest.mark.slow
def test_a_kernel_that_keeps_a_copy_of_the_weights_is_built_anew_for_others(run_with, tmp_path):
    run = run_with(PROBLEM, COPYING_AT_FIRST_CALL, precision="fp16", sizes=("tall",))
    with pytest.warns(UserWarning, match="derives from its weights"):
        (module,) = kettle.export(run, out=tmp_path / "out")
    as_its_owner(module.parent, LOAD_LATE)


UPDATING_A_SLICE = PROBLEM.model_copy(
    update={
        "source": PROBLEM.source.replace(
            "        return (x *", "        x += 1\n        return (x *"
        ).replace("(ROWS), 16)", "(ROWS), 32)[:, 16:]")
    }
)
SPOIL_THE_INPUT = """
def spoiling(self, x, factor, stock=TestKernel.exported._kernel.entry.forward):
    return stock(self, x, factor), x.add_(1)

TestKernel.exported._kernel.entry.forward = lambda *given: spoiling(*given)[0]
assert TestKernel("test_it_computes_what_the_original_does").run().failures
"""


@needs_triton
@pytest.mark.filterwarnings("ignore:.*interpreter")
def test_a_kernel_that_updates_a_slice_is_exported_and_tested_so(run_with, tmp_path):
    update = "assert values.stride() == (32, 1)\n        values = values.add_(1).contiguous()"
    kernel = RENAMING.replace("        out = torch", f"        {update}\n        out = torch")
    (module,) = kettle.export(run_with(UPDATING_A_SLICE, kernel), out=tmp_path / "out")
    as_its_owner(module.parent, SPOIL_THE_INPUT)


@pytest.mark.slow
def test_the_command_builds_as_pytorch_would_and_warns_of_a_slow_call(run_with, tmp_path):
    # Only the stock build has ninja above the compiler, and leaves its file beside the source.
    only_stock = '#if !__has_include("build.ninja")\n#error not the stock build\n#endif\n'
    slow = episodes.FIXED.replace('CPP = r"""\n', f'import time\nCPP = r"""\n{only_stock}').replace(
        "        return extension", "        time.sleep(0.02)\n        return extension"
    )
    run = run_with(episodes.PROBLEM, slow)
    done = python("-m", "kettle", "export", run, "--out", "out", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["exports"]
    assert row["module"] == "out/masked_sum/fast_masked_sum.py"
    assert row["verified"]["speed"]["call_us"] > 20_000
    assert "does not beat that of the original" in done.stderr


def test_call_time_is_held_against_each_baseline():
    result = correct(solution_us=250.0, reference_us=1000.0)
    assert not warnings_for(result)
    compiled = {"times": times(100.0), "speedup": 0.4, "speedup_ci": (0.3, 0.5)}
    timing = type(result.timing).model_validate(dict(result.timing) | {"compiled": compiled})
    (warning,) = warnings_for(result.model_copy(update={"timing": timing}))
    assert "torch.compile" in warning


def test_runs_with_nothing_to_export(run_with, tmp_path):
    export = functools.partial(kettle.export, out=tmp_path / "out")
    with pytest.raises(kettle.KettleError, match="not a run folder"):
        export(tmp_path)
    run = run_with(PROBLEM, RENAMING, result=failed())
    with pytest.raises(kettle.KettleError, match="no correct kernel for level2/7_Affine"):
        export(run)
    with pytest.raises(kettle.KettleError, match=r"no problem 'Affine'\. It has level2/7_Affine"):
        export(run, "Affine")
    assert not (tmp_path / "out").exists()


def test_stored_records_still_open():
    old, new = (
        Verified.model_validate_json((ROOT / f"tests/fixtures/verified_v{n}.json").read_text())
        for n in (1, 2)
    )
    assert (old.format_version, old.forward_only, old.guard) == (1, True, None)
    assert new.guard.summary() == ["x: float32[a, b, 32]; a from 1 to 2,049; b from 1 to 8,193"]


GATED = """\
import torch
import triton
import triton.language as tl


@triton.jit
def gated(x, keep, gain, out, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * BLOCK + columns
    value = tl.load(x + at)
    y = value / (1 + tl.exp(-value)) * tl.load(gain + columns)
    tl.store(out + at, tl.where(tl.load(keep + at), y, 0.0))


class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.empty(512))

    def forward(self, x, keep):
        out = torch.empty_like(x)
        gated[(len(x),)](x, keep, self.gain, out, BLOCK=512)
        return out
"""


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_example_goes_from_a_module_to_a_faster_one(tmp_path, device):
    with ModelServer(Chat(), [call("submit_kernel", GATED)]) as server:
        options = ["--model", server.spec, "--base-url", server.url, "--backend", "triton"]
        done = python(
            *[ROOT / "examples/own_module.py", *options, "--device", device],
            cwd=tmp_path,
            OPENAI_API_KEY="dummy",
            TRITON_INTERPRET=str(int(device == "cpu")),
        )
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("fast_gated_scale.py agrees with the original.\n")
    assert "gain: float32[512]" in server.told(0)[0]
    assert len(list(tmp_path.glob("own_module/gated_scale/gated_scale-*.pt"))) == 1


@needs_triton
def test_a_function_is_exported_from_its_file(tmp_path):
    source = (
        "import dataclasses, torch\n@dataclasses.dataclass\nclass Both:\n    b: torch.Tensor\n"
        "def run(a, both):\n    return (a - both.b) ** 2\n"
        "def get_inputs():\n    return [torch.randn(4), Both(torch.randn(4))]\n"
    )
    kernel = BACKENDS["triton"].function_example.replace("(a, b):", "(a, both):\n    b = both.b")
    (tmp_path / "gap.py").write_text(source)
    (tmp_path / "mine.py").write_text(kernel)

    with pytest.warns(UserWarning, match="interpreter"):
        (module,) = kettle.export(
            tmp_path / "gap.py", tmp_path / "mine.py", out=tmp_path / "out", device="cpu"
        )

    code = (
        "import sys, unittest, warnings, torch\nsys.modules['kettle'] = None\n"
        "from test_fast_gap import TestKernel as T\n"
        "outcome = unittest.main(exit=False).result\n"
        "assert outcome.wasSuccessful() and outcome.testsRun and not outcome.skipped\n"
        "T.exported.run(torch.ones(7), both=T.problem.Both(torch.ones(7)))\n"
        "assert not T.exported.counts.original, T.exported.counts\n"
    )
    done = python("-c", code, cwd=module.parent)
    assert done.returncode == 0, done.stderr


LOSS = """\
import torch

def run(logits, labels):
    return torch.nn.functional.nll_loss(logits, labels.flatten(), reduction="none")

def get_inputs():
    return [torch.randn(16, 4), torch.randint(4, (4, 4))]
"""
NAIVE_LOSS = """\
import torch
import triton
import triton.language as tl

@triton.jit
def pick(logits, labels, out):
    rows = tl.arange(0, 16)
    tl.store(out + rows, -tl.load(logits + rows * 4 + (tl.load(labels + rows) & 3)))

def run(logits, labels):
    pick[(1,)](logits.as_strided((64,), (1,), 0), labels, out := logits.new_empty(16))
    return out
"""


@needs_triton
def test_offsets_and_ignored_labels_that_a_kernel_fails_on_get_the_original(executor):
    given = problem_from(LOSS), NAIVE_LOSS, Settings(), executor
    guard = asyncio.run(establish_guard(*given, varying=()))
    assert guard.summary()[0].endswith("no other shape; labels without -100")
    kernel = Kernel("loss", guard.model_dump(mode="json"), print, operator=False, quiet=True)
    select, logits = kernel.around(lambda logits, labels: None).select, torch.randn(20, 4)
    labels = torch.randint(4, (4, 4))
    calls = [(logits[:16], labels), (logits[4:], labels), (logits[:16], labels.clone())]
    calls[2][1][0, 0] = -100
    assert [select(call) for call in calls * 2] == [print, None, None] * 2


TRAINING = """\
import torch
import triton
import triton.language as tl


@triton.jit
def affine(x, w, out, shift, count):
    at = tl.arange(0, 256)
    tl.store(out + at, 2 * (tl.load(x + at, at < count) * tl.load(w + at % 16) + shift), at < count)


def launch(x, weight, shift):
    affine[(1,)](x, weight, out := torch.empty_like(x), shift, x.numel())
    return out


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return launch(x, weight, 0.5)

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        return launch(upstream.contiguous(), weight, 0.0), 2 * (x * upstream).sum(0)


class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(16))

    def forward(self, x, factor):
        return Affine.apply(x, self.weight)
"""
OWNER_OF_GAIN = """
import copy, importlib, inspect, pathlib, pickle, shutil, sys, unittest, pytest, torch
sys.modules["kettle"] = None
from test_fast_gain import TestKernel
outcome = unittest.main(exit=False).result
assert outcome.wasSuccessful() and outcome.testsRun == 2
import fast_gain
from fast_gain import ModelNew, counts, problem

def agree(fast, own, *args, **kwargs):
    x = torch.randn(3, 16, requires_grad=True)
    ends = {m: m(x, *args, **kwargs) for m in (fast, own)}
    results = [(y, torch.autograd.grad(y.sum(), [x, m.weight])) for m, y in ends.items()]
    torch.testing.assert_close(*results)
    return counts.kernel, counts.original

own, fast = problem.Gain(), ModelNew()
assert str(inspect.signature(fast.forward)) == "(x, shift=None, *, factor=2.0)"
fast.load_state_dict(own.state_dict())
copies = fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), ModelNew.like(own)
assert [agree(each, own) for each in copies][-1] == (4, 0)
assert agree(fast, own, 1.0) == (4, 1) and agree(fast, own, factor=3.0) == (4, 2)
own.eps = fast.eps = 4.0
assert agree(fast, own) == (4, 3) and agree(ModelNew.like(own), own) == (4, 4)
with pytest.raises(TypeError, match="not LayerNorm"):
    ModelNew.like(torch.nn.LayerNorm(16))

fast._compiled_call_impl = fast._call_impl  # as fast.compile() sets it
assert copy.deepcopy(fast)._compiled_call_impl is None  # which would call the first one
class Gain(torch.nn.Module):
    def forward(self, x, shift=None, *, factor=2.0):
        return x
with pytest.raises(TypeError, match="Gain.forward has changed"):
    ModelNew.like(Gain())

moved = pathlib.Path(shutil.copytree(".", "../moved"))
spec = importlib.util.spec_from_file_location("fast_gain", moved / "fast_gain.py")
spec.loader.exec_module(elsewhere := importlib.util.module_from_spec(spec))
assert elsewhere.problem.__name__ == problem.__name__  # as pickles hold it
assert agree(elsewhere.ModelNew.like(own := problem.Gain()), own) and elsewhere.counts.kernel == 1

edited = pathlib.Path("problem.py")
edited.write_text(edited.read_text().replace("+ self.eps", "- self.eps"))
with pytest.warns(UserWarning, match="problem.py has changed"):
    assert importlib.reload(fast_gain).ModelNew()(torch.zeros(4, 16)).max() == -1
"""


@needs_triton
@pytest.mark.filterwarnings("ignore:.*interpreter")
def test_a_problem_captured_by_the_first_release_is_exported_for_training(tmp_path):
    problem = ROOT / "tests/fixtures/captured_v1/gain.py"
    (module,) = kettle.export(problem, TRAINING, out=tmp_path, device="cpu", backward=True)
    done = python("-c", OWNER_OF_GAIN, cwd=module.parent)
    assert done.returncode == 0, done.stderr
