"""A model goes in, and a faster model comes out. Whoever has a model has imported torch."""

import json
import runpy
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kettle.common.errors import UsageError, spell
from kettle.common.text import visible
from kettle.problems.arguments import PathLike, Paths, paths_from

if TYPE_CHECKING:
    from kettle.acceleration.accelerate import Acceleration
    from kettle.acceleration.runtime.applying import Applied
    from kettle.acceleration.survey import Survey

_FORMAT_VERSION = 1


def _show(line: str) -> None:
    print(visible(line), file=sys.stderr, flush=True)


def survey(
    model: Any,
    use: Callable[[Any], object],
    *,
    progress: Callable[[str], None] | None = None,
) -> "Survey":
    """List the model's module classes and functions by the device time that they take in `use`.

    `use(model)` does your real work, and steps no optimiser. The model is left as it was.
    """
    from kettle.acceleration import survey as surveying
    from kettle.acceleration.usage import Usage
    from kettle.executor.opening import shared_executor

    usage = Usage(model, use)
    executor = shared_executor(str(usage.device))
    return surveying.survey(usage, executor, progress or (lambda _: None)).survey


def accelerate(
    model: Any,
    use: Callable[[Any], object],
    *,
    out: PathLike,
    llm: str | None = None,
    budget: Mapping[str, object] | None = None,
    model_options: Mapping[str, object] | None = None,
    timing: bool = True,
    readable: Paths = (),
    progress: Callable[[str], None] | None = _show,
) -> "Acceleration":
    """Write to `out` the kernels that make `use(model)` faster. `apply` puts them into a model.

    `use` does your real work, and steps no optimiser. The model is left as it was, and the same
    `out` resumes. `llm` names a language model that writes kernels for what kettle's own leave.
    `budget` and `model_options` take the keywords of `optimize`, and caps hold for the whole job.
    With `timing=False`, every correct kernel is kept.
    """
    from kettle.acceleration.accelerate import Accelerator
    from kettle.acceleration.folder import Folder
    from kettle.acceleration.searching import Llm
    from kettle.acceleration.usage import Usage
    from kettle.executor.opening import shared_executor

    usage, (folder,), packages = Usage(model, use), paths_from([out]), paths_from(readable)
    options = {**(model_options or {}), **(budget or {})}
    if options and llm is None:
        raise UsageError(f"A budget and a model's options need {spell('llm')}.")
    executor = shared_executor(str(usage.device), packages)
    return Accelerator(
        usage,
        Folder(folder),
        executor,
        packages,
        progress or (lambda _: None),
        llm=None if llm is None else Llm.checked(llm, options, executor, progress or warnings.warn),
        timing=timing,
    ).run()


def apply(model: Any, folder: PathLike) -> "Applied":
    """Put the kernels that `accelerate` wrote into this one model, and name what they replace.

    This runs the folder's code. The list also has `counts`, and `undo()`.
    """
    (path,) = paths_from([folder])
    try:
        version = json.loads((path / "accelerated.json").read_bytes())["format_version"]
        is_newer = version > _FORMAT_VERSION
        # Its own copy of the code reads it, so it works under every later kettle.
        own_apply = runpy.run_path(str(path / "apply.py"))["apply"] if not is_newer else None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"{path} is not a folder that `accelerate` has finished: {error}"
        ) from None
    if own_apply is None:
        raise UsageError(f"{path} is from a newer kettle. Upgrade, or use the folder's apply.py.")
    try:
        applied: Applied = own_apply(model)
    except ValueError as error:
        raise UsageError(str(error)) from error
    return applied
