"""A request as the stock build writes it out: main.cpp, cuda.cu and the module's name."""

import re

from kettle.compiler.request import BuildRequest

MAIN = "main.cpp"
CUDA = "cuda.cu"

_ANY_NAME = "extension"


def stock_sources(request: BuildRequest) -> dict[str, str]:
    implicit = not request.no_implicit_headers
    main = ["#include <torch/extension.h>"] * implicit + list(request.cpp_sources)
    if request.functions is not None:
        main.append("PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {")
        for name, doc in request.functions.items():
            wrapped = request.with_pytorch_error_handling
            target = f"torch::wrap_pybind_function({name})" if wrapped else name
            main.append(f'm.def("{name}", {target}, "{doc}");')
        main.append("}")
    sources = {MAIN: "\n".join(main)}
    if request.cuda_sources:
        headers = ["torch/types.h", "cuda.h", "cuda_runtime.h"] * implicit
        sources[CUDA] = "\n".join([*(f"#include <{h}>" for h in headers), *request.cuda_sources])
    return {name: re.sub(r"\r\n?", "\n", text) for name, text in sources.items()}


def without_name(request: BuildRequest) -> BuildRequest:
    """Models rename an extension at each attempt; where the name is no matter, all share one."""
    flags = [*request.extra_cflags, *request.extra_cuda_cflags]
    text = "\n".join([*stock_sources(request).values(), *flags])
    rest = re.sub(r"\bPYBIND11_MODULE\s*\(\s*TORCH_EXTENSION_NAME\b", "", text)
    matters = re.search("TORCH_EXTENSION_NAME|PYBIND11_MODULE|PyInit_", rest)
    if matters or not re.fullmatch(r"\w+", request.name, re.ASCII):
        return request
    return request.model_copy(update={"name": _ANY_NAME})
