"""Holds the machine code of the fast path against that of the stock build.

    python benchmarks/device_code.py [CONSTRUCT...]

Each extension in tests/compiler/constructs is built both ways, and its kernels' instructions are
compared bit for bit. It needs nvcc, cuobjdump, nvdisasm and a CUDA build of torch, but no GPU.
"""

import argparse
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from build_speed import TIMEOUT_S, confined_builder

from kettle.compiler.builder import Builder
from kettle.compiler.errors import CompileError
from kettle.judge.tasks.nvidia_tools import require_program

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.building import CONSTRUCT_NAMES, build_fast, construct

CAPABILITY = (9, 0)
ENCODING = re.compile(r"/\* (0x[0-9a-f]{16}) \*/")


def kernels_in(library: Path) -> Counter[tuple[str, ...]]:
    """Without their names, since an anonymous namespace is named differently in each build."""
    listing = subprocess.run(
        [require_program("cuobjdump"), "-sass", library],
        env=os.environ | {"NVDISASM_PATH": str(require_program("nvdisasm").parent)},
        stdout=subprocess.PIPE,
        text=True,
        timeout=TIMEOUT_S,
        check=True,
    ).stdout
    return Counter(tuple(ENCODING.findall(code)) for code in listing.split("Function : ")[1:])


def agrees(builder: Builder, name: str) -> bool:
    request = construct(name)
    try:
        fast = build_fast(builder, request)
        stock = builder.build(request, TIMEOUT_S, lambda _: None, stock=True)
    except CompileError as error:
        print(f"{name:20}NOT BUILT: {' '.join(str(error).split())[:200]}")
        return False
    ours, theirs = kernels_in(fast.library), kernels_in(stock.library)
    same = ours == theirs and any(theirs)
    print(
        f"{name:20}{'same' if same else 'NOT THE SAME'}: {ours.total()} kernels, "
        f"{theirs.total()} in the stock build, {(ours & theirs).total()} alike"
    )
    return same


def main() -> int:
    sys.stdout.reconfigure(line_buffering=True)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("constructs", nargs="*", default=CONSTRUCT_NAMES)
    options = parser.parse_args()
    with confined_builder(CAPABILITY) as (_, builder):
        agreed = sum(agrees(builder, name) for name in options.constructs)
    print(f"{agreed} of {len(options.constructs)} have the stock build's machine code.")
    return int(agreed < len(options.constructs))


if __name__ == "__main__":
    sys.exit(main())
