"""Problems made from live modules: what they keep, and that the judge takes them."""

import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import math
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cases import kernels, solution
from torch import nn

import kettle
from kettle.authoring.capture.code import Code
from kettle.authoring.capture.inputs import Inputs
from kettle.authoring.new import write_captured

SCALE = 0.5
SHIFT = torch.linspace(0, 1, 16)
NUMBERS = itertools.count()


@dataclasses.dataclass
class Config:
    width: int = 16
    heads: int = 4


@functools.cache
def scale_for(width):
    return SCALE / math.sqrt(width)


class Attention(nn.Module):
    def __init__(self, config, slope):
        super().__init__()
        self.config = config
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.register_buffer("positions", torch.randn(config.width), persistent=False)
        self.plain = torch.randn(config.width)
        self.before, self.after = lambda x: x * slope, lambda x: F.gelu(x) - slope

    def forward(self, x, mask=None):
        x = self.qkv(self.before(x) + self.positions + self.plain)
        q, k, v = x.view(*x.shape[:2], 3, self.config.heads, -1).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, mask[:, None, None], scale=scale_for(4))
        return self.after(y.transpose(1, 2).flatten(2)) + SHIFT.to(y)


class Model(nn.Module):  # the name that a problem file needs for itself
    def __init__(self, config):
        super(Model, self).__init__()  # noqa: UP008
        self.embedding = nn.Embedding(500, config.width)
        self.layers = nn.ModuleList(Attention(config, slope) for slope in (2, 3))
        self.head = nn.Linear(config.width, 500, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids, unused=None, *, mask, temperature=1.0):
        x = self.embedding(ids)
        for layer in self.layers:
            x = x + layer(x, mask=mask)
        return {"logits": self.head(x) / temperature}


def imported(path):
    spec = importlib.util.spec_from_file_location(f"problem_{next(NUMBERS)}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def captured(folder, module, *args, **kwargs):
    write_captured(folder / "problem.py", module, [(args, kwargs)], (), ())
    return imported(folder / "problem.py")


def test_a_transformer_keeps_its_weights_keywords_and_index_range(tmp_path):
    module = Model(Config())
    ids = torch.randint(100, 200, (2, 6), dtype=torch.int32)
    mask = torch.arange(6) < torch.tensor([[3], [6]])
    keywords = {"mask": mask, "temperature": 0.7}
    path = kettle.new(tmp_path / "mon modèle.py", module, (ids,), keywords, device="cpu")

    problem = imported(path)
    (constants,) = problem.get_init_inputs()
    assert torch.equal(constants["layers.1.plain"], module.layers[1].plain)
    assert torch.equal(constants["layers.0.positions"], module.layers[0].positions)
    model = problem.Model(constants)
    torch.testing.assert_close(model.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert model.head.weight is model.embedding.weight
    draws = [problem.get_inputs() for _ in range(20)]
    for new_ids, new_mask, temperature in draws:
        assert (
            new_ids.dtype == torch.int32
            and ids.min() <= new_ids.min() <= new_ids.max() <= ids.max()
        )
        assert new_mask.sum(1).tolist() == [3, 6] and new_mask[:, 0].all()
        expected = module(new_ids, mask=new_mask, temperature=0.7)["logits"]
        assert torch.equal(model(new_ids, new_mask, temperature)["logits"], expected)
    assert len({str(mask) for _, mask, _ in draws}) > 1
    assert "layers.{0,1}.qkv.weight: float32[48, 16]" in path.read_text()


def scaled_by_statistics():
    class ModelNew(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))

        def forward(self, x):
            return kernels.leaky(super().forward(x).contiguous(), 0.1)


def test_a_solution_gets_the_real_weights_and_the_mode_but_not_the_file(tmp_path, layers):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.LeakyReLU(0.1))
    module(torch.randn(8, 3, 6, 6) * 3 + 1)
    before = module.eval()[1].running_mean.clone()
    x = torch.rand(2, 3, 6, 6).contiguous(memory_format=torch.channels_last)
    path = kettle.new(tmp_path / "net.py", module, x, device="cpu")
    assert torch.equal(module[1].running_mean, before)
    assert imported(path).get_inputs()[0].stride() == x.stride()

    (saved,) = tmp_path.glob("net-*.pt")
    source = solution(scaled_by_statistics) + f"assert not os.path.exists({saved.name!r})\n"
    if "namespaces" in layers:
        source += f"assert not os.path.exists({str(saved)!r})\n"
    grade = functools.partial(kettle.evaluate, path, source, device="cpu", timing=False)
    result = grade()
    assert (result.verdict, result.eval_mode) == ("correct", True), result.message

    saved.write_bytes(saved.read_bytes() + b"changed")
    assert "does not have the SHA-256" in grade().message
    assert "larger than the limit" in grade(limits={"scratch_bytes": 100}).message
    saved.unlink()
    assert (grade().reason, saved.name in grade().message) == ("missing_file", True)


