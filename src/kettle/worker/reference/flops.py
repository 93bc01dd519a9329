"""The floating-point operations in matrix products, convolutions and attention.

Other operators do so little for each byte that memory binds them. torch has a counter of its own,
but importing it imports Triton, and it counts the masked half of causal attention.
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
    if name in ("convolution", "_convolution"):
        given = named_arguments(operator, args, kwargs)
        slid_over = given["input"] if given["transposed"] else result
        return int(2 * slid_over.numel() * math.prod(given["weight"].shape[1:]))
    if name.startswith("_scaled_dot_product_"):
        query, key, value = args[:3]
        pairs = math.prod(query.shape[:-1]) * key.shape[-2]
        if named_arguments(operator, args, kwargs).get("is_causal"):
            pairs //= 2
        return int(2 * pairs * (query.shape[-1] + value.shape[-1]))
    return 0
