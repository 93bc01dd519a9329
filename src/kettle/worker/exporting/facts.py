"""All that a guard needs to know of the original, found by running it."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from kettle.records.guard import Axis, Case, Group, GuardedTensor, GuardedWeight, OriginalFacts
from kettle.standalone.attributes import describe, find, layers_of, method_at
from kettle.standalone.seals import digest
from kettle.standalone.tensors import order_of
from kettle.standalone.trees import outline, positional_names
from kettle.wire.elements import identical
from kettle.wire.tree import dtype_name, flatten, tensor_nodes
from kettle.worker.exporting.groups import find_groups
from kettle.worker.exporting.reads import noting_reads
from kettle.worker.exporting.shapes import (
    Drawer,
    on_device,
    placed,
    strides_by_axes,
    tensors_at,
    tensors_of,
)
from kettle.worker.exporting.watching import Work, noting_sources, use_of_inputs
from kettle.worker.programs.effects import registered, version_of
from kettle.worker.programs.learnt import Learnt
from kettle.worker.programs.loading import place, working_type
from kettle.worker.programs.program import seed_everything
from kettle.worker.programs.weights import state_of

_DRAWS_COMPARED = 4


class _Refusal(Exception):
    pass


def tell_of_original(problem: dict[str, Any], given: str) -> None:
    """Its inputs become the facts, as text, and what the kernel's side needs beside them."""
    options = json.loads(given)
    drawer = Drawer(problem, options["size"])
    own = dict(problem)

    def get_inputs() -> list[Any]:
        with torch.device("cpu"):
            try:
                return _Original(own, drawer, options).told()
            except _Refusal as refusal:
                return [OriginalFacts(refusal=str(refusal)).model_dump_json()]

    for name in ("check", "least_bytes", "FIXED_INPUTS", "SCRATCH_INPUTS"):
        problem.pop(name, None)
    problem["get_inputs"] = get_inputs


