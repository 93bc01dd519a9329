"""The formats. Of two that find the same file, the later and more particular one has it."""

from kettle.problems.formats.format import Format
from kettle.problems.formats.gpu_mode import GPU_MODE
from kettle.problems.formats.kernelbench import FUNCTION, HUB, KERNELBENCH
from kettle.problems.formats.kernelbench_com import KERNELBENCH_COM
from kettle.problems.formats.robust import ROBUST_BACKWARD, ROBUST_FORWARD
from kettle.problems.formats.sol import FLASHINFER, SOL

FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        *(KERNELBENCH, FUNCTION, HUB),
        *(SOL, FLASHINFER, GPU_MODE, KERNELBENCH_COM, ROBUST_FORWARD, ROBUST_BACKWARD),
    )
}
