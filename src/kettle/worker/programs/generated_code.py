"""The code that Inductor generated in this worker, without its boilerplate."""

import ast
import pkgutil
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

from kettle.records.analysis import GeneratedKernel
from kettle.wire import replies

_CALLS = 7
_MOST_KERNELS = 200
_MAX_CHARS = 20000
_BOOKKEEPING = re.compile(r"\s*(del |assert_\w+\(|args\.clear|torch\.cuda\.set_|\w*stream\d* =)")


def read_generated_code(call: Callable[[], object]) -> replies.GeneratedCode:
    """`call` has been compiled. It is made again, to time the C++ kernels."""
    cache = pkgutil.resolve_name("torch._inductor.codecache:PyCodeCache")
    graphs = {module.__file__: module for module in cache.modules if hasattr(module, "call")}
    trees = {module: ast.parse(Path(path).read_bytes()) for path, module in graphs.items()}
    found = [(module, *each) for module, tree in trees.items() for each in _kernels(tree)]
    del found[_MOST_KERNELS:]
    on_host = [(module, name) for module, name, source in found if "@triton.jit" not in source]
    times_us = _time_each(on_host, call)
    kernels = [
        GeneratedKernel(
            name=name,
            source=_body(source)[:_MAX_CHARS],
            config=_config(getattr(module, name)),
            time_us=times_us.get((module, name)),
        )
        for module, name, source in found
    ]
    calls = "\n".join(line for tree in trees.values() for line in _call_lines(tree))
    return replies.GeneratedCode(kernels=tuple(kernels), call=calls[:_MAX_CHARS])


def _kernels(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Each is `name = async_compile.LANGUAGE(..., source, ...)`."""
    for statement in tree.body:
        match statement:
            case ast.Assign(
                [ast.Name(name)],
                ast.Call(ast.Attribute(ast.Name("async_compile")), [*_, ast.Constant(str(source))]),
            ):
                yield name, source


def _body(source: str) -> str:
    """The decorators of a Triton kernel hold a page of metadata."""
    return source[max(0, source.rfind("@triton.jit")) :].strip()


def _config(kernel: object) -> str:
    """The one that won the tuning."""
    launchers = getattr(kernel, "launchers", [])
    if len(launchers) != 1:
        return ""
    config = launchers[0].config
    chosen = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
    return ", ".join(f"{name}={value}" for name, value in chosen.items())


def _call_lines(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and re.fullmatch(r"call|partition_\d+", node.name):
            lines = ast.unparse(node).splitlines()
            yield from (line for line in lines if not _BOOKKEEPING.match(line))


def _time_each(
    kernels: list[tuple[ModuleType, str]], call: Callable[[], object]
) -> dict[tuple[ModuleType, str], float]:
    """Over all of a kernel's runs in one call. They stay wrapped: this is the job's last step."""
    samples_us = {key: list[float]() for key in kernels}

    def timed(kernel: Callable[..., object], samples: list[float]) -> Callable[..., object]:
        def run(*arguments: object) -> object:
            start = time.perf_counter()
            returned = kernel(*arguments)
            samples[-1] += (time.perf_counter() - start) * 1e6
            return returned

        return run

    for (module, name), samples in samples_us.items():
        setattr(module, name, timed(getattr(module, name), samples))
    for _ in range(_CALLS if kernels else 0):
        for samples in samples_us.values():
            samples.append(0)
        call()
    return {key: statistics.median(samples) for key, samples in samples_us.items()}
