"""A module and its example inputs, from Python expressions on the command line."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

from kettle.common.errors import UsageError


def split_module_option(option: str) -> tuple[str, str]:
    source, _, expression = option.partition(":")
    if not source or not expression.strip():
        raise UsageError("--module takes FILE.py:EXPRESSION, such as 'model.py:Block(64).eval()'.")
    return source, expression


def load_module_and_inputs(
    source: str, expression: str, inputs: str
) -> tuple[object, tuple[object, ...], dict[str, object]]:
    """This runs the user's own code, with the user's own rights."""
    doing = f"Importing {source}"
    try:
        names = {"torch": importlib.import_module("torch"), **vars(_import(source))}
        doing = "--module"
        module = eval(expression.strip(), names)
        if callable(module) and not isinstance(module, names["torch"].nn.Module):
            module = module()
        doing = "--inputs"
        args, kwargs = eval(f"(lambda *args, **kwargs: (args, kwargs))({inputs}\n)", names)
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        in_a_file = frame.filename != __file__ and not frame.filename.startswith("<")
        place = f", at {frame.filename}, line {frame.lineno}" if in_a_file else ""
        raise UsageError(f"{doing} failed{place}: {type(error).__name__}: {error}") from error
    return module, args, kwargs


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