class _Original:
    def __init__(self, problem: dict[str, Any], drawer: Drawer, options: dict[str, Any]) -> None:
        self._problem, self._drawer, self._options = problem, drawer, options
        self._device = torch.device(options["device"])
        self._dtype = working_type(options["precision"])
        self._is_function = options["is_function"]
        self._drawn = on_device(drawer.draw, self._device)
        self._module, self._arguments, _ = self._constructed(0)
        self._state = {name: each.clone() for name, each in state_of(self._module).items()}
        self._first = self._watched(self._drawn)  # lazy layers and tables come to be
        if self._first.dropout:
            self._module.eval()

    def told(self) -> list[Any]:
        module, inputs = self._module, self._placed(self._drawn)
        entry = self._problem["run"] if self._is_function else type(module).forward
        names = positional_names(entry, len(inputs), is_method=not self._is_function)
        names = names[: len(inputs)]
        structure = [outline(each, []) for each in inputs]
        tensors, held = tensors_of(inputs), _held(module)
        versions = [version_of(each) for each in (*tensors, *held.values())]
        attributes_before = _every_attribute(module)
        reads: set[str] = set()
        methods: set[str] = set()
        sources: dict[str, str] = {}
        noting = noting_sources(sources, self._problem.get("__name__", ""), self._packages())
        with noting_reads(module, reads, methods), noting:
            returned, use = use_of_inputs(lambda *given: self._call(given), inputs)
        moved = map(int.__ne__, versions, map(version_of, (*tensors, *held.values())))
        written = [i for i, has_moved in enumerate(moved) if has_moved]
        self._refuse_own_state(attributes_before)
        methods |= {f"{path}.forward" for path in layers_of(module)}
        twin, other_arguments, learnt = self._constructed(1)
        self._call(self._placed(self._drawn), twin.train(False) if self._first.dropout else twin)
        outputs: list[torch.Tensor] = []
        returns = outline(returned, outputs)
        changed = {name for i, name in enumerate(held, len(tensors)) if i in written}
        # Some operators update running statistics and leave their versions.
        changed |= set(filter(self._has_moved, held))
        scratch = tensors_at(self._problem.get("SCRATCH_INPUTS", ()), inputs)
        case = Case(
            size=self._options["name"],
            arguments=tuple(structure),
            inputs=tuple(self._inputs(names, {*written, *use.changed, *scratch})),
            weights=tuple(self._weights(twin, learnt, reads, changed)),
            constants=tuple(name for name in registered(module) if name not in module.state_dict()),
            attributes=self._attributes(twin, reads),
            methods={path: method_at(module, path) for path in sorted(methods)},
            layers=layers_of(module),
            evaluating=not any(layer.training for layer in module.modules()),
            autocast=tuple(self._neutral_autocasts()),
            returns=returns,
            output_orders=tuple(tuple(order_of(each)) for each in outputs),
        )
        reason = self._no_operator(case, structure != _structure(inputs))
        pairs = zip(tensors_of(self._arguments), tensors_of(other_arguments), strict=True)
        facts = OriginalFacts(
            case=case.model_copy(update={"no_operator": reason}),
            parameters=tuple(names),
            classes=dict(_classes([self._drawn, returned])),
            groups=tuple(self._groups(case)) if self._options["sizes"] != "none" else (),
            random_arguments=tuple(i for i, pair in enumerate(pairs) if not identical(*pair)),
            use=use.model_copy(update={"changed": tuple(sorted({*use.changed} - scratch))}),
            ignored=self._first.ignored,
            sources=sources,
        )
        state = state_of(module) | self._state
        return [facts.model_dump_json(), state, self._arguments, self._placed(self._drawn)]

    def _packages(self) -> set[str]:
        """Those that the original's own classes, or its function, come from."""
        classes = (base for layer in self._module.modules() for base in type(layer).__mro__)
        things = (*classes, self._problem.get("original_run"))
        return {str(getattr(each, "__module__", "")).partition(".")[0] for each in things}

    def _constructed(self, seed: int) -> tuple[nn.Module, list[Any], Learnt]:
        seed_everything(seed, self._device)
        drawn = [] if self._is_function else self._problem["get_init_inputs"]() or []
        arguments = self._placed(drawn)

        def construct(seed: int) -> object:
            seed_everything(seed, self._device)
            copies = self._placed(arguments)
            return nn.Module() if self._is_function else self._problem["Model"](*copies)

        learnt = Learnt(construct, seed, has_arguments=bool(arguments))
        module = learnt.construct()
        assert isinstance(module, nn.Module)
        precision = self._options["precision"]
        module.to(self._device)._apply(lambda tensor: place(tensor, self._device, precision))
        return module, arguments, learnt

    def _placed(self, arguments: Sequence[Any]) -> list[Any]:
        return placed(arguments, self._device, self._dtype)

    def _call(self, inputs: Sequence[Any], module: nn.Module | None = None) -> Any:
        seed_everything(0, self._device)
        if self._is_function:
            return self._problem["run"](*inputs)
        return (self._module if module is None else module)(*inputs)

    def _watched(self, arguments: Sequence[Any]) -> Work:
        inputs = self._placed(arguments)
        work = Work(tensors_of(inputs), self._options["operator_work"])
        with work:
            self._call(inputs)
        return work

    def _has_moved(self, name: str) -> bool:
        now = find(self._module, name)
        return name in self._state and not identical(self._state[name], now)

    def _inputs(self, names: Sequence[str], written: set[int]) -> Iterator[GuardedTensor]:
        values = flatten(self._placed(self._drawn))
        drawn, fixed = (
            tensors_of(self._drawn),
            tensors_at(self._problem.get("FIXED_INPUTS", ()), self._drawn),
        )
        is_marked = any(tensor.requires_grad for tensor in drawn)
        constant = {index for index, tensor in enumerate(drawn) if tensor.numel()}
        for seed in range(1, _DRAWS_COMPARED):
            seed_everything(seed, self._device)
            other = tensors_of(on_device(self._drawer.draw, self._device))
            constant = {index for index in constant if identical(drawn[index], other[index])}
        nodes = tensor_nodes(values.tree).items()
        for index, ((path, node), tensor) in enumerate(zip(nodes, values.tensors, strict=True)):
            position, _, rest = path[1:].partition("]")
            differentiable = drawn[index].requires_grad if is_marked else index not in fixed
            is_judged = tensor.is_floating_point() and index not in fixed and not _is_flat(tensor)
            keeps_values = index in constant and not (is_judged or index in written)
            yield GuardedTensor(
                name=names[int(position)] + rest,
                dtype=node.dtype,
                shape=node.shape,
                strides=tuple(strides_by_axes(tensor)[0]),
                offset=int(tensor.storage_offset()),
                shares=node.layout.shared_with if node.layout else None,
                written=index in written,
                gradient=self._options["backward"]
                and differentiable
                and tensor.is_floating_point(),
                digest=digest(tensor) if keeps_values else None,
            )

    def _weights(
        self, twin: nn.Module, learnt: Learnt, reads: set[str], written: set[str]
    ) -> Iterator[GuardedWeight]:
        ours, saved = _held(self._module), self._module.state_dict().keys()
        ours = {n: t for n, t in ours.items() if n in reads or n in registered(self._module)}
        theirs = _held(twin)
        random = {name for name in ours if not identical(ours[name], theirs[name])} - written
        if unsaved := sorted((random & reads) - saved):
            raise _Refusal(
                f"The original's {unsaved[0]} is drawn at random, and is in no state_dict. Make "
                "it a parameter or a buffer."
            )
        learnt.change(twin, seed=0)
        first_names: dict[int, str] = {}
        for name, tensor in ours.items():
            is_parameter = isinstance(tensor, nn.Parameter)
            is_varied = name in random | written or not identical(tensor, theirs[name])
            first = first_names.setdefault(id(tensor), name)
            yield GuardedWeight(
                name=name,
                dtype=dtype_name(tensor.dtype),
                shape=tuple(tensor.shape),
                strides=tuple((stride,) for stride in tensor.stride()),
                written=name in written,
                gradient=self._options["backward"] and is_parameter and tensor.requires_grad,
                digest=None if is_varied or not tensor.numel() else digest(tensor),
                tied_to=None if first == name else first,
                is_parameter=is_parameter,
            )

    def _attributes(self, twin: nn.Module, reads: set[str]) -> dict[str, Any]:
        found = {path: describe(find(self._module, path)) for path in sorted(reads)}
        for path, described in found.items():
            if described != describe(find(twin, path)):
                raise _Refusal(f"The original's {path} differs from one instance to the next.")
            if described == ["tensor"] and path not in _held(self._module):
                raise _Refusal(
                    f"The original's {path} is a tensor that no layer holds as a buffer."
                )
        return {path: each for path, each in found.items() if each not in (["tensor"], ["layer"])}

    def _refuse_own_state(self, before: Mapping[str, Any]) -> None:
        for path, now in _every_attribute(self._module).items():
            old = before.get(path)
            if old is not now and (torch.is_tensor(old) or torch.is_tensor(now) or old != now):
                raise _Refusal(
                    f"Each call sets the original's {path}, which a kernel would leave behind. "
                    "Keep it in a buffer that is updated in place, or pass it as an argument."
                )

    def _neutral_autocasts(self) -> Iterator[str]:
        usual = tensors_of(self._call(self._placed(self._drawn)))
        for dtype in (torch.bfloat16, torch.float16) if usual else ():
            with contextlib.suppress(RuntimeError), torch.autocast(self._device.type, dtype):
                cast = tensors_of(self._call(self._placed(self._drawn)))
                pairs = zip(usual, cast, strict=True)
                if all(a.dtype == b.dtype and identical(a, b) for a, b in pairs):
                    yield dtype_name(dtype)

    def _no_operator(self, case: Case, rearranges: bool) -> str | None:
        returns = case.returns
        if self._options["backward"] and any(each.written for each in case.inputs):
            return "an operator cannot both write to its inputs and be differentiated"
        if '["values",' in json.dumps(case.attributes):
            return "an operator cannot take the tensors in a plain list"
        if self._watched(self._drawn).random:
            return "an operator cannot draw random numbers"
        if rearranges:
            return "an operator cannot change a list or a dict"
        if any(f'["{kind}",' in json.dumps(returns) for kind in ("int", "float", "other")):
            return "an operator cannot return a plain number"
        return None if '["tensor"]' in json.dumps(returns) else "it returns no tensor"

    def _groups(self, case: Case) -> list[Group]:
        tensors = tensors_of(self._placed(self._drawn))
        shapes = [list(tensor.shape) for tensor in tensors]
        sizes = {size for shape in shapes for size in shape}
        if (varying := self._options["varying"]) is not None:  # growing a weight can fill a GPU
            named = {each.name: shape for each, shape in zip(case.inputs, shapes, strict=True)}
            sizes = {
                n
                for name, shape in named.items()
                for axis, n in enumerate(shape)
                if [name, axis] in varying
            }
        free: dict[tuple[int, int], list[Axis]] = {}
        for index, tensor in enumerate(tensors):
            for axis in set(range(tensor.dim())) - strides_by_axes(tensor)[1]:
                if tensor.numel() and tensor.shape[axis] in sizes:
                    free.setdefault((id(tensor), axis), []).append((index, axis))

        most_elements = max(self._options["budget"], 2 * sum(map(math.prod, shapes)))

        def attempt(axes: Sequence[Axis], size: int) -> float | None:
            changed = [
                [size if (index, axis) in axes else old for axis, old in enumerate(shape)]
                for index, shape in enumerate(shapes)
            ]
            if sum(map(math.prod, changed)) > most_elements:
                return None
            try:
                inputs = on_device(lambda: self._drawer.resized(case, changed), self._device)
                return self._watched(inputs).elements
            except Exception:  # noqa: BLE001 - a model refuses shapes in any way that it likes
                return None

        may_grow = self._options["sizes"] == "any"
        return find_groups(shapes, list(free.values()), attempt, may_grow=may_grow)


def _held(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, and its attributes that are tensors."""
    plain = {path: each for path, each in _every_attribute(module).items() if torch.is_tensor(each)}
    return registered(module) | plain


def _every_attribute(module: nn.Module) -> dict[str, Any]:
    bare = vars(nn.Module())
    return {
        f"{path}.{name}".lstrip("."): value if torch.is_tensor(value) else describe(value)
        for path, layer in module.named_modules()
        for name, value in (vars(layer) | layer._buffers).items()
        if name not in bare
    }


def _is_flat(tensor: torch.Tensor) -> bool:
    """The judge varies no whole numbers, and keeps equal values equal."""
    values = tensor.float()
    return bool((values == values.round()).all() or (values == values.flatten()[:1]).all())


def _structure(inputs: Sequence[Any]) -> list[Any]:
    return [outline(each, []) for each in inputs]


def _classes(value: Any) -> Iterator[tuple[str, str]]:
    parts: Any = value.values() if isinstance(value, dict) else value
    if dataclasses.is_dataclass(value) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        yield type(value).__name__, type(value).__module__
    if dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif not isinstance(value, list | tuple | dict):
        return
    for part in parts:
        yield from _classes(part)
