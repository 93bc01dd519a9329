"""The global `popcorn_pri`, through which a problem varies its shapes between draws.

Whatever decides a shape comes from a generator of its own, and values come from torch's, so a
shape can be held still while its values change. Tensors are made on torch's default device.
"""

import random
import re

import torch
from torch import Tensor

_MODE_SHARES = {"large_band": 0.6, "awkward": 0.3, "wide": 0.1}
_MODE_RATIOS = {"large_band": (0.9, 1.1), "wide": (0.8, 1.2)}
# The awkward mode goes by a dimension's name: sequence, batch, matrix and node counts turn odd.
_TURNS_ODD = re.compile(
    r"seq|batch|nodes|tokens|points|_len$|length$|^(?:[bmnk]|rows|cols|columns)$", re.IGNORECASE
)
_GROWS = re.compile(r"channels|^c$", re.IGNORECASE)
_DEGREE_SPREAD = 8
_FEATURE_ALIGN = 8
_HEAD_COUNTS = (4, 8, 16)
_HEAD_WIDTHS = (16, 32, 64)


class Popcorn:
    def __init__(self) -> None:
        self.begin_draw(0, nominal=True)

    def begin_draw(self, shape_seed: int, *, nominal: bool) -> None:
        """Start one call of `get_inputs`. Nominal draws all have one shape, whatever the seed."""
        self._nominal = nominal
        self._shapes = random.Random(0 if nominal else shape_seed)
        self._mode = self._shapes.choices(list(_MODE_SHARES), list(_MODE_SHARES.values()))[0]
        # Problems jitter one dimension anew for each tensor that has it, and the sizes must agree.
        self._drawn: dict[tuple[int, int, int], int] = {}

    def jitter_int(
        self,
        d: int,
        *,
        min_ratio: float = 0.85,
        max_ratio: float = 1.15,
        minimum: int = 1,
        align: int = 1,
    ) -> int:
        if self._nominal:
            return d
        low = max(minimum, int(d * min_ratio))
        size = self._draw_once(d, low, max(low, int(d * max_ratio)))
        return max(align, size // align * align) if align > 1 else size

    def sample_input_mode(self) -> str:
        return "large_band" if self._nominal else self._mode

    def trial_dim(
        self,
        center: int,
        name: str = "",
        *,
        mode: str | None = None,
        min_ratio: float | None = None,
        max_ratio: float | None = None,
        minimum: int = 1,
        align: int = 1,
        pair_attention: bool = False,  # accepted for the files that pass it; changes nothing
    ) -> int:
        mode = mode or self.sample_input_mode()
        if mode not in _MODE_SHARES:
            raise ValueError(f"mode must be one of {', '.join(_MODE_SHARES)}, not {mode!r}")
        if mode == "awkward":
            return center if self._nominal else max(minimum, self._awkward(center, name, align))
        low, high = _MODE_RATIOS[mode]
        return self.jitter_int(
            center,
            min_ratio=low if min_ratio is None else min_ratio,
            max_ratio=high if max_ratio is None else max_ratio,
            minimum=minimum,
            align=align,
        )

    def make_csr_graph(
        self,
        n: int,
        degree: int,
        f: int,
        *,
        jitter_nodes: bool = True,
        jitter_feat: bool = True,
        mode: str | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        n = self._size(n, "nodes", mode) if jitter_nodes else n
        f = self._size(f, "features", mode, _FEATURE_ALIGN) if jitter_feat else f
        row_ptr, edges = self._rows(n, degree)
        return row_ptr, _indices(n, edges), torch.randn(n, f)

    def make_csr_graph_with_edge_weights(
        self, n: int, degree: int, f: int, *, mode: str | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        row_ptr, col, features = self.make_csr_graph(n, degree, f, mode=mode)
        return row_ptr, col, torch.randn(len(col)), features

    def make_csr_degree_normalized_graph(
        self, n: int, degree: int, f: int, *, mode: str | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        row_ptr, col, features = self.make_csr_graph(n, degree, f, mode=mode)
        return row_ptr, col, features, _counts(col, len(features)).float() + 1

    def make_csr_multihead_spmm_graph(
        self, n: int, degree: int, heads: int, d: int, *, mode: str | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        n = self._size(n, "nodes", mode)
        heads, d = self._one_of(_HEAD_COUNTS, heads), self._one_of(_HEAD_WIDTHS, d)
        row_ptr, edges = self._rows(n, degree)
        return row_ptr, _indices(n, edges), torch.randn(edges, heads), torch.randn(n, heads, d)

    def make_csr_scalar_edge_scores(
        self, n: int, degree: int, *, mode: str | None = None
    ) -> tuple[Tensor, Tensor]:
        row_ptr, edges = self._rows(self._size(n, "nodes", mode), degree)
        return row_ptr, torch.randn(edges)

    def make_csr_multihead_edge_scores(
        self, n: int, degree: int, heads: int, *, mode: str | None = None
    ) -> tuple[Tensor, Tensor]:
        row_ptr, edges = self._rows(self._size(n, "nodes", mode), degree)
        return row_ptr, torch.randn(edges, self._one_of(_HEAD_COUNTS, heads))

    def make_csr_fused_attention_value_graph(
        self, n: int, degree: int, f: int, *, mode: str | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.make_csr_graph_with_edge_weights(n, degree, f, mode=mode)

    def moe_dispatch_inputs(
        self, tokens: int, hidden: int, experts: int, *, mode: str | None = None
    ) -> list[Tensor]:
        tokens = self._size(tokens, "tokens", mode)
        hidden = self._size(hidden, "hidden", mode, _FEATURE_ALIGN)
        experts = self._size(experts, "experts", mode)
        expert = _indices(experts, tokens)
        offsets = _offsets(_counts(expert, experts))
        # A stable sort puts each token at its expert's offset plus its place in the queue.
        packed_row = expert.argsort(stable=True).argsort()
        slot = (packed_row - offsets[expert]).int()
        return [torch.randn(tokens, hidden), expert, slot, offsets]

    def moe_combine_inputs(
        self, tokens: int, hidden: int, fanout: int, *, mode: str | None = None
    ) -> list[Tensor | int]:
        tokens = self._size(tokens, "tokens", mode)
        hidden = self._size(hidden, "hidden", mode, _FEATURE_ALIGN)
        fanout = self._size(fanout, "fanout", mode)
        token_ids = torch.arange(tokens * fanout, dtype=torch.int32) // fanout
        gates = torch.randn(tokens, fanout).softmax(dim=1).flatten()
        return [torch.randn(tokens * fanout, hidden), token_ids, gates, tokens]

    def _draw_once(self, nominal: int, low: int, high: int) -> int:
        return self._drawn.setdefault((nominal, low, high), self._shapes.randint(low, high))

    def _awkward(self, center: int, name: str, align: int) -> int:
        if _TURNS_ODD.search(name):
            size = (center + 1) | 1
        elif _GROWS.search(name):
            size = self._draw_once(center, center + 1, center + 3)
        else:
            return center
        return -(-size // align) * align

    def _size(self, nominal: int, name: str, mode: str | None, align: int = 1) -> int:
        if mode is None:
            return self.jitter_int(nominal, align=align)
        return self.trial_dim(nominal, name, mode=mode, align=align)

    def _one_of(self, choices: tuple[int, ...], nominal: int) -> int:
        return nominal if self._nominal else self._shapes.choice(choices)

    def _rows(self, nodes: int, degree: int) -> tuple[Tensor, int]:
        """A CSR row pointer, and the number of edges."""
        allowed = range(max(1, degree - _DEGREE_SPREAD), degree + _DEGREE_SPREAD + 1)
        degrees = self._shapes.choices(allowed, k=nodes)
        # Only their sum is a shape. Which node gets which degree is a value.
        return _offsets(torch.tensor(degrees)[torch.randperm(nodes)]), sum(degrees)


def _indices(below: int, count: int) -> Tensor:
    return torch.randint(below, (count,), dtype=torch.int32)


def _counts(indices: Tensor, bins: int) -> Tensor:
    # Unlike bincount's, this shape does not depend on values, so meta tensors work too.
    return indices.new_zeros(bins).index_add_(0, indices, torch.ones_like(indices))


def _offsets(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()
