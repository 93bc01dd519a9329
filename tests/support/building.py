"""Requests for the builder, and loading what it built."""

import importlib.util
from pathlib import Path

from kettle.compiler.request import BuildRequest

CONSTRUCTS = Path(__file__).parents[1] / "compiler" / "constructs"
CONSTRUCT_NAMES = sorted(file.stem for file in CONSTRUCTS.glob("*.cu"))
PROTOTYPE = "torch::Tensor run(torch::Tensor x);"
# The flags of the built-in solutions, so that all tests share one precompiled header.
CPP_FLAGS = ("-O3", "-fopenmp", "-march=native")

_CALLS_LAUNCH = """
void launch(const float* x, float* y);
torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  launch(x.data_ptr<float>(), y.data_ptr<float>());
  return y;
}
"""
_SPECIAL = {
    "own_module": {"cpp_sources": ("",), "functions": None},
    "no_torch": {"cpp_sources": (_CALLS_LAUNCH,)},
    "flags": {
        "extra_cuda_cflags": ("-O3 --use_fast_math", "-DAFFINE_SCALE=2", "-D", "AFFINE_SHIFT=1", "")
    },
}


def cuda_request(source, **changes):
    usual = {"name": "example", "cpp_sources": (PROTOTYPE,), "functions": {"run": "run"}}
    return BuildRequest(cuda_sources=(source,), **(usual | changes))


def cpp_request(source, *functions, **changes):
    usual = {
        "name": "example",
        "functions": {name: name for name in functions} or None,
        "extra_cflags": CPP_FLAGS,
    }
    return BuildRequest(cpp_sources=(source,), **(usual | changes))


def construct(name):
    """An extension whose `run` gives 2x + 1 for a 16 × 16 matrix of small whole numbers."""
    return cuda_request((CONSTRUCTS / f"{name}.cu").read_text(), **_SPECIAL.get(name, {}))


def build_fast(builder, request):
    """Fails at once, and not minutes later, if the build falls back."""

    def progress(message):
        assert "stock build" not in message, message

    return builder.build(request, 300, progress)


def load(built):
    import torch  # noqa: F401  (the library needs torch's own, already loaded)

    spec = importlib.util.spec_from_file_location(built.module_name, built.library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
