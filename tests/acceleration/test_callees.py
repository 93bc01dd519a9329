"""A kernel stands in for a module only while all that the module computes with is the same."""

import pytest

from kettle.acceleration.runtime.callees import Describer, Recogniser

SOURCE = """\
import dataclasses, enum, functools, torch, types

@dataclasses.dataclass(slots=True)
class Config:
    eps: float = 1e-5
    rate: float = 0.1
    def floor(self):
        return self.eps

class Settings:
    eps = 1e-5

class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x
    @staticmethod
    def backward(ctx, grad):
        return 2 * grad

def helper(x):
    return x + 1

def noisy(x):
    global warned
    warned = True
    return x

Mode = enum.Enum("Mode", "A B")
config, table, args = Config(), {"eps": 1e-5, "rate": 0.1}, types.SimpleNamespace(inner=Config())
centred, warned, act, dtype, mode = False, False, torch.tanh, torch.float32, Mode.A
clamped, _STATE = functools.partial(torch.clamp, max=7), Config()

class Layer(torch.nn.Module):
    def forward(self, x):
        return %s
"""


def loaded(folder, expression):
    (file := folder / "mine.py").write_text(SOURCE % expression)
    exec(compile(file.read_text(), file, "exec"), names := {"__name__": __name__})
    return names


@pytest.mark.parametrize(
    ("expression", "change", "matters"),
    [
        ("x + config.eps", "config.eps = 0.5", True),
        ("x + config.eps", "config = Config(0.5)", True),
        ("x + config.eps", "config = Config(rate=0.5)", False),
        ("x + config.floor()", "config.eps = 0.5", True),
        ("x + args.inner.eps", "args.inner.eps = 0.5", True),
        ("x + Settings.eps", "Settings.eps = 0.5", True),
        ("x + table['eps']", "table['eps'] = 0.5", True),
        ("x + table['eps']", "table['rate'] = 0.5", False),
        ("x - centred * x.mean()", "centred = True", True),
        ("x if mode is Mode.A else -x", "mode = Mode.B", True),
        ("x.to(dtype)", "dtype = torch.float16", True),
        ("act(x)", "act = torch.sigmoid", True),
        ("clamped(x)", "clamped = functools.partial(torch.clamp, max=8)", True),
        ("helper(x)", "helper = noisy", True),
        ("Doubled.apply(x)", "Doubled.backward = staticmethod(lambda ctx, grad: grad)", True),
        ("noisy(x)", "noisy(0)", False),
        ("x if _STATE.rate else x", "_STATE.rate = 0", False),
    ],
)
def test_globals_count_both_at_apply_and_later(tmp_path, expression, change, matters):
    names = loaded(tmp_path, expression)
    verified = Describer().describe(layer := names["Layer"]())
    recogniser = Recogniser(verified, is_called=False)
    assert recogniser.why_not(layer) is None

    exec(change, names)

    assert (Describer().describe(layer) != verified) == matters
    assert bool(recogniser.why_not(layer)) == matters
