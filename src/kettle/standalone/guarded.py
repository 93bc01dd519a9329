"""Runs a kernel on what it was verified on, and the original on anything else.

    kernel = Kernel("block", guard, ModelNew)  # `guard` is that of verified.json
    block.forward = kernel.around(block)
    kernel.counts

This file is copied into exported folders, so it is one file and needs only torch.
"""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import itertools
import json
import math
import os
import re
import sys
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from operator import is_
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _get_tracing_state, _is_any_autocast_enabled, _len_torch_dispatch_stack
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

Json = Any
Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

ALIGNMENT = 16  # bytes; what vector loads and TMA need
_MOST_PLANS = 4096
_MOST_REASONS = 64
_MOST_TABLES = 256
_MISSING = "<missing>"
_KERNELS: "weakref.WeakValueDictionary[str, Kernel]" = weakref.WeakValueDictionary()


def _constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that its imports take."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


# Values as JSON. kettle records the original with these, so both sides describe alike.


def outline(value: Any, tensors: list[Tensor]) -> Json:
    """The structure and plain values of arguments or outputs. Its tensors are appended."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return ["tensor"]
    if (parts := _parts(value)) is None:
        return _plain(value)
    kind, keys, items = parts
    return [kind, keys, [outline(item, tensors) for item in items]]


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
    return ["function", _fingerprint(value)] if _is_function(value) else _plain(value)


def layers_of(module: nn.Module) -> dict[str, str]:
    """The kernel calls none of them, so it would miss a hook or a `forward` set on one."""
    return {
        path: _class_name(layer)
        + (" with hooks" if any(len(hooks) for hooks in _hooks(layer)) else "")
        + (" with another forward" if "forward" in layer.__dict__ else "")
        for path, layer in module.named_modules(remove_duplicate=False)
        if path
    }


def find(holder: Any, path: str) -> Any:
    for name in path.split(".") if path else ():
        holder = getattr(holder, name, _MISSING)
    return holder


def method_at(module: nn.Module, path: str) -> str:
    owner, _, name = path.rpartition(".")
    holder = find(module, owner)
    return "set on the instance" if name in holder.__dict__ else _method_of(type(holder), name)


@_constant
def _method_of(cls: type, name: str) -> str:
    found = getattr(getattr(cls, name, None), "__qualname__", _MISSING)
    return found.replace("OriginalModel.", "Model.")


def digest(tensor: Tensor) -> str:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).hexdigest()[:16]


def positional_names(function: Function, count: int, *, is_method: bool) -> list[str]:
    """At least `count`; those that `*args` takes are numbered."""
    parameters = list(inspect.signature(function).parameters.values())
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][is_method:]
    return names + [f"input_{index}" for index in range(len(names), count)]


def with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy that holds these in place of its own."""
    if isinstance(value, Tensor):
        return next(tensors)
    if (parts := _parts(value)) is None:
        return value
    items = [with_tensors(item, tensors) for item in parts[2]]
    return _assemble(parts[0], parts[1], items, type(value))


def strides_at(tensor: Json, sizes: Mapping[str, int]) -> list[int]:
    return [math.prod(sizes.get(part, part) for part in stride) for stride in tensor["strides"]]


def _parts(value: Any) -> tuple[str, list[Any], list[Any]] | None:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return f"class {_class_name(value)}", list(value._fields), list(value)
    if isinstance(value, (list, tuple)):
        return "list" if isinstance(value, list) else "tuple", [], list(value)
    if hasattr(type(value), "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        names += [name for name in getattr(value, "__dict__", {}) if name not in names]
        return f"class {_class_name(value)}", names, [getattr(value, name) for name in names]
    if isinstance(value, dict):
        return "dict", list(value.keys()), list(value.values())
    return None


def _assemble(kind: str, keys: Sequence[Any], items: list[Any], cls: Any) -> Any:
    if kind in ("list", "tuple"):
        return items if kind == "list" else tuple(items)
    if kind == "dict":
        return dict(zip(keys, items, strict=True))
    if issubclass(cls, tuple):
        return cls(*items)
    if issubclass(cls, dict):  # as transformers' outputs are
        return cls(**dict(zip(keys, items, strict=True)))
    made = object.__new__(cls)  # the values have been through its constructor already
    for key, item in zip(keys, items, strict=True):
        object.__setattr__(made, key, item)
    return made


def _build(node: Json, tensors: Iterator[Tensor], classes: Mapping[str, type]) -> Any:
    """The inverse of `outline`."""
    if node[0] == "tensor":
        return next(tensors)
    if len(node) == 3:
        items = [_build(item, tensors, classes) for item in node[2]]
        return _assemble(node[0], node[1], items, classes.get(node[0]))
    if node[0] == "dtype":
        return getattr(torch, node[1])
    return float(node[1]) if node[0] == "float" else node[1]


def _shaped(node: Json, value: Any, classes: Mapping[str, type]) -> Any:
    """A kernel may give a dict for the original's dataclass, or a list for its tuple."""
    if len(node) != 3:
        return value
    if not isinstance(value, (list, tuple)):
        fields = value if isinstance(value, dict) else {k: getattr(value, k, None) for k in node[1]}
        value = [fields.get(key) for key in node[1]]
    items = [_shaped(part, item, classes) for part, item in zip(node[2], value, strict=True)]
    return _assemble(node[0], node[1], items, classes.get(node[0]))


def _plain(value: Any) -> Json:
    if value is None or isinstance(value, (bool, str)):
        return ["value", value]
    if isinstance(value, (int, torch.SymInt)):
        return ["int", value if isinstance(value, torch.SymInt) else int(value)]
    if isinstance(value, float):
        return ["float", float(value) if -math.inf < value < math.inf else str(value)]
    if isinstance(value, torch.dtype):
        return ["dtype", _dtype_name(value)]
    if hasattr(value, "__dict__") and not hasattr(value, "_value_"):
        return ["object", _class_name(value)]
    if isinstance(value, torch.device):
        return ["other", value.type]
    return ["other", _text(value)]


def _describe_item(item: Any) -> Json:
    if isinstance(item, nn.Parameter):
        return ["parameter"]
    if isinstance(item, Tensor):
        return ["values", digest(item)]
    described = describe(item)
    return [*described, describe(vars(item))] if described[0] == "object" else described


def _is_function(value: Any) -> bool:
    return callable(value) and (hasattr(value, "__name__") or isinstance(value, functools.partial))


@_constant
def _fingerprint(function: Any) -> str:
    if isinstance(function, functools.partial):
        return f"{_fingerprint(function.func)}{describe([function.args, function.keywords])}"
    code = getattr(function, "__code__", None)
    if code is None or not (code.co_name == "<lambda>" or code.co_freevars):
        return str(function.__name__)
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    plain = [v for v in (*cells, *code.co_consts) if isinstance(v, (int, float, tuple))]
    body = (code.co_code, code.co_names) if code.co_name == "<lambda>" else ()
    known = repr((body, describe([plain, function.__defaults__])))
    return f"{function.__name__} {hashlib.sha256(known.encode()).hexdigest()[:8]}"


@_constant
def _text(value: Any) -> str:
    text = repr(value.tolist() if hasattr(value, "tolist") else value)  # NumPy would abridge it
    text = re.sub(r" at 0x\w+", "", text)
    return text if len(text) < 100 else hashlib.sha256(text.encode()).hexdigest()[:16]


def _class_name(value: Any) -> str:
    name = type(value).__name__
    return "Model" if name == "OriginalModel" else name  # as a captured problem has to call it


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype)[len("torch.") :]


