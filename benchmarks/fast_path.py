"""The share of a folder's CUDA solutions that take the fast path.

    python benchmarks/fast_path.py FOLDER...

Draws Python files at random until 100 have built and loaded. Then the stock build must refuse each
one that the fast path refused, and accept ten of its hits. It needs nvcc and a CUDA build of torch,
but no GPU. The files run confined.
"""

import argparse
import json
import random
import sys
from collections import defaultdict
from pathlib import Path

from build_speed import TIMEOUT_S, confined_builder

from kettle.compiler.builder import Builder
from kettle.compiler.errors import CompileError
from kettle.compiler.request import BuildRequest
from kettle.records.job import Limits
from kettle.sandbox.command import Command, Completed
from kettle.sandbox.sandbox import Sandbox
from kettle.worker.programs.extensions import Extensions

CAPABILITY = (9, 0)
# Imports a solution without torch, and keeps what it asks `load_inline` for.
CAPTURE = """
import json, runpy, sys, unittest.mock
torch, calls = unittest.mock.MagicMock(), []
torch.nn.Module = object
def load_inline(name, cpp_sources, cuda_sources=None, **options):
    calls.append(options | {"name": name, "cpp_sources": cpp_sources, "cuda_sources": cuda_sources})
    return torch
torch.utils.cpp_extension.load_inline = load_inline
for name in ("", ".nn", ".nn.functional", ".nn.init", ".utils", ".utils.cpp_extension"):
    sys.modules["torch" + name] = eval("torch" + name)
runpy.run_path(sys.argv[1])
with open("calls.json", "w") as file:
    json.dump(calls, file, default=str)
"""
LOAD = """
import importlib.util, sys, torch
importlib.util.module_from_spec(importlib.util.spec_from_file_location(*sys.argv[1:]))
"""


class Requests(Extensions):
    """A worker's `load_inline`, which returns its request and builds nothing."""

    def __init__(self) -> None:
        super().__init__(link=None, own_calls=None)

    def _load(self, request: BuildRequest) -> BuildRequest:
        return request


class Trier:
    def __init__(self, sandbox: Sandbox, builder: Builder) -> None:
        self._sandbox, self._builder = sandbox, builder

    def requests_of(self, file: Path) -> list[BuildRequest]:
        scratch = self._sandbox.make_scratch()
        if self._python(CAPTURE, [file], scratch).status:
            return []
        calls = json.loads((scratch / "calls.json").read_text())
        if not any(call["cuda_sources"] for call in calls):
            return []
        return [Requests().load_inline(**call) for call in calls]

    def outcome_of(self, requests: list[BuildRequest], *, stock: bool) -> tuple[str, str]:
        fallback = None
        for request in requests:
            try:
                built = self._builder.build(request, TIMEOUT_S, lambda _: None, stock=stock)
            except CompileError as error:
                return "refused", " ".join(str(error).split())[:200]
            fallback = fallback or built.fallback_reason
            if not request.is_python_module:
                continue
            scratch = self._sandbox.make_scratch()
            loaded = self._python(LOAD, [built.module_name, built.library], scratch)
            if loaded.status:
                return "refused", loaded.output.strip()[-200:]
        return ("stock", fallback) if fallback else ("fast", "")

    def _python(self, code: str, arguments: list[str | Path], scratch: Path) -> Completed:
        argv = [sys.executable, "-c", code, *map(str, arguments)]
        readable = [argument for argument in arguments if isinstance(argument, Path)]
        return self._sandbox.run(Command(argv, scratch, TIMEOUT_S, readable), Limits())


def measure(trier: Trier, files: list[Path], accepted: int, hits: int) -> int:
    found = defaultdict(list)
    for file in files:
        if len(found["fast"]) + len(found["stock"]) == accepted:
            break
        if requests := trier.requests_of(file):
            outcome, why = trier.outcome_of(requests, stock=False)
            found[outcome].append((file, requests))
            print(outcome, file, why)
    print(", ".join(f"{len(found[kind])} {kind}" for kind in ("fast", "stock", "refused")))
    disagreements = 0
    for wanted, checked in (("refused", found["refused"]), ("stock", found["fast"][:hits])):
        for file, requests in checked:
            outcome, why = trier.outcome_of(requests, stock=True)
            disagreements += outcome != wanted
            print("agrees:" if outcome == wanted else "DISAGREES:", outcome, file, why)
    print(f"The stock build disagrees on {disagreements}.")
    return int(disagreements > 0)


def main() -> int:
    sys.stdout.reconfigure(line_buffering=True)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--accepted", type=int, default=100)
    parser.add_argument("--hits", type=int, default=10, help="that the stock build checks")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    files = sorted(file.resolve() for folder in options.folders for file in folder.rglob("*.py"))
    random.Random(options.seed).shuffle(files)
    print(f"{len(files)} files")
    with confined_builder(CAPABILITY) as (sandbox, builder):
        return measure(Trier(sandbox, builder), files, options.accepted, options.hits)


if __name__ == "__main__":
    sys.exit(main())
