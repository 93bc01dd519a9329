"""From a folder to a changed model."""

import functools
import hashlib
import inspect
import json
import os
import sysconfig
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import rewriting
from .callees import Describer, Description, Indescribable
from .dispatch import Counts, Replacement, Variant
from .installing import Sites, has_other_forward, install, uninstall
from .sources import digest, text_of

RECORD = "accelerated.json"
_AGAIN = "Run kettle.accelerate again."

Json = dict[str, Any]


class Refused(ValueError):
    """The folder does not fit the model, which is as it was."""


class Applied(list[str]):
    """The names of what was replaced."""

    def __init__(
        self, replacements: Iterable[Replacement], model: nn.Module, changes: list[Any]
    ) -> None:
        self.counts: dict[str, Counts] = {each.name: each.counts for each in replacements}
        self._model, self._changes = model, changes
        super().__init__(self.counts)

    def install(self) -> None:
        for change in self._changes:
            install(*change)

    def undo(self) -> None:
        for module in self._model.modules():
            uninstall(module)


class Kernels:
    """A folder's kernels, each imported once. `guarded` is the module that checks their inputs."""

    def __init__(self, folder: Path, guarded: Any) -> None:
        class Kernel(guarded.Kernel):  # type: ignore[misc]
            last_refusal = "PyTorch is watching its operators"

            def note_fallback(self, reason: str) -> None:
                self.last_refusal = reason

        self._folder, self._kind = folder, Kernel
        self._load = functools.cache(functools.partial(_load, guarded))

    def variant(self, stored: Json, form: Any) -> Variant:
        file = self._folder / stored["kernel"]
        if not file.is_file() or hashlib.sha256(file.read_bytes()).hexdigest() != stored["sha256"]:
            raise Refused(f"{file} is missing, or is not the kernel that was verified. {_AGAIN}")
        kernel = self._kind(file.parent.name, stored["guard"], self._load(file).run, operator=False)
        return Variant(stored, form, kernel)


def _load(guarded: Any, file: Path) -> Any:
    """pip puts ninja beside Python, which is on PATH only once its environment is activated."""
    path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = path + os.pathsep + sysconfig.get_path("scripts")
    try:
        return guarded.load(file)
    except Exception as error:
        raise Refused(f"{file} cannot be built here: {type(error).__name__}: {error}") from error
    finally:
        os.environ["PATH"] = path


def apply_folder(model: nn.Module, folder: Path, guarded: Any) -> Applied:
    """It replaces everything or nothing, and takes the place of an earlier `apply`."""
    if not isinstance(model, nn.Module):
        raise Refused(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
    applied = prepare(model, record["replaced"], Kernels(folder, guarded))
    applied.undo()
    applied.install()
    return applied


def prepare(
    model: nn.Module, stored: list[Json], kernels: Kernels, *, quiet: bool = False
) -> Applied:
    """The model is not changed yet."""
    describer = Describer()
    homes = [_homes(model, each, describer) for each in stored]
    replacements = []
    plans: defaultdict[nn.Module, dict[int | None, Replacement]] = defaultdict(dict)
    for each, modules in zip(stored, homes, strict=True):
        variants = [kernels.variant(variant, each["form"]) for variant in each["variants"]]
        replacement = Replacement(each["name"], each["form"], variants, quiet=quiet)
        if modules:
            replacements.append(replacement)
        elif not quiet:
            warnings.warn(
                f"{each['name']} is left: other code has replaced its layers or its forward.",
                stacklevel=2,
            )
        for module in modules:
            plans[module][each["spot"]] = replacement
    # Modules of one class share theirs, so that torch.compile can reuse its work.
    made: Any = functools.cache(_forward_and_sites)
    changes = [(module, *made(type(module), *plan.items())) for module, plan in plans.items()]
    return Applied(replacements, model, changes)


def forward_digest(kind: type[nn.Module]) -> str:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return digest(text_of(code)) if code else ""


def _homes(model: nn.Module, stored: Json, describer: Describer) -> list[nn.Module]:
    """The modules whose `forward` this replacement changes."""
    name, owner, written = stored["name"], stored["owner"], stored["written"]
    owners = [each for each in model.modules() if type(each).__qualname__ == owner]
    if not owners:
        raise Refused(f"These kernels were made for a model with a {owner}, and this one has none.")
    if stored["form"] == "head":  # an adapter may have taken its place
        layers = [each._modules.get(written) for each in owners]
        return [each for each in layers if type(each) is nn.Linear and not has_other_forward(each)]
    same = [each for each in owners if forward_digest(type(each)) == stored["owner_digest"]]
    verified = [Description(**variant["callee"]).code for variant in stored["variants"]]
    codes = {
        each: _code_of(each, stored, describer) for each in same if not has_other_forward(each)
    }
    homes = [each for each, code in codes.items() if code is None or code in verified]
    # Other classes of layers inside it, as with an adapter, do not mean that any code has changed.
    adapted = any(
        code[""] == known[""] and _classes_in(code) != _classes_in(known)
        for code in filter(None, codes.values())
        for known in verified
    )
    if not same or (codes and not homes and not adapted):
        raise Refused(
            f"These kernels were made for other code: {name} or a global that it reads has changed "
            f"since, as in an upgrade of its library. {_AGAIN}"
        )
    return homes


def _code_of(module: nn.Module, stored: Json, describer: Describer) -> dict[str, str] | None:
    """Of its callee. None where only a call can tell, and then each call checks."""
    callee = module if stored["spot"] is None else rewriting.resolve(stored["written"], module)
    try:
        return None if callee is None else describer.describe(callee).code
    except Indescribable:
        return None


def _classes_in(code: dict[str, str]) -> dict[str, str]:
    return {path: each.partition(" ")[0] for path, each in code.items()}


def _forward_and_sites(
    kind: type[nn.Module], *plan: tuple[int | None, Replacement]
) -> tuple[Any, Sites]:
    sites, forward = Sites(), kind.forward
    if spots := {spot: each for spot, each in plan if spot is not None}:
        try:
            forward = rewriting.rewritten(forward, spots)
        except rewriting.NotRewritable as reason:
            raise Refused(f"{kind.__name__} cannot be changed: {reason}.") from None
        for spot, each in spots.items():
            setattr(sites, f"at_{spot}", getattr(each, each.form))
    return _around(kind, forward, dict(plan)), sites


def _around(
    kind: type[nn.Module], inner: Callable[..., Any], plan: dict[int | None, Replacement]
) -> Any:
    verified, whole = kind.forward, plan.get(None)

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if type(self).forward is not verified:  # an instance's `forward` would hide the patch
            for each in () if torch.compiler.is_compiling() else plan.values():
                each.note(f"other code has since replaced the forward of {kind.__name__}")
            return type(self).forward(self, *args, **kwargs)
        result = None if whole is None else whole.instead_of(self, args, kwargs)
        return inner(self, *args, **kwargs) if result is None else result

    # torch.compile counts its graphs, and tells which sizes vary, for each code object and name.
    forward.__code__ = forward.__code__.replace(co_name=f"forward_of_{kind.__name__}")
    made = functools.wraps(inner)(forward)
    made.__name__ = "forward"
    return made
