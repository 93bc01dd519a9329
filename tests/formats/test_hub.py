"""Problems that load a model from the hub cache, which is made here, with a dummy token."""

import pytest
from support.benchmarks import KERNEL
from support.cases import run_job

from kettle.executor.local import LocalExecutor
from kettle.problems.arguments import problem_from

READING = """
import os, pathlib, torch

def from_pretrained(name):
    cache = os.environ.get("HF_HUB_CACHE", {cache!r})
    snapshot = pathlib.Path(cache, "models--us--tiny/snapshots/abc")
    found = [(snapshot / "own").read_text(), (snapshot / "shared").read_text()]
    for path in {private}:
        try:
            found.append(open(path).read())
        except OSError:
            pass
    raise RuntimeError(f"read {{found}}.")

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        {constructs}

    def forward(self, x):
        return x + 1

ModelNew = Model
get_inputs, get_init_inputs = lambda: [torch.randn(4)], list
if False:
    from_pretrained("us/tiny")
"""
LEVEL_4 = """
import torch
from transformers import AutoConfig, AutoModelForCausalLM

class Model(torch.nn.Module):
    def __init__(self, name, config):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, config=config)

    def forward(self, tokens):
        return self.model(tokens).logits

name = "us/tiny"
config = AutoConfig.from_pretrained(name)
get_inputs = lambda: [torch.randint(config.vocab_size, (2, 8))]
get_init_inputs = lambda: [name, config]
"""
OWN_ACTIVATION = """
@triton.jit
def gelu_kernel(x, out, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    v = tl.load(x + i, i < n)
    tl.store(out + i, v * tl.sigmoid(1.5957691216 * (v + 0.044715 * v * v * v)), i < n)

class Gelu(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        gelu_kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel())
        return out

class ModelNew(Model):
    def __init__(self, name, config):
        super().__init__(name, config)
        for block in self.model.transformer.h:
            block.mlp.act = Gelu()
"""


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    model = tmp_path / "hub/models--us--tiny"
    for folder in ("snapshots/abc", "refs", "blobs", "../blobs", "../models--us--other"):
        (model / folder).mkdir(parents=True)
    (model / "refs/main").write_text("abc")
    return model / "snapshots/abc"


def test_workers_read_the_named_model_and_nothing_else(snapshot, tmp_path, layers):
    if not {"namespaces", "landlock"} & set(layers):
        pytest.skip("this host cannot confine files")
    blobs = snapshot.parents[1] / "blobs"
    private = [tmp_path / name for name in ("token", "hub/models--us--other/w", "hub/blobs/other")]
    for path in (*private, blobs / "own", tmp_path / "hub/blobs/shared"):
        path.write_text(f"dummy {path.name}")
    (blobs / "shared").symlink_to("../../blobs/shared")
    (blobs / "planted").symlink_to(tmp_path / "token")
    for name in ("own", "shared"):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    paths = [str(path) for path in (*private, blobs / "planted")]
    reading, idle = (
        READING.format(private=paths, cache=str(tmp_path / "hub"), constructs=c)
        for c in ("from_pretrained(0)", "")
    )

    with LocalExecutor(device="cpu") as executor:
        by_problem = run_job(executor, problem_from(reading), idle)
        by_solution = run_job(executor, problem_from(idle), reading)
        unnamed = idle.replace('from_pretrained("us/tiny")', "pass")
        later = run_job(executor, problem_from(unnamed), reading)
        absent = run_job(executor, problem_from(reading.replace("tiny", "absent")), idle)

    for result in (by_problem, by_solution):
        assert "read ['dummy own', 'dummy shared']." in result.message
    assert "FileNotFoundError" in later.message or "PermissionError" in later.message
    assert (absent.verdict, absent.reason) == ("problem_error", "missing_file")
    assert "hf download us/absent\n" in absent.message


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_a_small_gpt2_is_graded_with_its_config_as_an_argument(snapshot, device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=96, n_positions=16)
    config.save_pretrained(snapshot)
    problem, solution = problem_from(LEVEL_4), KERNEL + LEVEL_4 + OWN_ACTIVATION
    with LocalExecutor(device=device) as executor:
        if device == "cpu":
            no_weights = run_job(executor, problem, solution)
            assert no_weights.reason == "missing_file" and "hf download" in no_weights.message
        transformers.GPT2LMHeadModel(config).save_pretrained(snapshot)
        result = run_job(executor, problem, solution)
    assert result.verdict == "correct", result.message
