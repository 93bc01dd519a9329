"""A kernel's first launch loads its module. A worker does that before it needs the device."""

import contextlib
import re
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch.nn import functional

from kettle.records.job import Precision
from kettle.wire.elements import identical, spread_sample
from kettle.worker.clocks.timers import Clock
from kettle.worker.memory.guards import Guards
from kettle.worker.programs.loading import working_type
from kettle.worker.programs.random_init import vary
from kettle.worker.reference.truth import Float64Mode
from kettle.worker.tracing.watch import CallWatcher


def _multiply(values: torch.Tensor) -> None:
    matrix = values.view(64, 64)
    functional.linear(matrix @ matrix, matrix, matrix[0])


def _convolve(images: torch.Tensor) -> None:
    functional.conv2d(images, images[:, :, :3, :3].contiguous(), images[0, 0, 0])


def _normalise(images: torch.Tensor) -> None:
    functional.batch_norm(images, None, None, images[0, 0, 0], images[0, 0, 1], training=True)


# For a source in lower case and without underscores, so that layers and functions read alike.
_WARMERS: dict[str, Callable[[torch.Tensor], object]] = {
    r"(linear|matmul|mm|einsum|attention|lstm|gru)\(| @ ": _multiply,
    r"conv(transpose)?\dd\(": _convolve,
    r"\.(batch|instance)norm(\dd)?\(": _normalise,
    r"\.groupnorm\(": partial(functional.group_norm, num_groups=2),
    r"\.layernorm\(": partial(functional.layer_norm, normalized_shape=(8,)),
    r"\.(log)?softmax\(": partial(torch.softmax, dim=1),
    r"\.logsumexp\(": partial(torch.logsumexp, dim=1),
    r"\.maxpool[12]d\(": partial(functional.max_pool2d, kernel_size=2),
    r"\.maxpool3d\(": partial(functional.max_pool3d, kernel_size=2),
    r"\.mean\(": torch.mean,
    r"\.gelu\(": functional.gelu,
    r"\.sigmoid\(": torch.sigmoid,
    r"\.tanh\(": torch.tanh,
}
_HAS_WEIGHTS = re.compile(r"nn\.(?!Module\b)[A-Z]")


def warm_checks(device: torch.device, watcher: CallWatcher) -> None:
    values = torch.randn(64, 64, device=device) * torch.rand(64, device=device)
    with watcher.watching():
        copy = torch.empty_like(values).copy_(values)
    identical(spread_sample(values, 16).clone(), spread_sample(copy, 16))
    with Float64Mode(torch.float32):
        torch.relu(values + values).sum(dim=0)
    torch.relu(values + values).sum()


def warm_clock(device: torch.device, clock: Clock) -> None:
    values = torch.zeros(64, device=device)
    clock.time(lambda: values.mul_(0.5), lambda: None, hold_s=0)


def warm_guards(device: torch.device) -> None:
    guards = Guards(device, 1)
    memory = guards.allocate(256)
    guards.overruns(lambda: {"memory": memory})
    for dtype in (torch.uint8, torch.int32):
        torch.equal(memory.view(dtype), memory.view(dtype).clone())


@lru_cache(maxsize=1)  # a kept worker imports its problem again, while others are being timed
def warm_libraries(source: str, precision: Precision, *, is_problem: bool) -> None:
    """Only those that the text points to. Each takes from 10 ms to over 100."""
    text = source.lower().replace("_", "")
    warmers = [warm for pattern, warm in _WARMERS.items() if re.search(pattern, text)]
    if is_problem and _HAS_WEIGHTS.search(source):
        warmers.append(_change_weights)
    for dtype in (working_type(precision), *[torch.float64] * is_problem):
        for warm in warmers:
            with contextlib.suppress(RuntimeError):  # the call that needs it will say why
                warm(torch.ones(8, 8, 8, 8, dtype=dtype, device="cuda"))


def _change_weights(weights: torch.Tensor) -> None:
    vary(weights, torch.Generator(weights.device), signed=True)
    weights.aminmax()
    torch.linalg.vector_norm(weights)
