"""Faults of a whole call, which no rewrite of a kernel's line makes: written out in calls/.

Each file holds a problem and a right solution. A comment `# CLASS: CODE` gives a wrong line for the
line of code above it. `scaled` and `scale_into` are the solution's own kernel.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fault_injection.mutations import Fault
from kettle.records.job import Problem

CLASSES = ("effects", "layout", "memory", "state", "tolerances", "values", "autograd")

_HERE = Path(__file__).parent
_WRONG_LINE = re.compile(rf"( *)# ({'|'.join(CLASSES)}): (.*)")
_KERNEL = """
from torch.utils.cpp_extension import load_inline

scale_into = load_inline("scale", {sources}, functions=["scale_into"]).scale_into


def scaled(x, k):
    x = x.float().contiguous()
    scale_into(x, out := torch.empty_like(x), k, 0, x.numel())
    return out
"""
_DECLARATION = "void scale_into(torch::Tensor, torch::Tensor, double, int64_t, int64_t);"


@dataclass(frozen=True)
class Written:
    name: str
    source: str

    @property
    def problem(self) -> Problem:
        return Problem(name=self.name, source=self.source.partition("class ModelNew")[0])

    @property
    def precision(self) -> str:
        return "bf16" if self.name.endswith("_bf16") else "fp32"

    @property
    def backward(self) -> bool:
        return self.name.endswith("_backward")

    def faults(self) -> Iterator[Fault]:
        lines, right = self.source.splitlines(), 0
        for index, line in enumerate(lines):
            if wrong := _WRONG_LINE.fullmatch(line):
                yield Fault(wrong[2], self.name, right + 1, lines[right], wrong[1] + wrong[3])
            else:
                right = index

    def solution(self, device: str, fault: Fault | None) -> str:
        kernel = (_HERE / "scale.inl").read_text()
        sources = ", ".join(map(repr, [_DECLARATION, kernel] if device == "cuda" else [kernel]))
        source = fault.apply(self.source) if fault else self.source
        return source + _KERNEL.format(sources=sources)


def written_calls(*, backward: bool) -> list[Written]:
    calls = (Written(path.stem, path.read_text()) for path in sorted(_HERE.glob("calls/*.py")))
    return [call for call in calls if call.backward == backward]