def test_layers_of_pytorch_and_local_classes(tmp_path):
    offset = 2

    class Base(nn.Module):
        def forward(self, *pairs):
            return self.pool(self.lstm(*pairs)[0], 2) + offset

    class Local(Base):
        pass

    module = Local()
    module.lstm, module.pool = nn.LSTM(4, 6).double(), F.max_pool1d
    x, state = torch.randn(3, 2, 4).double(), torch.randn(2, 1, 2, 6).double()
    problem = captured(tmp_path, torch.compile(module, backend="eager"), x, tuple(state))
    inputs = problem.get_inputs()
    assert torch.equal(problem.Model()(*inputs), module(*inputs))


def drawn_like(example, fixed=False):
    inputs = Inputs(Code(()))
    inputs.add("x", example, fixed=fixed)
    names = {"torch": torch, "EXAMPLES": inputs.examples, "shuffle_mask_rows": torch.clone}
    exec(inputs.lines[0], names)
    return names["x"]


@pytest.mark.filterwarnings("ignore:All values")
@settings(max_examples=150)
@given(
    shape=st.lists(st.integers(0, 4), max_size=3),
    dtype=st.sampled_from(
        ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    ),
    low=st.integers(-5, 5),
    span=st.integers(0, 100),
    transposed=st.booleans(),
)
def test_draws_keep_the_dtype_the_shape_and_the_range(shape, dtype, low, span, transposed):
    generator = torch.Generator().manual_seed(span)
    example = (torch.rand(shape, generator=generator) * span + low).to(getattr(torch, dtype))
    example = example.mT if transposed and len(shape) > 1 else example
    new = drawn_like(example)
    assert (new.dtype, new.shape) == (example.dtype, example.shape)
    if example.numel() and not example.is_floating_point():
        assert example.min() <= new.min() and new.max() <= example.max()
    if example.numel() and example.min() > 0:
        assert new.min() > 0


@pytest.mark.parametrize(
    "example",
    [
        torch.tensor([0, 3, 3, 9]),
        nn.Transformer.generate_square_subsequent_mask(5),
        torch.tensor([0.5, float("nan"), 2.0]),
        [1, {"scale": float("inf"), "it's": (None,)}, torch.float16],
    ],
    ids=["offsets", "causal mask", "not finite", "plain values"],
)
def test_inputs_with_a_structure_are_kept(example):
    assert repr(drawn_like(example)) == repr(example)


def test_slices_and_expanded_inputs_keep_their_strides():
    x = torch.randn(3, 4, 6)
    for example in (x[..., :3], x[:, -1:], x[:1].expand(5, 4, 6), (x > 0)[:, ::2].mT):
        new, moving = drawn_like(example), [size > 1 for size in example.shape]
        strides = (itertools.compress(each.stride(), moving) for each in (new, example))
        assert new.shape == example.shape and list(next(strides)) == list(next(strides))


def test_distinct_indices_stay_distinct_and_plain_masks_are_warned_of():
    assert sorted(drawn_like(torch.randperm(50) + 7).tolist()) == list(range(7, 57))
    with pytest.warns(UserWarning, match="a kernel that ignores this input would pass"):
        drawn_like(torch.ones(4, dtype=torch.bool))


class Factor(nn.Module):
    def forward(self, matrix):
        return torch.linalg.cholesky(matrix)


