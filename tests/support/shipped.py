"""The built-in problems and their solutions, loaded as the plain Python files that they are."""

import functools
import importlib.util
import os

from kettle.problems.catalog import SUITE
from kettle.worker.programs.popcorn import Popcorn

SOLUTIONS = SUITE / "collectives" / "solutions"


def import_file(path, **names):
    spec = importlib.util.spec_from_file_location(path.name.partition(".")[0], path)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(names)
    spec.loader.exec_module(module)
    return module


def problem_file(name, size=None):
    file = import_file(SUITE / f"{name}.py", popcorn_pri=Popcorn())
    vars(file).update(file.SIZES[size] if size else {})
    return file


def solved_in(backend):
    return sorted(path.name.partition(".")[0] for path in SOLUTIONS.glob(f"*.{backend}.py"))


def run_interpreted(name, *inputs):
    """For a process of its own: Triton chooses its interpreter for good when it is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    return _triton_model(name)(*inputs)


@functools.cache
def _triton_model(name):
    return import_file(SOLUTIONS / f"{name}.triton.py").ModelNew()
