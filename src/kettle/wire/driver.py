"""The CUDA driver API, with failures as exceptions. CUDA builds of torch bring cuda-bindings."""

from typing import Any

import torch


class DriverError(RuntimeError):
    pass


def api() -> Any:
    from cuda.bindings import driver

    return driver


def checked(returned: tuple[Any, ...]) -> Any:
    """The value from a driver call's `(status, value)`."""
    status, *values = returned
    if status == api().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    if status != api().CUresult.CUDA_SUCCESS:
        _, meaning = api().cuGetErrorString(status)
        raise DriverError(f"CUDA error: {meaning.decode() if meaning else status.name}")
    return values[0] if values else None
