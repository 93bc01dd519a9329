"""The formats. Of two that find the same file, the later and more particular one has it."""

from kettle.problems.formats.format import Format
from kettle.problems.formats.kernelbench import FUNCTION, KERNELBENCH

FORMATS: dict[str, Format] = {each.name: each for each in [KERNELBENCH, FUNCTION]}
