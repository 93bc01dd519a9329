"""Giving two differently written modules the same weights."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from kettle.wire.elements import bits, identical, spread_sample

StateDict = Mapping[str, torch.Tensor]

_SAMPLE_ELEMENTS = 64


def state_of(model: nn.Module) -> dict[str, torch.Tensor]:
    state = model.state_dict().items()
    return {k: v for k, v in state if isinstance(v, torch.Tensor) and not is_lazy(v)}


def pair_up(theirs: StateDict, model: nn.Module) -> dict[str, str]:
    """Their names to ours: by name, then by equal values, then by order and shape."""
    ours = state_of(model)
    pairs = {
        name: name for name in theirs if name in ours and _form(theirs[name]) == _form(ours[name])
    }
    pairs |= {name: name for name, p in model.named_parameters() if name in theirs and is_lazy(p)}

    def unpaired(
        state: StateDict, key: Callable[[torch.Tensor], Hashable]
    ) -> dict[Hashable, list[str]]:
        taken = set(pairs if state is theirs else pairs.values())
        groups = defaultdict(list)
        for name in state:
            if name not in taken:
                groups[key(state[name])].append(name)
        return groups

    forms = unpaired(theirs, _form)
    ours = {name: tensor for name, tensor in ours.items() if _form(tensor) in forms}
    free = unpaired(ours, _sample)
    for sample, names in unpaired(theirs, _sample).items():
        for name in (name for name in names if not is_constant(theirs[name])):
            equal = (other for other in free[sample] if identical(ours[other], theirs[name]))
            if match := next(equal, None):
                pairs[name] = match
                free[sample].remove(match)
    free = unpaired(ours, _form)
    for form, names in unpaired(theirs, _form).items():
        # With one more or fewer on our side, the order says nothing.
        if len(names) == len(free[form]):
            pairs.update(zip(names, free[form], strict=True))
    return pairs


def load(model: nn.Module, theirs: StateDict, pairs: Mapping[str, str]) -> bool:
    """Returns whether that changed anything."""
    # Through load_state_dict, so that a module's own hooks can pack the weights again.
    state = model.state_dict()
    same = all(
        not is_lazy(state[ours]) and identical(state[ours], theirs[name])
        for name, ours in pairs.items()
    )
    state.update({ours: theirs[name] for name, ours in pairs.items()})
    model.load_state_dict(state, strict=False)
    return not same


def repeated_values(model: object) -> set[Hashable]:
    """A sample of each value, other than a constant, that several parameters hold."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    plain = (p.detach() for p in parameters if not is_lazy(p) and p.layout == torch.strided)
    varied = (p for p in plain if not is_constant(spread_sample(p, _SAMPLE_ELEMENTS)))
    return {sample for sample, count in Counter(map(_sample, varied)).items() if count > 1}


def _form(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.is_floating_point()


def _sample(tensor: torch.Tensor) -> Hashable:
    """The same for identical tensors, so that each is compared with few others."""
    if tensor.layout != torch.strided:
        return None
    return tensor.shape, *bits(spread_sample(tensor, _SAMPLE_ELEMENTS)).flatten().tolist()


def is_constant(tensor: torch.Tensor) -> bool:
    flat = bits(tensor.detach()).flatten()
    return bool((flat == flat[:1]).all())
