"""Whether a module has the attributes, methods and layers that were verified."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from .seals import digest
from .trees import MISSING, Json, class_name, constant, plain, shown, text_of

TABLES = ("_parameters", "_buffers", "_modules")
_GLOBAL_HOOKS = (
    *(torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks),
    *(torch_module._global_backward_hooks, torch_module._global_backward_pre_hooks),
)


def module_differs(case: Json, module: nn.Module) -> str | None:
    """`torch.compile` traces this, and so compiles anew when any of it changes."""
    layers = layers_of(module)
    for path in [*case["layers"], *layers]:
        found, wanted = layers.get(path, "missing"), case["layers"].get(path, "missing")
        if found != wanted:
            return f"its layer {path} is {found}, and was verified as {wanted}"
    if layers and any(len(hooks) for hooks in _GLOBAL_HOOKS):
        return "there are hooks on all modules, which the kernel would not call"
    for path, wanted in case["methods"].items():
        if method_at(module, path) != wanted:
            return f"its method {path} is not the one that was verified"
    for path, wanted in case["attributes"].items():
        found = describe(find(module, path))
        if found != wanted:
            return f"its {path} is {shown(found)}, and was verified as {text_of(wanted)}"
    for weight in case["weights"]:
        tensor = find(module, weight["name"])
        if not isinstance(tensor, Tensor):
            return f"it has no tensor {weight['name']}"
        if weight["tied_to"] is not None and tensor is not find(module, weight["tied_to"]):
            return f"its {weight['name']} is not tied to {weight['tied_to']}"
    return None


def watch(module: nn.Module, cases: Json) -> Callable[[], bool]:
    """A quick test of whether `module_differs` may say something else by now."""
    entries: dict[tuple[int, str], tuple[Any, str]] = {}
    sized: list[Any] = [module._modules, *(_GLOBAL_HOOKS if module._modules else ())]
    for path, layer in module.named_modules(remove_duplicate=False):
        sized += [layer._modules, *hooks_of(layer)] if path else []
        entries |= {(id(layer), name): (layer._modules, name) for name in layer._modules}
    paths: dict[str, None] = {}  # of what can change and remain the same object
    for case in cases:
        for path in [*case["attributes"], *case["methods"], *(w["name"] for w in case["weights"])]:
            owner, _, name = path.rpartition(".")
            table = table_of(holder := find(module, owner), name)
            entries[id(holder), name] = table, name
            if path in case["methods"]:
                for cls in type(holder).__mro__:
                    entries[id(cls), name] = vars(cls), name
                    if name in vars(cls):
                        break
            elif not (name in table and _is_frozen(table[name])):
                paths[path] = None
    mutable = [(path, describe(find(module, path))) for path in paths]
    present = [(table, name, table[name]) for table, name in entries.values() if name in table]
    absent = [(table, name) for table, name in entries.values() if name not in table]
    empty, lengths = [each for each in sized if not each], [(t, len(t)) for t in sized if t]
    classes = [(layer, type(layer)) for layer in module.modules()]

    def has_changed() -> bool:
        try:  # every call pays for this, and plain loops are the quickest
            for table, name, value in present:
                if table[name] is not value:
                    return True
        except KeyError:
            return True
        for table, name in absent:
            if name in table:
                return True
        for table, length in lengths:
            if len(table) != length:
                return True
        for layer, cls in classes:
            if type(layer) is not cls:
                return True
        for path, described in mutable:
            if describe(find(module, path)) != described:
                return True
        return any(empty)

    return has_changed


def find(holder: Any, path: str) -> Any:
    for name in path.split(".") if path else ():
        holder = getattr(holder, name, MISSING)
    return holder


def table_of(holder: Any, name: str) -> dict[str, Any]:
    own = getattr(holder, "__dict__", {})
    return next((own[table] for table in TABLES if name in own.get(table, ())), own)


def layers_of(module: nn.Module) -> dict[str, str]:
    """The kernel calls none of them, so it would miss a hook on one."""
    return {
        path: class_name(layer)
        + (" with hooks" if any(len(hooks) for hooks in hooks_of(layer)) else "")
        for path, layer in module.named_modules(remove_duplicate=False)
        if path
    }


def hooks_of(layer: nn.Module) -> list[Any]:
    return [
        *(layer._forward_hooks, layer._forward_pre_hooks),
        *(layer._backward_hooks, layer._backward_pre_hooks),
    ]


def method_at(module: nn.Module, path: str) -> str:
    owner, _, name = path.rpartition(".")
    holder = find(module, owner)
    return "set on the instance" if name in holder.__dict__ else _method_of(type(holder), name)


@constant
def _method_of(cls: type, name: str) -> str:
    code = getattr(method := getattr(cls, name, None), "__code__", None)  # a wrapper has its own
    found: str = getattr(code, "co_qualname", None) or getattr(method, "__qualname__", MISSING)
    return found.replace("OriginalModel.", "Model.")


def describe(value: Any) -> Json:
    """Of an attribute. Weights, layers and the fields of objects have entries of their own."""
    if isinstance(value, (list, tuple)):
        return ["sequence", [_describe_item(item) for item in value]]
    if isinstance(value, dict):
        return ["mapping", [[str(key), _describe_item(item)] for key, item in value.items()]]
    if isinstance(value, (set, frozenset)):
        return ["set", sorted(str(item) for item in value)]
    if isinstance(value, (Tensor, nn.Module)):
        return ["tensor" if isinstance(value, Tensor) else "layer"]
    return ["function", _fingerprint(value)] if _is_function(value) else plain(value)


def _describe_item(item: Any) -> Json:
    if isinstance(item, nn.Parameter):
        return ["parameter"]
    if isinstance(item, Tensor):
        return ["values", digest(item)]
    described = describe(item)
    return [*described, describe(vars(item))] if described[0] == "object" else described


def _is_function(value: Any) -> bool:
    return callable(value) and (hasattr(value, "__name__") or isinstance(value, functools.partial))


@constant
def _fingerprint(function: Any) -> str:
    if isinstance(function, functools.partial):
        return f"{_fingerprint(function.func)}{describe([function.args, function.keywords])}"
    code = getattr(function, "__code__", None)
    if code is None or not (code.co_name == "<lambda>" or code.co_freevars):
        return str(function.__name__)
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    held = (each for each in (*cells, *code.co_consts) if each is not function.__doc__)
    values = [each for each in held if isinstance(each, (int, float, str, tuple))]
    body = (code.co_code, code.co_names) if code.co_name == "<lambda>" else ()
    known = repr((body, describe([values, function.__defaults__])))
    return f"{function.__name__} {hashlib.sha256(known.encode()).hexdigest()[:8]}"


def _is_frozen(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_frozen(item) and not hasattr(item, "__dict__") for item in value)
    return not isinstance(value, (list, dict, set)) and not hasattr(value, "__array_interface__")
