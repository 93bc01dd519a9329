"""The mounts that a process sees."""

import os
import re
from pathlib import Path
from typing import NamedTuple

OWN_PROCESS = Path("/proc/self")


class Mount(NamedTuple):
    root: Path  # the part of its file system that it shows
    point: Path
    kind: str
    options: list[str]


def read_mounts(process: Path = OWN_PROCESS) -> list[Mount]:
    mounts = []
    for line in os.fsdecode((process / "mountinfo").read_bytes()).split("\n")[:-1]:
        words = line.split(" ")
        root, point = (Path(re.sub(r"\\([0-7]{3})", _unescape, word)) for word in words[3:5])
        kind, _, options = words[words.index("-") + 1 :][:3]
        mounts.append(Mount(root, point, kind, options.split(",")))
    return mounts


def _unescape(octal: re.Match[str]) -> str:
    return chr(int(octal[1], 8))
