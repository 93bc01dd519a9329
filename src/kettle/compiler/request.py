"""The arguments of a `load_inline` or a `load`, and the files that the stock build has of them."""

import re

from pydantic import Field

from kettle.records.base import Record

MAIN = "main.cpp"
CUDA = "cuda.cu"
# Further files are main2.cpp, cuda2.cu and so on.
ANY_FILE = r"main\d*\.cpp|cuda\d*\.cu"

_ANY_NAME = "extension"


class BuildRequest(Record):
    name: str = Field(pattern=r"^[^/\x00]{1,200}$")
    cpp_sources: tuple[str, ...]
    cuda_sources: tuple[str, ...] = ()
    functions: dict[str, str] | None = None  # name to docstring
    extra_cflags: tuple[str, ...] = ()
    extra_cuda_cflags: tuple[str, ...] = ()
    extra_ldflags: tuple[str, ...] = ()
    extra_include_paths: tuple[str, ...] = ()
    with_cuda: bool | None = None
    is_python_module: bool = True
    with_pytorch_error_handling: bool = True
    no_implicit_headers: bool = False
    arch_list: str | None = None  # TORCH_CUDA_ARCH_LIST, where the solution set it
    from_files: bool = False  # as for `load`: each source is compiled by itself, as it is


def is_cuda(file: str) -> bool:
    return file.endswith(".cu")


def number_of(file: str) -> str:
    """Empty for the first of its kind."""
    return re.sub(r"\D", "", file)


def stock_sources(request: BuildRequest) -> dict[str, str]:
    sources = _files(request) if request.from_files else _inline_sources(request)
    return {name: re.sub(r"\r\n?", "\n", text) for name, text in sources.items()}


def _files(request: BuildRequest) -> dict[str, str]:
    return {
        name.replace(".", f"{number}.") if number > 1 else name: text
        for name, texts in ((MAIN, request.cpp_sources), (CUDA, request.cuda_sources))
        for number, text in enumerate(texts, 1)
    }


def _inline_sources(request: BuildRequest) -> dict[str, str]:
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
    return sources


def without_name(request: BuildRequest) -> BuildRequest:
    """Models rename an extension at each attempt; where the name is no matter, all share one."""
    flags = [*request.extra_cflags, *request.extra_cuda_cflags]
    text = "\n".join([*stock_sources(request).values(), *flags])
    rest = re.sub(r"\bPYBIND11_MODULE\s*\(\s*TORCH_EXTENSION_NAME\b", "", text)
    matters = re.search("TORCH_EXTENSION_NAME|PYBIND11_MODULE|PyInit_", rest)
    if matters or not re.fullmatch(r"\w+", request.name, re.ASCII):
        return request
    return request.model_copy(update={"name": _ANY_NAME})
