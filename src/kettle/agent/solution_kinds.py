"""The kind of solution that a problem's format asks for, and a backend's example in that kind."""

from typing import NamedTuple

from kettle.backends.backend import Backend
from kettle.problems.formats.format import MODEL_NEW, RUN, Format

_BINDING = 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ m.def("{}", &gap); }}\n'


class SolutionKind(NamedTuple):
    is_native: bool  # a C++ or CUDA file, with no Python around it
    example: str


def solution_kind(form: Format, backend: Backend) -> SolutionKind:
    if form.prefers_native and backend.native_example:
        code = f"#include <torch/extension.h>\n{backend.native_example}\n"
        return SolutionKind(True, code + _BINDING.format(form.entry_name))
    if not form.is_function:
        return SolutionKind(False, backend.example.replace(MODEL_NEW, form.entry_name))
    head = "(data):\n    a, b = data" if form.takes_one_argument else "(a, b):"
    example = backend.function_example.replace(f"def {RUN}(a, b):", f"def {form.entry_name}{head}")
    return SolutionKind(False, example)
