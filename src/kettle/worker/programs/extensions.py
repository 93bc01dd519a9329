"""Sends a solution's builds to the judge, and follows what they load."""

import contextlib
import importlib.util
import inspect
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from kettle.compiler.cxx.local_includes import CannotInline
from kettle.compiler.request import BuildRequest
from kettle.wire import protocol, replies
from kettle.worker.link import Link
from kettle.worker.programs.jit import install_hooks
from kettle.worker.programs.source_files import reading_files, with_own_headers
from kettle.worker.tracing.own_calls import OwnCalls

Sources = str | Iterable[str] | None


class BuildFailed(RuntimeError):
    """A RuntimeError, as the stock `load_inline` raises."""


class Extensions:
    def __init__(self, link: Link, own_calls: OwnCalls) -> None:
        self._link = link
        self._loaded: dict[str, object] = {}
        self._own_calls = own_calls

    def install(self, device: torch.device) -> None:
        started = self._link.announcer(replies.JitStarted())
        finished = self._link.announcer(replies.JitFinished())
        install_hooks(self._link, self._own_calls, device.type)
        vars(cpp_extension)["load_inline"] = self.load_inline
        stock_load, run_ninja = cpp_extension.load, cpp_extension._run_ninja_build

        def load(*arguments: Any, **options: Any) -> object:
            given = inspect.signature(stock_load).bind(*arguments, **options).arguments
            try:
                request = _request_of_files(**given)
            except CannotInline:
                return self._noting_what_is_new(lambda: stock_load(*arguments, **options))
            return self._load(request)

        def build(*arguments: Any, **options: Any) -> None:
            """What the judge cannot be sent is built here, but on the time for building."""
            started()
            try:
                run_ninja(*arguments, **options)
            finally:
                finished()

        vars(cpp_extension).update(load=load, _run_ninja_build=build)

    def load_inline(
        self,
        name: str,
        cpp_sources: Sources,
        cuda_sources: Sources = None,
        sycl_sources: Sources = None,
        functions: Sources | Mapping[str, str] = None,
        extra_cflags: Sources = None,
        extra_cuda_cflags: Sources = None,
        extra_sycl_cflags: Sources = None,
        extra_ldflags: Sources = None,
        extra_include_paths: Sources = None,
        build_directory: object = None,
        verbose: bool = False,
        with_cuda: bool | None = None,
        with_sycl: bool | None = None,
        is_python_module: bool = True,
        with_pytorch_error_handling: bool = True,
        keep_intermediates: bool = True,
        use_pch: bool = False,
        no_implicit_headers: bool = False,
    ) -> object:
        """The stock signature; the arguments that cannot change the library are unused."""
        if sycl_sources or with_sycl:
            raise BuildFailed("kettle builds C++ and CUDA, not SYCL.")
        if functions is not None and not isinstance(functions, Mapping):
            functions = {function: function for function in _as_tuple(functions)}
        request = BuildRequest(
            name=name,
            cpp_sources=_as_tuple(cpp_sources),
            cuda_sources=_as_tuple(cuda_sources or None),
            functions=None if functions is None else dict(functions),
            extra_cflags=_as_tuple(extra_cflags),
            extra_cuda_cflags=_as_tuple(extra_cuda_cflags),
            extra_ldflags=_as_tuple(extra_ldflags),
            extra_include_paths=tuple(map(str, _as_tuple(extra_include_paths))),
            with_cuda=with_cuda,
            is_python_module=is_python_module,
            with_pytorch_error_handling=with_pytorch_error_handling,
            no_implicit_headers=no_implicit_headers,
            arch_list=os.environ.get("TORCH_CUDA_ARCH_LIST") or None,
        )
        with contextlib.suppress(CannotInline):  # the compiler will name what it does not find
            request = with_own_headers(request)
        return self._load(request)

    def _load(self, request: BuildRequest) -> object:
        # Some solutions ask for it in every forward.
        key = request.model_dump_json()
        if key not in self._loaded:
            self._loaded[key] = self._noting_what_is_new(lambda: self._build(request))
        return self._loaded[key]

    def _build(self, request: BuildRequest) -> object:
        answer, descriptors = self._link.ask(replies.BuildWanted(request=request))
        assert isinstance(answer, protocol.BuildFinished)
        if answer.error is not None:
            raise BuildFailed(answer.error)
        path = Path(tempfile.mkdtemp(dir=Path.home()), f"{answer.module_name}.so")
        with os.fdopen(descriptors[0], "rb") as library, path.open("wb") as copy:
            shutil.copyfileobj(library, copy)
        try:
            if not request.is_python_module:
                torch.ops.load_library(str(path))
                return str(path)
            spec = importlib.util.spec_from_file_location(answer.module_name, path)
            assert spec is not None and spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        except (ImportError, OSError) as error:
            raise BuildFailed(_explain_load_error(error, request, path)) from error
        return module

    def _noting_what_is_new(self, load: Callable[[], object]) -> object:
        before = set(torch._C._dispatch_get_all_op_names())
        loaded = load()
        operators = set(torch._C._dispatch_get_all_op_names()) - before
        self._own_calls.follow_extension(loaded, operators)
        return loaded


def _request_of_files(name: str, sources: Sources, **options: Any) -> BuildRequest:
    """Given the arguments of `load`."""
    if options.get("is_standalone") or options.get("with_sycl"):
        raise CannotInline
    lists = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths")
    request = BuildRequest(
        name=name,
        cpp_sources=(),
        with_cuda=options.get("with_cuda"),
        is_python_module=options.get("is_python_module", True),
        arch_list=os.environ.get("TORCH_CUDA_ARCH_LIST") or None,
    ).model_copy(update={key: tuple(map(str, _as_tuple(options.get(key)))) for key in lists})
    return reading_files(request, [Path(source).resolve() for source in _as_tuple(sources)])


def _as_tuple(value: Sources) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


def _explain_load_error(error: Exception, request: BuildRequest, path: Path) -> str:
    cause = str(error.__cause__ or error).replace(f"{path}: ", "")
    opening = f"The extension {request.name!r} compiled but does not load"
    if symbol := cause.partition("undefined symbol: ")[2]:
        return (
            f"{opening}: {torch._C._demangle(symbol)} is declared but never defined. "
            "A declaration in cpp_sources must match its definition exactly."
        )
    if "module export function" in cause:
        return f"{opening}: it exports nothing. Pass `functions=[...]`, or write a PYBIND11_MODULE."
    return f"{opening}: {cause}"