def test_a_problem_that_fails_says_so_and_a_fixed_input_mends_it(tmp_path):
    root = torch.randn(12, 12)
    new = functools.partial(kettle.new, tmp_path / "p.py", Factor(), root @ root.T + torch.eye(12))
    with pytest.raises(kettle.KettleError, match=r"(?s)positive-definite.*as fixed"):
        new(device="cpu")
    with pytest.raises(kettle.KettleError, match="exists"):
        new(device="cpu", fixed="matrix")
    with pytest.warns(UserWarning, match="a wrong kernel could pass"):
        assert imported(new(device="cpu", fixed="matrix", overwrite=True)).FIXED_INPUTS == (0,)


def holding(value):
    module = nn.ReLU()
    module.held = value
    return module


def defined_without_source():
    names = {"nn": nn, "__name__": "__main__"}
    exec("class Typed(nn.Module):\n    def forward(self, x): return x", names)
    return names["Typed"]()


@pytest.mark.parametrize(
    ("module", "args", "says"),
    [
        (nn.ReLU, (1,), "not the class ReLU"),
        (nn.ReLU(), (1, 2), "do not fit forward"),
        (nn.ReLU(), {"x": 1}, "must be a tuple"),
        (nn.ReLU(), (range(2),), "input is a range"),
        (nn.ReLU(), (torch.eye(2).to_sparse(),), "sparse"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), (1,), "remove_parametrizations"),
        (nn.LazyLinear(2), (1,), "no values yet"),
        (holding(threading.Lock()), (1,), "cannot be saved.*lock"),
        (defined_without_source(), (1,), "source of Typed cannot be found"),
    ],
)
def test_what_cannot_be_captured_is_named_and_leaves_nothing(tmp_path, module, args, says):
    with pytest.raises(kettle.KettleError, match=says):
        write_captured(tmp_path / "p.py", module, [(args, {})], (), ())
    assert not list(tmp_path.iterdir())


def command(folder, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "kettle", *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


LAYERS = """\
import torch
from . import ops


class Norm(torch.nn.Module):
    def __init__(self, features=8):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(features))

    def forward(self, x, *, gain):
        return ops.normalise(x) * self.weight * gain
"""


@pytest.mark.slow
def test_from_the_shell_with_a_package_of_ones_own(tmp_path):
    (package := tmp_path / "mine").mkdir()
    (package / "__init__.py").touch()
    (package / "ops.py").write_text("def normalise(x):\n    return x / x.norm(dim=-1)[:, None]\n")
    (package / "layers.py").write_text(LAYERS)
    new = ["new", "norm.py", "--module", "mine/layers.py:Norm", "--device", "cpu"]
    new += ["--inputs", "torch.randn(4, 8), gain=2"]

    refused = command(tmp_path, *new)
    assert (refused.returncode, f"Name {package} as readable" in refused.stderr) == (2, True)
    done = command(tmp_path, *new, "--readable", "mine")
    assert done.returncode == 0, done.stderr
    assert "kettle run norm.py --readable mine" in done.stdout
    text = (tmp_path / "norm.py").read_text()
    assert "from mine.layers import Norm" in text and "# def normalise(x):" in text
    assert "--readable" in kettle.evaluate(tmp_path / "norm.py", "pass\n", device="cpu").message


def test_the_blank_problem_and_bad_usage(tmp_path):
    assert command(tmp_path, "new", "in/blank.py").returncode == 0
    blank = imported(tmp_path / "in/blank.py")
    assert blank.Model(*blank.get_init_inputs())(*blank.get_inputs()).isfinite().all()
    for arguments, says in [
        (["in/blank.py"], "exists"),
        (["notes.txt"], "ends in .py"),
        (["p.py", "--module", "m.py:M"], "both --module and --inputs"),
        (["p.py", "--module", "m.py", "--inputs", "1"], "FILE.py:EXPRESSION"),
        (["in/blank.py", "--overwrite", "--module", "in/blank.py:M", "--inputs", "1"], "own file"),
    ]:
        done = command(tmp_path, "new", *arguments)
        assert (done.returncode, says in done.stderr) == (2, True), done.stderr


def test_labels_to_ignore_are_drawn_among_valid_ones():
    labels = torch.arange(400).view(4, 100).flip(1) % 50
    labels[:, :20] = -100
    (inputs := Inputs(Code(()))).add("labels", labels, fixed=False)
    exec(inputs.lines[0], drawn := {"torch": torch})
    assert {-100} < set(drawn["labels"].flatten().tolist()) <= {-100, *range(50)}


DRIFTING = """\
import torch
EPS = 1
def helper(x, eps=EPS):
    return x + eps
def doubled(function):
    return lambda x: 2 * function(x)
class Block(torch.nn.Module):
    gain = 2.0
    def forward(self, x):
        return helper(x) * self.gain
"""


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ("Block.gain = 7.0", None),
        ("helper = torch.no_grad()(helper)", None),
        ("helper = doubled(helper)", "helper has been replaced or wrapped"),
        ("Block.forward = lambda self, x: x", "Block.forward has been replaced"),
        (
            "class Sub(Block): pass\nSub.forward = lambda self, x: x\nBlock = Sub",
            "Sub.forward has been set",
        ),
        ("EPS = 5", "helper has had the global behind a default changed"),
    ],
)
def test_code_that_was_changed_after_its_definition_is_not_copied_as_it_was(
    tmp_path, change, refusal
):
    (tmp_path / "mine.py").write_text(DRIFTING + change)
    block, x, path = imported(tmp_path / "mine.py").Block(), torch.randn(4), tmp_path / "block.py"
    with pytest.raises(kettle.KettleError, match=refusal) if refusal else contextlib.nullcontext():
        write_captured(path, block, [((x,), {})], (), ())
        assert torch.equal(imported(path).Model()(x), block(x))


