"""A solution as an exported folder runs it: its module is hidden, and uses another's weights."""

import copy
import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from kettle.records.guard import KernelFacts, OriginalFacts
from kettle.standalone.attributes import find
from kettle.standalone.tensors import strides_at
from kettle.standalone.trees import outline, with_tensors
from kettle.standalone.weights import bind, construct, copy_weights, places
from kettle.worker.exporting.replay import Replay
from kettle.worker.exporting.shapes import placed, tensors_of
from kettle.worker.exporting.watching import use_of_inputs
from kettle.worker.programs.effects import registered
from kettle.worker.programs.weights import pair_up

Entry = Callable[..., Any]


def tell_of_kernel(entry: Entry, given: str) -> Entry:
    """A `run` or a `ModelNew` that takes the inputs of `tell_of_original`, and returns text."""
    options = json.loads(given)
    guard, device = options["guard"], torch.device(options["guard"]["device"])

    def run(told: str, state: Any = None, arguments: Any = (), inputs: Any = ()) -> str:
        original = OriginalFacts.model_validate_json(told).case
        if original is None:
            return KernelFacts().model_dump_json()
        case, kernel, names = original.model_dump(mode="json"), entry, {}
        can_share = True
        if not options["is_function"]:
            kernel = module = construct(entry, arguments, guard, case, device)
            written = {each.name for each in original.weights if each.written}
            names = pair_up(state, module) | {n: n for n in written & registered(module).keys()}
            can_share = set(names.values()) <= registered(module).keys()
            ours = module.state_dict() | {names[n]: t for n, t in state.items() if n in names}
            module.load_state_dict(ours, strict=False)
        returned, use = use_of_inputs(kernel, _copied(inputs))
        replay = Replay(kernel, original, names, _copied(inputs))
        tries_graph = options["graph"] and device.type == "cuda"
        return KernelFacts(
            names=names,
            can_share=can_share,
            returns_alike=_same_containers(outline(returned, []), case["returns"]),
            backward_once=options["backward"] and not replay.repeats_backward(),
            any_stream=tries_graph and replay.survives_a_graph(),
            use=use,
        ).model_dump_json()

    class Teller(nn.Module):
        forward = staticmethod(run)

        def __init__(self, *arguments: Any) -> None:
            super().__init__()

    return run if options["is_function"] else Teller


def stand_in(entry: Entry, given: str) -> type[nn.Module]:
    """A `ModelNew` with the original's weights under the original's names, and no other state."""
    options = json.loads(given)
    guard = options["guard"]
    (case,) = guard["cases"]
    device = torch.device(guard["device"])
    kept: dict[str, Any] = {}  # one kernel serves all weights and sizes, as in the operator

    def hidden(arguments: Any) -> nn.Module:
        # A folder draws the arguments anew, so their random values say nothing of the weights.
        tensors = enumerate(tensors_of(arguments))
        others = (_scrambled(t) if i in options["random_arguments"] else t for i, t in tensors)
        arguments = with_tensors(arguments, others)
        return construct(entry, arguments, guard, case, device)

    class StandIn(nn.Module):
        def __init__(self, *arguments: Any) -> None:
            super().__init__()
            self._construct = functools.partial(hidden, arguments)
            self._loaded: list[nn.Module] = []
            fresh = self._construct()
            kept.setdefault("module", fresh)
            own = fresh.state_dict() | registered(fresh)
            for weight in (each for each in case["weights"] if each["kernel_name"]):
                _register(self, weight, own[weight["kernel_name"]])

        def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
            self._loaded.clear()
            return super().load_state_dict(*args, **kwargs)

        def forward(self, *inputs: Any) -> Any:
            weights = [find(self, each["name"]) for each in case["weights"]]
            if guard["weights"] == "copied":
                return self._with_copies(weights, inputs)
            if "places" not in kept:
                kept["places"] = places(kept["module"], case)
                _tempt_to_cache(kept["module"], kept["places"], weights, inputs)
            bind(kept["places"], weights)
            return kept["module"](*inputs)

        def _with_copies(self, weights: list[Any], inputs: Any) -> Any:
            if not self._loaded:
                self._loaded.append(self._construct())
                copy_weights(self._loaded[0], case, weights)
                first = kept.setdefault("inputs", _copied(inputs))
                if [t.shape for t in tensors_of(first)] != [t.shape for t in tensors_of(inputs)]:
                    self._loaded[0](*_copied(first))  # it must keep nothing of that shape
            return self._loaded[0](*inputs)

    return StandIn


def _register(module: nn.Module, weight: dict[str, Any], like: torch.Tensor) -> None:
    *path, name = weight["name"].split(".")
    holder = module
    for step in path:
        holder = holder._modules.setdefault(step, nn.Module())  # type: ignore[assignment]
    tensor = find(module, weight["tied_to"] or weight["name"])
    if not isinstance(tensor, torch.Tensor):
        strides, dtype = strides_at(weight, {}), getattr(torch, weight["dtype"])
        tensor = torch.empty_strided(weight["shape"], strides, dtype=dtype, device=like.device)
        if not nn.parameter.is_lazy(like):
            tensor.copy_(like)
        if weight["is_parameter"]:
            tensor = nn.Parameter(tensor, weight["gradient"])
    (holder._parameters if weight["is_parameter"] else holder._buffers)[name] = tensor


def _tempt_to_cache(module: nn.Module, found: Any, weights: list[Any], inputs: Any) -> None:
    """Calls it with other tensors, and then with other values, set so that no version shows it."""
    tensors = [each for each in weights if isinstance(each, torch.Tensor)]
    if not tensors:
        return
    before = [tensor.detach().clone() for tensor in tensors]
    devices = [tensors[0].device] if tensors[0].is_cuda else []
    with torch.no_grad(), torch.random.fork_rng(devices):
        others = [_scrambled(w) if isinstance(w, torch.Tensor) else w for w in weights]
        for tensor, values in zip(tensors, before, strict=True):
            tensor.data.copy_(_scrambled(values))
        for each in (others, weights):
            bind(found, each)
            module(*_copied(inputs))
        for tensor, values in zip(tensors, before, strict=True):
            tensor.data.copy_(values)


def _scrambled(tensor: torch.Tensor) -> torch.Tensor:
    """Other values of the same signs. Indices stay valid."""
    tensor = tensor.detach()
    if tensor.is_floating_point() and tensor.itemsize > 1:
        return tensor * 0.5 + 0.25
    return torch.empty_like(tensor).copy_(tensor.flatten().flip(0).view(tensor.shape))


def _copied(inputs: Any) -> list[Any]:
    tensors = tensors_of(inputs)
    return placed(inputs, tensors[0].device, torch.float32) if tensors else copy.copy(inputs)


def _same_containers(found: Any, wanted: Any) -> bool:
    """A dataclass is never the original's own class."""
    if len(wanted) != 3:
        return True
    alike = found[:2] == wanted[:2] and not wanted[0].startswith("class")
    return alike and all(map(_same_containers, found[2], wanted[2]))
