"""Triton's and Inductor's caches, kept in the scratch folder and handed over as one archive."""

import os
import tarfile
from pathlib import Path

from kettle.backends.table import JITS
from kettle.wire.protocol import ARCHIVE

_FOLDER = "jit"


def unpack() -> None:
    """Start from what an earlier evaluation of the same code compiled, if the judge has that."""
    # Triton stores absolute paths, and this one is the same in every scratch folder.
    for jit in JITS:
        os.environ[jit.cache_variable] = f"/proc/self/cwd/{_FOLDER}/{jit.package}"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path.home() / _FOLDER / "inductor")
    # Its bundles hold the paths of the scratch folder that made them, and would be tuned there.
    os.environ["TORCHINDUCTOR_BUNDLE_TRITON_INTO_FX_GRAPH_CACHE"] = "0"
    if (archive := Path.home() / ARCHIVE).exists():
        with tarfile.open(archive) as files:
            files.extraction_filter = lambda member, _: member  # we are confined already
            files.extractall(Path.home())
        archive.unlink()


def pack() -> None:
    if (folder := Path.home() / _FOLDER).exists():
        with tarfile.open(Path.home() / ARCHIVE, "w") as files:
            # Inductor's precompiled C++ headers are far larger than what they save.
            files.add(folder, _FOLDER, filter=lambda m: None if "precompiled" in m.name else m)
