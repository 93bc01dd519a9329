"""The floating-point operations in matrix products, convolutions and attention.

Other operators do so little for each byte that memory binds them. `torch.utils.flop_counter` will
not do: it imports Triton, counts the masked half of causal attention, and has no formula for
matrix-vector products or for attention on the CPU. The tests hold these formulas against its own.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch._ops import OpOverload

from kettle.worker.tracing.operators import name_of, named_arguments

# The position of the left operand, whose last axis is summed over.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_scaled_mm"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "_addmm_activation"), 1),
}


def count_operations(
    operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> int:
    name = name_of(operator)
    if name in _PRODUCTS:
        return int(2 * result.numel() * args[_PRODUCTS[name]].shape[-1])
    if name in ("convolution", "_convolution", "convolution_backward"):
        given = named_arguments(operator, args, kwargs)
        slid_over = given["input"] if given["transposed"] else given.get("grad_output", result)
        passes = sum(given.get("output_mask", [True])[:2])  # the input's gradient, and the weight's
        return int(2 * passes * slid_over.numel() * math.prod(given["weight"].shape[1:]))
    if name.startswith("_scaled_dot_product_"):
        backward = name.endswith("_backward")
        query, key, value = args[1:4] if backward else args[:3]
        pairs = math.prod(query.shape[:-1]) * key.shape[-2]
        if named_arguments(operator, args, kwargs).get("is_causal"):
            pairs //= 2
        # Backward computes the scores again, and two gradients for each of the two products.
        by_keys, by_values = (3, 2) if backward else (1, 1)
        return int(2 * pairs * (by_keys * query.shape[-1] + by_values * value.shape[-1]))
    return 0
