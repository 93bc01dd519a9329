"""One correct kernel and its mutants, as one source: variant 0 is the correct one."""

import runpy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from fault_injection.mutations import Fault, choose_faults
from kettle.records.job import Problem

_HERE = Path(__file__).parent
_ENTRY = (
    'extern "C" void run_variant(int variant, const float* x, const float* w, const float* b, '
    "void* out, int rows, int cols, int width)"
)
_BINDING = f"""
{_ENTRY};
void run(int variant, torch::Tensor x, torch::Tensor w, torch::Tensor b, torch::Tensor out) {{
  run_variant(variant, x.data_ptr<float>(), w.data_ptr<float>(), b.data_ptr<float>(),
              out.data_ptr(), x.size(0), x.size(1), out.size(-1));
}}
"""
_SOLUTION = """{problem}
from torch.utils.cpp_extension import load_inline

extension = load_inline("variants", {sources}, functions=["run"], extra_cflags={flags})

"""
_MODULE = """
class ModelNew(Model):
    def forward(self, *inputs):
        x, w, b = ([*inputs, *self.parameters()] * 3)[:3]
        out = torch.empty({shape}, dtype={dtype}, device=x.device)
        extension.run({variant}, x, w, b, out)
        return out
"""
CFLAGS = ["-O3", "-march=native"]


@dataclass(frozen=True)
class Family:
    path: Path
    faults: tuple[Fault, ...]
    on_gpu: bool

    backward = False

    @property
    def variants(self) -> range:
        return range(len(self.faults) + 1)

    @cached_property
    def problem(self) -> Problem:
        return Problem(name=self.path.stem, source=self.path.with_suffix(".py").read_text())

    def instance(self) -> tuple[torch.nn.Module, list[torch.Tensor]]:
        names = runpy.run_path(str(self.path.with_suffix(".py")))
        return names["Model"]().requires_grad_(False), names["get_inputs"]()

    @cached_property
    def output(self) -> torch.Tensor:
        model, inputs = self.instance()
        return model(*inputs)

    @cached_property
    def source(self) -> str:
        """It needs no torch, so the oracle can build it alone."""
        prelude, correct = (_HERE / "prelude.inl").read_text(), self.path.read_text()
        bodies = [correct, *(fault.apply(correct) for fault in self.faults)]
        table = ", ".join(f"variant{n}::run" for n in self.variants)
        return "\n".join(
            [
                prelude.replace("inline", "__device__ inline") if self.on_gpu else prelude,
                f"using Out = {'float' if self.output.is_floating_point() else 'int64_t'};",
                *(
                    f"namespace variant{n} {{\n{self._body(body)}\n}}"
                    for n, body in enumerate(bodies)
                ),
                f"{_ENTRY} {{",
                f"  void (*table[])(PARAMETERS) = {{{table}}};",
                "  table[variant](x, w, b, static_cast<Out*>(out), rows, cols, width);\n}\n",
            ]
        )

    def solution(self, variant: int) -> str:
        sources = (_BINDING, self.source) if self.on_gpu else (self.source + _BINDING,)
        loading = _SOLUTION.format(
            problem=self.problem.source,
            sources=", ".join(map(repr, sources)),
            flags=[] if self.on_gpu else CFLAGS,
        )
        return loading + self._module(variant)

    def _body(self, kernel: str) -> str:
        return kernel

    def _module(self, variant: int) -> str:
        shape, dtype = tuple(self.output.shape), self.output.dtype
        return _MODULE.format(shape=shape, dtype=dtype, variant=variant)


def make_families(device: str, count: int, seed: int) -> list[Family]:
    paths = sorted((_HERE / "kernels").glob("*.cpp" if device == "cpu" else "*.cu"))
    faults = choose_faults({path.stem: path.read_text() for path in paths}, count, seed)
    by_path = {path: tuple(f for f in faults if f.kernel == path.stem) for path in paths}
    return [Family(path, own, device == "cuda") for path, own in by_path.items() if own]