def _hooks(layer: nn.Module) -> list[Any]:
    return [
        *(layer._forward_hooks, layer._forward_pre_hooks),
        *(layer._backward_hooks, layer._backward_pre_hooks),
    ]


def _shown(described: Json) -> str:
    if torch.compiler.is_dynamo_compiling():  # a number that has changed once is a symbol there
        return "something else"
    return _text_of(described)


@_constant
def _text_of(described: Json) -> str:
    return repr(described[1] if len(described) == 2 else described[0])[:80]


# Why a call is not among the verified ones. Each gives a sentence, or None.


def _module_differs(case: Json, module: nn.Module) -> str | None:
    """`torch.compile` traces this, and so compiles anew when any of it changes."""
    layers = layers_of(module)
    for path in [*case["layers"], *layers]:
        found, wanted = layers.get(path, "missing"), case["layers"].get(path, "missing")
        if found != wanted:
            return f"its layer {path} is {found}, and was verified as {wanted}"
    if layers and (_global_forward_hooks or _global_forward_pre_hooks):
        return "there are hooks on all modules, which the kernel would not call"
    for path, wanted in case["methods"].items():
        if method_at(module, path) != wanted:
            return f"its method {path} is not the one that was verified"
    for path, wanted in case["attributes"].items():
        found = describe(find(module, path))
        if found != wanted:
            return f"its {path} is {_shown(found)}, and was verified as {_text_of(wanted)}"
    for weight in case["weights"]:
        tensor = find(module, weight["name"])
        if not isinstance(tensor, Tensor):
            return f"it has no tensor {weight['name']}"
        if weight["tied_to"] is not None and tensor is not find(module, weight["tied_to"]):
            return f"its {weight['name']} is not tied to {weight['tied_to']}"
    return None


def _kind_differs(guard: Json, case: Json, tensors: Sequence[Tensor]) -> str | None:
    """All that is known while compiling. `tensors` are the inputs and then the weights."""
    for tensor, wanted in zip(tensors, case["inputs"] + case["weights"], strict=True):
        name, shape = wanted["name"], wanted["shape"]
        if tensor.layout != torch.strided or tensor.is_nested:
            return f"{name} is sparse or nested"
        if tensor.device.type != guard["device"]:
            return f"{name} is on {tensor.device.type}, and was verified on {guard['device']}"
        if tensor.device != tensors[0].device:
            return f"{name} is on another device than the other tensors"
        if _dtype_name(tensor.dtype) != wanted["dtype"]:
            return f"{name} is {_dtype_name(tensor.dtype)}, and was verified as {wanted['dtype']}"
        if tensor.dim() != len(shape):
            return f"{name} has {tensor.dim()} axes, and was verified with {len(shape)}"
        for axis, size in enumerate(shape):
            if isinstance(size, int) and tensor.shape[axis] != size:
                return f"axis {axis} of {name} was verified only at size {size}"
        if tensor.requires_grad and torch.is_grad_enabled() and not wanted["gradient"]:
            return f"{name} needs a gradient, which was not verified; try torch.no_grad()"
    cast = torch.is_autocast_enabled(guard["device"])
    if cast and _dtype_name(torch.get_autocast_dtype(guard["device"])) not in case["autocast"]:
        return "autocast is on, which changes what the original computes"
    return None


def _sizes(case: Json, tensors: Sequence[Tensor]) -> dict[str, int] | str:
    """The sizes of the dimensions that may vary."""
    sizes: dict[str, int] = {}
    for tensor, wanted in zip(tensors, case["inputs"], strict=False):
        for axis, (size, name) in enumerate(zip(tensor.shape, wanted["shape"], strict=True)):
            if isinstance(name, int):
                continue
            where, limits = f"axis {axis} of {wanted['name']}", case["dimensions"][name]
            least, most, step = limits["least"], limits["most"], limits["step"]
            if sizes.setdefault(name, size) != size:
                return f"{where} was verified only at the same size as in an earlier argument"
            if size < least or size > (most or size) or size % step:
                steps = f", in steps of {step}" if step > 1 else ""
                return f"{where} was verified only from {least} to {most or 'any size'}{steps}"
    # Grids and 32-bit offsets overflow on products of sizes, each of which passed alone.
    for count in range(2, len(sizes) + 1) if case["largest"] else ():
        for names in itertools.combinations(sizes, count):
            most = max(math.prod(point[name] for name in names) for point in case["largest"])
            if math.prod(sizes[name] for name in names) > most:
                return "the inputs are larger than any that was verified"
    return sizes


def _memory_differs(case: Json, tensors: Sequence[Tensor], sizes: Mapping[str, int]) -> str | None:
    for tensor, wanted in zip(tensors, case["inputs"] + case["weights"], strict=True):
        name = wanted["name"]
        if type(tensor) not in _PLAIN_TYPES or tensor.is_conj() or tensor.is_neg():
            return f"{name} is not a plain tensor"
        strides = zip(tensor.shape, tensor.stride(), strides_at(wanted, sizes), strict=True)
        if any(size > 1 and found != verified for size, found, verified in strides):
            return f"{name} has other strides than were verified"
        if tensor.data_ptr() % ALIGNMENT not in (0, wanted["offset"] * tensor.itemsize % ALIGNMENT):
            return f"{name} does not start at a multiple of {ALIGNMENT} bytes"
    return None


