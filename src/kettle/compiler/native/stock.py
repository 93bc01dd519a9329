"""Runs torch's `load_inline` or `load` on arguments.json, and names the library as it is told."""

import json
import sys
from pathlib import Path

from torch.utils import cpp_extension


def keep(name: str, folder: str, is_python_module: bool) -> None:
    """Takes the place of loading, which would run the solution's code and needs a device."""
    Path(folder, f"{name}.so").rename(sys.argv[1])


if __name__ == "__main__":
    vars(cpp_extension)["_import_module_from_library"] = keep
    arguments = json.loads(Path("arguments.json").read_bytes())
    build = cpp_extension.load if "sources" in arguments else cpp_extension.load_inline
    try:
        build(**arguments, build_directory=str(Path.cwd()))
    except (RuntimeError, ValueError) as error:
        sys.exit(str(error))
