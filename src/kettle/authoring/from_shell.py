"""A module or a function and its example inputs, from Python expressions on the command line."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kettle.common.errors import UsageError


def split_module_option(option: str, *, is_function: bool = False) -> tuple[str, str]:
    source, _, expression = option.partition(":")
    if not source or not expression.strip():
        flag, example = ("function", "swiglu") if is_function else ("module", "Block(64).eval()")
        raise UsageError(f"--{flag} takes FILE.py:EXPRESSION, such as 'model.py:{example}'.")
    return source, expression


def load_module_and_inputs(
    source: str,
    expression: str,
    inputs: Sequence[str],
    *,
    is_function: bool = False,
    called: str = "",
) -> tuple[object, list[tuple[object, Mapping[str, object]]]]:
    """This runs the user's own code, with the user's own rights."""
    doing = f"Importing {source}"
    try:
        names = {"torch": importlib.import_module("torch"), **vars(_import(source))}
        doing = called or ("--function" if is_function else "--module")
        module = eval(expression.strip(), names)
        if (
            not is_function
            and callable(module)
            and not isinstance(module, names["torch"].nn.Module)
        ):
            module = module()
        doing = "--inputs"
        calls = [eval(f"(lambda *args, **kwargs: (args, kwargs))({i}\n)", names) for i in inputs]
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        in_a_file = frame.filename != __file__ and not frame.filename.startswith("<")
        place = f", at {frame.filename}, line {frame.lineno}" if in_a_file else ""
        raise UsageError(f"{doing} failed{place}: {type(error).__name__}: {error}") from error
    return module, calls


def _import(source: str) -> Any:
    """A file as `python FILE` would find its neighbours; a dotted name from the current folder."""
    sys.path.insert(0, str(Path.cwd()))
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source).expanduser().resolve(strict=True)
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path.insert(0, str(root))
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if root != path.parent:  # it may import from its package
        return importlib.import_module(name)
    if name in sys.modules:
        name += "_of_the_user"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