def _sharing_differs(case: Json, tensors: Sequence[Tensor]) -> str | None:
    inputs, written = case["inputs"], case["inputs"] + case["weights"]
    for tensor, wanted in zip(tensors, inputs, strict=False):
        if (first := wanted["shares"]) is not None:
            distance = (wanted["offset"] - inputs[first]["offset"]) * tensor.itemsize
            if tensor.data_ptr() - tensors[first].data_ptr() != distance:
                return f"{wanted['name']} was verified only as a view of {inputs[first]['name']}"
    owners = [i if each["shares"] is None else each["shares"] for i, each in enumerate(written)]
    for index in (i for i, each in enumerate(written) if each["written"]):
        memory = tensors[index].untyped_storage().data_ptr()
        for other, tensor in enumerate(tensors[: len(inputs)]):
            if owners[other] != owners[index] and tensor.untyped_storage().data_ptr() == memory:
                return f"{written[index]['name']} is written, and shares memory with another input"
    return None


def _machine_differs(guard: Json, tensors: Sequence[Tensor]) -> str | None:
    group = torch.distributed
    ranks = group.get_world_size() if group.is_available() and group.is_initialized() else 1
    if guard["world_size"] not in (None, ranks):
        return f"it was verified only on {guard['world_size']} ranks"
    if guard["capability"] and tensors:
        found = "{}.{}".format(*torch.cuda.get_device_capability(tensors[0].device))
        if found != guard["capability"]:
            return f"this GPU has compute capability {found}, and not {guard['capability']}"
    return None


# The kernel's own module, which works on the original's weights.


class _WatchedParameter(nn.Parameter):
    """A write through `.data` raises its version too, which PyTorch's own `.data` avoids."""

    def _set_data(self, value: Tensor) -> None:
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)

    data = property(Tensor.detach, _set_data)


_PLAIN_TYPES = (Tensor, nn.Parameter, _WatchedParameter)


def _show_writes(tensors: Iterable[Tensor]) -> None:
    """Not of buffers, since compiled code refuses a subclass of Tensor."""
    for tensor in tensors:
        if type(tensor) is nn.Parameter:
            tensor.__class__ = _WatchedParameter


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """As in the judge's workers. The caller's random numbers stay what they would have been."""
    with torch.random.fork_rng(
        [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    ):
        torch.default_generator.manual_seed(0)
        yield


def construct(
    entry: Function, arguments: Sequence[Any], guard: Json, case: Json, device: torch.device
) -> nn.Module:
    """The kernel's module, placed as the judge placed it."""
    dtype = getattr(torch, guard["dtype"])

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.dtype == torch.float32 else None)

    with _seeded(), torch.inference_mode(False), torch.no_grad():
        tensors: list[Tensor] = []
        outline(arguments, tensors)
        placed = with_tensors(arguments, (place(tensor).clone() for tensor in tensors))
        module: nn.Module = entry(*placed).to(device)._apply(place)
    for parameter in module.parameters():
        if not nn.parameter.is_lazy(parameter):
            parameter.requires_grad_(False)
    return module.eval() if case["evaluating"] else module


def places(module: nn.Module, case: Json) -> list[tuple[dict[str, Any], str, int]]:
    """Where the kernel's module keeps each of the original's weights, under any of its names."""
    index_of = {
        id(find(module, weight["kernel_name"])): index
        for index, weight in enumerate(case["weights"])
        if weight["kernel_name"]
    }
    if id(_MISSING) in index_of:
        raise LookupError("The kernel keeps its weights in a form of its own.")
    return [
        (held, name, index_of[id(tensor)])
        for layer in module.modules()
        for held in (layer._parameters, layer._buffers)
        for name, tensor in held.items()
        if id(tensor) in index_of
    ]


def bind(found: Iterable[tuple[dict[str, Any], str, int]], weights: Sequence[Tensor]) -> None:
    for held, name, index in found:
        held[name] = weights[index]


def copy_weights(module: nn.Module, case: Json, weights: Sequence[Tensor]) -> None:
    """Through `load_state_dict`, so that the module's own hooks can pack them."""
    names = (weight["kernel_name"] for weight in case["weights"])
    given = {name: tensor.detach() for name, tensor in zip(names, weights, strict=True) if name}
    with torch.inference_mode(False):
        module.load_state_dict(module.state_dict() | given, strict=False)


def _with_weights(module: nn.Module, case: Json, weights: Sequence[Tensor | None]) -> nn.Module:
    """A shallow copy, down to its last layer."""

    def shell(layer: Any) -> Any:
        made = object.__new__(type(layer))
        vars(made).update({k: copy.copy(v) if k in _TABLES else v for k, v in vars(layer).items()})
        vars(made).pop("forward", None)
        made._modules.update({name: shell(each) for name, each in layer.named_children()})
        return made

    copied: nn.Module = shell(module)
    for weight, tensor in zip(case["weights"], weights, strict=True):
        path, _, name = weight["name"].rpartition(".")
        _table_of(find(copied, path), name)[name] = tensor
    return copied


_TABLES = ("_parameters", "_buffers", "_modules")


def _table_of(holder: Any, name: str) -> dict[str, Any]:
    own = getattr(holder, "__dict__", {})
    return next((own[table] for table in _TABLES if name in own.get(table, ())), own)


def load(path: str | os.PathLike[str], **given: object) -> ModuleType:
    """Import a file under a name of its own, since every exported folder has the same names."""
    file = Path(path).resolve()
    name = f"_{file.stem}_{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(given)
    with _seeded():
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


@dataclasses.dataclass
class Counts:
    """Calls that ran the kernel, calls that ran the original, and why those did."""

    kernel: int = 0
    original: int = 0
    reasons: Counter[str] = dataclasses.field(default_factory=Counter)

    def reset(self) -> None:
        self.kernel = self.original = 0
        self.reasons.clear()