REGISTERING = """\
import dataclasses, functools, typing, torch
TABLE, FACTOR, SHIFT = {}, 3, torch.arange(4.0)
Values = typing.Optional[torch.Tensor]
def register(name):
    def add(thing):
        assert name not in TABLE
        TABLE[name] = thing
        return thing
    return add
class Registry:
    def __init__(self):
        self.known = []
    def add(self, thing):
        self.known.append(thing)
        return thing
REGISTRY = Registry()
def scaled(function):
    factor = FACTOR
    return functools.wraps(function)(lambda x: factor * function(x))
def tagged(function):
    function.gain = FACTOR
    return function
def with_call(cls):
    cls.__call__ = lambda self, x: x * FACTOR
    return cls
%s
class Block(torch.nn.Module):
    table = None
    def forward(self, x):
        return %s
%s
"""
CUBE = "\ndef cube(x): return x**3"


def registering(folder, *parts):
    (folder / "mine.py").write_text(REGISTERING % parts)
    return imported(folder / "mine.py").Block()


@pytest.mark.parametrize(
    "parts",
    [
        (f"@register('c'){CUBE}", "cube(x)", ""),
        (f"@register('c'){CUBE}", "TABLE['c'](x)", ""),
        (f"@REGISTRY.add{CUBE}", "REGISTRY.known[0](x)", ""),
        ("@REGISTRY.add", "x * 2", ""),
        ("@register('c')\n@dataclasses.dataclass\nclass C: gain: int", "x * C(2).gain", ""),
        ("@with_call\nclass C: pass", "C()(x)", ""),
        (f"@scaled{CUBE}", "cube(x)", ""),
        (f"@tagged{CUBE}", "cube(x) * cube.gain", "cube.gain += 1"),
        (CUBE, "cube.then(cube(x)) + cube.shift", "cube.shift, cube.then = SHIFT, torch.tanh"),
        (CUBE, "x if self.table is None else self.table['c'](x)", "Block.table = {'c': cube}"),
        ("def cube(x: Values): return x**3", "cube(x)", ""),
    ],
)
def test_registries_and_attributes_of_functions_are_captured(tmp_path, parts):
    block, x = registering(tmp_path, *parts), torch.randn(4)

    assert torch.equal(captured(tmp_path, block, x).Model()(x), block(x))


def test_a_saved_global_that_a_definition_needs_is_named(tmp_path):
    block = registering(tmp_path, "def moved(x, by=SHIFT): return x + by", "moved(x)", "")

    with pytest.raises(kettle.KettleError, match=r"A decorator, a default .* uses SHIFT"):
        kettle.new(tmp_path / "p.py", block, torch.randn(4), device="cpu")
