"""A constructor mostly works on the host, so it takes a turn on the GPU only once it needs one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from kettle.worker.tracing.operators import OperatorMode, tensors_in


class DeviceOnDemand(OperatorMode):
    """Calls `take` before the first operator that uses the device."""

    def __init__(self, device: torch.device, take: Callable[[], None]) -> None:
        super().__init__()
        self._kind, self._take = device.type, take
        self._taken = False

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not self._taken:
            devices = (kwargs.get("device"), *(tensor.device for tensor in tensors_in(args)))
            if any(device and device.type == self._kind for device in devices):
                self._taken = True
                self._take()
        return func(*args, **kwargs)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or what a constructor warms up under `torch.compile` would stay uncompiled