class Kernel:
    """A solution, with the record of what it was verified on.

    `entry` is its `ModelNew` or `run`, or else a sentence that says why it cannot be used.
    `arguments` gives its constructor's for a size; by default they are a captured problem's.
    `original` makes the original for a size, for a saved program that has no module at hand.
    """

    def __init__(
        self,
        name: str,
        guard: Json,
        entry: Function | str,
        *,
        arguments: Callable[[str | None], Sequence[Any]] | None = None,
        original: Callable[[str | None], "Guarded"] | None = None,
        operator: bool = True,
        quiet: bool = False,
    ) -> None:
        self.name, self.guard, self.entry, self.counts = name, guard, entry, Counts()
        self._arguments, self._make_original, self._has_warned = arguments, original, quiet
        self._users: weakref.WeakSet[Guarded] = weakref.WeakSet()
        self._values: dict[str, Tensor] = {}  # of inputs that must keep their values, by digest
        known = hashlib.sha256(json.dumps(guard, sort_keys=True).encode()).hexdigest()[:8]
        stem = "{}_{}".format(re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII), known)
        names = (stem + f"_{number}" * bool(number) for number in itertools.count())
        self.key = next(each for each in names if each not in _KERNELS)
        _KERNELS[self.key] = self
        self.operator = _Operator(self).forward if operator else None

    def around(self, original: Any, forward: Function | None = None) -> "Guarded":
        """To call in place of a function, or of a module's `forward`. Neither is changed."""
        if not isinstance(original, nn.Module):
            return Guarded(self, original, None)
        return Guarded(self, forward or type(original).forward, original)

    def why_not(self, module: nn.Module) -> str | None:
        """Why this module, as it is now, would not get the kernel on any input."""
        reasons = [_module_differs(case, module) for case in self.guard["cases"]]
        return reasons[0] if all(reasons) else None

    def note_fallback(self, reason: str) -> None:
        if (self.guard["world_size"] or 1) > 1:  # the other ranks may be inside the kernel
            raise RuntimeError(f"{self.name} cannot run its kernel, because {reason}.")
        counts = self.counts
        counts.original += 1
        has_room = reason in counts.reasons or len(counts.reasons) < _MOST_REASONS
        counts.reasons[reason if has_room else "of other reasons"] += 1
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self.name} runs the original and not its kernel, because {reason}. "
                "This is said once; `counts` has every such call.",
                stacklevel=2,
            )

    def instance(self, case: Json, find_weight: Callable[[str], Tensor]) -> nn.Module:
        assert not isinstance(self.entry, str)
        constants = {each["name"]: find_weight(each["name"]) for each in case["weights"]}
        constants = {name: constants[name] for name in case["constants"]}
        given = self._arguments(case["size"]) if self._arguments else [constants] * bool(constants)
        return construct(self.entry, given, self.guard, case, torch.device(self.guard["device"]))

    def plan(self, case: Json, tensors: Sequence[Tensor]) -> "_Plan | str":
        """What a call with tensors like these has to do, whatever their addresses and values."""
        if isinstance(self.entry, str):
            return self.entry
        sizes = _kind_differs(self.guard, case, tensors) or _sizes(case, tensors)
        if isinstance(sizes, str):
            return sizes
        if reason := _memory_differs(case, tensors, sizes) or _machine_differs(self.guard, tensors):
            return reason
        return _Plan(self, case, tensors, sizes)

    def values_differ(self, wanted: Sequence[Json], tensors: Sequence[Tensor]) -> str | None:
        """Of the tensors that the judge saw with one set of values only."""
        for each, tensor in zip(wanted, tensors, strict=False):
            if known := each["digest"]:
                if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
                    return f"the values of {each['name']} cannot be checked in a CUDA graph"
                kept = self._values.get(key := f"{known} {tensor.device}")
                if kept is None or not torch.equal(kept, tensor):
                    if digest(tensor) != known:
                        return f"{each['name']} has other values than the only ones verified"
                    self._values[key] = tensor.detach().clone()
        return None

    def original_for(self, case: Json) -> "Guarded":
        users = (u for u in list(self._users) if not (u.module and _module_differs(case, u.module)))
        if (found := next(users, None)) is None and self._make_original:
            found = self._make_original(case["size"])
        if found is None:
            raise RuntimeError(f"The operator of {self.name} needs a module like the verified one.")
        return found

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernel":
        return self


class _Plan:
    """What is left to check and do in each call, once the tensors' kinds and shapes are right."""

    def __init__(
        self, kernel: Kernel, case: Json, tensors: Sequence[Tensor], sizes: Mapping[str, int]
    ) -> None:
        self._kernel, self._case = kernel, case
        guard, inputs = kernel.guard, case["inputs"]
        self._gpu = tensors[0].device.index if tensors and tensors[0].is_cuda else None
        self._other_gpus = self._gpu is not None and torch.cuda.device_count() > 1
        self._one_stream = self._gpu is not None and not guard["any_stream"]
        self._written = [i for i, each in enumerate(inputs + case["weights"]) if each["written"]]
        self._shares = bool(self._written) or any(each["shares"] is not None for each in inputs)
        self._has_values = any(each["digest"] for each in inputs)
        # The stride of an axis of size 1 means nothing, but a kernel may use it all the same.
        strides = [tuple(strides_at(each, sizes)) for each in inputs]
        same = all(t.stride() == each for t, each in zip(tensors, strides, strict=False))
        self._strides = None if same else strides
        self._autocast = torch.is_autocast_enabled(guard["device"])
        self.trains = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        self.has_checks = self._one_stream or self._shares or self._has_values

    def refusal(self, tensors: Sequence[Tensor]) -> str | None:
        if self._one_stream and torch._C._cuda_getCurrentRawStream(self._gpu):  # type: ignore[arg-type]
            return "the kernel was not verified in a CUDA graph, or off the default stream"
        if self._shares and (reason := _sharing_differs(self._case, tensors)):
            return reason
        if self._has_values:
            return self._kernel.values_differ(self._case["inputs"], tensors)
        return None

    def test_of_likeness(
        self, given: tuple[Any, ...], weights: Sequence[Tensor]
    ) -> Function | None:
        """Whether a call is just like this one. Most are, and C++ tells that much sooner.

        It compares types, dtypes, devices, shapes, strides, requires_grad and dispatch keys.
        """
        are_tensors = [type(value) in _PLAIN_TYPES for value in given]
        are_values = [not each for each in are_tensors]
        tensors = [*compress(given, are_tensors), *weights]
        values, types = list(compress(given, are_values)), list(map(type, given))
        if self._shares or self._has_values or any(_parts(value) for value in values):
            return None
        if any(tensor.data_ptr() % ALIGNMENT for tensor in tensors):
            return None
        sizes: Any = [list(tensor.shape) for tensor in tensors]
        strides: Any = [list(tensor.stride()) for tensor in tensors]
        fits = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        trains, is_grad_enabled = torch.is_grad_enabled(), torch.is_grad_enabled
        device, gpu = self._kernel.guard["device"], self._gpu if self._one_stream else None
        any_cast, cast, held = _is_any_autocast_enabled(), _autocast_on(device), tuple(weights)

        def is_like(given: tuple[Any, ...]) -> bool:
            if len(given) != len(types):
                return False
            if values:
                if list(map(type, given)) != types or list(compress(given, are_values)) != values:
                    return False
                given = tuple(compress(given, are_tensors))
            given += held
            if not fits(*given) or is_grad_enabled() != trains or forward_ad._current_level >= 0:
                return False
            if _is_any_autocast_enabled() != any_cast or _get_tracing_state() is not None:
                return False
            for tensor in given:
                if tensor.data_ptr() % ALIGNMENT:
                    return False
            if any_cast and _autocast_on(device) != cast:
                return False
            return gpu is None or not torch._C._cuda_getCurrentRawStream(gpu)

        return is_like

    def wrapped(self, run: Function, weights: Sequence[Tensor], classes: Any) -> Function:
        """With only those steps around it that this call needs."""
        case, returns = self._case, self._case["returns"]
        if self._strides:
            run = functools.partial(_restrided, run, self._strides)
        if self._written:
            pairs = zip(weights, case["weights"], strict=True)
            counters = [t for t, each in pairs if each["written"] and not each["kernel_name"]]
            run = functools.partial(_noting_writes, run, self._written, weights, counters)
        if not case["returns_alike"]:
            run = functools.partial(_then, run, lambda value: _shaped(returns, value, classes))
        if self.trains:
            run = functools.partial(_then, run, _guard_backward)
        if self._autocast:
            run = functools.partial(_without_autocast, run, self._kernel.guard["device"])
        return functools.partial(_on_gpu, run, self._gpu) if self._other_gpus else run


