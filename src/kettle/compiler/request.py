"""The arguments of one `load_inline` call that decide what gets built."""

from pydantic import Field

from kettle.records.base import Record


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
