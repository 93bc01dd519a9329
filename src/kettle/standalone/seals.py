"""Noticing that a tensor has been written, where possible without reading it.

Its version misses writes through `.data`. But whatever asks PyTorch for memory to write to takes
away that memory's mark of copy-on-write, so that mark serves as a seal. Nothing is ever copied, as
the memory has no second owner, and its address stays the same.

On a GPU, fused optimisers and `torch._foreach_*` on `.data` get past both. They are what writes to
learnt weights, so those are compared. Seals are for tables, and for weights that are frozen.
"""

import copy
import hashlib
import threading
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_cow_tensor  # type: ignore[attr-defined]

_NOTES = "_kettle_seal"  # on the storage, where every guard of this tensor finds it
_LOCK = threading.Lock()


def seal(tensor: Tensor) -> dict[Any, Any] | None:
    """Notes that last until it may have been written. None if others can write to it unseen."""
    storage = tensor.untyped_storage()
    with _LOCK:
        if notes_on(tensor) is None and storage.resizable():  # not so once NumPy has its address
            try:
                torch._lazy_clone(tensor.detach())
            except RuntimeError:  # as for shared memory
                return None
            setattr(storage, _NOTES, {})
    return notes_on(tensor)


def notes_on(tensor: Tensor) -> dict[Any, Any] | None:
    """None unless it is sealed."""
    return getattr(tensor.untyped_storage(), _NOTES, None) if _is_cow_tensor(tensor) else None


def digest(tensor: Tensor) -> str:
    flat = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).view(-1)
    return hashlib.sha256(flat.view(torch.uint8).numpy().tobytes()).hexdigest()[:16]


def _state(tensor: Tensor) -> tuple[Any, int]:
    return tensor.storage_offset(), 0 if tensor.is_inference() else tensor._version


class Snapshot:
    """Whether a learnt weight still has its values."""

    def __init__(self, tensor: Tensor, *, is_frozen: bool) -> None:
        self._notes, self._state = seal(tensor) if is_frozen else None, _state(tensor)
        self._copy = tensor.detach().clone() if self._notes is None else None

    def holds(self, tensor: Tensor) -> bool:
        if self._copy is not None:
            return torch.equal(self._copy, tensor)
        return notes_on(tensor) is self._notes and _state(tensor) == self._state


class KnownValues:
    """Of the tensors on whose values a kernel may rely, since it passed with no others."""

    def __init__(self) -> None:
        self._copies: dict[tuple[str, torch.device], Tensor] = {}
        self.weights_are_frozen = False  # on the user's word

    def copy_of(self, wanted: Any, tensor: Tensor) -> Tensor:
        """Once `tensor` has been found to have the values."""
        return self._copies[wanted["digest"], tensor.device]

    def input_differs(self, wanted: Any, tensor: Tensor) -> str | None:
        if _is_captured(tensor):
            return f"the values of {wanted['name']} cannot be checked in a CUDA graph"
        if not wanted["digest"]:
            has_it = bool((tensor == wanted["without"]).any())
            return (
                f"{wanted['name']} holds {wanted['without']}, on which it failed" * has_it or None
            )
        kept = self._copies.get(key := (wanted["digest"], tensor.device))
        if kept is None or not torch.equal(kept, tensor):
            if digest(tensor) != wanted["digest"]:
                return f"{wanted['name']} has other values than the only ones verified"
            with torch.inference_mode(False):
                self._copies.setdefault(key, copy.deepcopy(tensor.detach()))
        return None

    def table_differs(self, wanted: Any, tensor: Tensor) -> str | None:
        """Comparing waits for the device, so a buffer is compared only if its seal is broken."""
        key, state = (self, wanted["digest"]), _state(tensor)
        if _is_captured(tensor):  # by its last comparison; a replay can only raise an alarm
            if getattr(tensor.untyped_storage(), _NOTES, {}).get(key) != (state, None):
                return self.input_differs(wanted, tensor)
            alarm = f"{wanted['name']} has changed since a kernel that relies on it was captured."
            torch._assert_async((tensor == self.copy_of(wanted, tensor)).all(), alarm)
            return None
        reason: str | None
        compared, reason = (notes_on(tensor) or {}).get(key, (None, None))
        if compared != state:
            reason = self.input_differs(wanted, tensor)
            if (notes := seal(tensor)) is not None:
                notes[key] = state, reason
        return reason


def _is_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch._C._cuda_isCurrentStreamCapturing()