def _autocast_on(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _restrided(run: Function, strides: Sequence[Any], *args: Any) -> Any:
    tensors: list[Tensor] = []
    outline(args, tensors)
    pairs = zip(tensors, strides, strict=True)
    views = [t if t.stride() == each else t.as_strided(t.shape, each) for t, each in pairs]
    return run(*with_tensors(args, iter(views)))


def _noting_writes(
    run: Function, written: list[int], weights: Sequence[Tensor], counters: Any, *args: Any
) -> Any:
    """Autograd notices that a saved tensor was overwritten only by its version."""
    tensors: list[Tensor] = []
    outline(args, tensors)
    tensors += weights
    torch.autograd.graph.increment_version([tensors[index] for index in written])
    for counter in counters:  # a kernel need not keep `num_batches_tracked`
        counter.add_(1)
    return run(*args)


def _then(run: Function, step: Function, *args: Any) -> Any:
    return step(run(*args))


def _without_autocast(run: Function, device: str, *args: Any) -> Any:
    torch.set_autocast_enabled(device, False)
    try:
        return run(*args)
    finally:
        torch.set_autocast_enabled(device, True)


def _on_gpu(run: Function, index: Any, *args: Any) -> Any:
    if torch._C._cuda_getDevice() == index:
        return run(*args)
    with torch.cuda.device(index):  # kernels start on the current one, wherever their inputs are
        return run(*args)


def _guard_backward(returned: Any) -> Any:
    tensors = [returned] if isinstance(returned, Tensor) else []
    if not tensors:
        outline(returned, tensors)
    for tensor in tensors:
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(_before_backward)
    return returned


def _before_backward(gradients: Sequence[Tensor | None]) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("This kernel has no second derivative, so create_graph=True is refused.")


class Guarded:
    """Called like the original. `function` is that, and takes `module` first if there is one."""

    _recent: dict[Any, tuple[Any, Function]]  # by the first input's shape: a test, and what to run

    def __init__(self, kernel: Kernel, function: Function, module: nn.Module | None) -> None:
        self.kernel, self.function, self.module = kernel, function, module
        self.original = function if module is None else function.__get__(module)
        if module is not None and "forward" in vars(module):
            self.original = vars(module)["forward"]
        self._is_replaced = module is not None and "forward" in vars(module)
        self.__signature__ = inspect.signature(self.original)
        self._parameters: list[str] = kernel.guard["parameters"]
        count = len(self._parameters)
        self._positional = positional_names(function, count, is_method=module is not None)
        declared = inspect.signature(function).parameters.values()
        self._defaults = {p.name: p.default for p in declared if p.default is not p.empty}
        self._plain_count = count if self._positional[:count] == self._parameters else -1
        self.classes = _classes(kernel.guard, function)
        self._forget()
        kernel._users.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets a guard of its own, once it is whole."""
        return _unpickled, (), (self.kernel, self.function, self.module)

    def __setstate__(self, state: tuple[Kernel, Function, nn.Module | None]) -> None:
        self.__init__(*state)  # type: ignore[misc]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self._arranged(args, kwargs) if kwargs or len(args) != self._plain_count else args
        run = self.select(given)
        return self.original(*args, **kwargs) if run is None else run(*given)

    def select(self, given: tuple[Any, ...]) -> Function | None:
        """What to call with the kernel's arguments; None where the original has to run."""
        if is_compiling() or _len_torch_dispatch_stack():  # both see only operators
            return self._as_operator(given)
        try:
            is_like, run = self._recent[given[0].shape]
        except (LookupError, AttributeError, RuntimeError, TypeError):
            is_like = None
        if is_like and is_like(given) and not (self._has_changed and self._has_changed()):
            self.kernel.counts.kernel += 1
            return run
        found = self._looked_up(given)
        if not isinstance(found, str):
            self.kernel.counts.kernel += 1
            return found
        if self._follows_versions and torch.is_grad_enabled():
            self._forget()  # a fused optimiser changes weights and leaves their versions
        self.kernel.note_fallback(found)
        return None

    def _looked_up(self, given: tuple[Any, ...]) -> Function | str:
        if _get_tracing_state() is not None or forward_ad._current_level >= 0:
            return "torch.jit.trace and forward-mode gradients cannot see into a kernel"
        if self._has_changed and self._has_changed():
            self._look_at_module()
        try:
            key = torch.is_grad_enabled(), _autocast_on(self._device), *_keys(given + self._weights)
        except RuntimeError:  # as for a sparse tensor, or one under vmap
            return "an argument is not a plain tensor"
        if (found := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
                self._recent.clear()
            found = self._plans[key] = self._plan(given)
        if isinstance(found, str):
            return found
        run: Function
        plan, run, weights, is_like = found
        if is_like and given and isinstance(given[0], Tensor):
            self._recent[given[0].shape] = is_like, run
        reason: str | None = plan.has_checks and plan.refusal(_tensors_in(given) + weights)
        return reason or run

    def _arranged(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """In the kernel's order. An argument that it does not take follows as a last dict."""
        named = {**self._defaults, **kwargs}
        for name, value in zip(self._positional, args, strict=False):
            named[name] = _MISSING if name in kwargs else value
        given = [named.pop(name, _MISSING) for name in self._parameters]
        others = {"*": 0} if len(args) > len(self._positional) else {}
        for name, value in named.items():
            default = self._defaults.get(name, _MISSING)
            if value is not default and not (type(value) in _NUMBERS and value == default):
                others[name] = 0
        return (*given, others) if others else tuple(given)

    def _refusal(self, given: Sequence[Any]) -> str | None:
        if len(given) > len(self._parameters):
            return f"it was verified without the argument {next(iter(given[-1]))}"
        return "its forward was replaced" if self._is_replaced else None

    def _arguments_differ(self, case: Json, given: Sequence[Any]) -> str | None:
        for name, value, wanted in zip(self._parameters, given, case["arguments"], strict=True):
            found = outline(value, [])
            if found != wanted:
                if len(found) == len(wanted) == 3:
                    return f"{name} has other contents than were verified"
                return f"{name} is {_shown(found)}, and was verified as {_text_of(wanted)}"
        return None

    def _plan(self, given: tuple[Any, ...]) -> Any:
        reasons = [self._refusal(given) or self._unfit or ""]
        for index, case in self._cases if not reasons[0] else ():
            weights = [find(self.module, each["name"]) for each in case["weights"]]
            tensors = [*_tensors_in(given), *weights]
            plan = self._arguments_differ(case, given) or self.kernel.plan(case, tensors)
            if isinstance(plan, str):
                reasons.append(plan)
                continue
            run = plan.wrapped(self._run(index, weights), weights, self.classes)
            return plan, run, weights, plan.test_of_likeness(given, weights)
        return min(filter(None, reasons), key=lambda reason: "verified only at size" in reason)

    def _run(self, index: int, weights: Sequence[Tensor]) -> Function:
        kernel, case = self.kernel, self.kernel.guard["cases"][index]
        if self.module is None:
            assert not isinstance(kernel.entry, str)
            return kernel.entry
        key = index, weights[0].device if weights else None
        if key not in self._instances:
            with torch.cuda.device_of(weights[0]) if weights else contextlib.nullcontext():
                made = kernel.instance(case, functools.partial(find, self.module))
            if is_copied := kernel.guard["weights"] == "copied":
                copy_weights(made, case, weights)
            self._instances[key] = made, [] if is_copied else places(made, case)
        made, found = self._instances[key]
        bind(found, weights)
        return made if any(_hooks(made)) else made.forward

    # A module's attributes are compared only after one of them has been set.

    def _forget(self) -> None:
        self._device = self.kernel.guard["device"]
        self._plans: dict[tuple[Any, ...], Any] = {}
        self._instances: dict[Any, tuple[nn.Module, Any]] = {}
        self._cases = list(enumerate(self.kernel.guard["cases"]))
        self._unfit: str | None = None
        self._weights: tuple[Tensor, ...] = ()
        self._follows_versions = False
        self._has_changed: Callable[[], bool] | None = None if self.module is None else lambda: True
        self._recent = {}

    def _look_at_module(self) -> None:
        module, guard = self.module, self.kernel.guard
        assert module is not None
        instances = self._instances
        self._forget()
        copied = guard["weights"] == "copied"
        wanted = {each["name"]: each for case in guard["cases"] for each in case["weights"]}
        found = {name: t for name in wanted if isinstance(t := find(module, name), Tensor)}
        followed = [t for name, t in found.items() if copied or wanted[name]["digest"]]
        reasons = [self._module_refusal(case, followed) for case in guard["cases"]]
        self._cases = [
            each for each, reason in zip(self._cases, reasons, strict=True) if not reason
        ]
        self._unfit = None if self._cases else reasons[0]
        self._weights = tuple(found.values())
        self._instances = {} if copied else instances
        self._follows_versions = copied and bool(self._cases)
        paths = [*wanted, *(path for case in guard["cases"] for path in case["attributes"])]
        methods = {path for case in guard["cases"] for path in case["methods"]}
        followed = [tensor for tensor in followed if not tensor.is_inference()]
        self._has_changed = _watch(module, [*paths, *methods], methods, followed)

    def _module_refusal(self, case: Json, followed: Sequence[Tensor]) -> str | None:
        assert self.module is not None
        if any(tensor.is_inference() for tensor in followed):
            return "it was made under inference_mode, so changes to its weights would not show"
        if reason := _module_differs(case, self.module):
            return reason
        weights = [find(self.module, each["name"]) for each in case["weights"]]
        with torch.no_grad():
            fixed = [each for each in case["weights"] if each["digest"]]
            tensors = [
                t for t, each in zip(weights, case["weights"], strict=True) if each["digest"]
            ]
            return self.kernel.values_differ(fixed, tensors)

    def _as_operator(self, given: Sequence[Any]) -> Function | None:
        """`torch.compile` traces this. The operator checks what depends on sizes and addresses."""
        kernel, tensors = self.kernel, _tensors_in(given)
        if kernel.operator is None:
            return None
        reason = self._refusal(given) or (kernel.entry if isinstance(kernel.entry, str) else None)
        fitting: list[int] = []
        for index, case in enumerate(kernel.guard["cases"] if reason is None else ()):
            why = case["no_operator"] or self._arguments_differ(case, given)
            if not why and self.module is not None:
                why = _module_differs(case, self.module)
            if not why:
                weights = [find(self.module, each["name"]) for each in case["weights"]]
                why = _kind_differs(kernel.guard, case, tensors + weights)
            reason = reason or why
            fitting += [] if why else [index]
        if not fitting:
            _note_while_compiling(kernel.key, reason)
            return None
        return functools.partial(self._call_operator, fitting)

    def _call_operator(self, fitting: list[int], *given: Any) -> Any:
        assert self.kernel.operator is not None
        case = self.kernel.guard["cases"][fitting[0]]
        tensors = _tensors_in(given) + [find(self.module, each["name"]) for each in case["weights"]]
        results = self.kernel.operator(tensors, fitting)
        count = len(case["output_orders"])
        wanted = case["inputs"] + case["weights"]
        written = [t for t, each in zip(tensors, wanted, strict=True) if each["written"]]
        for tensor, value in zip(written, results[count:], strict=True):
            tensor.copy_(value if tensor.requires_grad else value.detach())
        return _build(case["returns"], iter(results[:count]), self.classes)


_NUMBERS = (int, float, str)


def _unpickled() -> Guarded:
    return object.__new__(Guarded)


@_constant
def _note_while_compiling(key: str, reason: Any) -> None:
    _KERNELS[key].note_fallback(reason)


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for value in values:
        outline(value, tensors)
    return tensors


def _keys(values: Iterable[Any]) -> list[Any]:
    """Equal for calls that have the same plan. Every call pays for this, so it is kept flat."""
    keys: list[Any] = []
    for x in values:
        if (kind := type(x)) in _PLAIN_TYPES:
            aligned = x.data_ptr() % ALIGNMENT
            keys += x.dtype, x.shape, x.stride(), x.device, x.requires_grad, aligned
            if x.dtype.is_complex:
                keys.append(x.is_conj())
        elif x is None or kind in _NUMBERS or kind is bool or kind is torch.dtype:
            keys += kind, x
        elif kind is tuple or kind is list:
            keys += kind, len(x), *_keys(x)
        elif (parts := _parts(x)) is not None:
            keys += kind, len(parts[2]), *parts[1], *_keys(parts[2])
        else:
            keys += kind, x if isinstance(x, (int, float)) else None
    return keys


def _watch(
    module: nn.Module, paths: Iterable[str], methods: set[str], tensors: list[Tensor]
) -> Callable[[], bool]:
    """A quick test of whether an attribute, a layer, a hook or one of the tensors has changed."""
    entries: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
    sized: list[Any] = [module._modules, _global_forward_hooks, _global_forward_pre_hooks]
    mutable = []
    for path, layer in module.named_modules(remove_duplicate=False):
        if path:
            sized += [layer._modules, *_hooks(layer)]
            entries[id(layer), "forward"] = vars(layer), "forward"
        entries |= {(id(layer), name): (layer._modules, name) for name in layer._modules}
    for path in dict.fromkeys(paths):
        owner, _, name = path.rpartition(".")
        table = _table_of(holder := find(module, owner), name)
        entries[id(holder), name] = table, name
        if path not in methods and (name not in table or not _is_frozen(table[name])):
            mutable.append(path)
    _show_writes(tensors)
    tables, names = ([each[part] for each in entries.values()] for part in (0, 1))

    def slower() -> Json:
        described = [describe(find(module, path)) for path in mutable]
        return described, [(tensor._version, tensor.data_ptr()) for tensor in tensors]

    get: Any = dict.get
    empty, sized = [each for each in sized if not each], [each for each in sized if each]
    seen, lengths = list(map(get, tables, names)), list(map(len, sized))
    rest = slower() if mutable or tensors else None
    return lambda: (
        not all(map(is_, map(get, tables, names), seen))
        or any(empty)
        or list(map(len, sized)) != lengths
        or (rest is not None and slower() != rest)
    )


def _is_frozen(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_frozen(item) and not hasattr(item, "__dict__") for item in value)
    return not isinstance(value, (list, dict, set)) and not hasattr(value, "__array_interface__")


def _classes(guard: Json, function: Function) -> dict[str, type]:
    """The dataclasses and named tuples among the arguments and outputs."""
    found = {}
    for name, home in guard["classes"].items():
        near = getattr(inspect.unwrap(function), "__globals__", {}).get(name)
        cls = near or getattr(sys.modules.get(home), name, None)
        found[f"class {name}"] = cls or dataclasses.make_dataclass(name, [])
    return found


class _Operator:
    """The kernel as `torch.library` operators, from the inputs and weights to the outputs.

    Written tensors are copied, and returned after the outputs. The backward pass runs the forward
    pass again, since what a kernel saves for it is the kernel's own business.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._cases = kernel, kernel.guard["cases"]
        self._lock = threading.RLock()  # all modules share one instance of the kernel here
        self._instances: dict[Any, Any] = {}
        self._plans: dict[Any, Any] = {}
        self._versions: dict[Any, tuple[Any, float]] = {}
        self._originals: dict[int, tuple[Function, nn.Module | None, Any]] = {}
        define: Any = functools.partial(torch.library.custom_op, mutates_args=())
        name = f"kettle::{kernel.key}"
        forward = define(name, self._forward, schema="(Tensor[] tensors, int[] cases) -> Tensor[]")
        schema = "(Tensor[] tensors, int[] cases, Tensor[] upstream, bool[] wanted) -> Tensor[]"
        self._backward_operator = define(f"{name}_backward", self._backward, schema=schema)
        forward.register_fake(self._fake_forward)
        self._backward_operator.register_fake(self._fake_backward)
        forward.register_autograd(self._gradients, setup_context=self._save)
        self.forward: Function = getattr(torch.ops.kettle, kernel.key).default

    def _forward(self, tensors: list[Tensor], cases: list[int]) -> list[Tensor]:
        with torch.no_grad():
            results = self._call(tensors, cases, counted=True)
        return _laid_out(results, self._orders(tensors, cases), tensors)

    def _fake_forward(self, tensors: list[Tensor], cases: list[int]) -> list[Tensor]:
        with torch.no_grad():
            results = self._call(tensors, cases, original=True)
        pairs = zip(results, self._orders(tensors, cases), strict=True)
        return [_empty(result, order) for result, order in pairs]

    def _backward(
        self, tensors: list[Tensor], cases: list[int], upstream: list[Tensor], wanted: list[bool]
    ) -> list[Tensor]:
        with torch.inference_mode(False):  # which also turns autograd on, inside an operator
            leaves = [t.detach().requires_grad_(w) for t, w in zip(tensors, wanted, strict=True)]
            pairs = zip(self._call(leaves, cases), upstream, strict=True)
            used = [(result, gradient) for result, gradient in pairs if result.requires_grad]
            sources = list(compress(leaves, wanted))
            outputs, gradients = zip(*used, strict=True)
            found = torch.autograd.grad(outputs, sources, gradients, materialize_grads=True)
        return _laid_out(found, map(order_of, sources), [*tensors, *upstream])

    def _fake_backward(
        self, tensors: list[Tensor], cases: list[int], upstream: list[Tensor], wanted: list[bool]
    ) -> list[Tensor]:
        return [_empty(tensor, order_of(tensor)) for tensor in compress(tensors, wanted)]

    def _save(self, ctx: Any, inputs: Any, output: Any) -> None:
        tensors, ctx.cases = inputs
        ctx.wanted = [tensor.requires_grad for tensor in tensors]
        case = self._cases[ctx.cases[0]]
        pairs = zip(tensors, case["inputs"] + case["weights"], strict=True)
        ctx.save_for_backward(*[t.clone() if each["written"] else t for t, each in pairs])

    def _gradients(self, ctx: Any, upstream: list[Tensor]) -> Any:
        tensors = list(ctx.saved_tensors)
        found = iter(self._backward_operator(tensors, ctx.cases, upstream, ctx.wanted))
        gradients = [next(found) if wanted else None for wanted in ctx.wanted]
        return gradients, None

    def _orders(self, tensors: Sequence[Tensor], cases: list[int]) -> list[Any]:
        case = self._cases[cases[0]]
        pairs = zip(tensors, case["inputs"] + case["weights"], strict=True)
        return [*case["output_orders"], *(range(t.dim()) for t, each in pairs if each["written"])]

    def _call(
        self, tensors: list[Tensor], cases: list[int], counted: bool = False, original: bool = False
    ) -> list[Tensor]:
        case = self._cases[cases[0]]
        written = [each["written"] for each in case["inputs"] + case["weights"]]
        if counted:
            tensors = _in_new_memory(tensors, written)
        else:
            tensors = [t.clone() if w else t for t, w in zip(tensors, written, strict=True)]
        function, module, classes = self._original(cases[0])
        count = len(case["inputs"])
        args = _build(["tuple", [], case["arguments"]], iter(tensors[:count]), classes)
        with self._lock:
            run = "" if original else self._select(tensors, cases, classes)
            if not isinstance(run, str):
                self._kernel.counts.kernel += counted
                returned = run(*args)
        if isinstance(run, str):
            if counted:
                self._kernel.note_fallback(run)
            first = [_with_weights(module, case, tensors[count:])] if module is not None else []
            returned = function(*first, *args)
        return _tensors_in([returned]) + list(compress(tensors, written))

    def _select(self, tensors: list[Tensor], cases: list[int], classes: Any) -> Function | str:
        cast = torch.is_autocast_enabled(self._kernel.guard["device"])
        key = (*cases, torch.is_grad_enabled(), cast, *_keys(tensors))
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plans = [(i, self._kernel.plan(self._cases[i], tensors)) for i in cases]
            self._plans[key] = next((p for p in plans if not isinstance(p[1], str)), plans[0])
        index, plan = self._plans[key]
        case = self._cases[index]
        weights = tensors[len(case["inputs"]) :]
        if isinstance(plan, str):
            return plan
        if reason := plan.refusal(tensors) or self._tables_differ(case, weights):
            return str(reason)
        run: Any = self._kernel.entry
        if self._original(index)[1] is not None:
            run = functools.partial(self._on_weights, index, tensors[0].device, weights)
        wrapped: Function = plan.wrapped(run, weights, classes)
        return wrapped

    def _tables_differ(self, case: Json, weights: Sequence[Tensor]) -> str | None:
        """Comparing waits for the device, so a tensor is compared only after it has changed."""
        for wanted, tensor in zip(case["weights"], weights, strict=True):
            key = wanted["digest"], wanted["digest"] and tensor.data_ptr()
            if not wanted["digest"] or self._versions.get(key, (0, -1))[1] == _version(tensor):
                continue
            if reason := self._kernel.values_differ([wanted], [tensor]):
                return reason
            if len(self._versions) >= _MOST_TABLES:
                self._versions.clear()
            self._versions[key] = tensor, _version(tensor)  # held, so its address stays its own
        return None

    def _on_weights(self, index: int, device: Any, weights: list[Tensor], *args: Any) -> Any:
        case = self._cases[index]
        if (index, device) not in self._instances:
            named = {each["name"]: t for each, t in zip(case["weights"], weights, strict=True)}
            made = self._kernel.instance(case, named.__getitem__)
            self._instances[index, device] = made, places(made, case)
        made, found = self._instances[index, device]
        bind(found, weights)
        return made(*args)

    def _original(self, index: int) -> tuple[Function, nn.Module | None, Any]:
        """With the attributes as they were verified, whatever becomes of the module later."""
        if index not in self._originals:
            case = self._cases[index]
            user = self._kernel.original_for(case)
            module = user.module
            if module is not None:
                module = _with_weights(module, case, [None] * len(case["weights"]))
            self._originals[index] = _by_name(user), module, user.classes
        return self._originals[index]


def _version(tensor: Tensor) -> float:
    return math.nan if tensor.is_inference() else tensor._version


def _in_new_memory(tensors: list[Tensor], written: list[bool]) -> list[Tensor]:
    """Those that are written, with the views that share their memory and see the writes."""
    storages = (tensor.untyped_storage() for tensor in compress(tensors, written))
    copies = {storage.data_ptr(): storage.clone() for storage in storages}

    def moved(tensor: Tensor) -> Tensor:
        storage: Any = copies.get(tensor.untyped_storage().data_ptr())
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor if storage is None else tensor.new_empty(0).set_(storage, *layout)

    return list(map(moved, tensors)) if copies else tensors


def _by_name(user: Guarded) -> Function:
    """The original, taking the kernel's arguments in the kernel's order."""
    function, names, is_method = user.function, user._parameters, user.module is not None
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(names, user._positional))  # noqa: B905
    count = len(list(pairs))

    def call(*args: Any) -> Any:
        named = dict(zip(names[count:], args[is_method + count :], strict=True))
        return function(*args[: is_method + count], **named)

    return call


def order_of(tensor: Tensor) -> list[int]:
    """Its axes, from the outermost in memory to the innermost."""
    strides = tensor.stride()
    if 0 in strides or tensor.is_contiguous():
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


def _empty(like: Tensor, order: Iterable[int]) -> Tensor:
    return torch.empty_permuted(like.shape, list(order), dtype=like.dtype, device=like.device)


def _laid_out(
    results: Iterable[Tensor], orders: Iterable[Any], given: list[Tensor]
) -> list[Tensor]:
    """An operator's outputs have the strides that it declared, and memory of their own."""
    taken, outputs = {tensor.untyped_storage().data_ptr() for tensor in given}, []
    for result, order in zip(results, orders, strict=True):
        memory = result.untyped_storage().data_ptr()
        if (
            memory in taken
            or result.storage_offset()
            or not result.permute(list(order)).is_contiguous()
        ):
            result = _empty(result, order).copy_(result)
        taken.add(result.untyped_storage().data_ptr())
        outputs.append(result.detach())
    return outputs
