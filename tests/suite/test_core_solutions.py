"""The `core` solutions' functions against float64, on what the judge's draws do not reach."""

import importlib.util
import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy
import pytest
import torch
from support import core_kernels
from support.core_kernels import FUNCTIONS, assert_near, assert_right, differentiate

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
IN_CPP = ["rms_norm", "layer_norm", "swiglu_gate"]
NORMS = ["rms_norm", "layer_norm"]
LOSSES = ["cross_entropy", "linear_cross_entropy"]


class Target(NamedTuple):
    name: str
    backend: str
    device: str

    @property
    def function(self):
        return core_kernels.kernel(self.name, self.backend)

    @property
    def interpreted(self):
        return (self.backend, self.device) == ("triton", "cpu")

    @property
    def wide(self):
        """Wider than the kernel's block."""
        in_long_blocks = self.name in ("softmax", "cross_entropy", "swiglu_gate")
        return 16400 if in_long_blocks or not self.interpreted else 600

    def draw(self, *shape, dtype=torch.float32):
        return torch.randn(shape, device=self.device).to(dtype)

    def arguments(self, x, **more):
        """Arguments around `x`, of shape (batch, tokens, width), some in its layout."""
        (batch, tokens, width), dtype = x.shape, x.dtype
        weight = self.draw(width, dtype=dtype)
        classes = 70 if self.name == "linear_cross_entropy" else width
        targets = torch.randint(classes, (batch, 2 * tokens), device=self.device)[:, ::2]
        targets[:, 1::3] = -100
        match self.name:
            case "rms_norm":
                return {"x": x, "weight": weight, "eps": 1e-6} | more
            case "layer_norm":
                return {"x": x, "weight": weight, "bias": weight.flip(0), "eps": 1e-5} | more
            case "swiglu_gate":
                return {"gate": x, "up": torch.randn_like(x)} | more
            case "rotary_embedding":
                q = x[:, None, :, : width // 2 * 2]
                cos, sin = self.draw(2, tokens, width // 2, dtype=dtype)
                return {"q": q, "k": None, "cos": cos, "sin": sin} | more
            case "softmax":
                return {"x": x} | more
            case "cross_entropy":
                return {"logits": x, "targets": targets} | more
        weight = (self.draw(classes, width) / math.sqrt(width)).to(dtype)
        return {"x": x, "weight": weight, "targets": targets} | more

    def check(self, x, **more):
        return assert_right(self.name, self.function, self.arguments(x, **more))


def targets(*names, places=(("cpp", "cpu"), ("triton", "cpu"), ("triton", "cuda"))):
    found = [
        pytest.param(
            Target(name, backend, device),
            id=f"{name}-{backend}-{device}",
            marks=[pytest.mark.gpu] if device == "cuda" else [],
        )
        for backend, device in places
        for name in names or FUNCTIONS
        if backend == "triton" or name in IN_CPP
    ]
    return pytest.mark.parametrize("target", found)


def seeded(check, *arguments):
    torch.manual_seed(0)
    check(*arguments)


def interpreted(check, target, *arguments):
    """For a process of its own: Triton chooses its interpreter for good when it is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    numpy.seterr(all="ignore")  # masked lanes compute with infinities
    if target.name in NORMS:  # their real limit is slow to reach here
        vars(core_kernels.solution_file(target.name, "triton")).update(WIDEST=512, TILE=512)
    try:
        seeded(check, target, *arguments)
    except pytest.fail.Exception as failure:  # which cannot be sent back
        raise AssertionError(str(failure)) from None


@pytest.fixture(scope="module")
def run(cache_dir, pytestconfig):
    """Calls `check(target, ...)` where the target can run. C++ gets PyTorch's own build."""
    interpreter = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(check, target, *arguments):
        if target.backend == "triton" and not importlib.util.find_spec("triton"):
            pytest.skip("needs Triton")
        if target.interpreted:
            return interpreter.submit(interpreted, check, target, *arguments).result(300)
        return seeded(check, target, *arguments)

    with interpreter, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(pytestconfig.rootpath)  # the other process imports this file
        patch.setenv("TORCH_EXTENSIONS_DIR", str(cache_dir / "stock"))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # for ninja
        yield call


def any_shape(target, dtype):
    for shape in [(2, 0, 8), (1, 1, 3), (2, 5, 101), (1, 2, target.wide)]:
        target.check(target.draw(*shape, dtype=dtype))
    if not target.interpreted:  # many rows for each program or thread
        target.check(target.draw(3, 1001, 2048 if target.device == "cuda" else 40, dtype=dtype))


@targets(places=[("cpp", "cpu"), ("triton", "cuda")])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_shape(run, target, dtype):
    run(any_shape, target, dtype)


@targets(places=[("triton", "cpu")])
def test_any_shape_in_the_interpreter(run, target):
    run(any_shape, target, torch.float32)


def any_layout(target):
    flat = target.draw(2 * 3 * 512 + 1)
    whole = flat[:-1].view(2, 3, 512)
    unaligned, transposed = flat[1:].view(2, 3, 512), flat[:-1].view(512, 3, 2).permute(2, 1, 0)
    for x in (unaligned, transposed, whole[..., 256:], whole[..., ::2], flat[:64].expand(2, 3, 64)):
        target.check(x)


@targets()
def test_any_layout(run, target):
    run(any_layout, target)


def norm_variants(target):
    rms = target.name == "rms_norm"
    for shape in [(3, 11, 100), (1, 5, target.wide)]:
        x = target.draw(*shape, dtype=torch.bfloat16)
        out, total = target.check(x, residual=target.draw(*shape))
        assert out.dtype == total.dtype == torch.float32
    x = target.draw(2, 3, 40, dtype=torch.bfloat16)
    weight = target.draw(40)  # float32, as under autocast
    assert target.check(x, weight=weight)[0].dtype == torch.bfloat16
    assert target.check(x, weight=None, dtype=torch.float32)[0].dtype == torch.float32
    target.check(x.float(), **({"offset": 1.0} if rms else {"bias": None}))
    if rms:
        (out,) = target.check(x.half(), weight=weight, round_first=True)
        assert out.dtype == torch.float32
        assert_near((out / weight).half(), (out / weight).double(), 1e-6)
    else:  # the mean square less the squared mean would have no digit left
        arguments = target.arguments(x.float() + 3000)
        truth = core_kernels.layer_norm(arguments["x"].double(), *list(arguments.values())[1:])
        assert_near(target.function(**arguments), truth, 2e-3)


@targets(*NORMS)
def test_a_norm_takes_a_residual_and_mixed_types(run, target):
    run(norm_variants, target)


def activations(target, activation):
    ramp = torch.linspace(-12, 12, 3000, device=target.device).view(1, 2, -1)
    target.check(ramp, up=None, activation=activation)
    target.check(1e4 * ramp, activation=activation)
    gate, up = target.draw(2, 3, 600).chunk(2, dim=-1)
    target.check(gate, up=up, activation=activation)
    assert target.check(gate.half(), up=up, activation=activation)[0].dtype == torch.float32
    truth = core_kernels.gated(ramp.double(), None, activation)
    found = target.function(ramp, None, activation).double()
    torch.testing.assert_close(found, truth, rtol=1e-6, atol=1e-6)


@targets("swiglu_gate")
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_each_activation(run, target, activation):
    run(activations, target, activation)


def conversions(target, dtype):
    """silu(64) is 64, so this multiplies by a power of two, in float32."""
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    gate = torch.full(every.shape, 64.0)
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(target.function(gate, every), 64 * every.float(), **exact)
    for factor in (24, 72):  # these leave ties to round, and overflow
        gate = torch.full_like(every, factor)
        torch.testing.assert_close(target.function(gate, every), gate * every, **exact)
    small = torch.linspace(0, 1e-4, 5000)
    rounded = core_kernels.kernel("layer_norm", "cpp")(0 * small, None, small, 1.0, dtype=dtype)
    assert torch.equal(rounded, small.to(dtype))


@targets("swiglu_gate", places=[("cpp", "cpu")])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_cpp_converts_every_half_precision_value_as_pytorch_does(run, target, dtype):
    run(conversions, target, dtype)


def queries_and_keys(target):
    q, k = target.draw(2, 5, 8, 12, dtype=torch.bfloat16).transpose(1, 2).split([6, 2], dim=1)
    for shape in [(1, 5, 12), (2, 5, 12), (2, 5, 6)]:
        cos, sin = target.draw(2, *shape)
        arguments = {"q": q, "k": k.contiguous(), "cos": cos, "sin": sin}
        q_out, k_out = assert_right(target.name, target.function, arguments)
        assert q_out.dtype == torch.float32
        assert q_out.transpose(1, 2).is_contiguous() and k_out.is_contiguous()


@targets("rotary_embedding")
def test_rotary_takes_views_of_queries_and_keys(run, target):
    run(queries_and_keys, target)


def masked_logits(target):
    for width in (40, 20_000):
        x = 1e4 + target.draw(1, 3, width)
        x[0, 0, :-5], x[0, 2, 5:] = -math.inf, torch.finfo(torch.float32).min
        labels = {"targets": torch.tensor([[width - 1, 0, 3]], device=target.device)}
        target.check(x, **(labels if target.name == "cross_entropy" else {}))


@targets("softmax", "cross_entropy")
def test_large_and_masked_logits(run, target):
    run(masked_logits, target)


def loss_variants(target):
    x = 3 * target.draw(2, 5, 33)
    labels = torch.randint(4, (2, 5), device=target.device)
    target.check(x, reduction="sum", targets=labels, ignore_index=2)
    target.check(x, softcap=4.0)
    assert target.check(x.half(), dtype=torch.float32)[0].dtype == torch.float32
    if target.name == "cross_entropy":
        target.check(x, reduction="none")
    (loss,) = target.check(x, targets=torch.full_like(labels, -100))
    assert loss.isnan()  # as in PyTorch, where the gradients are zero all the same
    for unknown in (-1, 2**40):
        assert target.function(**target.arguments(x, targets=labels * 0 + unknown)).isnan()


@targets(*LOSSES)
def test_reductions_padding_and_a_soft_cap(run, target):
    run(loss_variants, target)


def chunks(target):
    file = core_kernels.solution_file(target.name, target.backend)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file, "CHUNK_TOKENS", 4)
        for dtype in DTYPES:
            target.check(target.draw(2, 5, 33, dtype=dtype), bias=target.draw(70, dtype=dtype))
    target.check(target.draw(1, 3, 8), weight=target.draw(20_001, 8))
    arguments = target.arguments(target.draw(2, 5, 33))
    _, truths, upstream = differentiate(core_kernels.linear_cross_entropy, arguments)
    weight = arguments.pop("weight")  # frozen, as under LoRA

    def with_autocast(**rest):
        with torch.autocast(target.device, torch.float16):
            return target.function(weight=weight, **rest)

    (loss,), (grad,), _ = differentiate(with_autocast, arguments, upstream)
    assert loss.dtype == grad.dtype == torch.float32
    assert_near(grad, truths[0].double(), 4e-3)


@targets("linear_cross_entropy")
def test_the_linear_loss_in_chunks_and_under_autocast(run, target):
    run(chunks, target)


def refusals(target):
    x = target.draw(2, 3, 8)
    with pytest.raises(ValueError, match="must be float32, float16 or bfloat16"):
        target.function(**target.arguments(x.double()))
    arguments = target.arguments(x.requires_grad_())
    out = target.function(**arguments)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad((out[0] if isinstance(out, tuple) else out).sum(), x, create_graph=True)
    # A kernel would read past the end of any of these.
    for key in arguments.keys() & {"up", "targets", "cos", "sin", "bias"}:
        with pytest.raises(ValueError, match=key):
            target.function(**arguments | {key: arguments[key][..., :-1]})


@targets()
def test_what_it_cannot_do_is_refused(run, target):
    run(refusals, target)


def compiled(target):
    torch.compiler.reset()
    more = {"residual": target.draw(2, 5, 64)} if target.name in NORMS else {}
    backend = "inductor" if target.device == "cuda" else "aot_eager"
    function = torch.compile(target.function, fullgraph=True, backend=backend)
    for tokens, stance in [(5, "default"), (7, "default"), (48, "fail_on_recompile")]:
        more = {key: target.draw(2, tokens, 64) for key in more}
        arguments = target.arguments(target.draw(2, tokens, 64), **more)
        if target.name == "rotary_embedding":
            q, k = (target.draw(2, tokens, heads, 64).transpose(1, 2) for heads in (6, 2))
            arguments |= {"q": q, "k": k}
        with torch.compiler.set_stance(stance):
            assert_right(target.name, function, arguments)


@pytest.mark.slow
@targets(places=[("cpp", "cpu")])
def test_cpp_compiles_whole_for_any_length(run, target):
    run(compiled, target)


@targets(places=[("triton", "cuda")])
def test_it_compiles_whole_for_any_length(run, target):
    run(compiled, target)


@targets(places=[("triton", "cuda")])
def test_a_cuda_graph_replays_both_passes(target):
    arguments, later = (target.arguments(target.draw(2, 5, 64)) for _ in range(2))
    leaves = {k: v.requires_grad_() for k, v in arguments.items() if core_kernels.is_float(v)}

    def step():
        out = target.function(**arguments)
        out = out[0] if isinstance(out, tuple) else out
        return out.detach(), *torch.autograd.grad(out.square().sum(), list(leaves.values()))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for key, leaf in leaves.items():
        leaf.detach().copy_(later[key])
    graph.replay()
    assert all(map(torch.equal, replayed, step()))


def last_tokens(target, tokens, width):
    x = torch.randn(1, tokens, width, dtype=torch.bfloat16, device=target.device).requires_grad_()
    arguments = target.arguments(x, **({"reduction": "sum"} if target.name in LOSSES else {}))
    out = target.function(**arguments)
    out = out[0] if isinstance(out, tuple) else out
    upstream = torch.randn_like(out)
    (grad,) = torch.autograd.grad(out, x, upstream)

    def tail(value):
        if not torch.is_tensor(value):
            return value
        value = value.detach()[tuple(slice(-16 * (n == tokens), None) for n in value.shape)]
        return value.double() if value.is_floating_point() else value

    ends = {key: tail(value) for key, value in arguments.items()}
    reference = core_kernels.reference(target.name)
    (truth,), true_grads, _ = differentiate(reference, ends, [tail(upstream)])
    assert_near(tail(grad), true_grads[0].view(1, 16, width), 3e-2)
    if out.dim():
        assert_near(tail(out), truth, 3e-2)


@targets(places=[("triton", "cuda")])
def test_more_than_two_billion_elements(run, target):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 45 * 2**30:
        pytest.skip("needs 45 GiB of free GPU memory")
    run(last_tokens, target, 2**19 + 8, 4096)
